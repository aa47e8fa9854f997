"""`conjugateo`: the table of conjugate pairs, as a relation."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf
from kanren import Relation, fact

from metatf.probability.families import HALF_LOG_TAU
from metatf.probability.runtime import tfd
from metatf.probability.vectors import flat, sum_by, take

conjugateo = Relation("conjugateo")
"""`conjugateo(prior, likelihood, marginal, posterior)`. Add a pair with `kanren.fact(conjugateo, ...)`.

- `prior` is the name of a family. Call its value `v`.
- `likelihood` is `(family, parameter, power)`: that parameter is `v ** power`, times a factor if `v > 0`.
- `marginal(prior, data)` is the log-probability of the `Observations` that go with each `v`.
- `posterior(prior, data)` is the distribution of each `v` given them.

Those two get the prior as a TFP distribution in double precision, which broadcasts against `data.sum(...)`.
"""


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
"""From a likelihood's operands to what each row adds to each parameter of the prior, and to the density."""

log, lgamma = tf.math.log, tf.math.lgamma


def _add_pair(
    prior: str,
    likelihood: tuple[str, str, float],
    names: tuple[str, ...],
    log_ratio: Callable[..., tf.Tensor],
    statistics: Statistics,
) -> None:
    """Add a pair in which the observations are added to the prior's parameters, which are `names`.

    `log_ratio(*parameters, *added)` is the log of the posterior's normalizer over the prior's.
    """

    def posterior(before: tfd.Distribution, data: Observations) -> tfd.Distribution:
        *added, _ = statistics(data.value, **data.parameters)
        sums = zip(names, map(data.sum, added), strict=True)
        return type(before)(**{name: getattr(before, name) + total for name, total in sums})

    def marginal(before: tfd.Distribution, data: Observations) -> tf.Tensor:
        *added, constant = map(data.sum, statistics(data.value, **data.parameters))
        return log_ratio(*(getattr(before, name) for name in names), *added) + constant

    fact(conjugateo, prior, likelihood, marginal, posterior)


def _log_rising(x: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """`lgamma(x + count) - lgamma(x)` for a positive `x`, by Stirling's series at `x + 8`.

    The plain difference is all rounding where `x` is huge, and a sampler that strays there gets stuck on it.
    """
    leading = (x - 0.5) * tf.math.log1p(count / (x + 8)) + count * (log(x + count + 8) - 1)
    return leading + _stirling_remainder(x + count) - _stirling_remainder(x)


def _stirling_remainder(x: tf.Tensor) -> tf.Tensor:
    """`lgamma(x) - (x - 0.5) * log(x + 8) + x`, but for a constant, to 1e-12."""
    r = 1 / (x + 8)
    r2, ends = r * r, (x * r) * ((x + 7) * r)
    series = r * (1 / 12 - r2 * (1 / 360 - r2 * (1 / 1260 - r2 * (1 / 1680 - r2 / 1188))))
    # The product of `(x + i) * r` for `i` from 0 to 7, in pairs from both ends.
    return series - log(ends * (ends + 6 * r2) * (ends + 10 * r2) * (ends + 12 * r2))


def _beta_ratio(a: tf.Tensor, b: tf.Tensor, successes: tf.Tensor, failures: tf.Tensor) -> tf.Tensor:
    return _log_rising(a, successes) + _log_rising(b, failures) - _log_rising(a + b, successes + failures)


def _gamma_ratio(a: tf.Tensor, rate: tf.Tensor, count: tf.Tensor, exposure: tf.Tensor) -> tf.Tensor:
    return _log_rising(a, count) - a * tf.math.log1p(exposure / rate) - count * log(rate + exposure)


def _dirichlet_ratio(a: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    whole = _log_rising(tf.reduce_sum(a, -1), tf.reduce_sum(counts, -1))
    return tf.reduce_sum(_log_rising(a, counts), -1) - whole


def _outside(is_outside: tf.Tensor, log_prob: float) -> tf.Tensor:
    """`log_prob` outside a density's support, and 0 inside. It may be all that keeps a sampler inside."""
    return tf.where(is_outside, tf.constant(log_prob, tf.float64), 0)


def _trials(successes: tf.Tensor, failures: tf.Tensor, free_failures: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """The statistics of successes and `free_failures` in any order. An impossible row adds no trials."""
    orders = lgamma(successes + free_failures + 1) - lgamma(successes + 1) - lgamma(free_failures + 1)
    is_impossible = orders == -math.inf
    return *(tf.where(is_impossible, tf.zeros_like(n), n) for n in (successes, failures)), orders


def _categorical(y: tf.Tensor, probs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    labels, count = tf.cast(y, tf.int32), probs.shape[-1]
    return tf.one_hot(labels, count, dtype=tf.float64), _outside((labels < 0) | (labels >= count), math.nan)


def _multinomial(y: tf.Tensor, total_count: tf.Tensor, probs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return y, lgamma(total_count + 1) - tf.reduce_sum(lgamma(y + 1), -1)


def _normal_precision(y: tf.Tensor, loc: tf.Tensor, scale: tf.Tensor) -> tuple[tf.Tensor, ...]:
    return 0.5, 0.5 * tf.square((y - loc) / scale), -log(scale) - HALF_LOG_TAU


def _log_normal_precision(y: tf.Tensor, loc: tf.Tensor, scale: tf.Tensor) -> tuple[tf.Tensor, ...]:
    logs = log(tf.where(y == 0, tf.ones_like(y), y))
    shape, rate, constant = _normal_precision(logs, loc, scale)
    return shape, rate, constant - logs + _outside(y == 0, -math.inf)


def _poisson(y: tf.Tensor, rate: tf.Tensor) -> tuple[tf.Tensor, ...]:
    count = tf.maximum(y, 0)
    outside = _outside(y < 0, -math.inf) + _outside(rate < 0, math.nan)
    return count, rate, tf.math.xlogy(count, rate) - lgamma(count + 1) + outside


def _gamma(y: tf.Tensor, concentration: tf.Tensor, rate: tf.Tensor) -> tuple[tf.Tensor, ...]:
    constant = concentration * log(rate) + tf.math.xlogy(concentration - 1, y) - lgamma(concentration)
    return concentration, rate * y, constant


_OF_A_CHANCE: dict[str, Statistics] = {
    "Bernoulli": lambda y, probs: (y, 1 - y, 0.0),
    "Binomial": lambda y, total_count, probs: _trials(y, total_count - y, total_count - y),
    "NegativeBinomial": lambda y, total_count, probs: _trials(y, total_count, total_count - 1),
}
"""Each row is `v ** successes * (1 - v) ** failures * exp(constant)`."""

_OF_A_RATE: dict[tuple[str, str, float], Statistics] = {
    ("Poisson", "rate", 1): _poisson,
    ("Exponential", "rate", 1): lambda y, rate: (1.0, rate * y, log(rate)),
    ("Gamma", "rate", 1): _gamma,
    ("Normal", "scale", -0.5): _normal_precision,
    ("LogNormal", "scale", -0.5): _log_normal_precision,
}
"""Each row is `v ** shape * exp(constant - rate * v)`."""


def _normal_posterior(prior: tfd.Distribution, data: Observations) -> tfd.Distribution:
    weights = data.parameters["scale"] ** -2
    precision = prior.scale**-2 + data.sum(weights)
    mean = (prior.loc * prior.scale**-2 + data.sum(weights * data.value)) / precision
    return tfd.Normal(mean, tf.math.rsqrt(precision))


def _normal_marginal(prior: tfd.Distribution, data: Observations) -> tf.Tensor:
    posterior = _normal_posterior(prior, data)
    fit = tfd.Normal(take(flat(posterior.loc), data.groups), data.parameters["scale"])
    joint = prior.log_prob(posterior.loc) + data.sum(fit.log_prob(data.value))
    return joint - posterior.log_prob(posterior.loc)


def _add_pairs() -> None:
    # Where all the densities of an argument are normal, Gaussian elimination is used instead of this pair.
    fact(conjugateo, "Normal", ("Normal", "loc", 1), _normal_marginal, _normal_posterior)
    for family, statistics in _OF_A_CHANCE.items():
        _add_pair("Beta", (family, "probs", 1), ("concentration1", "concentration0"), _beta_ratio, statistics)
    for (family, parameter, power), statistics in _OF_A_RATE.items():
        for prior, sign, name in (("Gamma", 1, "rate"), ("InverseGamma", -1, "scale")):
            likelihood = family, parameter, sign * power
            _add_pair(prior, likelihood, ("concentration", name), _gamma_ratio, statistics)
    for family, statistics in (("Categorical", _categorical), ("Multinomial", _multinomial)):
        _add_pair("Dirichlet", (family, "probs", 1), ("concentration",), _dirichlet_ratio, statistics)


_add_pairs()
