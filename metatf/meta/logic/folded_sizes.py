"""Subterms of a pattern that depend only on shapes. Where shapes are static, tracing folds them."""

from __future__ import annotations

from metatf.meta.facts import facts_of, problem_of, value_of
from metatf.meta.logic.substitution import variables_in
from metatf.meta.terms.core import Tensor, op_of
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.types import Term
from metatf.meta.terms.variables import is_form, is_var
from metatf.ops import values
from metatf.ops.families import Family

FOLDED = frozenset(["Const", "Fill", "Identity"])
"""The ops that such a subterm may be folded to. TensorFlow writes many zeros or ones as a `Fill`."""

_READS_ONLY_A_SHAPE = Family.where(reads_only_shapes=True)


def depends_only_on_shapes(part: Term) -> bool:
    """Whether `part` reads nothing of its variables but shapes, as `rank(x) - 1` and `zeros_like(x)` do."""
    if type(part) is not Tensor or part.ground or op_of(part) is None:
        return False
    above = postorder([part], lambda op: op.ground or op.type in _READS_ONLY_A_SHAPE)
    if any(is_var(tensor) for op in above for tensor in op.flat):
        return False
    return not any(map(is_form, variables_in(part)))


def are_one_constant(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are known to have one and the same value on every run."""
    mine, theirs = facts_of(a), facts_of(b)
    if problem_of(a) or mine.dtype != theirs.dtype or mine.shape != theirs.shape:
        return False
    # Large tensors of zeros are compared without being written out.
    first, second = (mine.fill, theirs.fill) if mine.repeats else (value_of(a), value_of(b))
    return first is not None and second is not None and values.same(first, second)
