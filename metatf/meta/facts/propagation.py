"""Which outputs of an op are constant, or repeat one scalar, given what is known of its inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from metatf.meta.convert import eager
from metatf.meta.terms.attrs import Attrs
from metatf.ops.constants import Constant
from metatf.ops.facts import Facts
from metatf.ops.families import Elementwise, Family, Reshape

_NUMBERS = frozenset(
    tf.as_dtype(name)
    for name in """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
    complex64 complex128""".split()  # noqa: SIM905
)
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add, "AddV2": np.add, "Sub": np.subtract, "Mul": np.multiply, "RealDiv": np.divide,
    "Neg": np.negative,
}  # fmt: skip
"""In float32 and float64 these are rounded exactly, so NumPy gives the bits that TensorFlow does."""


def with_constants(family: Family, attr: Attrs, outputs: Sequence[Facts]) -> tuple[Facts, ...]:
    """The op's `outputs`, which are new, with their values where those follow."""
    if family.is_computable:
        first = family.inputs[family.data.start or 0]
        may_be_known = first.constant or first.repeats or family.fills_with is not None
        if may_be_known and all(facts.dtype in _NUMBERS for facts in (*family.inputs, *outputs)):
            _add_constants(family, attr, outputs)
    return outputs if isinstance(outputs, tuple) else tuple(outputs)


def _add_constants(family: Family, attr: Attrs, outputs: Sequence[Facts]) -> None:
    operands = [facts.constant for facts in family.inputs if facts.constant is not None]
    for index, facts in enumerate(outputs):
        dims = facts.fixed_sizes
        if family.fills_with is not None and facts.dtype is not None:
            scalar = np.array(family.fills_with, facts.dtype.as_numpy_dtype)
            facts.repeats = Constant.of(scalar)
            facts.constant = None if dims is None else Constant.of(np.broadcast_to(scalar, dims))
            continue
        facts.repeats = _repeated(family, attr, facts)
        if facts.constant is None and dims is not None and len(operands) == len(family.inputs):
            cost = max(_steps(dims), *[max(each.cost, _steps(each.dims)) for each in operands])
            facts.constant = Constant(functools.partial(_computed, attr, index, dims), operands, dims, cost)


def _steps(dims: tuple[int, ...]) -> int:
    """How many elements a tensor has. An empty one's other sizes count too: a kernel may loop over them."""
    return math.prod(dims) or math.prod(size or 1 for size in dims)


def _repeated(family: Family, attr: Attrs, output: Facts) -> Constant | None:
    """The scalar that each element of `output` is, if that follows from the operands."""
    if family.keeps_fill:
        return _scalar(family.inputs[family.data_inputs[0]])
    if not (isinstance(family, Elementwise) and family.is_elementwise) or output.shape == ():
        return None
    scalars = [scalar for scalar in map(_scalar, family.inputs) if scalar is not None]
    if len(scalars) < len(family.inputs):
        return None
    return Constant(functools.partial(_computed, attr, 0, ()), scalars, cost=max(it.cost for it in scalars))


def _scalar(facts: Facts) -> Constant | None:
    return facts.repeats or (facts.constant if facts.shape == () else None)


def _computed(attr: Attrs, index: int, dims: tuple[int, ...], *inputs: np.ndarray) -> np.ndarray | None:
    """One output of the op that has these attrs; `None` if TensorFlow fails to compute it."""
    result = _with_numpy(attr.op_def.name, inputs, dims)
    if result is None:
        try:
            result = eager.compute(attr, inputs)[index]
        except (tf.errors.OpError, ValueError, TypeError):
            return None
    result.flags.writeable = False
    return result


def _with_numpy(op_type: str, inputs: Sequence[np.ndarray], dims: tuple[int, ...]) -> np.ndarray | None:
    """The result of the commonest ops, where a call of TensorFlow would take many times as long."""
    first = inputs[0]
    if op_type in Reshape.types:
        return first.reshape(dims)
    if op_type == "Fill" and inputs[1].ndim == 0:
        return np.broadcast_to(inputs[1], dims)
    if op_type in _ARITHMETIC and first.dtype in (np.float32, np.float64):
        try:
            with np.errstate(all="raise"):  # TensorFlow flushes what underflows to zero
                return np.asarray(_ARITHMETIC[op_type](*inputs))
        except FloatingPointError:
            return None
    return None
