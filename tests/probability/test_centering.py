"""`noncenter` on slices, multivariate normals, processes and walks, wholly or in part."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from metatf.errors import TargetError
from metatf.probability import noncenter
from tests.probability.models import (
    ONE,
    STANDARD,
    ZERO,
    assert_all_close,
    assert_exact,
    normal,
    schools,
    schools_state,
    state_of,
    total,
    value_and_gradients,
)

tfd, tfb = tfp.distributions, tfp.bijectors
pytestmark = pytest.mark.filterwarnings("error::UserWarning:metatf", "error::UserWarning:tests")

RANDOM = np.random.default_rng(0)
TRIL, POINTS = np.tril(RANDOM.normal(size=(5, 5)), -1) + np.eye(5), RANDOM.normal(size=(5, 1))


def flow(h, x):
    def scale(x):
        return tfb.Scale(tf.concat([tf.ones(1, tf.float64), tf.exp(x[:1] / 2) * np.ones(4)], 0))

    base = tfd.MultivariateNormalDiag(np.zeros(5), np.ones(5))
    return tfd.TransformedDistribution(base, tfb.MaskedAutoregressiveFlow(bijector_fn=scale)).log_prob(x)


def process(h, x):
    return tfd.GaussianProcess(tfp.math.psd_kernels.MaternOneHalf(tf.exp(h), h), POINTS).log_prob(x)


PRIORS = {
    "diagonal": lambda h, x: tfd.MultivariateNormalDiag(h * np.ones(5), h * np.arange(1, 6)).log_prob(x),
    "triangular": lambda h, x: tfd.MultivariateNormalTriL(h * np.ones(5), h * TRIL).log_prob(x),
    "Gaussian process": process,
    "Markov chain": lambda h, x: tfd.MarkovChain(STANDARD, lambda _, y: tfd.Normal(h * y + 1, h), 5).log_prob(
        x
    ),
    "differences": lambda h, x: STANDARD.log_prob(x[0]) + total(normal(ZERO, h, x[1:] - x[:-1])),
    "second order": lambda h, x: (
        total(STANDARD.log_prob(x[:2])) + total(normal(x[1:-1] - h * x[:-2], h, x[2:]))
    ),
    "slices": lambda h, x: total(normal(x[4], h, x[:4][::-1])) + normal(h, ONE, x[4]),
    "funnel": flow,
}


def log_jacobian(new, h, z):
    """By finite differences, which owe nothing to the code under test."""
    ends = [new.to_original(h, z + step * np.eye(5))[1] for step in (1e-5, -1e-5)]
    return np.linalg.slogdet((ends[0] - ends[1]) / 2e-5)[1]


@pytest.mark.parametrize("name", PRIORS)
@pytest.mark.sweep(quick=["slices", "funnel"])
def test_the_prior_becomes_independent_normals(name):
    old, (h, z) = tf.autograph.experimental.do_not_convert(PRIORS[name]), state_of((), 5)
    new = noncenter(old, h, z)
    assert new.changed == [1]
    assert_all_close([new.log_prob(h, z)], [total(STANDARD.log_prob(z))])
    assert_all_close([new.log_prob(h, z)], [old(*new.to_original(h, z)) + log_jacobian(new, h, z)], 1e-6)
    assert_all_close(new.from_original(*new.to_original(h, z)), [h, z])


@pytest.mark.parametrize("name", ["triangular", "Markov chain", "funnel"])
@pytest.mark.sweep(quick=["Markov chain"])
def test_any_centering_is_exact_and_one_changes_nothing(name):
    old, (h, z) = tf.autograph.experimental.do_not_convert(PRIORS[name]), state_of((), 5)
    new = noncenter(old, h, z, centering={"x": [1, 1, 0.3, 0, 0.8]})
    x = new.to_original(h, z)[1]
    assert_all_close([x[:2], new.log_prob(h, z)], [z[:2], old(h, x) + log_jacobian(new, h, z)], 1e-6)
    assert_all_close(new.from_original(h, x), [h, z])


@pytest.mark.slow
def test_partial_centering_follows_its_formula_in_any_chains():
    share = np.float64([0, 0.4, 1])

    def by_hand(mu, log_tau, z):
        log_scale = (1 - share) * log_tau[..., None]
        return [mu, log_tau, mu[..., None] + tf.exp(log_scale) * (z - share * mu[..., None])], tf.reduce_sum(
            log_scale, -1
        )

    new = noncenter(schools, *schools_state(2), centering={"theta": share})
    for lead in [(2,), (3,)]:
        assert_exact(schools, new, schools_state(*lead), by_hand)


def test_auto_keeps_the_groups_with_much_data_centred():
    errors = np.float64([0.02, 0.02, 50, 50])

    def old(log_tau, theta):
        fit = normal(theta, errors, np.float64([1, -1, 0, 0]))
        return STANDARD.log_prob(log_tau) + total(normal(ZERO, tf.exp(log_tau), theta)) + total(fit)

    learned = noncenter(old, ZERO, np.zeros(4), centering="auto").centering[1]
    np.testing.assert_allclose(learned, [1, 1, 0, 0], atol=0.15)


def test_a_walk_whose_steps_are_not_affine_is_left():
    with pytest.warns(UserWarning, match=r"depend on it in turn \(x -> x\)"):
        assert noncenter(lambda x: total(normal(tf.sin(x[:-1]), ONE, x[1:])), np.zeros(4)).changed == []


@pytest.mark.parametrize(
    ("centering", "message"),
    [
        ("automatic", '"auto" or a dict'),
        ({"theta": 2}, "from 0 to 1"),
        ({"theta": [0, 1]}, r"shape \[3\]"),
        ({"mu": 0.5}, "Cannot non-centre 'mu'"),
        ({"eta": 0.5}, "no argument 'eta'"),
    ],
)
def test_a_bad_centering_is_named(centering, message):
    with pytest.raises(TargetError, match=message):
        noncenter(schools, *schools_state(), centering=centering)


def test_the_funnel_of_the_inference_gym_becomes_independent_normals():
    funnel = pytest.importorskip("inference_gym.using_tensorflow").targets.NealsFunnel()
    z = tf.random.stateless_normal([5, 10], [0, 1], stddev=2)
    expected = tfd.MultivariateNormalDiag(scale_diag=[3.0] + [1.0] * 9).log_prob
    new = noncenter(funnel.unnormalized_log_prob, z)
    assert_all_close(value_and_gradients(new.log_prob, [z]), value_and_gradients(expected, [z]), 1e-4)


@pytest.mark.slow
def test_auto_takes_a_joint_distribution_with_a_constrained_scale():
    @tfd.JointDistributionCoroutineAutoBatched
    def model():
        tau = yield tfd.LogNormal(0.0, 1.0, name="tau")
        theta = yield tfd.Sample(tfd.Normal(0.0, tau), 4, name="theta")
        yield tfd.Normal(theta, [0.02, 0.02, 50, 50], name="y")

    learned = noncenter(model.experimental_pin(y=[1.0, -1, 0, 0]), centering="auto").centering[1]
    np.testing.assert_allclose(learned, [1, 1, 0, 0], atol=0.15)
