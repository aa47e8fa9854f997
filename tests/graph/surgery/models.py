"""Small models, exported as their users would, for the tests of whole-model edits."""

import numpy as np
import tensorflow as tf

from metatf import load, save
from tests.loaders import in_a_session, in_python

v1 = tf.compat.v1
ROWS = np.array([[1.0, -2.0, 0.5], [0.25, 3.0, -1.0]], np.float32)


class Classifier(tf.Module):
    """Two layers, the first in a function of its own."""

    def __init__(self):
        random = np.random.default_rng(0)
        self.first = tf.Variable(random.normal(size=[3, 4]).astype("float32"), name="first")
        self.second = tf.Variable(random.normal(size=[4, 2]).astype("float32"), name="second")
        self.scale = tf.Variable(2.0, trainable=False, name="scale")

    @tf.function
    def encode(self, x):
        return tf.tanh(x @ self.first * self.scale, name="hidden")

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="x")])
    def serve(self, x):
        return {"logits": tf.matmul(self.encode(x), self.second, name="head")}

    def hidden(self, x):
        return np.tanh(x @ self.first.numpy() * 2)

    def logits(self, x):
        return self.hidden(x) @ self.second.numpy()


def exported(path, function, *specs, **kept):
    """`function` as a SavedModel's one signature, loaded."""
    module = tf.Module()
    for key, value in kept.items():
        setattr(module, key, value)
    tf.saved_model.save(module, str(path), tf.function(function).get_concrete_function(*specs))
    return load(path)


def version1_export(path, build):
    """A SavedModel of version 1, loaded. `build` gives the inputs and the outputs by key."""
    with tf.Graph().as_default(), v1.Session() as session:
        inputs, outputs = build()
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {"serving_default": v1.saved_model.predict_signature_def(inputs, outputs)},
            assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=v1.tables_initializer(),
        )
        builder.save()
    return load(path)


def assert_serves(model, path, feeds, expected, signature="serving_default"):
    """Save `model`, and hold what each of TensorFlow's loaders makes of it to `expected`."""
    save(model, path)
    for run in in_python, in_a_session:
        outputs = run(path, signature, **feeds)
        assert outputs.keys() == expected.keys()
        for key, value in expected.items():
            np.testing.assert_allclose(outputs[key], value, rtol=1e-5, atol=1e-6)
            assert np.shape(outputs[key]) == np.shape(value)


def checkpoint_shapes(path):
    entries = tf.train.list_variables(f"{path}/variables/variables")
    return sorted(shape for key, shape in entries if key != "_CHECKPOINTABLE_OBJECT_GRAPH")
