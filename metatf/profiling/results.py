"""`Profile`: where the time went, by type, node and scope."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

from metatf._tables import Rows, Table, Tabular
from metatf.errors import TargetError
from metatf.profiling import exports
from metatf.profiling.attribution import Attribution
from metatf.profiling.kernels import wall_time

TOP_LEVEL = "(top level)"
_PICOSECONDS_PER_US = 1e6


@dataclasses.dataclass(frozen=True)
class TimeRow:
    """One line of a profile. `calls` and `time_us` are per run, and `share` is a fraction of the total."""

    name: str
    calls: float
    time_us: float
    share: float


@dataclasses.dataclass(frozen=True)
class NodeRow(TimeRow):
    """A line of `by_node`, which has the node's type or label too."""

    type: str


@dataclasses.dataclass(frozen=True)
class TimeChange:
    """One type's calls and microseconds per run in two profiles. They are 0 where a profile lacks it."""

    name: str
    calls_before: float
    calls_after: float
    before_us: float
    after_us: float

    @property
    def change_us(self) -> float:
        """How much longer it takes afterwards."""
        return self.after_us - self.before_us


_Line = TypeVar("_Line", TimeRow, TimeChange)


def _time_table(heading: str, rows: Sequence[TimeRow]) -> Table:
    types = ["type"] if heading == "node" else []

    def cells(row: TimeRow) -> list[str]:
        figures = _calls(row.calls), f"{row.time_us:,.1f}", f"{row.share:.1%}"
        return [row.name, *(getattr(row, key, "") for key in types), *figures]

    headings, bars = [heading, *types, ">calls", ">time_us", ">share"], [[row.time_us] for row in rows]
    return Table(headings, list(map(cells, rows)), cells(_total(TimeRow, rows)), bars=bars)


def _change_table(note: str, changes: Sequence[TimeChange]) -> Table:
    def cells(change: TimeChange) -> list[str]:
        times = f"{change.before_us:,.1f}", f"{change.after_us:,.1f}", f"{change.change_us:+,.1f}"
        return [change.name, f"{_calls(change.calls_before)} -> {_calls(change.calls_after)}", *times]

    headings = ["type", ">calls", ">before_us", ">after_us", ">change_us"]
    bars = [[change.before_us, change.after_us] for change in changes]
    return Table(headings, list(map(cells, changes)), cells(_total(TimeChange, changes)), [note], bars)


def _total(kind: type[_Line], lines: Sequence[_Line]) -> _Line:
    """A line named "total", with the sum of each figure."""
    figures = dataclasses.fields(kind)[1:]
    return kind("total", *(sum(getattr(line, figure.name) for line in lines) for figure in figures))


def _calls(count: float) -> str:
    return f"{count:,.2f}".rstrip("0").rstrip(".")


class Profile(Tabular):
    """What `profile` measured. It prints as the table of `by_type`, with bars in a notebook.

    Each view is a list of rows, slowest first, that prints as a table. The shares of each add up to 1.

    Attributes:
        runs: How many runs were timed.
        time_us: The time in all ops, per run. Ops that run side by side each count theirs.
        wall_us: The time from the start of a run to its end, with the profiler on.
        notes: Sentences on what was generated, left out or not found.
    """

    def __init__(self, space: XSpace, kernels: exports.Kernels, runs: int, notes: list[str]) -> None:
        self.runs = runs
        self.notes = notes
        self._space, self._kernels = space, kernels
        self._time = sum(kernel.own_time for kernel, _ in kernels)
        self.time_us = self._time / runs / _PICOSECONDS_PER_US
        self.wall_us = wall_time(space) / runs / _PICOSECONDS_PER_US
        exports.relabel(space, kernels)

    def by_type(self) -> Rows[TimeRow]:
        """A row for each op type or label. A fused kernel lists its parts: `MatMul+BiasAdd+Relu`."""
        return self._rows("type", TimeRow, lambda attribution: (attribution.type,))

    def by_node(self) -> Rows[TimeRow]:
        """A row for each node, with its `type`. A fused kernel has the name of its last op."""
        return self._rows("node", NodeRow, lambda attribution: (attribution.node, attribution.type))

    def by_scope(self, depth: int = 1) -> Rows[TimeRow]:
        """A row for each name scope, `depth` levels down. Ops outside any are under `(top level)`."""
        if not isinstance(depth, int) or depth < 1:
            raise TargetError(f"A scope's depth is a whole number from 1 up, not {depth!r}.")

        def scope(attribution: Attribution) -> tuple[str]:
            return ("/".join(attribution.path.split("/")[:-1][:depth]) or TOP_LEVEL,)

        return self._rows("scope", TimeRow, scope)

    def compare(self, other: Profile) -> Rows[TimeChange]:
        """Each type's calls and time in this profile (before) and in `other`, the largest change first."""
        if not isinstance(other, Profile):
            raise TargetError(f"A profile is compared with another, not with a {type(other).__name__}.")
        before, after = ({row.name: row for row in each.by_type()} for each in (self, other))
        absent = TimeRow("", 0, 0.0, 0.0)
        changes = []
        for name in before | after:
            old, new = before.get(name, absent), after.get(name, absent)
            changes.append(TimeChange(name, old.calls, new.calls, old.time_us, new.time_us))
        changes.sort(key=lambda change: (-abs(change.change_us), change.name))
        note = f"A run took {self.wall_us:,.1f} us before, {other.wall_us:,.1f} after."
        return Rows(changes, functools.partial(_change_table, note))

    def save(self, logdir: str | os.PathLike[str]) -> Path:
        """Add a run with these labels to a TensorBoard log folder, and return its `.xplane.pb` file.

        Raises:
            SaveError: if it cannot be written.
        """
        return exports.save_run(self._space, Path(logdir))

    def to_chrome_trace(self, path: str | os.PathLike[str]) -> Path:
        """Write every kernel's start and duration as JSON, for Perfetto or `chrome://tracing`.

        Raises:
            SaveError: if it cannot be written.
        """
        return exports.save_chrome_trace(self._space, self._kernels, Path(path))

    def _rows(
        self, heading: str, kind: Callable[..., TimeRow], key_of: Callable[[Attribution], tuple[str, ...]]
    ) -> Rows[TimeRow]:
        calls: Counter[tuple[str, ...]] = Counter()
        times: Counter[tuple[str, ...]] = Counter()
        for kernel, attribution in self._kernels:
            key = key_of(attribution)
            calls[key] += attribution.is_call
            times[key] += kernel.own_time
        rows = []
        for key, time in times.items():
            count = calls[key] / self.runs if calls[key] % self.runs else calls[key] // self.runs
            share = time / self._time if self._time else 0.0
            rows.append(kind(key[0], count, time / self.runs / _PICOSECONDS_PER_US, share, *key[1:]))
        rows.sort(key=lambda row: (-row.time_us, row.name))
        return Rows(rows, functools.partial(_time_table, heading))

    def _table(self) -> Table:
        summary = f"Per run, the mean of {self.runs}. A run took {self.wall_us:,.1f} us from start to end."
        return dataclasses.replace(self.by_type()._table(), notes=[summary, *self.notes])
