"""`find_variables` and `get_collection`: questions about a program's state."""

from __future__ import annotations

import gc
import itertools
import re
from collections.abc import Iterable
from typing import TypeAlias

import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.program.state import resource_of
from metatf.graph.targets import Adapter, Target, adapter_for
from metatf.graph.targets.live_state import handle_of
from metatf.meta.convert.conversion import metatize
from metatf.meta.terms import postorder, rare_collections
from metatf.meta.terms.core import Op, Tensor, Value, make_tensor, original_of
from metatf.ops import traits

FoundVariable: TypeAlias = tf.Variable | tf.Tensor | Tensor


@rare_collections()
def find_variables(target: Target, trainable: bool | None = None) -> list[FoundVariable]:
    """The variables that `target` depends on, each once, in a stable order.

    It follows data edges, control edges, captures and function bodies.

    Args:
        target: Any target.
        trainable: `True` or `False` keeps only the variables that are, or are not, trainable.

    Returns:
        `tf.Variable`s, ready for `tf.gradients` or an optimizer. A variable in a loaded file comes as a
        term, and one in a live graph that has no `tf.Variable`, as after `import_graph_def`, as its tensor.

    Raises:
        TargetError: if `trainable` is given, and the target does not record that of one of its variables.
    """
    adapter = adapter_for(target)
    owners = _Owners(adapter)
    found: dict[object, FoundVariable] = {}
    for op in _state_ops(adapter, owners):
        variable = owners.variable_of(op)
        if variable is None and op.type in traits.VARIABLES:
            found.setdefault(
                resource_of(op), op.source.outputs[0] if owners.is_live(op) else make_tensor(op, 0)
            )
        elif variable is not None:
            found.setdefault(id(variable), variable)
    if trainable is None:
        return list(found.values())
    stored = adapter.stored.state.variables if adapter.stored else {}
    flags = {name: each.trainable for name, each in stored.items()}
    return [variable for variable in found.values() if _is_trainable(variable, flags) == trainable]


def _is_trainable(variable: FoundVariable, flags: dict[str, bool | None]) -> bool:
    flag = variable.trainable if isinstance(variable, tf.Variable) else flags.get(variable.op.name)
    if flag is None:
        raise TargetError(
            f"The target does not record whether {variable.name!r} is trainable. Leave out `trainable`, "
            "or pass a whole MetaGraphDef or SavedModel."
        )
    return bool(flag)


def _state_ops(adapter: Adapter, owners: _Owners) -> list[Op]:
    """The variable ops and captures that the target reaches, also through captures into outer graphs."""
    whole = adapter.stored.ops if adapter.stored else ()
    roots: list[Value] = [*whole, *(value for body in adapter.bodies() for value in body.outputs)]
    reached: set[int] = set()
    state: list[Op] = []
    while roots:
        ops = postorder(roots, lambda op: id(op) in reached)
        state += [op for op in ops if op.type in traits.VARIABLES or op.type in traits.INPUTS]
        outer = [owners.captured_by(op) for op in ops if op.type in traits.INPUTS]
        roots = [metatize(tensor) for tensor in outer if isinstance(tensor, _tf.SymbolicTensor)]
        if roots:
            reached.update(map(id, ops))
    # Tracing orders control inputs by their addresses, so the order of the walk can differ between runs.
    graphs = dict.fromkeys(made.graph for made in map(original_of, state) if made is not None)
    created = (id(operation) for graph in graphs for operation in graph.get_operations())
    position = dict(zip(created, itertools.count()))
    return sorted(state, key=lambda op: position.get(id(original_of(op)), -1))


class _Owners:
    """Finds the `tf.Variable` behind a variable's op or a captured handle. Neither refers to it."""

    def __init__(self, adapter: Adapter) -> None:
        self._live = {program.main.graph for program in adapter.programs()}
        self._graphs: set[tf.Graph] = set()
        self._captures: dict[int, tf.Tensor] = {}
        self._variables: dict[int, tf.Variable] = {}
        self._searched_heap = False
        for concrete in adapter.traces():
            # A restored function's captures are bound to it, not to its graph.
            pairs = zip(concrete.inputs[::-1], concrete.captured_inputs[::-1], strict=False)
            self._captures.update((id(inner.op), outer) for inner, outer in pairs)

    def is_live(self, op: Op) -> bool:
        return isinstance(op.source, tf.Operation) and op.source.graph in self._live

    def captured_by(self, op: Op) -> tf.Tensor | None:
        """The tensor from outside its function that a placeholder stands for, or `None`."""
        if type(op.source) is tuple:
            return op.source[0]
        made = original_of(op)
        if made is not None:
            self._visit(made.graph)
        return self._captures.get(id(made))

    def variable_of(self, op: Op) -> tf.Variable | None:
        if type(op.source) is tuple and isinstance(op.source[-1], tf.Variable):
            return op.source[-1]
        handle, made = self.captured_by(op), original_of(op)
        if op.type in traits.VARIABLES and made is not None:
            handle = made
        elif not (isinstance(handle, _tf.EagerTensor) and handle.dtype == tf.resource):
            return None
        if id(handle) not in self._variables and not self._searched_heap:
            # TensorFlow lists no variable that is only assigned to, or that was kept out of the collections.
            self._searched_heap = True
            self._add(gc.get_objects())
        return self._variables.get(id(handle))

    def _visit(self, graph: tf.Graph) -> None:
        if graph in self._graphs:
            return
        self._graphs.add(graph)
        for key in graph.get_all_collection_keys():
            self._add(graph.get_collection(key))
        if isinstance(graph, _tf.FuncGraph):
            self._add([*graph.variables, *_tf.watched_variables(graph)])
            for outer, inner in graph.captures:
                self._captures.setdefault(id(getattr(inner, "op", inner)), outer)

    def _add(self, objects: Iterable[object]) -> None:
        kinds: dict[type, bool] = {}
        for found in objects:
            kind = type(found)
            if kind not in kinds:
                # What `assign` returns is a second `tf.Variable` on the same handle, of a private class.
                kinds[kind] = tf.Variable in kind.__mro__ and not kind.__name__.startswith("_")
            if kinds[kind] and (handle := handle_of(found)) is not None:
                # A function captures one copy of a distributed variable, and an optimizer needs the whole.
                whole = getattr(handle, "_distributed_container", lambda: None)()
                self._variables.setdefault(id(handle), found if whole is None else whole)


def get_collection(graph: Target, key: str, scope: str | None = None, *, exact: bool = False) -> list[object]:
    """The items of a collection, as `tf.compat.v1.get_collection` gives them.

    Args:
        graph: A graph, or any target that has one. For a loaded file, variables and tensors come as terms.
        key: The collection's name, such as `"trainable_variables"`.
        scope: Keeps the items whose name starts with a match of this regular expression.
        exact: Takes `scope` as the whole name of a scope or node, so that `"net"` leaves out `net_old/w`.
    """
    items = _items(adapter_for(graph), key)
    if not scope:
        return items
    try:
        wanted = re.compile(re.escape(scope.rstrip("/")) + "(/|:|$)" if exact else scope)
    except re.error as error:
        raise TargetError(
            f"The scope {scope!r} is not a regular expression: {error}. Pass exact=True to take it as a name."
        ) from error
    return [item for item in items if (name := _name_of(item)) is not None and wanted.match(name)]


def _items(adapter: Adapter, key: str) -> list[object]:
    if stored := adapter.stored:
        return [
            stored[item.variable_name] if isinstance(item, VariableDef) else item
            for item in stored.collections.get(key, ())
        ]
    live = adapter.programs()[0].main.graph
    if live is None:
        raise TargetError("A term has no collections. Pass the graph that it came from.")
    return list(live.get_collection(key))


def _name_of(item: object) -> str | None:
    """An item's name. A stored queue runner or context keeps it in a field of another name."""
    names = (getattr(item, field, None) for field in ("name", "queue_name", "context_name"))
    return next((name for name in names if isinstance(name, str)), None)
