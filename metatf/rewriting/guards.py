"""Guards: named conditions on a match, which join by `&`, `|` and `~`, and tell `explain` why they say no."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import EllipsisType
from typing import NamedTuple, TypeVar

import tensorflow as tf
from unification import Var

from metatf.errors import TermError
from metatf.meta import facts
from metatf.meta.convert import describe
from metatf.meta.facts import covers, sizes_of
from metatf.meta.terms import Tensor, op_of
from metatf.rewriting.matching import Match

__all__ = [
    "FLOATS",
    "INTEGERS",
    "Guard",
    "No",
    "broadcasts_into",
    "guard",
    "has_dtype",
    "has_rank",
    "has_shape",
    "is_float",
    "is_real",
    "is_unshared",
    "same_shape",
]

FLOATS = frozenset([tf.float16, tf.bfloat16, tf.float32, tf.float64])
INTEGERS = frozenset([tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64])

Condition = Callable[[Match], object]
"""A guard, or a plain function of the match. Only the truth of its result counts."""

T = TypeVar("T")
Axis = int | str | EllipsisType | None
NamedSizes = dict[str, Hashable]
"""The size, or the sizes, that each name in a guard's shapes is bound to so far."""


@dataclasses.dataclass(frozen=True)
class No:
    """A false answer with its reason, for a guard's function to return. `explain` prints the reason."""

    reason: str

    def __bool__(self) -> bool:
        return False


class Decline(Exception):
    """Raise it anywhere inside a rule's function or guard to give up on the match. `explain` prints its text.

    The replacements that the function has yielded by then still count.
    """


def until_declined(function: Callable[..., Iterable[T]], *arguments: object) -> Iterator[T]:
    """What a function gives, up to the point where it raises `Decline`."""
    try:  # noqa: SIM105 (`contextlib.suppress` would slow every rewrite)
        yield from function(*arguments)
    except Decline:
        pass


class Objection(NamedTuple):
    """The part of a guard that said no, and its reason if it gave one."""

    name: str
    reason: str = ""

    def __str__(self) -> str:
        said = f"{self.name!r} said no"
        return f"{said}: {self.reason}" if self.reason else said


@dataclasses.dataclass(frozen=True)
class Guard:
    """A condition on a `Match`. Call it for its answer, or join it to others by `&`, `|`, `~`.

    A guard says yes only to what is known before the graph runs. So `~g` also holds where `g` cannot tell.
    """

    name: str
    objection: Callable[[Match, NamedSizes], Objection | None]

    def __call__(self, m: Match) -> bool:
        if isinstance(m, Var):
            raise TermError(f"The guard {self.name} tests the match, and takes no variable. Write it bare.")
        return self.objection(m, {}) is None

    def __and__(self, other: Condition) -> Guard:
        first, second = self, guard(other)

        def objection(m: Match, named: NamedSizes) -> Objection | None:
            return first.objection(m, named) or second.objection(m, named)

        return Guard(f"{_bracketed(first, '|')} & {_bracketed(second, '|')}", objection)

    def __or__(self, other: Condition) -> Guard:
        options = self, guard(other)
        name = " | ".join(option.name for option in options)

        def objection(m: Match, named: NamedSizes) -> Objection | None:
            reasons = []
            for option in options:
                tried = dict(named)  # an option that fails leaves no size named
                found = option.objection(m, tried)
                if found is None:
                    named.update(tried)
                    return None
                reasons.append(found.reason)
            return Objection(name, ", and ".join(dict.fromkeys(filter(None, reasons))))

        return Guard(name, objection)

    def __invert__(self) -> Guard:
        name = f"~{_bracketed(self, '&|')}"

        def objection(m: Match, named: NamedSizes) -> Objection | None:
            holds = self.objection(m, dict(named)) is None
            return Objection(name, f"{self.name} holds") if holds else None

        return Guard(name, objection)

    def __rand__(self, other: Condition) -> Guard:
        return guard(other) & self

    def __ror__(self, other: Condition) -> Guard:
        return guard(other) | self

    def __bool__(self) -> bool:
        raise TermError(
            f"The guard {self.name} has no truth of its own. Join guards by &, | and ~ rather than by and, "
            "or and not; or call it on a match."
        )

    def __repr__(self) -> str:
        return self.name


def _bracketed(part: Guard, operators: str) -> str:
    return f"({part.name})" if any(f" {sign} " in part.name for sign in operators) else part.name


def guard(function: Condition, name: str | None = None) -> Guard:
    """Make a `Guard` of a function of the match, which returns a truth value or a `No`."""
    if isinstance(function, Guard) and name is None:
        return function
    if not callable(function):
        raise TermError(f"A guard is a function of the match, not {function!r}.")

    def objection(m: Match, named: NamedSizes) -> Objection | None:
        if isinstance(function, Guard):
            found = function.objection(m, named)
            return found and Objection(result.name, found.reason)
        answer = function(m)
        return None if answer else Objection(result.name, answer.reason if isinstance(answer, No) else "")

    result = Guard(name or getattr(function, "__name__", repr(function)), objection)
    object.__setattr__(result, "__doc__", function.__doc__)
    return result


def _on_tensors(name: str, variables: Sequence[Var], test: Callable[..., str | None]) -> Guard:
    """A guard on the variables' tensors. `test(named_sizes, *tensors)` gives any reason to say no."""

    def objection(m: Match, named: NamedSizes) -> Objection | None:
        tensors = []
        for variable in variables:
            tensor = m.term(variable) if variable in m else None
            if type(tensor) is not Tensor:
                return Objection(name, f"{variable} stands for no tensor in this match")
            tensors.append(tensor)
        reason = test(named, *tensors)
        return None if reason is None else Objection(name, reason)

    return Guard(name, objection)


def _dtype_name(tensor: Tensor) -> str:
    return "of unknown dtype" if tensor.dtype is None else tensor.dtype.name


@guard
def is_float(m: Match) -> bool | No:
    """The match gives real floating-point numbers."""
    return m.root.dtype in FLOATS or No(f"the result is {_dtype_name(m.root)}")


@guard
def is_real(m: Match) -> bool | No:
    """The match gives floats or integers."""
    return m.root.dtype in FLOATS or m.root.dtype in INTEGERS or No(f"the result is {_dtype_name(m.root)}")


@guard
def is_unshared(m: Match) -> bool | No:
    """Nothing else uses an op inside the match, so that all of them go when it is replaced.

    Op types and relations spell out no ops. There it asks about the ops that compute the root's operands.
    """
    for op in m.ops or [operand.op for operand in op_of(m.root).flat if operand.op.flat]:
        if not any(op is op_of(root) for root in m.roots) and m.is_shared(op):
            return No(f"{describe(op)} has another use")
    return True


def has_dtype(variable: Var, *dtypes: tf.DType | str) -> Guard:
    """The tensor that `variable` stands for has one of these dtypes."""
    wanted = [tf.as_dtype(dtype) for dtype in dtypes]

    def test(named: NamedSizes, tensor: Tensor) -> str | None:
        return None if tensor.dtype in wanted else f"{variable} is {_dtype_name(tensor)}"

    names = ", ".join(dtype.name for dtype in wanted)
    return _on_tensors(f"has_dtype({variable}, {names})", [variable], test)


def has_rank(variable: Var, rank: int) -> Guard:
    """The tensor that `variable` stands for is known to have `rank` axes."""
    return guard(has_shape(variable, [None] * rank), f"has_rank({variable}, {rank})")


def has_shape(variable: Var, shape: Sequence[Axis]) -> Guard:
    """The tensor that `variable` stands for is known to have a shape such as `["B", "S", 768]`.

    A name stands for one size in all the shapes of a guard, be that size fixed or open. `None` is any size.
    One entry may be `...` for any run of axes, or a name such as `"*batch"` for the same run each time.
    """
    if isinstance(shape, str) or not all(isinstance(axis, Axis) for axis in shape):
        raise TermError(
            f"A shape is a list of numbers, names, None and ..., such as ['B', 3], not {shape!r}."
        )
    axes = list(shape)
    runs = [at for at, axis in enumerate(axes) if axis is ... or str(axis).startswith("*")]
    if len(runs) > 1:
        raise TermError(f"A shape may hold one run of axes, but {shape!r} holds {len(runs)}.")

    def test(named: NamedSizes, tensor: Tensor) -> str | None:
        known = sizes_of(tensor)
        if known is None or len(known) < len(axes) - len(runs) or (not runs and len(known) > len(axes)):
            return f"{variable} has shape {tensor.shape}"
        sizes: list[Hashable] = list(known)
        for start in runs:
            end = start + len(known) - len(axes) + 1
            sizes[start:end] = [known[start:end]]
        for axis, size in zip(axes, sizes, strict=True):
            if isinstance(axis, int) and size != axis:
                return f"{variable} has shape {tensor.shape}"
            if isinstance(axis, str) and named.setdefault(axis, size) != size:
                return f"{variable} has shape {tensor.shape}, but {axis!r} is {_shown(named[axis])}"
        return None

    written = ", ".join("..." if axis is ... else str(axis) for axis in axes)
    return _on_tensors(f"has_shape({variable}, [{written}])", [variable], test)


def _shown(size: Hashable) -> str:
    if type(size) is tuple:
        return str([each if isinstance(each, int) else None for each in size])
    return str(size) if isinstance(size, int) else "an open size that may be another"


def same_shape(first: Var, second: Var) -> Guard:
    """The two tensors are known to have one shape, open sizes included."""

    def test(named: NamedSizes, a: Tensor, b: Tensor) -> str | None:
        if facts.same_shape(a, b):
            return None
        return f"{first} has shape {a.shape} and {second} has shape {b.shape}, which may differ"

    return _on_tensors(f"same_shape({first}, {second})", [first, second], test)


def broadcasts_into(small: Var, large: Var) -> Guard:
    """Broadcasting the two tensors together is sure to give the shape of `large`."""

    def test(named: NamedSizes, a: Tensor, b: Tensor) -> str | None:
        return None if covers(b, a) else f"{small} of shape {a.shape} may stretch {large} of shape {b.shape}"

    return _on_tensors(f"broadcasts_into({small}, {large})", [small, large], test)
