"""What a family uses to make a valid instance of an op for `check_rule`: seeded choices, and a draft."""

from __future__ import annotations

import abc
import dataclasses
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from metatf.ops.schema import Schema

T = TypeVar("T")
Shape = tuple[int, ...]
Partner = Callable[[list[Shape]], Shape]
"""Gives a shape for the next tensor of a list that suits those before it."""


class Unfit(Exception):
    """The choices made so far give no valid graph."""


@dataclasses.dataclass(frozen=True)
class Want:
    """The dtype, shape and value that the user of a tensor asks for. The pattern may overrule them."""

    dtype: tf.DType
    shape: Shape
    value: npt.ArrayLike | None = None
    """The constant that belongs here, such as an axis."""
    style: str | None = None
    """The style that a constant needs, as a variance does."""
    is_invertible: bool = False


class Choices:
    """Seeded choices. `dtype` is the main one, `dtypes` are those of casts, `styles` those of constants."""

    def __init__(
        self,
        seed: int | tuple[int, int],
        dtype: tf.DType,
        dtypes: Sequence[tf.DType],
        styles: Sequence[str],
        largest_rank: int,
        has_long_axis: bool = False,
    ) -> None:
        self.random = random.Random(str(seed))
        self.rng = np.random.default_rng(self.random.getrandbits(32))
        self.dtype, self.dtypes, self.styles, self.largest_rank = dtype, dtypes, styles, largest_rank
        self.only_size = self.random.choice([None, None, None, 2, 3])
        """The size of every axis, if set. Operands then fit in any order, so a wrong swap is not refused."""
        self._has_long_axis = has_long_axis

    def size(self) -> int:
        if self._has_long_axis and self.random.random() < 0.5:
            self._has_long_axis = False
            return self.random.choice([9, 12, 17])
        return self.only_size or self.random.choice([1, 1, 2, 2, 2, 3, 3, 3, 4, 5])

    def shape(self, least_rank: int = 0) -> Shape:
        rank = self.random.randint(least_rank, max(least_rank, self.largest_rank))
        return tuple(self.size() for _ in range(rank))

    def broadcast_partner(self, shapes: Sequence[Shape]) -> Shape:
        """A shape that broadcasts against `shapes`: theirs, a part of it, or one that enlarges the result."""
        try:
            full = np.broadcast_shapes(*shapes)
        except ValueError:
            return ()
        if not self.largest_rank:
            return self.random.choice([(), full[-1:]])
        thinner = tuple(self.random.choice([size, 1]) for size in full)
        wider = tuple(self.random.randint(2, 3) if size == 1 else size for size in full)
        deeper = (self.size(), *wider) if len(full) < 4 else wider
        suffix = full[self.random.randint(0, len(full)) :]
        along_one_axis = [(size, *[1] * (len(full) - axis - 1)) for axis, size in enumerate(full)]
        return self.random.choice(
            [full, full, (), full[-1:], suffix, thinner, thinner, wider, deeper, *along_one_axis[-3:]]
        )

    def opened(self, shapes: dict[str, Shape]) -> dict[str, list[int | None] | None]:
        """`shapes` with some sizes or ranks left open, often so that different shapes come to look alike."""
        kind = self.random.choice(["ranks", "sizes", "sizes", "first axis", "same axes", "any", "any"])
        same_axes = {axis for axis in range(-8, 0) if self.random.random() < 0.5}

        def is_open(axis: int, rank: int) -> bool:
            if kind == "first axis":
                return axis == 0
            if kind == "same axes":
                return axis - rank in same_axes
            return kind == "sizes" or self.random.random() < 0.5

        def static(shape: Shape) -> list[int | None] | None:
            if kind == "ranks" or (kind == "any" and self.random.random() < 0.25):
                return None
            return [None if is_open(axis, len(shape)) else size for axis, size in enumerate(shape)]

        return {name: static(shape) for name, shape in shapes.items()}


class Draft(abc.ABC):
    """One op of a test instance, while its family's `example` chooses operands and attrs.

    Each choice is a proposal, since the rule's pattern may insist on something else.

    Attributes:
        want: What would suit the op that uses the result.
    """

    def __init__(self, schema: Schema, choices: Choices, want: Want) -> None:
        self.type, self.schema, self.want = schema.name, schema, want
        self.choices, self.random = choices, choices.random

    @abc.abstractmethod
    def attr(self, key: str, *proposals: T) -> T:
        """What the pattern says of an attr, else one of the proposals. `None` if the op has no such attr."""

    @abc.abstractmethod
    def operand(self, position: int, shape: Sequence[int] | None = None, **wanted: Any) -> Any:
        """Build an operand, unless it is built already, and give its term. `wanted` are fields of `Want`."""

    @abc.abstractmethod
    def operands(self, position: int, shape: Sequence[int] | None = None, like: Partner | None = None) -> Any:
        """Build an operand that is a list, and give its terms."""

    @abc.abstractmethod
    def constant(self, position: int, value: npt.ArrayLike) -> np.ndarray | None:
        """Build an operand, and give the value that it came to have, if it is a constant."""

    @abc.abstractmethod
    def freedom(self, position: int) -> int:
        """How freely an operand's shape can be chosen, from 0 up. Build the least free first."""

    def dims(self, position: int, shape: Sequence[int] | None = None) -> Shape:
        """Build an operand, and give the shape that it came to have."""
        return fixed_dims(self.operand(position, shape))

    def shape(self, least_rank: int, most_rank: int = 5) -> Shape:
        """The wanted shape, or another if its rank is out of range."""
        shape = self.want.shape
        return shape if least_rank <= len(shape) <= most_rank else self.choices.shape(least_rank)[:most_rank]

    def axis(self, rank: int) -> int:
        """An axis, often the last, which may be counted from the back."""
        return self.random.choice([-1, rank - 1, self.random.randrange(-rank, rank)])

    def scalar(self, position: int, *usual: int) -> None:
        """Build an operand that ends up among the results: a number that guards look for, or any value."""
        self.operand(position, (), value=self.random.choice([*usual, *[None] * len(usual)]))

    def channels_first(self, spatial_rank: int = 2) -> bool:
        """Choose the `data_format`."""
        axes = "DHW"[-spatial_rank:]
        return self.attr("data_format", *[f"N{axes}C"] * 3, f"NC{axes}") == f"NC{axes}"

    def guess_operands(self) -> None:
        """Build operands that often fit an op of which nothing is known: small integers, and like shapes."""
        shape = None
        for position, arg in enumerate(self.schema.inputs):
            is_index = arg.dtype is not None and arg.dtype.is_integer
            is_index |= bool(arg.type_attr) and not self.schema.allows(arg.type_attr, self.choices.dtypes[0])
            if position and is_index and not arg.is_list:
                sizes = [self.random.randint(0, 2) for _ in shape or ()]
                options: list[int | list[int]] = [0, 1, -1, 2, 3, sizes, sizes, sizes]
                self.operand(position, value=self.random.choice(options))
            elif arg.is_list:
                self.operands(position)
            else:
                fits = None if shape is None else self.random.choice([shape, shape, shape, (), shape[-1:]])
                found = self.dims(position, fits)
                shape = found if shape is None else shape


def fixed_dims(tensor: Any) -> Shape:
    """The static shape of a term in an instance."""
    found = tensor.shape.dims
    if found is None or None in found:
        raise Unfit(f"the shape of {tensor.op.type} is unknown")
    return found
