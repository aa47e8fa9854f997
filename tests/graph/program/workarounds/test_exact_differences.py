"""An edit does not let Grappler regroup a difference that it used to leave as written."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import Rule, freeze, inline, mt, optimize, rewrite, var
from metatf.rules import INFERENCE
from tests.support import op_counts

START = tf.constant(1e7)
TIMES = START + tf.reshape(tf.range(32.0), [4, 8])

PROGRAMS = {
    "fed offset": lambda t, start: (t - start)[:1] + 0.3,
    "constant offset": lambda t, start: (t - 1e7)[:1] + 0.3,
    "mean": lambda t, start: (t - tf.reduce_mean(t))[:1] + 0.3,
    "chain of additions": lambda t, start: (t - start)[:1] + (t[1:2] * 1e-8 + 0.3),
    "branch": lambda t, start: tf.cond(start > -9, lambda: (t - start)[:1] + 0.3, lambda: t[:1]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_slice_that_moves_away_leaves_the_sums_apart(name):
    written = tf.function(PROGRAMS[name], autograph=False).get_concrete_function(TIMES, START)
    edited = rewrite(written, INFERENCE)
    assert op_counts(edited)["Unpack"]
    np.testing.assert_allclose(edited(TIMES, START), written(TIMES, START), atol=1e-5)


@pytest.mark.parametrize(
    "program", [PROGRAMS["fed offset"], lambda t, start: tf.one_hot([2], 4) @ (t - start) + 0.3]
)
def test_the_search_leaves_the_sums_apart(program):
    written = tf.function(program, autograph=False)
    found = optimize(written, inputs=(TIMES - START, START * 0), cost="flops")
    assert found is not written
    np.testing.assert_allclose(found(TIMES, START), written(TIMES, START), atol=1e-5)


@pytest.mark.parametrize("how", ["subtracted", "added", "in a call"])
def test_frozen_offsets_are_not_merged(how):
    start, step = tf.Variable(-START * tf.ones([4, 8]) if how == "added" else START), tf.Variable(0.3)

    def since(t):
        return t + start if how == "added" else t - start

    inner = tf.function(since, autograph=False) if how == "in a call" else since
    written = tf.function(lambda t: inner(t) + step, autograph=False).get_concrete_function(TIMES)
    frozen = freeze(written)
    assert not frozen.variables
    np.testing.assert_array_equal(frozen(TIMES), written(TIMES))


def test_a_sum_that_only_leaves_its_function_gets_no_barrier():
    inner = tf.function(lambda t, start: (t - start) + 0.3, autograph=False)
    twice = tf.function(lambda t, start: inner(t, start) * inner(-t, start), autograph=False)
    written = twice.get_concrete_function(TIMES, START)
    opened = inline(written)
    assert (op_counts(opened)["Sub"], op_counts(opened)["Unpack"]) == (2, 0)
    np.testing.assert_array_equal(opened(TIMES, START), written(TIMES, START))


def test_offsets_of_like_size_get_no_barrier():
    first, second = tf.Variable(2.0), tf.Variable(0.3)
    written = tf.function(lambda t: (t - first) + second, autograph=False).get_concrete_function(TIMES)
    assert not op_counts(freeze(written))["Unpack"]


def called(function):
    return tf.function(function, autograph=False)


KEPT_APART = {
    "in one body": lambda t: tf.nn.relu(t - START) + 0.3,
    "the difference in a call": lambda t: called(lambda u: tf.nn.relu(u - START))(t) + 0.3,
    "the sum in a call": lambda t: called(lambda u: tf.nn.relu(u) + 0.3)(t - START),
    "a call between": lambda t: called(tf.nn.relu)(t - START) + 0.3,
    "partly rounded": lambda t: tf.nn.relu(tf.where(t > 0, t, tf.reduce_sum(t, 0)) - START) + 0.3,
}


@pytest.mark.parametrize("name", KEPT_APART)
def test_a_rule_that_removes_the_op_between_two_sums_leaves_them_apart(name):
    written = called(KEPT_APART[name]).get_concrete_function(TIMES)
    edited = rewrite(written, Rule(mt.relu(var("x")), var("x")))
    assert not op_counts(edited)["Relu"]
    np.testing.assert_array_equal(edited(TIMES), written(TIMES))


def test_a_frozen_scale_of_one_leaves_the_sums_apart():
    scale = tf.Variable(1.0)
    written = called(lambda t: (t - START) * scale + 0.3).get_concrete_function(TIMES)
    frozen = freeze(written)
    assert not frozen.variables
    np.testing.assert_array_equal(frozen(TIMES), written(TIMES))
