"""Reads a loop: what decides when it ends, and what each step adds to a variable."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import cast

from metatf.graph.program import Body
from metatf.graph.program.calls import functions_of
from metatf.meta.terms import Op, Tensor, behind_identities, constant_value, op_of, reachable
from metatf.ops.families import SUMS

Functions = Mapping[str | None, Body]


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

    def deciding_ops(self, producers: Callable[[Op], Iterable[Op]]) -> list[Op]:
        """The ops of both functions that the condition depends on, in this step or through earlier ones."""

        def sources(op: Op) -> Iterable[Op]:
            is_variable = id(op) in self.positions
            return [op_of(self.step.results[self.positions[id(op)]])] if is_variable else producers(op)

        return list(reachable([op_of(self.condition.results[0])], sources))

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
