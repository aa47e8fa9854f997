"""The record of a rewrite."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from metatf._tables import Table, Tabular
from metatf.meta.terms import Value
from metatf.rewriting.rules import Rule

_REFUSALS_SHOWN = 10


class Step(NamedTuple):
    """One rewrite. `before` and `after` are terms, or tuples of them for a rule with several outputs."""

    rule: Rule
    before: Value | tuple[Value, ...]
    after: Value | tuple[Value, ...]


class Refusal(NamedTuple):
    """A match whose replacement was not safe to make."""

    rule: Rule
    at: Value
    reason: str


class Trace(Tabular):
    """Pass one to `rewrite` to learn what happened. It prints as a table.

    A `tf.function` is rewritten again for each new kind of argument, and that adds to its trace.
    """

    def __init__(self) -> None:
        self.steps: list[Step] = []
        """Each rewrite, in order."""
        self.refused: list[Refusal] = []
        """Each refused match, with the reason."""
        self.counts: Counter[str] = Counter()
        """How often each rule fired, by name."""
        self.declined: Counter[str] = Counter()
        """How often each rule matched, but its guard said no or its function returned `None`."""
        self.times: defaultdict[str, float] = defaultdict(float)
        """The seconds spent on each rule, matching included."""
        self.graphs = 0
        """How many graphs and function bodies the rules have been applied to."""
        self.notes: list[str] = []
        """What `optimize` has to say: the sizes that it timed, and why it dropped a form."""

    def _table(self) -> Table:
        refusals = Counter(refusal.rule.name for refusal in self.refused)
        rows = [
            (name, self.counts[name], self.declined[name], refusals[name], f"{self.times[name] * 1000:.1f}")
            for name in sorted(self.times, key=lambda name: -self.counts[name])
        ]
        shown = self.refused[:_REFUSALS_SHOWN]
        lines = [f"refused {rule.name!r} at {at.name or at!r}: {reason}" for rule, at, reason in shown]
        if len(self.refused) > _REFUSALS_SHOWN:
            lines.append(f"... and {len(self.refused) - _REFUSALS_SHOWN} more in `refused`")
        if self.times and not self.graphs:
            lines.append("The function has no graph yet. It is rewritten when it is first called.")
        headings = ["rule", *(f">{heading:>8}" for heading in ("fired", "declined", "refused", "ms"))]
        return Table(headings, rows, notes=[*lines, *self.notes])
