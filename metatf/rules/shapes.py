"""Arithmetic on shapes: fixed sizes become constants, and open ones are read where they arise."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from metatf.extend import Gather, Indexing, Size, Slice, Symbolic, Tensor, elements_of, is_same, sizes_of
from metatf.guards import No, guard
from metatf.meta import mt, var
from metatf.rewriting import Match, rule
from metatf.rules.definitions import example

x = var("x")

Origin = tuple[Tensor, int]
"""A tensor and one of its axes."""


def origin_of(m: Match, symbol: str, start: Tensor) -> Origin | None:
    """The earliest tensor on the way back from `start` that has an axis of this open size."""
    inputs: dict[str, Origin] = m.memo.setdefault(origin_of, {})
    if symbol in inputs and not start.op.guarded:
        return inputs[symbol]
    wanted, found = Symbolic(1, (symbol,)), None
    tensor: Tensor | None = start
    while tensor is not None:
        sizes = sizes_of(tensor) or ()
        if wanted in sizes:
            found = tensor, sizes.index(wanted)
        if tensor.op.op_def.schema.is_flow:
            break  # what lies before may be in another frame of a version 1 loop
        # A reshape's last operand, its shape, is the shorter way back.
        tensor = next((operand for operand in reversed(tensor.op.flat) if has_symbol(operand, symbol)), None)
    if found is not None and not found[0].op.deps:
        inputs[symbol] = found  # any other op may be rebuilt
    return found


def has_symbol(tensor: Tensor, symbol: str) -> bool:
    sizes = (*(sizes_of(tensor) or ()), *(elements_of(tensor) or ()))
    return any(isinstance(size, Symbolic) and symbol in size.symbols for size in sizes)


def axis_before_reshape(before: Sequence[Size], after: Sequence[Size], axis: int, length: Size) -> int | None:
    """The axis of a reshape's operand whose innermost `length` indices are those of the result's `axis`."""
    stride = math.prod(after[axis + 1 :])
    for found, size in enumerate(before if 0 not in before else ()):
        if math.prod(before[found + 1 :]) == stride and size // length * length == size:
            return found
    return None


def shape_tensor(m: Match, sizes: Sequence[Size], start: Tensor, dtype: tf.DType = tf.int32) -> Tensor | None:
    """A vector of sizes, the open ones read from their origins behind `start`; `None` if one has none."""
    if all(isinstance(size, int) for size in sizes):
        return mt(np.array(sizes, dtype.as_numpy_dtype))
    entries = []
    for size in sizes:
        number, symbols = (size, ()) if isinstance(size, int) else (size.coefficient, size.symbols)
        factors = [] if symbols and number == 1 else [mt(np.array(number, dtype.as_numpy_dtype))]
        for symbol in symbols:
            origin = origin_of(m, symbol, start)
            if origin is None:
                return None
            tensor, axis = origin
            factors.append(Indexing.build(mt, mt.Shape(tensor, out_type=dtype), [axis]))
        entries.append(functools.reduce(operator.mul, factors))
    return mt.Pack(entries)


@rule(
    ["Shape", "Size", "Rank", Slice, Gather],
    examples=[example(lambda t: tf.raw_ops.Shape(input=t)[1], [None, 3])],
    same_gradient=True,
)
def fixed_sizes(m: Match) -> Tensor | None:
    """`shape(x)`, `shape(x)[2]`, `size(x)` → a constant, where the sizes are fixed. The arithmetic on them
    then folds, and `x` has one use less."""
    elements = elements_of(m.root)
    numbers = [element for element in elements or () if isinstance(element, int)]
    if elements is None or len(numbers) < len(elements) or max(numbers, default=0) > m.root.dtype.max:
        return None
    return mt(np.array(numbers, m.root.dtype.as_numpy_dtype).reshape(-1 if sizes_of(m.root) else ()))


@guard
def is_unconditional(m: Match) -> bool | No:
    """No control flow or effect comes before `x`. Otherwise the new ops would still have to wait for it."""
    return not m[x].op.guarded or No("control flow or an effect comes before the tensor")


@rule(
    mt.Shape(x, out_type=var()),
    when=is_unconditional,
    examples=[example(lambda t: tf.shape(tf.transpose(t)), [None, 3])],
    same_gradient=True,
)
def open_sizes(m: Match) -> Tensor | None:
    """`shape(f(x))` → the sizes of `x` that it is made of. All the layers then share one piece of shape
    arithmetic, and a slice can move past them."""
    sizes = sizes_of(m[x]) or ()
    symbols = [symbol for size in sizes if isinstance(size, Symbolic) for symbol in size.symbols]
    origins = [origin_of(m, symbol, m[x]) for symbol in symbols]
    if not origins or any(origin is None or is_same(origin[0], m[x]) for origin in origins):
        return None
    return shape_tensor(m, sizes, m[x], m.root.dtype)
