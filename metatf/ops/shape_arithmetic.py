"""Arithmetic on the entries of shapes, which are numbers or open sizes. `None` is an unknown result."""

from __future__ import annotations

from collections.abc import Callable

from metatf.ops.sizes import Size, Symbolic, derived, quotient, total


def is_size(entry: Size | None) -> bool:
    """Whether an entry is known, and known not to be negative."""
    return isinstance(entry, Symbolic) or (entry is not None and entry >= 0)


def add(a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    return total([a, b]) if is_size(a) and is_size(b) else None


def subtract(a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int):
        return a - b
    return a if b == 0 else 0 if a == b else None


def multiply(a: Size, b: Size) -> Size | None:
    are_numbers = isinstance(a, int) and isinstance(b, int)
    return a * b if are_numbers or (is_size(a) and is_size(b)) else None


def divide(a: Size, b: Size) -> Size | None:
    return quotient(a, b) if is_size(a) and is_size(b) and b != 0 else None


def remainder(a: Size, b: Size) -> Size | None:
    return a % b if isinstance(a, int) and isinstance(b, int) and b else None


def _extreme(pick: Callable[[int, int], int]) -> Callable[[Size, Size], Size | None]:
    def extreme(a: Size, b: Size) -> Size | None:
        if isinstance(a, int) and isinstance(b, int):
            return pick(a, b)
        if a == b:
            return a
        return derived(pick.__name__, *sorted([a, b], key=repr)) if is_size(a) and is_size(b) else None

    return extreme


maximum, minimum = _extreme(max), _extreme(min)
