"""The laws of concatenation, tiling and broadcasting."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from metatf.extend import Contraction, Repeat, Size, Tensor, elements_of, family_of, is_same, value_key
from metatf.meta import mt
from metatf.rewriting import Decline, Law, Match
from metatf.rules.conditions import WIDE_FLOATS
from metatf.rules.definitions import applied, example
from metatf.rules.laws.building import (
    direction,
    fixed,
    index,
    joined,
    known,
    operand_axes,
    scalar,
    sizes,
    stretched,
    swapped,
    with_units,
)
from metatf.rules.laws.elementwise import ELEMENTWISE, UNARY
from metatf.rules.laws.lowering import lowered
from metatf.rules.laws.notation import Factor, Product, labels_in
from metatf.rules.laws.reading import ARITHMETIC, LAYOUT, opened, shallow
from metatf.rules.laws.selection import MAPPED, with_pick
from metatf.rules.laws.sums import MOST_TERMS, added_up

_MERGEABLE = UNARY | {"MatMul"}
"""Ops whose operands cannot broadcast, so that those of several parts are sure to fit together."""


def _in_blocks(product: Product, position: int) -> Tensor:
    """A product with a concatenated factor, as the sum or the concatenation of a product for each part."""
    tensor, axes = product.factors[position]
    parts, axis = tensor.op.flat[:-1], known(family_of(tensor.op).axis)
    if len(axes[axis]) != 1 or labels_in(axes).count(axes[axis][0]) > 1 or len(parts) > MOST_TERMS:
        raise Decline("the joined axis is merged with another, or is a diagonal, or has too many parts")
    (label,), start, blocks = axes[axis], 0, []
    for part in parts:
        size = fixed(sizes(part)[axis])
        block = with_pick(product, label, slice(start, start + size))
        block.factors[position] = Factor(part, axes)
        blocks.append(opened(block))
        start += size
    if label not in labels_in(product.output):
        return added_up(blocks)
    if (label,) not in product.output:
        raise Decline("the result merges the joined axis with another")
    return joined(list(map(lowered, blocks)), product.output.index((label,)))


@direction(
    ARITHMETIC | UNARY,
    example(lambda a, b, w: tf.concat([a, b], 1) @ w, (None, 1), (None, 2), (3, 4)),
    example(lambda a, b, w: tf.concat([a, b], 0) @ w, (1, 3), (2, 3), (3, 4)),
    example(lambda a, b: tf.tanh(tf.concat([a, b], 0)), (2,), (3,)),
    looks_into=LAYOUT | {"ConcatV2"},
)
def _split(m: Match) -> Iterator[Tensor]:
    op = m.root.op
    if op.type in UNARY:
        if op.flat[0].op.type == "ConcatV2":
            *parts, joint = op.flat[0].op.flat
            yield applied(op.flat[0].op, [*(applied(op, [part]) for part in parts), joint])
        return
    product = shallow(m.root)
    for position, factor in enumerate(product.factors):
        if factor.tensor.op.type == "ConcatV2":
            with contextlib.suppress(Decline):
                yield _in_blocks(product, position)


@direction(
    ["ConcatV2"],
    example(lambda a, b, w: tf.concat([w @ a, w @ b], 1), (3, 1), (3, 2), (None, 3)),
    example(lambda a, b: tf.concat([tf.tanh(a), tf.tanh(b)], 0), (2,), (3,)),
    looks_into=_MERGEABLE,
)
def _merged(m: Match) -> Tensor | None:
    parts, axis = m.root.op.flat[:-1], known(family_of(m.root.op).axis)
    first = parts[0].op
    if first.type not in _MERGEABLE or len({value_key(part.op, lambda it: it.dtype) for part in parts}) > 1:
        return None
    operands = []
    for position, own in enumerate(known(operand_axes(parts[0], axis))):
        pieces = [part.op.flat[position] for part in parts]
        if own is None and not all(is_same(piece, pieces[0]) for piece in pieces):
            return None
        operands.append(pieces[0] if own is None else joined(pieces, own))
    return applied(first, operands)


blocks = Law.from_rules(_split, _merged, name="blocks")
"""`concat([a, b], 1) @ w` = `a @ w[:n] + b @ w[n:]`, and `f(concat([a, b]))` = `concat([f(a), f(b)])`."""


def _unrepeated(tensor: Tensor) -> Tensor:
    """The operand of a repeat that only broadcasts it; otherwise `tensor` itself."""
    if tensor.op.type not in Repeat.types:
        return tensor
    source = tensor.op.flat[0]
    pairs = zip(reversed(sizes(source)), reversed(sizes(tensor)), strict=False)
    return source if all(size in (1, whole) for size, whole in pairs) else tensor


def _repeated_like(tensor: Tensor, whole: Tensor) -> Tensor:
    """A tensor, broadcast to the shape of `whole`. Open sizes are read from the repeats in `whole`."""
    if sizes(tensor) == sizes(whole):
        return tensor
    entries: dict[Size, Tensor] = {size: index(size) for size in sizes(whole) if isinstance(size, int)}
    if len(entries) == len({*sizes(whole)}):
        return stretched(tensor, sizes(whole))
    for listed in (operand.op.flat[1] for operand in whole.op.flat if operand.op.type in Repeat.types):
        for at, size in enumerate(elements_of(listed) or ()):
            if size is not None and size not in entries and listed.dtype == tf.int32:
                is_packed = listed.op.type == "Pack"
                entries[size] = listed.op.flat[at] if is_packed else mt.gatherv2(listed, index(at), index(0))
    if not entries.keys() >= {*sizes(whole)}:
        raise Decline("no repeat gives one of the result's open sizes")
    return mt.broadcastto(tensor, mt.pack([entries[size] for size in sizes(whole)]))


@direction(
    (MAPPED - LAYOUT) | ELEMENTWISE,
    example(lambda a: tf.nn.softmax(tf.tile(a, [4, 1])), (1, 3)),
    example(lambda x, a, w: tf.tile(a, [tf.shape(x)[0], 1]) @ w, (None,), (1, 3), (3, 2)),
    example(lambda a: tf.tanh(tf.tile(a, [2, 3])), (2, 1)),
    example(lambda a, b: tf.maximum(tf.tile(a, [4, 1]), b), (1, 3), (4, 1)),
    looks_into=Repeat.types | {"Reshape"},
)
def _repeated_last(m: Match) -> Iterator[Tensor]:
    op = m.root.op
    inner = op.flat[0].op
    if op.type in UNARY:
        if inner.type in Repeat.types or (inner.type == "Reshape" and inner.flat[0].op.type in Repeat.types):
            yield swapped(op)
    elif op.type in ELEMENTWISE:
        operands = list(map(_unrepeated, op.flat))
        if all(map(is_same, operands, op.flat)):
            return
        if op.type == "BiasAdd" and family_of(op).is_elementwise:
            yield _repeated_like(mt.addv2(*operands), m.root)
        elif op.type != "BiasAdd" and family_of(op).broadcasts:
            yield _repeated_like(applied(op, operands), m.root)
    else:
        yield _on_one_copy(m.root)


def _on_one_copy(tensor: Tensor) -> Tensor:
    """An op that treats some axes position by position, done before its operand is repeated along them."""
    op, family = tensor.op, family_of(tensor.op)
    repeated, *others = op.flat
    source = _unrepeated(repeated)
    if source is repeated or len(sizes(source)) != len(sizes(repeated)):
        raise Decline("the operand is not a repeat that keeps the rank")
    # Only a matrix product can broadcast the one copy against another operand.
    broadcasts = isinstance(family, Contraction) and family.is_batched and family.is_plain
    maps = filter(None, (operand_axes(tensor, axis) for axis in range(len(sizes(tensor)))))
    free = {own for own, *theirs in maps if broadcasts or all(it is None for it in theirs)}
    if any(sizes(source)[axis] != size for axis, size in enumerate(sizes(repeated)) if axis not in free):
        raise Decline("the operand is repeated along an axis that the op mixes")
    if broadcasts:
        return _repeated_like(Contraction.matmul(mt, source, others[0], family.transposed, True), tensor)
    return _repeated_like(applied(op, [source, *others]), tensor)


@direction(Repeat.types, example(lambda a: tf.tile(tf.tanh(a), [2]), (None,)), looks_into=UNARY)
def _repeated_first(m: Match) -> Tensor | None:
    inner = m.root.op.flat[0].op
    # The dtype must stay, since the kernels that repeat do not take all dtypes.
    return swapped(m.root.op) if inner.type in UNARY and inner.flat[0].dtype == m.root.dtype else None


repeat = Law.from_rules(_repeated_last, _repeated_first, name="repeat")
"""`f(tile(a))` = `tile(f(a))`, along the axes that `f` does not mix. An `f` may also broadcast for itself."""


@direction(
    ["Pack", "Pad"],
    example(lambda a, b: tf.stack([a, b], -1), (None, 3), (2, 3)),
    example(lambda a: tf.pad(a, [[0, 0], [1, 2]]), (2, 3)),
)
def _concatenated(m: Match) -> Iterator[Tensor]:
    op, shape = m.root.op, sizes(m.root)
    if op.type == "Pack":
        axis = op.node_def.attr["axis"] % len(shape)
        if m.root.dtype in WIDE_FLOATS:  # a list of sizes is better left as it is
            yield joined([with_units(part, [], [axis]) for part in op.flat], axis)
        return
    source, amounts = op.flat[0], known(family_of(op).amounts)
    padded = [axis for axis, pair in enumerate(amounts) if any(pair)]
    if len(padded) == 1 and m.root.dtype in WIDE_FLOATS:
        (axis,), zero = padded, scalar(0, m.root.dtype)
        before, after = (
            [stretched(zero, (*shape[:axis], amount, *shape[axis + 1 :]))] if amount else []
            for amount in amounts[axis]
        )
        yield joined([*before, source, *after], axis)


@direction(["ConcatV2"], example(lambda a, b: tf.concat([a, b], 1), (2, 1), (2, 1)))
def _stacked(m: Match) -> Iterator[Tensor]:
    parts, axis = m.root.op.flat[:-1], known(family_of(m.root.op).axis)
    if m.root.dtype in WIDE_FLOATS and all(sizes(part)[axis] == 1 for part in parts):
        yield mt.pack([with_units(part, [axis], []) for part in parts], axis=axis)


stack = Law.from_rules(_concatenated, _stacked, name="stack")
"""`stack([a, b])` = `concat([a[None], b[None]])`, and padding one axis is concatenating zeros."""
