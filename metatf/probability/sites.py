"""Sample sites: the densities in a model's graph, each with its family and its operands."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from metatf.extend import Indexing, Reshape, Tensor
from metatf.probability.analysis.elements import ModelGraph
from metatf.probability.analysis.models import Shape, static_shape
from metatf.probability.families import DensityFamily
from metatf.probability.vectors import numbered

_REARRANGING = Reshape.types | {"CheckNumerics", "EnsureShape", "Identity", "Transpose"}


@dataclasses.dataclass(frozen=True, eq=False)
class SampleSite:
    """`log_prob` is the density of `value`. The operands broadcast against each other."""

    family: DensityFamily
    value: Tensor
    parameters: Mapping[str, Tensor]
    log_prob: Tensor
    is_summed: bool = False
    """Whether `log_prob` is the sum of the densities along their last axis."""

    @property
    def operands(self) -> dict[str, Tensor]:
        return {"value": self.value, **self.parameters}

    @property
    def dims(self) -> Shape:
        """The shape of the densities, before any sum."""
        last = np.broadcast_shapes(*map(static_shape, self.operands.values()))[-1:] if self.is_summed else ()
        return (*static_shape(self.log_prob), *last)

    def dims_for(self, name: str) -> Shape:
        """The shape that an operand is broadcast to."""
        if name not in self.family.vectors:
            return self.dims
        return (*self.dims, *max(static_shape(self.operands[other])[-1:] for other in self.family.vectors))

    def result(self, densities: tf.Tensor) -> tf.Tensor:
        """What takes the place of `log_prob`, given a new value for each density."""
        densities = densities if densities.shape == self.dims else tf.broadcast_to(densities, self.dims)
        return tf.reduce_sum(densities, -1) if self.is_summed else densities

    def label(self, graph: ModelGraph) -> str:
        """The site in the modeller's words: "a Normal density of `theta`", or "a Normal likelihood"."""
        article, names = "an" if self.family.name[0] in "AEIO" else "a", graph.names_in(self.value)
        return f"{article} {self.family.name} {f'density of {names}' if names else 'likelihood'}"


def before_rearranging(graph: ModelGraph, tensor: Tensor) -> Tensor:
    """The tensor before all the reshapes and transposes that lead to this one."""
    while tensor.op.type in _REARRANGING or _only_adds_axes(graph, tensor):
        tensor = tensor.op.flat[0]
    return tensor


def _only_adds_axes(graph: ModelGraph, tensor: Tensor) -> bool:
    """Whether a broadcast or an index keeps all elements in order: `x[..., None]`, but not `x[::-1]`."""
    op = tensor.op
    copies = graph.copies(tensor) if op.type == "BroadcastTo" or op.type in Indexing.types else None
    if not copies or copies[0].source is not op.flat[0]:
        return False
    return np.array_equal(copies[0].origins, numbered(static_shape(op.flat[0])).ravel())
