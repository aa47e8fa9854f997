"""`verify`: runs two targets on the same inputs, and says where they differ."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from metatf.errors import TargetError
from metatf.graph.targets import Target
from metatf.ops.examples import Shape
from metatf.running import Argument, Arrays, Notes, Runner
from metatf.verification import moved_variables, weak_evidence
from metatf.verification.comparison import Comparison, Doubt, Unchecked, failure, unchecked
from metatf.verification.execution_paths import ExecutionPath, Planner, Task
from metatf.verification.experiment import Experiment
from metatf.verification.report import Verification
from metatf.verification.standards import Kind, Standard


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
    findings = _Findings(Standard(rtol, atol, gradients))
    with Planner(before, after, args, findings.notes) as planner:
        return findings.report_on(planner, uses_loaders=True)


def quick_verify(before: Target, after: Target, *args: Argument, fixed_draws: bool = False) -> Verification:
    """As `verify`, without saving or TensorFlow's loaders. `fixed_draws` is that of `runner_for`."""
    findings = _Findings(Standard())
    return findings.report_on(Planner(before, after, args, findings.notes, fixed_draws=fixed_draws))


class _Worst(NamedTuple):
    comparison: Comparison
    feeds: Arrays
    route: str


class _Findings:
    """Runs an experiment for each task, and keeps the worst comparison of each result."""

    def __init__(self, standard: Standard) -> None:
        self._standard, self.notes = standard, Notes()
        self._has_run = False
        """Whether any of the first target's main work has run."""
        self._needs_seeds = False
        """Whether a loader gave random outputs, which only a seeded copy can compare."""
        self._doubts: dict[str, str] = {}
        """By their text, or by the result that they concern."""
        self._errors: list[TargetError] = []
        self._worst: dict[str, _Worst] = {}
        self._missed: dict[str, str] = {}
        """Why each needed task failed. It counts only if the task ran in no other way."""
        self._ran: set[str] = set()
        self._shapes: dict[str, dict[str, Shape]] = {}
        self._runs = self._probes = 0

    def report_on(self, planner: Planner, uses_loaders: bool = False) -> Verification:
        """Examine each path without Grappler and then, unless the verdict is already known, with it."""
        for optimize in False, True:
            planner.optimize = optimize
            for path in planner.through_tensorflow() if uses_loaders else ():
                self._examine(path, optimize)
            if not optimize:
                was_refused = not self._has_run and planner.has_fallback
                needs_copies = not uses_loaders or self._needs_seeds or was_refused
            if needs_copies:
                self._examine(ExecutionPath(planner.as_copies()), optimize)
            for problem in planner.problems.values():
                self._keep(problem)
            if not self._worst or not all(each.comparison.ok for each in self._worst.values()):
                break
        return self._report()

    def _examine(self, path: ExecutionPath, optimize: bool) -> None:
        """Run the first target, then the second, then compare. Only one is loaded at a time."""
        how = " ".join(filter(None, [path.loader, "with Grappler on" if optimize else ""]))
        with _closing(task.pair.before for task in path.tasks):
            started = [each for task in path.tasks if (each := self._start(task, path.loader, optimize, how))]
        with _closing(task.pair.after for task in path.tasks):
            for _, experiment, _ in started:
                experiment.run_second()
        with _closing(task.pair.before for task in path.tasks):  # A close call needs further runs.
            for task, experiment, unsteady in started:
                with experiment.reference:
                    self._compare(task, experiment, unsteady, path.loader, how)

    def _start(
        self, task: Task, loader: str, optimize: bool, how: str
    ) -> tuple[Task, Experiment, list[str]] | None:
        """Run the first target. The list has the outputs that change from run to run."""
        runner, is_thorough = task.pair.before, task.is_needed and not optimize
        runner.likely_shapes = self._shapes.get(task.name)
        try:
            self._shapes[task.name] = runner.shapes
            experiment = Experiment(task.pair, self._standard, runner.shapes, moves=is_thorough)
            unsteady = weak_evidence.unsteady_outputs(runner, experiment.runs[0].run)
        except TargetError as error:
            self._errors += [] if task.is_extra else [error]
            self._miss(task, how, f"the first target fails ({str(error).rstrip('.')})")
            return None
        if unsteady and task.is_extra:
            self._miss(task, "", "its results are random")
            return None
        if unsteady and loader:
            self._needs_seeds = True
            self.notes.skip([f"the values of {name} {how}" for name in unsteady], "they are random")
        self._has_run |= not task.is_extra
        self._ran |= {task.name, *(f"the signature {key}" for key in runner.signatures if not task.prefix)}
        # Grappler regroups sums and products, which changes whether huge values overflow.
        experiment.probe(goes_far=not optimize)
        self._runs = max(self._runs, len(experiment.runs))
        self._probes = max(self._probes, len(experiment.probes))
        if not (task.is_extra or optimize or (unsteady and loader)):
            self._doubts |= {doubt: doubt for doubt in weak_evidence.doubts_about(experiment, unsteady)}
        for name, reason in weak_evidence.gaps_in(experiment) if is_thorough else ():
            self._keep(unchecked(task.prefix + name, reason), experiment.runs[0].run.feeds)
        return task, experiment, unsteady

    def _miss(self, task: Task, how: str, reason: str) -> None:
        self.notes.skip([f"{task.name} {how}".strip()], reason)
        if task.is_needed:
            self._missed.setdefault(task.name, reason)

    def _compare(
        self, task: Task, experiment: Experiment, unsteady: list[str], loader: str, how: str
    ) -> None:
        for result, comparator in experiment.results():
            name, (kind, run, _) = task.prefix + result.name, comparator.trial
            if kind is not Kind.RUN and name in self._worst and _rank(self._worst[name].comparison)[0]:
                continue  # It has failed already, and ordinary values make the plainest example.
            if result.name not in unsteady or isinstance(result.after, str):
                found = dataclasses.replace(comparator.compare(result), name=name)
            elif loader:
                continue  # A seeded copy will compare it.
            else:
                found = failure(name, "it is random, so its values cannot be compared")
            if isinstance(found, Doubt):
                self._doubts.setdefault(name, str(found.problem))
            elif not found.ok or kind.is_ordinary:
                self._keep(found, run.feeds, ", ".join(filter(None, [how, moved_variables.described(run)])))
        for doubt in task.pair.doubts(trial.run for trial in (*experiment.runs, *experiment.probes)):
            self._doubts[doubt] = doubt
        self.notes.include(task.pair.notes)
        self.notes.include(task.pair.before.notes)

    def _keep(self, found: Comparison, feeds: Arrays | None = None, route: str = "") -> None:
        """Remember a comparison, if it is the worst of its result so far."""
        if found.name not in self._worst or _rank(found) > _rank(self._worst[found.name].comparison):
            self._worst[found.name] = _Worst(found, feeds or {}, route)

    def _report(self) -> Verification:
        if not self._has_run and self._errors:
            raise self._errors[0]
        for name, reason in self._missed.items():
            if name not in self._ran:
                self._keep(unchecked(name, reason))
        worst = max(self._worst.values(), key=lambda each: _rank(each.comparison), default=None)
        return Verification(
            outputs={name: each.comparison for name, each in self._worst.items()},
            worst=worst.comparison if worst else None,
            inputs=worst.feeds if worst else {},
            route=worst.route if worst else "",
            runs=self._runs,
            probes=self._probes,
            skipped=tuple(self.notes.skipped),
            doubts=tuple(self._doubts.values()),
            notes=(*self._doubts.values(), *self.notes),
        )


def _rank(found: Comparison) -> tuple[bool, float]:
    """A difference is worse than a result that was not compared, and that is worse than agreement."""
    return not (found.ok or isinstance(found, Unchecked)), found.excess


def _closing(runners: Iterable[Runner]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for runner in runners:
        stack.enter_context(runner)
    return stack
