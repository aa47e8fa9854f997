"""Terms that cancel in a sum, and factors that cancel in a quotient."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

from metatf.meta import mt, var
from metatf.patterns import any_of
from metatf.rewriting import Match, Rule
from metatf.rules.guards import cautious, is_float, saves_work, stretched

x, y = var("x"), var("y")

OTHERS = [var(name) for name in "abcdef"]
"""What lies beside `y` at each level of brackets."""


def holding_y(join: Any) -> Any:
    """A sum or product with `y` in it. `sum_of` would walk the whole of a long sum at each of its ops."""
    return any_of(*list(itertools.accumulate(OTHERS, join, initial=y))[1:])


SUM, PRODUCT = holding_y(operator.add), holding_y(operator.mul)


def joined(m: Match, join: Any) -> Any:
    """What remains of a sum or product without `y`, in the shape that it had."""
    return stretched(functools.reduce(join, [m[other] for other in OTHERS if other in m]), m[y])


def is_no_more_work(m: Match) -> bool:
    """Joining several terms again is extra work if the old sum or product stays."""
    return saves_work(m) if OTHERS[1] in m else is_float(m)


minus_itself = Rule(any_of(x - x, x + -x), mt.zeroslike(x), when=is_float, name="minus_itself")
"""`x - x` → `0`. Whatever computes `x` may go too."""

cancel_term = Rule(
    any_of(SUM - y, SUM + -y),
    lambda m: joined(m, operator.add),
    when=is_no_more_work,
    name="cancel_term",
)
"""`(x + y + ...) - y` → `x + ...`. A large `y` rounds `x` away."""

cancel_minuend = Rule(
    y - SUM,
    lambda m: -joined(m, operator.add),
    when=is_no_more_work,
    name="cancel_minuend",
)
"""`y - (x + y + ...)` → `-(x + ...)`. A large `y` rounds `x` away."""

add_back = Rule(
    any_of((x - y) + y, y - (y - x)), lambda m: stretched(m[x], m[y]), when=is_float, name="add_back"
)
"""`(x - y) + y`, `y - (y - x)` → `x`. Left by a shift and its inverse."""

over_itself = Rule(x / x, mt.oneslike(x), when=is_float, name="over_itself")
"""`x / x` → `1`. Whatever computes `x` may go too."""

cancel_factor = Rule(
    PRODUCT / y,
    lambda m: joined(m, operator.mul),
    when=is_no_more_work,
    name="cancel_factor",
)
"""`(x * y * ...) / y` → `x * ...`. The product may overflow, and `y` may be 0."""

cancel_numerator = Rule(
    y / PRODUCT,
    lambda m: mt.reciprocal(joined(m, operator.mul)),
    when=is_no_more_work,
    name="cancel_numerator",
)
"""`y / (x * y * ...)` → `1 / (x * ...)`. The product may overflow, and `y` may be 0."""

multiply_back = Rule(
    any_of((x / y) * y, y / (y / x)), lambda m: stretched(m[x], m[y]), when=is_float, name="multiply_back"
)
"""`(x / y) * y`, `y / (y / x)` → `x`. Left by a scaling and its inverse."""

over_reciprocal = Rule(x / any_of(mt.reciprocal(y), 1 / y), x * y, when=is_float, name="over_reciprocal")
"""`x / (1 / y)` → `x * y`. One product replaces two divisions."""

double_reciprocal = Rule(
    mt.reciprocal(any_of(mt.reciprocal(x), 1 / x)), x, when=is_float, name="double_reciprocal"
)
"""`reciprocal(reciprocal(x))` → `x`. Left where a precision becomes a variance and back."""

RULES = cautious(
    *(minus_itself, cancel_term, cancel_minuend, add_back),
    *(over_itself, cancel_factor, cancel_numerator, multiply_back, over_reciprocal, double_reciprocal),
)
