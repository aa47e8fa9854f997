import numpy as np
import pytest
import tensorflow as tf

from metatf import rewrite
from metatf.rules import ALGEBRA, SIMPLIFY, STABILIZE
from tests.rules.trial import Loose, normal, settled, trial
from tests.support import placeholder, run

exp, log, inv = tf.exp, tf.math.log, tf.linalg.inv

LARGE = np.float32([[-200, -20, 0, 20, 200], [-200, -201, -202, -203, -204], [200, 201, 202, 203, 204]])
SMALL = np.float32([1e-20, -1e-10, 1e-8, 1e-3])


def log_sum(x, axis=-1):
    return np.logaddexp.reduce(x, axis, keepdims=True)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def softmax(x, axis=-1):
    return np.exp(x - log_sum(x, axis))


def written_softmax(x, axis=-1):
    return exp(x) / tf.reduce_sum(exp(x), axis, keepdims=True)


FORMULAS = {
    "log(1 + exp(x))": (lambda x: log(1 + exp(x)), LARGE, lambda x: np.logaddexp(0, x)),
    "log1p(exp(x))": (lambda x: tf.math.log1p(exp(x)), LARGE, lambda x: np.logaddexp(0, x)),
    "log(sigmoid(x))": (lambda x: log(tf.sigmoid(x)), LARGE, lambda x: -np.logaddexp(0, -x)),
    "log(1 - sigmoid(x))": (lambda x: log(1 - tf.sigmoid(x)), LARGE, lambda x: -np.logaddexp(0, x)),
    "log(softmax(x))": (lambda x: log(tf.nn.softmax(x)), LARGE, lambda x: x - log_sum(x)),
    "log(softmax(x, 0))": (lambda x: log(tf.nn.softmax(x, 0)), LARGE, lambda x: x - log_sum(x, 0)),
    "log(sum(exp(x)))": (lambda x: log(tf.reduce_sum(exp(x))), LARGE, lambda x: log_sum(x.ravel())[0]),
    "log(sum(exp(x), 1))": (lambda x: log(tf.reduce_sum(exp(x), 1)), LARGE, lambda x: log_sum(x)[:, 0]),
    "kept axes": (lambda x: log(tf.reduce_sum(exp(x), 0, True)), LARGE, lambda x: log_sum(x, 0)),
    "the wrong maximum": (
        lambda x: log(tf.reduce_sum(exp(x - tf.reduce_max(x, 0, True)), 1, True)),
        LARGE,
        lambda x: log_sum(x - x.max(0)),
    ),
    "log(exp(x))": (lambda x: log(exp(x)), LARGE, lambda x: x),
    "log(1 + x)": (lambda x: log(x + 1), SMALL, np.log1p),
    "log(1 - x)": (lambda x: log(1 - x), SMALL, lambda x: np.log1p(-x)),
    "exp(x) - 1": (lambda x: exp(x) - 1, SMALL, np.expm1),
    "1 - exp(x)": (lambda x: 1 - exp(x), SMALL, lambda x: -np.expm1(x)),
    "1 / (1 + exp(-x))": (lambda x: 1 / (1 + exp(-x)), LARGE, sigmoid),
    "1 / (1 + exp(x))": (lambda x: 1 / (1 + exp(x)), LARGE, lambda x: sigmoid(-x)),
    "exp(x) / (1 + exp(x))": (lambda x: exp(x) / (exp(x) + 1), LARGE, sigmoid),
    "swish": (lambda x: x / (1 + exp(-x)), LARGE, lambda x: x * sigmoid(x)),
    "log of a written sigmoid": (lambda x: log(1 - 1 / (1 + exp(-x))), LARGE, lambda x: -np.logaddexp(0, x)),
    "written softmax": (written_softmax, LARGE, softmax),
    "along the first axis": (lambda x: exp(x) / tf.reduce_sum(exp(x), 0), LARGE, lambda x: softmax(x, 0)),
    "of a vector": (lambda x: exp(x) / tf.reduce_sum(exp(x)), LARGE[0], softmax),
    "with expand_dims": (lambda x: exp(x) / tf.expand_dims(tf.reduce_sum(exp(x), 1), 1), LARGE, softmax),
    "log of a written softmax": (lambda x: log(written_softmax(x)), LARGE, lambda x: x - log_sum(x)),
    "the same, first axis": (lambda x: log(written_softmax(x, 0)), LARGE, lambda x: x - log_sum(x, 0)),
    "two exponentials": (lambda x: log(exp(x) + exp(x / 2)), LARGE, lambda x: np.logaddexp(x, x / 2)),
    "a mixture": (
        lambda x: log(0.25 * exp(x) + exp(x - 1) * 0.5 + exp(-x)),
        LARGE,
        lambda x: np.logaddexp(x + np.log(0.25 + 0.5 / np.e), -x),
    ),
    "one and two exponentials": (
        lambda x: log(1 + tf.add_n([exp(x), exp(x + 1)])),
        LARGE,
        lambda x: np.logaddexp(0, x + np.log(1 + np.e)),
    ),
    "a log cosh": (lambda x: log((exp(x) + exp(-x)) / 2), LARGE, lambda x: np.logaddexp(x, -x) - np.log(2)),
    "a negative weight": (
        lambda x: log(0.5 * (exp(x + 2) + -2 * exp(x))),
        LARGE,
        lambda x: x + np.log(np.e**2 / 2 - 1),
    ),
    "log(mean(exp(x)))": (
        lambda x: log(tf.reduce_mean(exp(x), 1)),
        LARGE,
        lambda x: log_sum(x)[:, 0] - np.log(x.shape[1]),
    ),
    "a difference": (lambda x: log(exp(x + 1) - exp(x)), LARGE, lambda x: x + np.log(np.e - 1)),
    "log(exp(x) - 1)": (lambda x: log(exp(x * x + 1) - 1), LARGE / 16, lambda x: np.log(np.expm1(x * x + 1))),
    "log(det(a))": (
        lambda a: log(tf.linalg.det(a)),
        np.eye(40, dtype="f") * 100,
        lambda a: np.linalg.slogdet(a)[1],
    ),
    "log(abs(det(a)))": (
        lambda a: log(abs(tf.linalg.det(a))),
        np.eye(41, dtype="f") / -100,
        lambda a: np.linalg.slogdet(a)[1],
    ),
}


def value_and_gradient(y, x, value):
    weights = np.linspace(1, 2, y.shape.num_elements(), dtype=np.float32).reshape(y.shape)
    return run([y, tf.gradients(y, x, weights)[0]], {x: value}), weights


@pytest.mark.parametrize("case", FORMULAS)
@pytest.mark.parametrize("rules", [STABILIZE, SIMPLIFY + ALGEBRA + STABILIZE], ids=["alone", "last of three"])
def test_a_formula_that_fails_in_float32_gets_the_right_value_and_gradient(graph, case, rules):
    build, value, reference = FORMULAS[case]
    x, exact = placeholder(value.shape), value.astype(np.float64)
    old = build(x)
    (naive, naive_gradient), _ = value_and_gradient(old, x, value)
    (found, gradient), weights = value_and_gradient(rewrite(old, rules), x, value)
    tolerances = {"rtol": 1e-5, "atol": 1e-30 if value is SMALL else 1e-7}
    assert not (np.allclose(naive, reference(exact), **tolerances) and np.isfinite(naive_gradient).all())
    np.testing.assert_allclose(found, reference(exact), **tolerances)
    step = normal(*value.shape, dtype=np.float64) * 1e-6
    slope = (weights * (reference(exact + step) - reference(exact - step))).sum() / 2
    np.testing.assert_allclose((gradient * step).sum(), slope, rtol=1e-3, atol=1e-11)


@pytest.mark.parametrize(
    "case", [case for case in FORMULAS if "det" not in case and "softmax(x, 0" not in case]
)
def test_ordinary_values_stay_whatever_the_shape(case):
    build, value, _ = FORMULAS[case]
    result = trial(STABILIZE, build, Loose(normal(*value.shape, dtype=np.float64) / 4))
    assert result.fired
    result.assert_close(1e-12)


@pytest.mark.parametrize(
    "rows", [[[-np.inf, -np.inf], [-np.inf, 1]], [[np.inf, 1], [np.nan, 1]], np.zeros([2, 0])], ids=str
)
def test_a_log_sum_of_infinities_or_of_nothing_is_as_it_was(rows):
    result = trial(STABILIZE, lambda x: log(tf.reduce_sum(exp(x), 1)), np.float32(rows))
    assert result.fired
    np.testing.assert_allclose(result.after, result.before, rtol=1e-6)


@pytest.mark.parametrize(
    "build", [lambda x: log(1 - exp(x)), lambda x: tf.math.log1p(-exp(x)), lambda x: log(-tf.math.expm1(x))]
)
@pytest.mark.parametrize("rules", [STABILIZE, SIMPLIFY + ALGEBRA + STABILIZE], ids=["alone", "last of three"])
def test_the_log_of_one_minus_exp_is_exact_at_both_ends_and_between(graph, build, rules):
    value = np.float32([-1e-30, -1e-9, -0.5, -1, -2, -30, -200])
    x, exact = placeholder([7]), value.astype(np.float64)
    y, _ = settled(build(x), rules)
    found, gradient = run([y, tf.gradients(y, x)[0]], {x: value})
    np.testing.assert_allclose(found, -np.log1p(1 / np.expm1(-exact)), rtol=1e-6, atol=1e-38)
    np.testing.assert_allclose(gradient, -1 / np.expm1(-exact), rtol=1e-5, atol=1e-38)


@pytest.mark.parametrize("join", [tf.add, tf.subtract])
def test_the_log_of_two_exponentials_keeps_its_infinities_and_its_gradient_at_a_tie(graph, join):
    numbers = np.float32([-np.inf, -1, 0, 2, np.inf, np.nan])
    a, b = placeholder([6, 6]), placeholder([6, 6])
    old = log(join(exp(a), exp(b)))
    new, fired = settled(old, STABILIZE)
    feeds = dict(zip([a, b], np.meshgrid(numbers, numbers), strict=True))
    before, after = run([[y, *tf.gradients(y, [a, b])] for y in (old, new)], feeds)
    assert fired == {"log_add_exp": 1}
    np.testing.assert_allclose(after[0], before[0], rtol=1e-6, atol=1e-7)
    is_finite = np.isfinite(before[0])
    np.testing.assert_allclose(np.array(after)[:, is_finite], np.array(before)[:, is_finite], atol=1e-6)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: log(exp(x) + x),
        lambda x: log(x * exp(x) + exp(-x)),
        lambda x: log(exp(x) * [1, 0, -1] + 9 * exp(x + 1)),
        lambda x: tf.reduce_logsumexp(x, 1),
        lambda x: exp(x) / tf.reduce_sum(exp(x), 1),
        lambda x: exp(x) / tf.expand_dims(tf.reduce_sum(exp(x), 1), 0),
        lambda x: exp(x) / tf.reduce_sum(exp(2 * x), 1, keepdims=True),
        lambda x: log(1e-9 + x),
        lambda x: log(1.0000001 + exp(x)),
        lambda x: log(1 + exp(tf.complex(x, x))),
    ],
)
def test_what_is_stable_or_is_another_formula_stays(build):
    assert not trial(STABILIZE, build, normal(3, 3)).fired


def test_a_negative_or_zero_determinant_keeps_its_logarithm():
    matrices = np.float32([[[0, 1], [1, 0]], [[1, 2], [2, 4]]])
    result = trial(STABILIZE, lambda a: log(tf.linalg.det(a)), matrices)
    assert result.fired
    np.testing.assert_array_equal(result.after, [np.nan, -np.inf])
    result.assert_equal()


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("flags", range(16))
def test_an_inverse_in_a_product_becomes_a_solve(batch, flags):
    adjoint, flip_a, flip_b, on_right = (bool(flags >> bit & 1) for bit in range(4))

    def build(a, b):
        operands = [inv(a, adjoint=adjoint), b]
        return tf.matmul(*operands[:: -1 if on_right else 1], transpose_a=flip_a, transpose_b=flip_b)

    result = trial(STABILIZE, build, *(normal(*batch, 3, 3, dtype=np.float64, seed=seed) for seed in (0, 1)))
    assert result.ops["MatrixSolve"] == 1 and "MatrixInverse" not in result.ops
    result.assert_close(1e-10)


def test_a_product_that_may_broadcast_over_batches_keeps_its_inverse():
    a, b = normal(1, 3, 3), normal(4, 3, 3)
    for inputs in [(a, b), (Loose(a, [None, 3, 3]), Loose(b, [None, 3, 3]))]:
        assert not trial(STABILIZE, lambda a, b: inv(a) @ b, *inputs).fired
