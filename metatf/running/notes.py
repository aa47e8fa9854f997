"""`Notes`: what a run left out or made up, in sentences for a report."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from metatf._text import listed


@dataclasses.dataclass
class Notes:
    """Iterating over it gives the sentences."""

    remarks: list[str] = dataclasses.field(default_factory=list)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    """Each thing that did not run, with a reason that follows the word "as"; none if a remark gives it."""

    def skip(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            self.skipped.setdefault(name, reason.rstrip("."))

    def include(self, other: Notes) -> None:
        self.remarks += other.remarks
        self.skipped |= other.skipped

    def __iter__(self) -> Iterator[str]:
        yield from dict.fromkeys(self.remarks)
        for reason in filter(None, dict.fromkeys(self.skipped.values())):
            yield f"Left out, as {reason}: {listed(n for n, why in self.skipped.items() if why == reason)}."
