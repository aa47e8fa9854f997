"""Drops the control edges that order nothing, such as those that tracing puts after every read."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from metatf.graph.program.body import Body, Editor, distinct
from metatf.graph.program.calls import CALLERS
from metatf.graph.program.dataflow import downstream
from metatf.meta.terms import Op, postorder, with_inputs
from metatf.ops import traits

_IDLE = traits.READS | {"Const", "Identity", "IdentityN", "NoOp", "Placeholder"}
"""Ops that it orders nothing to wait for."""


def without_redundant_controls(body: Body) -> Body:
    """`body`, in which ops wait only on effects, and on the reads that a later effect could disturb."""
    if not any(op.control_inputs for op in body.ops):
        return body
    writes = [op for op in body.ops if op.op_def.schema.has_effect and op.type not in ("Assert", "PrintV2")]
    before_a_write, passed_in = set(map(id, postorder(writes))), body.passed_in()
    after_a_read = downstream(body.ops, body.of_type(traits.READS), controls=True)
    in_flow = inside_version1_flow(body)
    controls: dict[int, list[Op]] = {}
    nearest: dict[int, tuple[Op, ...]] = {}
    """For each op, the nearest ops that it depends on and that are worth waiting for."""
    for op in body.ops:
        waits = controls[id(op)] = []
        for control in op.control_inputs:
            protects_a_read = id(control) in after_a_read and id(op) in before_a_write
            must_stay = protects_a_read or id(control) in in_flow or not _is_idle(control)
            waits += [control] if must_stay else nearest[id(control)]
        matters = op.op_def.schema.has_effect or _is_a_seeded_draw(op) or _takes_a_result_with_effects(op)
        if matters or (op.type not in traits.READS and any(id(t.op) in passed_in for t in op.flat)):
            nearest[id(op)] = (op,)
        else:
            nearest[id(op)] = distinct([*(each for t in op.flat for each in nearest[id(t.op)]), *waits])
    effects = tuple(op for op in body.effects if not (op.op_def.schema.pure and op.type in CALLERS))
    if len(effects) < len(body.effects):
        body = dataclasses.replace(body, effects=effects)
    return with_controls(body, lambda op: controls[id(op)])


def with_controls(body: Body, controls_of: Callable[[Op], Sequence[Op]]) -> Body:
    """`body`, in which each op has the control inputs that `controls_of` gives for it."""
    editor = Editor()
    for op in body.ops:
        new, controls = editor.rebuild(op), controls_of(op)
        if list(map(id, controls)) != list(map(id, op.control_inputs)):
            editor.ops[id(op)] = with_inputs(new, new.flat, distinct(map(editor.op, controls)))
    return editor.finish(body)


def inside_version1_flow(body: Body) -> set[int]:
    """The identities of the ops that run only if, or as often as, a `Switch` or a loop lets them."""
    return downstream(body.ops, body.of_type(traits.FLOW), controls=True)


def _is_a_seeded_draw(op: Op) -> bool:
    """Whether `op` draws from a seed. Each run advances its sequence, so it matters that it runs."""
    return op.type in traits.RANDOM and bool(op.node_def.attr.get("seed") or op.node_def.attr.get("seed2"))


def _takes_a_result_with_effects(op: Op) -> bool:
    """Whether `op` reads a call, branch or loop that has effects.

    A control edge from such a caller runs only its control outputs, while its results may need other effects.
    """
    return any(tensor.op.type in CALLERS and tensor.op.op_def.schema.has_effect for tensor in op.flat)


def _is_idle(op: Op) -> bool:
    return op.type in _IDLE or (op.type in CALLERS and op.op_def.schema.pure)
