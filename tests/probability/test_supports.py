"""A marginal keeps the edges of its model's support, and draws stay finite near them."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from metatf.errors import TargetError
from metatf.probability import marginalize
from tests.probability.models import ONE, STANDARD
from tests.probability.oracles import assert_moments

tfd = tfp.distributions
GAMMA, BETA = tfd.Gamma(3 * ONE, 2), tfd.Beta(ONE, 1)


@pytest.mark.parametrize(
    ("prior", "likelihood", "outside"),
    [
        (GAMMA, lambda h, x: tfd.Poisson(x).log_prob(4 - h), [4.5, 5, 9]),
        (GAMMA, lambda h, x: tfd.Poisson(x * (4 - h)).log_prob(0), [4.5]),
        (GAMMA, lambda h, x: tfd.LogNormal(0, x**-0.5).log_prob(4 - h), [4, 5]),
        (STANDARD, lambda h, x: tfd.LogNormal(x, 1).log_prob(4 - h), [4, 5]),
        (BETA, lambda h, x: tfd.Binomial(9 - h, probs=x).log_prob(5), [5, 8]),
    ],
)
@pytest.mark.sweep(quick=[1, 3])
def test_a_state_that_puts_the_data_outside_their_support_stays_impossible(prior, likelihood, outside):
    def old(h, x):
        return prior.log_prob(x) + likelihood(h, x)

    new, h = marginalize(old, ONE, ONE / 2, arguments=["x"]), tf.constant(outside, tf.float64)
    assert not np.isfinite(old(h, ONE / 2)).any()
    np.testing.assert_array_equal(new.log_prob(h), old(h, ONE / 2))


def test_a_label_out_of_range_is_not_dropped():
    def old(label, p):
        return tfd.Dirichlet([1.0, 2, 3]).log_prob(p) + tfd.Categorical(probs=p).log_prob(label)

    new = marginalize(old, tf.constant(0), tf.constant([0.2, 0.3, 0.5]))
    np.testing.assert_allclose(new.log_prob(tf.constant([2, 3, -1])), np.log([0.5, np.nan, np.nan]), 1e-6)


@pytest.mark.parametrize("prior", [GAMMA, BETA])
@pytest.mark.parametrize("size", [tf.abs, lambda x: tf.sqrt(x * x)])
def test_a_prior_of_an_absolute_value_is_left(prior, size):
    def old(x):
        likelihood = tfd.Poisson(size(x)) if prior is GAMMA else tfd.Bernoulli(probs=size(x))
        return prior.log_prob(size(x)) + likelihood.log_prob(1)

    with pytest.raises(TargetError, match="leaves its sign open"):
        marginalize(old, ONE / 2, arguments=["x"])


@pytest.mark.parametrize("zero", [0, 2])
def test_the_logits_of_a_sparse_dirichlet_are_drawn_exactly(zero):
    def old(x):
        logits = tf.pad(x, [[0, 1] if zero else [1, 0]])
        p = tf.nn.softmax(logits)
        fit = tfd.Categorical(logits=logits).log_prob([0, 0, 0])
        return tfd.Dirichlet([0.02] * 3).log_prob(p) + tf.reduce_sum(tf.math.log(p)) + tf.reduce_sum(fit)

    conditional = marginalize(old, tf.zeros(2)).conditional()["x"]
    draws = conditional.sample(4000, seed=[0, 1])
    means, variances = (tf.math.polygamma(order, [3.02, 0.02, 0.02]).numpy() for order in (0.0, 1.0))
    mean, variance = np.delete(means - means[zero], zero), np.delete(variances + variances[zero], zero)
    assert_moments(draws, mean, np.sqrt(variance))
    assert np.isfinite(conditional.log_prob(draws)).all()
    np.testing.assert_allclose(conditional.prob([1, -1]), np.exp(conditional.log_prob([1, -1])), rtol=1e-5)


@pytest.mark.slow
def test_the_logits_of_several_dirichlets_are_one_event_in_each_chain():
    def old(h, x):
        p = tf.nn.softmax(tf.pad(x, [[0, 0], [0, 0], [0, 1]]))
        prior = tfd.Dirichlet(tf.exp(h)[:, None, None] * tf.ones(3)).log_prob(p)
        fit = tfd.Multinomial(4.0, probs=p).log_prob([[1.0, 3, 0], [2, 1, 1]])
        return tf.reduce_sum(prior + tf.reduce_sum(tf.math.log(p), -1) + fit, -1)

    new, h = marginalize(old, tf.zeros(4), tf.zeros([4, 2, 2])), tf.range(5.0) / 4
    conditional = new.conditional(h)["x"]
    assert (conditional.batch_shape, conditional.event_shape) == ([5], [2, 2])
    _, x = tf.function(lambda: new.recover(h, seed=0), jit_compile=True)()
    np.testing.assert_allclose(new.log_prob(h) + conditional.log_prob(x), old(h, x), 1e-4)
