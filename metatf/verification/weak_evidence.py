"""Finds where agreement says little: results that are random, ignore the inputs, or have no values."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from metatf._text import listed
from metatf.errors import RunError
from metatf.ops import traits
from metatf.running import Arrays, Run, Runner
from metatf.verification import values
from metatf.verification.comparison import (
    compare,
    default_rtol,
    is_inexact,
    magnitudes,
    never_finite,
    typical_size,
)
from metatf.verification.experiment import Experiment
from metatf.verification.standards import Kind

_SELECTIONS = ("Where", "NonMaxSuppression", "DynamicPartition")


def unsteady_outputs(runner: Runner, run: Run) -> list[str]:
    """The outputs that are not the same when the run is repeated."""
    again = runner(run.feeds)
    return [name for name, value in run.outputs.items() if not _are_close(value, again[name])]


def doubts_about(experiment: Experiment, unsteady: Sequence[str]) -> Iterator[str]:
    """The reasons why agreement with the first program would mean little."""
    runner = experiment.pair.before
    random = listed(sorted(op.type for op in runner.ops if op.type in traits.RANDOM))
    if unsteady:
        cause = f"random ops ({random})" if random else "state that is not in a variable"
        yield f"The comparison is meaningless for {listed(unsteady)}, which {cause} change from run to run."
    elif runner.seeds_random_ops:
        yield f"Random ops ({random}) were seeded by their names: only one draw of each was compared."
    first, *others = results = [trial.run.outputs for trial in experiment.runs]
    others = others or _on_other_inputs(runner, experiment.runs[0].run.feeds)
    # An input may matter only at special values, such as the keys of a table.
    others += [probe.run.outputs for probe in experiment.probes if probe.kind is Kind.SPECIAL]
    if first and not runner.inputs:
        yield "The outputs depend on no input tensor, so only constants were compared."
    elif others:
        ignored = {*never_finite(results), *unsteady}
        fixed = [n for n in first if n not in ignored and all(_are_close(first[n], r[n]) for r in others)]
        if fixed:
            yield f"The inputs tried make no difference to {listed(fixed)}, so agreement there says little."


def gaps_in(experiment: Experiment) -> Iterator[tuple[str, str]]:
    """The results that gave nothing to compare, each with a reason that follows the word "as"."""
    first = experiment.runs[0].run
    for name in never_finite(
        [dataclasses.replace(trial.run, gradients=None).results for trial in experiment.runs]
    ):
        yield name, "no finite value came of it. Pass inputs in its domain"
    if any(op.type.startswith(_SELECTIONS) for op in experiment.pair.before.ops):
        for name in first.outputs:
            if not any(trial.run.outputs[name].size for trial in (*experiment.runs, *experiment.probes)):
                yield name, "it was empty in every run. Pass inputs for which it has elements"
    if experiment.standard.gradients and any(name.startswith("EagerPyFunc") for name in first.effects):
        yield "gradients", "they pass through a py_function"


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    if (is_equal := np.array_equal(a, b)) or not is_inexact(a):
        return is_equal
    return compare("", a, b, default_rtol(a) * (magnitudes(a) + typical_size(a))).ok


def _on_other_inputs(runner: Runner, feeds: Arrays) -> list[Arrays]:
    """The outputs on other values of the same shapes. Strings stay: one may be a path, or have a format."""
    results, shapes = [], {name: value.shape for name, value in feeds.items() if value.dtype != object}
    for style in "unit", "centered":
        sampled = runner.sample(values.ordinary(style, ()), 1, runner.shapes | shapes)
        if not all(np.array_equal(sampled[name], feeds[name]) for name in shapes):
            with contextlib.suppress(RunError):
                results.append(runner(feeds | {name: sampled[name] for name in shapes}))
    return results
