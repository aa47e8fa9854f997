"""Runs what a search found against the original, and keeps it only if it agrees and is faster."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from metatf.errors import EffectError, TargetError, warn
from metatf.graph.targets import Target, adapter_for
from metatf.rewriting import Trace
from metatf.rewriting.trace import Refusal, Step
from metatf.running import seconds_by_round
from metatf.verification.traces import traces_for_both
from metatf.verification.verifying import quick_verify

_NOISE = 1.03
"""A ratio of two times that is within this factor of 1 shows nothing."""
_STANDARD_DEVIATIONS = 2
"""How far one form's wins must exceed what chance gives, by the sign test."""


class Candidate(NamedTuple):
    """A form of the target, and the uses of rules that led to it."""

    name: str
    target: Target
    steps: list[Step]
    is_searched: bool = False
    """Whether it was chosen by the costs of single ops, which know nothing of fused kernels."""
    agreeing_part: Callable[[Callable[[Target], bool]], Candidate | None] | None = None
    """Given a test of agreement, it finds the form that has only the changes which pass that test."""


def winner(
    candidates: Sequence[Candidate], args: tuple[object, ...], trace: Trace, seconds: float | None
) -> Candidate:
    """The last candidate that agrees with the first, which is the original, and is not found to be slower.

    They are timed once, for about `seconds`, or not at all if that is `None`. `trace` is told why each later
    candidate was dropped.
    """
    original, *others = candidates
    times: np.ndarray | None = None

    def agrees(target: Target) -> bool:
        return _difference(original.target, target, args) is None

    while others:
        last = others[-1]
        problem = None if times is None else _lack_of_gain(last, times[:, : len(others) + 1])
        part = None
        if problem is None and (problem := _difference(original.target, last.target, args)):
            warn(f"optimize dropped a form that it found, because {problem}")
            part = last.agreeing_part and last.agreeing_part(agrees)
        if problem is None and seconds is not None and times is None:
            targets = [it.target for it in (original, *others)]
            times = seconds_by_round(targets, args, budget=seconds, lean=True)
            problem = _lack_of_gain(last, times)
        if problem is None:
            return last
        rest = f", but for {part.name}" if part else ""
        trace.notes.append(f"Dropped {last.name}{rest}, because {problem.splitlines()[0]}")
        kept = set(map(id, part.steps if part else ()))
        for step in [step for step in last.steps if id(step) not in kept][-1:]:
            trace.refused.append(Refusal(step.rule, tf.nest.flatten(step.before)[0], problem))
        others[-1:] = [part] if part else []
    return original


def _lack_of_gain(candidate: Candidate, times: np.ndarray) -> str | None:
    """Why the times in the last column speak against a candidate, if they do.

    A searched form must be faster than each of the others. `INFERENCE` only removes work, so it stays unless
    it is slower.
    """
    own = times[:, -1]
    for other in times.T[:-1]:
        figures = f"{np.median(own) * 1e3:.3g} ms against {np.median(other) * 1e3:.3g} ms"
        if candidate.is_searched and not _is_faster(own, other):
            return f"it is no faster: {figures}, and it won {np.sum(own < other)} of {len(own)} rounds."
        if _is_faster(other, own):
            return f"it is slower: {figures}."
    return None


def _is_faster(times: np.ndarray, others: np.ndarray) -> bool:
    lead = np.count_nonzero(times < others) - len(times) / 2
    is_no_chance = lead >= _STANDARD_DEVIATIONS * math.sqrt(len(times)) / 2
    return bool(is_no_chance and np.median(others / times) > _NOISE)


def _difference(original: Target, candidate: Target, args: tuple[object, ...]) -> str | None:
    """What speaks against a candidate: on `args`, and on generated inputs for each trace that they miss."""
    before = adapter_for(original)
    traces = traces_for_both(before, adapter_for(candidate))
    checks: list[tuple[Target, tuple[object, ...]]] = [(original, args)]
    if before.function is not None and len(traces) > 1:
        example = before.function.get_concrete_function(*args) if args else None
        checks = checks[: bool(args)] + [(trace, ()) for trace in traces if trace is not example]
    for graph, given in checks:
        try:
            report = quick_verify(graph, candidate, *given, fixed_draws=True)
        except EffectError as error:
            return f"it cannot be checked. {error}"
        except TargetError as error:
            if given:
                raise
            advice = "Pass inputs= that it accepts"
            if len(traces) > 1:
                advice = "Optimize one graph at a time: f.get_concrete_function(...), with inputs="
            return f"the original does not run on generated inputs. {advice}. {error}"
        if not report.ok:
            return f"it does not agree with the original.\n{report}"
    return None
