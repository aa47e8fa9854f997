"""Operands and attrs that suit an op. The registry gives their dtypes, but not which shapes and axes fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from metatf.meta.terms.dtypes import constant_value
from metatf.ops import traits

Shape = tuple[int, ...]
Plan = Callable[[Any], None]
"""It is given an `instances.Site`, and asks it for the op's operands and attrs."""

SQUARE_MATRIX_OPS = frozenset(
    """Cholesky LogMatrixDeterminant Lu MatrixDeterminant MatrixInverse MatrixSolve MatrixSquareRoot
    MatrixTriangularSolve SelfAdjointEigV2""".split()  # noqa: SIM905
)
_PLANS: dict[str, Plan] = {}


def plan_for(op_type: str) -> Plan:
    return _PLANS.get(op_type, _unknown)


def _plans(names: str) -> Callable[[Plan], Plan]:
    def register(plan: Plan) -> Plan:
        _PLANS.update(dict.fromkeys(names.split(), plan))
        return plan

    return register


def broadcast_partner(instance: Any, shapes: Sequence[Shape]) -> Shape:
    """A shape that broadcasts against `shapes`: theirs, a part of it, or one that makes the result larger."""
    try:
        full, random = np.broadcast_shapes(*shapes), instance.random
    except ValueError:
        return ()
    if not instance.largest_rank:
        return random.choice([(), full[-1:]])
    thinner = tuple(random.choice([size, 1]) for size in full)
    larger = (instance.size(),) * (len(full) < 4) + tuple(
        instance.size() if size == 1 else size for size in full
    )
    suffix = full[random.randint(0, len(full)) :]
    one_axis = [(*full[axis:][:1], *(1,) * len(full[axis:][1:])) for axis in range(len(full))][-3:]
    return random.choice([full, full, (), full[-1:], suffix, thinner, larger, *one_axis])


def _ranked(site: Any, least: int, most: int = 4) -> Shape:
    """The wanted shape, or another if its rank is out of range."""
    shape = site.want.shape
    return shape if least <= len(shape) <= most else site.instance.shape(least)[:most]


def _axis(site: Any, rank: int) -> int:
    return site.random.choice([-1, rank - 1, site.random.randrange(-rank, rank)])


def _unknown(site: Any) -> None:
    shape = None
    for position, arg in enumerate(site.schema.inputs):
        is_index = arg.dtype is not None and arg.dtype.is_integer
        is_index |= bool(arg.type_attr) and not site.schema.allows(arg.type_attr, site.instance.dtypes[0])
        if position and is_index and not arg.is_list:
            sizes = [site.random.randint(0, 2) for _ in shape or ()]
            site.operand(position, value=site.random.choice([0, 1, -1, sizes, sizes]))
        elif arg.is_list:
            site.operand(position)
        else:
            fits = None if shape is None else site.random.choice([shape, shape, shape, (), shape[-1:]])
            found = site.dims(position, fits)
            shape = found if shape is None else shape


@_plans(" ".join([*traits.SHAPE_PRESERVING, "Rank Size Shape"]))
def _unary(site: Any) -> None:
    site.operand(0, style=site.want.style)


@_plans("Cast")
def _cast(site: Any) -> None:
    instance = site.instance
    site.attr("DstT", site.want.dtype, site.want.dtype, site.random.choice(instance.dtypes))
    site.operand(0, dtype=site.random.choice([instance.dtype, site.random.choice(instance.dtypes)]))


@_plans(" ".join([*traits.BROADCASTING, "Equal NotEqual LeftShift RightShift"]))
def _broadcasting(site: Any) -> None:
    shapes: list[Shape] = []
    for position in sorted(
        range(len(site.patterns)), key=lambda at: site.instance.freedom(site.patterns[at])
    ):
        shape = broadcast_partner(site.instance, shapes) if shapes else None
        shapes.append(site.dims(position, shape, style=site.want.style))


@_plans("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matmul(site: Any) -> None:
    is_plain = site.type == "MatMul"
    flags = ("transpose_a", "transpose_b") if is_plain else ("adj_x", "adj_y")
    first, second = (-1 if site.attr(flag) else 1 for flag in flags)
    *batch, rows, columns = _ranked(site, 2, 2 if is_plain else 4)
    inner = site.instance.size()
    if site.instance.freedom(site.patterns[1]) < site.instance.freedom(site.patterns[0]):
        inner = site.dims(1, (*batch, *(inner, columns)[::second]))[-2:][::second][0]
    found = site.dims(0, (*batch, *(rows, inner)[::first]))
    batch = site.random.choice([found[:-2], found[:-2], ()])
    site.operand(1, (*batch, *(found[-2:][::first][1], columns)[::second]))


@_plans(" ".join(SQUARE_MATRIX_OPS))
def _square_matrices(site: Any) -> None:
    shape = _ranked(site, 2, 3)
    found = site.dims(0, (*shape[:-1], shape[-2]), is_invertible=True)
    if len(site.patterns) > 1:
        site.operand(1, (*found[:-1], shape[-1]))


@_plans("Softmax LogSoftmax")
def _softmax(site: Any) -> None:
    site.operand(0, _ranked(site, 1))


@_plans("Sum Mean Prod Max Min All Any EuclideanNorm ReverseV2")
def _reduction(site: Any) -> None:
    rank, random = len(site.dims(0, _ranked(site, site.random.choice([0, 1, 1, 1])))), site.random
    some = [
        axis - rank * random.randint(0, 1) for axis in random.sample(range(rank), random.randint(0, rank))
    ]
    site.operand(
        1, value=random.choice([some, list(range(rank)), *([[-1], _axis(site, rank)] if rank else [])])
    )


@_plans("ArgMax ArgMin Cumsum Cumprod CumulativeLogsumexp")
def _along_axis(site: Any) -> None:
    site.operand(1, value=_axis(site, len(site.dims(0, _ranked(site, 1)))))


@_plans("Transpose ConjugateTranspose")
def _transpose(site: Any) -> None:
    def permutation(rank: int) -> list[int]:
        same = list(range(rank))
        return site.random.choice(
            [
                same,
                same[::-1],
                same[:-2] + same[-2:][::-1],
                *(site.random.sample(same, rank) for _ in range(3)),
            ]
        )

    shape = _ranked(site, site.random.choice([0, 2, 2, 3, 3]))
    if site.instance.freedom(site.patterns[0]) == 0:
        site.operand(1, value=permutation(len(site.dims(0, site.random.sample(shape, len(shape))))))
        return
    perm = constant_value(site.operand(1, value=permutation(len(shape))))
    if perm is not None:
        shape = shape if len(shape) == perm.size else tuple(site.instance.size() for _ in perm.flat)
        site.operand(0, [shape[axis] for axis in np.argsort(perm)])


@_plans("Reshape")
def _reshape(site: Any) -> None:
    shape, random = site.dims(0), site.random
    shuffled = random.sample(shape, len(shape))
    choices = [shape, shape, shuffled, [-1], [math.prod(shape)], [1, *shuffled], [-1, *shuffled[1:]]]
    site.operand(1, value=random.choice(choices))


@_plans("ExpandDims")
def _expand_dims(site: Any) -> None:
    site.operand(1, value=_axis(site, len(site.dims(0, site.want.shape[:3])) + 1))


@_plans("Squeeze")
def _squeeze(site: Any) -> None:
    shape = list(site.want.shape[:3])
    shape.insert(site.random.randint(0, len(shape)), 1)
    ones = [axis for axis, size in enumerate(site.dims(0, shape)) if size == 1]
    site.attr("squeeze_dims", [], ones, ones[:1])


@_plans("Tile")
def _tile(site: Any) -> None:
    most = site.random.choice([1, 2, 2])
    site.operand(1, value=[site.random.randint(1, most) for _ in site.dims(0)])


@_plans("BroadcastTo")
def _broadcast_to(site: Any) -> None:
    shape = site.dims(0)
    site.operand(1, value=np.broadcast_shapes(shape, broadcast_partner(site.instance, [shape])))


@_plans("Fill")
def _fill(site: Any) -> None:
    site.operand(0, value=site.want.shape)
    site.operand(1, ())


@_plans("RandomUniform RandomStandardNormal TruncatedNormal")
def _random(site: Any) -> None:
    site.operand(0, value=site.want.shape)


@_plans("Range")
def _range(site: Any) -> None:
    for position, value in enumerate([site.random.randint(0, 1), site.random.randint(2, 4), 1]):
        site.operand(position, value=value)


@_plans("Pad PadV2 MirrorPad")
def _pad(site: Any) -> None:
    shape, random = site.dims(0, _ranked(site, 1)), site.random
    padded = random.choice([(), range(4), *[(1, 2)] * 4] if len(shape) == 4 else [(), range(4), range(4)])
    amounts = [[random.randint(0, 2) * (axis in padded) for _ in "lr"] for axis in range(len(shape))]
    site.operand(1, value=amounts)
    if site.type == "PadV2":
        site.operand(2, value=random.choice([0, 0, 1]))


@_plans("Slice StridedSlice")
def _slice(site: Any) -> None:
    shape, random = site.dims(0, _ranked(site, 1)), site.random
    is_whole = random.random() < 0.4
    begin = [0 if is_whole else random.randrange(size) for size in shape]
    end = [
        size if is_whole else random.randint(start + 1, size)
        for start, size in zip(begin, shape, strict=True)
    ]
    site.operand(1, value=begin)
    if site.type == "Slice":
        site.operand(2, value=random.choice([np.subtract(end, begin), [-1] * len(shape)]))
        return
    site.operand(2, value=end)
    site.operand(3, value=[random.choice([1, 1, 2]) for _ in shape])
    for mask in ("begin_mask", "end_mask", "shrink_axis_mask"):
        site.attr(mask, 0, 0, 1)


@_plans("ConcatV2")
def _concat(site: Any) -> None:
    site.operand(1, value=_axis(site, len(site.operand(0, _ranked(site, 1))[0].shape.dims or ())))


@_plans("Pack")
def _pack(site: Any) -> None:
    site.attr("axis", 0, _axis(site, len(site.operand(0, site.want.shape[:3])[0].shape.dims or ()) + 1))


@_plans("Split")
def _split(site: Any) -> None:
    count, shape = site.attr("num_split", 1, 2, 3), _ranked(site, 1)
    site.operand(0, value=_axis(site, len(site.dims(1, [size * count for size in shape]))))


@_plans("Unpack")
def _unpack(site: Any) -> None:
    shape = site.dims(0, _ranked(site, 1))
    site.attr("num", shape[site.attr("axis", _axis(site, len(shape)))])


@_plans("Gather GatherV2")
def _gather(site: Any) -> None:
    shape = site.dims(0, _ranked(site, 1))
    site.operand(1, value=site.instance.rng.integers(0, min(shape), site.instance.shape()[:2]))
    if site.type == "GatherV2":
        site.operand(2, value=_axis(site, len(shape)))


def _channels_first(site: Any) -> bool:
    return site.attr("data_format", "NHWC", "NHWC", "NHWC", "NCHW") == "NCHW"


@_plans("BiasAdd BiasAddV1")
def _bias_add(site: Any) -> None:
    shape = site.dims(0, _ranked(site, 2))
    site.operand(1, [shape[1 if _channels_first(site) else -1]])


@_plans("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _batch_norm(site: Any) -> None:
    channels = site.dims(0, _ranked(site, 4))[1 if _channels_first(site) else -1]
    site.attr("is_training", False, False, True)
    site.attr("exponential_avg_factor", 1.0)
    for position in range(1, 5):
        site.operand(position, [channels], style="positive" if position == 4 else None)


@_plans("Conv2D DepthwiseConv2dNative MaxPool AvgPool")
def _windowed(site: Any) -> None:
    random, size, first = site.random, site.instance.size, _channels_first(site)

    def laid_out(batch: Any, height: Any, width: Any, channels: Any) -> list[Any]:
        return [batch, channels, height, width] if first else [batch, height, width, channels]

    # Equal sizes let a constant broadcast along the wrong axis unnoticed, so they are tried too.
    side = site.instance.only_size or random.randint(4, 6)
    shape = site.dims(0, laid_out(random.randint(1, 2), side, side + random.randint(0, 1), size()))
    window = [random.randint(1, min(3, side)) for _ in "hw"]
    stride = 1 if site.instance.only_size else random.choice([1, 2])
    stride = max(site.attr("strides", laid_out(1, stride, stride, 1)))
    spread = random.choice([1, 1, 2]) if stride == 1 else 1
    site.attr("dilations", laid_out(1, spread, spread, 1))
    is_pool = len(site.patterns) == 1
    paddings = ["SAME"] if site.instance.only_size else ["VALID", "SAME", *["EXPLICIT"] * (not is_pool)]
    is_explicit = site.attr("padding", *paddings) == "EXPLICIT"
    amounts = [n for pair in laid_out((0, 0), (1, 0), (random.randint(0, 2), 1), (0, 0)) for n in pair]
    site.attr("explicit_paddings", amounts if is_explicit else [])
    site.attr("ksize", laid_out(1, window[0], window[1], 1))
    if not is_pool:
        site.operand(
            1, (*window, shape[1 if first else 3], size() if site.type == "Conv2D" else min(size(), 2))
        )
