"""What all goals share: reading an argument that has to be known, and giving answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from unification import reify, unify

from metatf.errors import TermError
from metatf.meta.logic.stand_ins import unwritten_fields
from metatf.meta.logic.substitution import Substitution, variables_in
from metatf.meta.logic.unifier import unify_terms
from metatf.meta.terms.variables import is_var
from metatf.rewriting.compiler import as_pattern

State = Mapping[Any, Any]
Goal = Callable[[State], Iterator[State]]


def known(value: Any, state: State, goal: str, argument: str) -> Any:
    """The term that `value` has become, which may hold no logic variable."""
    term = as_pattern(reify(value, state))
    if getattr(term, "ground", False):
        return term
    unwritten = {} if is_var(term) else unwritten_fields(term)
    unknown = [variable for variable in variables_in(term) if variable not in unwritten]
    if unknown:
        raise TermError(
            f"{goal} needs its {argument} to be known, but {unknown[0]} is not bound. "
            f"Put the goal that binds it before {goal}."
        )
    return Substitution(unwritten.__getitem__)(term)


def if_unified(left: Any, right: Any, state: State) -> Iterator[State]:
    found = unify_terms(left, right, state)
    if found is not False and type(found) is not type(state):
        # A state with constraints, such as `neq`, checks them only when `unify` itself extends it.
        added = tuple(variable for variable in found if variable not in state)
        found = unify(added, tuple(found[variable] for variable in added), state)
    if found is not False:
        yield found
