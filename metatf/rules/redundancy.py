"""Work that need not be done at run time, or not twice: constants and common subexpressions."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from metatf.errors import MetaReificationError
from metatf.meta import mt, var
from metatf.rewriting import Match, Rule
from metatf.rules.guards import FLOATS, INTEGERS, Tensor, cautious, is_ordinary

FOLDED_ELEMENTS = 2**16
"""The most elements that an op may read from one input, or give, and still be folded into a constant."""

_FOLDABLE = frozenset(
    """Abs Acos Acosh Add AddN AddV2 All Any ArgMax ArgMin Asin Asinh Atan Atan2 Atanh
    BatchMatMul BatchMatMulV2 BiasAdd BitwiseAnd BitwiseOr BitwiseXor BroadcastArgs
    BroadcastTo Cast Ceil Complex ComplexAbs ConcatV2 Conj Cos Cosh Cumprod Cumsum Digamma
    Div DivNoNan Elu Equal Erf Erfc Exp ExpandDims Expm1 Fill Floor FloorDiv FloorMod
    GatherV2 Greater GreaterEqual Imag Inv Invert InvertPermutation IsFinite IsInf IsNan
    Less LessEqual Lgamma Log Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr MatMul Max
    Maximum Mean Min Minimum Mod Mul MulNoNan Neg NotEqual OneHot OnesLike Pack Pad PadV2
    Pow Prod Range Rank Real RealDiv Reciprocal Relu Relu6 Reshape ReverseV2 Rint Round
    Rsqrt Select SelectV2 Shape Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Sqrt
    Square SquaredDifference Squeeze StopGradient StridedSlice Sub Sum Tan Tanh Tile
    Transpose TruncateDiv TruncateMod Xdivy Xlog1py Xlogy ZerosLike""".split()  # noqa: SIM905
)
"""Ops whose cost follows from their shapes. Reading a graph must not run whatever kernel it names."""

_NUMBERS = FLOATS | INTEGERS | {tf.bool, tf.complex64, tf.complex128}


def is_small(tensor: Tensor) -> bool:
    dims = tensor.shape.dims
    if tensor.dtype not in _NUMBERS or dims is None or None in dims:
        return False
    # An empty tensor's other sizes count too: a kernel may loop over them.
    return math.prod(size or 1 for size in dims) <= FOLDED_ELEMENTS


def has_constant_inputs(m: Match) -> bool:
    op = m.root.op if isinstance(m.root, Tensor) else None
    if op is None or op.type not in _FOLDABLE:
        return False
    return all(tensor.op.type == "Const" for tensor in op.flat) and all(map(is_small, op.flat))


def folded(m: Match) -> Any:
    """The op's value, from a copy that has no name, device, control input or recorded shape."""
    op = m.root.op
    attrs = {key: op.node_def.attr[key] for key in op.node_def.attr if not key.startswith("_")}
    values = tf.nest.map_structure(lambda tensor: mt(tensor.op.node_def.attr["value"]), op.inputs)
    copy = getattr(mt, op.type)(*values, attrs=attrs)
    if not is_small(copy):
        return None
    try:
        return mt(copy.evaluate())
    except MetaReificationError:
        return None  # the error is for whoever runs the graph, if this branch is ever taken


fold_constants = Rule(var(), folded, when=has_constant_inputs, name="fold_constants")
"""`f(constants)` → its value. Other rules can then read the value."""


def earlier_twin(m: Match) -> Any:
    # An `Identity` that is still there holds a name or a place, and merging it would only make another.
    if not isinstance(m.root, Tensor) or m.root.op.type == "Identity":
        return None
    # A bare GraphDef does not say which string constant its saver feeds a file name into.
    if m.root.op.type == "Const" and m.root.dtype == tf.string:
        return None
    twin = m.twin()
    return twin if twin is not None and is_ordinary(m.root.op) else None


common_subexpression = Rule(var(), earlier_twin, name="common_subexpression", same_gradient=True)
"""`f(x)`, `f(x)` → one `f(x)`. A pure op gives the same value each time."""

FOLDING = cautious(fold_constants)
RULES = [*FOLDING, common_subexpression]
