"""Waiting on a result of a branch or loop runs the assignments behind it. Waiting on the op may not."""

import pytest
import tensorflow as tf

from metatf import add_outputs, inline, rewrite, save, substitute
from metatf.rules import INFERENCE, SIMPLIFY
from tests.graph.surgery.models import exported
from tests.support import v1

CALLERS = {
    "cond": lambda step, x: tf.cond(x > 0, lambda: step(x), lambda: x),
    "case": lambda step, x: tf.switch_case(tf.cast(x, tf.int32), [lambda: x, lambda: step(x)]),
    "loop": lambda step, x: tf.while_loop(lambda value: value < 2, lambda value: [step(value)], [x])[0],
    "pure cond after a cond": lambda step, x: doubled(CALLERS["cond"](step, x), x),
    "cond in a call": lambda step, x: tf.function(CALLERS["cond"], autograph=False)(step, x),
}
EDITS = {
    "inline": inline,
    "SIMPLIFY": lambda graph: rewrite(graph, SIMPLIFY),
    "INFERENCE": lambda graph: rewrite(inline(graph), INFERENCE),
    "substitute": lambda graph: substitute(graph, {"scale": 1.0}),
    "add_outputs": lambda graph: add_outputs(graph, {"extra": "scale"}),
}


def doubled(value, x):
    return tf.cond(x > 0, lambda: value * 2, lambda: value)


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


def test_a_seeded_draw_behind_an_awaited_tensor_still_runs():
    with tf.Graph().as_default() as graph:
        draw = tf.identity(tf.random.uniform([], seed=3), "draw")
        v1.add_to_collection("fetches", draw)
        with tf.control_dependencies([tf.identity(draw)]):
            tf.identity(1.0, "y")

    def second_draw(target):
        with v1.Session(graph=target) as session:
            session.run("y:0")
            return session.run("draw:0")

    assert second_draw(inline(graph)) == second_draw(graph)


def test_calls_that_share_a_seeded_draw_stay_calls():
    def traced():
        draw = tf.function(lambda: tf.random.uniform([], seed=1), experimental_attributes={"_noinline": True})
        return tf.function(lambda: tf.stack([draw(), draw()])).get_concrete_function()

    first, second = inline(traced())().numpy()
    assert first != second and [first, second] == traced()().numpy().tolist()


def test_two_replacements_do_not_copy_the_assignment_between_them():
    with tf.Graph().as_default() as graph:
        count = tf.Variable(0.0, name="count")
        x = v1.placeholder(tf.float32, [], "x")
        with tf.control_dependencies([count.assign_add(tf.square(x, "step"), read_value=False)]):
            tf.identity(x, "y")
        tf.identity(count, "now")
    assert result_and_count(substitute(graph, {"step": 5.0, "y": 3.0})) == (3.0, 5.0)


def test_a_replaced_output_of_a_signature_keeps_its_assignments(tmp_path):
    count = tf.Variable(0.0)

    def serve(x):
        count.assign_add(1.0)
        return {"y": tf.sin(x)}

    model = exported(tmp_path / "old", serve, tf.TensorSpec([], name="x"), count=count)
    save(substitute(model, {"y": 7.0}), tmp_path / "new")
    loaded = tf.saved_model.load(str(tmp_path / "new"))
    assert loaded.signatures["serving_default"](x=tf.constant(1.0))["y"] == 7 and loaded.count == 1


@pytest.mark.parametrize("edit", EDITS)
def test_a_branch_that_waits_on_its_argument_reads_after_the_assignment_behind_it(edit):
    with tf.Graph().as_default() as graph:
        count = tf.Variable(0.0, name="count")
        x = v1.placeholder(tf.float32, [], "x")
        step = x * tf.constant(1.0, name="scale")
        with tf.control_dependencies([count.assign_add(step, read_value=False)]):
            ready = tf.identity(x)

        def read():
            with tf.control_dependencies([tf.identity(ready)]):
                return count.read_value()

        for tensor in tf.identity(tf.cond(x > 0, read, lambda: x), "y"), tf.identity(count, "now"):
            v1.add_to_collection("fetches", tensor)
    assert result_and_count(EDITS[edit](graph)) == result_and_count(graph) == (1.0, 1.0)
