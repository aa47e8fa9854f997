"""Tests one case of a rule, and makes any inputs on which it fails as plain as possible."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable

import numpy as np

from metatf.errors import TargetError
from metatf.running import Arrays, runner_for
from metatf.verification import moved_variables
from metatf.verification.comparator import Comparator
from metatf.verification.comparison import Comparison, Doubt, failure
from metatf.verification.experiment import Experiment
from metatf.verification.pairing import Pair, Result
from metatf.verification.rule_check.cases import Case, over_vectors
from metatf.verification.standards import Kind, Standard, Trial
from metatf.verification.widening import Reference

Difference = tuple[Arrays, Comparison]


@dataclasses.dataclass
class Outcome:
    """What testing one case gave."""

    difference: Difference | None = None
    compared: int = 0
    """How many elements were compared."""
    error: str = ""
    """Why the original could not run."""
    notes: list[str] = dataclasses.field(default_factory=list)

    def first_failure(self, results: Iterable[tuple[Result, Comparator]]) -> tuple[Trial, Comparison] | None:
        for result, comparator in results:
            found = comparator.compare(result)
            self.compared += found.compared
            if isinstance(found, Doubt):
                self.notes.append(str(found.problem))
            elif not found.ok:
                return comparator.trial, found
        return None


def outcome_of(case: Case, standard: Standard, seed: int) -> Outcome:
    """Run a case before and after, on all the values that `standard` asks for."""
    vectors, outcome = over_vectors(case), Outcome()
    case = vectors or case
    with contextlib.ExitStack() as stack:
        try:
            first = stack.enter_context(runner_for(case.before, case.args, optimize=False))
            try:
                second = stack.enter_context(runner_for(case.after, case.args, optimize=False, like=first))
                pair = Pair(first, second)
            except TargetError as error:
                return Outcome(({}, failure("output", f"only the rewritten graph fails. {error}")))
            shapes = {
                name: case.shapes[name] if case.shapes else first.feeds[name].shape for name in first.inputs
            }
            experiment = Experiment(pair, standard, shapes, seed)
        except TargetError as error:
            return Outcome(error=str(error))
        stack.enter_context(experiment.reference)
        experiment.probe(resizes=vectors is None)  # The rule never saw the open shapes of `vectors`.
        experiment.run_second()
        if found := outcome.first_failure(experiment.results()):
            outcome.difference = _simplified(experiment, *found, is_elementwise=vectors is not None)
    if case.is_example and outcome.compared and not found:
        with contextlib.suppress(TargetError):
            outcome.difference = _with_grappler(case, standard)
    return outcome


def _with_grappler(case: Case, standard: Standard) -> Difference | None:
    """A gross difference on an example's own inputs, as TensorFlow runs it by default."""
    pair = Pair.of(case.before, case.after, case.args, optimize=True)
    with pair.before, pair.after, Reference(pair) as reference:
        run = pair.before.run()
        comparator = Comparator(
            pair, Standard(standard.rtol or None, standard.atol), Trial(Kind.FAR, run), reference
        )
        for found in map(comparator.compare, pair.results(run, pair.run_after(run), one_sided=False)):
            if not found.ok:
                return run.feeds, dataclasses.replace(found, name=f"{found.name} (with Grappler on)")
    return None


def _simplified(experiment: Experiment, trial: Trial, found: Comparison, is_elementwise: bool) -> Difference:
    """Fewer and rounder values that still show a difference."""
    pair, feeds = experiment.pair, trial.run.feeds
    if how := moved_variables.described(trial.run):
        return feeds, dataclasses.replace(found, name=f"{found.name} ({how})")

    def first_that_fails(attempts: Iterable[Arrays]) -> Difference:
        for other in attempts:
            with contextlib.suppress(TargetError):
                again = experiment.with_gradients(Trial(trial.kind, pair.before.run(other)))
                if failed := Outcome().first_failure(experiment.results_of(again, pair.run_after(again.run))):
                    return other, failed[1]
        return feeds, found

    if is_elementwise and len(found.index) == 1:
        # Try the element alone, and then its block: a kernel may round those two differently.
        start = found.index[0] // 16 * 16
        parts = found.index, slice(start, start + 16)
        feeds, found = first_that_fails({n: np.asarray(v[part]) for n, v in feeds.items()} for part in parts)
    for name in [name for name, value in feeds.items() if value.dtype.kind in "fc"]:
        with np.errstate(all="ignore"):
            rounder = [np.asarray(np.round(feeds[name], digits)) for digits in (0, 1)]
        if np.isfinite(rounder[1]).all():
            feeds, found = first_that_fails([feeds | {name: value} for value in rounder])
    return feeds, found
