"""The term for a `NodeDef`: an op's name, attrs and device, apart from its inputs."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import Any, TypeAlias

from tensorflow.core.framework.node_def_pb2 import NodeDef
from unification import Var

from metatf._hooks import hooks
from metatf.errors import TermError
from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.symbol import TFlowMetaOpDef, TFlowMetaSymbol, remember
from metatf.meta.terms.variables import is_var
from metatf.ops.values import FunctionRef

Library: TypeAlias = Mapping[str, Any]
"""Functions by name, each a `FunctionDef` or a live function."""

Name: TypeAlias = str | Var | None

_ANY_OP = TFlowMetaOpDef("")
_SAME: Any = object()


class _NodeDefFields:
    __slots__ = (
        "op", "name", "attr", "device", "token", "library", "extra", "spelling", "ground", "fed", "_obj",
    )  # fmt: skip
    op: str | Var
    name: Any
    """The name as written: `None` leaves it open."""
    attr: Attrs | Var
    device: str | Var
    token: int | None
    """A random number that tells apart two placeholders, or two stateful ops, that are written alike."""
    library: Library | None
    """Where the functions that this node calls are defined."""
    extra: bytes
    """The node's other fields, such as debug info, serialized."""
    spelling: tuple[int, ...]
    """The positions of the inputs that its file writes as `name:0`, not `name`."""
    ground: bool
    fed: bool
    """Whether callers may feed its outputs, though it is no placeholder."""
    _obj: NodeDef | None


class TFlowMetaNodeDef(_NodeDefFields, TFlowMetaSymbol):
    """A `NodeDef`, less its inputs. `attr` maps names to Python and NumPy values."""

    __slots__ = ()
    base = NodeDef

    def __new__(
        cls, op: str | Var, name: Name, attr: Mapping[str, object] | Var | None, device: str | Var = ""
    ) -> TFlowMetaNodeDef:
        if not (is_var(attr) or isinstance(attr, Mapping) or attr is None):
            raise TermError(f"A node's attr is a mapping or a logic variable, not a {type(attr).__name__}.")
        op_def = _ANY_OP if is_var(op) else TFlowMetaOpDef(op)
        if not is_var(attr) and not (isinstance(attr, Attrs) and attr.op_def == op_def):
            attr = Attrs.of(op_def, attr or {})
        return make_node_def(op if is_var(op) else op_def.name, checked_name(name), attr, device)

    @property
    def frozen_attr(self) -> Attrs | Var:
        """The attrs in hashable form, which `attr` already is."""
        return self.attr

    def replace(
        self,
        *,
        name: Name = _SAME,
        attr: Attrs | Var = _SAME,
        device: str | Var = _SAME,
        library: Library | None = _SAME,
    ) -> TFlowMetaNodeDef:
        """A copy with the given fields changed."""
        return make_node_def(
            self.op,
            self.name if name is _SAME else name,
            self.attr if attr is _SAME else attr,
            self.device if device is _SAME else device,
            self.token,
            self.library if library is _SAME else library,
            self.extra,
            self.spelling,
            self.fed,
        )

    def callees(self) -> list[str]:
        """The names of the library functions that this node refers to."""
        if self.library is None or is_var(self.attr):
            return []
        schema = self.attr.schema
        names = [self.op] if schema.is_function else []
        pending = [self.attr.get(key) for key in (schema.function_attrs if schema.known else self.attr)]
        for value in pending:
            if isinstance(value, tuple):
                pending.extend(value)
            elif isinstance(value, FunctionRef):
                names.append(value.name)
                pending.extend(inner for _, inner in value.attr)
        return [name for name in dict.fromkeys(names) if name in self.library]

    @property
    def obj(self) -> NodeDef | None:
        return self._obj

    def reify(self) -> NodeDef | TFlowMetaNodeDef:
        if self._obj is None and self.ground:
            remember(self, "_obj", self.to_proto())
        return super().reify()

    def to_proto(self) -> NodeDef:
        """A new `NodeDef` with these fields and no inputs."""
        proto = NodeDef(name=self.name or self.op, op=self.op, device=self.device)
        self.attr.write(proto)
        proto.MergeFromString(self.extra)
        return proto

    def reset(self) -> None:
        remember(self, "_obj", None)

    def validate_objs(self) -> None:
        if self._obj is not None:
            hooks.check_node(self, self._obj)

    def _key(self) -> tuple[Any, ...]:
        return self.op, self.name, self.device, self.token, self.attr

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, TFlowMetaNodeDef) and self._key() == other._key())

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[Any, ...]:
        library = self.library and hooks.definitions(self.library, self.callees())
        fields = self.op, self.name, self.attr, self.device, self.token, library, self.extra, self.spelling
        return make_node_def, (*fields, self.fed)

    def __repr__(self) -> str:
        device = f", {self.device!r}" if self.device else ""
        return f"TFlowMetaNodeDef({self.op!r}, {self.name!r}, {self.attr!r}{device})"


def new_token() -> int:
    """A fresh value for `TFlowMetaNodeDef.token`."""
    return uuid.uuid4().int


def checked_name(name: Name) -> Name:
    if isinstance(name, str):
        return name.removesuffix(":0")  # a tensor's name stands for its op's
    if name is None or is_var(name):
        return name
    raise TermError(f"A node's name is a string or a logic variable, not {name!r}.")


def make_node_def(
    op: str | Var,
    name: Name,
    attr: Attrs | Var,
    device: str | Var = "",
    token: int | None = None,
    library: Library | None = None,
    extra: bytes = b"",
    spelling: tuple[int, ...] = (),
    fed: bool = False,
) -> TFlowMetaNodeDef:
    """A node from fields that are already checked."""
    # Fill the mutable base class, and then switch classes. That is several times as fast as `remember`.
    node: Any = _NodeDefFields()
    node.op = op
    node.name = name
    node.attr = attr
    node.device = device
    node.token = token
    node.library = library
    node.extra = extra
    node.spelling = spelling
    node.fed = fed
    node._obj = None
    node.ground = (
        type(attr) is Attrs
        and attr.ground
        and type(op) is str
        and type(device) is str
        and (name is None or type(name) is str)
    )
    node.__class__ = TFlowMetaNodeDef
    return node
