"""A rewritten Keras model is held to a twin that was built with the change in it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from metatf import Rule, TargetError, mt, rewrite, var
from tests.loaders import served

x, y = var("x"), var("y")
TO_TANH = Rule(mt.relu(x), mt.tanh(x))
DATA = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
pytestmark = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])


def rewritten(model, rule, **options):
    return rewrite(model, rule, as_model=True, **options)


def network(library, activation):
    layers = library.layers
    pixels = library.Input([3], name="pixels")
    hidden = layers.Dense(4, activation, kernel_regularizer="l2", activity_regularizer="l1")(pixels)
    hidden = layers.BatchNormalization(momentum=0.5, name="norm")(hidden)
    return library.Model(pixels, [layers.Dense(1, name="a")(hidden), layers.Dense(3, name="b")(hidden)])


def fitted(library, model, *data, loss="mse"):
    model.compile(library.optimizers.SGD(0.1), loss)
    return model.fit(*data, batch_size=5, epochs=2, shuffle=False, verbose=0).history["loss"]


def test_it_fits_and_exports_as_its_twin_does(library, tmp_path):
    original, twin = network(library, "relu"), network(library, "tanh")
    twin.set_weights(original.get_weights())
    new = rewritten(original, TO_TANH)
    assert isinstance(new, library.Model)
    data, loss = (DATA, {"a": DATA[:, :1], "b": DATA}), {"a": "mae", "b": "mse"}
    np.testing.assert_allclose(
        fitted(library, new, *data, loss=loss), fitted(library, twin, *data, loss=loss), 1e-5
    )
    for ours, theirs in zip(original.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    new.export(str(tmp_path))
    np.testing.assert_allclose(served(tmp_path, pixels=DATA)["output_1"], twin(DATA)[1], atol=1e-5)
    original.get_layer("norm").trainable = twin.get_layer("norm").trainable = False
    np.testing.assert_allclose(new(DATA, training=True)[1], twin(DATA, training=True)[1], atol=1e-5)
    with pytest.raises(NotImplementedError, match="`export` it"):
        new.save(str(tmp_path / "model.keras"))


def test_dropout_follows_the_mode_and_masks_reach_the_loss(library):
    layers = library.layers
    parts = [layers.Embedding(3, 8, mask_zero=True), layers.Dropout(0.5), layers.Dense(2, "relu")]
    original = library.Sequential([library.Input([4], dtype="int32"), *parts])
    new, tokens = rewritten(original, Rule(mt.relu(x), mt.maximum(x, 0.0))), np.int32([[1, 2, 0, 0]] * 4)
    assert np.array_equal(new(tokens), original(tokens))
    assert not np.array_equal(new(tokens, training=True), new(tokens, training=True))
    for model in original, new:
        model.compile(loss="mse")
    targets = np.float32([[[1, 1], [1, 1], [99, 99], [99, 99]]] * 4)
    assert new.evaluate(tokens, targets, verbose=0) == pytest.approx(
        original.evaluate(tokens, targets, verbose=0)
    )


def test_variables_that_a_rule_brings_are_trained_and_exported(library, tmp_path):
    original = library.Sequential([library.Input([3], name="pixels"), library.layers.Dense(3)])
    original.trainable = False
    extra = tf.Variable(tf.zeros([3, 3]))
    new = rewritten(original, Rule(x @ y, lambda m: m.root + m[x] @ mt(extra)), once=True)
    assert len(new.trainable_weights) == 1
    first, last = fitted(library, new, DATA, DATA)
    assert last < first and np.any(extra)
    new.export(str(tmp_path))
    (exported,) = served(tmp_path, pixels=DATA).values()
    np.testing.assert_allclose(exported, original(DATA) + DATA @ extra.numpy(), atol=1e-5)


def test_a_rule_that_makes_variables_gets_the_same_ones_in_each_mode(library):
    def scaled(m):
        return m.root * mt(tf.Variable(1.0))

    layers = [library.layers.ReLU(), library.layers.Dropout(0.5), library.layers.ReLU()]
    original = library.Sequential([library.Input([3]), *layers])
    new = rewritten(original, Rule(mt.relu(x), scaled), once=True)
    new.set_weights([np.float32(2), np.float32(3)])
    np.testing.assert_allclose(new(DATA), 6 * original(DATA), 1e-6)
    with pytest.raises(TargetError, match="other variables.*for training than for inference"):
        rewritten(original, [Rule(mt.relu(x), scaled), Rule(mt.SelectV2(x, y, var()), scaled)], once=True)


def test_a_subclass_is_rewritten_when_it_is_called(library):
    class Net(library.Model):
        def __init__(self):
            super().__init__()
            self.dense = library.layers.Dense(3, "relu")

        def call(self, inputs):
            return self.dense(inputs)

    original = Net()
    original(DATA)
    new = rewritten(original, TO_TANH)
    first, last = fitted(library, new, DATA, DATA)
    assert last < first
    kernel, bias = original.get_weights()
    np.testing.assert_allclose(new(DATA), np.tanh(DATA @ kernel + bias), atol=1e-5)


def test_the_mask_of_an_input_is_used(library):
    layers, tokens = library.layers, np.int32([[1, 2, 0, 0], [2, 0, 0, 0]])
    embed, pool = layers.Embedding(3, 2, mask_zero=True), layers.GlobalAveragePooling1D()
    for parts, after in ([pool], layers.Dense(1)), ([layers.Dense(2)], pool):
        original = library.Sequential([library.Input([None, 2]), *parts])
        new = rewritten(original, TO_TANH)
        expected, symbol = after(original(embed(tokens))), library.Input([None], dtype="int32")
        nested = library.Model(symbol, after(new(embed(symbol))))
        np.testing.assert_allclose(nested.predict(tokens, verbose=0), expected, atol=1e-6)
        by_hand = new(tf.constant(embed(tokens).numpy()), mask=tf.constant(tokens > 0))
        np.testing.assert_allclose(after(by_hand), expected, atol=1e-6)
