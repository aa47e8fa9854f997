"""A view of a graph that looks through identities, casts between floats, and function calls."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from metatf.meta.convert import called_function
from metatf.meta.facts import Dims, facts_of
from metatf.meta.terms import Attrs, Op, Tensor, identity_of, reachable
from metatf.ops import traits

_PASSING = frozenset(["Identity", "IdentityN", "StopGradient", "Snapshot", "EnsureShape"])
REACH = 64
"""How many nodes a search looks at. No layer has as many."""


def passes_on(op: Op) -> bool:
    """Whether an op gives its input's value, up to rounding."""
    if op.type == "Cast":
        return op.node_def.attr["SrcT"].is_floating and op.node_def.attr["DstT"].is_floating
    return op.type in _PASSING


@dataclasses.dataclass(frozen=True)
class Call:
    """A call that the view has entered."""

    op: Op
    parameters: Sequence[Op]


class ValueNode:
    """The op that does the work behind a tensor. Two nodes are equal if that is one output of one op."""

    def __init__(self, tensor: Tensor, calls: tuple[Call, ...] = ()) -> None:
        self.path: list[Tensor] = []
        """The tensors of the outermost body that have this value, from the one given to the op's own."""
        while True:
            if not calls:
                self.path.append(tensor)
            op = tensor.op
            parameters = list(map(id, calls[-1].parameters)) if calls and op.type in traits.INPUTS else []
            is_call = op.type in traits.CALLS and len(calls) < REACH
            if passes_on(op):
                tensor = op.flat[tensor.value_index]
            elif id(op) in parameters:
                tensor, calls = calls[-1].op.flat[parameters.index(id(op))], calls[:-1]
            elif is_call and (function := called_function(op.node_def, op.node_def.attr["f"].name)):
                tensor, calls = function.results[tensor.value_index], (*calls, Call(op, function.arguments))
            else:
                break
        self.tensor, self.calls = tensor, calls
        self.type: str = op.type
        self._key = identity_of(tensor), *(id(call.op) for call in calls)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ValueNode) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def inputs(self) -> list[ValueNode]:
        return [ValueNode(tensor, self.calls) for tensor in self.tensor.op.flat]

    @property
    def attr(self) -> Attrs:
        return self.tensor.op.node_def.attr

    @property
    def dims(self) -> Dims:
        return facts_of(self.path[0] if self.path else self.tensor).dims


def nearby(start: ValueNode, enters: Callable[[ValueNode], bool]) -> Iterator[ValueNode]:
    """`start`, and the inputs of each node that `enters` accepts, nearest first."""
    found = reachable([start], lambda node: node.inputs if enters(node) else (), key=lambda node: node)
    return itertools.islice(found, REACH)


@dataclasses.dataclass(frozen=True)
class FoundLayer:
    """A layer that was recognized."""

    root: ValueNode
    operands: tuple[ValueNode | float | bool | list[int] | None, ...]
    """What the pattern's arguments stand for; `None` for what is not known."""
    inner: Sequence[ValueNode]
    """The nodes between the operands and the root, with the root."""

    @property
    def lies_in_a_callee(self) -> bool:
        """Whether the whole layer is inside one called function, where it is matched instead."""
        return bool(self.root.calls) and all(
            node.calls and node.calls[0].op is self.root.calls[0].op for node in self.inner
        )

    def tensor_for(self, operand: ValueNode) -> Tensor | None:
        """The tensor that all the layer's uses of an operand share, after any `StopGradient` or `Cast`.

        It is `None` if the operand is made inside a called function.
        """
        paths = [use.path for use in self._uses() if use == operand] or [operand.path]
        shared = set.intersection(*(set(map(identity_of, path)) for path in paths))
        tensors = [tensor for tensor in paths[0] if identity_of(tensor) in shared]
        of_like_dtype = [tensor for tensor in tensors if tensor.dtype == self.root.path[0].dtype]
        return next(iter(of_like_dtype or tensors), None)

    def ops(self) -> list[Op]:
        """The ops of the outermost body that the layer consists of."""
        inner = set(self.inner)
        uses = [self.root, *(use for use in self._uses() if use in inner)]
        return [tensor.op for use in uses for tensor in use.path]

    def _uses(self) -> Iterable[ValueNode]:
        return (use for node in self.inner for use in node.inputs)
