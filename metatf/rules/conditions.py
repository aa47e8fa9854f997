"""Guards that several modules of rules share: on dtypes, on the ranks that kernels take, and on layers."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from metatf.extend import (
    Elementwise,
    Tensor,
    behind_identities,
    covers,
    fill_of,
    identity_of,
    is_same,
    same_shape,
)
from metatf.guards import No, guard
from metatf.meta import var
from metatf.rewriting import Match

x = var("x")

WIDE_FLOATS = (tf.float32, tf.float64)
"""The dtypes in which a rule may make new intermediate values.

Those may overflow float16 at 65,504, and an exponent that is rounded to bfloat16 spoils the first digit.
"""

MOST_AXES = Elementwise.max_rank or 0
"""The highest rank for selections and slices, and for the gradients of some elementwise ops."""

MOST_BROADCAST_AXES = Elementwise.max_broadcast_rank
"""The highest rank for an op that broadcasts. Neighbouring axes that broadcast alike count as one."""

_BEFORE_A_USE = frozenset(["Cast", "EnsureShape", "Identity", "Snapshot", "StopGradient"])


@guard
def is_wide_float(m: Match) -> bool | No:
    return m.root.dtype in WIDE_FLOATS or No("the result is neither float32 nor float64")


def exceeds(tensor: Tensor, most: int) -> bool:
    """Whether a tensor is known to have more axes than `most`."""
    return (tensor.shape.rank or 0) > most


def operands_of(m: Match) -> list[Tensor]:
    return [tensor for op in m.ops for tensor in op.flat]


@guard
def has_few_axes(m: Match) -> bool | No:
    """No tensor of the match is known to have too many axes for a selection, a slice or a softplus."""
    if any(exceeds(tensor, MOST_AXES) for tensor in (m.root, *operands_of(m))):
        return No(f"the new ops take at most {MOST_AXES} axes")
    return True


def broadcast_in_any_order(tensors: Sequence[Tensor]) -> bool:
    """Whether a kernel can join any two of these, as far as their ranks are known."""
    if not any(exceeds(tensor, MOST_BROADCAST_AXES) for tensor in tensors):
        return True
    first, *others = (tensor for tensor in tensors if tensor.shape.rank != 0)
    return all(same_shape(first, other) for other in others)


@guard
def may_regroup(m: Match) -> bool | No:
    """Operands that did not meet in the match may meet in the replacement."""
    reason = f"the new ops may have to broadcast over more than {MOST_BROADCAST_AXES} axes"
    return broadcast_in_any_order(operands_of(m)) or No(reason)


@guard
def keeps_shape(m: Match) -> bool | No:
    """The layer keeps the shape of `x`. A mask may broadcast an open size of `x` that turns out to be 1."""
    if same_shape(m.root, m[x]):
        return True
    inner = set(map(id, m.ops))
    sources = [op for op in m.ops if op.op_def.schema.may_call or "Random" in op.type]
    tensors = [tensor for op in sources for tensor in op.outputs[:1]]
    operands = [tensor for op in m.ops if not any(op is source for source in sources) for tensor in op.flat]
    tensors += [tensor for tensor in operands if id(tensor.op) not in inner and not is_a_fed_rate(tensor)]
    return all(covers(m[x], tensor) for tensor in tensors) or No(
        "another tensor in the layer may broadcast its input"
    )


def is_a_fed_rate(tensor: Tensor) -> bool:
    """Whether a tensor is a fed dropout rate. That is a scalar, though version 1 models seldom say so."""
    op = behind_identities(tensor).op
    if op.type == "Sub" and fill_of(op.flat[0]) == 1:
        op = behind_identities(op.flat[1]).op
    return tensor.shape.rank is None and op.op_def.schema.is_input


@guard
def passes_gradient(m: Match) -> bool | No:
    """Whether no `StopGradient` lies between `x` and the layer's result."""
    inner, pending, seen = set(map(id, m.ops)), [(m.root, False)], set()
    for tensor, is_stopped in pending:
        op, key = tensor.op, (identity_of(tensor), is_stopped)
        if is_same(tensor, m[x]):
            if is_stopped:
                return No("the layer stops the gradient of its input")
        elif key not in seen and (id(op) in inner or op.type in _BEFORE_A_USE):
            seen.add(key)
            pending += [(operand, is_stopped or op.type == "StopGradient") for operand in op.flat]
    return True
