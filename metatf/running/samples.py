"""`Style`: seeded values for an input of which only the dtype and the shape are known."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from metatf.errors import TargetError
from metatf.meta.terms import Op, constant_value

Features = Mapping[bytes, tuple[tf.DType, int]]

_MOST_ELEMENTS = 2**27
_WORDS = np.array([b"1", b"2", b"a", b"metatf"], object)


class Style(NamedTuple):
    """The ranges from which values are drawn. The defaults suit almost any input: a probability, 0 or 1."""

    floats: tuple[float, float] = (0.05, 0.95)
    integers: tuple[int, int] = (0, 2)
    has_random_signs: bool = False
    deviation: float = 0
    """If it is not 0, floating-point values are normal around 0, in place of `floats`."""

    def draw(self, dtype: tf.DType, shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
        """Random values. Complex ones are real, unless the style has negative values."""
        low, high = self.integers
        if dtype == tf.string:
            return np.asarray(_WORDS[rng.integers(low, high, shape) % len(_WORDS)], object)
        signs = rng.choice([-1, 1], shape) if self.has_random_signs else 1
        values: np.ndarray
        if dtype.is_bool:
            values = rng.random(shape) < 0.5
        elif dtype.is_unsigned or dtype.is_quantized:
            values = rng.integers(max(low, 0), high, shape, np.uint64)
        elif dtype.is_integer:
            values = signs * rng.integers(low, high, shape)
        elif dtype.is_floating or dtype.is_complex:
            values = (
                rng.normal(0, self.deviation, shape)
                if self.deviation
                else signs * rng.uniform(*self.floats, shape)
            )
            if dtype.is_complex and (self.has_random_signs or self.deviation):
                values = values + 1j * self.draw(tf.float64, shape, rng)
        else:
            raise TargetError(f"Cannot generate a value of dtype {dtype.name}. Pass the inputs.")
        return np.asarray(values).astype(dtype.as_numpy_dtype)


def rng_for(name: str, seed: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def sample_input(
    name: str, dtype: tf.DType, shape: Sequence[int], style: Style, seed: int, ops: Sequence[Op]
) -> np.ndarray:
    """Values for one input of `ops`. A mask and a serialized `tf.train.Example` get valid ones."""
    if math.prod(shape) > _MOST_ELEMENTS:
        raise TargetError(f"The input {name!r}, of shape {list(shape)}, is too large to make up. Pass it.")
    rng = rng_for(name, seed)
    if dtype == tf.string and (features := _parsed_features(ops)):
        return _examples(features, shape, rng, style)
    if dtype.is_integer and "mask" in name.lower() and shape:
        # Use only 0 and 1, and keep a token in each row. Otherwise rounding swamps a transformer's scores.
        mask = rng.random(shape) < 0.75
        mask[..., :1] = True
        return mask.astype(dtype.as_numpy_dtype)
    return style.draw(dtype, shape, rng)


def _parsed_features(ops: Iterable[Op]) -> Features:
    """The dtype and length of each dense feature that `ops` read from a `tf.train.Example`."""
    found = {}
    for op in ops:
        if op.type in ("ParseExample", "ParseExampleV2"):
            tensors = op.inputs[3] if isinstance(op.inputs[3], tuple) else [op.inputs[3]]
            keys = [key for value in map(constant_value, tensors) if value is not None for key in value.flat]
            attr = op.node_def.attr
            for key, dtype, shape in zip(keys, attr["Tdense"], attr["dense_shapes"], strict=False):
                found[key] = dtype, math.prod(size or 1 for size in shape.as_list())
    return found


def _examples(features: Features, shape: Sequence[int], rng: np.random.Generator, style: Style) -> np.ndarray:
    """Serialized `tf.train.Example`s that have all of `features`."""
    lists = {tf.float32: "float_list", tf.int64: "int64_list", tf.string: "bytes_list"}
    examples = np.empty(shape, object)
    for index in np.ndindex(*shape):
        example = tf.train.Example()
        for key, (dtype, length) in features.items():
            values = getattr(example.features.feature[key.decode()], lists[dtype]).value
            values.extend(style.draw(dtype, (length,), rng).tolist())
        examples[index] = example.SerializeToString(deterministic=True)
    return examples
