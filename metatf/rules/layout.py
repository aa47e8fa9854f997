"""Reshapes and transposes, which move elements and compute nothing."""

from __future__ import annotations

from typing import Any

import numpy as np

from metatf.meta import mt, var
from metatf.patterns import any_of, bind, const
from metatf.rewriting import Match, Rule
from metatf.rules.guards import cautious, is_real

x, a, b, p, q, shape, sizes = map(var, ["x", "a", "b", "p", "q", "shape", "sizes"])
flip_a, flip_b = var("flip_a"), var("flip_b")

RESHAPED = any_of(mt.reshape(x, var()), mt.expanddims(x, var()), mt.squeeze(x, axis=var()))


def needs_only_the_count(m: Match) -> bool:
    """To fill in a -1 beside a 0, `Reshape` looks at its input's sizes, and not only at their product."""
    if sizes in m:
        return not (0 in m[sizes] and -1 in m[sizes])
    dims = m[x].shape.dims
    return m[shape].op.type == "Shape" or (dims is not None and all(dims))


reshape_chain = Rule(
    mt.reshape(RESHAPED, bind(shape, any_of(const(sizes), var()))),
    mt.reshape(x, shape),
    when=needs_only_the_count,
    name="reshape_chain",
)
"""`reshape(reshape(x, s), t)` → `reshape(x, t)`. Only the last shape counts, after `expand_dims` and
`squeeze` too."""


def keeps_its_shape(m: Match) -> bool:
    """One unknown size follows from the others, unless one of those is 0."""
    dims = m[x].shape.dims
    if dims is None or dims != m.root.shape.dims:
        return False
    return None not in dims or (dims.count(None) == 1 and 0 not in dims)


same_shape = Rule(
    any_of(mt.reshape(x, shape), mt.squeeze(RESHAPED, axis=var())), x, when=keeps_its_shape, name="same_shape"
)
"""`reshape(x, x.shape)`, `squeeze(expand_dims(x))` → `x`. Left by layers that accept any rank."""


def order_of(perm: np.ndarray) -> list[int] | None:
    """A permutation's axes, counted from the front; `None` if it is no permutation."""
    axes = [int(axis) + len(perm) * int(axis < 0) for axis in perm] if perm.ndim == 1 else [-1]
    return axes if sorted(axes) == list(range(len(axes))) else None


def composed(m: Match) -> Any:
    first, second = order_of(m[p]), order_of(m[q])
    if first is None or second is None or len(first) != len(second):
        return None
    return mt.transpose(x, np.array([first[axis] for axis in second], np.int32))


transpose_chain = Rule(mt.transpose(mt.transpose(x, const(p)), const(q)), composed, name="transpose_chain")
"""`transpose(transpose(x, p), q)` → `transpose(x, p[q])`. Each transpose copies the tensor."""

same_order = Rule(
    mt.transpose(x, const(p)),
    x,
    when=lambda m: order_of(m[p]) == list(range(m[p].size)),
    name="same_order",
)
"""`transpose(x, [0, 1, ...])` → `x`. Left by two transposes that undo each other."""


def swaps_the_last_axes(m: Match) -> bool:
    rank = m[p].size
    return order_of(m[p]) == [*range(rank - 2), rank - 1, rank - 2]


def with_a_flag(m: Match) -> Any:
    """The product of the untransposed operand. A batched product's flag also conjugates."""
    on_left = x in m
    operands = (x, b) if on_left else (a, b)
    flags = m[flip_a] != on_left, m[flip_b] == on_left
    if m.root.op.type == "MatMul":
        return mt.matmul(*operands, transpose_a=flags[0], transpose_b=flags[1])
    if not is_real(m) or any(operand.dtype != m.root.dtype for operand in m.root.op.flat):
        return None
    return mt.batchmatmulv2(*operands, adj_x=flags[0], adj_y=flags[1])


OPERANDS = [(mt.transpose(x, const(p)), b), (a, mt.transpose(b, const(p)))]

transposed_product = Rule(
    any_of(
        *(mt.matmul(*operands, transpose_a=flip_a, transpose_b=flip_b) for operands in OPERANDS),
        *(mt.batchmatmulv2(*operands, adj_x=flip_a, adj_y=flip_b) for operands in OPERANDS),
    ),
    with_a_flag,
    when=swaps_the_last_axes,
    name="transposed_product",
)
"""`transpose(a) @ b` → `matmul(a, b, transpose_a=True)`. The product can read either operand transposed,
without a copy."""

RULES = cautious(same_shape, reshape_chain, same_order, transpose_chain, transposed_product)
