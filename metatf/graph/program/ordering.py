"""Drops the control edges that order nothing, such as those that tracing puts after every read."""

from __future__ import annotations

import dataclasses

from metatf.graph.program.body import Body, Editor, distinct
from metatf.graph.program.calls import CALLERS
from metatf.meta.terms.core import Op
from metatf.meta.terms.rebuilding import with_inputs
from metatf.ops import traits

_IDLE = traits.READS | {"Const", "Identity", "IdentityN", "NoOp", "Placeholder"}


def without_idle_edges(body: Body) -> Body:
    """`body`, in which ops wait only on effects, and on the reads that a later effect could disturb."""
    if not any(op.control_inputs for op in body.ops):
        return body
    before_an_effect = _before_an_effect(body)
    passed_in = body.passed_in()
    editor = Editor()
    nearest: dict[int, tuple[Op, ...]] = {}
    """For each op, the nearest ops that it depends on and that matter."""
    governed: set[int] = set()
    after_a_read: set[int] = set()
    for op in body.ops:
        new = editor.rebuild(op)
        if op.type in traits.FLOW or any(id(dep) in governed for dep in op.deps):
            governed.add(id(op))
        if op.type in traits.READS or any(id(dep) in after_a_read for dep in op.deps):
            after_a_read.add(id(op))
        controls: list[Op] = []
        for control in op.control_inputs:
            protects_a_read = id(control) in after_a_read and id(op) in before_an_effect
            must_stay = protects_a_read or id(control) in governed or not _is_idle(control)
            controls += [control] if must_stay else nearest[id(control)]
        if list(map(id, controls)) != list(map(id, op.control_inputs)):
            editor.ops[id(op)] = with_inputs(new, new.flat, distinct(map(editor.op, controls)))
        matters = op.op_def.schema.has_effect or _is_a_seeded_draw(op) or _takes_a_result_with_effects(op)
        if matters or (op.type not in traits.READS and any(id(t.op) in passed_in for t in op.flat)):
            nearest[id(op)] = (op,)
        else:
            nearest[id(op)] = distinct([*(each for t in op.flat for each in nearest[id(t.op)]), *controls])
    effects = tuple(op for op in body.effects if not (op.op_def.schema.pure and op.type in CALLERS))
    return editor.finish(
        body if len(effects) == len(body.effects) else dataclasses.replace(body, effects=effects)
    )


def _is_a_seeded_draw(op: Op) -> bool:
    """Each run of one moves it on to the next of its numbers."""
    return op.type in traits.RANDOM and bool(op.node_def.attr.get("seed") or op.node_def.attr.get("seed2"))


def _takes_a_result_with_effects(op: Op) -> bool:
    """Waiting on a call, branch or loop runs only its control outputs. Its results may need other effects."""
    return any(tensor.op.type in CALLERS and tensor.op.op_def.schema.has_effect for tensor in op.flat)


def _is_idle(op: Op) -> bool:
    return op.type in _IDLE or (op.type in CALLERS and op.op_def.schema.pure)


def _before_an_effect(body: Body) -> set[int]:
    """The ops that may write to state, and all that they depend on. An assertion or a print writes none."""
    found: set[int] = set()
    for op in reversed(body.ops):
        if id(op) in found or (op.op_def.schema.has_effect and op.type not in ("Assert", "PrintV2")):
            found.update(map(id, (op, *op.deps)))
    return found
