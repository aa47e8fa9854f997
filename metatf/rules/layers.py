"""What the rules for frozen networks know of a layer: a linear op with constant weights."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from metatf.meta import mt, var
from metatf.patterns import any_of, bind, const
from metatf.rewriting import Match
from metatf.rules.guards import Tensor

x, w, b, layer, attrs = var("x"), var("w"), var("b"), var("layer"), var("attrs")

_COARSEST_ROUNDING = 2**-7
"""That of bfloat16. A larger relative error can only come from underflow."""


def convolution(source: Any) -> Any:
    """The pattern for a 2D convolution of `source`, ordinary or depthwise."""
    return any_of(*(op(source, const(w), attrs=attrs) for op in (mt.conv2d, mt.depthwise_conv2d_native)))


def linear(source: Any) -> Any:
    """The pattern for any layer over `source`."""
    others = (op(source, const(w), attrs=attrs) for op in (mt.matmul, mt.batchmatmulv2, mt.conv3d))
    return any_of(convolution(source), *others)


LAYER = bind(layer, linear(x))
BIASED_LAYER = mt.bias_add(LAYER, const(b), data_format=var("bias_format"))


@dataclasses.dataclass(frozen=True)
class Layer:
    """A matched layer. Its arithmetic on weights is in float64, and is rounded once."""

    tensor: Tensor
    weights: np.ndarray

    @classmethod
    def of(cls, m: Match) -> Layer:
        return cls(m.get(layer, m.root), m[w])

    @property
    def attr(self) -> Any:
        return self.tensor.op.node_def.attr

    @property
    def rank(self) -> int | None:
        """The rank of its input and its output."""
        return self.tensor.shape.rank if self.tensor.op.type.startswith("Batch") else self.weights.ndim

    @property
    def channels_first(self) -> bool:
        return bool(self.attr.get("data_format", "").startswith("NC"))

    @property
    def is_depthwise(self) -> bool:
        return bool(self.tensor.op.type == "DepthwiseConv2dNative")

    @property
    def takes_a_bias(self) -> bool:
        """Whether TensorFlow survives fusing a bias into the layer.

        Grappler aborts the process on a depthwise layer with explicit padding. Without oneDNN, the fused
        kernel raises on a convolution in groups.
        """
        if self.tensor.op.type == "Conv2D":
            return self.reads_all_channels(self.tensor.op.flat[0])
        return not (self.is_depthwise and self.attr["padding"] == "EXPLICIT")

    def reads_all_channels(self, source: Tensor) -> bool:
        """Whether `source` is known to have just the rank and the channels that the weights take."""
        dims = source.shape.dims
        if not dims or len(dims) != self.rank:
            return False
        return bool(dims[1 if self.channels_first else -1] == self.channels[0])

    @property
    def has_flipped_weights(self) -> bool:
        return bool(self.attr.get("transpose_b") or self.attr.get("adj_y"))

    @property
    def channels(self) -> tuple[int, int]:
        """How many channels its weights take, and how many they give."""
        taken, given = (0, 0, *self.weights.shape)[-2:]
        if self.has_flipped_weights:
            return given, taken
        return taken, taken * given if self.is_depthwise else given

    def per_channel(self, constant: np.ndarray, channels: int) -> np.ndarray | None:
        """What a constant broadcasts to each channel; `None` if it varies along, or adds, another axis."""
        rank = self.rank
        if (
            rank is None
            or constant.ndim > rank
            or self.weights.ndim < 2
            or self.tensor.dtype != self.weights.dtype
        ):
            return None
        sizes = (1,) * (rank - constant.ndim) + constant.shape
        if constant.size != sizes[1 if self.channels_first else -1] or constant.size not in (1, channels):
            return None
        return np.broadcast_to(constant.astype(np.float64).ravel(), [channels])

    def per_output(self, constant: np.ndarray) -> np.ndarray | None:
        return self.per_channel(constant, self.channels[1])

    def rounded(self, values: np.ndarray, within: tuple[int, ...] | None = None) -> np.ndarray | None:
        """`values` in the layer's dtype; `None` if one is not finite there, or if they underflow.

        A value may be lost beside a much larger one, along the axes `within`.
        """
        with np.errstate(all="ignore"):
            result = values.astype(self.weights.dtype)
        if not np.isfinite(result).all():
            return None
        largest = np.abs(values).max(within, initial=0)
        error = np.abs(result.astype(np.float64) - values).max(within, initial=0)
        return result if (error <= largest * _COARSEST_ROUNDING).all() else None

    def scaled(self, scale: np.ndarray, outputs: bool) -> np.ndarray | None:
        """The weights, with each output or input channel's multiplied by its scale."""
        if outputs and self.is_depthwise:
            scale = scale.reshape(self.weights.shape[-2:])
        else:
            scale = scale.reshape((-1, 1) if outputs == self.has_flipped_weights else (1, -1))
        sizes = (1,) * (self.weights.ndim - 2) + scale.shape
        one_channel = tuple(axis for axis, size in enumerate(sizes) if size == 1)
        with np.errstate(all="ignore"):
            return self.rounded(self.weights * scale, one_channel)

    def over(self, source: Any, weights: Any, **changes: Any) -> Any:
        """The same kind of layer over another input or other weights."""
        kept = {key: self.attr[key] for key in self.attr if not key.startswith("_")}
        return getattr(mt, self.tensor.op.type)(source, weights, attrs=kept | changes)

    def plus(self, output: Any, bias: np.ndarray) -> Any:
        """`output` with a bias for each channel; `None` if the dtype cannot hold that."""
        rounded = self.rounded(bias)
        if rounded is None:
            return None
        return mt.bias_add(output, rounded, data_format="NCHW" if self.channels_first else "NHWC")
