"""A linear op with constant weights, as the rules for frozen networks read and rebuild it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from metatf.extend import (
    Contraction,
    Convolution,
    Op,
    Tensor,
    TensorTerm,
    TransposedConvolution,
    constant_value,
    family_of,
)
from metatf.guards import FLOATS
from metatf.meta import mt, var
from metatf.patterns import any_of, const
from metatf.rewriting import Match
from metatf.rules.definitions import matrix_product
from metatf.rules.redundancy import FOLDED_GROWTH, stored_bytes
from metatf.rules.rounding import as_offset, rescaled

x, w = var("x"), var("w")

_LAYERS = Contraction.types | Convolution.types | TransposedConvolution.types


def convolution(
    source: TensorTerm, types: Iterable[str], weights: TensorTerm = w, **attrs: object
) -> TensorTerm:
    """The pattern for a convolution of these types, with constant weights. By default any attrs match."""
    given = attrs or {"attrs": var()}
    return any_of(*(getattr(mt, op_type)(source, const(weights), **given) for op_type in sorted(types)))


def linear(source: TensorTerm) -> TensorTerm:
    """The pattern for any layer over `source`."""
    transposed = (getattr(mt, op_type) for op_type in sorted(TransposedConvolution.types))
    return any_of(
        convolution(source, Convolution.types),
        matrix_product(source, const(w)),
        *(op(var(), const(w), source, attrs=var()) for op in transposed),
        mt.Einsum([source, const(w)], equation=var()),
    )


@dataclasses.dataclass(frozen=True)
class LinearLayer:
    """A convolution or a product whose second operand is a stored constant."""

    op: Op
    weights: np.ndarray
    family: Any

    @classmethod
    def at(cls, tensor: Tensor) -> LinearLayer | None:
        """The layer that gives `tensor`, if one does. Weights that are stored packed make no layer."""
        op = tensor.op
        is_linear = op.type in _LAYERS and len(op.flat) > 1 and tensor.dtype in FLOATS
        weights = constant_value(op.flat[1]) if is_linear else None
        if weights is None or weights.ndim < 2 or not weights.size or tensor.dtype != weights.dtype:
            return None
        return cls(op, weights, family_of(op))

    @property
    def source(self) -> Tensor:
        return self.op.flat[2 if isinstance(self.family, TransposedConvolution) else 0]

    @property
    def is_depthwise(self) -> bool:
        return isinstance(self.family, Convolution) and self.family.is_depthwise

    @property
    def channel_axes(self) -> list[int | None]:
        """The axes of the weights, counted from the back, along the input's channels and the output's."""
        if not isinstance(self.family, Contraction):
            return [-1, -2] if isinstance(self.family, TransposedConvolution) else [-2, -1]
        if self.family.subscripts is None:
            return [None, None]
        (source, weights), result = self.family.subscripts
        last = weights.rpartition(".")[2]  # an axis before an ellipsis has no fixed place from the back
        letters = source[-1:], result[-1:]
        return [
            last.index(it) - len(last) if last.count(it) == weights.count(it) == 1 else None for it in letters
        ]

    @property
    def filters(self) -> np.ndarray:
        """The weights as a matrix, with a column for each channel of the output."""
        if self.is_depthwise:
            return self.weights.reshape(-1, math.prod(self.weights.shape[-2:]))
        weights = np.moveaxis(self.weights, self.channel_axes[1] or -1, -1)
        return weights.reshape(-1, weights.shape[-1])

    def per_channel(self, constant: np.ndarray) -> np.ndarray | None:
        """A constant of the input's or output's rank, as a vector; `None` if it varies along another axis."""
        if constant.size == 1 or constant.size == constant.shape[1 if self.family.channels_first else -1]:
            return constant.ravel()
        return None

    def scaled_weights(self, scale: np.ndarray, side: Literal["input", "output"]) -> np.ndarray | None:
        """The weights that act as if the input or the output were times `scale`, which broadcasts into it."""
        if scale.size == 1:
            return rescaled(self.weights, scale.reshape(()))
        vector, axis = self.per_channel(scale), self.channel_axes[side == "output"]
        if vector is not None and self.is_depthwise and side == "output":
            return rescaled(self.weights, vector.reshape(self.weights.shape[-2:]))
        if vector is None or axis is None or vector.size != self.weights.shape[axis]:
            return None
        return rescaled(self.weights, vector.reshape([-1] + [1] * (-1 - axis)))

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
        return stored_bytes(stored) * 2 > self.weights.nbytes

    def offset(self, values: np.ndarray) -> np.ndarray | None:
        """`values` as a constant to add, if the dtype holds them and they are few beside the weights.

        A shift times a scale along another axis is larger than both.
        """
        dtype = self.weights.dtype
        is_vector = values.size == max(values.shape, default=1)
        is_small = values.size * dtype.itemsize <= max(FOLDED_GROWTH, self.weights.nbytes // 16)
        return as_offset(values, dtype) if is_vector or is_small else None

    def over(self, source: Tensor, weights: np.ndarray | None = None, **changes: object) -> Tensor:
        """The same kind of layer over another input, with other weights or attrs."""
        attr = self.op.node_def.attr
        operands = [source, self.op.flat[1] if weights is None else weights]
        if self.op.type == "Einsum":
            return mt.Einsum(operands, equation=attr["equation"])
        if isinstance(self.family, TransposedConvolution):
            operands = [self.op.flat[0], *operands[::-1]]
        kept = {key: attr[key] for key in attr if not key.startswith("_")}
        return getattr(mt, self.op.type)(*operands, attrs=kept | changes)

    def plus(self, output: Tensor, shift: np.ndarray) -> Tensor | None:
        """`output` plus a constant that broadcasts into it: a `BiasAdd`, if there is one per channel."""
        rounded, dims = self.offset(shift), self.op.outputs[0].shape.dims
        if rounded is None or dims is None:
            return None
        channels_first = self.family.channels_first
        vector, channels = self.per_channel(rounded), dims[1 if channels_first else -1] if dims else None
        if vector is None or channels is None or len(dims) < 2:
            return output + mt(rounded) if self.op.type == "Einsum" else None
        bias = np.broadcast_to(vector, [channels])
        return mt.bias_add(output, bias, data_format="NCHW" if channels_first else "NHWC")
