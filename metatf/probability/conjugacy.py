"""`conjugateo`: the table of conjugate pairs, as a relation."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf
from kanren import Relation, fact

from metatf.probability.runtime import tfp
from metatf.probability.vectors import flat, sum_by, take

if TYPE_CHECKING:
    from tensorflow_probability.python.distributions import Distribution

conjugateo = Relation("conjugateo")
"""`conjugateo(prior, likelihood, marginal, posterior)`. Add a pair with `kanren.fact(conjugateo, ...)`.

- `prior` is the name of a family. Call its value `v`.
- `likelihood` is `(family, parameter, power)`: that parameter is `v ** power`, times a factor if `v > 0`.
- `marginal(prior, data)` is the log-probability of the `Observations` that go with each `v`.
- `posterior(prior, data)` is the distribution of each `v` given them.

Those two get the prior as a TFP distribution in double precision, which broadcasts against `data.sum(...)`.
"""

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


@dataclasses.dataclass(frozen=True, eq=False)
class Observations:
    """The observations of a likelihood, one to a row."""

    value: tf.Tensor
    parameters: Mapping[str, tf.Tensor]
    """The likelihood's parameters. For the one that holds the prior's value: its factor, or exposure."""
    groups: np.ndarray
    """Which element of the prior each row goes with, as a flat index into `shape`."""
    shape: tuple[int, ...]

    def sum(self, rows: tf.Tensor | float) -> tf.Tensor:
        """The sum over the rows of each element of the prior."""
        rows = tf.convert_to_tensor(rows, tf.float64)
        rows = rows if rows.shape.rank else tf.fill([len(self.groups)], rows)
        return tf.reshape(sum_by(rows, self.groups, math.prod(self.shape)), [*self.shape, *rows.shape[1:]])


Statistics = Callable[..., tuple[tf.Tensor | float, ...]]
"""From a likelihood's value and parameters to what each row adds to the prior's, and its own constant."""

log, lgamma = tf.math.log, tf.math.lgamma


def _add_pair(
    prior: str,
    likelihood: tuple[str, str, float],
    names: tuple[str, ...],
    log_normalizer: Callable[..., tf.Tensor],
    statistics: Statistics,
) -> None:
    """Add a pair in which the observations are added to the prior's parameters, which are `names`."""

    def posterior(before: Distribution, data: Observations) -> Distribution:
        *added, _ = statistics(data.value, **data.parameters)
        return type(before)(
            **{n: getattr(before, n) + data.sum(a) for n, a in zip(names, added, strict=True)}
        )

    def marginal(before: Distribution, data: Observations) -> tf.Tensor:
        old, new = (
            log_normalizer(*(getattr(d, n) for n in names)) for d in (before, posterior(before, data))
        )
        return new - old + data.sum(statistics(data.value, **data.parameters)[-1])

    fact(conjugateo, prior, likelihood, marginal, posterior)


def _log_gamma(x: tf.Tensor) -> tf.Tensor:
    """`lgamma` of a positive number to 1e-12, by Stirling's series at `x + 8`.

    XLA's own also reflects negative numbers, and that more than doubles the time of a model's gradient.
    """
    z, ends = x + 8, x * (x + 7)
    rising = ends * (ends + 6) * (ends + 10) * (ends + 12)  # x * (x + 1) * ... * (x + 7)
    inverse = 1 / z
    square = inverse * inverse
    series = inverse * (
        1 / 12 - square * (1 / 360 - square * (1 / 1260 - square * (1 / 1680 - square / 1188)))
    )
    return (z - 0.5) * log(z) - z + HALF_LOG_TAU + series - log(rising)


def _log_beta(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return _log_gamma(a) + _log_gamma(b) - _log_gamma(a + b)


def _gamma_normalizer(concentration: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    return _log_gamma(concentration) - concentration * log(rate)


def _dirichlet_normalizer(concentration: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(_log_gamma(concentration), -1) - _log_gamma(tf.reduce_sum(concentration, -1))


def _log_choices(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return lgamma(a + b + 1) - lgamma(a + 1) - lgamma(b + 1)


def _categorical(y: tf.Tensor, probs: tf.Tensor) -> tuple[tf.Tensor, float]:
    return tf.one_hot(tf.cast(y, tf.int32), probs.shape[-1], dtype=tf.float64), 0.0


def _multinomial(y: tf.Tensor, total_count: tf.Tensor, probs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return y, lgamma(total_count + 1) - tf.reduce_sum(lgamma(y + 1), -1)


def _spread(y: tf.Tensor, loc: tf.Tensor, scale: tf.Tensor) -> tuple[float, tf.Tensor, tf.Tensor]:
    return 0.5, 0.5 * tf.square((y - loc) / scale), -log(scale) - HALF_LOG_TAU


def _spread_of_logs(y: tf.Tensor, loc: tf.Tensor, scale: tf.Tensor) -> tuple[float, tf.Tensor, tf.Tensor]:
    shape, rate, constant = _spread(log(y), loc, scale)
    return shape, rate, constant - log(y)


def _gamma(y: tf.Tensor, concentration: tf.Tensor, rate: tf.Tensor) -> tuple[tf.Tensor, ...]:
    constant = concentration * log(rate) + tf.math.xlogy(concentration - 1, y) - lgamma(concentration)
    return concentration, rate * y, constant


_OF_A_CHANCE: dict[str, Statistics] = {
    "Bernoulli": lambda y, probs: (y, 1 - y, 0.0),
    "Binomial": lambda y, total_count, probs: (y, total_count - y, _log_choices(y, total_count - y)),
    "NegativeBinomial": lambda y, total_count, probs: (y, total_count, _log_choices(y, total_count - 1)),
}
"""Each row is `v ** successes * (1 - v) ** failures * exp(constant)`."""

_OF_A_RATE: dict[tuple[str, str, float], Statistics] = {
    ("Poisson", "rate", 1): lambda y, rate: (y, rate, tf.math.xlogy(y, rate) - lgamma(y + 1)),
    ("Exponential", "rate", 1): lambda y, rate: (1.0, rate * y, log(rate)),
    ("Gamma", "rate", 1): _gamma,
    ("Normal", "scale", -0.5): _spread,
    ("LogNormal", "scale", -0.5): _spread_of_logs,
}
"""Each row is `v ** shape * exp(constant - rate * v)`."""


def _normal_posterior(prior: Distribution, data: Observations) -> Distribution:
    weights = data.parameters["scale"] ** -2
    precision = prior.scale**-2 + data.sum(weights)
    mean = (prior.loc * prior.scale**-2 + data.sum(weights * data.value)) / precision
    return tfp().distributions.Normal(mean, tf.math.rsqrt(precision))


def _normal_marginal(prior: Distribution, data: Observations) -> tf.Tensor:
    posterior = _normal_posterior(prior, data)
    fit = tfp().distributions.Normal(take(flat(posterior.loc), data.groups), data.parameters["scale"])
    return (
        prior.log_prob(posterior.loc) + data.sum(fit.log_prob(data.value)) - posterior.log_prob(posterior.loc)
    )


def _add_pairs() -> None:
    # Where all the densities of an argument are normal, `gaussian` takes over, and allows any affine map.
    fact(conjugateo, "Normal", ("Normal", "loc", 1), _normal_marginal, _normal_posterior)
    for family, statistics in _OF_A_CHANCE.items():
        _add_pair("Beta", (family, "probs", 1), ("concentration1", "concentration0"), _log_beta, statistics)
    for (family, parameter, power), statistics in _OF_A_RATE.items():
        for prior, sign, name in (("Gamma", 1, "rate"), ("InverseGamma", -1, "scale")):
            likelihood = family, parameter, sign * power
            _add_pair(prior, likelihood, ("concentration", name), _gamma_normalizer, statistics)
    for family, statistics in (("Categorical", _categorical), ("Multinomial", _multinomial)):
        _add_pair("Dirichlet", (family, "probs", 1), ("concentration",), _dirichlet_normalizer, statistics)


_add_pairs()
