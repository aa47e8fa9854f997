import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from metatf import freeze, optimize
from metatf.extend import Elementwise, Family
from metatf.rules import INFERENCE
from metatf.rules.laws.selection import select
from tests.rules.trial import Loose, erfc_gelu, normal, positive, settled, trial
from tests.support import op_counts, placeholder

BATCH, TOKENS, WIDTH, HEADS = 2, 6, 8, 2
STATES = normal(BATCH, TOKENS, WIDTH)


def dense(x, width, seed):
    weights = normal(x.shape[-1], width, seed=seed) / 3
    return tf.nn.bias_add(tf.tensordot(x, weights, [[2], [0]]), normal(width, seed=seed))


def layer_norm(x):
    mean, variance = tf.nn.moments(x, [2], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, normal(WIDTH), positive(WIDTH), 1e-12)


def encoder_layer(x, seed):
    """As the transformers library writes one."""
    batch = tf.shape(x)[0]

    def heads(t):
        return tf.transpose(tf.reshape(t, [batch, -1, HEADS, WIDTH // HEADS]), [0, 2, 1, 3])

    q, k, v = (heads(dense(x, WIDTH, seed + at)) for at in range(3))
    context = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 2.0) @ v
    joined = tf.reshape(tf.transpose(context, [0, 2, 1, 3]), [batch, -1, WIDTH])
    x = layer_norm(x + dense(joined, WIDTH, seed + 3))
    return layer_norm(x + dense(erfc_gelu(dense(x, 16, seed + 4)), WIDTH, seed + 5))


def rows_of_products(result):
    """How many rows each `MatMul` of the rewritten graph has, when it runs."""
    return sorted(len(value) for value in result.values_of("MatMul"))


@pytest.mark.parametrize("shape", [STATES.shape, [None, TOKENS, WIDTH], [None, None, WIDTH]], ids=str)
@pytest.mark.parametrize("token", [0, -1, 2])
@pytest.mark.sweep(quick=range(0, 9, 4))
def test_the_last_layer_computes_one_token_but_for_its_keys_and_values(shape, token):
    result = trial(INFERENCE, lambda x: encoder_layer(encoder_layer(x, 0), 9)[:, token], Loose(STATES, shape))
    result.assert_close()
    assert rows_of_products(result) == [BATCH] * 4 + [BATCH * TOKENS] * 8
    assert "RealDiv" not in result.ops and result.ops["Shape"] == (None in shape)


@pytest.mark.parametrize(
    ("take", "rows"),
    [
        (lambda y: y[:, :1], 2),
        (lambda y: y[:, -2:, :], 4),
        (lambda y: y[..., 1, :], 2),
        (lambda y: y[1, -1], 1),
        (lambda y: y[:, 0, :3], 2),
        (lambda y: tf.gather(y, 3, axis=1), 2),
        (lambda y: tf.slice(y, [0, 1, 0], [-1, 2, -1]), 4),
    ],
)
def test_each_way_to_slice_moves(take, rows):
    result = trial(INFERENCE, lambda x: take(layer_norm(dense(x, WIDTH, 0))), STATES)
    result.assert_close()
    assert rows_of_products(result) == [rows]


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["Keras 3", "Keras 2"])
def test_a_slice_moves_through_the_layers_of_keras(library):
    layers = library.layers
    attention, norm, last = (
        layers.MultiHeadAttention(2, 4),
        layers.LayerNormalization(),
        layers.Dense(5, "gelu"),
    )
    function = tf.function(lambda x: last(norm(x + attention(x, x)))[:, 0], autograph=False)
    concrete = function.get_concrete_function(tf.TensorSpec([None, TOKENS, WIDTH]))
    for seed, weight in enumerate(attention.weights + norm.weights + last.weights):
        weight.assign(normal(*weight.shape, seed=seed))
    fast, _ = settled(freeze(concrete), INFERENCE)
    (softmax,) = (op for op in fast.graph.get_operations() if op.type == "Softmax")
    assert softmax.outputs[0].shape[1:] == [2, 1, TOKENS]
    np.testing.assert_allclose(fast(STATES), concrete(STATES), atol=1e-4)


def clipped(x):
    return tf.raw_ops.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=0.5)


def clipped_by_tensors(x):
    return tf.raw_ops.ClipByValue(t=x, clip_value_min=-tf.abs(x) / 2, clip_value_max=positive(*x.shape))


@pytest.mark.parametrize(
    ("op_type", "build"),
    [
        ("Cumsum", lambda x: tf.cumsum(x, 2)),
        ("ClipByValue", clipped),
        ("ClipByValue", clipped_by_tensors),
        ("Pad", lambda x: tf.pad(x, [[0, 0], [0, 0], [1, 2]])),
        ("Pack", lambda x: tf.stack([x, tf.exp(x)], -1)),
    ],
)
def test_a_slice_moves_through_any_op_whose_family_maps_its_axes(op_type, build):
    result = trial(INFERENCE, lambda x: build(x)[:, 2], STATES)
    result.assert_close()
    assert [value.shape[1] for value in result.values_of(op_type)] == [1]


def test_a_slice_of_the_batch_or_the_channels_moves_through_a_convolution():
    def build(x):
        return tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, normal(3, 3, 2, 4), 1, "SAME"), normal(4)))[
            1, ..., :2
        ]

    result = trial(INFERENCE, build, normal(3, 5, 5, 2), optimize=True)
    result.assert_close()
    assert [value.shape for value in result.values_of("Conv2D")] == [(1, 5, 5, 2)]


@pytest.mark.parametrize(
    "improved",
    [lambda f: settled(f, INFERENCE)[0], lambda f: optimize(f, cost="flops", progress=False)],
    ids=["INFERENCE", "LAWS"],
)
def test_a_slice_follows_families_that_are_registered_after_import(improved):
    def build(x):
        return tf.linalg.cross(tf.raw_ops.BesselI0e(x=x), normal(6, 3))[4]

    def rows(function):
        ops = function.graph.get_operations()
        return [op.outputs[0].shape[0] for op in ops if op.type in ("BesselI0e", "Cross")]

    x = tf.constant(normal(6, 3, seed=1))
    written = tf.function(build, autograph=False).get_concrete_function(x)
    assert rows(improved(written)) == [6, 6]

    class Cross(Family, ops="Cross"):
        flops_per_element = 3

        def axis_map(self, axis):
            return [axis, axis] if axis < len(self.outputs[0].sizes) - 1 else None

    Elementwise.register("BesselI0e")
    try:
        fast = improved(written)
    finally:
        Family.unregister("BesselI0e Cross")
    assert rows(fast) == [1, 1]
    np.testing.assert_allclose(fast(x), written(x), rtol=1e-6)


def used_whole_too(x):
    y = tf.exp(x)
    return y[:, 0] + tf.reduce_sum(y, 1)


@pytest.mark.parametrize(
    "build",
    [
        used_whole_too,
        lambda x: tf.nn.softmax(x)[..., 0],
        lambda x: tf.reduce_sum(x, 1, keepdims=True)[:, 0],
        lambda x: tf.cumsum(x, 1)[:, -1],
        lambda x: tf.concat([x, x], 1)[:, 7],
        lambda x: tf.reshape(tf.exp(x), [BATCH, 4, 12])[:, 1],
        lambda x: tf.exp(x)[:, 1:],
        lambda x: tf.exp(x)[:, ::3],
        lambda x: tf.exp(x)[:, None, 0],
        lambda x: tf.exp(x)[:, 9:],
        lambda x: tf.debugging.check_numerics(x, "")[:, 0],
    ],
)
def test_a_slice_stays_where_all_rows_count_or_little_is_saved(build):
    result = trial(INFERENCE, build, STATES)
    result.assert_close()
    assert not result.fired["slice_earlier"]


def test_a_slice_stays_behind_an_open_size_that_may_be_broadcast():
    inputs = Loose(normal(3, 5), [3, None]), Loose(normal(3, 1), [3, None])
    result = trial(INFERENCE, lambda x, y: tf.exp(x + y)[:, 2], *inputs)
    result.assert_close()
    assert [value.shape for value in result.values_of("AddV2")] == [(3, 5)]


def test_a_tensor_that_is_read_along_two_axes_is_computed_whole():
    def build(x):
        y = tf.exp(x)
        return (y * tf.transpose(y))[1]

    result = trial(INFERENCE, build, normal(4, 4))
    result.assert_close()
    assert [value.size for kind in ("Exp", "Mul") for value in result.values_of(kind)] == [16, 4]


def test_a_token_of_an_empty_sequence_is_still_an_error():
    function = tf.function(lambda x: tf.exp(x)[:, 0], input_signature=[tf.TensorSpec([2, None])])
    fast, fired = settled(function.get_concrete_function(), INFERENCE)
    assert fired["slice_earlier"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of bounds"):
        fast(tf.zeros([2, 0]))


def test_a_moved_slice_keeps_the_gradient():
    function = tf.function(lambda x: encoder_layer(x, 0)[:, 0], autograph=False)
    concrete = function.get_concrete_function(tf.TensorSpec([None, None, WIDTH]))
    fast, fired = settled(concrete, INFERENCE)
    x = tf.constant(STATES)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        before, after = (tf.reduce_sum(f(x) ** 2) for f in (concrete, fast))
    assert fired["slice_earlier"]
    np.testing.assert_allclose(tape.gradient(after, x), tape.gradient(before, x), atol=1e-4)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sweep(quick=range(0, 20, 4))
def test_a_random_slice_of_a_random_formula_keeps_its_value(seed):
    rng = np.random.default_rng(seed)

    def step(x, pool):
        rank, axis = x.shape.rank, int(rng.integers(x.shape.rank))
        sizes = x.shape.as_list()
        moves = [
            lambda: tf.tanh(x),
            lambda: tf.nn.softmax(x),
            lambda: tf.transpose(x, rng.permutation(rank)),
            lambda: tf.reshape(x, [*sizes[:axis], -1, *sizes[axis + 2 :]]) if rank > 2 else x[None] * 2.0,
            lambda: tf.reshape(x, rng.permutation(sizes)),
            lambda: x - tf.reduce_max(x, axis, keepdims=True),
            lambda: tf.reduce_mean(tf.concat([x[None], -x[None] * 0.5], 0), axis),
            lambda: tf.matmul(x, x, transpose_a=bool(axis % 2), transpose_b=not axis % 2),
            lambda: tf.einsum("...a,ab->...b", x, normal(sizes[-1], 4)),
            lambda: x * normal(*[size if rng.random() < 0.5 else 1 for size in sizes]),
            lambda: x + next(earlier for earlier in pool if earlier.shape == x.shape),
        ]
        return moves[rng.integers(len(moves))]()

    def build(x):
        results = []
        for _ in range(6):
            pool = [tf.sin(x + float(len(results)))]
            for _ in range(5):
                pool.append(step(pool[-1], pool))
            index = [rng.choice([0, -1, slice(0, 2), slice(None), slice(None)]) for _ in pool[-1].shape]
            results.append(tf.reshape(tf.cos(pool[-1] + len(results))[tuple(index)], [-1]))
        return tf.concat(results, 0)

    result = trial(INFERENCE, build, normal(4, 4, 6))
    result.assert_close()
    assert result.fired["slice_earlier"]


def test_shape_arithmetic_folds_for_the_sizes_that_are_fixed(graph):
    x = placeholder([None, 5, 3])
    sizes = tf.raw_ops.Shape(input=tf.exp(x))
    new, _ = settled(tf.reshape(x, [sizes[0], sizes[1] * sizes[2]]), INFERENCE)
    ops = op_counts(new)
    assert (ops["Exp"], ops["Mul"], ops["StridedSlice"] > 0, new.shape.as_list()) == (0, 0, True, [None, 15])


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: tf.nn.conv2d(x, normal(3, 3, 4, 6), 1, "SAME"),
        lambda x: tf.pad(x, [[0, 0], [1, 1], [0, 0], [0, 0]], "REFLECT"),
    ],
    ids=["convolution", "reflection"],
)
@pytest.mark.parametrize(
    ("take", "moves"),
    [
        (lambda y, ids: tf.gather(y, ids), False),
        (lambda y, ids: y[1:], False),
        (lambda y, ids: y[:1], True),
        (lambda y, ids: tf.gather(y, [0, 0]), True),
    ],
)
def test_a_pick_that_may_keep_nothing_stays_behind_an_op_that_fails_on_that(layer, take, moves):
    images, ids = Loose(normal(1, 5, 5, 4), [None, 5, 5, 4]), Loose(np.zeros(0, np.int32), [None])
    result = trial(select.forwards, lambda x, ids: take(layer(x), ids), images, ids)
    result.assert_close()
    assert bool(result.fired) == moves
