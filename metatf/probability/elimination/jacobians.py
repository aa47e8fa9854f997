"""Checks that an argument, outside its densities, has no use but the log-Jacobian of its constraint."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from metatf.extend import Tensor, identity_of
from metatf.probability.analysis.blocks import Focus
from metatf.probability.analysis.elements import inferred
from metatf.probability.analysis.models import Ineligible
from metatf.probability.analysis.replay import sources_of
from metatf.probability.analysis.weights import addends
from metatf.probability.elimination.constraints import Constraint, with_plain_constraints
from metatf.probability.sites import SampleSite

_SMOOTH_OPS = """Abs Add AddN AddV2 Cosh Exp Expm1 Log Log1p LogSoftmax Mul Neg Pow Prod RealDiv Reciprocal
    Rsqrt Sigmoid Softmax Softplus Sqrt Square Sub Sum Tanh Xlog1py Xlogy IsFinite Max Select SelectV2"""
_SMOOTH = frozenset(_SMOOTH_OPS.split())
"""Ops without a threshold, so that agreement at a few points says something about all others.

The last four are for `reduce_logsumexp`. No comparison is here to give a `Select` any other condition.
"""


def check_other_uses(focus: Focus, sites: Sequence[SampleSite], constraint: Constraint | None = None) -> None:
    """Raise unless the block's terms besides `sites` are the constraint's log-Jacobian, up to a constant.

    Without a constraint there may be no such terms.
    """
    stops = {identity_of(site.log_prob) for site in sites}
    terms = addends(focus.graph, focus.inside.__contains__, stops)
    uses = [(term, weight) for term, weight in terms if identity_of(term) not in stops]
    for term, _ in uses:
        is_mixed = np.any(focus.inside[term].reached & focus.outside[term].reached)
        if constraint is None or is_mixed or not _is_smooth(focus, term):
            what = f"a term in {focus.graph.names_in(term)} ({term.op.type if term.op.flat else 'linear'})"
            raise Ineligible(f"it has a further use that is not conjugate: the total also has {what}")
    if constraint is None:
        return
    if not uses:
        raise Ineligible("its prior is taken of a function of it, but the log-Jacobian of that is missing")

    def added(values: np.ndarray) -> float:
        evaluation = focus.evaluation(values)
        return sum(weight * np.sum(evaluation(t), where=focus.inside[t].reached) for t, weight in uses)

    def excess(values: np.ndarray) -> float:
        return added(values) - constraint.log_jacobian(values).sum()

    random, expected = np.random.default_rng(0), excess(np.full(focus.size, constraint.reference))
    # Far out, TFP's sigmoid is only good to 1e-4, but a soft barrier would show there.
    for low, high, tolerance in ((-2, 2, 1e-6), (-8, 8, 1e-5), (-22, -20, 1e-3), (20, 22, 1e-3)):
        values = random.uniform(low, high, focus.size) / max(abs(constraint.power), 1)
        found = excess(np.exp(values) if constraint.op == "Identity" else values)
        if not abs(found - expected) <= tolerance * focus.size:
            raise Ineligible("its other uses are not the log-Jacobian of its constraint, counted once")
    if constraint.op == "Identity" and not np.isnan(added(-np.ones(focus.size))):
        raise Ineligible("its prior is taken of a power of it, which leaves its sign open")


def _is_smooth(focus: Focus, root: Tensor) -> bool:
    """Whether all the ops between the block and a tensor are smooth."""

    @inferred
    def is_smooth(term: Tensor) -> bool:
        if term not in focus.inside or not term.op.flat:
            return True
        is_smooth_op = term.op.type in _SMOOTH or focus.graph.copies(term) is not None
        return is_smooth_op and all(map(is_smooth, sources_of(term)))

    return is_smooth(with_plain_constraints(root))
