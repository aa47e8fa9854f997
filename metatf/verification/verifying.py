"""`verify`: runs two targets on the same inputs, and says where they differ."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from metatf.errors import RunError, TargetError
from metatf.extend import Argument, Arrays, Gradients, Notes, Run, Runner, Target, unwatched_effects
from metatf.verification import comparison
from metatf.verification.comparison import Comparison, failure
from metatf.verification.doubts import doubts_about, unsteady_outputs
from metatf.verification.report import Verification
from metatf.verification.routes import Part, Route, Routes
from metatf.verification.tolerances import Tolerances, Undecided
from metatf.verification.trials import Kind, Probes, Trial, main_trials


def verify(
    before: Target,
    after: Target,
    *args: Argument,
    gradients: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verification:
    """Run two targets on the same inputs, and compare their outputs and what they do to variables.

    Every trace of a function runs. A SavedModel runs as it would be saved, through both of TensorFlow's
    loaders, with all its signatures and functions; another stored graph goes through TensorFlow's importer.
    Grappler is off, and variables are left as they were. `nan` and `inf` must be in the same places;
    integers, booleans and strings must be equal.

    Args:
        before: A term, tensor, nest, graph, loaded file, function or Keras model.
        after: Another, of any kind. Inputs and outputs are paired by name, else in order.
        *args: A function's arguments, or for tensors and graphs one dict of feeds. Inputs that are not given
            are generated with a fixed seed, in several sizes and across the range of their dtypes.
        gradients: Also compare each output's gradients with respect to the inputs and variables.
        rtol: The relative tolerance: by default 1e-4 for float32, 1e-9 for float64, 1e-2 for float16 and
            5e-2 for bfloat16.
        atol: The absolute tolerance: by default it follows each element's own scale.

    Returns:
        A report with `ok`, the `worst` output with its `inputs`, what it `skipped`, `notes` and `as_dict()`.

    Raises:
        TargetError: if `before` cannot run. If only `after` fails on some inputs, that is a mismatch.
    """
    comparison.check_tolerances(rtol=rtol, atol=atol)
    findings = _Findings(Tolerances(rtol, atol), gradients)
    with Routes(before, after, args, findings.notes) as routes:
        for route in routes.through_tensorflow():
            findings.examine(route)
        if findings.needs_seeds or (not findings.has_run and routes.has_fallback):
            findings.examine(routes.as_copies())
        for name, problem in routes.problems.items():
            findings.keep(failure(name, problem), {}, "")
    return findings.report()


def quick_verify(
    before: Target, after: Target, *args: Argument, rtol: float | None = None, atol: float | None = None
) -> Verification:
    """As `verify`, without saving or TensorFlow's loaders."""
    findings = _Findings(Tolerances(rtol, atol), gradients=False)
    with Routes(before, after, args, findings.notes) as routes:
        findings.examine(routes.as_copies())
    return findings.report()


@dataclasses.dataclass
class _Record:
    """What one part gave in each trial."""

    part: Part
    trials: list[Trial]
    unsteady: list[str]
    gradients: dict[int, Gradients]
    """By the trial's position."""
    after: list[Run | str] = dataclasses.field(default_factory=list)
    gradients_after: dict[int, Gradients | str] = dataclasses.field(default_factory=dict)


class _Worst(NamedTuple):
    comparison: Comparison
    feeds: Arrays
    route: str


class _Findings:
    def __init__(self, tolerances: Tolerances, gradients: bool) -> None:
        self._tolerances, self._wants_gradients = tolerances, gradients
        self.notes = Notes()
        self.has_run = False
        """Whether any of the first target's main work has run."""
        self.needs_seeds = False
        """Whether a loader gave random outputs, which only a seeded copy can compare."""
        self._doubts: list[str] = []
        self._undecided: dict[str, str] = {}
        self._errors: list[TargetError] = []
        self._worst: dict[str, _Worst] = {}
        self._runs = self._probes = 0

    def examine(self, route: Route) -> None:
        """Run the first target, then the second, then compare. Only one is loaded at a time."""
        first = [part.pair.before for part in route.parts]
        with _closing(first):
            records = [record for part in route.parts if (record := self._record(part, route))]
        with _closing(part.pair.after for part in route.parts):
            for record in records:
                pair, feeds = record.part.pair, [trial.run.feeds for trial in record.trials]
                record.after = [pair.run_after(trial.run.feeds, trial.run.start) for trial in record.trials]
                record.gradients_after = {
                    index: pair.gradients_after(feeds[index]) for index in record.gradients
                }
        with _closing(first):  # A close call needs further runs.
            for record in records:
                self._compare(record, route)

    def _record(self, part: Part, route: Route) -> _Record | None:
        runner = part.pair.before
        try:
            trials = main_trials(runner)
            unsteady = unsteady_outputs(runner, trials[0].run)
            gradients = self._gradients(part, trials)
        except TargetError as error:
            if not part.is_extra:
                self._errors.append(error)
            self.notes.skip(
                [f"{part.name} {route.how}".strip()], f"the first target fails ({str(error).rstrip('.')})"
            )
            return None
        runs = [trial.run for trial in trials]
        if unsteady and part.is_extra:
            self.notes.skip([part.name], "its results are random")
            return None
        if unsteady and route.is_loader:
            self.needs_seeds = True
            self.notes.skip([f"the values of {name} {route.how}" for name in unsteady], "they are random")
        elif not part.is_extra:
            self._doubts += doubts_about(runner, runs, unsteady)
        effects = unwatched_effects([*runner.ops, *part.pair.after.ops])
        self.notes.skip((f"the effect of {op_type}" for op_type in effects), "only variables are watched")
        self.has_run |= not part.is_extra
        self._runs = max(self._runs, len(trials))
        probes = list(Probes(part.pair, runs, self.notes).trials(self._tolerances.atol is None))
        self._probes = max(self._probes, len(probes))
        for index, probe in enumerate(probes, len(trials)):
            if self._wants_gradients and probe.kind in (Kind.SIZE, Kind.ROUND):
                with contextlib.suppress(RunError):
                    gradients[index] = runner.gradients(probe.run.feeds)
        return _Record(part, trials + probes, unsteady, gradients)

    def _gradients(self, part: Part, trials: list[Trial]) -> dict[int, Gradients]:
        if not self._wants_gradients:
            return {}
        return {index: part.pair.before.gradients(trial.run.feeds) for index, trial in enumerate(trials)}

    def _compare(self, record: _Record, route: Route) -> None:
        pair = record.part.pair
        for index, (trial, after) in enumerate(zip(record.trials, record.after, strict=True)):
            results = pair.values(trial.run, after)
            if not trial.kind.is_ordinary:  # A change may then round away on one side only.
                results = [r for r in results if r.initial is None or not isinstance(r.after, str)]
            if index in record.gradients:
                results += pair.gradients(record.gradients[index], record.gradients_after[index])
            for result in results:
                name = record.part.prefix + result.name
                has_failed = name in self._worst and not self._worst[name].comparison.ok
                if has_failed and trial.kind is not Kind.RUN:
                    continue  # Ordinary values make the plainest example.
                if result.name in record.unsteady and not isinstance(result.after, str):
                    if route.is_loader:
                        continue
                    found = failure(name, "it is random, so its values cannot be compared")
                else:
                    found = self._tolerances.compare(result._replace(name=name), trial, pair.before)
                if isinstance(found, Undecided):
                    self._undecided.setdefault(name, str(found.problem))
                elif not found.ok or trial.kind.is_ordinary:
                    when = (
                        "in a second call, on the variables that a first one left" if trial.run.start else ""
                    )
                    self.keep(found, trial.run.feeds, ", ".join(filter(None, [route.how, when])))
        self._doubts += pair.doubts(trial.run for trial in record.trials)
        self.notes.include(pair.notes)
        self.notes.include(pair.before.notes)

    def keep(self, found: Comparison, feeds: Arrays, route: str) -> None:
        """Remember a comparison, if it is the worst of its output so far."""
        if found.name not in self._worst or found.excess > self._worst[found.name].comparison.excess:
            self._worst[found.name] = _Worst(found, feeds, route)

    def report(self) -> Verification:
        if not self.has_run and self._errors:
            raise self._errors[0]
        worst = max(self._worst.values(), key=lambda each: each.comparison.excess, default=None)
        doubts = [*self._doubts, *self._undecided.values()]
        return Verification(
            outputs={name: each.comparison for name, each in self._worst.items()},
            worst=worst.comparison if worst else None,
            inputs=worst.feeds if worst else {},
            route=worst.route if worst else "",
            runs=self._runs,
            probes=self._probes,
            skipped=tuple(dict.fromkeys(self.notes.skipped)),
            doubts=tuple(dict.fromkeys(doubts)),
            notes=tuple(dict.fromkeys([*doubts, *self.notes])),
        )


def _closing(runners: Iterable[Runner]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for runner in runners:
        stack.enter_context(runner)
    return stack
