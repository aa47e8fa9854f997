"""The laws that move a slice or a gather through the ops before it, and the greedy rule that does so."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import tensorflow as tf

from metatf.extend import (
    Contraction,
    DiagonalPart,
    Elementwise,
    Family,
    Gather,
    Indexing,
    Op,
    Reshape,
    Size,
    Slice,
    Tensor,
    family_of,
    identity_of,
    sizes_of,
)
from metatf.guards import is_float
from metatf.meta import mt
from metatf.rewriting import Decline, Law, Match, rule
from metatf.rules.definitions import applied, example
from metatf.rules.laws.building import (
    direction,
    fixed,
    index,
    joined,
    known,
    operand_axes,
    reshaped,
    sizes,
    swapped,
    with_units,
)
from metatf.rules.laws.elementwise import ELEMENTWISE
from metatf.rules.laws.indexing import PerExample, Pick, may_keep_nothing, picked, selection_of
from metatf.rules.laws.lowering import lowered, lowered_unbroadcast
from metatf.rules.laws.notation import Factor, Product, labels_in
from metatf.rules.laws.reading import ARITHMETIC, LAYOUT, PRODUCTS, opened, shallow
from metatf.rules.shapes import axis_before_reshape, shape_tensor

MAPPED = Family.types - Family.where(axis_map=Family.axis_map)
"""The ops whose family says which axes of the operands run along an axis of the result."""
_CROSSED = MAPPED | PRODUCTS | Indexing.types
_TOTAL = Elementwise.where(is_total=True)
_SINGLE = Slice.types | Gather.types
"""The selections that have one result."""


def with_pick(product: Product, label: int, pick: Pick) -> Product:
    """The product in which only some positions of a label are left, in every factor that has it."""
    result = product.copy()
    if label not in product.used_labels() or label in {*product.averaged, *product.broadcast_labels()}:
        raise Decline("the picked axis is in no factor, or is averaged, or may be broadcast")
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
    if len(examples) > 1 or len({*factor.labels}) < len(factor.labels) or product.broadcast_labels():
        raise Decline("the examples' axis is merged, on a diagonal, or may be broadcast")
    if at and axes[0] == examples:
        return Factor(picked(tensor, at, pick), axes)
    if {*examples} & {*factor.labels}:
        raise Decline("a factor has the examples, but not on its first axis")
    return Factor(mt.gatherv2(tensor, pick.indices, index(at)), (*axes[:at], examples, *axes[at:]))


def _through_product(source: Tensor, axis: int, pick: Pick) -> Tensor:
    """The pick of a product in index notation: each factor that has the axis's label is picked."""
    product = opened(Product.of(source)) if source.op.type in LAYOUT else shallow(source)
    if len(product.output[axis]) != 1 or any(len(it) > 1 for factor in product.factors for it in factor.axes):
        product = shallow(source)  # the reshapes around a matrix product cancel once it is opened
    if len(product.output[axis]) != 1 or any(factor.tensor.op is source.op for factor in product.factors):
        raise Decline("the op is no product in which the picked axis has a label of its own")
    (label,) = product.output[axis]
    if label in product.used_labels():
        return lowered(with_pick(product, label, pick))
    if not isinstance(pick, slice):
        raise Decline("with no gather left, an index out of range would pass")
    product.sizes[label] = len(range(fixed(product.sizes[label]))[pick])
    return lowered(product)


def _elementwise_over(op: Op, operands: list[Tensor]) -> Tensor:
    """An elementwise op over operands of other ranks, which a `BiasAdd` would not take."""
    return mt.addv2(*operands) if op.type == "BiasAdd" else applied(op, operands)


def _per_example_through_elementwise(source: Tensor, axis: int, pick: PerExample) -> Tensor:
    """An operand that is the same for all examples gains their axis."""
    whole = Product.of(source)

    def part_of(operand: Tensor, own: int) -> Tensor:
        if len(whole.output[axis]) != 1 or operand.dtype != source.dtype:
            raise Decline("the picked axis has the size 1, or the op changes the dtype")
        return lowered_unbroadcast(with_pick(whole.with_operand(0, operand), whole.output[axis][0], pick))

    return _elementwise_over(source.op, _operands(source.op, known(operand_axes(source, axis)), part_of))


def _through_concat(source: Tensor, axis: int, pick: Pick) -> Tensor:
    """A range of the joined axis comes from the parts that it overlaps."""
    if not isinstance(pick, slice) or pick.step not in (None, 1):
        raise Decline("only a range without a step is split among the parts")
    wanted, start, kept = range(fixed(sizes(source)[axis]))[pick], 0, []
    for part in source.op.flat[:-1]:
        size = fixed(sizes(part)[axis])
        low, high = max(wanted.start - start, 0), min(wanted.stop - start, size)
        if low < high:
            kept.append(picked(part, axis, slice(low, high)))
        start += size
    return joined(kept, axis)


def _through_selection(source: Tensor, axis: int, pick: Pick) -> Tensor:
    """Picks of two axes change places, and two ranges of one axis are one range."""
    inner = selection_of(source)
    table = inner.source
    if inner.added or inner.indices is not None or isinstance(pick, PerExample):
        raise Decline("one selection adds axes, or picks for each example")
    own = [at for at in range(len(sizes(table))) if at not in inner.dropped][axis]
    first = inner.picks.get(own, slice(None))
    if own in inner.picks:
        if not (isinstance(first, slice) and isinstance(pick, slice)):
            raise Decline("an index that is left out would no longer be checked")
        both = range(fixed(sizes(table)[own]))[first][pick]
        pick = slice(both.start, both.stop if both.stop >= 0 else None, both.step)
    elif any(isinstance(other, PerExample) for other in inner.picks.values()):
        raise Decline("the inner selection picks for each example")
    return inner.finish(picked(table, own, pick), own)


def _axes_to_pick(source: Tensor, axis: int, pick: Pick) -> list[int | None] | None:
    """The axis to pick in each operand, so that the same op gives the pick of `source`; or `None`."""
    axes = operand_axes(source, axis)
    if isinstance(pick, PerExample):  # each picked operand must have the examples on its first axis
        pairs = zip(axes or (), operand_axes(source, 0) or itertools.repeat(None), strict=False)
        if any(own is not None and examples != 0 for own, examples in pairs):
            return None
    may_fail = Family.of(source.op.type).fails_on_empty and may_keep_nothing(pick, sizes(source)[axis])
    return None if may_fail else axes


def _pushed(source: Tensor, axis: int, pick: Pick) -> Tensor:
    """What a pick keeps of an op's result, computed from what it keeps of the operands."""
    op, family = source.op, family_of(source.op)
    if op.type in Contraction.types:
        with contextlib.suppress(Decline):  # index notation finds the fastest kernel for the new shapes
            return _through_product(source, axis, pick)
    if (axes := _axes_to_pick(source, axis, pick)) is not None:
        return applied(op, _operands(op, axes, lambda operand, own: picked(operand, own, pick)))
    if isinstance(pick, PerExample) and family.is_elementwise:
        return _per_example_through_elementwise(source, axis, pick)
    if op.type == "ConcatV2" and family.axis == axis:
        return _through_concat(source, axis, pick)
    if isinstance(family, Indexing) and selection_of(source).picks:
        return _through_selection(source, axis, pick)
    return _through_product(source, axis, pick)


def _operands(op: Op, axes: list[int | None], part_of: Callable[[Tensor, int], Tensor]) -> list[Tensor]:
    """The operands of `op`, each that has an entry in `axes` replaced by its part along that axis."""
    return [it if own is None else part_of(it, own) for it, own in zip(op.flat, axes, strict=True)]


@direction(
    Indexing.types,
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
    selection = selection_of(m.root)
    if selection.source.op.type in _CROSSED and 0 not in (sizes_of(m.root) or ()):
        for axis, pick in selection.picks.items():
            with contextlib.suppress(Decline):
                yield selection.finish(_pushed(selection.source, axis, pick), axis)


@direction(
    _TOTAL | (ARITHMETIC - {"Mul", "RealDiv"}),
    example(lambda a: tf.tanh(a[1:]), (3, 2)),
    example(lambda a, b: tf.gather(a, [1, 1, 0]) @ b, (2, 3), (3, 4)),
    looks_into=_SINGLE,
)
def _outwards(m: Match) -> Iterator[Tensor]:
    """Select last. That pays where a gather repeats the rows of a small table, or all are needed anyway."""
    op = m.root.op
    if op.type in _TOTAL:
        if op.flat[0].op.type in _SINGLE and selection_of(op.flat[0]).picks:
            yield swapped(op)
        return
    product = shallow(m.root)
    for position, (tensor, _) in enumerate(product.factors):
        if tensor.op.type in Gather.types and not family_of(tensor.op).batch_dims:
            with contextlib.suppress(Decline):
                yield _gathered_last(product, position)


def _gathered_last(product: Product, position: int) -> Tensor:
    """A product with a gathered factor, as a gather from the product with the whole table."""
    gather, axes = product.factors[position]
    table, indices = gather.op.flat[:2]
    start = known(family_of(gather.op).axis)
    end = start + len(sizes(indices))
    own = axes[start:end]
    labels = [label for factor in product.factors for label in factor.labels]
    is_private = all(labels.count(it) == 1 for it in labels_in(own))
    if not (own and all(own) and is_private and own[0] in product.output):
        raise Decline("another factor has the gathered axes, or they are summed")
    at = product.output.index(own[0])
    if product.output[at : at + len(own)] != own:
        raise Decline("the result has the gathered axes in another order")
    whole = product.copy()
    rows = whole.new_axis(sizes(table)[start])
    whole.factors[position] = Factor(table, (*axes[:start], rows, *axes[end:]))
    whole.output = (*product.output[:at], rows, *product.output[at + len(own) :])
    return mt.gatherv2(lowered(whole), indices, index(at))


select = Law.from_rules(_inwards, _outwards, name="select")
"""`f(a, b)[i]` = `f(a[i], b[i])`, for a slice or a gather, along any axis that `f` does not mix."""


class _Crossing(NamedTuple):
    """A tensor that a slice moves past: its picked axis, and those of its op's operands."""

    tensor: Tensor
    axis: int
    operand_axes: list[int | None]


def _kept_if_it_pays(pick: Pick, length: Size) -> int | None:
    """How many positions a pick keeps, if that is one, or a run of at most half. A slice is a copy."""
    if isinstance(pick, slice) and isinstance(length, int) and pick.step is None:
        kept = len(range(length)[pick])
        return kept if 0 < 2 * kept <= length else None
    return 1 if isinstance(pick, int) else None


def _region(m: Match, source: Tensor, axis: int, pick: Pick) -> list[_Crossing]:
    """The tensors of which only the pick is ever read, last first.

    A reshape may merge the picked axis with others, as in `[B * S, D]`. It has to stay the innermost of them.
    """
    region, length = [], sizes(source)[axis]
    reads: defaultdict[Hashable, list[int]] = defaultdict(list)
    pending = [(source, axis)]
    for tensor, at in pending:
        op, wanted = tensor.op, reads[identity_of(tensor)]
        wanted.append(at)
        uses = sum(len(m.users(output)) for output in op.outputs)
        if len(wanted) < uses or len({*wanted}) > 1 or not m.is_pure(op) or op.control_inputs:
            continue
        if op.type in Reshape.types:
            own = axis_before_reshape(sizes_of(op.flat[0]) or (), sizes(tensor), at, length)
            axes = None if own is None else [own, None][: len(op.flat)]
        else:
            axes = _axes_to_pick(tensor, at, pick)
        if axes is not None:
            region.append(_Crossing(tensor, at, axes))
            pending += [(operand, own) for operand, own in zip(op.flat, axes, strict=True) if own is not None]
    return region


def _through_region(m: Match, region: list[_Crossing], pick: Pick, length: Size, kept: int) -> Tensor:
    """The pick of a region's result, computed from picks of its inputs. It keeps `kept` of `length`."""
    parts: dict[Hashable, Tensor] = {}

    def with_axis_as(part: Tensor, whole: Tensor, axis: int, *inner: Size) -> Tensor:
        """`part` in the shape of `whole`, with `inner` in place of the `length` that is in `axis`."""
        shape = sizes(whole)
        wanted = (*shape[:axis], shape[axis] // length * inner[0], *inner[1:], *shape[axis + 1 :])
        return mt.reshape(part, known(shape_tensor(m, wanted, part)))

    def part_of(tensor: Tensor, axis: int) -> Tensor:
        key = identity_of(tensor), axis
        if key not in parts and sizes(tensor)[axis] == length:
            parts[key] = picked(tensor, axis, pick)
        elif key not in parts:
            unmerged = with_axis_as(tensor, tensor, axis, 1, length)
            parts[key] = with_axis_as(picked(unmerged, axis + 1, pick), tensor, axis, kept)
        return parts[key]

    for tensor, axis, axes in reversed(region):
        operands = _operands(tensor.op, axes, part_of)
        is_reshape = tensor.op.type in Reshape.types
        new = with_axis_as(operands[0], tensor, axis, kept) if is_reshape else applied(tensor.op, operands)
        parts[identity_of(tensor), axis] = new
    return new


@rule(
    _SINGLE,
    when=is_float,
    examples=[example(lambda t: tf.tanh(t - tf.reduce_mean(t, 2, keepdims=True))[:, 0], (2, 5, 3))],
    same_gradient=True,
)
def slice_earlier(m: Match) -> Tensor | None:
    """`f(x)[:, 0]` → `f(x[:, 0])`, as far back as nothing else needs the other rows. A classifier reads one
    token of its last layer, which then needs the rest only for attention's keys and values.

    It is `select` where that pays. A layer norm or a residual sum reads one tensor by several paths, so no
    single op can be passed alone. The slice therefore crosses the whole region that only it needs.
    """
    selection = selection_of(m.root)
    source, shape = selection.source, sizes(selection.source)
    if m.is_shared(source) or selection.added:
        return None
    kept = {axis: _kept_if_it_pays(pick, shape[axis]) for axis, pick in selection.picks.items()}
    regions = {axis: _region(m, source, axis, selection.picks[axis]) for axis in kept if kept[axis]}
    axis = max(regions, key=lambda axis: len(regions[axis]), default=None)
    if axis is None or all(it.tensor.op.type in Reshape.types for it in regions[axis]):
        return None
    moved = _through_region(m, regions[axis], selection.picks[axis], shape[axis], known(kept[axis]))
    return selection.finish(moved, axis)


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
    DiagonalPart.types,
    example(lambda a, b: tf.linalg.diag_part(tf.maximum(a, b)), (2, 3, 3), (3, 1)),
    looks_into=ELEMENTWISE,
)
def _diagonal_first(m: Match) -> Tensor | None:
    op, diagonal = m.root.op.flat[0].op, opened(Product.of(m.root))
    is_direct = len(diagonal.factors) == 1 and diagonal.factors[0].tensor.op is op
    if not (is_direct and op.type in ELEMENTWISE and family_of(op).is_elementwise):
        return None
    parts = [lowered_unbroadcast(diagonal.with_operand(0, it)) if sizes(it) else it for it in op.flat]
    return _elementwise_over(op, parts)


diagonal = Law.from_rules(_diagonal_first, name="diagonal")
"""`diag_part(f(a, b))` = `f(diag_part(a), diag_part(b))`, for an elementwise `f`."""
