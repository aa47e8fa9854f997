"""Keeps out of an e-graph the forms that TensorFlow may have no kernel for.

The registry of kernels does not tell: `Tile` is listed for every dtype, and raises on several. So a shipped
law may bring in only the ops that are known to run.
"""

from __future__ import annotations

from collections.abc import Hashable

import tensorflow as tf

from metatf.meta.facts import family_of
from metatf.meta.terms import Op, Tensor
from metatf.rewriting import Rule
from metatf.rewriting.egraph import Classes
from metatf.rules.lists import DIRECTIONS

_COMMON_DTYPES = frozenset([tf.float32, tf.float64, tf.int32, tf.int64, tf.bool])


def _use(op: Op) -> Hashable:
    """An op's type, and the dtypes that it works on besides those of indices."""
    return op.type, frozenset(tensor.dtype for tensor in (*op.flat, *op.outputs)) - {tf.int32, tf.int64}


class Kernels:
    """Refuses the new forms of an e-graph that may not run."""

    def __init__(self, classes: Classes) -> None:
        self.classes = classes
        self._written = {_use(node.term.op) for node in classes.nodes[: classes.given]}

    def __call__(self, rule: Rule, root: int, new: Tensor) -> str | None:
        for op in self.classes.unknown_ops(new) if rule in DIRECTIONS else ():
            most = family_of(op).rank_limit
            if most is None:  # the op takes any tensor
                continue
            tensors = *op.flat, *op.outputs
            rare = [it.dtype for it in tensors if it.dtype is not None and it.dtype not in _COMMON_DTYPES]
            if rare and _use(op) not in self._written:
                return f"TensorFlow may have no kernel of {op.type} for {rare[0].name}"
            if max(it.shape.rank or 0 for it in tensors) > most:
                return f"TensorFlow may have no kernel of {op.type} for more than {most} axes"
        return None
