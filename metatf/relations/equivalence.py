"""The goal that relates a term to each of its equal forms."""

from __future__ import annotations

import time
from collections.abc import Iterator

from metatf.errors import TermError
from metatf.graph.program.body import Body
from metatf.meta.terms.core import Tensor, Value
from metatf.meta.terms.types import TensorLike
from metatf.relations.goals import Goal, State, if_unified, known, unknown_in
from metatf.rewriting.egraph.bodies import rewritable
from metatf.rewriting.egraph.classes import Classes
from metatf.rewriting.egraph.enumeration import forms
from metatf.rewriting.egraph.saturation import Saturation
from metatf.rewriting.law import Rules, directions


def _tensor(term: Value) -> Tensor:
    if not isinstance(term, Tensor):
        raise TermError(f"equivo relates tensors, and {term!r} is an op. Pass one of its outputs.")
    return term


def equivo(
    rules: Rules, a: TensorLike, b: TensorLike, *, budget: float = 10.0, max_nodes: int = 2000
) -> Goal:
    """`b` is a form of `a` that the laws, rules and relations in `rules` allow.

    The forms come once each, those with the fewest FLOPs first, and `a` is among them. If only `b` is known,
    they are the forms of `b`. The search stops after `budget` seconds, or at `max_nodes` nodes.
    """
    applied = list(directions(rules))

    def goal(state: State) -> Iterator[State]:
        given, other = (b, a) if unknown_in(a, state) and not unknown_in(b, state) else (a, b)
        terms = [known(given, state, "equivo", "first term (or its second)")]
        if not unknown_in(other, state):
            terms.append(known(other, state, "equivo", "second term"))
        body = Body(tuple(terms), named=False)
        classes = Classes(body, rewritable(body), map(_tensor, terms))
        pair = (classes.roots[0], classes.roots[1]) if len(terms) == 2 else None
        stop = Saturation(classes, applied).run(time.monotonic() + budget, max_nodes, pair)
        if pair is None:
            for form in forms(classes, classes.roots[0]):
                yield from if_unified(other, form, state)
        elif stop == "proved":
            yield state

    return goal
