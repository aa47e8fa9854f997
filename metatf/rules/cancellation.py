"""Terms that cancel in a sum, and factors that cancel in a quotient."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable

from metatf.extend import Tensor, TensorTerm, covers
from metatf.guards import guard, is_float, is_unshared
from metatf.meta import mt, var
from metatf.patterns import any_of
from metatf.rewriting import Match
from metatf.rules.conditions import is_wide_float, may_regroup
from metatf.rules.definitions import equation

x, y = var("x"), var("y")

OTHERS = [var(name) for name in "abcdef"]
"""The operand beside `y` at each level of brackets."""


Join = Callable[[TensorTerm, TensorTerm], Tensor]


def holding_y(join: Join) -> TensorTerm:
    """A sum or product with `y` in it. `sum_of` would walk the whole of a long sum at each of its ops."""
    return any_of(*list(itertools.accumulate(OTHERS, join, initial=y))[1:])


SUM, PRODUCT = holding_y(operator.add), holding_y(operator.mul)


def broadcast_against(rest: Tensor, like: Tensor) -> Tensor:
    """`rest`, in the shape that broadcasting against `like` gives it."""
    return rest if covers(rest, like) else rest + mt.zeroslike(like)


def without_y(m: Match, join: Join) -> Tensor:
    """What remains of a sum or product without `y`, in the shape that it had."""
    return broadcast_against(functools.reduce(join, [m[other] for other in OTHERS if other in m]), m[y])


@guard
def leaves_one(m: Match) -> bool:
    """Only one term or factor remains. Joining several again would make new values, and cost work."""
    return OTHERS[1] not in m


can_cancel = (is_wide_float & may_regroup) | (is_float & leaves_one)
is_no_more_work = leaves_one | is_unshared


minus_itself = equation(any_of(x - x, x + -x), mt.zeroslike(x), when=is_float, name="minus_itself")
"""`x - x` → `0`. Whatever computes `x` may go too."""

cancel_term = equation(
    any_of(SUM - y, SUM + -y),
    lambda m: without_y(m, operator.add),
    when=can_cancel,
    pays=is_no_more_work,
    name="cancel_term",
)
"""`(x + y + ...) - y` → `x + ...`. A large `y` rounds `x` away."""

cancel_minuend = equation(
    y - SUM,
    lambda m: -without_y(m, operator.add),
    when=can_cancel,
    pays=is_no_more_work,
    name="cancel_minuend",
)
"""`y - (x + y + ...)` → `-(x + ...)`. A large `y` rounds `x` away."""

add_back = equation(
    any_of((x - y) + y, y - (y - x)), lambda m: broadcast_against(m[x], m[y]), when=is_float, name="add_back"
)
"""`(x - y) + y`, `y - (y - x)` → `x`. Left by a shift and its inverse."""

over_itself = equation(x / x, mt.oneslike(x), when=is_float, name="over_itself")
"""`x / x` → `1`. Whatever computes `x` may go too."""

cancel_factor = equation(
    PRODUCT / y,
    lambda m: without_y(m, operator.mul),
    when=can_cancel,
    pays=is_no_more_work,
    name="cancel_factor",
)
"""`(x * y * ...) / y` → `x * ...`. The product may overflow, and `y` may be 0."""

cancel_numerator = equation(
    y / PRODUCT,
    lambda m: mt.reciprocal(without_y(m, operator.mul)),
    when=can_cancel,
    pays=is_no_more_work,
    name="cancel_numerator",
)
"""`y / (x * y * ...)` → `1 / (x * ...)`. The product may overflow, and `y` may be 0."""

multiply_back = equation(
    any_of((x / y) * y, y / (y / x)),
    lambda m: broadcast_against(m[x], m[y]),
    when=is_float,
    name="multiply_back",
)
"""`(x / y) * y`, `y / (y / x)` → `x`. Left by a scaling and its inverse."""

over_reciprocal = equation(x / any_of(mt.reciprocal(y), 1 / y), x * y, when=is_float, name="over_reciprocal")
"""`x / (1 / y)` → `x * y`. One product replaces two divisions."""

double_reciprocal = equation(
    mt.reciprocal(any_of(mt.reciprocal(x), 1 / x)), x, when=is_float, name="double_reciprocal"
)
"""`reciprocal(reciprocal(x))` → `x`. Left where a precision becomes a variance and back."""
