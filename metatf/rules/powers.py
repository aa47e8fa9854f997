"""The laws of powers and roots."""

from __future__ import annotations

import numpy as np

from metatf.guards import guard, is_float, is_unshared
from metatf.meta import mt, var
from metatf.patterns import any_of, const
from metatf.rewriting import Match
from metatf.rules.conditions import is_wide_float, may_regroup
from metatf.rules.definitions import equation
from metatf.rules.laws import elementwise

x, a, b, n = var("x"), var("a"), var("b"), var("n")

first_power = equation(x**1, x, when=is_float, name="first_power")
"""`x ** 1` → `x`. Left by a norm or a polynomial of general degree."""

second_power = elementwise.power_of_two.forwards.where(name="second_power")
"""`x ** 2` → `square(x)`. `Pow` goes through a logarithm and an exponential."""

half_power = equation(x**0.5, mt.sqrt(x), when=is_float, name="half_power")
"""`x ** 0.5` → `sqrt(x)`. A root is cheaper than `Pow`."""

inverse_power = equation(x**-1, mt.reciprocal(x), when=is_float, name="inverse_power")
"""`x ** -1` → `reciprocal(x)`. A division is cheaper than `Pow`."""

inverse_root = equation(
    any_of(x**-0.5, 1 / mt.sqrt(x), mt.reciprocal(mt.sqrt(x))),
    mt.rsqrt(x),
    when=is_float,
    name="inverse_root",
)
"""`x ** -0.5`, `1 / sqrt(x)` → `rsqrt(x)`. One cheap op does it."""

root_of_square = equation(
    mt.sqrt(any_of(mt.square(x), x * x)), mt.abs(x), when=is_float, name="root_of_square"
)
"""`sqrt(square(x))` → `abs(x)`. The square overflows, and the gradient at 0 is `nan`."""

square_of_root = equation(mt.square(mt.sqrt(x)), x, when=is_float, name="square_of_root")
"""`square(sqrt(x))` → `x`. Left by a squared norm, whose gradient at 0 is then `nan`."""

power_product = equation(
    x**a * x**b, x ** (a + b), when=is_wide_float & may_regroup, pays=is_unshared, name="power_product"
)
"""`x**a * x**b` → `x ** (a + b)`. One power replaces two."""

power_quotient = equation(
    x**a / x**b, x ** (a - b), when=is_wide_float & may_regroup, pays=is_unshared, name="power_quotient"
)
"""`x**a / x**b` → `x ** (a - b)`. One power replaces two."""


@guard
def is_whole_power(m: Match) -> bool:
    """`(x ** 2) ** 0.5` is not `x`."""
    return bool(np.all(np.isfinite(m[n]) & (np.floor(m[n]) == m[n])))


power_of_power = equation(
    (x**a) ** const(n),
    x ** (a * n),
    when=is_wide_float & may_regroup & is_whole_power,
    pays=is_unshared,
    name="power_of_power",
)
"""`(x**a) ** n` → `x ** (a * n)`, for a whole `n`. One power replaces two."""
