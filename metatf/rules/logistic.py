"""Sigmoids, softplus, and sums with 1, in the forms that neither overflow nor cancel."""

from __future__ import annotations

from metatf.extend import Tensor, TensorTerm
from metatf.guards import is_float
from metatf.meta import mt, var
from metatf.patterns import any_of
from metatf.rewriting import Rule
from metatf.rules.compensation import is_uncompensated
from metatf.rules.conditions import has_few_axes

x = var("x")
exp, log, sigmoid = mt.exp, mt.log, mt.sigmoid


def folded_sigmoid(t: TensorTerm, is_positive: TensorTerm) -> Tensor:
    """`sigmoid(t)`, as `1 - sigmoid(-t)` above 0. The op's gradient is `y * (1 - y)`, which cancels there."""
    sign = 1 - 2 * is_positive
    return is_positive + sign * sigmoid(sign * t)


def exact_sigmoid(t: Tensor) -> Tensor:
    return folded_sigmoid(t, mt.cast(t > 0, t.dtype))


SIGMOID = any_of(sigmoid(x), folded_sigmoid(x, mt.cast(x > 0, var())))

softplus = Rule(
    any_of(log(1 + exp(x)), mt.log1p(exp(x))),
    mt.softplus(x),
    when=is_float & is_uncompensated & has_few_axes,
    name="softplus",
)
"""`log(1 + exp(x))` → `softplus(x)`. A large `exp(x)` overflows, and the sum rounds a small one away."""

log_sigmoid = Rule(
    log(SIGMOID), -mt.softplus(-x), when=is_float & is_uncompensated & has_few_axes, name="log_sigmoid"
)
"""`log(sigmoid(x))` → `-softplus(-x)`. The sigmoid underflows to 0."""

log_one_minus_sigmoid = Rule(
    any_of(log(1 - SIGMOID), mt.log1p(-SIGMOID)),
    -mt.softplus(x),
    when=is_float & is_uncompensated & has_few_axes,
    name="log_one_minus_sigmoid",
)
"""`log(1 - sigmoid(x))` → `-softplus(x)`. In float32, the sigmoid is 1 from 17 on."""

log1p = Rule(log(1 + x), mt.log1p(x), when=is_float & is_uncompensated, name="log1p")
"""`log(1 + x)` → `log1p(x)`. The sum rounds a small `x` away."""

log1p_negative = Rule(log(1 - x), mt.log1p(-x), when=is_float & is_uncompensated, name="log1p_negative")
"""`log(1 - x)` → `log1p(-x)`. The difference rounds a small `x` away."""

expm1 = Rule(any_of(exp(x) - 1, exp(x) + -1), mt.expm1(x), when=is_float & is_uncompensated, name="expm1")
"""`exp(x) - 1` → `expm1(x)`. For a small `x`, the difference cancels every digit."""

expm1_negative = Rule(1 - exp(x), -mt.expm1(x), when=is_float & is_uncompensated, name="expm1_negative")
"""`1 - exp(x)` → `-expm1(x)`. For a small `x`, the difference cancels every digit."""


def one_over(denominator: Tensor) -> TensorTerm:
    return any_of(1 / denominator, mt.reciprocal(denominator), denominator**-1)


written_sigmoid = Rule(
    any_of(one_over(1 + exp(-x)), exp(x) / (1 + exp(x))),
    lambda m: exact_sigmoid(m[x]),
    when=is_float,
    name="written_sigmoid",
)
"""`1 / (1 + exp(-x))`, `exp(x) / (1 + exp(x))` → `sigmoid(x)`. Where `exp` overflows, the value or the
gradient is `nan`."""

mirrored_sigmoid = Rule(
    one_over(1 + exp(x)), lambda m: exact_sigmoid(-m[x]), when=is_float, name="mirrored_sigmoid"
)
"""`1 / (1 + exp(x))` → `sigmoid(-x)`. Where `exp` overflows, the gradient is `nan`."""

written_swish = Rule(x / (1 + exp(-x)), x * sigmoid(x), when=is_float, name="written_swish")
"""`x / (1 + exp(-x))` → `x * sigmoid(x)`. Where `exp` overflows, the gradient is `nan`."""
