"""Removes what a version 1 `Switch` on a constant never runs."""

from __future__ import annotations

import dataclasses

import numpy as np

from metatf.graph.program.body import Body, Editor, identity
from metatf.meta.facts import value_of
from metatf.meta.terms import loops
from metatf.meta.terms.core import Op, op_of
from metatf.meta.terms.dtypes import constant
from metatf.meta.terms.keys import Identity, identity_of
from metatf.ops import traits


def without_dead_switches(body: Body) -> Body:
    """`body`, in which each `Merge` that has one live input takes that. A dead output stays as it is."""
    if not any(op.type in traits.SWITCHES for op in body.ops):
        return body
    editor = Editor()
    dead_ops: set[int] = set()
    dead: set[Identity] = set()
    for op in body.ops:
        inputs = [t for t in op.flat if t.op.op_def is not loops.BACK_EDGE]
        live = [t for t in inputs if identity_of(t) not in dead and id(t.op) not in dead_ops]
        if op.type in traits.MERGES:
            is_dead = not live
        else:
            is_dead = len(live) < len(inputs) or any(id(each) in dead_ops for each in op.control_inputs)
        if is_dead:
            dead_ops.add(id(op))
            continue
        new = editor.rebuild(op)
        if op.type == "Merge" and len(live) == 1 < len(inputs):
            controls = tuple(editor.op(each) for each in op.control_inputs if id(each) not in dead_ops)
            chosen = identity([editor.tensor(live[0])], op.name, controls)
            position = next(at for at, tensor in enumerate(op.flat) if tensor is live[0])
            index = identity([constant(np.int32(position))], None, (chosen,))
            editor.replace(op, 0, chosen.output(0))
            editor.replace(op, 1, index.output(0))
        elif op.type in ("Switch", "RefSwitch") and (choice := _choice(new)) is not None:
            dead.add(identity_of(op.output(int(not choice))))
            if op.type == "Switch":
                editor.replace(op, int(choice), identity(new.flat[:1], None, new.control_inputs).output(0))
    effects = tuple(op for op in body.effects if id(op) not in dead_ops)
    return editor.finish(dataclasses.replace(body, effects=effects)) if editor.ops else body


def _choice(switch: Op) -> bool | None:
    """Which output a `Switch` always takes. One that another governs may take neither."""
    predicate = switch.flat[1]
    value = None if op_of(predicate).guarded else value_of(predicate)
    return None if value is None else bool(value)
