"""Bounds on the rounding error of a form, as polynomials in the sizes of the tensors that it starts from.

`(x - mean) @ w` has the error `|x - mean| |w|`, and `x @ w - mean @ w` has `|x| |w| + |mean| |w|`, each times
the machine's epsilon. The first does not bound the second, whatever values the inputs have been seen to take.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from metatf.search.arithmetic import Quantity, is_compensation

Variable = tuple[int, str]
"""A quantity's serial number, with `"size"`, `"reciprocal"` or `"error"`."""
Polynomial = dict[tuple[Variable, ...], float]
"""The coefficient of each monomial. Only orders of magnitude matter, so addition keeps the larger one."""

_SLACK = 4
"""By what factor a coefficient may grow. Another order of rounding changes it by about this much."""
_MOST_MONOMIALS = 512


class Unbounded(Exception):
    """Two forms cannot be compared."""


def _added(polynomials: Iterable[Polynomial]) -> Polynomial:
    return _collected(item for polynomial in polynomials for item in polynomial.items())


def _multiplied(polynomials: Sequence[Polynomial], scale: float) -> Polynomial:
    if math.prod(map(len, polynomials)) > _MOST_MONOMIALS:
        raise Unbounded
    monomials = []
    for factors in itertools.product(*(polynomial.items() for polynomial in polynomials)):
        variables = sorted(variable for own, _ in factors for variable in own)
        monomials.append((tuple(variables), scale * math.prod(coefficient for _, coefficient in factors)))
    return _collected(monomials)


def _collected(monomials: Iterable[tuple[tuple[Variable, ...], float]]) -> Polynomial:
    result: Polynomial = {}
    for variables, coefficient in monomials:
        if coefficient > result.get(variables, 0.0):
            result[variables] = coefficient
    return result


def excess(new: Polynomial, old: Polynomial) -> Iterator[tuple[Variable, ...]]:
    """The monomials of the bound `new` that the bound `old` does not cover."""
    return (key for key, coefficient in new.items() if coefficient > _SLACK * old.get(key, 0.0))


class Bound(NamedTuple):
    """What is known of a quantity.

    Attributes:
        size: Its size.
        error: Its rounding error, over the machine's epsilon. It leaves out the last few digits of the
            quantity itself, which any form may round. What it inherits from a quantity that both forms use
            has that one's `"error"` as a variable.
        is_inexact: Whether those last digits may be rounded.
    """

    size: Polynomial
    error: Polynomial
    is_inexact: bool = False


@dataclasses.dataclass
class Bounds:
    """Computes the bound of each quantity of a form, from its inputs upwards.

    Attributes:
        same: Gives the quantity that stands for all equal ones.
        is_input: Whether a quantity counts as given, so that its operands are not read.
    """

    same: Callable[[Quantity], Quantity]
    is_input: Callable[[Quantity], bool]
    _known: dict[Quantity, Bound] = dataclasses.field(default_factory=dict, init=False)

    def __call__(self, quantity: Quantity) -> Bound:
        quantity = self.same(quantity)
        if quantity not in self._known:
            self._known[quantity] = Bound(_variable(quantity, "size"), {})  # a leaf's bound; also ends cycles
            if quantity.kind != "leaf":
                self._known[quantity] = self._computed(quantity)
        return self._known[quantity]

    def _computed(self, quantity: Quantity) -> Bound:
        if quantity.kind == "reciprocal":
            return Bound(_variable(self.same(quantity.operands[0]), "reciprocal"), {})
        if self.is_input(quantity):
            return self._of_input(quantity)
        return self._of_op(quantity, list(map(self, quantity.operands)))

    def _of_input(self, quantity: Quantity) -> Bound:
        return Bound(_variable(quantity, "size"), _variable(quantity, "error"))

    def _of_op(self, quantity: Quantity, operands: list[Bound]) -> Bound:
        raise NotImplementedError


def _variable(quantity: Quantity, role: str) -> Polynomial:
    return {((quantity.serial, role),): 1.0}


def _propagated(quantity: Quantity, operands: list[Bound]) -> tuple[Polynomial, Polynomial]:
    """The size of an op's terms, and the error that it inherits from its operands."""
    sizes = [operand.size for operand in operands]
    if quantity.kind in ("sum", "choice"):
        return _added(sizes), _added(operand.error for operand in operands)
    errors = (
        _multiplied([*sizes[:at], operand.error, *sizes[at + 1 :]], quantity.scale)
        for at, operand in enumerate(operands)
    )
    return _multiplied(sizes, quantity.scale), _added(errors)


@dataclasses.dataclass
class AtMost(Bounds):
    """An upper bound on the error of a new form. The quantities that it shares with the old form add none."""

    shared: Collection[Quantity]

    def _of_op(self, quantity: Quantity, operands: list[Bound]) -> Bound:
        size, error = _propagated(quantity, operands)
        if quantity.can_cancel and quantity.kind == "contraction":
            error = _added([error, size])
        elif quantity.can_cancel:
            error = _added([error, *(operand.size for operand in operands if operand.is_inexact)])
        is_inexact = quantity.rounds or any(operand.is_inexact for operand in operands)
        return Bound(size, error, is_inexact and quantity not in self.shared)


@dataclasses.dataclass
class AtLeast(Bounds):
    """A lower bound on the error of the old form, which counts only the roundings that are sure to happen.

    The `exact` quantities are inputs whose errors do not count.
    """

    exact: Collection[Quantity]

    def _of_input(self, quantity: Quantity) -> Bound:
        size, error, _ = super()._of_input(quantity)
        if quantity in self.exact:
            return Bound(size, {})
        return Bound(size, _added([error, size]) if quantity.is_rounded else error, quantity.is_rounded)

    def _of_op(self, quantity: Quantity, operands: list[Bound]) -> Bound:
        is_rounded = quantity.is_rounded and (
            quantity.kind == "contraction"
            or all(
                bound.is_inexact
                for operand, bound in zip(quantity.operands, operands, strict=True)
                if operand.is_rounded
            )
        )
        if quantity.kind == "sum":
            if is_compensation(quantity, self.same):
                raise Unbounded
            operands = [
                bound if quantity.lends_error(operand) else Bound(bound.size, _inherited(bound.error))
                for operand, bound in zip(quantity.operands, operands, strict=True)
            ]
        size, error = _propagated(quantity, operands)
        if is_rounded or quantity.is_summed:
            error = _added([error, size])
        if quantity.can_cancel:
            size = _variable(quantity, "size")
        return Bound(size, error, is_rounded)


def error_source(variables: tuple[Variable, ...]) -> int | None:
    """The serial number of the quantity whose error is a factor of a monomial; `None` if there is none."""
    return next((serial for serial, role in variables if role == "error"), None)


def _inherited(error: Polynomial) -> Polynomial:
    """The part of an error that comes from the errors of inputs."""
    return {variables: it for variables, it in error.items() if error_source(variables) is not None}
