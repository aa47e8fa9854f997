"""A custom gradient reads the edited tensors, wherever it is and whichever graph's tensors it closes over."""

import numpy as np
import pytest
import tensorflow as tf
from kanren import run
from unification import var

from metatf import Rule, TargetError, extract, inline, mt, rewrite, substitute
from metatf.relations import fixpointo, rewriteo

v1 = tf.compat.v1
T = np.array([0.5, 2.0], "float32")
x = var()
EXP_TO_SIN = Rule(mt.exp(x), mt.sin(x))


def call(function):
    return tf.function(function, autograph=False)()


def branch(function):
    return tf.cond(v1.placeholder_with_default(True, []), function, lambda: tf.zeros([2]))


def loop(function):
    return tf.while_loop(lambda i, y: i < 1, lambda i, y: (i + 1, y + function()), [0, tf.zeros([2])])[1]


IN_FUNCTIONS = [(), (call,), (loop,), (call, call), (loop, call)]
# TensorFlow itself cannot differentiate these in a function.
IN_GRAPHS = [*IN_FUNCTIONS, (branch,), (branch, call)]


def over(nestings):
    return pytest.mark.parametrize("nesting", nestings, ids=lambda each: "-".join(f.__name__ for f in each))


either_way = pytest.mark.parametrize("is_passed", [True, False], ids=["passed", "only closed over"])


def model(t, nesting, is_passed):
    outside = tf.exp(t, "outside")

    @tf.custom_gradient
    def steep(u):
        return 2 * u, lambda upstream: upstream * outside

    def nested(ways):
        return ways[0](lambda: nested(ways[1:])) if ways else steep(outside if is_passed else t)

    return tf.identity(nested(nesting), "y")


def with_sin(is_passed):
    """The value and slope of the model with `sin` for `exp`."""
    return [2 * np.sin(T), np.sin(T) * np.cos(T)] if is_passed else [2 * T, np.sin(T)]


def traced(nesting, is_passed):
    return tf.function(lambda t: model(t, nesting, is_passed), [tf.TensorSpec([2])], autograph=False)


def called(function):
    t = tf.constant(T)
    with tf.GradientTape() as tape:
        tape.watch(t)
        y = function(t)
    return [y, tape.gradient(y, t)]


def fetched(y):
    with y.graph.as_default(), v1.Session() as session:
        t = y.graph.get_tensor_by_name("t:0")
        return session.run([y, *tf.gradients(y, t)], {t: T})


@over(IN_FUNCTIONS)
@either_way
def test_in_a_function(nesting, is_passed):
    new = rewrite(traced(nesting, is_passed).get_concrete_function(), EXP_TO_SIN)
    np.testing.assert_allclose(called(new), with_sin(is_passed), rtol=1e-6)
    np.testing.assert_allclose(called(inline(new)), with_sin(is_passed), rtol=1e-6)


@over(IN_GRAPHS)
@either_way
def test_in_a_graph_and_in_its_tensors(nesting, is_passed):
    with tf.Graph().as_default() as graph:
        t = v1.placeholder(tf.float32, [2], "t")
        y = model(t, nesting, is_passed)
        edits = [
            rewrite(graph, EXP_TO_SIN).get_tensor_by_name("y:0"),
            rewrite(y, EXP_TO_SIN),
            substitute(y, {graph.get_tensor_by_name("outside:0"): tf.sin(t)}),
        ]
    for new in edits:
        np.testing.assert_allclose(fetched(new), with_sin(is_passed), rtol=1e-6)


def test_a_float64_tanh_of_a_captured_tensor():
    @tf.function(input_signature=[tf.TensorSpec([2])])
    def function(t):
        wide = tf.cast(tf.exp(t), tf.float64)
        return call(lambda: tf.tanh(wide))

    y = np.tanh(np.sin(T))
    np.testing.assert_allclose(called(rewrite(function, EXP_TO_SIN)), [y, (1 - y**2) * np.cos(T)], rtol=1e-6)


@pytest.fixture
def layers():
    with tf.Graph().as_default():
        t = v1.placeholder(tf.float32, [2], "t")
        first = tf.exp(t)
        hidden = tf.abs(tf.nn.silu(first))
        yield t, first, hidden, tf.square(hidden)


def test_a_term_follows_a_substitution(layers):
    t, first, _, y = layers
    new = substitute(mt(y), {first: mt.sin(t)}).reify()
    np.testing.assert_allclose(fetched(new), fetched(tf.square(tf.nn.silu(tf.sin(t)))), rtol=1e-6)


def test_what_an_edit_does_not_reach_is_not_copied(layers):
    _, _, hidden, y = layers
    assert rewrite(y, Rule(mt.cos(x), x)) is y
    assert rewrite(y, Rule(mt.square(x), mt.abs(x))).op.inputs[0] is hidden
    assert substitute(y * 2, {y: tf.abs(hidden)}).op.inputs[0].op.inputs[0] is hidden


def test_a_tensor_behind_a_custom_gradient_may_be_a_key_or_part_of_a_pattern(layers):
    t, _, hidden, y = layers
    expected = [T**2, 2 * T]
    np.testing.assert_allclose(fetched(substitute(y, {hidden: t})), expected)
    np.testing.assert_allclose(fetched(substitute(mt(y), {mt(hidden): mt(t)}).reify()), expected)
    np.testing.assert_allclose(fetched(rewrite(y, Rule(mt.square(hidden), mt.square(t)))), expected)


def test_an_extracted_part_reads_its_own_input(layers):
    t, first, _, y = layers
    new = extract(y, inputs={"start": first}, outputs={"end": y})["end"]
    start = [op for op in t.graph.get_operations() if op.type == "Placeholder"][-1].outputs[0]
    expected = tf.gradients(tf.square(tf.nn.silu(t)), t)
    with v1.Session() as session:
        found = session.run(tf.gradients(new, start), {start: T})
        np.testing.assert_allclose(found, session.run(expected, {t: T}), rtol=1e-6)


@pytest.mark.parametrize("goal", [rewriteo, fixpointo])
def test_in_a_relation(layers, goal):
    t, _, _, y = layers
    [new] = run(0, x, goal(Rule(mt.exp(t), mt.sin(t)), mt(y), x))
    np.testing.assert_allclose(fetched(new.reify()), fetched(tf.square(tf.nn.silu(tf.sin(t)))), rtol=1e-6)


def test_a_replacement_that_uses_a_call_gets_the_other_replacements(layers):
    t, first, _, _ = layers
    inner = call(lambda: tf.nn.silu(first))
    new = substitute(inner + 1, {inner: inner * 2, first: tf.sin(t)})
    np.testing.assert_allclose(fetched(new), fetched(tf.nn.silu(tf.sin(t)) * 2 + 1), rtol=1e-6)


def scaled_backwards(u, factor):
    return tf.custom_gradient(lambda v: (tf.identity(v), lambda upstream: upstream * factor))(u)


def test_a_gradient_that_only_another_gradient_leads_to(layers):
    t, _, hidden, _ = layers
    new = rewrite(scaled_backwards(t * t, hidden), EXP_TO_SIN)
    expected = scaled_backwards(t * t, tf.abs(tf.nn.silu(tf.sin(t))))
    found, wanted = (fetched(tf.gradients(y, t)[0]) for y in (new, expected))
    np.testing.assert_allclose(found, wanted, rtol=1e-6)


@pytest.mark.parametrize("kind", ["graph", "tensor", "tensor of a call"])
def test_what_only_a_gradient_reads_need_not_be_fed_forwards(layers, kind):
    t, first, _, _ = layers
    factor = v1.placeholder(tf.float32, [], "factor")
    y = call(lambda: scaled_backwards(first, factor)) if "call" in kind else scaled_backwards(first, factor)
    y = rewrite(t.graph, EXP_TO_SIN).get_tensor_by_name(y.name) if kind == "graph" else rewrite(y, EXP_TO_SIN)
    with y.graph.as_default(), v1.Session() as session:
        [slope] = tf.gradients(y, y.graph.get_tensor_by_name("t:0"))
        np.testing.assert_allclose(session.run(y, {"t:0": T}), np.sin(T), rtol=1e-6)
        np.testing.assert_allclose(session.run(slope, {"t:0": T, "factor:0": -2}), -2 * np.cos(T), rtol=1e-6)


def test_an_edited_function_can_be_exported(tmp_path):
    module = tf.Module()
    module.f = rewrite(traced((call,), True), EXP_TO_SIN)
    tf.saved_model.save(module, str(tmp_path))
    np.testing.assert_allclose(called(tf.saved_model.load(str(tmp_path)).f), with_sin(True), rtol=1e-6)


def test_a_gradient_whose_tensors_are_unchanged_still_runs_as_written(layers):
    t, first, _, _ = layers
    settings = {"factor": 1}
    y = tf.custom_gradient(lambda u: (2 * u, lambda upstream: upstream * t * settings["factor"]))(first)
    new = substitute(y, {first: tf.sin(t)})
    settings["factor"] = 5
    np.testing.assert_allclose(fetched(new), [2 * np.sin(T), 5 * T * np.cos(T)], rtol=1e-6)


@tf.custom_gradient
def with_a_variable_made_backwards(u):
    return 2 * u, lambda upstream: upstream * u * tf.Variable(3.0)


@tf.custom_gradient
def with_a_second_derivative(u):
    slope = tf.custom_gradient(lambda v: (2 * v, lambda upstream: upstream * u))
    return u * u, lambda upstream: upstream * slope(u)


def test_a_gradient_that_cannot_be_traced_refuses_to_read_the_old_tensors(layers):
    t, first, _, _ = layers
    new = substitute(with_a_variable_made_backwards(first), {first: tf.sin(t)})
    with v1.Session() as session:
        np.testing.assert_allclose(session.run(new, {t: T}), 2 * np.sin(T), rtol=1e-6)
    with pytest.raises(TargetError, match="cannot follow the edit"):
        tf.gradients(new, t)


def test_a_gradient_inside_a_gradient_refuses_only_the_second_derivative(layers):
    t, first, _, _ = layers
    new = substitute(with_a_second_derivative(first), {first: tf.sin(t)})
    np.testing.assert_allclose(fetched(new), [np.sin(T) ** 2, np.sin(2 * T)], rtol=1e-6)
    with pytest.raises(LookupError, match="cannot follow the edit"):
        tf.gradients(tf.gradients(new, t), t)


def test_a_replacement_brings_a_custom_gradient_that_follows_the_other_replacements(layers):
    t, first, hidden, y = layers
    doubled = first * 2
    new = substitute(doubled + y, {hidden: tf.nn.silu(doubled), first: tf.sin(t)})
    expected = tf.square(tf.nn.silu(tf.sin(t) * 2)) + tf.sin(t) * 2
    np.testing.assert_allclose(fetched(new), fetched(expected), rtol=1e-6)


def test_a_replacement_brings_its_custom_gradient_into_a_graph(layers):
    t, _, hidden, y = layers
    new = substitute(t.graph, {hidden: tf.nn.silu(t)}).get_tensor_by_name(y.name)
    np.testing.assert_allclose(fetched(new), fetched(tf.square(tf.nn.silu(t))), rtol=1e-6)
