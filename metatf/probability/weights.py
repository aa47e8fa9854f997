"""How many times each tensor is added into a total."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from metatf.meta.terms.traversal import postorder
from metatf.ops import traits
from metatf.probability.layout import rearranges, size_of, static_value

_READS_ONLY_THE_SHAPE = frozenset(["OnesLike", "Rank", "Shape", "ShapeN", "Size", "ZerosLike"])
_JOINS = frozenset(["ConcatV2", "Pack"])


def weights_in(total: Any) -> dict[int, float]:
    """For each op, by identity, the slope of `reduce_sum(total)` in each element of its output.

    It is NaN unless the total is linear in that output, with one constant slope for all its elements.
    """
    weights: dict[int, float] = defaultdict(float, {id(total.op): 1.0})
    for op in reversed(postorder([total])):
        if id(op) not in weights or op.type in _READS_ONLY_THE_SHAPE:
            continue
        weight = weights[id(op)]
        slopes = {} if math.isnan(weight) or len(op.outputs) != 1 else dict(_slopes(op.outputs[0]))
        for position, tensor in enumerate(op.flat):
            weights[id(tensor.op)] += weight * slopes.get(position, math.nan)
    return dict(weights)


def _slopes(result: Any) -> Iterator[tuple[int, float]]:
    """The position and the slope of each input that an op is evenly linear in."""
    op = result.op

    def copies(position: int) -> float:
        before, after = size_of(op.flat[position]), size_of(result)
        return after / before if before and after else math.nan

    if op.type in _JOINS:
        yield from ((position, 1.0) for position in range(len(op.flat)))
    elif op.type in traits.SUMS:
        yield from ((position, copies(position)) for position in range(len(op.flat)))
    elif op.type == "Sub":
        yield from ((0, copies(0)), (1, -copies(1)))
    elif op.type == "Neg":
        yield 0, -1.0
    elif op.type == "Mul":
        yield from ((position, copies(position) * _number(op.flat[1 - position])) for position in (0, 1))
    elif op.type == "RealDiv":
        yield 0, copies(0) / (_number(op.flat[1]) or math.nan)
    elif op.type in ("BroadcastTo", "Mean"):
        yield 0, copies(0)
    elif op.type == "SelectV2":
        # Where a constraint makes the total -inf, a term more or less changes nothing.
        yield from ((kept, copies(kept)) for kept in (1, 2) if _number(op.flat[3 - kept]) == -math.inf)
    elif op.type == "Sum" or rearranges(result) or (op.type == "Cast" and result.dtype.is_floating):
        yield 0, 1.0


def _number(tensor: Any) -> float:
    """The value of a scalar constant, else NaN."""
    is_scalar = tensor.op.type == "Const" and tensor.shape.dims == () and tensor.dtype.is_floating
    return float(static_value(tensor)) if is_scalar else math.nan  # type: ignore[arg-type]
