"""Compares two arrays: within a tolerance for their dtype, and with `nan` and `inf` in the same places."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from metatf.errors import RunError, TargetError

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
    before: Any = None
    after: Any = None
    compared: int = 0
    """How many elements were compared."""
    differing: int = 0
    problem: str | None = None
    """Why there was nothing to compare element by element, such as a changed shape."""

    @property
    def ok(self) -> bool:
        return self.excess <= 1

    def __str__(self) -> str:
        if self.problem:
            return f"{self.name}: {self.problem}"
        if not self.excess:
            return f"{self.name}: equal"
        place = f" at {list(self.index)}" if self.index else ""
        count = f" ({self.differing:,} of {self.compared:,} values differ)" * (
            self.compared > 1 and not self.ok
        )
        return f"{self.name}{place}: {self.before!s} before, {self.after!s} after{count}"


def failure(name: str, problem: str) -> Comparison:
    return Comparison(name, math.inf, math.inf, problem=problem)


def check_tolerances(**tolerances: Any) -> None:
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
    name: str, before: np.ndarray, after: np.ndarray, rtol: float, atol: Any, where: Any = True
) -> Comparison:
    """Compare the elements that `where` picks. `atol` may be an array."""
    if before.dtype != after.dtype:
        return failure(name, f"{before.dtype.name} before, {after.dtype.name} after")
    if before.shape != after.shape:
        return failure(name, f"shape {list(before.shape)} before, {list(after.shape)} after")
    where = np.broadcast_to(where, before.shape)
    if not where.any():
        return Comparison(name, 0.0)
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


def rounding_noise(
    run: Callable[[Any], np.ndarray], feeds: Mapping[str, np.ndarray], result: np.ndarray
) -> np.ndarray:
    """How far each element of a result moves when the inputs move by their last few bits.

    No way of computing it can be held to less than that.
    """
    rng, noise = np.random.default_rng(0), np.zeros(result.shape)
    for _ in range(4 if is_inexact(result) else 0):
        with np.errstate(all="ignore"):
            try:
                moved = run({name: _nudged(value, rng) for name, value in feeds.items()})
            except RunError:
                continue
            if moved.shape == result.shape:
                change = np.abs(wide(moved) - wide(result))
                noise = np.maximum(noise, np.where(np.isfinite(change), change, 0))
    return 4 * noise


def _nudged(value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if not is_inexact(value):
        return value
    factors = 1 + epsilon(value) * rng.choice([-3, -2, 2, 3], value.shape)
    return np.asarray(wide(value) * factors).astype(value.dtype)


def elements(value: Any) -> str:
    """An array's values on one line, cut short if they are many."""
    value = np.ravel(value) if np.size(value) > 24 else value
    text = np.array2string(value, threshold=24, edgeitems=3, separator=", ", formatter={"all": str})
    return " ".join(text.split())


def shown(value: np.ndarray) -> str:
    """An array on one line, with its dtype and shape."""
    return f"{tf.as_dtype(value.dtype).name}{list(value.shape) or ''} {elements(value)}"


def jsonable(value: Any) -> Any:
    """A number, string or nested list that strict JSON can hold. `nan` and `inf` become strings."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list | tuple):
        return list(map(jsonable, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if value is None or isinstance(value, int | str):
        return value
    return str(value) if isinstance(value, complex) or not math.isfinite(value) else float(value)
