"""Direct shape rules for the ops that compute: elementwise ops, reductions, products and windows."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from metatf.meta.facts.record import Facts
from metatf.meta.facts.rule_table import axis_in, entries, numbers, ranked, require, shape_rule
from metatf.meta.facts.sizes import (
    Shape,
    Size,
    Sizes,
    Symbolic,
    Undecided,
    Unranked,
    agreed,
    agreed_shape,
    broadcast,
    derived,
    shape_from,
)
from metatf.meta.terms.attrs import Attrs
from metatf.ops import traits

_EQUATION = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@shape_rule(traits.SHAPE_PRESERVING)
def _unary(attr: Attrs, x: Facts) -> Shape:
    return x.shape


@shape_rule(traits.BROADCASTING)
def _broadcasting(attr: Attrs, a: Facts, b: Facts, c: Facts | None = None) -> Shape:
    require("incompatible_shape_error" not in attr.given or attr["incompatible_shape_error"])
    if c is None:
        return broadcast(a.shape, b.shape)
    broadcast(a.shape, c.shape)  # two may clash, though the third has an unknown rank
    broadcast(b.shape, c.shape)
    return broadcast(broadcast(a.shape, b.shape), c.shape)


@shape_rule("AddN")
def _all_alike(attr: Attrs, *inputs: Facts) -> Shape:
    return functools.reduce(agreed_shape, [x.shape for x in inputs])


@shape_rule("Select")
def _select(attr: Attrs, condition: Facts, a: Facts, b: Facts) -> Shape:
    shape = agreed_shape(ranked(a), ranked(b))
    return agreed_shape(shape, condition.shape) if ranked(condition) else shape


@shape_rule("ClipByValue")
def _clip(attr: Attrs, x: Facts, low: Facts, high: Facts) -> Shape:
    return x.shape


@shape_rule("Softmax LogSoftmax")
def _softmax(attr: Attrs, x: Facts) -> Shape:
    require(x.sizes != ())
    return x.shape


@shape_rule("Cumsum Cumprod")
def _cumulative(attr: Attrs, x: Facts, axis: Facts) -> Shape:
    return x.shape


@shape_rule("MatrixBandPart")
def _band(attr: Attrs, x: Facts, lower: Facts, upper: Facts) -> Shape:
    require(lower.sizes == upper.sizes == ())
    return ranked(x, at_least=2)


@shape_rule("BiasAdd")
def _bias_add(attr: Attrs, x: Facts, bias: Facts) -> Shape:
    at = 1 if attr["data_format"] == "NCHW" else -1
    sizes = list(ranked(x, at_least=3 if at == 1 else 2))
    sizes[at] = agreed(sizes[at], ranked(bias, 1)[0])
    return tuple(sizes)


@shape_rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _batch_norm(attr: Attrs, x: Facts, *vectors: Facts) -> list[Shape]:
    sizes, at = list(ranked(x, len(attr["data_format"]))), attr["data_format"].index("C")
    ignores_moments = attr["is_training"] and attr["exponential_avg_factor"] == 1
    for vector in vectors[:2] if ignores_moments else vectors:
        sizes[at] = agreed(sizes[at], ranked(vector, 1)[0])
    shapes: list[Shape] = [tuple(sizes), *[(sizes[at],)] * 4]
    return [*shapes, Unranked()] if attr.op_def.name == "FusedBatchNormV3" else shapes


@shape_rule("Sum Prod Mean Max Min All Any EuclideanNorm")
def _reduce(attr: Attrs, x: Facts, axes: Facts) -> Shape:
    sizes = ranked(x)
    reduced = {axis_in(axis, len(sizes)) for axis in numbers(axes, None)}
    if attr["keep_dims"]:
        return tuple(1 if axis in reduced else size for axis, size in enumerate(sizes))
    return tuple(size for axis, size in enumerate(sizes) if axis not in reduced)


@shape_rule("ArgMax ArgMin")
def _position(attr: Attrs, x: Facts, axis: Facts) -> Shape:
    sizes = ranked(x)
    at = axis_in(axis, len(sizes))
    return sizes[:at] + sizes[at + 1 :]


@shape_rule("TopKV2")
def _top_k(attr: Attrs, x: Facts, k: Facts) -> list[Shape]:
    (*outer, size), (count,) = ranked(x, at_least=1), entries(k, 0)
    require(not isinstance(count, int) or (count >= 0 and (isinstance(size, Symbolic) or count <= size)))
    return [shape_from([*outer, count])] * 2


@shape_rule("MatMul _FusedMatMul")
def _matmul(attr: Attrs, a: Facts, b: Facts, *fused: Facts) -> Shape:
    return _matrix_product(ranked(a, 2), ranked(b, 2), attr["transpose_a"], attr["transpose_b"])


@shape_rule("BatchMatMulV2 BatchMatMulV3")
def _batch_matmul(attr: Attrs, a: Facts, b: Facts) -> Shape:
    left, right = ranked(a, at_least=2), ranked(b, at_least=2)
    batch = ranked(Facts(None, broadcast(left[:-2], right[:-2])))
    return batch + _matrix_product(left[-2:], right[-2:], attr["adj_x"], attr["adj_y"])


def _matrix_product(left: Sizes, right: Sizes, transpose_left: bool, transpose_right: bool) -> Sizes:
    rows, inner = left[::-1] if transpose_left else left
    other_inner, columns = right[::-1] if transpose_right else right
    agreed(inner, other_inner)
    return rows, columns


@shape_rule("Einsum")
def _einsum(attr: Attrs, *operands: Facts) -> Shape:
    inputs, arrow, output = attr["equation"].partition("->")
    subscripts = inputs.split(",")
    require(arrow and len(subscripts) == len(operands) <= 2)
    size_of: dict[str, Size] = {}
    batch: Sizes = ()
    for subscript, operand in zip(subscripts, operands, strict=True):
        before, dots, after = _labels(subscript)
        sizes = ranked(operand, None if dots else len(before), at_least=len(before + after))
        end = len(sizes) - len(after)
        batch = ranked(Facts(None, broadcast(batch, sizes[len(before) : end])))
        for label, size in zip(before + after, sizes[: len(before)] + sizes[end:], strict=True):
            size_of[label] = agreed(size_of.get(label, size), size)
    before, dots, after = _labels(output)
    require((dots or not batch) and size_of.keys() >= set(before + after))
    return (*(size_of[label] for label in before), *batch, *(size_of[label] for label in after))


def _labels(subscript: str) -> tuple[str, str, str]:
    """The labels before an ellipsis, the ellipsis, and those after it."""
    found = _EQUATION.fullmatch(subscript)
    if found is None:
        raise Undecided
    return found[1], found[2] or "", found[3]


@shape_rule("Conv2D Conv3D DepthwiseConv2dNative _FusedConv2D _FusedDepthwiseConv2dNative")
def _convolution(attr: Attrs, x: Facts, kernel: Facts, *fused: Facts) -> Shape:
    layout = attr["data_format"]
    *window, inputs, outputs = ranked(kernel, len(layout))
    channels = ranked(x, len(layout))[layout.index("C")]
    known = agreed(channels, inputs)  # TensorFlow checks a grouped convolution
    require(inputs != 0)
    is_depthwise = "Depthwise" in attr.op_def.name
    return _windowed(attr, x, window, attr["dilations"], known * outputs if is_depthwise else outputs)


@shape_rule("MaxPool AvgPool MaxPool3D AvgPool3D")
def _pool(attr: Attrs, x: Facts) -> Shape:
    layout = attr["data_format"]
    channels = ranked(x, len(layout))[layout.index("C")]
    return _windowed(attr, x, _spatial(attr["ksize"], layout), [1] * len(layout), channels)


def _spatial(steps: Sequence[int], layout: str) -> list[int]:
    """The entries of a window's attr for the spatial axes. Those for the batch and channels must be 1."""
    require(len(steps) == len(layout) and steps[0] == steps[layout.index("C")] == 1 and min(steps) > 0)
    return [step for step, axis in zip(steps, layout, strict=True) if axis not in "NC"]


def _windowed(attr: Attrs, x: Facts, window: Sequence[Size], dilations: Sequence[int], depth: Size) -> Sizes:
    layout, padding = attr["data_format"], attr["padding"]
    require(padding in ("SAME", "VALID") and not attr.get("explicit_paddings"))
    sizes = list(ranked(x))
    sizes[layout.index("C")] = depth
    axes = [at for at, axis in enumerate(layout) if axis not in "NC"]
    steps = zip(axes, window, _spatial(attr["strides"], layout), _spatial(dilations, layout), strict=True)
    for at, width, stride, dilation in steps:
        if isinstance(width, Symbolic) or width < 1:
            raise Undecided
        size, lost = sizes[at], (width - 1) * dilation if padding == "VALID" else 0
        if isinstance(size, int):
            require(size > lost)
            sizes[at] = (size - lost + stride - 1) // stride
        elif lost or stride > 1:
            sizes[at] = derived("window", size, lost, stride)
    return tuple(sizes)


@shape_rule("ResizeBilinear ResizeNearestNeighbor ResizeBicubic ResizeArea")
def _resize(attr: Attrs, images: Facts, size: Facts) -> Shape:
    (batch, _, _, channels), spatial = ranked(images, 4), entries(size)
    require(len(spatial) == 2 and not any(isinstance(each, int) and each <= 0 for each in spatial))
    return shape_from([batch, *spatial, channels])
