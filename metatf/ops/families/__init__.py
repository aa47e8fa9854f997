"""What is true of each op, by family: its shape, FLOPs, axes, linearity, kernels and test instances."""

from metatf.ops.families import others  # noqa: F401 (it registers ops)
from metatf.ops.families.base import Family, decode, op_flops
from metatf.ops.families.contraction import Contraction, MatrixProduct
from metatf.ops.families.creation import ShapeReader
from metatf.ops.families.elementwise import BROADCASTING, SUMS, UNARY, Copy, Elementwise
from metatf.ops.families.gather import Gather
from metatf.ops.families.indexing import Indexing, Slice
from metatf.ops.families.layout import Concat, Pad, Repeat, Transpose
from metatf.ops.families.linear_algebra import DiagonalMatrix, DiagonalPart, Factorization
from metatf.ops.families.normalization import BatchNorm, BiasAdd, PerChannel
from metatf.ops.families.operands import UNDECIDED
from metatf.ops.families.reduction import Reduction, Scan, Segments, Softmax
from metatf.ops.families.registry import OpTypes
from metatf.ops.families.reshape import Reshape
from metatf.ops.families.window import Convolution, Pool, Resize, TransposedConvolution, Window

__all__ = [
    "BROADCASTING",
    "SUMS",
    "UNARY",
    "UNDECIDED",
    "BatchNorm",
    "BiasAdd",
    "Concat",
    "Contraction",
    "Convolution",
    "Copy",
    "DiagonalMatrix",
    "DiagonalPart",
    "Elementwise",
    "Factorization",
    "Family",
    "Gather",
    "Indexing",
    "MatrixProduct",
    "OpTypes",
    "Pad",
    "PerChannel",
    "Pool",
    "Reduction",
    "Repeat",
    "Reshape",
    "Resize",
    "Scan",
    "Segments",
    "ShapeReader",
    "Slice",
    "Softmax",
    "Transpose",
    "TransposedConvolution",
    "Window",
    "decode",
    "op_flops",
]
