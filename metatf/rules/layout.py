"""Reshapes and transposes, which move elements and compute nothing."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from metatf import extend
from metatf.extend import Contraction, Tensor, elements_of, family_of, sizes_of
from metatf.guards import guard, is_real
from metatf.meta import mt, var
from metatf.patterns import any_of, bind, const
from metatf.rewriting import Match, rule
from metatf.rules.definitions import equation, matrix_product

x, a, b, p, q, shape, inner = map(var, ["x", "a", "b", "p", "q", "shape", "inner"])
flip_a, flip_b = var("flip_a"), var("flip_b")

RESHAPED = any_of(mt.reshape(x, var()), mt.expanddims(x, var()), mt.squeeze(x, axis=var()))


@guard
def keeps_its_shape(m: Match) -> bool:
    """The result has the shape of `x`. A single open size follows from the others, unless one is 0."""
    dims = m[x].shape.dims
    if dims is not None and dims.count(None) == 1 and 0 not in dims:
        return bool(dims == m.root.shape.dims)
    return extend.same_shape(m[x], m.root)


same_shape = equation(
    any_of(mt.reshape(x, shape), mt.squeeze(RESHAPED, axis=var())), x, when=keeps_its_shape, name="same_shape"
)
"""`reshape(x, x.shape)`, `squeeze(expand_dims(x))` → `x`. Left by layers that accept any rank."""


@guard
def repeats_nothing(m: Match) -> bool:
    return extend.same_shape(m[x], m.root)


same_extent = equation(
    any_of(mt.broadcast_to(x, shape), mt.tile(x, shape)),
    x,
    when=repeats_nothing,
    examples=[(lambda t: tf.broadcast_to(t, tf.shape(t)), tf.TensorSpec([None, 3]))],
    name="same_extent",
)
"""`broadcast_to(x, shape(x))`, `tile(x, [1, ...])` → `x`. Left by code that allows for any batch shape."""


@guard
def needs_only_the_count(m: Match) -> bool:
    """The reshape needs only the count of elements. For a -1 beside a 0, it would read its input's sizes."""
    sizes, wanted = sizes_of(m[x]), elements_of(m[shape])
    if sizes is not None and all(isinstance(size, int) and size > 0 for size in sizes):
        return True
    if wanted is None or None in wanted:
        return bool(m[shape].op.type == "Shape")
    return -1 not in wanted or all(isinstance(size, int) and size != 0 for size in wanted)


reshape_chain = equation(
    mt.reshape(RESHAPED, shape), mt.reshape(x, shape), when=needs_only_the_count, name="reshape_chain"
)
"""`reshape(reshape(x, s), t)` → `reshape(x, t)`. Only the last shape counts, after `expand_dims` and
`squeeze` too."""


@guard
def moves_no_axis(m: Match) -> bool:
    return family_of(m.root.op).order == tuple(range(m[p].size))


same_order = equation(mt.transpose(x, const(p)), x, when=moves_no_axis, name="same_order")
"""`transpose(x, [0, 1, ...])` → `x`. Left by two transposes that undo each other."""


@rule(mt.transpose(bind(inner, mt.transpose(x, const(p))), const(q)), same_gradient=True)
def transpose_chain(m: Match) -> Tensor | None:
    """`transpose(transpose(x, p), q)` → `transpose(x, p[q])`. Each transpose copies the tensor."""
    first, second = family_of(m[inner].op).order, family_of(m.root.op).order
    if first is None or second is None or len(first) != len(second):
        return None
    return mt.transpose(x, np.array([first[axis] for axis in second], np.int32))


@guard
def swaps_the_last_axes(m: Match) -> bool:
    rank = m[p].size
    return family_of(m[inner].op).order == (*range(rank - 2), rank - 1, rank - 2)


OPERANDS = [(bind(inner, mt.transpose(x, const(p))), b), (a, bind(inner, mt.transpose(b, const(p))))]
PRODUCT = any_of(*(matrix_product(*operands, flip_a, flip_b) for operands in OPERANDS))


@rule(PRODUCT, when=swaps_the_last_axes, same_gradient=True)
def transposed_product(m: Match) -> Tensor | None:
    """`transpose(a) @ b` → `matmul(a, b, transpose_a=True)`. The product can read either operand transposed,
    without a copy."""
    on_left, product = x in m, family_of(m.root.op)
    if product.is_batched and not (is_real(m) and product.is_plain):
        return None  # the flags of a batched product also conjugate
    flags = m[flip_a] != on_left, m[flip_b] == on_left
    return Contraction.matmul(mt, x if on_left else a, b, flags, product.is_batched)
