"""The states at which a transform is checked against its model, and the comparison that is made there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from metatf.errors import MetaReificationError
from metatf.probability.analysis.models import Model
from metatf.probability.analysis.replay import Evaluation

_PROBES = (0, 0.2, 0.8), (1, 0.01, 0.1), (0, 0.1, 0.9), (0, 1, 3), (0, -1, 0), (1, 0, 0)
"""The share of the examples in each state, and the range of the noise that is added to it."""
_MODERATE = 1e4


def probes(model: Model) -> Iterator[list[np.ndarray]]:
    """States to check a transform at. Most supports hold the first few, and the later ones are further out.

    An example may be a draw of a vague prior: infinite, or so extreme that only rounding would be checked.
    So the examples are used as they are only if the model is finite at no other state.
    """
    random, given = np.random.default_rng(0), []
    for spec, example in zip(model.specs, model.examples, strict=True):
        value = None if isinstance(example, tf.TensorSpec) else tf.get_static_value(example)
        value = np.ones(spec.shape) if value is None else np.resize(value, spec.shape)
        given.append(value.astype(float if spec.dtype.is_floating else spec.dtype.as_numpy_dtype))

    def near(x: np.ndarray, share: float, low: float, high: float) -> np.ndarray:
        is_at_an_end = np.isclose(x, 0, atol=1 / _MODERATE) | (x == 1)
        moderate = np.where((abs(x) < _MODERATE) & ~is_at_an_end, x, 0.5)
        return share * moderate + random.uniform(low, high, x.shape)

    states = [[near(x, *probe) if x.dtype.kind == "f" else x for x in given] for probe in _PROBES]
    yield from map(list, states)
    if all(finite_total(model, each) is None for each in states):
        yield [np.where(np.isfinite(x), x, 0.5) if x.dtype.kind == "f" else x for x in given]


def finite_probes(model: Model) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
    """The probes at which the log-probability is finite in every chain, each with that value."""
    for state in probes(model):
        if (total := finite_total(model, state)) is not None and np.all(np.isfinite(total)):
            yield state, total


def finite_total(model: Model, state: Sequence[np.ndarray]) -> np.ndarray | None:
    """The log-probability at a state, unless the state is outside the support in every chain."""
    try:
        total = Evaluation(model, state)(model.total)
    except MetaReificationError:
        return None
    return total if np.any(np.isfinite(total)) else None


def agree(found: np.ndarray, expected: np.ndarray, model: Model, slack: float = 0) -> bool:
    """Whether two log-probabilities differ by no more than the rounding of the model's constants explains."""
    is_double = all(spec.dtype != tf.float32 for spec in model.specs)
    rtol, atol = (1e-7, 1e-5) if is_double else (1e-5, 5e-3)
    kept = np.isfinite(expected)
    return found.shape == expected.shape and np.allclose(found[kept], expected[kept], rtol, atol + slack)
