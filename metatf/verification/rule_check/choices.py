"""The random choices behind one instance of a pattern: its dtype, sizes and shapes."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import tensorflow as tf

Shape = tuple[int, ...]


class Unfit(Exception):
    """The choices made so far give no valid graph."""


@dataclasses.dataclass(frozen=True)
class Want:
    """What would suit the op that uses a tensor. The pattern may insist on something else."""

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
        """If all axes have one size, operands fit in any order, so a rule that swaps them is not refused."""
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
        """Static shapes that say less than `shapes`. Often they look alike, though the sizes differ."""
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
