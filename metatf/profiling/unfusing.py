"""Keeps oneDNN from fusing ops. Its pass runs even when Grappler is off, and cannot be turned off."""

from __future__ import annotations

from collections.abc import Iterable

from metatf.graph.program import Body, identity, map_ops, tidied
from metatf.graph.targets import Target, map_bodies
from metatf.meta.terms import Op, make_tensor, with_inputs
from metatf.ops.families import BiasAdd, Convolution, Pad, Transpose


def would_fuse(bodies: Iterable[Body]) -> bool:
    return any(_fuses(op) for body in bodies for op in body.ops)


def unfused(target: Target) -> Target:
    """A copy of `target` with an `Identity` before each op that oneDNN would fuse. All names stay."""
    return map_bodies(target, lambda body: tidied(body, map_ops(body, _separated)))


def _fuses(op: Op) -> bool:
    """Whether oneDNN may fuse the op with the producer of its first input, or with another reader of that."""
    producer = op.flat[0].op.type if op.flat else None
    if op.type in Convolution.types:
        return producer in Pad.types or producer in Transpose.types
    return op.type == "BiasAddGrad" or (op.type in BiasAdd.types and producer in Convolution.types)


def _separated(op: Op) -> Op:
    if not _fuses(op):
        return op
    spacer = identity(op.flat[:1], f"{op.name or op.type}/unfused", device=op.node_def.device)
    return with_inputs(op, (make_tensor(spacer, 0), *op.flat[1:]), op.control_inputs)
