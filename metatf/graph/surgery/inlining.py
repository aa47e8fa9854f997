"""`inline`: puts the bodies of functions in place of their calls, so that a model is one graph."""

from __future__ import annotations

from collections.abc import Callable

from metatf.graph.program.body import Body, tidied
from metatf.graph.program.inlining import Inliner, any_call, plain_call
from metatf.graph.program.library import Library
from metatf.graph.program.ordering import without_idle_edges
from metatf.graph.program.program import Program
from metatf.graph.targets.kinds import SomeTarget, edit
from metatf.meta.terms.core import Op


def inline(target: SomeTarget) -> SomeTarget:
    """A copy of `target` with each call replaced by its function's ops, also in branches and loops.

    The control edges that order nothing are dropped. An op keeps its name where that is free. A call that
    XLA must compile stays, as does one inside version 1 control flow.
    """
    return edit(target, lambda program: without_calls(program, plain_call))


def inlined(target: SomeTarget) -> SomeTarget:
    """`inline`, for the calls that XLA compiles too."""
    return edit(target, lambda program: without_calls(program, any_call))


def without_calls(program: Program, chosen: Callable[[Op], str | None], only_called: bool = False) -> Program:
    """The program with the functions that `chosen` names in place of the ops that it names them for."""

    def opened(body: Body, library: Library) -> Body:
        return tidied(body, without_idle_edges(Inliner(library, chosen).inlined(body)))

    return program.map_with_library(opened, only_called=only_called)
