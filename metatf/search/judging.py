"""Runs what a search found against the original, and keeps it only if it agrees and is faster."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from metatf.errors import TargetError, warn
from metatf.extend import (
    Function,
    Op,
    Refusal,
    Step,
    Target,
    bodies_of,
    existing_traces,
    make_op,
    map_bodies,
    map_ops,
    seconds_by_round,
    tidied,
)
from metatf.meta import mt
from metatf.rewriting import Trace
from metatf.verification.verifying import quick_verify

_LEAST_SPEED_UP = 1.03
_STANDARD_DEVIATIONS = 2
"""How far a searched form's wins must exceed what chance gives, by the sign test."""

_STATELESS = {
    "RandomStandardNormal": "StatelessRandomNormal",
    "RandomUniform": "StatelessRandomUniform",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "TruncatedNormal": "StatelessTruncatedNormal",
}


class Candidate(NamedTuple):
    """A form of the target, and the uses of rules that led to it."""

    target: Target
    steps: list[Step]
    is_searched: bool = False
    """Whether it was chosen by the costs of single ops, which know nothing of fused kernels."""


def winner(
    candidates: Sequence[Candidate], args: tuple[object, ...], trace: Trace, seconds: float | None
) -> Candidate:
    """The last candidate that agrees with the first, which is the original, and is faster than all before it.

    They are timed once, for about `seconds`, or not at all if that is `None`. `trace` is told why each later
    candidate was dropped.
    """
    original, *others = candidates
    times: np.ndarray | None = None
    while others:
        last = others[-1]
        problem = None if times is None else _lack_of_gain(last, times[:, : len(others) + 1])
        problem = problem or _disagreement(original.target, last.target, args)
        if problem is None and seconds is not None and times is None:
            targets = [it.target for it in (original, *others)]
            times = seconds_by_round(targets, args, budget=seconds, lean=True)
            problem = _lack_of_gain(last, times)
        if problem is None:
            return last
        if last.steps:
            step = last.steps[-1]
            trace.refused.append(Refusal(step.rule, tf.nest.flatten(step.before)[0], problem))
        others.pop()
    return original


def _lack_of_gain(candidate: Candidate, times: np.ndarray) -> str | None:
    """Why the candidate, whose times are the last column, is no faster than one of the others, if so."""
    own, rounds = times[:, -1], len(times)
    for other in times.T[:-1]:
        if np.median(other / own) <= _LEAST_SPEED_UP:
            return f"it is no faster: {np.median(own):.3g} s against {np.median(other):.3g} s"
        wins = np.count_nonzero(own < other)
        if candidate.is_searched and wins - rounds / 2 < _STANDARD_DEVIATIONS * math.sqrt(rounds) / 2:
            return f"it is no faster than chance would make it: it won {wins} of {rounds} rounds"
    return None


def _disagreement(original: Target, candidate: Target, args: tuple[object, ...]) -> str | None:
    problem = _difference(original, candidate, args)
    if problem is not None:
        warn(f"optimize dropped a form that it found, because {problem}")
    return problem


def _difference(original: Target, candidate: Target, args: tuple[object, ...]) -> str | None:
    runs = [args]
    if args and isinstance(original, Function) and len(existing_traces(original)) > 1:
        runs.append(())  # the other graphs were searched too
    pair = _with_fixed_draws(original), _with_fixed_draws(candidate)
    for given in runs:
        try:
            report = quick_verify(*pair, *given)
        except TargetError as error:
            if given:
                raise
            return f"the original does not run on generated inputs. Pass inputs= that it accepts. {error}"
        if not report.ok:
            return f"it does not agree with the original.\n{report}"
    return None


def _with_fixed_draws(target: Target) -> Target:
    """A function in which each random op draws the same in every call. A session seeds them by itself."""
    if callable(target) and any(op.type in _STATELESS for body in bodies_of(target) for op in body.ops):
        return map_bodies(target, lambda body: tidied(body, map_ops(body, _fixed_draw)))
    return target


def _fixed_draw(op: Op) -> Op:
    if op.type not in _STATELESS:
        return op
    shape, *bounds = op.flat
    seed = np.array([zlib.crc32(str(op.name).encode()), 0], np.int64)
    attrs = {} if bounds else {"dtype": op.outputs[0].dtype}
    new = getattr(mt, _STATELESS[op.type])(shape, seed, *bounds, **attrs).op
    return make_op(new.op_def, new.node_def.replace(name=op.node_def.name), new.inputs, op.control_inputs)
