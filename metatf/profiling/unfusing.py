"""Keeps oneDNN's own pass from fusing ops. It runs even where Grappler does not, and has no switch."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf
import tensorflow.compat.v1 as v1

from metatf.graph import TFlowMetaGraph
from metatf.graph.program.body import Body, identity, tidied
from metatf.graph.program.passes import map_ops
from metatf.graph.targets.kinds import map_bodies
from metatf.graph.targets.types import Target
from metatf.meta.terms.core import Op, make_op, make_tensor, original_of
from metatf.running.traces import results_of

_FUSED_WITH_INPUT = {"BiasAdd": ("Conv2D",), "Conv2D": ("Pad", "Transpose"), "Conv3D": ("Transpose",)}
_FUSED_WITH_SIBLING = "BiasAddGrad"


def would_fuse(bodies: Iterable[Body]) -> bool:
    return any(_fuses(op) for body in bodies for op in body.ops)


def kept_apart(target: Target) -> Target:
    """A copy of `target` with an `Identity` between each two such ops. The others keep their names."""
    is_whole = isinstance(target, TFlowMetaGraph | tf.Graph | v1.GraphDef | v1.MetaGraphDef)
    if not (is_whole or callable(target)):
        target = results_of(target)  # edited tensors would be added to the user's graph
    return map_bodies(target, lambda body: tidied(body, map_ops(body, _separated)))


def _fuses(op: Op) -> bool:
    inputs = _FUSED_WITH_INPUT.get(op.type)
    return op.type == _FUSED_WITH_SIBLING or (inputs is not None and op.flat[0].op.type in inputs)


def _separated(op: Op) -> Op:
    if not _fuses(op):
        return op
    spacer = identity(op.flat[:1], f"{op.name or op.type}/unfused", device=op.node_def.device)
    flat = (make_tensor(spacer, 0), *op.flat[1:])
    return make_op(op.op_def, op.node_def, flat, op.control_inputs, None, original_of(op), op.shapes)
