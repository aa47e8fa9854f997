"""How far an element may differ before `verify` says so.

Rounding errs in proportion to the terms that made an element, and those are not at hand. They are estimated
from the element's siblings, from its size on other inputs, and from how it moves when the inputs are nudged.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable

import numpy as np

from metatf.errors import RunError
from metatf.running import Runner
from metatf.running.arrays import Arrays
from metatf.verification import comparison
from metatf.verification.comparison import Comparison, compare, failure, is_inexact, wide
from metatf.verification.pairing import Result
from metatf.verification.trials import Kind, Trial, neighbours

_GROSS = 0.1
"""A relative difference that rounding does not explain."""
_OWN_SCALE_FACTOR = 30
"""A small element's scale is a rough estimate, so it is held to this many times `rtol`."""


class Undecided(Comparison):
    """A difference that counts only as a doubt, which `problem` states."""


@dataclasses.dataclass(frozen=True)
class Tolerances:
    """The caller's tolerances. `None` leaves one to the dtype and the values."""

    rtol: float | None
    atol: float | None

    def compare(self, result: Result, trial: Trial, runner: Runner) -> Comparison:
        """Compare one result of a trial. It may run `runner`, the first target's, again."""
        name, before, after = result.name, result.before, result.after
        if isinstance(after, str):
            return failure(name, after)
        exact = compare(name, before, after, 0, 0)
        if exact.ok or exact.problem or self.rtol == 0 == (self.atol or 0):
            return exact
        if not is_inexact(before):
            return _of_discrete(result, after, trial, exact)
        rtol = comparison.default_rtol(before) if self.rtol is None else self.rtol
        with np.errstate(all="ignore"):
            if not trial.kind.is_ordinary:
                return _grossly(result, after, trial, max(rtol, _GROSS), self.atol or 0)
            if self.atol is not None:
                return compare(name, before, after, rtol, self.atol)
            if result.initial is not None and result.initial.shape == before.shape:
                return _of_variable(result, after, result.initial, trial.run.feeds, rtol)
            return _to_own_scale(result, after, trial.run.feeds, runner, rtol)


def _to_own_scale(
    result: Result, after: np.ndarray, feeds: Arrays, runner: Runner, rtol: float
) -> Comparison:
    name, before = result.name, result.before
    size, typical = _magnitudes(before), comparison.typical_size(before)
    own_rtol = max(rtol, min(_OWN_SCALE_FACTOR * rtol, 0.3))
    if compare(name, before, after, rtol, np.minimum(rtol * typical, own_rtol * size)).ok:
        return compare(name, before, after, rtol, rtol * typical)
    # An element that is small whatever the inputs is not small by cancellation. Nor is one near 1.
    scale = np.minimum(_usual_size(result, neighbours(runner, feeds), typical), np.maximum(size, 1))
    atol = np.minimum(rtol * typical, own_rtol * scale)
    found = compare(name, before, after, rtol, atol)
    if found.ok:
        return found
    noise = comparison.rounding_noise(result.rerun, feeds, before)
    # A few nudges may miss one element's noise, but show that of the others.
    extent = size + np.minimum(scale, typical)
    level = np.quantile(np.nan_to_num(noise / extent, posinf=0), 0.9)
    allowed = np.minimum(np.maximum(noise, level * extent), _GROSS * extent)
    # What is left after a cancellation is all noise, and has no size of its own to go by.
    residue = min(noise[noise > _GROSS * size].max(initial=0), rtol)
    return compare(name, before, after, rtol, atol + allowed + residue)


def _usual_size(result: Result, other_feeds: Iterable[Arrays], typical: float) -> np.ndarray:
    """Each element's largest magnitude in several runs; `typical` if it can be 0, as after a `Relu`."""
    runs = [_magnitudes(result.before)]
    for feeds in other_feeds:
        with contextlib.suppress(RunError):
            if (value := result.rerun(feeds)).shape == result.before.shape:
                runs.append(np.where(np.isfinite(wide(value)), _magnitudes(value), runs[0]))
    return np.where(np.min(runs, axis=0) == 0, typical, np.max(runs, axis=0))


def _of_variable(
    result: Result, after: np.ndarray, initial: np.ndarray, feeds: Arrays, rtol: float
) -> Comparison:
    """A variable is held to the size of its change, as far as its own last digits allow."""
    name, before = result.name, result.before
    size, change = _magnitudes(before), _magnitudes(wide(before) - wide(initial))
    scale = np.minimum(size + comparison.typical_size(before), change + comparison.typical_size(change))
    atol = rtol * scale + 2 * comparison.epsilon(before) * np.maximum(size, _magnitudes(initial))
    found = compare(name, before, after, 0, atol)
    if found.ok:
        return found
    noise = comparison.rounding_noise(result.rerun, feeds, before)
    return compare(name, before, after, 0, atol + np.minimum(noise, scale))


def _grossly(result: Result, after: np.ndarray, trial: Trial, rtol: float, atol: float) -> Comparison:
    name, before = result.name, result.before
    where = np.isfinite(wide(before))
    if trial.kind is Kind.TOP:
        where &= np.isfinite(wide(after))
    atol += rtol * comparison.typical_size(before) + 8 * comparison.epsilon(before) * max(trial.magnitude, 1)
    found = compare(name, before, after, rtol, atol, where)
    if found.ok or trial.kind is Kind.EXACT or trial.is_exact:
        return found
    noise = comparison.rounding_noise(result.rerun, trial.run.feeds, before)
    is_erratic = (noise > atol + rtol * _magnitudes(before)).any()
    if is_erratic and trial.kind is Kind.ROUND:
        doubt = (
            f"On round numbers they differ where the first target jumps, which rounding may or may not "
            f"explain. {found}."
        )
        return Undecided(name, 0.0, problem=doubt)
    return Comparison(name, 0.0) if is_erratic else compare(name, before, after, rtol, atol + noise, where)


def _of_discrete(result: Result, after: np.ndarray, trial: Trial, exact: Comparison) -> Comparison:
    """Integers, booleans and strings must be equal, unless the rounding of huge inputs decides them."""
    if trial.magnitude <= 1:
        return exact
    others = comparison.on_nudged_inputs(result.rerun, trial.run.feeds)
    is_erratic = trial.kind is Kind.TOP or any(not np.array_equal(other, result.before) for other in others)
    return Comparison(result.name, 0.0) if is_erratic else exact


def _magnitudes(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.abs(wide(values)), posinf=0)
