"""The laws that move a slice or a gather through the ops before it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from metatf.extend import Tensor
from metatf.meta import mt
from metatf.ops import traits
from metatf.rewriting import Decline, Law, Match
from metatf.rules.laws.axiswise import AXISWISE, free_axes
from metatf.rules.laws.building import (
    applied,
    axes_in,
    direction,
    example,
    fixed,
    guessed_count,
    index,
    joined,
    reshaped,
    sizes,
    with_units,
)
from metatf.rules.laws.elementwise import ELEMENTWISE, TOTAL
from metatf.rules.laws.indexing import (
    GATHERS,
    SELECTIONS,
    SLICES,
    PerExample,
    Pick,
    picked,
    selection_of,
    source_of,
)
from metatf.rules.laws.lowering import lowered, unstretched
from metatf.rules.laws.notation import Axes, Factor, Product, labels_in
from metatf.rules.laws.reading import ARITHMETIC, DIAGONAL_PARTS, LAYOUT, PRODUCTS, opened, shallow

_OF_ONE_SHAPE = frozenset(["OnesLike", "Select", "ZerosLike"])
"""Elementwise where all operands have the result's shape. `Select` may also choose whole rows."""
_CROSSED = ELEMENTWISE | _OF_ONE_SHAPE | PRODUCTS | AXISWISE | SELECTIONS | {"ConcatV2"}


def with_pick(product: Product, label: int, pick: Pick) -> Product:
    """The product in which only some positions of a label are left, in every factor that has it."""
    result = product.copy()
    if label not in product.used_labels() or label in {*product.averaged, *product.loose_labels()}:
        raise Decline
    for position, (tensor, axes) in enumerate(product.factors):
        if any(label in axis and len(axis) > 1 for axis in axes):
            axes = tuple((own,) for own in labels_in(axes))
            tensor = reshaped(tensor, list(map(product.size, axes)))
        for at, axis in enumerate(axes):
            if axis == (label,) and isinstance(pick, PerExample):
                tensor, axes = _picked_per_example(product, Factor(tensor, axes), at, pick)
                result.sizes[label] = sizes(pick.indices)[1]
            elif axis == (label,):
                tensor = picked(tensor, at, pick)
                result.sizes[label] = sizes(tensor)[at]
        result.factors[position] = Factor(tensor, axes)
    return result


def _picked_per_example(product: Product, factor: Factor, at: int, pick: PerExample) -> Factor:
    """A factor that is the same for all examples gains their axis."""
    (tensor, axes), examples = factor, product.output[0]
    if len(examples) > 1 or len({*factor.labels}) < len(factor.labels) or product.loose_labels():
        raise Decline
    if at and axes[0] == examples:
        return Factor(picked(tensor, at, pick), axes)
    if {*examples} & {*factor.labels}:
        raise Decline
    return Factor(mt.gatherv2(tensor, pick.indices, index(at)), (*axes[:at], examples, *axes[at:]))


def _through_product(source: Tensor, axis: int, pick: Pick) -> Tensor:
    product = opened(Product.of(source)) if source.op.type in LAYOUT else shallow(source)
    if len(product.output[axis]) != 1 or any(len(it) > 1 for factor in product.factors for it in factor.axes):
        product = shallow(source)  # the reshapes around a matrix product cancel once it is opened
    if len(product.output[axis]) != 1 or any(factor.tensor.op is source.op for factor in product.factors):
        raise Decline
    (label,) = product.output[axis]
    if label in product.used_labels():
        return lowered(with_pick(product, label, pick))
    if not isinstance(pick, slice):
        raise Decline  # with no gather left, an index out of range would pass
    product.sizes[label] = len(range(fixed(product.sizes[label]))[pick])
    return lowered(product)


def _through_elementwise(source: Tensor, axis: int, pick: Pick) -> Tensor:
    shape, operands = sizes(source), []
    if source.op.node_def.attr.get("data_format", "NHWC") != "NHWC":
        raise Decline
    for operand in source.op.flat:
        own = axis - len(shape) + len(sizes(operand))
        if own >= 0 and sizes(operand)[own] == shape[axis]:
            if isinstance(pick, PerExample) and (own != axis or sizes(operand)[0] != shape[0]):
                spread = Product.of(source)
                own_axes = spread.operand_axes(sizes(operand), shape, spread.output)
                spread.factors = [Factor(operand, own_axes)]
                if len(spread.output[axis]) != 1 or operand.dtype != source.dtype:
                    raise Decline
                operand = unstretched(with_pick(spread, spread.output[axis][0], pick))
            else:
                operand = picked(operand, own, pick)
        elif own >= 0 and sizes(operand)[own] != 1:
            raise Decline
        operands.append(operand)
    if all(new is old for new, old in zip(operands, source.op.flat, strict=True)):
        raise Decline
    if source.op.type == "BiasAdd" and len(sizes(operands[1])) > 1:
        return mt.addv2(*operands)
    return applied(source.op, operands)


def _through_concat(source: Tensor, axis: int, pick: Pick) -> Tensor:
    *parts, joint = source.op.flat
    (joined_axis,) = axes_in(joint, len(sizes(source)))
    if joined_axis != axis and (joined_axis or not isinstance(pick, PerExample)):
        return applied(source.op, [*(picked(part, axis, pick) for part in parts), joint])
    if not isinstance(pick, slice) or pick.step not in (None, 1):
        raise Decline
    wanted, start, kept = range(fixed(sizes(source)[axis]))[pick], 0, []
    for part in parts:
        size = fixed(sizes(part)[axis])
        low, high = max(wanted.start - start, 0), min(wanted.stop - start, size)
        if low < high:
            kept.append(picked(part, axis, slice(low, high)))
        start += size
    return joined(kept, axis)


def _through_selection(source: Tensor, axis: int, pick: Pick) -> Tensor:
    """Picks of two axes change places, and two ranges of one axis are one range."""
    inner, table = selection_of(source), source_of(source)
    if inner.added or inner.indices is not None or isinstance(pick, PerExample):
        raise Decline
    own = [at for at in range(len(sizes(table))) if at not in inner.dropped][axis]
    first = inner.picks.get(own, slice(None))
    if own in inner.picks:
        if not (isinstance(first, slice) and isinstance(pick, slice)):
            raise Decline  # an index that is left out would no longer be checked
        both = range(fixed(sizes(table)[own]))[first][pick]
        pick = slice(both.start, both.stop if both.stop >= 0 else None, both.step)
    elif any(isinstance(other, PerExample) for other in inner.picks.values()):
        raise Decline
    return inner.finish(picked(table, own, pick), own)


def _pushed(source: Tensor, axis: int, pick: Pick) -> Tensor:
    """What a pick keeps of an op's result, computed from what it keeps of the operands."""
    op = source.op
    if op.type in _OF_ONE_SHAPE and any(sizes(operand) != sizes(source) for operand in op.flat):
        raise Decline
    if op.type in ELEMENTWISE | _OF_ONE_SHAPE:
        return _through_elementwise(source, axis, pick)
    if op.type == "ConcatV2":
        return _through_concat(source, axis, pick)
    if op.type in SELECTIONS and selection_of(source).picks:
        return _through_selection(source, axis, pick)
    if op.type == "Conv2D" and axis == op.node_def.attr["data_format"].index("C"):
        image, kernel = op.flat
        if not isinstance(pick, slice) or sizes(image)[axis] != sizes(kernel)[2]:  # groups would shift
            raise Decline
        return applied(op, [image, picked(kernel, 3, pick)])
    if op.type not in AXISWISE or (op.type == "Conv2D" and axis):
        return _through_product(source, axis, pick)
    free = free_axes(source)
    if axis not in free or (isinstance(pick, PerExample) and free.get(0) != 0):
        raise Decline
    return applied(op, [picked(op.flat[0], free[axis], pick), *op.flat[1:]])


@direction(
    SELECTIONS,
    example(lambda a, b: (a @ b)[:, -1], (2, None, 3), (3, 4)),
    example(lambda a, b: tf.gather(a + b, [[2, 0], [0, 0]], axis=1), (2, 3), (2, 1)),
    example(lambda a: tf.nn.softmax(a)[None, ::-2, 1:], (5, 3)),
    example(lambda a: tf.compat.v1.where(a > 0, a, tf.zeros_like(a))[1:], (None, 3)),
    example(lambda a, b: tf.concat([a, b], 0)[1:3], (2, 3), (4, 3)),
    example(lambda a, b: tf.split(a @ b, 2, 1)[1], (2, 3), (3, 4)),
    example(lambda a, b: tf.gather(a @ b, [2, 0], batch_dims=1), (2, 3, 4), (4, 2)),
    looks_into=_CROSSED,
)
def _inwards(m: Match) -> Iterator[Tensor]:
    source = source_of(m.root)
    if source.op.type in _CROSSED and guessed_count(sizes(m.root)):
        selection = selection_of(m.root)
        for axis, pick in selection.picks.items():
            with contextlib.suppress(Decline):
                yield selection.finish(_pushed(source, axis, pick), axis)


@direction(
    TOTAL | (ARITHMETIC - traits.BROADCASTING),
    example(lambda a: tf.tanh(a[1:]), (3, 2)),
    example(lambda a, b: tf.gather(a, [1, 1, 0]) @ b, (2, 3), (3, 4)),
    looks_into=GATHERS | SLICES,
)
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
            with contextlib.suppress(Decline):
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
        raise Decline
    at = product.output.index(own[0])
    if product.output[at : at + len(own)] != own:
        raise Decline
    whole = product.copy()
    rows = whole.new_axis(sizes(table)[start])
    whole.factors[position] = Factor(table, (*axes[:start], rows, *axes[end:]))
    whole.output = (*product.output[:at], rows, *product.output[at + len(own) :])
    return mt.gatherv2(lowered(whole), indices, index(at))


select = Law.from_rules(_inwards, _outwards, name="select")
"""`f(a, b)[i]` = `f(a[i], b[i])`, for a slice or a gather, along any axis that `f` does not mix."""


@direction(["GatherNd"], example(lambda a: tf.gather_nd(a, [[0, 2], [1, 1]]), (2, 3, 2)))
def _axis_by_axis(m: Match) -> Iterator[Tensor]:
    table, indices = m.root.op.flat
    *points, depth = sizes(indices)
    if len(points) == 1 and m.root.op.node_def.attr.get("bad_indices_policy") in (None, "", "DEFAULT"):
        for axis in range(fixed(depth)):
            column = with_units(picked(indices, 1, slice(axis, axis + 1)), [1], [])
            table = mt.gatherv2(table, column, index(min(axis, 1)), batch_dims=min(axis, 1))
        yield table


gather_points = Law.from_rules(_axis_by_axis, name="gather_points")
"""`gather_nd(a, stack([i, j], 1))` = `gather(gather(a, i), j, batch_dims=1)`, which `select` can move."""


@direction(
    DIAGONAL_PARTS,
    example(lambda a, b: tf.linalg.diag_part(tf.maximum(a, b)), (2, 3, 3), (3, 1)),
    looks_into=ELEMENTWISE,
)
def _diagonal_first(m: Match) -> Iterator[Tensor]:
    source = m.root.op.flat[0]
    if source.op.type in ELEMENTWISE and source.op.node_def.attr.get("data_format", "NHWC") == "NHWC":
        diagonal = opened(Product.of(m.root))
        if len(diagonal.factors) != 1 or diagonal.factors[0].tensor.op is not source.op:
            return
        operands = []
        for operand in source.op.flat:
            part = diagonal.copy()
            part.factors = [
                Factor(operand, part.operand_axes(sizes(operand), sizes(source), diagonal.factors[0].axes))
            ]
            operands.append(unstretched(part) if sizes(operand) else operand)
        yield mt.addv2(*operands) if source.op.type == "BiasAdd" else applied(source.op, operands)


diagonal = Law.from_rules(_diagonal_first, name="diagonal")
"""`diag_part(f(a, b))` = `f(diag_part(a), diag_part(b))`, for an elementwise `f`."""
