"""Compares two arrays: within a tolerance for their dtype, and with `nan` and `inf` in the same places."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from metatf.errors import RunError, TargetError, printable
from metatf.running.arrays import Arrays
from metatf.running.base import identical

_RTOL = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-4, "float64": 1e-9}
_EPSILON = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-23, "float64": 2**-52}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How one output compares, told by its worst element."""

    name: str
    excess: float
    """The error as a multiple of what is allowed. Above 1, the two differ."""
    error: float = 0.0
    index: tuple[int, ...] = ()
    before: np.generic | bytes | None = None
    after: np.generic | bytes | None = None
    compared: int = 0
    """How many elements were compared."""
    differing: int = 0
    problem: str | None = None
    """Why there was nothing to compare element by element, such as a changed shape."""

    @property
    def ok(self) -> bool:
        return self.excess <= 1

    def __str__(self) -> str:
        return printable(self._text())

    def _text(self) -> str:
        if self.problem:
            return f"{self.name}: {self.problem}"
        if not self.excess:
            return f"{self.name}: equal"
        place = f" at {list(self.index)}" if self.index else ""
        text = f"{self.name}{place}: {self.before!s} before, {self.after!s} after"
        if self.compared > 1 and not self.ok:
            text += f" ({self.differing:,} of {self.compared:,} values differ)"
        return text


def failure(name: str, problem: str) -> Comparison:
    return Comparison(name, math.inf, math.inf, problem=problem)


class Unchecked(Comparison):
    """Something that could not be compared, and so is not vouched for."""


def unchecked(name: str, reason: str) -> Unchecked:
    """`reason` follows the word "as"."""
    return Unchecked(name, math.inf, math.inf, problem=f"it was not compared, as {reason.rstrip('.')}")


def check_tolerances(**tolerances: float | None) -> None:
    for name, value in tolerances.items():
        if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
            raise TargetError(f"{name} must be a finite number that is not negative, not {value!r}.")


def is_inexact(array: np.ndarray) -> bool:
    return array.dtype.kind in "fc" or array.dtype.name == "bfloat16"


def default_rtol(array: np.ndarray) -> float:
    """The relative tolerance for an array's dtype: none for integers, booleans and strings."""
    return _RTOL[tf.as_dtype(array.dtype).real_dtype.name] if is_inexact(array) else 0.0


def epsilon(array: np.ndarray) -> float:
    """The gap between 1 and the next number of an inexact array's dtype."""
    return _EPSILON[tf.as_dtype(array.dtype).real_dtype.name]


def wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def typical_size(array: np.ndarray) -> float:
    """The median magnitude, which one huge element cannot inflate."""
    sizes = np.abs(wide(array)) if is_inexact(array) else np.zeros(0)
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0.0


def compare(
    name: str,
    before: np.ndarray,
    after: np.ndarray,
    rtol: float,
    atol: np.ndarray | float,
    where: np.ndarray | bool = True,
) -> Comparison:
    """Compare the elements that `where` picks. `atol` may be an array."""
    if before.dtype != after.dtype:
        return failure(name, f"{before.dtype.name} before, {after.dtype.name} after")
    if before.shape != after.shape:
        return failure(name, f"shape {list(before.shape)} before, {list(after.shape)} after")
    where = np.broadcast_to(where, before.shape)
    if not where.any():
        return Comparison(name, 0.0)
    if identical(before, after):  # The common case, which needs no arithmetic.
        first = (0,) * before.ndim
        return Comparison(name, 0.0, 0.0, first, before[first], after[first], int(np.count_nonzero(where)))
    with np.errstate(all="ignore"):
        if is_inexact(before):
            a, b = wide(before), wide(after)
            same = (a == b) | (np.isnan(a) & np.isnan(b))
            error = np.where(np.isfinite(a) & np.isfinite(b), np.abs(a - b), np.inf)
            excess = np.where(np.isfinite(error), error / (atol + rtol * np.abs(a)), np.inf)
        else:
            same = before == after
            error = np.abs(wide(before) - wide(after)) if before.dtype.kind in "iu" else np.ones(before.shape)
            excess = np.full(before.shape, np.inf)
    excess, error = (np.where(same | ~where, 0.0, values) for values in (excess, error))
    ranking = np.where(excess == excess.max(), error, -1.0)
    index = tuple(map(int, np.unravel_index(np.argmax(ranking), before.shape)))
    counts = int(where.sum()), int((excess > 1).sum())
    return Comparison(
        name, float(excess[index]), float(error[index]), index, before[index], after[index], *counts
    )


def on_nudged_inputs(
    run: Callable[[Arrays], np.ndarray], feeds: Arrays, count: int = 4
) -> Iterator[np.ndarray]:
    """A result on inputs that have moved by their last few bits."""
    rng = np.random.default_rng(0)
    for _ in range(count if any(map(is_inexact, feeds.values())) else 0):
        with np.errstate(all="ignore"):
            nudged = {name: _nudged(value, rng) for name, value in feeds.items()}
        with contextlib.suppress(RunError):
            yield run(nudged)


def rounding_noise(run: Callable[[Arrays], np.ndarray], feeds: Arrays, result: np.ndarray) -> np.ndarray:
    """How far each element of a result moves with nudged inputs. No computation can be held to less."""
    noise = np.zeros(result.shape)
    for moved in on_nudged_inputs(run, feeds) if is_inexact(result) else ():
        if moved.shape == result.shape:
            with np.errstate(all="ignore"):
                noise = np.maximum(noise, np.nan_to_num(np.abs(wide(moved) - wide(result)), posinf=0))
    return np.asarray(4 * noise)


def _nudged(value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if not is_inexact(value):
        return value
    factors = 1 + epsilon(value) * rng.choice([-3, -2, 2, 3], value.shape)
    return np.asarray(wide(value) * factors).astype(value.dtype)


def elements(value: np.ndarray) -> str:
    """An array's values on one line, cut short if they are many."""
    value = np.ravel(value) if np.size(value) > 24 else value
    text = np.array2string(value, threshold=24, edgeitems=3, separator=", ", formatter={"all": str})
    return " ".join(text.split())


def shown(value: np.ndarray) -> str:
    """An array on one line, with its dtype and shape."""
    return f"{tf.as_dtype(value.dtype).name}{list(value.shape) or ''} {elements(value)}"
