"""`Verification`: what `verify` found, as text and as JSON values."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from metatf._text import Json, counted, listed, strict_json
from metatf.errors import printable_lines
from metatf.verification import comparison
from metatf.verification.comparison import Comparison, Unchecked

_LISTED_VALUES = 64


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Verification:
    """What `verify` found. It is true if `ok`, and prints as a short report.

    Attributes:
        outputs: For each output, changed variable and gradient, its worst comparison over all runs.
        worst: The one of those that is furthest from agreeing.
        inputs: The inputs on which it was.
        route: Which of TensorFlow's loaders it was in, if any, and whether in a second call.
        runs: How many sets of given or ordinary inputs were compared.
        probes: How many further sets, of other sizes and from the range of each dtype.
        skipped: What did not run. `notes` says why.
        doubts: Why agreement means little, if so: random ops, or outputs that ignore the inputs.
        notes: The doubts, and then what was left out or made up.
    """

    outputs: Mapping[str, Comparison]
    worst: Comparison | None
    inputs: Mapping[str, np.ndarray]
    route: str
    runs: int
    probes: int
    skipped: tuple[str, ...]
    doubts: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether there was something to compare, and all of it was compared and agrees."""
        return self.worst is not None and self.worst.ok

    def __bool__(self) -> bool:
        return self.ok

    def as_dict(self) -> dict[str, Json]:
        """The report in values that JSON can hold. An input of over 64 elements has no `values`."""

        def row(found: Comparison) -> dict[str, object]:
            return {"ok": found.ok, **vars(found)}

        def described(value: np.ndarray) -> dict[str, object]:
            values = {"values": value} if value.size <= _LISTED_VALUES else {}
            return {"dtype": value.dtype.name, "shape": value.shape, **values}

        fields = vars(self) | {
            "worst": self.worst and row(self.worst),
            "inputs": {name: described(value) for name, value in self.inputs.items()},
            "outputs": list(map(row, self.outputs.values())),
        }
        return {"ok": self.ok} | {key: strict_json(value) for key, value in fields.items()}

    def __repr__(self) -> str:
        lines = [self._verdict() + (f"; skipped {listed(self.skipped, 4)}" if self.skipped else "")]
        if self.worst is not None and not self.ok:
            lines.append(f"  {self.worst}")
            if self.route:
                lines.append(f"    {self.route}")
            lines += [f"    with {name} = {comparison.shown(v)}" for name, v in list(self.inputs.items())[:8]]
            if others := [name for name, it in self.outputs.items() if not it.ok and it is not self.worst]:
                lines.append(f"  also: {listed(others)}")
        elif self.worst is not None and self.worst.excess:
            lines.append(f"  largest difference: {self.worst}")
        return printable_lines([*lines, *(f"  note: {note}" for note in self.notes)])

    def _verdict(self) -> str:
        if self.worst is None:
            return "not ok: there is no output to compare"
        count, effort = len(self.outputs), counted(self.runs, "run")
        if self.probes:
            effort += f" and {counted(self.probes, 'probe')}"
        if self.ok:
            verdict = f"ok: {counted(count, 'output')} {'agrees' if count == 1 else 'agree'} in {effort}"
            return f"{verdict}, with {counted(len(self.doubts), 'doubt')}" if self.doubts else verdict
        failed = [each for each in self.outputs.values() if not each.ok]
        if differing := sum(not isinstance(each, Unchecked) for each in failed):
            return f"not ok: {differing} of {count} outputs did not agree in {effort}"
        return f"not ok: {listed(each.name for each in failed)} could not be compared"
