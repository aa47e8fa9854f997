"""Moves the variables that two targets share. A bias of zeros hides its sign, until it is trained."""

from __future__ import annotations

import functools
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from metatf.running import Runner, samples
from metatf.running.base import EAGER, Start
from metatf.verification.comparison import is_inexact, wide
from metatf.verification.pairing import Pair
from metatf.verification.trials import Kind

Checksums = Mapping[str, tuple[str, tuple[int, ...], int]]

_NEED_POSITIVE_VALUES = ("Sqrt", "Rsqrt", "Log", "Pow", "FusedBatchNorm")
_MOST_THRESHOLDS = 3


def checksums(runner: Runner) -> Checksums:
    """The dtype, shape and checksum of each variable of numbers or truth values."""
    values = runner.variable_values().items()
    return {name: (v.dtype.name, v.shape, zlib.crc32(v.tobytes())) for name, v in values if v.dtype != object}


def moves(pair: Pair, ours: Checksums, signed: bool = True) -> Iterator[tuple[Kind, Start]]:
    """Ways to move the shared variables, each with the kind of trial that it makes.

    Unless `signed`, an ordinary move makes no element negative.
    """
    shared = _shared(pair, ours)
    keeps_positive = any(op.type.startswith(_NEED_POSITIVE_VALUES) for op in pair.before.ops)
    floats = [name for name in shared if ours[name][0].startswith(("float", "bfloat", "complex"))]
    ways: list[tuple[Kind, list[str], Callable[..., np.ndarray]]] = [
        (Kind.MOVED, floats, functools.partial(_near, signed=signed)),
        (Kind.MOVED, floats, functools.partial(_near, signed=False)),
        (Kind.TOP, floats, functools.partial(_of_either_sign, keeps_positive=keeps_positive)),
        (Kind.MOVED, [name for name in shared if name not in floats], _next),
    ]
    for kind, names, move in ways:
        if names:
            yield kind, {name: functools.partial(move, _seed(pair.before, name)) for name in names}
    # A schedule changes course where a step counter passes one of the graph's numbers.
    scalars = [name for name in shared if ours[name][1] == () and ours[name][0] != "bool"]
    numbers = [n for n in samples.thresholds([*pair.before.ops, *pair.after.ops]) if not isinstance(n, bytes)]
    for number in [n for n in numbers if n > 1][:_MOST_THRESHOLDS] if scalars else ():
        for value in number, 2 * number:
            if names := [name for name in scalars if samples.can_hold(tf.as_dtype(ours[name][0]), value)]:
                yield Kind.TOP, dict.fromkeys(names, functools.partial(np.full_like, fill_value=value))


def _shared(pair: Pair, ours: Checksums) -> list[str]:
    """The first target's variables that are the second's too: the very same, or stored under one name."""
    before, after = pair.before, pair.after
    theirs = checksums(after) if ours else {}
    origins = {after.origins.get(name) for name in theirs}
    if very_same := [name for name in ours if name in before.homes and before.origins[name] in origins]:
        return very_same
    # Two models side by side have weights of their own, and so do two files whose values differ.
    if EAGER in (*before.homes.values(), *after.homes.values()) or pair.has_strangers:
        return []
    if any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys()):
        return []
    return [name for name in ours if name in theirs or name in after.spare_variables]


def _seed(runner: Runner, name: str) -> str:
    # A loaded object's variables may all have one name, and are then numbered in an order that edits change.
    return name if name in runner.origins else re.sub(r"_\d+$", "", name)


def _near(seed: str, value: np.ndarray, signed: bool) -> np.ndarray:
    """Each element within a quarter of what it was; and in place of zeros, what a fresh layer would have."""
    rng = samples.generator(seed)
    draws = rng.random(value.shape, np.float32)
    with np.errstate(over="ignore"):
        moved = np.asarray(value * (0.75 + draws / 2), value.dtype)
    if (zeros := value == 0).any():
        signs = rng.integers(0, 2, value.shape, np.int8) * 2 - 1 if signed else 1
        fresh = signs * (0.1 + 0.3 * draws) / math.sqrt(max(math.prod(value.shape[:-1]), 1))
        np.copyto(moved, fresh, "unsafe", zeros)
    return moved


def _of_either_sign(seed: str, value: np.ndarray, keeps_positive: bool) -> np.ndarray:
    """The opposite of `_near`. With `keeps_positive`, what may be a variance stays as it is."""
    if keeps_positive and is_inexact(value) and (wide(value).real >= 0).all():
        return value
    return np.asarray(-_near(seed, value, signed=True))


def _next(seed: str, value: np.ndarray) -> np.ndarray:
    """The other truth value, or a later count."""
    step = 1 + zlib.crc32(seed.encode()) % 3
    return np.asarray(~value if value.dtype == bool else np.add(value, step, dtype=value.dtype))
