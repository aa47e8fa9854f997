"""The shapes and costs of variables, tables and version 1 control flow, and the costs of all other ops.

`ops/traits.py` has their effects.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from metatf.ops import traits
from metatf.ops.facts import Facts
from metatf.ops.families import creation, gather  # noqa: F401 (they must register their ops first)
from metatf.ops.families.base import Family
from metatf.ops.families.operands import count, require
from metatf.ops.sizes import Shape, either_shape, shape_from, static_dims


class Handle(Family, ops="HashTableV2 MutableHashTableV2 VarHandleOp"):
    flops_per_element = 0

    def facts(self, dtypes: Sequence[tf.DType | None]) -> Sequence[Facts]:
        held = static_dims(self.attr["shape"]) if self.type == "VarHandleOp" else ()
        return [Facts(dtypes[0], (), variable=held)]


class Read(Family, ops="ReadVariableOp"):
    flops_per_element = 0

    def shape(self) -> Shape:
        return shape_from(self.inputs[0].variable)


class Lookup(Family, ops="LookupTableFindV2"):
    flops_per_element = 0

    def shape(self) -> Shape:
        table, keys, default = self.inputs
        require(table.variable == () and default.sizes == ())
        return keys.shape


class Increment(Family, ops="AssignAdd AssignAddVariableOp AssignSub AssignSubVariableOp"):
    def flops(self) -> int:
        return count(self.inputs[1])


class Forward(Family, ops="Enter Exit NextIteration Switch"):
    """Ops that hand their first operand to another frame or branch. Its value is not followed there."""

    flops_per_element = 0

    def facts(self, dtypes: Sequence[tf.DType | None]) -> Sequence[Facts]:
        operand, *predicates = self.inputs
        require(not any(predicate.sizes for predicate in predicates))
        return [Facts(dtype, operand.shape, variable=operand.variable) for dtype in dtypes]


class Merge(Family, ops="Merge"):
    flops_per_element = 0

    def shape(self) -> list[Shape]:
        return [functools.reduce(either_shape, [operand.shape for operand in self.inputs]), ()]


Family.register("Assert AssignVariableOp NoOp", flops_per_element=0, shape=lambda self: [])
Family.register(
    (traits.FLOW | traits.INPUTS | traits.RANDOM | traits.READS) - set(Family.types), flops_per_element=0
)
Family.register(
    """Assign BatchToSpace BatchToSpaceND Bitcast BroadcastGradientArgs Concat ConcatOffset DynamicPartition
    DynamicStitch EmptyTensorList GuaranteeConst ListDiff MatrixSetDiag MatrixSetDiagV3 Print PrintV2 Reverse
    ReverseSequence ScatterNd SpaceToBatch SpaceToBatchND SparseToDense StatelessRandomGetKeyCounter
    StridedSliceGrad StringFormat TensorListFromTensor TensorListGetItem TensorListLength TensorListPushBack
    TensorListReserve TensorListSetItem TensorListStack TensorStridedSliceUpdate Where""",
    flops_per_element=0,
)
Family.register("BroadcastArgs InvertPermutation", flops_per_element=0, is_computable=True)
Family.register("DeepCopy", flops_per_element=0, allocates=True)
Family.register("TensorScatterUpdate", flops_per_element=0, moves_elements=True, data=slice(0, 3, 2))
Family.register("Relu6Grad ReluGrad", flops_per_element=1)
Family.register("Dequantize EluGrad LeakyReluGrad SeluGrad SoftplusGrad SqrtGrad", flops_per_element=2)
Family.register("RsqrtGrad SigmoidGrad TanhGrad", flops_per_element=3)
