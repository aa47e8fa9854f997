"""Extraction: one node for each class that the roots need, at the least cost and with no cycle.

A node that is shared counts once, which makes the problem NP-hard. So a greedy answer comes first, local
changes improve it, and an integer program gets the time that is left.
"""

from __future__ import annotations

import heapq
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import highspy
import numpy as np

from metatf.errors import TargetError

Choices = dict[int, int]
"""For each class, the position of its chosen node."""

_TOLERANCE = 1e-9


class Option(NamedTuple):
    """A node, as extraction sees it: its class, its own cost, and the classes that it needs."""

    eclass: int
    cost: float
    children: tuple[int, ...]


class Walk(NamedTuple):
    """The classes that some choices need, inputs first, and the cycles among them."""

    order: list[int]
    cycles: list[list[int]]


class Problem:
    """The nodes of an e-graph, and the classes that are asked for."""

    def __init__(self, options: Sequence[Option], roots: Iterable[int]) -> None:
        self.options = options
        self.roots = list(dict.fromkeys(roots))
        self.users: defaultdict[int, list[int]] = defaultdict(list)
        for position, option in enumerate(options):
            for child in set(option.children):
                self.users[child].append(position)

    def solve(self, budget: float, start: Choices | None = None) -> Choices:
        """The best choices found in `budget` seconds, inputs first. `start` stays unless it is beaten."""
        deadline = time.monotonic() + budget
        greedy = self.bottom_up([option.cost for option in self.options])
        if any(root not in greedy for root in self.roots):
            raise TargetError("A root of the e-graph has no form without a cycle.")
        starts = [greedy] if start is None else [greedy | start, greedy]
        members = self._useful_members(greedy, min(map(self.cost, starts)))
        best = min((self._improved(choices, members, deadline) for choices in starts), key=self.cost)
        if any(len(positions) > 1 for positions in members.values()):
            best = self._by_integer_program(best, members, deadline)
        return {eclass: best[eclass] for eclass in self.walk(best).order}

    def walk(self, choices: Choices) -> Walk:
        """Follow the choices from the roots."""
        order: list[int] = []
        cycles = []
        done: set[int] = set()
        path: dict[int, None] = {}
        pending = [iter(self.roots)]
        while pending:
            for eclass in pending[-1]:
                if eclass in path:
                    above = list(path)
                    cycles.append(above[above.index(eclass) :])
                elif eclass not in done:
                    path[eclass] = None
                    pending.append(iter(self.options[choices[eclass]].children))
                    break
            else:
                pending.pop()
                if path:
                    order.append(path.popitem()[0])
                    done.add(order[-1])
        return Walk(order, cycles)

    def cost(self, choices: Choices) -> float:
        """The cost of all that the roots need; infinite if that holds a cycle."""
        order, cycles = self.walk(choices)
        return math.inf if cycles else math.fsum(self.options[choices[eclass]].cost for eclass in order)

    def bottom_up(self, costs: Sequence[float]) -> Choices:
        """For every class that has a finite form, the cheapest one if sharing is ignored (Knuth, 1977)."""
        choices: Choices = {}
        totals: dict[int, float] = {}
        waiting = [len(set(option.children)) for option in self.options]
        ready = [(costs[position], position) for position, count in enumerate(waiting) if not count]
        heapq.heapify(ready)
        while ready:
            total, position = heapq.heappop(ready)
            eclass = self.options[position].eclass
            if eclass in choices:
                continue
            choices[eclass], totals[eclass] = position, total
            for user in self.users[eclass]:
                waiting[user] -= 1
                if not waiting[user]:
                    below = sum(totals[child] for child in set(self.options[user].children))
                    heapq.heappush(ready, (costs[user] + below, user))
        return choices

    def _useful_members(self, finite: Choices, ceiling: float) -> dict[int, list[int]]:
        """By class, the nodes that the roots may need. Dominated ones and those over `ceiling` are pruned."""
        by_class = defaultdict(list)
        for position, option in enumerate(self.options):
            is_finite = option.eclass not in option.children and all(it in finite for it in option.children)
            if is_finite and option.cost <= ceiling:
                by_class[option.eclass].append((option.cost, len(set(option.children)), position))
        members: dict[int, list[int]] = {}
        pending = list(self.roots)
        while pending:
            eclass = pending.pop()
            if eclass in members:
                continue
            kept: dict[int, set[int]] = {}
            for _, _, position in sorted(by_class[eclass]):
                needs = set(self.options[position].children)
                if not any(other <= needs for other in kept.values()):
                    kept[position] = needs
                    pending += needs
            members[eclass] = list(kept)
        return members

    def _improved(self, choices: Choices, members: Mapping[int, list[int]], deadline: float) -> Choices:
        """The choices after every change of one node that lowers the cost."""
        choices, best, changed = dict(choices), self.cost(choices), True
        while changed:
            changed = False
            for eclass in reversed(self.walk(choices).order):
                for position in members.get(eclass, ()):
                    if time.monotonic() > deadline:
                        return choices
                    before, choices[eclass] = choices[eclass], position
                    if position != before and (cost := self.cost(choices)) < best * (1 - _TOLERANCE):
                        best, changed = cost, True
                    else:
                        choices[eclass] = before
        return choices

    def _by_integer_program(self, best: Choices, members: dict[int, list[int]], deadline: float) -> Choices:
        """Solve as if cycles were allowed; forbid those that turn up, and solve again."""
        program = _IntegerProgram(self, members, scale=self.cost(best))
        while self.cost(best) > 0 and (left := deadline - time.monotonic()) > 0:
            found = program.solve({eclass: best[eclass] for eclass in self.walk(best).order}, left)
            if found is None:
                break
            cycles = self.walk(found).cycles
            if cycles:
                program.forbid(cycles)
                taken = set(found.values())
                costs = [0.0 if at in taken else option.cost for at, option in enumerate(self.options)]
                found = self._improved(self.bottom_up(costs), members, deadline)
            if self.cost(found) < self.cost(best) * (1 - _TOLERANCE):
                best = found
            if not cycles or program.bound >= self.cost(best) * (1 - _TOLERANCE):
                break
        return best


class _IntegerProgram:
    """A 0-1 variable for each node. A root takes one node, and so does each class that a taken node needs."""

    def __init__(self, problem: Problem, members: dict[int, list[int]], scale: float) -> None:
        self.options, self.members = problem.options, members
        self.positions = [position for positions in members.values() for position in positions]
        self.column = {position: column for column, position in enumerate(self.positions)}
        self.bound = 0.0
        """A cost that no answer goes below."""
        # The solver's tolerances are absolute, and costs may be seconds or FLOPs.
        self.unit = scale / 1e4 or 1.0
        costs = np.array([min(self.options[at].cost, 2 * scale) / self.unit for at in self.positions])
        count, columns = len(costs), np.arange(len(costs), dtype=np.int32)
        self.solver = highspy.Highs()
        self.solver.setOptionValue("output_flag", False)
        self.solver.setOptionValue("presolve", "off")  # it takes seconds here, and ignores the time limit
        self.solver.setOptionValue("mip_rel_gap", 1e-7)
        self.solver.addVars(count, np.zeros(count), np.ones(count))
        self.solver.changeColsCost(count, columns, costs)
        self.solver.changeColsIntegrality(count, columns, np.full(count, highspy.HighsVarType.kInteger))
        for eclass, positions in members.items():
            self._require(float(eclass in problem.roots), 1, positions)
            for child in sorted({child for at in positions for child in self.options[at].children}):
                self._require(0, math.inf, members[child], self._edges(eclass, child))

    def _edges(self, eclass: int, child: int) -> list[int]:
        return [position for position in self.members[eclass] if child in self.options[position].children]

    def _require(self, least: float, most: float, added: list[int], subtracted: Sequence[int] = ()) -> None:
        columns = np.array([self.column[position] for position in (*added, *subtracted)], np.int32)
        signs = np.array([1.0] * len(added) + [-1.0] * len(subtracted))
        self.solver.addRow(least, most, len(columns), columns, signs)

    def _at_least_as_good(self, position: int) -> int:
        """The node itself, or the node that dominates it if it was pruned."""
        option = self.options[position]
        if position in self.column:
            return position
        kept = self.members.get(option.eclass, ())
        return next((at for at in kept if set(self.options[at].children) <= set(option.children)), position)

    def forbid(self, cycles: list[list[int]]) -> None:
        for cycle in cycles:
            pairs = zip(cycle, [*cycle[1:], cycle[0]], strict=True)
            self._require(0, len(cycle) - 1, [at for pair in pairs for at in self._edges(*pair)])

    def solve(self, start: Choices, seconds: float) -> Choices | None:
        taken = {self._at_least_as_good(position) for position in start.values()}
        solution = highspy.HighsSolution()
        solution.col_value = [float(position in taken) for position in self.positions]
        self.solver.setSolution(solution)
        self.solver.setOptionValue("time_limit", seconds)
        self.solver.run()
        info = self.solver.getInfo()
        if info.primal_solution_status != highspy.kSolutionStatusFeasible:
            return None
        self.bound = info.mip_dual_bound * self.unit
        values = self.solver.getSolution().col_value
        return {self.options[at].eclass: at for at, x in zip(self.positions, values, strict=True) if x > 0.5}
