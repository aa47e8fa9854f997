"""Keeps a conditional's arguments distinct: TensorFlow cannot differentiate one that takes a tensor twice."""

from __future__ import annotations

from metatf.graph.program.body import Body, identity, map_ops, tidied
from metatf.meta.terms.core import Op, Tensor
from metatf.meta.terms.keys import Identity, identity_of
from metatf.meta.terms.rebuilding import with_inputs
from metatf.ops import traits


def with_distinct_arguments(body: Body) -> Body:
    """`body`, with an `IdentityN` before each repeated argument. `SIMPLIFY` would remove an `Identity`."""
    return tidied(body, map_ops(body, _separated)) if any(map(_repeats_an_argument, body.ops)) else body


def _repeats_an_argument(op: Op) -> bool:
    return op.type in traits.CONDITIONALS and len(set(map(identity_of, op.flat[1:]))) < len(op.flat) - 1


def _separated(op: Op) -> Op:
    if not _repeats_an_argument(op):
        return op
    choice, *arguments = op.flat
    latest: dict[Identity, Tensor] = {}
    for position, tensor in enumerate(arguments):
        key = identity_of(tensor)
        if key in latest:
            arguments[position] = identity([latest[key]], None, op_type="IdentityN").output(0)
        latest[key] = arguments[position]
    return with_inputs(op, (choice, *arguments), op.control_inputs)
