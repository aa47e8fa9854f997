"""Stored library functions: a `FunctionDef` to a body and back."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from metatf.errors import LoadError, MetaReificationError
from metatf.graph.program.body import Body, map_ops, sinks
from metatf.graph.targets.protos import copy_without, serialized
from metatf.meta.convert.functions import callees_of, function_references
from metatf.meta.convert.reading import CONTROL, Edge, NodeReader
from metatf.meta.convert.writing import NodeWriter, assign_names
from metatf.meta.terms import loops
from metatf.meta.terms.attrs import SHAPE_HINT
from metatf.meta.terms.core import Op, Tensor, make_op, original_of


class StoredFunction:
    """One function of a library. `pinned` names further tensors in it that must stay."""

    def __init__(self, proto: FunctionDef, library: Mapping[str, Any], pinned: Sequence[str] = ()) -> None:
        self.proto = proto
        self.library = library
        self.pinned = pinned
        self._unknown_ports: dict[str, list[str]] = {}

    @functools.cached_property
    def body(self) -> Body | None:
        """The function's ops; `None` for a template, whose dtypes and arities its callers choose."""
        if self.proto.signature.attr:
            return None
        try:
            return self._read()
        except LoadError as error:
            raise LoadError(f"In function {self.proto.signature.name!r}: {error}") from error

    def _read(self) -> Body:
        proto, reader = self.proto, NodeReader(self.library)
        nodes: dict[Any, Any] = {}
        for node in (*_argument_nodes(proto), *proto.node_def):
            reader.add(nodes, reader.node_def(node), [])
        for node in proto.node_def:
            nodes[node.name][1].extend(edge for text in node.input for edge in self._edges(text, nodes))
        try:
            returned = [
                self._edges(proto.ret.get(arg.name, ""), nodes)[0] for arg in proto.signature.output_arg
            ]
            ops = reader.connect(nodes, {})
            outputs: list[Any] = [ops[name].output(index) for name, index in returned]
            outputs += [ops[name] for _, name in sorted(proto.control_ret.items())]
        except (KeyError, IndexError, TypeError) as error:
            raise LoadError(f"It returns {error}, which is not in its body. Export it again.") from error
        outputs += [ops[node] for name in self.pinned if (node := name.partition(":")[0]) in ops]
        inputs = tuple(ops[arg.name] for arg in proto.signature.input_arg)
        outputs += sinks(list(ops.values()), inputs)
        return Body(
            tuple(outputs),
            inputs,
            function=proto.signature.name,
            has_arguments=True,
            is_primary=False,
            library=self.library,
        )

    def _edges(self, text: str, nodes: dict[Any, Any]) -> list[Edge]:
        """An input as a function's body writes it: `argument`, `^node`, `node:output:0` or `node:output`."""
        if text[:1] == "^":
            return [(text[1:], CONTROL)]
        name, _, port = text.partition(":")
        if not port or name not in nodes:
            return [(name, 0)]
        attr = nodes[name][0].attr
        if attr.schema.known:
            ports = attr.schema.ports(attr.get)
        else:
            ports = self._unknown_ports.setdefault(attr.schema.name, [])
            ports += [port] * (port not in ports)
        edges = [(name, i) for i, found in enumerate(ports) if port in (found, found.partition(":")[0])]
        if not edges:
            raise LoadError(f"Node {name!r} has no output {port!r}. Export the model again.")
        return edges

    def written(self, body: Body) -> FunctionDef:
        """The function with another body, whose inputs and first outputs are those of this one's."""
        proto = copy_without(self.proto, "node_def", "ret")
        names = assign_names(body.ops)
        arguments = set(map(id, body.inputs))

        def port(tensor: Tensor) -> str:
            op, attr = tensor.op, tensor.op.node_def.attr
            if op.op_def is loops.BACK_EDGE:
                return f"{attr['source']}:output:0"
            if id(op) in arguments:
                return names[id(op)]
            ports = attr.schema.ports(attr.get) if attr.schema.known else self._unknown_ports.get(op.type, [])
            if tensor.value_index >= len(ports):
                raise MetaReificationError(f"A function cannot use {op.type}: its outputs are not known.")
            return f"{names[id(op)]}:{ports[tensor.value_index]}"

        writer = NodeWriter(names, port)
        for op in loops.real(body.ops):
            if id(op) not in arguments:
                writer.write(proto.node_def.add(), op)
        for arg, tensor in zip(proto.signature.output_arg, body.outputs, strict=False):
            proto.ret[arg.name] = port(tensor)  # type: ignore[arg-type]
        proto.signature.is_stateful |= any(op.op_def.schema.stateful for op in loops.real(body.ops))
        return proto


def _argument_nodes(proto: FunctionDef) -> list[NodeDef]:
    listed = proto.attr["_input_shapes"].list.shape if "_input_shapes" in proto.attr else ()
    nodes = []
    for index, arg in enumerate(proto.signature.input_arg):
        node = NodeDef(name=arg.name, op="Placeholder", attr={"dtype": AttrValue(type=arg.type)})
        own = proto.arg_attr[index].attr if index in proto.arg_attr else {}
        shapes = own[SHAPE_HINT].list.shape if SHAPE_HINT in own else listed[index : index + 1]
        if shapes:
            node.attr["shape"].shape.CopyFrom(shapes[0])
        nodes.append(node)
    return nodes


def with_callers(library: Mapping[str, FunctionDef], changed: set[str]) -> list[str]:
    """The `changed` functions and all that call them, however indirectly."""
    callers: dict[str, list[str]] = {}
    for name, function in library.items():
        for callee in callees_of(function):
            callers.setdefault(callee, []).append(name)
    found = dict.fromkeys(sorted(changed))
    pending = list(found)
    for name in pending:
        for caller in callers.get(name, ()):
            if caller not in found:
                found[caller] = None
                pending.append(caller)
    return pending


def names_by_content(library: Mapping[str, FunctionDef], affected: Sequence[str]) -> dict[str, str]:
    """New names for edited functions. A process refuses, or silently reuses, a second body under one name."""
    digest = hashlib.sha256(b"".join(serialized(library[name]) for name in affected)).hexdigest()[:10]
    return {name: f"{name}_{digest}" for name in affected}


def rename_calls(node: NodeDef, renames: Mapping[str, str]) -> None:
    node.op = renames.get(node.op, node.op)
    for reference in function_references(node):
        reference.name = renames.get(reference.name, reference.name)


def renamed_function(function: FunctionDef, renames: Mapping[str, str]) -> FunctionDef:
    copy = copy_without(function)
    copy.signature.name = renames[function.signature.name]
    for node in copy.node_def:
        rename_calls(node, renames)
    for key in ("forward_function_name", "backward_function_name"):
        if key in copy.attr:
            partner = copy.attr[key].s.decode()
            copy.attr[key].s = renames.get(partner, partner).encode()
    return copy


def relinked(op: Op, renames: Mapping[str, str], library: Mapping[str, Any]) -> Op:
    """`op`, calling the renamed functions of `library`."""
    node = op.node_def
    if not any(name in renames for name in node.callees()):
        return op
    proto = node.to_proto()
    rename_calls(proto, renames)
    attr = NodeReader(library).node_def(proto).attr
    new = node.replace(attr=attr, library=library)
    if attr.op_def is not op.op_def:
        new = NodeReader(library).node_def(proto).replace(name=node.name)
    return make_op(attr.op_def, new, op.flat, op.control_inputs, None, original_of(op), op.shapes)


def relinked_body(body: Body, renames: Mapping[str, str], library: Mapping[str, Any]) -> Body:
    return map_ops(body, lambda op: relinked(op, renames, library)) if renames else body
