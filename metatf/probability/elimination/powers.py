"""Finds the tensors that are powers of a constrained value `u`, element by element."""

from __future__ import annotations

import dataclasses

import numpy as np

from metatf.extend import Elementwise, Op, Tensor, family_of
from metatf.probability.analysis.blocks import Focus
from metatf.probability.analysis.elements import inferred
from metatf.probability.analysis.models import Shape, static_shape, static_size
from metatf.probability.elimination.constraints import Constraint, with_plain_constraints

_OTHER, _ZERO = -1, -2
"""In place of an index: an element that does not depend on the argument, and one that is a constant zero."""
_EXPONENTS = {"Abs": 1.0, "Inv": -1.0, "Reciprocal": -1.0, "Rsqrt": -0.5, "Sqrt": 0.5, "Square": 2.0}
_SUMS = Elementwise.where(adds=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Monomial:
    """What a tensor is in terms of `u`. `indices` says which element of `u` each of its own goes with."""

    kind: str
    """It is "power" for `factor * u ** power`, "log" for its logarithm, or "raw" for the argument itself."""
    indices: np.ndarray
    power: float = 1.0
    has_factor: bool = False

    def changed(self, kind: str | None = None, by: float = 1.0, factor: bool = False) -> Monomial:
        indices = np.maximum(self.indices, _OTHER)
        return Monomial(kind or self.kind, indices, self.power * by, self.has_factor or factor)

    def broadcast(self, dims: Shape) -> Monomial:
        return dataclasses.replace(self, indices=np.broadcast_to(self.indices, dims))


class Powers:
    """The monomial of each tensor that has one, under one constraint."""

    def __init__(self, focus: Focus, constraint: Constraint) -> None:
        self._focus, self._graph, self._constraint = focus, focus.graph, constraint
        self._monomial = inferred(self._find)

    def of(self, term: Tensor, dims: Shape) -> Monomial | None:
        """A tensor as powers of `u` in all of its elements, broadcast to `dims`."""
        found = self._monomial(with_plain_constraints(term))
        is_power = found is not None and found.kind == "power" and np.all(found.indices >= 0)
        return found.broadcast(dims) if found and is_power else None

    def _find(self, term: Tensor) -> Monomial | None:
        op, focus = term.op, self._focus
        if term not in focus.inside or static_size(term) is None:
            return None
        if op is focus.argument.op:
            indices = np.where(focus.inside[term].reached, focus.inside[term].last, _OTHER).astype(int)
            return Monomial({"Identity": "power", "Exp": "log"}.get(self._constraint.op, "raw"), indices)
        if self._graph.copies(term) is not None:
            return self._copied(term)
        operands = [self._monomial(tensor) for tensor in op.flat if tensor in focus.inside]
        known = [operand for operand in operands if operand is not None]
        if len(known) < len(operands) or self._constraint.support == "real":
            return None  # the laws of powers do not hold for negative numbers
        if len(op.flat) == 1:
            return self._unary(op.type, known[0])
        if len(op.flat) != 2 or op.type not in Elementwise.types:
            return None
        if len(known) == 2:
            found = _of_two(op, *known)
        else:
            is_second = op.flat[1] in focus.inside
            found = _with_other(op, known[0], self._graph.number(op.flat[not is_second]), is_second)
        return found and found.broadcast(static_shape(term))

    def _copied(self, term: Tensor) -> Monomial | None:
        indices, parts = np.full(static_shape(term), _ZERO), []
        for copy in self._graph.copies(term) or ():
            if copy.source not in self._focus.inside:
                indices.flat[copy.targets] = _ZERO if self._graph.number(copy.source) == 0 else _OTHER
            elif (part := self._monomial(copy.source)) is not None:
                indices.flat[copy.targets] = part.indices.ravel()[copy.origins]
                parts.append(part)
            else:
                return None
        if len({(part.kind, part.power) for part in parts}) != 1:
            return None
        return Monomial(parts[0].kind, indices, parts[0].power, any(part.has_factor for part in parts))

    def _unary(self, op_type: str, a: Monomial) -> Monomial | None:
        if op_type in ("LogSoftmax", "Softmax"):
            shares = self._softmax(a) if self._constraint.support == "simplex" else None
            return shares and shares.changed("log" if op_type == "LogSoftmax" else "power")
        if a.kind == "raw":
            return a.changed("power") if op_type == self._constraint.op else None
        if a.kind == "log":
            return {"Exp": a.changed("power"), "Neg": a.changed(by=-1)}.get(op_type)
        if op_type in _EXPONENTS:
            return a.changed(by=_EXPONENTS[op_type])
        return a.changed("log") if op_type == "Log" else None

    def _softmax(self, a: Monomial) -> Monomial | None:
        if a.kind == "log":  # the shares add up to 1 already, if they are whole vectors
            return a if a.power == 1 and not a.has_factor and vector_groups(a.indices) is not None else None
        width, zero = a.indices.shape[-1], 0 if self._constraint.zero_first else -1
        groups = vector_groups(np.delete(a.indices, zero, -1))
        if a.kind != "raw" or groups is None or np.any(a.indices[..., zero] != _ZERO):
            return None
        return Monomial("power", groups[..., None] * width + np.arange(width))


def vector_groups(indices: np.ndarray) -> np.ndarray | None:
    """Which vector of the value each last axis is, if each is one whole vector in its own order."""
    width = indices.shape[-1]
    if not width or np.any(indices < 0):
        return None
    groups = indices[..., 0] // width
    return groups if np.array_equal(indices, groups[..., None] * width + np.arange(width)) else None


def _sign(op: Op, kind: str) -> int | None:
    """1 if an op of two operands multiplies monomials of this kind, and -1 if it divides them."""
    if kind == "log" and (signs := family_of(op).signs):
        return signs[1]
    return {"Mul": 1, "RealDiv": -1}.get(op.type) if kind == "power" else None


def _of_two(op: Op, a: Monomial, b: Monomial) -> Monomial | None:
    if a.kind != b.kind or np.any(np.maximum(a.indices, _OTHER) != np.maximum(b.indices, _OTHER)):
        return None
    if a.kind == "power" and op.type in _SUMS and a.power == b.power:
        return a.changed(factor=True)
    if (sign := _sign(op, a.kind)) is None or a.power + sign * b.power == 0:
        return None
    return a.changed(by=1 + sign * b.power / a.power, factor=b.has_factor)


def _with_other(op: Op, a: Monomial, number: float | None, is_second: bool) -> Monomial | None:
    """An op between a monomial and a tensor that is free of the argument, and perhaps one `number`."""
    if (op.type == "Mul" and number == 1) or (op.type in _SUMS and number == 0):
        return a
    if (sign := _sign(op, a.kind)) is not None:
        return a.changed(by=sign if is_second else 1, factor=number != (1 if a.kind == "power" else 0))
    if not number or (is_second and op.type != "Mul"):
        return None
    by = {("power", "Pow"): number, ("log", "Mul"): number, ("log", "RealDiv"): 1 / number}
    return a.changed(by=by[a.kind, op.type]) if (a.kind, op.type) in by else None
