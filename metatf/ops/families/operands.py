"""How a family reads the facts of its operands. A reader raises `Undecided` if the facts do not tell."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from metatf.ops.facts import Elements, Facts
from metatf.ops.sizes import Shape, Size, Sizes, Undecided, Unranked, shape_from

P = ParamSpec("P")
T = TypeVar("T")

UNDECIDED = (Undecided, LookupError, TypeError, ValueError)
"""What a family raises when it cannot answer. All but the first come of invalid ops or unknown ranks."""


def none_if_undecided(function: Callable[P, T]) -> Callable[P, T | None]:
    @functools.wraps(function)
    def answer(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except UNDECIDED:
            return None

    return answer


def decoded(read: Callable[[Any], T]) -> functools.cached_property[T | None]:
    """A field of a family that is read once from the attrs and operands. It is `None` if they do not tell."""
    return functools.cached_property(none_if_undecided(read))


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
