"""The logarithm of a sum or a difference of exponentials, without forming them."""

from __future__ import annotations

import functools

import numpy as np

from metatf.extend import Op, Tensor, fill_of, value_of
from metatf.guards import guard, is_float
from metatf.meta import mt, var
from metatf.patterns import any_of, rest
from metatf.rewriting import Match, Rule
from metatf.rules.cancellation import stretched
from metatf.rules.ranks import broadcast_in_any_order, has_few_axes

x, y = var("x"), var("y")
exp, log = mt.exp, mt.log

where = mt.select
"""It takes operands of one shape, but of any rank, which `SelectV2` does not."""

Weighted = tuple[np.ndarray, Tensor]
"""A term of a sum, after its constant weight."""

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
    a, b = stretched(a, b), stretched(b, a)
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
    when=is_float & has_few_axes,
    pays=~is_one_branch,
    name="log_one_minus_exp",
)
"""`log(1 - exp(x))` → `log(-expm1(x))` near 0, and `log1p(-exp(x))` below -1. Either form alone loses every
digit at the other end."""

log_expm1 = Rule(
    log(mt.expm1(x)), lambda m: m[x] + log1mexp(-m[x]), when=is_float & has_few_axes, name="log_expm1"
)
"""`log(exp(x) - 1)` → `x + log(1 - exp(-x))`. This inverse of softplus overflows long before its result."""


def weight_of(tensor: Tensor) -> np.ndarray | None:
    """The value of a constant in float64, if it is finite and of one sign."""
    value = value_of(tensor)
    if value is None or not value.size or not np.isfinite(value).all():
        return None
    return value.astype(np.float64) if (value > 0).all() or (value < 0).all() else None


def parts_of(weight: np.ndarray, op: Op) -> list[Weighted]:
    """What `weight` times the result of `op` is the sum of; nothing if `op` is not linear."""
    if op.type in ("Add", "AddV2", "AddN"):
        return [(weight, operand) for operand in op.flat]
    if op.type == "Sub":
        return [(weight, op.flat[0]), (-weight, op.flat[1])]
    if op.type == "Neg":
        return [(-weight, op.flat[0])]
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


@np.errstate(all="ignore")
def in_log_space(m: Match) -> Tensor | None:
    """The root's logarithm, if its terms are two or more exponentials, and else only constants."""
    dtype, terms = m.root.dtype.as_numpy_dtype, terms_of(m.root.op.flat[0])
    if m.root.op.type == "Log1p":
        terms.append((np.ones(()), mt(np.ones((), dtype))))
    if sum(term.op.type == "Exp" for _, term in terms) < 2:
        return None
    if not broadcast_in_any_order([m.root, *(term for _, term in terms)]):
        return None
    added: list[Tensor] = []
    subtracted: list[Tensor] = []
    for weight, term in terms:
        value = 1 if term.op.type == "Exp" else weight_of(term)
        if value is None or not np.isfinite(offset := np.log(np.abs(weight * value))).all():
            return None
        logarithm = mt(np.asarray(offset, dtype))
        if term.op.type == "Exp":
            logarithm = term.op.flat[0] + logarithm if offset.ndim or offset else term.op.flat[0]
        (added if (weight * value > 0).all() else subtracted).append(logarithm)
    if not added:
        return None
    total = functools.reduce(log_add, added)
    return log_subtract(total, functools.reduce(log_add, subtracted)) if subtracted else total


ANY_SUM = any_of(x + y, x - y, mt.addn([x, rest()]), x * y, x / y)

log_add_exp = Rule(
    any_of(log(exp(x) + exp(y)), log(exp(x) - exp(y)), log(ANY_SUM), mt.log1p(ANY_SUM)),
    in_log_space,
    when=is_float & has_few_axes,
    name="log_add_exp",
)
"""`log(exp(x) ± exp(y) ± ...)` → `x + log(1 ± exp(y - x))`, for the larger `x`. The exponentials overflow, or
underflow to 0."""

RULES = [log_one_minus_exp, log_expm1, log_add_exp]
