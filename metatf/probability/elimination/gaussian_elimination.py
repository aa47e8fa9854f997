"""Integrates a block out of normal densities whose residuals, `value - loc`, are affine in it.

The integral is the joint density at the block's conditional mean, over the conditional density there. So each
density stays a normal one, of its residual at that mean, and the next level can be integrated in turn.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from metatf.probability.analysis.affine import AffineAnalysis, NotAffine, SparseMatrix, product_indices
from metatf.probability.analysis.blocks import Focus, PartialEvaluation
from metatf.probability.analysis.elements import LinearMap
from metatf.probability.analysis.models import Ineligible, static_shape
from metatf.probability.elimination.integrals import ChainLayout, Conditional, Integral
from metatf.probability.elimination.jacobians import check_other_uses
from metatf.probability.elimination.least_squares import Solution, solve
from metatf.probability.families import HALF_LOG_TAU, LOG_NORMAL, NORMAL, TRIANGULAR
from metatf.probability.sites import SampleSite
from metatf.probability.vectors import Vector, as_tensor, flat, plus, spread, sum_by, take, times


@dataclasses.dataclass(frozen=True, eq=False)
class Residuals:
    """The rows `offsets + matrix @ x` of a site, each normal around zero with its one of `scales[which]`."""

    matrix: SparseMatrix
    offsets: Vector
    scales: Vector
    which: np.ndarray
    finish: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor | None]]
    """From standardized rows and the logs of `scales` to the site's new density, and a term by chain."""

    def has_a_row_for_each(self, size: int) -> bool:
        """Whether the rows and the elements of the block go one to one, with constant slopes."""
        rows, columns = self.matrix.rows, self.matrix.columns
        counts = len(rows), len(self.which), len(np.unique(rows)), len(np.unique(columns))
        return isinstance(self.matrix.slopes, np.ndarray) and set(counts) == {size}


def is_gaussian(site: SampleSite, focus: Focus) -> bool:
    """Whether a site is normal, as far as the block goes."""
    is_observed = site.value not in focus.inside
    return site.family in (NORMAL, TRIANGULAR) or (site.family is LOG_NORMAL and is_observed)


def integrate_gaussian(focus: Focus, sites: Sequence[SampleSite]) -> Integral:
    """The integral over a block whose densities are `sites`, which are all normal."""
    for site in sites:
        if site.parameters[site.family.parameters[1]] in focus.inside:
            label = site.label(focus.graph)
            raise Ineligible(f"it is in the scale of {label}, which is not conjugate to its Normal prior")
    check_other_uses(focus, sites)
    layout = ChainLayout(focus)

    def method(read: PartialEvaluation) -> tuple[tf.Tensor, Conditional]:
        affine = AffineAnalysis(focus, read)
        parts = [_residuals(focus, site, affine, read) for site in sites]
        parts = [_pooled(site, part, layout) for site, part in zip(sites, parts, strict=True)]
        _check_priors(focus, sites, affine)
        priors = (part for site, part in zip(sites, parts, strict=True) if site.value in focus.inside)
        prior = next((part for part in priors if part.has_a_row_for_each(focus.size)), None)
        solution, rows = _solved(parts, prior, layout)
        total = solution.log_volume
        for site, part, standardized in zip(sites, parts, rows, strict=True):
            scales = as_tensor(part.scales, site.log_prob.dtype)
            log_scales = tf.math.log(scales)
            if part is prior:  # its scales are the solution's units, so their logs cancel
                log_scales = tf.where(scales < 0, tf.constant(np.nan, scales.dtype), 0)
                total -= layout.total(np.log(abs(part.matrix.slopes)), layout.dtype, part.matrix.columns)
            replacement, added = part.finish(as_tensor(standardized, scales.dtype), log_scales)
            if site.family is LOG_NORMAL:
                value = read.replay(site.value)
                replacement -= _log_or_zero(value) + tf.where(value == 0, tf.constant(np.inf, value.dtype), 0)
            read.replay.bind(site.log_prob, replacement)
            total = total if added is None else total + tf.cast(added, layout.dtype)
        return total, solution.conditional

    return Integral(focus, 0.0, method)


def _check_priors(focus: Focus, sites: Sequence[SampleSite], affine: AffineAnalysis) -> None:
    """Raise unless each element of the block is in the value of a density that does not repeat them."""
    matrices = [affine.difference(site.value, None, site.dims_for("value")) for site in sites]
    covered = [m.columns for m in matrices if 0 < len(np.unique(m.rows)) <= len(np.unique(m.columns))]
    if not covered:
        raise Ineligible("its prior does not hold each of its elements exactly once")
    if len(np.unique(np.concatenate(covered))) < focus.size:
        raise Ineligible("some of its elements have no prior")


def _solved(parts: list[Residuals], prior: Residuals | None, layout: ChainLayout) -> tuple[Solution, list]:
    """The conditional distribution of the block, and the standardized residuals of each site at its mean.

    The unknown is the distance from the prior's mean in the prior's scales. It stays exact as those vanish.
    """
    centre, unit = np.zeros(layout.count * layout.width), np.ones(layout.count * layout.width)
    if prior is not None:
        order = np.argsort(prior.matrix.columns)
        centre = take(times(-1 / prior.matrix.slopes, prior.offsets), order)
        unit = times(1 / abs(prior.matrix.slopes[order]), take(prior.scales, prior.which[order]))
    equations = []
    for part in parts:
        matrix, count = part.matrix, len(part.which)
        if part is prior:
            slopes, target = np.sign(matrix.slopes), np.zeros(count)
        else:
            weights = take(1 / part.scales, part.which)
            slopes = times(times(matrix.slopes, take(unit, matrix.columns)), take(weights, matrix.rows))
            target = -times(plus(part.offsets, matrix.apply(centre, count)), weights)
        equations.append((SparseMatrix(matrix.rows, matrix.columns, slopes), target))
    solution = solve(equations, centre, unit, layout)
    return solution, [plus(matrix.apply(solution.mean, t.shape[0]), -t) for matrix, t in equations]


def _residuals(focus: Focus, site: SampleSite, affine: AffineAnalysis, read: PartialEvaluation) -> Residuals:
    dims, dtype = site.dims_for("value"), site.log_prob.dtype
    value, loc, scale = site.operands.values()
    try:
        matrix = affine.difference(value, loc, dims)
    except NotAffine as op_type:
        label = site.label(focus.graph)
        raise Ineligible(f"it reaches {label} through {op_type}, which is not linear in it") from None
    observed = read(value)
    if site.family is LOG_NORMAL:
        observed = _log_or_zero(observed)
    offsets, scales = flat(observed - read(loc), dims), read(scale)
    if site.family is TRIANGULAR:
        return _whitened(site, matrix, offsets, as_tensor(scales, dtype))

    def finish(rows: tf.Tensor, log_scales: tf.Tensor) -> tuple[tf.Tensor, None]:
        densities = _standard(tf.reshape(rows, dims)) - tf.reshape(log_scales, static_shape(scale))
        return site.result(densities), None

    return Residuals(matrix, offsets, flat(scales), spread(static_shape(scale), dims), finish)


def _log_or_zero(values: Vector) -> Vector:
    """The logs, but 0 for a value of 0: that makes the total -inf, which its log would turn into NaN."""
    if tf.is_tensor(values):
        return tf.math.log(tf.where(values == 0, tf.ones_like(values), values))
    return np.log(np.where(values == 0, 1, values))


def _standard(residuals: tf.Tensor) -> tf.Tensor:
    """A standard normal density with the residuals as `loc`, which the next level reads as a likelihood."""
    return NORMAL.log_prob(tf.zeros([], residuals.dtype), residuals, tf.ones([], residuals.dtype))


def _whitened(site: SampleSite, matrix: SparseMatrix, offsets: Vector, tril: tf.Tensor) -> Residuals:
    """The rows of a multivariate normal, times the inverse of its scale."""
    dims, dtype = site.dims_for("value"), tril.dtype
    inverse = tf.linalg.triangular_solve(tril, tf.eye(dims[-1], dtype=dtype))
    batch, own = range(2 - inverse.shape.rank, 0), range(1 - len(dims), 0)
    labels = [(*batch, "i", "j"), (*own, "j")], (*own, "i")
    targets, factors, origins = product_indices(*labels, [tuple(inverse.shape), dims])
    lower = factors % dims[-1] <= factors // dims[-1] % dims[-1]
    white = matrix.then(LinearMap(site.value, targets[lower], origins[lower], flat(inverse), factors[lower]))
    log_determinant = tf.reduce_sum(tf.math.log(tf.abs(tf.linalg.diag_part(tril))), -1)

    def finish(rows: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, None]:
        return tf.reduce_sum(_standard(tf.reshape(rows, dims)), -1) - log_determinant, None

    offsets = flat(tf.linalg.matvec(inverse, as_tensor(offsets, dtype, dims)))
    return Residuals(SparseMatrix.sum([white]), offsets, np.ones(1), np.zeros(math.prod(dims), int), finish)


def _pooled(site: SampleSite, residuals: Residuals, layout: ChainLayout) -> Residuals:
    """One row for all the constant rows that share an element of the block and a scale, if that is fewer.

    The density then costs time by the groups, not the observations.
    """
    matrix, offsets, scales, which = residuals.matrix, residuals.offsets, residuals.scales, residuals.which
    is_constant = isinstance(matrix.slopes, np.ndarray) and isinstance(offsets, np.ndarray)
    if not is_constant or not np.array_equal(matrix.rows, np.arange(len(offsets))):
        return residuals
    first, groups = _grouped(matrix.columns, which)
    count, columns, dtype = len(first), matrix.columns[first], site.log_prob.dtype
    if count == len(offsets):
        return residuals
    squares = sum_by(matrix.slopes**2, groups, count)
    estimates = -sum_by(matrix.slopes * offsets, groups, count) / squares
    misfits = (offsets + matrix.slopes * estimates[groups]) ** 2
    # The squared misfits around the estimates are summed for each chain and scale.
    one, shared = _grouped(columns // layout.width, which[first])
    leftover = sum_by(misfits, shared[groups], len(one))
    estimated = np.bincount(shared)
    freedom = np.bincount(shared[groups]) - estimated

    def finish(rows: tf.Tensor, log_scales: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        scale = as_tensor(take(scales, which[first][one]), dtype)
        within = -0.5 * leftover / scale**2 - freedom * (tf.math.log(scale) + HALF_LOG_TAU)
        within -= estimated * take(log_scales, which[first][one])
        added = layout.total(_standard(rows), dtype, columns) + layout.total(within, dtype, columns[one])
        return tf.zeros(static_shape(site.log_prob), dtype), added

    slopes = np.sqrt(squares)
    pooled = SparseMatrix(np.arange(count), columns, slopes)
    return Residuals(pooled, -slopes * estimates, scales, which[first], finish)


def _grouped(major: np.ndarray, minor: np.ndarray) -> tuple[np.ndarray, ...]:
    """For rows with two keys: the first row of each group with equal keys, and the group of each row."""
    return np.unique(major * (minor.max(initial=0) + 1) + minor, return_index=True, return_inverse=True)[1:]
