"""Chooses what to run in a whole graph: its signatures, else the outputs that do nothing but give a value."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import tensorflow as tf

from metatf._text import listed
from metatf.errors import TargetError
from metatf.graph import TFlowMetaGraph
from metatf.graph.program import Signature
from metatf.graph.program.body import sinks
from metatf.meta import TFlowMetaOpDef
from metatf.meta.convert import functions
from metatf.meta.terms import Op, Tensor, Value, loops, op_of, postorder
from metatf.ops import traits
from metatf.running.arrays import has_value
from metatf.running.effects import AttrReader, changes_state, reaches_outside, reads_data, string_attrs
from metatf.running.notes import Notes


@dataclasses.dataclass(frozen=True)
class Entry:
    """What one run fetches, and the tensors that it feeds in place of computing them."""

    outputs: Mapping[str, Value]
    inputs: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    name: str = ""
    prefix: str = ""
    """What the names of the outputs start with, to tell them from another signature's."""
    keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """In a `FeedPlan`, the name of the input for each key of the signature."""


class OpFinder:
    """Gives the type of an op that a value needs and that `test` picks. It looks into functions too."""

    def __init__(self, test: Callable[[str, AttrReader], bool]) -> None:
        self._test = test
        self._found: dict[int, tuple[Op, str | None]] = {}
        self._inside: dict[str, str | None] = {}

    def __call__(self, value: Value) -> str | None:
        found = self._found
        for op in postorder([value], lambda op: id(op) in found):
            inherited = next(filter(None, (found[id(dep)][1] for dep in op.deps)), None)
            found[id(op)] = op, inherited or self._own(op)
        return found[id(op_of(value))][1]

    def _own(self, op: Op) -> str | None:
        """The same for one op, without what it depends on."""
        callees = op.node_def.callees()
        is_primitive = op.type not in loops.MARKERS and op.type not in callees
        if is_primitive and self._test(op.type, op.node_def.attr.get):
            return op.type
        for name in callees:
            if name not in self._inside:
                bodies = functions.definitions(op.node_def.library or {}, [name])
                nodes = (n for body in bodies.values() for n in body.node_def if n.op not in bodies)
                self._inside[name] = next((n.op for n in nodes if self._test(n.op, string_attrs(n))), None)
        return next(filter(None, map(self._inside.get, callees)), None)


def refuse_unknown_ops(values: Iterable[Value]) -> None:
    finder = OpFinder(lambda op_type, _: not TFlowMetaOpDef(op_type).schema.known)
    if unknown := list(filter(None, map(finder, values))):
        raise TargetError(
            f"Cannot run this graph: TensorFlow has no op {listed(map(repr, unknown))}. "
            "Import the package that defines it, or call `tf.load_op_library`, before loading the graph."
        )


def entries_of(graph: TFlowMetaGraph, notes: Notes, also: Iterable[str] = ()) -> list[Entry]:
    """The runs that show what a whole graph computes. `notes` is told what they leave out.

    Without signatures, the tensors named in `also` count as outputs even if something consumes them.
    """
    entries = _signatures(graph) or _plain_outputs(graph, notes, also)
    if not entries:
        raise TargetError(
            " ".join(["The graph has no output to run. Pass the tensors that you want.", *notes])
        )
    return entries


def own_signatures(graph: TFlowMetaGraph) -> dict[str, Signature]:
    """The signatures that give a session something to fetch."""
    return {key: signature for key, signature in graph.objects.signatures.items() if signature.outputs}


def _signatures(graph: TFlowMetaGraph) -> list[Entry]:
    entries, signatures = [], own_signatures(graph)
    for key, signature in signatures.items():
        prefix = f"{key}/" if len(signatures) > 1 else ""
        outputs = zip(signature.outputs, graph.program().outputs_of(signature), strict=True)
        inputs = {name: graph.body().tensor(tensor) for name, tensor in signature.inputs.items()}
        entries.append(Entry({prefix + name: value for name, value in outputs}, inputs, key, prefix))
    return entries


def steps_of(graph: TFlowMetaGraph) -> list[str]:
    """The last nodes of the work that `entries_of` leaves out, such as training, but not of saving."""
    if not (signatures := _signatures(graph)):
        _plain_outputs(graph, notes := Notes(), ())
        names = list(notes.skipped)
    elif graph.shell.object_graph_def.nodes:
        names = []  # An object's further work is in its functions.
    else:
        served = set(map(id, postorder(value for entry in signatures for value in entry.outputs.values())))
        has_data = OpFinder(reads_data)
        names = [op.name for op in sinks(graph.ops, ()) if id(op) not in served and has_data(op)]
    is_of_saver = OpFinder(lambda op_type, _: op_type.startswith(("Save", "Restore", "MergeV2")))
    return [name for name in names if not is_of_saver(graph[name])]


def step_entries(graph: TFlowMetaGraph, names: Iterable[str]) -> list[Entry]:
    """A run for each of some of the `steps_of` a graph."""
    entries = []
    for name in names:
        op = op_of(graph[name])
        if any(t.dtype == tf.variant for t in op.flat):
            raise TargetError("it takes a dataset")
        summaries = [each for each in postorder([op]) if _is_summary(each)]
        # Fetch a summary's numbers in place of its bytes, so that they may differ by rounding.
        numbers = [t for each in summaries for t in each.flat if not _is_summary(t.op)]
        tensors = [t for t in numbers or op.outputs if has_value(t.dtype)]
        outputs: dict[str, Value] = {f"{name}:{position}": t for position, t in enumerate(tensors)}
        entries.append(Entry(outputs if tensors else {name: op}, name=name))
    return entries


def _is_summary(op: Op) -> bool:
    return op.type.endswith(("Summary", "SummaryV2"))


def _plain_outputs(graph: TFlowMetaGraph, notes: Notes, also: Iterable[str]) -> list[Entry]:
    """One run of the unconsumed and collected tensors that have no effect."""
    outside, state = OpFinder(reaches_outside), OpFinder(changes_state)
    uncertain = _may_not_run(graph.ops)
    collected = [
        item for items in graph.collections.values() for item in items if isinstance(item, Tensor | Op)
    ]
    collected += [graph[name] for name in also if ":" in name and name in graph]
    outputs: dict[str, Value] = {}
    for value in (*sinks(graph.ops, graph.inputs), *collected):
        op = op_of(value)
        wanted = [value] if isinstance(value, Tensor) else op.outputs
        tensors = [tensor for tensor in wanted if has_value(tensor.dtype)]
        if id(op) in uncertain or op.type in traits.VARIABLES:
            continue
        if outside(op):
            notes.skip([op.name], "they save, restore or reach outside the graph")
        elif state(op):
            notes.skip([op.name], "they change state")
        elif not tensors or _is_summary(op):
            notes.skip([op.name], "they give no value to compare")
        else:
            outputs |= {str(tensor.name): tensor for tensor in tensors}
    return [Entry(dict(sorted(outputs.items())))] if outputs else []


def _may_not_run(ops: Sequence[Op]) -> set[int]:
    """The ops in a version 1 loop or branch, which cannot be fetched."""
    in_branch: set[int] = set()
    for op in postorder(ops):
        leaves = op.type in traits.MERGES or op.type in traits.EXITS
        if op.type in traits.SWITCHES or (not leaves and any(id(dep) in in_branch for dep in op.deps)):
            in_branch.add(id(op))
    return in_branch | loops.inside_loops(ops)
