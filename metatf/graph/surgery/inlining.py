"""`inline`: puts the bodies of functions in place of their calls, so that a model is one graph."""

from __future__ import annotations

import functools
from collections.abc import Callable

from metatf.graph.program.inlining import any_call, plain_call, with_calls_inlined
from metatf.graph.program.program import Program
from metatf.graph.targets.kinds import SomeTarget, edit
from metatf.meta.terms.core import Op


def inline(target: SomeTarget, *, compiled: bool = False) -> SomeTarget:
    """A copy of `target` with each call replaced by its function's ops, also in branches and loops.

    The control edges that order nothing are dropped. An op keeps its name where that is free. A call inside
    version 1 control flow stays. So does one that XLA must compile, unless `compiled` is set and it gives the
    same values without XLA.
    """
    return edit(target, lambda program: without_calls(program, any_call if compiled else plain_call))


def without_calls(program: Program, chosen: Callable[[Op], str | None], only_called: bool = False) -> Program:
    """The program with each call inlined for which `chosen` gives a function's name."""
    return program.map_with_library(functools.partial(with_calls_inlined, chosen=chosen), only_called)
