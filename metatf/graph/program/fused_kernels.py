"""Keeps Grappler from fusing a layer with its bias where the fused kernel fails, or is wrong."""

from __future__ import annotations

from metatf.meta.facts import dims_of
from metatf.meta.terms.core import Op
from metatf.ops import traits

CONVOLUTIONS = frozenset(["Conv2D", "Conv3D", "DepthwiseConv2dNative"])
PER_CHANNEL = traits.versions_of("FusedBatchNorm") | {"BiasAdd"}


def has_channels_first(op: Op) -> bool:
    return bool(op.node_def.attr.get("data_format", "").startswith("NC"))


def input_channels(convolution: Op) -> tuple[int | None, int | None]:
    """How many channels a `Conv2D` is given, and how many each of its filters reads."""
    image, weights = (dims_of(tensor) or (None,) * 4 for tensor in convolution.flat)
    return image[-3 if has_channels_first(convolution) else -1], weights[-2]


def fails_when_fused(op: Op) -> bool:
    """Whether `op` is known to be a layer that must not get a bias.

    Grappler aborts the process on a depthwise convolution with explicit padding. Without oneDNN, the fused
    kernel raises on a convolution in groups.
    """
    if op.type == "Conv2D":
        given, read = input_channels(op)
        return given is not None and read is not None and given != read
    return bool(op.type == "DepthwiseConv2dNative" and op.node_def.attr["padding"] == "EXPLICIT")
