"""Waiting on a result of a branch or loop runs the assignments behind it. Waiting on the op may not."""

import pytest
import tensorflow as tf

from metatf import add_outputs, inline, rewrite, substitute
from metatf.rules import INFERENCE, SIMPLIFY
from tests.support import v1

CALLERS = {
    "cond": lambda step, x: tf.cond(x > 0, lambda: step(x), lambda: x),
    "case": lambda step, x: tf.switch_case(tf.cast(x, tf.int32), [lambda: x, lambda: step(x)]),
    "loop": lambda step, x: tf.while_loop(lambda value: value < 2, lambda value: [step(value)], [x])[0],
    "cond in a call": lambda step, x: tf.function(CALLERS["cond"], autograph=False)(step, x),
}
EDITS = {
    "inline": inline,
    "SIMPLIFY": lambda graph: rewrite(graph, SIMPLIFY),
    "INFERENCE": lambda graph: rewrite(inline(graph), INFERENCE),
    "substitute": lambda graph: substitute(graph, {"scale": 1.0}),
    "add_outputs": lambda graph: add_outputs(graph, {"extra": "scale"}),
}


def counting(caller):
    with tf.Graph().as_default() as graph:
        count = tf.Variable(0.0, name="count")

        def step(value):
            with tf.control_dependencies([count.assign_add(1.0, read_value=False)]):
                return value + 1

        x = v1.placeholder(tf.float32, [], "x")
        with tf.control_dependencies([tf.identity(caller(step, x))]):
            y = tf.identity(x * tf.constant(1.0, name="scale") * 1, "y")
        for tensor in y, tf.identity(count, "now"):
            v1.add_to_collection("fetches", tensor)
    return graph


def result_and_count(graph):
    with graph.as_default(), v1.Session() as session:
        session.run(v1.global_variables_initializer())
        return session.run("y:0", {"x:0": 1.0}), session.run("now:0")


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("caller", CALLERS)
def test_an_assignment_behind_an_awaited_result_still_runs(caller, edit):
    graph = counting(CALLERS[caller])
    assert result_and_count(EDITS[edit](graph)) == result_and_count(graph) == (1.0, 1.0)
