import keras
import numpy as np
import pytest
import tensorflow as tf

from metatf import TargetError, freeze, load, mt, rename, rename_signature, save, substitute, with_weights
from tests.graph.surgery.models import ROWS, assert_serves, exported


def test_weights_are_read_by_name(model, classifier):
    assert sorted(model.weights) == ["first", "scale", "second"]
    np.testing.assert_array_equal(model.weights["first"], classifier.first)
    with pytest.raises(KeyError, match="'frist'.*first"):
        model.weights["frist"]


def test_new_weights_reach_both_loaders_and_freezing(model, classifier, tmp_path):
    changed = with_weights(model, {"second": -model.weights["second"]})
    expected = {"logits": -classifier.logits(ROWS)}
    assert_serves(changed, tmp_path / "changed", {"x": ROWS}, expected)
    assert_serves(freeze(changed), tmp_path / "frozen", {"x": ROWS}, expected)
    np.testing.assert_array_equal(model.weights["second"], classifier.second)


def test_new_weights_can_be_saved_over_the_old(model, classifier, tmp_path):
    save(model, tmp_path / "model")
    changed = with_weights(load(tmp_path / "model"), {"scale": 0})
    assert_serves(changed, tmp_path / "model", {"x": ROWS}, {"logits": np.zeros([2, 2])})


def test_one_part_of_a_partitioned_variable_is_replaced(estimator, tmp_path):
    changed = with_weights(estimator, {"net/embeddings/part_1": np.ones([2, 2])})
    assert_serves(changed, tmp_path / "changed", {"words": [b"b", b"c"]}, {"score": [5, 2]})


def test_weights_that_do_not_fit_are_refused(model):
    with pytest.raises(TargetError, match=r"has the shape \(4, 2\), not \(2, 4\)"):
        with_weights(model, {"second": np.ones([2, 4])})
    with pytest.raises(TargetError, match="cannot hold"):
        with_weights(model, {"scale": 1e300})
    with pytest.raises(TargetError, match="no stored variable 'scal'.*scale"):
        with_weights(model, {"scal": 1})
    with pytest.raises(TargetError, match="Use `with_weights`"):
        substitute(model, {"scale": 1.0})


def test_a_signature_and_its_keys_are_renamed(model, classifier, tmp_path):
    new = rename_signature(model, "serving_default", "predict", inputs={"x": "rows"}, outputs={"logits": "y"})
    assert_serves(new, tmp_path / "new", {"rows": ROWS}, {"y": classifier.logits(ROWS)}, "predict")
    assert list(tf.saved_model.load(str(tmp_path / "new")).signatures) == ["predict"]
    with pytest.raises(TargetError, match="no input 'z'"):
        rename_signature(model, "serving_default", inputs={"z": "rows"})


def test_the_keys_of_version1_are_renamed(estimator, tmp_path):
    new = rename_signature(estimator, "serving_default", inputs={"words": "text"})
    assert_serves(new, tmp_path / "new", {"text": [b"a"]}, {"score": [1]})


def test_a_tensor_inside_a_function_is_replaced(model, classifier, tmp_path):
    hidden = model["hidden:0"]
    changed = substitute(model, {hidden: mt.relu(hidden.op.inputs[0])})
    expected = np.maximum(ROWS @ classifier.first.numpy() * 2, 0) @ classifier.second.numpy()
    assert_serves(changed, tmp_path / "changed", {"x": ROWS}, {"logits": expected})
    loaded = tf.saved_model.load(str(tmp_path / "changed"))
    np.testing.assert_allclose(loaded.serve(ROWS)["logits"], expected, rtol=1e-5)


def test_a_node_inside_a_function_is_renamed(model, classifier, tmp_path):
    renamed = rename(model, {"hidden": "features"})
    assert_serves(renamed, tmp_path / "renamed", {"x": ROWS}, {"logits": classifier.logits(ROWS)})
    assert load(tmp_path / "renamed")["features"].type == "Tanh"


@pytest.mark.parametrize("keys", [("user-id", "user_age"), ("x.b", "x0"), ("a", "1"), ("B", "a")], ids=str)
def test_keys_that_python_spells_otherwise_reach_their_own_inputs(keys, tmp_path):
    specs = [tf.TensorSpec([], name=name) for name in "ab"]
    model = exported(tmp_path / "old", lambda a, b: {"y": a - b}, *specs)
    new = rename_signature(model, "serving_default", inputs=dict(zip("ab", keys, strict=True)))
    feeds = dict(zip(keys, (3.0, 1.0), strict=True))
    assert_serves(new, tmp_path / "new", feeds, {"y": 2})
    assert_serves(freeze(load(tmp_path / "new")), tmp_path / "frozen", feeds, {"y": 2})


@pytest.mark.parametrize("keys", [("class", "b"), ("self", "b"), ("x.y", "x_y")], ids=str)
def test_keys_that_a_loader_cannot_take_are_refused(keys, tmp_path):
    specs = [tf.TensorSpec([], name=name) for name in "ab"]
    model = exported(tmp_path / "old", lambda a, b: {"y": a - b}, *specs)
    with pytest.raises(TargetError, match=repr(keys[0])):
        rename_signature(model, "serving_default", inputs=dict(zip("ab", keys, strict=True)))


@pytest.mark.parametrize("order", [1, -1])
def test_a_variable_that_is_stored_twice_changes_for_both_loaders(order, tmp_path):
    scale, idle = keras.Variable(2.0, name="scale"), keras.Variable(0.0, name="idle")
    kept = [scale, idle, scale.value, idle.value][::order]
    model = exported(tmp_path / "old", lambda x: {"y": x * scale}, tf.TensorSpec([], name="x"), kept=kept)
    (name,) = [name for name in model.weights if name.startswith("scale")]
    assert_serves(with_weights(model, {**model.weights, name: 5}), tmp_path / "new", {"x": 3.0}, {"y": 15})
    if model.second_keys:
        with pytest.raises(TargetError, match="No signature uses"):
            with_weights(model, {name: 1 for name in model.weights if name.startswith("idle")})


def test_copies_are_not_changed_apart_where_no_signature_uses_any(tmp_path):
    idle = keras.Variable(0.0, name="idle")
    model = exported(tmp_path, lambda x: {"y": -x}, tf.TensorSpec([], name="x"), kept=[idle, idle.value])
    if len(model.weights) == 1:
        pytest.skip("This Keras stores the variable once.")
    for name in model.weights:
        with pytest.raises(TargetError, match="No signature uses"):
            with_weights(model, {name: 1})
