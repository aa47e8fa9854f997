"""The rules of one rewrite, indexed by the types of op that they match, and the record of what they do."""

from __future__ import annotations

import copy
import functools
import operator
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

from metatf import limits
from metatf.errors import RewriteError, TermError, warn
from metatf.graph.program.callees import Callees
from metatf.meta.terms import Op, Value, identity_of, loops
from metatf.rewriting.law import Law, Rules, flattened
from metatf.rewriting.matching import place
from metatf.rewriting.rules import Rule
from metatf.rewriting.safety import InGradientFunction, Protected, Refused, SharedMemory
from metatf.rewriting.trace import Refusal, Step, Trace

_OPERAND_TYPE = operator.attrgetter("op.type")


class RuleSet:
    """The rules, options and trace that all passes of one rewrite share."""

    def __init__(
        self, rules: Rules, trace: Trace | None = None, once: bool = False, max_steps: int | None = None
    ) -> None:
        listed: list[Any] = flattened(rules, "rewrite takes rules")
        self.rules: list[Rule] = [rule.forwards if isinstance(rule, Law) else rule for rule in listed]
        for rule in self.rules:
            if not isinstance(rule, Rule):
                raise TermError(
                    f"rewrite takes rules, not {rule!r}. Put @rule above a function of the match, or wrap a "
                    "relation in Rule.from_relation."
                )
            if trace is not None:
                trace.times[rule.name] += 0.0
        self.keeps_gradients = all(rule.same_gradient for rule in self.rules)
        self.planning = [rule for rule in self.rules if rule.searcher.reads_whole_body]
        self.joint = [rule for rule in self.rules if len(rule.searcher.terms) > 1]
        self._single = [rule for rule in self.rules if rule.searcher.is_local]
        self.trace, self.once, self.max_steps = trace, once, max_steps
        self.memo: dict[Hashable, Any] = {}
        self.callees = Callees()
        self.by_type: dict[str, list[Rule]] = {}
        """What `for_type` has returned so far."""
        self._by_operands: dict[tuple[str, ...], list[Rule]] = {}
        self._warned: set[Rule] = set()
        self._refused: set[Hashable] = set()

    @functools.cached_property
    def first(self) -> RuleSet | None:
        """The rules that get a pass before the others. They share this set's trace and warnings."""
        rules = [rule for rule in self._single if rule.first]
        if not rules or self.once:
            return None
        subset = copy.copy(self)
        subset._single, subset.joint, subset.by_type, subset._by_operands = rules, [], {}, {}
        return subset

    def for_type(self, op_type: str) -> list[Rule]:
        """The rules with one pattern that may match an op of this type."""
        if op_type not in self.by_type:
            rules = [] if op_type in loops.MARKERS else self._single
            self.by_type[op_type] = [rule for rule in rules if rule.searcher.may_be_at(op_type)]
        return self.by_type[op_type]

    def for_op(self, op: Op) -> list[Rule]:
        """The rules with one pattern that the types of an op and of its operands allow."""
        key = op.type, *map(_OPERAND_TYPE, op.flat)
        found = self._by_operands.get(key)
        if found is None:
            found = [rule for rule in self.for_type(op.type) if rule.searcher.may_match(op.type, key[1:])]
            self._by_operands[key] = found
        return found

    def refuse(self, rule: Rule, at: Value, reason: Refused | str, function: str | None = None) -> None:
        """Record a refusal. Warn of each rule's first, unless skipping the place only loses a speed-up."""
        key = rule, function, at.name or identity_of(at)
        if self.trace is not None and key not in self._refused:  # a further pass meets the same place again
            self._refused.add(key)
            self.trace.refused.append(Refusal(rule, at, str(reason)))
        is_quiet = isinstance(reason, SharedMemory | InGradientFunction)
        is_quiet = is_quiet or (isinstance(reason, Protected) and rule.same_gradient)
        if not is_quiet and rule not in self._warned:
            self._warned.add(rule)
            warn(f"rule {rule.name!r} was refused at {place(at)}, which is unchanged: {reason}")


class StepCounter:
    """The rewrites made so far in a body of `size` ops. It stops and names rules that never settle."""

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
