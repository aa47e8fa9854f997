"""How a law is written: its directions, the small terms that it builds, and the facts that it needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from metatf.extend import Op, Size, Tensor, family_of, sizes_of
from metatf.meta import mt
from metatf.rewriting import Decline, Match, Rule, rule
from metatf.rules.definitions import applied

T = TypeVar("T")

GUESSED_SIZE = 256
"""The value assumed for an open size, where one form has to be preferred to another."""


def direction(
    types: Collection[str], *examples: Sequence[object], looks_into: Collection[str] = ()
) -> Callable[[Callable[[Match], Any]], Rule]:
    """As `@rule`, for one direction of a law. It offers only forms that broadcast as the original does."""
    decorate = rule(types, same_gradient=True, examples=examples, looks_into=looks_into)
    return lambda function: decorate(function).where(keep=_broadcasts_alike)


def _broadcasts_alike(m: Match, new: Tensor) -> bool:
    """Whether a form has kept each operand whose open size may decide the size of an axis."""
    return all(sizes(new)[at] == size for at, size in enumerate(sizes_of(m.root) or ()) if is_broadcast(size))


def sizes(tensor: Tensor) -> tuple[Size, ...]:
    """The size of each axis of a tensor that has a known rank and may have elements."""
    found = sizes_of(tensor)
    if found is None or 0 in found:
        raise Decline("a tensor is empty, or its rank is not known")
    return found


def fixed(size: Size) -> int:
    """A size that has to be a number."""
    if not isinstance(size, int):
        raise Decline("a size is open")
    return size


def known(value: T | None) -> T:
    """A field of an op's family, which has to be known."""
    if value is None:
        raise Decline("a rank or a constant is not known")
    return value


def is_broadcast(size: Size) -> bool:
    """Whether a size results from broadcasting open sizes, each of which may turn out to be 1."""
    return not isinstance(size, int) and bool(size.broadcast_of)


def guessed_count(shape: Iterable[Size]) -> int:
    """About how many elements a shape has."""
    count = math.prod(shape)
    return count if isinstance(count, int) else count.coefficient * GUESSED_SIZE ** len(count.symbols)


def operand_axes(tensor: Tensor, axis: int) -> list[int | None] | None:
    """The axis of each operand that runs along an axis of `tensor`; `None` if its op mixes that axis."""
    axes = None if tensor.value_index else family_of(tensor.op).operand_axes(axis)
    return axes if axes is not None and any(own is not None for own in axes) else None


@functools.lru_cache(maxsize=4096)
def index(value: int | tuple[int, ...]) -> Tensor:
    """A constant axis, shape or permutation."""
    array = np.array(value, np.int64)
    return mt(array if np.abs(array).max(initial=0) > tf.int32.max else array.astype(np.int32))


def scalar(value: float, dtype: tf.DType) -> Tensor:
    return mt(np.array(value, dtype.as_numpy_dtype))


def swapped(op: Op) -> Tensor:
    """`f(g(x, ...), ...)` as `g(f(x, ...), ...)`, where `op` is the `f`."""
    inner = op.flat[0].op
    return applied(inner, [applied(op, [inner.flat[0], *op.flat[1:]]), *inner.flat[1:]])


def reshaped(tensor: Tensor, shape: Sequence[Size]) -> Tensor:
    """The tensor in a shape that has at most one open size."""
    if sizes(tensor) == tuple(shape):
        return tensor
    if sum(not isinstance(size, int) for size in shape) > 1:
        raise Decline("a constant shape can leave only one size open")
    return mt.reshape(tensor, index(tuple(size if isinstance(size, int) else -1 for size in shape)))


def with_units(tensor: Tensor, dropped: Sequence[int], added: Sequence[int]) -> Tensor:
    """The tensor without some axes of size 1, and then with others, at these places of the result."""
    if list(dropped) == list(added):
        return tensor
    if all(isinstance(size, int) for size in sizes(tensor)):
        shape = [size for axis, size in enumerate(sizes(tensor)) if axis not in dropped]
        for axis in sorted(added):
            shape.insert(axis, 1)
        return reshaped(tensor, shape)
    if dropped:
        tensor = mt.squeeze(tensor, list(dropped))
    for axis in sorted(added):
        tensor = mt.expanddims(tensor, index(axis))
    return tensor


def stretched(tensor: Tensor, shape: Sequence[Size]) -> Tensor:
    """The tensor, broadcast to a shape."""
    if sizes(tensor) == tuple(shape):
        return tensor
    return mt.broadcastto(tensor, index(tuple(map(fixed, shape))))


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else mt.concatv2(list(parts), index(axis))
