"""Evaluates elementwise formulas on sample values, to tell what they compute however they are arranged."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from metatf.meta.terms import constant_value
from metatf.ops import traits
from metatf.ops.families import Elementwise, Family, Reshape, Transpose, decode
from metatf.patterns.recognition.nodes import REACH, ValueNode, nearby

erfc = np.vectorize(math.erfc, otypes=[float])

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "AddN": lambda *terms: np.asarray(sum(terms)),
    "AddV2": np.add,
    "BiasAdd": np.add,
    "Cast": np.asarray,
    "Div": np.divide,
    "Erf": lambda x: 1 - erfc(x),
    "Erfc": erfc,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "RealDiv": np.divide,
    "Reciprocal": np.reciprocal,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Select": np.where,
    "SelectV2": np.where,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sqrt": np.sqrt,
    "Square": np.square,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}
ARITHMETIC = frozenset(
    ["Add", "AddN", "AddV2", "BiasAdd", "Div", "Mul", "Neg", "Pow", "RealDiv", "Reciprocal", "Square", "Sub"]
)
COMPARISONS = Elementwise.where(compares=True)
STEPS = COMPARISONS | {"Floor"}
"""The ops that make a formula discontinuous."""
_REARRANGING = Reshape.types | Transpose.types | {"BroadcastTo"}
_STORED = traits.VARIABLES | {"Const", "Fill", "ReadVariableOp"}
_COPY_DEPTH = 4
ROUNDED_CONSTANTS = 2e-5
"""The tolerance for a constant such as `sqrt(2)`, which people write to five or six digits."""
EXACT_CONSTANTS = 1e-6
"""The tolerance where a formula has no such constant."""


def is_elementwise(node: ValueNode) -> bool:
    """Whether a node is one of the elementwise ops that `evaluate` knows."""
    if node.type in ("Cast", "Div"):  # with an integer result, these round
        return bool(node.tensor.dtype.is_floating)
    return node.type in _FUNCTIONS and not decode(node.type, node.attr).channels_first


def is_arithmetic(node: ValueNode) -> bool:
    return node.type in ARITHMETIC


def evaluate(root: ValueNode, given: Mapping[ValueNode, ArrayLike]) -> np.ndarray | None:
    """The value of `root`, if it is an elementwise function of the `given` nodes and of numbers alone."""
    values = {node: np.asarray(value, float) for node, value in given.items()}
    pending = [root]
    while pending:
        node = pending[-1]
        if node in values:
            pending.pop()
        elif (number := _uniform_value(node)) is not None:
            values[node] = np.asarray(number)
        elif not is_elementwise(node) or len(values) + len(pending) > REACH:
            return None
        elif missing := [each for each in node.inputs if each not in values]:
            pending += missing
        else:
            with np.errstate(all="ignore"):
                values[node] = np.asarray(_FUNCTIONS[node.type](*map(values.get, node.inputs)), float)
    return values[root]


def _uniform_value(node: ValueNode) -> float | None:
    """The one value that all elements of a constant have."""
    if (fill := Family.of(node.type).fills_with) is not None:
        return float(fill)
    value = constant_value(node.inputs[1].tensor if node.type == "Fill" else node.tensor)
    if value is None or value.size == 0 or value.dtype.kind in "cOSU":
        return None
    return float(value.flat[0]) if (value == value.flat[0]).all() else None


def number(node: ValueNode) -> float | None:
    """The value of a formula of numbers, such as `sqrt(2 / pi)`."""
    value = evaluate(node, {})
    return None if value is None else float(value)


def computes(
    root: ValueNode,
    given: Mapping[ValueNode, ArrayLike],
    expected: np.ndarray,
    tolerance: float,
    compared: Collection[ValueNode] = (),
) -> bool:
    """Whether `root` gives `expected`, to within the rounding of its constants.

    A comparison may depend only on the `compared` operands: other samples could all lie on one side of it.
    """
    value = evaluate(root, given)
    in_half_precision = {tf.float16: 2e-3, tf.bfloat16: 1e-2} if tolerance == ROUNDED_CONSTANTS else {}
    rounding = in_half_precision.get(root.tensor.dtype, tolerance)
    # An expected 0 must be exact: rounding keeps it, and a stray epsilon shows only there.
    slack = np.where(expected == 0, 1e-50, rounding) + rounding * np.abs(expected)
    if value is None or not (np.abs(value - expected) <= slack).all():
        return False
    deciding = {node: sample for node, sample in given.items() if node in compared}
    return all(evaluate(node, deciding) is not None for node in formula_of(root, given) if node.type in STEPS)


def formula_of(root: ValueNode, operands: Mapping[ValueNode, ArrayLike]) -> list[ValueNode]:
    """The elementwise nodes between some operands and `root`."""

    def is_inside(node: ValueNode) -> bool:
        return node not in operands and is_elementwise(node)

    return list(filter(is_inside, nearby(root, is_inside)))


def reaches(start: ValueNode, goal: ValueNode) -> bool:
    """Whether the values of `goal`, and not only its shape, go into those of `start` a few ops on."""
    return any(_is_copy(node, goal, _COPY_DEPTH) for node in nearby(start, reads_values))


def _is_copy(a: ValueNode, b: ValueNode, depth: int) -> bool:
    """Whether two nodes are one, or two copies of one short formula of the same nodes."""
    if a == b:
        return True
    if not depth or a.type != b.type or len(a.inputs) != len(b.inputs) or a.type in traits.INPUTS:
        return False
    if not a.tensor.op.op_def.schema.pure or a.tensor.value_index != b.tensor.value_index:
        return False
    pairs = zip(a.inputs, b.inputs, strict=True)
    return a.attr.essential() == b.attr.essential() and all(_is_copy(*pair, depth - 1) for pair in pairs)


def reads_values(node: ValueNode) -> bool:
    return not Family.of(node.type).reads_only_shapes


def is_weight(node: ValueNode) -> bool:
    """Whether a node is a constant or a variable, or is computed from those alone, as `1 + gamma` is."""
    pending = [node]
    for each in pending:
        if each.type in _REARRANGING:
            pending.append(each.inputs[0])
        elif is_elementwise(each) and len(pending) < REACH:
            pending += each.inputs
        elif each.type not in _STORED:
            return False
    return True
