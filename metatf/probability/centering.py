"""Learns how centred each element should stay: as much as lets independent normals fit the posterior best."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from metatf.errors import TargetError

STEPS = 2000
DRAWS = 16
"""The draws for each step's estimate of the evidence lower bound."""


def learn(
    log_prob: Callable[[list[tf.Tensor]], tf.Tensor],
    shares: Sequence[tf.Variable],
    start: Sequence[tf.Tensor],
    dims: Sequence[int],
) -> None:
    """Set `shares`, which `log_prob` reads, by maximizing the bound over them and the normals together.

    `start` is one unconstrained state, and `log_prob` gets states with the leading dimensions `dims`.
    """
    locs = [tf.Variable(part) for part in start]
    log_scales = [tf.Variable(tf.fill(part.shape, tf.constant(-2, part.dtype))) for part in start]
    variables = [*locs, *log_scales, *shares]
    moments = [[tf.Variable(tf.zeros_like(v)) for _ in range(2)] for v in variables]
    averages = [tf.Variable(tf.zeros_like(share)) for share in shares]

    def gradients(step: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            state = [
                loc
                + tf.exp(log_scale)
                * tf.random.stateless_normal([*dims, *loc.shape], [i, step], dtype=loc.dtype)
                for i, (loc, log_scale) in enumerate(zip(locs, log_scales, strict=True))
            ]
            bound = tf.reduce_mean(log_prob(state))
            bound += sum(tf.cast(tf.reduce_sum(log_scale), bound.dtype) for log_scale in log_scales)
        found = tape.gradient(bound, variables, unconnected_gradients="zero")
        return bound, list(map(tf.convert_to_tensor, found))

    def update(step: tf.Tensor, good: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        bound, slopes = gradients(step)
        is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(t)) for t in (bound, *slopes)])
        for variable, slope, (mean, square) in zip(variables, slopes, moments, strict=True):
            # Adam, with a rate that falls to zero. It soon forgets the huge slopes of a bad start.
            count, slope = tf.cast(step + 1, slope.dtype), tf.where(is_finite, slope, tf.zeros_like(slope))
            mean.assign(0.9 * mean + 0.1 * slope)
            square.assign(0.98 * square + 0.02 * slope**2)
            size = 0.1 * (1 - count / STEPS) / (tf.sqrt(square / (1 - 0.98**count)) + 1e-8)
            variable.assign_add(size * mean / (1 - 0.9**count))
        for share, average in zip(shares, averages, strict=True):
            share.assign(tf.clip_by_value(share, 0, 1))
            average.assign_add(0.005 * (share - average))
        return step + 1, good + tf.cast(is_finite, tf.int32)

    @tf.function(autograph=False)
    def run() -> tf.Tensor:
        return tf.while_loop(lambda step, _: step < STEPS, update, (0, 0), parallel_iterations=1)[1]

    if run() < STEPS // 2:
        raise TargetError(
            'centering="auto" met mostly states where the model is not finite. Write each argument '
            "unconstrained, pass a joint distribution, or give the centering yourself."
        )
    for share, average in zip(shares, averages, strict=True):
        share.assign(np.clip(average, 0, 1))
