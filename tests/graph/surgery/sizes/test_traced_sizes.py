"""A fixed size changes only where the graph shows that Python did not read it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from metatf import (
    TargetError,
    compose,
    extract,
    freeze,
    load,
    mt,
    normalize_tf_graph,
    rewrite,
    save,
    set_shapes,
    substitute,
)
from metatf.rules import INFERENCE
from tests.support import placeholder, run

WEIGHTS = np.random.default_rng(0).normal(size=(3, 3)).astype("float32")


def traced(function, *shape):
    return tf.function(lambda x: function(x), autograph=False).get_concrete_function(tf.TensorSpec(shape))


def random(*shape):
    return tf.constant(np.random.default_rng(1).normal(size=shape), tf.float32)


def rows(x):
    return x.shape[0]


READ_THE_SIZE = {
    "divisor": lambda x: x / rows(x),
    "reciprocal": lambda x: x * (1 / rows(x)),
    "root": lambda x: x / np.sqrt(rows(x)),
    "count": lambda x: x / x.shape.num_elements(),
    "sum": lambda x: tf.reduce_sum(x, 0) * 0.37,
    "sum into weights": lambda x: tf.reduce_sum(x, 0, keepdims=True) @ (WEIGHTS / rows(x)),
    "covariance": lambda x: tf.matmul(x, x, transpose_a=True) / (rows(x) + 7),
    "undone mean": lambda x: tf.reduce_mean(x, 0) * rows(x),
    "in a call": lambda x: tf.function(tf.divide)(x, tf.constant(rows(x), tf.float32)),
    "in a branch": lambda x: tf.cond(x[0, 0] > 0, lambda: x / rows(x), lambda: x),
    "last": lambda x: x[rows(x) - 1],
    "whole": lambda x: x[: rows(x)],
    "half": lambda x: x[rows(x) // 2 :],
    "gather": lambda x: tf.gather(x, list(range(rows(x)))[::-1]),
    "unrolled": lambda x: sum(x[row] for row in range(rows(x))),
    "loop": lambda x: tf.while_loop(lambda i, _: i < rows(x), lambda i, y: (i + 1, tf.sin(y)), (0, x))[1],
    "top": lambda x: tf.math.top_k(tf.transpose(x), rows(x)).values,
    "roll": lambda x: tf.roll(x, rows(x) // 2, 0),
    "pad": lambda x: tf.pad(x, [[0, 20 - rows(x)], [0, 0]]),
    "pad by joining": lambda x: tf.concat([x, tf.zeros([20 - rows(x), 3])], 0),
    "tile": lambda x: tf.tile(x, [24 // rows(x), 1]),
    "split": lambda x: tf.split(x, [rows(x) - 1, -1])[1],
    "fold": lambda x: tf.reshape(x, [-1, rows(x)]),
    "positions": lambda x: x + np.arange(rows(x), dtype="float32")[:, None],
    "one hot": lambda x: tf.one_hot(tf.argmax(x), rows(x)),
    "resize": lambda x: tf.image.resize(x[None, :, :, None], [2 * rows(x), 3]),
    "global pool": lambda x: tf.nn.avg_pool1d(x[None], rows(x), 1, "VALID"),
    "odd factor": lambda x: x * (0.3 + 1 / (rows(x) + 7) ** 1.5),
    "odd term": lambda x: x + 3 * rows(x) + 2,
    "odd bound": lambda x: tf.minimum(x, 0.01 + rows(x) % 5),
    "odd integer": lambda x: tf.argmax(x, 1) + (rows(x) + 11),
    "odd fill": lambda x: tf.fill(tf.shape(x), rows(x) + 7.5),
    "odd branch": lambda x: x * tf.cond(x[0, 0] > 0, lambda: rows(x) + 7.5, lambda: 0.0),
    "odd loop": lambda x: tf.while_loop(lambda i, _: i < rows(x) + 9, lambda i, y: (i + 1, -y), (0, x))[1],
    "odd vector": lambda x: x * np.full(3, 1 / (rows(x) + 7), "float32"),
    "odd slope": lambda x: tf.nn.leaky_relu(x, 1 / (rows(x) + 7)),
    "odd width": lambda x: tf.pad(x, [[0, 0], [0, rows(x) + 3]]),
    "less one": lambda x: x - (rows(x) - 1),
    "added": lambda x: x + rows(x),
    "after a hard swish": lambda x: x * tf.nn.relu6(x + 3) / 6 / rows(x),
    "into weights": lambda x: x @ WEIGHTS / rows(x),
    "adaptive pool": lambda x: tf.nn.avg_pool1d(x[None], rows(x) - 2, 2, "VALID"),
    "box filter": lambda x: tf.nn.conv1d(x[None], tf.ones([rows(x), 3, 1]), 1, "VALID"),
    "pool that sees all": lambda x: tf.nn.max_pool1d(x[None], 2 * rows(x), 1, "SAME"),
    "pool with positions": lambda x: tf.nn.max_pool_with_argmax(x[None, :, None], rows(x), 1, "SAME")[0],
    "response norm": lambda x: tf.nn.lrn(tf.transpose(x)[None, None], rows(x)),
    "dilation": lambda x: tf.nn.dilation2d(
        x[None, :, None], tf.zeros([rows(x), 1, 3]), [1] * 4, "VALID", "NHWC", [1] * 4
    ),
    "patches": lambda x: tf.image.extract_patches(
        x[None, :, None], [1, rows(x), 1, 1], [1] * 4, [1] * 4, "VALID"
    ),
    "constant output": lambda x: (x, tf.constant(rows(x) * 7 + 5)),
}


@pytest.mark.parametrize("name", READ_THE_SIZE)
def test_a_size_that_python_may_have_read_cannot_change(name):
    function = traced(READ_THE_SIZE[name], 6, 3)
    for size in 12, 1, None:
        with pytest.raises(TargetError, match="do not fit"):
            set_shapes(function, {"x": [size, 3]})


@pytest.mark.parametrize(
    "name",
    ["divisor", "reciprocal", "last", "whole", "unrolled", "positions", "global sum", "added", "less one"],
)
def test_nor_can_a_size_of_one(name):
    function = READ_THE_SIZE.get(name, lambda x: tf.reduce_sum(x) / rows(x))
    with pytest.raises(TargetError, match="do not fit.*with that size open"):
        set_shapes(traced(function, 1, 3), {"x": [None, 3]})


LEAVE_THE_SIZE = {
    "dense": lambda x: tf.nn.softmax(tf.nn.gelu(x @ WEIGHTS) / 255),
    "columns": lambda x: tf.concat([x[:, 1:], tf.pad(x, [[0, 0], [1, 0]]), tf.gather(x, [2], axis=1)], 1),
    "norm": lambda x: tf.math.l2_normalize(x, 1) - tf.reduce_mean(x, 0),
    "sum": lambda x: tf.reduce_sum(x, 0),
    "attention": lambda x: tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x @ WEIGHTS,
    "scaled attention": lambda x: tf.nn.softmax(tf.matmul(x, x, transpose_b=True) / 3**0.5) @ x,
    "gate": lambda x: (1 - tf.sigmoid(x)) * tf.nn.gelu(x, approximate=True) ** 2,
    "average": lambda x: (x + tf.sin(x)) / 2,
    "response norm": lambda x: tf.nn.lrn(x[None, None], 2),
    "ends": lambda x: x[0] + x[-1],
    "reshape": lambda x: tf.reshape(x, [-1, 1, 3]),
}


@pytest.mark.parametrize("name", LEAVE_THE_SIZE)
def test_a_size_that_nothing_reads_can(name):
    function, x = LEAVE_THE_SIZE[name], random(5, 3)
    for size in 5, None:
        np.testing.assert_allclose(set_shapes(traced(function, 6, 3), {"x": [size, 3]})(x), function(x), 1e-5)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_a_network_of_convolutions_takes_other_images(library):
    layers = library.layers
    network = library.Sequential(
        [
            layers.Rescaling(1 / 255),
            layers.ZeroPadding2D(((0, 1), (0, 1))),
            layers.DepthwiseConv2D(3, 2),
            layers.BatchNormalization(),
            layers.Conv2D(4, 3, padding="same", activation="gelu"),
            layers.MaxPooling2D(),
            layers.GlobalAveragePooling2D(),
            layers.LayerNormalization(),
            layers.Dense(2),
        ]
    )
    network.build([None, None, None, 3])
    images, fixed = 255 * random(3, 15, 21, 3), traced(network, None, 12, 12, 3)
    for function in fixed, rewrite(freeze(fixed), INFERENCE):
        for shape in [3, 15, 21, 3], [None, None, None, 3]:
            np.testing.assert_allclose(set_shapes(function, {"x": shape})(images), network(images), atol=1e-4)


def test_compose_and_extract_keep_a_fixed_size():
    mean = traced(lambda x: tf.reduce_sum(tf.identity(x, "rows")) / rows(x), 4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        compose(traced(tf.abs, None), mean)(tf.ones([8]))
    assert extract(mean, {"mean": "output_0"}, {"rows": "rows"}).inputs[0].shape == [4]


def test_a_size_that_was_folded_into_weights_cannot_be_opened_again():
    def scaled(x):
        return x @ WEIGHTS / tf.cast(tf.shape(x)[0], tf.float32)

    fixed, x = set_shapes(traced(scaled, None, 3), {"x": [6, 3]}), random(5, 3)
    np.testing.assert_allclose(set_shapes(fixed, {"x": [None, 3]})(x), scaled(x), 1e-5)
    with pytest.raises(TargetError, match="folded away"):
        set_shapes(rewrite(freeze(fixed), INFERENCE), {"x": [None, 3]})


def test_a_bare_graph_may_have_stray_constants_but_none_of_the_old_size():
    with tf.Graph().as_default() as graph:
        tf.abs(x := placeholder([6], "x"), name="y")
        tf.constant(0.9, name="keep_prob")
        assert run("y:0", {"x:0": [-1]}, set_shapes(graph, {"x": [None]})).tolist() == [1]
        tf.constant(np.arange(rows(x)), name="positions")
    with pytest.raises(TargetError, match="'positions'.*is a constant"):
        set_shapes(graph, {"x": [None]})


@pytest.mark.parametrize("size", [1, 6])
@pytest.mark.parametrize(
    "function",
    [
        READ_THE_SIZE["into weights"],
        lambda x: x @ (WEIGHTS / tf.sqrt(1.0 * rows(x))),
        lambda x: x[:6] @ WEIGHTS,
        lambda x: x @ WEIGHTS / tf.cast(tf.shape(x)[0], tf.float32),
    ],
    ids=["divisor", "root", "cut", "shape"],
)
def test_a_rewrite_does_not_hide_a_size(function, size):
    fast = rewrite(rewrite(traced(function, size, 3), INFERENCE), INFERENCE)
    with pytest.raises(TargetError, match="do not fit"):
        set_shapes(fast, {"x": [12, 3]})


@pytest.mark.parametrize("route", ["function", "saved", "saved first", "grappler", "cut"])
def test_folded_weights_remember_their_size_wherever_they_go(route, tmp_path):
    def stored(target):
        save(target, tmp_path / "model")
        return load(tmp_path / "model")

    function = tf.function(
        lambda x: tf.abs(x, "inner") @ (tf.constant(WEIGHTS) / 6),
        [tf.TensorSpec([6, 3], name="x")],
        autograph=False,
    )
    concrete = function.get_concrete_function()
    fast = {
        "function": lambda: rewrite(function, INFERENCE),
        "saved": lambda: freeze(stored(rewrite(concrete, INFERENCE))),
        "saved first": lambda: freeze(stored(rewrite(stored(concrete), INFERENCE))),
        "grappler": lambda: normalize_tf_graph(concrete),
        "cut": lambda: extract(rewrite(concrete, INFERENCE), {"y": "output_0"}, {"x": "inner"}),
    }[route]()
    with pytest.raises(TargetError, match="the number 6.*folded away"):
        set_shapes(fast, {"x": [None, 3]})


def test_a_size_that_was_traced_open_can_be_opened_again_whatever_the_numbers():
    fixed, x = set_shapes(traced(lambda x: x / 0.07, None, 3), {"x": [6, 3]}), random(5, 3)
    np.testing.assert_allclose(set_shapes(fixed, {"x": [None, 3]})(x), x / 0.07)


@pytest.mark.parametrize("size", [1, 2, 6])
def test_the_numbers_of_an_activation_are_not_taken_for_a_batch_size(size):
    def function(x):
        return tf.nn.gelu(keras.activations.hard_silu(tf.nn.silu(x / 127.5 - 1)))

    x = 255 * random(5, 3)
    np.testing.assert_allclose(
        set_shapes(traced(function, size, 3), {"x": [None, 3]})(x), function(x), atol=1e-5
    )


def graph_of(function):
    with tf.Graph().as_default() as graph:
        tf.identity(function(placeholder([4], "x")), name="y")
    return graph.as_graph_def()


@pytest.mark.parametrize("function", [lambda x: tf.reduce_sum(x) / 4, lambda x: x[3], lambda x: x[:4]])
def test_a_replacement_cannot_change_a_size_that_python_may_have_read(function):
    for new in np.ones(8, "float32"), mt.placeholder(tf.float32, shape=[None], name="longer"):
        with pytest.raises(TargetError, match="replacement of 'x:0' has the shape"):
            substitute(graph_of(function), {"x": new})


def test_it_can_where_nothing_read_it_or_the_reader_goes_too():
    longer = np.arange(8, dtype="float32")
    assert run("y:0", {}, substitute(graph_of(tf.reduce_mean), {"x": longer})) == 3.5
    graph = graph_of(lambda x: tf.divide(x, tf.constant(4.0, name="size")))
    np.testing.assert_array_equal(run("y:0", {}, substitute(graph, {"x": longer, "size": 8.0})), longer / 8)
