"""Values that are the same on every run. Each is computed when it is first read, and not before."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from metatf.meta.convert import eager
from metatf.meta.terms.attrs import Attrs
from metatf.ops import values

SMALL = 2**16
"""The most elements that a step of a computed value may read or give, unless the caller allows more."""

COMPUTABLE = frozenset(
    """Abs Acos Acosh Add AddN AddV2 All Any ArgMax ArgMin Asin Asinh Atan Atan2 Atanh BatchMatMul
    BatchMatMulV2 BiasAdd BitwiseAnd BitwiseOr BitwiseXor BroadcastArgs BroadcastTo Cast Ceil ClipByValue
    Complex ComplexAbs ConcatV2 Conj Cos Cosh Cumprod Cumsum Digamma Div DivNoNan Elu Equal Erf Erfc Exp
    ExpandDims Expm1 Fill Floor FloorDiv FloorMod GatherV2 Greater GreaterEqual Imag Inv Invert
    InvertPermutation IsFinite IsInf IsNan Less LessEqual Lgamma Log Log1p LogSoftmax LogicalAnd LogicalNot
    LogicalOr MatMul MatrixBandPart Max Maximum Mean Min Minimum Mod Mul MulNoNan Neg NotEqual OneHot OnesLike
    Pack Pad PadV2 Pow Prod Range Real RealDiv Reciprocal Relu Relu6 Reshape ReverseV2 Rint Round Rsqrt Select
    SelectV2 Sigmoid Sign Sin Sinh Slice Softmax Softplus Split SplitV Sqrt Square SquaredDifference Squeeze
    StridedSlice Sub Sum Tan Tanh Tile Transpose TruncateDiv TruncateMod Unpack Xdivy Xlog1py Xlogy
    ZerosLike""".split()  # noqa: SIM905
)
"""Ops whose cost follows from their shapes. Reading a graph must not run whatever kernel it names."""

_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add, "AddV2": np.add, "Sub": np.subtract, "Mul": np.multiply, "RealDiv": np.divide,
    "Neg": np.negative,
}  # fmt: skip
"""In float32 and float64 these are rounded exactly, so NumPy gives the bits that TensorFlow does."""


class Constant:
    """A stored array, or an output of an op over other constants."""

    __slots__ = ("attr", "inputs", "index", "dims", "cost", "_value")

    def __init__(
        self,
        attr: Attrs | None,
        inputs: Sequence[Constant] = (),
        index: int = 0,
        dims: tuple[int, ...] = (),
        cost: int = 0,
    ) -> None:
        self.attr = attr
        self.inputs = inputs
        self.index = index
        self.dims = dims
        self.cost = cost
        """The most elements that any step of computing it reads or gives."""
        self._value: np.ndarray | None = None

    @classmethod
    def of(cls, array: np.ndarray) -> Constant:
        constant = cls(None, dims=array.shape)
        array.flags.writeable = False
        constant._value = array
        return constant

    def value(self) -> np.ndarray | None:
        """The read-only array; `None` if TensorFlow fails to compute it, as for an index out of range."""
        if self._value is not None:
            return self._value
        results: dict[Constant, np.ndarray] = {}
        pending = [self]
        while pending:
            constant = pending.pop()
            if constant._value is not None:
                results[constant] = constant._value
            if constant in results:
                continue
            missing = [each for each in constant.inputs if each not in results]
            if missing:
                pending += [constant, *missing]
                continue
            result = constant._computed([results[each] for each in constant.inputs])
            if result is None:
                return None
            results[constant] = result
            # Keeping each large step would keep several copies of a weight.
            if result.size <= SMALL or not constant.inputs:
                constant._value = result
        return results[self]

    def _computed(self, inputs: list[np.ndarray]) -> np.ndarray | None:
        assert self.attr is not None
        if not inputs:
            return self.attr["value"]
        result = _with_numpy(self.attr.op_def.name, inputs, self.dims)
        if result is None:
            try:
                result = eager.compute(self.attr, inputs)[self.index]
            except (tf.errors.OpError, ValueError, TypeError):
                return None
        result.flags.writeable = False
        return result


def _with_numpy(op_type: str, inputs: list[np.ndarray], dims: tuple[int, ...]) -> np.ndarray | None:
    """The result of the commonest ops, where a call of TensorFlow would take many times as long."""
    first = inputs[0]
    if op_type in ("Reshape", "ExpandDims", "Squeeze"):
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


def sole_element(array: np.ndarray) -> np.ndarray | None:
    """The scalar that every element of `array` is, to the bit, if there is one."""
    flat = values.compact(array).ravel()
    # The last element settles it for a weight, without a pass over it.
    if not flat.size or not values.same(flat[:1], flat[-1:]):
        return None
    return flat[:1].reshape(()) if values.same(flat, np.broadcast_to(flat[:1], flat.shape)) else None
