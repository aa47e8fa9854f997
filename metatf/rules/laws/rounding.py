"""The sums that are left as they are written, because another bracketing would lose all their digits."""

from __future__ import annotations

from metatf.extend import Tensor, fill_of, is_same
from metatf.rules.laws.building import guessed_count, sizes
from metatf.rules.laws.notation import Factor, Product
from metatf.rules.laws.reading import deep

_TINY, _HUGE = 1.001e-4, 1e4


def _magnitude(tensor: Tensor) -> float:
    """The absolute value of a float that is one number everywhere; else 0."""
    fill = fill_of(tensor) if getattr(tensor.dtype, "is_floating", False) else None
    return 0.0 if fill is None else abs(float(fill))


def is_epsilon(tensor: Tensor) -> bool:
    """Whether a tensor is a tiny constant, such as is added to keep a value away from 0."""
    return 0 < _magnitude(tensor) < _TINY


def has_extreme_constant(product: Product, position: int) -> bool:
    """Whether a factor that is a sum adds a tiny or a huge constant, or is scaled by a huge one.

    `1 - p + 1e-8` is not `(1 + 1e-8) - p`, and `x * m + (1 - m) * -1e9` is not `(x + 1e9) * m - 1e9`.
    """
    operands = product.factors[position].tensor.op.flat
    tensors = (*operands, *(factor.tensor for factor in product.factors))
    return any(map(is_epsilon, operands)) or max(abs(product.scale), *map(_magnitude, tensors)) >= _HUGE


def may_cancel(product: Product, position: int) -> bool:
    """Whether a factor is one of two differences that are multiplied, as in a variance or a covariance.

    The differences of all pairs of two sets are let through: without them, a distance costs far less.
    """
    tensor = product.factors[position].tensor
    factors = deep(product).factors
    return any(
        _cancel_together(own, other)
        for at, own in enumerate(factors)
        if is_same(own.tensor, tensor)
        for other in factors[:at] + factors[at + 1 :]
    )


def _cancel_together(a: Factor, b: Factor) -> bool:
    is_square = is_same(a.tensor, b.tensor)
    if not (is_square or a.tensor.op.type == b.tensor.op.type == "Sub"):
        return False
    if _is_of_all_pairs(a.tensor) or _is_of_all_pairs(b.tensor):
        return False
    shared = {*a.labels} & {*b.labels}
    return is_square or {*a.labels} == {*b.labels} or not shared.isdisjoint(_centred(a) + _centred(b))


def _is_of_all_pairs(tensor: Tensor) -> bool:
    count = guessed_count(sizes(tensor))
    return all(guessed_count(sizes(operand)) != count for operand in tensor.op.flat)


def _centred(difference: Factor) -> list[int]:
    """The labels along which one operand of a difference is broadcast, as a mean is."""
    rank = len(difference.axes)
    shapes = [(1,) * (rank - len(shape)) + shape for shape in map(sizes, difference.tensor.op.flat)]
    return [label for axis, *own in zip(difference.axes, *shapes, strict=True) if 1 in own for label in axis]
