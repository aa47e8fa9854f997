"""Sums whose digits depend on their brackets keep them, on inputs that the examples did not foresee."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import EGraph, optimize, summary
from metatf.rules import LAWS
from tests.support import op_counts

rng = np.random.default_rng(0)
x, y = (rng.normal(size=(64, 3)).astype(np.float32) for _ in "xy")
mask = np.float32(y > 0)
mean = tf.reduce_mean

PROGRAMS = {
    "mask": (lambda x, m: x * m + (1 - m) * -1e9, [x, mask]),
    "mask of the least float": (lambda x, m: x * m + (1 - m) * tf.float32.min, [x, mask]),
    "mask and bias": (lambda x, m: x + y[0] + (1 - m) * -1e9, [x, mask]),
    "scaled mask": (lambda x, m: x + y[0] + (m * 1e9 - 1e9), [x, mask]),
    "epsilon": (lambda p: tf.math.log(1 - p + 1e-8), [mask]),
    "covariance": (lambda a, b: tf.transpose(a - mean(a, 0)) @ (b - mean(b, 0)), [x + 1000, y + 1000]),
    "weighted variance": (lambda a, w: mean(w * (a - mean(a)) * (a - mean(a))), [x + 1000, mask]),
    "weighted error": (lambda a, b, w: mean(w * (a - b) * (a - b)), [x + 1000, y + 1000, mask]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_cheapest_form_keeps_the_digits(name):
    function, args = PROGRAMS[name]
    expected = function(*map(tf.constant, args))
    with tf.Graph().as_default():
        inputs = [tf.compat.v1.placeholder(tf.float32, arg.shape) for arg in args]
        egraph = EGraph(function(*inputs))
        egraph.saturate(LAWS, budget=60, max_nodes=600)
        config = tf.compat.v1.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = True  # it regroups constants too
        with tf.compat.v1.Session(config=config) as session:
            found = session.run(egraph.extract("flops"), dict(zip(inputs, args, strict=True)))
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-2)


def test_a_chain_of_reflections_is_still_multiplied_out():
    @tf.function
    def reflected(a, u, v):
        return a @ (tf.eye(64) - u @ tf.transpose(u)) @ (tf.eye(64) - v @ tf.transpose(v))

    fast = optimize(reflected, inputs=[x.T, y[:, :1], y[:, 1:2]], cost="flops", budget=2)
    assert summary(fast).flops * 10 < summary(reflected).flops


def test_an_epsilon_still_keeps_a_distance_from_zero():
    @tf.function
    def closeness(a, b):
        return tf.math.rsqrt(tf.reduce_sum(tf.square(a[:, None] - b), -1) + 1e-6)

    def elements(op):
        return float(np.prod(op.outputs[0].shape.dims))

    points = tf.constant(10 * x.reshape(12, 16))
    fast = optimize(closeness, inputs=[points, -points], cost=elements, budget=3)
    assert op_counts(fast)["MatMul"]
    assert np.all(np.isfinite(fast(points, points)))
