"""Folds a graph into a bounded number of boxes: by scope, and within a long scope where few tensors cross."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections.abc import Sequence

from metatf.printing.nodes import OpNode

_MAX_PARTS_OPENED = 12
"""A stretch of more scopes or ops than this is cut in two, rather than opened at once."""


@dataclasses.dataclass(eq=False)
class _Unit:
    """An op, with the weights that only it reads."""

    node: OpNode
    path: tuple[str, ...]
    weights: list[OpNode]


@dataclasses.dataclass(eq=False)
class Box:
    """One op, one scope, or a stretch of neighbours, drawn as one shape."""

    scope: tuple[str, ...]
    """The scope that it is drawn in."""
    parts: list[list[_Unit]]
    """The scopes and single ops in it, inputs first."""

    @property
    def main_nodes(self) -> list[OpNode]:
        """Its nodes, without their weights."""
        return [unit.node for part in self.parts for unit in part]

    @property
    def nodes(self) -> list[OpNode]:
        """Its nodes, with their weights."""
        return [node for part in self.parts for unit in part for node in (*unit.weights, unit.node)]

    def names(self) -> list[str]:
        """The names, within `scope`, of the first part and the last."""
        if len(self.parts) == 1:
            return ["/".join(common_prefix([unit.path for unit in self.parts[0]])[len(self.scope) :])]
        return ["".join(self.parts[end][0].path[len(self.scope) :][:1]) for end in (0, -1)]


def fold(nodes: Sequence[OpNode], limit: int) -> list[Box]:
    """At most `limit` boxes that hold all `nodes`, which come inputs first. Marked nodes are opened first."""
    if len(nodes) <= limit:
        return [Box(node.path[:-1], [[_Unit(node, node.path, [])]]) for node in nodes]
    units = _units(nodes)
    if len(units) <= limit:
        return [Box(unit.path[:-1], [[unit]]) for unit in units]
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
    add(Box((), [units]))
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
    position = {id(unit): index for index, unit in enumerate(units)}
    return sorted(done, key=lambda box: position[id(box.parts[-1][-1])])


def _units(nodes: Sequence[OpNode]) -> list[_Unit]:
    """Group each op with the weights that only it reads. Their names often put them in another scope."""
    readers: dict[OpNode, dict[OpNode, None]] = {}
    for node in nodes:
        for edge in node.edges:
            if edge.kind == "data":
                readers.setdefault(edge.source, {})[node] = None
    unit_of: dict[OpNode, _Unit] = {}
    for node in reversed(nodes):
        owners = {unit_of.get(reader) for reader in readers.get(node, ())}
        owner = owners.pop() if len(owners) == 1 and node.is_weight and not node.mark else None
        if owner is not None:
            owner.weights.append(node)
        unit_of[node] = owner or _Unit(node, node.path, [])
    return [unit_of[node] for node in nodes if unit_of[node].node is node]


def common_prefix(paths: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """What all `paths` start with."""
    columns = zip(*paths, strict=False)
    return tuple(column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns))


def _opened(box: Box) -> tuple[tuple[str, ...], list[list[_Unit]]]:
    """The scope and the two or more parts that opening a box shows."""
    if len(box.parts) > 1:
        return box.scope, box.parts
    units = box.parts[0]
    scope = common_prefix([unit.path for unit in units])
    scope = scope[:-1] if all(unit.path == scope for unit in units) else scope
    parts: dict[str | _Unit, list[_Unit]] = {}
    for unit in reversed(units):  # a scope takes the place of its last op
        key = unit.path[len(scope)] if len(unit.path) > len(scope) + 1 else unit
        parts.setdefault(key, []).append(unit)
    return scope, [part[::-1] for part in reversed(parts.values())]


def _narrowest_cut(parts: list[list[_Unit]]) -> int:
    """Where near the middle to cut: across the fewest tensors, and then between the least alike names."""
    part_of = {unit.node: index for index, part in enumerate(parts) for unit in part}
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
        alike = common_prefix([parts[cut - 1][-1].node.name, parts[cut][-1].node.name])
        return crossing[cut], len(alike), abs(cut - len(parts) / 2)

    margin = max(1, len(parts) // 5)
    return min(range(margin, len(parts) - margin + 1), key=cost)
