"""Small models, and the check that a change of variables is exact."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

tfd = tfp.distributions

ZERO, ONE = np.float64(0), np.float64(1)
STANDARD = tfd.Normal(ZERO, ONE)
Y = np.float64([28, 8, -3])


def state_of(*shapes, seed=0):
    random = np.random.default_rng(seed)
    return [tf.constant(random.uniform(0.2, 1.2, shape)) for shape in shapes]


def total(log_prob):
    return tf.reduce_sum(log_prob)


def value_and_gradients(function, state):
    """The tape watches copies, since the function may also hold a tensor of the state as a constant."""
    state = tf.nest.map_structure(tf.identity, state)
    with tf.GradientTape() as tape:
        tape.watch(state)
        value = function(*state)
    gradients = tape.gradient(value, state, unconnected_gradients="zero")
    return [value, *map(tf.convert_to_tensor, gradients)]


def assert_all_close(found, expected, tolerance=1e-9):
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        assert np.all(np.isfinite(b))
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def assert_exact(old, new, state, by_hand):
    """`by_hand` gives the original state and the log-Jacobian, with no help from the code under test."""

    def expected(*state):
        original, log_jacobian = by_hand(*state)
        return old(*original) + log_jacobian

    assert_all_close(value_and_gradients(new.log_prob, state), value_and_gradients(expected, state))
    assert_all_close(new.to_original(*state), by_hand(*state)[0])
    assert_all_close(new.from_original(*new.to_original(*state)), state)


def schools(mu, log_tau, theta):
    return (
        STANDARD.log_prob(mu)
        + STANDARD.log_prob(log_tau)
        + tfd.Sample(tfd.Normal(mu, tf.exp(log_tau)), 3).log_prob(theta)
        + tfd.Independent(tfd.Normal(theta, 10), 1).log_prob(Y)
    )


def schools_by_hand(mu, log_tau, z):
    return [mu, log_tau, mu[..., None] + tf.exp(log_tau)[..., None] * z], 3 * log_tau


def schools_state(*lead):
    return state_of(lead, lead, (*lead, 3))


def normal(mu, tau, theta):
    return tfd.Normal(mu, tau).log_prob(theta)


def with_prior(prior):
    """A model of one state, in which `prior(mu, tau, theta)` stands for the term of theta."""

    def log_prob(mu, log_tau, theta):
        fit = total(tfd.Normal(theta, 10).log_prob(Y))
        return STANDARD.log_prob(mu) + STANDARD.log_prob(log_tau) + prior(mu, tf.exp(log_tau), theta) + fit

    return log_prob
