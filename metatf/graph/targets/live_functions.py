"""Traced functions: reads their graphs as bodies, edits those they call, and builds them again."""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from metatf import _tf
from metatf.errors import MetaReificationError, warn
from metatf.graph.program.body import Body, Edit, Editor, map_ops, sinks
from metatf.graph.program.gradients import with_portable_gradients
from metatf.graph.targets.function_defs import relinked
from metatf.meta.convert import functions, live
from metatf.meta.convert.building import Builder
from metatf.meta.convert.reading import NodeReader
from metatf.meta.terms.core import Op, Tensor, Value, make_op, make_tensor
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits


@dataclasses.dataclass(frozen=True)
class LiveFunction:
    """A function's graph. Differentiating a function appends to its outputs, so `returns` counts its own."""

    graph: _tf.FuncGraph
    returns: int
    name: str | None = None
    definition: Callable[[], Any] | None = None
    """Gives the `FunctionDef` of the graph as it was traced."""

    @classmethod
    def of(cls, concrete: _tf.ConcreteFunction) -> LiveFunction:
        return cls(
            concrete.graph, len(concrete.function_type.flat_outputs), None, lambda: concrete.function_def
        )

    def read(self, pinned: Sequence[str] = ()) -> Body:
        """The body. Its outputs are the function's results, then its control outputs, then the rest."""
        graph = self.graph
        operations = graph.get_operations()
        ops = live.read(operations, refresh=True)
        if self.definition is not None and len(graph.outputs) > self.returns:
            ops = _as_traced(ops, self.definition())
        terms = {op.node_def.name: op for op in ops}
        inputs = tuple(terms[tensor.op.name] for tensor in graph.inputs)
        outputs: list[Value] = [
            make_tensor(terms[t.op.name], t.value_index) for t in graph.outputs[: self.returns]
        ]
        outputs += [terms[operation.name] for operation in self.control_outputs()]
        outputs += sinks(ops, inputs)
        body = Body(tuple(outputs), inputs, True, self.name, True, self.name is None, graph)
        return dataclasses.replace(body, outputs=(*outputs, *map(body.lookup, pinned))) if pinned else body

    def control_outputs(self) -> list[tf.Operation]:
        """The ops that run whether or not a result needs them. TensorFlow collects them in a set."""
        return sorted(self.graph.control_outputs, key=lambda operation: operation.name)

    def split_outputs(self, body: Body) -> tuple[Sequence[Value], Sequence[Value]]:
        """The results and the control outputs of an edited body."""
        end = self.returns + len(self.graph.control_outputs)
        return body.outputs[: self.returns], body.outputs[self.returns : end]


def _as_traced(ops: list[Op], definition: Any) -> list[Op]:
    """The ops of a function's graph without what differentiating it has added since.

    That makes calls and loops return their intermediate values too. A rewrite would have to keep those, and
    the zero gradient of one that overflows is `nan`.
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


def callee(op: Op, name: str) -> LiveFunction:
    """The graph of a function that `op` calls."""
    entry = op.node_def.library[name]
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


def _enterable(op: Op) -> list[str]:
    """The functions that `op` calls, less templates, and less those that stand for an op type."""
    names = op.node_def.callees()
    return [n for n in names if n != op.type and not _tf.definition(op.node_def.library[n]).signature.attr]


def called_bodies(mains: Iterable[Body]) -> Iterator[Body]:
    """The body of each function that `mains` call, however indirectly, once."""
    pending, seen = list(mains), set()
    for body in pending:
        for op in body.ops:
            for name in _enterable(op) if getattr(op.node_def, "library", None) is not None else ():
                if name not in seen:
                    seen.add(name)
                    pending.append(callee(op, name).read())
                    yield pending[-1]


class LiveEditor:
    """Applies an edit to live bodies, and to each function that they call."""

    def __init__(self, edit: Edit) -> None:
        self.edit = edit
        self._edited: dict[str, Any] = {}
        self._entered: set[str] = set()
        self._made: set[str] = set()

    def body(self, body: Body) -> Body:
        """The edited body, to be built in the graph that it came from."""
        if self.edit.enters_functions and any(op.node_def.library is not None for op in body.ops):
            body = map_ops(body, lambda op: _with_callees(op, self._edited_callee))
        return self.edit.apply(body)

    def portable(self, body: Body) -> tuple[Body, bool]:
        """The edited body, to be built in another graph, and whether the edit changed it."""
        detached = with_portable_gradients(body)
        edited = self.body(detached)
        return edited, edited is not detached

    def function_graph(self, function: LiveFunction, body: Body) -> tuple[_tf.FuncGraph, list[Any]]:
        """A new graph for `function` with an edited body, and what it captures that the old one did not."""
        old, new = function.graph, _tf.FuncGraph(function.graph.name)
        builder = Builder(new, old.graph_def_versions)
        body = self.with_own_branches(body)
        builder.build(body.ops)
        captured = list(new.captures)
        new.inputs = [*(builder.get(make_tensor(op, 0)) for op in body.inputs), *(t for _, t in captured)]
        results, effects = function.split_outputs(body)
        new.outputs = list(map(builder.get, results))
        new.control_outputs = list(dict.fromkeys(map(builder.get, effects)))
        pairs = [*zip(old.inputs, new.inputs, strict=False), *zip(old.outputs, new.outputs, strict=False)]
        _tf.copy_interface(old, new, {id(before): after for before, after in pairs})
        return new, [external for external, _ in captured]

    def concrete(self, concrete: _tf.ConcreteFunction) -> _tf.ConcreteFunction:
        """The edited function; `concrete` itself if the edit changes nothing."""
        function = LiveFunction.of(concrete)
        body, changed = self.portable(function.read(self.edit.outputs))
        return _tf.concrete_like(concrete, *self.function_graph(function, body)) if changed else concrete

    def inline(self, concrete: _tf.ConcreteFunction, arguments: Sequence[Any]) -> list[tf.Tensor]:
        """Add the edited body of `concrete` to the function being traced, and return its flat results."""
        function, graph = LiveFunction.of(concrete), tf.compat.v1.get_default_graph()
        body = self.with_own_branches(self.portable(function.read(self.edit.outputs))[0])
        builder = Builder(graph, function.graph.graph_def_versions)
        for op, tensor in zip(body.inputs, [*arguments, *concrete.captured_inputs], strict=True):
            builder.made[id(op)] = [tensor]
        for variable in concrete.variables:
            _tf.watch_variable(variable)
        if not function.graph.saveable:
            graph.mark_as_unsaveable(function.graph.saving_errors)
        results, effects = function.split_outputs(body)
        results, unneeded = _without_return_identities(body, results)
        builder.build([op for op in body.ops if id(op) not in unneeded])
        if effects:
            with graph.control_dependencies(list(map(builder.get, effects))):
                graph.control_outputs.append(tf.no_op("effects"))
        return list(map(builder.get, results))

    def with_own_branches(self, body: Body, reuses: bool = False) -> Body:
        """`body`, with a copy of each branch or loop body that an op would share with its original.

        Differentiating such an op defines a function named after each of its own, and two ops would define
        that name differently. `reuses` leaves alone the ops that exist, and are not built again.
        """

        def copied(op: Op, name: str) -> Any:
            if op.type in traits.CALLS or name in self._made or (reuses and op.source is not None):
                return None
            function = callee(op, name)
            return self._build_callee(op, function, with_portable_gradients(function.read()))

        calls = any(op.node_def.library is not None for op in body.ops)
        return map_ops(body, lambda op: _with_callees(op, copied)) if calls else body

    def _edited_callee(self, op: Op, name: str) -> Any:
        if name in self._entered and name not in self._edited:
            warn(f"The function {name!r} calls itself, and those calls are left alone.")
        elif name not in self._edited:
            self._entered.add(name)
            function = callee(op, name)
            body, changed = self.portable(function.read())
            self._edited[name] = self._build_callee(op, function, body) if changed else None
        return self._edited.get(name)

    def _build_callee(self, op: Op, function: LiveFunction, body: Body) -> Any:
        assert function.name is not None
        self._made.add(function.name)  # so that a branch that leads back to itself is copied only once
        graph, captured = self.function_graph(function, body)
        self._made.remove(function.name)
        if captured:
            raise MetaReificationError(f"A replacement cannot bring a variable into {function.name!r}.")
        new = _tf.make_function(graph, _tf.attributes(op.node_def.library[function.name]))
        self._made.add(new.name.decode())
        return new


def _with_callees(op: Op, new_callee: Callable[[Op, str], Any]) -> Op:
    """`op`, calling what `new_callee` gives in place of each function, where it gives anything."""
    names = _enterable(op) if op.node_def.library is not None else ()
    changed = {name: new for name in names if (new := new_callee(op, name)) is not None}
    if not changed:
        return op
    renames = {name: new.name.decode() for name, new in changed.items()}
    return relinked(
        op, renames, ChainMap({renames[n]: new for n, new in changed.items()}, op.node_def.library)
    )


def _without_return_identities(body: Body, results: Sequence[Any]) -> tuple[list[Tensor], set[int]]:
    """The results from before the `Identity` that tracing puts on each, since it will put on another."""
    consumed = {id(dep) for op in body.ops for dep in op.deps}

    def is_added(op: Op) -> bool:
        is_plain = not (op.control_inputs or op.node_def.attr.custom_gradient or id(op) in consumed)
        return op.type == "Identity" and op.node_def.name.startswith("Identity") and is_plain

    unneeded = {id(tensor.op) for tensor in results if is_added(tensor.op)}
    return [tensor.op.flat[0] if id(tensor.op) in unneeded else tensor for tensor in results], unneeded
