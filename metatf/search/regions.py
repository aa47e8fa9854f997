"""Searches a body a region at a time, so that a large graph gets the budget where it costs most."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from metatf.graph.program import Body
from metatf.meta.terms import Op, postorder
from metatf.rewriting import Rule, Trace
from metatf.rewriting.egraph import FOLDING, Classes, Explanation, Link, Saturation, Writer, exits, rewritable
from metatf.rewriting.trace import Step
from metatf.search.accuracy import Accuracy, Pins
from metatf.search.changes import Replacement, independent
from metatf.search.choosing import choose
from metatf.search.costs import Cost
from metatf.search.kernels import Kernels

_LARGEST = 96
"""The most ops in a region, apart from constants."""
_FIRST_NODES = 400
_MOST_NODES = 6400
"""The limits on an e-graph's new nodes. It starts small, and grows fourfold after each round with no gain."""
_SATURATING_SHARE = 0.5


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """A run of consecutive rewritable ops of a body."""

    body: Body
    ops: list[Op]
    is_rewritable: Callable[[Op], bool]

    def node_test(self) -> Callable[[Op], bool]:
        """A test of whether an op may be rewritten: it is in the region, new, or a constant."""
        outside = {id(op) for op in self.body.ops if op.flat} - set(map(id, self.ops))
        return lambda op: id(op) not in outside and self.is_rewritable(op)


def regions_of(body: Body) -> list[Region]:
    """Split a body's rewritable ops into regions, at the points that the fewest tensors cross."""
    is_rewritable = rewritable(body)
    ops = [op for op in _deepest_first(body) if op.flat and is_rewritable(op)]
    places = {id(op): place for place, op in enumerate(ops)}
    last_use = {id(dep): place for place, op in enumerate(ops) for dep in op.deps}
    changes = [0] * (len(ops) + 1)
    for key, place in places.items():
        if key in last_use:
            changes[place + 1] += 1
            changes[last_use[key] + 1] -= 1
    crossing = list(itertools.accumulate(changes))
    found, end = [], len(ops)
    while end:  # from the outputs, since selections move that way
        starts = range(end - _LARGEST, end - _LARGEST // 2) if end > _LARGEST else [0]
        start = min(starts, key=crossing.__getitem__)
        found.append(Region(body, ops[start:end], is_rewritable))
        end = start
    return found


def _deepest_first(body: Body) -> list[Op]:
    """The ops, inputs first, each close to its first user: of two operands, the longer chain goes first."""
    depths: dict[int, int] = {}
    for op in body.ops:
        depths[id(op)] = 1 + max((depths.get(id(dep), 0) for dep in op.deps), default=0)
    order, seen = [], set()
    pending = [(op, False) for op in sorted(body.ops, key=lambda op: depths[id(op)])]
    while pending:
        op, has_inputs = pending.pop()
        if has_inputs:
            order.append(op)
        elif id(op) not in seen:
            seen.add(id(op))
            pending.append((op, True))
            pending += [(dep, False) for dep in sorted(op.deps, key=lambda dep: depths[id(dep)])]
    return order


class Gain(NamedTuple):
    """The cheaper forms of a region's outputs, in independent groups, and the cost that they save."""

    groups: list[list[Replacement]]
    saved: float


def improved(region: Region, rules: Sequence[Rule], cost: Cost, deadline: float, trace: Trace) -> Gain:
    """Search one region. `trace` gets the rules' times and refusals.

    After each gain, the search starts again from the cheaper graph, whose e-graph is small once more.
    """
    is_node, old = region.node_test(), exits(region.body, region.ops)
    best, saved, max_nodes = old, 0.0, _FIRST_NODES
    steps: list[list[Step]] = [[] for _ in old]
    saturation, accuracy = _judged(Classes(region.body, is_node, best), rules, [])
    while max_nodes <= _MOST_NODES and (now := time.monotonic()) < deadline:
        classes = saturation.classes
        stop = saturation.run(now + (deadline - now) * _SATURATING_SHARE, classes.given + max_nodes)
        saturation.report(trace)
        choices = choose(classes, cost, deadline)
        terms = Writer(classes).chosen(choices)
        found = [terms[classes.find(root)] for root in classes.roots]
        before, after = (postorder(it, lambda op: not is_node(op)) for it in (best, found))
        saving = _saving(before, after, cost)
        if saving is not None:
            best, saved = found, saved + saving
            steps = [known + new for known, new in zip(steps, _steps_by_root(classes, choices), strict=True)]
        if stop == "saturated" or (stop == "budget" and saving is None):
            break
        if saving is None:
            max_nodes *= 4
        else:
            saturation, accuracy = _judged(Classes(region.body, is_node, best), rules, accuracy.pins(terms))
    return Gain(independent(list(map(Replacement, old, best, steps)), is_node), saved)


def _judged(classes: Classes, rules: Sequence[Rule], pins: Pins) -> tuple[Saturation, Accuracy]:
    accuracy = Accuracy(classes, pins)
    return Saturation(classes, rules, [Kernels(classes), accuracy]), accuracy


def _saving(old: list[Op], new: list[Op], cost: Cost) -> float | None:
    """How much less the new ops cost; `None` if they are no better. Of equal costs, fewer ops are better."""
    before, after = sum(map(cost, old)), sum(map(cost, new))
    is_better = after < before * (1 - cost.margin) or (
        cost.is_exact and after <= before and len(new) < len(old)
    )
    return before - after if is_better else None


def _steps_by_root(classes: Classes, choices: dict[int, int]) -> list[list[Step]]:
    """For each root, the uses of rules that lead from its given form to the chosen one."""
    writer, explanation = Writer(classes), Explanation(classes)

    @functools.cache  # roots that share a step get the same object
    def step(link: Link) -> Step:
        assert link.rule is not None
        return Step(link.rule, writer.spelt(link.before), writer.spelt(link.after))

    def steps(root: int) -> list[Step]:
        pairs, pending = {}, [root]
        for number in pending:
            if number not in pairs:
                pairs[number] = choices[classes.find(number)]
                pending += classes.nodes[pairs[number]].operands
        return [step(link) for link in explanation.links(pairs.items()) if link.rule is not FOLDING]

    return list(map(steps, classes.roots))
