"""Answers depend neither on the order of goals, nor on which trace a pattern came from."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from kanren import eq, membero, run
from kanren.constraints import neq
from unification import reify, unify

from metatf import (
    Rule,
    TermError,
    TFlowMetaOp,
    TFlowMetaOperator,
    TFlowMetaTensor,
    TFlowMetaTensorShape,
    mt,
    var,
)
from metatf.patterns import const
from metatf.relations import attro, consto, dtypeo, fixpointo, matcho, nameo, rewriteo, shapeo, well_formedo
from metatf.search import Law
from tests.support import placeholder

x, y, q = var("x"), var("y"), var("q")
a, b, c = (
    mt.placeholder(tf.float32, shape=s, name=n) for n, s in zip("abc", [[2, 3], [3, 5], [3, 4]], strict=True)
)
i = mt.placeholder(tf.int32, shape=[3, 5], name="i")


def answers(asked, *goals):
    """The answers, which every order of the goals must give."""
    first, *others = (run(0, asked, *order) for order in itertools.permutations(goals))
    assert all(str(other) == str(first) for other in others)
    return first


def test_a_number_and_its_constant_are_one_answer():
    assert answers(x, eq(a * 2.0, a * x), eq(x, 2.0)) == (mt(2.0),)
    assert answers(x, eq(mt([1, 2]), x), eq(x, [1, 2])) == (mt([1, 2]),)
    assert answers(x, eq(a * 2.0, a * x), eq(x, 3.0)) == ()
    assert answers(x, eq(x, 2.0), eq(x, mt(np.float32(2))), eq(x, mt(np.float64(2)))) == ()
    assert answers(x, consto(mt(2.0), x), eq(x, 2.0)) == (2.0,)


def test_a_number_beside_two_dtypes_is_one_answer():
    wide = mt.cast(a, tf.float64)
    for first, second, dtype in (a, i, tf.float32), (a, wide, tf.float32), (i, wide, tf.float64):
        goals = eq(first * 2.0, first * x), eq(second * 2, second * x), eq(x, 2)
        assert {run(0, x, *order)[0].dtype for order in itertools.permutations(goals)} == {dtype}
        assert answers((first * x, second * x), *goals) == ((first * 2, second * 2),)


def test_a_variable_stands_for_one_node(graph):
    source = placeholder([2])
    first, second = tf.exp(source, name="first"), tf.exp(source, name="second")
    assert answers(x, eq(x, mt.exp(source)), eq(x, first)) == (mt(first),)
    assert answers(x, eq(x, mt.exp(source)), eq(x, first), eq(x, second)) == ()
    assert answers(x, eq(x, y), eq(y, mt.exp(source)), eq(x, first)) == (mt(first),)


def test_properties_wait_for_their_term():
    assert answers((x, y), dtypeo(q, x), shapeo(q, y), eq(q, a @ b)) == ((tf.float32, (2, 5)),)
    assert answers(x, nameo(q, x), neq(x, "a"), membero(q, [a, b])) == ("b",)
    assert answers(x, attro(q, "transpose_a", x), eq(q, a @ b)) == (False,)
    assert answers(x, consto(q, 2), matcho(x * const(), a * 2.0), eq(q, mt(2.0))) == (a,)


def test_constraints_fill_a_hole():
    choices = membero(x, [a, b, c, i])
    assert answers(x, well_formedo(a @ x), choices) == (b, c)
    assert answers(x, shapeo(mt.exp(a @ x), (2, 4)), choices) == (c,)
    assert answers((x, y), shapeo(x, (2, q)), shapeo(y, (q, 4)), choices, membero(y, [b, c])) == ((a, c),)


def test_constraints_fill_an_attr():
    assert answers(x, well_formedo(mt.matmul(b, c, transpose_a=x)), membero(x, [False, True])) == (True,)
    assert answers(x, shapeo(mt.reduce_sum(b, axis=x), (5,)), membero(x, [0, 1])) == (0,)


def test_a_constraint_on_an_open_answer_stays_open():
    assert run(0, q, dtypeo(q, tf.float32)) == (q,)


@pytest.mark.parametrize("term", [a @ a, b + i, mt.sin(i), mt.exp(a @ a) + 1.0, mt.reshape(a, [4])])
def test_a_rejected_term_has_no_type(term):
    assert run(0, x, shapeo(term, x)) == run(0, x, dtypeo(term, x)) == run(0, x, well_formedo(term)) == ()


def test_rules_and_lists_rewrite():
    log_exp, doubling = Rule(mt.log(mt.exp(x)), x), Rule(x + x, 2 * x, when=lambda m: m[x].shape.rank == 2)
    term = mt.log(mt.exp(a + a))
    assert run(0, q, rewriteo(log_exp, term, q)) == (a + a,)
    assert len(run(0, q, rewriteo([log_exp, [doubling]], term, q))) == 2
    assert run(0, q, rewriteo(doubling, mt(1.0) + 1.0, q)) == ()
    assert run(0, y, fixpointo([log_exp, doubling], term, q), matcho(2 * y, q)) == (a,)
    with pytest.raises(TermError, match="needs its before to be known"):
        run(0, q, rewriteo(log_exp, q, a))
    with pytest.raises(TermError, match="a Rule, a Law or a list"):
        fixpointo(3, a, q)


def test_a_law_rewrites_in_both_directions():
    law = Law(mt.exp(x + y), mt.exp(x) * mt.exp(y))
    joined, apart = mt.sin(mt.exp(a + a)), mt.sin(mt.exp(a) * mt.exp(a))
    assert run(0, q, rewriteo(law, joined, q)) == run(0, q, rewriteo([law], q, joined)) == (apart,)
    assert run(0, q, rewriteo(law, apart, q)) == (joined,)
    assert run(0, q, fixpointo(law, joined, q)) == run(0, q, fixpointo(law, apart, q)) == (apart,)


def scaled(factor):
    @tf.function(input_signature=[tf.TensorSpec([None])], autograph=False)
    def inner(t):
        return tf.cond(t[0] > 0, lambda: t * factor, lambda: tf.nn.dropout(t, 0.5))

    return lambda t: tf.sin(inner(t))


def test_a_traced_pattern_unifies_with_another_trace(graph):
    graph.seed = 7
    source = placeholder([6])
    assert unify(mt(scaled(2.0))(x), scaled(2.0)(source))[x] == mt(source)
    assert unify(mt(scaled(3.0))(x), scaled(2.0)(source)) is False


def test_only_a_written_seed_has_to_agree(graph):
    graph.seed = 7
    draw = tf.random.normal([2], seed=1)
    assert unify(mt.random.normal([2]), draw) == unify(mt.random.normal([2], seed=1), draw) == {}
    assert unify(mt.random.normal([2], seed=2), draw) is False


def test_open_terms_leave_their_fields_open():
    assert TFlowMetaOperator("add") == mt.add
    assert mt.log(x, name=y).name is None and TFlowMetaTensor(a.op, y).name is None
    operator = TFlowMetaOperator(x, y)
    assert operator.output_meta_types() is None and operator.input_args(a, k=1) == {"k": 1}
    assert reify(operator, unify(operator, mt.add)) == mt.add and unify(operator, mt.add)[y] is None
    assert TFlowMetaOp(x, y, q, var("outputs")).outputs == var("outputs")
    assert TFlowMetaTensorShape(x).as_list() == x


def test_an_attr_and_its_python_spelling_are_one_answer():
    assert answers(x, shapeo(a, x), eq(x, [2, 3])) == ((2, 3),)
    assert answers(y, shapeo(a, x), eq(x, [2, y])) == (3,)
    assert len(answers(q, eq(mt.Cast(a, x), mt.Cast(a, tf.int32)), eq(x, "int32"))) == 1
    assert len(answers(q, dtypeo(a, x), eq(x, np.float32))) == 1
    assert answers(x, dtypeo(a, x), eq(x, "int32")) == answers(x, nameo(a, x), eq(x, "a:0")) == ()


@pytest.mark.parametrize(
    "term",
    [
        mt.Shape(a, out_type=tf.float32),
        mt.RandomUniform([2], dtype=tf.int32),
        mt.BiasAdd(a, [1.0, 2.0, 3.0], data_format="CHWN"),
        mt.PlaceholderWithDefault(a, [7]),
        mt.Identity(a, control_inputs=[a @ a]),
    ],
)
def test_a_wrong_attr_or_control_input_leaves_no_type(term):
    assert run(0, x, dtypeo(term, x)) == run(0, x, well_formedo(term)) == ()
