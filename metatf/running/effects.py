"""Classifies ops by their effects: on variables, on other state, and on the world outside the graph."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Iterable

from tensorflow.core.framework.node_def_pb2 import NodeDef

from metatf._text import listed
from metatf.errors import EffectError
from metatf.meta import TFlowMetaOpDef
from metatf.meta.terms import Attr, Op
from metatf.ops import traits

AttrReader = Callable[[str], Attr]

STAND_INS: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()
"""The sandbox behind each `PyFunc` op that calls metatf and not a user's Python, by the op's token."""


def refuse(op_types: Iterable[str]) -> None:
    """Raise an `EffectError` that names these op types, if there are any."""
    if culprits := listed(op_types):
        raise EffectError(
            f"Cannot run this without leaving a trace: the effect of {culprits} cannot be undone. "
            "Pass the part that computes, with what it reads from outside as arguments."
        )


def _types(pattern: str) -> Callable[[str], re.Match[str] | None]:
    return functools.cache(re.compile(pattern, re.VERBOSE).fullmatch)


saves_checkpoint = _types("Save | SaveV2 | SaveSlices | MergeV2Checkpoints")
writes_out = _types(
    r"WriteFile | Write\w*Summary | CreateSummary\w+Writer | (Flush|Close)SummaryWriter | ImportEvent"
)
stores_what_passes = _types("CacheDataset(V2)? | SnapshotDataset(V2)? | DebugIdentity(V[23])?")
"""Ops that give their first input, and keep a copy of it in a file or in a cache."""
fills_queue = _types(r"Queue(Enqueue|Close)\w*")
takes_from_queue = _types(r"QueueDequeue\w* | ReaderRead\w*")
takes_from_iterator = _types("IteratorGetNext(Sync)?")
_cannot_be_cut_out = _types(
    r"""SaveDataset.* | .*DatasetToTFRecord | DistributedSave | .*DataService.* | RegisterDataset.*
    | FileSystemSetConfiguration | Debug(NanCount|NumericSummary) | Abort | Rpc.* | Collective.*
    | _?(Host)?(Send|Recv) | .*(Stage|Unstage|MapPeek).* | Barrier.* | .*Accumulator.* | LookupTableInsert"""
)
_is_harmless = _types(
    r"""TensorArray.* | Stack.* | Assert | Print.* | CheckNumerics.* | \w*HashTable\w* | .*TemporaryVariable
    | If | While | Case | For | StatefulPartitionedCall | SymbolicGradient | LookupTableExport.*
    | Queue(Size|IsClosed).* | IteratorGetDevice | SerializeIterator | Mutex.* | ConsumeMutexLock
    | DisableCopyOnRead"""
)
_writes_variables = _types("Assign.* | Resource.* | Scatter.* | (Sparse)?Apply.* | Rng.* | Stateful.*")


def string_attrs(node: NodeDef) -> AttrReader:
    """Reads the attrs that the tests below need from a node that has no term."""
    return lambda key: node.attr[key].s.decode(errors="replace") if key in node.attr else None


def reads_data(op_type: str, attr: AttrReader) -> bool:
    """Whether an op brings data in: an input, or a read from an iterator or a queue."""
    return op_type in traits.INPUTS or bool(takes_from_iterator(op_type) or takes_from_queue(op_type))


def is_stand_in(op_type: str, attr: AttrReader) -> bool:
    return op_type == "PyFunc" and attr("token") in STAND_INS


def calls_python(op_type: str, attr: AttrReader) -> bool:
    """Whether an op calls a user's Python, unless that is declared to have no state."""
    return op_type in ("PyFunc", "EagerPyFunc") and not is_stand_in(op_type, attr)


def prints_to_file(op_type: str, attr: AttrReader) -> bool:
    return op_type == "PrintV2" and str(attr("output_stream")).startswith("file:")


def leaves_a_trace(op_type: str, attr: AttrReader) -> bool:
    """Whether an op writes a file, runs code that is not in the graph, or talks to another process."""
    tests = saves_checkpoint, writes_out, stores_what_passes, _cannot_be_cut_out
    return (
        any(test(op_type) for test in tests) or prints_to_file(op_type, attr) or calls_python(op_type, attr)
    )


def reaches_outside(op_type: str, attr: AttrReader) -> bool:
    """Whether an op leaves a trace, or restores a checkpoint."""
    return op_type.startswith("Restore") or leaves_a_trace(op_type, attr)


def changes_state(op_type: str, attr: AttrReader) -> bool:
    """Whether an op may change what another one computes, or wait for one."""
    if op_type in traits.FLOW or _is_harmless(op_type) or is_stand_in(op_type, attr):
        return False
    schema = TFlowMetaOpDef(op_type).schema
    return schema.known and schema.has_effect


def unwatched_effects(ops: Iterable[Op]) -> list[str]:
    """The types of those ops that change something other than a variable, such as a table or a file."""
    types = {op.type for op in ops if changes_state(op.type, op.node_def.attr.get)}
    return sorted(op_type for op_type in types if not _writes_variables(op_type))
