"""The laws of logarithms and exponentials."""

from metatf.guards import is_float, is_unshared
from metatf.meta import mt, var
from metatf.patterns import any_of
from metatf.rules.compensation import is_uncompensated
from metatf.rules.conditions import is_wide_float
from metatf.rules.definitions import equation

x, y = var("x"), var("y")
exp, log = mt.exp, mt.log

log_exp = equation(
    any_of(log(exp(x)), mt.log1p(mt.expm1(x))), x, when=is_float & is_uncompensated, name="log_exp"
)
"""`log(exp(x))` → `x`. In float32, `exp(x)` is `inf` above 89 and 0 below -88."""

exp_log = equation(any_of(exp(log(x)), mt.expm1(mt.log1p(x))), x, when=is_float, name="exp_log")
"""`exp(log(x))` → `x`. Left by a parameter that is stored as its logarithm."""

exp_product = equation(exp(x) * exp(y), exp(x + y), when=is_wide_float, pays=is_unshared, name="exp_product")
"""`exp(x) * exp(y)` → `exp(x + y)`. One exponential, which overflows only if the result does."""

exp_quotient = equation(
    exp(x) / exp(y), exp(x - y), when=is_wide_float, pays=is_unshared, name="exp_quotient"
)
"""`exp(x) / exp(y)` → `exp(x - y)`. One exponential, which overflows only if the result does."""

exp_power = equation(exp(x) ** y, exp(x * y), when=is_wide_float, pays=is_unshared, name="exp_power")
"""`exp(x) ** y` → `exp(x * y)`. A product is cheaper than a power."""

log_scaled_exp = equation(log(y * exp(x)), log(y) + x, when=is_wide_float, name="log_scaled_exp")
"""`log(y * exp(x))` → `log(y) + x`. It takes the exponential out of the logarithm of a density."""

log_reciprocal = equation(log(any_of(1 / x, mt.reciprocal(x))), -log(x), when=is_float, name="log_reciprocal")
"""`log(1 / x)` → `-log(x)`. A negation is cheaper than a division, and exact."""

log_sqrt = equation(log(mt.sqrt(x)), 0.5 * log(x), when=is_float, name="log_sqrt")
"""`log(sqrt(x))` → `0.5 * log(x)`. A product is cheaper than a root, and exact."""
