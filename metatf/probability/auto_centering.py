"""Learns how centred each element should stay: as much as lets independent normals fit the posterior best."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from metatf.errors import TargetError

FlatLogProb = Callable[[list[tf.Tensor]], tf.Tensor]
_STEPS = 2000
_DRAWS = 16
"""The draws for each step's estimate of the evidence lower bound."""


def learn(
    log_prob: FlatLogProb, shares: Sequence[tf.Variable], start: Sequence[tf.Tensor], chains: tf.TensorShape
) -> list[np.ndarray]:
    """The values of `shares`, which `log_prob` reads, that maximize the bound together with the normals.

    `start` is one unconstrained state. `log_prob` gets draws of such states, for each of `chains`.
    """
    dims = [max(_DRAWS // chains.num_elements(), 1), *chains]
    locs = [tf.Variable(part) for part in start]
    log_scales = [tf.Variable(tf.constant(-2, part.dtype, part.shape)) for part in start]
    variables, step = [*locs, *log_scales, *shares], tf.Variable(0)
    averages = [tf.Variable(tf.zeros_like(share)) for share in shares]
    # The rate falls to zero. With a small `beta2`, Adam soon forgets the huge slopes of a bad start.
    adam = tf.compat.v1.train.AdamOptimizer(lambda: 0.1 * (1 - step / _STEPS), beta2=0.98)

    def loss() -> tf.Tensor:
        state = []
        for index, (loc, log_scale) in enumerate(zip(locs, log_scales, strict=True)):
            noise = tf.random.stateless_normal([*dims, *loc.shape], [index, step], dtype=loc.dtype)
            state.append(loc + tf.exp(log_scale) * noise)
        expected = tf.reduce_mean(log_prob(state))
        return -expected - sum(tf.cast(tf.reduce_sum(log_scale), expected.dtype) for log_scale in log_scales)

    def update(finite_steps: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            value = loss()
        slopes = tape.gradient(value, variables, unconnected_gradients="zero")
        slopes = list(map(tf.convert_to_tensor, slopes))
        is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(t)) for t in (value, *slopes)])
        adam.apply_gradients(zip([tf.where(is_finite, s, 0) for s in slopes], variables, strict=True), step)
        for share, average in zip(shares, averages, strict=True):
            share.assign(tf.clip_by_value(share, 0, 1))
            average.assign_add(0.005 * (share - average))
        return [finite_steps + tf.cast(is_finite, tf.int32)]

    @tf.function(autograph=False)
    def run() -> tf.Tensor:
        return tf.while_loop(lambda _: True, update, [0], parallel_iterations=1, maximum_iterations=_STEPS)[0]

    if run() < _STEPS // 2:
        raise TargetError(
            'centering="auto" met mostly states where the model is not finite. Write each argument '
            "unconstrained, pass a joint distribution, or give the centering yourself."
        )
    return [np.clip(average, 0, 1).astype(float) for average in averages]
