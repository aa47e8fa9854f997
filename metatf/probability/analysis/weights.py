"""Reads a log-probability as a sum: which tensors are added into it, and with what weights."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable

import numpy as np

from metatf.extend import Family, Tensor, identity_of
from metatf.probability.analysis.affine import broadcast_map, linear_maps
from metatf.probability.analysis.elements import ModelGraph, inferred
from metatf.probability.analysis.models import Ineligible, static_shape
from metatf.probability.analysis.replay import sources_of
from metatf.probability.vectors import sum_by


def addends(
    graph: ModelGraph, matters: Callable[[Tensor], bool], stops: Collection[Hashable]
) -> list[tuple[Tensor, float]]:
    """The terms of the total that `matters` holds for, each with the weight that all its elements have.

    Sums are opened as far as they go, but for the tensors whose identities are in `stops`.
    """
    total, found = graph.model.total, []
    weights: dict[Hashable, float] = defaultdict(float, {identity_of(total): 1.0} if matters(total) else {})
    for term in reversed(graph.tensors):
        if (key := identity_of(term)) in weights:
            slopes = {} if key in stops else _slopes(graph, term, matters)
            for source, slope in slopes.items():
                weights[source] += weights[key] * slope
            found += [] if slopes else [(term, weights[key])]
    return found


def check_added_once(graph: ModelGraph, log_prob: Tensor, subject: str) -> None:
    """Raise unless each element of a density is added to the total once, and has no other use."""

    @inferred
    def follows(term: Tensor) -> bool:
        return term.op is log_prob.op or any(map(follows, sources_of(term)))

    found = addends(graph, follows, {identity_of(log_prob)})
    if any(term.op is not log_prob.op for term, _ in found):
        how = "it is masked, mixed, scaled by a tensor or inside a custom gradient"
        raise Ineligible(f"{subject} is not simply added to the total: {how}")
    weight = sum(weight for _, weight in found)
    if not math.isclose(weight, 1.0, rel_tol=1e-12):
        raise Ineligible(f"{subject} is added to the total with weight {weight:g}, not 1")


def _slopes(graph: ModelGraph, term: Tensor, matters: Callable[[Tensor], bool]) -> dict[Hashable, float]:
    """The slope of `sum(term)` in each input that matters. Empty unless one slope holds for a whole input."""
    op = term.op
    if op.node_def.attr.custom_gradient:  # that gradient would not follow a change to the terms inside it
        return {}
    if Family.of(op.type).keeps_order or op.type in ("Sum", "Transpose"):  # these need no static shapes
        return {} if any(map(matters, op.flat[1:])) else {identity_of(op.flat[0]): 1.0}
    # Where a constraint makes the total -inf, a term more or less changes nothing.
    is_constraint = op.type == "SelectV2" and -math.inf in map(graph.number, op.flat[1:])
    try:
        if is_constraint and not matters(op.flat[0]):
            maps = [broadcast_map(branch, static_shape(term)) for branch in filter(matters, op.flat)]
        else:
            maps = linear_maps(graph, term, matters, graph.constant_or_nan)
    except Ineligible:
        return {}
    slopes: dict[Hashable, np.ndarray] = defaultdict(lambda: np.zeros(()))
    for linear in maps:
        key, size = identity_of(linear.source), math.prod(static_shape(linear.source))
        slopes[key] = slopes[key] + sum_by(linear.factors[linear.factor_indices], linear.origins, size)
    is_uniform = all(each.size and np.all(each == each[0]) for each in slopes.values())
    return {key: each[0] for key, each in slopes.items()} if is_uniform else {}
