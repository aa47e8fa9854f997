"""Forms: the parts of a pattern, such as `any_of(p, q)`, that only the matcher understands.

Each form is a logic variable, so it can stand wherever one can. Tell forms apart by `type(form)`, because
`unification` makes `isinstance` true of every variable for every class of variable.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence, Set
from typing import Any, ClassVar

import numpy as np

from metatf.errors import TermError
from metatf.meta.convert import as_tensor
from metatf.meta.terms import Op, Tensor, TensorLike, Var
from metatf.meta.terms.variables import PatternForm, is_form, is_var, var
from metatf.ops.families import SUMS
from metatf.rewriting.subject import Subject

_form = dataclasses.dataclass(frozen=True, eq=False, repr=False)


class Form(PatternForm):
    """The base of the forms. Two are equal if their classes and fields are."""

    kind: ClassVar[str]
    """The name of the function that writes it."""
    splices: ClassVar[bool] = False

    def __new__(cls, *fields: object, **named: object) -> Form:
        return object.__new__(cls)

    @property
    def args(self) -> tuple[Any, ...]:
        """The arguments of that function."""
        return self._fields()

    def _fields(self) -> tuple[object, ...]:
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @functools.cached_property
    def token(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self._fields()

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.token)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self._fields()

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.args))})"

    __str__ = __repr__


@_form
class AnyOf(Form):
    """Matches what any of the options does. In an attr, they are values."""

    kind = "any_of"
    options: tuple[TensorLike, ...]

    @property
    def args(self) -> tuple[TensorLike, ...]:
        return self.options


@_form
class Bind(Form):
    """Matches what `pattern` does, and binds `variable` to it."""

    kind = "bind"
    variable: Var
    pattern: TensorLike


@_form
class Const(Form):
    """Matches any constant."""

    kind = "const"
    variable: Var


@_form
class OfType(Form):
    """Matches any op of one of these types, whatever its inputs and attrs. It is the pattern of `@rule`."""

    kind = "of_type"
    types: Set[str]

    @property
    def args(self) -> tuple[str, ...]:
        return tuple(sorted(self.types))

    def __hash__(self) -> int:
        return hash(self.kind)  # the set may grow


@_form
class Approx(Form):
    """Matches a constant that is close to `value`: a number, or nested tuples of them."""

    kind = "approx"
    value: TensorLike
    rtol: float


@_form
class Rest(Form):
    """Matches what remains of a list argument, a sum or a product."""

    kind = "rest"
    splices = True
    variable: Var


@_form
class Chain(Form):
    """Matches terms that one associative and commutative operation joins, in any order and bracketing."""

    types: ClassVar[Set[str]]
    join: ClassVar[Callable[[Tensor, Tensor], Tensor]]
    neutral: ClassVar[int]
    terms: tuple[TensorLike, ...]

    @property
    def args(self) -> tuple[TensorLike, ...]:
        return self.terms

    @property
    def is_open(self) -> bool:
        """Whether it allows further terms."""
        return any(type(term) is Rest for term in self.terms)


class SumOf(Chain):
    kind, types, join, neutral = "sum_of", SUMS, operator.add, 0


class ProductOf(Chain):
    kind, types, join, neutral = "product_of", {"Mul"}, operator.mul, 1


CHAINS = (SumOf, ProductOf)


@_form
class Recognized(Form):
    """Matches what a function recognizes, such as a layer that has too many spellings for `any_of`.

    `recognize(tensor, subject)` is asked of each tensor whose op has one of the `types`. It gives `None`, or
    an operand for each of the `patterns` and the ops that make up the match. A pattern of `None` matches all.
    """

    name: str
    types: frozenset[str]
    recognize: Callable[[Tensor, Subject], tuple[Sequence[object], list[Op]] | None]
    patterns: tuple[TensorLike | None, ...]

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.name

    @property
    def args(self) -> tuple[TensorLike, ...]:
        return tuple(pattern for pattern in self.patterns if pattern is not None)


# The functions that write forms. `metatf.patterns` exports them.


def any_of(*patterns: TensorLike) -> Var:
    """Matches what any of the patterns does, trying them in order. In an attr, they are values."""
    if not patterns:
        raise TermError("any_of needs at least one pattern.")
    return AnyOf(tuple(map(_hashable, patterns)))


def bind(variable: Var, pattern: TensorLike) -> Var:
    """Matches what `pattern` does, and binds `variable` to it."""
    return Bind(_plain(variable, "bind"), _hashable(pattern))


def const(variable: Var | None = None) -> Var:
    """Matches any constant. `m[variable]` is its NumPy value; in a replacement it is the constant."""
    return Const(var() if variable is None else _plain(variable, "const"))


def approx(value: TensorLike, rtol: float = 1e-6) -> Var:
    """Matches a constant of the shape of `value` that is within a relative distance `rtol` of it."""
    if np.asarray(value).dtype.kind not in "iufc":
        raise TermError(f"approx takes a number or an array of numbers, not {value!r}.")
    return Approx(_hashable(np.asarray(value).tolist()), rtol)


def rest(variable: Var | None = None) -> Var:
    """The remainder of a list argument, a sum or a product. `m[variable]` is a tuple, which may be empty."""
    return Rest(var() if variable is None else _plain(variable, "rest"))


def sum_of(*terms: TensorLike) -> Var:
    """Matches a sum of these terms, in any order and any bracketing. As a replacement, it adds them.

    Each pattern matches one term, never a partial sum. Add `rest(v)` to allow further terms.
    """
    return SumOf(tuple(map(_hashable, terms)))


def product_of(*factors: TensorLike) -> Var:
    """As `sum_of`, for a product."""
    return ProductOf(tuple(map(_hashable, factors)))


def _plain(variable: Var, form: str) -> Var:
    if not is_var(variable) or is_form(variable):
        raise TermError(f"{form} binds a logic variable, not {variable!r}.")
    return variable


def _hashable(value: TensorLike) -> TensorLike:
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return as_tensor(value) if isinstance(value, np.ndarray) or hasattr(value, "__tf_tensor__") else value
