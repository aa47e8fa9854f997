"""The logarithm of a sum or a difference of exponentials, without forming them."""

from __future__ import annotations

import functools

import numpy as np

from metatf.meta import mt, var
from metatf.meta.facts import fill_of, value_of
from metatf.meta.terms.types import Tensor
from metatf.patterns import any_of, rest
from metatf.rewriting import Match, Rule
from metatf.rewriting.guards import guard, is_float

x, y = var("x"), var("y")
exp, log, where = mt.exp, mt.log, mt.selectv2

MOST_TERMS = 32
"""How many terms of one sum are looked at."""

_SPLIT = -1
"""Above this, `1 - exp(x)` needs `expm1` to be exact. Below it, the logarithm needs `log1p`."""


def finite_or_zero(tensor: Tensor) -> Tensor:
    """What can be subtracted from an infinity without giving `nan`."""
    return where(mt.is_finite(tensor), tensor, mt.zeroslike(tensor))


def log1mexp(t: Tensor) -> Tensor:
    """`log(1 - exp(t))`. Each branch sees only its own range, so the other adds no `nan` to the gradient."""
    near_zero = log(-mt.expm1(mt.maximum(t, _SPLIT)))
    far_below = mt.log1p(-exp(mt.minimum(t, _SPLIT)))
    return where(t > _SPLIT, near_zero, far_below)


def log_add(a: Tensor, b: Tensor) -> Tensor:
    """`log(exp(a) + exp(b))`. With `maximum` and `abs`, the gradient would be wrong where `a == b`."""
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
    when=is_float,
    pays=~is_one_branch,
    name="log_one_minus_exp",
)
"""`log(1 - exp(x))` → `log(-expm1(x))` near 0, and `log1p(-exp(x))` below -1. Either form alone loses every
digit at the other end."""

log_expm1 = Rule(log(mt.expm1(x)), lambda m: m[x] + log1mexp(-m[x]), when=is_float, name="log_expm1")
"""`log(exp(x) - 1)` → `x + log(1 - exp(-x))`. This inverse of softplus overflows long before its result."""


def signed_terms(total: Tensor) -> list[tuple[int, Tensor]]:
    """The terms of a sum, each with its sign. Of a very long one, some are still partial sums."""
    pending, terms = [(1, total)], []
    for sign, tensor in pending:
        op, has_room = tensor.op, len(pending) < 2 * MOST_TERMS
        if op.type in ("Add", "AddV2", "AddN") and has_room:
            pending += [(sign, operand) for operand in op.flat]
        elif op.type == "Sub" and has_room:
            pending += [(sign, op.flat[0]), (-sign, op.flat[1])]
        elif op.type == "Neg" and has_room:
            pending.append((-sign, op.flat[0]))
        else:
            terms.append((sign, tensor))
    return terms


def log_of_constant(tensor: Tensor) -> Tensor | None:
    value = value_of(tensor)
    if value is None or not ((value > 0) & np.isfinite(value)).all():
        return None
    return mt(np.log(value.astype(np.float64)).astype(value.dtype))


def exponent_of(term: Tensor) -> Tensor | None:
    """The logarithm of `exp(t)` or of `c * exp(t)`, for a positive constant `c`."""
    if term.op.type == "Exp":
        return term.op.flat[0]
    if term.op.type == "Mul":
        for weight, power in (term.op.flat, term.op.flat[::-1]):
            if power.op.type == "Exp" and (log_weight := log_of_constant(weight)) is not None:
                return power.op.flat[0] + log_weight
    return None


def in_log_space(m: Match) -> Tensor | None:
    """The root's logarithm, if its terms are two or more exponentials, and else only positive constants."""
    terms = signed_terms(m.root.op.flat[0])
    if m.root.op.type == "Log1p":
        terms.append((1, mt(np.ones((), m.root.dtype.as_numpy_dtype))))
    exponents = [exponent_of(term) for _, term in terms]
    if sum(exponent is not None for exponent in exponents) < 2:
        return None
    added: list[Tensor] = []
    subtracted: list[Tensor] = []
    for (sign, term), exponent in zip(terms, exponents, strict=True):
        logarithm = log_of_constant(term) if exponent is None else exponent
        if logarithm is None:
            return None
        (added if sign > 0 else subtracted).append(logarithm)
    if not added:
        return None
    total = functools.reduce(log_add, added)
    return log_subtract(total, functools.reduce(log_add, subtracted)) if subtracted else total


ANY_SUM = any_of(x + y, x - y, mt.addn([x, rest()]))

log_add_exp = Rule(
    any_of(log(exp(x) + exp(y)), log(exp(x) - exp(y)), log(ANY_SUM), mt.log1p(ANY_SUM)),
    in_log_space,
    when=is_float,
    name="log_add_exp",
)
"""`log(exp(x) ± exp(y) ± ...)` → `x + log(1 ± exp(y - x))`, for the larger `x`. The exponentials overflow, or
underflow to 0."""

RULES = [log_one_minus_exp, log_expm1, log_add_exp]
