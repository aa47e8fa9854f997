import numpy as np
import pytest
import tensorflow as tf

from metatf import find, rewrite
from metatf.patterns import attention, dropout, gelu, rms_norm
from metatf.rules import PORTABLE, STRIP
from tests.support import op_counts


def traced(function, *shapes):
    return tf.function(function, autograph=False).get_concrete_function(*map(tf.TensorSpec, shapes))


def rms(a):
    return a * tf.math.rsqrt(tf.reduce_mean(a * a, -1, keepdims=True) + 1e-6)


def mask(a):
    return tf.cast(tf.random.uniform(tf.shape(a)) > 0.5, a.dtype)


@pytest.mark.parametrize("after", [lambda a: a + 1e-5, lambda a: a * tf.cast(a < 200, a.dtype)])
@pytest.mark.parametrize(
    ("pattern", "layer"), [(gelu, tf.nn.gelu), (rms_norm, rms), (dropout, lambda a: a * 2 * mask(a))]
)
def test_what_follows_a_layer_is_no_part_of_it(pattern, layer, after):
    function = traced(lambda a: after(tf.identity(layer(a), "layer")), [2, 4])
    (match,) = find(function, pattern())
    assert match.root.op.name == function.graph.get_operation_by_name("layer").inputs[0].op.name


def test_a_divisor_is_no_part_of_an_attention():
    def scores(a):
        return tf.matmul(a, a, transpose_b=True)

    assert not find(traced(lambda a: (1 / tf.nn.softmax(scores(a))) @ a, [2, 4, 4]), attention())
    assert not find(traced(lambda a: tf.nn.softmax(1 / scores(a)) @ a, [2, 4, 4]), attention())


@pytest.mark.parametrize(
    ("rules", "function"),
    [(PORTABLE, lambda a, b: tf.nn.gelu(a) + tf.zeros_like(b)), (STRIP, lambda a, b: a * 2 * mask(b))],
)
def test_a_layer_keeps_its_broadcast(rules, function):
    assert rewrite(traced(function, [None], [None]), rules)(tf.ones([1]), tf.ones([3])).shape == [3]


def test_a_layer_keeps_its_stopped_gradient():
    old = traced(lambda a: a * tf.stop_gradient(0.5 * (1 + tf.math.erf(a / 2**0.5))), [None])
    a = tf.constant([0.5, 1.0])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(a)
        before, after = old(a), rewrite(old, PORTABLE)(a)
    np.testing.assert_allclose(tape.gradient(after, a), tape.gradient(before, a), 1e-5)
    assert "StopGradient" in op_counts(
        rewrite(traced(lambda a: tf.stop_gradient(a * 2) * mask(a), [3]), STRIP)
    )
    fixed_mask = traced(lambda a: a * 2 * tf.stop_gradient(mask(a)), [3])
    assert "RandomUniform" not in op_counts(rewrite(fixed_mask, STRIP))
