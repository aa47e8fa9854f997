"""Reads the terms of an e-graph as bare arithmetic: which are sums and products, and what is known of each.

Indices are left out. What stays is what decides how large a rounding error can be.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np
import tensorflow as tf

from metatf.meta.facts import family_of, fill_of, value_of
from metatf.meta.terms import Tensor, is_same
from metatf.ops.families import DiagonalMatrix, Family, Indexing, Pool, Repeat, Reshape, Segments
from metatf.rewriting import Decline
from metatf.rules.conditions import WIDE_FLOATS
from metatf.rules.laws.building import guessed_count, sizes
from metatf.rules.laws.linear import LINEAR
from metatf.rules.laws.notation import Product, labels_in
from metatf.rules.laws.reading import PRODUCTS, read_once
from metatf.rules.laws.sums import SUMS
from metatf.rules.rounding import short_columns

Kind = Literal["leaf", "reciprocal", "product", "contraction", "sum", "choice"]
"""A contraction adds up products, as `MatMul` and `Sum` do. A choice takes each element from one of its
operands, as a slice and a concatenation do. A leaf is any other op."""

_CHOOSING = Indexing.types | {"ConcatV2", "GatherNd", "Pack", "Pad"}
_RESHAPING = Reshape.types | Repeat.types
_SUMMING = LINEAR & (Pool.types | Segments.types | {"Cumsum"})
"""The linear ops that are known to add elements up, with no negative weight."""
_SHUFFLING = frozenset(["Cast", "MatrixBandPart", "ReverseV2", "Roll", "StopGradient"])
"""Ops that count as leaves, but whose result is a mask if their operand is one."""
_BRACKETS_SEARCHED = 3
"""How many levels of a sum are searched for a term and its opposite. Error-free summation uses three."""
_SERIALS = itertools.count()


@dataclasses.dataclass(eq=False)
class Quantity:
    """One tensor, as arithmetic.

    Attributes:
        count: Its number of elements.
        scale: What a product of the operands' typical sizes is multiplied by: a constant, or the number of
            terms in a contraction. A product of no operands is a constant.
        sign: 1 if it is never negative, -1 if it is never positive, and 0 if it may be either.
        term_signs: For a sum, 1 for each operand that is added and -1 for each that is subtracted.
        rounds: Whether its own op can round. A constant counts as rounded, since a law may have computed it.
        is_summed: Whether it adds up so many terms that it may round by as much as they are large.
        is_mask: Whether it only holds zeros and a few short numbers of one sign, so that a product with it
            picks elements.
        subtracts: Whether it holds short numbers of both signs, as `[1, -1]` does, or is a tensor times
            those. A sum over that is a difference, which may be exact.
        is_rounded: Whether each element already has a rounding error of its own, in proportion to its size.
        node: Its number in the e-graph, if it has one.
    """

    kind: Kind
    operands: tuple[Quantity, ...] = ()
    count: float = 1.0
    scale: float = 1.0
    sign: int = 0
    term_signs: tuple[int, ...] = ()
    rounds: bool = False
    is_summed: bool = False
    is_mask: bool = False
    subtracts: bool = False
    is_rounded: bool = False
    node: int | None = None
    serial: int = dataclasses.field(default_factory=_SERIALS.__next__)

    @property
    def is_constant(self) -> bool:
        return self.kind == "product" and not self.operands and not self.is_mask

    @property
    def is_short(self) -> bool:
        """Whether its elements have so few significant bits that a product with them may be exact."""
        return self.is_mask or self.subtracts or self.is_constant

    @property
    def can_cancel(self) -> bool:
        """Whether it adds terms that may have opposite signs, and so be far smaller than they are."""
        return self.kind in ("sum", "contraction") and not self.sign

    def lends_error(self, operand: Quantity) -> bool:
        """Whether an operand gives each element a rounding error of its own.

        A broadcast operand does not: its error is the same in many elements, and may cancel later.
        """
        return operand.is_rounded and operand.count >= self.count


def quantity_of(tensor: Tensor, read: Callable[[Tensor], Quantity]) -> Quantity:
    """A tensor's own op as arithmetic. `read` gives the quantities of its operands."""
    if tensor.dtype in WIDE_FLOATS:
        with contextlib.suppress(Decline):
            return _arithmetic(tensor, read)
    return Quantity("leaf")


def _arithmetic(tensor: Tensor, read: Callable[[Tensor], Quantity]) -> Quantity:
    op, count = tensor.op, guessed_count(sizes(tensor))
    if (fill := fill_of(tensor)) is not None and np.isfinite(fill):
        return Quantity("product", (), count, abs(float(fill)), -1 if fill < 0 else 1, rounds=True)
    if op.type == "Cast" and op.flat[0].dtype == tf.bool:
        return Quantity("product", (), count, sign=1, is_mask=True)
    if op.type == "OneHot" and fill_of(op.flat[2]) == 1 and fill_of(op.flat[3]) == 0:
        return Quantity("product", (), count, guessed_count(sizes(op.flat[0])) / count, sign=1, is_mask=True)
    if op.type in DiagonalMatrix.types:
        diagonal = read(op.flat[0])
        return Quantity("product", (diagonal,), count, diagonal.count / count, diagonal.sign, is_mask=True)
    if op.type in SUMS:
        return _sum(tuple(map(read, op.flat)), family_of(op).signs or (1, 1), count)
    if op.type == "Reciprocal":
        return _reciprocal(read(op.flat[0]))
    if op.type == "RealDiv" and not fill_of(op.flat[1]):
        return _product([read(op.flat[0]), _reciprocal(read(op.flat[1]))], count)
    if op.type in PRODUCTS and (product := read_once(tensor)) is not None:
        return _in_index_notation(product, read, count)
    if op.type == "Pow" and fill_of(op.flat[1]) == 2:
        return _product([read(op.flat[0])] * 2, count, sign=1)
    if op.type in _SUMMING:
        total = _product([read(op.flat[0])], count, guessed_count(sizes(op.flat[0])) / count, is_summed=True)
        total.is_rounded &= op.type not in Segments.types  # a segment may have one element
        return total
    if op.type in LINEAR:  # any other linear op may take differences
        return _product([read(op.flat[0]), _short(0, count)], count, is_summed=True)
    if op.type in _CHOOSING:
        return _choice([read(op.flat[at]) for at in family_of(op).data_inputs], count)
    if op.type in _RESHAPING:  # index notation cannot split an open size
        return _product([read(op.flat[0])], count)
    if (value := value_of(tensor)) is not None and value.size:
        return _table(value, count)
    if op.type in _SHUFFLING and (source := read(op.flat[0])).is_short:
        return _short(source.sign, count)
    return Quantity("leaf", (), count, sign=int(Family.of(op.type).never_negative))


def _table(value: np.ndarray, count: float) -> Quantity:
    """A constant of several numbers."""
    sign = 1 if value.min() >= 0 else -1 if value.max() <= 0 else 0
    if short_columns(value.reshape(-1, 1)).size:
        return _short(sign, count)
    # Some rows or columns of a matrix may be written ones.
    sides = (value, value.T) if value.ndim == 2 and not sign else ()
    subtracts = any(((it < 0).any(0) & (it > 0).any(0)).any() for it in map(short_columns, sides))
    return Quantity("leaf", (), count, sign=sign, subtracts=subtracts)


def _short(sign: int, count: float) -> Quantity:
    return Quantity("leaf", (), count, sign=sign, is_mask=bool(sign), subtracts=not sign)


def _common_sign(signs: Iterable[int]) -> int:
    first, *others = signs
    return first if all(sign == first for sign in others) else 0


def _reciprocal(divisor: Quantity) -> Quantity:
    return Quantity("reciprocal", (divisor,), divisor.count, sign=divisor.sign)


def _choice(parts: list[Quantity], count: float) -> Quantity:
    choice = Quantity("choice", tuple(parts), count, sign=_common_sign(it.sign for it in parts))
    # A gather that repeats elements repeats their errors, as a broadcast does.
    choice.is_rounded = all(it.is_rounded for it in parts) and sum(it.count for it in parts) >= count
    if all(it.is_short for it in parts):
        choice.is_mask, choice.subtracts = bool(choice.sign), not choice.sign
    return choice


def _sum(terms: tuple[Quantity, ...], signs: tuple[int, ...], count: float) -> Quantity:
    sign = _common_sign(own * term.sign for own, term in zip(signs, terms, strict=True))
    total = Quantity("sum", terms, count, sign=sign, term_signs=signs, rounds=True)
    # One exact term is no larger than the sum and the other terms together, so their errors cover it too.
    exact = sum(not total.lends_error(term) for term in terms)
    total.is_rounded = exact <= (0 if sign else 1) and exact < len(terms)
    if all(term.is_mask or term.subtracts for term in terms):
        total.is_mask, total.subtracts = bool(sign), not sign
    return total


def _in_index_notation(product: Product, read: Callable[[Tensor], Quantity], count: float) -> Quantity:
    summed = product.used_labels() - set(labels_in(product.output))
    terms = guessed_count(product.sizes[label] for label in summed - set(product.averaged))
    factors = [read(factor.tensor) for factor in product.factors]
    is_square = len(factors) == 2 and is_same(*(it.tensor for it in product.factors))
    is_square = is_square and product.factors[0].axes == product.factors[1].axes
    sign = int(math.copysign(1, product.scale)) * (1 if is_square else math.prod(it.sign for it in factors))
    result = _product(factors, count, abs(product.scale) * terms, sign, is_summed=bool(summed))
    if terms == 2 and len(factors) == 1 and not sign:  # as in `sum(stack([a, -b]), 0)`
        result.is_summed = result.is_rounded = False
    pairs = zip(product.factors, factors, strict=True)
    varying = {label for factor, own in pairs if not own.is_constant for label in factor.labels}
    result.is_rounded &= varying >= set(labels_in(product.output))  # `ones @ x` only repeats one row
    return result


def _product(
    factors: list[Quantity],
    count: float,
    scale: float = 1.0,
    sign: int | None = None,
    is_summed: bool = False,
) -> Quantity:
    sign = math.prod(it.sign for it in factors) if sign is None else sign
    result = Quantity("product", tuple(factors), count, scale, sign, is_summed=is_summed)
    has_mask = any(it.is_mask for it in factors)
    subtracts = any(it.subtracts for it in factors)
    is_short = all(it.is_short for it in factors)
    if is_summed and (subtracts or not (has_mask and len(factors) > 1)):
        rounds, result.subtracts = not subtracts, subtracts and is_short
        return dataclasses.replace(
            result, kind="contraction", rounds=True, is_summed=rounds, is_rounded=rounds
        )
    varying = [it for it in factors if not it.is_constant]
    number = scale * math.prod(it.scale for it in factors if it.is_constant)
    result.rounds = len(varying) > 1 or math.frexp(number)[0] != 0.5  # a power of 2 is exact
    result.is_mask = has_mask and is_short and not subtracts
    result.subtracts = subtracts
    # A product of two tensors of one shape is often exact: one may be a mask, or a scale that is still 1.
    is_outer = len(varying) > 1 and not (has_mask or subtracts) and all(it.count < count for it in varying)
    result.is_rounded = is_outer or any(map(result.lends_error, factors))
    return result


def is_compensation(total: Quantity, same: Callable[[Quantity], Quantity]) -> bool:
    """Whether a sum holds a term and its opposite, as `(a + b) - a` does. Such a sum measures rounding."""
    terms, seen = [(1, total)], set[tuple[int, Quantity]]()
    for _ in range(_BRACKETS_SEARCHED):
        terms = [
            (sign * own, same(operand))
            for sign, term in terms
            if term.kind == "sum"
            for own, operand in zip(term.term_signs, term.operands, strict=True)
        ]
        seen.update(terms)
    return any((-sign, term) in seen for sign, term in seen)
