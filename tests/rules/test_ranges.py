"""A rule brings in no op that overflows its dtype, or that has no kernel for its rank."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import rewrite
from metatf.rules import ALGEBRA, INFERENCE, PORTABLE, STABILIZE
from tests.rules.test_stabilize import log_sum, softmax, written_softmax
from tests.rules.trial import Loose, normal, positive, trial
from tests.support import op_counts

exp, log = tf.exp, tf.math.log

SUMS = {
    "log sum": (lambda x, axis: log(tf.reduce_sum(exp(x), axis, True)), log_sum),
    "log mean": (lambda x, axis: log(tf.reduce_mean(exp(x), axis, True)), lambda x, a: x.mean(a)[:, None]),
    "softmax": (written_softmax, softmax),
    "log softmax": (lambda x, axis: log(written_softmax(x, axis)), lambda x, axis: x - log_sum(x, axis)),
}


@pytest.mark.parametrize("case", SUMS)
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=repr)
@pytest.mark.parametrize(("shape", "axis"), [((1, 70_000), 1), ((70_000, 1), 0)])
def test_a_long_sum_in_half_precision_does_not_overflow(case, dtype, shape, axis):
    build, reference = SUMS[case]
    value = np.full(shape, -3, dtype.as_numpy_dtype)
    result = trial(STABILIZE, lambda x: build(x, axis), Loose(value, [None, None]))
    assert result.fired and result.after.dtype == value.dtype
    np.testing.assert_allclose(np.float64(result.after), reference(np.float64(value), axis), rtol=1e-2)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_log_of_a_softmax_in_half_precision_does_not_underflow(axis):
    value = np.float16([[0, 30], [30, 0]])
    result = trial(STABILIZE, lambda x: log(written_softmax(x, axis)), value)
    np.testing.assert_allclose(result.after, value - 30, atol=1e-3)


STABILIZED = [
    lambda x: log(tf.reduce_sum(exp(x), 1)),
    written_softmax,
    lambda x: log(written_softmax(x)),
    lambda x: log(exp(x) + exp(-x) + 2),
    lambda x: log(1 - exp(-x)),
    lambda x: log(1 + exp(x)),
]
SPELT_OUT = [
    *(tf.math.log1p, tf.math.expm1, tf.math.asinh, tf.math.sinh, tf.math.cosh),
    *(lambda x: tf.math.xlogy(x, x), lambda x: tf.roll(x, 1, 1)),
]


@pytest.mark.parametrize("rank", [6, 9])
@pytest.mark.parametrize(("rules", "formulas"), [(STABILIZE, STABILIZED), (PORTABLE, SPELT_OUT)])
def test_a_tensor_of_many_axes_still_runs_forwards_and_backwards(rules, formulas, rank):
    x = tf.constant(positive(*[2] * rank))
    old = tf.function(lambda x: [f(x) for f in formulas], autograph=False).get_concrete_function(x)
    new, results = rewrite(old, rules), []
    assert op_counts(new) != op_counts(old) or rank == 9
    for function in old, new:
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = function(x)
        results.append([*outputs, tape.gradient(outputs, x)])
    for before, after in zip(*results, strict=True):
        np.testing.assert_allclose(after, before, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("build", STABILIZED)
def test_a_stable_formula_of_unknown_rank_runs_on_nine_axes(build):
    result = trial(STABILIZE, build, Loose(positive(*[2] * 9)))
    assert result.fired
    result.assert_close()


def test_two_exponentials_still_broadcast():
    result = trial(STABILIZE, lambda a, b: log(exp(a) + exp(b)), Loose(normal(3)), Loose(normal(3, 1)))
    assert result.fired
    result.assert_close()


FULL = [2] * 6
CROSSED = [FULL, [2, 2, 1, 1, 2, 2], [1, 2, 2, 2, 1, 1]]


@pytest.mark.parametrize(
    ("rules", "build", "shapes"),
    [
        (STABILIZE, lambda x: log(tf.reduce_sum(exp(x), [0, 2, 4])), [FULL]),
        (ALGEBRA, lambda x, a, b: x * a + x * b, [FULL, [2, 2, 2, 2, 1, 1], [1, 2, 1, 2, 2, 2]]),
        (ALGEBRA, lambda x, a, b: x**a * x**b, CROSSED),
        (INFERENCE, lambda x: tf.gather(tf.tanh(x), 0, axis=1), [[2] * 9]),
        (INFERENCE, lambda x: tf.reduce_sum(x, -1)[:, 0], [[2] * 9]),
    ],
)
def test_a_rule_declines_where_a_new_broadcast_or_slice_has_too_many_axes(rules, build, shapes):
    result = trial(rules, build, *(positive(*shape, seed=at) for at, shape in enumerate(shapes)))
    assert not result.fired
    result.assert_equal()


def test_operands_of_one_shape_are_regrouped_at_any_rank():
    result = trial(ALGEBRA, lambda x, a: x * a + x * 2.0, positive(*FULL), positive(*FULL, seed=1))
    assert result.fired["common_factor"]
    result.assert_close()
