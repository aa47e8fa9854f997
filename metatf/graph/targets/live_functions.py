"""Traced functions: reads their graphs as bodies, and makes new ones of bodies."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from metatf import _tf
from metatf.errors import MetaReificationError
from metatf.graph.program.body import Body, Editor, map_ops, sinks
from metatf.graph.program.calls import entry_of
from metatf.graph.program.library import FunctionLibrary
from metatf.graph.targets.live_gradients import LiveGradients
from metatf.meta.convert import functions, live
from metatf.meta.convert.building import Builder
from metatf.meta.convert.reading import NodeReader
from metatf.meta.facts import mark_fed
from metatf.meta.terms import Op, Tensor, make_op, make_tensor, postorder
from metatf.ops import traits


@dataclasses.dataclass(frozen=True)
class LiveFunction:
    """A function's graph. `returns` counts its own outputs, since differentiating it appends others."""

    graph: _tf.FuncGraph
    returns: int
    name: str | None = None
    definition: Callable[[], FunctionDef] | None = None
    """Gives the `FunctionDef` of the graph as it was traced."""

    @classmethod
    def of(cls, concrete: _tf.ConcreteFunction) -> LiveFunction:
        return cls(
            concrete.graph, len(concrete.function_type.flat_outputs), None, lambda: concrete.function_def
        )

    def read(self) -> Body:
        graph = self.graph
        ops = live.read(graph.get_operations(), refresh=True)
        if self.definition is not None and len(graph.outputs) > self.returns:
            ops = _as_traced(ops, self.definition())
        terms = {op.node_def.name: op for op in ops}
        inputs = tuple(terms[tensor.op.name] for tensor in graph.inputs)
        return Body(
            tuple(make_tensor(terms[t.op.name], t.value_index) for t in graph.outputs[: self.returns]),
            inputs,
            # Sorted, since TensorFlow collects these in a set.
            effects=tuple(terms[name] for name in sorted(op.name for op in graph.control_outputs)),
            kept=tuple(sinks(ops, inputs)),
            function=self.name,
            has_arguments=True,
            graph=graph,
            fed=frozenset(op.name for op in inputs if _may_be_watched(op)),
        )


def _may_be_watched(op: Op) -> bool:
    """Whether `op` is a small float tensor that a function captures, and that a tape may therefore watch."""
    if op.type != "Const" or op.obj is None or not op.obj.graph.building_function:
        return False
    (tensor,) = op.obj.outputs
    is_inexact = tensor.dtype.is_floating or tensor.dtype.is_complex
    return is_inexact and any(tensor is given for given in op.obj.graph.inputs)


def _as_traced(ops: list[Op], definition: FunctionDef) -> list[Op]:
    """The ops of a function's graph without what differentiating it has added since.

    Differentiating makes calls and loops return their intermediate values too. A rewrite would have to keep
    those, and the zero gradient of one that overflows is `nan`.
    """
    nodes = {node.name: node for node in definition.node_def}
    traced = ops[: len(nodes) + len(definition.signature.input_arg)]
    editor = Editor()
    for op in postorder(traced):
        new, node = editor.rebuild(op), nodes.get(op.node_def.name)
        if op.node_def.library is not None and node is not None and node.op == op.type:
            attr = NodeReader(op.node_def.library).node_def(node).attr
            flat = new.flat[: sum(text[0] != "^" for text in node.input)]
            node_def = op.node_def.replace(attr=attr)
            editor.ops[id(op)] = make_op(op.op_def, node_def, flat, new.control_inputs, None, op.source)
    return list(map(editor.op, traced))


def _callee(op: Op, name: str) -> LiveFunction:
    """The graph of a function that `op` calls."""
    entry = entry_of(op, name)
    if isinstance(entry, _tf.AtomicFunction):
        signature = entry.cached_definition.signature
        if len(entry.graph.inputs) == len(signature.input_arg):
            return LiveFunction(entry.graph, len(signature.output_arg), name, lambda: entry.cached_definition)
    scratch = tf.Graph()
    functions.install([op], scratch)
    with scratch.as_default():
        graph = _tf.function_def_to_graph(_tf.definition(entry))
    _tf.add_functions(graph, _tf.graph_functions(scratch).values(), None, runs=False)
    return LiveFunction(graph, len(graph.outputs), name)


class LiveLibrary(FunctionLibrary[_tf.AtomicFunction]):
    """The functions that live ops call. One that is `for_editing` reads them with portable gradients."""

    def __init__(self, for_editing: bool = False) -> None:
        super().__init__()
        self.for_editing = for_editing
        self.gradients = LiveGradients()
        self._functions: dict[str, LiveFunction] = {}
        self._taken: set[str] = set()
        """The new functions that are some op's branch or loop body already."""
        self._copying: set[str] = set()

    def _function(self, name: str, caller: Op) -> LiveFunction:
        if name not in self._functions:
            self._functions[name] = _callee(caller, name)
        return self._functions[name]

    def _read(self, name: str, caller: Op | None) -> Body | None:
        if caller is None or name == caller.type or _tf.definition(entry_of(caller, name)).signature.attr:
            return None  # it stands for an op type, or is a template
        return self.prepared(self._function(name, caller).read())

    def prepared(self, body: Body) -> Body:
        """A body as this library reads them: with portable gradients, if it is for editing."""
        return self.gradients.made_portable(body, self) if self.for_editing else body

    def prepared_in_place(self, body: Body) -> Body:
        """`prepared`, for an edit in the body's own graph. Pass the result through `gradients.restored`."""
        self.gradients.stay_in_graph_of(body)
        for op in filter(_may_be_watched, body.of_type(["Const"])):
            mark_fed(op)
        return self.prepared(body)

    def over_portable_ops(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self.gradients.over_portable_ops(tensors, self)

    def _write(
        self, name: str, caller: Op | None, body: Body, is_copy: bool
    ) -> tuple[str, _tf.AtomicFunction]:
        assert caller is not None
        self._copying.add(name)
        graph, captured = self.function_graph(self._function(name, caller).graph, body)
        self._copying.discard(name)
        if captured:
            raise MetaReificationError(
                f"A replacement cannot bring a variable into the function {name!r}. "
                "`inline` the target first."
            )
        if self.gradients.reads_outside(name):
            _tf.forget_outer_tensors(graph)
        new = _tf.make_function(graph, _tf.attributes(entry_of(caller, name)))
        return new.name.decode(), new

    def function_graph(self, old: _tf.FuncGraph, body: Body) -> tuple[_tf.FuncGraph, list[tf.Tensor]]:
        """A new graph like `old` with another body, and what it captures that the old one did not."""
        new = _tf.FuncGraph(old.name)
        built = self.built(body, Builder(new, old.graph_def_versions))
        captured = list(new.captures)
        new.inputs = [*built.inputs, *(internal for _, internal in captured)]
        new.outputs, new.control_outputs = built.results, built.effects
        pairs = [*zip(old.inputs, new.inputs, strict=False), *zip(old.outputs, new.outputs, strict=False)]
        if all(before.dtype == after.dtype for before, after in zip(old.inputs, new.inputs, strict=False)):
            _tf.copy_interface(old, new, {id(before): after for before, after in pairs})
        return new, [external for external, _ in captured]

    def built(self, body: Body, builder: Builder) -> Built:
        """Add the ops of `body`, less those that `builder` has, to its graph."""
        body = self.with_own_branches(body)
        given = set(builder.made)
        builder.build(body.ops)
        return Built(
            [builder.get(make_tensor(op, 0)) for op in body.inputs if id(op) not in given],
            list(map(builder.get, body.results)),
            list(dict.fromkeys(map(builder.get, body.effects))),
        )

    def with_own_branches(self, body: Body, reuses: bool = False) -> Body:
        """`body`, with a copy of each branch or loop body that an op would share with another.

        Differentiating such an op defines a function named after each of its own, and two ops would define
        that name differently. `reuses` leaves alone the ops that exist, and are not built again.
        """

        def with_copies(op: Op) -> Op:
            if op.node_def.library is None or op.type in traits.CALLS or (reuses and op.source is not None):
                return op
            names = [name for name in op.node_def.callees() if name not in self._copying]
            shared = [name for name in names if name not in self.defined or name in self._taken]
            self._taken.update(names)
            bodies = {name: self.body(name, op) for name in shared}
            return self.calling(op, {name: found for name, found in bodies.items() if found is not None})

        return map_ops(body, with_copies) if body.callers else body


@dataclasses.dataclass(frozen=True)
class Built:
    """What the parts of a body became in a graph."""

    inputs: list[tf.Tensor]
    results: list[tf.Tensor]
    effects: list[tf.Operation]
