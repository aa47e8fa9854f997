"""Models as people write them: packed vectors, structured states and joint distributions."""

import collections

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from metatf.errors import TargetError
from metatf.probability import find_densities, marginalize, noncenter
from tests.probability.models import (
    ONE,
    STANDARD,
    ZERO,
    Y,
    assert_all_close,
    assert_exact,
    schools,
    schools_by_hand,
    schools_state,
    state_of,
    value_and_gradients,
)

tfd, tfb = tfp.distributions, tfp.bijectors
pytestmark = pytest.mark.filterwarnings("error::UserWarning:metatf", "error::UserWarning:tests")


def marginal(mu, log_tau):
    scale = tf.sqrt(tf.exp(2 * log_tau) + 100)
    return (
        STANDARD.log_prob(mu) + STANDARD.log_prob(log_tau) + tfd.Sample(tfd.Normal(mu, scale), 3).log_prob(Y)
    )


def packed(state):
    return schools(state[..., 0], state[..., 4], state[..., 1:4])


@pytest.mark.slow
def test_a_packed_vector_loses_its_conjugate_slices():
    counts = np.float64([3, 0])

    def old(state):
        hierarchy, logs = tf.split(state, [5, 2], -1)
        rates = tf.exp(logs)
        terms = tfd.Gamma(2 * ONE, 3).log_prob(rates) + logs + tfd.Poisson(rates).log_prob(counts)
        return packed(hierarchy) + tf.reduce_sum(terms, -1)

    def expected(rest):
        covariance = 1 + (tf.exp(2 * rest)[..., None] + 100) * np.eye(3)
        effects = tfd.MultivariateNormalTriL(scale_tril=tf.linalg.cholesky(covariance)).log_prob(Y)
        return (
            STANDARD.log_prob(rest[..., 0])
            + effects
            + np.sum(tfd.NegativeBinomial(2 * ONE, probs=0.25).log_prob(counts))
        )

    (state,) = state_of((2, 7))
    new = marginalize(old, state)
    assert_all_close(new.from_original(state), [state[:, 4:5]])
    for rest in state_of((2, 1), (3, 1)):
        assert_all_close(value_and_gradients(new.log_prob, [rest]), value_and_gradients(expected, [rest]))
        assert_all_close(new.from_original(*new.recover(rest, seed=0)), [rest])
    with pytest.raises(TargetError, match="1 of its elements are left"):
        new.log_prob(state)


def test_the_conditional_of_a_packed_vector_is_over_its_removed_elements():
    (state,) = state_of((2, 5))
    new, rest = marginalize(packed, state), state[:, 4:]
    assert_all_close(
        [new.log_prob(rest) + new.conditional(rest)["state"].log_prob(state[:, :4])], [packed(state)]
    )


def test_a_slice_of_a_packed_vector_is_non_centred():
    def by_hand(state):
        (mu, log_tau, theta), jacobian = schools_by_hand(state[..., 0], state[..., 4], state[..., 1:4])
        return [tf.concat([mu[..., None], theta, log_tau[..., None]], -1)], jacobian

    new = noncenter(packed, *state_of((2, 5)))
    for lead in [(2,), (3,)]:
        assert_exact(packed, new, state_of((*lead, 5)), by_hand)


Hyper = collections.namedtuple("Hyper", "mu log_tau")


def test_a_state_may_be_structured():
    def old(state):
        return schools(*state["hyper"], state["theta"])

    mu, log_tau, theta = schools_state()
    state, rest = {"theta": theta, "hyper": Hyper(mu, log_tau)}, {"hyper": Hyper(mu, log_tau)}
    new = marginalize(old, state, arguments=["theta"])
    assert_all_close([new.log_prob(rest)], [marginal(mu, log_tau)])
    tf.nest.assert_same_structure(new.recover(rest, seed=0), [state])
    with pytest.raises(TargetError, match="'state' has to be a dict with the entries hyper"):
        new.log_prob(state)
    (original,) = noncenter(old, state).to_original(state)
    assert_all_close([original["theta"]], [mu + tf.exp(log_tau) * theta])


def coroutine():
    mu = yield tfd.Normal(ZERO, 1, name="mu")
    tau = yield tfd.LogNormal(ZERO, 1, name="tau")
    theta = yield tfd.Sample(tfd.Normal(mu, tau), 3, name="theta")
    yield tfd.Normal(theta, 10, name="y")


PARTS = {
    "mu": STANDARD,
    "tau": tfd.LogNormal(ZERO, 1),
    "theta": lambda tau, mu: tfd.Sample(tfd.Normal(mu, tau), 3),
    "y": lambda theta: tfd.Independent(tfd.Normal(theta, 10, name="y"), 1, name="y"),
}
JOINTS = [
    lambda: tfd.JointDistributionCoroutineAutoBatched(coroutine),
    lambda: tfd.JointDistributionNamed(PARTS),
    lambda: tfd.JointDistributionSequential(list(PARTS.values())),
]


@pytest.mark.parametrize("joint", JOINTS)
@pytest.mark.sweep(quick=[2])
def test_a_pinned_joint_distribution_goes_in_by_its_own_names(joint):
    pinned = joint().experimental_pin(y=Y)
    assert sorted(d.family for d in find_densities(pinned)) == ["LogNormal", "Normal", "Normal", "Normal"]
    new, (mu, tau) = marginalize(pinned, arguments=["theta"]), state_of(4, 4)
    state = new.recover(mu=mu, tau=tau, seed=0)
    tf.nest.assert_same_structure(state, pinned.dtype)
    rest = new.from_original(state)
    tf.nest.assert_same_structure(rest, new.dtype)
    assert_all_close([new.unnormalized_log_prob(rest)], [marginal(mu, tf.math.log(tau)) - tf.math.log(tau)])


def test_the_data_of_a_joint_distribution_may_be_pinned_afterwards():
    new, (mu, tau) = marginalize(JOINTS[0](), arguments=["theta"]), state_of(4, 4)
    found = new.experimental_pin(y=Y).unnormalized_log_prob([mu, tau])
    assert_all_close([found], [marginal(mu, tf.math.log(tau)) - tf.math.log(tau)])
    with pytest.raises(TargetError, match="Pin it before"):
        new.experimental_pin(theta=Y)


@pytest.mark.slow
def test_the_chains_of_the_examples_are_no_part_of_the_new_joint_distribution():
    pinned = JOINTS[0]().experimental_pin(y=Y)
    new = marginalize(pinned, pinned.sample_unpinned(3, seed=(0, 1)), arguments=["theta"])
    assert new.batch_shape == []
    assert new.log_prob(*state_of(2, 2)).shape == [2]


def test_a_half_family_gets_the_support_of_its_standard_variable():
    joint = tfd.JointDistributionNamed({"low": STANDARD, "x": lambda low: tfd.HalfCauchy(low, 2)})
    bijector = noncenter(joint).experimental_default_event_space_bijector()
    assert_all_close([bijector({"low": 5 * ONE, "x": ZERO})["x"]], [np.log(2)])


def test_a_support_that_depends_on_a_non_centred_argument_is_refused():
    parts = {"a": STANDARD, "b": lambda a: tfd.Normal(a, 2), "c": lambda b: tfd.Uniform(b, b + 1)}
    with pytest.raises(TargetError, match="support of 'c'"):
        noncenter(tfd.JointDistributionNamed(parts)).experimental_default_event_space_bijector()


def test_the_support_may_not_follow_a_walk_that_changed_only_in_part():
    def walk():
        steps = yield tfd.MarkovChain(STANDARD, lambda _, x: tfd.Normal(x, 2), 3, name="steps")
        yield tfd.Uniform(steps[-1], steps[-1] + 1, name="last")

    with pytest.raises(TargetError, match="support of 'last'"):
        noncenter(tfd.JointDistributionCoroutineAutoBatched(walk)).experimental_default_event_space_bijector()


@pytest.mark.parametrize("transform", [marginalize, noncenter])
def test_the_default_bijector_takes_events_of_different_ranks(transform):
    new = transform(JOINTS[1]().experimental_pin(y=Y), arguments=["theta"])
    bijector = tfp.bijectors.Chain([new.experimental_default_event_space_bijector()])
    ranks = tf.nest.map_structure(lambda shape: shape.rank, new.event_shape)
    state = {name: tf.zeros([2, *shape], tf.float64) for name, shape in new.event_shape.items()}
    assert bijector.forward_event_ndims(ranks) == ranks
    assert_all_close([bijector(state)["tau"]], [np.ones(2)])


@pytest.mark.slow
@pytest.mark.parametrize("joint", JOINTS[:2])
@pytest.mark.parametrize("transform", [marginalize, noncenter])
def test_the_result_goes_into_the_windowed_sampler(transform, joint):
    new = transform(joint().experimental_pin(y=Y), arguments=["theta"])

    @tf.function(jit_compile=True, autograph=False)
    def sample():
        return tfp.experimental.mcmc.windowed_adaptive_nuts(
            300, new, n_chains=8, num_adaptation_steps=200, seed=(0, 1)
        )[0]

    state = new.recover(sample(), seed=0) if transform is marginalize else new.to_original(sample())
    theta = state["theta"] if isinstance(state, dict) else state.theta
    mu, log_tau = np.random.default_rng(0).normal(size=(2, 100_000, 1))
    variance = np.exp(2 * log_tau)
    weights = np.prod(tfd.Normal(mu, np.sqrt(variance + 100)).prob(Y), -1)
    expected = weights @ (mu + (Y - mu) * variance / (variance + 100)) / weights.sum()
    np.testing.assert_allclose(np.mean(theta, (0, 1)), expected, atol=0.9)
