"""Reads a `FunctionDef` into terms."""

from __future__ import annotations

import dataclasses

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from metatf import _tf
from metatf.errors import LoadError, TermError
from metatf.meta.convert.reading import CONTROL, Edge, NodeReader, Nodes
from metatf.meta.terms.attrs import SHAPE_HINT
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor
from metatf.meta.terms.node_def import Library, TFlowMetaNodeDef


@dataclasses.dataclass(frozen=True, eq=False)
class FunctionTerms:
    """The body of a library function."""

    arguments: tuple[Op, ...]
    """A placeholder for each argument."""
    results: tuple[Tensor, ...]
    effects: tuple[Op, ...]
    """The control outputs, in the order of their names."""
    ops: dict[str, Op]
    unknown_ports: dict[str, list[str]]
    """For each op type that TensorFlow does not know, how the body names its outputs."""


@rare_collections()
def read_function(proto: FunctionDef, library: Library) -> FunctionTerms:
    """The terms of a function that is no template."""
    reader = NodeReader(library)
    nodes: Nodes = {}
    unknown_ports: dict[str, list[str]] = {}
    for node in (*_argument_nodes(proto), *proto.node_def):
        reader.add(nodes, reader.node_def(node), [])
    for node in proto.node_def:
        for text in node.input:
            nodes[node.name][1].extend(_edges(text, nodes, unknown_ports))
    signature = proto.signature
    returned = [_edges(proto.ret.get(arg.name, ""), nodes, unknown_ports)[0] for arg in signature.output_arg]
    ops = reader.connect(nodes, {})
    try:
        results = tuple(ops[name].output(index) for name, index in returned)
        effects = tuple(ops[name] for _, name in sorted(proto.control_ret.items()))
    except (KeyError, TermError) as error:
        raise LoadError(f"It returns {error}, which is not in its body. Export it again.") from error
    arguments = tuple(ops[arg.name] for arg in signature.input_arg)
    return FunctionTerms(arguments, results, effects, ops, unknown_ports)


def called_function(node: TFlowMetaNodeDef, name: str) -> FunctionTerms | None:
    """The body of a function that `node` calls; `None` if it is missing, damaged or a template."""
    if node.library is None or name not in node.library:
        return None
    entry, bodies = node.library[name], node.attr.bodies
    if name not in bodies or bodies[name][0] is not entry:
        proto = _tf.definition(entry)
        try:
            bodies[name] = entry, None if proto.signature.attr else read_function(proto, node.library)
        except LoadError:
            bodies[name] = entry, None
    return bodies[name][1]


def _edges(text: str, nodes: Nodes, unknown_ports: dict[str, list[str]]) -> list[Edge]:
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
        ports = unknown_ports.setdefault(attr.schema.name, [])
        if port not in ports:
            ports.append(port)
    edges: list[Edge] = [(name, i) for i, each in enumerate(ports) if port in (each, each.partition(":")[0])]
    if not edges:
        raise LoadError(f"Node {name!r} has no output {port!r}. Export the model again.")
    return edges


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
