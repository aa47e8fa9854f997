"""What all goals share: reading an argument that has to be known, and giving answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from cons.core import ConsPair
from etuples.core import ExpressionTuple
from kanren.constraints import ConstrainedState
from unification import reify
from unification.core import unground_lvars

from metatf.errors import TermError
from metatf.meta.logic.stand_ins import unknown_variables, without_defaults
from metatf.meta.logic.unifier import unify_terms
from metatf.meta.terms import Bindings, TensorLike, Value, Var
from metatf.rewriting.compiler import as_pattern

State: TypeAlias = Bindings
Goal: TypeAlias = Callable[[State], Iterable[State]]


def bindings_of(state: State) -> Bindings:
    """A state without its constraints, which `reify` would wrap around each variable."""
    return state.data if isinstance(state, ConstrainedState) else state


def unknown_in(value: TensorLike, state: State) -> list[Var]:
    """The variables that have yet to be bound for a term to be known."""
    current = reify(value, bindings_of(state))
    # miniKanren builds a term up as a list, which is no term until it is whole.
    if issubclass(type(current), ConsPair | ExpressionTuple) and (unbound := unground_lvars(current, {})):
        return list(unbound)
    return unknown_variables(as_pattern(current))


def not_bound(goal: str, argument: str, variable: Var, advice: str) -> TermError:
    return TermError(f"{goal} needs its {argument} to be known, but {variable} is not bound. {advice}")


def known(value: TensorLike, state: State, goal: str, argument: str) -> Value:
    """The term that `value` has become, which may hold no logic variable."""
    term = as_pattern(reify(value, bindings_of(state)))
    if not getattr(term, "ground", False) and (unknown := unknown_in(value, state)):
        raise not_bound(goal, argument, unknown[0], f"Put the goal that binds it before {goal}.")
    return without_defaults(term)


def if_unified(left: object, right: object, state: State) -> Iterator[State]:
    """The state in which the two are equal and its constraints hold, if there is one."""
    found = unify_terms(left, right, bindings_of(state))
    if found is not False and isinstance(state, ConstrainedState):
        found = state.post_unify_checks(found, left, right)
    if found is not False:
        yield found
