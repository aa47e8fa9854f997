"""Ops of which little is known but their cost."""

from __future__ import annotations

from metatf.ops import traits
from metatf.ops.families import creation, indexing, state  # noqa: F401 (some ops in `traits` are theirs)
from metatf.ops.families.base import Family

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
