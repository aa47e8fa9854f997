"""Pattern forms beyond plain terms. They work in `Rule`, `find` and `matcho`, but not in plain `unify`."""

from metatf.patterns.forms import any_of, approx, bind, const, product_of, rest, sum_of

__all__ = ["any_of", "approx", "bind", "const", "product_of", "rest", "sum_of"]
