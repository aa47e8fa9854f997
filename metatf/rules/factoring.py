"""The distributive law, in the direction that saves an op."""

from __future__ import annotations

from typing import Any

from metatf.meta import mt, var
from metatf.patterns import any_of
from metatf.rewriting import Match, Rule
from metatf.rules.guards import cautious, saves_work

x, a, b = var("x"), var("a"), var("b")


def plus_or_minus(left: Any, right: Any) -> Any:
    return any_of(left + right, left - right)


def a_and_b(m: Match) -> Any:
    """`a + b` or `a - b`, whichever the match is."""
    return a - b if m.root.op.type == "Sub" else a + b


common_factor = Rule(
    plus_or_minus(x * a, x * b), lambda m: x * a_and_b(m), when=saves_work, name="common_factor"
)
"""`x*a ± x*b` → `x * (a ± b)`. It saves a product."""

common_divisor = Rule(
    plus_or_minus(a / x, b / x), lambda m: a_and_b(m) / x, when=saves_work, name="common_divisor"
)
"""`a/x ± b/x` → `(a ± b) / x`. It saves a division."""

common_left_matrix = Rule(
    plus_or_minus(mt.matmul(x, a), mt.matmul(x, b)),
    lambda m: mt.matmul(x, a_and_b(m)),
    when=saves_work,
    name="common_left_matrix",
)
"""`x@a ± x@b` → `x @ (a ± b)`. It saves a matrix product."""

common_right_matrix = Rule(
    plus_or_minus(mt.matmul(a, x), mt.matmul(b, x)),
    lambda m: mt.matmul(a_and_b(m), x),
    when=saves_work,
    name="common_right_matrix",
)
"""`a@x ± b@x` → `(a ± b) @ x`. It saves a matrix product."""

RULES = cautious(common_factor, common_divisor, common_left_matrix, common_right_matrix)
