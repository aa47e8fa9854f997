"""Explains why two nodes of an e-graph are equal, by the rule applications between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from metatf.meta.terms import Tensor
from metatf.rewriting.egraph.classes import Classes, Link, over_operands
from metatf.rewriting.rules import Rule

Path = tuple[int, ...]
"""The positions of the operands that lead from a term down to one of its parts."""


class Explanation:
    """The links of an e-graph, as a forest with a tree for each class (Nieuwenhuis and Oliveras, 2005)."""

    def __init__(self, classes: Classes) -> None:
        self.classes = classes
        neighbours = defaultdict(list)
        for link in classes.links:
            neighbours[link.before].append((link.after, link))
            neighbours[link.after].append((link.before, link))
        self._above: dict[int, tuple[int, Link] | None] = {}
        for top in list(neighbours):
            pending = [] if top in self._above else [top]
            self._above.setdefault(top, None)
            for number in pending:
                for other, link in neighbours[number]:
                    if other not in self._above:
                        self._above[other] = number, link
                        pending.append(other)

    def _upwards(self, number: int) -> list[tuple[int, int, Link]]:
        hops = []
        while (above := self._above.get(number)) is not None:
            hops.append((number, *above))
            number = above[0]
        return hops

    def _hops(self, start: int, end: int) -> list[tuple[int, int, Link]]:
        """The one path between two equal nodes: each hop's start, its end and its link."""
        up, down = self._upwards(start), self._upwards(end)
        while up and down and up[-1][0] == down[-1][0]:
            del up[-1], down[-1]
        return up + [(upper, lower, link) for lower, upper, link in reversed(down)]

    def _operand_pairs(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        return zip(self.classes.nodes[start].operands, self.classes.nodes[end].operands, strict=True)

    def links(self, pairs: Iterable[tuple[int, int]]) -> list[Link]:
        """The uses of rules that make each pair of nodes equal, each once, the oldest first."""
        pending, used = list(pairs), set()
        for pair in pending:
            for start, end, link in self._hops(*pair):
                if link not in used:
                    used.add(link)
                    pending += self._operand_pairs(start, end) if link.rule is None else ()
        return [link for link in self.classes.links if link in used and link.rule is not None]

    def derivation(self, start: int, end: int) -> list[tuple[Rule, bool, int]]:
        """The steps from one node to an equal one, without detours that return to an earlier term.

        Each step is its rule, whether that runs backwards, and the node of the whole term that it gives.
        """
        steps: list[tuple[Rule, bool, int]] = []
        reached = {start: 0}
        current = start
        pending: list[tuple[Path, tuple[int, int, Link]]] = [
            ((), hop) for hop in self._hops(start, end)[::-1]
        ]
        while pending:
            path, (before, after, link) = pending.pop()
            if link.rule is None:
                pairs = enumerate(self._operand_pairs(before, after))
                pending += [((*path, at), hop) for at, pair in pairs for hop in self._hops(*pair)][::-1]
                continue
            current = self._replaced(current, path, after)
            steps.append((link.rule, link.before != before, current))
            for _, _, detour in steps[reached.get(current, len(steps)) : -1]:
                del reached[detour]
            del steps[reached.setdefault(current, len(steps)) :]
        return steps

    def _replaced(self, whole: int, path: Path, part: int) -> int:
        """The node of a term with another part at the end of a path."""
        nodes = self.classes.nodes
        spine = [whole]
        for position in path:
            spine.append(nodes[spine[-1]].operands[position])
        term: Tensor = nodes[part].term
        for number, position in zip(spine[-2::-1], path[::-1], strict=True):
            term = over_operands(nodes[number].term, {position: term})
        return self.classes.add(term)
