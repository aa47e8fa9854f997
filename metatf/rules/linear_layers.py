"""What the rules for frozen networks know of a layer: a linear op with constant weights."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from metatf.extend import Op, Tensor
from metatf.graph.program.fused_kernels import (
    CONVOLUTIONS,
    fails_when_fused,
    has_channels_first,
    input_channels,
)
from metatf.guards import FLOATS
from metatf.meta import mt, var
from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.dtypes import constant_value
from metatf.meta.terms.types import Attr, TensorLike, TensorTerm
from metatf.patterns import any_of, const
from metatf.rewriting import Match
from metatf.rules.redundancy import FOLDED_GROWTH
from metatf.rules.rounding import as_offset, rescaled

x, w, attrs = var("x"), var("w"), var("attrs")

PRODUCTS = frozenset(["MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"])
_TRANSPOSED = frozenset(["Conv2DBackpropInput", "Conv3DBackpropInputV2"])


def convolution(source: TensorTerm) -> TensorTerm:
    """The pattern for a 2D convolution of `source`, ordinary or depthwise."""
    return any_of(*(op(source, const(w), attrs=attrs) for op in (mt.conv2d, mt.depthwise_conv2d_native)))


def linear(source: TensorTerm) -> TensorTerm:
    """The pattern for any layer over `source`."""
    plain = (op(source, const(w), attrs=attrs) for op in (mt.matmul, mt.batchmatmulv2, mt.conv3d))
    transposed = (
        op(var(), const(w), source, attrs=attrs) for op in (mt.Conv2DBackpropInput, mt.Conv3DBackpropInputV2)
    )
    return any_of(convolution(source), *plain, *transposed, mt.Einsum([source, const(w)], equation=var()))


@dataclasses.dataclass(frozen=True)
class LinearLayer:
    """A convolution or a product whose second operand is a stored constant."""

    op: Op
    weights: np.ndarray

    @classmethod
    def at(cls, tensor: Tensor) -> LinearLayer | None:
        """The layer that gives `tensor`, if one does. Weights that are stored packed make no layer."""
        op = tensor.op
        if not (op.type in PRODUCTS or op.type in CONVOLUTIONS or op.type in _TRANSPOSED):
            return None
        weights = constant_value(op.flat[1]) if len(op.flat) > 1 and tensor.dtype in FLOATS else None
        if weights is None or weights.ndim < 2 or not weights.size or tensor.dtype != weights.dtype:
            return None
        return cls(op, weights)

    @property
    def attr(self) -> Attrs:
        return self.op.node_def.attr

    @property
    def source(self) -> Tensor:
        return self.op.flat[2 if self.op.type in _TRANSPOSED else 0]

    @property
    def channels_first(self) -> bool:
        return has_channels_first(self.op)

    @property
    def is_depthwise(self) -> bool:
        return bool(self.op.type == "DepthwiseConv2dNative")

    @property
    def is_ungrouped(self) -> bool:
        """Whether a `Conv2D` is known to have one group."""
        given, read = input_channels(self.op)
        return given == read

    @property
    def takes_a_bias(self) -> bool:
        """Whether TensorFlow is sure to survive fusing a bias into the layer."""
        return self.is_ungrouped if self.op.type == "Conv2D" else not fails_when_fused(self.op)

    @property
    def channel_axes(self) -> tuple[int, int] | None:
        """The axes of the weights along which the input's channels run, and the output's."""
        if self.op.type == "Einsum":
            return _einsum_channel_axes(str(self.attr["equation"]))
        is_flipped = self.op.type in _TRANSPOSED or self.attr.get("transpose_b") or self.attr.get("adj_y")
        return (-1, -2) if is_flipped else (-2, -1)

    @property
    def filters(self) -> np.ndarray:
        """The weights as a matrix, with a column for each channel of the output."""
        if self.is_depthwise:
            return self.weights.reshape(-1, math.prod(self.weights.shape[-2:]))
        weights = np.moveaxis(self.weights, (self.channel_axes or (0, -1))[1], -1)
        return weights.reshape(-1, weights.shape[-1])

    def per_channel(self, constant: np.ndarray) -> np.ndarray | None:
        """A constant of the input's or output's rank, as a vector; `None` if it varies along another axis."""
        if constant.size == 1 or constant.size == constant.shape[1 if self.channels_first else -1]:
            return constant.ravel()
        return None

    def with_scaled_outputs(self, scale: np.ndarray) -> np.ndarray | None:
        """The weights that give the output times `scale`, which broadcasts into it."""
        if self.is_depthwise and scale.size > 1:
            vector = self.per_channel(scale)
            return None if vector is None else rescaled(self.weights, vector.reshape(self.weights.shape[-2:]))
        return self._scaled(scale, side=1)

    def with_scaled_inputs(self, scale: np.ndarray) -> np.ndarray | None:
        """The weights that treat an input as if it were times `scale`, which broadcasts into it."""
        if scale.size > 1 and (self.attr.get("transpose_a") or self.attr.get("adj_x")):
            return None
        return self._scaled(scale, side=0)

    def _scaled(self, scale: np.ndarray, side: int) -> np.ndarray | None:
        if scale.size == 1:
            return rescaled(self.weights, scale.reshape(()))
        vector, axes = self.per_channel(scale), self.channel_axes
        if vector is None or axes is None or vector.size != self.weights.shape[axes[side]]:
            return None
        return rescaled(self.weights, vector.reshape([-1] + [1] * (-1 - axes[side])))

    def may_get_new_weights(self, m: Match) -> bool:
        """Whether the file will not grow: the old weights are tiny, or unshared and stored in full."""
        if self.weights.nbytes <= FOLDED_GROWTH:
            return True
        stored = self.op.flat[1]
        while stored.op.type == "Identity" and not m.is_shared(stored):
            stored = stored.op.flat[0]
        if m.is_shared(stored):
            return False
        if self.weights.flat[-1] != self.weights.flat[-2]:
            return True  # a file omits only a run of equal values at the end
        return bool(stored.op.node_def.attr.encoded("value").ByteSize() * 2 > self.weights.nbytes)

    def offset(self, values: np.ndarray) -> np.ndarray | None:
        """`values` as a constant to add, if the dtype holds them and they are few beside the weights.

        A shift times a scale along another axis is larger than both.
        """
        dtype = self.weights.dtype
        is_vector = values.size == max(values.shape, default=1)
        is_small = values.size * dtype.itemsize <= max(FOLDED_GROWTH, self.weights.nbytes // 16)
        return as_offset(values, dtype) if is_vector or is_small else None

    def over(self, source: Tensor, weights: TensorLike | None = None, **changes: Attr) -> Tensor:
        """The same kind of layer over another input, with other weights or attrs."""
        operands = [source, self.op.flat[1] if weights is None else weights]
        if self.op.type == "Einsum":
            return mt.Einsum(operands, equation=self.attr["equation"])
        if self.op.type in _TRANSPOSED:
            operands = [self.op.flat[0], *operands[::-1]]
        kept = {key: self.attr[key] for key in self.attr if not key.startswith("_")}
        return getattr(mt, self.op.type)(*operands, attrs=kept | changes)

    def plus(self, output: Tensor, shift: np.ndarray) -> Tensor | None:
        """`output` plus a constant that broadcasts into it: a `BiasAdd`, if there is one per channel."""
        rounded, dims = self.offset(shift), self.op.outputs[0].shape.dims
        if rounded is None or not self.takes_a_bias or dims is None:
            return None
        vector, channels = self.per_channel(rounded), dims[1 if self.channels_first else -1] if dims else None
        if vector is None or channels is None or len(dims) < 2:
            return output + mt(rounded) if self.op.type == "Einsum" else None
        bias = np.broadcast_to(vector, [channels])
        return mt.bias_add(output, bias, data_format="NCHW" if self.channels_first else "NHWC")


def _einsum_channel_axes(equation: str) -> tuple[int, int] | None:
    """Where the weights have the last index of the input, and that of the output, counted from the back."""
    operands, output = equation.split("->")
    source, weights = operands.split(",")
    indices = source[-1:], output[-1:]
    if "." in weights or not all(weights.count(index) == 1 for index in indices):
        return None
    return weights.index(indices[0]) - len(weights), weights.index(indices[1]) - len(weights)
