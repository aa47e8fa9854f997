"""Non-centres blocks: the new log-probability, and the maps between the two states.

An element `x = loc + scale * e`, where `e` is standard, becomes `z = c * loc + scale ** c * e`. The
centering `c` runs from 0, where `z` is `e`, to 1, where it is `x` (Gorinova, Moore and Hoffman, 2020).
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from metatf.probability.analysis.affine import SparseMatrix, check_size
from metatf.probability.analysis.blocks import PartialEvaluation
from metatf.probability.analysis.elements import ModelGraph
from metatf.probability.analysis.models import Ineligible, Model, static_shape
from metatf.probability.analysis.probes import agree, finite_probes
from metatf.probability.analysis.replay import Evaluation, Replay
from metatf.probability.centred_blocks import CentredBlock
from metatf.probability.families import NORMAL, TRIANGULAR, takes_a_negative_scale
from metatf.probability.vectors import Vector, as_tensor, flat, scattered, spread, take, times, updated

Centering = Mapping[int, Vector | tf.Variable]
"""For some arguments, by position, how centred each element stays. It broadcasts against the argument."""

_STANDARD = {"loc": 0, "scale": 1}


@dataclasses.dataclass(frozen=True, eq=False)
class _Moved:
    """A block's values on the other side of the map, `x` for `z` or `z` for `x`, and its noise `e`."""

    values: tf.Tensor
    noise: tf.Tensor
    log_jacobian: Vector
    """The log of `dx / dz` for each element."""
    correction: Vector
    """What the standard density of `e` lacks to be the site's density times that Jacobian."""


def reparameterize(model: Model, changes: list[CentredBlock], centering: Centering) -> tuple[Model, Model]:
    """The forward and the backward map, checked against the model.

    The first gives the log-probability of a new state, and then the original state. The second gives the sum
    of the log-Jacobians at an original state, over all chains, and then the new state.
    """

    def forward(state: list[tf.Tensor]) -> list[tf.Tensor]:
        moved = []
        for change in changes:
            moved.append(_move(change, state, centering, to_original=True))
            state = change.focus.block.filled(state, moved[-1].values)
        replay = Replay(model, state, effects=True)
        for change, result in zip(changes, moved, strict=True):
            replay.bind(change.site.log_prob, _density(change, result, replay))
        return [replay(model.total), *state]

    def backward(state: list[tf.Tensor]) -> list[tf.Tensor]:
        new, total = state, tf.zeros([], tf.float64)
        for change in changes:
            moved = _move(change, state, centering, to_original=False)
            new = change.focus.block.filled(new, moved.values)
            total += tf.reduce_sum(as_tensor(moved.log_jacobian, tf.float64))
        return [total, *new]

    maps = model.derived(forward), model.derived(backward)
    if changes and model.can_run_now and not ModelGraph(model).is_random([model.total]):
        _check(model, *maps)
    return maps


def _check(model: Model, forward: Model, backward: Model) -> None:
    """Raise unless, at some states, the maps are inverses and the new density has their Jacobian."""
    for state, before in itertools.islice(finite_probes(model), 2):
        log_jacobian, *new = map(Evaluation(backward, state), backward.outputs)
        after, *again = map(Evaluation(forward, new), forward.outputs)
        is_undone = all(np.allclose(a, b, 1e-4, 1e-4) for a, b in zip(again, state, strict=True))
        if not is_undone or not agree(after.sum(), before.sum() + log_jacobian, model):
            raise Ineligible("the new density did not agree with the model's in a check")


def _move(change: CentredBlock, state: list[tf.Tensor], centering: Centering, to_original: bool) -> _Moved:
    """Maps a block to `x`, or from it. `state` holds the original values that its density depends on."""
    site, block, dtype = change.site, change.focus.block, change.focus.argument.dtype
    read, dims = PartialEvaluation(change.focus, 0.0, state), site.dims_for("value")
    given = take(flat(state[block.position]), block.elements)
    share = centering.get(block.position)
    if share is not None:
        share = tf.convert_to_tensor(share) if isinstance(share, tf.Variable) else share
        share = as_tensor(take(flat(share, static_shape(change.focus.argument)), block.elements), dtype)
    base = -read(site.value) + read(site.parameters["loc"]) if "loc" in site.parameters else -read(site.value)
    base = as_tensor(take(flat(base, dims), change.rows), dtype)
    if site.family is TRIANGULAR:
        tril = as_tensor(read(site.parameters["scale_tril"]), dtype)
        return _move_vectors(change, given, base, tril, share, to_original)

    # A row says `slope * x + others @ x - base = scale * e`, which gives `x` a location and a scale.
    diagonal, others = change.matrix(read).split()
    slope = diagonal.slopes
    which = spread(static_shape(site.parameters["scale"]), dims)[change.rows]
    scale = as_tensor(times(take(flat(read(site.parameters["scale"])), which), 1 / slope), dtype)
    slopes = as_tensor(-times(others.slopes, take(1 / slope, others.rows)), dtype)
    parents = SparseMatrix(others.rows, others.columns, slopes)
    base, log_scale = as_tensor(times(base, 1 / slope), dtype), tf.math.log(tf.abs(scale))
    correction = -np.log(abs(slope)) if isinstance(slope, np.ndarray) else -tf.math.log(tf.abs(slope))
    if share is None:
        stretch, pull, log_jacobian = tf.ones_like(scale), None, log_scale
    else:
        # The location of a half family is the end of its support, which has to stay at zero.
        stretch, pull = tf.exp(share * log_scale), share if site.family.support == "real" else None
        log_jacobian, correction = (1 - share) * log_scale, as_tensor(correction, dtype) - share * log_scale

    def loc_at(x: tf.Tensor) -> tf.Tensor:
        return base + parents.apply(x, len(change.rows)) if len(parents.rows) else base

    if not to_original:
        loc = loc_at(given)
        noise = (given - loc) / scale
        z = stretch * noise if pull is None else pull * loc + stretch * noise
        return _Moved(z, noise, log_jacobian, correction)
    if pull is None:
        noise = given if share is None else given / stretch
        return _Moved(_unrolled(change, base + scale * noise, parents), noise, log_jacobian, correction)
    kept = 1 - pull * scale / stretch
    damped = SparseMatrix(parents.rows, parents.columns, parents.slopes * take(kept, parents.rows))
    x = _unrolled(change, kept * base + scale / stretch * given, damped)
    return _Moved(x, (given - pull * loc_at(x)) / stretch, log_jacobian, correction)


def _unrolled(change: CentredBlock, x: tf.Tensor, parents: SparseMatrix) -> tf.Tensor:
    """The solution of `result = x + parents @ result`, where no element is its own ancestor."""
    size = x.shape[0]
    if not len(parents.rows):
        return x
    slopes = as_tensor(parents.slopes, x.dtype)
    if np.all(np.diff(parents.rows) > 0):
        # With one parent each, every round skips to the parent's parent: a walk takes `log(size)` rounds.
        parent, slopes = np.full(size, -1), scattered(slopes, parents.rows, size)
        parent[parents.rows] = parents.columns
        while np.any(parent >= 0):
            sources = np.where(parent >= 0, parent, np.arange(size))
            x, slopes = x + slopes * take(x, sources), slopes * take(slopes, sources)
            parent = np.where(parent >= 0, parent[sources], -1)
        return x
    chains = change.focus.model.chains.num_elements()
    is_by_chain = np.all(parents.rows * chains // size == parents.columns * chains // size)
    width = size // chains if is_by_chain and size % chains == 0 else size
    check_size(size * width)
    cells = scattered(slopes, parents.rows * width + parents.columns % width, size * width)
    matrix = tf.reshape(cells, [-1, width, width])
    return flat(tf.linalg.solve(tf.eye(width, dtype=x.dtype) - matrix, tf.reshape(x, [-1, width, 1])))


def _move_vectors(
    change: CentredBlock,
    given: tf.Tensor,
    loc: tf.Tensor,
    tril: tf.Tensor,
    share: tf.Tensor | None,
    to_original: bool,
) -> _Moved:
    """`_move` for `x = loc + tril @ e`. Partly centred, `z = c * loc + stretch @ e` for another triangle."""
    dims, order = change.site.dims_for("value"), np.argsort(change.rows)

    def vectors(values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(take(values, order), dims)

    def elements(values: tf.Tensor) -> tf.Tensor:
        return take(flat(values, dims), change.rows)

    def solved(matrix: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
        return tf.linalg.triangular_solve(matrix, right[..., None])[..., 0]

    given, loc, tril = vectors(given), vectors(loc), tf.linalg.band_part(tril, -1, 0)
    diagonal = tf.linalg.diag_part(tril)
    log_scale = tf.math.log(tf.abs(diagonal))
    if share is None:
        noise = given if to_original else solved(tril, given - loc)
        values = loc + tf.linalg.matvec(tril, noise) if to_original else noise
        return _Moved(elements(values), elements(noise), elements(log_scale), np.zeros(len(order)))
    share = vectors(share)
    power = tf.exp(share * log_scale)
    stretch = tf.linalg.set_diag((share * power / diagonal)[..., None] * tril, power)
    noise = solved(stretch, given - share * loc) if to_original else solved(tril, given - loc)
    offset, matrix = (loc, tril) if to_original else (share * loc, stretch)
    values = offset + tf.linalg.matvec(matrix, noise)
    return _Moved(*map(elements, (values, noise, (1 - share) * log_scale, -share * log_scale)))


def _density(change: CentredBlock, moved: _Moved, replay: Replay) -> tf.Tensor:
    """What replaces the site. The Jacobian has cancelled, so it stays exact however small the scale."""
    site, dtype = change.site, change.site.log_prob.dtype
    family, dims = NORMAL if site.family is TRIANGULAR else site.family, site.dims_for("value")
    zeros = tf.zeros(dims, dtype)
    standard = [
        tf.constant(_STANDARD[n], dtype) if n in _STANDARD else replay(site.parameters[n])
        for n in family.parameters
    ]
    densities = family.log_prob(updated(zeros + 1, change.rows, moved.noise), *standard)
    if not isinstance(moved.correction, np.ndarray) or moved.correction.any():
        densities += updated(zeros, change.rows, moved.correction)
    if site.family is TRIANGULAR:
        return tf.reduce_sum(densities, -1)
    if not takes_a_negative_scale(family):
        # `log(scale)` was NaN there, which may be all that kept a sampler from negative scales.
        densities += tf.where(replay(site.parameters["scale"]) < 0, tf.constant(np.nan, dtype), 0)
    if len(change.rows) < zeros.shape.num_elements():
        is_changed = np.isin(np.arange(zeros.shape.num_elements()), change.rows).reshape(dims)
        value = tf.where(is_changed, tf.ones([], dtype), replay(site.value))
        unchanged = family.log_prob(value, *map(replay, site.parameters.values()))
        densities = tf.where(is_changed, densities, unchanged)
    return site.result(densities)
