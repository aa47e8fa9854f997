"""The inputs on which `verify` runs the first target. Those on which it fails are no evidence."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from metatf.errors import RunError
from metatf.running import Runner, samples, sizes
from metatf.running.arrays import Arrays
from metatf.running.base import LoadingError, Run, Start
from metatf.running.notes import Notes
from metatf.running.sandbox import StoppedError
from metatf.verification import exactness
from metatf.verification.comparison import is_inexact, wide
from metatf.verification.domain import runs_in_the_domain
from metatf.verification.pairing import Pair

_INPUTS_IN_TURN = 6
_PROBED_BYTES = 2**26
"""Each run's results are kept until the second target has run, so large ones get no probes."""
_INDEX_LIMITS = (2**16, 2**14, 2**12, 2**10, 2**8)
_MOST_THRESHOLDS = 12
_MOST_KEYS = 16
_LARGEST_EXACT = 1000
_HALVES = (0.5, -0.5, 1.5, -1.5)
_MAGNITUDES = (1e-5, 1e2, 1e5, 1e12)
_FLOAT16_MAGNITUDES = (1e-2, 1e2, 2e3, 2e4)


class Kind(enum.Enum):
    RUN = "ordinary values"
    SIZE = "ordinary values in another shape"
    STATE = "ordinary values, and the variables as an earlier call left them"
    MOVED = "ordinary values, and shared variables away from their present ones"
    ROUND = "zeros and ties"
    EXACT = "flags, strings and the graph's own thresholds, where a jump is no rounding"
    RANGE = "values far from ordinary ones, where only a gross difference counts"
    TOP = "values near the largest, where any way of computing may overflow"

    @property
    def is_ordinary(self) -> bool:
        return self in (Kind.RUN, Kind.SIZE, Kind.STATE, Kind.MOVED)


@dataclasses.dataclass(frozen=True)
class Trial:
    kind: Kind
    run: Run
    magnitude: float = 1.0
    """The size of its floating-point inputs."""
    is_exact: bool = False
    """Whether neither target's arithmetic can round on these inputs."""


def main_trials(runner: Runner) -> list[Trial]:
    """A run on the given inputs, or one for each style of generated ones."""
    runs: list[Run] = []
    errors = []
    for seed, style in enumerate(samples.STYLES if runner.generated else samples.STYLES[:1]):
        feeds = runner.sample(style, seed)
        try:
            runs.append(Run.of(runner, feeds))
        except LoadingError:
            raise
        except RunError as error:
            errors.append(error)
            if runs and (mixed := _as_many_as_it_takes(runner, runs[0].feeds, feeds)):
                runs.append(mixed)
    runs = [*runs_in_the_domain(runner, runs), *runs]
    if not runs:
        hint = " Pass inputs that it accepts." if runner.generated else ""
        raise RunError(f"{errors[0]}{hint}") from errors[0]
    return [Trial(Kind.RUN, run) for run in runs]


def _as_many_as_it_takes(runner: Runner, accepted: Arrays, wanted: Arrays) -> Run | None:
    """A run with some of the `wanted` inputs. One that must be 0 or 1 then does not hold the others back."""
    names, found = list(runner.generated), None
    for name in names[:_INPUTS_IN_TURN] if len(names) > 1 else ():
        found = _attempt(runner, (found.feeds if found else accepted) | {name: wanted[name]}) or found
    return found


def _attempt(runner: Runner, feeds: Arrays, start: Start | None = None) -> Run | None:
    with contextlib.suppress(RunError):
        return Run.of(runner, feeds, start)
    return None


class Probes:
    """Further trials, at other sizes and across the range of each dtype."""

    def __init__(self, pair: Pair, runs: Sequence[Run], notes: Notes) -> None:
        self._runner, self._runs, self._first, self._notes = pair.before, runs, runs[0], notes
        self._thresholds = samples.thresholds([*pair.before.ops, *pair.after.ops])
        self._rng = np.random.default_rng(0)
        self._rounds = any(op.type in exactness.ROUNDING for op in (*pair.before.ops, *pair.after.ops))
        self._is_exact = self._rounds and all(exactness.is_exact(r.ops) for r in (pair.before, pair.after))

    def trials(self, scales_floats: bool, goes_far: bool) -> Iterator[Trial]:
        """Unless it `goes_far`, all values are of an ordinary size."""
        runner = self._runner
        results = (
            *self._first.outputs.values(),
            *self._first.updates.values(),
            *self._first.effects.values(),
        )
        is_large = sum(value.nbytes for value in results) > _PROBED_BYTES
        yield from itertools.islice(self._of_changed_variables(), 1 if is_large else None)
        if runner.generated and is_large:
            self._notes.skip(["other sizes and ranges of the inputs"], "the results are too large to keep")
            return
        floats = self._inputs(lambda dtype: dtype.is_floating)
        integers = self._inputs(lambda dtype: dtype.is_integer)
        bounded = samples.inputs_that_set_sizes(runner.ops, runner.inputs)
        reason = "they may decide a size"
        self._notes.skip((f"large values of {name}" for name in floats + integers if name in bounded), reason)
        yield from self._of_other_sizes()
        yield from self._of_round_numbers(floats + self._inputs(lambda dtype: dtype.is_complex))
        yield from self._of_flags(self._inputs(lambda dtype: dtype.is_bool))
        yield from self._of_strings(self._inputs(lambda dtype: dtype == tf.string))
        yield from self._of_thresholds(bounded)
        yield from self._of_table_keys(bounded)
        if not goes_far:
            return
        if scales_floats:
            yield from self._of_magnitudes([name for name in floats if name not in bounded])
        yield from self._of_integers([name for name in integers if name not in bounded])

    def _inputs(self, is_wanted: Callable[[tf.DType], bool]) -> list[str]:
        return [name for name, spec in self._runner.generated.items() if is_wanted(spec.dtype)]

    def _of_changed_variables(self) -> Iterator[Trial]:
        """Second calls. On a counter that is still 0, adding and assigning are the same."""
        for earlier, later in zip(self._runs, [*self._runs[1:], self._first], strict=True):
            left = earlier.updates | earlier.effects
            run = _attempt(self._runner, later.feeds, left) if left else None
            if run is not None and self._is_finite(run):
                yield Trial(Kind.STATE, run)

    def _of_other_sizes(self) -> Iterator[Trial]:
        runner, tried, accepted = self._runner, 0, 0
        for seed, shapes in enumerate(sizes.variations(runner.generated, runner.shapes, runner.ops), 10):
            tried += 1
            run = _attempt(runner, runner.sample("signed", seed, shapes))
            if run is None or not self._is_finite(run):
                run = _attempt(runner, runner.sample("unit", seed, shapes))
            if run is not None:
                accepted += 1
                yield Trial(Kind.SIZE, run)
        if tried and not accepted:
            self._notes.skip(["other sizes of the inputs"], "the first target ran on none that were tried")

    def _of_round_numbers(self, names: list[str]) -> Iterator[Trial]:
        for numbers in ([0], [0, 1, -1, 2, 0.5]) if names else ():
            values = {name: self._rng.choice(numbers, self._first.feeds[name].shape) for name in names}
            if run := self._evidence(values):
                yield Trial(Kind.ROUND, run, is_exact=self._is_exact)
        for shift in range(len(_HALVES)) if names and self._rounds else ():
            halves = np.roll(_HALVES, -shift)
            if run := self._evidence(
                {name: np.resize(halves, self._first.feeds[name].shape) for name in names}
            ):
                yield Trial(Kind.ROUND, run, is_exact=self._is_exact)
            if min(self._first.feeds[name].size for name in names) >= len(halves):
                break

    def _of_flags(self, names: list[str]) -> Iterator[Trial]:
        """Every setting of the first few boolean inputs. Any others take the same settings in turn."""
        for flags in itertools.product((False, True), repeat=min(len(names), 4)) if names else ():
            settings = zip(names, itertools.cycle(flags))
            if run := self._evidence({n: np.full(self._first.feeds[n].shape, flag) for n, flag in settings}):
                yield Trial(Kind.EXACT, run)

    def _of_strings(self, names: list[str]) -> Iterator[Trial]:
        for text in samples.ODD_STRINGS if names else ():
            if run := self._evidence({name: self._holding(name, text) for name in names}):
                yield Trial(Kind.EXACT, run)

    def _of_thresholds(self, bounded: set[str]) -> Iterator[Trial]:
        """Runs with one input at a value that either target compares something with."""
        inputs = self._runner.generated
        settings = [
            (name, value)
            for value in self._thresholds
            for name, spec in inputs.items()
            if samples.can_hold(spec.dtype, value) and not (name in bounded and _size(value) > 100)
        ]
        for name, value in settings[:_MOST_THRESHOLDS]:
            if run := self._evidence({name: self._holding(name, value)}):
                is_exact = _size(value) <= _LARGEST_EXACT or inputs[name].dtype.is_integer
                yield Trial(Kind.EXACT, run) if is_exact else Trial(Kind.RANGE, run, _size(value))

    def _of_table_keys(self, bounded: set[str]) -> Iterator[Trial]:
        """Runs on a vocabulary's own words. Generated ones would all get its default value."""
        for keys in self._runner.table_keys()[:_INPUTS_IN_TURN]:
            if keys.dtype == object:
                names = self._inputs(lambda dtype: dtype == tf.string)
            else:
                names = [name for name in self._inputs(lambda dtype: dtype.is_integer) if name not in bounded]
            chosen = self._rng.permutation(np.sort(keys, axis=None))[:_MOST_KEYS]
            for name in names[:_INPUTS_IN_TURN] if keys.size else ():
                ordinary = self._first.feeds[name]
                for start in range(0, len(chosen), max(ordinary.size, 1)):
                    if run := self._evidence({name: np.resize(np.roll(chosen, -start), ordinary.shape)}):
                        yield Trial(Kind.EXACT, run)

    def _holding(self, name: str, value: float | bytes) -> np.ndarray:
        """An input's ordinary values, with `value` in every third place."""
        values = self._first.feeds[name].copy()
        values.flat[::3] = value
        return values

    def _of_magnitudes(self, names: list[str]) -> Iterator[Trial]:
        if not names:
            return
        largest = min(self._runner.inputs[name].dtype.max for name in names)
        magnitudes = (
            _FLOAT16_MAGNITUDES if largest == tf.float16.max else (*_MAGNITUDES, float(largest) / 1e4)
        )
        for magnitude in magnitudes:
            shapes = {name: self._first.feeds[name].shape for name in names}
            positive = {name: magnitude * self._rng.uniform(0.3, 3, shape) for name, shape in shapes.items()}
            mixed = {name: value * self._rng.choice([-1, 1], value.shape) for name, value in positive.items()}
            # A few elements may all have one sign, so both are tried.
            are_few = min(value.size for value in mixed.values()) < 16
            run = self._evidence(mixed)
            other = {name: -value for name, value in mixed.items()} if run else positive
            for each in (run, self._evidence(other) if are_few or run is None else None):
                if each is not None:
                    yield Trial(Kind.TOP if magnitude > _MAGNITUDES[-1] else Kind.RANGE, each, magnitude)
        # A ratio of two inputs stays ordinary while they grow together.
        for name in names[:_INPUTS_IN_TURN] if len(names) > 1 else ():
            if run := self._evidence({name: wide(self._first.feeds[name]) * magnitudes[2]}):
                yield Trial(Kind.RANGE, run, magnitudes[2])

    def _of_integers(self, names: list[str]) -> Iterator[Trial]:
        groups = [[name] for name in names[:_INPUTS_IN_TURN]]
        for group in [*groups, names] if len(names) > 1 else groups:
            draws = {name: self._integers(name) for name in group}
            runs = [
                self._evidence(dict(zip(draws, values, strict=True)))
                for values in zip(*draws.values(), strict=True)
            ]
            if runs[0] is None and len(group) == 1:
                runs.append(self._with_indices(group[0]))
            yield from (Trial(Kind.RANGE, run) for run in runs if run is not None)

    def _integers(self, name: str) -> list[np.ndarray]:
        """The upper half of a dtype's range, each of its ends, and every order of magnitude."""
        dtype, shape = self._runner.inputs[name].dtype, self._first.feeds[name].shape
        upper = self._rng.integers(dtype.max // 2, dtype.max, shape, dtype.as_numpy_dtype)
        ends = [np.full(shape, end, dtype.as_numpy_dtype) for end in (dtype.max, dtype.min)]
        return [upper, *ends, samples.spread(dtype, shape, self._rng)]

    def _with_indices(self, name: str) -> Run | None:
        """A run on the largest indices, such as token ids, that it accepts."""
        limits = [limit for limit in _INDEX_LIMITS if limit <= self._runner.inputs[name].dtype.max]
        shape = self._first.feeds[name].shape
        runs = (self._evidence({name: self._rng.integers(limit // 4, limit, shape)}) for limit in limits)
        return next(filter(None, runs), None)

    def _evidence(self, values: Arrays) -> Run | None:
        """A run with these inputs changed, unless it fails or overflows."""
        feeds = self._first.feeds
        try:
            run = Run.of(
                self._runner, feeds | {n: np.asarray(v).astype(feeds[n].dtype) for n, v in values.items()}
            )
        except StoppedError:
            numbers = [wide(np.asarray(v)) for name, v in values.items() if feeds[name].dtype != object]
            which = "large" if any((np.abs(v) > 100).any() for v in numbers) else "some"
            self._notes.skip((f"{which} values of {name}" for name in values), "they take too long")
            return None
        except RunError:
            return None
        return run if self._is_finite(run) else None

    def _is_finite(self, run: Run) -> bool:
        return _stays_finite(run.outputs, self._first.outputs)


def moved_trial(runner: Runner, kind: Kind, first: Run, start: Start) -> Trial | None:
    """The first run again from other values of the variables, unless it fails or overflows on those."""
    run = _attempt(runner, first.feeds, start)
    is_evidence = run is not None and _stays_finite(run.outputs | run.updates, first.outputs | first.updates)
    return Trial(kind, run) if run is not None and is_evidence else None


def _stays_finite(results: Arrays, ordinary: Arrays) -> bool:
    """Whether each result that is finite on ordinary values is so here."""
    return all(
        np.isfinite(wide(value)).all() or not np.isfinite(wide(ordinary.get(name, np.zeros(())))).all()
        for name, value in results.items()
        if is_inexact(value)
    )


def _size(value: float | bytes) -> float:
    return 0 if isinstance(value, bytes) else abs(value)


def neighbours(runner: Runner, feeds: Arrays) -> Iterator[Arrays]:
    """Other inputs of the same shapes. Given ones keep their magnitudes, which may be what matters."""
    rng = np.random.default_rng(0)
    for turn, style in enumerate(("signed", "signed", "unit"), 1):
        other = {}
        for name, value in feeds.items():
            dtype = runner.inputs[name].dtype
            if dtype.is_integer and name not in runner.given:
                other[name] = samples.sample_input(name, dtype, value.shape, style, 20 + turn, runner.ops)
            elif not is_inexact(value):
                other[name] = np.roll(value, turn)
            elif name in runner.given:
                signs = (-1, rng.choice([-1, 1], value.shape), 1)[turn - 1]
                with np.errstate(over="ignore"):
                    other[name] = np.asarray(wide(value) * signs * rng.uniform(0.5, 1.5, value.shape)).astype(
                        value.dtype
                    )
            else:
                other[name] = samples.sample(dtype, value.shape, rng, style)
        yield other
