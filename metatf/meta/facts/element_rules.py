"""Follows the entries of short integer tensors through the ops that compute shapes.

A rule takes an op's attrs and its inputs' facts, and gives the entries of each output. It is asked only
about outputs that are short int32 or int64 scalars or vectors, and whose shapes a direct rule has checked.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from metatf.meta.facts.record import Elements, Facts
from metatf.meta.facts.rule_table import entries, numbers, ranked, require
from metatf.meta.facts.sizes import Size, Symbolic, Undecided, derived, product, quotient, total
from metatf.meta.terms.attrs import Attrs

ElementRule: TypeAlias = Callable[..., list[Elements]]


def _is_size(entry: Size | None) -> bool:
    """Whether an entry is known, and known not to be negative."""
    return isinstance(entry, Symbolic) or (entry is not None and entry >= 0)


def _add(a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    return total([a, b]) if _is_size(a) and _is_size(b) else None


def _subtract(a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int):
        return a - b
    return a if b == 0 else 0 if a == b else None


def _multiply(a: Size, b: Size) -> Size | None:
    are_numbers = isinstance(a, int) and isinstance(b, int)
    return a * b if are_numbers or (_is_size(a) and _is_size(b)) else None


def _divide(a: Size, b: Size) -> Size | None:
    return quotient(a, b) if _is_size(a) and _is_size(b) and b != 0 else None


def _remainder(a: Size, b: Size) -> Size | None:
    return a % b if isinstance(a, int) and isinstance(b, int) and b else None


def _extreme(pick: Callable[[int, int], int]) -> Callable[[Size, Size], Size | None]:
    def extreme(a: Size, b: Size) -> Size | None:
        if isinstance(a, int) and isinstance(b, int):
            return pick(a, b)
        if a == b:
            return a
        return derived(pick.__name__, *sorted([a, b], key=repr)) if _is_size(a) and _is_size(b) else None

    return extreme


def _elementwise(function: Callable[[Size, Size], Size | None]) -> ElementRule:
    def rule(attr: Attrs, left: Facts, right: Facts) -> list[Elements]:
        first, second = entries(left, None), entries(right, None)
        if len(first) == 1:
            first *= len(second)
        elif len(second) == 1:
            second *= len(first)
        pairs = zip(first, second, strict=True)
        return [tuple(None if a is None or b is None else function(a, b) for a, b in pairs)]

    return rule


def _unchanged(attr: Attrs, x: Facts, *shape: Facts) -> list[Elements]:
    return [entries(x, None)]


def _prod(attr: Attrs, x: Facts, axes: Facts) -> list[Elements]:
    factors = entries(x)
    require(len(numbers(axes, None)) == 1 and all(map(_is_size, factors)))
    return [(product(factor for factor in factors if factor is not None),)]


def _gather(attr: Attrs, x: Facts, indices: Facts, *axis: Facts) -> list[Elements]:
    listed, positions = entries(x), numbers(indices, None)
    require(all(0 <= position < len(listed) for position in positions))
    return [tuple(listed[position] for position in positions)]


def _slice(attr: Attrs, x: Facts, begin: Facts, size: Facts) -> list[Elements]:
    listed, (start,), (length,) = entries(x), numbers(begin), numbers(size)
    return [listed[start:] if length == -1 else listed[start : start + length]]


def _strided_slice(attr: Attrs, x: Facts, *bounds: Facts) -> list[Elements]:
    listed = entries(x)
    if attr["ellipsis_mask"] or attr["new_axis_mask"] or bounds[0].length != 1:
        raise Undecided
    (start,), (stop,), (step,) = map(numbers, bounds)
    if attr["shrink_axis_mask"] & 1:
        return [(listed[start],)]
    return [listed[None if attr["begin_mask"] & 1 else start : None if attr["end_mask"] & 1 else stop : step]]


def _shape(attr: Attrs, *tensors: Facts) -> list[Elements]:
    return [ranked(x) for x in tensors]


def _size(attr: Attrs, x: Facts) -> list[Elements]:
    return [(product(ranked(x)),)]


def _rank(attr: Attrs, x: Facts) -> list[Elements]:
    return [(len(ranked(x)),)]


def _range(attr: Attrs, *bounds: Facts) -> list[Elements]:
    return [tuple(range(*(numbers(bound, 0)[0] for bound in bounds)))]


def _pack(attr: Attrs, *scalars: Facts) -> list[Elements]:
    return [tuple(entries(scalar, 0)[0] for scalar in scalars)]


def _unpack(attr: Attrs, x: Facts) -> list[Elements]:
    return [(entry,) for entry in entries(x)]


def _concat(attr: Attrs, *inputs: Facts) -> list[Elements]:
    return [tuple(entry for x in inputs[:-1] for entry in entries(x))]


def _reverse(attr: Attrs, x: Facts, axes: Facts) -> list[Elements]:
    return [entries(x)[::-1] if numbers(axes) else entries(x)]


ELEMENT_RULES: dict[str, ElementRule] = {
    **dict.fromkeys(["Shape", "ShapeN"], _shape),
    **dict.fromkeys(["Cast", "Reshape", "ExpandDims", "Squeeze"], _unchanged),
    **dict.fromkeys(["Gather", "GatherV2"], _gather),
    **dict.fromkeys(["Add", "AddV2"], _elementwise(_add)),
    "Sub": _elementwise(_subtract),
    "Mul": _elementwise(_multiply),
    "FloorDiv": _elementwise(_divide),
    "FloorMod": _elementwise(_remainder),
    "Maximum": _elementwise(_extreme(max)),
    "Minimum": _elementwise(_extreme(min)),
    "Size": _size,
    "Rank": _rank,
    "Range": _range,
    "Pack": _pack,
    "Unpack": _unpack,
    "ConcatV2": _concat,
    "ReverseV2": _reverse,
    "Prod": _prod,
    "Slice": _slice,
    "StridedSlice": _strided_slice,
}
