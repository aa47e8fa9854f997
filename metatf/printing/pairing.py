"""Decides which op of one program is which op of another."""

from __future__ import annotations

import dataclasses
import re
from collections import deque
from collections.abc import Callable, Hashable, Sequence

from metatf.graph.program.body import Body
from metatf.meta.terms import loops
from metatf.meta.terms.core import Op, Value, op_of

_NOTHING = Body(())


@dataclasses.dataclass
class Pairing:
    """A body before and after. One of them is empty if the function was added or removed."""

    old: Body
    new: Body
    earlier: dict[int, Op] = dataclasses.field(default_factory=dict)
    """What each op of `new` was, by identity."""
    later: dict[int, Op] = dataclasses.field(default_factory=dict)

    def join(self, old: Op, new: Op) -> None:
        if id(old) not in self.later and id(new) not in self.earlier:
            self.earlier[id(new)], self.later[id(old)] = old, new


def pair_programs(before: Sequence[Body], after: Sequence[Body]) -> list[Pairing]:
    """Each body with its counterpart. Editing or tracing a function renames it, so its callers decide."""
    old = {body.function: body for body in reversed(before) if body.function}
    new = {body.function: body for body in reversed(after) if body.function}
    old_mains, new_mains = (deque(body for body in side if not body.function) for side in (before, after))
    pairings: list[Pairing] = []

    def follow(first: Body, second: Body) -> None:
        pending = [(first, second)]
        for bodies in pending:
            pairings.append(pairing := _paired(*bodies))
            for op in pairing.new.ops:
                was = pairing.earlier.get(id(op))
                names = zip(was.node_def.callees(), op.node_def.callees(), strict=False) if was else ()
                pending += [(old.pop(a), new.pop(b)) for a, b in names if a in old and b in new]

    while old_mains or new_mains:
        follow(*(mains.popleft() if mains else _NOTHING for mains in (old_mains, new_mains)))
    # Functions that nothing calls pair by name, and then by less and less of it.
    keys: list[Callable[[str], str]] = [str, _before_edits, _stem]
    for key in keys:
        candidates: dict[str, deque[str]] = {}
        for name in sorted(old):
            candidates.setdefault(key(name), deque()).append(name)
        for name in sorted(new):
            alike = candidates.get(key(name))
            while alike and name in new:
                if (counterpart := alike.popleft()) in old:
                    follow(old.pop(counterpart), new.pop(name))
    pairings += [Pairing(old[name], _NOTHING) for name in sorted(old)]
    return pairings + [Pairing(_NOTHING, new[name]) for name in sorted(new)]


def _before_edits(name: str) -> str:
    return re.sub(r"(_[0-9a-f]{10})+$", "", name)


def _stem(name: str) -> str:
    return _before_edits(name).rstrip("_0123456789")


def _paired(old: Body, new: Body) -> Pairing:
    """Ops pair by identity, then by name, then by their place among those that did."""
    pairing = Pairing(old, new)
    members = set(map(id, old.ops))
    for op in new.ops:
        if id(op) in members:
            pairing.join(op, op)
    for name, op in new.by_name.items():
        if name in old.by_name:
            pairing.join(old.by_name[name], op)
    _pair_by_position(pairing)
    return pairing


def _pair_by_position(pairing: Pairing) -> None:
    """Pair ops of one type that feed paired ops at the same place, as after a renaming."""
    old, new = pairing.old, pairing.new
    pending = [(pairing.earlier[id(op)], op) for op in new.ops if id(op) in pairing.earlier]

    def offer(before: Sequence[Value], after: Sequence[Value]) -> None:
        for a, b in zip(map(op_of, before), map(op_of, after), strict=False):
            if a.type == b.type and id(a) not in pairing.later and id(b) not in pairing.earlier:
                pairing.join(a, b)
                pending.append((a, b))

    unpaired_old = [value for value in old.outputs if id(op_of(value)) not in pairing.later]
    offer(unpaired_old, [value for value in new.outputs if id(op_of(value)) not in pairing.earlier])
    for was, op in pending:
        offer(was.flat, op.flat)
        offer(was.control_inputs, op.control_inputs)
    # What is left pairs with a twin: an op of the same type and attrs, over paired inputs.
    twins: dict[Hashable, deque[Op]] = {}
    for op in loops.real(old.ops):
        if id(op) not in pairing.later:
            twins.setdefault((op.type, op.node_def.attr, *map(id, op.deps)), deque()).append(op)
    for op in new.ops if twins else ():
        if id(op) not in pairing.earlier:
            inputs = (id(pairing.earlier.get(id(dep))) for dep in op.deps)
            if found := twins.get((op.type, op.node_def.attr, *inputs)):
                pairing.join(found.popleft(), op)
