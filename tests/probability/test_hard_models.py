"""Single precision, vague priors, data that is rebound, and arguments that change only in part."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from metatf import TargetError
from metatf.probability import marginalize, noncenter

tfd, total = tfp.distributions, tf.reduce_sum
Normal = tfd.Normal
Y = np.float32([2.8, 0.8, -0.3, 0.7])


def test_two_levels_under_a_design_matrix_in_float32():
    design = np.float32([[1, 0.5], [0.2, -1], [2, 1], [-1, 0.3]])

    def old(mu, tau, b):
        fit = Normal(tf.linalg.matvec(design, b), 1.0).log_prob(Y)
        return Normal(0.0, 1.0).log_prob(mu) + total(Normal(mu, tau).log_prob(b)) + total(fit)

    new = marginalize(old, 0.0, 1.0, tf.zeros(2))
    root = np.linalg.cholesky(design @ (1 + 9 * np.eye(2)) @ design.T + np.eye(4))
    assert new.changed == [0, 2]
    np.testing.assert_allclose(
        new.log_prob(3.0), tfd.MultivariateNormalTriL(scale_tril=root).log_prob(Y), 1e-5
    )


def test_a_joint_distribution_whose_draw_its_own_checks_reject():
    def model():
        shape = yield tfd.JointDistributionCoroutine.Root(tfd.Exponential(0.01, name="shape"))
        precision = yield tfd.InverseGamma(shape, 1e-3, name="precision")
        theta = yield Normal(0.0, tf.math.rsqrt(precision), validate_args=True, name="theta")
        yield Normal(theta, 1.0, name="y")

    old = tfd.JointDistributionCoroutine(model).experimental_pin(shape=1e-6, y=2.0)
    with pytest.raises(tf.errors.InvalidArgumentError):
        old.sample_unpinned(seed=(0, 0))
    priors = tfd.Exponential(0.01).log_prob(1e-6) + tfd.InverseGamma(1e-6, 1e-3).log_prob(1 / 3)
    new = marginalize(old, arguments=["theta"])
    np.testing.assert_allclose(new.log_prob(precision=1 / 3), priors + Normal(0.0, 2.0).log_prob(2.0), 1e-5)


def schools(y):
    def log_prob(tau, theta):
        return total(Normal(0.0, tau[..., None]).log_prob(theta) + Normal(theta, 1.0).log_prob(y()), -1)

    return log_prob


@pytest.mark.parametrize("wild", [np.inf, np.nan, 1e30])
@pytest.mark.sweep(quick=[0])
def test_an_extreme_example_changes_nothing(wild):
    old, example = schools(lambda: Y), (wild, tf.fill([4], wild))
    exact = total(Normal(0.0, 5**0.5).log_prob(Y))
    np.testing.assert_allclose(marginalize(old, *example).log_prob(2.0), exact, 1e-5)
    assert noncenter(old, *example).changed == [1]


def test_a_vague_prior_on_groups_without_counts():
    """Half of the draws of such a group's rate underflow to zero."""
    counts = np.float32([0] * 12 + [3])
    new = marginalize(
        lambda t, rates: total(
            tfd.Gamma(1e-3, 1e-3).log_prob(rates) + tfd.Poisson(t * rates).log_prob(counts)
        ),
        1.0,
        tf.ones(13),
    )
    exact = tfd.NegativeBinomial(np.float64(1e-3), probs=np.float64(2 / 2.001)).log_prob(counts)
    np.testing.assert_allclose(new.log_prob(2.0), total(exact), 1e-5)


def test_other_chains_read_the_data_of_the_call():
    y = Y
    new = noncenter(schools(lambda: y), tf.ones(2), tf.zeros([2, 4]))
    y = Y + 100
    exact = total(Normal(0.0, 1.0).log_prob(1.0) + Normal(2.0, 1.0).log_prob(Y))
    np.testing.assert_allclose(new.log_prob(2.0, tf.ones(4)), exact, 1e-5)


def test_a_function_that_kept_a_trace_of_other_data_is_not_mixed_with_a_new_one():
    y, example = Y, (tf.ones(2), tf.zeros([2, 4]))
    inner = tf.function(schools(lambda: y), autograph=False)
    inner(*example)
    y = Y + 100
    new = noncenter(lambda tau, theta: inner(tau, theta), *example)
    with pytest.raises(TargetError, match="other data"):
        new.log_prob(2.0, tf.ones(4))


def test_a_chosen_argument_goes_whole_or_the_call_raises():
    def old(x):
        prior = Normal(0.0, 1.0).log_prob(x[0]) + Normal(x[0], 1.0).log_prob(x[1])
        return prior + Normal(tf.tanh(x[1]), 1.0).log_prob(0.5)

    with pytest.raises(TargetError, match="element 1"):
        marginalize(old, tf.zeros(2), arguments=["x"])
    new = marginalize(old, tf.zeros(2))
    assert repr(new) == "Marginalized(part of x)" and "Tanh" in new.skipped[0]


def test_a_slice_that_stays_centred_is_told():
    def old(mu, x):
        return Normal(mu, 2.0).log_prob(x[0]) + 0.5 * Normal(mu, 2.0).log_prob(x[1])

    with pytest.raises(TargetError, match=r"weight 0\.5"):
        noncenter(old, 0.0, tf.zeros(2), arguments=["x"])
    with pytest.warns(UserWarning, match="Left centred"):
        assert noncenter(old, 0.0, tf.zeros(2)).changed == [1]


def test_a_conditional_keeps_a_custom_gradient_over_many_states():
    @tf.custom_gradient
    def steep(x):
        return tf.identity(x), lambda slope: 10 * slope

    new = marginalize(lambda m, x: Normal(steep(m), 1.0).log_prob(x) + Normal(x, 1.0).log_prob(0.0), 0.0, 0.0)
    m = tf.ones(3)
    with tf.GradientTape() as tape:
        tape.watch(m)
        means = new.conditional(m)["x"].mean()
    np.testing.assert_allclose(tape.gradient(means, m), [5, 5, 5], 1e-5)


def test_data_far_from_zero_in_float32():
    y = np.float32(1e5 + np.random.default_rng(0).normal(size=25))
    new = marginalize(lambda mu: Normal(0.0, 1e6).log_prob(mu) + total(Normal(mu, 1.0).log_prob(y)), 0.0)
    mean = np.float64(y).mean()
    within = total(Normal(mean, 1).log_prob(np.float64(y))) - Normal(mean, 0.2).log_prob(mean)
    np.testing.assert_allclose(new.log_prob(), within + Normal(mean, 1e6).log_prob(0), 1e-5)


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        (lambda x, y: Normal(0.0, tf.exp(x)).log_prob(y), "in the scale of a Normal density of `y`"),
        (lambda x, y: Normal(tf.tanh(x), 1.0).log_prob(y), "reaches a Normal density of `y` through Tanh"),
        (lambda x, y: tfd.Laplace(x, 1.0).log_prob(2.0), "`loc` of a Laplace likelihood"),
        (lambda x, y: -tf.abs(x - y), "a term in `x` and `y`"),
    ],
)
@pytest.mark.sweep(quick=[0, 3])
def test_a_reason_names_the_variables_of_the_model(term, reason):
    with pytest.raises(TargetError, match=reason):
        marginalize(lambda x, y: Normal(0.0, 1.0).log_prob(x) + term(x, y), 0.0, 0.0, arguments=["x"])


def test_a_check_that_only_a_shape_waits_for_still_runs():
    def old(tau, x):
        with tf.control_dependencies([tf.debugging.assert_positive(tau, message="tau is negative")]):
            ones = tf.ones_like(x)
        return total(Normal(0.0, tf.abs(tau) * ones).log_prob(x))

    new = noncenter(old, 1.0, tf.zeros(2))
    assert new.changed == [1]
    with pytest.raises(tf.errors.InvalidArgumentError, match="tau is negative"):
        new.log_prob(-1.0, tf.zeros(2))


@pytest.mark.slow
def test_an_op_that_only_moves_elements_is_affine_and_captured_indices_are_constant():
    group, y = tf.constant(np.arange(200) % 3), np.float32(np.sin(np.arange(200)))

    def model(moved):
        def log_prob(tau, x):
            fit = Normal(tf.gather(moved(x), group), 1.0).log_prob(y)
            return total(Normal(0.0, tau).log_prob(x)) + total(fit)

        return marginalize(log_prob, 1.0, tf.zeros(3), arguments=["x"])

    diagonal = model(lambda x: total(tf.linalg.diag(x, padding_value=2.0), 0) - 4.0)
    np.testing.assert_allclose(diagonal.log_prob(2.0), model(tf.identity).log_prob(2.0), 1e-5)


def test_a_packed_vector_that_is_removed_in_two_slices_is_recovered():
    counts = np.float32([1, 0, 4])

    def old(h, packed):
        mean, rates = packed[0], packed[1:]
        fit = Normal(mean, 1.0).log_prob(2.0) + total(tfd.Poisson(rates).log_prob(counts))
        return Normal(h, 1.0).log_prob(mean) + total(tfd.Gamma(h, 1.0).log_prob(rates)) + fit

    new = marginalize(old, 1.0, tf.ones(4), arguments=["packed"])
    _, draws = new.recover(tf.fill([4000], 3.0), seed=0)
    np.testing.assert_allclose(np.mean(draws, 0), [2.5, *(3 + counts) / 2], atol=0.1)


@pytest.mark.parametrize("transform", [marginalize, noncenter])
def test_a_density_inside_a_custom_gradient_is_left(transform):
    @tf.custom_gradient
    def prior(mu, theta):
        return Normal(mu, 1.0).log_prob(theta), lambda g: (g * (theta - mu), g * (mu - theta))

    def old(mu, theta):
        return prior(mu, theta) + Normal(theta, 1.0).log_prob(2.0)

    with pytest.raises(TargetError, match="'theta'.* inside a custom gradient"):
        transform(old, 0.0, 0.0, arguments=["theta"])


def test_the_conditional_of_softmax_logits_works_as_other_distributions_do():
    counts = np.float32([1, 0, 4])

    def old(logits):
        p = tf.nn.softmax(tf.pad(logits, [[0, 1]]))
        prior = tfd.Dirichlet(tf.ones(3)).log_prob(p) + total(tf.math.log(p))
        return prior + tfd.Multinomial(5.0, probs=p).log_prob(counts)

    new = marginalize(old, tf.zeros(2))
    found = tf.function(lambda: new.conditional()["logits"], autograph=False)()
    x = found.experimental_default_event_space_bijector()(tf.constant([0.5, -1.0]))
    np.testing.assert_allclose(found.log_prob(x), old(x) - new.log_prob(), 1e-5)
