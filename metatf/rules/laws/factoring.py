"""The laws of sums: distributing, factoring and collecting. Greedy rules factor where that saves an op."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from metatf.extend import Convolution, Family, Tensor, is_same, sizes_of
from metatf.guards import Guard, is_unshared
from metatf.meta import mt, var
from metatf.patterns import any_of
from metatf.rewriting import Decline, Law, Match, Rule
from metatf.rules.definitions import applied, equation
from metatf.rules.laws.building import direction, example
from metatf.rules.laws.notation import DTYPES, Axis, Factor, Product, labels_in
from metatf.rules.laws.reading import ARITHMETIC, PRODUCTS, deep, opened, opened_at, shallow
from metatf.rules.laws.sums import MOST_TERMS, SUMS, added_up, addends, collected, distributed
from metatf.rules.precision import is_wide_float
from metatf.rules.ranks import may_regroup

_DISTRIBUTIVE = {"Mul", "RealDiv", "MatMul"}
"""The ops in which a sum of results is the result for a sum of operands, however those broadcast."""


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


def _with_common_operand(m: Match) -> Iterator[Tensor]:
    """`f(x, a) ± f(x, b)` as `f(x, a ± b)`, for a product or a quotient `f`. It needs no ranks."""
    if m.root.op.type not in ("Add", "AddV2", "Sub"):
        return
    left, right = (term.op for term in m.root.op.flat)
    if (
        left.type in _DISTRIBUTIVE
        and len({(op.type, op.node_def.attr.essential()) for op in (left, right)}) == 1
    ):
        orders = [right.flat, right.flat[::-1]] if left.op_def.schema.commutative else [right.flat]
        for theirs, at in itertools.product(orders, reversed(Family.of(left.type).linear_in)):
            if is_same(left.flat[1 - at], theirs[1 - at]):
                operands = list(left.flat)
                operands[at] = applied(m.root.op, [left.flat[at], theirs[at]])
                yield applied(left, operands)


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

    if m.root.dtype in DTYPES and sizes_of(m.root):  # without a rank, no bound on the error is known
        yield from _with_common_operand(m)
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


def _factoring(left: Tensor, right: Tensor, when: Guard, name: str) -> Rule:
    """The greedy rule that factors `left ± right`. It pays if nothing else needs the two terms."""
    pattern = any_of(left + right, left - right)
    return equation(pattern, _with_common_operand, when, name, pays=is_unshared, looks_into=_DISTRIBUTIVE)


common_factor = _factoring(x * a, x * b, is_wide_float & may_regroup, name="common_factor")
"""`x*a ± x*b` → `x * (a ± b)`. It saves a product."""

common_divisor = _factoring(a / x, b / x, is_wide_float & may_regroup, name="common_divisor")
"""`a/x ± b/x` → `(a ± b) / x`. It saves a division."""

common_left_matrix = _factoring(mt.matmul(x, a), mt.matmul(x, b), is_wide_float, name="common_left_matrix")
"""`x@a ± x@b` → `x @ (a ± b)`. It saves a matrix product."""

common_right_matrix = _factoring(mt.matmul(a, x), mt.matmul(b, x), is_wide_float, name="common_right_matrix")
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
