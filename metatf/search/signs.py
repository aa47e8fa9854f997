"""Keeps a sum of squares from falling below 0 by rounding, where a root or a logarithm is taken of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from metatf.extend import Tensor, fill_of, is_same
from metatf.meta import mt
from metatf.rewriting.egraph.bodies import Writer
from metatf.rewriting.egraph.classes import Classes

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
        if any(self.classes.nodes[it].term.op.type in _UNDEFINED_BELOW_ZERO for it in choices.values()):
            self._at_risk = self._non_negative(self.classes.all_members()) - self._non_negative(
                choices.values()
            )
        return super().chosen(choices)

    def over(self, number: int, operands: Sequence[Tensor]) -> Tensor:
        node = self.classes.nodes[number]
        if node.operands and node.term.op.type in _UNDEFINED_BELOW_ZERO:
            first, *rest = operands
            is_new = number >= self.classes.given or not is_same(first, node.original.op.flat[0])
            if is_new and first.dtype.is_floating and self.classes.find(node.operands[0]) in self._at_risk:
                operands = [mt.maximum(first, np.zeros((), first.dtype.as_numpy_dtype)), *rest]
        return super().over(number, operands)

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
