"""The safety checks hold however a rule is written, and whichever function applies it."""

import numpy as np
import pytest
import tensorflow as tf
from kanren import eq

from metatf import Decline, Law, RewriteError, RewriteWarning, Rule, explain, mt, optimize, rewrite, rule, var
from metatf.extend import Elementwise, with_inputs
from tests.support import op_counts, placeholder, run, session, v1

x = var("x")


def behind_two_negations(m):
    inner = m.root.op.flat[0].op
    if m.root.op.type != "Neg" or inner.type != "Neg":
        raise Decline
    return inner.flat[0]


def misfit_first(m):
    yield mt.cast(behind_two_negations(m), tf.int8)
    yield behind_two_negations(m)


KINDS = {
    "op type": rule("Neg")(behind_two_negations),
    "family": rule(Elementwise)(behind_two_negations),
    "several": rule("Neg")(misfit_first),
    "narrowed": rule("Neg")(misfit_first).where(keep=lambda m, new: new.dtype == m.root.dtype),
    "law": Law.from_rules(rule("Neg")(behind_two_negations)),
    "relation": Rule.from_relation(lambda a, b: eq((a, b), (mt.Neg(mt.Neg(x, name=var()), name=var()), x))),
}
each_kind = pytest.mark.parametrize("cancel", KINDS.values(), ids=KINDS)


@each_kind
def test_a_dropped_op_leaves_its_assertion(graph, cancel):
    a = placeholder([])
    with tf.control_dependencies([tf.debugging.Assert(a > 0, [a])]):
        inner = -a
    after = rewrite(-inner, cancel)
    assert not op_counts(after)["Neg"] and run(after, {a: 2}) == 2
    with pytest.raises(tf.errors.InvalidArgumentError):
        run(after, {a: -2})


@each_kind
def test_a_copy_of_a_ref_variable_stays_a_copy(graph, cancel):
    variable = v1.Variable(1.0, use_resource=False)
    after = rewrite(tf.negative(-variable), cancel)
    with tf.control_dependencies([after]):
        write = variable.assign(5.0)
    with session(graph) as sess:
        sess.run(variable.initializer)
        assert sess.run([after, write]) == [1, 5]


@each_kind
def test_a_draw_is_not_copied(graph, cancel):
    a = placeholder([None])
    before = tf.random.uniform(tf.shape(tf.negative(-a))) + tf.negative(-a)
    after = rewrite(before, cancel)
    assert after.op.inputs[1] is a
    np.testing.assert_array_equal(*run([before, after], {a: np.ones(9)}))


def test_a_function_cannot_reach_past_a_custom_gradient_or_repeat_a_draw(graph):
    a = placeholder([3])
    steep = tf.custom_gradient(lambda t: (-t, lambda dy: 10 * dy))
    through = rule("Neg", looks_into=None)(lambda m: mt(a) if m.root.op.name == "outer" else None)
    before = tf.negative(steep(a), name="outer")
    with pytest.warns(RewriteWarning, match="custom gradient"):
        assert rewrite(before, through) is before
    assert "custom gradient" in explain(through, before)
    assert optimize(before, [through], cost="ops", budget=1, progress=False) is before

    draw = tf.raw_ops.RandomUniform(shape=[3], dtype=tf.float32)
    anew = rule("Square")(lambda m: mt.RandomUniform([3], tf.float32) ** 2)
    outputs = [tf.square(draw), draw]
    with pytest.warns(RewriteWarning, match="run twice"):
        assert rewrite(outputs, anew)[0] is outputs[0]


@pytest.mark.parametrize("at", ["Square", mt.square(x)], ids=["op type", "pattern"])
def test_a_function_cannot_copy_a_draw_that_is_still_used(graph, at):
    def copy(m):
        return with_inputs(m.root.op.flat[0].op, (mt(np.int32([3])),), ()).outputs[0]

    draw = tf.raw_ops.RandomUniform(shape=[3], dtype=tf.float32)
    square = tf.square(draw)
    assert rewrite(square, rule(at)(lambda m: copy(m) ** 2)).op.type == "Pow"
    with pytest.warns(RewriteWarning, match="run twice"):
        assert rewrite([square, draw], rule(at)(lambda m: copy(m) ** 2))[0] is square
    with pytest.warns(RewriteWarning, match="run it twice"):
        assert rewrite(square, rule(at)(lambda m: copy(m) * m.root.op.flat[0])) is square


def test_a_list_of_replacements_is_not_stacked(graph):
    with pytest.raises(RewriteError, match="yield each"):
        rewrite(tf.square(placeholder()), rule(mt.square(x))(lambda m: [x * x, x**2]))


def test_explain_tells_of_a_write_that_keeps_a_rule_away(graph):
    step = tf.Variable(0.0).assign(tf.exp(placeholder([]))) + 1
    assert "AssignVariableOp' depends on it" in explain(Rule(mt.exp(x), x), step)


def test_a_plan_cannot_drop_a_custom_gradient(graph):
    def unwrap(body, functions):
        return [[(op.outputs[0], op.flat[0])] for op in body.of_type(["IdentityN"])]

    before = tf.custom_gradient(lambda t: (-t, lambda dy: 10 * dy))(placeholder([3])) + 1
    with pytest.warns(RewriteWarning, match="custom gradient"):
        assert rewrite(before, Rule.from_plan(unwrap, "unwrap")) is before


def test_a_plan_or_a_relation_may_decline(graph):
    def give_up(*arguments):
        raise Decline

    before = tf.exp(placeholder([]))
    assert rewrite(before, [Rule.from_plan(give_up, "plan"), Rule.from_relation(give_up)]) is before


def test_a_plan_that_changes_a_size_changes_the_static_shapes_that_follow():
    def shorten(body, functions):
        for op in body.of_type(["Abs"]):
            yield [(op.outputs[0], mt(np.int32([2])))]

    with tf.Graph().as_default() as graph:
        tf.exp(tf.fill(tf.abs([-3]), 0.0), name="out").set_shape([3])
    after = rewrite(graph.as_graph_def(add_shapes=True), Rule.from_plan(shorten, "shorten"))
    with tf.Graph().as_default():
        (out,) = tf.import_graph_def(after, return_elements=["out:0"])
    assert out.shape == run(out).shape == (2,)


def test_a_plan_may_read_a_draw_that_comes_later():
    def share_noise(body, functions):
        for size, draw in zip(body.of_type(["Abs"]), body.of_type(["RandomUniform"]), strict=False):
            yield [(size.outputs[0], mt(np.int32([3]))), (body.tensor("early"), -draw.outputs[0])]

    with tf.Graph().as_default() as graph:
        early = tf.sin(tf.zeros([3]), name="early")
        tf.add(early, tf.raw_ops.RandomUniform(shape=tf.abs([-3]), dtype=tf.float32), name="out")
    after = rewrite(graph, Rule.from_plan(share_noise, "share noise"))
    assert op_counts(after)["RandomUniform"] == 1 and not run("out:0", graph=after).any()


def test_op_types_may_be_one_string_as_for_a_family(graph):
    a = placeholder([])
    after = rewrite(tf.negative(-a), rule("Abs Neg")(behind_two_negations))
    assert not op_counts(after)["Neg"] and run(after, {a: 2}) == 2
