"""The forms of one class, lazily, the cheapest first (after Huang and Chiang, 2005)."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator

from metatf.meta.facts import flops_of
from metatf.meta.terms import Tensor
from metatf.rewriting.egraph.bodies import Writer
from metatf.rewriting.egraph.classes import Classes

_TIE_BREAK = 2**-12
"""A cost added to each op, so that the smaller of two forms comes first, and no cycle is free."""
_OPEN_SIZE = 32

_Candidate = tuple[int, tuple[int, ...]]
"""A node, and for each operand the rank of its form."""


def arithmetic(term: Tensor) -> float:
    """The FLOPs of a term's own op."""
    return flops_of(term.op, _OPEN_SIZE) or 0


def forms(classes: Classes, root: int, cost: Callable[[Tensor], float] = arithmetic) -> Iterator[Tensor]:
    """Each term that a node's class holds, by the sum of its ops' costs. A part counts each time it is used.

    A class that holds a cycle, as `x = x * 1` makes, has no last form.
    """
    root = classes.find(root)
    members = [member for eclass in classes.below([root]) for member in classes.members[eclass]]
    owner = {number: classes.find(number) for number in members}
    operands = {number: tuple(map(classes.find, classes.nodes[number].operands)) for number in members}
    own = {it: cost(classes.nodes[it].term) + _TIE_BREAK if classes.nodes[it].head else 0 for it in members}
    context = _cheapest_contexts(root, owner, operands, own)
    writer, serial = Writer(classes), itertools.count()
    found: defaultdict[int, list[tuple[float, Tensor]]] = defaultdict(list)
    waiting: defaultdict[tuple[int, int], list[_Candidate]] = defaultdict(list)
    ready: list[tuple[float, int, float, _Candidate]] = []
    seen: set[_Candidate] = set()

    def offer(candidate: _Candidate) -> None:
        number, ranks = candidate
        total = own[number]
        for eclass, rank in zip(operands[number], ranks, strict=True):
            if rank >= len(found[eclass]):
                waiting[eclass, rank].append(candidate)
                return
            total += found[eclass][rank][0]
        # Rank it by the cheapest whole term that holds it, so that no form is built before it is needed.
        heapq.heappush(ready, (total + context[owner[number]], next(serial), total, candidate))

    for number in members:
        offer((number, (0,) * len(operands[number])))
    while ready:
        _, _, total, (number, ranks) = heapq.heappop(ready)
        eclass = owner[number]
        term = writer.over(
            number, [found[it][rank][1] for it, rank in zip(operands[number], ranks, strict=True)]
        )
        found[eclass].append((total, term))
        if eclass == root:
            yield term
        for candidate in waiting.pop((eclass, len(found[eclass]) - 1), ()):
            offer(candidate)
        for position, rank in enumerate(ranks):
            candidate = number, (*ranks[:position], rank + 1, *ranks[position + 1 :])
            if candidate not in seen:
                seen.add(candidate)
                offer(candidate)


def _cheapest_contexts(
    root: int, owner: dict[int, int], operands: dict[int, tuple[int, ...]], own: dict[int, float]
) -> dict[int, float]:
    """For each class, the least that a form of the root costs apart from one use of that class."""
    least = dict.fromkeys(owner.values(), float("inf"))
    changed = True
    while changed:
        changed = False
        for number in sorted(owner):
            total = own[number] + sum(least[eclass] for eclass in operands[number])
            if total < least[owner[number]]:
                least[owner[number]], changed = total, True
    members = defaultdict(list)
    for number, eclass in owner.items():
        members[eclass].append(number)
    context: dict[int, float] = {}
    ready = [(0.0, root)]
    while ready:
        around, eclass = heapq.heappop(ready)
        if eclass not in context:
            context[eclass] = around
            for number in members[eclass]:
                total = around + own[number] + sum(least[child] for child in operands[number])
                for child in operands[number]:
                    heapq.heappush(ready, (total - least[child], child))
    return context
