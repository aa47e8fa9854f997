"""Ref variables, `Switch` and `Merge`, loops with their cycles, colocation and collections."""

import pickle

import numpy as np
import pytest
import tensorflow as tf

from metatf import (
    RewriteWarning,
    Rule,
    find,
    load,
    mt,
    normalize_tf_graph,
    rename,
    rewrite,
    save,
    tf_dprint,
    var,
)
from tests.support import op_counts, placeholder, run, session, v1

x = var("x")
RULES = [Rule(mt.tanh(x), 2 * mt.sigmoid(2 * x) - 1), Rule(x - x, mt.fill([], 0)), Rule(mt.identity(x), x)]


@pytest.fixture(autouse=True)
def version1_control_flow():
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def loop(start):
    def body(i, total):
        inner = tf.while_loop(lambda j, t: j < 2, lambda j, t: (j + 1, tf.tanh(t) + start), (0, total))[1]
        return i + 1, tf.cond(i > 0, lambda: tf.tanh(inner), lambda: inner - inner) + (total - total)

    return tf.identity(tf.while_loop(lambda i, _: i < 3, body, (0, tf.tanh(start)))[1], "out")


def test_a_loop_converts_prints_is_searched_and_round_trips(graph, capsys):
    out = loop(placeholder([], "in"))
    expected = run(out, {"in:0": 0.3})
    assert len(find(out, mt.tanh(x))) == len(find(graph.as_graph_def(), mt.tanh(x))) == 3
    tf_dprint(out, depth_upper=100)
    assert capsys.readouterr().out.count("Tensor(Tanh)") >= 3
    assert mt(graph.as_graph_def()).as_graph_def() == graph.as_graph_def()
    with tf.Graph().as_default():
        assert run(pickle.loads(pickle.dumps(mt(out))).reify(), {"in:0": 0.3}) == expected
    assert run("out:0", {"in:0": 0.3}, rename(graph, {"while/": "loop/"})) == expected
    assert run(normalize_tf_graph(out), {"in:0": 0.3}) == pytest.approx(expected)


def test_rules_reach_into_loops_and_branches(graph):
    out = loop(placeholder([], "in"))
    expected = pytest.approx(run(out, {"in:0": 0.3}), rel=1e-5)
    for target in graph.as_graph_def(), graph:
        after = rewrite(target, RULES)
        assert "Tanh" not in op_counts(after)
        assert run("out:0", {"in:0": 0.3}, after) == expected
    beside = rewrite(out, RULES)
    assert "Tanh" not in op_counts(beside)
    assert run([out, beside], {"in:0": 0.3}) == [expected] * 2


def test_a_branch_that_becomes_a_constant_is_still_taken_only_when_chosen(graph):
    a = placeholder([], "in")
    tf.identity(tf.cond(a > 0, lambda: a - a, lambda: a * 3), "out")
    after = rewrite(graph.as_graph_def(), RULES)
    assert "Sub" not in op_counts(after)
    assert [run("out:0", {"in:0": value}, after) for value in (1.0, -1.0)] == [0, -3]


def test_the_primitives_themselves_are_left_alone(graph):
    a = placeholder([])
    out = tf.cond(a > 0, lambda: a + 1, lambda: a - 1)
    with pytest.warns(RewriteWarning, match="version 1 control flow"):
        assert rewrite(out, Rule(mt.switch(x, var())[1], x)) is out


def test_a_rewritten_graph_with_a_loop_can_be_differentiated(graph):
    a = placeholder([], "in")
    out = tf.identity(tf.while_loop(lambda i, _: i < 2, lambda i, t: (i + 1, tf.tanh(t)), (0, a))[1], "out")
    with rewrite(graph, RULES[0]).as_default() as after:
        slope = tf.gradients(after.get_tensor_by_name("out:0"), after.get_tensor_by_name("in:0"))
    assert run(slope, {"in:0": 0.3}) == pytest.approx(run(tf.gradients(out, a), {a: 0.3}), rel=1e-5)


def test_the_snapshot_of_a_ref_variable_is_not_bypassed(graph):
    v = v1.Variable(1.0, name="v", use_resource=False)
    assert op_counts(rewrite(v * 2, RULES))["Identity"] == 1


def test_a_copy_of_a_ref_variable_stays_a_copy(graph):
    v = v1.Variable([1.0], use_resource=False)
    copy = v * 1
    with tf.control_dependencies([copy]), tf.control_dependencies([v1.assign_add(v, [1.0])]):
        old_value = -copy
    after = rewrite(old_value, Rule(x * 1, x))
    assert "Mul" not in op_counts(after)
    with session(graph) as sess:
        for tensor in old_value, after:
            sess.run(v.initializer)
            assert sess.run(tensor) == [-1]


def training_graph():
    with tf.Graph().as_default() as graph:
        w = v1.Variable([1.0, 2.0], name="w", use_resource=False)
        a = placeholder([], "in")
        out = tf.identity(tf.cond(a > 0, lambda: tf.tanh(w * a), lambda: w - a), "out")
        queue = tf.queue.FIFOQueue(2, tf.float32, name="queue")
        v1.train.add_queue_runner(v1.train.QueueRunner(queue, [queue.enqueue(1.0)]))
        for key, item in [("outputs", out), ("chosen", w), ("notes", "text")]:
            graph.add_to_collection(key, item)
        saver = v1.train.Saver()
        graph.add_to_collection(v1.GraphKeys.SAVERS, saver)
    return graph, saver


def test_collections_survive_a_rewrite_of_a_live_graph():
    graph, _ = training_graph()
    after = rewrite(graph, RULES)
    assert sorted(after.get_all_collection_keys()) == sorted(graph.get_all_collection_keys())
    (w,) = after.get_collection("variables")
    assert w.graph is after
    assert after.get_collection("chosen")[0] is w
    assert after.get_collection("outputs") == [after.get_tensor_by_name("out:0")]
    assert after.get_collection("notes") == ["text"]
    assert after.get_collection("queue_runners")[0].enqueue_ops[0].graph is after
    with session(after) as sess:
        sess.run(w.initializer)
        np.testing.assert_allclose(sess.run("out:0", {"in:0": 1.0}), np.tanh([1, 2]), rtol=1e-6)


def test_a_saver_a_queue_runner_and_a_cond_context_survive_a_round_trip(tmp_path):
    graph, _ = training_graph()
    with graph.as_default():
        original = v1.train.export_meta_graph(str(tmp_path / "a.meta"))
    assert {"savers", "queue_runners", "cond_context"} <= set(original.collection_def)
    save(load(tmp_path / "a.meta"), tmp_path / "b.meta")
    assert v1.MetaGraphDef.FromString((tmp_path / "b.meta").read_bytes()) == original


def test_a_renamed_ref_variable_imports_and_restores(tmp_path):
    graph, saver = training_graph()
    with graph.as_default(), session(graph) as sess:
        sess.run(v1.assign(v1.global_variables()[0], [3.0, 4.0]))
        checkpoint = saver.save(sess, str(tmp_path / "model"))
    save(rewrite(rename(load(f"{checkpoint}.meta"), {"w": "weights"}), RULES), tmp_path / "new.meta")
    with tf.Graph().as_default() as after:
        restorer = v1.train.import_meta_graph(str(tmp_path / "new.meta"))
        assert [v.name for v in v1.trainable_variables()] == ["weights:0"]
    assert after.get_operation_by_name("w/read").colocation_groups() == [b"loc:@weights"]
    with session(after) as sess:
        restorer.restore(sess, checkpoint)
        assert sess.run("out:0", {"in:0": -1.0}).tolist() == [4, 5]


def test_colocation_with_a_node_that_has_gone_is_dropped(graph):
    a = placeholder([], "in")
    inner = tf.exp(a)
    with v1.colocate_with(inner):
        tf.sin(tf.math.log(inner), "out")
    after = rewrite(graph.as_graph_def(), Rule(mt.log(mt.exp(x)), x))
    assert [list(node.attr) for node in after.node if node.name == "out"] == [["T"]]
    assert run("out:0", {"in:0": 0.0}, after) == 0
