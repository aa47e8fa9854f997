"""The laws of products and sums: regrouping, distributing, factoring and collecting."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from metatf.extend import Tensor
from metatf.meta.terms.keys import is_same
from metatf.rewriting import Decline, Law, Match
from metatf.rules.laws.building import direction, example
from metatf.rules.laws.lowering import as_einsum, lowered
from metatf.rules.laws.notation import Axis, Factor, Product, labels_in
from metatf.rules.laws.reading import ARITHMETIC, PRODUCTS, deep, opened, opened_at, readings, shallow
from metatf.rules.laws.sums import MOST_TERMS, SUMS, added_up, addends, collected, distributed, in_order

_SMALL, _LARGE = 2, 2**16
_LAYERS = frozenset(["Conv2D"])
"""These are read only as part of another product. Alone, their own kernels are the fastest."""


def _guesses(product: Product) -> list[dict[int, int]]:
    """The best order of a product depends on its open sizes: all may be small or large, or one large."""
    labels = [label for label, size in product.sizes.items() if not isinstance(size, int)]
    if not labels or len(product.factors) < 3:
        return [{}]
    alone = [{label: _LARGE} for label in labels if len(labels) > 1]
    return [{}, dict.fromkeys(labels, _SMALL), dict.fromkeys(labels, _LARGE), *alone]


@direction(
    PRODUCTS - _LAYERS,
    example(lambda a, b, c: tf.transpose(a) @ b @ c, (4, 3), (4, 5), (5, 1)),
    example(lambda a, b: tf.linalg.trace(a @ b), (2, 3, 4), (4, 3)),
    example(lambda a, w: tf.linalg.diag(w) @ a / 8, (3, 4), (3,)),
    example(lambda a, b: tf.reduce_sum(a[:, None] * b, -1), (None, 3), (4, 3)),
    example(lambda a, b: tf.reduce_mean(a @ b, 0), (None, 3), (3, 2)),
    looks_into=PRODUCTS,
)
def _regrouped(m: Match) -> Iterator[Tensor]:
    known = m.memo.setdefault(_regrouped, {})
    for reading in readings(m.root):
        product = in_order(reading, m)
        key = product.key(), product.scale
        if key not in known:
            known[key] = []
            for guesses in _guesses(product):
                with contextlib.suppress(Decline):
                    known[key].append(lowered(product, guesses))
        yield from known[key]


regroup = Law.from_rules(_regrouped, name="regroup")
"""`(a @ b) @ c` = `a @ (b @ c)`, `trace(a @ b)` = `sum(a * transpose(b))`, and every other equation between
two spellings of one product in index notation."""


@direction(["Sum"], example(lambda a, b: tf.reduce_sum(a * b, -1), (2, 3), (2, 3)), looks_into=["Mul"])
def _as_einsum(m: Match) -> Iterator[Tensor]:
    product = shallow(m.root)
    inner = opened_at(product, 0) if len(product.factors) == 1 else None
    if inner is not None and len(inner.factors) == 2 and inner.scale == 1 and not inner.averaged:
        first, second = inner.factors
        if {*first.labels} == {*second.labels} and not inner.used_labels() <= {*labels_in(inner.output)}:
            yield as_einsum(inner)


@direction(["Einsum"], example(lambda a, b: tf.einsum("...ij,kj->...ki", a, b), (2, 3, 4), (5, 4)))
def _from_einsum(m: Match) -> Tensor:
    return lowered(shallow(m.root))


einsum = Law.from_rules(_as_einsum, _from_einsum, name="einsum")
"""`sum(a * b, axes)` = `einsum(a, b)`. One op needs no memory for the product, and two may be vectorized."""


def _multiplied_out(product: Product) -> list[Product]:
    """The terms of a product in which each sum is multiplied out, as long as there are few."""
    done: list[Product] = []
    pending = [product]
    while pending:
        term = pending.pop()
        positions = range(len(term.factors)) if len(done) + len(pending) + 1 < MOST_TERMS else ()
        parts = next(filter(None, (distributed(term, at) for at in positions)), None)
        if parts is None:
            done.append(term)
        else:
            pending += map(deep, reversed(parts))
    return done


@direction(
    ARITHMETIC - _LAYERS,
    example(lambda a, b, c: a @ (b - c), (2, 3), (3, 4), (1, 4)),
    example(lambda a, b: tf.reduce_sum(tf.square(a[:, None] - b), -1), (2, 3), (4, 3)),
    looks_into=SUMS | PRODUCTS,
)
def _distributed(m: Match) -> Iterator[Tensor]:
    first = shallow(m.root)
    sums = [distributed(first, at) for at in range(len(first.factors))]
    for terms in filter(None, [_multiplied_out(deep(first)), *sums]):
        if len(terms) > 1:
            with contextlib.suppress(Decline):
                yield added_up(collected(terms, m))


def _boundary(term: Product, position: int) -> list[int]:
    """The labels through which the other factors of a term meet the output and one factor."""
    return labels_in(term.output) + term.factors[position].labels


def _layout(term: Product, position: int) -> tuple[object, ...]:
    """What two terms share if one factor has the same part in both."""
    labels = _boundary(term, position)
    axes = (*term.output, *term.factors[position].axes)
    return (
        tuple(map(len, axes)),
        [(labels.index(label), term.sizes[label]) for label in labels],
        term.averaged,
    )


def _factored_out(group: Sequence[tuple[Product, int]]) -> Product:
    """The sum of some terms as a product of two: the factor that each has at its position, and the rest."""
    rests = []
    for term, position in group:
        rest = term.copy()
        del rest.factors[position]
        rests.append((rest, _boundary(term, position)))
    found = [
        labels.index(it) for rest, labels in rests for f in rest.factors for it in f.labels if it in labels
    ]
    places = sorted(set(found))
    layout: list[Axis] = [(place,) for place in places]
    for rest, labels in rests:
        for factor in rest.factors:  # one that has just these labels need not be reshaped
            if sorted(factor.labels) == sorted(labels[place] for place in places):
                layout = [tuple(map(labels.index, axis)) for axis in factor.axes]
    for rest, labels in rests:
        rest.output = tuple(tuple(labels[place] for place in axis) for axis in layout)
        rest.sizes = {label: rest.sizes[label] for label in (*rest.used_labels(), *labels_in(rest.output))}
    first, position = group[0]
    factors = [first.factors[position], Factor(added_up([rest for rest, _ in rests]), rests[0][0].output)]
    return Product(first.dtype, factors, first.output, {it: first.sizes[it] for it in rests[0][1]})


@direction(
    SUMS,
    example(lambda a, b, c: a @ b - a @ c, (None, 3), (3, 4), (3, 4)),
    example(lambda a, b, c: a * b + c + 2 * a, (2, 3), (3,), (2, 1)),
    looks_into=SUMS | PRODUCTS,
)
def _factored(m: Match) -> Iterator[Tensor]:
    def once(term: Product) -> Product:
        term = opened(term)
        return (opened_at(term, 0) if len(term.factors) == 1 else None) or term

    seen = set()
    for read in once, deep:
        terms = [term for term in collected(addends(m.root, read), m) if term.scale]
        places = [(row, at) for row, term in enumerate(terms) for at in range(len(term.factors))]
        for row, position in places:
            term = terms[row]
            alike = {row: position}
            for other, at in places:
                is_alike = is_same(terms[other].factors[at].tensor, term.factors[position].tensor)
                if other != row and is_alike and _layout(terms[other], at) == _layout(term, position):
                    alike.setdefault(other, at)
            key = tuple(terms[other].key() for other in range(len(terms))), tuple(sorted(alike.items()))
            if len(alike) < 2 or term.averaged or key in seen:
                continue
            seen.add(key)
            others = itertools.compress(terms, (other not in alike for other in range(len(terms))))
            with contextlib.suppress(Decline):
                yield added_up([_factored_out([(terms[other], at) for other, at in alike.items()]), *others])


distribute = Law.from_rules(_distributed, _factored, name="distribute")
"""`a @ (b + c)` = `a @ b + a @ c`, for any product and any sum."""


@direction(
    SUMS,
    example(lambda a, b, c: a + b + c, (2, 3), (3,), ()),
    example(lambda a, b: 3 * a - (b + a), (None, 3), (3,)),
    looks_into=SUMS | PRODUCTS,
)
def _collected(m: Match) -> Iterator[Tensor]:
    for read in opened, deep:
        terms = addends(m.root, read)
        like = collected(terms, m)
        if read is opened or sum(bool(term.scale) for term in like) < len(terms):
            yield added_up(like)


collect = Law.from_rules(_collected, name="collect")
"""`(a + b) + c` = `a + (b + c)`, `a + 2 * a` = `3 * a`, and every other regrouping of a sum."""
