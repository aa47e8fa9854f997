"""Ready-made rules. Each name is a plain list of `Rule`, so they combine with `+`."""

from metatf.rewriting import Rule
from metatf.rules import (
    batch_norm,
    cancellation,
    casts,
    exponentials,
    factoring,
    layout,
    linear_algebra,
    logistic,
    matrix_chains,
    neutral,
    normalization,
    padding,
    powers,
    redundancy,
    softmax,
    strides,
)

__all__ = ["ALGEBRA", "INFERENCE", "SIMPLIFY", "STABILIZE"]

SIMPLIFY: list[Rule] = neutral.RULES + layout.RULES + casts.RULES + redundancy.RULES
"""Removes ops and changes no value, `nan` and `inf` included. -0.0 and subnormal numbers count as 0,
and a matrix product may sum in any order."""

ALGEBRA: list[Rule] = (
    cancellation.RULES + exponentials.RULES + powers.RULES + factoring.RULES + matrix_chains.RULES
)
"""Identities of real numbers. They may change rounding, and results at or beyond the edge of a domain."""

STABILIZE: list[Rule] = logistic.RULES + exponentials.INVERSE + softmax.RULES + linear_algebra.RULES
"""Replaces formulas that overflow or cancel by ones that do not, in their gradients too."""

INFERENCE: list[Rule] = batch_norm.RULES + normalization.RULES + padding.RULES + strides.RULES + SIMPLIFY
"""Makes a frozen network faster, and may change its rounding. It includes `SIMPLIFY`."""
