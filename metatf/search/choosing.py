"""Chooses the cheapest forms in an e-graph, measuring the ops that it is about to choose."""

from __future__ import annotations

import time
from collections.abc import Hashable

from metatf.meta.terms import Op
from metatf.rewriting.egraph import Classes
from metatf.search.costs import Cost
from metatf.search.extraction import Option, Problem

_TIE_BREAK = 1e-7
"""An extra cost per node, as a fraction of the total, so that the smaller of two equal forms wins."""
_MEASURING_ROUNDS = 12


class Chooser:
    """The extraction problem of an e-graph, for all its roots at once."""

    def __init__(self, classes: Classes, cost: Cost) -> None:
        self.classes, self.cost = classes, cost
        cost.examples.stand_in_for_leaves(classes)
        self.roots = list(map(classes.find, classes.roots))
        self.numbers = [member for eclass in classes.below(self.roots) for member in classes.members[eclass]]

    def _op(self, number: int) -> Op | None:
        node = self.classes.nodes[number]
        return None if node.head is None else node.term.op

    def _problem(self) -> Problem:
        """An option for each node. The outputs of one op share a further option, which bears its cost."""
        classes = self.classes
        costs = [0.0 if op is None else self.cost(op) for op in map(self._op, self.numbers)]
        given = sum(cost for number, cost in zip(self.numbers, costs, strict=True) if number < classes.given)
        options, shared = [], dict[Hashable, Option]()
        for number, cost in zip(self.numbers, costs, strict=True):
            node = classes.nodes[number]
            children = tuple(map(classes.find, node.operands))
            cost += (given or 1) * _TIE_BREAK * (1 if number < classes.given else 1.01)
            if node.head is not None and not node.term.op.has_one_output:
                whole = shared.setdefault(
                    (node.head[:-1], children), Option(-1 - len(shared), cost, children)
                )
                cost, children = 0.0, (whole.eclass,)
            options.append(Option(classes.find(number), cost, children))
        return Problem([*options, *shared.values()], self.roots)

    def choose(self, deadline: float) -> dict[int, int]:
        """For each class that the roots need, inputs first, the number of its chosen node."""
        problem = self._problem()
        best: dict[int, int] = {}
        for position, option in enumerate(problem.options):
            best.setdefault(option.eclass, position)  # the oldest members make the graph as it was given
        trial = best
        for rounds_left in reversed(range(_MEASURING_ROUNDS)):
            needed = [trial[eclass] for eclass in problem.walk(trial).order if eclass >= 0]
            ops = [op for position in needed if (op := self._op(self.numbers[position])) is not None]
            if self.cost.refine(ops, deadline):
                problem = self._problem()
            elif trial is not best:
                return self._numbered(trial, problem)
            if problem.cost(trial) <= problem.cost(best):
                best = trial
            left = deadline - time.monotonic()
            if not rounds_left or (left <= 0 and rounds_left < _MEASURING_ROUNDS - 1):
                break
            trial = problem.solve(max(left, 0.0) / 3, best)
        return self._numbered(best, problem)

    def _numbered(self, choices: dict[int, int], problem: Problem) -> dict[int, int]:
        return {
            eclass: self.numbers[choices[eclass]] for eclass in problem.walk(choices).order if eclass >= 0
        }
