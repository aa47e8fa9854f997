import keras
import numpy as np
import pytest
import tensorflow as tf

from metatf import TargetError, add_outputs, extract, find, freeze, load, mt, save, set_shapes, var
from tests.graph.surgery.models import ROWS, assert_serves, checkpoint_shapes, exported
from tests.support import op_counts, placeholder, run

WORDS = {"words": [b"b", b"z"]}


def test_a_part_has_only_its_own_variables_and_they_train(model, classifier, tmp_path):
    part = extract(model, {"features": "hidden"})
    assert_serves(part, tmp_path / "part", {"x": ROWS}, {"features": classifier.hidden(ROWS)})
    assert checkpoint_shapes(tmp_path / "part") == [[], [3, 4]]

    loaded = tf.saved_model.load(str(tmp_path / "part"))
    with tf.GradientTape(persistent=True) as tape:
        new = loaded.signatures["serving_default"](x=tf.constant(ROWS))["features"]
        old = classifier.encode(ROWS)
    (gradient,) = tape.gradient(new, list(loaded.trainable_variables))
    np.testing.assert_allclose(gradient, tape.gradient(old, classifier.first), rtol=1e-5)


def test_a_trained_part_can_be_saved_again(model, tmp_path):
    save(extract(model, {"features": "hidden"}), tmp_path / "part")
    loaded = tf.saved_model.load(str(tmp_path / "part"))
    loaded.trainable_variables[0].assign(tf.zeros([3, 4]))
    tf.saved_model.save(loaded, str(tmp_path / "trained"), loaded.signatures)
    assert_serves(load(tmp_path / "trained"), tmp_path / "copy", {"x": ROWS}, {"features": np.zeros([2, 4])})


def test_an_inner_tensor_becomes_an_input(model, classifier, tmp_path):
    head = extract(model, {"y": "logits"}, inputs={"h": "hidden"})
    hidden = np.ones([3, 4], np.float32)
    assert_serves(head, tmp_path / "head", {"h": hidden}, {"y": hidden @ classifier.second.numpy()})
    assert checkpoint_shapes(tmp_path / "head") == [[4, 2]]


def test_a_further_input_is_kept(tmp_path):
    def function(a, b):
        return {"y": tf.exp(a, name="inner") + b}

    model = exported(tmp_path / "old", function, tf.TensorSpec([], name="a"), tf.TensorSpec([], name="b"))
    assert_serves(
        extract(model, {"y": "y"}, {"e": "inner"}), tmp_path / "new", {"e": 2.0, "b": 3.0}, {"y": 5}
    )


def test_a_match_and_its_name_are_places(model, classifier, tmp_path):
    (match,) = find(model, mt.tanh(var()))
    for place in match, match.root, match.root.name, f"hidden@{match.function}":
        part = extract(model, {"h": place})
        assert_serves(part, tmp_path / "part", {"x": ROWS}, {"h": classifier.hidden(ROWS)})


def test_more_outputs_leave_the_rest_of_the_model(model, classifier, tmp_path):
    expected = {"logits": classifier.logits(ROWS), "h": classifier.hidden(ROWS)}
    assert_serves(add_outputs(model, {"h": "hidden"}), tmp_path / "more", {"x": ROWS}, expected)
    loaded = tf.saved_model.load(str(tmp_path / "more"))
    np.testing.assert_allclose(loaded.serve(ROWS)["logits"], expected["logits"], rtol=1e-5)
    assert len(loaded.weights) == 3


def test_edits_follow_one_another_through_files(model, classifier, tmp_path):
    save(add_outputs(model, {"h": "hidden"}), tmp_path / "more")
    save(extract(load(tmp_path / "more"), {"g": "h"}), tmp_path / "part")
    part = freeze(load(tmp_path / "part"))
    assert_serves(part, tmp_path / "frozen", {"x": ROWS}, {"g": classifier.hidden(ROWS)})


def test_a_part_of_a_version1_model_keeps_its_table(estimator, tmp_path):
    assert_serves(extract(estimator, {"ids": "ids"}), tmp_path / "ids", WORDS, {"ids": [1, 3]})
    vectors = extract(estimator, {"v": "vectors"})
    assert_serves(vectors, tmp_path / "vectors", WORDS, {"v": [[2, 3], [6, 7]]})
    both = add_outputs(estimator, {"ids": "ids"})
    assert_serves(both, tmp_path / "both", WORDS, {"ids": [1, 3], "score": [5, 13]})


def test_a_part_behind_the_table_needs_no_file(estimator, tmp_path):
    part = extract(estimator, {"score": "score"}, {"ids": "ids"})
    assert_serves(part, tmp_path / "part", {"ids": np.array([0, 2])}, {"score": [1, 9]})
    assert not list(tmp_path.glob("part/assets/*"))


def test_a_part_of_a_function_shares_its_variables(classifier):
    for function in classifier.serve, classifier.serve.get_concrete_function():
        part = extract(function, {"h": "hidden"})
        with tf.GradientTape() as tape:
            hidden = part(tf.constant(ROWS))["h"]
        np.testing.assert_allclose(hidden, classifier.hidden(ROWS), rtol=1e-5)
        assert [each.name for each in tape.watched_variables()] == [classifier.first.name]
        assert add_outputs(function, {"h": "hidden"})(tf.constant(ROWS)).keys() == {"logits", "h"}


def test_a_part_of_a_keras_model(tmp_path):
    inputs = keras.Input([3])
    hidden = keras.layers.Dense(4, "relu")(inputs)
    network = keras.Model(inputs, keras.layers.Dense(2)(hidden))
    (match,) = find(network, mt.relu(var()))
    part = extract(network, {"h": match})
    np.testing.assert_allclose(part(ROWS)["h"], keras.Model(inputs, hidden)(ROWS), rtol=1e-5)


def test_a_part_of_a_bare_graph_is_run_by_its_keys(graph):
    x = placeholder([], "x")
    y = tf.sin(tf.exp(x, name="e") * 2, name="s") + 1
    for target in graph, graph.as_graph_def():
        part = extract(target, {"out": "s"}, {"in": "e"})
        assert "Exp" not in op_counts(part)
        assert run("out:0", {"in:0": 1.0}, mt(part).reify()) == pytest.approx(np.sin(2))
    assert run(extract(y, {"e": "e"})["e"], {x: 0.0}) == 1


def test_a_place_in_a_function_that_is_called_twice_is_ambiguous(tmp_path):
    inner = tf.function(lambda x: tf.exp(x, name="inner"))
    model = exported(tmp_path / "m", lambda x: {"y": inner(inner(x))}, tf.TensorSpec([], name="x"))
    with pytest.raises(TargetError, match="ambiguous.*called 2 times"):
        extract(model, {"e": "inner"})


def test_a_place_in_a_loop_is_refused(tmp_path):
    def function(x):
        return {"y": tf.while_loop(lambda x: x < 9, lambda x: [tf.exp(x, name="step")], [x])[0]}

    model = exported(tmp_path / "m", function, tf.TensorSpec([], name="x"))
    with pytest.raises(TargetError, match="in a loop"):
        extract(model, {"e": "while/step"})


def test_a_place_that_no_signature_runs_is_refused_with_those_that_do(tmp_path):
    unused = tf.function(lambda x: tf.exp(x, name="unused"), input_signature=[tf.TensorSpec([])])
    spec = tf.TensorSpec([], name="x")
    model = exported(tmp_path / "m", lambda x: {"y": tf.exp(x, name="layer/used")}, spec, unused=unused)
    with pytest.raises(TargetError, match="no signature calls. They run 'layer/used'"):
        extract(model, {"e": "unused"})
    with pytest.raises(TargetError, match="Did you mean 'layer/used'"):
        extract(model, {"e": "layer"})


def test_bad_places_and_keys_are_named(model):
    with pytest.raises(TargetError, match="no node named 'hiden'.*hidden"):
        extract(model, {"h": "hiden"})
    with pytest.raises(TargetError, match="is a dict from new keys"):
        extract(model, ["hidden"])
    with pytest.raises(TargetError, match="has an output 'logits' already"):
        add_outputs(model, {"logits": "hidden"})
    with pytest.raises(TargetError, match="also needs the model's own input 'x'"):
        extract(model, {"y": "logits", "z": "x"}, {"x": "hidden"})


def test_a_part_keeps_its_custom_gradient(tmp_path):
    @tf.custom_gradient
    def straight_through(x):
        return tf.round(x), lambda upstream: upstream * x

    def function(x):
        return {"y": tf.sin(tf.multiply(straight_through(x + 1), 2.0, name="inner"))}

    model = exported(tmp_path / "m", function, tf.TensorSpec([], name="x"))
    assert_serves(extract(model, {"y": "inner"}), tmp_path / "part", {"x": 1.25}, {"y": 4})
    loaded, x = tf.saved_model.load(str(tmp_path / "part")), tf.constant(1.25)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = loaded.signatures["serving_default"](x=x)["y"]
    assert tape.gradient(y, x) == 4.5


def test_a_key_of_an_input_and_an_output_means_the_side_that_is_asked_for(tmp_path):
    model = exported(tmp_path / "m", lambda x: {"x": x * 2}, tf.TensorSpec([None], name="x"))
    part = extract(set_shapes(model, {"x": [1]}), {"y": "x"}, {"z": "x"})
    assert_serves(part, tmp_path / "part", {"z": [3.0]}, {"y": [6]})
