"""Why agreement may mean little: the outputs are random, or the same for all inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from metatf.errors import RunError
from metatf.ops import traits
from metatf.running import Runner, samples
from metatf.running.arrays import Arrays
from metatf.running.base import Run, identical
from metatf.running.notes import listed
from metatf.verification import comparison
from metatf.verification.domain import never_finite


def unsteady_outputs(runner: Runner, run: Run) -> list[str]:
    """The outputs that are not the same when the run is repeated."""
    again = runner(run.feeds)
    return [name for name, value in run.outputs.items() if not _agree(value, again[name])]


def doubts_about(
    runner: Runner, runs: Sequence[Run], probes: Sequence[Run], unsteady: Sequence[str]
) -> Iterator[str]:
    """The doubts about a target's runs. `probes` may show that an input matters, as a table's own keys do."""
    random = listed(sorted(op.type for op in runner.ops if op.type in traits.RANDOM))
    if unsteady:
        cause = f"random ops ({random})" if random else "state that is not in a variable"
        yield f"The comparison is meaningless for {listed(unsteady)}, which {cause} change from run to run."
    elif runner.seeds_random_ops:
        yield f"Random ops ({random}) were seeded by their names: only one draw of each was compared."
    results = [run.outputs for run in runs]
    undefined = never_finite(results)
    if len(results) == 1:
        results += _on_other_inputs(runner, runs[0].feeds)
    results += [probe.outputs for probe in probes]
    if results[0] and not runner.inputs:
        yield "The outputs depend on no input tensor, so only constants were compared."
    elif len(results) > 1:
        steady = [name for name in results[0] if name not in undefined and name not in unsteady]
        fixed = [name for name in steady if all(_agree(results[0][name], r[name]) for r in results[1:])]
        if fixed:
            yield f"The inputs tried make no difference to {listed(fixed)}, so agreement there says little."


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    rtol = comparison.default_rtol(a)
    return identical(a, b) or comparison.compare("", a, b, rtol, rtol * comparison.typical_size(a)).ok


def _on_other_inputs(runner: Runner, feeds: Arrays) -> list[Arrays]:
    """The outputs on some other values, of the shapes of `feeds`."""
    results = []
    for style in ("unit", "signed"):
        # A string may be a file to read, or have a format of its own.
        other = feeds | {
            name: samples.sample(runner.inputs[name].dtype, value.shape, samples.generator(name, 1), style)
            for name, value in feeds.items()
            if value.dtype != object
        }
        if not all(identical(other[name], feeds[name]) for name in feeds):
            with contextlib.suppress(RunError):
                results.append(runner(other))
    return results
