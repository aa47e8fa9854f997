"""Spells the ops that the TFLite or the ONNX converter lacks with ops that both have.

A formula here keeps the digits that its op exists to keep: `log1p(x)` does not become `log(1 + x)`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from kanren import run
from numpy.polynomial import Chebyshev, Polynomial

from metatf.extend import (
    Convolution,
    Slice,
    Tensor,
    Value,
    called_function,
    family_of,
    op_of,
    reason_not_to_inline,
    rebuilt,
    value_of,
)
from metatf.guards import has_dtype, is_float, is_real
from metatf.meta import mt, var
from metatf.patterns import any_of, gelu
from metatf.relations import matcho
from metatf.rewriting import Decline, Match, rule
from metatf.rules.conditions import MOST_AXES, WIDE_FLOATS, has_few_axes, keeps_shape, passes_gradient
from metatf.rules.definitions import equation, in_dtype, widened
from metatf.rules.padding import with_fixed_sizes

x, y, z, attrs = var("x"), var("y"), var("z"), var("attrs")
where = mt.selectv2


def _erfc_exponent(t: np.ndarray) -> np.ndarray:
    """The smooth `p` for which `erfc(x)` is `t * exp(p(t) - x ** 2)`, where `t` is `1 / (1 + x / 2)`."""
    value = 2 / t - 2
    return np.log(np.vectorize(math.erfc)(value) / t) + value**2


_ERFC_VANISHES = 11
"""In float32, erfc has underflowed here. The fit covers the values of `t` up to it."""
_ERFC_FIT = Chebyshev.interpolate(_erfc_exponent, 10, [0.15, 1]).convert(kind=Polynomial)
_ERFC_EXPONENT = list(map(float, _ERFC_FIT.coef))
_ERF_SERIES = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
_OPS_AFTER_ERF = 4
"""How far the end of a GELU is from its `erf`, at most."""


def polynomial(value: Tensor, coefficients: Sequence[float]) -> Tensor:
    """A polynomial by Horner's rule. The constant coefficient comes first."""
    result = value * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        result = (result + coefficient) * value
    return result + coefficients[0]


def clipped(value: Tensor, limit: float) -> Tensor:
    """`value`, clipped so that the untaken branch of a `where` stays finite."""
    return mt.maximum(mt.minimum(value, limit), -limit)


def sign_of(value: Tensor) -> Tensor:
    """The sign, but 1 at 0. With `sign` or `abs`, a formula would have a gradient of 0 there."""
    return 1 - 2 * mt.cast(value < 0, value.dtype)


def of_x(formula: Callable[[Tensor], Tensor]) -> Callable[[Match], Tensor]:
    """The replacement `formula(x)`. Its steps would lose digits in half precision, so they take float32."""
    return lambda m: in_dtype(formula(widened(m[x])), m[x].dtype)


# The error function


def erfc_of(value: Tensor) -> Tensor:
    size = mt.minimum(value * sign_of(value), _ERFC_VANISHES)
    t = 1 / (1 + 0.5 * size)
    head = mt.floor(size * 16) / 16  # its square is exact; rounding `size**2` would cost two digits
    tail = (
        t * mt.exp(polynomial(t, _ERFC_EXPONENT) - (size - head) * (size + head)) * mt.exp(-mt.square(head))
    )
    return where(value < 0, 2 - tail, tail)


def erf_of(value: Tensor) -> Tensor:
    small = clipped(value, 0.5)
    return where(abs(value) < 0.5, small * polynomial(mt.square(small), _ERF_SERIES), 1 - erfc_of(value))


def is_outside_gelu(m: Match) -> bool:
    """Whether the match is not part of a GELU, which both converters have a quicker way to run."""
    tensors = [m.root]
    for _ in range(_OPS_AFTER_ERF):
        tensors = [op.outputs[0] for tensor in tensors for op in m.users(tensor) if op and op.has_one_output]
        if any(run(1, x, matcho(gelu(x, approximate=False), tensor)) for tensor in tensors):
            return False
    return True


is_single_or_half = has_dtype(x, tf.float32, tf.float16, tf.bfloat16) & has_few_axes
can_select = is_float & has_few_axes

plain_gelu = equation(
    gelu(x, approximate=False),
    0.5 * x * (1 + mt.erf(x * math.sqrt(0.5))),
    when=keeps_shape & passes_gradient & (lambda m: any(op.type == "Erf" for op in m.ops)),
    examples=[(lambda a: a * (0.5 + 0.5 * tf.math.erf(a / math.sqrt(2))), tf.TensorSpec([None, 3]))],
    name="plain_gelu",
)
"""A GELU with `erf` → `0.5 * x * (1 + erf(x / sqrt(2)))`. TFLite has `Erf` in this form only."""

erfc = equation(mt.erfc(x), of_x(erfc_of), when=is_single_or_half, name="erfc")
"""`erfc(x)` → an exponential of a polynomial. Both converters lack it, and `1 - erf(x)` loses the tail."""

erf = equation(mt.erf(x), of_x(erf_of), when=is_single_or_half & is_outside_gelu, name="erf")
"""`erf(x)` → its series near 0, and elsewhere `1 - erfc(x)`. TFLite lacks it."""


# Logarithms, exponentials and angles


def log1p_of(value: Tensor) -> Tensor:
    """`log1p(x)`. Near 0 it is `2 * atanh(x / (2 + x))`, whose series converges fast."""
    small = clipped(value, 0.25)
    ratio = small / (2 + small)
    series = [2 / (2 * n + 1) for n in range(10 if value.dtype == tf.float64 else 5)]
    return where(abs(value) < 0.25, ratio * polynomial(mt.square(ratio), series), mt.log(1 + value))


def cosh_of(value: Tensor) -> Tensor:
    """`cosh(x)`. In the plain formula the gradients cancel near 0, and `exp(x)` overflows too soon."""
    near = mt.rsqrt(1 - mt.square(mt.tanh(clipped(value, 0.5))))
    far = mt.exp(abs(value) - 1) * (math.e / 2) + 0.5 * mt.exp(-abs(value))
    return where(abs(value) < 0.5, near, far)


def asinh_of(value: Tensor) -> Tensor:
    sign = sign_of(value)
    size = sign * value
    small = mt.minimum(size, 1e8)
    near = log1p_of(small + mt.square(small) / (1 + mt.sqrt(1 + mt.square(small))))
    return sign * where(size < 1e8, near, mt.log(mt.maximum(size, 1)) + math.log(2))


def acosh_of(value: Tensor) -> Tensor:
    excess = mt.minimum(value, 1e8) - 1
    near = log1p_of(excess + mt.sqrt(excess) * mt.sqrt(excess + 2))
    return where(value < 1e8, near, mt.log(value) + math.log(2))


def expm1_of(value: Tensor) -> Tensor:
    """`expm1(x)`. The product serves only near 0, since its gradient cancels or is `0 * inf` elsewhere."""
    small = clipped(value, 1)
    return where(abs(value) < 1, mt.tanh(0.5 * small) * (mt.exp(small) + 1), mt.exp(value) - 1)


def complement(value: Tensor) -> Tensor:
    """`sqrt(1 - x**2)`, without cancellation near 1."""
    return mt.sqrt(1 - value) * mt.sqrt(1 + value)


no_log1p = equation(mt.log1p(x), of_x(log1p_of), when=can_select, name="no_log1p")
"""`log1p(x)` → a series near 0, and elsewhere `log(1 + x)`. ONNX lacks it."""

no_expm1 = equation(mt.expm1(x), of_x(expm1_of), when=can_select, name="no_expm1")
"""`expm1(x)` → `tanh(x / 2) * (exp(x) + 1)` near 0, and elsewhere `exp(x) - 1`. ONNX lacks it."""

no_cosh = equation(mt.cosh(x), of_x(cosh_of), when=can_select, name="no_cosh")
"""`cosh(x)` → `rsqrt(1 - tanh(x) ** 2)` near 0, and elsewhere `(exp(x) + exp(-x)) / 2`. TFLite lacks it."""

no_sinh = equation(mt.sinh(x), of_x(lambda a: mt.tanh(a) * cosh_of(a)), when=can_select, name="no_sinh")
"""`sinh(x)` → `tanh(x) * cosh(x)`. TFLite lacks it."""

no_tan = equation(mt.tan(x), of_x(lambda a: mt.sin(a) / mt.cos(a)), when=is_float, name="no_tan")
"""`tan(x)` → `sin(x) / cos(x)`. TFLite lacks it."""

no_atan = equation(mt.atan(x), of_x(lambda a: mt.atan2(a, mt.oneslike(a))), when=is_float, name="no_atan")
"""`atan(x)` → `atan2(x, 1)`. TFLite lacks it."""

no_asin = equation(mt.asin(x), of_x(lambda a: mt.atan2(a, complement(a))), when=is_float, name="no_asin")
"""`asin(x)` → `atan2(x, sqrt(1 - x ** 2))`. TFLite lacks it."""

no_acos = equation(mt.acos(x), of_x(lambda a: mt.atan2(complement(a), a)), when=is_float, name="no_acos")
"""`acos(x)` → `atan2(sqrt(1 - x ** 2), x)`. TFLite lacks it."""

no_asinh = equation(mt.asinh(x), of_x(asinh_of), when=can_select, name="no_asinh")
"""`asinh(x)` → `log(x + sqrt(x ** 2 + 1))`, by way of `log1p`. TFLite lacks it."""

no_acosh = equation(mt.acosh(x), of_x(acosh_of), when=can_select, name="no_acosh")
"""`acosh(x)` → `log(x + sqrt(x ** 2 - 1))`, by way of `log1p`. TFLite lacks it."""

no_atanh = equation(
    mt.atanh(x), of_x(lambda a: 0.5 * (log1p_of(a) - log1p_of(-a))), when=can_select, name="no_atanh"
)
"""`atanh(x)` → `(log1p(x) - log1p(-x)) / 2`. TFLite lacks it."""


# Ops that are a few others in one


@functools.cache
def has_a_slope_at_zero(op_type: str) -> bool:
    """Whether TensorFlow's gradient for the operand that is 0 is the formula's, or 0. Its versions differ."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        zero = tf.constant(0.0)
        operands = (3.0, zero) if op_type == "MulNoNan" else (zero, 3.0)
        (slope,) = tf.gradients(getattr(tf.raw_ops, op_type)(x=operands[0], y=operands[1]), zero)
        return bool(session.run(slope))


def unless_zero(formula: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Match], Tensor]:
    """The replacement that is `formula(x, y)`, but 0 where `x` is, whatever `y` may be there."""

    def replacement(m: Match) -> Tensor:
        is_zero = mt.equal(m[x], 0)
        one = mt.oneslike(m[y])
        # Keep `y` wherever the slope is finite, since the gradient for `x` depends on it.
        has_slope = abs(mt.stopgradient(formula(one, m[y]))) < np.inf
        factor = m[x] if has_a_slope_at_zero(m.root.op.type) else m[x] * mt.cast(~is_zero, m[x].dtype)
        result = formula(factor, where(is_zero & ~has_slope, one, m[y]))
        # tf2onnx turns that `where` into products, which let an infinite `y` through. It keeps this one.
        zero, nan = (mt(np.array(value, m[x].dtype.as_numpy_dtype)) for value in (0, np.nan))
        return where(mt.is_nan(result), where(is_zero, zero, nan), result)

    return replacement


xlogy = equation(mt.xlogy(x, y), unless_zero(lambda a, b: a * mt.log(b)), when=can_select, name="xlogy")
"""`xlogy(x, y)` → `x * log(y)`, and 0 where `x` is. ONNX lacks it."""

xlog1py = equation(
    mt.xlog1py(x, y), unless_zero(lambda a, b: a * mt.log1p(b)), when=can_select, name="xlog1py"
)
"""`xlog1py(x, y)` → `x * log1p(y)`, and 0 where `x` is. ONNX lacks it."""

xdivy = equation(mt.xdivy(x, y), unless_zero(operator.truediv), when=can_select, name="xdivy")
"""`xdivy(x, y)` → `x / y`, and 0 where `x` is. ONNX lacks it."""

mul_no_nan = equation(mt.mulnonan(y, x), unless_zero(operator.mul), when=can_select, name="mul_no_nan")
"""`multiply_no_nan(y, x)` → `y * x`, and 0 where `x` is. ONNX lacks it."""

inv = equation(mt.inv(x), 1 / x, when=is_float & (lambda m: m.root.op.type == "Inv"), name="inv")
"""`Inv(x)` → `1 / x`. It is the old name of `Reciprocal`."""

clip = equation(
    mt.clipbyvalue(x, y, z), mt.maximum(mt.minimum(x, z), y), when=is_real & has_few_axes, name="clip"
)
"""`ClipByValue(x, low, high)` → `maximum(minimum(x, high), low)`. TFLite lacks it."""

l2_loss = equation(
    mt.l2loss(x), of_x(lambda value: mt.sum(0.5 * mt.square(mt.reshape(value, [-1])), 0)), name="l2_loss"
)
"""`l2_loss(x)` → `sum(x ** 2) / 2`. ONNX lacks it."""

euclidean_norm = equation(
    mt.euclideannorm(x, y, keep_dims=z),
    mt.sqrt(mt.sum(mt.square(x), y, keep_dims=z)),
    when=has_dtype(x, *WIDE_FLOATS),
    name="euclidean_norm",
)
"""`reduce_euclidean_norm(x)` → `sqrt(sum(x ** 2))`. Both converters lack it."""

real_adjoint = equation(mt.conjugatetranspose(x, y), mt.transpose(x, y), when=is_real, name="real_adjoint")
"""`ConjugateTranspose(x)` → `transpose(x)`, for real numbers. Both converters lack it."""

hint = equation(any_of(mt.snapshot(x), mt.guaranteeconst(x)), mt.identity(x), when=is_real, name="hint")
"""`Snapshot(x)`, `GuaranteeConst(x)` → `identity(x)`. They only advise TensorFlow's optimizer."""

prevent_gradient = equation(mt.preventgradient(x, message=z), mt.stopgradient(x), name="prevent_gradient")
"""`PreventGradient(x)` → `stop_gradient(x)`. A converted model has no gradient to prevent."""


# Ops that move data


def sliced(value: Tensor, axis: int, part: slice) -> Tensor:
    return value[(*[slice(None)] * axis, part)]


def remainder(shift: int | Tensor, size: int | Tensor) -> int | Tensor:
    """`shift % size`, in a form that survives conversion.

    tf2onnx gives a remainder the sign of the dividend, and ONNX Runtime takes `1 // size * size` for 1.
    """
    dividend = shift - size if isinstance(shift, int) and shift == 1 else shift
    return (dividend % size + size) % size


@rule(mt.roll(x, y, z), when=has_few_axes, same_gradient=True)
def roll(m: Match) -> Tensor | None:
    """`roll(x, shift, axis)` → two slices, joined in the other order. TFLite lacks it."""
    result, dims, shifts, axes = m[x], m[x].shape.dims, value_of(m[y]), value_of(m[z])
    if dims is None or axes is None or m[y].shape.dims != axes.shape:
        return None
    shifts = mt.cast(mt.reshape(m[y], [-1]), tf.int32) if shifts is None else shifts.ravel().tolist()
    for position, axis in enumerate((axes.ravel() % len(dims)).tolist()):
        size = mt.maximum(mt.shape(m[x])[axis], 1) if dims[axis] is None else max(dims[axis], 1)
        cut = size - remainder(shifts[position], size)  # never 0: TFLite would take `[:0]` for the whole axis
        parts = sliced(result, axis, slice(cut, None)), sliced(result, axis, slice(None, cut))
        result = result if isinstance(cut, int) and cut == size else mt.concatv2(parts, axis)
    return result


@rule(mt.extractimagepatches(x, attrs=attrs), when=is_real, same_gradient=True)
def patches(m: Match) -> Tensor | None:
    """`extract_patches(x)` → a slice for each row and column. TFLite lacks it.

    A patch is ordered by row, then column, then channel. So the columns are joined first.
    """
    result, attr, dims = m[x], m.root.op.node_def.attr, m[x].shape.dims or [None] * 4
    for axis in 2, 1:
        count, stride, rate = (attr[key][axis] for key in ("ksizes", "strides", "rates"))
        reach = (count - 1) * rate
        if attr["padding"] == "SAME":
            sides = Convolution.same_padding(dims[axis], reach + 1, stride)
            if sides is None:
                return None
            result = with_fixed_sizes(result, [axis]) if stride > 1 else result
            result = mt.pad(result, [sides if each == axis else [0, 0] for each in range(4)])
        starts = range(0, reach + 1, rate)
        parts = [sliced(result, axis, slice(start, start - reach or None, stride)) for start in starts]
        result = mt.concatv2(parts, 3) if count > 1 else parts[0]
    return result


@rule(Slice, same_gradient=True)
def new_axes(m: Match) -> Tensor | None:
    """`x[None, :n]` → `expand_dims(x, 0)[:, :n]`. TFLite cannot add an axis to a slice of two open sizes."""
    op, split = m.root.op, family_of(m.root.op).without_new_axes()
    source, dims = op.flat[0], op.flat[0].shape.dims
    if split is None or (dims is not None and dims.count(None) < 2):
        return None
    axes, masks = split
    if len(dims or ()) + len(axes) > MOST_AXES:
        return None
    return getattr(mt, op.type)(functools.reduce(mt.expanddims, axes, source), *op.flat[1:], **masks)


@rule("ShapeN", same_gradient=True)
def shape_n(m: Match) -> Tensor:
    """`shape_n([x, y])` → `shape(x)`, `shape(y)`. Both converters lack it."""
    op = m.root.op
    return mt.shape(op.flat[m.root.value_index], out_type=m.root.dtype)


# Calls


@rule(["PartitionedCall", "StatefulPartitionedCall"], same_gradient=True)
def compiled_call(m: Match) -> Value | None:
    """A call with `jit_compile=True` → its ops. ONNX lacks it, and Keras puts grouped convolutions in one."""
    call = op_of(m.root)
    if not call.node_def.attr.get("_XlaMustCompile") or not call.has_one_output:
        return None
    if reason := reason_not_to_inline(call):
        raise Decline(reason)
    function = called_function(call.node_def, call.node_def.attr["f"].name)
    if function is None:
        return None
    for op in function.ops.values():
        is_plain = op.op_def.schema.pure and not op.node_def.callees()
        if not is_plain and op.type not in ("NoOp", "Placeholder", "ReadVariableOp"):
            return None
    arguments = [op.outputs[0] for op in function.arguments]
    return rebuilt(function.results, zip(arguments, call.flat, strict=True))[0]
