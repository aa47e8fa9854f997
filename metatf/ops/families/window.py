"""Ops that slide a window over an image: convolutions and pools. Also those that resize an image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, TypeVar

from metatf.ops.examples import Draft
from metatf.ops.facts import Facts
from metatf.ops.families.base import Axes, Family, Variant
from metatf.ops.families.operands import count, entries, fixed, ranked, require
from metatf.ops.sizes import Shape, Size, Sizes, Symbolic, Undecided, agreed, derived, shape_from

T = TypeVar("T")


class Window(Family):
    """Ops that slide a window over their first operand. Each tuple has an entry for every axis of it."""

    spatial_rank: ClassVar[int] = 2

    @property
    def channel_axis(self) -> int:
        return 1 if self.channels_first else len(self.attr["strides"]) - 1

    @property
    def spatial_axes(self) -> list[int]:
        return [axis for axis in range(1, len(self.strides)) if axis != self.channel_axis]

    @property
    def window(self) -> tuple[int | None, ...]:
        """The size of the window, before it is dilated; `None` where a filter's size is not known."""
        if listed := self.attr.get("ksize") or self.attr.get("ksizes"):
            return tuple(listed)
        sizes = dict(zip(self.spatial_axes, self.inputs[1].dims or (), strict=False))
        return tuple(sizes.get(axis) if axis in self.spatial_axes else 1 for axis in range(len(self.strides)))

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self.attr["strides"])

    @property
    def dilations(self) -> tuple[int, ...]:
        return tuple(self.attr.get("dilations") or self.attr.get("rates") or [1] * len(self.strides))

    @property
    def is_dilated(self) -> bool:
        return set(self.dilations) != {1}

    @property
    def padding(self) -> str:
        """`"SAME"`, `"VALID"` or `"EXPLICIT"`."""
        return self.attr["padding"]

    @property
    def explicit_paddings(self) -> tuple[tuple[int, int], ...]:
        """What `"EXPLICIT"` padding adds before and after each axis; zeros for another kind."""
        amounts = self.attr.get("explicit_paddings") or [0, 0] * len(self.strides)
        return tuple(zip(amounts[::2], amounts[1::2], strict=True))

    @staticmethod
    def same_padding(size: int | None, window: int, stride: int) -> list[int] | None:
        """What `"SAME"` padding adds before and after an axis; `None` if that depends on an unknown size."""
        if size is None and stride > 1:
            return None
        added = max(window - ((size or 0) % stride or stride), 0)
        return [added // 2, added - added // 2]

    def _image(self) -> Sizes:
        """The sizes of the first operand, if it has a plain data format, which has a letter for each axis."""
        require(len(self.attr["data_format"]) == self.spatial_rank + 2)
        return ranked(self.inputs[0], self.spatial_rank + 2)

    def _spatial(self, steps: Sequence[int]) -> Sequence[int]:
        """An attr's entries for the spatial axes. Those for the batch and the channels must be 1."""
        channels, spatial = (steps[1], steps[2:]) if self.channels_first else (steps[-1], steps[1:-1])
        require(steps[0] == channels == 1 and min(steps) > 0)
        return spatial

    def _slid(self, window: Sequence[Size], dilations: Sequence[int], channels: Size) -> Sizes:
        """The shape of the result. `window` and `dilations` are those of the spatial axes."""
        (batch, *sizes), padding, first = self._image(), self.padding, self.channels_first
        require(padding in ("SAME", "VALID") and not self.attr.get("explicit_paddings"))
        strides, result = self._spatial(self.attr["strides"]), []
        spatial = sizes[1:] if first else sizes[:-1]
        for size, width, stride, dilation in zip(spatial, window, strides, dilations, strict=True):
            if isinstance(width, Symbolic) or width < 1:
                raise Undecided
            lost = (width - 1) * dilation if padding == "VALID" else 0
            if isinstance(size, int):
                require(size > lost)
                size = (size - lost + stride - 1) // stride
            elif lost or stride > 1:
                size = derived("window", size, lost, stride)
            result.append(size)
        return (batch, channels, *result) if first else (batch, *result, channels)

    @classmethod
    def _draft_image(cls, draft: Draft, paddings: list[str]) -> tuple[int, list[int], bool]:
        """Choose the image and the attrs. Gives the channels, the window, and whether channels are first."""
        random, choices, first = draft.random, draft.choices, draft.channels_first(cls.spatial_rank)

        def laid_out(batch: T, height: T, width: T, channels: T) -> list[T]:
            spatial = [height] * (cls.spatial_rank - 1) + [width]
            return [batch, channels, *spatial] if first else [batch, *spatial, channels]

        def steps() -> list[int]:
            step = random.choice([1, 1, 2, 2, 3])
            return laid_out(1, step, random.choice([step, step, 1, 2]), 1)

        # Equal sizes let a constant broadcast along the wrong axis unnoticed, so they are tried too.
        keeps_sizes, ones = choices.only_size is not None, laid_out(1, 1, 1, 1)
        side = choices.only_size or random.randint(4, 7)
        shape = draft.dims(
            0, laid_out(random.randint(1, 2), side, side + random.randint(0, 1), choices.size())
        )
        height, width = (random.randint(1, min(4, side)) for _ in "hw")
        strides = draft.attr("strides", ones if keeps_sizes else steps())
        draft.attr("dilations", ones, steps() if max(strides) == 1 else ones)
        is_explicit = draft.attr("padding", *(["SAME"] if keeps_sizes else paddings)) == "EXPLICIT"
        pairs = laid_out((0, 0), (1, 0), (random.randint(0, 2), 1), (0, 0))
        draft.attr("explicit_paddings", [amount for pair in pairs for amount in pair] if is_explicit else [])
        draft.attr("ksize", laid_out(1, height, width, 1))
        return shape[1 if first else -1], [height] * (cls.spatial_rank - 1) + [width], first


def _filtering(image: Facts, kernel: Facts) -> int:
    """The operations of a convolution, from the image that has the channels of the kernel's last axis."""
    return 2 * count(image) * math.prod(fixed(kernel)[:-1])


Window.register("Conv", flops=lambda op: _filtering(op.outputs[0], op.inputs[1]))
Window.register("Dilation2D")
Window.register("ExtractImagePatches", flops_per_element=0)


class Pool(Window, ops="MaxPool"):
    def shape(self) -> Sizes:
        channels = self._image()[self.channel_axis]
        return self._slid(self._spatial(self.attr["ksize"]), [1] * self.spatial_rank, channels)

    def flops(self) -> int:
        return count(self.outputs[0]) * math.prod(self.attr["ksize"])

    def axis_map(self, axis: int) -> Axes | None:
        self._image()  # raises unless the data format is a plain one
        return [axis] if self.padding != "EXPLICIT" and self.window[axis] == self.strides[axis] == 1 else None

    @classmethod
    def example(cls, draft: Draft) -> None:
        cls._draft_image(draft, ["VALID", "SAME"])


Pool.register("AvgPool", linear_in=(0,))
Pool.register("AvgPool3D", linear_in=(0,), spatial_rank=3)
Pool.register("MaxPool3D", spatial_rank=3)
Family.register("MaxPoolWithArgmax", flops=Pool.flops)


class Convolution(Window, ops="Conv2D"):
    """Ops that multiply each window by a filter, whose last two axes are its input and output channels.

    In a convolution in groups, the filter's input channels are those of one group.
    """

    data = slice(2)
    linear_in = (0, 1)
    fails_on_empty = True
    is_depthwise: ClassVar[bool] = False
    """Whether each input channel has filters of its own. The filter's last axis is then their number."""

    @property
    def is_grouped(self) -> bool | None:
        """Whether each filter reads only some of the image's channels; `None` if their number is open."""
        image, kernel = self.inputs[0].dims, self.inputs[1].dims
        if image is None or kernel is None:
            return None
        given, read = image[-self.spatial_rank - 1 if self.channels_first else -1], kernel[-2]
        return None if given is None or read is None else given != read

    @property
    def fails_when_fused(self) -> bool:
        """Whether it is known to be a layer that Grappler must not fuse with a bias.

        Grappler aborts the process on a depthwise convolution with explicit padding. Without oneDNN, the
        fused kernel raises on a 2D convolution in groups.
        """
        if self.is_depthwise:
            return self.padding == "EXPLICIT"
        return self.spatial_rank == 2 and bool(self.is_grouped)

    @property
    def has_cpu_kernel(self) -> bool:
        is_3d = self.spatial_rank == 3
        if ((is_3d or self.is_depthwise) and self.is_dilated) or (is_3d and self.is_grouped is not False):
            return False
        return super().has_cpu_kernel

    def shape(self) -> Sizes:
        *window, read, made = ranked(self.inputs[1], self.spatial_rank + 2)
        channels = agreed(self._image()[self.channel_axis], read)  # groups are left to TensorFlow
        require(read != 0)
        dilations = self._spatial(self.attr["dilations"])
        return self._slid(window, dilations, channels * made if self.is_depthwise else made)

    def flops(self) -> int:
        kernel = fixed(self.inputs[1])
        return 2 * count(self.outputs[0]) * math.prod(kernel[:-2] if self.is_depthwise else kernel[:-1])

    def axis_map(self, axis: int) -> Axes | None:
        has_one_group = self._image()[self.channel_axis] == ranked(self.inputs[1])[-2]
        if axis == self.channel_axis and has_one_group and not self.is_depthwise:
            return [None, self.spatial_rank + 1]
        return [0] if axis == 0 else None

    @classmethod
    def example(cls, draft: Draft) -> None:
        paddings = ["VALID", "SAME", "EXPLICIT"] if cls.spatial_rank == 2 else ["VALID", "SAME"]
        channels, window, first = cls._draft_image(draft, paddings)
        filters = min(draft.choices.size(), 2) if cls.is_depthwise else draft.choices.size()
        may_group = cls.spatial_rank == 2 and not cls.is_depthwise and not first
        if may_group and draft.random.random() < 0.15:  # a group for each channel
            channels, filters = 1, channels * min(filters, 2)
        draft.operand(1, (*window, channels, filters))


Convolution.register("Conv3D", spatial_rank=3)
Convolution.register("DepthwiseConv2dNative", is_depthwise=True)


class FusedConvolution(Variant, Window):
    """Convolutions into which Grappler has fused a bias or an activation."""


FusedConvolution.register("_FusedConv2D", like="Conv2D")
FusedConvolution.register("_FusedDepthwiseConv2dNative", like="DepthwiseConv2dNative")


class TransposedConvolution(Family, ops="Conv2DBackpropInput Conv3DBackpropInputV2"):
    """Ops that take the result's shape, a filter whose last axis is the input channels, and the image."""

    def flops(self) -> int:
        return _filtering(self.inputs[2], self.inputs[1])


Family.register(
    "Conv2DBackpropFilter Conv3DBackpropFilterV2", flops=lambda op: _filtering(op.inputs[2], op.outputs[0])
)


class Resize(Family, ops="ResizeArea ResizeBicubic"):
    def shape(self) -> Shape:
        (batch, _, _, channels), spatial = ranked(self.inputs[0], 4), entries(self.inputs[1])
        require(len(spatial) == 2 and not any(isinstance(size, int) and size <= 0 for size in spatial))
        return shape_from([batch, *spatial, channels])

    @classmethod
    def example(cls, draft: Draft) -> None:
        draft.operand(0, draft.shape(4, 4))
        draft.operand(1, value=[draft.choices.size(), draft.choices.size()])


Resize.register("ResizeBilinear", flops_per_element=9)
Resize.register("ResizeNearestNeighbor", flops_per_element=0)
