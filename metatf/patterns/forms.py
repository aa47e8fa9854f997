"""Pattern forms beyond plain terms. They work in `Rule`, `find` and `matcho`, but not in plain `unify`."""

from __future__ import annotations

from typing import Any

import numpy as np

from metatf.errors import TermError
from metatf.meta.convert.conversion import as_tensor
from metatf.meta.terms.variables import PatternForm, is_form, is_var, var

__all__ = ["any_of", "approx", "bind", "const", "product_of", "rest", "sum_of"]


def any_of(*patterns: Any) -> Any:
    """Matches what any of the patterns does, trying them in order. In an attr, they are values."""
    if not patterns:
        raise TermError("any_of needs at least one pattern.")
    return _form("any_of", *patterns)


def bind(variable: Any, pattern: Any) -> Any:
    """Matches what `pattern` does, and binds `variable` to it."""
    return _form("bind", _plain(variable, "bind"), pattern)


def const(variable: Any = None) -> Any:
    """Matches any constant. `m[variable]` is its NumPy value; in a replacement it is the constant."""
    return _form("const", var() if variable is None else _plain(variable, "const"))


def approx(value: Any, rtol: float = 1e-6) -> Any:
    """Matches a constant of the shape of `value` that is within a relative distance `rtol` of it."""
    if np.asarray(value).dtype.kind not in "iufc":
        raise TermError(f"approx takes a number or an array of numbers, not {value!r}.")
    return _form("approx", np.asarray(value).tolist(), rtol)


def rest(variable: Any = None) -> Any:
    """The remainder of a list argument, a sum or a product. `m[variable]` is a tuple, which may be empty."""
    return _form("rest", var() if variable is None else _plain(variable, "rest"))


def sum_of(*terms: Any) -> Any:
    """Matches a sum of these terms, in any order and any bracketing. As a replacement, it adds them.

    Each pattern matches one term, never a partial sum. Add `rest(v)` to allow further terms.
    """
    return _form("sum_of", *terms)


def product_of(*factors: Any) -> Any:
    """As `sum_of`, for a product."""
    return _form("product_of", *factors)


def _plain(variable: Any, form: str) -> Any:
    if not is_var(variable) or is_form(variable):
        raise TermError(f"{form} binds a logic variable, not {variable!r}.")
    return variable


def _form(kind: str, *args: Any) -> PatternForm:
    return PatternForm((kind, _hashable(args)))


def _hashable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return as_tensor(value) if isinstance(value, np.ndarray) or hasattr(value, "__tf_tensor__") else value
