"""Counts the rewrites in one body, so that rules that never settle are stopped and named."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from metatf import limits
from metatf.errors import RewriteError
from metatf.meta.terms.core import Op, Value
from metatf.rewriting.matching import place
from metatf.rewriting.rule_set import RuleSet
from metatf.rewriting.rules import Rule
from metatf.rewriting.trace import Step


class StepCounter:
    """The rewrites made so far in a body of `size` ops."""

    site: Op
    """The op of the original body at which the current chain of rewrites began."""

    def __init__(self, rules: RuleSet, size: int) -> None:
        self.count = 0
        self._trace, self._max_steps = rules.trace, rules.max_steps
        self._most_at_a_site = limits.STEPS_PER_NODE + size
        self._last_site: Op | None = None
        self._at_last_site = 0
        self._recent: deque[str] = deque(maxlen=64)

    def add(self, rule: Rule, old: Sequence[Value], new: Sequence[Value]) -> None:
        """Note that `rule` has replaced `old` by `new`.

        Raises:
            RewriteError: if that was one step too many.
        """
        self.count += 1
        self._at_last_site = self._at_last_site + 1 if self.site is self._last_site else 1
        self._last_site = self.site
        self._recent.append(rule.name)
        if self._trace is not None:
            step = Step(rule, tuple(old), tuple(new)) if len(old) > 1 else Step(rule, old[0], new[0])
            self._trace.steps.append(step)
            self._trace.counts[rule.name] += 1
        if self._max_steps is None:
            if self._at_last_site > self._most_at_a_site:
                raise self.endless_error(f"{self._most_at_a_site:,} steps")
        elif self.count > self._max_steps:
            raise self.endless_error(f"max_steps={self._max_steps:,}", settles_later=True)

    def endless_error(self, count: str, settles_later: bool = False) -> RewriteError:
        """The error for rules that are still firing after `count`."""
        names = [repr(name) for name in dict.fromkeys(self._recent)]
        where = f"at {place(self._last_site or self.site)} ({count})"
        remedy = f"a `when=` guard, {'raise max_steps, ' if settles_later else ''}or pass once=True."
        if len(names) == 1:
            return RewriteError(f"rule {names[0]} keeps firing {where}.\nAdd {remedy}")
        verb = "keep firing" if settles_later else "undo each other"
        return RewriteError(
            f"rules {', '.join(names[:-1])} and {names[-1]} {verb} {where}.\nDrop one of them, add {remedy}"
        )
