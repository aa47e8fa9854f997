"""The law that turns a product with a one-hot tensor into a gather or a segment sum."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from metatf.extend import Tensor, fill_of, value_of
from metatf.meta import mt
from metatf.rewriting import Decline, Law, Match
from metatf.rules.conditions import WIDE_FLOATS
from metatf.rules.definitions import example
from metatf.rules.laws.building import direction, fixed, index, known, scalar, sizes, with_units
from metatf.rules.laws.lowering import lowered
from metatf.rules.laws.notation import Axes, Axis, Factor, Product, labels_in
from metatf.rules.laws.reading import ARITHMETIC, PRODUCTS, readings


def _read(factor: Factor) -> tuple[Tensor, int, Axis, Axes]:
    """The indices of a one-hot factor of ones and zeros, its depth, its hot axis and its other axes."""
    op, axes = factor.tensor.op, factor.axes
    indices, depth, on, off = op.flat
    at = op.node_def.attr["axis"] % len(axes)
    hot, others = axes[at], axes[:at] + axes[at + 1 :]
    is_plain = fill_of(on) == 1 and fill_of(off) == 0 and indices.dtype in (tf.int32, tf.int64)
    if not is_plain or len(hot) != 1 or hot[0] in labels_in(others):
        raise Decline("the one-hot tensor is not one of ones and zeros, with a hot axis of its own")
    return indices, known(value_of(depth)).item(), hot, others


def _looked_up(product: Product, position: int) -> Tensor:
    """A product with a one-hot factor, whose hot axis is summed with one other factor, as a gather."""
    indices, count, hot, others = _read(product.factors[position])
    result = product.copy()
    del result.factors[position]
    tables = [place for place, factor in enumerate(result.factors) if hot[0] in factor.labels]
    if len(tables) != 1 or hot[0] in labels_in((*product.output, product.averaged)):
        raise Decline("the hot axis is not summed with exactly one other factor")
    table, table_axes = result.factors[tables[0]]
    if hot not in table_axes or labels_in(table_axes).count(hot[0]) > 1:
        raise Decline("the table merges the hot axis with another, or has it twice")
    axis, batch = table_axes.index(hot), 0
    if {*labels_in(others)} & {*labels_in(table_axes)}:
        batch = len(others)
        if table_axes[:batch] != others or axis < batch or product.broadcast_labels():
            raise Decline("the table does not start with the axes that it shares with the indices")
    value = value_of(indices)
    if value is None or value.min() < 0 or value.max() >= count:
        # An index out of range is hot nowhere, so its row is 0.
        inside = mt.minimum(mt.maximum(indices, scalar(0, indices.dtype)), scalar(count - 1, indices.dtype))
        result.factors.append(Factor(mt.Cast(mt.equal(inside, indices), DstT=product.dtype), others))
        indices = inside
    rows = mt.gatherv2(table, indices, index(axis), batch_dims=batch)
    result.factors[tables[0]] = Factor(rows, (*table_axes[:axis], *others[batch:], *table_axes[axis + 1 :]))
    return lowered(result)


def _scattered(product: Product, position: int) -> Tensor:
    """A product with a one-hot matrix, whose hot axis stays and whose rows are summed, as a segment sum."""
    indices, count, hot, others = _read(product.factors[position])
    rest = product.copy()
    del rest.factors[position]
    if len(others) != 1 or hot not in product.output or hot[0] in rest.used_labels() or product.averaged:
        raise Decline("the one-hot factor is not a matrix whose columns only the result has")
    if {*others[0]} & {*labels_in(product.output)}:
        raise Decline("the rows of the one-hot matrix are not summed")
    kept = tuple(axis for axis in product.output if axis != hot)
    rest.output = (*others, *kept)
    # A segment sum skips a negative index, but refuses one that is too large.
    inside = mt.selectv2(mt.less(indices, scalar(count, indices.dtype)), indices, scalar(-1, indices.dtype))
    sums = Factor(mt.unsortedsegmentsum(lowered(rest), inside, index(count)), (hot, *kept))
    return lowered(Product(product.dtype, [sums], product.output, product.sizes))


@direction(
    ARITHMETIC,
    example(lambda i, w: tf.one_hot(_indices(i), 3) @ w, (None,), (3, 2)),
    example(lambda i, w: tf.reduce_sum(tf.one_hot(_indices(i), 3) * w, -1), (5,), (5, 3)),
    example(lambda i, x: tf.transpose(tf.one_hot(_indices(i), 3)) @ x, (5,), (5, 2)),
    looks_into=PRODUCTS | {"OneHot"},
)
def _without_one_hot(m: Match) -> Iterator[Tensor]:
    for product in readings(m.root):
        for position, factor in enumerate(product.factors):
            for way in (_looked_up, _scattered) if factor.tensor.op.type == "OneHot" else ():
                with contextlib.suppress(Decline):
                    yield way(product, position)


def _indices(a: tf.Tensor) -> tf.Tensor:
    return tf.cast(a * 3, tf.int32)


look_up = Law.from_rules(_without_one_hot, name="look_up")
"""`one_hot(i, n) @ w` = `gather(w, i)`, with zeros where `i` is out of range. The transposed product is a
segment sum. A gather never becomes a product, which would spread a `nan` from the rows that it leaves out."""


@direction(
    ["Cast"],
    example(lambda i: tf.cast(tf.equal(_indices(i)[:, None], tf.range(3)), tf.float32), (None,)),
    looks_into=["Equal"],
)
def _compared(m: Match) -> Iterator[Tensor]:
    comparison = m.root.op.flat[0].op
    if comparison.type != "Equal" or m.root.dtype not in WIDE_FLOATS or not sizes(m.root):
        return
    count = fixed(sizes(m.root)[-1])
    for indices, classes in comparison.flat, comparison.flat[::-1]:
        value = value_of(classes, count)
        is_column = indices.dtype in (tf.int32, tf.int64) and sizes(indices) == (*sizes(m.root)[:-1], 1)
        is_row = (
            value is not None and value.shape[-1:] == (count,) and value.ravel().tolist() == [*range(count)]
        )
        if is_column and is_row:
            flat = with_units(indices, [len(sizes(indices)) - 1], [])
            yield mt.onehot(flat, index(count), scalar(1, m.root.dtype), scalar(0, m.root.dtype))


one_hot = Law.from_rules(_compared, name="one_hot")
"""`cast(i[:, None] == range(n))` = `one_hot(i, n)`."""
