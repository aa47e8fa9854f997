"""Logic variables with a tensor's operators, and the context in which terms default to them."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar, TypeGuard

import tensorflow as tf
from unification import Var

from metatf import _tf
from metatf._hooks import hooks
from metatf.errors import TermError

LVAR_DEFAULTS: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar(
    "lvar_defaults", default=frozenset()
)
_FRESH = itertools.count(1)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: object) -> TensorOperators:
        if reflected:
            operands = _tf.as_written(operands[1]), operands[0]
        return hooks.apply_python_operator(name, *operands)

    return method


class TensorOperators:
    """Python's operators, giving the ops that they give on a `tf.Tensor`."""

    __slots__ = ()
    __array_ufunc__ = None  # so that `array + term` comes here
    __iter__ = None  # indexing would otherwise make a term an endless sequence

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("and_"), _operator("and_", True)
    __or__, __ror__ = _operator("or_"), _operator("or_", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("invert")
    __getitem__ = _operator("getitem")


def _no_tensor(term: TensorOperators, *_: object, **__: object) -> None:
    raise TermError(
        f"TensorFlow's functions take tensors, and {term} is a term. To write a term, put mt in place of tf, "
        "as in mt.nn.gelu(x), or trace any function with mt(function)(x). For its tensor, call reify()."
    )


tf.register_tensor_conversion_function(TensorOperators, _no_tensor)


class MetaVar(TensorOperators, Var):
    """A `unification.Var` that can stand in arithmetic. It equals the plain variable of its name."""

    __slots__ = ("_hash",)

    def __new__(cls, token: Hashable = None) -> MetaVar:
        self = object.__new__(cls)
        self.token = f"_m{next(_FRESH)}" if token is None else token
        self._hash = hash((Var, self.token))
        return self

    def __eq__(self, other: object) -> bool:
        return is_var(other) and self.token == other.token

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.token,)


class PatternForm(MetaVar):
    """A part of a pattern, such as `any_of(p, q)`, that only the matcher understands.

    To a term it is a variable. `rewriting/forms.py` has the subclasses.
    """

    __slots__ = ()
    splices: ClassVar[bool] = False
    """Whether, in a list argument, it stands for any number of tensors."""


def var(token: Hashable = None) -> Var:
    """A logic variable with a tensor's operators, so that `x * y + 1` is a pattern.

    Variables of one name are one variable. Without a name, each call gives a new one.
    """
    return MetaVar(token)


def default_var() -> Var:
    """The variable that `enable_lvar_defaults` puts in an unwritten field."""
    return MetaVar(f"_default{next(_FRESH)}")


def is_default_var(value: object) -> bool:
    return is_var(value) and str(value.token).startswith("_default")


_is_subclass = type.__subclasscheck__


def is_var(value: object) -> TypeGuard[Var]:
    """Like `unification.isvar`, which hashes its argument and so reads a whole graph."""
    return _is_subclass(Var, type(value))


def is_form(value: object) -> TypeGuard[PatternForm]:
    """`isinstance` cannot tell: `Var`'s metaclass makes every variable an instance of every subclass."""
    return _is_subclass(PatternForm, type(value))


@contextlib.contextmanager
def enable_lvar_defaults(*fields: str) -> Iterator[None]:
    """A context in which the unwritten `"names"` or `"node_attrs"` of new terms are fresh variables."""
    unknown = set(fields) - {"names", "node_attrs"}
    if unknown:
        raise TermError(f"enable_lvar_defaults takes 'names' and 'node_attrs', not {sorted(unknown)}.")
    token = LVAR_DEFAULTS.set(LVAR_DEFAULTS.get().union(fields))
    try:
        yield
    finally:
        LVAR_DEFAULTS.reset(token)
