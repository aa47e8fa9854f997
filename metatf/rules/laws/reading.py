"""Reads TensorFlow's ops as index notation, by opening one factor of a product at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence

import numpy as np

from metatf.extend import Tensor, value_of
from metatf.meta import mt
from metatf.meta.facts import fill_of
from metatf.rewriting import Decline
from metatf.rules.laws.building import (
    axes_in,
    fixed,
    guessed_count,
    integers,
    is_broadcast,
    sizes,
)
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
        raise Decline


def _transposition(product: Product, tensor: Tensor, axes: Axes) -> None:
    order = axes_in(tensor.op.flat[1], len(axes))
    _add(product, tensor.op.flat[0], [axes[order.index(axis)] for axis in range(len(axes))])


def _reshape(product: Product, tensor: Tensor, axes: Axes) -> None:
    if tensor.op.type == "StridedSlice" and selection_of(tensor).picks:
        raise Decline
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
    operand = tensor.op.flat[0]
    shape = sizes(operand)
    reduced = axes_in(tensor.op.flat[1], len(shape))
    keeps_rank, remaining, found = tensor.op.node_def.attr["keep_dims"], iter(axes), []
    for position, size in enumerate(shape):
        axis = next(remaining) if keeps_rank or position not in reduced else ()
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


def _matrix_product(product: Product, tensor: Tensor, axes: Axes) -> None:
    op = tensor.op
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    flip_left, flip_right = (op.node_def.attr[flag] for flag in flags)
    left, right = map(sizes, op.flat)
    inner = product.new_axis(left[-2 if flip_left else -1], right[-1 if flip_right else -2])
    matrices = (axes[-2], inner), (inner, axes[-1])
    for operand, matrix, flip in zip(op.flat, matrices, (flip_left, flip_right), strict=True):
        batch = product.operand_axes(sizes(operand)[:-2], sizes(tensor)[:-2], axes[:-2])
        _add(product, operand, batch + (matrix[::-1] if flip else matrix))


def _convolution(product: Product, tensor: Tensor, axes: Axes) -> None:
    """A convolution with a kernel of one pixel multiplies each pixel by a matrix."""
    (image, kernel), attr = tensor.op.flat, tensor.op.node_def.attr
    is_plain = attr["data_format"] == "NHWC" and attr["padding"] != "EXPLICIT" and {*attr["strides"]} == {1}
    if not is_plain or sizes(kernel)[:3] != (1, 1, sizes(image)[-1]):
        raise Decline
    channels = product.new_axis(sizes(image)[-1])
    _add(product, image, (*axes[:-1], channels))
    _add(product, kernel, ((), (), channels, axes[-1]))


def _einsum(product: Product, tensor: Tensor, axes: Axes) -> None:
    equation = tensor.op.node_def.attr["equation"]
    inputs, _, output = equation.replace("...", ".").partition("->")

    def spelt_out(letters: str, rank: int) -> str:
        return letters.replace(".", "." * (rank - len(letters) + 1))

    output = spelt_out(output, len(axes))
    known = dict(zip(output, axes, strict=True))
    if len(known.keys() - {"."}) < len(output.replace(".", "")):
        raise Decline
    batch = [position for position, letter in enumerate(output) if letter == "."]
    for operand, written in zip(tensor.op.flat, inputs.split(","), strict=True):
        pairs = list(zip(spelt_out(written, len(sizes(operand))), sizes(operand), strict=True))
        own_batch = [size for letter, size in pairs if letter == "."]
        if len(own_batch) > len(batch):
            raise Decline
        dots = iter(
            product.operand_axes(own_batch, [sizes(tensor)[at] for at in batch], [axes[at] for at in batch])
        )
        for letter, size in pairs:
            if letter != "." and letter not in known:
                known[letter] = product.new_axis(size)
        _add(product, operand, [next(dots) if letter == "." else known[letter] for letter, _ in pairs])


def _diagonal_part(product: Product, tensor: Tensor, axes: Axes) -> None:
    matrix, *settings = tensor.op.flat
    is_square = len(sizes(matrix)) == len(axes) + 1 and sizes(matrix)[-1] == sizes(matrix)[-2]
    if not is_square or (settings and integers(settings[0]) != [0]):
        raise Decline
    _add(product, matrix, (*axes, axes[-1]))


def _diagonal_matrix(product: Product, tensor: Tensor, axes: Axes) -> None:
    vector, *settings = tensor.op.flat
    if len(sizes(vector)) + 1 != len(axes):
        raise Decline
    if settings:
        offset, rows, columns, padding = settings
        is_square = all(integers(count) in ([-1], [sizes(vector)[-1]]) for count in (rows, columns))
        if not is_square or integers(offset) != [0] or _number_in(padding) != 0:
            raise Decline
    _on_the_diagonal(product, vector, axes)


def _on_the_diagonal(product: Product, vector: Tensor, axes: Axes) -> None:
    """A diagonal matrix is its vector, where its two labels are one."""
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
        raise Decline
    product.relabel(columns[0], rows)


def _constant(product: Product, tensor: Tensor, axes: Axes) -> None:
    shape = sizes(tensor)
    if number := _number_in(tensor):
        product.scale *= number
        return
    is_square = len(shape) == 2 and shape[0] == shape[1] and fixed(shape[0]) <= _LARGEST_DIAGONAL
    value = value_of(tensor) if is_square and tensor.op.type == "Const" else None
    if value is None or value[0, 1:].any() or np.count_nonzero(value) != np.count_nonzero(value.diagonal()):
        raise Decline
    _on_the_diagonal(product, mt(value.diagonal().copy()), axes)


def _number_in(tensor: Tensor) -> float | None:
    """The number that all the elements of a tensor are."""
    fill = fill_of(tensor)
    return None if fill is None else float(fill)


def _table(readers: dict[str, Reader]) -> dict[str, Reader]:
    return {op_type: reader for types, reader in readers.items() for op_type in types.split()}


_LAYOUT = _table(
    {
        "Identity BroadcastTo": _first_operand,
        "Neg": _negation,
        "Transpose": _transposition,
        "Reshape ExpandDims Squeeze StridedSlice": _reshape,
        "Tile": _tiling,
        "DiagPart MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3": _diagonal_part,
        "Diag MatrixDiag MatrixDiagV2 MatrixDiagV3": _diagonal_matrix,
        "Const Fill OnesLike": _constant,
    }
)
_ARITHMETIC = _table(
    {
        "Mul Square": _multiplication,
        "RealDiv": _division,
        "Sum Mean": _reduction,
        "MatMul BatchMatMul BatchMatMulV2": _matrix_product,
        "Einsum": _einsum,
        "L2Loss": _half_sum_of_squares,
        "Conv2D": _convolution,
    }
)
_READERS = _LAYOUT | _ARITHMETIC

LAYOUT = frozenset(_LAYOUT)
"""The ops that only move or repeat elements, or change their sign."""
DIAGONAL_PARTS = frozenset(op_type for op_type, reader in _LAYOUT.items() if reader is _diagonal_part)
DIAGONAL_MATRICES = frozenset(op_type for op_type, reader in _LAYOUT.items() if reader is _diagonal_matrix)
ARITHMETIC = frozenset(_ARITHMETIC)
"""The ops that multiply or sum."""
PRODUCTS = (LAYOUT | ARITHMETIC) - {"Const", "Fill", "OnesLike"}
"""The ops that are worth reading as a product."""


def _opened(product: Product, position: int) -> Product | None:
    result = product.copy()
    tensor, axes = result.factors.pop(position)
    with contextlib.suppress(Decline):
        _READERS[tensor.op.type](result, tensor, axes)
        result.settle()
        return result
    return None


def read_once(tensor: Tensor) -> Product | None:
    """A tensor's own op as a product of its operands, if it can be read as one."""
    return _opened(Product.of(tensor), 0)


def opened(product: Product, types: Collection[str] = LAYOUT) -> Product:
    """The product, with factors of these types replaced by their operands for as long as there are any."""
    position = 0
    for _ in range(_MOST_STEPS):
        if position == len(product.factors):
            break
        op_type = product.factors[position].tensor.op.type
        may_open = op_type in types and (op_type in LAYOUT or len(product.factors) < MOST_FACTORS)
        if may_open and (result := _opened(product, position)):
            product = result
        else:
            position += 1
    return product


def opened_at(product: Product, position: int) -> Product | None:
    """The product with one multiplication or sum opened, and the layout of its operands; or `None`."""
    if product.factors[position].tensor.op.type not in ARITHMETIC:
        return None
    result = _opened(product, position)
    return result and opened(result)


def shallow(tensor: Tensor) -> Product:
    """The outermost multiplication or sum of a tensor."""
    product = opened(Product.of(tensor))
    return (opened_at(product, 0) if product.factors else None) or product


def deep(product: Product) -> Product:
    """The product, opened as far as it goes."""
    return opened(product, _READERS)


def readings(tensor: Tensor) -> list[Product]:
    """A tensor read to several depths. What is left closed can go on being shared with other users."""
    first = shallow(tensor)
    found = [deep(first), first, *(opened_at(first, position) for position in range(len(first.factors)))]
    return list({product.key(): product for product in found if product is not None}.values())
