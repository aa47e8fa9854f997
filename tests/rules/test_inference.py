"""These run under TensorFlow's default optimizer, since the rules are there to bring on its fused kernels."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from metatf import freeze, load, save, set_shapes
from metatf.rules import ALGEBRA, INFERENCE, STABILIZE
from tests.loaders import served
from tests.rules.trial import Loose, normal, positive, settled, trial
from tests.support import op_counts, v1

nn = tf.nn
IMAGE = normal(2, 8, 7, 4)
RING = [[0, 0], [1, 1], [1, 1], [0, 0]]


def inferred(build, *inputs):
    result = trial(INFERENCE, build, *inputs, optimize=True)
    result.assert_close({2: 3e-2, 4: 1e-5, 8: 1e-6}[result.before.dtype.itemsize])
    return result


def conv(x, window=3, channels=4, stride=1, padding="SAME", seed=0, **options):
    weights = normal(window, window, 4, channels, dtype=x.dtype.as_numpy_dtype, seed=seed)
    return nn.conv2d(x, weights, stride, padding, **options)


def depthwise(x, window=3, stride=1, padding="SAME", multiplier=1):
    return nn.depthwise_conv2d(x, normal(window, window, 4, multiplier), [1, stride, stride, 1], padding)


def spelt_out_norm(x):
    statistics = [positive(x.shape[-1], dtype=x.dtype.as_numpy_dtype, seed=seed) for seed in range(4)]
    return nn.batch_normalization(x, *map(tf.constant, statistics), 1e-3)


def fused_norm(x, is_training=False):
    statistics = [positive(x.shape[-1], seed=seed) for seed in range(4)]
    return v1.nn.fused_batch_norm(x, *statistics, epsilon=0.1, is_training=is_training)[0]


LAYERS = {
    "convolution": (conv, IMAGE),
    "biased": (lambda x: nn.bias_add(conv(x), normal(4)), IMAGE),
    "dilated": (lambda x: conv(x, dilations=2), IMAGE),
    "explicitly padded": (lambda x: conv(x, padding=RING, stride=2), IMAGE),
    "depthwise": (lambda x: depthwise(x, multiplier=2), IMAGE),
    "any size": (conv, Loose(IMAGE, [None, None, None, 4])),
    "float16": (conv, IMAGE.astype(np.float16)),
    "float64": (conv, IMAGE.astype(np.float64)),
    "1D": (lambda x: nn.conv1d(x, normal(3, 4, 5), 1, "SAME"), IMAGE[0]),
    "3D": (lambda x: nn.conv3d(x, normal(1, 2, 2, 4, 3), [1] * 5, "SAME"), IMAGE[None]),
    "dense": (lambda x: x @ normal(4, 4), IMAGE[0, 0]),
    "dense, transposed": (lambda x: tf.matmul(x, normal(5, 7), True, True), IMAGE[0, 0]),
    "tensordot": (lambda x: tf.tensordot(x, normal(4, 5), 1), IMAGE),
    "dense over a sequence": (lambda x: x @ normal(4, 5), IMAGE[0]),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_spelt_out_batch_norm_becomes_a_bias(kind):
    layer, value = LAYERS[kind]
    result = inferred(lambda x: nn.relu(spelt_out_norm(layer(x))), value)
    assert result.ops["BiasAdd"] == 1 and not {"Mul", "AddV2", "Sub", "Rsqrt"} & set(result.ops)


@pytest.mark.parametrize("kind", ["convolution", "biased", "depthwise", "float16"])
def test_a_fused_batch_norm_becomes_a_bias(kind):
    layer, value = LAYERS[kind]
    result = inferred(lambda x: fused_norm(layer(x)), value)
    assert result.ops["BiasAdd"] == 1 and result.ops.total() == 2


def test_a_grouped_convolution_takes_a_batch_norm_but_is_not_fused_with_its_bias():
    result = inferred(lambda x: nn.relu(spelt_out_norm(conv(x * 2.0))), normal(2, 5, 5, 8))
    assert result.ops == {"Conv2D": 1, "Pack": 1, "Unpack": 1, "BiasAdd": 1, "Relu": 1}


@pytest.mark.parametrize(
    "build",
    [
        lambda x: conv(x) / positive(4) - 2.0,
        lambda x: nn.bias_add(nn.bias_add(conv(x), normal(4)), positive(4)),
        lambda x: conv(x * positive(1, 1, 1, 4)) + 1.0,
        lambda x: depthwise(x / positive(4), multiplier=2) + 1.0,
    ],
)
def test_other_constant_arithmetic_joins_the_layer(build):
    ops = inferred(build, IMAGE).ops
    assert ops["BiasAdd"] == 1 and ops.total() == 2


def test_input_normalization_leaves_one_shift_before_the_padding():
    result = inferred(
        lambda x: conv(tf.pad((x / 255 - positive(4)) / positive(4), RING), padding="VALID"), IMAGE
    )
    assert result.ops == {"Sub": 1, "Conv2D": 1}


def used_twice(x):
    y = conv(x)
    return tf.stack([y * 2.0, y + 1.0])


@pytest.mark.parametrize(
    "build",
    [
        used_twice,
        lambda x: conv(x) * positive(7, 1),
        lambda x: conv(x) + positive(1, 1, 1, 1, 4),
        lambda x: conv(x, channels=1) * positive(4),
        lambda x: conv(x[..., :1] * positive(4)),
        lambda x: tf.reshape(conv(x), [-1, 2]) * positive(2),
        lambda x: tf.reshape(conv(x), [-1, 4, 4]) * positive(4, 1),
        lambda x: 2.0 / conv(x),
        lambda x: 2.0 - conv(x),
        lambda x: fused_norm(conv(x), is_training=True),
        lambda x: fused_norm(nn.relu(x)),
        lambda x: conv(tf.pad(x, RING, constant_values=1.0), padding="VALID"),
        lambda x: conv(tf.pad(x, RING, "REFLECT"), padding="VALID"),
        lambda x: conv(tf.pad(x, RING)),
        lambda x: conv(tf.pad(x, [[1, 0], *RING[1:]]), padding="VALID"),
    ],
)
def test_what_a_layer_cannot_absorb_stays(build):
    assert set(inferred(build, IMAGE).fired) <= {"common_subexpression"}


@pytest.mark.parametrize("scale", [1e4, 1e-7])
def test_weights_that_float16_cannot_hold_are_not_made(scale):
    weights = np.float16([[100 if scale > 1 else 0.01]])
    result = inferred(lambda x: x @ weights * np.float16(scale), np.float16([[1e-3 if scale > 1 else 6e4]]))
    assert not result.fired and result.after.all()


@pytest.mark.parametrize("layer", [conv, depthwise])
@pytest.mark.parametrize(
    ("window", "stride", "pads"), list(itertools.product([1, 3], [1, 2], [(1, 1), (0, 1), (4, 0)]))
)
def test_padding_joins_a_convolution(layer, window, stride, pads):
    def build(x):
        padded = tf.pad(x, [(0, 0), pads, pads, (0, 0)])
        return nn.relu(layer(padded, window=window, stride=stride, padding="VALID") + normal(4))

    is_same = (window, stride, pads) in [(3, 1, (1, 1)), (3, 2, (0, 1))]
    is_explicit = layer is conv and pads[0] < window  # or else XLA's gradient would be wrong
    assert ("Pad" not in inferred(build, normal(1, 8, 8, 4)).ops) == (is_explicit or is_same)


def test_an_explicitly_padded_depthwise_convolution_is_not_fused_with_the_bias_that_it_takes():
    result = inferred(lambda x: nn.relu(spelt_out_norm(depthwise(x, stride=2, padding=RING))), IMAGE)
    assert result.ops == {"DepthwiseConv2dNative": 1, "Pack": 1, "Unpack": 1, "BiasAdd": 1, "Relu": 1}


@pytest.mark.parametrize(("window", "size"), [(3, 8), (3, 7), (2, 8), (4, 7)])
def test_a_stride_moves_into_the_residual_block_before(window, size):
    def build(x):
        block = nn.relu(x + conv(nn.relu(conv(x, window) + 1.0), 1) * 0.5)
        return conv(block, 1, stride=2, seed=1) * conv(block, 1, stride=2, seed=2)

    result = inferred(build, normal(2, size, size, 4))
    assert result.fired["stride_into_layer"] == 2 and result.ops["AvgPool"] == 1


@pytest.mark.parametrize(
    ("block", "moves"),
    [
        (lambda x: tf.tanh(x) * normal(4), True),
        (lambda x: nn.softmax(tf.concat([x, x * x], 3)), True),
        (lambda x: x * normal(1, 8, 8, 1), True),
        (lambda x: x + normal(8, 1, 4), False),
        (lambda x: tf.cumsum(x, 2), False),
        (lambda x: tf.cast(x > 0, tf.float32), False),
    ],
)
def test_a_stride_passes_any_op_that_works_pixel_by_pixel(block, moves):
    result = inferred(lambda x: nn.avg_pool2d(block(x), 1, 2, "VALID"), normal(2, 8, 8, 4))
    assert bool(result.fired["stride_earlier"]) == moves


def test_a_frozen_keras_network_keeps_its_logits_under_all_the_lists():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input([8, 8, 3]), layers.Rescaling(1 / 127.5, -1), layers.ZeroPadding2D()]
    )
    for layer in (
        layers.Conv2D(4, 3),
        layers.DepthwiseConv2D(3),
        layers.SeparableConv2D(6, 3),
        layers.Dense(5),
    ):
        for part in (layer, layers.BatchNormalization(momentum=0.0), layers.Activation("swish")):
            model.add(part)
    images = tf.constant(positive(16, 8, 8, 3) * 120)
    model(images, training=True)
    frozen = freeze(tf.function(model).get_concrete_function(tf.TensorSpec([None, 8, 8, 3])))
    fast, _ = settled(frozen, ALGEBRA + INFERENCE + STABILIZE)
    ops = op_counts(fast)
    assert (ops["BiasAdd"], ops["Mul"], ops["Pad"], ops["Rsqrt"]) == (4, 4, 0, 0)
    assert np.std(frozen(images)) > 0.1
    np.testing.assert_allclose(fast(images), frozen(images), atol=1e-4)


def test_a_pad_stays_where_it_alone_may_fill_a_window():
    def build(x):
        return nn.bias_add(conv(tf.pad(x, np.multiply(RING, 2)), padding="VALID"), normal(4)) * 2.0

    result = inferred(build, Loose(IMAGE[:, :0], [2, None, 7, 4]))
    assert result.fired and result.ops["Pad"] == 1


@pytest.mark.parametrize("layer", [conv, depthwise])
def test_a_folded_pad_does_not_change_with_the_size(layer):
    function = tf.function(lambda x: layer(tf.pad(x, RING), stride=2, padding="VALID"), autograph=False)
    fast, fired = settled(function.get_concrete_function(tf.TensorSpec([2, 7, 7, 4], name="x")), INFERENCE)
    assert fired["fold_pad"]
    np.testing.assert_allclose(set_shapes(fast, {"x": IMAGE.shape})(IMAGE), function(IMAGE), atol=1e-5)


@pytest.mark.parametrize("is_mutable", [False, True])
def test_a_lookup_table_keeps_no_weight_from_folding(tmp_path, is_mutable):
    root, entries = tf.Module(), tf.lookup.KeyValueTensorInitializer([0], [5], tf.int64, tf.int64)
    root.scale = tf.Variable(positive(3))
    root.table = (
        tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 5)
        if is_mutable
        else tf.lookup.StaticHashTable(entries, 5)
    )

    def serve(x):
        return {"y": x * tf.math.rsqrt(root.scale), "label": root.table.lookup(tf.argmax(x))}

    root.serve = tf.function(serve, [tf.TensorSpec([3], name="x")], autograph=False)
    tf.saved_model.save(root, str(tmp_path / "old"), signatures=root.serve)
    fast, _ = settled(freeze(load(tmp_path / "old")), INFERENCE)
    assert "Rsqrt" not in op_counts(fast)
    save(fast, tmp_path / "new")
    found = served(tmp_path / "new", x=normal(3))
    np.testing.assert_allclose([*found["y"], found["label"]], [*normal(3) / np.sqrt(positive(3)), 5], 1e-6)
