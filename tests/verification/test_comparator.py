"""The comparator tells rounding from a real difference."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import Rule, mt, rewrite, var, verify
from tests.verification.test_coverage import Spec, exported, first_line, traced


@pytest.mark.parametrize("shape", [[], [100], [None, 8]])
@pytest.mark.parametrize(
    "other", [lambda t: tf.floor(t + 0.5), lambda t: tf.sign(t) * tf.floor(tf.abs(t) + 0.5)]
)
def test_another_way_to_round_a_half_is_a_mismatch(shape, other):
    assert not verify(traced(tf.round, Spec(shape)), traced(other, Spec(shape)))
    assert verify(traced(tf.round, Spec(shape)), traced(tf.math.rint, Spec(shape)))


def test_a_difference_at_a_jump_that_rounding_may_explain_is_a_doubt():
    before = traced(lambda t: tf.floor(tf.clip_by_value(t, -9, 9)), Spec([16]))
    after = traced(lambda t: tf.floor(tf.clip_by_value(t, -9, 9) / 41 * 41), Spec([16]))
    assert before(tf.ones(16))[0] != after(tf.ones(16))[0]
    report = verify(before, after)
    assert report.ok and first_line(report).endswith("with 1 doubt"), report
    assert not verify(after, after).doubts


x = var("x")
SMALL = np.float32([1e-5, 2e-5, 3e-5])


def lossy(t):
    return tf.math.log(1 + t)


def as_function(function, folder):
    scale = tf.Variable(1.0)
    return traced(lambda t: tf.function(function)(t * scale), Spec([3]))


def as_tensor(function, folder):
    with tf.Graph().as_default():
        return function(tf.compat.v1.placeholder(tf.float32, [3], "t"))


def as_saved_model(function, folder):
    return exported(folder, traced(function, Spec([3], name="t")))


@pytest.mark.parametrize("kind", [as_function, as_tensor, as_saved_model])
@pytest.mark.sweep(quick=[0, 1])
def test_a_more_accurate_form_agrees_and_a_less_accurate_or_wrong_one_does_not(kind, tmp_path):
    before, args = kind(lossy, tmp_path), SMALL if kind is as_function else {"t": SMALL}
    accurate, wrong = (rewrite(before, Rule(mt.log(1 + x), mt.log1p(x) * factor)) for factor in (1, 1.001))
    assert not verify(before, accurate, args, atol=0)
    assert verify(before, accurate, args)
    assert not verify(accurate, before, args)
    assert not verify(before, wrong, args)


@pytest.mark.parametrize(
    "rounded", [lambda t: (t + 2.0**23) - 2.0**23, lambda t: tf.cast(tf.cast(t, tf.bfloat16), tf.float32)]
)
def test_rounding_on_purpose_is_part_of_the_meaning(rounded):
    assert not verify(traced(rounded, Spec([8])), traced(tf.identity, Spec([8])))
