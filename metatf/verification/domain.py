"""Looks for inputs on which a target is defined, where ordinary ones give `nan` or an error."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from metatf.errors import RunError
from metatf.meta.terms.dtypes import constant_value
from metatf.running import Runner
from metatf.running.arrays import Arrays
from metatf.running.base import Run
from metatf.verification.comparison import is_inexact, wide

_MOST_CONSTANTS, _MOST_INPUTS, _MOST_ATTEMPTS, _MOST_RUNS = 8, 3, 80, 3
_FAR = (1e2, 1e5)
_SELECTIONS = ("NonMaxSuppression", "DynamicPartition")


def runs_in_the_domain(runner: Runner, runs: Sequence[Run]) -> list[Run]:
    """Further runs, each of which gives a finite value in some place where `runs` gave none."""
    undefined = _undefined(runs)
    found: list[Run] = []
    for feeds in itertools.islice(_attempts(runner), _MOST_ATTEMPTS):
        if (runs or found) and (not undefined or len(found) == _MOST_RUNS):
            break
        with contextlib.suppress(RunError):
            run = Run.of(runner, feeds)
            left = _undefined([*runs, *found, run])
            if left < undefined or not (runs or found):
                found.append(run)
                undefined = left
    return found


def never_finite(results: Sequence[Arrays]) -> list[str]:
    """The names of the results that have no finite element in any run."""
    names = dict.fromkeys(name for run in results for name, v in run.items() if is_inexact(v) and v.size)
    return [
        name
        for name in names
        if not any(np.isfinite(wide(run[name])).any() for run in results if name in run)
    ]


def never_filled(runner: Runner, results: Sequence[Arrays]) -> list[str]:
    """The names of the results that are empty in every run, if values decide what a result holds."""
    if not any(op.type == "Where" or op.type.startswith(_SELECTIONS) for op in runner.ops):
        return []
    return [name for name in results[0] if not any(run[name].size for run in results if name in run)]


def _undefined(runs: Sequence[Run]) -> int:
    """How many elements are `nan` in every run, or belong to a result that is never finite."""
    results = [run.outputs | run.updates | run.effects for run in runs]
    count, never = 0, never_finite(results)
    for name, first in results[0].items() if results else ():
        if name in never:
            count += first.size + 1
        elif is_inexact(first) and np.isnan(first).any():
            alike = [run[name] for run in results if name in run and run[name].shape == first.shape]
            count += int(np.isnan(alike).all(axis=0).sum())
    return count


def _attempts(runner: Runner) -> Iterator[Arrays]:
    """Positive definite matrices; then values from each stretch between the graph's own constants."""
    names = [name for name, spec in runner.generated.items() if spec.dtype.is_floating]
    if not names:
        return
    unit, rng = runner.feeds, np.random.default_rng(0)

    def holding(values: Arrays) -> Arrays:
        with np.errstate(over="ignore"):
            return unit | {name: np.asarray(value).astype(unit[name].dtype) for name, value in values.items()}

    squares = {n: wide(unit[n]) for n in names if unit[n].ndim > 1 and unit[n].shape[-1] == unit[n].shape[-2]}
    if squares:
        yield holding({n: m @ np.swapaxes(m, -1, -2) + np.eye(m.shape[-1]) for n, m in squares.items()})
    for group in [names, *([name] for name in names[:_MOST_INPUTS] if len(names) > 1)]:
        for low, high in itertools.pairwise(_landmarks(runner)):
            yield holding({n: low + (high - low) * rng.uniform(0.1, 0.9, unit[n].shape) for n in group})


def _landmarks(runner: Runner) -> list[float]:
    tensors = [op.outputs[0] for op in runner.ops if op.type == "Const" and op.outputs[0].dtype.is_floating]
    values = (constant_value(t) for t in tensors if t.shape.dims is not None and np.prod(t.shape.dims) <= 4)
    sizes = [abs(float(number)) for value in values if value is not None for number in value.flat]
    own = [size for size in dict.fromkeys(sizes) if np.isfinite(size)][:_MOST_CONSTANTS]
    marks = {0.0, 1.0, *_FAR, *own, 2 * max(own, default=1.0)}
    return sorted(marks | {-mark for mark in marks})
