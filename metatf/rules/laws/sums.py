"""Sums of products: reading them, collecting like terms, and writing them back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Sequence

from metatf.extend import Elementwise, Tensor, family_of, fill_of, identity_of
from metatf.meta import mt
from metatf.rewriting import Decline, Match
from metatf.rules.laws.building import guessed_count, scalar, sizes, stretched
from metatf.rules.laws.lowering import lowered_unbroadcast
from metatf.rules.laws.notation import Product, labels_in
from metatf.rules.laws.reading import opened

SUMS = Elementwise.where(adds=True) | {"Sub", "BiasAdd"}
MOST_TERMS = 12


def distributed(product: Product, position: int) -> list[Product] | None:
    """The terms of a product after multiplying out one factor; `None` if that factor is no sum."""
    tensor = product.factors[position].tensor
    signs = family_of(tensor.op).signs if tensor.op.type in SUMS else None
    if signs is None:
        return None
    with contextlib.suppress(Decline):
        terms = []
        for sign, operand in zip(signs, tensor.op.flat, strict=True):
            term = product.with_operand(position, operand)
            term.scale *= sign
            term.drop_unused_labels()
            terms.append(opened(term))
        return terms
    return None


def addends(tensor: Tensor, read: Callable[[Product], Product] = opened) -> list[Product]:
    """The terms of a sum, however it is bracketed and scaled, each as `read` opens it."""
    terms, position = [Product.of(tensor)], 0
    for _ in range(4 * MOST_TERMS):
        if position == len(terms):
            break
        term = terms[position] = read(terms[position])
        is_plain = len(term.factors) == 1 and term.used_labels() <= {*labels_in(term.output)}
        parts = distributed(term, 0) if is_plain and len(terms) < MOST_TERMS else None
        if parts is None:
            position += 1
        else:
            terms[position : position + 1] = parts
    return terms


def with_sorted_factors(product: Product, match: Match) -> Product:
    """The product with its factors in the order that the search met them, so that equal ones look alike."""
    result = product.copy()
    result.factors.sort(key=lambda factor: _rank_of(factor.tensor, match))
    return result


def _rank_of(tensor: Tensor, match: Match) -> int:
    ranks: dict[Hashable, tuple[int, Tensor]] = match.memo.setdefault(_rank_of, {})
    return ranks.setdefault(identity_of(tensor), (len(ranks), tensor))[0]


def collected(terms: Iterable[Product], match: Match) -> list[Product]:
    """The terms of a sum in a fixed order, with like terms added up. One that cancels keeps the scale 0."""
    found: dict[Hashable, Product] = {}
    for term in terms:
        term = with_sorted_factors(term, match)
        if any(fill_of(factor.tensor) == 0 for factor in term.factors):
            term.scale = 0.0
        first = found.setdefault(term.key(), term)
        if first is not term:
            if _absorbs(first, term):
                raise Decline("the scale of one term would vanish in that of a like term")
            first.scale += term.scale
    return sorted(found.values(), key=lambda term: [_rank_of(f.tensor, match) for f in term.factors])


def _absorbs(a: Product, b: Product) -> bool:
    """Whether one of two scales would vanish in their sum, as in `1 - p + 1e-8`."""
    rounded = a.dtype.as_numpy_dtype
    return bool(a.scale and b.scale) and rounded(a.scale + b.scale) in (rounded(a.scale), rounded(b.scale))


def added_up(terms: Sequence[Product]) -> Tensor:
    """The term for a sum of products of one shape. The smallest are added first, before they broadcast."""
    parts, spanned = [], set()
    for term in terms:
        if term.scale:
            positive = term.copy()
            positive.scale = abs(term.scale)
            parts.append((lowered_unbroadcast(positive), term.scale < 0))
            spanned |= {at for at, axis in enumerate(term.output) if term.used_labels().intersection(axis)}
    parts.sort(key=lambda part: guessed_count(sizes(part[0])))
    total, is_negated = parts[0] if parts else (scalar(0, terms[0].dtype), False)
    for part, is_negative in parts[1:]:
        if is_negative == is_negated:
            total = mt.addv2(total, part)
        else:
            total, is_negated = mt.sub(part, total) if is_negated else mt.sub(total, part), False
    total = mt.neg(total) if is_negated else total
    shape = list(map(terms[0].size, terms[0].output))
    is_whole = parts and all(size == 1 or axis in spanned for axis, size in enumerate(shape))
    return total if is_whole else stretched(total, shape)
