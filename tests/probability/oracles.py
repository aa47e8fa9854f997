"""Integrals that owe nothing to the code under test: by quadrature, and by the normal's closed form."""

import numpy as np
import tensorflow as tf

from tests.probability.models import assert_all_close, value_and_gradients


def grid(low, high, size, count=300):
    """Gauss-Legendre points in a box of `size` dimensions, and the logs of their weights."""
    points, weights = np.polynomial.legendre.leggauss(count)
    points, weights = low + (points + 1) * (high - low) / 2, weights * (high - low) / 2
    index = np.indices([count] * size).reshape(size, -1).T
    return points[index], np.log(weights)[index].sum(-1)


def assert_matches_quadrature(old, new, h, points, log_weights, tolerance=1e-6):
    """`old(h, x)` takes any number of `x`, and `new` is its marginal over them."""

    def marginal(h):
        return tf.reduce_logsumexp(old(h, tf.constant(points)) + log_weights)

    assert new.changed == [1]
    assert_all_close(value_and_gradients(new.log_prob, [h]), value_and_gradients(marginal, [h]), tolerance)
    log_shares = old(h, tf.constant(points)) - marginal(h)
    shares = np.exp(log_shares + log_weights)
    likely = np.argsort(shares)[-200::20]
    np.testing.assert_allclose(
        new.conditional(h)[1].log_prob(points[likely]), log_shares.numpy()[likely], atol=1e-4
    )
    mean = shares @ points
    assert_moments(new.recover(tf.fill([4000], h), seed=1)[1], mean, np.sqrt(shares @ (points - mean) ** 2))


def assert_moments(draws, mean, deviation):
    errors = (np.mean(draws, 0) - mean) / deviation * np.sqrt(len(draws))
    assert np.all(abs(errors) < 4.5), errors
    np.testing.assert_allclose(np.std(draws, 0), deviation, rtol=0.12)


def gaussian_integral(old, rest, shapes):
    """The log-integral of `old(*rest, *x)`, which is quadratic in `x`, and `x`'s mean and covariance."""
    sizes = [int(np.prod(shape)) for shape in shapes]
    basis = np.eye(sum(sizes))

    def at(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = old(*rest, *map(tf.reshape, tf.split(x, sizes), shapes))
        return value, tape.gradient(value, x)

    value, slope = at(tf.constant(0 * basis[0]))
    precision = tf.stack([slope - at(tf.constant(row))[1] for row in basis])
    covariance = tf.linalg.inv(precision)
    mean = tf.linalg.matvec(covariance, slope)
    volume = 0.5 * (len(basis) * np.log(2 * np.pi) - tf.linalg.logdet(precision))
    return value + 0.5 * tf.tensordot(slope, mean, 1) + volume, mean, covariance


def assert_matches_closed_form(old, new, h, shapes):
    """`old(h, *x)` is for one state, and `new` is its marginal over all of `x`."""
    assert new.changed == list(range(1, 1 + len(shapes)))
    value, mean, covariance = gaussian_integral(old, [h], shapes)
    slope = (
        gaussian_integral(old, [h + 1e-4], shapes)[0] - gaussian_integral(old, [h - 1e-4], shapes)[0]
    ) / 2e-4
    assert_all_close(value_and_gradients(new.log_prob, [h]), [value, slope], 1e-6)
    draws = np.concatenate(
        [np.reshape(x, [4000, -1]) for x in new.recover(tf.fill([4000], h), seed=1)[1:]], 1
    )
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean.numpy()).T).T
    assert_moments(white, 0.0, 1.0)
    np.testing.assert_allclose(np.cov(white.T), np.eye(len(mean)), atol=0.1)
    return mean.numpy(), covariance.numpy()
