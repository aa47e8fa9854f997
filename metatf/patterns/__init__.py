"""Pattern forms beyond plain terms. They work in `Rule`, `find` and `matcho`, but not in plain `unify`."""

from metatf.patterns.layers import attention, dropout, gelu, layer_norm, rms_norm
from metatf.rewriting.forms import any_of, approx, bind, const, product_of, rest, sum_of

__all__ = [
    "any_of", "approx", "attention", "bind", "const", "dropout", "gelu", "layer_norm", "product_of", "rest",
    "rms_norm", "sum_of",
]  # fmt: skip
