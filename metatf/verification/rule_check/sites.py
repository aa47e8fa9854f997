"""What a plan is: a function that asks one op of a pattern for operands and attrs that suit its type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from random import Random
from typing import Protocol, TypeVar

import numpy.typing as npt
import tensorflow as tf

from metatf.meta.terms.core import Tensor
from metatf.ops.schema import Schema
from metatf.verification.rule_check.choices import Choices, Shape, Want

T = TypeVar("T")


class Site(Protocol):
    """One op of a pattern, which a plan asks for its operands and attrs. `instances.Site` explains each."""

    type: str
    schema: Schema
    want: Want
    random: Random

    @property
    def instance(self) -> Choices: ...

    def attr(self, key: str, *proposals: T) -> T: ...

    def freedom(self, position: int) -> int: ...

    def dims(self, position: int, shape: Sequence[int] | None = ...) -> Shape: ...

    def operand(
        self,
        position: int,
        shape: Sequence[int] | None = ...,
        *,
        value: npt.ArrayLike | None = ...,
        dtype: tf.DType | None = ...,
        style: str | None = ...,
        is_invertible: bool = ...,
    ) -> Tensor: ...

    def operands(
        self, position: int, shape: Sequence[int] | None = ..., like: Callable[[list[Shape]], Shape] = ...
    ) -> tuple[Tensor, ...]: ...


Plan = Callable[[Site], None]


class Plans(dict[str, Plan]):
    """Plans by op type. Called with some types, it is a decorator that adds a plan for them."""

    def __call__(self, op_types: str) -> Callable[[Plan], Plan]:
        def register(plan: Plan) -> Plan:
            self.update(dict.fromkeys(op_types.split(), plan))
            return plan

        return register


def ranked(site: Site, least: int, most: int = 5) -> Shape:
    """The wanted shape, or another if its rank is out of range."""
    shape = site.want.shape
    return shape if least <= len(shape) <= most else site.instance.shape(least)[:most]
