"""Puts into words where a pattern matches, or where it comes nearest to matching."""

from __future__ import annotations

from collections.abc import Sequence

from metatf.graph.program.body import Body
from metatf.meta.terms.core import Value, op_of
from metatf.rewriting.machine import Miss
from metatf.rewriting.matching import Match, Pattern, place
from metatf.rewriting.scope import Scope


def matches_at(match: Match) -> str:
    """The place of a match, and what its named variables stand for."""
    named = [variable for variable in match if not str(variable).startswith("~_")]
    bindings = ", ".join(f"{variable} = {match.term(variable)!r}" for variable in named)
    return f"matches at {_where(match.root, match.subject.body)}" + (f" with {bindings}" if named else "")


def does_not_match(opening: str, where: str, miss: Miss) -> str:
    return (
        f"{opening} does not match at {where}: "
        f"at {place(miss.at)}, the {miss.field} is {miss.found}, but the pattern wants {miss.wanted}."
    )


def nearest_in(pattern: Pattern, bodies: Sequence[Body], opening: str) -> str:
    """A sentence on the nearest miss of a pattern that matches nowhere in these bodies."""
    nearest: tuple[str, Miss] | None = None
    for body in bodies:
        if nearest is not None and "internal_grad_fn" in (body.function or ""):
            continue  # a saved gradient repeats its function, under names that the user has never seen
        for value, miss in _misses(pattern, body):
            if nearest is None or miss.progress >= nearest[1].progress:
                nearest = _where(value, body), miss
    if nearest is None:
        return f"{opening} does not match: each part has a place, but no places agree on the variables."
    return does_not_match(opening, *nearest)


def _where(value: Value, body: Body) -> str:
    return place(value) + (f" in the function {body.function!r}" if body.function else "")


def _misses(pattern: Pattern, body: Body) -> list[tuple[Value, Miss]]:
    """The nearest miss at each tensor, for the first of the patterns that matches nowhere."""
    scope = Scope(body)
    for single in map(Pattern, pattern.terms):
        if not any(next(matches, None) is not None for _, matches in single.search(scope)):
            values = [value for value in body.tensors() if not _is_inside_a_chain(value, single, scope)]
            found = [(value, single.nearest_miss(value, scope)) for value in values]
            return [(value, miss) for value, miss in found if miss is not None]
    return []


def _is_inside_a_chain(value: Value, pattern: Pattern, scope: Scope) -> bool:
    op = op_of(value)
    return op.type in (pattern.absorbed_by or ()) and pattern.is_part_of_larger_match(op, scope)
