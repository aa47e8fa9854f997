"""Sparse least squares in a graph: by group where each row has one unknown, else in dense batches."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from metatf.probability.analysis.affine import SparseMatrix, check_size
from metatf.probability.analysis.models import Ineligible
from metatf.probability.elimination.integrals import ChainLayout, Conditional
from metatf.probability.families import HALF_LOG_TAU
from metatf.probability.runtime import tfb, tfd
from metatf.probability.vectors import Vector, as_tensor, flat, joined, scattered, sum_by, take, times

Equations = tuple[SparseMatrix, Vector]
"""A matrix and a target."""


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """The distribution of `x = centre + unit * z`, given that `matrix @ z - target` is standard normal."""

    mean: tf.Tensor
    """The mean of `z`."""
    log_volume: tf.Tensor
    """Minus the log-density of `z` at its mean, in each chain."""
    conditional: Conditional


def solve(equations: Sequence[Equations], centre: Vector, unit: Vector, layout: ChainLayout) -> Solution:
    centre, unit = as_tensor(centre, layout.dtype), as_tensor(unit, layout.dtype)
    is_by_group = all(np.all(np.diff(matrix.rows) > 0) for matrix, _ in equations)
    return (_by_group if is_by_group else _densely)(equations, centre, unit, layout)


def _by_group(equations: Sequence[Equations], centre: Vector, unit: Vector, layout: ChainLayout) -> Solution:
    def by_column(term: Callable[[SparseMatrix, Vector], Vector]) -> tf.Tensor:
        sums = (sum_by(term(matrix, target), matrix.columns, centre.shape[0]) for matrix, target in equations)
        return functools.reduce(tf.add, (as_tensor(part, layout.dtype) for part in sums))

    precision = by_column(lambda matrix, _: matrix.slopes * matrix.slopes)
    mean = by_column(lambda matrix, target: times(matrix.slopes, take(target, matrix.rows))) / precision
    loc, scale = centre + unit * mean, unit * tf.math.rsqrt(precision)

    def distribution(parameters: Sequence[tf.Tensor]) -> tfd.Distribution:
        return layout.as_event(tfd.Normal(*parameters), len(layout.event))

    parameters = [tf.reshape(parameter, layout.chains + layout.event) for parameter in (loc, scale)]
    log_volume = layout.total(HALF_LOG_TAU - 0.5 * tf.math.log(precision), layout.dtype)
    return Solution(mean, log_volume, Conditional(parameters, distribution, is_gaussian=True))


def _stacked(equations: Sequence[Equations]) -> Equations:
    """All the equations as one set, in double precision, since solving squares the condition number."""
    matrices, targets = zip(*equations, strict=True)
    starts = np.cumsum([0, *(target.shape[0] for target in targets)])
    rows = np.concatenate([matrix.rows + start for matrix, start in zip(matrices, starts, strict=False)])
    columns = np.concatenate([matrix.columns for matrix in matrices])
    slopes = joined([as_tensor(matrix.slopes, tf.float64) for matrix in matrices])
    return SparseMatrix(rows, columns, slopes), joined([as_tensor(target, tf.float64) for target in targets])


def _densely(equations: Sequence[Equations], centre: Vector, unit: Vector, layout: ChainLayout) -> Solution:
    matrix, target = _stacked(equations)
    batches, dtype = _independent_sets(matrix, layout), layout.dtype
    (count, width), place = batches.shape, np.argsort(batches.ravel())
    # Each row goes to its batch, and shorter batches are filled with zeros.
    rows, first, row_of_entry = np.unique(matrix.rows, return_index=True, return_inverse=True)
    batch = place[matrix.columns[first]] // width
    order, heights = np.argsort(batch, kind="stable"), np.bincount(batch, minlength=count)
    height, slot = heights.max(), np.empty_like(batch)
    slot[order] = batch[order] * height + np.arange(len(batch)) - (np.cumsum(heights) - heights)[batch[order]]
    check_size(count * height * width)
    cells = slot[row_of_entry] * width + place[matrix.columns] % width
    a = tf.reshape(scattered(matrix.slopes, cells, count * height * width), [count, height, width])
    b = tf.reshape(scattered(take(target, rows), slot, count * height), [count, height, 1])

    precision = tf.matmul(a, a, transpose_a=True)
    root = tf.linalg.cholesky(precision)
    # Rounding can leave a singular matrix a tiny pivot, and the infinite integral would then look finite.
    is_regular = tf.linalg.diag_part(root) ** 2 > 1e-13 * tf.linalg.diag_part(precision)
    root = tf.where(is_regular[..., None], root, tf.constant(np.nan, tf.float64))
    inverse = tf.linalg.triangular_solve(root, tf.eye(width, dtype=tf.float64))
    covariance = tf.matmul(inverse, inverse, transpose_a=True)
    mean = tf.cast(take(flat(covariance @ tf.matmul(a, b, transpose_a=True)), place), dtype)
    logs = HALF_LOG_TAU - flat(tf.math.log(tf.linalg.diag_part(root)))
    units = tf.reshape(take(unit, batches.ravel()), [count, width, 1])
    loc = take(centre + unit * mean, batches.ravel())
    scale = units * tf.cast(tf.linalg.cholesky(covariance), dtype)
    dims = (*layout.chains, *([] if width == layout.width else [layout.width // width]), width)
    parameters = [tf.reshape(loc, dims), tf.reshape(scale, (*dims, width))]

    def distribution(parameters: Sequence[tf.Tensor]) -> tfd.Distribution:
        result = tfd.MultivariateNormalTriL(*parameters)
        if width < layout.width:
            to_columns = tfb.Permute(place[: layout.width])(tfb.Reshape([layout.width], dims[-2:]))
            result = tfd.TransformedDistribution(tfd.Independent(result, 1), to_columns)
        return layout.as_event(result, 0)

    return Solution(mean, layout.total(logs, dtype), Conditional(parameters, distribution, is_gaussian=True))


def _independent_sets(matrix: SparseMatrix, layout: ChainLayout) -> np.ndarray:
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
        raise Ineligible("a density mixes its chains")
    sizes = np.unique(labels, return_counts=True)[1]
    if np.any(sizes != sizes[0]) or np.any(within != within[0]):
        return chains
    return np.argsort(labels, kind="stable").reshape(-1, sizes[0])
