"""A node's attrs: an immutable mapping that decodes on demand and is shared between nodes."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.tensor_pb2 import TensorProto
from unification import Var

from metatf.errors import TermError
from metatf.meta.terms.symbol import Dims, TFlowMetaOpDef, TFlowMetaTensorShape, dims_in
from metatf.meta.terms.variables import is_var
from metatf.ops import values
from metatf.ops.library import suggestion
from metatf.ops.schema import Schema
from metatf.ops.synonyms import HINT_ATTRS
from metatf.ops.values import Attr, FunctionRef

SHAPE_HINT = "_output_shapes"
CUSTOM_GRADIENT = "_gradient_op_type"
COLOCATION = "_class"
CLOSURE = "_metatf_closure"
"""How many of an `IdentityN`'s last inputs are there only for its custom gradient to read."""
LABEL = "_metatf_type"
"""The attr that holds the label that `rename_type` gave a node."""
HISTORY = "_metatf_size_history"
"""The attr that notes what a rewrite has folded away, for `set_shapes`."""

_TRACING_OPTIONS = ("output_shapes", "config", "config_proto", "executor_type")
_UNSET: Any = object()


def _is_variable(value: object) -> bool:
    return is_var(value) or (isinstance(value, TFlowMetaTensorShape) and not value.ground)


def holds_variable(value: object) -> bool:
    """Whether an attr value is, or has in it, a logic variable."""
    return any(map(holds_variable, value)) if isinstance(value, tuple) else _is_variable(value)


class Attrs(Mapping[str, Any]):
    """Attr names to Python and NumPy values. An attr that a node does not spell out has its default.

    The attrs in `free` are undecided, and unify with anything. A free type attr that also has a value is
    *weak*, as in JAX: that dtype is a default, which the dtype of another operand overrides. `number` is the
    exact Python number behind a weak constant, and `rest` is a variable for all unwritten attrs.
    """

    __slots__ = (
        "op_def", "schema", "free", "rest", "number", "ground", "custom_gradient", "accepted_dtypes",
        "bodies", "_wire", "_large", "_given", "_decoded", "_keys", "_hash", "_dtypes", "_hints", "_variants",
        "_essential", "_holds_weights",
    )  # fmt: skip

    def __init__(
        self,
        op_def: TFlowMetaOpDef,
        given: dict[str, Any] | None,
        free: frozenset[str] = frozenset(),
        rest: Var | None = None,
        number: np.ndarray | None = None,
    ) -> None:
        self.op_def = op_def
        self.schema: Schema = op_def.schema
        self.free = free
        self.rest = rest
        self.number = number
        self.ground: bool = rest is None and not (given and any(map(holds_variable, given.values())))
        self.custom_gradient: bool = given is not None and CUSTOM_GRADIENT in given
        self._given = given
        self._wire: bytes | None = None
        self._large: Mapping[str, AttrValue | np.ndarray] = {}
        self._decoded: dict[str, Any] = {}
        self._hash: int | None = None
        self._dtypes = _UNSET
        self._variants: dict[Any, Attrs] = {}
        self._essential: Attrs | None = None
        self._holds_weights: bool | None = None
        self._hints = _UNSET
        self._keys: list[str] | None = None
        self.accepted_dtypes: list[tf.DType | None] | None = None
        """Dtypes of inputs that were found to fit these attrs, so that the next node need not be checked."""
        self.bodies: dict[str, tuple[object, Any]] = {}
        """The functions that these attrs name, once read: each library entry with its terms."""

    @classmethod
    def of(cls, op_def: TFlowMetaOpDef, written: Mapping[str, Any], rest: Var | None = None) -> Attrs:
        """The attrs that a user wrote, checked against the op's definition."""
        schema = op_def.schema
        given = {}
        for key, value in written.items():
            if schema.known and key not in schema.attrs and not key.startswith("_"):
                others = ", ".join(key for key in schema.attrs if key not in schema.inferred) or "none"
                hint = suggestion(key, schema.attrs) or f" Its attrs are: {others}."
                raise TermError(f"{schema.name} has no attr {key!r}.{hint}")
            try:
                given[key] = values.coerce(value, schema.kinds.get(key), _is_variable)
            except (TypeError, ValueError) as error:
                kind = schema.kinds.get(key, "an attr value")
                raise TermError(f"{schema.name}'s attr {key!r} must be {kind}, not {value!r}.") from error
        return cls(op_def, given, rest=rest)

    @classmethod
    def from_wire(cls, op_def: TFlowMetaOpDef, wire: bytes, large: dict[str, AttrValue]) -> Attrs:
        """The attrs in a serialized `NodeDef`, and `large` ones that stay where they are."""
        self = cls(op_def, None)
        self._wire, self._large = wire, large
        self.custom_gradient = b"_gradient_op_type" in wire and CUSTOM_GRADIENT in self.given
        return self

    @property
    def given(self) -> dict[str, Any]:
        """The attrs that are spelt out, each decoded or still an `AttrValue`."""
        if self._given is None:
            self._given = dict(sorted(NodeDef.FromString(self._wire).attr.items())) | dict(self._large)
        return self._given

    def has(self, key: str) -> bool:
        """Whether `key` is spelt out. If the serialized attrs lack its name, they are not even parsed."""
        return (self._given is not None or key.encode() in (self._wire or b"")) and key in self.given

    def small_wire(self) -> bytes:
        """A serialized `NodeDef` of only the small attrs."""
        if self._wire is None:
            self._large = {key: value for key, value in self.given.items() if is_large(value)}
            small = {key: self.encoded(key) for key in self.given if key not in self._large}
            self._wire = NodeDef(attr=small).SerializeToString(deterministic=True)
        return self._wire

    def write_small(self, node: NodeDef) -> Mapping[str, AttrValue | np.ndarray]:
        """Put the small attrs in `node`, and return the large ones, as they are held."""
        node.MergeFromString(self.small_wire())
        return self._large

    def write(self, node: NodeDef) -> None:
        """Put all attrs in `node`. A weight goes straight there, with no message in between."""
        for key, value in self.write_small(node).items():
            if isinstance(value, AttrValue):
                node.attr[key].CopyFrom(value)
            else:
                values.write_tensor(node.attr[key].tensor, value)

    def holds_weights(self) -> bool:
        """Whether an attr is a large tensor, which is better left unread."""
        if self._holds_weights is None:
            self._holds_weights = any(map(is_large, self.given.values()))
        return self._holds_weights

    def functions(self, key: str) -> list[FunctionRef]:
        """The functions that an attr names: one, a list of them, or none."""
        value = self.get(key)
        listed = value if isinstance(value, tuple) else [value]
        return [item for item in listed if isinstance(item, FunctionRef)]

    def shape_hints(self) -> tuple[Dims, ...] | None:
        """The static shapes that a file records for the node's outputs."""
        if self._hints is _UNSET:
            hints = self[SHAPE_HINT] if self.has(SHAPE_HINT) else None
            self._hints = tuple(map(dims_in, hints)) if isinstance(hints, tuple) else None
        return self._hints

    def stored_dims(self) -> tuple[int, ...] | None:
        """The shape of a constant's value, read without decoding the value."""
        value = self.given.get("value")
        if isinstance(value, AttrValue | TensorProto):
            stored = value.tensor if isinstance(value, AttrValue) else value
            return tuple([max(dim.size, 0) for dim in stored.tensor_shape.dim])
        return value.shape if isinstance(value, np.ndarray) else None

    def encoded(self, key: str) -> AttrValue:
        """An attr that is spelt out, as its message."""
        value = self.given[key]
        return value if isinstance(value, AttrValue) else values.encode(value, self.schema.kinds.get(key))

    def output_dtypes(self) -> tuple[tf.DType | None, ...] | None:
        if self._dtypes is _UNSET:
            self._dtypes = self.schema.output_dtypes(self.get)
        return self._dtypes

    def updated(self, changes: Mapping[str, Any], free: frozenset[str] | None = None) -> Attrs:
        """A copy with `changes`, which are decoded values; `None` removes an attr."""
        given = {key: value for key, value in (self.given | dict(changes)).items() if value is not None}
        return Attrs(self.op_def, given, self.free if free is None else free, self.rest, self.number)

    def variant(self, changes: tuple[tuple[str, Any], ...], free: frozenset[str]) -> Attrs:
        """`updated`, with a cache, so that nodes which get the same changes still share their attrs."""
        found = self._variants.get((changes, free))
        if found is None:
            if free == self.free and all(values.same(self.get(key), value) for key, value in changes):
                return self
            found = self._variants[changes, free] = self.updated(dict(changes), free)
        return found

    def without(self, keys: Container[str]) -> Attrs:
        """The other attrs, defaults spelt out: what `attrs=` binds."""
        kept = [key for key in self.compared() if key not in keys]
        return Attrs(self.op_def, {key: self._raw(key) for key in kept})

    def essential(self) -> Attrs:
        """The attrs that bear on the op's value: all but colocation and recorded shapes."""
        if not self.has(COLOCATION):
            return self  # comparison leaves the shapes out already
        if self._essential is None:
            self._essential = self.updated({COLOCATION: None})
        return self._essential

    def tracing_attrs(self) -> list[str]:
        """The attrs whose values come from how the node was traced, and not from what was written."""
        if self.schema.random:
            # The first seed is the graph's. The second is the op's own, if it was given one.
            return ["seed"] if self.get("seed2") else ["seed", "seed2"]
        if self.schema.may_call:
            return [key for key in self.given if key in _TRACING_OPTIONS or key.startswith("_")]
        return []

    def compared(self) -> list[str]:
        """The attrs that equality compares: all but the recorded shapes, which follow from the others."""
        return [key for key in self if key != SHAPE_HINT]

    def settings(self) -> list[str]:
        """The attrs that say what the op computes, less defaults and those that its inputs decide."""
        ignored = self.schema.inferred | HINT_ATTRS
        keys = [key for key in self if not key.startswith("_") and key not in ignored]
        return [key for key in keys if not values.same(self[key], self.schema.defaults.get(key))]

    def _raw(self, key: str) -> Attr | AttrValue:
        return self.given[key] if key in self.given else self[key]

    def __getitem__(self, key: str) -> Any:
        value = self._decoded.get(key, _UNSET)
        if value is not _UNSET:
            return value
        value = self.given.get(key, _UNSET)
        if value is _UNSET:
            if key in self.free or self.rest is not None:
                raise KeyError(key)
            value = self.schema.defaults[key]
        elif isinstance(value, AttrValue):
            value = values.decode(value)
        self._decoded[key] = value
        return value

    def __contains__(self, key: object) -> bool:
        if key in self.given:
            return True
        return key in self.schema.defaults and key not in self.free and self.rest is None

    def __iter__(self) -> Iterator[str]:
        if self._keys is None:
            self._keys = sorted(key for key in self.given.keys() | self.schema.defaults.keys() if key in self)
        return iter(self._keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return False
        if isinstance(other, Attrs):
            if self is other or (self._wire == other._wire is not None and self._has_comparable_wire(other)):
                return True
            if self.rest != other.rest:
                return False
        keys = self.compared()
        return keys == sorted(key for key in other if key != SHAPE_HINT) and all(
            values.same(self[key], other[key]) for key in keys
        )

    def _has_comparable_wire(self, other: Attrs) -> bool:
        return self.schema is other.schema and not (self._large or other._large or self.free or other.free)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(tuple((key, values.hash_key(self._raw(key))) for key in self.compared()))
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Attrs, (self.op_def, self.given, self.free, self.rest, self.number)

    def __repr__(self) -> str:
        return repr(dict(self) | ({} if self.rest is None else {"...": self.rest}))


def is_large(value: Attr | AttrValue) -> bool:
    """Whether an attr is a weight, which is never copied to make a term."""
    count = values.element_count(value) if isinstance(value, AttrValue) else getattr(value, "size", 0)
    return count > values.WEIGHT_ELEMENTS
