"""Finds what a version 1 `Switch` on a constant never runs.

A `Switch` sends its input down one branch. The other is dead, and a `Merge` takes the one that is alive.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from metatf.graph.program.body import Body, identity
from metatf.graph.program.replacing import Plan, with_plans_applied
from metatf.meta.facts import value_of
from metatf.meta.terms import Identity, Op, Tensor, constant, identity_of, loops, with_inputs
from metatf.ops import traits


def without_dead_switches(body: Body) -> Body:
    """`body`, in which each `Merge` that has one live input takes that. A dead output stays as it is."""
    plans, dead = bypasses(body)
    if not plans:
        return body
    alive = dataclasses.replace(body, effects=tuple(op for op in body.effects if id(op) not in dead))
    return with_plans_applied(alive, plans, body.ops)


def bypasses(body: Body) -> tuple[list[Plan], set[int]]:
    """The plans that remove each `Switch` and `Merge` that a constant decides, and the ops that never run."""
    plans: list[Plan] = []
    dead_ops: set[int] = set()
    dead_outputs: set[Identity] = set()
    if body.types.isdisjoint(traits.SWITCHES):
        return plans, dead_ops
    used = {identity_of(tensor) for op in body.ops for tensor in op.flat}

    def is_dead(tensor: Tensor) -> bool:
        return id(tensor.op) in dead_ops or identity_of(tensor) in dead_outputs

    for op in body.ops:
        waits = tuple(control for control in op.control_inputs if id(control) not in dead_ops)
        if op.type in traits.MERGES:
            alive = [at for at, tensor in enumerate(op.flat) if not is_dead(tensor)]
            if all(op.flat[at].op.type in loops.MARKERS for at in alive):
                dead_ops.add(id(op))
            elif op.type == "Merge" and len(alive) == 1 < len(op.flat):
                plans.append(_merged(op, alive[0], waits))
        elif any(map(is_dead, op.flat)) or len(waits) < len(op.control_inputs):
            if op.type != "ControlTrigger" and op.type not in loops.MARKERS:
                dead_ops.add(id(op))
        elif (taken := taken_output(op)) is not None:
            dead_outputs.add((id(op), 1 - taken))
            if op.type == "Switch" and (id(op), taken) in used:
                plans.append([(op.output(taken), _passed_on(op))])
    return plans, dead_ops


def taken_output(op: Op) -> int | None:
    """The output that `op` always takes, if it is a `Switch` on a constant."""
    if op.type not in ("Switch", "RefSwitch"):
        return None
    predicate = op.flat[1]
    while predicate.op.type in ("Enter", "Identity", "Switch") and not predicate.op.node_def.fed:
        predicate = predicate.op.flat[0]  # these ops carry it into a loop or another branch
    value = value_of(predicate)
    return int(value) if value is not None and value.shape == () else None


def _passed_on(switch: Op) -> Tensor:
    """A `Switch`'s input. It waits for the predicate, which may itself be dead inside another branch."""
    data, predicate = switch.flat
    waits = (identity([predicate], None),) if predicate.op.guarded else ()
    return identity([data], None, (*switch.control_inputs, *waits), switch.node_def.device).output(0)


def _merged(merge: Op, alive: int, waits: tuple[Op, ...]) -> Plan:
    value = identity([merge.flat[alive]], merge.node_def.name, waits, merge.node_def.device)
    index = with_inputs(constant(np.int32(alive)).op, (), (value,))
    return [(merge.output(0), value.output(0)), (merge.output(1), index.output(0)), (merge, value)]
