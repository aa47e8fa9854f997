"""Sums of exponentials, which stay finite once the largest exponent is subtracted.

Each term may then be 1, and float16 cannot count far. So in half precision the new sums take float32.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from metatf.extend import Family, Tensor, TensorTerm, is_same, value_of
from metatf.guards import No, guard, is_float
from metatf.meta import mt, var
from metatf.patterns import any_of, bind, const
from metatf.rewriting import Match, Rule, rule
from metatf.rules.compensation import is_uncompensated
from metatf.rules.conditions import MOST_BROADCAST_AXES, WIDE_FLOATS, exceeds, has_few_axes
from metatf.rules.definitions import in_dtype, widened
from metatf.rules.log_sums import finite_or_zero

x, total, perm, every = var("x"), var("total"), var("perm"), var("every")
axes, listed, keep, restored = var("axes"), var("listed"), var("keep"), var("restored")
exp, log = mt.exp, mt.log

ALL_AXES = bind(every, mt.range(0, mt.rank(exp(x)), 1))
AXES = bind(axes, any_of(const(listed), ALL_AXES, var()))
SUM_EXP, MEAN_EXP = mt.sum(exp(x), AXES, keep_dims=keep), mt.mean(exp(x), AXES, keep_dims=keep)
QUOTIENT = exp(x) / bind(total, any_of(SUM_EXP, mt.expanddims(SUM_EXP, const(restored))))

_AROUND_A_MAXIMUM = {
    "Identity": 0,
    "StopGradient": 0,
    "Round": 0,
    "Reshape": 0,
    "ExpandDims": 0,
    "Select": 1,
    "SelectV2": 1,
}
"""Which input of each op leads on to the maximum, in the ways that people write the shift."""


def shift(m: Match, values: Tensor) -> Tensor:
    """The maximum along the axes, or 0 where subtracting it would give `nan`."""
    return mt.stopgradient(finite_or_zero(mt.max(values, m[axes], keep_dims=True)))


@guard
def is_shifted(m: Match) -> bool:
    """Whether `x` is something minus its own maximum along the summed axes."""
    if m[x].op.type != "Sub":
        return False
    values, largest = m[x].op.flat
    for _ in range(len(_AROUND_A_MAXIMUM)):
        if largest.op.type in _AROUND_A_MAXIMUM:
            largest = largest.op.flat[_AROUND_A_MAXIMUM[largest.op.type]]
    return largest.op.type == "Max" and is_same(largest.op.flat[0], values) and is_over_axes(m, largest)


def is_over_axes(m: Match, reduction: Tensor) -> bool:
    """Whether a reduction is over the summed axes. Axes that are computed at run time are assumed to be."""
    theirs = value_of(reduction.op.flat[1])
    return listed not in m or theirs is None or from_the_back(m, theirs) == from_the_back(m, m[listed])


def from_the_back(m: Match, given: np.ndarray) -> list[int]:
    """Axes of `x` in order, counted from the back if its rank is known."""
    rank = m[x].shape.rank or 0
    return sorted({axis - rank if axis >= 0 else axis for axis in given.ravel().tolist()})


@guard
def is_softmax(m: Match) -> bool:
    """Whether the sum lines up again with the axes that it was taken over."""
    if restored in m:
        return not m[keep] and listed in m and from_the_back(m, m[listed]) == from_the_back(m, m[restored])
    if m[keep] or every in m or m[total].shape.dims == ():
        return True
    leading = from_the_back(m, np.arange(m[listed].size)) if listed in m else None
    return leading is not None and from_the_back(m, m[listed]) == leading


@guard
def can_be_shifted(m: Match) -> bool | No:
    """The maximum has to broadcast along each run of summed axes, and not along the runs between them."""
    if not exceeds(m[x], MOST_BROADCAST_AXES) or every in m:
        return True
    if listed in m:
        summed = np.isin(np.arange(-m[x].shape.rank, 0), from_the_back(m, m[listed]))
        if 1 + np.count_nonzero(np.diff(summed)) <= MOST_BROADCAST_AXES:
            return True
    return No(f"the maximum may have to broadcast over more than {MOST_BROADCAST_AXES} axes")


has_kernels = is_float & has_few_axes & can_be_shifted


@rule(log(any_of(SUM_EXP, MEAN_EXP)), when=has_kernels & is_uncompensated, pays=~is_shifted)
def log_sum_exp(m: Match) -> Tensor:
    """`log(sum(exp(x)))` → `log(sum(exp(x - max(x)))) + max(x)`, and so for a mean. The sum overflows, or
    underflows to 0."""
    values = widened(m[x])
    largest, reduction = shift(m, values), m.root.op.flat[0].op.type
    if reduction == "Mean":
        largest = mt.round(largest)  # a tiny shift is lost in `exp`, and would then be added to the result
    total = getattr(mt, reduction)(exp(values - largest), m[axes], keep_dims=m[keep])
    # Summing over axes of size 1 drops them, even if they are only known at run time.
    return in_dtype(log(total) + (largest if m[keep] else mt.sum(largest, m[axes])), m.root.dtype)


@rule(QUOTIENT, when=has_kernels & is_softmax)
def written_softmax(m: Match) -> Tensor | None:
    """`exp(x) / sum(exp(x))` → `softmax(x)`, along any axes. It is `inf / inf` for a large `x`."""
    values, rank = widened(m[x]), m[x].shape.rank
    has_a_kernel = rank is not None and rank <= (Family.of("Softmax").max_rank or rank)
    if has_a_kernel and listed in m and from_the_back(m, m[listed]) == [-1]:
        return in_dtype(mt.softmax(values), m.root.dtype)
    if is_shifted(m):
        return None
    weights = exp(values - shift(m, values))
    return in_dtype(weights / mt.sum(weights, m[axes], keep_dims=True), m.root.dtype)


def or_narrowed(probabilities: TensorTerm) -> TensorTerm:
    """The pattern for a softmax, also as `written_softmax` leaves it in half precision."""
    return any_of(probabilities, mt.cast(probabilities, tf.float16), mt.cast(probabilities, tf.bfloat16))


@guard
def is_rounded_once(m: Match) -> bool:
    """A cast in the match is from full precision."""
    return bool(m[x].dtype in (m.root.dtype, *WIDE_FLOATS))


log_softmax = Rule(
    log(or_narrowed(mt.softmax(x))),
    lambda m: in_dtype(mt.log_softmax(widened(m[x])), m.root.dtype),
    when=is_float & is_rounded_once & is_uncompensated,
    name="log_softmax",
)
"""`log(softmax(x))` → `log_softmax(x)`. A small probability underflows to 0."""

log_moved_softmax = Rule(
    log(mt.transpose(or_narrowed(mt.softmax(x)), perm)),
    lambda m: mt.transpose(in_dtype(mt.log_softmax(widened(m[x])), m.root.dtype), perm),
    when=is_float & is_rounded_once & is_uncompensated,
    name="log_moved_softmax",
)
"""`log(softmax(x, axis))` → `log_softmax(x, axis)`. Off the last axis, a transpose comes between."""


@rule(log(or_narrowed(QUOTIENT)), when=has_kernels & is_softmax & is_rounded_once & is_uncompensated)
def log_written_softmax(m: Match) -> Tensor:
    """`log(exp(x) / sum(exp(x)))` → `log_softmax(x)`, along any axes. A small probability underflows to 0."""
    values = widened(m[x])
    is_ready = values is m[x] and is_shifted(m)  # behind a cast, `log_sum_exp` would not see the shift
    shifted = values if is_ready else values - shift(m, values)
    return in_dtype(shifted - log(mt.sum(exp(shifted), m[axes], keep_dims=True)), m.root.dtype)
