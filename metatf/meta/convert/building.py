"""Adds ops to a `tf.Graph` with one import, which is several times as fast as a call for each."""

from __future__ import annotations

import re
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.versions_pb2 import VersionDef

from metatf import _tf
from metatf.errors import MetaReificationError
from metatf.meta.convert import functions, gradients
from metatf.meta.convert.writing import Names, NodeWriter, assign_names
from metatf.meta.terms import loops
from metatf.meta.terms.attrs import COLOCATION, SHAPE_HINT
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor, Value, original_of
from metatf.meta.terms.dtypes import type_problem
from metatf.ops import traits


def is_external(op: Op) -> bool:
    """Whether `op` stands for an eager handle, such as a variable's, which can only be captured."""
    return type(op.source) is tuple and not op.flat and op.dtypes[0] in (tf.resource, tf.variant)  # type: ignore[index]


def describe(op: Op) -> str:
    """An op's type and name, for messages."""
    return op.type if op.name is None else f"{op.type} {op.name!r}"


class Builder:
    """Builds terms in one graph, and remembers what each op became, by `id`."""

    def __init__(self, graph: tf.Graph, versions: VersionDef | None = None) -> None:
        self.graph = graph
        self.versions = versions or graph.graph_def_versions
        self.made: dict[int, tf.Operation | Sequence[tf.Tensor]] = {}
        """For each op: its `tf.Operation`, or a list of the tensors that stand for its outputs."""

    def get(self, value: Value) -> tf.Tensor | tf.Operation:
        """The tensor or operation for a term that is built."""
        if type(value) is Tensor:
            made = self.made[id(value.op)]
            return self._captured(getattr(made, "outputs", made)[value.value_index])
        made = self.made[id(value)]
        return made if isinstance(made, tf.Operation) else self._captured(made[0]).op

    def _captured(self, tensor: tf.Tensor) -> tf.Tensor:
        if isinstance(tensor, _tf.SymbolicTensor) and tensor.graph is self.graph:
            return tensor
        if not self.graph.building_function:
            raise MetaReificationError(
                "The term uses an eager variable or handle, which only eager code or a tf.function can read."
            )
        # An unnamed capture is saved as "unknown", and a node of that name would then get its shape.
        name = "captured" if isinstance(tensor, _tf.EagerTensor) else None
        with self.graph.as_default():
            return self.graph.capture(tensor, name)

    @rare_collections()
    def build(self, ops: Sequence[Op], new_frames: bool = False) -> None:
        """Add `ops`, in order, whose other inputs are in `made`. Placeholders aside, it adds all or none."""
        todo = []
        for op in loops.without_markers(ops):
            if id(op) in self.made:
                continue
            if is_external(op):
                self.made[id(op)] = op.source[:1]
                with self.graph.as_default():
                    for variable in op.source[1:]:
                        _tf.watch_variable(variable)
                continue
            problem = None if op.source or op.origin else type_problem(op)
            if problem:
                raise MetaReificationError(f"Cannot build {describe(op)}: {problem}.")
            todo.append(op)
        if not todo:
            return
        try:
            self._import(todo, new_frames)
        except MetaReificationError as error:
            inputs = [op for op in todo if op.type == "Placeholder" and op.name and not op.deps]
            if not inputs or "ResourceGatherNd" not in str(error):
                raise
            # `ResourceGatherNd` needs its variable's shape, which a handle gets only after it is imported.
            self._import(inputs, new_frames)
            self._import([op for op in todo if id(op) not in self.made], new_frames)

    def _import(self, todo: list[Op], new_frames: bool) -> None:
        """Write `todo` as a `GraphDef`, import it, and add what the importer cannot carry."""
        names = assign_names(todo)
        suffix = f"_{_tf.unique_id()}" if new_frames else ""
        # The importer gives a taken name a suffix, but would leave a loop's back edge naming the old node.
        back_edges = {names[id(op)]: id(op) for op in todo if suffix and op.type in traits.NEXT_ITERATIONS}
        names.update((key, name + suffix) for name, key in back_edges.items())
        own = [names[id(op)] for op in todo]
        inside, others = set(own), Names(own)
        portable = [op for op in todo if op.guarded and gradients.is_portable(op)]
        # A function keeps the closure as inputs: it is differentiated through copies of its ops.
        to_trim = [] if self.graph.building_function else portable
        trimmed = {id(op): gradients.without_closure(op) for op in to_trim}
        names.update((id(op), names[key]) for key, op in trimmed.items())
        input_map: dict[str, tf.Tensor] = {}
        for op in todo:
            for dep in loops.without_markers(op.deps):
                if id(dep) not in names:
                    names[id(dep)] = others.claim("existing")
            for tensor in trimmed.get(id(op), op).flat:
                if id(tensor.op) in self.made:
                    input_map[f"{names[id(tensor.op)]}:{tensor.value_index}"] = self.get(tensor)
        graph_def = GraphDef(versions=self.versions)
        writer = NodeWriter(names)
        colocations = {}
        for op in todo:
            node = graph_def.node.add()
            writer.write(node, trimmed.get(id(op), op))
            if op.control_inputs:
                # The importer can only map tensors, so edges from existing ops are added afterwards.
                node.input[:] = [text for text in node.input if text[0] != "^" or text[1:] in inside]
            if op.node_def.attr.has(COLOCATION):
                groups = [group.decode().removeprefix("loc:@") for group in node.attr[COLOCATION].list.s]
                if not inside.issuperset(groups):
                    colocations[id(op)] = groups
                    del node.attr[COLOCATION]
            original = original_of(op)
            if original is not None and (op.op_def.schema.stateful or op.op_def.schema.may_call):
                # Inference cannot see into a handle or a function, and the ops that follow need these shapes.
                shapes = [tensor.shape.as_proto() for tensor in original.outputs[: len(op.outputs)]]
                node.attr[SHAPE_HINT].CopyFrom(tf.compat.v1.AttrValue(list={"shape": shapes}))
            if op.type in traits.ENTERS:
                node.attr["frame_name"].s += suffix.encode()
            if op.type in traits.MERGES:
                node.input[:] = [text + suffix if text in back_edges else text for text in node.input]
        functions.install(todo, self.graph)
        try:
            with self.graph.as_default(), self.graph.name_scope(None):
                built = tf.graph_util.import_graph_def(graph_def, input_map, own, name="")
        except (ValueError, TypeError, tf.errors.OpError) as error:
            raise _rejection(error, dict(zip(own, todo, strict=True))) from error
        waits = {id(op): [c for c in op.control_inputs if id(c) in self.made] for op in todo if op.guarded}
        self.made.update(zip(map(id, todo), built, strict=True))
        by_name = dict(zip(own, built, strict=True))
        for op, operation in zip(todo, built, strict=True):
            if waits.get(id(op)):
                _tf.add_control_inputs(operation, self._controls(waits[id(op)]))
            if id(op) in colocations:
                self._colocate(operation, colocations[id(op)], by_name)
            _restore_python_state(op, operation)
        for op in portable:
            operation = self.get(op)
            gradients.bind(operation, list(map(self.get, op.flat[len(operation.inputs) :])))
        _tf.record_on_tapes(built)

    def _controls(self, ops: list[Op]) -> list[tf.Operation]:
        operations = [self.get(op) for op in ops]
        if any(operation.graph is not self.graph for operation in operations):
            raise MetaReificationError("An op cannot wait on an op of another graph.")
        return operations

    def _colocate(self, operation: tf.Operation, groups: list[str], new: dict[str, tf.Operation]) -> None:
        found = []
        for name in groups:
            try:
                found.append(f"loc:@{(new.get(name) or self.graph.get_operation_by_name(name)).name}")
            except (KeyError, ValueError):
                continue  # the op that it was colocated with is not in this graph
        if found:
            value = tf.compat.v1.AttrValue(list={"s": [group.encode() for group in found]})
            _tf.set_attr(operation, COLOCATION, value)


def _restore_python_state(op: Op, operation: tf.Operation) -> None:
    """Give a new operation the shapes, handle data and gradient that a `NodeDef` does not hold."""
    original = original_of(op)
    if original is not None:
        for old, new in zip(original.outputs, operation.outputs, strict=False):
            if old.shape != new.shape and old.shape.is_compatible_with(new.shape):
                new.set_shape(old.shape)
            if old.dtype in (tf.resource, tf.variant):
                _tf.copy_handle_data(old, new)
    if op.type == "While" and original is not None and any(t.dtype == tf.resource for t in op.flat):
        _tf.keep_loop_body(operation)
    if op.type in traits.CALLS:
        callee = _tf.graph_functions(operation.graph).get(op.node_def.attr["f"].name)
        _tf.make_differentiable(operation, callee)


def _rejection(error: Exception, ops: dict[str, Op]) -> MetaReificationError:
    text = getattr(error, "message", str(error))
    mentioned = re.findall(r"\{\{node (\S+?)\}\}|[Nn]ode:? '([^']+)'", text)
    culprit = next((ops[a or b] for a, b in mentioned if (a or b) in ops), list(ops.values())[-1])
    return MetaReificationError(f"Cannot build {describe(culprit)}: {text}")
