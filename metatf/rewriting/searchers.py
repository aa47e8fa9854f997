"""Searchers: the half of a rule that finds where it applies, by a pattern, a relation or a plan."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from unification import reify

from metatf.errors import TermError
from metatf.graph.program.body import Body
from metatf.graph.program.replacing import Plan
from metatf.meta.logic.stand_ins import unknown_variables, without_defaults
from metatf.meta.terms.core import Value
from metatf.meta.terms.types import Bindings, Term
from metatf.meta.terms.variables import is_var, var
from metatf.rewriting import forms, misses
from metatf.rewriting.compiler import as_pattern
from metatf.rewriting.functions import Functions
from metatf.rewriting.guards import until_declined
from metatf.rewriting.machine import Machine
from metatf.rewriting.matching import Match, Pattern
from metatf.rewriting.scope import Scope
from metatf.rewriting.subject import Subject

Relation = Callable[[Term, Term], Callable[[Bindings], Iterable[Bindings]]]
"""A miniKanren goal of a tensor and what may replace it."""

Planner = Callable[[Body, Functions], Iterable[Plan]]
"""A function that reads a whole body, and gives the sets of replacements to make in it."""

_LEFT_SIDES = 8
"""How many left sides to take from a relation, which may have infinitely many."""
_EQ_IS_SYNTACTIC = (
    "But eq is syntactic: operands must be in the order written, and a variable that is used twice must be "
    "one tensor, not two equal constants. Use matcho, or merge equal constants first with SIMPLIFY."
)


class Searcher(Pattern):
    """Finds the matches of a pattern."""

    reads_whole_body = False
    """Whether its matches come from a whole body at once, with replacements that go in as they are."""

    @property
    def is_local(self) -> bool:
        """Whether it can be tried at one tensor alone, as a sweep and an e-graph do."""
        return len(self.terms) == 1 and not self.reads_whole_body

    @property
    def outline(self) -> tuple[Term, ...]:
        """Patterns for what it matches, from which `check_rule` builds instances."""
        return self.terms

    def why_no_match(self, bodies: Sequence[Body], opening: str) -> list[str]:
        """The lines that `explain` gives if nothing in these bodies matches."""
        return [misses.nearest_in(self, bodies, opening)]


class RelationSearcher(Searcher):
    """Matches any tensor that a relation has an answer for."""

    def __init__(self, relation: Relation) -> None:
        if not callable(relation):
            raise TermError(f"A relation is a function of two terms that returns a goal, not {relation!r}.")
        super().__init__(var())
        self.source = relation

    def matches(self, value: Value, subject: Subject, machine: Machine | None = None) -> Iterator[Match]:
        for match in super().matches(value, subject, machine):
            answers = until_declined(self._answers, value)
            for first in itertools.islice(answers, 1):
                match.found = itertools.chain([first], answers)
                yield match

    def _answers(self, before: Term) -> Iterator[tuple[Value]]:
        after, name = var(), name_of(self.source)
        goal = self.source(before, after)
        if not callable(goal):
            raise TermError(f"The relation {name!r} must return a goal, but it returned {goal!r}.")
        for state in goal({}):
            term = as_pattern(reify(after, state))
            if unknown := unknown_variables(term):
                raise TermError(f"The relation {name!r} leaves {unknown[0]} unknown in its answer.")
            yield (without_defaults(term),)

    @functools.cached_property
    def outline(self) -> tuple[Term, ...]:
        """The first few left sides that the relation gives when neither side is known, if it gives any."""
        before, found = var(), []
        with contextlib.suppress(Exception):  # many relations need a tensor to look at
            for state in itertools.islice(self.source(before, var())({}), _LEFT_SIDES):
                found.append(as_pattern(reify(before, state)))
        sides = tuple(term for term in found if not is_var(term))
        return (forms.AnyOf(sides),) if len(sides) > 1 else sides or self.terms

    def why_no_match(self, bodies: Sequence[Body], opening: str) -> list[str]:
        lines = [f"{opening} does not fire: its relation has no answer for any tensor."]
        if self.outline is self.terms:
            return lines
        left = Pattern(self.outline[0])
        opening = f"Its left side is {left.written!r}. The pattern"
        found = [match for body in bodies for _, matches in left.search(Scope(body)) for match in matches]
        if found:
            return [*lines, f"{opening} {misses.matches_at(found[0])}.", _EQ_IS_SYNTACTIC]
        return [*lines, misses.nearest_in(left, bodies, opening)]


class BodySearcher(Searcher):
    """Matches any set of tensors and ops that a function of the whole body plans to replace."""

    reads_whole_body = True

    def __init__(self, planner: Planner) -> None:
        if not callable(planner):
            raise TermError(f"A plan is a function of a body and the program's functions, not {planner!r}.")
        super().__init__(var())
        self.source = planner

    def matches(self, value: Value, subject: Subject, machine: Machine | None = None) -> Iterable[Match]:
        return ()

    def search(self, scope: Scope) -> Iterator[tuple[Value, Iterator[Match]]]:
        for plan in filter(None, until_declined(self.source, scope.body, scope.functions)):
            old, new = zip(*plan, strict=True)
            match = Match(old, self, [old[0]] * self.size, scope)
            match.found = [new]
            yield old[0], iter([match])


def name_of(relation: Relation) -> str:
    return getattr(relation, "__name__", type(relation).__name__)
