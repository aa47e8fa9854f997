"""Keeps a sum of squares from falling below 0 by rounding, before a root, a logarithm or an epsilon."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from metatf.extend import Tensor, fill_of, is_same
from metatf.meta import mt
from metatf.rewriting.egraph.bodies import Writer
from metatf.rewriting.egraph.classes import Classes
from metatf.rules.laws.rounding import is_epsilon

_UNDEFINED_BELOW_ZERO = frozenset(["Log", "Pow", "Rsqrt", "Sqrt"])
_NEVER_NEGATIVE = frozenset(["Abs", "Exp", "L2Loss", "Relu", "Sigmoid", "Square", "SquaredDifference"])
_LIKE_ALL_OPERANDS = frozenset(["Add", "AddN", "AddV2", "Minimum", "Mul", "RealDiv"])
_LIKE_THE_FIRST = frozenset(
    "ExpandDims GatherV2 Identity Max Mean Min Reshape Squeeze StridedSlice Sum Transpose".split()  # noqa: SIM905
)


class SignKeepingWriter(Writer):
    """Writes `sqrt(maximum(d, 0))` where one form of `d` cannot be negative, and the chosen one can."""

    def __init__(self, classes: Classes) -> None:
        super().__init__(classes)
        self._at_risk: set[int] = set()

    def chosen(self, choices: Mapping[int, int]) -> dict[int, Tensor]:
        if any(self._sensitive_operand(it) is not None for it in choices.values()):
            self._at_risk = self._non_negative(self.classes.all_members()) - self._non_negative(
                choices.values()
            )
        return super().chosen(choices)

    def over(self, number: int, operands: Sequence[Tensor]) -> Tensor:
        node = self.classes.nodes[number]
        at = self._sensitive_operand(number)
        if at is not None and self.classes.find(node.operands[at]) in self._at_risk:
            operand = operands[at]
            is_new = number >= self.classes.given or not is_same(operand, node.original.op.flat[at])
            if is_new and operand.dtype.is_floating:
                clipped = mt.maximum(operand, np.zeros((), operand.dtype.as_numpy_dtype))
                operands = [*operands[:at], clipped, *operands[at + 1 :]]
        return super().over(number, operands)

    def _sensitive_operand(self, number: int) -> int | None:
        """The position of the operand that must not be rounded to below 0, if the node has one."""
        node = self.classes.nodes[number]
        op = node.term.op
        if node.operands and op.type in ("Add", "AddV2"):
            return next((1 - at for at, operand in enumerate(op.flat) if is_epsilon(operand)), None)
        return 0 if node.operands and op.type in _UNDEFINED_BELOW_ZERO else None

    def _non_negative(self, numbers: Iterable[int]) -> set[int]:
        """The classes that these nodes show to be 0 or more, whatever the rounding."""
        pending, found = list(numbers), set[int]()
        while shown := {self.classes.find(it) for it in pending if self._is_non_negative(it, found)}:
            found |= shown
            pending = [it for it in pending if self.classes.find(it) not in found]
        return found

    def _is_non_negative(self, number: int, known: set[int]) -> bool:
        node = self.classes.nodes[number]
        op_type, operands = node.term.op.type, list(map(self.classes.find, node.operands))
        if not operands:
            fill = fill_of(node.term) if getattr(node.term.dtype, "is_floating", False) else None
            return fill is not None and bool(fill >= 0)
        if op_type in _NEVER_NEGATIVE or (op_type == "Mul" and operands[0] == operands[1]):
            return True
        if op_type == "Maximum":
            return not known.isdisjoint(operands)
        if op_type in _LIKE_ALL_OPERANDS:
            return known.issuperset(operands)
        return op_type in _LIKE_THE_FIRST and operands[0] in known
