"""The ways for a rule to find its places other than by a pattern: by op types, a relation or a plan."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any, TypeAlias

import tensorflow as tf
from unification import reify

from metatf import _tf
from metatf.errors import TermError
from metatf.graph.program import Body
from metatf.graph.program.replacing import Plan
from metatf.meta.logic.stand_ins import unknown_variables, without_defaults
from metatf.meta.terms import Bindings, Term, Value, is_var, var
from metatf.ops.families import Family, OpTypes
from metatf.ops.library import suggestion
from metatf.rewriting import forms
from metatf.rewriting.compiler import as_pattern
from metatf.rewriting.functions import Functions
from metatf.rewriting.guards import until_declined
from metatf.rewriting.machine import Machine
from metatf.rewriting.matching import Match, Searcher
from metatf.rewriting.scope import Scope
from metatf.rewriting.subject import Subject

WrittenTypes: TypeAlias = "str | type[Family] | Set[str] | Sequence[WrittenTypes]"
"""The name of an op type, an op family, a set of names, or a list of any of these."""

Relation = Callable[[Term, Term], Callable[[Bindings], Iterable[Bindings]]]
"""A miniKanren goal of a tensor and what may replace it."""

Planner = Callable[[Body, Functions], Iterable[Plan]]
"""A function that reads a whole body, and gives the sets of replacements to make in it."""

_LEFT_SIDES = 8
"""How many left sides to take from a relation, which may have infinitely many."""


def names_op_types(written: object) -> bool:
    """Whether a rule's first argument is meant as op types, and not as a pattern."""
    if isinstance(written, list | tuple):
        return any(map(names_op_types, written))
    return isinstance(written, str | Set) or (isinstance(written, type) and issubclass(written, Family))


def op_types(written: Any) -> OpTypes:
    """The set of these types, which includes those that join one of its families later."""
    if isinstance(written, str) and " " in written.strip():
        written = written.split()
    if isinstance(written, list | tuple):
        parts = list(map(op_types, written))
        return OpTypes(lambda: itertools.chain(*parts))
    if not names_op_types(written):
        raise TermError(
            f"Op types are names such as 'MatMul', op families, or lists of both, not {written!r}."
        )
    if isinstance(written, str) and _tf.registered_op_def(written) is None:
        raise TermError(f"TensorFlow has no op type {written!r}.{suggestion(written, dir(tf.raw_ops))}")
    return OpTypes(lambda: [written] if isinstance(written, str) else getattr(written, "types", written))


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
