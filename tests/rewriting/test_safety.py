"""What has an identity is never copied, merged or aliased, by a user's rule or by the library's."""

import warnings

import numpy as np
import pytest
import tensorflow as tf

from metatf import RewriteWarning, Rule, TFlowMetaOpDef, Trace, explain, find, mt, rewrite, var
from metatf.ops import traits
from metatf.rules import SIMPLIFY
from tests.support import op_counts, placeholder, run, session, v1

x = var("x")
USERS_RULES = [Rule(x * 1, x), Rule(mt.neg(mt.neg(x)), x), Rule(var(), lambda m: m.twin())]
either = pytest.mark.parametrize("rules", [SIMPLIFY, USERS_RULES], ids=["library", "user"])


def negated_twice(t):
    return tf.negative(-t)


def quietly(target, rules):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RewriteWarning)
        return rewrite(target, rules)


@pytest.fixture
def no_grappler():
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


@either
def test_an_input_with_a_default_can_still_be_fed(graph, rules):
    a = placeholder([])
    scale = v1.placeholder_with_default(a * 1.0, [])
    after = quietly((a * 1.0 + 2.0) * scale, rules)
    assert after.op.inputs[0].op.inputs[0] is a
    assert [run(after, {a: 1.0, scale: 10.0}), run(after, {a: 2.0})] == [30, 8]


@either
@pytest.mark.parametrize("use_resource", [True, False])
def test_an_assignment_runs_once(graph, rules, use_resource):
    a, counter = placeholder([]), v1.Variable(0.0, use_resource=use_resource)
    step = v1.assign_add(counter, a * 1.0)
    after = quietly(negated_twice(a) + step, rules)
    assert "Neg" not in op_counts(after)
    with session(graph) as sess:
        sess.run(counter.initializer)
        sess.run([step, after], {a: 1.0})
        assert sess.run(counter) == 1


@either
def test_a_read_stays_before_the_write_that_waits_for_it(graph, rules):
    a, variable = placeholder([]), tf.Variable(1.0)
    with tf.control_dependencies([a * 1.0]):
        read = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=tf.float32)
    with tf.control_dependencies([read]), tf.control_dependencies([variable.assign(5.0)]):
        out = read + negated_twice(a)
    after = quietly(out, rules)
    assert (op_counts(after)["Neg"], after.op.inputs[0]) == (0, read)


@either
def test_a_draw_is_shared_with_the_original(graph, rules):
    a = placeholder([None])
    noisy = tf.random.uniform(tf.shape(a * 1.0)) + a * 1.0
    after = rewrite(noisy, rules)
    assert after.op.inputs[1] is a
    np.testing.assert_array_equal(*run([noisy, after], {a: np.ones(9)}))


def test_a_rule_that_cannot_reach_past_a_write_says_so(graph):
    variable = tf.Variable(0.0)
    step = variable.assign(tf.exp(placeholder([]), name="inner"))
    with pytest.warns(RewriteWarning, match="'inner'.*AssignVariableOp.*Rewrite the whole tf.Graph"):
        rewrite(step + 1, Rule(mt.exp(x), x))


def test_a_training_step_that_is_the_target_is_rewritten(graph):
    variable = tf.Variable(0.0)
    step = tf.group(variable.assign_add(tf.exp(2.0)))
    with session(graph) as sess:
        sess.run(variable.initializer)
        sess.run(rewrite(step, Rule(mt.exp(x), x)))
        assert sess.run(variable) == 2


def add_in_place(t):
    return tf.raw_ops.InplaceAdd(x=t, i=[0], v=[[10.0]])


PROGRAMS_THAT_WRITE_IN_PLACE = {
    "a copy": lambda t: add_in_place(t * 1.0),
    "a copy behind a reshape": lambda t: add_in_place(tf.reshape(negated_twice(t), [1, 1])),
    "a computed constant": lambda t: add_in_place(tf.constant([[1.0]]) + 1.0) + t,
    "two buffers alike": lambda t: add_in_place(tf.exp(t)) + add_in_place(tf.exp(t)),
    "a copy for a callee": lambda t: tf.function(add_in_place)(t * 1.0),
    "a copy in a callee": lambda t: add_in_place(tf.function(lambda u: u * 1.0)(t)),
}


@either
@pytest.mark.parametrize("name", PROGRAMS_THAT_WRITE_IN_PLACE)
def test_memory_that_is_written_in_place_stays_its_own(no_grappler, rules, name):
    program = PROGRAMS_THAT_WRITE_IN_PLACE[name]
    before = tf.function(lambda t: program(t) * 1.0, input_signature=[tf.TensorSpec([1, 1])])
    after, mine = rewrite(before, rules), tf.constant([[1.0]]) + 0
    expected = before(mine).numpy()
    assert [after(mine).numpy(), after(mine).numpy(), mine.numpy()] == [expected, expected, 1]


READS_OF_A_REFERENCE = {
    "copy": lambda v: v * 1.0,
    "copy of a transpose": lambda v: negated_twice(tf.transpose(v)),
    "copy of a slice": lambda v: v[:] * 1.0,
    "copy in a callee": lambda v: tf.function(lambda u: u * 1.0)(tf.identity(v)),
}


@either
@pytest.mark.parametrize("name", READS_OF_A_REFERENCE)
def test_a_copy_of_a_ref_variable_is_taken_before_the_write(no_grappler, graph, rules, name):
    variable = v1.Variable([1.5, 2.5], use_resource=False, name="v")
    copy = READS_OF_A_REFERENCE[name](variable)
    with tf.control_dependencies([copy]), tf.control_dependencies([v1.assign_add(variable, [10.0, 10.0])]):
        tf.add(copy, 0.25, name="out")
    for graph_def in graph.as_graph_def(), rewrite(graph.as_graph_def(), rules):
        with session(graph_def) as sess:
            sess.run("v/Assign")
            assert sess.run("out:0").tolist() == [1.75, 2.75]


def test_an_assertion_that_guards_a_dropped_result_of_a_conditional_still_runs(graph):
    a = placeholder([], "a")

    def checked():
        with tf.control_dependencies([tf.raw_ops.Assert(condition=a > 0, data=[a])]):
            return tf.identity(a)

    tf.subtract(a, tf.cond(a < 9, checked, lambda: a).op.inputs[0], name="out")
    after = rewrite(graph.as_graph_def(), Rule(x - var(), x))
    assert run("out:0", {"a:0": 2}, after) == 2
    with pytest.raises(tf.errors.InvalidArgumentError):
        run("out:0", {"a:0": -2}, after)


def test_an_inner_read_that_a_write_waits_for_is_not_made_later(graph):
    variable = v1.Variable(1.0, use_resource=False, name="v")
    early = -variable
    with tf.control_dependencies([early]), tf.control_dependencies([v1.assign(variable, 7.0)]):
        tf.negative(early, name="out")
    trace = Trace()
    with session(rewrite(graph.as_graph_def(), USERS_RULES[1], trace=trace)) as sess:
        sess.run("v/Assign")
        assert sess.run("out:0") == 1
    assert "has to keep its turn" in trace.refused[0].reason
    assert "has to keep its turn" in explain(USERS_RULES[1], graph)


def test_rules_apply_to_ref_variables_that_are_only_initialized(graph):
    variable = v1.Variable([[1.0, 2.0]], use_resource=False, name="v")
    tf.matmul(tf.transpose(variable), placeholder([1, 1], "a"), name="out")
    after = rewrite(graph.as_graph_def(), SIMPLIFY)
    assert "Transpose" not in op_counts(after)
    with session(after) as sess:
        sess.run("v/Assign")
        assert sess.run("out:0", {"a:0": [[2]]}).tolist() == [[2], [4]]


def test_a_function_that_looks_past_its_pattern_loses_no_custom_gradient(graph):
    a = placeholder([])
    with graph.gradient_override_map({"Round": "Identity"}):
        rounded = tf.round(a)
    skip_an_op = Rule(-x, lambda m: m[x].op.flat[0] * -1)
    with pytest.warns(RewriteWarning, match="custom gradient"):
        assert rewrite(-rounded, skip_an_op).op.type == "Neg"


def test_maxima_with_their_operands_swapped_are_not_merged(graph):
    a, b = placeholder([]), placeholder([])
    after = rewrite(tf.maximum(a, b) + 2 * tf.maximum(b, a) + (a * b - b * a), SIMPLIFY)
    assert (op_counts(after)["Maximum"], op_counts(after)["Mul"]) == (2, 2)
    assert run(tf.gradients(after, [a, b]), {a: 1.0, b: 1.0}) == [1, 2]


def test_calls_that_read_a_file_are_two_values(graph, tmp_path):
    read = tf.function(lambda: tf.strings.to_number(tf.io.read_file(str(tmp_path / "number"))))
    assert not find(read() - read(), x - x)


def test_every_op_with_a_seed_is_random_and_none_is_pure():
    assert {"LogUniformCandidateSampler", "FractionalMaxPool", "SampleDistortedBoundingBoxV2"} < traits.RANDOM
    assert not any(getattr(mt, name).op_def.schema.pure for name in traits.RANDOM)


def test_the_tables_of_traits_name_real_ops():
    tables = [
        table for name, table in vars(traits).items() if type(table) is frozenset and "ATTRS" not in name
    ]
    unknown = {name for table in tables for name in table if not TFlowMetaOpDef(name).schema.known}
    assert not unknown


def test_folding_leaves_a_table_with_its_indices_and_folds_a_scale_into_weights(graph):
    rng = np.random.default_rng(0)
    table, indices = np.float32(rng.normal(size=16)), np.int32(rng.integers(16, size=4096))
    packed = tf.gather(table, tf.cast(tf.constant(indices, tf.uint8), tf.int32))
    outer = tf.constant(table[:, None]) * tf.constant(np.float32(rng.normal(size=256)))
    scaled = tf.constant(np.float32(rng.normal(size=4096))) * 2.0
    before = [packed, outer, scaled, tf.fill([200, 200], 3.0)]
    after = rewrite(before, SIMPLIFY)
    assert [tensor.op.type for tensor in after] == ["GatherV2", "Mul", "Const", "Const"]
    assert after[3].op.node_def.ByteSize() < 200
    for old, new in zip(run(before), run(after), strict=True):
        np.testing.assert_array_equal(old, new)


def drawn():
    return tf.random.uniform([])


@either
def test_calls_that_draw_are_two_values_though_their_type_is_stateless(graph, rules):
    function = tf.function(drawn).get_concrete_function()
    function.add_to_graph(graph)
    first, second = (tf.raw_ops.PartitionedCall(args=[], Tout=[tf.float32], f=function)[0] for _ in "ab")
    tf.subtract(first * 1.0, second, name="out")
    ops = op_counts(rewrite(graph.as_graph_def(), rules))
    assert (ops["PartitionedCall"], ops["Mul"]) == (2, 0)


CALLS_WITH_AN_IDENTITY = {
    "draw": lambda a, v: tf.function(lambda t: drawn() + t * 1.0)(a),
    "write": lambda a, v: tf.function(lambda t: v.assign_add(t * 1.0))(a),
    "write in a branch": lambda a, v: tf.cond(a * 1.0 > 0, lambda: v.assign_add(a * 1.0), lambda: a),
    "draw behind a flag": lambda a, v: tf.function(lambda p: tf.cond(p, drawn, lambda: a))(tf.constant(True)),
    "write after a call": lambda a, v: v.assign_add(tf.function(lambda t: t * 1.0)(a)),
}


@either
@pytest.mark.parametrize("name", CALLS_WITH_AN_IDENTITY)
def test_rewriting_a_function_does_not_copy_what_has_an_identity_around_it(graph, rules, name):
    a, variable = placeholder([]), tf.Variable(0.0)
    shared = CALLS_WITH_AN_IDENTITY[name](a, variable)
    after = quietly(shared + a * 1.0, rules)
    assert after.op.inputs[1] is a
    with session(graph) as sess:
        sess.run(variable.initializer)
        old, new = sess.run([shared, after], {a: 1.0})
        assert (new, sess.run(variable)) == (old + np.float32(1), "write" in name)


def test_a_call_that_stays_for_its_draw_says_so(graph):
    noisy = tf.function(lambda t: drawn() + tf.exp(t))(placeholder([]))
    with pytest.warns(RewriteWarning, match="still calls its old function"):
        assert rewrite(noisy, Rule(mt.exp(x), x)) is noisy


@either
def test_a_copied_loop_fills_a_tensor_array_of_its_own(graph, rules):
    a = placeholder([2])
    v1.disable_control_flow_v2()
    try:
        before = tf.map_fn(lambda t: t * 1.0 + 1, a * 1.0)
    finally:
        v1.enable_control_flow_v2()
    after = rewrite(before, rules)
    assert "Mul" not in op_counts(after)
    np.testing.assert_array_equal(run([before, after], {a: [1, 2]}), [[2, 3], [2, 3]])


def test_a_replacement_that_spells_a_write_or_a_draw_out_twice_is_refused(graph):
    tf.square(v1.assign_add(v1.Variable(0.0, use_resource=False), 1.0))
    tf.square(tf.raw_ops.RandomUniform(shape=[2], dtype=tf.float32))
    y = var("y")
    for spelt in lambda: mt.AssignAdd(x, y), lambda: mt.RandomUniform(x, dtype=tf.float32):
        with pytest.warns(RewriteWarning, match="would run it twice"):
            after = rewrite(graph.as_graph_def(), Rule(mt.square(spelt()), spelt() * spelt()))
        assert op_counts(after)["Square"] == 2


def test_the_result_of_a_conditional_can_still_be_fetched(graph):
    a = placeholder([])
    assert run(rewrite(tf.cond(a > 0, lambda: a, lambda: -a), SIMPLIFY), {a: -2}) == 2


def test_the_users_of_a_tensor_are_the_ops_of_the_match_in_the_pass_that_rebuilt_them(graph):
    inside = Rule(mt.sin(x), mt.cos(x), when=lambda m: m.users(x)[0] is m.root.op)
    assert (
        rewrite(tf.sin(tf.exp(placeholder([]) * 1.0)), [USERS_RULES[0], inside], once=True).op.type == "Cos"
    )


def test_wrapping_each_tensor_in_a_stateful_op_copies_none_of_those(graph):
    a = placeholder([])
    check = Rule(x, lambda m: mt.check_numerics(m.root, message="bad"))
    sine = tf.sin(a)
    assert op_counts(rewrite(tf.exp(sine) + sine, check, once=True))["CheckNumerics"] == 4
