"""What the modules of rules share: ways to write a rule and its terms, and to collect a module's rules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType

import tensorflow as tf

from metatf.extend import Body, Contraction, Functions, Op, Tensor, TensorTerm, Value, retyped
from metatf.meta import mt, var
from metatf.patterns import any_of
from metatf.rewriting import Law, Rule

Plans = Iterable[Sequence[tuple[Value, Value]]]
"""Sets of replacements, each of which is made as a whole."""

equation = functools.partial(Rule, same_gradient=True)
"""A rule whose two sides have the same derivative, so that a gradient that was traced before stays right."""


def planning(*examples: Sequence[object]) -> Callable[[Callable[[Body, Functions], Plans]], Rule]:
    """As `@rule`, for a function that plans over a whole body and keeps its derivatives."""

    def decorate(plan: Callable[[Body, Functions], Plans]) -> Rule:
        made = Rule.from_plan(plan, plan.__name__, same_gradient=True, examples=examples)
        made.__doc__ = plan.__doc__
        return made

    return decorate


def example(function: Callable[..., tf.Tensor], *shapes: Sequence[int | None]) -> Sequence[object]:
    """An example for `check_rule`: a function, with float32 arguments of these shapes."""
    # AutoGraph cannot parse a lambda that stands in a decorator, and would warn of each.
    return (tf.autograph.experimental.do_not_convert(function), *map(tf.TensorSpec, shapes))


def matrix_product(a: TensorTerm, b: TensorTerm, *flags: TensorTerm) -> TensorTerm:
    """The pattern for a matrix product, batched or not. `flags` bind whether it transposes each operand."""
    transposed = flags or (var(), var())
    return any_of(*(Contraction.matmul(mt, a, b, transposed, is_batched) for is_batched in (False, True)))


def applied(op: Op, operands: Iterable[Tensor]) -> Tensor:
    """The first output of a copy of `op` over other operands, of any shapes and dtypes."""
    copy = retyped(op, tuple(operands), ())
    return Op(op.op_def, copy.node_def.replace(name=None), copy.inputs).output(0)


def widened(tensor: Tensor) -> Tensor:
    """A tensor in float32 if it is in half precision, whose range and digits a formula's steps exceed."""
    return mt.cast(tensor, tf.float32) if tensor.dtype in (tf.float16, tf.bfloat16) else tensor


def in_dtype(tensor: Tensor, dtype: tf.DType) -> Tensor:
    return tensor if tensor.dtype == dtype else mt.cast(tensor, dtype)


def rules_in(*modules: ModuleType) -> list[Rule]:
    """The public rules that some modules define, in the order in which they are written."""
    named = (item for module in modules for item in vars(module).items())
    return [value for name, value in named if isinstance(value, Rule) and not name.startswith("_")]


def laws_in(*modules: ModuleType) -> list[Law]:
    """The laws that some modules define, in the order in which they are written."""
    return [value for module in modules for value in vars(module).values() if isinstance(value, Law)]
