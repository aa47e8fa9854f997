"""`verify`: runs two targets on the same inputs, and says where they differ."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from metatf.errors import RunError, TargetError
from metatf.graph.targets.types import Target
from metatf.running import Runner, sizes
from metatf.running.arrays import Argument, Arrays, Gradients
from metatf.running.base import Run, Start
from metatf.running.notes import Notes
from metatf.verification import comparison, moves
from metatf.verification.comparison import Comparison, Unchecked, failure, unchecked
from metatf.verification.domain import never_filled, never_finite
from metatf.verification.doubts import doubts_about, unsteady_outputs
from metatf.verification.parts import Part, Route
from metatf.verification.report import Verification
from metatf.verification.routes import Routes
from metatf.verification.tolerances import Tolerances, Undecided
from metatf.verification.trials import Kind, Probes, Trial, main_trials, moved_trial


def verify(
    before: Target,
    after: Target,
    *args: Argument,
    gradients: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verification:
    """Run two targets on the same inputs, and compare their outputs and what else they do.

    Every trace of a function runs. A SavedModel runs as it would be saved, through both of TensorFlow's
    loaders, with all its signatures and functions; another stored graph goes through TensorFlow's importer.
    All of it runs with Grappler off and on, and shared variables also take other values than their present
    ones. `nan` and `inf` must be in the same places; integers, booleans and strings must be equal. What could
    not be compared makes the report not `ok`.

    Nothing is left behind. Variables and tables are put back, writes to files and queues are compared and not
    carried out, and what would come from an iterator, a queue or Python is generated like an input.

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
        TargetError: if `before` cannot run, or either has an effect that cannot be cut out. If only
            `after` fails on some inputs, that is a mismatch.
    """
    comparison.check_tolerances(rtol=rtol, atol=atol)
    findings = _Findings(Tolerances(rtol, atol), gradients)
    with Routes(before, after, args, findings.notes) as routes:
        for optimize in False, True:
            for route in routes.through_tensorflow(optimize):
                findings.examine(route)
            if not optimize:
                needs_copies = findings.needs_seeds or (not findings.has_run and routes.has_fallback)
            if needs_copies:
                findings.examine(routes.as_copies(optimize))
            for problem in routes.problems.values():
                findings.keep(problem, {}, "")
            if findings.is_settled:
                break
    return findings.report()


def quick_verify(
    before: Target, after: Target, *args: Argument, rtol: float | None = None, atol: float | None = None
) -> Verification:
    """As `verify`, without saving or TensorFlow's loaders."""
    findings = _Findings(Tolerances(rtol, atol), gradients=False)
    with Routes(before, after, args, findings.notes) as routes:
        findings.examine(routes.as_copies(optimize=False))
        if not findings.is_settled:
            findings.examine(routes.as_copies(optimize=True))
    return findings.report()


@dataclasses.dataclass
class _Record:
    """What one part gave in each trial."""

    part: Part
    trials: list[Trial]
    unsteady: list[str]
    gradients: dict[int, Gradients]
    """By the trial's position."""
    checksums: moves.Checksums
    after: list[Run | str] = dataclasses.field(default_factory=list)
    gradients_after: dict[int, Gradients | str] = dataclasses.field(default_factory=dict)
    moved: list[tuple[Kind, Start, Run | str]] = dataclasses.field(default_factory=list)
    """The second target's runs from moved variables, which the first has yet to make."""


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
        self._missed: dict[str, str] = {}
        """Why each part failed that must run in some route."""
        self._ran: set[str] = set()
        self._shapes: dict[str, sizes.Shapes] = {}
        self._runs = self._probes = 0

    @property
    def is_settled(self) -> bool:
        """Whether further runs could not change the verdict."""
        return not self._worst or not all(each.comparison.ok for each in self._worst.values())

    def examine(self, route: Route) -> None:
        """Run the first target, then the second, then compare. Only one is loaded at a time."""
        first = [part.pair.before for part in route.parts]
        with _closing(first):
            records = [record for part in route.parts if (record := self._record(part, route))]
        with _closing(part.pair.after for part in route.parts):
            for record in records:
                self._record_after(record)
        with _closing(first):  # A close call needs further runs.
            for record in records:
                self._finish_moved(record)
                self._compare(record, route)

    def _record(self, part: Part, route: Route) -> _Record | None:
        runner = part.pair.before
        runner.likely_shapes = self._shapes.get(part.name)
        try:
            trials = main_trials(runner)
            self._shapes[part.name] = runner.shapes
            unsteady = unsteady_outputs(runner, trials[0].run)
            gradients = self._gradients(part, trials)
            checksums = moves.checksums(runner) if part.is_needed and not route.optimize else {}
        except TargetError as error:
            if not part.is_extra:
                self._errors.append(error)
            self._miss(part, route.how, f"the first target fails ({str(error).rstrip('.')})")
            return None
        runs = [trial.run for trial in trials]
        if unsteady and part.is_extra:
            self._miss(part, "", "its results are random")
            return None
        if unsteady and route.is_loader:
            self.needs_seeds = True
            self.notes.skip([f"the values of {name} {route.how}" for name in unsteady], "they are random")
        self.has_run |= not part.is_extra
        self._ran |= {part.name, *(f"the signature {key}" for key in runner.signatures if not part.prefix)}
        self._runs = max(self._runs, len(trials))
        # Grappler regroups sums and products, and which of them overflow on huge values is then up to it.
        goes_far = not route.optimize
        probes = list(Probes(part.pair, runs, self.notes).trials(self._tolerances.atol is None, goes_far))
        self._probes = max(self._probes, len(probes))
        if not (part.is_extra or route.optimize or (unsteady and route.is_loader)):
            telling = [probe.run for probe in probes if probe.kind is Kind.EXACT]
            self._doubts += doubts_about(runner, runs, telling, unsteady)
        if part.is_needed and not route.optimize:
            self._note_gaps(part, runs, [probe.run for probe in probes])
        for index, probe in enumerate(probes, len(trials)):
            if self._wants_gradients and probe.kind in (Kind.SIZE, Kind.ROUND):
                with contextlib.suppress(RunError):
                    gradients[index] = runner.gradients(probe.run.feeds)
        return _Record(part, trials + probes, unsteady, gradients, checksums)

    def _miss(self, part: Part, how: str, reason: str) -> None:
        self.notes.skip([f"{part.name} {how}".strip()], reason)
        if part.is_needed:
            self._missed.setdefault(part.name, reason)

    def _note_gaps(self, part: Part, runs: list[Run], probes: list[Run]) -> None:
        """Note the results on which agreement would show nothing."""
        results = [
            run.outputs | run.effects | {f"variable {n}": v for n, v in run.updates.items()} for run in runs
        ]
        for name in never_finite(results):
            reason = "no finite value came of it. Pass inputs in its domain"
            self.keep(unchecked(part.prefix + name, reason), runs[0].feeds, "")
        for name in never_filled(part.pair.before, [run.outputs for run in (*runs, *probes)]):
            reason = "it was empty in every run. Pass inputs for which it has elements"
            self.keep(unchecked(part.prefix + name, reason), runs[0].feeds, "")
        if self._wants_gradients and any(name.startswith("EagerPyFunc") for name in runs[0].effects):
            self.keep(unchecked(f"{part.prefix}gradients", "they pass through a py_function"), {}, "")

    def _record_after(self, record: _Record) -> None:
        pair, feeds = record.part.pair, [trial.run.feeds for trial in record.trials]
        record.after = [pair.run_after(trial.run.feeds, trial.run.start) for trial in record.trials]
        record.gradients_after = {index: pair.gradients_after(feeds[index]) for index in record.gradients}
        if not isinstance(record.after[0], str):
            ways = moves.moves(pair, record.checksums)
            record.moved = [(kind, start, pair.run_after(feeds[0], start)) for kind, start in ways]

    def _finish_moved(self, record: _Record) -> None:
        """Which variables are shared shows only once the second target has run, so the first follows it."""
        count = len(record.trials)
        for kind, start, after in record.moved:
            if trial := moved_trial(record.part.pair.before, kind, record.trials[0].run, start):
                record.trials.append(trial)
                record.after.append(after)
        if record.moved and len(record.trials) == count:
            self.notes.skip(["other values of the variables"], "the first target ran on none that were tried")

    def _gradients(self, part: Part, trials: list[Trial]) -> dict[int, Gradients]:
        if not self._wants_gradients:
            return {}
        return {index: part.pair.before.gradients(trial.run.feeds) for index, trial in enumerate(trials)}

    def _compare(self, record: _Record, route: Route) -> None:
        pair = record.part.pair
        for index, (trial, after) in enumerate(zip(record.trials, record.after, strict=True)):
            results = pair.values(trial.run, after)
            # A change may round away on one side only, and a moved variable be of use to one side only.
            if not trial.kind.is_ordinary or trial.kind is Kind.MOVED:
                results = [r for r in results if r.initial is None or not isinstance(r.after, str)]
            if index in record.gradients:
                results += pair.gradients(record.gradients[index], record.gradients_after[index])
            for result in results:
                name = record.part.prefix + result.name
                has_failed = name in self._worst and _rank(self._worst[name].comparison)[0]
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
                    self.keep(found, trial.run.feeds, ", ".join(filter(None, [route.how, _when(trial.run)])))
        self._doubts += pair.doubts(trial.run for trial in record.trials)
        self.notes.include(pair.notes)
        self.notes.include(pair.before.notes)

    def keep(self, found: Comparison, feeds: Arrays, route: str) -> None:
        """Remember a comparison, if it is the worst of its output so far."""
        if found.name not in self._worst or _rank(found) > _rank(self._worst[found.name].comparison):
            self._worst[found.name] = _Worst(found, feeds, route)

    def report(self) -> Verification:
        if not self.has_run and self._errors:
            raise self._errors[0]
        for name, reason in self._missed.items():
            if name not in self._ran:
                self.keep(unchecked(name, reason), {}, "")
        worst = max(self._worst.values(), key=lambda each: _rank(each.comparison), default=None)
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


def _rank(found: Comparison) -> tuple[bool, float]:
    """A difference is worse than a gap, and that than agreement."""
    return not (found.ok or isinstance(found, Unchecked)), found.excess


def _when(run: Run) -> str:
    if any(map(callable, run.start.values())):
        return "with the shared variables moved from their present values"
    return "in a second call, on the state that a first one left" if run.start else ""


def _closing(runners: Iterable[Runner]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for runner in runners:
        stack.enter_context(runner)
    return stack
