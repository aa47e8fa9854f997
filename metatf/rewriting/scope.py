"""What a match may ask of the graph around it: which values are the same, and who uses what."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from metatf.graph.program.body import Body
from metatf.meta.terms.attrs import SHAPE_HINT
from metatf.meta.terms.core import Op, Tensor, Value, op_of

OUTPUT = "<output>"
"""The user of a graph's outputs."""


@dataclasses.dataclass(frozen=True)
class Miss:
    """Where a pattern stopped matching. `progress` counts the parts of it that had found a place."""

    progress: int
    at: Value
    field: str
    wanted: str
    found: str


class Scope:
    """One body, as the matcher sees it during one pass."""

    def __init__(self, body: Body, explaining: bool = False, memo: dict[Any, Any] | None = None) -> None:
        self.body = body
        self.memo = {} if memo is None else memo
        self.attempts = 0
        """How many alternatives the matcher has tried at the present place."""
        self.explaining = explaining
        self.nearest: Miss | None = None
        self.consulted = False
        """Whether an answer rested on who uses what, which a later rewrite in the pass may change."""
        self.origins: dict[int, Op] = {}
        """For each op rebuilt in this pass, the op that it stands for."""
        self.changes: list[tuple[Iterable[Op], Op, Value]] = []
        """Each rewrite that `users` has not seen yet: the new ops, the old op, and what replaced it."""
        self._users: dict[int, list[tuple[int | None, str]]] | None = None
        self._compared: dict[tuple[int, int], tuple[bool, Op, Op]] = {}
        self._first: dict[Any, Op] = {}

    def miss(self, registers: list[Any], at: Value, field: str, wanted: Any, found: Any) -> bool:
        """Note a failure, for `explain`. It returns `False`, so that a step can return it."""
        progress = sum(register is not None for register in registers) + (field != "op") / 2
        if self.nearest is None or progress > self.nearest.progress:
            self.nearest = Miss(progress, at, field, str(wanted), str(found))  # type: ignore[arg-type]
        return False

    def users(self, op: Op) -> list[tuple[int | None, str]]:
        """Each use of an op: the output's index (`None` for the op itself), and the user's type.

        After a rewrite it may list uses that have gone, but it misses none.
        """
        self.consulted = True
        if self._users is None:
            self._users = {}
            self._add_users(self.body.ops)
            for value in self.body.outputs:
                self._uses_of(op_of(value)).append((getattr(value, "value_index", None), OUTPUT))
        for fresh, old, new in self.changes:
            self._add_users(fresh)
            index = getattr(new, "value_index", None)
            moved = [(None if used is None else index, user) for used, user in self._uses_of(old)]
            self._uses_of(op_of(new)).extend(moved)
        self.changes.clear()
        return self._uses_of(op)

    def _uses_of(self, op: Op) -> list[tuple[int | None, str]]:
        assert self._users is not None
        return self._users.setdefault(id(self.origins.get(id(op), op)), [])

    def _add_users(self, ops: Iterable[Op]) -> None:
        for op in ops:
            for tensor in op.flat:
                self._uses_of(tensor.op).append((tensor.value_index, op.type))
            for control in op.control_inputs:
                self._uses_of(control).append((None, op.type))

    def same(self, a: Tensor, b: Tensor) -> bool:
        """Whether two tensors are one, or come from pure ops that differ only in their names."""
        return a.value_index == b.value_index and (a.op is b.op or self.same_op(a.op, b.op))

    def same_op(self, a: Op, b: Op) -> bool:
        if a is b or a.type != b.type:
            return a is b
        compared = self._compared
        pending = [(a, b, False)]
        while pending:
            x, y, inputs_done = pending.pop()
            key = id(x), id(y)
            if key in compared:
                continue
            pairs = [(s.op, t.op) for s, t in zip(x.flat, y.flat, strict=False) if s.op is not t.op]
            if inputs_done:
                compared[key] = all(compared[id(s), id(t)][0] for s, t in pairs), x, y
            elif _look_alike(x, y):
                pending.append((x, y, True))
                pending += [(s, t, False) for s, t in pairs]
            else:
                compared[key] = False, x, y
        return compared[id(a), id(b)][0]

    def first_like(self, op: Op) -> Op:
        """The first op that was asked about in this pass and computes just what `op` does."""
        attr = op.node_def.attr
        if not _is_function_of_inputs(op) or attr.holds_weights():
            return op
        inputs = [(id(tensor.op), tensor.value_index) for tensor in op.flat]
        if attr.schema.commutative and len(inputs) == 2 and op.flat[0].dtype != tf.string:
            inputs.sort()
        key = op.type, attr, op.node_def.device, tuple(inputs), frozenset(map(id, op.control_inputs))
        return self._first.setdefault(key, op)


def _is_function_of_inputs(op: Op) -> bool:
    """A reference to a variable may hold another value by the time that a second op reads it."""
    return op.op_def.schema.pure and not any(
        t.dtype is not None and t.dtype != t.dtype.base_dtype for t in op.flat
    )


def _look_alike(a: Op, b: Op) -> bool:
    if a.type != b.type or [t.value_index for t in a.flat] != [t.value_index for t in b.flat]:
        return False
    if not _is_function_of_inputs(a) or set(map(id, a.control_inputs)) != set(map(id, b.control_inputs)):
        return False
    mine, theirs = a.node_def.attr, b.node_def.attr
    return mine is theirs or mine.apart_from(_NOT_THE_VALUE) == theirs.apart_from(_NOT_THE_VALUE)


_NOT_THE_VALUE = (SHAPE_HINT, "_class")
