"""Pattern forms beyond plain terms. They work in `Rule`, `find` and `matcho`, but not in plain `unify`."""

from __future__ import annotations

import numpy as np

from metatf.errors import TermError
from metatf.meta.convert.conversion import as_tensor
from metatf.meta.terms.types import TensorLike, Var
from metatf.meta.terms.variables import is_form, is_var, var
from metatf.rewriting import forms

__all__ = ["any_of", "approx", "bind", "const", "product_of", "rest", "sum_of"]


def any_of(*patterns: TensorLike) -> Var:
    """Matches what any of the patterns does, trying them in order. In an attr, they are values."""
    if not patterns:
        raise TermError("any_of needs at least one pattern.")
    return forms.AnyOf(tuple(map(_hashable, patterns)))


def bind(variable: Var, pattern: TensorLike) -> Var:
    """Matches what `pattern` does, and binds `variable` to it."""
    return forms.Bind(_plain(variable, "bind"), _hashable(pattern))


def const(variable: Var | None = None) -> Var:
    """Matches any constant. `m[variable]` is its NumPy value; in a replacement it is the constant."""
    return forms.Const(var() if variable is None else _plain(variable, "const"))


def approx(value: TensorLike, rtol: float = 1e-6) -> Var:
    """Matches a constant of the shape of `value` that is within a relative distance `rtol` of it."""
    if np.asarray(value).dtype.kind not in "iufc":
        raise TermError(f"approx takes a number or an array of numbers, not {value!r}.")
    return forms.Approx(_hashable(np.asarray(value).tolist()), rtol)


def rest(variable: Var | None = None) -> Var:
    """The remainder of a list argument, a sum or a product. `m[variable]` is a tuple, which may be empty."""
    return forms.Rest(var() if variable is None else _plain(variable, "rest"))


def sum_of(*terms: TensorLike) -> Var:
    """Matches a sum of these terms, in any order and any bracketing. As a replacement, it adds them.

    Each pattern matches one term, never a partial sum. Add `rest(v)` to allow further terms.
    """
    return forms.SumOf(tuple(map(_hashable, terms)))


def product_of(*factors: TensorLike) -> Var:
    """As `sum_of`, for a product."""
    return forms.ProductOf(tuple(map(_hashable, factors)))


def _plain(variable: Var, form: str) -> Var:
    if not is_var(variable) or is_form(variable):
        raise TermError(f"{form} binds a logic variable, not {variable!r}.")
    return variable


def _hashable(value: TensorLike) -> TensorLike:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return as_tensor(value) if isinstance(value, np.ndarray) or hasattr(value, "__tf_tensor__") else value
