"""The walks that passes share: what depends on an op, who reads it, and whether two graphs are alike."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from metatf.graph.program.body import Body
from metatf.meta.terms import Op, Value, identity_of, op_of, postorder, reachable

Consumers = Callable[[Op], Sequence[Op]]


def nearby(starts: Iterable[Op], neighbours: Callable[[Op], Iterable[Op]], steps: int) -> list[Op]:
    """`starts`, and the ops that `neighbours` leads to within so many `steps`: each once, nearest first."""
    found: dict[int, Op] = {}
    for _ in range(steps + 1):
        ring = {id(op): op for op in starts if id(op) not in found}
        found |= ring
        starts = [each for op in ring.values() for each in neighbours(op)]
    return list(found.values())


def downstream(
    ops: Iterable[Op],
    sources: Iterable[Op],
    through: Callable[[Op], bool] = lambda op: True,
    controls: bool = False,
) -> set[int]:
    """The identities of `sources`, and of those `ops`, given inputs first, that depend on one of them.

    Only the ops that `through` accepts are entered. Control edges count if `controls` is set.
    """
    found = set(map(id, sources))
    for op in ops if found else ():
        if not found.isdisjoint(map(id, op.deps if controls else producers(op))) and through(op):
            found.add(id(op))
    return found


def producers(op: Op) -> list[Op]:
    """The ops that make the operands of `op`."""
    return [tensor.op for tensor in op.flat]


def consumers_in(ops: Iterable[Op]) -> Consumers:
    """A function that gives those of `ops` which read an output of an op."""
    by_producer = defaultdict(list)
    for op in ops:
        for key in set(map(id, producers(op))):
            by_producer[key].append(op)
    return lambda op: by_producer[id(op)]


def called_functions(
    ops: Iterable[Op], bodies: Mapping[str | None, Body], further: Iterable[str] = ()
) -> list[str]:
    """The names in `bodies` that `ops` and the `further` functions lead to by calls, nearest first."""

    def callees(callers: Iterable[Op]) -> list[str]:
        return [name for op in callers for name in op.node_def.callees() if name in bodies]

    return list(reachable([*callees(ops), *further], lambda name: callees(bodies[name].callers), key=str))


def outline(
    ends: Sequence[Value], label: Callable[[Op], object], is_leaf: Callable[[Op], bool] | None = None
) -> list[object]:
    """How `ends` are computed, in a form that is equal for two graphs that differ only in their names.

    `label` gives what else must be equal of two ops. Of a leaf, nothing but the label counts.
    """
    ops = postorder(ends, is_leaf)
    positions = {id(op): position for position, op in enumerate(ops)}

    def references(values: Iterable[Value]) -> list[object]:
        return [(positions.get(id(op_of(it))), identity_of(it)[1], label(op_of(it))) for it in values]

    nodes = [
        (op.type, op.node_def.attr.essential(), references((*op.flat, *op.control_inputs))) for op in ops
    ]
    return [*nodes, references(ends)]
