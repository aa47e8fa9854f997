"""The laws of sums: distributing, factoring and collecting. Greedy rules factor where that saves an op."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from metatf.extend import Convolution, Tensor, TensorTerm, is_same
from metatf.guards import is_unshared
from metatf.meta import mt, var
from metatf.patterns import any_of
from metatf.rewriting import Decline, Law, Match
from metatf.rules.conditions import is_wide_float, may_regroup
from metatf.rules.definitions import applied, equation, example
from metatf.rules.laws.building import direction
from metatf.rules.laws.notation import Axis, Factor, Product, labels_in
from metatf.rules.laws.reading import ARITHMETIC, PRODUCTS, deep, opened, opened_at, shallow
from metatf.rules.laws.sums import MOST_TERMS, SUMS, added_up, addends, collected, distributed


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
    ARITHMETIC - Convolution.types,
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
    """A key that two terms share if the factor at `position` plays the same role in both."""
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

x, a, b = var("x"), var("a"), var("b")


def _factoring(f: Callable[[TensorTerm], Tensor], name: str) -> Law:
    """The law `f(a) ± f(b)` = `f(a ± b)`, for a linear `f`. Unlike `distribute`, it needs no ranks."""

    def summed_first(m: Match) -> Tensor:
        return f(applied(m.root.op, [m[a], m[b]]))

    pattern = any_of(f(a) + f(b), f(a) - f(b))
    return Law.from_rules(equation(pattern, summed_first, when=is_wide_float & may_regroup, name=name))


factor_out = _factoring(lambda term: x * term, "factor_out")
divisor_out = _factoring(lambda term: term / x, "divisor_out")
left_matrix_out = _factoring(lambda term: mt.matmul(x, term), "left_matrix_out")
right_matrix_out = _factoring(lambda term: mt.matmul(term, x), "right_matrix_out")

common_factor = factor_out.forwards.where(pays=is_unshared, name="common_factor")
"""`x*a ± x*b` → `x * (a ± b)`. It saves a product."""

common_divisor = divisor_out.forwards.where(pays=is_unshared, name="common_divisor")
"""`a/x ± b/x` → `(a ± b) / x`. It saves a division."""

common_left_matrix = left_matrix_out.forwards.where(pays=is_unshared, name="common_left_matrix")
"""`x@a ± x@b` → `x @ (a ± b)`. It saves a matrix product."""

common_right_matrix = right_matrix_out.forwards.where(pays=is_unshared, name="common_right_matrix")
"""`a@x ± b@x` → `(a ± b) @ x`. It saves a matrix product."""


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
