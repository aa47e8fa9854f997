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
    after = rewrite(tf.tanh(a), Rule(mt.tanh(x), mt(lambda t: 2 * tf.sigmoid(2 * t) - 1)(x)))
    assert "Tanh" not in op_counts(after)
    np.testing.assert_allclose(run(after, {a: [0.1, -2]}), np.tanh([0.1, -2]), rtol=1e-13)
