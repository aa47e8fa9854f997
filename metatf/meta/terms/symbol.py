"""The base class of all terms, and the two simplest: op definitions and shapes."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import tensorflow as tf
from tensorflow.core.framework.op_def_pb2 import OpDef
from unification import Var

from metatf import _tf
from metatf.errors import MetaReificationError, TermError, printable
from metatf.meta.terms.variables import is_var
from metatf.ops.library import MetaOpDefLibrary
from metatf.ops.schema import Schema
from metatf.ops.sizes import Dims

remember = object.__setattr__
"""Sets a field of an immutable term: in its constructor, or to cache what its fields imply."""


def dims_in(shape: object) -> Dims:
    """The sizes of a `tf.TensorShape`, or of the term for one. Anything else has an unknown rank."""
    if isinstance(shape, tf.TensorShape | TFlowMetaTensorShape) and shape.rank is not None:
        return tuple(shape.as_list())
    return None


class TFlowMetaSymbol:
    """An immutable mirror of a TensorFlow object, any field of which may be a logic variable."""

    __slots__ = ()
    base: ClassVar[Any] = None
    """The TensorFlow class that this class mirrors."""

    @property
    def obj(self) -> Any:
        """The TensorFlow object that this term came from or became, else `None`."""
        return None

    def reify(self) -> Any:
        """The TensorFlow object; or the term itself, while it still holds logic variables."""
        return self if self.obj is None else self.obj

    def reset(self) -> None:
        """Forget `obj`, so that the next `reify` builds it anew."""

    def validate_objs(self) -> None:
        """Raise `MetaReificationError` if `obj` has come to disagree with the term's fields."""

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A {type(self).__name__} is immutable; build a new one to change {name!r}.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __copy__(self) -> TFlowMetaSymbol:
        return self

    def __deepcopy__(self, memo: object) -> TFlowMetaSymbol:
        return self


class OpDefFactoryType(type):
    """Keeps one `TFlowMetaOpDef` per op type."""

    _registered: ClassVar[dict[str, Any]] = {}
    _others: ClassVar[weakref.WeakValueDictionary[Any, Any]] = weakref.WeakValueDictionary()

    def __call__(cls, obj: TFlowMetaOpDef | OpDef | str) -> Any:
        if isinstance(obj, cls):
            return obj
        if not isinstance(obj, str | OpDef):
            raise TermError(f"An op definition is an OpDef or an op's name, not a {type(obj).__name__}.")
        name = obj if isinstance(obj, str) else obj.name
        if name in cls._registered:
            return cls._registered[name]
        proto = _tf.registered_op_def(name)
        if proto is not None:
            return cls._registered.setdefault(name, super().__call__(Schema(name, proto)))
        # Two graphs may each have a library function of this name, so the signature is part of the key.
        key = name if isinstance(obj, str) else obj.SerializeToString(deterministic=True)
        schema = Schema(name, None) if isinstance(key, str) else Schema(name, OpDef.FromString(key), True)
        return cls._others.setdefault(key, super().__call__(schema))

    def named(cls, name: str, any_case: bool = True) -> TFlowMetaOpDef | None:
        """The op of this name, or an unknown type that some term has; else `None`.

        The exact name wins. After that comes a raw op's in lower case, and then any name in `any_case`.
        """
        raw = MetaOpDefLibrary.lower_op_name_to_raw
        exact = name if _tf.registered_op_def(name) else raw.get(name)
        found = cls._others.get(name) if exact is None else cls(exact)
        if found is not None or not any_case:
            return found
        if name.lower() in raw:
            return cls(raw[name.lower()])
        seen = [*cls._registered.values(), *cls._others.values()]
        return next((op_def for op_def in seen if op_def.name.lower() == name.lower()), None)


class TFlowMetaOpDef(TFlowMetaSymbol, metaclass=OpDefFactoryType):
    """An op type, given as an `OpDef` or by name. It may be one that this TensorFlow does not know."""

    __slots__ = ("name", "schema", "__weakref__")
    base = OpDef
    ground = True
    name: str
    schema: Schema

    def __init__(self, obj: TFlowMetaOpDef | OpDef | str) -> None:
        assert isinstance(obj, Schema)  # the metaclass has looked the op up
        remember(self, "schema", obj)
        remember(self, "name", obj.name)

    @property
    def obj(self) -> OpDef | None:
        return self.schema.proto

    @property
    def attr(self) -> dict[str, OpDef.AttrDef]:
        """The definition of each of the op's attrs."""
        return dict(self.schema.attrs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TFlowMetaOpDef) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return TFlowMetaOpDef, (self.obj if self.schema.is_function else self.name,)

    def __repr__(self) -> str:
        return f"TFlowMetaOpDef({printable(self.name)})"


class TFlowMetaTensorShape(TFlowMetaSymbol):
    """A static shape: `None` for an unknown rank, else a size, `None` or a variable for each axis."""

    __slots__ = ("dims", "ground", "_obj")
    base = tf.TensorShape
    dims: Any
    ground: bool
    _obj: tf.TensorShape | None

    def __init__(self, dims: Iterable[int | Var | None] | tf.TensorShape | Var | None) -> None:
        remember(self, "_obj", dims if isinstance(dims, tf.TensorShape) else None)
        if isinstance(dims, TFlowMetaTensorShape):
            dims = dims.dims
        elif isinstance(dims, tf.TensorShape) and dims.rank is None:
            dims = None
        elif dims is not None and not is_var(dims):
            dims = tuple(size if size is None or is_var(size) else int(size) for size in dims)
        remember(self, "dims", dims)
        remember(self, "ground", not (is_var(dims) or any(map(is_var, dims or ()))))

    @property
    def obj(self) -> tf.TensorShape | None:
        if self._obj is None and self.ground:
            remember(self, "_obj", tf.TensorShape(self.dims))
        return self._obj

    def reset(self) -> None:
        remember(self, "_obj", None)

    def validate_objs(self) -> None:
        if self._obj is not None and TFlowMetaTensorShape(self._obj) != self:
            raise MetaReificationError(f"{self} disagrees with its TensorShape {self._obj}.")

    @property
    def rank(self) -> int | None:
        """The number of axes, if it is known."""
        return len(self.dims) if isinstance(self.dims, tuple) else None

    ndims = rank

    def as_list(self) -> list[Any] | Var:
        """The size of each axis, or the variable that stands for them all. The rank may not be unknown."""
        if is_var(self.dims):
            return self.dims
        if self.rank is None:
            raise TermError("as_list() is not defined on a shape of unknown rank.")
        return list(self.dims)

    def __iter__(self) -> Iterator[Any]:
        if is_var(self.dims):
            raise TermError(f"The sizes of this shape are the logic variable {self.dims}.")
        return iter(self.as_list())

    def __getitem__(self, key: int | slice) -> Any:
        return TFlowMetaTensorShape(list(self)[key]) if isinstance(key, slice) else list(self)[key]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, TFlowMetaTensorShape | tf.TensorShape):
            return bool(self.dims == TFlowMetaTensorShape(other).dims)
        return isinstance(other, list | tuple) and self.dims == tuple(other)

    def __hash__(self) -> int:
        return hash(self.dims)

    def __reduce__(self) -> tuple[Any, ...]:
        return TFlowMetaTensorShape, (self.dims,)

    def __str__(self) -> str:
        return "Unknown" if self.dims is None else str(self.dims if self.rank is None else list(self.dims))

    def __repr__(self) -> str:
        return f"TFlowMetaTensorShape({self})"
