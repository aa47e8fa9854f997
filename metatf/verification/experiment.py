"""`Experiment`: the differential test of one pair of programs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from metatf.errors import RunError
from metatf.ops.examples import Shape
from metatf.running import Run
from metatf.verification import moved_variables
from metatf.verification.comparator import Comparator
from metatf.verification.inputs import InputGenerator
from metatf.verification.pairing import Pair, Result
from metatf.verification.standards import Kind, Standard, Trial
from metatf.verification.widening import Reference

_WITH_GRADIENTS = (Kind.RUN, Kind.SIZE, Kind.TIE, Kind.EXTREME)


class Experiment:
    """It works in three steps, so that only one program need be loaded at a time.

    The first program runs on creation, which raises if it cannot, and in `probe`. The second runs in
    `run_second`. `results` may run the first again.
    """

    def __init__(
        self, pair: Pair, standard: Standard, shapes: Mapping[str, Shape], seed: int = 0, moves: bool = True
    ) -> None:
        """`shapes` are those of the inputs to vary. With `moves`, shared variables take other values too."""
        self.pair, self.standard, self.reference = pair, standard, Reference(pair)
        self._inputs = InputGenerator(pair, standard, shapes, seed)
        self.runs = [self.with_gradients(trial) for trial in self._inputs.runs()]
        self.probes: list[Trial] = []
        self._checksums = moved_variables.checksums(pair.before) if moves else {}
        self._second: list[Run | str] = []
        self._moved: list[tuple[Trial, Run | str]] = []

    def with_gradients(self, trial: Trial) -> Trial:
        if self.standard.gradients and trial.kind in _WITH_GRADIENTS:
            trial.run.gradients = self.pair.before.gradients(trial.run.feeds)
        return trial

    def probe(self, goes_far: bool = True, resizes: bool = True) -> None:
        self.probes = list(self._inputs.probes(goes_far, resizes))
        for trial in self.probes:
            with contextlib.suppress(RunError):
                self.with_gradients(trial)

    def run_second(self) -> None:
        self._second = [self.pair.run_after(trial.run) for trial in (*self.runs, *self.probes)]
        if not isinstance(self._second[0], str):  # Which variables are shared is known only now.
            for kind, overrides in moved_variables.moves(self.pair, self._checksums, self.standard):
                wanted = Run(self.runs[0].run.feeds, overrides)
                self._moved.append((Trial(kind, wanted), self.pair.run_after(wanted)))

    def results(self) -> Iterator[tuple[Result, Comparator]]:
        """Each result of each trial, with the comparator to judge it by."""
        for trial, second in zip((*self.runs, *self.probes), self._second, strict=True):
            yield from self.results_of(trial, second)
        probe = self._inputs.probe
        moved = [
            (t, second) for (kind, run, _), second in self._moved for t in probe(kind, {}, 1, run.overrides)
        ]
        if self._moved and not moved:
            self.pair.notes.skip(
                ["other values of the variables"], "the first target ran on none that were tried"
            )
        for trial, second in moved:
            yield from self.results_of(trial, second)

    def results_of(self, trial: Trial, second: Run | str) -> list[tuple[Result, Comparator]]:
        comparator = Comparator(self.pair, self.standard, trial, self.reference)
        # On unusual values, a change to a variable may round away in only one of the programs.
        is_usual = trial.kind.is_ordinary and not moved_variables.were_moved(trial.run)
        return [(result, comparator) for result in self.pair.results(trial.run, second, one_sided=is_usual)]
