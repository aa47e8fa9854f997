"""One body, as the matcher sees it during one pass: which values are the same, and who uses what."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from metatf.graph.program import Body, Editor, tidied
from metatf.graph.program.callees import Callees
from metatf.graph.program.old_gradients import OldGradients
from metatf.meta.terms import Op, Tensor, identity_of, make_tensor, value_key
from metatf.meta.terms.traversal import pair_of
from metatf.ops.families import Elementwise
from metatf.rewriting.functions import Functions
from metatf.rewriting.memory import Memory
from metatf.rewriting.safety import is_pure_value
from metatf.rewriting.subject import Use
from metatf.rewriting.uses import Uses

_FAVOURS_FIRST_OPERAND = Elementwise.where(clips=True)
_INDEX = operator.attrgetter("value_index")


@dataclasses.dataclass(eq=False)
class Scope:
    """The `Subject` for a graph."""

    body: Body
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    callees: Callees = dataclasses.field(default_factory=Callees)
    exposed: Sequence[Tensor] = ()
    """The tensors that something outside the body may overwrite."""
    obstacle: str | None = None
    """Why no formula in the body may change, if a caller's gradient rests on them."""
    functions: Functions = dataclasses.field(default_factory=Functions)

    def __post_init__(self) -> None:
        self.origins: dict[int, Op] = {}
        """For each op rebuilt in this pass, the op that it stands for."""
        self.editor = Editor()
        """What each op has become in this pass."""
        self.uses = Uses(self.body, self.origins, self.editor.ops)
        self.gradients = OldGradients(self.body, self.obstacle)
        self._compared: dict[int, tuple[bool, Op, Op]] = {}
        self._first: dict[Hashable, Op] = {}

    @functools.cached_property
    def memory(self) -> Memory:
        return Memory(self.body.ops, self.origins, self.callees, self.exposed)

    def finished(self, edited: Body, reformulated: Sequence[Op]) -> Body:
        """`edited`, which `editor` made, tidied and with gradients that follow the `reformulated` ops."""
        return tidied(self.body, self.gradients.followed(edited, self.editor, reformulated))

    def forms(self, operand: Tensor) -> Sequence[Tensor]:
        return (operand,)

    def users(self, op: Op) -> list[Use]:
        return self.uses.of(op)

    def same(self, a: Tensor, b: Tensor) -> bool:
        """Whether two tensors are one, or come from pure ops that differ only in their names."""
        return a.value_index == b.value_index and (a.op is b.op or self._compute_the_same(a.op, b.op))

    def is_pure(self, op: Op) -> bool:
        return is_pure_value(op, self.memory, self.callees)

    def twin(self, tensor: Tensor) -> Tensor | None:
        """An equal tensor that `twin` was asked about earlier in this pass, and that no rule replaced."""
        op = tensor.op
        if not self.is_pure(op) or op.node_def.attr.holds_weights():
            return None
        key = value_key(op)
        if _commutes_exactly(op):
            key = value_key(op, lambda _: None), frozenset(map(identity_of, op.flat))
        first = self._first.setdefault((key, op.node_def.device), op)
        if id(self.origins.get(id(first), first)) in self.editor.replaced:
            first = self._first[key, op.node_def.device] = op
        return None if first is op else make_tensor(first, tensor.value_index)

    def _compute_the_same(self, a: Op, b: Op) -> bool:
        compared = self._compared
        pending = [(a, b, False)]
        while pending:
            x, y, inputs_done = pending.pop()
            key = pair_of(x, y)
            if key in compared:
                continue
            pairs = [(s.op, t.op) for s, t in zip(x.flat, y.flat, strict=False) if s.op is not t.op]
            if inputs_done:
                compared[key] = all(compared[pair_of(s, t)][0] for s, t in pairs), x, y
            elif self._look_alike(x, y):
                pending.append((x, y, True))
                pending += [(s, t, False) for s, t in pairs]
            else:
                compared[key] = False, x, y
        return compared[pair_of(a, b)][0]

    def _look_alike(self, a: Op, b: Op) -> bool:
        """Whether two ops compute the same function. Their inputs are not compared here."""
        if a.type != b.type or value_key(a, _INDEX) != value_key(b, _INDEX):
            return False
        # Ops with one custom gradient are the same function, though none may be merged with a plain one.
        if a.node_def.attr.custom_gradient:
            return a.op_def.schema.pure and not self.memory.is_read_by(a)
        return self.is_pure(a) and not self.memory.is_overwritten(b)


def _commutes_exactly(op: Op) -> bool:
    """Whether swapping the operands changes neither value nor gradient."""
    return (
        op.op_def.schema.commutative
        and len(op.flat) == 2
        and op.type not in _FAVOURS_FIRST_OPERAND
        and op.flat[0].dtype is not tf.string
    )
