import keras
import numpy as np
import pytest
import tensorflow as tf

from metatf import freeze, load, rewrite, save
from metatf.rules import STRIP
from tests.loaders import served
from tests.support import op_counts, placeholder, run, v1

BAD = np.array([-1, np.inf, 2], np.float32)
DEBUGGING = {"Assert", "PrintV2", "Print", "CheckNumerics", "StringFormat", "RandomUniform", "All", "If"}


def debugged(a):
    tf.debugging.assert_positive(a)
    tf.debugging.Assert(a[0] > 0, ["negative"])
    tf.print("a is", a)
    return tf.nn.dropout(tf.debugging.check_numerics(a, "a") * 2, 0.5)


def test_a_function_loses_its_checks_prints_and_dropout(capfd):
    old = tf.function(debugged, autograph=False).get_concrete_function(tf.TensorSpec([None]))
    new = rewrite(old, STRIP)
    with pytest.raises(tf.errors.InvalidArgumentError):
        old(BAD)
    capfd.readouterr()
    np.testing.assert_array_equal(new(BAD), BAD * 2)
    assert not DEBUGGING & set(op_counts(new))
    assert "a is" not in capfd.readouterr().err


def test_a_saved_model_loses_them_in_both_loaders(tmp_path):
    root = tf.Module()
    root.drop = keras.layers.Dropout(0.3)
    root.seeds = [variable.value for variable in root.drop.variables]
    root.calls = tf.Variable(0.0)

    def serve(a):
        return {"y": root.drop(debugged(a), training=True) + root.calls.assign_add(1)}

    root.serve = tf.function(serve, [tf.TensorSpec([None], name="a")], autograph=False)
    tf.saved_model.save(root, str(tmp_path / "old"), signatures=root.serve)
    save(rewrite(load(tmp_path / "old"), STRIP), tmp_path / "new")
    np.testing.assert_array_equal(served(tmp_path / "new", a=BAD)["y"], BAD * 2 + 1)


def test_a_version_1_graph_loses_them():
    with tf.Graph().as_default() as graph:
        a = placeholder([None], "a")
        with tf.control_dependencies([v1.assert_positive(a)]):
            tf.identity(v1.Print(v1.nn.dropout(a, keep_prob=0.5), [a]), "y")
    new = rewrite(graph.as_graph_def(), STRIP)
    assert not {"Assert", "Print", "RandomUniform"} & {node.op for node in new.node}
    np.testing.assert_array_equal(run("y:0", {"a:0": BAD}, new), BAD)


def test_a_conditional_that_does_more_than_assert_stays():
    def function(a):
        return tf.cond(a[0] > 0, lambda: tf.constant(False), lambda: tf.constant(True), name="AssertGuard")

    new = rewrite(tf.function(function).get_concrete_function(tf.TensorSpec([None])), STRIP)
    assert [bool(new(each)) for each in (BAD, -BAD)] == [True, False]


def test_a_rate_of_unknown_shape_need_no_longer_be_fed():
    with tf.Graph().as_default() as graph:
        tf.identity(v1.nn.dropout(placeholder([None], "a"), keep_prob=placeholder(None, "keep")), "y")
    np.testing.assert_array_equal(run("y:0", {"a:0": BAD}, rewrite(graph.as_graph_def(), STRIP)), BAD)


@pytest.mark.parametrize("source", ["Keras", "TensorFlow"])
def test_a_dropout_takes_its_generator_along(source):
    layer, generator = keras.layers.Dropout(0.5), tf.random.Generator.from_seed(1)

    def dropped(a):
        if source == "Keras":
            return layer(layer(a, training=True), training=True)
        return tf.where(generator.uniform(tf.shape(a)) >= 0.5, a * 2, 0.0)

    new = rewrite(tf.function(dropped, autograph=False).get_concrete_function(tf.TensorSpec([None])), STRIP)
    assert not {"AssignVariableOp", "RngReadAndSkip"} & set(op_counts(new))
    np.testing.assert_array_equal(freeze(new)(tf.constant(BAD)), BAD)


def test_a_generator_that_still_draws_goes_on():
    seeds = keras.random.SeedGenerator(1)

    def noisy(a):
        return keras.random.dropout(a, 0.5, seed=seeds) + keras.random.normal([3], seed=seeds)

    new = rewrite(tf.function(noisy, autograph=False).get_concrete_function(tf.TensorSpec([3])), STRIP)
    assert "SelectV2" not in op_counts(new)
    assert not np.array_equal(new(tf.ones(3)), new(tf.ones(3)))
