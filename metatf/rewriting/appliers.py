"""Appliers: the half of a rule that gives the replacements for a match."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from metatf.errors import TermError
from metatf.meta.convert import as_tensor
from metatf.meta.logic.stand_ins import unwritten_fields
from metatf.meta.logic.substitution import Substitution, open_ops, variables_in
from metatf.meta.terms import Term, Value, Var, is_form, is_var
from metatf.meta.terms.symbol import TFlowMetaSymbol
from metatf.rewriting import forms
from metatf.rewriting.compiler import Written, as_pattern
from metatf.rewriting.matching import Match, Searcher

Replacement: TypeAlias = Written | tuple[Written, ...]
ReplacementFunction: TypeAlias = Callable[[Match], Replacement | Iterator[Replacement | None] | None]

Applier: TypeAlias = Callable[[Match], Iterable[tuple[Value, ...]]]
"""Gives any number of replacements for a match, each a tuple with a term for each of its roots."""


def applier_for(replacement: Any, searcher: Searcher) -> Applier:
    """The applier for the second argument of `Rule`."""
    if not is_function(replacement):
        return _Template(replacement, searcher)
    return as_found if replacement is as_found else functools.partial(_computed, replacement, searcher)


def is_function(replacement: object) -> bool:
    return callable(replacement) and not isinstance(replacement, TFlowMetaSymbol)


def as_found(match: Match) -> Iterable[tuple[Value, ...]]:
    """The applier for a searcher that finds the replacements along with the match."""
    return match.found


def kept(keep: Callable[[Match, Any], object], applier: Applier, match: Match) -> Iterator[tuple[Value, ...]]:
    """The replacements of another applier that `keep(match, replacement)` accepts."""
    return (new for new in applier(match) if keep(match, new if len(new) > 1 else new[0]))


def _computed(function: ReplacementFunction, searcher: Searcher, match: Match) -> Iterator[tuple[Value, ...]]:
    """Calls a function of the match. What that returns or yields may hold the pattern's variables."""
    returned = function(match)
    for written in returned if isinstance(returned, Iterator) else (returned,):
        if written is not None:
            terms = _outputs(written, searcher)
            is_ground = all(getattr(term, "ground", False) for term in terms)
            yield from (terms,) if is_ground else _Template(written, searcher)(match)


class _Template:
    """Fills the variables of a term with what the match binds them to."""

    def __init__(self, written: Replacement, searcher: Searcher) -> None:
        self._variable = written if is_var(written) and not is_form(written) else None
        self._terms = _outputs(written, searcher)
        self._open_ops = open_ops(self._terms)
        self._unwritten = unwritten_fields(self._terms)
        _check_bound(self._terms, {*searcher.slots, *self._unwritten})

    def __call__(self, match: Match) -> Iterable[tuple[Value, ...]]:
        if self._variable is not None:  # the commonest replacement needs no substitution
            return ((as_pattern(match.term(self._variable)),),)

        def lookup(variable: Var) -> object:
            if is_form(variable):
                return _built(variable, fill)
            return self._unwritten[variable] if variable in self._unwritten else match.term(variable)

        fill = Substitution(lookup)
        return (tuple(map(as_pattern, fill(self._terms, self._open_ops))),)


def _outputs(replacement: Replacement, searcher: Searcher) -> tuple[Term, ...]:
    """A replacement as one term for each of the patterns."""
    if not isinstance(searcher.written, tuple):
        items = replacement if isinstance(replacement, tuple | list) else ()
        if any(isinstance(item, TFlowMetaSymbol) for item in items):
            raise TermError(
                f"The rule has one pattern, but its replacement has {len(items)} outputs. "
                "To offer alternatives, yield each from a function; to stack them, use mt.stack."
            )
        return (as_pattern(replacement),)
    count = len(searcher.terms)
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
