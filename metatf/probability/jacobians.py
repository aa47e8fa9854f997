"""Checks that an argument, outside its densities, has no use but the log-Jacobian of its link."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from metatf.meta import TFlowMetaTensor
from metatf.probability.elements import Focus
from metatf.probability.links import Link, stabilized
from metatf.probability.models import Refusal, key_of, place_of
from metatf.probability.replay import sources_of
from metatf.probability.runtime import eagerly
from metatf.probability.sites import Site
from metatf.probability.weights import addends

_SMOOTH_OPS = """Abs Add AddN AddV2 Cosh Exp Expm1 Log Log1p LogSoftmax Mul Neg Pow Prod RealDiv Reciprocal
    Rsqrt Sigmoid Softmax Softplus Sqrt Square Sub Sum Tanh Xlog1py Xlogy IsFinite Max Select SelectV2"""
_SMOOTH = frozenset(_SMOOTH_OPS.split())
"""Ops without a threshold, so that agreement at a few points says something about all others.

The last four are for `reduce_logsumexp`. No comparison is here to give a `Select` any other condition.
"""


def other_uses(focus: Focus, sites: Sequence[Site]) -> list[tuple[TFlowMetaTensor, float]]:
    """The terms of the total that depend on the block, besides `sites`, with their weights."""
    stops = {key_of(site.log_prob) for site in sites}
    found = addends(focus.graph, focus.inside.__contains__, stops)
    return [(term, weight) for term, weight in found if key_of(term) not in stops]


def second_use(term: TFlowMetaTensor) -> Refusal:
    where = "it is added to the total" if not term.op.flat else f"by {place_of(term)}"
    return Refusal(f"it has a further use that is not conjugate ({where})")


def log_jacobian(link: Link, power: float, values: np.ndarray, width: int) -> np.ndarray:
    """The log-Jacobian of the map from the argument to the prior's value, for each of the prior's draws."""
    with eagerly():
        bijector, vectors = link.bijector(power, tf.float64), values.reshape(-1, width)
        if bijector is None:
            return np.zeros(len(vectors))
        return np.broadcast_to(bijector.forward_log_det_jacobian(tf.constant(vectors), 1), len(vectors))


def check_jacobian(focus: Focus, sites: Sequence[Site], link: Link, power: float, width: int) -> None:
    """Refuse the block unless its other uses add up to the link's log-Jacobian, but for a constant."""
    uses = other_uses(focus, sites)
    is_plain = link.op == "Identity" and power == 1
    for term, _ in uses:
        is_mixed = np.any(focus.inside[term].reached & focus.outside[term].reached)
        if is_plain or is_mixed or not _is_smooth(focus, term):
            raise second_use(term)
    if is_plain:
        return
    if not uses:
        raise Refusal("its prior is taken of a function of it, but the log-Jacobian of that is missing")

    def added(values: np.ndarray) -> float:
        evaluation = focus.evaluation(values)
        return sum(weight * np.sum(evaluation(t), where=focus.inside[t].reached) for t, weight in uses)

    def excess(values: np.ndarray) -> float:
        return added(values) - log_jacobian(link, power, values, width).sum()

    random, expected = np.random.default_rng(0), excess(np.full(focus.size, link.reference))
    # Far out, TFP's sigmoid is only good to 1e-4, but a soft barrier would show there.
    for low, high, tolerance in ((-2, 2, 1e-6), (-8, 8, 1e-5), (-22, -20, 1e-3), (20, 22, 1e-3)):
        values = random.uniform(low, high, focus.size) / max(abs(power), 1)
        found = excess(np.exp(values) if link.op == "Identity" else values)
        if not abs(found - expected) <= tolerance * focus.size:
            raise Refusal("its other uses are not the log-Jacobian of its constraint, counted once")
    if link.op == "Identity" and not np.isnan(added(-np.ones(focus.size))):
        raise Refusal("its prior is taken of a power of it, which leaves its sign open")


def _is_smooth(focus: Focus, root: TFlowMetaTensor) -> bool:
    pending, seen = [root], set()
    for term in pending:
        if term in focus.inside and key_of(term) not in seen and term.op.flat:
            seen.add(key_of(term))
            if (plain := stabilized(focus.graph, term)) is not None:
                pending.append(plain)
            elif term.op.type in _SMOOTH or focus.graph.moves(term) is not None:
                pending += sources_of(term)
            else:
                return False
    return True
