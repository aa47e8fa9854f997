"""The library functions that ops refer to. A library maps names to `FunctionDef`s or live functions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import NameAttrList
from tensorflow.core.framework.function_pb2 import FunctionDef, FunctionDefLibrary
from tensorflow.core.framework.node_def_pb2 import NodeDef

from metatf import _tf
from metatf.errors import MetaReificationError
from metatf.meta.terms.core import Op
from metatf.meta.terms.node_def import Library


def function_references(node: NodeDef) -> Iterator[NameAttrList]:
    """Each `NameAttrList` in a node's attrs."""
    pending = [node.attr[key] for key in sorted(node.attr)]
    for value in pending:
        for reference in [value.func] if value.HasField("func") else value.list.func:
            yield reference
            pending += reference.attr.values()


def callees_of(function: FunctionDef) -> list[str]:
    """Every name in a function's body that may be another function's."""
    names = [node.op for node in function.node_def]
    names += [reference.name for node in function.node_def for reference in function_references(node)]
    return list(dict.fromkeys(names))


def definitions(library: Library, names: Iterable[str]) -> dict[str, FunctionDef]:
    """The named functions and all that they call."""
    found: dict[str, FunctionDef] = {}
    pending = [(name, library) for name in names]
    for name, scope in pending:
        if name in scope and name not in found:
            found[name] = _tf.definition(scope[name])
            inner = {child.name.decode(): child for child in _atomic_children(scope[name])}
            pending += [(callee, inner if callee in inner else scope) for callee in callees_of(found[name])]
    return found


def _atomic_children(entry: FunctionDef | _tf.AtomicFunction) -> list[_tf.AtomicFunction]:
    return [child for child in getattr(entry, "children", ()) if isinstance(child, _tf.AtomicFunction)]


def definitions_for(ops: Iterable[Op], present: Library) -> dict[str, FunctionDef]:
    """The functions that `ops` need and that are not `present`."""
    found: dict[str, FunctionDef] = {}
    for op in ops:
        if op.op_def.schema.is_function and op.node_def.callees():
            _check_same(op, op.type, present.get(op.type) or found.get(op.type))
        missing = [name for name in op.node_def.callees() if name not in present and name not in found]
        if missing:
            found |= definitions(op.node_def.library or {}, missing)
    return {name: function for name, function in found.items() if name not in present}


def install(ops: Iterable[Op], graph: tf.Graph | None) -> None:
    """Add the functions that `ops` call, and their gradient functions, to `graph` or to the eager context."""
    present = {} if graph is None else _tf.graph_functions(graph)
    live: dict[str, _tf.AtomicFunction] = {}
    stored: dict[str, FunctionDef] = {}
    for op in ops:
        library, names = op.node_def.library or {}, op.node_def.callees()
        for name in names:
            entry = library[name]
            if name in present:
                _check_same(op, name, present[name])
            elif isinstance(entry, FunctionDef):
                stored |= {} if name in stored else definitions(library, [name])
            elif name not in live:
                live[name] = entry
                if not isinstance(entry, _tf.AtomicFunction):  # an imported one does not list what it needs
                    needed = [*callees_of(_tf.definition(entry)), entry.grad_func_name]
                    names += [other for other in needed if other in library]
    missing = [function for name, function in stored.items() if name not in present and name not in live]
    if live or missing:
        _tf.add_functions(graph, live.values(), FunctionDefLibrary(function=missing))


def _check_same(op: Op, name: str, present: FunctionDef | _tf.AtomicFunction | None) -> None:
    """Raise if the graph already has a different function under the name that `op` calls."""

    def outline(entry: FunctionDef | _tf.AtomicFunction) -> list[tuple[str, str]]:
        return sorted((node.name, node.op) for node in _tf.definition(entry).node_def)

    wanted = (op.node_def.library or {})[name]
    if present is not None and present is not wanted and outline(present) != outline(wanted):
        raise MetaReificationError(
            f"{op.type} calls {name!r}, but the graph has another function of that name."
        )
