import numpy as np
import pytest
import tensorflow as tf
from cons import car, cdr, cons
from etuples import etuple, etuplize
from kanren import conde, eq, lall, run
from kanren.assoccomm import associative, commutative, eq_assoccomm, eq_comm
from kanren.graph import reduceo, walko
from kanren.term import applyo, arguments, operator, term
from unification import reify, unify
from unification import var as plain_var
from unification.core import isground, unground_lvars

from metatf import (
    TermError,
    TFlowMetaNodeDef,
    TFlowMetaOp,
    TFlowMetaTensor,
    TFlowMetaTensorShape,
    enable_lvar_defaults,
    load_dispatcher,
    mt,
    var,
)
from metatf.patterns import any_of
from tests.support import placeholder

x, y, q = var("x"), var("y"), var("q")
a, b, c = (mt.placeholder(tf.float32, name=name) for name in "abc")


def log_exp(before, after):
    return lall(eq(before, mt.log(mt.exp(after))))


def test_patterns_unify_with_graph_tensors_either_way_round(graph):
    load_dispatcher()
    source = placeholder([2], dtype=tf.float64)
    tensor = tf.math.log(1.0 + tf.exp(source))
    pattern = mt.log(1 + mt.exp(x))
    assert unify(pattern, tensor) == unify(tensor, pattern) == {x: mt(source)}
    assert reify(pattern, {x: source}).dtype == tf.float64
    assert unify(mt.log(mt.exp(x) + 1), tensor) is False
    assert unify(mt.log(2 + mt.exp(x)), tensor) is False
    assert unify((x, x), (tensor, tensor)) == {x: mt(tensor)}


def test_any_field_can_be_a_variable(graph):
    tensor = tf.nn.max_pool2d(placeholder([1, 4, 4, 1]), 2, 2, "SAME", name="pool")
    op_def, node_def, inputs, index, dtype, name, size, others = (plain_var() for _ in range(8))
    whole = TFlowMetaTensor(TFlowMetaOp(op_def, node_def, inputs), index, dtype)
    found = unify(whole, tensor)
    assert (found[op_def].name, found[index], found[dtype]) == ("MaxPool", 0, tf.float32)
    assert reify(whole, found) == mt(tensor)
    pattern = mt.maxpool(x, ksize=[1, size, size, 1], name=name, attrs=others)
    found = unify(pattern, tensor)
    assert (found[size], found[name], found[others]["padding"]) == (2, "pool", "SAME")
    assert reify(pattern, found) == mt(tensor)
    assert unify(TFlowMetaNodeDef(x, y, q), mt(tensor.op.node_def))[x] == "MaxPool"
    assert unify(TFlowMetaTensorShape([1, x, x, 1]), tensor.shape) == {x: 2}


def test_an_unwritten_name_is_open_but_an_unwritten_attr_is_its_default():
    assert unify(mt.exp(x), mt.exp(a, name="e")) == {x: a}
    assert unify(mt.exp(x, name="f"), mt.exp(a, name="e")) is False
    assert unify(mt.matmul(x, y), mt.matmul(a, b, transpose_a=True)) is False
    with enable_lvar_defaults("node_attrs"):
        assert unify(mt.matmul(x, y), mt.matmul(a, b, transpose_a=True))[y] == b


def test_constants_of_different_dtypes_and_distinct_draws_do_not_unify(graph):
    assert unify(mt(np.int32(1)), mt(np.float32(1))) is False
    assert unify(x + 1, mt.addv2(a, True)) is False
    assert unify(mt.placeholder(tf.float32), mt.placeholder(tf.float32)) is False
    draw = mt.randomuniform(x, dtype=tf.float32)
    shape = tf.constant([2])
    first, second = (tf.raw_ops.RandomUniform(shape=shape, dtype=tf.float32) for _ in range(2))
    assert unify(draw - draw, first - first) == {x: mt(shape)}
    assert unify(draw - draw, first - second) is False


def test_a_variable_does_not_unify_with_a_term_that_holds_it():
    assert unify(x, -x) is False
    assert unify((x, y), (mt.exp(y), mt.exp(x))) is False
    assert run(0, x, eq(x, -x)) == ()


def test_groundness_sees_through_terms():
    assert isground(a + b, {})
    assert not isground(a + x, {})
    assert isground(mt.exp(x), {x: -y, y: a})
    assert unground_lvars(mt.exp(x * y, name=q), {y: a}) == {x, q}


def test_plain_unification_refuses_pattern_forms():
    with pytest.raises(TermError, match="use matcho"):
        unify(mt.exp(any_of(a, b)), mt.exp(c))


def test_a_convolution_and_a_concat_etuplize_and_evaluate_to_themselves(graph):
    image = placeholder([1, 4, 4, 1])
    conv = tf.nn.conv2d(image, tf.ones([2, 2, 1, 2]), [1, 2, 2, 1], "SAME")
    joined = tf.concat([conv, -conv], 3)
    for tensor in conv, joined, tf.split(joined, 2, 3)[1]:
        expression = etuplize(tensor)
        assert expression.evaled_obj == mt(tensor)
        assert etuple(*expression).evaled_obj == mt(tensor)
        assert term(operator(tensor), arguments(tensor)) == mt(tensor)
    other = etuple(car(conv), mt.neg(image), cdr(conv)[1]).evaled_obj
    assert other.op.node_def.attr["strides"] == [1, 2, 2, 1]


def test_terms_are_cons_pairs():
    assert unify(cons(x, y), a + b) == {x: mt.addv2, y: etuple(a, b)}
    assert unify(etuple(mt.addv2, x, b), a + b) == {x: a}
    assert unify(cons(x, y), a) is False
    assert run(0, (x, y), applyo(x, y, mt.exp(a))) == ((mt.exp, etuple(a)),)
    assert run(0, q, applyo(mt.exp, (a,), q)) == (mt.exp(a),)


def test_minikanrens_own_goals_work_on_terms_and_tensors(graph):
    source = placeholder([], "source")
    nested = tf.math.log(tf.exp(tf.math.log(tf.exp(source))))
    assert run(1, q, reduceo(log_exp, nested, q)) == (mt(source),)
    assert set(run(0, x, conde([eq(mt.exp(x), mt.exp(a))], [eq(x, b)]))) == {a, b}
    for target in mt.sin(mt.log(mt.exp(source))), tf.sin(tf.math.log(tf.exp(source))):
        forms = [getattr(form, "evaled_obj", form) for form in run(0, q, walko(log_exp, target, q))]
        assert any(unify(mt.sin(source), form) is not False for form in forms)


def test_commutative_and_associative_serve_many_ops_in_one_query():
    assert run(1, x, commutative(car(a * b)), associative(car(a + b)), commutative(car(b + c))) == (x,)
    assert run(1, x, commutative(car(a - b))) == ()
    assert run(1, x, eq_comm((a + b) * mt.maximum(c, a + c), mt.maximum(c + a, c) * (b + x))) == (a,)
    assert run(1, x, eq_comm(a - b, b - x)) == ()
    assert run(1, x, eq_assoccomm(etuplize((a + b) + c), etuplize(a + (c + x)))) == (b,)
    assert run(1, x, eq_assoccomm((a + b) + c, (c + x) + a)) == (b,)
