"""`Comparator`: decides whether two results agree, for `verify`, `check_rule` and `optimize`.

An element may differ by the standard's tolerance, and by the first program's own rounding error. That error
is measured only if it is needed: by nudging the inputs, and then against a `Reference`. So an accurate form
agrees with a lossy original, but not the other way round.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from metatf.errors import RunError
from metatf.meta.terms import Op, constant_value
from metatf.ops.families import SUMS, Copy, Elementwise
from metatf.running import Arrays, Run
from metatf.verification import values
from metatf.verification.comparison import (
    Comparison,
    Doubt,
    compare,
    default_rtol,
    epsilon,
    failure,
    is_finite,
    is_inexact,
    magnitudes,
    typical_size,
    wide,
)
from metatf.verification.pairing import Pair, Result
from metatf.verification.standards import Kind, Standard, Trial
from metatf.verification.widening import Reference

_GROSS = 0.1
"""A relative difference between two models that rounding never excuses."""
_OVERFLOW_RTOL = 1e-6
"""The least default `rtol` on values so far apart that even float64 loses digits."""
_SAMPLES = 4
"""How many runs measure an error. What so few runs show is multiplied by the same number."""
_SMALL_ELEMENT_SLACK = 30
"""A small element's own scale is a rough estimate, so it is held to this many times `rtol`."""
_LARGEST_ORDINARY = 6
"""The largest ordinary value in a rule's instance. Terms that cancel there are products of two."""

_HAVE_POLES = Elementwise.where(has_pole=True)
_NEVER_ROUND = Elementwise.where(rounds=True) | Elementwise.where(compares=True)
_NEVER_ROUND |= Elementwise.where(clips=True) | Copy.types | SUMS
_NEVER_ROUND |= {"Abs", "Cast", "Const", "Mul", "Neg", "NoOp", "Placeholder", "Relu", "Select", "SelectV2"}
_NEVER_ROUND |= {"Sign", "Sub"}


class Comparator:
    """Compares the results of one trial. It may run the first program again, once for all the results."""

    def __init__(self, pair: Pair, standard: Standard, trial: Trial, reference: Reference) -> None:
        self._pair, self._standard, self.trial, self._reference = pair, standard, trial, reference
        # On a model's probes rounding is large, so only a gross difference counts, unless none is allowed.
        wants_equal_values = standard.rtol == 0 and not standard.atol
        self._is_coarse = not (standard.is_for_rules or trial.kind.is_ordinary or wants_equal_values)

    def compare(self, result: Result) -> Comparison:
        name, before, after = result.name, result.before, result.after
        if isinstance(after, str):
            return failure(name, after)
        wants_reference = self._standard.reference and before.dtype == np.float32 and not result.is_gradient
        if wants_reference and name in self._exact:
            return self._against_reference(result, after)
        if self.trial.kind is Kind.EXTREME:
            return self._at_extremes(result)
        where = self._domain(result, after)
        found = compare(name, before, after, 0, where)
        if found.ok or found.problem:
            return found
        if not is_inexact(before):
            return Comparison(name, 0.0) if self._rounding_decides(result) else found
        with np.errstate(all="ignore"):
            for allowed in self._tolerances(result, after):
                if (found := compare(name, before, after, allowed, where)).ok:
                    return found
            return self._unless_erratic(result, found) if self._is_coarse else found

    def _domain(self, result: Result, after: np.ndarray) -> np.ndarray | bool:
        """The elements to compare: all, or only those that are finite in one or in both programs."""
        standard, kind = self._standard, self.trial.kind
        is_at_a_kink = result.is_gradient and kind is Kind.TIE
        if not is_inexact(result.before) or not (standard.is_for_reals or self._is_coarse or is_at_a_kink):
            return True
        # `1 / (1 / x)` is finite at 0 only by way of an infinity, which an equal form need not survive.
        meets_a_pole = kind is Kind.TIE and any(op.type in _HAVE_POLES for op in self._pair.before.ops)
        is_near_a_pole = standard.is_for_rules and (meets_a_pole or kind is Kind.SPECIAL)
        may_overflow = kind is Kind.OVERFLOW or is_near_a_pole
        is_alike = is_inexact(after) and after.shape == result.before.shape
        return np.isfinite(result.before) & (np.isfinite(after) if may_overflow and is_alike else True)

    def _rtol(self, value: np.ndarray) -> float:
        rtol = self._standard.rtol
        if rtol is None:
            rtol = max(default_rtol(value), _OVERFLOW_RTOL if self.trial.kind is Kind.OVERFLOW else 0)
        return max(rtol, _GROSS) if self._is_coarse else rtol

    def _stated(self, value: np.ndarray) -> np.ndarray:
        """`atol + rtol * |value|`, with the default `atol` of a rule or of a model's probe."""
        rtol, atol = self._rtol(value), self._standard.atol
        if self._is_coarse:
            atol = (atol or 0) + rtol * typical_size(value) + _lost(value, max(self.trial.magnitude, 1))
        return rtol * magnitudes(value) + (rtol / 10 if atol is None else atol)

    def _tolerances(self, result: Result, after: np.ndarray) -> Iterator[np.ndarray]:
        """How far each element may differ. Each tolerance is wider than the last, and takes more runs."""
        standard, kind, before = self._standard, self.trial.kind, result.before
        if kind is Kind.EDGE or not self._rtol(before):
            yield self._stated(before)
        elif standard.is_for_rules or self._is_coarse:
            yield (allowed := self._stated(before))
            noise = self._noise(result)
            if kind in (Kind.TIE, Kind.SPECIAL):  # A nudge breaks a tie, and that jump is no rounding.
                terms = magnitudes(before).max(initial=_LARGEST_ORDINARY) if standard.is_for_rules else 0
                noise = np.minimum(noise, _lost(before, terms))
            yield allowed + noise
            if standard.is_for_rules:
                yield allowed + noise + self._rounding_errors(result, after, allowed + noise)
        elif standard.atol is not None:
            yield self._stated(before)
        else:
            yield from self._default_tolerances(result, after)

    def _default_tolerances(self, result: Result, after: np.ndarray) -> Iterator[np.ndarray]:
        """`_tolerances` for a model on ordinary values, where `atol` follows the size of the result."""
        before, size, rtol = result.before, magnitudes(result.before), self._rtol(result.before)
        if result.initial is not None and result.initial.shape == before.shape:
            # Hold a variable to the size of its change, as far as its own last digits allow.
            change = magnitudes(wide(before) - wide(result.initial))
            extent = np.minimum(size + typical_size(before), change + typical_size(change))
            last_digits = 2 * epsilon(before) * np.maximum(size, magnitudes(result.initial))
            yield (allowed := rtol * extent + last_digits)
            yield (allowed := allowed + np.minimum(self._noise(result), extent))
        else:
            yield _at_scale(before, size, rtol)
            scale = np.minimum(self._usual_size(result), np.maximum(size, 1))
            yield (allowed := _at_scale(before, scale, rtol))
            extent = size + np.minimum(scale, typical_size(before))
            yield (allowed := allowed + _pooled(self._noise(result), size, extent, rtol))
        # Nudges miss the digits that a small term loses in a sum, as in `1 + x`. So an element may also agree
        # with the reference instead. But a model that loses more than `rtol` there may round on purpose.
        most = allowed + np.minimum(_GROSS * extent, rtol)
        if (_spread(before, [after]) <= most).all() and not _adds_a_large_constant(self._pair.before.ops):
            for exact in _values_of(result, [self._exact]):
                yield np.where(_spread(after, [exact]) <= allowed, most, allowed)

    def _usual_size(self, result: Result) -> np.ndarray:
        """Each element's largest magnitude on other inputs; the median if it can be 0, as after `Relu`."""
        runs = result.before, *_values_of(result, self._on_neighbours)
        sizes = [magnitudes(np.where(np.isfinite(each), each, result.before)) for each in runs]
        return np.where(np.min(sizes, axis=0) == 0, typical_size(result.before), np.max(sizes, axis=0))

    def _noise(self, result: Result) -> np.ndarray:
        """How far each element moves when the inputs move by their last bits. Nothing can be held to less."""
        return _SAMPLES * _spread(result.before, _values_of(result, self._on_nudged_inputs))

    def _rounding_errors(self, result: Result, after: np.ndarray, allowed: np.ndarray) -> np.ndarray | float:
        """For a rule: the part of each difference that vanishes in the reference.

        That is the first program's own error, and as much of the second's as cancellation explains.
        """
        if not (exact := _values_of(result, [self._exact])):
            return 0.0
        exact_after, *with_moved_constants = _values_of(result, self._exact_after) or [after]
        lost = _lost(after, max(typical_size(result.before), _LARGEST_ORDINARY**2))
        # A rule folds constants in their own dtype, and the reference has that rounding too.
        own = _spread(after, [exact_after]) + _spread(exact_after, with_moved_constants)
        vanishes = np.abs(wide(exact_after) - wide(exact[0])) <= allowed + lost
        return np.where(vanishes, 2 * _spread(result.before, exact) + np.minimum(own, lost), 0.0)

    def _unless_erratic(self, result: Result, found: Comparison) -> Comparison:
        """A failed comparison on a model's probe, unless the last bits of the inputs decide the result."""
        if self.trial.kind is Kind.SPECIAL or not (self._noise(result) > self._stated(result.before)).any():
            return found
        if self.trial.kind is not Kind.TIE:
            return Comparison(result.name, 0.0)
        if all(_is_exact_on_round_numbers(each.ops) for each in (self._pair.before, self._pair.after)):
            return found
        doubt = "On round numbers they differ where the first target jumps"
        return Doubt(result.name, 0.0, problem=f"{doubt}, which rounding may or may not explain. {found}.")

    def _rounding_decides(self, result: Result) -> bool:
        """Whether integers, booleans or strings come from inputs so large that their last bits matter."""
        if self.trial.magnitude <= 1 or self.trial.kind is Kind.OVERFLOW:
            return self.trial.magnitude > 1
        others = (each.get(result.name, ()) for each in self._on_nudged_inputs)
        return any(not np.array_equal(other, result.before) for other in others)

    def _against_reference(self, result: Result, after: np.ndarray) -> Comparison:
        """For a rule that claims to be more accurate, the reference takes the first program's place."""
        exact, is_extreme = self._exact[result.name], self.trial.kind is Kind.EXTREME
        name = f"{result.name} (before in float64)"
        # On ordinary inputs, a `nan` marks the domain. On extreme ones, it shows that float64 has failed too.
        where = np.isfinite(exact) | (self._standard.values == "edge" and not is_extreme)
        allowed, relative = self._stated(exact), self._rtol(exact) * magnitudes(exact)
        if self._standard.atol is None and exact.shape == result.before.shape:
            # An absolute tolerance must not hide that a small result, which was right, is now lost.
            at_own_size = relative + _GROSS * magnitudes(exact) + 64 * epsilon(wide(exact))
            was_right = np.isfinite(result.before) & (_spread(exact, [result.before]) <= relative)
            allowed = np.where(was_right, np.minimum(allowed, at_own_size), allowed)
        found = compare(name, exact, after, allowed, where)
        if found.ok or found.problem:
            return found
        nearby = _values_of(result, self._reruns(self._exact_results, self._nudged(6 * _SAMPLES)))
        if not self.trial.kind.is_ordinary:
            # Allow an infinity on the edge of the domain, as in `log(exp(x) - exp(x))`.
            is_on_the_edge = np.isnan(exact) | (np.isfinite(exact) & np.isnan(nearby).any(axis=0))
            where &= ~(np.isinf(after) & is_on_the_edge)
        return compare(name, exact, after, allowed + _SAMPLES * _spread(exact, nearby[:_SAMPLES]), where)

    def _at_extremes(self, result: Result) -> Comparison:
        """Without a reference, extreme inputs show only one fault: a `nan` gradient of finite values."""
        if not result.is_gradient and result.before.dtype == np.float32 and not self._exact:
            doubt = "Some instances cannot run in float64, and were tried on ordinary values only."
            return Doubt(result.name, 0.0, problem=doubt)
        outputs = (self._exact.get(name, np.array(np.nan)) for name in self.trial.run.outputs)
        if result.is_gradient and all(map(is_finite, outputs)) and np.isnan(result.after).any():
            return failure(result.name, "it is nan after")
        return Comparison(result.name, 0.0)

    @functools.cached_property
    def _exact(self) -> Arrays:
        return self._exact_results(self.trial.run)

    def _exact_results(self, run: Run) -> Arrays:
        return self._reference.results(self._pair.before, run)

    @functools.cached_property
    def _exact_after(self) -> list[Arrays]:
        """The second program's reference: as it is, and then with its constants moved in several ways."""
        seeds = None, *range(_SAMPLES)
        return [self._reference.results(self._pair.after, self.trial.run, seed) for seed in seeds]

    @functools.cached_property
    def _on_nudged_inputs(self) -> list[Arrays]:
        return self._reruns(self._pair.rerun, self._nudged(_SAMPLES))

    @functools.cached_property
    def _on_neighbours(self) -> list[Arrays]:
        """Results on other inputs of the same shapes. Given floats keep their order of magnitude."""
        runner, rng, neighbours = self._pair.before, np.random.default_rng(0), []
        feeds = self.trial.run.feeds
        for turn, style in enumerate(("centered", "centered", "unit"), 1):
            shapes = {name: feeds[name].shape for name in runner.generated}
            neighbours.append(other := runner.sample(values.ordinary(style, ()), turn, shapes))
            for name, value in runner.given.items():
                signs = (-1, rng.choice([-1, 1], value.shape), 1)[turn - 1]
                factors = signs * rng.uniform(0.5, 1.5, value.shape)
                other[name] = _scaled(value, factors) if is_inexact(value) else np.roll(value, turn)
        return self._reruns(self._pair.rerun, neighbours)

    def _nudged(self, count: int) -> Iterator[Arrays]:
        feeds, rng = self.trial.run.feeds, np.random.default_rng(0)
        floats = {name: value for name, value in feeds.items() if is_inexact(value)}
        for _ in range(count if floats else 0):
            steps = {name: epsilon(v) * rng.choice([-3, -2, 2, 3], v.shape) for name, v in floats.items()}
            yield feeds | {name: _scaled(floats[name], 1 + step) for name, step in steps.items()}

    def _reruns(self, results_of: Callable[[Run], Arrays], inputs: Iterable[Arrays]) -> list[Arrays]:
        found = []
        for feeds in inputs:
            with contextlib.suppress(RunError):
                found.append(results_of(dataclasses.replace(self.trial.run, feeds=feeds)))
        return found


def _scaled(value: np.ndarray, factors: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(wide(value) * factors).astype(value.dtype)


def _values_of(result: Result, runs: Iterable[Arrays]) -> list[np.ndarray]:
    """The result in each of some other runs that has it in the same shape."""
    found = (run[result.name] for run in runs if result.name in run)
    return [value for value in found if value.shape == result.before.shape]


def _spread(value: np.ndarray, others: Iterable[np.ndarray]) -> np.ndarray:
    """Each element's largest finite distance from its counterparts."""
    with np.errstate(all="ignore"):
        distances = (magnitudes(wide(other) - wide(value)) for other in others)
        return functools.reduce(np.maximum, distances, np.zeros(value.shape))


def _lost(value: np.ndarray, terms: float) -> float:
    """What even a correct program may lose in the dtype of `value`, where terms of this size cancel."""
    return 8 * epsilon(value) * terms


def _at_scale(value: np.ndarray, scale: np.ndarray, rtol: float) -> np.ndarray:
    """A model's default tolerance: `rtol` of each element, and of the median element.

    Beside a mask of -1e9, the median would hide anything. So an element is also held to its own `scale`.
    """
    own_rtol = max(rtol, min(_SMALL_ELEMENT_SLACK * rtol, 3 * _GROSS))
    return rtol * magnitudes(value) + np.minimum(rtol * typical_size(value), own_rtol * scale)


def _pooled(noise: np.ndarray, size: np.ndarray, extent: np.ndarray, rtol: float) -> np.ndarray:
    """A few nudges may miss one element's noise, so each also gets that of the others, up to a limit."""
    level = np.quantile(np.nan_to_num(noise / extent, posinf=0), 0.9)
    # What a cancellation leaves is all noise, and has no size of its own to go by.
    residue = min(noise[noise > _GROSS * size].max(initial=0), rtol)
    return np.minimum(np.maximum(noise, level * extent), _GROSS * extent) + residue


def _adds_a_large_constant(ops: Sequence[Op]) -> bool:
    """Whether a sum rounds away more than the default tolerance, as `(t + 2**23) - 2**23` does on purpose."""
    addends = (constant_value(t) for op in ops if op.type in SUMS or op.type == "Sub" for t in op.flat)
    inexact = (value for value in addends if value is not None and is_inexact(value))
    return any((epsilon(value) * magnitudes(value) > default_rtol(value)).any() for value in inexact)


def _is_exact_on_round_numbers(ops: Sequence[Op]) -> bool:
    """Whether no result of `ops` is rounded to its dtype, if the inputs are small multiples of a half."""
    # Four factors of four bits each leave float32 eight bits for sums.
    if len(ops) > 32 or sum(op.type == "Mul" for op in ops) > 2:
        return False
    dtypes = tf.float32, tf.float64, tf.int32, tf.int64, tf.bool
    if not all(op.type in _NEVER_ROUND and all(t.dtype in dtypes for t in op.outputs) for op in ops):
        return False
    constants = (np.asarray(constant_value(op.outputs[0]), np.float64) for op in ops if op.type == "Const")
    return all((np.abs(value) <= 8).all() and not (value % 0.5).any() for value in constants)
