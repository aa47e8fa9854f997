"""The logarithm of a sum or a difference of exponentials, without forming them."""

from __future__ import annotations

import functools

import numpy as np

from metatf.extend import Elementwise, Op, Tensor, family_of, fill_of, value_of
from metatf.guards import guard, is_float
from metatf.meta import mt, var
from metatf.patterns import any_of, rest
from metatf.rewriting import Match, Rule, rule
from metatf.rules.cancellation import broadcast_against
from metatf.rules.compensation import is_uncompensated
from metatf.rules.conditions import broadcast_in_any_order, has_few_axes
from metatf.rules.definitions import applied, in_dtype, widened

x, y = var("x"), var("y")
exp, log = mt.exp, mt.log

where = mt.select
"""`Select` needs operands of one shape, but unlike `SelectV2` it takes any rank."""

Weighted = tuple[np.ndarray, Tensor]
"""The constant weight of a term of a sum, and the term."""

MOST_TERMS = 32
"""How many terms of one sum are looked at."""

_HEADROOM = 4
"""How far a sum stays below overflow, in the exponent, so that its reciprocal is a normal number."""

_SPLIT = -1
"""Above this, `1 - exp(x)` needs `expm1` to be exact. Below it, the logarithm needs `log1p`."""


def finite_or_zero(tensor: Tensor) -> Tensor:
    """`tensor`, with 0 where it is not finite. Subtracting that from an infinity gives no `nan`."""
    return where(mt.is_finite(tensor), tensor, mt.zeroslike(tensor))


def log1mexp(t: Tensor) -> Tensor:
    """`log(1 - exp(t))`. Each branch sees only its own range, so the other adds no `nan` to the gradient."""
    near_zero = log(-mt.expm1(mt.maximum(t, _SPLIT)))
    far_below = mt.log1p(-exp(mt.minimum(t, _SPLIT)))
    return where(t > _SPLIT, near_zero, far_below)


def log_add(a: Tensor, b: Tensor) -> Tensor:
    """`log(exp(a) + exp(b))`. With `maximum` and `abs`, the gradient would be wrong where `a == b`."""
    a, b = broadcast_against(a, b), broadcast_against(b, a)
    is_first = a >= b
    larger, smaller = where(is_first, a, b), where(is_first, b, a)
    return larger + mt.softplus(smaller - finite_or_zero(larger))


def log_subtract(a: Tensor, b: Tensor) -> Tensor:
    """`log(exp(a) - exp(b))`. The maximum keeps `-inf` from being subtracted from itself."""
    return a + log1mexp(b - mt.maximum(a, float(a.dtype.min)))


@guard
def is_one_branch(m: Match) -> bool:
    """The match is a branch of `log1mexp`, which is exact as it stands."""
    bound = "Minimum" if m.root.op.type == "Log1p" else "Maximum"
    return bool(m[x].op.type == bound and fill_of(m[x].op.flat[1]) == _SPLIT)


log_one_minus_exp = Rule(
    any_of(log(1 - exp(x)), log(-mt.expm1(x)), mt.log1p(-exp(x))),
    lambda m: log1mexp(m[x]),
    when=is_float & has_few_axes & is_uncompensated,
    pays=~is_one_branch,
    name="log_one_minus_exp",
)
"""`log(1 - exp(x))` → `log(-expm1(x))` near 0, and `log1p(-exp(x))` below -1. Either form alone loses every
digit at the other end."""

log_expm1 = Rule(
    log(mt.expm1(x)),
    lambda m: m[x] + log1mexp(-m[x]),
    when=is_float & has_few_axes & is_uncompensated,
    name="log_expm1",
)
"""`log(exp(x) - 1)` → `x + log(1 - exp(-x))`. This inverse of softplus overflows long before its result."""


def weight_of(tensor: Tensor) -> np.ndarray | None:
    """The value of a constant in float64, if it is finite and of one sign."""
    value = value_of(tensor)
    if value is None or not value.size or not np.isfinite(value).all():
        return None
    return value.astype(np.float64) if (value > 0).all() or (value < 0).all() else None


def parts_of(weight: np.ndarray, op: Op) -> list[Weighted]:
    """The weighted terms whose sum is `weight` times the result of `op`; none if `op` is not linear."""
    if op.type in Elementwise.types and (signs := family_of(op).signs):
        return [(sign * weight, operand) for sign, operand in zip(signs, op.flat, strict=True)]
    if op.type == "RealDiv" and (divisor := weight_of(op.flat[1])) is not None:
        return [(weight / divisor, op.flat[0])]
    for first, second in (op.flat, op.flat[::-1]) if op.type == "Mul" else ():
        if (factor := weight_of(first)) is not None:
            return [(weight * factor, second)]
    return []


@np.errstate(all="ignore")
def terms_of(total: Tensor) -> list[Weighted]:
    """The terms of a sum. Of a very long one, some are still partial sums."""
    pending, terms = [(np.ones(()), total)], []
    for weight, tensor in pending:
        parts = parts_of(weight, tensor.op) if len(pending) < 3 * MOST_TERMS else []
        pending += parts
        if not parts:
            terms.append((weight, tensor))
    return terms


def logarithm_of(weight: np.ndarray, term: Tensor) -> Tensor:
    """`log(weight * exp(x))` for an exponential. For a constant, its value is part of the weight."""
    offset = np.log(weight)
    constant = mt(np.asarray(offset, widened(term).dtype.as_numpy_dtype))
    if term.op.type != "Exp":
        return constant
    return widened(term.op.flat[0]) + constant if offset.ndim or offset else widened(term.op.flat[0])


def with_a_shift(m: Match, terms: list[Tensor], weights: list[np.ndarray]) -> Tensor | None:
    """The sum as written, scaled only where it would leave the dtype's range.

    Its terms may cancel, and would then magnify the rounding of any logarithm that was taken before.
    """
    exponents = [term.op.flat[0] for term in terms if term.op.type == "Exp"]
    is_shifted = any(
        each.op.type == "Sub" and each.op.flat[1].op.type == "StopGradient" for each in exponents
    )
    total_weight = max(1, sum(np.abs(weight).max() for weight in weights))
    room = np.log(float(m.root.dtype.max) / total_weight) - _HEADROOM
    if is_shifted or room < 1 or m.root.op.type == "Log1p":
        return None
    largest = functools.reduce(mt.maximum, exponents)
    largest = mt.maximum(largest, 0) if len(exponents) < len(terms) else largest
    excess = largest - mt.minimum(mt.maximum(largest, 0), float(room))
    shift = mt.stopgradient(mt.round(finite_or_zero(excess)))  # a whole number is subtracted exactly
    return log(scaled_down(m.root.op.flat[0], shift)) + shift


def scaled_down(total: Tensor, shift: Tensor) -> Tensor:
    """`total * exp(-shift)`, with the factor taken into each term."""
    op, parts = total.op, parts_of(np.ones(()), total.op)
    if not parts:
        return exp(op.flat[0] - shift) if op.type == "Exp" else total * exp(-shift)
    is_part = [any(operand is part for _, part in parts) for operand in op.flat]
    operands = [scaled_down(each, shift) if own else each for each, own in zip(op.flat, is_part, strict=True)]
    return applied(op, operands)


ANY_SUM = any_of(x + y, x - y, mt.addn([x, rest()]), x * y, x / y)


@rule(
    any_of(log(exp(x) + exp(y)), log(exp(x) - exp(y)), log(ANY_SUM), mt.log1p(ANY_SUM)),
    when=is_float & has_few_axes & is_uncompensated,
)
@np.errstate(all="ignore")
def log_add_exp(m: Match) -> Tensor | None:
    """`log(exp(x) ± exp(y) ± ...)` → `x + log(1 ± exp(y - x))`, for the larger `x`. The exponentials
    overflow, or underflow to 0."""
    terms = terms_of(m.root.op.flat[0])
    if m.root.op.type == "Log1p":
        terms.append((np.ones(()), mt(np.ones((), m.root.dtype.as_numpy_dtype))))
    if sum(term.op.type == "Exp" for _, term in terms) < 2:
        return None
    if not broadcast_in_any_order([m.root, *(term for _, term in terms)]):
        return None
    weights = []
    for weight, term in terms:
        value = 1 if term.op.type == "Exp" else weight_of(term)
        if value is None or not np.isfinite(np.log(np.abs(weight * value))).all():
            return None
        weights.append(weight * value)
    signs = [bool((weight > 0).all()) for weight in weights]
    if all(signs):
        logarithms = [logarithm_of(weight, term) for weight, (_, term) in zip(weights, terms, strict=True)]
        return in_dtype(functools.reduce(log_add, logarithms), m.root.dtype)
    if len(terms) == 2 and all(weight.ndim == 0 for weight in weights) and sorted(weights) == [-1, 1]:
        first, second = (widened(term.op.flat[0]) for _, term in (terms if signs[0] else terms[::-1]))
        return in_dtype(log_subtract(first, second), m.root.dtype)
    return with_a_shift(m, [term for _, term in terms], weights) if any(signs) else None
