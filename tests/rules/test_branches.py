import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from metatf import explain, find, load, mt, rewrite, save, substitute, var
from metatf.rules import SIMPLIFY
from metatf.rules.branches import constant_branch
from tests.loaders import served
from tests.support import placeholder, run, v1

X = np.float32([0.5, -1.0, 2.0])
CONDITIONALS = {"If", "StatelessIf", "Case", "StatelessCase", "Switch", "Merge", "Select", "SelectV2"}


def graph_constant(value):
    """TensorFlow drops the branch itself, while tracing, if it can see that a predicate is constant."""
    return tf.raw_ops.Identity(input=tf.raw_ops.BitwiseOr(x=int(value), y=0))


def flag(value):
    return graph_constant(value) > 0


def chosen(predicate, t):
    return tf.cond(predicate, lambda: tf.sin(t), lambda: tf.cos(t))


def repeated(predicate, t):
    return tf.while_loop(lambda i, u: i < 3, lambda i, u: (i + 1, chosen(predicate, u)), (0, t))[1]


def types_run(target):
    """The types of op in the main graph, and in the functions that it reaches."""
    return {match.root.op.type for match in find(target, var())}


PROGRAMS = {
    "then": (lambda t: chosen(flag(True), t), "Cos"),
    "else": (lambda t: chosen(flag(False), t), "Sin"),
    "nested": (lambda t: tf.cond(flag(True), lambda: chosen(flag(True), t), lambda: tf.cos(t)), "Cos"),
    "case": (lambda t: tf.switch_case(graph_constant(0), [lambda: tf.sin(t), lambda: tf.cos(t)]), "Cos"),
    "default": (lambda t: tf.switch_case(graph_constant(7), [lambda: tf.sin(t), lambda: tf.cos(t)]), "Sin"),
    "call": (lambda t: tf.function(chosen)(flag(True), t), "Cos"),
    "two calls deep": (lambda t: tf.function(lambda p, u: tf.function(chosen)(~p, u))(flag(True), t), "Sin"),
    "loop": (lambda t: repeated(flag(False), t), "Sin"),
    "select": (lambda t: tf.where(flag(True), tf.sin(t), tf.cos(t)), "Cos"),
    "select in a call": (lambda t: tf.function(lambda p: tf.where(p, t, tf.cos(t)))(flag(True)), "Cos"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_dead_branch_of_a_function_goes_and_values_and_gradients_stay(name):
    program, dead = PROGRAMS[name]
    before = tf.function(program, autograph=False).get_concrete_function(tf.TensorSpec([3]))
    after, t = rewrite(before, SIMPLIFY), tf.constant(X)
    assert dead in types_run(before)
    assert not types_run(after) & {dead, *CONDITIONALS}
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(t)
        old, new = before(t), after(t)
    np.testing.assert_array_equal(new, old)
    np.testing.assert_allclose(tape.gradient(new, t), tape.gradient(old, t), rtol=1e-6)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["then", "else", "nested", "case", "call", "loop"])
def test_the_dead_branch_of_a_stored_graph_goes(graph, name, version):
    program, dead = PROGRAMS[name]
    if version == 1:
        v1.disable_control_flow_v2()
    try:
        tf.identity(program(placeholder([3], "t")), name="out")
    finally:
        v1.enable_control_flow_v2()
    before = graph.as_graph_def()
    after = rewrite(before, SIMPLIFY)
    assert dead not in types_run(mt(after)["out:0"])
    np.testing.assert_array_equal(*(run("out:0", {"t:0": X}, each) for each in (before, after)))


def test_a_flag_reaches_a_conditional_inside_one_that_stays():
    def program(t):
        training = flag(False)
        return tf.cond(t[0] > 0, lambda: chosen(training, t), lambda: -t)

    before = tf.function(program, autograph=False).get_concrete_function(tf.TensorSpec([3]))
    after = rewrite(before, SIMPLIFY)
    assert "Sin" not in types_run(after)
    for t in X, -X:
        np.testing.assert_array_equal(after(t), before(t))


def test_a_flag_that_a_loop_changes_decides_nothing():
    def program(t):
        step = lambda i, p, u: (i + 1, ~p, chosen(p, u))  # noqa: E731
        return tf.while_loop(lambda i, p, u: i < 2, step, (0, flag(True), t))[2]

    after = rewrite(tf.function(program, autograph=False), SIMPLIFY)
    np.testing.assert_allclose(after(X), np.cos(np.sin(X)), rtol=1e-6)


def test_two_callers_of_one_function_each_get_their_own_branch():
    inner = tf.function(chosen)
    after = rewrite(
        tf.function(lambda t, p: [inner(flag(True), t), inner(flag(False), t), inner(p, t)]), SIMPLIFY
    )
    np.testing.assert_allclose(after(X, tf.constant(False)), [np.sin(X), np.cos(X), np.cos(X)], rtol=1e-6)


def test_the_taken_branch_writes_once_and_in_its_turn():
    count = tf.Variable(1.0)

    def program():
        count.assign(count * 2)
        tf.cond(flag(True), lambda: count.assign_add(1.0), lambda: count.assign_add(100.0))
        return count.assign(count * 10)

    after = rewrite(tf.function(program, autograph=False).get_concrete_function(), SIMPLIFY)
    assert not types_run(after) & CONDITIONALS
    assert (after().numpy(), count.numpy()) == (30, 30)


def test_a_predicate_with_a_default_and_a_select_that_broadcasts_stay(graph):
    t, training = placeholder([3], "t"), v1.placeholder_with_default(False, [])
    after = rewrite([chosen(training, t), tf.where(True, 1.0, t)], SIMPLIFY)
    values = run(after, {t: X, training: True})
    np.testing.assert_allclose(values, [np.sin(X), np.ones(3)], rtol=1e-6)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_a_saved_model_has_no_dropout_once_training_is_false(library, tmp_path):
    model = library.Sequential([library.Input([3]), library.layers.Dense(4), library.layers.Dropout(0.5)])

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="t"), tf.TensorSpec([], tf.bool, "training")])
    def serve(t, training):
        if library is tf_keras:
            return {"y": model(t, training=training)}
        return {"y": tf.cond(training, lambda: model(t, training=True), lambda: model(t, training=False))}

    root = tf.Module()
    root.state = [getattr(variable, "_value", variable) for variable in model.variables]
    tf.saved_model.save(root, str(tmp_path / "old"), signatures=serve)
    old = load(tmp_path / "old")
    new = rewrite(substitute(old, {"training": False}), SIMPLIFY)
    assert any("Random" in each for each in types_run(old))
    assert not any("Random" in each for each in types_run(new))
    save(new, tmp_path / "new")
    np.testing.assert_allclose(served(tmp_path / "new", t=X[None])["y"], model(X[None]), rtol=1e-6)


def test_waits_on_constants_go_with_the_constants_and_others_stay(graph):
    t = placeholder([], "t")
    unused = tf.identity(tf.constant(np.arange(5000.0)))
    with tf.control_dependencies([tf.group(unused), tf.debugging.assert_positive(t)]):
        tf.identity(t, name="out")
    after = rewrite(graph.as_graph_def(), SIMPLIFY)
    assert after.ByteSize() < 10_000 < graph.as_graph_def().ByteSize()
    assert run("out:0", {"t:0": 2}, after) == 2
    with pytest.raises(tf.errors.InvalidArgumentError):
        run("out:0", {"t:0": -2}, after)


def test_waits_that_order_nothing_do_not_hide_constants_or_twins(graph):
    t = placeholder([], "t")
    with tf.control_dependencies([tf.group(tf.identity(t))]):
        two, sine = tf.constant(2.0), tf.sin(t)
    with tf.control_dependencies([sine]):
        negated = -sine
    tf.add(t * (two - 1.0), -tf.sin(t) * negated, name="out")
    after = rewrite(graph.as_graph_def(), SIMPLIFY)
    assert sorted(node.op for node in after.node) == ["AddV2", "Mul", "Neg", "Placeholder", "Sin"]
    assert run("out:0", {"t:0": 2}, after) == run("out:0", {"t:0": 2}, graph)


def test_explain_tells_where_a_rule_without_a_pattern_fires(graph):
    t = placeholder([3])
    assert "fires at 'cond'" in explain(constant_branch, chosen(flag(True), t))
    assert "finds nothing" in explain(constant_branch, chosen(t[0] > 0, t))


def dropped_out(t, training):
    return tf.cond(training, lambda: tf.nn.dropout(t, 0.5), lambda: t) * 2


def test_a_function_has_no_dropout_once_training_is_false():
    specs = tf.TensorSpec([3], name="t"), tf.TensorSpec([], tf.bool, name="training")
    old = tf.function(lambda t, training: tf.function(dropped_out)(t, training)).get_concrete_function(*specs)
    new = rewrite(substitute(old, {"training": False}), SIMPLIFY)
    assert "RandomUniform" in types_run(old) - types_run(new)
    np.testing.assert_array_equal(new(X, tf.constant(True)), X * 2)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("stored", [False, True])
def test_a_graph_has_no_dropout_once_training_is_false(graph, version, stored):
    t, training = placeholder([3], "t"), v1.placeholder_with_default(True, [], name="training")
    if version == 1:
        v1.disable_control_flow_v2()
    try:
        tf.identity(dropped_out(dropped_out(t, training), training), name="out")
    finally:
        v1.enable_control_flow_v2()
    old = graph.as_graph_def() if stored else graph
    new = rewrite(substitute(old, {"training": False}), SIMPLIFY)
    assert "RandomUniform" not in types_run(new)
    assert not types_run(mt(new)["out:0"]) & CONDITIONALS
    np.testing.assert_array_equal(run("out:0", {"t:0": X}, new), X * 4)
