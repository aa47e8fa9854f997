import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from unification import reify

from metatf import Rule, find, mt, normalize_tf_graph, rewrite, var
from tests.support import op_counts, placeholder, run

x, loc, scale = var("x"), var("loc"), var("scale")


def test_a_python_function_becomes_a_function_of_terms():
    v = tf.Variable(2.0)
    term = mt(lambda t, power: {"out": tf.reduce_sum(t**power) * v})(mt(np.float32([1, 2])), power=2)
    assert term["out"].reify() == 10


def test_a_traced_function_keeps_its_side_effects():
    v = tf.Variable(0.0)

    def count(t):
        v.assign_add(1.0)
        return t * 2

    term = mt(count)(mt(3.0))
    assert v.numpy() == 0
    assert (term.reify(), v.numpy()) == (6, 1)


def test_a_variable_is_traced_with_its_dtype_left_open():
    pattern = mt.Normal(loc, scale).log_prob(x)
    assert pattern.dtype is None
    point = {loc: np.float64(0.1), scale: np.float64(2), x: np.float64(0.7)}
    expected = tfp.distributions.Normal(point[loc], point[scale]).log_prob(point[x])
    assert reify(pattern, point).reify().numpy() == pytest.approx(expected.numpy(), rel=1e-14)


def test_a_variable_can_stand_for_an_axis():
    term = reify(mt.reduce_sum(x, axis=loc), {x: np.ones((2, 3)), loc: 1})
    assert term.reify().numpy().tolist() == [3, 3]


def test_distributions_nest():
    term = mt.Independent(mt.Normal(np.zeros(3), 1.0), 1).log_prob(np.zeros(3))
    assert term.reify().numpy() == pytest.approx(-1.5 * np.log(2 * np.pi))


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_a_traced_density_is_found_before_and_after_grappler(graph, dtype):
    mu, tau, value = (placeholder([None], name, dtype) for name in ("mu", "tau", "value"))
    total = tf.reduce_sum(tfp.distributions.Normal(mu, tau).log_prob(value))
    normalized = normalize_tf_graph(total)
    pattern = mt.Normal(loc, scale).log_prob(x)

    def operands(target):
        (match,) = find(target, pattern)
        assert [match[v].name for v in (loc, scale, x)].count("tau:0") == 1
        assert {match[loc].name, match[x].name} == {"mu:0", "value:0"}
        return {op.name: [t.name for t in op.flat] for op in match.ops if op.op_def.schema.commutative}

    before, after = operands(total), operands(normalized)
    assert any(after[name] == inputs[::-1] for name, inputs in before.items())


def test_a_reduction_over_a_variable_matches_known_and_unknown_ranks(graph):
    known, unknown = placeholder([2, 3]), placeholder()
    sums = [tf.reduce_sum(known), tf.reduce_sum(unknown), tf.reduce_sum(known, axis=0)]
    assert [m.root.obj for m in find(sums, mt.reduce_sum(x))] == sums[:2]


def test_a_traced_replacement_takes_the_dtype_of_the_match(graph):
    a = placeholder([2], dtype=tf.float64)
    rule = Rule(mt.tanh(x), mt(lambda t: 2 * tf.sigmoid(2 * t) - 1)(x), same_gradient=True)
    after = rewrite(tf.tanh(a), rule)
    assert "Tanh" not in op_counts(after)
    np.testing.assert_allclose(run(after, {a: [0.1, -2]}), np.tanh([0.1, -2]), rtol=1e-13)


def approximate_gelu(t):
    return tf.nn.gelu(t, approximate=True)


@pytest.mark.parametrize("dtype", [tf.float16, tf.float32, tf.float64])
@pytest.mark.parametrize("function", [tf.nn.gelu, approximate_gelu, tf.nn.silu])
def test_a_function_that_casts_its_numbers_is_a_replacement_in_any_precision(graph, function, dtype):
    a = placeholder([3], dtype=dtype)
    after = rewrite(tf.nn.relu(a), Rule(mt.relu(x), mt(function)(x)))
    np.testing.assert_array_equal(*run([after, function(a)], {a: [-1.5, 0.3, 2.0]}))


@pytest.mark.parametrize("dtype", [tf.float16, tf.float64])
@pytest.mark.parametrize("function", [tf.nn.gelu, tf.nn.silu])
def test_a_function_that_casts_its_numbers_is_found_in_any_precision(graph, function, dtype):
    assert len(find(function(placeholder([3], dtype=dtype)), mt(function)(x))) == 1


def test_a_cast_number_matches_by_the_value_that_it_has(graph):
    a = placeholder([3], dtype=tf.float64)
    half, tenth = (a * tf.cast(number, tf.float64) for number in (0.5, 0.1))
    assert find(half, x * 0.5)
    assert not find(tenth, x * 0.1), "it was rounded to float32 first"
