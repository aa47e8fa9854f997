"""Reads the calls and loops of a program: which functions they reach, and what decides when a loop ends."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

from metatf.graph.program.body import Body
from metatf.graph.program.calls import CALLERS, functions_of
from metatf.meta.terms.core import Op, Tensor, Value, op_of
from metatf.meta.terms.dtypes import constant_value
from metatf.meta.terms.traversal import behind_identities
from metatf.ops.families import SUMS

Functions = Mapping[str | None, Body]


def called_functions(ops: Sequence[Op], functions: Functions) -> set[str | None]:
    """The functions that some ops call, however indirectly."""
    found: set[str | None] = set()
    pending = list(ops)
    for op in pending:
        for name in set(op.node_def.callees()) & functions.keys() - found:
            found.add(name)
            pending += functions[name].ops
    return found


def is_loop(op: Op) -> bool:
    return op.type in CALLERS and CALLERS[op.type].is_loop


def upstream(values: Iterable[Value], operands: Callable[[Op], Iterable[Value]]) -> list[Op]:
    """The ops of `values`, and all that they lead to by way of `operands`."""
    found: dict[int, Op] = {}
    pending = list(map(op_of, values))
    for op in pending:
        if id(op) not in found:
            found[id(op)] = op
            pending += map(op_of, operands(op))
    return list(found.values())


class Loop:
    """A `While` op with its two functions. The inputs of those are the loop's variables."""

    def __init__(self, op: Op, functions: Functions) -> None:
        self.op = op
        self.condition, self.step = (functions[name] for name in functions_of(op))
        self.positions = {
            id(variable): position
            for body in (self.condition, self.step)
            for position, variable in enumerate(body.inputs)
        }

    def deciding_ops(self, operands: Callable[[Op], Iterable[Value]]) -> list[Op]:
        """The ops of both functions that the condition depends on, in this step or through earlier ones."""

        def sources(op: Op) -> Iterable[Value]:
            return [self.step.results[self.positions[id(op)]]] if id(op) in self.positions else operands(op)

        return upstream(self.condition.results[:1], sources)

    def increment(self, variable: Op) -> float:
        """The constant that each step adds to a variable; `nan` if the step does anything else to it."""
        position = self.positions[id(variable)]
        old, new = self.step.inputs[position], behind_identities(cast(Tensor, self.step.results[position])).op
        if new is old:
            return 0
        others = [t for t in new.flat if behind_identities(t).op is not old]
        is_sum = new.type in SUMS and len(new.flat) == 2 and len(others) == 1
        amount = constant_value(others[0]) if is_sum else None
        return math.nan if amount is None or amount.size != 1 else amount.item()
