"""Sigmoids, softplus, and sums with 1, in the forms that neither overflow nor cancel."""

from __future__ import annotations

from metatf.extend import Tensor, TensorTerm
from metatf.guards import is_float
from metatf.meta import mt, var
from metatf.patterns import any_of
from metatf.rewriting import Rule
from metatf.rules.ranks import has_few_axes

x = var("x")
exp, log, sigmoid = mt.exp, mt.log, mt.sigmoid

softplus = Rule(
    any_of(log(1 + exp(x)), mt.log1p(exp(x))), mt.softplus(x), when=is_float & has_few_axes, name="softplus"
)
"""`log(1 + exp(x))` → `softplus(x)`. A large `exp(x)` overflows, and the sum rounds a small one away."""

log_sigmoid = Rule(log(sigmoid(x)), -mt.softplus(-x), when=is_float & has_few_axes, name="log_sigmoid")
"""`log(sigmoid(x))` → `-softplus(-x)`. The sigmoid underflows to 0."""

log_one_minus_sigmoid = Rule(
    any_of(log(1 - sigmoid(x)), mt.log1p(-sigmoid(x))),
    -mt.softplus(x),
    when=is_float & has_few_axes,
    name="log_one_minus_sigmoid",
)
"""`log(1 - sigmoid(x))` → `-softplus(x)`. In float32, the sigmoid is 1 from 17 on."""

log1p = Rule(log(1 + x), mt.log1p(x), when=is_float, name="log1p")
"""`log(1 + x)` → `log1p(x)`. The sum rounds a small `x` away."""

log1p_negative = Rule(log(1 - x), mt.log1p(-x), when=is_float, name="log1p_negative")
"""`log(1 - x)` → `log1p(-x)`. The difference rounds a small `x` away."""

expm1 = Rule(any_of(exp(x) - 1, exp(x) + -1), mt.expm1(x), when=is_float, name="expm1")
"""`exp(x) - 1` → `expm1(x)`. For a small `x`, the difference cancels every digit."""

expm1_negative = Rule(1 - exp(x), -mt.expm1(x), when=is_float, name="expm1_negative")
"""`1 - exp(x)` → `-expm1(x)`. For a small `x`, the difference cancels every digit."""


def one_over(denominator: Tensor) -> TensorTerm:
    return any_of(1 / denominator, mt.reciprocal(denominator), denominator**-1)


written_sigmoid = Rule(
    any_of(one_over(1 + exp(-x)), exp(x) / (1 + exp(x))), sigmoid(x), when=is_float, name="written_sigmoid"
)
"""`1 / (1 + exp(-x))`, `exp(x) / (1 + exp(x))` → `sigmoid(x)`. Where `exp` overflows, the value or the
gradient is `nan`."""

mirrored_sigmoid = Rule(one_over(1 + exp(x)), sigmoid(-x), when=is_float, name="mirrored_sigmoid")
"""`1 / (1 + exp(x))` → `sigmoid(-x)`. Where `exp` overflows, the gradient is `nan`."""

written_swish = Rule(x / (1 + exp(-x)), x * sigmoid(x), when=is_float, name="written_swish")
"""`x / (1 + exp(-x))` → `x * sigmoid(x)`. Where `exp` overflows, the gradient is `nan`."""

RULES = [
    softplus,
    log_sigmoid,
    log_one_minus_sigmoid,
    log1p,
    log1p_negative,
    expm1,
    expm1_negative,
    written_sigmoid,
    mirrored_sigmoid,
    written_swish,
]
