"""Guards that keep a rule from bringing in an op whose kernel cannot take so many axes."""

from __future__ import annotations

from collections.abc import Sequence

from metatf.extend import Elementwise, Tensor, same_shape
from metatf.guards import No, guard
from metatf.rewriting import Match

MOST_AXES = Elementwise.max_rank or 0
"""For selections and slices, and for the gradients of some elementwise ops."""

MOST_BROADCAST_AXES = Elementwise.max_broadcast_rank
"""For an op that broadcasts. Neighbouring axes that broadcast alike count as one."""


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
