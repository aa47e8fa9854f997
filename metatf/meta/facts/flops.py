"""How many arithmetic operations one op does, from the shapes of its tensors.

A multiply-add counts as 2. Any function of one element counts as 1, and so does a comparison. An op that
only moves, makes or converts data counts as 0.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import log2, prod
from typing import Any

import numpy as np
import opt_einsum

from metatf.meta.facts import dims_of
from metatf.meta.terms.core import Op, Tensor
from metatf.ops import traits

Shape = tuple[int, ...]
_Attrs = Mapping[str, Any]
_Formula = Callable[[_Attrs, "_Shapes", "_Shapes"], float]

_FREE = traits.FLOW | traits.INPUTS | traits.READS | traits.RANDOM
_FREE |= frozenset(
    """Assert Assign AssignVariableOp BatchToSpace BatchToSpaceND Bitcast BroadcastArgs BroadcastGradientArgs
    BroadcastTo Cast CheckNumerics Complex Concat ConcatOffset ConcatV2 Conj ConjugateTranspose Const
    DepthToSpace Diag DiagPart DynamicPartition DynamicStitch Empty EmptyTensorList EnsureShape ExpandDims
    ExtractImagePatches Fill Gather GatherNd GatherV2 GuaranteeConst HashTableV2 Identity IdentityN Imag
    InvertPermutation ListDiff MatrixBandPart MatrixDiag MatrixDiagPart MatrixDiagPartV3 MatrixDiagV3
    MatrixSetDiag MatrixSetDiagV3 MirrorPad NoOp OneHot OnesLike Pack Pad PadV2 PreventGradient Print PrintV2
    Range Rank Real Reshape ResizeNearestNeighbor Reverse ReverseSequence ReverseV2 Roll ScatterNd Select
    SelectV2 Shape ShapeN Size Slice Snapshot SpaceToBatch SpaceToBatchND SpaceToDepth SparseToDense Split
    SplitV Squeeze StatelessRandomGetKeyCounter StatelessRandomNormalV2 StatelessRandomUniformV2 StopGradient
    StridedSlice StridedSliceGrad StringFormat TensorListFromTensor TensorListGetItem TensorListLength
    TensorListPushBack TensorListReserve TensorListSetItem TensorListStack TensorScatterUpdate
    TensorStridedSliceUpdate Tile Transpose Unpack Where ZerosLike""".split()  # noqa: SIM905
)


class _Unknown(Exception):
    """A formula needs a shape that is not known."""


class _Shapes:
    """The shapes of an op's inputs or outputs. A formula fails only for one that it looks at."""

    def __init__(self, shapes: Sequence[Shape | None]) -> None:
        self.shapes = shapes

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int) -> Shape:
        shape = self.shapes[index] if index < len(self.shapes) else None
        if shape is None:
            raise _Unknown
        return shape


def _per_output(count: int) -> _Formula:
    return lambda attr, inputs, outputs: count * prod(outputs[0])


def _per_input(count: int, position: int = 0) -> _Formula:
    return lambda attr, inputs, outputs: count * prod(inputs[position])


def _per_matrix(factor: float) -> _Formula:
    """A factorization, which is cubic in the size of each matrix."""
    return lambda attr, inputs, outputs: factor * prod(inputs[0]) * min(inputs[0][-2:])


def _matrix_product(attr: _Attrs, inputs: _Shapes, outputs: _Shapes) -> int:
    is_transposed = attr.get("transpose_a") or attr.get("adj_x")
    return 2 * prod(outputs[0]) * inputs[0][-2 if is_transposed else -1]


def _einsum(attr: _Attrs, inputs: _Shapes, outputs: _Shapes) -> int:
    """TensorFlow first sums each operand over the indices that only it has, and then multiplies."""
    shapes = [inputs[position] for position in range(len(inputs))]
    blanks = [np.broadcast_to(0, shape) for shape in shapes]
    left, result, _ = opt_einsum.parser.parse_einsum_input((attr["equation"], *blanks))
    operands = left.split(",")
    sizes: dict[str, int] = {}
    for indices, shape in zip(operands, shapes, strict=True):
        for index, size in zip(indices, shape, strict=True):
            sizes[index] = max(size, sizes.get(index, 0))
    summed = set(sizes) - set(result)
    contracted = summed & set(operands[0]) & set(operands[1]) if len(operands) == 2 else set()
    sums = sum(
        prod(sizes[index] for index in set(indices))
        for indices in operands
        if summed.intersection(indices) - contracted
    )
    products = prod(sizes[index] for index in {*result, *contracted}) if len(operands) == 2 else 0
    return sums + products * (2 if contracted else 1)


def _window(attr: _Attrs, inputs: _Shapes, outputs: _Shapes) -> int:
    return prod(outputs[0]) * prod(attr["ksize"])


def _fourier(rank: int) -> _Formula:
    def count(attr: _Attrs, inputs: _Shapes, outputs: _Shapes) -> float:
        shape = max(inputs[0], outputs[0], key=prod)
        return 5 * prod(shape) * log2(max(prod(shape[-rank:]), 1))

    return count


def _solve(attr: _Attrs, inputs: _Shapes, outputs: _Shapes) -> float:
    return inputs[0][-1] * (2 / 3 * prod(inputs[0]) + 2 * prod(outputs[0]))


_GROUPS: dict[str, _Formula] = {
    " ".join(traits.SHAPE_PRESERVING | traits.BROADCASTING): _per_output(1),
    "AssignAdd AssignSub AssignAddVariableOp AssignSubVariableOp": _per_input(1, position=1),
    "BiasAdd BiasAddV1 Cumsum Cumprod Relu6Grad ReluGrad LeftShift RightShift": _per_output(1),
    "ClipByValue Dequantize EluGrad LeakyReluGrad SeluGrad SoftplusGrad SqrtGrad": _per_output(2),
    "RsqrtGrad SigmoidGrad TanhGrad": _per_output(3),
    "Softmax LogSoftmax": _per_output(5),
    "ResizeBilinear": _per_output(9),
    "AddN": lambda attr, inputs, outputs: (len(inputs) - 1) * prod(outputs[0]),
    """All Any ArgMax ArgMin BiasAddGrad Max Mean Min Prod Sum SegmentMax SegmentMean SegmentMin SegmentSum
    TopKV2 UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum""": _per_input(1),
    "EuclideanNorm L2Loss": _per_input(2),
    "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits": _per_input(7),
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": (
        lambda attr, inputs, outputs: (6 if attr.get("is_training") else 2) * prod(inputs[0])
    ),
    "AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolWithArgmax": _window,
    "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 SparseMatMul _FusedMatMul": _matrix_product,
    "Einsum": _einsum,
    # A filter's last two axes are its input and output channels. In groups, the first is one group's.
    "Conv Conv2D Conv3D _FusedConv2D": (
        lambda attr, inputs, outputs: 2 * prod(outputs[0]) * prod(inputs[1][:-1])
    ),
    "Conv2DBackpropInput Conv3DBackpropInputV2": (
        lambda attr, inputs, outputs: 2 * prod(inputs[2]) * prod(inputs[1][:-1])
    ),
    "Conv2DBackpropFilter Conv3DBackpropFilterV2": (
        lambda attr, inputs, outputs: 2 * prod(inputs[2]) * prod(outputs[0][:-1])
    ),
    "DepthwiseConv2dNative": lambda attr, inputs, outputs: 2 * prod(outputs[0]) * prod(inputs[1][:2]),
    "Cholesky": _per_matrix(1 / 3),
    "LogMatrixDeterminant Lu MatrixDeterminant": _per_matrix(2 / 3),
    "MatrixInverse Qr": _per_matrix(2),
    "SelfAdjointEigV2": _per_matrix(9),
    "Svd": _per_matrix(21),
    "MatrixSolve": _solve,
    "MatrixTriangularSolve": lambda attr, inputs, outputs: inputs[0][-1] * prod(outputs[0]),
    "FFT IFFT RFFT IRFFT": _fourier(1),
    "FFT2D IFFT2D RFFT2D IRFFT2D": _fourier(2),
    "FFT3D IFFT3D RFFT3D IRFFT3D": _fourier(3),
}
_FORMULAS = {op_type: formula for types, formula in _GROUPS.items() for op_type in types.split()}


def op_flops(
    op_type: str, attr: _Attrs, inputs: Sequence[Shape | None], outputs: Sequence[Shape | None]
) -> int | None:
    """The operations of one op; `None` if its type has no formula, or a shape that it needs is `None`."""
    if op_type in _FREE:
        return 0
    if op_type not in _FORMULAS:
        return None
    try:
        return round(_FORMULAS[op_type](attr, _Shapes(inputs), _Shapes(outputs)))
    except _Unknown:
        return None


def flops_of(op: Op, open_size: int = 1) -> int | None:
    """As `op_flops`, for a term. Each size that is not known counts as `open_size`."""
    if op.type in _FREE:
        return 0

    def shape_of(tensor: Tensor) -> Shape | None:
        dims = dims_of(tensor)
        return None if dims is None else tuple(open_size if size is None else size for size in dims)

    return op_flops(op.type, op.node_def.attr, list(map(shape_of, op.flat)), list(map(shape_of, op.outputs)))
