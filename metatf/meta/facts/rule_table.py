"""The table of direct shape rules, and how a rule reads its inputs.

A rule takes an op's attrs and its inputs' facts, and gives the shape of its output, or a list for several.
It raises `Undecided` for anything unusual or wrong, so that errors are found and worded by TensorFlow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

from metatf.meta.facts.record import Elements, Facts
from metatf.meta.facts.sizes import Shape, Sizes, Undecided, Unranked, shape_from

ShapeRule: TypeAlias = Callable[..., Shape | list[Shape]]
SHAPE_RULES: dict[str, ShapeRule] = {}

_Rule = TypeVar("_Rule", bound=ShapeRule)


def shape_rule(op_types: str | Iterable[str]) -> Callable[[_Rule], _Rule]:
    """Registers a rule for some op types, which may be given as one text."""

    def register(rule: _Rule) -> _Rule:
        SHAPE_RULES.update(dict.fromkeys(op_types.split() if isinstance(op_types, str) else op_types, rule))
        return rule

    return register


def require(condition: object) -> None:
    if not condition:
        raise Undecided


def ranked(tensor: Facts, rank: int | None = None, at_least: int = 0) -> Sizes:
    """The sizes of an input of known rank."""
    shape = tensor.shape
    if isinstance(shape, Unranked) or len(shape) < at_least or rank not in (None, len(shape)):
        raise Undecided
    return shape


def entries(tensor: Facts, rank: int | None = 1) -> Elements:
    """The entries of an integer vector, or scalar, of known length."""
    ranked(tensor, rank)
    if tensor.elements is None:
        raise Undecided
    return tensor.elements


def numbers(tensor: Facts, rank: int | None = 1) -> list[int]:
    """The entries of a constant integer vector or scalar."""
    found = entries(tensor, rank)
    known = [entry for entry in found if isinstance(entry, int)]
    require(len(known) == len(found))
    return known


def axis_in(axis: int | Facts, rank: int) -> int:
    """An axis, from an attr or a constant scalar, counted from the front."""
    number = numbers(axis, 0)[0] if isinstance(axis, Facts) else axis
    require(-rank <= number < rank)
    return number % rank


def listed_shape(vector: Facts) -> Shape:
    """The shape that an integer vector lists."""
    if isinstance(vector.entries, Unranked):
        return vector.entries
    sizes = entries(vector)
    require(not any(isinstance(size, int) and size < 0 for size in sizes))
    return shape_from(sizes)
