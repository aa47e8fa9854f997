import itertools

import numpy as np
import pytest
import tensorflow as tf
from kanren import conde, eq, lall, run
from kanren.constraints import neq

from metatf import Rule, TermError, enable_lvar_defaults, mt, rewrite, var
from metatf.patterns import const
from metatf.relations import attro, consto, dtypeo, fixpointo, matcho, nameo, rewriteo, shapeo, subtermo
from tests import support
from tests.support import op_counts, placeholder

x, y, q = var("x"), var("y"), var("q")
a, b, c = (mt.placeholder(tf.float32, shape=[2, 2], name=name) for name in "abc")


def log_exp(before, after):
    return eq(before, mt.log(mt.exp(after)))


def distributes(factored, expanded):
    m, u, v = var(), var(), var()
    return lall(eq(factored, m @ (u + v)), eq(expanded, m @ u + m @ v))


def test_matcho_gives_each_distinct_match_once():
    assert run(0, (x, y), matcho(x + y, a + b)) == ((a, b), (b, a))
    assert run(0, (x, y), matcho(x + y, a + a)) == ((a, a),)
    assert run(0, y, eq(x, b), matcho(x + y, a + b)) == (a,)
    assert run(0, y, eq(x, c), matcho(x + y, a + b)) == ()
    assert run(0, x, matcho(y * const(x), a * 3)) == (3,)


def test_subtermo_gives_each_tensor_once(graph):
    source = placeholder([2])
    left, right = tf.split(source, 2)
    twins = [tf.exp(left), tf.exp(left)]
    found = run(0, q, subtermo(q, twins[0] * twins[1] + right + left))
    assert len(found) == len({term.name for term in found}) == 9
    assert run(0, x, subtermo(mt.exp(x), twins[0] * twins[1])) == (mt(left),) * 2


def test_rewriteo_gives_one_answer_for_each_place():
    site = mt.log(mt.exp(a))
    before = mt.addn([site, site, mt.log(mt.exp(b)), mt.sin(mt.log(mt.exp(c)))])
    answers = run(0, q, rewriteo(log_exp, before, q))
    assert len(set(answers)) == len(answers) == 3
    assert [op_counts(answer)["Log"] for answer in answers] == [2, 2, 2]
    assert run(0, q, rewriteo(log_exp, a + b, q)) == ()


def test_answers_come_lazily():
    calls = []

    def counted(before, after):
        calls.append(before)
        return log_exp(before, after)

    term = a
    for _ in range(100):
        term = mt.log(mt.exp(term))
    assert len(list(itertools.islice(run(None, q, rewriteo(counted, term, q)), 2))) == 2
    assert len(calls) < 10


def test_fixpointo_gives_the_graph_itself_if_nothing_applies():
    assert run(0, q, fixpointo(log_exp, mt.sin(mt.log(mt.log(mt.exp(mt.exp(a))))), q)) == (mt.sin(a),)
    assert run(0, q, fixpointo(log_exp, a + b, q)) == (a + b,)


def test_a_relation_sees_the_bindings_of_its_query():
    def drops_y(before, after):
        return eq(before, after * y)

    assert run(0, q, eq(y, b), fixpointo(drops_y, a * b * c, q)) == (a * c,)


def test_the_goals_respect_minikanrens_constraints():
    assert run(0, (x, y), neq(x, a), matcho(x + y, a + b)) == ((b, a),)
    assert run(0, x, neq(x, "b"), subtermo(q, a + b), nameo(q, x)) == ("a",)


def test_one_relation_runs_forwards_and_backwards(graph):
    m, u, v = (placeholder([2, 2]) for _ in range(3))
    factored = tf.exp(m @ (u + v))
    expanded = rewrite(factored, Rule.from_relation(distributes))
    again = rewrite(expanded, Rule.from_relation(lambda before, after: distributes(after, before)))
    assert [op_counts(t)["MatMul"] for t in (factored, expanded, again)] == [1, 2, 1]
    values = support.run([factored, expanded, again], {m: np.eye(2), u: [[1, 2], [3, 4]], v: np.ones((2, 2))})
    np.testing.assert_allclose(values[1:], [values[0]] * 2)
    assert run(0, q, rewriteo(distributes, q, a @ b + a @ c)) == (a @ (b + c),)


def test_a_relation_keeps_control_inputs_and_may_use_lvar_defaults(graph):
    def doubling(before, after):
        t = var()
        with enable_lvar_defaults("names", "node_attrs"):
            return lall(eq(before, t + t), eq(after, t * 2))

    source = placeholder([])
    with tf.control_dependencies([tf.debugging.assert_positive(source)]):
        total = source + source
    after = rewrite(total, Rule.from_relation(doubling))
    assert (after.op.type, support.run(after, {source: 2.0})) == ("Mul", 4)
    with pytest.raises(tf.errors.InvalidArgumentError):
        support.run(after, {source: -2.0})


def test_property_goals_combine_with_minikanrens(graph):
    out = tf.matmul(placeholder([None, 2], "in"), [[1.0], [2.0]], name="out")
    assert run(0, (x, y), dtypeo(out, x), shapeo(out, (None, y))) == ((tf.float32, 1),)
    assert run(
        0, x, subtermo(q, out), conde([shapeo(q, [None, 2])], [consto(q, [[1], [2]])]), nameo(q, x)
    ) == (
        "out/b",
        "in",
    )
    assert run(0, x, subtermo(q, out), consto(q, x))[0].tolist() == [[1], [2]]
    assert "transpose_a" in run(0, x, attro(out, x, y), eq(y, False))
    assert run(0, x, attro(out, "transpose_b", x), attro(out, "T", "float32"), nameo(out, "out:0")) == (
        False,
    )
    assert run(0, x, dtypeo(out, tf.int32)) == run(0, x, attro(out, "strides", x)) == ()


@pytest.mark.parametrize(
    "goal",
    [
        matcho(x + y, q), subtermo(x, q), rewriteo(log_exp, q, x), fixpointo(log_exp, mt.exp(q), x),
        dtypeo(q, x), shapeo(q, x), consto(q, x), attro(q, "T", x), nameo(q, x),
    ],
)  # fmt: skip
def test_an_argument_that_has_to_be_known_says_so(goal):
    with pytest.raises(TermError, match=r"o needs its .* to be known, but ~q is not bound"):
        run(1, x, goal)
