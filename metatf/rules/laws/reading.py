"""Reads TensorFlow's ops as index notation, by opening one factor of a product at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Sequence, Set

import numpy as np

from metatf.extend import (
    Contraction,
    Convolution,
    DiagonalMatrix,
    DiagonalPart,
    Reshape,
    Slice,
    Tensor,
    family_of,
    fill_of,
    value_of,
)
from metatf.meta import mt
from metatf.rewriting import Decline
from metatf.rules.laws.building import fixed, guessed_count, is_broadcast, known, sizes
from metatf.rules.laws.indexing import selection_of
from metatf.rules.laws.notation import Axes, Axis, Factor, Product, labels_in

Reader = Callable[[Product, Tensor, Axes], None]
"""Adds to a product the factors that a tensor with these axes is made of, or raises `Decline`."""

MOST_FACTORS = 8
_MOST_STEPS = 48
_LARGEST_DIAGONAL = 4096


def _add(product: Product, operand: Tensor, axes: Sequence[Axis]) -> None:
    product.factors.append(Factor(operand, tuple(axes)))


def _add_broadcast(product: Product, operand: Tensor, result: Tensor, axes: Axes) -> None:
    _add(product, operand, product.operand_axes(sizes(operand), sizes(result), axes))


def _first_operand(product: Product, tensor: Tensor, axes: Axes) -> None:
    _add_broadcast(product, tensor.op.flat[0], tensor, axes)


def _negation(product: Product, tensor: Tensor, axes: Axes) -> None:
    product.scale = -product.scale
    _add(product, tensor.op.flat[0], axes)


def _multiplication(product: Product, tensor: Tensor, axes: Axes) -> None:
    for operand in tensor.op.flat * (2 if tensor.op.type == "Square" else 1):
        _add_broadcast(product, operand, tensor, axes)


def _division(product: Product, tensor: Tensor, axes: Axes) -> None:
    numerator, divisor = tensor.op.flat
    _add_broadcast(product, numerator, tensor, axes)
    if number := _number_in(divisor):
        product.scale /= number
    elif guessed_count(sizes(divisor)) < guessed_count(sizes(tensor)):
        _add_broadcast(product, mt.reciprocal(divisor), tensor, axes)
    else:
        raise Decline("the divisor is as large as the result, so its reciprocal would save nothing")


def _transposition(product: Product, tensor: Tensor, axes: Axes) -> None:
    order = known(family_of(tensor.op).order)
    _add(product, tensor.op.flat[0], [axes[order.index(axis)] for axis in range(len(axes))])


def _reshape(product: Product, tensor: Tensor, axes: Axes) -> None:
    if tensor.op.type in Slice.types and selection_of(tensor).picks:
        raise Decline("the slice leaves out some elements")
    operand = tensor.op.flat[0]
    long = [(size, axis) for size, axis in zip(sizes(tensor), axes, strict=True) if size != 1]
    if [size for size, _ in long] == [size for size in sizes(operand) if size != 1]:
        remaining = (axis for _, axis in long)
        _add(product, operand, [() if size == 1 else next(remaining) for size in sizes(operand)])
    else:
        _add(product, operand, product.regrouped(labels_in(axes), sizes(operand)))


def _tiling(product: Product, tensor: Tensor, axes: Axes) -> None:
    operand = tensor.op.flat[0]
    pairs = list(zip(sizes(operand), sizes(tensor), strict=True))
    if all(size in (1, whole) for size, whole in pairs):
        _add_broadcast(product, operand, tensor, axes)
    else:
        split = [part for size, whole in pairs for part in (fixed(whole) // fixed(size), size)]
        _add(product, operand, product.regrouped(labels_in(axes), split)[1::2])


def _reduction(product: Product, tensor: Tensor, axes: Axes) -> None:
    operand, family = tensor.op.flat[0], family_of(tensor.op)
    reduced, remaining, found = known(family.axes), iter(axes), []
    for position, size in enumerate(sizes(operand)):
        axis = next(remaining) if family.keeps_rank or position not in reduced else ()
        if position in reduced:
            axis = product.new_axis(size)
            if tensor.op.type == "Mean" and isinstance(size, int):
                product.scale /= size
            elif tensor.op.type == "Mean":
                product.averaged += axis
        found.append(axis)
    _add(product, operand, found)


def _half_sum_of_squares(product: Product, tensor: Tensor, axes: Axes) -> None:
    (operand,) = tensor.op.flat
    product.factors += [Factor(operand, tuple(map(product.new_axis, sizes(operand))))] * 2
    product.scale /= 2


def _contraction(product: Product, tensor: Tensor, axes: Axes) -> None:
    family, shapes = family_of(tensor.op), list(map(sizes, tensor.op.flat))
    operands, result = known(family.labels)
    if not family.is_plain or len({*result}) < len(result):
        raise Decline("the product conjugates, changes the dtype or lays out a diagonal")
    axis_of = dict(zip(result, axes, strict=True))
    sized = [list(zip(labels, shape, strict=True)) for labels, shape in zip(operands, shapes, strict=True)]
    pairs = list(itertools.chain(*sized))
    for summed in dict.fromkeys(label for label, _ in pairs if label not in result):
        axis_of[summed] = product.new_axis(*(size for label, size in pairs if label == summed))
    # The labels that are numbers are those of batch axes, which broadcast.
    batch = [at for at, label in enumerate(result) if isinstance(label, int)]
    batch_sizes, batch_axes = [sizes(tensor)[at] for at in batch], [axes[at] for at in batch]
    for operand, own in zip(tensor.op.flat, sized, strict=True):
        own_batch = [size for label, size in own if isinstance(label, int)]
        found = iter(product.operand_axes(own_batch, batch_sizes, batch_axes))
        _add(
            product, operand, [next(found) if isinstance(label, int) else axis_of[label] for label, _ in own]
        )


def _convolution(product: Product, tensor: Tensor, axes: Axes) -> None:
    """A convolution with a kernel of one pixel multiplies each pixel by a matrix."""
    (image, kernel), conv = tensor.op.flat, family_of(tensor.op)
    is_plain = not conv.channels_first and conv.padding != "EXPLICIT" and conv.is_grouped is False
    if not is_plain or {*conv.strides, *conv.window} != {1}:
        raise Decline("the convolution is not a plain one of a single pixel")
    channels = product.new_axis(sizes(image)[-1])
    _add(product, image, (*axes[:-1], channels))
    _add(product, kernel, (*[()] * conv.spatial_rank, channels, axes[-1]))


def _diagonal_part(product: Product, tensor: Tensor, axes: Axes) -> None:
    if not family_of(tensor.op).is_main:
        raise Decline("the op does not take the main diagonal alone")
    _add(product, tensor.op.flat[0], (*axes, axes[-1]))


def _diagonal_matrix(product: Product, tensor: Tensor, axes: Axes) -> None:
    if not family_of(tensor.op).is_main:
        raise Decline("the op does not lay out a plain diagonal matrix")
    _on_the_diagonal(product, tensor.op.flat[0], axes)


def _on_the_diagonal(product: Product, vector: Tensor, axes: Axes) -> None:
    """Add a diagonal matrix as its vector, and merge the labels of its rows and its columns."""
    rows, columns = axes[-2:]
    _add(product, vector, axes[:-1])
    if rows == columns:
        return
    both = {*rows, *columns}
    if (
        len(rows) != 1
        or len(columns) != 1
        or both <= {*labels_in(product.output)}
        or both & {*product.averaged}
        or any(is_broadcast(product.sizes[label]) for label in both)
    ):
        raise Decline("the rows and the columns cannot share one label")
    product.relabel(columns[0], rows)


def _constant(product: Product, tensor: Tensor, axes: Axes) -> None:
    shape = sizes(tensor)
    if number := _number_in(tensor):
        product.scale *= number
        return
    is_square = len(shape) == 2 and shape[0] == shape[1] and fixed(shape[0]) <= _LARGEST_DIAGONAL
    value = value_of(tensor) if is_square and tensor.op.type == "Const" else None
    if value is None or value[0, 1:].any() or np.count_nonzero(value) != np.count_nonzero(value.diagonal()):
        raise Decline("the constant is neither one number nor a diagonal matrix")
    _on_the_diagonal(product, mt(value.diagonal().copy()), axes)


def _number_in(tensor: Tensor) -> float | None:
    """The number that all the elements of a tensor are."""
    fill = fill_of(tensor)
    return None if fill is None else float(fill)


_LAYOUT: dict[Reader, Set[str]] = {
    _first_operand: {"Identity", "BroadcastTo"},
    _negation: {"Neg"},
    _transposition: {"Transpose"},
    _reshape: Reshape.types | Slice.types,
    _tiling: {"Tile"},
    _diagonal_part: DiagonalPart.types,
    _diagonal_matrix: DiagonalMatrix.types,
    _constant: {"Const", "Fill", "OnesLike"},
}
_ARITHMETIC: dict[Reader, Set[str]] = {
    _multiplication: {"Mul", "Square"},
    _division: {"RealDiv"},
    _reduction: {"Sum", "Mean"},
    _contraction: Contraction.types,
    _half_sum_of_squares: {"L2Loss"},
    _convolution: Convolution.where(is_depthwise=False),
}
_READERS = _LAYOUT | _ARITHMETIC

LAYOUT = functools.reduce(operator.or_, _LAYOUT.values())
"""The ops that only move or repeat elements, or change their sign."""
ARITHMETIC = functools.reduce(operator.or_, _ARITHMETIC.values())
"""The ops that multiply or sum."""
_READABLE = LAYOUT | ARITHMETIC
PRODUCTS = _READABLE - _LAYOUT[_constant]
"""The ops that are worth reading as a product."""


def opened_once(product: Product, position: int) -> Product | None:
    """The product with one factor replaced by its operands, if that can be read as a product."""
    result = product.copy()
    tensor, axes = result.factors.pop(position)
    reader = next(reader for reader, types in _READERS.items() if tensor.op.type in types)
    with contextlib.suppress(Decline):
        reader(result, tensor, axes)
        result.drop_unused_labels()
        return result
    return None


def read_once(tensor: Tensor) -> Product | None:
    """A tensor's own op as a product of its operands, if it can be read as one."""
    return opened_once(Product.of(tensor), 0)


def opened(product: Product, types: Collection[str] = LAYOUT) -> Product:
    """The product, with factors of these types replaced by their operands for as long as there are any."""
    position = 0
    for _ in range(_MOST_STEPS):
        if position == len(product.factors):
            break
        op_type = product.factors[position].tensor.op.type
        may_open = op_type in types and (op_type in LAYOUT or len(product.factors) < MOST_FACTORS)
        if may_open and (result := opened_once(product, position)):
            product = result
        else:
            position += 1
    return product


def opened_at(product: Product, position: int) -> Product | None:
    """The product with one multiplication or sum opened, and the layout of its operands; or `None`."""
    if product.factors[position].tensor.op.type not in ARITHMETIC:
        return None
    result = opened_once(product, position)
    return result and opened(result)


def shallow(tensor: Tensor) -> Product:
    """The outermost multiplication or sum of a tensor."""
    product = opened(Product.of(tensor))
    return (opened_at(product, 0) if product.factors else None) or product


def deep(product: Product) -> Product:
    """The product, opened as far as it goes."""
    return opened(product, _READABLE)


def readings(tensor: Tensor) -> list[Product]:
    """A tensor read to several depths. A factor that stays closed can still be shared with other ops."""
    first = shallow(tensor)
    found = [deep(first), first, *(opened_at(first, position) for position in range(len(first.factors)))]
    return list({product.key(): product for product in found if product is not None}.values())
