"""`Facts`: all that is known of one tensor without running it."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from metatf.ops.constants import SMALL, Constant, sole_element
from metatf.ops.sizes import (
    Dims,
    Shape,
    Size,
    Sizes,
    Symbolic,
    Undecided,
    Unranked,
    agreed_shape,
    either_shape,
    shape_from,
)

Elements: TypeAlias = tuple[Size | None, ...]
"""The entries of an integer scalar or vector: numbers, open sizes, or `None` for one that may be anything."""

MOST_ELEMENTS = 64
"""The longest integer vector whose entries are followed."""

_INT32, _INT64 = tf.int32, tf.int64


@dataclasses.dataclass(slots=True, eq=False)
class Facts:
    """What holds of a tensor on every run that computes it. It is shared between tensors: never change it."""

    dtype: tf.DType | None
    shape: Shape
    constant: Constant | None = None
    entries: Elements | Unranked | None = None
    """What `elements` gives, if a family found it; or the shape of unknown rank that this vector lists."""
    repeats: Constant | None = None
    """The scalar that each element is."""
    variable: Dims = None
    """For a resource handle, the static shape of its variable; `()` for a table from scalars to scalars."""
    problem: str | None = None
    """Why TensorFlow rejects the tensor's op, or one that it depends on."""

    @property
    def sizes(self) -> Sizes | None:
        """A number or a symbol for each axis; `None` for an unknown rank."""
        return None if isinstance(self.shape, Unranked) else self.shape

    @property
    def dims(self) -> Dims:
        """The static shape."""
        if isinstance(self.shape, Unranked):
            return None
        return tuple([None if isinstance(size, Symbolic) else size for size in self.shape])

    @property
    def fixed_sizes(self) -> tuple[int, ...] | None:
        """The shape, if no size is open."""
        if isinstance(self.shape, Unranked):
            return None
        numbers = tuple([size for size in self.shape if isinstance(size, int)])
        return numbers if len(numbers) == len(self.shape) else None

    @property
    def length(self) -> int | None:
        """How many elements a short int32 or int64 scalar or vector has; `None` for any other tensor."""
        shape = self.shape
        if not (self.dtype is _INT32 or self.dtype is _INT64) or isinstance(shape, Unranked):
            return None
        if not shape:
            return 1
        first = shape[0]
        return first if len(shape) == 1 and isinstance(first, int) and first <= MOST_ELEMENTS else None

    @property
    def elements(self) -> Elements | None:
        """The entries of a short int32 or int64 scalar or vector, as far as they are known."""
        if isinstance(self.entries, tuple):
            return self.entries
        length = self.length
        if length is None:
            return None
        value = self.value()
        self.entries = (None,) * length if value is None else tuple(value.ravel().tolist())
        return self.entries

    def set_entries(self, entries: Elements) -> None:
        """Note the entries of a result that is being inferred, and so is not shared yet."""
        assert self.dtype is not None
        numbers = [entry for entry in entries if isinstance(entry, int)]
        limit = 2**31 if self.dtype is _INT32 else 2**63
        if numbers and not -limit <= min(numbers) <= max(numbers) < limit:
            return  # the kernel wraps around
        if len(numbers) == len(entries):
            self.constant = Constant.of(
                np.array(numbers if self.shape else numbers[0], self.dtype.as_numpy_dtype)
            )
        if any(entry is not None for entry in entries):
            self.entries = entries

    def value(self, limit: int = SMALL) -> np.ndarray | None:
        """The constant value, if no step of computing it reads or gives more than `limit` elements."""
        return None if self.constant is None or self.constant.cost > limit else self.constant.value()

    @property
    def fill(self) -> np.ndarray | None:
        """The scalar that every element is, also where the sizes are open."""
        if self.repeats is not None:
            return self.repeats.value() if self.repeats.cost <= SMALL else None
        value = self.value()
        return None if value is None else sole_element(value)

    def shape_alone(self) -> Facts:
        """The facts of another tensor that has only the dtype and static shape of this one."""
        return Facts(self.dtype and self.dtype.base_dtype, shape_from(self.dims), problem=self.problem)


class Rejected(tuple[Facts, ...]):
    """The outputs of an op that TensorFlow rejects: none, and the reason."""

    reason: str

    @classmethod
    def because(cls, reason: str) -> Rejected:
        rejected = cls()
        rejected.reason = reason
        return rejected


def merge(a: Facts, b: Facts) -> Facts:
    """All that two sets of facts say of one value. It is `a` itself if `b` adds nothing."""
    shape = a.shape
    with contextlib.suppress(Undecided):
        shape = agreed_shape(a.shape, b.shape)
    entries = b.entries if a.entries is None else a.entries
    if isinstance(entries, tuple) and isinstance(b.entries, tuple) and len(entries) == len(b.entries):
        entries = tuple(map(_better_known, entries, b.entries))
    constant, repeats = a.constant or b.constant, a.repeats or b.repeats
    if constant is not a.constant:
        entries = b.entries
    if (shape, constant, entries, repeats) == (a.shape, a.constant, a.entries, a.repeats):
        return a
    return Facts(a.dtype, shape, constant, entries, repeats, a.variable, a.problem)


def _better_known(a: Size | None, b: Size | None) -> Size | None:
    return b if a is None or (isinstance(b, int) and not isinstance(a, int)) else a


def either(a: Facts, b: Facts) -> Facts:
    """What is known of a tensor that is one of two, as the result of a conditional is."""
    return a if a is b else Facts(a.dtype, either_shape(a.shape, b.shape))
