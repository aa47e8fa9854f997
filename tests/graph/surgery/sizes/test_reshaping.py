import keras
import numpy as np
import pytest
import tensorflow as tf

from metatf import TargetError, freeze, mt, set_shapes
from tests.graph.surgery.models import ROWS, assert_serves, exported, version1_export
from tests.support import placeholder, run


def shapes_of(model):
    signature = model.signatures["serving_default"]
    infos = {**signature.inputs, **signature.outputs}
    return {key: tf.TensorShape(info.tensor_shape).as_list() for key, info in infos.items()}


def test_a_fixed_size_reaches_both_loaders(model, classifier, tmp_path):
    fixed = set_shapes(model, {"x": [2, 3]})
    assert shapes_of(fixed) == {"x": [2, 3], "logits": [2, 2]}
    assert shapes_of(model) == {"x": [None, 3], "logits": [None, 2]}
    assert fixed["hidden:0"].shape.as_list() == [2, 4]
    assert_serves(fixed, tmp_path / "fixed", {"x": ROWS}, {"logits": classifier.logits(ROWS)})
    loaded = tf.saved_model.load(str(tmp_path / "fixed"))
    assert loaded.signatures["serving_default"].structured_outputs["logits"].shape == [2, 2]
    np.testing.assert_allclose(loaded.serve(ROWS)["logits"], classifier.logits(ROWS), rtol=1e-5)


def test_a_size_can_be_opened_again(model, classifier, tmp_path):
    for fixed in set_shapes(model, {"x": [1, 3]}), freeze(set_shapes(model, {"x": [1, 3]})):
        opened = set_shapes(fixed, {"x": [-1, 3]})
        assert shapes_of(opened) == {"x": [None, 3], "logits": [None, 2]}
        assert_serves(opened, tmp_path / "opened", {"x": ROWS}, {"logits": classifier.logits(ROWS)})


def test_sizes_follow_into_branches_and_loops(tmp_path):
    def function(x):
        _, x = tf.while_loop(lambda go, _: go, lambda go, x: (tf.logical_not(go), x + x), (True, x))
        return {"y": tf.cond(tf.reduce_sum(x) > 0, lambda: x * x, lambda: -x)}

    model = exported(tmp_path / "old", function, tf.TensorSpec([1, 3], name="x"))
    wider = set_shapes(model, {"x": [2, 3]})
    assert shapes_of(wider) == {"x": [2, 3], "y": [2, 3]}
    assert_serves(wider, tmp_path / "new", {"x": ROWS}, {"y": (ROWS * 2) ** 2})


def test_functions_and_graphs_get_other_shapes(classifier):
    fixed = set_shapes(classifier.serve.get_concrete_function(), {"x": [2, 3]})
    assert fixed.structured_outputs["logits"].shape == [2, 2]
    np.testing.assert_allclose(fixed(tf.constant(ROWS))["logits"], classifier.logits(ROWS), rtol=1e-5)
    assert set_shapes(classifier.serve, {"x": [2, 3]}).input_signature[0].shape == [2, 3]
    with tf.Graph().as_default() as graph:
        tf.exp(placeholder([1], "x"), name="y")
    assert run("y:0", {"x:0": [0, 0]}, set_shapes(graph, {"x": [None]})).tolist() == [1, 1]
    assert mt(set_shapes(graph.as_graph_def(), {"x": [5]}))["y:0"].shape.as_list() == [5]


def test_a_version1_model_gets_a_batch_size(estimator, tmp_path):
    fixed = set_shapes(estimator, {"words": [2]})
    assert shapes_of(fixed) == {"words": [2], "score": [2]}
    assert_serves(fixed, tmp_path / "fixed", {"words": [b"a", b"c"]}, {"score": [1, 9]})


def test_an_input_that_is_no_placeholder_gets_a_size(tmp_path):
    def build():
        x = tf.strings.to_number(placeholder([None], "text", tf.string), name="x")
        return {"x": x}, {"y": tf.multiply(x, tf.Variable(2.0), name="y")}

    fixed = set_shapes(version1_export(tmp_path / "old", build), {"x": [2]})
    assert shapes_of(fixed) == {"x": [2], "y": [2]}
    assert_serves(fixed, tmp_path / "new", {"x": [1.0, 2.0]}, {"y": [2, 4]})
    assert fixed["y:0"].shape.as_list() == [None]


def test_a_shape_that_cannot_fit_names_the_op(model):
    with pytest.raises(TargetError, match="do not fit MatMul"):
        set_shapes(model, {"x": [2, 5]})
    with pytest.raises(TargetError, match="not a placeholder.*'x'"):
        set_shapes(model, {"hidden": [2, 4]})
    with pytest.raises(TargetError, match="not a list of sizes"):
        set_shapes(model, {"x": [2.5, 3]})


HOLD_THE_BATCH = {
    "flatten": lambda x: tf.reshape(x, [1, -1]),
    "reshape": lambda x: tf.reshape(x, [1, 6]),
    "unstack": lambda x: tf.unstack(x)[0],
    "shape": lambda x: tf.reduce_sum(x) / tf.cast(tf.shape(x)[0], tf.float32),
    "size": tf.size,
    "zeros_like": lambda x: tf.concat([x, tf.zeros_like(x)], 0),
    "ones_like": lambda x: tf.reduce_sum(tf.ones_like(x)),
    "map": lambda x: tf.map_fn(tf.exp, x),
    "vectorized": lambda x: tf.vectorized_map(lambda row: row * tf.reduce_sum(row), x),
    "scan": lambda x: tf.scan(tf.add, x),
}


@pytest.mark.parametrize("shape", [[None, 2, 3], [4, 2, 3]])
@pytest.mark.parametrize("name", HOLD_THE_BATCH)
def test_a_size_that_the_model_holds_in_a_constant_cannot_change(name, shape):
    traced = tf.function(lambda x: HOLD_THE_BATCH[name](x)).get_concrete_function(tf.TensorSpec([1, 2, 3]))
    with pytest.raises(TargetError, match="do not fit"):
        set_shapes(traced, {"x": shape})


def test_a_recurrent_layer_keeps_the_length_that_it_was_traced_for():
    layer, steps = keras.layers.LSTM(2), np.ones([1, 5, 2], np.float32)
    expected, function = layer(steps), tf.function(lambda x: layer(x))
    with pytest.raises(TargetError, match="do not fit"):
        set_shapes(function.get_concrete_function(tf.TensorSpec([None, 3, 2])), {"x": [None, 5, 2]})
    short = set_shapes(function.get_concrete_function(tf.TensorSpec([None, None, 2])), {"x": [1, 3, 2]})
    np.testing.assert_allclose(set_shapes(short, {"x": [1, 5, 2]})(tf.constant(steps)), expected, rtol=1e-5)


def test_a_rank_changes_only_where_no_axis_was_traced():
    def of_rank_2(function):
        traced = tf.function(lambda x: function(x)).get_concrete_function(tf.TensorSpec([None]))
        return set_shapes(traced, {"x": [None, 2]})

    assert of_rank_2(lambda x: tf.nn.relu(x) + 1)(tf.ones([1, 2])).numpy().tolist() == [[2, 2]]
    for function in tf.reduce_sum, tf.rank:
        with pytest.raises(TargetError, match="old rank"):
            of_rank_2(function)
