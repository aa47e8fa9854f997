"""The laws that regroup one product, and the greedy rule that orders a chain of matrices by them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import tensorflow as tf

from metatf.extend import Convolution, Op, Tensor, postorder
from metatf.meta import mt, var
from metatf.patterns import any_of
from metatf.rewriting import Decline, Law, Match, rule
from metatf.rules.conditions import is_wide_float
from metatf.rules.definitions import example
from metatf.rules.laws.building import direction, fixed, known, sizes
from metatf.rules.laws.lowering import as_einsum, lowered
from metatf.rules.laws.notation import Product, labels_in
from metatf.rules.laws.reading import PRODUCTS, opened_at, opened_once, readings, shallow
from metatf.rules.laws.sums import with_sorted_factors

_SMALL, _LARGE = 2, 2**16

LONGEST_CHAIN = 16
"""How many matrices `matrix_chain` orders at once. A longer chain goes in parts."""


def _guesses(product: Product) -> list[dict[int, int]]:
    """Values to try for the open sizes, which decide the best order: all small, all large, or one large."""
    labels = [label for label, size in product.sizes.items() if not isinstance(size, int)]
    if not labels or len(product.factors) < 3:
        return [{}]
    alone = [{label: _LARGE} for label in labels if len(labels) > 1]
    return [{}, dict.fromkeys(labels, _SMALL), dict.fromkeys(labels, _LARGE), *alone]


@direction(
    PRODUCTS - Convolution.types,  # alone, a convolution's own kernel is the fastest
    example(lambda a, b, c: tf.transpose(a) @ b @ c, (4, 3), (4, 5), (5, 1)),
    example(lambda a, b: tf.linalg.trace(a @ b), (2, 3, 4), (4, 3)),
    example(lambda a, w: tf.linalg.diag(w) @ a / 8, (3, 4), (3,)),
    example(lambda a, b: tf.reduce_sum(a[:, None] * b, -1), (None, 3), (4, 3)),
    example(lambda a, b: tf.reduce_mean(a @ b, 0), (None, 3), (3, 2)),
    looks_into=PRODUCTS,
)
def _regrouped(m: Match) -> Iterator[Tensor]:
    forms = m.memo.setdefault(_regrouped, {})
    for reading in readings(m.root):
        product = with_sorted_factors(reading, m)
        key = product.key(), product.scale
        if key not in forms:
            forms[key] = []
            for guesses in _guesses(product):
                with contextlib.suppress(Decline):
                    forms[key].append(lowered(product, guesses))
        yield from forms[key]


regroup = Law.from_rules(_regrouped, name="regroup")
"""`(a @ b) @ c` = `a @ (b @ c)`, `trace(a @ b)` = `sum(a * transpose(b))`, and every other equation between
two spellings of one product in index notation."""


def _multiplications(op: Op) -> int:
    """`rows * inner * columns` for a product of two matrices. Each size is in two of its three tensors."""
    return math.isqrt(math.prod(fixed(size) for it in (*op.flat, *op.outputs) for size in sizes(it)))


_ANY_PRODUCT = mt.matmul(var(), var(), attrs=var())
_CHAIN = any_of(mt.matmul(_ANY_PRODUCT, var(), attrs=var()), mt.matmul(var(), _ANY_PRODUCT, attrs=var()))


@rule(_CHAIN, when=is_wide_float, same_gradient=True)
def matrix_chain(m: Match) -> Tensor | None:
    """`(a @ b) @ v` → `a @ (b @ v)`, or whichever order is cheapest. For a vector `v`, that is quadratic
    work in place of cubic.

    It is `regroup` where that pays: over products that nothing else uses, and only if it saves work.
    """
    chain, written, position = Product.of(m.root, labels_units=True), 0, 0
    while position < len(chain.factors) < LONGEST_CHAIN:
        op = chain.factors[position].tensor.op
        if op.type == "MatMul" and m.is_pure(op) and (op is m.root.op or not m.is_shared(op)):
            chain, written = known(opened_once(chain, position)), written + _multiplications(op)
        else:
            position += 1
    if len({*chain.sizes.values()}) == 1:
        return None  # all orders of square matrices cost the same
    best, matrices = lowered(chain), {id(factor.tensor.op) for factor in chain.factors}
    products = postorder([best], lambda op: id(op) in matrices)
    return best if sum(map(_multiplications, products)) < written else None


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
