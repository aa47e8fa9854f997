"""Work that need not be done at run time, or not twice: constants and common subexpressions."""

from __future__ import annotations

from collections import Counter

import numpy as np
import tensorflow as tf

from metatf.extend import Family, Op, Tensor, fill_of, postorder, value_of
from metatf.guards import No, guard
from metatf.meta import mt, var
from metatf.rewriting import Match, rule
from metatf.rules.conditions import WIDE_FLOATS

FOLDED_ELEMENTS = 2**16
"""The most elements that an op may read from one input, or give, and still be folded into a constant."""

FOLDED_GROWTH = 64
"""How many bytes more than the constants that it makes unnecessary a folded constant may take in a file.

It is about what the op took, so that any number of folds leaves a file about as large as it was.
"""

COMPUTABLE = Family.where(is_computable=True)
_FOLDABLE = COMPUTABLE | {"Rank", "Shape", "Size", "StopGradient"}

_MOST_STEPS = 8
"""How many unfolded ops one fold looks through. A lookup may be small although its `range` is too large."""


def steps_before(root: Op) -> list[Op] | None:
    """The few ops between an op and the constants that it is computed from; `None` if it needs more."""
    steps = [root]
    for step in steps:
        for tensor in step.flat:
            op = tensor.op
            if op.type == "Const":
                continue
            if op.guarded or len(steps) > _MOST_STEPS:
                return None
            steps.append(op)
    return steps[1:] if all(op.type in COMPUTABLE for op in steps[1:]) else None


@guard
def has_constant_inputs(m: Match) -> bool:
    steps = steps_before(m.root.op)
    return steps is not None and all(map(m.is_pure, steps))


def as_constant(value: np.ndarray) -> Tensor:
    """The constant for a value. If its elements are all one number, it is stored as that number."""
    constant = mt(value)
    fill = fill_of(constant) if value.nbytes > FOLDED_GROWTH else None
    return constant if fill is None else mt(np.broadcast_to(fill, value.shape))


def stored_bytes(constant: Tensor) -> int:
    return int(constant.op.node_def.attr.encoded("value").ByteSize())


@guard
def keeps_the_file_small(m: Match) -> bool | No:
    """The value is about as small as its inputs. So quantized or table-coded weights are not expanded."""
    value = value_of(m.root, FOLDED_ELEMENTS)
    if value is None or value.nbytes <= FOLDED_GROWTH or not any(value.strides):
        return True
    freed = sum(map(stored_bytes, freed_constants(m)))
    growth = stored_bytes(as_constant(value)) - freed // len(m.root.op.outputs)
    return growth <= FOLDED_GROWTH or No(f"its value would take {growth:,} more bytes than its inputs")


def freed_constants(m: Match) -> list[Tensor]:
    """The stored constants that nothing but the root needs."""
    found, reads = [], Counter[int]()
    steps = set(map(id, [m.root.op, *(steps_before(m.root.op) or ())]))
    for op in reversed(postorder([m.root], lambda op: id(op) not in steps)):
        if op is not m.root.op and sum(len(m.users(output)) for output in op.outputs) > reads[id(op)]:
            continue
        for tensor in op.flat:
            reads[id(tensor.op)] += 1
            if tensor.op.type == "Const" and reads[id(tensor.op)] == max(len(m.users(tensor)), 1):
                found.append(tensor)
    return found


@rule(_FOLDABLE, when=has_constant_inputs, pays=keeps_the_file_small, same_gradient=True)
def fold_constants(m: Match) -> Tensor | None:
    """`f(constants)` → its value, unless that makes the file larger. Other rules can then read the value."""
    # An op that fails has no value. It stays, and fails when the graph runs.
    value = value_of(m.root, FOLDED_ELEMENTS)
    return None if value is None or value.size > FOLDED_ELEMENTS else as_constant(value)


@rule(var(), same_gradient=True)
def common_subexpression(m: Match) -> Tensor | None:
    """`f(x)`, `f(x)` → one `f(x)`. A pure op gives the same value each time."""
    # A remaining `Identity` carries a name or a device, so merging it would only make another.
    if not isinstance(m.root, Tensor) or m.root.op.type == "Identity":
        return None
    # A bare GraphDef does not say which string constant its saver feeds a file name into.
    if m.root.op.type == "Const" and m.root.dtype == tf.string:
        return None
    # The gradients of a merged cast's uses would be added in 16 bits, where they may overflow.
    is_to_half = m.root.op.type == "Cast" and m.root.dtype in (tf.float16, tf.bfloat16)
    if is_to_half and m.root.op.flat[0].dtype in WIDE_FLOATS:
        return None
    return m.twin()
