"""Folds a constant scale and shift of a tensor into the weights and the bias of the layer before it."""

from __future__ import annotations

import dataclasses

import numpy as np

from metatf.extend import Contraction, Op, Reshape, Tensor, dims_of, family_of, sizes_of, value_of
from metatf.rewriting import Match
from metatf.rules.conditions import WIDE_FLOATS
from metatf.rules.definitions import applied
from metatf.rules.linear_layers import LinearLayer
from metatf.rules.rounding import EXTREME_SCALE, are_short, short_columns, tolerable_offset
from metatf.rules.shapes import axis_before_reshape

_LONGEST_PATH = 12
"""How many ops may lie between a layer and its scale."""


@dataclasses.dataclass(frozen=True)
class ScaleShift:
    """`t * scale + shift`, in float64. Each broadcasts into `t`, or is `None` if it is not there."""

    scale: np.ndarray | None = None
    shift: np.ndarray | None = None

    def after(self, bias: np.ndarray) -> ScaleShift:
        """The map that first adds `bias`."""
        with np.errstate(all="ignore"):
            moved = bias if self.scale is None else bias * self.scale
            return ScaleShift(self.scale, moved if self.shift is None else moved + self.shift)

    def before(self, op: Op) -> ScaleShift | None:
        """The map of the first operand of `op` that has the same effect, if there is one."""
        if op.type == "Relu":
            return self if self.shift is None and self.scale is not None and (self.scale > 0).all() else None
        if op.type in Contraction.types:
            # The scaled operand may leave the range that the product stays in, so float16 is excluded.
            is_wide = op.flat[0].dtype in WIDE_FLOATS
            if is_wide and self.shift is None and self.scale is not None and self.scale.size == 1:
                is_mild = 1 / EXTREME_SCALE < abs(self.scale.item()) < EXTREME_SCALE
                return ScaleShift(self.scale.reshape(())) if is_mild else None
            return None
        moved = {}
        for name, constant in (("scale", self.scale), ("shift", self.shift)):
            if constant is not None:
                moved[name] = _before_move(op, constant)
                if moved[name] is None:
                    return None
        return ScaleShift(**moved)


def aligned(constant: np.ndarray, tensor: Tensor) -> np.ndarray | None:
    """A constant in float64 and of the rank of `tensor`; `None` if it might stretch that."""
    if constant.ndim == 0:
        return constant.astype(np.float64)
    dims = dims_of(tensor)
    if dims is None or len(dims) < constant.ndim or not constant.size:
        return None
    shape = (1,) * (len(dims) - constant.ndim) + constant.shape
    fits = all(size in (1, dim) for size, dim in zip(shape, dims, strict=True))
    return constant.astype(np.float64).reshape(shape) if fits else None


def along_channels(vector: np.ndarray, op: Op) -> np.ndarray | None:
    """A vector that a `BiasAdd` or a batch norm applies, as `aligned` gives it."""
    source = op.flat[0]
    if vector.ndim != 1:
        return None
    if family_of(op).channels_first:
        vector = vector.reshape([-1] + [1] * (len(dims_of(source) or ()) - 2))
    return aligned(vector, source)


def _before_move(op: Op, constant: np.ndarray) -> np.ndarray | None:
    """A constant that applies to the result of a layout op, laid out for the op's operand."""
    if op.type not in Reshape.types and op.type not in ("Transpose", "BatchToSpaceND"):
        return None
    if constant.size == 1:
        return constant.reshape(())
    if op.type == "Transpose":
        order = family_of(op).order
        return None if order is None else constant.transpose(np.argsort(order))
    if op.type == "BatchToSpaceND":
        (spatial,) = dims_of(op.flat[1]) or (None,)
        return constant if spatial is not None and set(constant.shape[: 1 + spatial]) == {1} else None
    return _before_reshape(op, constant)


def _before_reshape(op: Op, constant: np.ndarray) -> np.ndarray | None:
    """A constant, laid out as it was before a reshape.

    It must vary only along a run of axes that was one axis, such as attention's heads and their width.
    """
    before, after = sizes_of(op.flat[0]), sizes_of(op.outputs[0])
    varying = [axis for axis, size in enumerate(constant.shape) if size > 1]
    if before is None or after is None:
        return None
    run = after[varying[0] : varying[-1] + 1]
    if run != constant.shape[varying[0] : varying[-1] + 1]:
        return None
    axis = axis_before_reshape(before, after, varying[-1], constant.size)
    if axis is None or before[axis] != constant.size:
        return None
    return constant.reshape([-1 if at == axis else 1 for at in range(len(before))])


def _bias_of(op: Op) -> np.ndarray | None:
    """The constant that `op` adds to its first operand, if that is what it does."""
    bias = value_of(op.flat[1]) if op.type in ("BiasAdd", "Add", "AddV2") else None
    if bias is None:
        return None
    return along_channels(bias, op) if op.type == "BiasAdd" else aligned(bias, op.flat[0])


def folded_into_layer(m: Match, tensor: Tensor, affine: ScaleShift | None) -> Tensor | None:
    """`tensor` with `affine` applied, by giving the layer before it new weights and a new bias.

    The ops on the way must have no other use, or the layer would run twice.
    """
    passed: list[Op] = []
    for _ in range(_LONGEST_PATH):
        op = tensor.op
        if affine is None or not op.flat or not m.is_pure(op) or m.is_shared(op):
            return None
        if (layer := LinearLayer.at(tensor)) is not None:
            result = _with_new_weights(m, layer, affine)
            if result is None:
                return None
            for later in reversed(passed):
                result = applied(later, [result, *later.flat[1:]])
            return result
        if (bias := _bias_of(op)) is not None:
            affine = affine.after(bias)
        else:
            affine = affine.before(op)
            passed.append(op)
        tensor = op.flat[0]
    return None


@np.errstate(all="ignore")
def spoils_an_exact_difference(layer: LinearLayer, affine: ScaleShift) -> bool:
    """Whether the layer subtracts without rounding, and would not with the map folded into it.

    Trained weights round each product, so new ones stay within the same bound. A written filter such as
    `[1, -1]` takes the difference of two large inputs exactly, and `[c, -c]` does not.
    """
    filters, dtype = short_columns(layer.filters), layer.weights.dtype
    if not filters.any():
        return False
    scale = np.ones(()) if affine.scale is None else affine.scale
    shift = np.zeros(()) if affine.shift is None else affine.shift
    rounds_products = not are_short(scale, 1).all()
    if rounds_products and ((filters < 0).any(0) & (filters > 0).any(0)).any():
        return True
    is_large = (np.abs(shift) > tolerable_offset(dtype) * np.minimum(np.abs(scale), 1)).any()
    return bool(is_large and (rounds_products or (shift.astype(dtype) != shift).any()))


def _with_new_weights(m: Match, layer: LinearLayer, affine: ScaleShift) -> Tensor | None:
    output = layer.op.outputs[0]
    if spoils_an_exact_difference(layer, affine):
        return None
    if affine.scale is not None:
        weights = layer.scaled_weights(affine.scale, "output") if layer.may_get_new_weights(m) else None
        if weights is None:
            return None
        output = layer.over(layer.source, weights)
    return output if affine.shift is None else layer.plus(output, affine.shift)
