"""Facts about ops that the registry does not record."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ALSO_COMMUTATIVE = _names("Add Maximum Minimum")
"""`OpDef.is_commutative` leaves these out. `Add` commutes except on strings."""

ASSOCIATIVE = _names("Add AddV2 Mul Maximum Minimum LogicalAnd LogicalOr BitwiseAnd BitwiseOr BitwiseXor")

SUMS = _names("Add AddV2 AddN")
PRODUCTS = _names("Mul")

VERSIONS = (
    _names("Add AddV2"),
    _names("BatchMatMul BatchMatMulV2 BatchMatMulV3"),
    _names("BiasAdd BiasAddV1"),
    _names("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3"),
    _names("FusedBatchNormGrad FusedBatchNormGradV2"),
    _names("Inv Reciprocal"),
)
"""Ops that take the same inputs and mean the same. `Select` and `SelectV2` broadcast differently."""

HINT_ATTRS = _names(
    "use_cudnn_on_gpu grad_a grad_b grad_x grad_y parallel_iterations swap_memory a_is_sparse b_is_sparse"
)
"""Attrs that choose how an op runs, not what it computes."""

SHAPE_PRESERVING = _names(
    """Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil CheckNumerics ComplexAbs Conj Cos Cosh Digamma Elu
    Erf Erfc Erfinv Exp Expm1 Floor Identity Imag Inv Invert IsFinite IsInf IsNan LeakyRelu Lgamma Log
    Log1p LogicalNot Ndtri Neg OnesLike PreventGradient Real Reciprocal Relu Relu6 Rint Round Rsqrt Selu
    Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square StopGradient Tan Tanh ZerosLike"""
)

BROADCASTING = _names(
    """Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor Complex Div DivNoNan FloorDiv FloorMod Greater
    Equal NotEqual GreaterEqual Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan
    Pow RealDiv SelectV2 SquaredDifference Sub TruncateDiv TruncateMod Xdivy Xlog1py Xlogy"""
)

INPUTS = _names("Placeholder PlaceholderV2 PlaceholderWithDefault")

SWITCHES = _names("Switch RefSwitch _SwitchN")
ENTERS = _names("Enter RefEnter")
EXITS = _names("Exit RefExit")
MERGES = _names("Merge RefMerge")
NEXT_ITERATIONS = _names("NextIteration RefNextIteration")
FLOW = SWITCHES | ENTERS | EXITS | MERGES | NEXT_ITERATIONS | {"LoopCond", "ControlTrigger"}
"""The primitives of version 1 control flow, which decide whether and how often their consumers run."""

ALIASING = FLOW | _names(
    "BroadcastTo ExpandDims Identity IdentityN PreventGradient Reshape Squeeze StopGradient"
)
"""Ops whose output may be their input's own memory."""

CALLS = _names("PartitionedCall StatefulPartitionedCall")

RANDOM = _names(
    """Multinomial ParameterizedTruncatedNormal RandomCrop RandomGamma RandomPoisson RandomPoissonV2
    RandomShuffle RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal"""
)

VARIABLES = _names("Variable VariableV2 VarHandleOp")

READS = VARIABLES | _names(
    """ReadVariableOp ResourceGather ResourceGatherNd VariableShape VarIsInitializedOp IsVariableInitialized
    LookupTableFind LookupTableFindV2 LookupTableSize LookupTableSizeV2"""
)
"""Stateful ops that change nothing."""

UNDECLARED_STATE = _names(
    """Abort FakeParam FractionalAvgPool FractionalMaxPool ImmutableConst InplaceAdd InplaceSub InplaceUpdate
    MatchingFiles ReadFile TPUCompilationResult TPUReplicateMetadata"""
)
"""Ops that draw random numbers, write to their input or read files, though the registry calls them pure."""


def versions_of(op_type: str) -> frozenset[str]:
    """`op_type` and the other versions of that op."""
    return next((family for family in VERSIONS if op_type in family), frozenset([op_type]))
