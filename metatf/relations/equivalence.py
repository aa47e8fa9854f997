"""The goal that relates a term to each of its equal forms."""

from __future__ import annotations

import time
from collections.abc import Iterator

from unification import reify

from metatf.graph.program.body import Body
from metatf.meta.terms.core import Tensor
from metatf.meta.terms.types import TensorLike
from metatf.meta.terms.variables import is_var
from metatf.relations.goals import Goal, State, if_unified, known
from metatf.rewriting.compiler import as_pattern
from metatf.rewriting.egraph.bodies import rewritable
from metatf.rewriting.egraph.classes import Classes
from metatf.rewriting.egraph.enumeration import forms
from metatf.rewriting.egraph.saturation import Saturation
from metatf.rewriting.law import Rules, directions


def equivo(rules: Rules, a: TensorLike, b: TensorLike, *, budget: float = 10.0, max_nodes: int = 2000) -> Goal:
    """`b` is a form of `a` that the laws, rules and relations in `rules` allow.

    The forms come once each, those with the fewest FLOPs first, and `a` is among them. If only `b` is known,
    they are the forms of `b`. The search stops after `budget` seconds, or at `max_nodes` nodes.
    """
    applied = list(directions(rules))

    def goal(state: State) -> Iterator[State]:
        given, wanted = (b, a) if is_var(reify(a, state)) else (a, b)
        terms = [known(given, state, "equivo", "first term (or its second)")]
        other = as_pattern(reify(wanted, state))
        if isinstance(other, Tensor) and other.ground:
            terms.append(other)
        body = Body(tuple(terms), named=False)
        classes = Classes(body, rewritable(body), terms)
        pair = (classes.roots[0], classes.roots[1]) if len(terms) == 2 else None
        stop = Saturation(classes, applied).run(time.monotonic() + budget, max_nodes, pair)
        if pair is None:
            for form in forms(classes, classes.roots[0]):
                yield from if_unified(other, form, state)
        elif stop == "proved":
            yield state

    return goal
