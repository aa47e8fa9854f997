"""Pairs each op of one program with its counterpart in another, for `diff`."""

from __future__ import annotations

import dataclasses
import re
from collections import deque
from collections.abc import Callable, Hashable, Sequence

from metatf.graph.program import Body
from metatf.meta.terms import Op, Value, loops, op_of

_EMPTY = Body(())


@dataclasses.dataclass
class BodyPairing:
    """A body before and after. One of them is empty if the function was added or removed."""

    old: Body
    new: Body
    old_of: dict[int, Op] = dataclasses.field(default_factory=dict)
    """The counterpart of each op of `new`, by identity. `new_of` is the inverse."""
    new_of: dict[int, Op] = dataclasses.field(default_factory=dict)

    def join(self, old: Op, new: Op) -> None:
        if id(old) not in self.new_of and id(new) not in self.old_of:
            self.old_of[id(new)], self.new_of[id(old)] = old, new


def pair_programs(before: Sequence[Body], after: Sequence[Body]) -> list[BodyPairing]:
    """Each body with its counterpart. Functions pair by their callers, since edits and traces rename them."""
    old = {body.function: body for body in reversed(before) if body.function}
    new = {body.function: body for body in reversed(after) if body.function}
    old_mains, new_mains = (deque(body for body in side if not body.function) for side in (before, after))
    pairings: list[BodyPairing] = []

    def follow(first: Body, second: Body) -> None:
        pending = [(first, second)]
        for bodies in pending:
            pairings.append(pairing := _paired(*bodies))
            for op in pairing.new.ops:
                was = pairing.old_of.get(id(op))
                names = zip(was.node_def.callees(), op.node_def.callees(), strict=False) if was else ()
                pending += [(old.pop(a), new.pop(b)) for a, b in names if a in old and b in new]

    while old_mains or new_mains:
        follow(*(mains.popleft() if mains else _EMPTY for mains in (old_mains, new_mains)))
    # Functions that nothing calls pair by name, and then by name without its generated suffixes.
    keys: list[Callable[[str], str]] = [str, _without_edit_suffixes, _without_numbers]
    for key in keys:
        candidates: dict[str, deque[str]] = {}
        for name in sorted(old):
            candidates.setdefault(key(name), deque()).append(name)
        for name in sorted(new):
            alike = candidates.get(key(name))
            while alike and name in new:
                if (counterpart := alike.popleft()) in old:
                    follow(old.pop(counterpart), new.pop(name))
    pairings += [BodyPairing(old[name], _EMPTY) for name in sorted(old)]
    return pairings + [BodyPairing(_EMPTY, new[name]) for name in sorted(new)]


def _without_edit_suffixes(name: str) -> str:
    return re.sub(r"(_[0-9a-f]{10})+$", "", name)


def _without_numbers(name: str) -> str:
    return _without_edit_suffixes(name).rstrip("_0123456789")


def _paired(old: Body, new: Body) -> BodyPairing:
    """Pair ops by identity, then by name, and then by their position beside ops that are already paired."""
    pairing = BodyPairing(old, new)
    members = set(map(id, old.ops))
    for op in new.ops:
        if id(op) in members:
            pairing.join(op, op)
    for name, op in new.by_name.items():
        if name in old.by_name:
            pairing.join(old.by_name[name], op)
    _pair_by_position(pairing)
    return pairing


def _pair_by_position(pairing: BodyPairing) -> None:
    """Pair ops of one type that feed paired ops at the same place, as after a renaming."""
    old, new = pairing.old, pairing.new
    pending = [(pairing.old_of[id(op)], op) for op in new.ops if id(op) in pairing.old_of]

    def offer(before: Sequence[Value], after: Sequence[Value]) -> None:
        for a, b in zip(map(op_of, before), map(op_of, after), strict=False):
            if a.type == b.type and id(a) not in pairing.new_of and id(b) not in pairing.old_of:
                pairing.join(a, b)
                pending.append((a, b))

    unpaired_old = [value for value in old.outputs if id(op_of(value)) not in pairing.new_of]
    offer(unpaired_old, [value for value in new.outputs if id(op_of(value)) not in pairing.old_of])
    for was, op in pending:
        offer(was.flat, op.flat)
        offer(was.control_inputs, op.control_inputs)
    # What is left pairs with a twin: an op of the same type and attrs, over paired inputs.
    twins: dict[Hashable, deque[Op]] = {}
    for op in loops.without_markers(old.ops):
        if id(op) not in pairing.new_of:
            twins.setdefault((op.type, op.node_def.attr, *map(id, op.deps)), deque()).append(op)
    for op in new.ops if twins else ():
        if id(op) not in pairing.old_of:
            inputs = (id(pairing.old_of.get(id(dep))) for dep in op.deps)
            if found := twins.get((op.type, op.node_def.attr, *inputs)):
                pairing.join(found.popleft(), op)
