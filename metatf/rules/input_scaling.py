"""Constant scales and shifts before a layer, which is how a network normalizes its input."""

from __future__ import annotations

import numpy as np

from metatf.extend import Op, Reshape, Tensor
from metatf.guards import is_float, is_unshared
from metatf.meta import mt, var
from metatf.patterns import any_of, bind, const
from metatf.rewriting import Match
from metatf.rules.batch_norm import batch_norm, epsilon, from_statistics, mean, variance
from metatf.rules.definitions import applied, equation
from metatf.rules.linear_layers import LinearLayer, linear, x
from metatf.rules.rounding import rescaled, tolerable_offset
from metatf.rules.weight_folding import ScaleShift, aligned

factor, divisor, plus, minus, norm = map(var, ["factor", "divisor", "plus", "minus", "norm"])

SCALED = any_of(x * const(factor), x / const(divisor))
SHIFTED = any_of(SCALED + const(plus), SCALED - const(minus))


def has_a_small_mean(m: Match) -> bool:
    """Whether a batch norm's mean may be rounded into the shift. The fused op subtracts it exactly."""
    ratio = tolerable_offset(np.dtype(m[x].dtype.as_numpy_dtype))
    return m[mean].shape == m[variance].shape and bool(
        (np.float64(m[mean]) ** 2 <= ratio**2 * (np.float64(m[variance]) + m[epsilon])).all()
    )


def applied_to_x(m: Match) -> ScaleShift | None:
    """The matched scale and shift of `x`."""
    if norm in m:
        return from_statistics(m, m[norm]) if has_a_small_mean(m) else None
    scale = aligned(m[factor] if factor in m else m[divisor], m[x])
    if scale is None or not scale.all():
        return None
    scale = scale if factor in m else 1 / scale
    if plus not in m and minus not in m:
        return ScaleShift(scale)
    shift = aligned(m[plus] if plus in m else -m[minus], m[x])
    return None if shift is None else ScaleShift(scale, shift)


@np.errstate(all="ignore")
def unscaled_shift(layer: LinearLayer, shift: np.ndarray, scale: np.ndarray) -> np.ndarray | None:
    """The shift to add before the scale. The weights may magnify it, so it must not underflow either."""
    shift, scale = np.broadcast_arrays(shift, scale)
    if rescaled(shift.ravel().astype(layer.weights.dtype), 1 / scale.ravel()) is None:
        return None
    return layer.offset(np.asarray(shift / scale))


def after(op: Op, scale: np.ndarray) -> np.ndarray | None:
    """The scale of the result of a `Relu` or a reshape that equals this scale of its operand."""
    if op.type == "Relu":
        return scale if (scale > 0).all() else None
    if scale.size == 1:
        return scale
    dims = op.outputs[0].shape.dims
    keeps_last_axis = dims and scale.size == scale.shape[-1] == dims[-1]
    return scale.reshape([1] * (len(dims) - 1) + [-1]) if keeps_last_axis else None


def with_scale_in_weights(m: Match) -> Tensor | None:
    layer, affine = LinearLayer.at(m.root), applied_to_x(m)
    if layer is None or affine is None or affine.scale is None or not layer.may_get_new_weights(m):
        return None
    if not (np.isfinite(affine.scale).all() and affine.scale.all()):
        return None
    source, between = m[x], layer.source.op
    is_direct = between.type != "Relu" and between.type not in Reshape.types
    scale = affine.scale if is_direct else after(between, affine.scale)
    weights = None if scale is None else layer.scaled_weights(scale, "input")
    if weights is None:
        return None
    if affine.shift is not None:
        shift = unscaled_shift(layer, affine.shift, affine.scale)
        if shift is None:
            return None
        source = shifted(source, shift, subtracts=minus in m)
    if not is_direct:
        source = applied(between, [source, *between.flat[1:]])
    return layer.over(source, weights)


def shifted(source: Tensor, shift: np.ndarray, subtracts: bool) -> Tensor:
    """`source + shift`, with the shift in its smallest shape, written with the op that the match had."""
    if (shift == shift.flat[0]).all():
        shift = shift.ravel()[0]  # one number broadcasts faster than a few
    elif shift.size == shift.shape[-1]:
        shift = shift.ravel()
    return source - mt(-shift) if subtracts else source + mt(shift)


fold_input_scale = equation(
    linear(any_of(SCALED, mt.reshape(SCALED, var()), mt.expanddims(SCALED, var()))),
    with_scale_in_weights,
    when=is_float,
    pays=is_unshared,
    name="fold_input_scale",
)
"""`conv(x * c, w)` → `conv(x, w * c)`. It saves a pass over the image."""

fold_shifted_scale = equation(
    linear(SHIFTED), with_scale_in_weights, when=is_float, pays=is_unshared, name="fold_shifted_scale"
)
"""`conv(x * c + d, w)` → `conv(x + d / c, w * c)`. The shift stays, since padding must not be shifted."""

fold_scale_past_relu = equation(
    linear(mt.relu(any_of(SHIFTED, SCALED, bind(norm, batch_norm(x))))),
    with_scale_in_weights,
    when=is_float,
    pays=is_unshared,
    name="fold_scale_past_relu",
)
"""`conv(relu(x * c + d), w)` → `conv(relu(x + d / c), w * c)`, for a positive `c`. A batch norm that follows
a concatenation or a sum has no layer before it to fold into."""
