"""An edit that makes a sum repeat an argument of a branch or loop must not lead Grappler astray."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import Trace, rewrite
from metatf.rules import SIMPLIFY, STRIP
from tests.support import v1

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
