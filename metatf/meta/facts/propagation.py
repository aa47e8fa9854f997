"""Which outputs of an op are constant, or repeat one scalar, given what is known of its inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from metatf.meta.facts.constants import COMPUTABLE, Constant
from metatf.meta.facts.record import Facts
from metatf.meta.terms.attrs import Attrs
from metatf.ops import traits

_NUMBERS = frozenset(
    tf.as_dtype(name)
    for name in """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
    complex64 complex128""".split()  # noqa: SIM905
)
_REARRANGING = frozenset(
    "BroadcastTo ExpandDims Reshape ReverseV2 Slice Squeeze StridedSlice Tile Transpose".split()  # noqa: SIM905
)
_ELEMENTWISE = (traits.SHAPE_PRESERVING | traits.BROADCASTING) & COMPUTABLE
_FILLED_WITH = {"ZerosLike": 0, "OnesLike": 1}


def with_constants(attr: Attrs, inputs: Sequence[Facts], outputs: list[Facts]) -> tuple[Facts, ...]:
    """`outputs`, which are new, with their values where those follow."""
    op_type = attr.op_def.name
    if op_type not in COMPUTABLE:
        return tuple(outputs)
    may_be_known = inputs[0].constant or inputs[0].repeats or op_type in _FILLED_WITH or op_type == "Fill"
    if may_be_known and all(facts.dtype in _NUMBERS for facts in (*inputs, *outputs)):
        _add_constants(attr, inputs, outputs)
    return tuple(outputs)


def _add_constants(attr: Attrs, inputs: Sequence[Facts], outputs: list[Facts]) -> None:
    op_type = attr.op_def.name
    operands = [facts.constant for facts in inputs if facts.constant is not None]
    for index, facts in enumerate(outputs):
        dims = facts.fixed_sizes
        if op_type in _FILLED_WITH and facts.dtype is not None:
            scalar = np.array(_FILLED_WITH[op_type], facts.dtype.as_numpy_dtype)
            facts.repeats = Constant.of(scalar)
            facts.constant = None if dims is None else Constant.of(np.broadcast_to(scalar, dims))
            continue
        facts.repeats = _repeated(attr, inputs, facts)
        if facts.constant is None and dims is not None and len(operands) == len(inputs):
            cost = max(_steps(dims), *[max(each.cost, _steps(each.dims)) for each in operands])
            facts.constant = Constant(attr, operands, index, dims, cost)


def _steps(dims: tuple[int, ...]) -> int:
    """How many elements a tensor has. An empty one's other sizes count too: a kernel may loop over them."""
    return math.prod(dims) or math.prod(size or 1 for size in dims)


def _repeated(attr: Attrs, inputs: Sequence[Facts], output: Facts) -> Constant | None:
    op_type = attr.op_def.name
    if op_type == "Fill":
        return _scalar(inputs[1])
    if op_type in _REARRANGING:
        return _scalar(inputs[0])
    if op_type not in _ELEMENTWISE or output.shape == ():
        return None
    scalars = [scalar for scalar in map(_scalar, inputs) if scalar is not None]
    if len(scalars) < len(inputs):
        return None
    return Constant(attr, scalars, cost=max(scalar.cost for scalar in scalars))


def _scalar(facts: Facts) -> Constant | None:
    return facts.repeats or (facts.constant if facts.shape == () else None)
