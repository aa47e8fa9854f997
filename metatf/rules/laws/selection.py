"""The laws that move a slice or a gather through the ops before it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from metatf.meta import mt
from metatf.meta.facts import fill_of, value_of
from metatf.meta.terms.core import Tensor
from metatf.ops import traits
from metatf.rewriting import Match
from metatf.rules.laws.building import (
    Unbuildable,
    applied,
    axes_in,
    fixed,
    guessed_count,
    index,
    integers,
    joined,
    scalar,
    sizes,
)
from metatf.rules.laws.elementwise import ELEMENTWISE, TOTAL
from metatf.rules.laws.lowering import lowered
from metatf.rules.laws.notation import DTYPES, Factor, Product, labels_in
from metatf.rules.laws.picks import GATHERS, SELECTIONS, Pick, picked, selection_of
from metatf.rules.laws.reading import ARITHMETIC, LAYOUT, PRODUCTS, opened, readings, shallow
from metatf.rules.laws.two_way import Direction, example, law

_REDUCTIONS = frozenset(["All", "Any", "ArgMax", "ArgMin", "Max", "Mean", "Min", "Prod", "Sum"])
_ALONG_ONE_AXIS = frozenset(["Cumprod", "Cumsum", "LogSoftmax", "Softmax"])
_CROSSED = ELEMENTWISE | PRODUCTS | _REDUCTIONS | _ALONG_ONE_AXIS | {"ConcatV2", "OneHot"}


def with_pick(product: Product, label: int, pick: Pick) -> Product:
    """The product in which only some positions of a label are left, in every factor that has it."""
    result = product.copy()
    if label not in product.used_labels() or label in product.averaged:
        raise Unbuildable
    for position, (tensor, axes) in enumerate(product.factors):
        for at, axis in enumerate(axes):
            if axis == (label,):
                tensor = picked(tensor, at, pick)
                result.sizes[label] = sizes(tensor)[at]
            elif label in axis:
                raise Unbuildable
        result.factors[position] = Factor(tensor, axes)
    return result


def _through_product(source: Tensor, axis: int, pick: Pick) -> Tensor:
    product = opened(Product.of(source)) if source.op.type in LAYOUT else shallow(source)
    if len(product.output[axis]) != 1 or any(len(it) > 1 for factor in product.factors for it in factor.axes):
        product = shallow(source)  # the reshapes around a matrix product cancel once it is opened
    if len(product.output[axis]) != 1 or any(factor.tensor.op is source.op for factor in product.factors):
        raise Unbuildable
    (label,) = product.output[axis]
    if label in product.used_labels():
        return lowered(with_pick(product, label, pick))
    if not isinstance(pick, slice):
        raise Unbuildable  # with no gather left, an index out of range would pass
    product.sizes[label] = len(range(fixed(product.sizes[label]))[pick])
    return lowered(product)


def _through_elementwise(source: Tensor, axis: int, pick: Pick) -> Tensor:
    shape, operands = sizes(source), []
    if source.op.node_def.attr.get("data_format", "NHWC") != "NHWC":
        raise Unbuildable
    for operand in source.op.flat:
        own = axis - len(shape) + len(sizes(operand))
        if own >= 0 and sizes(operand)[own] == shape[axis]:
            operand = picked(operand, own, pick)
        elif own >= 0 and sizes(operand)[own] != 1:
            raise Unbuildable
        operands.append(operand)
    if all(new is old for new, old in zip(operands, source.op.flat, strict=True)):
        raise Unbuildable
    return applied(source.op, operands)


def _through_concat(source: Tensor, axis: int, pick: Pick) -> Tensor:
    *parts, joint = source.op.flat
    if axes_in(joint, len(sizes(source))) != [axis]:
        return applied(source.op, [*(picked(part, axis, pick) for part in parts), joint])
    if not isinstance(pick, slice) or pick.step not in (None, 1):
        raise Unbuildable
    wanted, start, kept = range(fixed(sizes(source)[axis]))[pick], 0, []
    for part in parts:
        size = fixed(sizes(part)[axis])
        low, high = max(wanted.start - start, 0), min(wanted.stop - start, size)
        if low < high:
            kept.append(picked(part, axis, slice(low, high)))
        start += size
    return joined(kept, axis)


def _first_operands_axis(source: Tensor, axis: int) -> int:
    """The axis of an op's first operand whose positions give those of an axis of its result, one by one."""
    op, rank = source.op, len(sizes(source.op.flat[0]))
    axes: list[int | None] = list(range(rank))
    if op.type == "OneHot":
        axes.insert(op.node_def.attr["axis"] % (rank + 1), None)
    else:
        mixed = axes_in(op.flat[1], rank) if len(op.flat) > 1 else [rank - 1]
        axes = [None if own in mixed else own for own in axes]
        if len(sizes(source)) < rank:
            axes = [own for own in axes if own is not None]
    if (own := axes[axis]) is None:
        raise Unbuildable
    return own


def _pushed(source: Tensor, axis: int, pick: Pick) -> Tensor:
    """What a pick keeps of an op's result, computed from what it keeps of the operands."""
    op = source.op
    if op.type in ELEMENTWISE:
        return _through_elementwise(source, axis, pick)
    if op.type == "ConcatV2":
        return _through_concat(source, axis, pick)
    if op.type in PRODUCTS - _REDUCTIONS:
        return _through_product(source, axis, pick)
    return applied(op, [picked(op.flat[0], _first_operands_axis(source, axis), pick), *op.flat[1:]])


def _inwards(m: Match) -> Iterator[Tensor]:
    source = m.root.op.flat[0]
    if source.op.type in _CROSSED and sizes(m.root) is not None:
        selection = selection_of(m.root.op)
        for axis, pick in selection.picks.items():
            with contextlib.suppress(Unbuildable):
                yield selection.finish(_pushed(source, axis, pick), axis)


def _outwards(m: Match) -> Iterator[Tensor]:
    """It pays where a gather repeats the rows of a small table, or where the whole is needed anyway."""
    op = m.root.op
    if op.type in TOTAL:
        inner = op.flat[0].op
        if inner.type in SELECTIONS and selection_of(inner).picks:
            yield applied(inner, [applied(op, inner.flat[:1]), *inner.flat[1:]])
        return
    product = shallow(m.root)
    for position, (tensor, axes) in enumerate(product.factors):
        if tensor.op.type in GATHERS:
            with contextlib.suppress(Unbuildable):
                yield _gathered_last(product, position, tensor, axes)


def _gathered_last(
    product: Product, position: int, gather: Tensor, axes: tuple[tuple[int, ...], ...]
) -> Tensor:
    table, indices = gather.op.flat[:2]
    (start,) = selection_of(gather.op).picks
    end = start + len(sizes(indices))
    own = axes[start:end]
    elsewhere = [label for factor in product.factors for label in factor.labels]
    if (
        not own
        or not all(own)
        or own[0] not in product.output
        or any(elsewhere.count(it) > 1 for it in labels_in(own))
    ):
        raise Unbuildable
    at = product.output.index(own[0])
    if product.output[at : at + len(own)] != own:
        raise Unbuildable
    whole = product.copy()
    rows = whole.new_axis(sizes(table)[start])
    whole.factors[position] = Factor(table, (*axes[:start], rows, *axes[end:]))
    whole.output = (*product.output[:at], rows, *product.output[at + len(own) :])
    return mt.gatherv2(lowered(whole), indices, index(at))


select = law(
    "select",
    Direction(
        _inwards,
        SELECTIONS,
        _CROSSED,
        [
            example(lambda a, b: (a @ b)[:, -1], (2, None, 3), (3, 4)),
            example(lambda a, b: tf.gather(a + b, [[2, 0], [0, 0]], axis=1), (2, 3), (2, 1)),
            example(lambda a: tf.nn.softmax(a)[None, ::-2, 1:], (5, 3)),
            example(lambda a, b: tf.concat([a, b], 0)[1:3], (2, 3), (4, 3)),
        ],
    ),
    Direction(
        _outwards,
        TOTAL | (ARITHMETIC - traits.BROADCASTING),
        SELECTIONS,
        [
            example(lambda a: tf.tanh(a[1:]), (3, 2)),
            example(lambda a, b: tf.gather(a, [1, 1, 0]) @ b, (2, 3), (3, 4)),
        ],
    ),
)
"""`f(a, b)[i]` = `f(a[i], b[i])`, for a slice or a gather, along any axis that `f` does not mix."""


def _looked_up(product: Product, position: int) -> Tensor:
    """A product with a one-hot factor, whose hot axis is summed with one other factor, as a gather."""
    one_hot, axes = product.factors[position]
    indices, depth, on, off = one_hot.op.flat
    at = one_hot.op.node_def.attr["axis"] % len(axes)
    hot, others = axes[at], axes[:at] + axes[at + 1 :]
    result = product.copy()
    del result.factors[position]
    tables = [place for place, factor in enumerate(result.factors) if {*hot} & {*factor.labels}]
    is_plain = fill_of(on) == 1 and fill_of(off) == 0 and indices.dtype in (tf.int32, tf.int64)
    if (
        not is_plain
        or len(tables) != 1
        or {*hot} & {*labels_in((*product.output, *others, product.averaged))}
    ):
        raise Unbuildable
    table, table_axes = result.factors[tables[0]]
    if hot not in table_axes or labels_in(table_axes).count(hot[0]) > 1:
        raise Unbuildable
    axis, batch = table_axes.index(hot), 0
    if {*labels_in(others)} & {*labels_in(table_axes)}:
        batch = len(others)
        if table_axes[:batch] != others or axis < batch:
            raise Unbuildable
    (count,), known = integers(depth), value_of(indices)
    if known is None or known.min() < 0 or known.max() >= count:
        # An index out of range is hot nowhere, so its row is 0.
        inside = mt.minimum(mt.maximum(indices, scalar(0, indices.dtype)), scalar(count - 1, indices.dtype))
        result.factors.append(Factor(mt.Cast(mt.equal(inside, indices), DstT=product.dtype), others))
        indices = inside
    rows = mt.gatherv2(table, indices, index(axis), batch_dims=batch)
    result.factors[tables[0]] = Factor(rows, (*table_axes[:axis], *others[batch:], *table_axes[axis + 1 :]))
    return lowered(result)


def _scattered(product: Product, position: int) -> Tensor:
    """A product with a one-hot matrix, whose hot axis stays and whose rows are summed, as a segment sum."""
    one_hot, axes = product.factors[position]
    indices, depth, on, off = one_hot.op.flat
    rows, hot = axes[::-1] if len(axes) == 2 and one_hot.op.node_def.attr["axis"] == 0 else (axes + ((),))[:2]
    rest = product.copy()
    del rest.factors[position]
    is_plain = fill_of(on) == 1 and fill_of(off) == 0 and indices.dtype in (tf.int32, tf.int64)
    if not is_plain or len(axes) != 2 or hot not in product.output or len(hot) != 1 or product.averaged:
        raise Unbuildable
    if hot[0] in rest.used_labels() or rows == hot or {*rows} & {*labels_in(product.output)}:
        raise Unbuildable
    kept = tuple(axis for axis in product.output if axis != hot)
    rest.output = (rows, *kept)
    # A segment sum skips a negative index, but refuses one that is too large.
    (count,) = integers(depth)
    inside = mt.selectv2(mt.less(indices, scalar(count, indices.dtype)), indices, scalar(-1, indices.dtype))
    sums = Factor(mt.unsortedsegmentsum(lowered(rest), inside, depth), (hot, *kept))
    return lowered(Product(product.dtype, [sums], product.output, product.sizes))


def _without_one_hot(m: Match) -> Iterator[Tensor]:
    for product in readings(m.root):
        for position, factor in enumerate(product.factors):
            for way in (_looked_up, _scattered) if factor.tensor.op.type == "OneHot" else ():
                with contextlib.suppress(Unbuildable):
                    yield way(product, position)


def _with_one_hot(m: Match) -> Iterator[Tensor]:
    table, indices = m.root.op.flat[:2]
    known, shape = value_of(indices), sizes(table)
    if table.dtype in DTYPES and len(shape) == 2 and list(selection_of(m.root.op).picks) == [0]:
        count = fixed(shape[0])
        is_small = known is not None and guessed_count([count, known.size]) <= 2**16
        if is_small and known is not None and known.ndim == 1 and np.all((known >= 0) & (known < count)):
            yield mt.matmul(
                mt.onehot(indices, index(count), scalar(1, table.dtype), scalar(0, table.dtype)), table
            )


def _indices(a: tf.Tensor) -> tf.Tensor:
    return tf.cast(a * 3, tf.int32)


look_up = law(
    "look_up",
    Direction(
        _without_one_hot,
        ARITHMETIC,
        PRODUCTS | {"OneHot"},
        [
            example(lambda i, w: tf.one_hot(_indices(i), 3) @ w, (None,), (3, 2)),
            example(lambda i, w: tf.reduce_sum(tf.one_hot(_indices(i), 3) * w, -1), (5,), (5, 3)),
            example(lambda i, x: tf.transpose(tf.one_hot(_indices(i), 3)) @ x, (5,), (5, 2)),
        ],
    ),
    Direction(_with_one_hot, GATHERS, [], [example(lambda w: tf.gather(w, [2, 0, 2]), (3, 2))]),
)
"""`one_hot(i, n) @ w` = `gather(w, i)`, with zeros where `i` is out of range. The transposed product is a
segment sum."""

LAWS = [select, look_up]
