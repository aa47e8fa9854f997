"""The laws that move a slice or a gather through the ops before it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from metatf.meta import mt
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
    joined,
    reshaped,
    sizes,
)
from metatf.rules.laws.elementwise import ELEMENTWISE, TOTAL
from metatf.rules.laws.lowering import lowered
from metatf.rules.laws.notation import Axes, Factor, Product, labels_in
from metatf.rules.laws.picks import (
    GATHERS,
    SELECTIONS,
    SLICES,
    PerExample,
    Pick,
    picked,
    selection_of,
    source_of,
)
from metatf.rules.laws.reading import ARITHMETIC, LAYOUT, PRODUCTS, opened, shallow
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
        if any(label in axis and len(axis) > 1 for axis in axes):
            axes = tuple((own,) for own in labels_in(axes))
            tensor = reshaped(tensor, list(map(product.size, axes)))
        for at, axis in enumerate(axes):
            if axis == (label,):
                if isinstance(pick, PerExample) and axes[0] != product.output[0]:
                    raise Unbuildable
                tensor = picked(tensor, at, pick)
                result.sizes[label] = sizes(tensor)[at]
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
            if isinstance(pick, PerExample) and (own != axis or sizes(operand)[0] != shape[0]):
                raise Unbuildable
            operand = picked(operand, own, pick)
        elif own >= 0 and sizes(operand)[own] != 1:
            raise Unbuildable
        operands.append(operand)
    if all(new is old for new, old in zip(operands, source.op.flat, strict=True)):
        raise Unbuildable
    return applied(source.op, operands)


def _through_concat(source: Tensor, axis: int, pick: Pick) -> Tensor:
    *parts, joint = source.op.flat
    (joined_axis,) = axes_in(joint, len(sizes(source)))
    if joined_axis != axis and (joined_axis or not isinstance(pick, PerExample)):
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
    if isinstance(pick, PerExample) and _first_operands_axis(source, 0) != 0:
        raise Unbuildable
    return applied(op, [picked(op.flat[0], _first_operands_axis(source, axis), pick), *op.flat[1:]])


def _inwards(m: Match) -> Iterator[Tensor]:
    source = source_of(m.root)
    if source.op.type in _CROSSED and guessed_count(sizes(m.root)):
        selection = selection_of(m.root)
        for axis, pick in selection.picks.items():
            with contextlib.suppress(Unbuildable):
                yield selection.finish(_pushed(source, axis, pick), axis)


def _outwards(m: Match) -> Iterator[Tensor]:
    """It pays where a gather repeats the rows of a small table, or where the whole is needed anyway."""
    op = m.root.op
    if op.type in TOTAL:
        inner = op.flat[0].op
        if inner.type in GATHERS | SLICES and selection_of(op.flat[0]).picks:
            yield applied(inner, [applied(op, inner.flat[:1]), *inner.flat[1:]])
        return
    product = shallow(m.root)
    for position, (tensor, axes) in enumerate(product.factors):
        if tensor.op.type in GATHERS and not tensor.op.node_def.attr.get("batch_dims"):
            with contextlib.suppress(Unbuildable):
                yield _gathered_last(product, position, tensor, axes)


def _gathered_last(product: Product, position: int, gather: Tensor, axes: Axes) -> Tensor:
    table, indices = gather.op.flat[:2]
    (start,) = selection_of(gather).picks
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
            example(lambda a, b: tf.split(a @ b, 2, 1)[1], (2, 3), (3, 4)),
            example(lambda a, b: tf.gather(a @ b, [2, 0], batch_dims=1), (2, 3, 4), (4, 2)),
        ],
    ),
    Direction(
        _outwards,
        TOTAL | (ARITHMETIC - traits.BROADCASTING),
        GATHERS | SLICES,
        [
            example(lambda a: tf.tanh(a[1:]), (3, 2)),
            example(lambda a, b: tf.gather(a, [1, 1, 0]) @ b, (2, 3), (3, 4)),
        ],
    ),
)
"""`f(a, b)[i]` = `f(a[i], b[i])`, for a slice or a gather, along any axis that `f` does not mix."""

LAWS = [select]
