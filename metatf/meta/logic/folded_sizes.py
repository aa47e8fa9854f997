"""The parts of a pattern that compute only with sizes. Where those are static, a trace has a constant."""

from __future__ import annotations

import tensorflow as tf

from metatf.meta.facts import value_of
from metatf.meta.facts.element_rules import ELEMENT_RULES
from metatf.meta.logic.substitution import Substitution, variables_in
from metatf.meta.terms.core import Tensor
from metatf.meta.terms.dtypes import constant_value
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.types import Bindings, Term
from metatf.meta.terms.variables import is_form, is_var
from metatf.ops import values

_MEASURES = frozenset(["Shape", "Size", "Rank"])


def is_size_arithmetic(part: Term) -> bool:
    """Whether `part` depends on its variables only through shapes, as `rank(x) - 1` does."""
    if not isinstance(part, Tensor) or part.ground or part.dtype not in (tf.int32, tf.int64):
        return False
    arithmetic = postorder([part], lambda op: op.ground or op.type in _MEASURES)
    if is_var(part.op) or any(op.type not in ELEMENT_RULES or any(map(is_var, op.flat)) for op in arithmetic):
        return False
    return not any(map(is_form, variables_in(part)))


def folds_to(part: Tensor, bindings: Bindings, constant: Tensor) -> bool:
    """Whether `part`, over the tensors that its variables stand for, has the value of a stored constant."""
    if not all(isinstance(bindings.get(variable), Tensor) for variable in variables_in(part)):
        return False
    value = value_of(Substitution(bindings.__getitem__)(part))
    return value is not None and values.same(value, constant_value(constant))
