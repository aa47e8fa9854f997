"""`verify` tells another way to break a tie from an operand that is rounded otherwise."""

import pytest
import tensorflow as tf

from metatf import verify
from tests.verification.test_coverage import Spec, first_line, traced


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
