"""An edit that makes a sum repeat an argument of a branch or loop must not lead Grappler astray."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import Rule, Trace, mt, rewrite, set_shapes, var
from metatf.rules import SIMPLIFY, STRIP
from tests.support import op_counts, v1

CALLERS = {
    "cond": lambda step, x, go: tf.cond(go, lambda: step(x), lambda: x),
    "loop": lambda step, x, go: tf.while_loop(lambda i, _: i < 2, lambda i, s: (i + 1, step(s)), (0, x))[1],
    "call in a cond": lambda step, x, go: CALLERS["cond"](tf.function(step, autograph=False), x, go),
}
FEEDS = {"x": np.ones([2, 2, 3], np.float32), "d": np.float32([1, 2, 3]), "go": True}
SPECS = {"x": tf.TensorSpec([None, None, 3]), "d": tf.TensorSpec([3]), "go": tf.TensorSpec([], tf.bool)}


def program(caller, x, d, go):
    return tf.identity(CALLERS[caller](lambda value: value + (d - (-d)), x, go), "y")


def eagerly(caller):
    return program(caller, *map(tf.constant, FEEDS.values()))


@pytest.mark.parametrize("caller", CALLERS)
def test_in_a_function(caller):
    traced = tf.function(lambda x, d, go: program(caller, x, d, go), autograph=False)
    trace = Trace()
    new = rewrite(traced.get_concrete_function(**SPECS), SIMPLIFY, trace=trace)
    assert trace.counts["minus_negative"]
    np.testing.assert_array_equal(new(*map(tf.constant, FEEDS.values())), eagerly(caller))


@pytest.mark.parametrize("caller", ["cond", "loop"])
def test_in_version_1_control_flow(caller):
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            program(caller, *(v1.placeholder(spec.dtype, spec.shape, key) for key, spec in SPECS.items()))
    finally:
        v1.enable_control_flow_v2()
    trace = Trace()
    with v1.Session(graph=rewrite(graph, SIMPLIFY, trace=trace)) as session:
        result = session.run("y:0", {f"{key}:0": value for key, value in FEEDS.items()})
    assert trace.counts["minus_negative"]
    np.testing.assert_array_equal(result, eagerly(caller))


def checked(d):
    return tf.debugging.check_numerics(d, "d")


@pytest.mark.parametrize("rank_is_open", [False, True])
@pytest.mark.parametrize(
    "total",
    [
        lambda x, d: checked(d) + x + d,
        lambda x, d: checked(d) * 1.0 + x + d,
        lambda x, d: checked(d)[:3] + x + d,
        lambda x, d: tf.pad(tf.split(checked(d), 1)[0], [[0, 0]]) + x + d,
        lambda x, d: tf.tile(checked(d) / 1.0, [1]) ** 1.0 + x + d,
        lambda x, d: tf.where(False, -d, tf.transpose(checked(d), [0])) + x + d,
        lambda x, d: tf.ones_like(d) * tf.reduce_sum(checked(d), []) + x + d,
        lambda x, d: d + x - checked(-d),
        lambda x, d: tf.function(tf.add)(checked(d), x) + d,
        lambda x, d: tf.function(checked)(d) + x + d,
    ],
)
def test_behind_what_grappler_removes(total, rank_is_open):
    def branch(x, d, go):
        return tf.cond(go, lambda: total(x, d), lambda: x)

    if rank_is_open:
        branch = tf.function(branch, [tf.TensorSpec(None), tf.TensorSpec(None), SPECS["go"]], autograph=False)
    traced = tf.function(lambda x, d, go: branch(x, d, go), autograph=False).get_concrete_function(**SPECS)
    trace = Trace()
    new = rewrite(traced, STRIP, trace=trace)
    assert trace.steps
    np.testing.assert_array_equal(new(*map(tf.constant, FEEDS.values())), FEEDS["x"] + 2 * FEEDS["d"])


@pytest.mark.parametrize("caller", CALLERS)
def test_in_a_rewritten_function_that_is_then_called_there(caller):
    x, d, go = map(tf.constant, FEEDS.values())
    traced = tf.function(lambda x, d: x + (d - (-d))).get_concrete_function(SPECS["x"], SPECS["d"])
    trace = Trace()
    new = rewrite(traced, SIMPLIFY, trace=trace)
    assert trace.counts["minus_negative"]
    calling = tf.function(lambda x, d, go: CALLERS[caller](lambda value: new(value, d), x, go))
    np.testing.assert_array_equal(calling(x, d, go), eagerly(caller))


def plus(x, d):
    return x - (-d)


@pytest.mark.parametrize(
    "total",
    [
        lambda x, d: tf.function(plus)(x, d) + d,
        lambda x, d: tf.function(plus)(tf.function(plus)(x, d), d),
        lambda x, d: tf.function(lambda x, a, b: abs(plus(x, a) + b))(x, d, d),
        lambda x, d: tf.function(plus)(x + d, d),
    ],
)
def test_over_several_functions(total):
    outer = tf.function(total, autograph=False)
    traced = tf.function(lambda x, d, go: tf.cond(go, lambda: outer(x, d), lambda: x), autograph=False)
    trace = Trace()
    new = rewrite(traced.get_concrete_function(**SPECS), SIMPLIFY, trace=trace)
    assert trace.counts["minus_negative"]
    np.testing.assert_array_equal(new(*map(tf.constant, FEEDS.values())), FEEDS["x"] + 2 * FEEDS["d"])


def test_a_function_whose_terms_have_one_shape_gains_no_ops():
    traced = tf.function(lambda x, d: x + (d - (-d))).get_concrete_function(SPECS["x"], SPECS["x"])
    new = rewrite(traced, SIMPLIFY)
    assert {op.type for op in new.graph.get_operations()} == {"Placeholder", "AddV2", "Identity"}
    np.testing.assert_array_equal(new(FEEDS["x"], FEEDS["x"]), 3 * FEEDS["x"])


def test_a_barrier_has_a_gradient_at_any_rank():
    inner = tf.function(lambda x, d: x + (d - (-d)))
    traced = tf.function(lambda x, d: inner(x, d)).get_concrete_function(*[tf.TensorSpec(None)] * 2)
    trace = Trace()
    new = rewrite(traced, SIMPLIFY, trace=trace)
    assert trace.counts["minus_negative"]
    d = tf.reshape(FEEDS["d"], [1] * 8 + [3])
    with tf.GradientTape() as tape:
        tape.watch(d)
        total = new(d, d)
    np.testing.assert_array_equal(total, 3 * d)
    np.testing.assert_array_equal(tape.gradient(total, d), np.full(d.shape, 3))


def test_a_barrier_takes_another_rank():
    specs = tf.TensorSpec([2], name="d"), tf.TensorSpec([2, 2], name="x")
    guarded = rewrite(tf.function(lambda d, x: d + x - (-d), specs, autograph=False), SIMPLIFY)
    assert op_counts(guarded)["Unpack"]
    np.testing.assert_array_equal(set_shapes(guarded, {"d": []})(3.0, tf.ones([2, 2])), np.full([2, 2], 7))


def test_in_an_unchanged_function_that_now_gets_the_argument_itself():
    total = tf.function(lambda x, d: d + x + d, autograph=False)
    traced = tf.function(
        lambda x, d, go: tf.cond(go, lambda: total(x, abs(d)), lambda: x * d), autograph=False
    )
    new = rewrite(traced.get_concrete_function(**SPECS), Rule(mt.abs(var("d")), var("d")))
    assert not op_counts(new)["Abs"]
    np.testing.assert_array_equal(new(*map(tf.constant, FEEDS.values())), FEEDS["x"] + 2 * FEEDS["d"])
