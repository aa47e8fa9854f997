"""Sizes that are known only by name, and their arithmetic. Equal sizes are equal on every run."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterable
from typing import TypeAlias

import tensorflow as tf

_SERIALS = itertools.count(1)
_BROADCAST_OPERANDS = 8
"""How many operands a broadcast remembers, so that a long sum does not cost quadratic time."""


class Undecided(Exception):
    """What is known of an op's operands does not answer the question, or the op may be an error."""


@dataclasses.dataclass(frozen=True, slots=True)
class Symbolic:
    """An open size: a positive number times a product of symbols, each of which may be 0 or more."""

    coefficient: int
    symbols: tuple[str, ...]
    broadcast_of: frozenset[Symbolic] = dataclasses.field(default=frozenset(), compare=False)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Symbolic):
            return Symbolic(self.coefficient * other.coefficient, tuple(sorted(self.symbols + other.symbols)))
        if other < 0:
            raise ValueError(f"A size cannot be multiplied by {other}.")
        if other == 1:
            return self
        return Symbolic(self.coefficient * int(other), self.symbols) if other else 0

    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> Size:
        return quotient(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return quotient(other, self)

    def __repr__(self) -> str:
        product = "*".join(self.symbols)
        return product if self.coefficient == 1 else f"{self.coefficient}*{product}"


@dataclasses.dataclass(frozen=True, slots=True)
class Unranked:
    """A shape of unknown rank. It has a name, so that two tensors can be known to share it."""

    name: str = dataclasses.field(default_factory=lambda: f"shape{next(_SERIALS)}")
    broadcast_of: frozenset[Shape] = dataclasses.field(default=frozenset(), compare=False)

    def __repr__(self) -> str:
        return self.name


Dims: TypeAlias = tuple[int | None, ...] | None
"""A static shape, as TensorFlow has it: `None` for an open size or an unknown rank."""

Size: TypeAlias = int | Symbolic
Sizes: TypeAlias = tuple[Size, ...]
Shape: TypeAlias = Sizes | Unranked


def new_size() -> Symbolic:
    """A size that is not known to equal any other."""
    return Symbolic(1, (f"s{next(_SERIALS)}",))


def derived(function: str, *arguments: Size | str | None) -> Symbolic:
    """The size that some function of other sizes has. The same function of the same sizes gives the same."""
    return Symbolic(1, (_name_for(function, arguments),))


def _name_for(function: str, arguments: Iterable[object]) -> str:
    # A digest keeps a symbol flat, however long the chain of ops that led to it.
    return f"{function}_{hashlib.blake2b(repr(list(arguments)).encode(), digest_size=10).hexdigest()}"


def shape_from(dims: Iterable[Size | None] | Unranked | None) -> Shape:
    """A shape with a new symbol for whatever is `None`."""
    if dims is None:
        return Unranked()
    if isinstance(dims, Unranked) or (type(dims) is tuple and None not in dims):
        return dims
    return tuple([new_size() if size is None else size for size in dims])


def static_dims(shape: tf.TensorShape) -> Dims:
    return None if shape.rank is None else tuple(shape.as_list())


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def total(sizes: Iterable[Size]) -> Size:
    """The sum of sizes. A negative number among them must leave it at 0 or more."""
    coefficients: dict[tuple[str, ...], int] = {}
    for size in sizes:
        symbols, coefficient = (size.symbols, size.coefficient) if isinstance(size, Symbolic) else ((), size)
        coefficients[symbols] = coefficients.get(symbols, 0) + coefficient
    terms = [Symbolic(c, symbols) if symbols else c for symbols, c in sorted(coefficients.items()) if c]
    if len(terms) > 1:
        return derived("sum", *terms)
    return terms[0] if terms else 0


def quotient(dividend: Size, divisor: Size) -> Size:
    """`dividend // divisor`, for a divisor above 0. With open sizes, a new symbol unless it is exact."""
    if isinstance(dividend, int):
        if isinstance(divisor, int):
            return dividend // divisor
        return derived("quotient", dividend, divisor)
    divisor = divisor if isinstance(divisor, Symbolic) else Symbolic(divisor, ())
    symbols = list(dividend.symbols)
    for symbol in divisor.symbols:
        if symbol not in symbols:
            return derived("quotient", dividend, divisor)
        symbols.remove(symbol)
    coefficient, remainder = divmod(dividend.coefficient, divisor.coefficient)
    if remainder:
        return derived("quotient", dividend, divisor)
    return Symbolic(coefficient, tuple(symbols)) if symbols else coefficient


def agreed(a: Size, b: Size) -> Size:
    """The better known of two sizes that an op requires to be equal."""
    if isinstance(b, Symbolic):
        return a
    if isinstance(a, int) and a != b:
        raise Undecided
    return b


def agreed_shape(a: Shape, b: Shape) -> Shape:
    """As `agreed`, for whole shapes."""
    if isinstance(b, Unranked) or a is b:
        return a
    if isinstance(a, Unranked):
        return b
    if len(a) != len(b):
        raise Undecided
    return tuple(map(agreed, a, b))


def either_shape(a: Shape, b: Shape) -> Shape:
    """What is known of a shape that is one of two."""
    if a == b:
        return a
    if isinstance(a, Unranked) or isinstance(b, Unranked) or len(a) != len(b):
        return Unranked()
    return tuple(mine if mine == theirs else new_size() for mine, theirs in zip(a, b, strict=True))


def broadcast(a: Shape, b: Shape) -> Shape:
    """The shape of an elementwise op over two shapes."""
    if a == b or b == ():
        return a
    if a == ():
        return b
    if isinstance(a, Unranked) or isinstance(b, Unranked):
        operands = frozenset().union(*(getattr(shape, "broadcast_of", None) or [shape] for shape in (a, b)))
        name = _name_for("broadcast", sorted(map(repr, operands)))
        return Unranked(name, operands if len(operands) <= _BROADCAST_OPERANDS else frozenset())
    return broadcast_sizes(a, b)


def broadcast_sizes(a: Sizes, b: Sizes) -> Sizes:
    """As `broadcast`, for known ranks."""
    if len(a) < len(b):
        a, b = b, a
    extra = len(a) - len(b)
    return a[:extra] + tuple(map(broadcast_size, a[extra:], b))


def broadcast_size(a: Size, b: Size) -> Size:
    if b == 1 or a == b:
        return a
    if a == 1:
        return b
    if isinstance(a, int) or isinstance(b, int):
        return agreed(a, b)
    # Either open size may turn out to be 1, so the result is not known to equal the one or the other.
    operands = (a.broadcast_of or frozenset([a])) | (b.broadcast_of or frozenset([b]))
    name = _name_for("broadcast", sorted(map(repr, operands)))
    return Symbolic(1, (name,), operands if len(operands) <= _BROADCAST_OPERANDS else frozenset())
