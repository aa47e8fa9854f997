"""Sparse least squares in a graph: by group where each row has one unknown, else in dense batches."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from metatf.probability.affine import Linear, check_size
from metatf.probability.conjugacy import HALF_LOG_TAU
from metatf.probability.models import Refusal
from metatf.probability.runtime import tfp
from metatf.probability.steps import Layout
from metatf.probability.vectors import Vector, as_tensor, flat, joined, sum_by, take, times

if TYPE_CHECKING:
    from tensorflow_probability.python.distributions import Distribution


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """The distribution of `x = centre + unit * z`, given that `matrix @ z - target` is standard normal."""

    mean: tf.Tensor
    """The mean of `z`."""
    log_volume: tf.Tensor
    """Minus the log-density of `z` at its mean, in each chain."""
    parameters: list[tf.Tensor]
    distribution: Callable[[Sequence[tf.Tensor]], Distribution]


def solve(
    matrices: Sequence[Linear],
    targets: Sequence[Vector],
    centre: Vector,
    unit: Vector,
    layout: Layout,
    dtype: tf.DType,
) -> Solution:
    centre, unit = as_tensor(centre, dtype), as_tensor(unit, dtype)
    if all(np.all(np.diff(matrix.rows) > 0) for matrix in matrices):
        return _by_group(matrices, targets, centre, unit, layout)
    starts = np.cumsum([0, *(target.shape[0] for target in targets)])
    rows = np.concatenate([matrix.rows + start for matrix, start in zip(matrices, starts, strict=False)])
    columns = np.concatenate([matrix.columns for matrix in matrices])
    stacked = Linear(rows, columns, joined([as_tensor(matrix.slopes, tf.float64) for matrix in matrices]))
    return _in_batches(stacked, joined([as_tensor(t, tf.float64) for t in targets]), centre, unit, layout)


def _by_group(
    matrices: Sequence[Linear], targets: Sequence[Vector], centre: tf.Tensor, unit: tf.Tensor, layout: Layout
) -> Solution:
    size, dtype = centre.shape[0], centre.dtype

    def gathered(terms: Sequence[Vector]) -> tf.Tensor:
        sums = (sum_by(term, matrix.columns, size) for term, matrix in zip(terms, matrices, strict=True))
        return functools.reduce(operator.add, (as_tensor(part, dtype) for part in sums))

    precision = gathered([matrix.slopes * matrix.slopes for matrix in matrices])
    pull = gathered([times(m.slopes, take(t, m.rows)) for m, t in zip(matrices, targets, strict=True)])
    mean, scale = pull / precision, unit * tf.math.rsqrt(precision)

    def distribution(parameters: Sequence[tf.Tensor]) -> Distribution:
        normal = tfp().distributions.Normal(*parameters)
        return tfp().distributions.Independent(normal, len(layout.event)) if layout.event else normal

    parameters = [tf.reshape(p, layout.chains + layout.event) for p in (centre + unit * mean, scale)]
    log_volume = layout.total(HALF_LOG_TAU - 0.5 * tf.math.log(precision), dtype)
    return Solution(mean, log_volume, parameters, distribution)


def _in_batches(
    matrix: Linear, target: tf.Tensor, centre: tf.Tensor, unit: tf.Tensor, layout: Layout
) -> Solution:
    """It works in double precision, since the normal equations square the condition number."""
    batches, dtype = _independent_sets(matrix, layout), centre.dtype
    (count, width), place = batches.shape, np.argsort(batches.ravel())
    # Each row goes to its batch, and shorter batches are filled with zeros.
    rows, first, row_of_entry = np.unique(matrix.rows, return_index=True, return_inverse=True)
    batch = place[matrix.columns[first]] // width
    order, heights = np.argsort(batch, kind="stable"), np.bincount(batch, minlength=count)
    height, slot = heights.max(), np.empty_like(batch)
    slot[order] = batch[order] * height + np.arange(len(batch)) - (np.cumsum(heights) - heights)[batch[order]]
    check_size(count * height * width)
    a = placed(
        matrix.slopes, slot[row_of_entry] * width + place[matrix.columns] % width, (count, height, width)
    )
    b = placed(take(target, rows), slot, (count, height, 1))

    precision = tf.matmul(a, a, transpose_a=True)
    root = tf.linalg.cholesky(precision)
    # Rounding can leave a singular matrix a tiny pivot, and the infinite integral would then look finite.
    is_regular = tf.linalg.diag_part(root) ** 2 > 1e-13 * tf.linalg.diag_part(precision)
    root = tf.where(is_regular[..., None], root, tf.constant(np.nan, tf.float64))
    inverse = tf.linalg.triangular_solve(root, tf.eye(width, dtype=tf.float64))
    covariance = tf.matmul(inverse, inverse, transpose_a=True)
    mean = tf.cast(take(flat(covariance @ tf.matmul(a, b, transpose_a=True)), place), dtype)
    logs = HALF_LOG_TAU - flat(tf.math.log(tf.linalg.diag_part(root)))
    scale = tf.reshape(take(unit, batches.ravel()), [count, width, 1]) * tf.cast(
        tf.linalg.cholesky(covariance), dtype
    )
    dims = (*layout.chains, *([] if width == layout.width else [layout.width // width]), width)
    parameters = [
        tf.reshape(take(centre + unit * mean, batches.ravel()), dims),
        tf.reshape(scale, (*dims, width)),
    ]

    def distribution(parameters: Sequence[tf.Tensor]) -> Distribution:
        distributions, bijectors = tfp().distributions, tfp().bijectors
        result, steps = distributions.MultivariateNormalTriL(*parameters), []
        if width < layout.width:
            result = distributions.Independent(result, 1)
            steps += [
                bijectors.Permute(place[: layout.width]),
                bijectors.Reshape([layout.width], result.event_shape),
            ]
        if len(layout.event) > 1:
            steps.insert(0, bijectors.Reshape(layout.event, [layout.width]))
        return distributions.TransformedDistribution(result, bijectors.Chain(steps)) if steps else result

    return Solution(mean, layout.total(logs, dtype), parameters, distribution)


def placed(values: tf.Tensor, indices: np.ndarray, dims: tuple[int, ...]) -> tf.Tensor:
    """A tensor of zeros but for `values`, at some distinct flat indices."""
    sources = np.full(np.prod(dims), len(indices))
    sources[indices] = np.arange(len(indices))
    return tf.reshape(take(tf.pad(values, [[0, 1]]), sources), dims)


def _independent_sets(matrix: Linear, layout: Layout) -> np.ndarray:
    """The columns in sets of one size that share no row: the smallest such sets, or else the chains."""
    chains = np.arange(layout.count * layout.width).reshape(layout.count, layout.width)
    labels, before = chains.ravel().copy(), np.arange(0)
    while not np.array_equal(labels, before):
        before, lowest = labels.copy(), np.full(matrix.rows.max() + 1, len(labels))
        np.minimum.at(lowest, matrix.rows, labels[matrix.columns])
        np.minimum.at(labels, matrix.columns, lowest[matrix.rows])
        labels = labels[labels]
    within = labels.reshape(chains.shape) - chains[:, :1]
    if np.any(within < 0):
        raise Refusal("a density mixes its chains")
    sizes = np.unique(labels, return_counts=True)[1]
    if np.any(sizes != sizes[0]) or np.any(within != within[0]):
        return chains
    return np.argsort(labels, kind="stable").reshape(-1, sizes[0])
