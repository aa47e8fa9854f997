"""Folds a graph into a bounded number of boxes, by scope, and along a long scope at its narrowest places."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections.abc import Sequence

from metatf.printing.sketch import Node

_OPENED_WHOLE = 12
"""A stretch of more scopes or ops than this is cut in two, rather than opened in one step."""


@dataclasses.dataclass(eq=False)
class _Step:
    """An op, with the weights that only it reads."""

    node: Node
    path: tuple[str, ...]
    weights: list[Node]


@dataclasses.dataclass(eq=False)
class Box:
    """One op, one scope, or a stretch of neighbours, drawn as one shape."""

    scope: tuple[str, ...]
    """The scope that it is drawn in."""
    parts: list[list[_Step]]
    """The scopes and single ops in it, inputs first."""

    @property
    def steps(self) -> list[Node]:
        return [step.node for part in self.parts for step in part]

    @property
    def nodes(self) -> list[Node]:
        """`steps`, and their weights."""
        return [node for part in self.parts for step in part for node in (*step.weights, step.node)]

    def names(self) -> list[str]:
        """The names, within `scope`, of the first part and the last."""
        if len(self.parts) == 1:
            return ["/".join(common([step.path for step in self.parts[0]])[len(self.scope) :])]
        return ["".join(self.parts[end][0].path[len(self.scope) :][:1]) for end in (0, -1)]


def fold(nodes: Sequence[Node], limit: int) -> list[Box]:
    """At most `limit` boxes that hold all `nodes`, which come inputs first. Marked nodes are opened first."""
    if len(nodes) <= limit:
        return [Box(node.path[:-1], [[_Step(node, node.path, [])]]) for node in nodes]
    steps = _steps(nodes)
    if len(steps) <= limit:
        return [Box(step.path[:-1], [[step]]) for step in steps]
    done: list[Box] = []
    sizes: dict[Box, int] = {}
    queue: list[tuple[bool, int, int, Box]] = []
    tickets = itertools.count()

    def add(box: Box) -> None:
        inside = box.steps
        sizes[box] = len(inside)
        if len(inside) == 1:
            done.append(box)
        else:
            heapq.heappush(queue, (not any(node.mark for node in inside), -len(inside), next(tickets), box))

    add(Box((), [steps]))
    while queue:
        is_unmarked, _, _, box = heapq.heappop(queue)
        room = limit - len(sizes) + 1
        scope, parts = _inside(box)
        # Of twenty like blocks, two drawn in detail would look as if they were special.
        peers = sum(3 * size >= 2 * sizes[box] for size in sizes.values()) if is_unmarked else 1
        if len(parts) <= _OPENED_WHOLE and (len(parts) - 1) * peers < room:
            pieces = [[part] for part in parts]
        elif room >= 2 and (len(parts) > _OPENED_WHOLE or not is_unmarked or room == limit):
            cut = _narrowest(parts)
            pieces = [parts[:cut], parts[cut:]]
        else:
            done.append(box)
            continue
        del sizes[box]
        for piece in pieces:
            is_one_op = len(piece) == len(piece[0]) == 1
            add(Box(piece[0][0].path[:-1] if is_one_op else scope, piece))
    position = {id(step): index for index, step in enumerate(steps)}
    return sorted(done, key=lambda box: position[id(box.parts[-1][-1])])


def _steps(nodes: Sequence[Node]) -> list[_Step]:
    """Weights join their reader, since their names often put them in another scope or in none."""
    readers: dict[Node, dict[Node, None]] = {}
    for node in nodes:
        for link in node.links:
            if link.kind == "data":
                readers.setdefault(link.source, {})[node] = None
    step_of: dict[Node, _Step] = {}
    for node in reversed(nodes):
        owners = {step_of.get(reader) for reader in readers.get(node, ())}
        owner = owners.pop() if len(owners) == 1 and node.is_weight and not node.mark else None
        if owner is not None:
            owner.weights.append(node)
        step_of[node] = owner or _Step(node, node.path, [])
    return [step_of[node] for node in nodes if step_of[node].node is node]


def common(paths: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """What all `paths` start with."""
    columns = zip(*paths, strict=False)
    return tuple(column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns))


def _inside(box: Box) -> tuple[tuple[str, ...], list[list[_Step]]]:
    """What opening a box shows: two or more parts, and the scope that they are in."""
    if len(box.parts) > 1:
        return box.scope, box.parts
    steps = box.parts[0]
    scope = common([step.path for step in steps])
    scope = scope[:-1] if all(step.path == scope for step in steps) else scope
    parts: dict[str | _Step, list[_Step]] = {}
    for step in reversed(steps):  # a scope takes the place of its last op
        key = step.path[len(scope)] if len(step.path) > len(scope) + 1 else step
        parts.setdefault(key, []).append(step)
    return scope, [part[::-1] for part in reversed(parts.values())]


def _narrowest(parts: list[list[_Step]]) -> int:
    """Where near the middle to cut: across the fewest tensors, and then between the least alike names."""
    part_of = {step.node: index for index, part in enumerate(parts) for step in part}
    last_use: dict[Node, int] = {}
    for node, index in part_of.items():
        last_use.update((link.source, index) for link in node.links if link.kind == "data")
    changes = [0] * (len(parts) + 1)
    for source, end in last_use.items():
        start = part_of.get(source, -1)
        if start < end and not source.is_weight:
            changes[start + 1] += 1
            changes[end + 1] -= 1
    crossing = list(itertools.accumulate(changes))

    def cost(cut: int) -> tuple[int, int, float]:
        alike = common([parts[cut - 1][-1].node.name, parts[cut][-1].node.name])
        return crossing[cut], len(alike), abs(cut - len(parts) / 2)

    margin = max(1, len(parts) // 5)
    return min(range(margin, len(parts) - margin + 1), key=cost)
