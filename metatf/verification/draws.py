"""Makes a function's random ops draw the same in every call, so that two forms of it can be compared."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import tensorflow as tf

from metatf._tf import ConcreteFunction
from metatf.graph.program.body import Body, map_ops, tidied
from metatf.graph.targets.kinds import bodies_of, map_bodies
from metatf.meta import mt
from metatf.meta.terms.core import Op, Tensor, make_op, op_of
from metatf.meta.terms.dtypes import constant_value
from metatf.meta.terms.traversal import behind_identities
from metatf.ops import traits

_STATELESS = {
    "RandomStandardNormal": "StatelessRandomNormal",
    "RandomUniform": "StatelessRandomUniform",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "TruncatedNormal": "StatelessTruncatedNormal",
}
_LOOPS = ("While", "StatelessWhile")

_Bodies = Mapping[str | None, Body]


def with_fixed_draws(function: ConcreteFunction, by_name: bool = True) -> ConcreteFunction:
    """The function, with each uniform or normal draw seeded by its name and its loop's iteration.

    A loop that waits for a draw would never end if the draw never changed. So a draw stays random where
    such a loop repeats it out of reach of the loop's counter. Unless `by_name`, all draws have one seed.
    """
    bodies = {body.function: body for body in bodies_of(function)}
    if not any(op.type in _STATELESS for body in bodies.values() for op in body.ops):
        return function
    counting, left_random = _repeated(bodies)

    def fixed(body: Body) -> Body:
        if body.function in left_random:
            return body
        counter = body.inputs[0].outputs[0] if body.function in counting else None
        return tidied(body, map_ops(body, lambda op: _fixed_draw(op, counter, by_name)))

    return map_bodies(function, fixed)


def _fixed_draw(op: Op, counter: Tensor | None, by_name: bool) -> Op:
    if op.type not in _STATELESS:
        return op
    shape, *bounds = op.flat
    seed = np.array([zlib.crc32(str(op.name).encode()) if by_name else 1, 0], np.int64)
    if counter is not None:
        seed = mt.cast(counter, tf.int64) * np.array([0, 1], np.int64) + seed
    attrs = {} if bounds else {"dtype": op.outputs[0].dtype}
    new = getattr(mt, _STATELESS[op.type])(shape, seed, *bounds, **attrs).op
    return make_op(new.op_def, new.node_def.replace(name=op.node_def.name), new.inputs, op.control_inputs)


def _repeated(bodies: _Bodies) -> tuple[set[str | None], set[str | None]]:
    """The functions whose first input counts iterations, and those that may have to draw anew without one."""
    counting: set[str | None] = set()
    pending: list[str | None] = []
    for name, body in bodies.items():
        for op in body.ops:
            if op.type in _LOOPS:
                parts = [bodies[op.node_def.attr[key].name] for key in ("cond", "body")]
                has_counter = _counts(parts[1])
                if has_counter:
                    counting.update(part.function for part in parts)
                if _may_wait_for_a_draw(*parts):
                    pending += _callees(parts) if has_counter else op.node_def.callees()
            elif op.type == "LoopCond":
                pending.append(name)
            elif not (op.type in traits.CALLS | traits.CONDITIONALS or op.op_def.schema.is_function):
                pending += op.node_def.callees()  # such as the filter of an endless dataset
    left_random: set[str | None] = set()
    for name in pending:
        if name in bodies and name not in left_random:
            left_random.add(name)
            pending += _callees([bodies[name]])
    return counting, left_random


def _callees(bodies: Sequence[Body]) -> list[str]:
    return [name for body in bodies for op in body.ops for name in op.node_def.callees()]


def _counts(step: Body) -> bool:
    """Whether a loop's body adds 1 to its first variable, as that of `tf.while_loop` does."""
    first = behind_identities(cast(Tensor, step.results[0]))
    if first.op.type not in traits.SUMS or first.dtype not in (tf.int32, tf.int64) or first.shape.dims != ():
        return False
    others = [term for term in first.op.flat if behind_identities(term).op is not step.inputs[0]]
    return len(first.op.flat) == 2 and len(others) == 1 and constant_value(others[0]) == 1


def _may_wait_for_a_draw(condition: Body, step: Body) -> bool:
    """Whether a stateful op has a say in when a loop ends, through any of its variables."""
    positions = {id(op): position for body in (condition, step) for position, op in enumerate(body.inputs)}
    seen: set[int] = set()
    pending = [op_of(condition.results[0])]
    for op in pending:  # Control edges carry no value, so they are not followed.
        if op.op_def.schema.stateful or op.op_def.schema.is_function:
            return True
        if id(op) not in seen:
            seen.add(id(op))
            pending += map(op_of, [step.results[positions[id(op)]]] if id(op) in positions else op.flat)
    return False
