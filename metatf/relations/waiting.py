"""Goals that wait, as miniKanren constraints, until their term is known."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Literal

import kanren
from kanren.constraints import ConstrainedState, ConstraintStore
from unification import reify
from unification.core import unground_lvars

from metatf.meta.terms import Bindings, TensorLike, Value, Var
from metatf.relations.goals import State, bindings_of, known, not_bound, unknown_in


@dataclasses.dataclass(frozen=True, eq=False)
class WhenKnown:
    """The goal that calls `resume`, which gives at most one answer, as soon as `term` is known."""

    name: str
    term: TensorLike
    results: tuple[object, ...]
    """The arguments that it may bind."""
    resume: Callable[[Value, State], Iterator[State]]

    def __call__(self, state: State) -> Iterator[State]:
        if not unknown_in(self.term, state):
            yield from self.resume(known(self.term, state, self.name, "tensor"), state)
            return
        earlier = state.waiting if isinstance(state, _WaitingState) else ()
        constraints = getattr(state, "constraints", {}) | {_Store: _Store((*earlier, self))}
        yield _WaitingState(bindings_of(state), constraints=constraints)


class _Store(ConstraintStore):
    """The goals that wait. `_WaitingState` runs them, since a store may only say yes or no."""

    def __init__(self, goals: tuple[WhenKnown, ...]) -> None:
        super().__init__()
        self.goals = goals

    def copy(self) -> _Store:
        return self

    def pre_unify_check(self, *_: object, **__: object) -> bool:
        return True

    post_unify_check = pre_unify_check

    def constraints_str(self, variable: Var) -> str:
        return ", ".join(goal.name for goal in self.goals if variable in unground_lvars(goal.term, {}))


class _WaitingState(ConstrainedState):
    @property
    def waiting(self) -> tuple[WhenKnown, ...]:
        return self.constraints[_Store].goals

    def post_unify_checks(self, bindings: Bindings, left: object, right: object) -> State | Literal[False]:
        state = super().post_unify_checks(bindings, left, right)
        while state is not False:
            ready = next((goal for goal in state.waiting if not unknown_in(goal.term, state)), None)
            if ready is None:
                break
            state.constraints[_Store] = _Store(tuple(goal for goal in state.waiting if goal is not ready))
            state = next(ready(state), False)
        return state


@reify.register(object, _WaitingState)
def _reify(value: object, state: _WaitingState) -> object:
    """Reify as usual, but raise if a query ends while a goal that would bind its answer still waits."""
    # miniKanren has no hook for the end of a query, so this tests whether `run` itself is the caller.
    if sys._getframe(2).f_code is kanren.run.__code__:
        asked = unground_lvars(value, state.data)
        for goal in state.waiting:
            unknown = unknown_in(goal.term, state)
            if asked.intersection(unground_lvars(goal.results, state.data)).difference(unknown):
                raise not_bound(goal.name, "tensor", unknown[0], "Add a goal that binds it.")
    return reify(value, state.data)
