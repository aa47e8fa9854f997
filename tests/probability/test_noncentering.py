"""`noncenter` is an exact change of variables, or leaves the argument alone and says why."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from metatf.errors import TargetError
from metatf.probability import find_densities, noncenter
from tests.support import op_counts, run

tfd = tfp.distributions
pytestmark = pytest.mark.filterwarnings("error::UserWarning:metatf", "error::UserWarning:tests")

ZERO, ONE = np.float64(0), np.float64(1)
STANDARD = tfd.Normal(ZERO, ONE)
Y = np.float64([28, 8, -3])


def state_of(*shapes, seed=0):
    random = np.random.default_rng(seed)
    return [tf.constant(random.uniform(0.2, 1.2, shape)) for shape in shapes]


def total(log_prob):
    return tf.reduce_sum(log_prob)


def value_and_gradients(function, state):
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


def with_prior(prior):
    """A model of one state, in which `prior(mu, tau, theta)` stands for the term of theta."""

    def log_prob(mu, log_tau, theta):
        fit = total(tfd.Normal(theta, 10).log_prob(Y))
        return STANDARD.log_prob(mu) + STANDARD.log_prob(log_tau) + prior(mu, tf.exp(log_tau), theta) + fit

    return log_prob


# Exactness


@pytest.mark.parametrize("chains", [(), (1,), (3,), (2, 4)])
def test_values_and_gradients_are_the_old_ones_plus_the_jacobian(chains):
    new = noncenter(schools, *schools_state(*chains))
    assert new.changed == [2]
    assert list(new.skipped) == [0, 1]
    for seed in range(3):
        state = [4 * part - 3 for part in state_of(chains, chains, (*chains, 3), seed=seed)]
        assert_exact(schools, new, state, schools_by_hand)


@pytest.mark.parametrize(
    "family",
    [
        tfd.Cauchy,
        tfd.HalfCauchy,
        tfd.Laplace,
        tfd.Logistic,
        tfd.Gumbel,
        lambda loc, scale: tfd.StudentT(3 + loc, loc, scale),
    ],
)
def test_each_location_scale_family_is_changed(family):
    old = with_prior(lambda mu, tau, theta: total(family(mu, tau).log_prob(theta)))
    assert_exact(old, noncenter(old, *schools_state()), schools_state(), schools_by_hand)


def test_a_half_normal_has_only_a_scale():
    old = with_prior(lambda mu, tau, theta: total(tfd.HalfNormal(tau).log_prob(theta)))
    new = noncenter(old, *schools_state())
    assert_exact(old, new, schools_state(), lambda m, t, z: ([m, t, tf.exp(t) * z], 3 * t))


@pytest.mark.parametrize("chains", [(), (3,)])
@pytest.mark.parametrize("theta", [tfd.Normal, lambda *given: tfd.StudentT(np.float64(4), *given)])
def test_an_auto_batched_joint_distribution_that_validates_its_arguments(chains, theta):
    @tfd.JointDistributionCoroutineAutoBatched
    def model():
        mu = yield tfd.Normal(ZERO, 5, validate_args=True)
        log_tau = yield STANDARD
        effects = yield tfd.Sample(theta(mu, tf.exp(log_tau)), 3, validate_args=True)
        yield tfd.Normal(effects, 10, validate_args=True, name="y")

    old = model.experimental_pin(y=Y).unnormalized_log_prob
    new = noncenter(old, *schools_state(*chains))
    for lead in [chains, (2,)]:
        assert_exact(old, new, schools_state(*lead), schools_by_hand)


def test_nested_levels_and_several_groups_in_any_order():
    def old(pupil, log_tau, other, school, mu):
        tau = tf.exp(log_tau)
        return (
            STANDARD.log_prob(mu)
            + STANDARD.log_prob(log_tau)
            + total(tfd.Normal(mu, tau).log_prob(school))
            + total(tfd.Laplace(school[:, None], tf.exp(school)[:, None]).log_prob(pupil))
            + total(tfd.Normal(total(pupil), 2).log_prob(other))
            + total(tfd.Normal(pupil, 1).log_prob(Y))
        )

    def by_hand(pupil, log_tau, other, school, mu):
        school = mu + tf.exp(log_tau) * school
        pupil = school[:, None] + tf.exp(school)[:, None] * pupil
        jacobian = 2 * log_tau + 3 * total(school) + 4 * np.log(2)
        return [pupil, log_tau, total(pupil) + 2 * other, school, mu], jacobian

    state = state_of((2, 3), (), 4, 2, ())
    new = noncenter(old, *state)
    assert new.changed == [0, 2, 3]
    assert_exact(old, new, state, by_hand)


def test_an_argument_that_is_reshaped_and_transposed_on_its_way_to_its_density():
    scales = np.arange(1.0, 7.0).reshape(3, 2, 1)

    def old(mu, x):
        moved = tf.transpose(tf.reshape(x, [2, 2, 3]), [2, 0, 1])[..., None]
        return STANDARD.log_prob(mu) + total(tfd.Normal(mu, scales[..., None]).log_prob(moved))

    def by_hand(mu, z):
        each = np.broadcast_to(scales, (3, 2, 2)).transpose(1, 2, 0).reshape(4, 3)
        return [mu, mu + each * z], np.log(each).sum()

    state = state_of((), (4, 3))
    assert_exact(old, noncenter(old, *state), state, by_hand)


def test_a_regression_with_group_intercepts_and_slopes():
    random = np.random.default_rng(1)
    group, x = random.integers(5, size=60), random.normal(size=60)
    y = random.normal(1, 0.5, 5)[group] + random.normal(-2, 0.3, 5)[group] * x + random.normal(0, 0.1, 60)

    def old(means, log_scales, a, b):
        mean = tf.gather(a, group, axis=-1) + tf.gather(b, group, axis=-1) * x
        terms = [
            STANDARD.log_prob(means),
            STANDARD.log_prob(log_scales),
            tfd.Normal(means[..., :1], tf.exp(log_scales[..., :1])).log_prob(a),
            tfd.Normal(means[..., 1:], tf.exp(log_scales[..., 1:])).log_prob(b),
            tfd.Normal(mean, 0.1).log_prob(y),
        ]
        return tf.add_n([tf.reduce_sum(term, -1) for term in terms])

    def by_hand(means, log_scales, a, b):
        a, b = (means[:, i, None] + tf.exp(log_scales[:, i, None]) * z for i, z in enumerate([a, b]))
        return [means, log_scales, a, b], 5 * tf.reduce_sum(log_scales, -1)

    state = state_of((4, 2), (4, 2), (4, 5), (4, 5))
    new = noncenter(old, *state)
    assert new.changed == [2, 3]
    assert_exact(old, new, state, by_hand)


@pytest.mark.parametrize(
    "add",
    [
        lambda lp: tf.reduce_mean(lp) * 3,
        lambda lp: -total(0.5 * -lp) / 0.5,
        lambda lp: total(tf.concat([lp, tf.ones_like(lp)], 0)),
        lambda lp: tf.where(tf.constant(True), total(lp), -np.inf),
    ],
)
def test_any_way_of_adding_a_density_once_will_do(add):
    old = with_prior(lambda mu, tau, theta: add(tfd.Normal(mu, tau).log_prob(theta)))
    assert_exact(old, noncenter(old, *schools_state()), schools_state(), schools_by_hand)


# Cancellation


def funnel(v, x):
    return tfd.Normal(0.0, 3.0).log_prob(v) + total(tfd.Normal(0.0, tf.exp(v / 2)).log_prob(x))


def test_the_funnel_comes_out_as_independent_normals():
    examples = 0.0, tf.zeros(9)
    new = noncenter(funnel, *examples)
    found = find_densities(new.log_prob, *examples)
    assert {
        d.argument: (d.family, *(tf.get_static_value(p.obj) for p in d.parameters.values())) for d in found
    } == {0: ("Normal", 0, 3), 1: ("Normal", 0, 1)}
    z = np.linspace(-2, 2, 9, dtype=np.float32)
    for v in (-300.0, 0.5, 300.0):
        assert float(new.log_prob(v, z)) == pytest.approx(
            float(tfd.Normal(0.0, 3.0).log_prob(v) + total(tfd.Normal(0.0, 1.0).log_prob(z))), rel=1e-6
        )


def test_float32_stays_accurate_at_a_tiny_scale():
    def old(mu, tau, theta):
        return tfd.HalfNormal(1.0).log_prob(tau) + total(tfd.Normal(mu, tau).log_prob(theta) - theta)

    z = np.float32([0.3, -1.5])
    state = [tf.constant(5.0), tf.constant(1e-9), tf.constant(z)]
    value = 0.5 * np.log(2 / np.pi) - np.log(2 * np.pi) - 0.5 * np.sum(z**2) - 10
    expected = [np.array(number) for number in (value, -2.0, 1.2, -z)]
    assert_all_close(value_and_gradients(noncenter(old, *state).log_prob, state), expected, 1e-6)


def test_a_negative_scale_is_still_no_part_of_the_posterior():
    def old(family):
        return lambda tau, x: STANDARD.log_prob(tau) + family(ZERO, tau).log_prob(x)

    assert np.isnan(old(tfd.Normal)(-ONE, ONE))
    assert np.isnan(noncenter(old(tfd.Normal), ONE, ONE).log_prob(-ONE, ONE))
    student = old(lambda loc, scale: tfd.StudentT(3, loc, scale))
    by_hand = lambda tau, z: ([tau, tau * z], tf.math.log(abs(tau)))  # noqa: E731
    assert_exact(student, noncenter(student, ONE, ONE), [-x for x in state_of((), ())], by_hand)


# What is left alone


def normal(mu, tau, theta):
    return tfd.Normal(mu, tau).log_prob(theta)


def mixture(mu, tau, theta):
    parts = tfd.Normal(tf.stack([mu, -mu]), tau)
    return total(tfd.MixtureSameFamily(tfd.Categorical(np.zeros(2)), parts).log_prob(theta))


@pytest.mark.parametrize(
    ("prior", "reason"),
    [
        (lambda *a: 0.5 * total(normal(*a)), "weight 0.5"),
        (lambda *a: -total(normal(*a)), "weight -1"),
        (lambda *a: total((lp := normal(*a)) + lp), "weight 2"),
        (lambda *a: tf.reduce_mean(normal(*a)), "weight 0.333"),
        (lambda *a: total(normal(*a) + np.zeros((5, 1))), "weight 5"),
        (lambda *a: total(normal(*a)) + total(normal(*a)), "2 densities"),
        (lambda *a: total(normal(*a) * np.float64([1, 0, 1])), "not simply added"),
        (lambda *a: total(tf.where([True, False, True], normal(*a), 0)), "not simply added"),
        (lambda *a: total(normal(*a)[1:]), "not simply added"),
        (lambda *a: total(normal(*a)) * a[1], "not simply added"),
        (lambda *a: tf.reduce_logsumexp(normal(*a)), "not simply added"),
        (lambda *a: total((lp := normal(*a)) + tf.exp(lp)), "not simply added"),
        (mixture, r"\[3\] is broadcast to \[3, 2\]"),
        (lambda m, t, x: total(normal(m + np.zeros((2, 1)), t, x)), r"\[3\] is broadcast to \[2, 3\]"),
        (lambda m, t, x: total(normal(m, t * np.ones((2, 1)), x)), r"\[3\] is broadcast to \[2, 3\]"),
        (lambda m, t, x: total(normal(tf.roll(x, 1, 0), t, x)), r"in turn \(theta -> theta\)"),
        (lambda m, t, x: total(normal(m + tf.random.uniform([], 0, 0, tf.float64), t, x)), "random"),
        (lambda m, t, x: total(normal(tf.boolean_mask([m], [m > 0]), t, x)), "not known until it runs"),
    ],
)
def test_an_argument_whose_jacobian_would_not_cancel_is_left_alone(prior, reason):
    old, state = with_prior(prior), schools_state()
    with pytest.warns(UserWarning, match=f"'theta': .*{reason}"):
        new = noncenter(old, *state)
    assert new.changed == []
    assert_exact(old, new, state, lambda *state: (state, 0))


@pytest.mark.parametrize(
    ("prior", "reason"),
    [
        (lambda m, t, x: tfd.LogNormal(m, t).log_prob(x), "LogNormal is not a location-scale family"),
        (lambda m, t, x: normal(ZERO, ONE, x), "depend on no other argument"),
        (lambda m, t, x: normal(m, t, x[:2]), "no known density"),
        (lambda m, t, x: normal(m * np.arange(3.0), t, x[::-1]), "no known density"),
        (lambda m, t, x: normal(m, t, tf.broadcast_to(x, [2, 3])), "no known density"),
        (lambda m, t, x: normal(x, t, m * np.ones(3)), "no known density"),
    ],
)
def test_it_says_so_when_nothing_qualifies(prior, reason):
    with pytest.warns(UserWarning, match="No argument qualifies"):
        new = noncenter(with_prior(lambda *a: total(prior(*a))), *schools_state())
    assert new.changed == []
    assert reason in new.skipped[2]


def cyclic(a, b, c):
    return normal(b / 2, ONE, a) + normal(a / 2, ONE, b) + normal(a, tf.exp(b), c)


def test_arguments_on_a_cycle_stay_and_the_others_change():
    state = state_of((), (), ())
    with pytest.warns(UserWarning, match="Left centred: 'a': its parameters depend on it in turn"):
        new = noncenter(cyclic, *state)
    assert new.changed == [2]
    assert_exact(cyclic, new, state, lambda a, b, z: ([a, b, a + tf.exp(b) * z], b))


def test_the_user_chooses_the_arguments_by_name_or_position():
    state = state_of((), (), ())
    new = noncenter(cyclic, *state, arguments=["a"])
    assert (new.changed, new.skipped[2], repr(new)) == ([0], "it was not chosen", "NonCentered(a)")
    assert_exact(cyclic, new, state, lambda z, b, c: ([b / 2 + z, b, c], 0))
    assert noncenter(cyclic, *state, arguments=[-1, 1]).changed == [1, 2]
    with pytest.raises(TargetError, match="Cannot non-centre 'a': its parameters depend"):
        noncenter(cyclic, *state, arguments=[0, 1])
    for unknown in ("d", 3):
        with pytest.raises(TargetError, match=r"no argument .*It has a, b, c"):
            noncenter(cyclic, *state, arguments=[unknown])


# Leading dimensions


@pytest.mark.parametrize("example", [(), (4,)])
def test_states_may_have_any_leading_dimensions(example):
    new = noncenter(schools, *schools_state(*example))
    for lead in [(), (3,), (5, 4), (2, 1, 3)]:
        assert_exact(schools, new, schools_state(*lead), schools_by_hand)


def test_a_model_written_for_one_state_works_on_as_many_chains_as_it_has_groups():
    new = noncenter(with_prior(lambda *a: total(normal(*a))), *schools_state())
    assert_exact(schools, new, schools_state(3), schools_by_hand)


def test_leading_dimensions_broadcast():
    new, (mu, log_tau, z) = noncenter(schools, *schools_state()), state_of((), (2, 1), (5, 3))
    assert_all_close(new.to_original(mu, log_tau, z), schools_by_hand(mu, log_tau, z)[0])


@pytest.mark.parametrize("example", [[], [4], [None]])
def test_the_number_of_chains_may_be_unknown(example):
    def specs(*lead):
        return [tf.TensorSpec([*lead, *event], tf.float64) for event in ([], [], [3])]

    new, state = noncenter(schools, *specs(*example)), schools_state(5)
    function = tf.function(new.log_prob, input_signature=specs(None))
    original, jacobian = schools_by_hand(*state)
    assert_all_close([function(*state)], [schools(*original) + jacobian])


def test_data_that_differs_by_chain_stays_with_its_chain():
    def old(mu, x):
        return STANDARD.log_prob(mu) + normal(mu, np.float64([1, 2, 3]), x)

    new, (mu, z) = noncenter(old, *state_of(3, 3)), state_of((5, 3), (5, 3))
    assert_all_close(new.to_original(mu, z), [mu, mu + z * [1, 2, 3]])
    with pytest.raises(TargetError, match="only works with the example's chains"):
        new.to_original(*state_of(5, 5))


def test_an_argument_that_all_chains_share_is_passed_through():
    def old(mu, x, index):
        return tf.reduce_sum(normal(tf.gather(mu, index, axis=-1), ONE, x), -1)

    index = tf.constant([1, 0, 1])
    new, (mu, z) = noncenter(old, *state_of((4, 2), (4, 3)), index), state_of((7, 5, 2), (7, 5, 3))
    assert_all_close(new.to_original(mu, z, index), [mu, tf.gather(mu, index, axis=-1) + z, index])


def test_a_state_that_does_not_fit_is_named():
    new, (mu, log_tau, z) = noncenter(schools, *schools_state()), schools_state()
    with pytest.raises(TargetError, match=r"3 parts \(mu, log_tau, theta\), not 1"):
        new.log_prob([mu, log_tau, z])
    with pytest.raises(TargetError, match=r"'theta' is \(2,\), which does not end in \(3,\)"):
        new.to_original(mu, log_tau, z[:2])
    with pytest.raises(TargetError, match="'mu' is float32, but its example was float64"):
        new.log_prob(tf.constant(0.0), log_tau, z)
    with pytest.raises(TargetError, match="Only its first size may be unknown"):
        noncenter(schools, mu, log_tau, tf.TensorSpec(None, tf.float64))


# With the rest of TensorFlow


@pytest.mark.parametrize("example", [(), (4,)])
def test_it_compiles_with_xla_gradients_and_all(example):
    def old(mu, log_tau, theta):
        return schools(mu, log_tau, theta) + tfd.StudentT(tf.exp(mu), ZERO, ONE).log_prob(ONE)

    state = schools_state(4)
    for model in (schools, old):
        new = noncenter(model, *schools_state(*example))
        compiled = tf.function(lambda new=new: value_and_gradients(new.log_prob, state), jit_compile=True)
        assert_all_close(compiled(), value_and_gradients(new.log_prob, state))
        assert_exact(model, new, state, schools_by_hand)


def test_variables_stay_live_and_get_gradients():
    width = tf.Variable(ONE)
    old = tf.function(with_prior(lambda mu, tau, theta: total(normal(mu, width * tau, theta))))
    new, (mu, log_tau, z) = noncenter(old, *schools_state()), schools_state()
    width.assign(2.0)
    with tf.GradientTape(persistent=True) as tape:
        tau = width * tf.exp(log_tau)
        found, expected = new.log_prob(mu, log_tau, z), old(mu, log_tau, mu + tau * z) + 3 * tf.math.log(tau)
    assert_all_close([found, tape.gradient(found, width)], [expected, tape.gradient(expected, width)])


def test_a_custom_gradient_survives_two_levels_and_extra_chains():
    @tf.custom_gradient
    def scale(x):
        y = tf.exp(x)
        return y, lambda upstream: 7 * upstream * y

    def old(a, b, c):
        return STANDARD.log_prob(a) + normal(ZERO, scale(a), b) + normal(ZERO, scale(b), c) + c

    def by_hand(a, b, c):
        b = scale(a) * b
        return [a, b, scale(b) * c], tf.math.log(scale(a) * scale(b))

    new = noncenter(old, *state_of((), (), ()))
    for lead in [(), (2,)]:
        assert_exact(old, new, state_of(lead, lead, lead), by_hand)


def test_nested_functions_are_opened_and_their_checks_and_effects_kept():
    calls = tf.Variable(0)

    @tf.function(input_signature=[tf.TensorSpec(None, tf.float64)] * 3)
    def prior(mu, tau, theta):
        calls.assign_add(1)
        return total(tfd.Normal(mu, tau, validate_args=True).log_prob(theta))

    new = noncenter(lambda mu, tau, theta: prior(mu, tau, theta), *schools_state())
    assert new.changed == [2]
    assert float(new.log_prob(ONE, ONE, Y)) == pytest.approx(float(total(STANDARD.log_prob(Y))))
    assert calls.numpy() == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="must be positive"):
        new.log_prob(ONE, -ONE, Y)


def test_mapping_a_state_does_not_compute_the_likelihood():
    new = noncenter(schools, *schools_state())
    counts = op_counts(tf.function(new.to_original).get_concrete_function(*schools_state()))
    assert (counts["Exp"], counts["SquaredDifference"]) == (1, 0)


def test_it_works_inside_a_function_whose_tensors_the_model_closes_over():
    @tf.function
    def evaluate(y, state):
        new = noncenter(lambda mu, x: normal(mu, ONE, x) + normal(x, ONE, y), *state)
        return new.log_prob(*state)

    mu, z = state = state_of((), ())
    expected = STANDARD.log_prob(z) + normal(mu + z, ONE, ONE)
    assert_all_close([evaluate(tf.constant(ONE), state)], [expected])


def test_it_works_in_a_version_1_graph(graph):
    new = noncenter(lambda a, b: tfd.StudentT(3.0, a, 2.0).log_prob(b), 0.0, 0.0)
    assert run(new.to_original(1.0, 2.0)) == [1.0, 5.0]
