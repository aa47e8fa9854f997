"""Chooses the cheapest forms in an e-graph, measuring the ops that it is about to choose."""

from __future__ import annotations

import time
from collections.abc import Hashable

from metatf.rewriting.egraph import Classes
from metatf.search.costs import Cost
from metatf.search.extraction import Choices, Option, Problem

_TIE_BREAK = 1e-7
"""An extra cost per node, as a fraction of the total, so that the smaller of two equal forms wins."""
_MEASURING_ROUNDS = 12


def choose(classes: Classes, cost: Cost, deadline: float) -> dict[int, int]:
    """For each class that the roots need, inputs first, the number of its chosen node."""
    cost.examples.stand_in_for_leaves(classes)
    needed = classes.below(list(map(classes.find, classes.roots)))
    numbers = [member for eclass in needed for member in classes.members[eclass]]

    def numbered(choices: Choices) -> dict[int, int]:
        return {eclass: numbers[choices[eclass]] for eclass in problem.walk(choices).order if eclass >= 0}

    problem = _problem(classes, cost, numbers)
    best: Choices = {}
    for position, option in enumerate(problem.options):
        best.setdefault(option.eclass, position)  # the oldest members make the graph as it was given
    trial = best
    for rounds_left in reversed(range(_MEASURING_ROUNDS)):
        nodes = [classes.nodes[number] for number in numbered(trial).values()]
        if cost.refine([node.term.op for node in nodes if node.head is not None], deadline):
            problem = _problem(classes, cost, numbers)
        elif trial is not best:
            return numbered(trial)
        if problem.cost(trial) <= problem.cost(best):
            best = trial
        left = deadline - time.monotonic()
        if not rounds_left or (left <= 0 and rounds_left < _MEASURING_ROUNDS - 1):
            break
        trial = problem.solve(max(left, 0.0) / 3, best)
    return numbered(best)


def _problem(classes: Classes, op_cost: Cost, numbers: list[int]) -> Problem:
    """An option for each of these nodes. The outputs of one op share a further one, which bears its cost."""
    nodes = [classes.nodes[number] for number in numbers]
    costs = [0.0 if node.head is None else op_cost(node.term.op) for node in nodes]
    given = sum(cost for number, cost in zip(numbers, costs, strict=True) if number < classes.given)
    options, shared = [], dict[Hashable, Option]()
    for number, node, cost in zip(numbers, nodes, costs, strict=True):
        children = tuple(map(classes.find, node.operands))
        cost += (given or 1) * _TIE_BREAK * (1 if number < classes.given else 1.01)
        if node.head is not None and not node.term.op.has_one_output:
            whole = shared.setdefault((node.head[:-1], children), Option(-1 - len(shared), cost, children))
            cost, children = 0.0, (whole.eclass,)
        options.append(Option(classes.find(number), cost, children))
    return Problem([*options, *shared.values()], map(classes.find, classes.roots))
