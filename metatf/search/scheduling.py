"""Shares a budget of time among the regions of all the bodies of a target, by what they cost."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence

from metatf.graph.program import Body, behind_feeds
from metatf.graph.targets import Target, bodies_of, map_bodies
from metatf.meta.terms import rare_collections
from metatf.rewriting import Rule, Trace
from metatf.rewriting.egraph import replaced
from metatf.search.changes import GraphEdit
from metatf.search.costs import Cost, CostName, cost_named
from metatf.search.example_shapes import ExampleShapes, Shape, input_shapes
from metatf.search.regions import Region, improved, regions_of

_LEAST_SECONDS = 1.0
"""The least time for one region. A short search therefore never reaches the cheapest regions."""
_NEGLIGIBLE = 1e-3
"""A region that has less than this fraction of the cost gets a tenth of that time."""


class TargetSearch:
    """One search of a target. `fed` has the example shapes of its inputs, and `show` takes the progress."""

    def __init__(
        self,
        target: Target,
        rules: Sequence[Rule],
        cost: CostName,
        fed: Mapping[str, Shape],
        show: Callable[[float], None],
    ) -> None:
        self.target, self.rules, self.cost, self.show = target, rules, cost, show
        self.trace = Trace()
        self.changes: list[GraphEdit] = []
        bodies = bodies_of(target)
        self._shapes = input_shapes(bodies, fed)
        self._total = self._unsearched = sum(sum(self._weighed(body)[1].values()) for body in bodies)
        self._saved = self._deadline = 0.0
        self._position = -1

    def run(self, deadline: float) -> Target | None:
        """The cheaper target; `None` if there is none, or the gain is too small to be told from noise."""
        self._deadline = deadline
        try:
            found = map_bodies(self.target, lambda body: behind_feeds(body, self._searched))
        finally:
            self._deadline = 0.0  # a graph that is traced later could not be checked
        cost = cost_named(self.cost, ExampleShapes())
        is_gain = self.changes and (cost.is_exact or self._saved > cost.margin * self._total)
        return found if is_gain else None

    def _weighed(self, body: Body) -> tuple[Cost, dict[Region, float]]:
        """The cost function for a body, and the present cost of each of its regions, highest first."""
        examples = ExampleShapes()
        examples.feed(body, self._shapes.get(body.function, {}))
        cost = cost_named(self.cost, examples)
        weights = {region: sum(map(cost.estimate, region.ops)) for region in regions_of(body)}
        return cost, dict(sorted(weights.items(), key=lambda item: -item[1]))

    @rare_collections()
    def _searched(self, body: Body) -> Body:
        self._position += 1
        if time.monotonic() >= self._deadline:
            return body
        self.trace.graphs += 1
        cost, weights = self._weighed(body)
        left, pairs = sum(weights.values()), []
        end = self._end_of_share(self._deadline, left, self._unsearched)
        for region, weight in weights.items():
            self.show(1 - self._unsearched / self._total if self._total else 0.0)
            if time.monotonic() >= end:
                break
            gain = improved(region, self.rules, cost, self._end_of_share(end, weight, left), self.trace)
            pairs += [(it.old, it.new) for group in gain.groups for it in group]
            self.changes += [GraphEdit(self._position, body, group) for group in gain.groups]
            self._saved += gain.saved
            left -= weight
            self._unsearched -= weight
        self._unsearched -= left
        return replaced(body, pairs)

    def _end_of_share(self, deadline: float, part: float, whole: float) -> float:
        """The deadline for searching work of cost `part`, when work of cost `whole` remains."""
        now = time.monotonic()
        least = _LEAST_SECONDS if part >= self._total * _NEGLIGIBLE else _LEAST_SECONDS / 10
        share = (deadline - now) * (part / whole if part < whole else 1)
        return min(deadline, now + max(share, least))
