"""An edit, whoever wrote it, brings no bias up to a layer that TensorFlow would fuse with it wrongly."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import Rule, mt, rewrite, var
from tests.rules.test_inference import RING, conv, depthwise
from tests.rules.trial import normal
from tests.support import op_counts

x = var("x")
LAYERS = {
    "in groups": (conv, 8, "NHWC"),
    "explicitly padded": (lambda image: depthwise(image, padding=RING), 4, "NHWC"),
    "along another axis": (conv, 4, "NCHW"),
}


@pytest.mark.parametrize("is_called", [False, True])
@pytest.mark.parametrize("case", LAYERS)
def test_a_users_rule_may_lay_a_bias_bare(case, is_called):
    layer, channels, data_format = LAYERS[case]
    image = tf.constant(normal(1, 4, 4, channels))
    inner = tf.function(layer, autograph=False) if is_called else layer
    old = tf.function(lambda t: tf.nn.bias_add(tf.sin(inner(t)), normal(4), data_format), autograph=False)
    new = rewrite(old.get_concrete_function(image), Rule(mt.sin(x), x))
    assert (op_counts(new)["Sin"], op_counts(new)["Unpack"]) == (0, 1)
    np.testing.assert_allclose(new(image), tf.nn.bias_add(layer(image), normal(4), data_format), atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(lambda t: t @ normal(4, 4), (2, 4)), (conv, (1, 4, 4, 4))],
    ids=["product", "convolution"],
)
def test_a_bias_with_more_axes_than_its_layer_keeps_them(layer, shape):
    given, bias = tf.constant(normal(*shape)), normal(*[1] * len(shape), 4)
    old = tf.function(lambda t: -(tf.sin(layer(t)) + bias), autograph=False).get_concrete_function(given)
    new, wanted = rewrite(old, Rule(mt.sin(x), x)), -(layer(given) + bias)
    assert (op_counts(new)["Sin"], new(given).shape) == (0, wanted.shape)
    np.testing.assert_allclose(new(given), wanted, atol=1e-5)


def test_a_bias_that_was_fused_before_is_left():
    given = tf.constant(normal(2, 4))
    old = tf.function(lambda t: -(tf.sin(t) @ normal(4, 4) + normal(1, 1, 4)), autograph=False)
    new = rewrite(old.get_concrete_function(given), Rule(mt.sin(x), x))
    assert (op_counts(new)["Sin"], op_counts(new)["Unpack"], new(given).shape) == (0, 0, old(given).shape)


@pytest.mark.parametrize(
    "total",
    [
        lambda product, row, one: product + row,
        lambda product, row, one: product + (row + one),
        lambda product, row, one: (product + one) + row[0],
        lambda product, row, one: product - (-row),
    ],
)
@pytest.mark.parametrize("is_folded", [False, True])
def test_a_row_may_be_added_to_a_transposed_product(total, is_folded):
    def product(a, b):
        return tf.matmul(a, b, transpose_a=True) if is_folded else tf.transpose(a) @ b

    given = [tf.constant(normal(*shape)) for shape in [(5, 3), (5, 4), (1, 4), (1, 1)]]
    old = tf.function(lambda a, b, *rest: -total(tf.sin(product(a, b)), *rest), autograph=False)
    new = rewrite(old.get_concrete_function(*given), Rule(mt.sin(x), x))
    assert not op_counts(new)["Sin"] and op_counts(new)["Unpack"]
    np.testing.assert_allclose(new(*given), -total(product(*given[:2]), *given[2:]), atol=1e-5)


@pytest.mark.parametrize("was_fused", [False, True])
def test_a_convolution_that_may_be_in_groups_gains_no_bias(was_fused):
    def layer(t):
        return tf.nn.bias_add(conv(tf.sin(t)) if was_fused else tf.sin(conv(t)), normal(4))

    old = tf.function(layer, autograph=False).get_concrete_function(tf.TensorSpec([1, 4, 4, None]))
    new, image = rewrite(old, Rule(mt.sin(x), x)), tf.constant(normal(1, 4, 4, 4 if was_fused else 8))
    assert (op_counts(new)["Sin"], op_counts(new)["Unpack"]) == (0, not was_fused)
    np.testing.assert_allclose(new(image), tf.nn.bias_add(conv(image), normal(4)), atol=1e-5)


def called(function):
    return tf.function(function, autograph=False)


WEIGHTS, TALL_BIAS = normal(4, 4), normal(1, 1, 4)
BETWEEN = {
    "a call": called(tf.identity),
    "a slice of all": lambda t: t[:],
    "an empty padding": lambda t: tf.pad(t, [[0, 0], [0, 0]]),
    "a zero bias": lambda t: tf.nn.bias_add(t, np.zeros(4, np.float32)),
    "a taken branch": lambda t: tf.cond(tf.constant(True), lambda: t, lambda: -t),
}
TALL_SUMS = {
    **{name: lambda t, f, op=op: -(op(f(t @ WEIGHTS)) + TALL_BIAS) for name, op in BETWEEN.items()},
    "the bias in a call": lambda t, f: called(lambda u: -(u + TALL_BIAS))(f(t @ WEIGHTS)),
    "the edit in a call": lambda t, f: called(lambda u: -(f(u) + TALL_BIAS))(t @ WEIGHTS),
    "a fused bias of that name": lambda t, f: (
        0 * called(lambda u: -(u @ WEIGHTS + TALL_BIAS))(t)[0] - (f(t @ WEIGHTS.T) + TALL_BIAS)
    ),
}


@pytest.mark.parametrize("case", TALL_SUMS)
def test_a_bias_keeps_its_axes_across_all_that_grappler_removes(case):
    given, total = tf.constant(normal(2, 4)), TALL_SUMS[case]
    new = rewrite(called(lambda t: total(t, tf.sin)).get_concrete_function(given), Rule(mt.sin(x), x))
    weights = WEIGHTS.T if "name" in case else WEIGHTS
    assert not op_counts(new)["Sin"] and op_counts(new)["Unpack"] and new(given).shape == (1, 2, 4)
    np.testing.assert_allclose(new(given), -(given @ weights + TALL_BIAS), atol=1e-5)


def test_a_bias_behind_a_negation_was_not_fused_before():
    given, w = tf.constant(normal(2, 4)), var("w")
    old = called(lambda t: -(-(t @ WEIGHTS) + TALL_BIAS)).get_concrete_function(given)
    new = rewrite(old, Rule(-(x @ w), x @ -w))
    assert op_counts(new)["Unpack"] and new(given).shape == old(given).shape
    np.testing.assert_allclose(new(given), old(given), atol=1e-5)


@pytest.mark.parametrize("inside", ["the row", "the product and the row"])
def test_a_function_may_add_a_row_to_a_product_that_is_transposed_outside(inside):
    given, row = tf.constant(normal(4, 3)), normal(1, 4)

    def layer(t):
        if inside == "the row":
            return called(lambda u: -(u + row))(tf.sin(tf.transpose(t) @ WEIGHTS))
        return called(lambda u: -(u @ WEIGHTS + row))(tf.sin(tf.transpose(t)))

    new = rewrite(called(layer).get_concrete_function(given), Rule(mt.sin(x), x))
    assert not op_counts(new)["Sin"] and op_counts(new)["Unpack"]
    np.testing.assert_allclose(new(given), -(tf.transpose(given) @ WEIGHTS + row), atol=1e-5)
