"""Guards for rules that replace a whole layer, about what its pattern does not check."""

from __future__ import annotations

from metatf.extend import Tensor, behind_identities, covers, fill_of, identity_of, is_same, same_shape
from metatf.guards import No, guard
from metatf.meta import var
from metatf.rewriting import Match

x = var("x")

_BEFORE_A_USE = frozenset(["Cast", "EnsureShape", "Identity", "Snapshot", "StopGradient"])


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
    return tensor.shape.rank is None and op.op_def.schema.traits.is_input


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
