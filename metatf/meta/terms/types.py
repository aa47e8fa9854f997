"""The names that annotations use for terms, and for what may be written in place of one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from unification import Var

from metatf.meta.terms.core import Op, Tensor, Value
from metatf.ops.values import Attr

__all__ = ["Attr", "Bindings", "Input", "Op", "Tensor", "TensorLike", "TensorTerm", "Term", "Value", "Var"]

TensorTerm: TypeAlias = Tensor | Var
"""What may stand as an operand: a tensor's term, a logic variable or a pattern form."""

Term: TypeAlias = Tensor | Op | Var
"""What may stand as a pattern or a replacement."""

Input: TypeAlias = TensorTerm | tuple[TensorTerm, ...]
"""One entry of `op.inputs`: a tuple for a list argument."""

TensorLike: TypeAlias = (
    TensorTerm | tf.Tensor | tf.Variable | np.ndarray | np.generic | complex | bytes | Sequence["TensorLike"]
)
"""What a user may write for an operand. `complex` covers all Python numbers, and `Sequence` text."""

Bindings: TypeAlias = Mapping[Var, object]
"""The value of each logic variable: a term, a name, an attr or anything else."""
