"""A site: one density in a model's graph, with its family."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from metatf.meta import TFlowMetaTensor
from metatf.probability.elements import RESHAPES, Graph
from metatf.probability.families import Family
from metatf.probability.models import Dims, count_of, dims_of


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """`log_prob` is the density of `value`. The operands broadcast against each other."""

    family: Family
    value: TFlowMetaTensor
    parameters: Mapping[str, TFlowMetaTensor]
    log_prob: TFlowMetaTensor
    is_summed: bool = False
    """Whether `log_prob` is the sum of the densities along their last axis."""

    @property
    def operands(self) -> dict[str, TFlowMetaTensor]:
        return {"value": self.value, **self.parameters}

    @property
    def dims(self) -> Dims:
        """The shape of the densities, before any sum."""
        if not self.is_summed:
            return dims_of(self.log_prob)
        return (*dims_of(self.log_prob), np.broadcast_shapes(*map(dims_of, self.operands.values()))[-1])

    def dims_for(self, name: str) -> Dims:
        """The shape that an operand is broadcast to."""
        if name not in self.family.vectors:
            return self.dims
        width = max(dims_of(self.operands[other])[-1:] for other in self.family.vectors)
        return (*self.dims, *width)

    def result(self, densities: tf.Tensor) -> tf.Tensor:
        """What takes the place of `log_prob`, given a new value for each density."""
        densities = densities if densities.shape == self.dims else tf.broadcast_to(densities, self.dims)
        return tf.reduce_sum(densities, -1) if self.is_summed else densities


def source_of(graph: Graph, tensor: TFlowMetaTensor) -> TFlowMetaTensor:
    """The tensor before all the reshapes and transposes that lead to this one."""
    while _rearranges(graph, tensor):
        tensor = tensor.op.flat[0]
    return tensor


def _rearranges(graph: Graph, tensor: TFlowMetaTensor) -> bool:
    op = tensor.op
    if op.type in ("BroadcastTo", "StridedSlice"):  # `x[..., None]`, but not `x[::-1]`
        moves = graph.moves(tensor)
        return moves is not None and np.array_equal(moves[0].origins, np.arange(count_of(op.flat[0])))
    return op.type in RESHAPES or op.type in ("CheckNumerics", "EnsureShape", "Transpose")
