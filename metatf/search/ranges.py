"""Finds the scalings that keep a product in range, which a new form must therefore do first too.

`(x / m) @ (y / m)` is finite for any `x` and `y` of the size of `m`, where `x @ y` overflows or underflows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

from metatf.rules.rounding import EXTREME_SCALE
from metatf.search.arithmetic import Quantity

Same = Callable[[Quantity], Quantity]


def needed_scalings(quantities: Iterable[Quantity], same: Same) -> Iterator[Quantity]:
    """The scalings that may keep a product in range.

    They are each product with an extreme constant, both factors of a product if both are scaled, and the
    `x / m` of `(x / m) * x` and `(x / m) / m`.
    """
    for quantity in quantities:
        if _is_scaled(quantity) and not 1 / EXTREME_SCALE < _number_in(quantity, same) < EXTREME_SCALE:
            yield quantity
        if quantity.kind in ("product", "contraction") and len(quantity.operands) == 2:
            factors = [behind_layout(same(it), same) for it in quantity.operands]
            for own, other in factors, factors[::-1]:
                if own is other and _is_scaled(own):
                    yield own
                elif _is_scaled_by_a_tensor(own, same):
                    bases = [behind_layout(same(it), same) for it in own.operands]
                    if other in bases or _is_scaled_by_a_tensor(other, same):
                        yield own


def _is_scaled(quantity: Quantity) -> bool:
    """Whether a quantity is an elementwise product."""
    if quantity.kind != "product" or quantity.is_summed or quantity.is_mask or not quantity.operands:
        return False
    return len(quantity.operands) > 1 or quantity.scale != 1


def _number_in(product: Quantity, same: Same) -> float:
    """The constant of a product. A 0 counts as 1, since it guards no range."""
    return product.scale * math.prod(it.scale for it in map(same, product.operands) if it.is_constant) or 1


def _is_scaled_by_a_tensor(quantity: Quantity, same: Same) -> bool:
    """Whether a quantity, or each of its terms, is an elementwise product of two tensors.

    A constant, a mask or an outer product does not count: nobody writes those to keep a value in range.
    """
    for term in map(same, quantity.operands) if quantity.kind in ("sum", "choice") else [quantity]:
        factors = [it for it in map(same, term.operands) if not it.is_short]
        if not (_is_scaled(term) and len(factors) > 1 and any(it.count == term.count for it in factors)):
            return False
    return True


def behind_layout(quantity: Quantity, same: Same) -> Quantity:
    """The quantity behind any transposes, reshapes, slices and reciprocals."""
    seen = set()
    while quantity not in seen and len(quantity.operands) == 1 and quantity.scale == 1:
        if quantity.kind not in ("product", "choice", "reciprocal"):
            break
        seen.add(quantity)
        quantity = same(quantity.operands[0])
    return quantity
