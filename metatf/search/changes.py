"""Splits the result of a search into independent changes, so that a wrong one can be dropped alone."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from metatf.graph.program import Body, Editor, behind_feeds
from metatf.graph.targets import Target, map_bodies
from metatf.meta.terms import Op, Tensor, postorder
from metatf.rewriting import Rule
from metatf.rewriting.egraph import replaced
from metatf.rewriting.trace import Step
from metatf.rules.lists import DIRECTIONS


class Replacement(NamedTuple):
    """A tensor, its cheaper form, and the uses of rules that lead there."""

    old: Tensor
    new: Tensor
    steps: list[Step]


class GraphEdit(NamedTuple):
    """Replacements that must be made together, in the body that `map_bodies` visits at `position`."""

    position: int
    body: Body
    replacements: list[Replacement]


def independent(
    replacements: Sequence[Replacement], is_node: Callable[[Op], bool]
) -> list[list[Replacement]]:
    """Group the replacements, so that no two groups share an op that is removed or added."""

    def behind(tensor: Tensor) -> set[int]:
        return {id(op) for op in postorder([tensor], lambda op: not is_node(op)) if op.flat and is_node(op)}

    before, after = [behind(it.old) for it in replacements], [behind(it.new) for it in replacements]
    staying = set().union(*before) & set().union(*after)
    groups: list[tuple[set[int], list[Replacement]]] = []
    for replacement, old, new in zip(replacements, before, after, strict=True):
        if replacement.old is replacement.new:
            continue
        ops, members = (old | new) - staying, [replacement]
        for other_ops, others in groups:
            if ops & other_ops:
                ops, members = ops | other_ops, others + members
        groups = [group for group in groups if not ops & group[0]] + [(ops, members)]
    return [members for _, members in groups]


def steps_of(changes: Sequence[GraphEdit]) -> list[Step]:
    """The uses of rules behind some changes, each once."""
    steps = (step for change in changes for it in change.replacements for step in it.steps)
    return list({id(step): step for step in steps}.values())


def with_changes(target: Target, changes: Sequence[GraphEdit]) -> Target:
    """The target that was searched, with only some of the changes that were found."""
    position = -1

    def changed(body: Body) -> Body:
        nonlocal position
        position += 1
        own = [change for change in changes if change.position == position]
        return replaced(body, [pair for change in own for pair in _pairs_in(body, change)])

    try:
        return map_bodies(target, lambda body: behind_feeds(body, changed))
    finally:
        changes = ()  # a graph that is traced later stays as it is written


def _pairs_in(body: Body, change: GraphEdit) -> list[tuple[Tensor, Tensor]]:
    """The old and new tensors of a change, rebuilt over `body`, a fresh copy of the body searched."""
    if [op.type for op in body.ops] != [op.type for op in change.body.ops]:
        return []
    editor = Editor()
    editor.ops = {id(old): op for old, op in zip(change.body.ops, body.ops, strict=True)}
    for op in postorder([it.new for it in change.replacements], lambda op: id(op) in editor.ops):
        editor.rebuild(op)
    return [(editor.tensor(it.old), editor.tensor(it.new)) for it in change.replacements]


def agreeing(
    changes: list[GraphEdit], agrees: Callable[[list[GraphEdit]], bool], seconds: float
) -> list[GraphEdit]:
    """Given changes that together disagree with the original, find within `seconds` a subset that agrees.

    A user's rule that took part in a dropped change may be wrong, so all its other uses are dropped too.
    """
    kept = _by_halves(changes, agrees, time.monotonic() + seconds)
    dropped = [change for change in changes if all(change is not other for other in kept)]
    doubted = _rules_of(dropped) - DIRECTIONS
    trusted = [change for change in kept if not doubted & _rules_of([change])]
    return trusted if len(trusted) in (0, len(kept)) or agrees(trusted) else []


def _rules_of(changes: Sequence[GraphEdit]) -> set[Rule]:
    return {step.rule for step in steps_of(changes)}


def _by_halves(
    changes: list[GraphEdit], agrees: Callable[[list[GraphEdit]], bool], deadline: float
) -> list[GraphEdit]:
    """Changes that agree together, found by halving each group that does not."""
    kept: list[GraphEdit] = []
    suspects = [changes]
    for group in suspects:
        middle = len(group) // 2
        for half in (group[:middle], group[middle:]) if middle else ():
            if time.monotonic() >= deadline:
                return kept
            if agrees(kept + half):
                kept += half
            else:
                suspects.append(half)
    return kept
