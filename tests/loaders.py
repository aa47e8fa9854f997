"""Runs a SavedModel through each of TensorFlow's own loaders, with no help from metatf."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


def in_python(path, signature="serving_default", /, **feeds):
    model = tf.saved_model.load(str(path))
    outputs = model.signatures[signature](**{key: tf.constant(value) for key, value in feeds.items()})
    return {key: value.numpy() for key, value in outputs.items()}


def in_a_session(path, signature="serving_default", /, **feeds):
    """As TensorFlow Serving and the C API run it."""
    with v1.Session(graph=tf.Graph()) as session:
        chosen = v1.saved_model.load(session, ["serve"], str(path)).signature_def[signature]
        fetches = {key: info.name for key, info in chosen.outputs.items()}
        return session.run(fetches, {chosen.inputs[key].name: value for key, value in feeds.items()})


def served(path, signature="serving_default", /, **feeds):
    """The outputs as lists, on which both loaders must agree."""
    first, second = (
        {key: np.asarray(value).tolist() for key, value in run(path, signature, **feeds).items()}
        for run in (in_python, in_a_session)
    )
    assert first == second
    return first
