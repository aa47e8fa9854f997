"""Folds a graph into a bounded number of boxes: by scope, and within a long scope where few tensors cross."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence

from metatf.printing.nodes import OpNode

_MAX_PARTS_OPENED = 12
"""A stretch of more scopes or ops than this is cut in two, rather than opened at once."""


@dataclasses.dataclass(eq=False)
class Box:
    """One op, one scope, or a stretch of neighbours, drawn as one shape."""

    scope: tuple[str, ...]
    """The scope that it is drawn in."""
    parts: list[list[OpNode]]
    """The scopes and single ops in it, inputs first."""

    @property
    def main_nodes(self) -> list[OpNode]:
        """Its nodes, without their weights."""
        return [node for part in self.parts for node in part]

    @property
    def nodes(self) -> list[OpNode]:
        """Its nodes, with their weights."""
        return [each for node in self.main_nodes for each in (*node.weights, node)]

    def names(self) -> list[str]:
        """The names, within `scope`, of the first part and the last."""
        if len(self.parts) == 1:
            return ["/".join(common_prefix([node.path for node in self.parts[0]])[len(self.scope) :])]
        return ["".join(self.parts[end][0].path[len(self.scope) :][:1]) for end in (0, -1)]


def fold(nodes: Sequence[OpNode], limit: int) -> list[Box]:
    """At most `limit` boxes that hold all `nodes`, which come inputs first. Marked nodes are opened first."""
    nodes = nodes if len(nodes) <= limit else _with_weights_attached(nodes)
    if len(nodes) <= limit:
        return [Box(node.path[:-1], [[node]]) for node in nodes]
    done: list[Box] = []
    sizes: dict[Box, int] = {}
    queue: list[tuple[bool, int, int, Box]] = []
    serials = itertools.count()

    def add(box: Box) -> None:
        inside = box.main_nodes
        sizes[box] = len(inside)
        if len(inside) == 1:
            done.append(box)
        else:
            heapq.heappush(queue, (not any(node.mark for node in inside), -len(inside), next(serials), box))

    # Start with one box, and open the largest while there is room.
    add(Box((), [list(nodes)]))
    while queue:
        is_unmarked, _, _, box = heapq.heappop(queue)
        room = limit - len(sizes) + 1
        scope, parts = _opened(box)
        # Open a box only if all of about its size could be opened. Otherwise it would look special.
        peers = sum(3 * size >= 2 * sizes[box] for size in sizes.values()) if is_unmarked else 1
        if len(parts) <= _MAX_PARTS_OPENED and (len(parts) - 1) * peers < room:
            pieces = [[part] for part in parts]
        elif room >= 2 and (len(parts) > _MAX_PARTS_OPENED or not is_unmarked or room == limit):
            cut = _narrowest_cut(parts)
            pieces = [parts[:cut], parts[cut:]]
        else:
            done.append(box)
            continue
        del sizes[box]
        for piece in pieces:
            is_one_op = len(piece) == len(piece[0]) == 1
            add(Box(piece[0][0].path[:-1] if is_one_op else scope, piece))
    position = {node: index for index, node in enumerate(nodes)}
    return sorted(done, key=lambda box: position[box.parts[-1][-1]])


def _with_weights_attached(nodes: Sequence[OpNode]) -> list[OpNode]:
    """Move each weight that only one op reads into that op's node. Its name is often in another scope."""
    owners: dict[OpNode, set[OpNode]] = defaultdict(set)
    kept = []
    for node in reversed(nodes):
        if len(owners[node]) == 1 and node.is_weight and not node.mark:
            (owner,) = owners[node]
            owner.weights.append(node)
        else:
            kept.append(owner := node)
        for edge in node.edges:
            if edge.kind == "data":
                owners[edge.source].add(owner)
    return kept[::-1]


def common_prefix(paths: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """What all `paths` start with."""
    columns = zip(*paths, strict=False)
    return tuple(column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns))


def _opened(box: Box) -> tuple[tuple[str, ...], list[list[OpNode]]]:
    """The scope and the two or more parts that opening a box shows."""
    if len(box.parts) > 1:
        return box.scope, box.parts
    (nodes,) = box.parts
    scope = common_prefix([node.path for node in nodes])
    scope = scope[:-1] if all(node.path == scope for node in nodes) else scope
    parts: dict[str | OpNode, list[OpNode]] = {}
    for node in reversed(nodes):  # a scope takes the place of its last op
        key = node.path[len(scope)] if len(node.path) > len(scope) + 1 else node
        parts.setdefault(key, []).append(node)
    return scope, [part[::-1] for part in reversed(parts.values())]


def _narrowest_cut(parts: list[list[OpNode]]) -> int:
    """Where near the middle to cut: across the fewest tensors, and then between the least alike names."""
    part_of = {node: index for index, part in enumerate(parts) for node in part}
    last_use: dict[OpNode, int] = {}
    for node, index in part_of.items():
        last_use.update((edge.source, index) for edge in node.edges if edge.kind == "data")
    changes = [0] * (len(parts) + 1)
    for source, end in last_use.items():
        start = part_of.get(source, -1)
        if start < end and not source.is_weight:
            changes[start + 1] += 1
            changes[end + 1] -= 1
    crossing = list(itertools.accumulate(changes))

    def cost(cut: int) -> tuple[int, int, float]:
        alike = common_prefix([parts[cut - 1][-1].name, parts[cut][-1].name])
        return crossing[cut], len(alike), abs(cut - len(parts) / 2)

    margin = max(1, len(parts) // 5)
    return min(range(margin, len(parts) - margin + 1), key=cost)
