"""Values that are the same on every run. Each is computed when it is first read, and not before."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from metatf.ops import values

SMALL = 2**16
"""The most elements that a step of a computed value may read or give, unless the caller allows more."""


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Constant:
    """A stored array, or an output of an op over other constants."""

    compute: Callable[..., np.ndarray | None]
    """Gives the read-only array from the values of `inputs`, or `None` if it fails."""
    inputs: Sequence[Constant] = ()
    dims: tuple[int, ...] = ()
    cost: int = 0
    """The most elements that any step of computing it reads or gives."""
    _value: np.ndarray | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> Constant:
        array.flags.writeable = False
        return cls(lambda: array, dims=array.shape, _value=array)

    def value(self) -> np.ndarray | None:
        """The read-only array; `None` if TensorFlow fails to compute it, as for an index out of range."""
        if self._value is not None:
            return self._value
        results: dict[Constant, np.ndarray] = {}
        pending = [self]
        while pending:
            constant = pending.pop()
            if constant._value is not None:
                results[constant] = constant._value
            if constant in results:
                continue
            missing = [each for each in constant.inputs if each not in results]
            if missing:
                pending += [constant, *missing]
                continue
            result = constant.compute(*[results[each] for each in constant.inputs])
            if result is None:
                return None
            results[constant] = result
            # Keeping each large step would keep several copies of a weight.
            if result.size <= SMALL or not constant.inputs:
                constant._value = result
        return results[self]


def sole_element(array: np.ndarray) -> np.ndarray | None:
    """The scalar that every element of `array` is, to the bit, if there is one."""
    flat = values.compact(array).ravel()
    # The last element settles it for a weight, without a pass over it.
    if not flat.size or not values.same(flat[:1], flat[-1:]):
        return None
    return flat[:1].reshape(()) if values.same(flat, np.broadcast_to(flat[:1], flat.shape)) else None
