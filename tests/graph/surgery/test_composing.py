import numpy as np
import pytest
import tensorflow as tf

from metatf import TargetError, compose, extract, freeze, load, mt, rename, save
from tests.graph.surgery.models import ROWS, assert_serves, checkpoint_shapes, exported, version1_export
from tests.support import placeholder, run


def test_a_python_function_goes_in_front(model, classifier, tmp_path):
    joined = compose(lambda x: x / 4 - 1, model)
    assert_serves(joined, tmp_path / "joined", {"x": ROWS}, {"logits": classifier.logits(ROWS / 4 - 1)})
    assert len(tf.saved_model.load(str(tmp_path / "joined")).trainable_variables) == 2


def test_a_function_in_front_may_take_another_type(model, classifier, tmp_path):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="line")])
    def parse(line):
        return tf.stack(tf.io.decode_csv(line, [0.0] * 3), axis=1)

    expected = {"logits": classifier.logits(np.array([[1.0, 2.0, 3.0]]))}
    assert_serves(compose(parse, model), tmp_path / "joined", {"line": [b"1,2,3"]}, expected)


def test_a_python_function_goes_behind(model, classifier, tmp_path):
    expected = {"best": classifier.logits(ROWS).max(axis=1)}
    for first in model, classifier.serve:
        joined = compose(first, lambda scores: {"best": tf.reduce_max(scores, axis=1)})
        assert type(joined) is type(first)
        assert_serves(joined, tmp_path / "joined", {"x": ROWS}, expected)


def test_two_parts_join_into_the_whole(model, classifier, tmp_path):
    first, second = extract(model, {"h": "hidden"}), extract(model, {"y": "logits"}, {"h": "hidden"})
    assert_serves(compose(first, second), tmp_path / "whole", {"x": ROWS}, {"y": classifier.logits(ROWS)})
    assert checkpoint_shapes(tmp_path / "whole") == [[], [3, 4], [4, 2]]


def test_two_models_with_the_same_names_keep_their_own_variables(tmp_path):
    def scaled(name, value):
        weight = tf.Variable(value, name="weight")
        return exported(
            tmp_path / name, lambda x: {"y": x * weight + 1}, tf.TensorSpec([], name="x"), w=weight
        )

    joined = compose(scaled("a", 2.0), scaled("b", 10.0))
    assert_serves(joined, tmp_path / "joined", {"x": 3.0}, {"y": 71})
    again = compose(load(tmp_path / "joined"), joined)
    assert_serves(again, tmp_path / "again", {"x": 3.0}, {"y": 1431})
    assert_serves(freeze(again), tmp_path / "frozen", {"x": 3.0}, {"y": 1431})


def test_an_input_that_is_not_linked_stays(tmp_path):
    specs = tf.TensorSpec([], name="a"), tf.TensorSpec([], name="b")
    second = exported(tmp_path / "second", lambda a, b: {"y": a - b}, *specs)
    first = tf.function(lambda x: {"square": x * x}, input_signature=[tf.TensorSpec([], name="x")])
    joined = compose(first, second, {"square": "b"})
    assert_serves(joined, tmp_path / "joined", {"x": 3.0, "a": 1.0}, {"y": -8})


def test_version1_models_join_on_either_side(estimator, tmp_path):
    lower = compose(tf.function(lambda words: tf.strings.lower(words)), estimator)
    assert_serves(lower, tmp_path / "lower", {"words": [b"B", b"C"]}, {"score": [5, 9]})
    weight = tf.Variable(2.0)
    second = exported(
        tmp_path / "second", lambda s: {"y": s * weight}, tf.TensorSpec([None], name="s"), w=weight
    )
    assert_serves(compose(estimator, second), tmp_path / "both", {"words": [b"b"]}, {"y": [10]})


def test_a_table_of_version2_goes_in_front_of_version1(estimator, tmp_path):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 2], ["a", "c"]), "b")
    spec = tf.TensorSpec([None], tf.int32, name="code")
    first = exported(tmp_path / "first", lambda code: {"words": table[code]}, spec, table=table)
    assert_serves(compose(first, estimator), tmp_path / "both", {"code": [2, 7]}, {"score": [9, 5]})


def test_the_result_is_of_the_second_ones_kind(model, classifier, tmp_path):
    after = tf.function(lambda logits: tf.nn.softmax(logits), input_signature=[tf.TensorSpec([None, 2])])
    expected = tf.nn.softmax(classifier.logits(ROWS))
    for second in after, after.get_concrete_function():
        joined = compose(model, second)
        assert type(joined) is type(second)
        np.testing.assert_allclose(joined(tf.constant(ROWS)), expected, rtol=1e-5)
        assert_serves(joined, tmp_path / "joined", {"x": ROWS}, {"output_0": expected})


def test_a_model_goes_in_front_of_a_bare_graph(model, classifier):
    with tf.Graph().as_default() as graph:
        tf.negative(placeholder([None, 2], "scores"), name="y")
    joined = mt(compose(model, graph.as_graph_def())).reify()
    np.testing.assert_allclose(run("y:0", {"x:0": ROWS}, joined), -classifier.logits(ROWS), rtol=1e-5)


def test_links_that_do_not_fit_are_named(model, tmp_path):
    with pytest.raises(TargetError, match=r"'logits' is float32 \(None, 2\), and does not fit the input 'x'"):
        compose(model, model)
    with pytest.raises(TargetError, match="no output 'logit'.*logits"):
        compose(model, model, {"logit": "x"})
    specs = tf.TensorSpec([None, 2], name="a"), tf.TensorSpec([None, 2], name="b")
    with pytest.raises(TargetError, match="Say which feeds which"):
        compose(model, exported(tmp_path / "two", lambda a, b: {"y": a - b}, *specs))


def test_a_renamed_part_keeps_its_own_variables(tmp_path):
    def scaled(value):
        weight, spec = tf.Variable(value, name="weight"), tf.TensorSpec([], name="x")
        return exported(tmp_path / str(value), lambda x: {"y": x * weight}, spec, w=weight)

    tail = rename(compose(scaled(3.0), scaled(5.0)), {"first/": "middle/"})
    assert_serves(compose(scaled(2.0), tail), tmp_path / "joined", {"x": 1.0}, {"y": 30.0})


def test_sparse_and_ragged_outputs_stay_whole(tmp_path):
    def positive(x):
        return {"ragged": tf.ragged.boolean_mask(x, x > 0), "sparse": tf.sparse.from_dense(tf.nn.relu(x))}

    second = exported(tmp_path / "second", positive, tf.TensorSpec([None, 2], name="x"))
    save(compose(lambda x: -x, second), tmp_path / "joined")
    loaded = tf.saved_model.load(str(tmp_path / "joined"))
    outputs = loaded.signatures["serving_default"](x=tf.constant([[1.0, -2.0]]))
    assert outputs["ragged"].to_list() == [[2]]
    assert tf.sparse.to_dense(outputs["sparse"]).numpy().tolist() == [[0, 2]]


def test_a_sparse_input_stays_whole(model, tmp_path):
    def build():
        sparse = tf.compat.v1.sparse_placeholder(tf.float32, [None, 3])
        return {"sparse": sparse}, {"y": tf.sparse.to_dense(sparse)}

    first = version1_export(tmp_path / "first", build)
    for new in compose(first, model), extract(first, {"y": "y"}):
        assert list(new.shell.signature_def["serving_default"].inputs) == ["sparse"]


@pytest.mark.parametrize("cuts", [False, True], ids=["whole", "extracted"])
def test_the_custom_gradients_of_every_part_are_kept(cuts, tmp_path):
    def part(name, factor):
        @tf.custom_gradient
        def steep(t):
            y = tf.sin(t)
            return y, lambda upstream: factor * upstream * y

        root = tf.Module()
        root.f = tf.function(lambda x: {"y": steep(x)}, input_signature=[tf.TensorSpec([2], name="x")])
        tf.saved_model.save(root, str(tmp_path / name), root.f)
        model = load(tmp_path / name)
        return extract(model, {"y": "y"}) if cuts else model

    a, b = part("a", 3.0), part("b", 5.0)
    save(compose(compose(a, b), compose(a, a)), tmp_path / "joined")
    x = tf.constant([0.5, 1.0])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.saved_model.load(str(tmp_path / "joined")).signatures["serving_default"](x=x)["y"]
    value, slope = x.numpy(), 1
    for factor in 3, 5, 3, 3:
        value = np.sin(value)
        slope *= factor * value
    np.testing.assert_allclose([y, tape.gradient(y, x)], [value, slope], rtol=1e-5)
