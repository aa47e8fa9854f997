"""Ops that shift or scale each channel of an image: biases and normalizations."""

from __future__ import annotations

from metatf.ops.examples import Draft
from metatf.ops.families.base import Axes, Family
from metatf.ops.families.operands import count, ranked
from metatf.ops.sizes import Shape, Sizes, Unranked, agreed, product


class PerChannel(Family):
    """Ops whose other operands are vectors, with an element for each channel of the first."""

    runs_channels_first = True

    @property
    def channel_axis(self) -> int:
        """1 or -1."""
        return 1 if self.channels_first else -1

    def _shape_with(self, sizes: Sizes, vectors: int) -> Sizes:
        """`sizes`, with what the first few vectors tell of the number of channels."""
        result, axis = list(sizes), self.channel_axis
        for vector in self.inputs[1 : 1 + vectors]:
            result[axis] = agreed(result[axis], ranked(vector, 1)[0])
        return tuple(result)


class BiasAdd(PerChannel, ops="BiasAdd BiasAddV1"):
    data = slice(None)
    flops_per_element = 1
    is_computable = True

    def shape(self) -> Sizes:
        return self._shape_with(ranked(self.inputs[0], at_least=3 if self.channels_first else 2), 1)

    def axis_map(self, axis: int) -> Axes:
        return [axis, 0 if axis == self.channel_axis % len(ranked(self.inputs[0])) else None]

    @property
    def is_elementwise(self) -> bool:
        return not self.channels_first

    @property
    def signs(self) -> tuple[int, ...] | None:
        return None if self.channels_first else (1, 1)

    @classmethod
    def example(cls, draft: Draft) -> None:
        shape = draft.dims(0, draft.shape(2))
        draft.operand(1, [shape[1 if draft.channels_first() else -1]])


class BatchNorm(PerChannel, ops="FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3"):
    needs_positive = True

    def shape(self) -> list[Shape]:
        ignores_moments = self.attr["is_training"] and self.attr["exponential_avg_factor"] == 1
        sizes = ranked(self.inputs[0], len(self.attr["data_format"]))
        sizes = self._shape_with(sizes, 2 if ignores_moments else 4)
        shapes: list[Shape] = [sizes, *[(sizes[self.channel_axis],)] * 4]
        return [*shapes, Unranked()] if self.type == "FusedBatchNormV3" else shapes

    def flops(self) -> int:
        return (6 if self.attr["is_training"] else 2) * count(self.inputs[0])

    def axis_map(self, axis: int) -> Axes | None:
        """Keras 2 writes a layer norm as a batch norm in training, with one channel for each row."""
        has_no_moments = all(product(ranked(vector)) == 0 for vector in self.inputs[3:])
        is_per_row = self.attr["is_training"] and self.channels_first and axis == 1 and has_no_moments
        return [1, 0, 0] if is_per_row else None

    @classmethod
    def example(cls, draft: Draft) -> None:
        channels = draft.dims(0, draft.shape(4, 4))[1 if draft.channels_first() else -1]
        draft.attr("is_training", False, False, True)
        draft.attr("exponential_avg_factor", 1.0, 1.0, 0.25)
        draft.attr("epsilon", 1e-4, 1e-3, 0.1, 2.0)
        for position in range(1, 5):
            draft.operand(position, [channels], style="positive" if position == 4 else None)


class LocalResponse(Family, ops="LRN"):
    @classmethod
    def example(cls, draft: Draft) -> None:
        draft.operand(0, draft.shape(4, 4))
        for key in ("bias", "alpha", "beta"):
            draft.attr(key, 1.0, 0.5, 2.0)
