"""Work that need not be done at run time, or not twice: constants and common subexpressions."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from metatf.extend import COMPUTABLE, Tensor, compact, constant_value, value_of
from metatf.guards import No, guard
from metatf.meta import mt, var
from metatf.rewriting import Match, Rule

FOLDED_ELEMENTS = 2**16
"""The most elements that an op may read from one input, or give, and still be folded into a constant."""

FOLDED_GROWTH = 1024
"""How many bytes more than the constants that it makes unnecessary a folded constant may take in a file."""

_FOLDABLE = COMPUTABLE | {"Rank", "Shape", "Size", "StopGradient"}


@guard
def has_constant_inputs(m: Match) -> bool:
    if not isinstance(m.root, Tensor) or m.root.op.type not in _FOLDABLE:
        return False
    return all(tensor.op.type == "Const" for tensor in m.root.op.flat)


def stored_bytes(value: np.ndarray) -> int:
    """A constant whose elements are all one number is stored as that number."""
    return compact(value).nbytes


@guard
def keeps_the_file_small(m: Match) -> bool | No:
    """Weights that are packed, in a small dtype or as a table and its indices, stay packed."""
    value = value_of(m.root, FOLDED_ELEMENTS)
    if value is None or stored_bytes(value) <= FOLDED_GROWTH:
        return True
    operands = {id(tensor.op): tensor for tensor in m.root.op.flat}
    freed = [constant_value(tensor) for tensor in operands.values() if goes_too(m, tensor)]
    growth = stored_bytes(value) - sum(stored_bytes(each) for each in freed if each is not None)
    return growth <= FOLDED_GROWTH or No(f"its value would take {growth:,} more bytes than its inputs")


def goes_too(m: Match, operand: Tensor) -> bool:
    """Whether nothing but the root reads an operand."""
    uses = sum(tensor.op is operand.op for tensor in m.root.op.flat)
    return len(m.users(operand)) <= uses


def folded(m: Match) -> Tensor | None:
    # If TensorFlow fails to compute it, the error is for whoever runs the graph and takes this branch.
    value = value_of(m.root, FOLDED_ELEMENTS)
    return None if value is None or value.size > FOLDED_ELEMENTS else mt(value)


fold_constants = Rule(
    var(),
    folded,
    when=has_constant_inputs,
    pays=keeps_the_file_small,
    name="fold_constants",
    same_gradient=True,
)
"""`f(constants)` → its value, unless that makes the file larger. Other rules can then read the value."""


def earlier_twin(m: Match) -> Tensor | None:
    # An `Identity` that is still there holds a name or a place, and merging it would only make another.
    if not isinstance(m.root, Tensor) or m.root.op.type == "Identity":
        return None
    # A bare GraphDef does not say which string constant its saver feeds a file name into.
    if m.root.op.type == "Const" and m.root.dtype == tf.string:
        return None
    return m.twin()


common_subexpression = Rule(var(), earlier_twin, name="common_subexpression", same_gradient=True)
"""`f(x)`, `f(x)` → one `f(x)`. A pure op gives the same value each time."""

FOLDING = [fold_constants]
RULES = [*FOLDING, common_subexpression]
