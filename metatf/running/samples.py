"""Seeded values for inputs of which only a dtype and part of a shape are known."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from metatf.errors import TargetError
from metatf.meta.terms.core import Op
from metatf.meta.terms.dtypes import constant_value
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits
from metatf.ops.schema import Argument

Shape = tuple[int, ...]
Shapes = dict[str, Shape]
Features = Mapping[bytes, tuple[tf.DType, int]]

STYLES = ("unit", "signed", "wide")
"""`unit` is valid almost anywhere: a probability, the index 0 or 1. The others have both signs."""

_SIZES = (2, 32, 1, 3, 224)
_RANKS = (2, 0, 1, 4, 3)
_WORDS = np.array([b"1", b"2", b"a", b"metatf"], object)


def sample(
    dtype: tf.DType, shape: tuple[int, ...], rng: np.random.Generator, style: str = "unit"
) -> np.ndarray:
    """Random values in one of the `STYLES`."""
    values: Any
    if dtype == tf.string:
        values = _WORDS[rng.integers(0, 2 if style == "unit" else len(_WORDS), shape)]
    elif dtype.is_bool:
        values = rng.random(shape) < 0.5
    elif dtype.is_integer or dtype.is_quantized:
        low, high = {"unit": (0, 2), "signed": (1, 10), "wide": (-100, 100)}[style]
        values = rng.integers(max(low, dtype.min), high, shape)
    elif dtype.is_complex:
        values = sample(tf.float64, shape, rng, style) + 1j * sample(tf.float64, shape, rng, style)
    elif not dtype.is_floating:
        raise TargetError(f"Cannot generate a value of dtype {dtype.name}. Pass the inputs.")
    elif style == "unit":
        values = rng.uniform(0.05, 0.95, shape)
    else:
        values = rng.normal(0, 1 if style == "signed" else 4, shape)
    return np.asarray(values, object if dtype == tf.string else None).astype(dtype.as_numpy_dtype)


def candidate_shapes(specs: Mapping[str, tf.TensorSpec], widths: Iterable[int] = ()) -> Iterator[Shapes]:
    """Full shapes that fit `specs`, the likeliest first. `widths` are sizes that the graph suggests."""
    seen: list[Shapes] = []
    unranked = [name for name, spec in specs.items() if spec.shape.rank is None]
    # Of several inputs of unknown rank, one is often the data, and the others scalars such as a rate.
    choices = [unranked, *([name] for name in unranked[:3])]
    for size, rank, ranked in itertools.product((_SIZES[0], *widths, *_SIZES[1:]), _RANKS, choices):
        shapes = {name: _filled(spec.shape, size, rank * (name in ranked)) for name, spec in specs.items()}
        if shapes not in seen and (not seen or all(math.prod(s) <= 2**22 for s in shapes.values())):
            seen.append(shapes)
            yield shapes


def _filled(shape: tf.TensorShape, size: int, rank: int) -> tuple[int, ...]:
    dims = [None] * rank if shape.rank is None else shape.as_list()
    # The first axis is mostly the batch, which any size suits.
    batch = min(size, _SIZES[0]) if len(dims) > 1 else size
    return tuple((size if axis else batch) if dim is None else dim for axis, dim in enumerate(dims))


def suggested_widths(ops: Iterable[Op]) -> list[int]:
    """The sizes that the first few matrix products and reshapes expect, for inputs of unknown width."""
    widths = []
    for op in itertools.islice((op for op in ops if op.type in ("MatMul", "BatchMatMulV2", "Reshape")), 3):
        dims = (op.outputs[0] if op.type == "Reshape" else op.flat[1]).shape.dims or ()
        sizes = dims[1:] if op.type == "Reshape" else dims[-2:-1]
        widths += [math.prod(sizes)] if sizes and all(sizes) else []
    return widths


def parsed_features(ops: Iterable[Op]) -> Features:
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


def sample_examples(
    features: Features, shape: tuple[int, ...], rng: np.random.Generator, style: str
) -> np.ndarray:
    """Serialized `tf.train.Example`s that have all of `features`."""
    lists = {tf.float32: "float_list", tf.int64: "int64_list", tf.string: "bytes_list"}
    examples = np.empty(shape, object)
    for index in np.ndindex(shape):
        example = tf.train.Example()
        for key, (dtype, length) in features.items():
            values = getattr(example.features.feature[key.decode()], lists[dtype]).value
            values.extend(sample(dtype, (length,), rng, style).tolist())
        examples[index] = example.SerializeToString(deterministic=True)
    return examples


def spread(dtype: tf.DType, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Values from the whole range of a real or integer dtype, with as many of each order of magnitude."""
    if dtype.is_integer:
        numpy_dtype = dtype.as_numpy_dtype
        bits = rng.integers(dtype.min, dtype.max, shape, numpy_dtype, endpoint=True)
        return np.asarray(bits >> rng.integers(0, 8 * dtype.size, shape, numpy_dtype))
    largest = math.log2(dtype.max)
    sizes = np.exp2(rng.uniform(2 - largest, largest - 0.1, shape))
    return np.asarray(rng.choice([-1, 1], shape) * sizes).astype(dtype.as_numpy_dtype)


def inputs_that_set_sizes(ops: Sequence[Op], inputs: Iterable[str]) -> set[str]:
    """The inputs whose values may decide how much memory or time an op takes, and so must stay small."""
    if any(op.op_def.schema.may_call or op.type in traits.FLOW for op in ops):
        return set(inputs)
    sizes = [
        entry
        for op in ops
        for arg, entry in zip(op.op_def.schema.inputs, op.inputs, strict=True)
        if not _is_data(arg)
    ]
    sources = postorder(tf.nest.flatten(sizes), lambda op: op.type in ("Shape", "ShapeN", "Size", "Rank"))
    names = {op.name for op in sources if op.type in traits.INPUTS}
    return names if names <= set(inputs) else set(inputs)


def _is_data(arg: Argument) -> bool:
    """Whether an op takes an operand as values to compute with, and not as a shape, a count or an axis."""
    if arg.dtype is not None:
        return not arg.dtype.is_integer
    return arg.name != "shape" and arg.type_attr in ("T", "Ta", "Tb", "Tparams", "SrcT", "TI", "Tin")
