"""The distributive law, in the direction that saves an op."""

from __future__ import annotations

from metatf.extend import Tensor
from metatf.guards import is_unshared
from metatf.meta import mt, var
from metatf.meta.terms.types import TensorTerm
from metatf.patterns import any_of
from metatf.rewriting import Match
from metatf.rules.definitions import equation
from metatf.rules.precision import is_wide_float
from metatf.rules.ranks import may_regroup

x, a, b = var("x"), var("a"), var("b")


def plus_or_minus(left: Tensor, right: Tensor) -> TensorTerm:
    return any_of(left + right, left - right)


def a_and_b(m: Match) -> Tensor:
    """`a + b` or `a - b`, whichever the match is."""
    return a - b if m.root.op.type == "Sub" else a + b


common_factor = equation(
    plus_or_minus(x * a, x * b),
    lambda m: x * a_and_b(m),
    when=is_wide_float & may_regroup,
    pays=is_unshared,
    name="common_factor",
)
"""`x*a ± x*b` → `x * (a ± b)`. It saves a product."""

common_divisor = equation(
    plus_or_minus(a / x, b / x),
    lambda m: a_and_b(m) / x,
    when=is_wide_float & may_regroup,
    pays=is_unshared,
    name="common_divisor",
)
"""`a/x ± b/x` → `(a ± b) / x`. It saves a division."""

common_left_matrix = equation(
    plus_or_minus(mt.matmul(x, a), mt.matmul(x, b)),
    lambda m: mt.matmul(x, a_and_b(m)),
    when=is_wide_float,
    pays=is_unshared,
    name="common_left_matrix",
)
"""`x@a ± x@b` → `x @ (a ± b)`. It saves a matrix product."""

common_right_matrix = equation(
    plus_or_minus(mt.matmul(a, x), mt.matmul(b, x)),
    lambda m: mt.matmul(a_and_b(m), x),
    when=is_wide_float,
    pays=is_unshared,
    name="common_right_matrix",
)
"""`a@x ± b@x` → `(a ± b) @ x`. It saves a matrix product."""
