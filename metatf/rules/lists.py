"""The families of rules, gathered by what they promise. Where two rules match one tensor, the first fires."""

from metatf.rewriting import Rule
from metatf.rules import (
    activations,
    batch_norm,
    branches,
    cancellation,
    casts,
    exponentials,
    factoring,
    fusion,
    layout,
    linear_algebra,
    log_sums,
    logistic,
    matrix_chains,
    neutral,
    normalization,
    padding,
    portable,
    powers,
    redundancy,
    shapes,
    slices,
    softmax,
    strides,
    strip,
)

SIMPLIFY: list[Rule] = [
    *neutral.RULES,
    *layout.RULES,
    *casts.RULES,
    *fusion.RULES,
    *redundancy.RULES,
    *branches.RULES,
]
"""Removes ops and changes no value, `nan` and `inf` included. -0.0 and subnormal numbers count as 0,
and a matrix product may sum in any order."""

ALGEBRA: list[Rule] = [
    *cancellation.RULES,
    *exponentials.RULES,
    *powers.RULES,
    *factoring.RULES,
    *matrix_chains.RULES,
    *fusion.RULES,
]
"""Identities of real numbers. They may change rounding, and results at or beyond the edge of a domain."""

STABILIZE: list[Rule] = [
    *log_sums.RULES,
    *logistic.RULES,
    exponentials.log_exp,
    *softmax.RULES,
    *linear_algebra.RULES,
]
"""Replaces formulas that overflow or cancel by ones that do not, in their gradients too."""

INFERENCE: list[Rule] = [
    *shapes.RULES,
    *batch_norm.RULES,
    *normalization.RULES,
    *padding.RULES,
    *strides.RULES,
    *activations.RULES,
    *slices.RULES,
    *SIMPLIFY,
]
"""Makes a frozen network faster, and may change its rounding. It includes `SIMPLIFY`."""

STRIP: list[Rule] = list(strip.RULES)
"""Removes assertions, prints, numeric checks and dropout. A model then accepts what it used to refuse."""

PORTABLE: list[Rule] = list(portable.RULES)
"""Spells ops that the TFLite or the ONNX converter lacks with ones that both have. It may change rounding,
and undoes part of `STABILIZE`, so apply it last and alone."""
