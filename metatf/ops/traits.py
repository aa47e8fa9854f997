"""What TensorFlow's registry does not say of op types: their state, control flow and use of memory."""

from __future__ import annotations

import re

import tensorflow as tf
from tensorflow.core.framework.op_def_pb2 import OpDef

from metatf import _tf


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Control flow.

SWITCHES = _names("Switch RefSwitch _SwitchN")
ENTERS = _names("Enter RefEnter")
EXITS = _names("Exit RefExit")
MERGES = _names("Merge RefMerge")
NEXT_ITERATIONS = _names("NextIteration RefNextIteration")
FLOW = SWITCHES | ENTERS | EXITS | MERGES | NEXT_ITERATIONS | {"LoopCond", "ControlTrigger"}
"""The primitives of version 1 control flow, which decide whether and how often their consumers run."""

CALLS = _names("PartitionedCall StatefulPartitionedCall")

CONDITIONALS = _names("If StatelessIf Case StatelessCase")
"""Ops that call one of several functions, as their first input says, on their other inputs."""

LOOPS = _names("While StatelessWhile")

# Memory.

ALWAYS_ALIASING = FLOW | _names(
    """Bitcast CheckNumerics CheckNumericsV2 DebugGradientIdentity DebugIdentity DebugIdentityV2 EnsureShape
    ExpandDims GuaranteeConst Identity IdentityN PlaceholderWithDefault PreventGradient Print RefIdentity
    Reshape Squeeze StopGradient"""
)
"""Ops whose output is their input's own memory."""

_CONTAINER = re.compile(
    "Tensor(Array|List|Map)|Optional|Variant|Dataset|Iterator|^Stack|^Queue|^Barrier|Stage|Unstage|MapPeek"
    "|Session(Handle|Tensor)|PyFunc"
)
CONTAINERS = frozenset(filter(_CONTAINER.search, dir(tf.raw_ops)))
"""Ops that put a tensor into a list, a queue or the like, or take one out. Neither copies it."""

ALIASING = (
    ALWAYS_ALIASING
    | CONTAINERS
    | CALLS
    | CONDITIONALS
    | LOOPS
    | _names(
        """AddN All Any BatchToSpace BatchToSpaceND BroadcastTo Cast ConjugateTranspose Einsum MatrixBandPart
        Max Mean Min MirrorPad Pack Pad PadV2 Prod RandomShuffle Reverse ReverseV2 Slice SpaceToBatch
        SpaceToBatchND Split SplitV StridedSlice Sum Tile Transpose Unpack"""
    )
)
"""Ops whose output may be their input's own memory. Those listed here pass it on when they change nothing."""

IN_PLACE = _names("InplaceAdd InplaceSub InplaceUpdate _ParallelConcatUpdate")
"""Ops that overwrite their first input, although that is neither a reference nor a resource."""

# Identity and state.

INPUTS = _names("Placeholder PlaceholderV2 PlaceholderWithDefault")

VARIABLES = _names("Variable VariableV2 VarHandleOp")

TABLES = _names(
    """HashTable HashTableV2 MutableDenseHashTable MutableDenseHashTableV2 MutableHashTable
    MutableHashTableOfTensors MutableHashTableOfTensorsV2 MutableHashTableV2"""
)
"""Ops that give a lookup table's handle. A control edge from one orders nothing, as for a variable."""

READS = VARIABLES | _names(
    """ReadVariableOp ResourceGather ResourceGatherNd VariableShape VarIsInitializedOp IsVariableInitialized
    LookupTableFind LookupTableFindV2 LookupTableSize LookupTableSizeV2"""
)
"""Stateful ops that change nothing."""

REPEATABLE = FLOW | _names(
    """Assert CheckNumerics CheckNumericsV2 Print PrintV2 StackV2 StackPushV2 StackPopV2 StackCloseV2
    TensorArrayV3 TensorArrayReadV3 TensorArrayWriteV3 TensorArrayGatherV3 TensorArrayScatterV3
    TensorArrayConcatV3 TensorArraySplitV3 TensorArraySizeV3 TensorArrayGradV3 TensorArrayCloseV3"""
)
"""Ops with an effect that no later run can see, so that a copy may stand beside the original."""

SCRATCH = _names("StackV2 TensorArrayV3")
"""Ops that make storage for one run. A copy of an op that uses it needs storage of its own."""

UNDECLARED_STATE = IN_PLACE | _names(
    """Abort FakeParam FractionalAvgPool FractionalMaxPool ImmutableConst MatchingFiles ReadFile
    TPUCompilationResult TPUReplicateMetadata _ParallelConcatStart"""
)
"""Ops that write to their input, draw, read files or are markers, though the registry calls them pure."""


def has_seeds(op_def: OpDef) -> bool:
    """Whether an op draws from a generator of its own, which its attrs `seed` and `seed2` start."""
    return {"seed", "seed2"} <= {attr.name for attr in op_def.attr}


RANDOM = frozenset(
    name for name in dir(tf.raw_ops) if (op_def := _tf.registered_op_def(name)) and has_seeds(op_def)
)
"""TensorFlow's own ops that have seeds."""
