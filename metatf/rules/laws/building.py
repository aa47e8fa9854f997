"""Small terms that the laws build, and the facts that they read to build them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from metatf.extend import Op, Tensor, sizes_of, value_of
from metatf.meta import mt
from metatf.meta.facts import Size
from metatf.meta.terms.core import make_tensor
from metatf.meta.terms.rebuilding import retyped
from metatf.rewriting import Decline, Match, Rule, rule

GUESSED_SIZE = 256
"""What an open size is taken to be, where one form has to be preferred to another."""


def direction(
    types: Container[str], *examples: Sequence[object], looks_into: Container[str] = ()
) -> Callable[[Callable[[Match], Any]], Rule]:
    """As `@rule`, for one direction of a law. It offers only forms that broadcast as the original does."""
    decorate = rule(types, same_gradient=True, examples=examples, looks_into=looks_into)
    return lambda function: decorate(function).where(keep=_broadcasts_alike)


def _broadcasts_alike(m: Match, new: Tensor) -> bool:
    """Whether a form has kept each operand whose open size may decide the size of an axis."""
    return all(sizes(new)[at] == size for at, size in enumerate(sizes_of(m.root) or ()) if is_broadcast(size))


def example(function: Callable[..., tf.Tensor], *shapes: Sequence[int | None]) -> Sequence[object]:
    """An example for `check_rule`: a function, with float32 arguments of these shapes."""
    return (function, *map(tf.TensorSpec, shapes))


def sizes(tensor: Tensor) -> tuple[Size, ...]:
    """The size of each axis of a tensor that has a known rank and may have elements."""
    found = sizes_of(tensor)
    if found is None or 0 in found:
        raise Decline
    return found


def fixed(size: Size) -> int:
    """A size that has to be a number."""
    if not isinstance(size, int):
        raise Decline
    return size


def is_broadcast(size: Size) -> bool:
    """Whether a size comes of broadcasting open sizes, each of which may turn out to be 1."""
    return not isinstance(size, int) and bool(size.broadcast_of)


def guessed_count(shape: Iterable[Size]) -> int:
    """About how many elements a shape has."""
    return math.prod(size if isinstance(size, int) else GUESSED_SIZE for size in shape)


def integers(tensor: Tensor) -> list[int]:
    """The elements of a tensor that has to be a constant."""
    value = value_of(tensor)
    if value is None:
        raise Decline
    return [int(element) for element in value.ravel()]


def axes_in(tensor: Tensor, rank: int) -> list[int]:
    """The axes that a constant names, counted from the front."""
    axes = integers(tensor)
    if not all(-rank <= axis < rank for axis in axes):
        raise Decline
    return [axis % rank for axis in axes]


@functools.lru_cache(maxsize=4096)
def index(value: int | tuple[int, ...]) -> Tensor:
    """A constant axis, shape or permutation."""
    array = np.array(value, np.int64)
    return mt(array if np.abs(array).max(initial=0) > tf.int32.max else array.astype(np.int32))


def scalar(value: float, dtype: tf.DType) -> Tensor:
    return mt(np.array(value, dtype.as_numpy_dtype))


def applied(op: Op, operands: Iterable[Tensor]) -> Tensor:
    """An op of one output, over other operands."""
    unnamed = op.node_def.replace(name=None)
    copy = retyped(op, tuple(operands), ())
    return make_tensor(type(op)(op.op_def, unnamed.replace(attr=copy.node_def.attr), copy.inputs), 0)


def reshaped(tensor: Tensor, shape: Sequence[Size]) -> Tensor:
    """The tensor in a shape that has at most one open size."""
    if sizes(tensor) == tuple(shape):
        return tensor
    if sum(not isinstance(size, int) for size in shape) > 1:
        raise Decline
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
