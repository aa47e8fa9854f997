"""The lists of rules, each with what it promises. Where two rules match one tensor, the first fires."""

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
from metatf.rules.definitions import laws_in, rules_in
from metatf.rules.laws import (
    concatenation,
    distances,
    elementwise,
    factoring,
    linear,
    one_hot,
    regrouping,
    selection,
)

SIMPLIFY = rules_in(neutral, layout, casts, redundancy, branches)
"""Removes ops and changes no value, `nan` and `inf` included. -0.0 and subnormal numbers count as 0,
and a matrix product may sum in any order."""

ALGEBRA = rules_in(cancellation, exponentials, powers, factoring, regrouping)
"""Identities of real numbers. They may change rounding, and results at or beyond the edge of a domain."""

STABILIZE = [*rules_in(log_sums, logistic), exponentials.log_exp, *rules_in(softmax, linear_algebra)]
"""Replaces formulas that overflow or cancel by ones that do not, in their gradients too."""

INFERENCE = rules_in(shapes, batch_norm, input_scaling, padding, strides, activations, selection) + SIMPLIFY
"""Makes a frozen network faster, and may change its rounding. It includes `SIMPLIFY`."""

STRIP = rules_in(strip)
"""Removes assertions, prints, numeric checks and dropout. A model then accepts what it used to refuse."""

PORTABLE = rules_in(portable)
"""Spells ops that the TFLite or the ONNX converter lacks with ones that both have. It may change rounding,
and undoes part of `STABILIZE`, so apply it last and alone."""

LAWS = laws_in(regrouping, factoring, distances, selection, one_hot, concatenation, linear, elementwise)
"""Equations of tensor algebra, for `optimize` and `prove`. They hold for real numbers, and `optimize` uses
them only where the new form is as accurate as the old."""

DIRECTIONS = frozenset(rule for law in LAWS for rule in law.rules)
"""The rules of `LAWS`. A search checks the accuracy and the kernels of these alone."""
