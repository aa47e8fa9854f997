"""The lists of rules, each with what it promises. Where two rules match one tensor, the first fires."""

from metatf.rewriting import Rule
from metatf.rules import (
    activations,
    batch_norm,
    branches,
    cancellation,
    casts,
    exponentials,
    input_scaling,
    layout,
    linear_algebra,
    log_sums,
    logistic,
    neutral,
    padding,
    portable,
    powers,
    redundancy,
    shapes,
    softmax,
    strides,
    strip,
)
from metatf.rules.definitions import rules_in
from metatf.rules.laws import factoring, regrouping, selection

SIMPLIFY: list[Rule] = rules_in(neutral, layout, casts, redundancy, branches)
"""Removes ops and changes no value, `nan` and `inf` included. -0.0 and subnormal numbers count as 0,
and a matrix product may sum in any order."""

ALGEBRA: list[Rule] = rules_in(cancellation, exponentials, powers, factoring, regrouping)
"""Identities of real numbers. They may change rounding, and results at or beyond the edge of a domain."""

STABILIZE: list[Rule] = [
    *rules_in(log_sums, logistic),
    exponentials.log_exp,
    *rules_in(softmax, linear_algebra),
]
"""Replaces formulas that overflow or cancel by ones that do not, in their gradients too."""

INFERENCE: list[Rule] = (
    rules_in(shapes, batch_norm, input_scaling, padding, strides, activations, selection) + SIMPLIFY
)
"""Makes a frozen network faster, and may change its rounding. It includes `SIMPLIFY`."""

STRIP: list[Rule] = rules_in(strip)
"""Removes assertions, prints, numeric checks and dropout. A model then accepts what it used to refuse."""

PORTABLE: list[Rule] = rules_in(portable)
"""Spells ops that the TFLite or the ONNX converter lacks with ones that both have. It may change rounding,
and undoes part of `STABILIZE`, so apply it last and alone."""
