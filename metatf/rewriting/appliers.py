"""Appliers: the half of a rule that gives the replacements for a match."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from metatf.errors import TermError
from metatf.meta.convert.conversion import as_tensor
from metatf.meta.logic.stand_ins import unwritten_fields
from metatf.meta.logic.substitution import Substitution, open_ops, variables_in
from metatf.meta.terms.core import Value
from metatf.meta.terms.symbol import TFlowMetaSymbol
from metatf.meta.terms.types import Term, Var
from metatf.meta.terms.variables import is_form, is_var
from metatf.rewriting import forms
from metatf.rewriting.compiler import Written, as_pattern
from metatf.rewriting.matching import Match, Pattern

Replacement: TypeAlias = Written | tuple[Written, ...]
ReplacementFunction: TypeAlias = Callable[[Match], Replacement | Iterator[Replacement | None] | None]
Keep: TypeAlias = Callable[[Match, Any], object]


class Applier(abc.ABC):
    """A function from a match to any number of replacements, each a tuple with a term for each root."""

    looks_past_pattern = True
    """Whether a replacement may stand for more ops than the pattern spells out."""
    why_none = "its function returned None"
    """What `explain` says of a match that has no replacement."""

    @abc.abstractmethod
    def __call__(self, match: Match) -> Iterable[tuple[Value, ...]]: ...


def applier_for(replacement: Replacement | ReplacementFunction | Applier, pattern: Pattern) -> Applier:
    """The applier for the second argument of `Rule`."""
    if isinstance(replacement, Applier):
        return replacement
    return Computed(replacement, pattern) if is_function(replacement) else Template(replacement, pattern)


def is_function(replacement: object) -> bool:
    return callable(replacement) and not isinstance(replacement, TFlowMetaSymbol)


class Template(Applier):
    """Fills the variables of a term with what the match binds them to."""

    looks_past_pattern = False

    def __init__(self, written: Replacement, pattern: Pattern) -> None:
        self._written = written
        self._is_variable = is_var(written) and not is_form(written)
        self._terms = _outputs(written, pattern)
        self._open_ops = open_ops(self._terms)
        self._unwritten = unwritten_fields(self._terms)
        _check_bound(self._terms, {*pattern.slots, *self._unwritten})

    def __call__(self, match: Match) -> Iterable[tuple[Value, ...]]:
        if self._is_variable:  # the commonest replacement needs no substitution
            return ((as_pattern(match.term(self._written)),),)

        def lookup(variable: Var) -> object:
            if is_form(variable):
                return _built(variable, fill)
            return self._unwritten[variable] if variable in self._unwritten else match.term(variable)

        fill = Substitution(lookup)
        return (tuple(map(as_pattern, fill(self._terms, self._open_ops))),)

    def __repr__(self) -> str:
        return repr(self._written)


class Computed(Applier):
    """Calls a function of the match. What it returns or yields may hold the pattern's variables."""

    def __init__(self, function: ReplacementFunction, pattern: Pattern) -> None:
        self._function, self._pattern = function, pattern

    def __call__(self, match: Match) -> Iterator[tuple[Value, ...]]:
        returned = self._function(match)
        for written in returned if isinstance(returned, Iterator) else (returned,):
            if written is None:
                continue
            terms = _outputs(written, self._pattern)
            if all(getattr(term, "ground", False) for term in terms):
                yield terms
            else:
                yield from Template(written, self._pattern)(match)

    def __repr__(self) -> str:
        return getattr(self._function, "__name__", "...").replace("<lambda>", "...")


class AsFound(Applier):
    """Gives the replacements that the searcher found along with the match."""

    def __call__(self, match: Match) -> Iterable[tuple[Value, ...]]:
        return match.found  # type: ignore[attr-defined, no-any-return]


class Filtered(Applier):
    """Gives those replacements of another applier that `keep(match, replacement)` accepts."""

    why_none = "it has no replacement that keep= accepts"

    def __init__(self, applier: Applier, keep: Keep) -> None:
        self._applier, self._keep = applier, keep
        self.looks_past_pattern = applier.looks_past_pattern

    def __call__(self, match: Match) -> Iterator[tuple[Value, ...]]:
        return (new for new in self._applier(match) if self._keep(match, new if len(new) > 1 else new[0]))


def _outputs(replacement: Replacement, pattern: Pattern) -> tuple[Term, ...]:
    """A replacement as one term for each of the patterns."""
    if not isinstance(pattern.written, tuple):
        if isinstance(replacement, tuple) and any(isinstance(item, TFlowMetaSymbol) for item in replacement):
            raise TermError(
                f"The rule has one pattern, but its replacement has {len(replacement)} outputs. "
                "To offer alternatives, yield each from a function."
            )
        return (as_pattern(replacement),)
    count = len(pattern.terms)
    if not isinstance(replacement, tuple | list) or len(replacement) != count:
        raise TermError(f"The rule has {count} patterns, so it needs a tuple of {count} replacements.")
    return tuple(map(as_pattern, replacement))


def _built(form: Var, fill: Substitution) -> object:
    """What a form stands for in a replacement."""
    if type(form) not in forms.CHAINS:
        return fill(form.variable)
    parts: list[Term] = []
    for term in form.terms:
        parts += fill(term) if type(term) is forms.Rest else [fill(as_tensor(term))]
    return functools.reduce(type(form).join, parts) if parts else as_tensor(form.neutral)


def _check_bound(terms: tuple[Term, ...], bound: set[Var]) -> None:
    pending = variables_in(terms)
    for variable in pending:
        if type(variable) in forms.CHAINS:
            pending += variables_in(variable.terms)
        elif type(variable) in (forms.Bind, forms.Const, forms.Rest):
            pending.append(variable.variable)
        elif is_form(variable):
            raise TermError(f"{variable} can be matched, but a replacement cannot build it.")
        elif variable not in bound:
            raise TermError(f"The replacement uses the variable {variable}, which the pattern does not bind.")
