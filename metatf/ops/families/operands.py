"""How a family reads the facts of its operands. Each function raises `Undecided` if they do not tell."""

from __future__ import annotations

import math
from typing import TypeVar

from metatf.ops.facts import Elements, Facts
from metatf.ops.sizes import Shape, Size, Sizes, Undecided, Unranked, shape_from

T = TypeVar("T")


def require(condition: object) -> None:
    if not condition:
        raise Undecided


def known(value: T | None) -> T:
    if value is None:
        raise Undecided
    return value


def ranked(tensor: Facts, rank: int | None = None, at_least: int = 0) -> Sizes:
    """The sizes of a tensor of known rank."""
    shape = tensor.shape
    if isinstance(shape, Unranked) or len(shape) < at_least or rank not in (None, len(shape)):
        raise Undecided
    return shape


def fixed(tensor: Facts) -> tuple[int, ...]:
    """The sizes of a tensor that has no open size."""
    return known(tensor.fixed_sizes)


def count(tensor: Facts) -> int:
    """The number of elements of a tensor that has no open size."""
    return math.prod(fixed(tensor))


def entries(tensor: Facts, rank: int | None = 1) -> Elements:
    """The entries of an integer vector, or scalar, of known length."""
    ranked(tensor, rank)
    return known(tensor.elements)


def numbers(tensor: Facts, rank: int | None = 1) -> list[int]:
    """The entries of a constant integer vector or scalar."""
    found = entries(tensor, rank)
    constants = [entry for entry in found if isinstance(entry, int)]
    require(len(constants) == len(found))
    return constants


def axis_in(axis: int | Facts, rank: int) -> int:
    """An axis, from an attr or a constant scalar, counted from the front."""
    number = numbers(axis, 0)[0] if isinstance(axis, Facts) else axis
    require(-rank <= number < rank)
    return number % rank


def listed_shape(vector: Facts) -> Shape:
    """The shape that an integer vector lists."""
    if isinstance(vector.entries, Unranked):
        return vector.entries
    sizes = entries(vector)
    require(not any(isinstance(size, int) and size < 0 for size in sizes))
    return shape_from(sizes)


def with_size(sizes: Sizes, axis: int, size: Size) -> Sizes:
    return (*sizes[:axis], size, *sizes[axis + 1 :])
