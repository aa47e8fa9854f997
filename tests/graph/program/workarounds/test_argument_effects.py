"""An effect that only an argument waits for still runs once a rule has removed the argument's last use."""

import pytest
import tensorflow as tf

from metatf import Rule, mt, rewrite, var
from tests.support import v1

x, y = var(), var()
DROP_THE_SINE = Rule(x + mt.sin(y), x)


def with_a_counted_argument(count, t):
    with tf.control_dependencies([count.assign_add(1.0, read_value=False)]):
        counted = t + 1
    return tf.function(lambda a, b: a + tf.sin(b), autograph=False)(t, counted)


@pytest.mark.parametrize(
    "around",
    [
        lambda step, t: step(t),
        lambda step, t: tf.cond(t > 0, lambda: step(t), lambda: t),
        lambda step, t: tf.while_loop(lambda u: u < 1, lambda u: [step(u + 1)], [t - 1])[0],
    ],
    ids=["main graph", "branch", "loop"],
)
def test_in_a_version_1_graph(around):
    with tf.Graph().as_default() as graph:
        count, t = tf.Variable(0.0, name="count"), v1.placeholder(tf.float32, [], "t")
        tf.identity(around(lambda u: with_a_counted_argument(count, u), t), "y")
        tf.identity(count, "now")
    with v1.Session(graph=rewrite(graph, DROP_THE_SINE)) as session:
        session.run("count/Assign")
        assert (session.run("y:0", {"t:0": 1.0}), session.run("now:0")) == (1, 1)


def test_in_a_wrapped_function():
    count = tf.Variable(0.0)
    old = v1.wrap_function(lambda t: with_a_counted_argument(count, t), [tf.TensorSpec([])])
    assert (rewrite(old, DROP_THE_SINE)(tf.constant(1.0)), count) == (1, 1)
