"""`InputGenerator`: the inputs on which `verify`, `check_rule` and `optimize` compare two programs.

It runs the first program on each set of inputs. A set on which that fails is no evidence, and is dropped.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from metatf.errors import RunError, RunLimitError, SetupError
from metatf.meta.terms import Op, Tensor, constant_value, postorder
from metatf.ops.examples import Shape
from metatf.ops.families import Elementwise, Factorization
from metatf.running import Arrays, Run, Style
from metatf.verification import values
from metatf.verification.comparison import is_finite, is_inexact, never_finite, wide
from metatf.verification.pairing import Pair
from metatf.verification.standards import Kind, Standard, Trial

_MOST_INPUTS, _MOST_THRESHOLDS, _MOST_KEYS = 6, 12, 16
_MOST_DOMAIN_ATTEMPTS, _MOST_DOMAIN_RUNS = 80, 3
_MOST_RESULT_BYTES = 2**26
"""Each run's results are kept until the second program has run, so large ones get no probes."""
_MOST_ELEMENTS, _SMALL_ELEMENTS = 2**19, 100
_INDEX_LIMITS = (2**16, 2**14, 2**12, 2**10, 2**8)
_HALVES = (0.5, -0.5, 1.5, -1.5)
_MAGNITUDES = (1e-5, 1e2, 1e5, 1e12)
_FLOAT16_MAGNITUDES = (1e-2, 1e2, 2e3, 2e4)

_TAKE_THRESHOLDS = Elementwise.where(compares=True) | Elementwise.where(clips=True)
_ROUND = Elementwise.where(rounds=True)
_NEED_SQUARES = Factorization.where(needs_square=True)


class InputGenerator:
    """Varies the inputs that are in `shapes`. Call `runs` first. The pair's notes say what it left out."""

    def __init__(self, pair: Pair, standard: Standard, shapes: Mapping[str, Shape], seed: int) -> None:
        self._runner, self._notes, self._standard = pair.before, pair.notes, standard
        self._shapes, self._rng = dict(shapes), np.random.default_rng(seed)
        self._dtypes = {name: self._runner.inputs[name].dtype for name in shapes}
        self._both_ops = [*pair.before.ops, *pair.after.ops]
        self._thresholds = thresholds(self._both_ops)
        squares = [op.flat[0] for op in self._runner.ops if op.type in _NEED_SQUARES]
        self._factorized = {op.name for op in postorder(squares) if standard.is_for_rules}
        """The inputs that get only well-conditioned matrices. A model's may be data, and need all values."""
        self._runs: list[Run] = []
        self._seeds = itertools.count(1000 * seed)

    def runs(self) -> list[Trial]:
        """A run on the given inputs, and one in each ordinary style. It raises if none succeeds."""
        runner, errors = self._runner, []
        has_given_run = not self._shapes or not runner.given.keys().isdisjoint(self._shapes)
        styled = [self._ordinary(style, self._shapes) for style in self._standard.run_styles if self._shapes]
        for feeds in [runner.feeds, *styled] if has_given_run else styled:
            try:
                self._runs.append(runner.run(feeds))
            except SetupError:
                raise
            except RunError as error:
                errors.append(error)
                self._runs += self._one_input_at_a_time(feeds)
        self._runs[:0] = self._runs_in_the_domain()
        if not self._runs:
            hint = " Pass inputs that it accepts." if runner.generated else ""
            raise RunError(f"{errors[0]}{hint}") from errors[0]
        return [Trial(Kind.RUN, run) for run in self._runs]

    def probes(self, goes_far: bool = True, resizes: bool = True) -> Iterator[Trial]:
        """Further trials, where programs tend to differ. Unless it `goes_far`, values stay moderate."""
        is_large = sum(value.nbytes for value in self._runs[0].results.values()) > _MOST_RESULT_BYTES
        yield from itertools.islice(self._second_calls(), 1 if is_large else None)
        if self._shapes and is_large:
            self._notes.skip(["other sizes and ranges of the inputs"], "the results are too large to keep")
            return
        yield from self._other_sizes() if resizes else ()
        yield from self._ties()
        yield from self._flags()
        yield from self._special_values()
        yield from self._table_keys()
        if self._standard.is_for_rules:
            yield from self._promised_range()
        elif goes_far:
            yield from self._magnitudes()
            yield from self._large_integers()

    def probe(
        self, kind: Kind, changes: Mapping[str, object], magnitude: float = 1.0, overrides: Mapping = {}
    ) -> list[Trial]:
        """The first run with some inputs or variables changed; nothing if that fails or a model overflows."""
        first = self._runs[0]
        with np.errstate(over="ignore"):
            feeds = {name: np.asarray(v).astype(first.feeds[name].dtype) for name, v in changes.items()}
        try:
            run = self._runner.run(first.feeds | feeds, overrides)
        except RunError as error:
            if isinstance(error, RunLimitError):
                is_large = any(v.dtype != object and (np.abs(wide(v)) > 100).any() for v in feeds.values())
                names = [f"{'large' if is_large else 'some'} values of {name}" for name in feeds]
                self._notes.skip(names, "they take too long")
            return []
        results, usual = run.results if overrides else run.outputs, first.results
        overflows = any(not is_finite(v) and is_finite(usual.get(n, np.zeros(0))) for n, v in results.items())
        return [] if overflows and not self._standard.is_for_rules else [Trial(kind, run, magnitude)]

    def _attempt(self, feeds: Arrays) -> list[Run]:
        with contextlib.suppress(RunError):
            return [self._runner.run(feeds)]
        return []

    def _inputs(self, is_wanted: Callable[[tf.DType], bool], may_be_large: bool = False) -> list[str]:
        """The varied inputs of some dtypes. With `may_be_large`, only those that set no size."""
        names = [name for name, dtype in self._dtypes.items() if is_wanted(dtype)]
        small = [name for name in names if may_be_large and name in self._runner.size_inputs]
        self._notes.skip((f"large values of {name}" for name in small), "they may decide a size")
        return [name for name in names if name not in small]

    def _ordinary(self, style: str, shapes: dict[str, Shape]) -> Arrays:
        ranges = values.ordinary(style, self._dtypes.values())
        return self._runner.sample(ranges, next(self._seeds), shapes) | self._matrices(style, shapes)

    def _matrices(self, style: str, shapes: Mapping[str, Shape], anywhere: bool = False) -> Arrays:
        """Well-conditioned values for square inputs: those that reach a factorization, or all."""
        return {
            name: values.draw_matrices(self._dtypes[name], shape, style, self._rng)
            for name, shape in shapes.items()
            if (anywhere or name in self._factorized) and len(shape) > 1 and shape[-1] == shape[-2]
            if self._dtypes[name].is_floating or self._dtypes[name].is_complex
        }

    def _one_input_at_a_time(self, wanted: Arrays) -> list[Run]:
        """Change the first run one input at a time, so that a constrained input does not block the rest."""
        found: list[Run] = []
        for name in list(self._shapes)[:_MOST_INPUTS] if self._runs and len(self._shapes) > 1 else ():
            found = self._attempt((found or self._runs)[0].feeds | {name: wanted[name]}) or found
        return found

    def _runs_in_the_domain(self) -> list[Run]:
        """Further runs, each of which gives a finite value in some place where the others gave none."""
        found: list[Run] = []
        undefined, attempts = _count_undefined(self._runs), self._domain_attempts()
        for _ in range(_MOST_DOMAIN_ATTEMPTS):
            if not undefined or len(found) == _MOST_DOMAIN_RUNS or (feeds := next(attempts, None)) is None:
                break
            runs = self._attempt(feeds)
            if (left := _count_undefined([*self._runs, *found, *runs])) < undefined:
                found, undefined = found + runs, left
        return found

    def _domain_attempts(self) -> Iterator[Arrays]:
        """Values below 1; then, for a model, positive definite matrices and values between its constants."""
        if not self._shapes:
            return
        yield (unit := self._ordinary("unit", self._shapes))
        if self._standard.is_for_rules or not (names := self._inputs(lambda dtype: dtype.is_floating)):
            return
        yield unit | self._matrices("unit", self._shapes, anywhere=True)
        own = list(dict.fromkeys(map(abs, self._constants)))[:8]
        marks = {0.0, 1.0, 1e2, 1e5, *own, 2 * max(own, default=1.0)}
        for group in [names, *([name] for name in names[:3] if len(names) > 1)]:
            for low, high in itertools.pairwise(sorted(marks | {-mark for mark in marks})):
                yield unit | self._drawn(Style((0.9 * low + 0.1 * high, 0.1 * low + 0.9 * high)), group)

    def _drawn(self, style: Style, names: Sequence[str]) -> Arrays:
        with np.errstate(over="ignore"):
            return {name: style.draw(self._dtypes[name], self._shapes[name], self._rng) for name in names}

    def _among(self, numbers: Sequence[float], names: Sequence[str]) -> Arrays:
        return {n: values.draw_among(numbers, self._dtypes[n], self._shapes[n], self._rng) for n in names}

    @functools.cached_property
    def _constants(self) -> list[float]:
        """Numbers from the first program's small constants: floating-point ones first, and scalars first."""
        tensors = [op.outputs[0] for op in self._runner.ops if op.type == "Const"]
        small = [t for t in tensors if t.dtype.is_floating or t.dtype.is_integer if _elements(t) <= 256]
        arrays = map(constant_value, sorted(small, key=lambda t: (t.dtype.is_integer, _elements(t))))
        numbers = (float(number) for array in arrays if array is not None for number in array.flat[:4])
        return list(filter(math.isfinite, dict.fromkeys(numbers)))

    def _second_calls(self) -> Iterator[Trial]:
        """Calls on the state that a first one left. On a counter of 0, adding and assigning look the same."""
        for earlier, later in zip(self._runs, [*self._runs[1:], self._runs[0]], strict=True):
            if left := earlier.updates | earlier.effects:
                yield from self.probe(Kind.STATE, later.feeds, overrides=left)

    def _other_sizes(self) -> Iterator[Trial]:
        # A rule's instance stays small, so that a counter-example does, and long sums do not overflow.
        largest = max(map(math.prod, self._shapes.values()), default=0)
        most = 3 * max(largest, _SMALL_ELEMENTS) if self._standard.is_for_rules else _MOST_ELEMENTS
        plainest, usual, _ = self._standard.run_styles
        variations, trials = list(self._runner.other_shapes(self._shapes, most)), []
        for shapes in variations:
            trials += self.probe(Kind.SIZE, self._ordinary(usual, shapes)) or [
                Trial(Kind.SIZE, run) for run in self._attempt(self._ordinary(plainest, shapes))
            ]
        if variations and not trials:
            self._notes.skip(["other sizes of the inputs"], "the first target ran on none that were tried")
        yield from trials

    def _ties(self) -> Iterator[Trial]:
        """Zeros; round numbers with the program's own constants; and halves, if either program rounds."""
        is_rule = self._standard.is_for_rules
        names = self._inputs(lambda d: d.is_floating or d.is_complex or (is_rule and d != tf.string))
        if not names:
            return
        own = [number for number in self._constants if 0.01 <= abs(number) <= 6][:4]
        pool = [*values.ROUND_NUMBERS, *own * 3, *(-number for number in own)]
        pool = [n for n in pool if 0 < n <= 2] if self._standard.values == "positive" else pool
        fewest = min(math.prod(self._shapes[name]) for name in names)
        # The elements of small inputs coincide only if they share a few numbers.
        few = [self._rng.choice(pool, 3).tolist() for _ in range(2 if fewest < 1000 else 0)]
        zeros: list[list[float]] = [[0]] if self._standard.allows(0) else []
        for numbers in *zeros, pool, *few:
            changes = self._among(numbers, names) | self._matrices("unit", self._shapes)
            yield from self.probe(Kind.TIE, changes)
        if any(op.type in _ROUND for op in self._both_ops):
            halves = list(filter(self._standard.allows, _HALVES))
            for shift in range(len(halves) if fewest < len(halves) else 1):
                changes = {name: np.resize(np.roll(halves, -shift), self._shapes[name]) for name in names}
                yield from self.probe(Kind.TIE, changes)

    def _flags(self) -> Iterator[Trial]:
        """Every setting of the first four boolean inputs. Any others take the same settings in turn."""
        names = self._inputs(lambda dtype: dtype.is_bool)
        for flags in itertools.product((False, True), repeat=min(len(names), 4)) if names else ():
            settings = zip(names, itertools.cycle(flags))
            yield from self.probe(Kind.SPECIAL, {n: np.full(self._shapes[n], flag) for n, flag in settings})

    def _special_values(self) -> Iterator[Trial]:
        """Odd strings; then one input at a time at a value that either program compares something with."""
        strings = self._inputs(lambda dtype: dtype == tf.string)
        for text in values.ODD_STRINGS if strings else ():
            yield from self.probe(Kind.SPECIAL, {name: self._containing(name, text) for name in strings})
        settings = [
            (name, value, 0 if isinstance(value, bytes) else abs(value))
            for value in self._thresholds
            for name, dtype in self._dtypes.items()
            if values.can_hold(dtype, value) and (isinstance(value, bytes) or self._standard.allows(value))
        ]
        safe = [each for each in settings if each[2] <= 100 or each[0] not in self._runner.size_inputs]
        for name, value, size in safe[:_MOST_THRESHOLDS]:
            changes = {name: self._containing(name, value)}
            is_far = size > 1000 and self._dtypes[name].is_floating and not self._standard.is_for_rules
            yield from self.probe(Kind.FAR, changes, size) if is_far else self.probe(Kind.SPECIAL, changes)

    def _containing(self, name: str, value: float | bytes) -> np.ndarray:
        """An input's ordinary values, with `value` in every third place."""
        changed = self._runs[0].feeds[name].copy()
        changed.flat[::3] = value
        return changed

    def _table_keys(self) -> Iterator[Trial]:
        """A vocabulary's own words. Generated ones would all get the table's default value."""
        for keys in self._runner.table_keys()[:_MOST_INPUTS]:
            if keys.dtype == object:
                names = self._inputs(lambda dtype: dtype == tf.string)
            else:
                names = self._inputs(lambda dtype: dtype.is_integer, may_be_large=True)
            chosen = self._rng.permutation(np.sort(keys, axis=None))[:_MOST_KEYS]
            for name in names[:_MOST_INPUTS]:
                shape = self._shapes[name]
                for start in range(0, len(chosen), max(math.prod(shape), 1)):
                    yield from self.probe(Kind.SPECIAL, {name: np.resize(np.roll(chosen, -start), shape)})

    def _promised_range(self) -> Iterator[Trial]:
        """For a rule: values around its thresholds, and then as far as its promise goes."""
        standard, names = self._standard, self._inputs(lambda dtype: dtype != tf.string, may_be_large=True)
        numbers = [n for n in self._thresholds if not isinstance(n, bytes) and n and standard.allows(n)]
        for number in numbers[:3] if names else ():
            around = [number, number * 2, number / 2, number + np.sign(number)]
            yield from self.probe(Kind.SPECIAL, self._among(around, names))
        floats = self._inputs(lambda dtype: dtype.is_floating, may_be_large=True)
        if not standard.is_for_reals:
            for style in values.EDGE_STYLES if names else ():
                yield from self.probe(Kind.EDGE, self._in_style(style, names))
        elif standard.values == "edge":
            # Only float32 has a reference, and beside a matrix to invert, only that matrix is extreme.
            singles = [name for name in floats if self._dtypes[name] == tf.float32]
            singles = [name for name in singles if name in self._factorized or not self._factorized]
            for _ in range(4 if singles else 0):
                changes = self._ordinary("wide", self._shapes) | self._in_style("extreme", singles)
                yield from self.probe(Kind.EXTREME, changes)
        elif floats and all(self._dtypes[name] == tf.float64 for name in floats):
            broad = self._in_style("broad", floats).items()
            yield from self.probe(Kind.OVERFLOW, {n: v if standard.allows(-1) else abs(v) for n, v in broad})

    def _in_style(self, style: str, names: Sequence[str]) -> Arrays:
        shapes = {name: self._shapes[name] for name in names}
        drawn = {name: values.draw(self._dtypes[name], shapes[name], style, self._rng) for name in names}
        return drawn if style in values.EDGE_STYLES else drawn | self._matrices(style, shapes)

    def _magnitudes(self) -> Iterator[Trial]:
        """For a model: tiny and huge floating-point inputs, unless `atol` fixes the scale of the results."""
        names = self._inputs(lambda dtype: dtype.is_floating, may_be_large=True)
        if not names or self._standard.atol is not None:
            return
        largest = float(min(self._dtypes[name].max for name in names))
        is_float16 = largest == float(tf.float16.max)
        magnitudes = _FLOAT16_MAGNITUDES if is_float16 else (*_MAGNITUDES, largest / 1e4)
        for magnitude in magnitudes:
            kind = Kind.OVERFLOW if magnitude > _MAGNITUDES[-1] else Kind.FAR
            mixed = self._drawn(Style((0.3 * magnitude, 3 * magnitude), has_random_signs=True), names)
            yield from (found := self.probe(kind, mixed, magnitude))
            # A few elements may all have one sign, so try the other too. After a failure, try positive ones.
            if not found or min(value.size for value in mixed.values()) < 16:
                yield from self.probe(kind, {n: -v if found else abs(v) for n, v in mixed.items()}, magnitude)
        # The ratio of two inputs stays ordinary while both grow, so let each grow alone too.
        for name in names[:_MOST_INPUTS] if len(names) > 1 else ():
            scaled = wide(self._runs[0].feeds[name]) * magnitudes[2]
            yield from self.probe(Kind.FAR, {name: scaled}, magnitudes[2])

    def _large_integers(self) -> Iterator[Trial]:
        """For a model: the upper half of each dtype's range, both its ends, and every order of magnitude."""
        names = self._inputs(lambda dtype: dtype.is_integer, may_be_large=True)
        for group in [[name] for name in names[:_MOST_INPUTS]] + [names] * (len(names) > 1):
            dtypes, upper = {name: self._dtypes[name] for name in group}, Arrays()
            for name, dtype in dtypes.items():
                upper |= self._drawn(Style(integers=(dtype.max // 2, dtype.max)), [name])
            largest = {name: np.full(self._shapes[name], dtype.max) for name, dtype in dtypes.items()}
            least = {name: np.full(self._shapes[name], dtype.min) for name, dtype in dtypes.items()}
            yield from self.probe(Kind.FAR, upper) or (self._large_indices(*group) if len(group) == 1 else [])
            for changes in largest, least, self._in_style("spread", group):
                yield from self.probe(Kind.FAR, changes)

    def _large_indices(self, name: str) -> list[Trial]:
        """A run on the largest indices, such as token ids, that the program accepts."""
        styles = [Style(integers=(n // 4, n)) for n in _INDEX_LIMITS if n <= self._dtypes[name].max]
        return next(filter(None, (self.probe(Kind.FAR, self._drawn(style, [name])) for style in styles)), [])


def thresholds(ops: Sequence[Op]) -> list[float | bytes]:
    """The values at which a graph changes course: scalars that it compares with, and indices of branches."""
    found: list[float | bytes] = []
    for op in ops:
        if op.type in ("Case", "StatelessCase"):
            found += range(len(op.node_def.attr["branches"]))
        elif op.type in _TAKE_THRESHOLDS:
            scalars = [t for t in op.flat if t.shape.dims == () and not t.dtype.is_complex]
            found += [value.item() for value in map(constant_value, scalars) if value is not None]
    return [value for value in dict.fromkeys(found) if isinstance(value, bytes) or math.isfinite(value)]


def _elements(constant: Tensor) -> int:
    return math.prod(constant.shape.dims or ())


def _count_undefined(runs: Sequence[Run]) -> float:
    """How many elements are `nan` in every run, or belong to a result that is never finite."""
    if not runs:
        return math.inf
    results = [run.results for run in runs]
    count, never = 0, never_finite(results)
    for name, first in results[0].items():
        if name in never:
            count += first.size + 1
        elif is_inexact(first) and np.isnan(first).any():
            alike = [run[name] for run in results if name in run and run[name].shape == first.shape]
            count += int(np.isnan(alike).all(axis=0).sum())
    return count
