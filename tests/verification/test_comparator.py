"""The comparator tells rounding from a real difference."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import Rule, check_rule, mt, rewrite, var, verify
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


@pytest.mark.parametrize(("holder", "step"), [(float, 1e-5), (tf.Variable, 1.0)])
def test_rounding_by_a_large_addend_is_not_excused_where_it_changes_little(holder, step):
    addend = holder(1.5 * 2**23)
    before = traced(lambda t: (t / step + addend - addend) * step, Spec([3]))
    assert not verify(before, traced(tf.identity, Spec([3])), np.float32([100.3, 200.4, 50.2]) * step)


def test_another_lossy_form_does_not_share_the_excuse_of_the_original():
    value = np.float32(100.4 * 2**-23)  # `lossy` rounds it down to 100 steps
    before, after = traced(lossy, Spec([])), traced(lambda t: lossy(t) * 0.995, Spec([]))
    assert not verify(before, after, value)


def test_a_model_that_factorizes_what_it_computes_from_an_input_is_probed_at_ties():
    def factor(t):
        return tf.linalg.cholesky(t @ tf.transpose(t) + tf.eye(3))

    before = traced(lambda t: factor(tf.math.divide_no_nan(t, t) + t), Spec([3, 3]))
    assert not verify(before, traced(lambda t: factor(1 + t), Spec([3, 3])))


def test_a_stable_form_may_not_fail_on_extreme_values():
    failing = mt.softplus(x) + 0 * mt.tanh(mt.CheckNumerics(mt.exp(x), message="overflow"))
    report = check_rule(Rule(mt.log(1 + mt.exp(x)), failing), reference="float64", dtypes=[tf.float32])
    assert "only the second target fails" in str(report)


def test_a_jump_at_a_threshold_is_no_rounding_in_bfloat16():
    above, from_on = (mt.cast(test, DstT=tf.bfloat16) for test in (x > 2.0, x >= 2.0))
    assert check_rule(Rule(above, from_on), values="ordinary", dtypes=[tf.bfloat16]).counter_example
