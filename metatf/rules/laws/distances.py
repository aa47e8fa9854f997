"""The law that gives the squared distances between all pairs of two sets by a matrix product, safely."""

from __future__ import annotations

from collections.abc import Iterator

import tensorflow as tf

from metatf.extend import Contraction, Convolution, Elementwise, Tensor, is_same
from metatf.meta import mt
from metatf.rewriting import Decline, Law, Match
from metatf.rules.definitions import example
from metatf.rules.laws.building import direction, index, scalar, sizes
from metatf.rules.laws.lowering import lowered
from metatf.rules.laws.notation import Axes, Factor, Product, labels_in
from metatf.rules.laws.reading import ARITHMETIC, PRODUCTS, opened, readings

_TRUSTED = 2.0**-29
"""float64 has 29 bits more than float32. So a distance that is at least this fraction of the squares that it
is the difference of has all the digits that float32 can hold."""


def _pairwise(a: Tensor, b: Tensor) -> Tensor:
    """`sum(square(a[..., :, None, :] - b[..., None, :, :]), -1)`, for two batches of one shape."""
    wide_a, wide_b = (mt.Cast(points, DstT=tf.float64) for points in (a, b))
    of_a, of_b = (mt.sum(mt.square(points), index((-1,))) for points in (wide_a, wide_b))
    squares = mt.addv2(mt.expanddims(of_a, index(-1)), mt.expanddims(of_b, index(-2)))
    twice_a, batch = mt.addv2(wide_a, wide_a), len(sizes(a)) - 2
    estimate = mt.sub(squares, Contraction.matmul(mt, twice_a, wide_b, (False, True), bool(batch)))
    # A comparison with nan is false, so the pairs with an infinite coordinate are computed as written too.
    # Grappler would turn `not (a > b)` into `a <= b`.
    is_trusted = mt.greater(estimate, mt.mul(squares, scalar(_TRUSTED, tf.float64)))
    close_pairs = mt.Where(mt.equal(is_trusted, False))
    left, right = (
        mt.gathernd(points, mt.gatherv2(close_pairs, index((*range(batch), batch + side)), index(1)))
        for side, points in enumerate((a, b))
    )
    exact = mt.sum(mt.squareddifference(left, right), index((-1,)))
    return mt.tensorscatterupdate(mt.Cast(estimate, DstT=tf.float32), close_pairs, exact)


def _one_side(product: Product, operand: Tensor) -> Product:
    """An operand of the difference that a product squares, without the ops that only broadcast it."""
    side = product.with_operand(0, operand)
    side.factors, side.scale = side.factors[:1], 1
    side.output, side.averaged = tuple((label,) for label in product.factors[0].labels), ()
    side = opened(side)
    if side.sizes.keys() != product.sizes.keys():  # a reshape has split a label
        raise Decline("a reshape of the points splits an axis")
    return side


def _as_points(side: Product, axes: Axes) -> Tensor:
    if not side.used_labels() >= {*labels_in(axes)}:
        raise Decline("one set of points is only broadcast along an axis that it needs")
    return lowered(Product(side.dtype, side.factors, axes, side.sizes, side.scale))


def _by_a_matrix_product(product: Product) -> Tensor:
    op, output = product.factors[0].tensor.op, labels_in(product.output)
    left, right = (_one_side(product, operand) for operand in op.flat)
    own, others = left.used_labels(), right.used_labels()
    rows = tuple(label for label in output if label in own - others)
    columns = tuple(label for label in output if label in others - own)
    batch = tuple((label,) for label in output if label in own & others)
    inner = tuple(label for label in product.factors[0].labels if label not in output)
    if not (rows and columns and inner) or product.averaged or product.broadcast_labels() & {*rows, *columns}:
        raise Decline("the sum is not over the coordinates of all pairs from two sets")
    a, b = _as_points(left, (*batch, rows, inner)), _as_points(right, (*batch, columns, inner))
    if op.type != "Sub":
        b = mt.neg(b)
    if sizes(a)[:-2] != sizes(b)[:-2]:  # either open batch size may be 1
        a, b = (mt.addv2(points, _zeros_for_batch(other)) for points, other in ((a, b), (b, a)))
    result = Factor(_pairwise(a, b), (*batch, rows, columns))
    return lowered(Product(product.dtype, [result], product.output, product.sizes, product.scale))


def _zeros_for_batch(points: Tensor) -> Tensor:
    return mt.zeroslike(mt.sum(points, index((-2, -1)), keep_dims=True))


@direction(
    ARITHMETIC - Convolution.types - Elementwise.types,
    example(lambda a, b: tf.reduce_sum(tf.square(a[:, None] - b), -1), (2, 3), (4, 3)),
    example(lambda a: tf.reduce_mean(tf.square(a[:, :, None] - a[:, None]), -1), (None, 2, 3)),
    looks_into=PRODUCTS,
)
def _widened(m: Match) -> Iterator[Tensor]:
    for product in readings(m.root) if m.root.dtype == tf.float32 else ():
        if len(product.factors) == 2:
            first, second = product.factors
            is_square = is_same(first.tensor, second.tensor) and first.axes == second.axes
            if is_square and first.tensor.op.type in ("Sub", "Add", "AddV2"):
                yield _by_a_matrix_product(product)
                return


distances = Law.from_rules(_widened, name="distances")
"""`sum(square(a[:, None] - b), -1)` = `|a|² + |b|² - 2 a @ bᵀ`. The right side cancels where two points are
close. So it is computed in float64, and the pairs that are too close even for that as written."""
