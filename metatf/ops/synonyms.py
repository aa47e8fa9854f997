"""When two ops that are written differently mean the same, where TensorFlow's registry does not say so."""

from __future__ import annotations

ALSO_COMMUTATIVE = frozenset(["Add", "Maximum", "Minimum"])
"""`OpDef.is_commutative` leaves these out. `Add` commutes except on strings."""

HINT_ATTRS = frozenset(
    """a_is_sparse b_is_sparse grad_a grad_b grad_x grad_y parallel_iterations swap_memory
    use_cudnn_on_gpu""".split()  # noqa: SIM905
)
"""Attrs that choose how an op runs, not what it computes."""

_VERSIONS = (
    frozenset(["Add", "AddV2"]),
    frozenset(["BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"]),
    frozenset(["BiasAdd", "BiasAddV1"]),
    frozenset(["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"]),
    frozenset(["FusedBatchNormGrad", "FusedBatchNormGradV2"]),
    frozenset(["Inv", "Reciprocal"]),
)
"""Ops that take the same inputs and mean the same. `Select` and `SelectV2` broadcast differently."""


def versions_of(op_type: str) -> frozenset[str]:
    """`op_type` and the other versions of that op."""
    return next((versions for versions in _VERSIONS if op_type in versions), frozenset([op_type]))
