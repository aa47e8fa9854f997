"""Freezing lets signatures that compute the same thing share their nodes, and no others."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from metatf import add_outputs, find, freeze, load, mt, rewrite, save, var
from metatf.rules import INFERENCE
from tests.graph.surgery.models import assert_serves
from tests.support import op_counts

PAIR = tf.TensorSpec([2], name="x"), tf.TensorSpec([2], name="y")
FEEDS = {"x": np.float32([1, 2]), "y": np.float32([3, 5])}


def frozen_with(path, **functions):
    module = tf.Module()
    for key, function in functions.items():
        setattr(module, key, tf.function(function, PAIR))
    tf.saved_model.save(module, str(path), {key: getattr(module, key) for key in functions})
    return freeze(load(path))


def test_a_batch_norm_folds_into_the_weights_of_a_keras_export(tmp_path):
    layers = [keras.layers.Dense(128, use_bias=False), keras.layers.BatchNormalization()]
    network = keras.Sequential([keras.Input([128], name="x"), *layers])
    rng = np.random.default_rng(0)
    network.set_weights([rng.uniform(0.5, 1, weight.shape) for weight in network.weights])
    network.export(tmp_path / "old", verbose=False)
    rows = rng.uniform(0, 1, [3, 128]).astype(np.float32)

    new = rewrite(freeze(load(tmp_path / "old")), INFERENCE)

    assert (op_counts(new)["MatMul"], op_counts(new)["Mul"]) == (1, 0)
    for key in "serve", "serving_default":
        assert_serves(new, tmp_path / key, {"x": rows}, {"output_0": network(rows)}, key)
    loaded = tf.saved_model.load(str(tmp_path / "serve"))
    np.testing.assert_allclose(loaded.serve(rows), network(rows), rtol=1e-5)


def test_each_saved_function_outlives_the_merge_and_a_later_edit(tmp_path):
    frozen = frozen_with(tmp_path / "old", a=lambda x, y: {"z": x - y}, b=lambda x, y: {"z": x - y})
    assert op_counts(frozen)["Sub"] == 1
    save(add_outputs(frozen, {"again": find(frozen, mt.sub(var(), var()))[0]}), tmp_path / "new")
    loaded = tf.saved_model.load(str(tmp_path / "new"))
    for function in loaded.a, loaded.b, *loaded.signatures.values():
        np.testing.assert_array_equal(function(**FEEDS)["z"], [-2, -3])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x, y: {"z": x - y}, lambda x, y: {"z": y - x}),
        (lambda x, y: {"z": x - y * 2}, lambda x, y: {"z": x - y * 3}),
        (lambda x, y: {"z": x - y}, lambda x, y: {"w": x - y}),
        (lambda x, y: {"z": tf.split(x - y, 2)[0]}, lambda x, y: {"z": tf.split(x - y, 2)[1]}),
        (lambda x, y: {"z": x - y, "w": -x}, lambda x, y: {"w": x - y, "z": -x}),
        (lambda x, y: {"z": tf.cumsum(x - y)}, lambda x, y: {"z": tf.cumsum(x - y, reverse=True)}),
        (
            lambda x, y: {"z": 1 / tf.nn.leaky_relu(x - y, 0.0)},
            lambda x, y: {"z": 1 / tf.nn.leaky_relu(x - y, -0.0)},
        ),
    ],
)
def test_signatures_that_differ_stay_apart(first, second, tmp_path):
    frozen = frozen_with(tmp_path / "old", a=first, b=second)
    assert op_counts(frozen)["Sub"] == 2
    for key, function in ("a", first), ("b", second):
        assert_serves(frozen, tmp_path / key, FEEDS, function(**FEEDS), key)


def ragged(x, y):
    return {"z": tf.RaggedTensor.from_row_splits(x - y, tf.constant([0, 2], tf.int64), validate=False)}


def sparse(x, y):
    return {"z": tf.SparseTensor([[0], [2]], x - y, [4])}


def slices(x, y):
    return {"z": tf.IndexedSlices(x - y, tf.constant([0, 2], tf.int64))}


@pytest.mark.parametrize(
    ("first", "second", "kept"), [(slices, ragged, 2), (ragged, ragged, 1), (sparse, sparse, 1)]
)
def test_a_composite_output_keeps_its_type(first, second, kept, tmp_path):
    frozen = frozen_with(tmp_path / "old", a=first, b=second)
    assert op_counts(frozen)["Sub"] == kept
    save(frozen, tmp_path / "new")
    found = tf.saved_model.load(str(tmp_path / "new")).signatures["b"](**FEEDS)["z"]
    assert type(found) is type(second(**FEEDS)["z"])
    np.testing.assert_array_equal(found.values, [-2, -3])


def test_two_random_draws_stay_two(tmp_path):
    def noisy(x, y):
        return {"z": x + y * tf.random.uniform([2], seed=1)}

    assert op_counts(frozen_with(tmp_path, a=noisy, b=noisy))["RandomUniform"] == 2
