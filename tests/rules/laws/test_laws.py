"""Each shipped law holds in both directions, and together they reach the fast forms of whole programs."""

import math

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.array_programs import PROGRAMS, specs
from metatf import check_rule, optimize, summary
from metatf.rules import LAWS
from tests.support import op_counts


@pytest.mark.parametrize("law", LAWS, ids=lambda law: law.name)
@pytest.mark.sweep(quick=["regroup", "distribute", "collect", "select", "distances"])
def test_a_law_passes_check_rule_in_both_directions(law):
    assert law.backwards is not None
    for rule in law.rules:
        report = check_rule(rule, values="ordinary", dtypes=[tf.float32])
        assert report.ok, report


@pytest.mark.slow
@pytest.mark.parametrize("law", LAWS, ids=lambda law: law.name)
def test_a_law_holds_for_every_dtype_and_keeps_gradients(law):
    has_a_pole = law.name == "inverse_root"  # at 0, its value is not finite and its gradient means nothing
    report = check_rule(law, values="ordinary", gradients=not has_a_pole)
    assert report.ok, report


CANCELLING = ["centring_matrix", "norm_of_a_low_rank_matrix", "mahalanobis", "matrix_power_times_a_vector"]
"""The fast forms of these have errors that the bounds of the forms as written do not cover."""
SLOW = ["distances", "mahalanobis", "rbf", "matrix_power", "covariance", "after_a_norm"]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * any(part in name for part in SLOW)) for name in PROGRAMS],
)
@pytest.mark.sweep(quick=range(0, 49, 3))
def test_the_laws_reach_the_flops_of_the_fast_form(name):
    naive, fast, shapes = PROGRAMS[name]
    rng = np.random.default_rng(0)
    args = [tf.constant(rng.normal(size=shape), tf.float32) for shape in shapes]
    function = tf.function(naive, specs(name, shapes), autograph=False)
    found = optimize(function, cost="flops", inputs=args, budget=60)

    def flops(function):
        return summary(
            tf.function(lambda *args: function(*args), autograph=False).get_concrete_function(*args)
        ).flops

    assert (flops(found) <= 1.3 * flops(fast)) == (name not in CANCELLING)
    wanted = function(*args).numpy()
    np.testing.assert_allclose(found(*args), wanted, atol=1e-3 * np.abs(wanted).max())


def test_an_index_out_of_range_still_gives_zeros():
    def look_up(ids, table):
        return tf.one_hot(ids, 50) @ table

    table = tf.random.stateless_normal([50, 40], [0, 0])
    fast = optimize(look_up, cost="flops", inputs=(tf.constant([1, 2, 3]), table))
    assert "OneHot" not in op_counts(fast)
    np.testing.assert_array_equal(
        fast(tf.constant([-1, 7, 50]), table), [0 * table[0], table[7], 0 * table[0]]
    )


def test_open_batch_sizes_still_broadcast():
    function = tf.function(lambda a, b, c: a @ b @ c, [tf.TensorSpec([None, 8, n]) for n in (8, 8, 1)])
    a, c = tf.random.stateless_normal([3, 8, 8], [0, 0]), tf.random.stateless_normal([3, 8, 1], [0, 1])
    fast = optimize(function, cost="flops", inputs=(a, a, c))
    assert summary(fast).flops < summary(function).flops
    for args in (a[:1], a, c), (a, a[:1], c[:1]), (a[:1], a[:1], c):
        np.testing.assert_allclose(fast(*args), function(*args), atol=1e-4)


def test_every_version_of_a_batched_product_is_regrouped():
    def product(a, b):
        return tf.raw_ops.BatchMatMulV3(x=a, y=b, Tout=tf.float32)

    args = [tf.random.stateless_normal([2, 16, size], [0, seed]) for seed, size in enumerate([16, 16, 1])]
    function = tf.function(lambda a, b, v: product(product(a, b), v), autograph=False)
    fast = optimize(function, cost="flops", inputs=args)
    assert summary(fast).flops * 8 < summary(function).flops
    np.testing.assert_allclose(fast(*args), function(*args), atol=1e-4)


def test_a_common_divisor_is_factored_out_by_the_search_too():
    args = [tf.random.stateless_uniform([4, 3], [0, seed], 1, 2) for seed in range(3)]
    function = tf.function(lambda a, b, x: a / x + b / x, autograph=False)
    fast = optimize(function, cost="flops", inputs=args)
    assert op_counts(fast)["RealDiv"] == 1
    np.testing.assert_allclose(fast(*args), function(*args), rtol=1e-6)


def elements(op):
    return sum(math.prod(size or 1 for size in tensor.shape.dims) for tensor in op.outputs)


def test_a_distance_that_is_multiplied_out_has_a_root_where_two_points_meet():
    a, b = (tf.random.stateless_normal([40, 30], [0, seed]) for seed in range(2))
    function = tf.function(lambda a, b: tf.sqrt(tf.reduce_sum(tf.square(a[:, None] - b), -1)))
    fast = optimize(function, cost=elements, inputs=(a, b), budget=60)
    assert op_counts(fast)["MatMul"]
    np.testing.assert_allclose(fast(a, a), function(a, a), rtol=1e-6)
