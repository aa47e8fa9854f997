"""The cheapest order for a chain of matrix products."""

from __future__ import annotations

from typing import NamedTuple

from metatf.extend import Tensor, is_pure_value
from metatf.meta import mt, var
from metatf.meta.terms.types import TensorTerm
from metatf.patterns import any_of
from metatf.rewriting import Match
from metatf.rules.definitions import equation
from metatf.rules.precision import is_wide_float

LONGEST_CHAIN = 16
"""How many matrices are ordered at once. The search takes cubic time, so a longer chain goes in parts."""


class Factor(NamedTuple):
    """A matrix in a chain, and the multiplications spent on computing it within the chain."""

    tensor: Tensor
    transposed: bool = False
    rows: int = 0
    columns: int = 0
    cost: int = 0


def factor(tensor: Tensor, transposed: bool) -> Factor:
    """Sizes that are not known are 0."""
    rows, columns = [size or 0 for size in tensor.shape.dims or (0, 0)]
    return Factor(tensor, transposed, *((columns, rows) if transposed else (rows, columns)))


def operands(product: Factor) -> list[Factor]:
    """The two factors of a product. Transposing it transposes and swaps them."""
    op = product.tensor.op
    flags = op.node_def.attr["transpose_a"], op.node_def.attr["transpose_b"]
    found = [factor(tensor, flag != product.transposed) for tensor, flag in zip(op.flat, flags, strict=True)]
    return found[::-1] if product.transposed else found


def chain_of(m: Match) -> tuple[list[Factor], int]:
    """The matrices that the root multiplies, and what that costs as it is written."""

    def opens(part: Factor) -> bool:
        op = part.tensor.op
        return op.type == "MatMul" and is_pure_value(op) and (op is m.root.op or not m.is_shared(op))

    chain, cost = [Factor(m.root)], 0
    while len(chain) < LONGEST_CHAIN:
        at = next((at for at, part in enumerate(chain) if opens(part)), None)
        if at is None:
            break
        chain[at : at + 1] = left, right = operands(chain[at])
        cost += left.rows * left.columns * right.columns
    return chain, cost


def cheapest(chain: list[Factor]) -> Factor:
    """The product of a chain. It finds the best order of each stretch, from the shortest up."""
    best = {(at, at + 1): part for at, part in enumerate(chain)}
    for length in range(2, len(chain) + 1):
        for start in range(len(chain) - length + 1):
            end = start + length
            pairs = [(best[start, split], best[split, end]) for split in range(start + 1, end)]
            costs = [a.cost + b.cost + a.rows * a.columns * b.columns for a, b in pairs]
            a, b = pairs[costs.index(min(costs))]
            tensor = mt.matmul(a.tensor, b.tensor, transpose_a=a.transposed, transpose_b=b.transposed)
            best[start, end] = Factor(tensor, False, a.rows, b.columns, min(costs))
    return best[0, len(chain)]


def reordered(m: Match) -> Tensor | None:
    chain, cost = chain_of(m)
    sizes = {size for part in chain for size in (part.rows, part.columns)}
    if 0 in sizes or len(sizes) == 1:
        return None
    best = cheapest(chain)
    return best.tensor if best.cost < cost else None


def product(left: TensorTerm, right: TensorTerm) -> Tensor:
    return mt.matmul(left, right, transpose_a=var(), transpose_b=var())


a, b, c = var("a"), var("b"), var("c")

matrix_chain = equation(
    any_of(product(product(a, b), c), product(a, product(b, c))),
    reordered,
    when=is_wide_float,
    name="matrix_chain",
)
"""`(a @ b) @ v` → `a @ (b @ v)`, or whichever order is cheapest. For a vector `v`, that is quadratic
work in place of cubic."""
