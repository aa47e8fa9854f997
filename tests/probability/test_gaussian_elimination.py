"""Normal arguments integrate out through any affine map, level by level."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from metatf.errors import TargetError
from metatf.probability import marginalize
from tests.probability.models import (
    ONE,
    STANDARD,
    ZERO,
    Y,
    assert_all_close,
    schools,
    schools_state,
    state_of,
    total,
    value_and_gradients,
)
from tests.probability.oracles import assert_matches_closed_form

tfd = tfp.distributions
pytestmark = pytest.mark.filterwarnings("error::UserWarning:metatf", "error::UserWarning:tests")

RANDOM = np.random.default_rng(0)
H = tf.constant(0.3, tf.float64)
DATA, DESIGN = RANDOM.normal(size=8), RANDOM.normal(size=(8, 4))
GROUP, FLOOR = np.array([0, 1, 1, 3, 0, 1, 3, 3]), np.float64([0, 1, 1, 0, 0, 0, 1, 1])
TRIL = np.tril(RANDOM.normal(size=(4, 4)), -1) + np.eye(4)


def normal(loc, scale, value):
    return total(tfd.Normal(loc, scale).log_prob(value))


def prior(h, x):
    return normal(h, tf.exp(h), x)


def fit(h, loc):
    return normal(loc, tf.exp(-h), DATA)


def kernel(h):
    return tfp.math.psd_kernels.MaternOneHalf(tf.exp(h), tf.exp(h))


MODELS = {
    "by group": lambda h, x: prior(h, x) + fit(h, tf.gather(x, GROUP)),
    "with a slope and an offset": lambda h, x: (
        prior(h, x) + fit(h, h * FLOOR - tf.gather(x, GROUP) * DESIGN[:, 0] / h)
    ),
    "with zero slopes": lambda h, x: prior(h, x) + fit(h, tf.gather(x, GROUP) * FLOOR),
    "log-normal": lambda h, x: (
        prior(h, x) + total(tfd.LogNormal(tf.gather(x, GROUP), h).log_prob(np.exp(DATA)))
    ),
    "residuals first": lambda h, x: normal(ZERO, h, DATA - tf.gather(x, GROUP)) + prior(h, x),
    "repeated": lambda h, x: prior(h, x) + fit(h, tf.repeat(x, [1, 3, 2, 2])),
    "some observed": lambda h, x: prior(h, x) + normal(tf.boolean_mask(x, FLOOR[:4] > 0), h, DATA[:2]),
    "one-hot": lambda h, x: prior(h, x) + fit(h, tf.linalg.matvec(np.eye(4)[GROUP], x)),
    "design matrix": lambda h, x: prior(h, x) + fit(h, tf.einsum("...k,nk->...n", x, DESIGN) + h),
    "pairs": lambda h, x: (
        prior(h, x) + fit(h, tf.reduce_sum(tf.gather(tf.reshape(x, [2, 2]), GROUP % 2) * DESIGN[:, :2], -1))
    ),
    "cumulative sum": lambda h, x: prior(h, x) + normal(tf.cumsum(x), ONE, DATA[:4]),
    "random walk": lambda h, x: (
        prior(h, x[0]) + normal(h * x[:-1], tf.exp(h), x[1:]) + fit(h, tf.gather(x, GROUP))
    ),
    "multivariate": lambda h, x: (
        tfd.MultivariateNormalTriL(h * np.ones(4), h * TRIL).log_prob(x)
        + tfd.MultivariateNormalDiag(tf.gather(x, GROUP), h + FLOOR).log_prob(DATA)
    ),
    "Gaussian process": lambda h, x: (
        tfd.GaussianProcess(kernel(h), DESIGN[:4, :1]).log_prob(x)
        + tfd.MultivariateNormalTriL(x, TRIL).log_prob(DATA[:4])
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sweep(quick=["with a slope", "design matrix"])
def test_one_level_agrees_with_the_closed_form(name):
    old = tf.autograph.experimental.do_not_convert(MODELS[name])
    new = marginalize(old, *state_of((), 4), arguments=[1])
    mean, covariance = assert_matches_closed_form(old, new, H, [[4]])
    exact = tfd.MultivariateNormalTriL(mean, np.linalg.cholesky(covariance))
    assert_all_close([new.conditional(H)[1].log_prob(DESIGN)], [exact.log_prob(DESIGN)], 1e-7)


def nested(h, top, states, counties):
    levels = (
        normal(ZERO, 2, top)
        + normal(top, tf.exp(h), states)
        + normal(tf.gather(states, [0, 0, 1, 1]), h, counties)
    )
    return levels + fit(h, tf.gather(counties, GROUP))


def crossed(h, slope, a, b):
    return (
        prior(h, slope)
        + prior(h, a)
        + prior(h, b)
        + fit(h, tf.gather(a, FLOOR.astype(int)) + tf.gather(b, GROUP) + slope * DESIGN[:, 0])
    )


@pytest.mark.parametrize("old", [nested, crossed])
@pytest.mark.slow
def test_it_goes_on_through_the_levels(old):
    new = marginalize(old, *state_of((), (), 2, 4))
    mean, covariance = assert_matches_closed_form(old, new, H, [[], [2], [4]])
    conditional = new.conditional(H)
    assert list(conditional) == [1, 2, 3]
    assert_all_close(
        [conditional[1].mean(), conditional[3].covariance()], [mean[0], covariance[3:, 3:]], 1e-7
    )


def test_float32_stays_accurate_at_any_scale_of_the_groups():
    errors, effects = np.float32([15, 10, 16]), np.float32(Y)

    def old(mu, log_tau, theta):
        return normal(mu, tf.exp(log_tau), theta) + normal(theta, errors, effects)

    def expected(mu, log_tau):
        return normal(mu, tf.sqrt(tf.exp(2 * log_tau) + errors**2), effects)

    new = marginalize(old, 0.0, 0.0, tf.zeros(3))
    for log_tau in (-30.0, 0.0, 20.0):
        state = [tf.constant(5.3), tf.constant(log_tau)]
        assert_all_close(value_and_gradients(new.log_prob, state), value_and_gradients(expected, state), 1e-5)


def test_the_marginal_of_constant_data_does_not_grow_with_the_observations():
    def operations(count):
        def old(h, x):
            return prior(h, x) + normal(tf.gather(x, np.arange(count) % 4), h, np.sin(np.arange(count)))

        compiled = tf.function(marginalize(old, *state_of((), 4)).log_prob, jit_compile=True)
        return compiled.experimental_get_compiler_ir(H)(stage="optimized_hlo")

    compiled = operations(4000)
    assert "f64[4]" in compiled
    assert "[4000]" not in compiled


@pytest.mark.parametrize(
    ("old", "reason"),
    [
        (lambda h, x: prior(h, x) + fit(h, tf.gather(x, GROUP)) - x[0] ** 4, "further use"),
        (lambda h, x: prior(h, x) + fit(h, tf.tanh(tf.gather(x, GROUP))), "Tanh"),
        (lambda h, x: prior(h, x) + fit(h, x[0] * x[1]), "Mul"),
        (lambda h, x: prior(h, x) + normal(ZERO, tf.exp(x), DATA[:4]), "scale"),
        (lambda h, x: prior(h, x) + h * fit(h, x[0]), "scaled by a tensor"),
        (lambda h, x: prior(h, x) + total(tfd.StudentT(3, x, 1).log_prob(ONE)), "StudentT"),
        (
            lambda h, x: total(tfd.TruncatedNormal(h, 1, -50, 50).log_prob(x)) + fit(h, x[0]),
            "no known density",
        ),
        (lambda h, x: prior(h, (x[1:] - x[:-1]) * DATA[:3]) + fit(h, x[1] - x[0]), "improper"),
        (lambda h, x: normal(h + np.zeros((2, 1)), 1, x) + fit(h, x[0]), "exactly once"),
        (lambda h, x: total(prior(h, x) + tfd.Normal(x[0], 1).log_prob(DATA)), "weight 8"),
        (lambda h, x: prior(h, x) + fit(h + tf.random.normal([], dtype=tf.float64), x[0]), "random"),
    ],
)
def test_a_near_miss_is_refused(old, reason):
    with pytest.raises(TargetError, match=f"Cannot marginalize 'x'.*{reason}"):
        marginalize(tf.function(old, autograph=False), *state_of((), 4), arguments=["x"])


@pytest.mark.parametrize("example", [(), (3,)])
@pytest.mark.slow
def test_states_may_have_any_leading_dimensions(example):
    def expected(mu, log_tau):
        scale = tf.sqrt(tf.exp(2 * log_tau) + 100)[..., None]
        return (
            STANDARD.log_prob(mu)
            + STANDARD.log_prob(log_tau)
            + tf.reduce_sum(tfd.Normal(mu[..., None], scale).log_prob(Y), -1)
        )

    new = marginalize(schools, *schools_state(*example), arguments=["theta"])
    assert (repr(new), new.skipped[0]) == ("Marginalized(theta)", "it was not chosen")
    for lead in [(), (3,), (5, 2)]:
        rest = state_of(lead, lead)
        assert_all_close(value_and_gradients(new.log_prob, rest), value_and_gradients(expected, rest))
        state = new.recover(*rest, seed=1)
        assert_all_close(
            [new.log_prob(*rest) + new.conditional(*rest)["theta"].log_prob(state[2])], [schools(*state)]
        )
    compiled = tf.function(
        lambda: [*value_and_gradients(new.log_prob, rest), *new.recover(*rest, seed=1)], jit_compile=True
    )
    assert_all_close(compiled()[:3], value_and_gradients(expected, rest))


def test_variables_stay_live():
    data = tf.Variable(Y)
    new = marginalize(lambda h, x: prior(h, x) + normal(x, ONE, data), *state_of((), 3))
    data.assign(2 * Y)
    assert_all_close([new.log_prob(H)], [normal(H, tf.sqrt(tf.exp(2 * H) + 1), 2 * Y)])


def test_with_nothing_left_it_gives_the_evidence():
    new = marginalize(lambda x: normal(ZERO, ONE, x) + normal(x, ONE, ONE), ONE)
    assert_all_close(
        [new.log_prob(), new.conditional()["x"].mean()], [normal(ZERO, np.sqrt(2), ONE), np.array(0.5)]
    )
