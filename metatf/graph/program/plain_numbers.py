"""Finds the plain numbers in a graph's arithmetic, and tells which are parts of a layer's formula.

Any other number may have been computed from a fixed size, by the Python code that was traced.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from metatf.graph.program.body import Body
from metatf.graph.program.dataflow import Consumers, consumers_in, downstream, nearby, producers
from metatf.graph.program.tensors import is_inexact, is_numeric
from metatf.meta.facts import dims_of, fill_of
from metatf.meta.terms import Op, Tensor, postorder
from metatf.ops import traits
from metatf.ops.families import (
    SUMS,
    BatchNorm,
    Contraction,
    Convolution,
    Elementwise,
    Gather,
    ShapeReader,
    TransposedConvolution,
)

_ADD, _SUB = frozenset(["Add", "AddV2"]), frozenset(["Sub"])
_SCALE = frozenset(["Div", "DivNoNan", "Mul", "RealDiv"])
_SHIFT = _ADD | {"BiasAdd"}
_BOUND = Elementwise.where(clips=True)
_MOVES = frozenset(["BiasAdd", "ExpandDims", "Identity", "Reshape", "Transpose"])
_TAKE_FILLS = Elementwise.types | {"BiasAdd", "ConcatV2"}
_TAKE_NO_SCALARS = Convolution.types | BatchNorm.types
_GATES = frozenset(["Cast", "Sigmoid"])

_CONVOLUTIONS = Convolution.where(is_depthwise=False) | TransposedConvolution.types
_WEIGHTED = Contraction.types | Gather.types | {"ResourceGather"}
"""Products and embeddings, which networks scale by the root of a width."""

_Formula = Sequence[tuple[Collection[str], float]]
"""The type of op and the number of each step. A scale may be written as its reciprocal."""

_HARD_SIGMOID: _Formula = [(_SHIFT, 3), (_SCALE, 6)]
_OLD_HARD_SIGMOID: _Formula = [(_SCALE, 0.2), (_ADD, 0.5), (_BOUND, 1)]
_GELU: _Formula = [(_SCALE, math.sqrt(2)), (_ADD, 1), (_SCALE, 2)]
_SWISH: _Formula = [(["Mul"], 1), (["Mul"], 1.702)]
_CUBIC = 0.044715
_TANH_GELU: _Formula = [
    *[(["Pow"], 3), (_SCALE, _CUBIC), (_SCALE, math.sqrt(2 / math.pi))],
    *[(_ADD, 1), (_SCALE, 2)],
]
_PIXEL_RANGES = (255, 127.5)
_FORMULA_STEPS = 6

_LARGEST_EPSILON = 1.01e-3
_LEAST_MASK = 9984
"""A mask adds -10,000 or less, as bfloat16 rounds it."""
RESIDUAL_SCALES = (0.1, 0.17, 0.2)
"""The factors by which Inception-ResNet scales its residual branches."""


class PlainNumber(NamedTuple):
    """A constant that an op computes with, and that is no part of a known formula."""

    op: Op
    value: float
    """Its magnitude."""
    dtype: tf.DType
    is_usual: bool
    """Whether layers commonly have such a number there: an epsilon, a 1, a mask's value, a width's root."""


def plain_numbers(body: Body) -> list[PlainNumber]:
    """The numbers of a body, but for those of activations, norms, dropout and the scaling of pixels."""
    if body.types.isdisjoint({"Const", *ShapeReader.types}):
        return []
    ops, readers, data = body.ops, consumers_in(body.ops), data_ops(body.ops)
    constant, static = _computed_from(body, {"Const"}), _computed_from(body, {"Const", *ShapeReader.types})
    ends = [op for op in ops if id(op) in data or (op.type == "Identity" and not readers(op))]
    used = set(map(id, postorder(ends)))  # leaves out the ops that only initialize a variable

    def neighbours(op: Op) -> list[Op]:
        near = (*producers(op), *readers(op))
        return [each for each in near if id(each) not in constant and each.type in _TAKE_FILLS]

    found: dict[int, list[PlainNumber]] = {}
    for op in ops:
        if id(op) not in used or not op.flat or op.type in _TAKE_NO_SCALARS:
            continue
        is_a_step = id(op) in constant and readers(op)  # it computes a number that its readers report
        if op.type == "Identity" and is_a_step:
            continue
        if op.type == "IdentityN" and op.node_def.attr.custom_gradient:
            continue
        takes_integers = op.type in Elementwise.types and (id(op) in data or not readers(op))
        operands = [t for t in op.flat if id(t.op) in static and (takes_integers or is_inexact(t))]
        numbers = [
            PlainNumber(op, value, tensor.dtype, _is_usual(op, tensor, value, readers(op)))
            for tensor in operands
            if (value := _number_in(op, tensor)) is not None
        ]
        if numbers and not (is_a_step and fill_of(op.output(0)) is not None):
            found[id(op)] = numbers
    for op in body.of_type(_TAKE_FILLS - {"Identity"}):
        if formula := _formula_at(op, found.get(id(op), ()), readers):
            _claim(formula, nearby([op], neighbours, _FORMULA_STEPS), found)
    return [number for numbers in found.values() for number in numbers]


def _computed_from(body: Body, types: Iterable[str]) -> set[int]:
    """The identities of the ops of these types, and of the pure ops that are computed from those alone."""
    found = set(map(id, body.of_type(types)))
    for op in body.ops:
        if op.flat and op.op_def.schema.pure and found.issuperset(map(id, producers(op))):
            found.add(id(op))
    return found


def data_ops(ops: Sequence[Op]) -> set[int]:
    """The identities of the ops that depend on the values that callers pass, and not just on their shapes."""
    return downstream(ops, filter(is_input, ops), lambda op: op.type not in ShapeReader.types)


def is_input(op: Op) -> bool:
    return op.type in traits.INPUTS and op.dtypes != (tf.resource,)


def is_among(number: float | None, dtype: tf.DType, values: Iterable[float]) -> bool:
    """Whether a number is one of `values` or its reciprocal, as `dtype` rounds them."""
    if not number:
        return False
    tolerance = {tf.float16: 2**-10, tf.bfloat16: 2**-8}.get(dtype, 1e-6)
    return any(
        math.isclose(each, value, rel_tol=tolerance) for value in values for each in (number, 1 / number)
    )


def magnitude_of(tensor: Tensor) -> float | None:
    """The absolute value of a numeric constant that has one finite value throughout."""
    value = fill_of(tensor) if is_numeric(tensor) else None
    return None if value is None or not math.isfinite(abs(value)) else float(abs(value))


def _scalar(tensor: Tensor) -> float | None:
    return magnitude_of(tensor) if dims_of(tensor) == () else None


def _number_in(op: Op, operand: Tensor) -> float | None:
    """The magnitude of a scalar operand, or of a tensor of one value that cannot be a layer's weights.

    Weights have one value if the layer has one unit, or if they are untrained zeros or ones.
    """
    dims = dims_of(operand)
    if dims != () and (op.type not in _TAKE_FILLS or (dims_of(op.output(0)) or (1,))[-1] == 1):
        return None
    value, is_single = magnitude_of(operand), dims is not None and set(dims) <= {1}
    if value == 0:
        is_an_offset = op.type in _ADD and _comes_from(op, lambda each: each.type in _SCALE, ())
        return 0 if is_single and op.type in _ADD | _SUB | _SCALE and not is_an_offset else None
    is_untrained = value is not None and min(value, abs(value - 1)) <= _LARGEST_EPSILON
    return None if is_untrained and not is_single else value


def _formula_at(op: Op, numbers: Sequence[PlainNumber], readers: Consumers) -> _Formula:
    """The steps of the known formula that `op` is the characteristic op of, if there is one."""

    def has(types: Collection[str], *values: float) -> bool:
        return op.type in types and any(is_among(each.value, each.dtype, values) for each in numbers)

    if op.type in ("Erf", "Erfc"):
        return _GELU
    if op.type == "Relu6" and (shift := op.flat[0].op).type in _SHIFT:
        later = [each for reader in readers(op) for each in (reader, *readers(reader))]
        is_a_gate = any(each.type == "Mul" and {*map(magnitude_of, each.flat)} == {None} for each in later)
        # The 3 of a gate may have been folded into a bias.
        return _HARD_SIGMOID if is_a_gate or 3 in map(magnitude_of, shift.flat) else ()
    if op.type in _ADD | _BOUND and any(each.type in ("Rsqrt", "Sqrt") for each in readers(op)):
        return [([op.type], each.value) for each in numbers if each.value <= _LARGEST_EPSILON]
    if op.type == "Mul" and any(_is_the_gate_of(*pair) for pair in (op.flat, op.flat[::-1])):
        return _SWISH
    if op.type == "RealDiv" and op.flat[1].op.type == "Maximum" and op.flat[1].op.flat[0].op.type == "Sqrt":
        # Keras's `Normalization`
        means = filter(None, map(magnitude_of, op.flat[0].op.flat)) if op.flat[0].op.type == "Sub" else ()
        return [*((_SCALE, each.value) for each in numbers), *((_SUB, mean) for mean in means)]
    if has(_SCALE, _CUBIC):
        return _TANH_GELU
    if has(_SCALE, *_PIXEL_RANGES):
        return [(_SCALE, numbers[0].value), (_ADD | _SUB, 1)]
    if has(_SCALE, 128) and _takes_an_input(op):
        return [(_ADD | _SUB, 1)]
    if has(_BOUND, 1) and _comes_from(op, lambda each: each.type in _ADD and 0.5 in map(_scalar, each.flat)):
        return _OLD_HARD_SIGMOID
    if op.type in ("GreaterEqual", "Less") and numbers and _comes_from(op, _is_a_draw, Elementwise.types):
        return [([op.type], numbers[0].value), (_SCALE, 1 - numbers[0].value), (_SCALE, numbers[0].value)]
    if has(_SUB, 1) and _scalar(op.flat[0]) == 1 and _comes_from(op, lambda each: each.type in _GATES):
        return [(_SUB, 1)]
    return ()


def _is_the_gate_of(gate: Tensor, value: Tensor) -> bool:
    """Whether `gate` is `sigmoid(beta * value)`."""
    scaled = gate.op.flat[0].op if gate.op.type == "Sigmoid" else None
    return scaled is not None and scaled.type == "Mul" and any(each.op is value.op for each in scaled.flat)


def _takes_an_input(op: Op) -> bool:
    return _comes_from(op, is_input, {"Cast", "Identity", *_SUB})


def _is_a_draw(op: Op) -> bool:
    return "RandomUniform" in op.type


def _comes_from(op: Op, is_source: Callable[[Op], bool], through: Collection[str] = _MOVES | _BOUND) -> bool:
    return any(map(is_source, _sources(op, through)))


def _sources(op: Op, through: Collection[str]) -> list[Op]:
    """The ops that make the operands of `op`, and those a few steps further back, `through` some types."""
    return nearby(producers(op), lambda it: producers(it) if it.type in through else (), _FORMULA_STEPS - 1)


def _claim(formula: _Formula, near: Sequence[Op], found: dict[int, list[PlainNumber]]) -> None:
    """Remove from `found` one number for each step of a formula, so that a second one like it stays."""
    for types, value in formula:
        for numbers in (found.get(id(op), []) for op in near if op.type in types):
            if taken := [at for at, each in enumerate(numbers) if is_among(each.value, each.dtype, [value])]:
                del numbers[taken[0]]
                break


def _is_usual(op: Op, operand: Tensor, value: float, readers: Sequence[Op]) -> bool:
    """Whether ordinary layers have such a number as this operand of `op`. `readers` are its consumers."""
    others = [tensor for tensor in op.flat if tensor is not operand]
    if value in (0, 1) or (value >= _LEAST_MASK and _is_round(value, operand.dtype)):
        return True
    if op.type == "Pow":
        return operand is op.flat[1] and value in (0.5, 2)
    if op.type in _ADD | _BOUND and min(value, abs(1 - value)) <= _LARGEST_EPSILON:
        return True
    if op.type in _BOUND:
        return value in (6, *_PIXEL_RANGES)
    if op.type in _ADD | _SUB:
        return is_among(value, operand.dtype, [127.5, 128] if _takes_an_input(op) else [127.5])
    if op.type not in _SCALE or not is_inexact(operand):
        return False
    usual: list[float] = [*map(_terms_in, others)]
    if _takes_an_input(op):
        usual += [128, 256]
    is_added = op.type == "Mul" and value < 1 and any(each.type in _ADD for each in readers)
    if is_added and _comes_from(op, lambda each: each.type in _CONVOLUTIONS, _MOVES | _ADD):
        usual += RESIDUAL_SCALES
    for source in _sources(op, _MOVES | _ADD):
        if source.type == "Sum":
            usual += _widths(source.flat[:1])
        elif source.type in _WEIGHTED:
            usual += map(math.sqrt, _widths([*others, *source.flat]))
    return is_among(value, operand.dtype, usual)


def _widths(tensors: Iterable[Tensor]) -> list[int]:
    return [size for tensor in tensors for size in (dims_of(tensor) or ())[1:][-1:] if size]


def _is_round(value: float, dtype: tf.DType) -> bool:
    """Whether a number is a power of ten, or near the largest of its type."""
    is_largest = not dtype.is_complex and value > float(dtype.max) / 4
    return is_largest or value > 1e30 or is_among(value, dtype, [10.0 ** round(math.log10(value))])


def _terms_in(total: Tensor) -> int:
    """How many tensors of one shape `total` adds up. An average divides by that."""
    count = 1
    while total.op.type in SUMS and all(dims_of(each) == dims_of(total) for each in total.op.flat):
        count, total = count + len(total.op.flat) - 1, total.op.flat[0]
    return count
