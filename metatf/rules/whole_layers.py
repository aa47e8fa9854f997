"""What a layer pattern leaves open, and a rule that replaces the layer has to know."""

from __future__ import annotations

from metatf.extend import identity_of, is_same, same_shape
from metatf.guards import No, guard
from metatf.meta import var
from metatf.rewriting import Match

x = var("x")

_BEFORE_A_USE = frozenset(["Cast", "EnsureShape", "Identity", "Snapshot", "StopGradient"])


@guard
def keeps_shape(m: Match) -> bool | No:
    """A mask, or a tensor of ones or zeros, may stretch an open size of `x` that turns out to be 1."""
    return same_shape(m.root, m[x]) or No("another tensor in the layer may broadcast its input")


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
