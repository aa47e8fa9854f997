"""A model replaces its own source only if nothing is lost that the user did not ask to remove."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from metatf import Rule, SaveError, compose, extract, freeze, load, mt, rewrite, save, var, with_weights
from tests.graph.files.test_destinations import contents
from tests.graph.surgery.models import ROWS, assert_serves

pytestmark = pytest.mark.filterwarnings("ignore:The model's Keras metadata is left out")

x = var("x")
TO_SINE = Rule(mt.tanh(x), mt.sin(x))


@pytest.fixture(scope="module")
def keras_2_export(tmp_path_factory):
    layers = [tf_keras.layers.Dense(2, "tanh", input_shape=[3], name="x"), tf_keras.layers.Dropout(0.5)]
    folder = tmp_path_factory.mktemp("keras_2")
    tf_keras.Sequential(layers).save(str(folder))
    return folder


@pytest.fixture
def folder(keras_2_export, tmp_path):
    return shutil.copytree(keras_2_export, tmp_path / "model")


def assert_refused(model, folder, lost):
    before = contents(folder.parent)
    with pytest.raises(SaveError, match=f"has {lost}.*Save to another folder"):
        save(model, folder)
    assert contents(folder.parent) == before


@pytest.mark.parametrize(
    "edit",
    [
        lambda folder: rewrite(load(folder), TO_SINE),
        lambda folder: freeze(load(folder / "saved_model.pb")),
        lambda folder: extract(load(folder), {"y": "x_input"}),
        lambda folder: compose(load(folder), lambda y: -y),
        lambda folder: rewrite(tf_keras.models.load_model(folder, compile=False), TO_SINE),
    ],
    ids=["rewritten", "frozen", "a part", "composed", "loaded by Keras"],
)
def test_keras_metadata_is_not_destroyed(folder, edit):
    assert_refused(edit(folder), folder, "Keras metadata")


def test_new_weights_are_saved_in_place_and_an_edit_replaces_a_copy(folder, keras_2_export):
    model = load(folder)
    save(with_weights(model, {name: np.ones_like(each) for name, each in model.weights.items()}), folder)
    assert all((each == 1).all() for each in tf_keras.models.load_model(folder, compile=False).get_weights())
    save(rewrite(load(keras_2_export), TO_SINE), folder)
    assert not (folder / "keras_metadata.pb").exists()


def test_the_functions_of_layers_are_not_destroyed(folder):
    (folder / "keras_metadata.pb").unlink()
    assert_refused(freeze(load(folder)), folder, "the saved function")
    kernel = load(folder).weights["x/kernel"]
    save(rewrite(load(folder), TO_SINE), folder)
    np.testing.assert_allclose(tf.saved_model.load(str(folder))(ROWS), np.sin(ROWS @ kernel), atol=1e-6)


def test_a_trace_for_training_is_not_destroyed(tmp_path):
    root, spec, folder = tf.Module(), tf.TensorSpec([], name="x"), tmp_path / "model"
    root.w = tf.Variable(2.0)
    root.step = tf.function(lambda x, training: root.w.assign(x) if training else x * root.w, autograph=False)
    traces = [root.step.get_concrete_function(spec, training) for training in (False, True)]
    tf.saved_model.save(root, str(folder), traces[0])
    frozen = freeze(load(folder))
    assert_refused(frozen, folder, "a trace of the saved function step")
    assert_serves(frozen, tmp_path / "other", {"x": 3.0}, {"output_0": 6})
