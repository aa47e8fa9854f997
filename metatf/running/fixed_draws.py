"""Makes a function's random ops draw the same in every call, so that two forms of it can be compared."""

from __future__ import annotations

import zlib

import numpy as np
import tensorflow as tf

from metatf._tf import ConcreteFunction
from metatf.graph.program import Body, map_ops, tidied
from metatf.graph.program.calls import CALLERS
from metatf.graph.program.dataflow import called_functions, producers
from metatf.graph.targets import bodies_of, map_bodies
from metatf.meta import mt
from metatf.meta.terms import Op, Tensor, make_op
from metatf.ops import traits
from metatf.running.control_flow import Functions, Loop

_STATELESS = {
    "RandomStandardNormal": "StatelessRandomNormal",
    "RandomUniform": "StatelessRandomUniform",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "TruncatedNormal": "StatelessTruncatedNormal",
}


def with_fixed_draws(function: ConcreteFunction, by_name: bool = True) -> ConcreteFunction:
    """The function, with each uniform or normal draw seeded by its name and its loop's iteration.

    A loop that waits for a draw would never end if the draw never changed. So in such a loop, a draw that
    cannot read the loop's counter stays random. Unless `by_name`, all draws have one seed.
    """
    bodies = {body.function: body for body in bodies_of(function)}
    if not any(body.of_type(_STATELESS) for body in bodies.values()):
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


def _repeated(bodies: Functions) -> tuple[set[str | None], set[str | None]]:
    """The functions whose first input counts iterations, and those whose draws must stay random."""
    counting: set[str | None] = set()
    left_random = {name for name, body in bodies.items() if "LoopCond" in body.types}
    repeating = [op for name in left_random for op in bodies[name].callers]
    for op in (op for body in bodies.values() for op in body.callers):
        if op.type in traits.LOOPS:
            loop = Loop(op, bodies)
            if has_counter := _has_counter(loop):
                counting |= {loop.condition.function, loop.step.function}
            schemas = (each.op_def.schema for each in loop.deciding_ops(producers))
            if any(schema.stateful or schema.is_function for schema in schemas):
                repeating += [*loop.condition.callers, *loop.step.callers] if has_counter else [op]
        elif not (op.type in CALLERS or op.op_def.schema.is_function):
            repeating.append(op)  # such as the filter of an endless dataset
    return counting, left_random.union(called_functions(repeating, bodies))


def _has_counter(loop: Loop) -> bool:
    """Whether each step adds 1 to the first variable, as in a loop that `tf.while_loop` made."""
    first = loop.step.inputs[0].outputs[0]
    return first.dtype in (tf.int32, tf.int64) and first.shape.dims == () and loop.increment(first.op) == 1
