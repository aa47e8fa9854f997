import keras
import numpy as np
import pytest
import tensorflow as tf

from metatf import TargetError, freeze, inline, load, with_weights
from tests.graph.surgery.models import assert_serves, exported

SCALAR = tf.TensorSpec([], name="x")


def test_new_statistics_reach_a_normalization_layer(tmp_path):
    layer = keras.layers.Normalization(name="norm")
    layer.adapt(np.float32([[0], [2]]))  # the mean and the variance are both 1
    keras.Sequential([keras.Input([1], name="x"), layer]).export(str(tmp_path / "old"), verbose=False)
    model = load(tmp_path / "old")
    if "norm/mean" not in model.weights or model.stored_objects.has_unused_duplicates(model.state):
        pytest.skip("This Keras stores each variable twice, and `with_weights` cannot pair these.")
    new = with_weights(model, {"norm/mean": [5], "norm/variance": [4], "norm/count": 9})
    assert_serves(new, tmp_path / "new", {"x": [[1.0]]}, {"output_0": [[-2]]})
    assert load(tmp_path / "new").weights["norm/mean"] == 5


def test_a_value_that_cannot_reach_what_runs_is_refused(tmp_path):
    w = tf.Variable(2.0, name="w")
    twice = 2 * w
    serve = tf.function(lambda x: {"y": x * twice}, [SCALAR], autograph=False)
    root = tf.train.Checkpoint(w=w)
    root.serve = serve
    tf.saved_model.save(root, str(tmp_path), serve)
    model = load(tmp_path)
    assert with_weights(model, model.weights).weights["w"] == 2
    for each in model, inline(model):
        with pytest.raises(TargetError, match="No signature or saved function reads the variable 'w'"):
            with_weights(each, {"w": 3})


def test_a_variable_that_nothing_runs_on_just_gets_its_value(tmp_path):
    spare = tf.Variable([1.0, 2.0], name="spare")
    model = exported(tmp_path / "old", lambda x: {"y": x * 2}, SCALAR, spare=spare)
    assert_serves(with_weights(model, {"spare": [3, 4]}), tmp_path / "new", {"x": 1.0}, {"y": 2})
    assert tf.saved_model.load(str(tmp_path / "new")).spare.numpy().tolist() == [3, 4]


def test_a_keras_3_model_from_tf_saved_model_save_has_its_weights(tmp_path):
    network = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, use_bias=False)])
    model = exported(tmp_path / "old", lambda x: {"y": network(x[None, None])[0, 0]}, SCALAR, network=network)
    (name,) = model.weights
    assert name.endswith("kernel")
    assert_serves(freeze(with_weights(model, {name: [[3]]})), tmp_path / "new", {"x": 2.0}, {"y": 6})


def test_a_copy_gets_the_value_though_a_saved_function_reads_the_variable(tmp_path):
    w = tf.Variable([1.0, 2.0], name="w")
    copy, getter = tf.identity(w), tf.function(lambda: w + 0, [], autograph=False)
    model = exported(tmp_path, lambda x: {"y": x * copy}, SCALAR, w=w, getter=getter)
    assert_serves(with_weights(model, {"w": [3, 4]}), tmp_path, {"x": 1.0}, {"y": [3, 4]})
