"""Operands and attrs that suit an op. The registry gives their dtypes, but not which shapes and axes fit."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from metatf.meta.terms.dtypes import constant_value
from metatf.ops import traits
from metatf.verification.rule_check import network_plans
from metatf.verification.rule_check.choices import Shape
from metatf.verification.rule_check.sites import Plan, Plans, Site, ranked

SQUARE_MATRIX_OPS = frozenset(
    """Cholesky LogMatrixDeterminant Lu MatrixDeterminant MatrixInverse MatrixSolve MatrixSquareRoot
    MatrixTriangularSolve SelfAdjointEigV2""".split()  # noqa: SIM905
)
_plans = Plans(network_plans.plans)


def plan_for(op_type: str) -> Plan:
    return _plans.get(op_type, _unknown)


def _axis(site: Site, rank: int) -> int:
    return site.random.choice([-1, rank - 1, site.random.randrange(-rank, rank)])


def _scalar(site: Site, position: int, *usual: int) -> None:
    """An operand that ends up among the results: a number that guards look for, or else any value."""
    site.operand(position, (), value=site.random.choice([*usual, *[None] * len(usual)]))


def _unknown(site: Site) -> None:
    shape = None
    for position, arg in enumerate(site.schema.inputs):
        is_index = arg.dtype is not None and arg.dtype.is_integer
        is_index |= bool(arg.type_attr) and not site.schema.allows(arg.type_attr, site.instance.dtypes[0])
        if position and is_index and not arg.is_list:
            sizes = [site.random.randint(0, 2) for _ in shape or ()]
            choices: list[int | list[int]] = [0, 1, -1, 2, 3, sizes, sizes, sizes]
            site.operand(position, value=site.random.choice(choices))
        elif arg.is_list:
            site.operands(position)
        else:
            fits = None if shape is None else site.random.choice([shape, shape, shape, (), shape[-1:]])
            found = site.dims(position, fits)
            shape = found if shape is None else shape


@_plans(" ".join([*traits.SHAPE_PRESERVING, "Rank Size Shape"]))
def _unary(site: Site) -> None:
    site.operand(0, style=site.want.style)


@_plans("Cast")
def _cast(site: Site) -> None:
    instance = site.instance
    site.attr("DstT", site.want.dtype, site.want.dtype, site.random.choice(instance.dtypes))
    site.operand(0, dtype=site.random.choice([instance.dtype, site.random.choice(instance.dtypes)]))


@_plans(" ".join([*traits.BROADCASTING, "LeftShift RightShift"]))
def _broadcasting(site: Site) -> None:
    shapes: list[Shape] = []
    for position in sorted(range(len(site.schema.inputs)), key=site.freedom):
        shape = site.instance.broadcast_partner(shapes) if shapes else None
        site.operand(position, shape, style=site.want.style)
        shapes.append(site.dims(position))


@_plans("Select")
def _select(site: Site) -> None:
    """Unlike `SelectV2`, it lays a vector of conditions along the first axis."""
    shape = site.want.shape
    if site.freedom(0) == 0:
        shape = site.dims(0, site.random.choice([shape, shape[:1]]))
        shape = site.random.choice([shape, shape, shape * 2 if len(shape) == 1 else shape or site.want.shape])
    for position in sorted((1, 2), key=site.freedom):
        shape = site.dims(position, shape)
    site.operand(0, site.random.choice([shape, shape[:1], shape[:1], ()]))


@_plans("Einsum")
def _einsum(site: Site) -> None:
    equation = site.attr(
        "equation", "ij,jk->ik", "ij,kj->ki", "bij,bjk->bik", "ij,ij->i", "i,j->ij", "ij,j->"
    )
    sizes = {letter: site.instance.size() for letter in sorted(set(equation)) if letter.isalpha()}
    shapes = [
        tuple(sizes.get(letter, 2) for letter in side.replace("...", "."))
        for side in equation.partition("->")[0].split(",")
    ]
    site.operands(0, shapes[0], lambda built: shapes[len(built) % len(shapes)])


@_plans("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matmul(site: Site) -> None:
    is_plain = site.type == "MatMul"
    flags = ("transpose_a", "transpose_b") if is_plain else ("adj_x", "adj_y")
    first, second = (-1 if site.attr(flag, False, True) else 1 for flag in flags)
    *batch, rows, columns = ranked(site, 2, 2 if is_plain else 4)
    inner, dtype = site.instance.size(), site.want.dtype
    if site.freedom(1) < site.freedom(0):
        dtype = site.operand(1, (*batch, *(inner, columns)[::second]), dtype=dtype).dtype
        inner = site.dims(1)[-2:][::second][0]
    dtype = site.operand(0, (*batch, *(rows, inner)[::first]), dtype=dtype).dtype
    found = site.dims(0)
    site.attr("Tout", dtype)
    other_batch = site.random.choice(
        [found[:-2], found[:-2], (), () if is_plain else site.instance.broadcast_partner([found[:-2]])]
    )
    site.operand(1, (*other_batch, *(found[-2:][::first][1], columns)[::second]), dtype=dtype)


@_plans(" ".join(SQUARE_MATRIX_OPS))
def _square_matrices(site: Site) -> None:
    shape = ranked(site, 2, 3)
    site.operand(0, (*shape[:-1], shape[-2]), is_invertible=True)
    if len(site.schema.inputs) > 1:
        site.operand(1, (*site.dims(0)[:-1], shape[-1]))


@_plans("Softmax LogSoftmax")
def _softmax(site: Site) -> None:
    site.operand(0, ranked(site, 1))


@_plans("Sum Mean Prod Max Min All Any EuclideanNorm ReverseV2")
def _reduction(site: Site) -> None:
    rank, random = len(site.dims(0, ranked(site, site.random.choice([0, 1, 1, 1])))), site.random
    some = [
        axis - rank * random.randint(0, 1) for axis in random.sample(range(rank), random.randint(0, rank))
    ]
    choices: list[int | list[int]] = [some, list(range(rank))]
    if rank:
        choices += [[-1], _axis(site, rank)]
    site.operand(1, value=random.choice(choices))


@_plans("ArgMax ArgMin Cumsum Cumprod CumulativeLogsumexp")
def _along_axis(site: Site) -> None:
    site.operand(1, value=_axis(site, len(site.dims(0, ranked(site, 1)))))


@_plans("Transpose ConjugateTranspose")
def _transpose(site: Site) -> None:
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

    shape = ranked(site, site.random.choice([0, 2, 2, 3, 3]))
    if site.freedom(0) == 0:
        site.operand(1, value=permutation(len(site.dims(0, site.random.sample(shape, len(shape))))))
        return
    perm = constant_value(site.operand(1, value=permutation(len(shape))))
    if perm is not None:
        shape = shape if len(shape) == perm.size else tuple(site.instance.size() for _ in perm.flat)
        site.operand(0, [shape[axis] for axis in np.argsort(perm)])


@_plans("Reshape")
def _reshape(site: Site) -> None:
    shape, random = site.dims(0), site.random
    shuffled = random.sample(shape, len(shape))
    choices = [shape, shape, shuffled, [-1], [math.prod(shape)], [1, *shuffled], [-1, *shuffled[1:]]]
    site.operand(1, value=random.choice(choices))


@_plans("ExpandDims")
def _expand_dims(site: Site) -> None:
    site.operand(1, value=_axis(site, len(site.dims(0, site.want.shape[:3])) + 1))


@_plans("Squeeze")
def _squeeze(site: Site) -> None:
    shape = list(site.want.shape[:3])
    shape.insert(site.random.randint(0, len(shape)), 1)
    ones = [axis for axis, size in enumerate(site.dims(0, shape)) if size == 1]
    site.attr("squeeze_dims", [], ones, ones[:1], [axis - len(site.dims(0)) for axis in ones[-1:]])


@_plans("Tile")
def _tile(site: Site) -> None:
    most = site.random.choice([1, 2, 2, 3])
    site.operand(1, value=[site.random.randint(1, most) for _ in site.dims(0)])


@_plans("BroadcastTo")
def _broadcast_to(site: Site) -> None:
    shape = site.dims(0)
    site.operand(1, value=np.broadcast_shapes(shape, site.instance.broadcast_partner([shape])))


@_plans("Fill")
def _fill(site: Site) -> None:
    site.operand(0, value=site.want.shape)
    site.operand(1, ())


@_plans("RandomUniform RandomStandardNormal TruncatedNormal")
def _random(site: Site) -> None:
    site.operand(0, value=site.want.shape)


@_plans("Range")
def _range(site: Site) -> None:
    random, dtype = site.random, site.want.dtype
    start, step = random.choice([0, 0, 1, 3]), random.choice([1, 1, 2, 3])
    values = np.array([start, start + random.randint(1, 7), step])
    if not dtype.is_unsigned:
        values = values * random.choice([1, 1, -1]) - np.array([1, 1, 0]) * random.choice([0, 0, 2])
    for position, value in enumerate(values * random.choice([1, 1, 0.5] if dtype.is_floating else [1])):
        site.operand(position, value=value)


@_plans("Pad PadV2 MirrorPad")
def _pad(site: Site) -> None:
    shape, random = site.dims(0, ranked(site, 1)), site.random
    padded = random.choice([(), range(4), *[(1, 2)] * 4] if len(shape) == 4 else [(), range(4), range(4)])
    amounts = [[random.randint(0, 2) * (axis in padded) for _ in "lr"] for axis in range(len(shape))]
    site.operand(1, value=amounts)
    if site.type == "PadV2":
        _scalar(site, 2, 0, 0, 1)


@_plans("Slice StridedSlice")
def _slice(site: Site) -> None:
    shape, random = site.dims(0, ranked(site, 1)), site.random
    is_whole = random.random() < 0.4
    begin = [0 if is_whole else random.randrange(size) for size in shape]
    end = [size if is_whole else random.randint(at + 1, size) for at, size in zip(begin, shape, strict=True)]
    if site.type == "Slice":
        site.operand(1, value=begin)
        sizes = np.subtract(end, begin).tolist()
        some_open = [random.choice([size, -1]) for size in sizes]
        site.operand(2, value=random.choice([sizes, sizes, [-1] * len(shape), some_open]))
        return
    steps = [random.choice([1, 1, 1, 1, 2, 3, -1, -1, -2]) for _ in shape]
    for axis, size in enumerate(shape):
        if steps[axis] < 0:
            begin[axis], end[axis] = end[axis] - 1, begin[axis] - 1 - size
        elif random.random() < 0.25:
            begin[axis], end[axis] = begin[axis] - size, end[axis] + random.choice([0, 5])
    count = random.choice([len(shape), len(shape), random.randint(1, len(shape))])
    for position, values in enumerate([begin, end, steps], 1):
        site.operand(position, value=values[:count])
    for mask in ("begin_mask", "end_mask", "shrink_axis_mask"):
        site.attr(mask, 0, 0, 1, random.randrange(2**count))
    for mask in ("ellipsis_mask", "new_axis_mask"):
        site.attr(mask, 0, 0, 0, 1 << random.randrange(count))


@_plans("ConcatV2")
def _concat(site: Site) -> None:
    shape = ranked(site, 1)
    axis = _axis(site, len(shape))

    def other_length(shapes: list[Shape]) -> Shape:
        sizes = list(shapes[0])
        sizes[axis] = site.random.choice([sizes[axis], sizes[axis], site.instance.size()])
        return tuple(sizes)

    site.operands(0, shape, other_length)
    site.operand(1, value=axis)


@_plans("Pack")
def _pack(site: Site) -> None:
    site.attr("axis", 0, _axis(site, len(site.operands(0, site.want.shape[:3])[0].shape.dims or ()) + 1))


@_plans("Split")
def _split(site: Site) -> None:
    count, shape = site.attr("num_split", 1, 2, 3), ranked(site, 1)
    site.operand(0, value=_axis(site, len(site.dims(1, [size * count for size in shape]))))


@_plans("Unpack")
def _unpack(site: Site) -> None:
    shape = site.dims(0, ranked(site, 1))
    site.attr("num", shape[site.attr("axis", _axis(site, len(shape)))])


@_plans("Gather GatherV2")
def _gather(site: Site) -> None:
    shape = site.dims(0, ranked(site, 1))
    batch_rank = site.attr("batch_dims", 0, 0, site.random.randrange(len(shape))) or 0
    indices_shape = (*shape[:batch_rank], *site.instance.shape()[:2])
    axis = _axis(site, len(shape)) if site.type == "GatherV2" else 0
    site.operand(1, value=site.instance.rng.integers(0, shape[axis], indices_shape))
    if site.type == "GatherV2":
        site.operand(2, value=axis)


@_plans("OneHot")
def _one_hot(site: Site) -> None:
    site.operand(0, site.want.shape[:-1], dtype=site.random.choice([tf.int32, tf.int64]))
    site.operand(1, value=site.random.choice([*site.want.shape[-1:], 3, 10]))
    if site.random.random() < 0.5:
        site.operand(2, value=1)
        site.operand(3, value=0)
    _scalar(site, 2, 1, 2)
    _scalar(site, 3, 0, 1)
    site.attr("axis", -1, -1, 0, site.random.randint(0, len(site.dims(0))))


@_plans("MatrixBandPart MatrixDiagV3 MatrixDiagPartV3")
def _diagonals(site: Site) -> None:
    site.operand(0, ranked(site, 1 if site.type == "MatrixDiagV3" else 2))
    for position, arg in enumerate(site.schema.inputs[1:], 1):
        if arg.name == "padding_value":
            _scalar(site, position, 0)
            continue
        choices: list[int | list[int]] = [0, 0, 0, 0, 1, -1, 2, *([[-1, 1]] if arg.name == "k" else [])]
        if arg.name in ("num_rows", "num_cols"):
            choices = [-1, -1, -1, site.dims(0)[-1] + 2]
        site.operand(position, value=site.random.choice(choices))
