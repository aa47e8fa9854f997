"""Reads a log-probability as a sum: which tensors are added into it, and how many times."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection

import numpy as np

from metatf.meta import TFlowMetaTensor
from metatf.ops import traits
from metatf.probability.elements import RESHAPES, Graph
from metatf.probability.models import Key, Refusal, key_of, size_of
from metatf.probability.replay import operands_of


def addends(
    graph: Graph, matters: Callable[[TFlowMetaTensor], bool], stops: Collection[Key]
) -> list[tuple[TFlowMetaTensor, float]]:
    """The terms of the total that `matters` holds for, each with the weight that all its elements have.

    Sums are opened as far as they go, but for the tensors in `stops`.
    """
    total = graph.model.total
    weights: dict[Key, float] = defaultdict(float, {key_of(total): 1.0} if matters(total) else {})
    found = []
    for term in (output for op in reversed(graph.ops) for output in op.outputs):
        if key_of(term) not in weights:
            continue
        inputs = [(position, t) for position, t in enumerate(term.op.flat) if matters(t)]
        slopes = [] if key_of(term) in stops else [_slope(graph, term, position) for position, _ in inputs]
        if not slopes or any(map(math.isnan, slopes)):
            found.append((term, weights[key_of(term)]))
            continue
        for (_, tensor), slope in zip(inputs, slopes, strict=True):
            weights[key_of(tensor)] += weights[key_of(term)] * slope
    return found


def check_added_once(graph: Graph, log_prob: TFlowMetaTensor, subject: str) -> None:
    """Refuse a density unless each of its elements is added to the total once, and has no other use."""
    later = {id(log_prob.op)}
    for op in graph.ops:
        if any(id(tensor.op) in later for tensor in operands_of(op)):
            later.add(id(op))
    found = addends(graph, lambda term: id(term.op) in later, {key_of(log_prob)})
    if any(term.op is not log_prob.op for term, _ in found):
        raise Refusal(
            f"{subject} is not simply added to the total: it is masked, mixed or scaled by a tensor"
        )
    weight = sum(weight for _, weight in found)
    if not math.isclose(weight, 1.0, rel_tol=1e-12):
        raise Refusal(f"{subject} is added to the total with weight {weight:g}, not 1")


def _slope(graph: Graph, result: TFlowMetaTensor, position: int) -> float:
    """The slope of the sum of `result` in each element of an input, or NaN if there is no one number."""
    op, source = result.op, result.op.flat[position]
    before, after = size_of(source), size_of(result)
    copies = after / before if before and after else math.nan

    def number(position: int) -> float:
        value = graph.number(op.flat[position])
        return math.nan if value is None else value

    if op.type in traits.SUMS or op.type in ("BroadcastTo", "Mean"):
        return copies
    if op.type in ("Neg", "Sub"):
        return -copies if position == len(op.flat) - 1 else copies
    if op.type == "Mul":
        return copies * number(1 - position)
    if op.type == "RealDiv" and position == 0:
        return copies / (number(1) or math.nan)
    if op.type == "SelectV2" and position > 0 and number(3 - position) == -math.inf:
        return copies  # where a constraint makes the total -inf, a term more or less changes nothing
    if position == 0 and (op.type in RESHAPES or op.type in ("Sum", "Transpose")):
        return 1.0
    if op.type == "UnsortedSegmentSum" and (segments := graph.constant(op.flat[1])) is not None:
        return 1.0 if np.all(segments >= 0) else math.nan
    moves = [move for move in graph.moves(result) or () if key_of(move.source) == key_of(source)]
    if not moves or not before:
        return math.nan
    counts = np.bincount(np.concatenate([move.origins for move in moves]), minlength=before)
    return counts[0] / len(moves) if np.all(counts == counts[0]) else math.nan
