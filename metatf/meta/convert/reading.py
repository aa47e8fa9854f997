"""`NodeDef`s to terms, in bulk."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef

from metatf import _tf
from metatf.errors import LoadError
from metatf.meta.terms import loops
from metatf.meta.terms.attrs import Attrs, is_large
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor, make_op, make_tensor
from metatf.meta.terms.node_def import TFlowMetaNodeDef, make_node_def
from metatf.meta.terms.symbol import TFlowMetaOpDef, remember
from metatf.ops import traits

CONTROL = -1
Edge = tuple[Any, int]
"""The name of an input's node, and the index of its output or `CONTROL`."""
Nodes = dict[Any, tuple[TFlowMetaNodeDef, list[Edge]]]


def parse_input(text: str) -> Edge:
    """An input as a `GraphDef` writes it: `name`, `name:1` or `^name`."""
    if text[:1] == "^":
        return text[1:], CONTROL
    name, colon, index = text.rpartition(":")
    return (name, int(index)) if colon and index.isdecimal() and len(index) < 10 else (text, 0)


class NodeReader:
    """Reads the nodes of one graph or function body. Nodes with equal attrs come to share them."""

    def __init__(self, library: Mapping[str, Any], make: Callable[..., Op] = make_op) -> None:
        self.library = library
        self.make = make
        self._shared: dict[bytes, tuple[Attrs, str, Any, bytes]] = {}
        self._op_defs: dict[str, TFlowMetaOpDef] = {}

    def node_def(self, proto: NodeDef, spelling: tuple[int, ...] = ()) -> TFlowMetaNodeDef:
        """The term for one node. It copies all but weights, so later changes to `proto` do not reach it."""
        if proto.op == "Const" and "value" in proto.attr and is_large(proto.attr["value"]):
            bare = NodeDef(attr={key: value for key, value in proto.attr.items() if key != "value"})
            for field, value in proto.ListFields():
                if field.name not in ("attr", "name", "input"):
                    bare.MergeFrom(NodeDef(**{field.name: value}))
            fields = self._fields(bare, {"value": proto.attr["value"]})
        else:
            bare = NodeDef()
            bare.CopyFrom(proto)
            bare.ClearField("name")
            bare.ClearField("input")
            key = bare.SerializeToString(deterministic=True)
            fields = self._shared.get(key) or self._shared.setdefault(key, self._fields(bare, {}))
        attr, device, library, extra = fields
        return make_node_def(attr.op_def.name, proto.name, attr, device, None, library, extra, spelling)

    def _fields(self, bare: NodeDef, large: dict[str, AttrValue]) -> tuple[Attrs, str, Any, bytes]:
        op_type, device = bare.op, bare.device
        op_def = self._op_defs.get(op_type)
        if op_def is None:
            entry = self.library.get(op_type)
            op_def = TFlowMetaOpDef(op_type if entry is None else _tf.definition(entry).signature)
            self._op_defs[op_type] = op_def
        bare.ClearField("op")
        bare.ClearField("device")
        wire = bare.SerializeToString(deterministic=True)
        bare.ClearField("attr")
        extra = bare.SerializeToString(deterministic=True)
        # Fields are serialized in order, and all those that are left come after the attrs.
        attr = Attrs.from_wire(op_def, wire[: len(wire) - len(extra)], large)
        return attr, device, self.library if op_def.schema.may_call else None, extra

    @rare_collections()
    def graph(self, protos: Iterable[NodeDef], built: dict[Any, Op] | None = None) -> dict[str, Op]:
        """The ops of a `GraphDef`'s nodes, by name and in order. They may use the ops in `built`."""
        built = {} if built is None else built
        names: dict[str, None] = {}
        waiting: Nodes = {}
        # Most nodes read only the first outputs of earlier ones, and are built at once from this table.
        first_outputs: dict[str, Tensor] = {}
        for proto in protos:
            inputs = proto.input[:]
            flat: tuple[Tensor, ...] | None
            try:
                flat, spelling = tuple([first_outputs[text] for text in inputs]), []
            except KeyError:
                flat, spelling = None, [at for at, text in enumerate(inputs) if text[-2:] == ":0"]
            node_def = self.node_def(proto, tuple(spelling))
            name, schema = node_def.name, node_def.attr.schema
            if name in names:
                raise _repeated(name)
            names[name] = None
            # Control-flow nodes are built last, once the cycles of their loops have been cut.
            if flat is not None and not schema.is_flow:
                op = self._checked(node_def, flat, ())
            else:
                edges = list(map(parse_input, inputs))
                if schema.is_flow or not all(source in built for source, _ in edges):
                    waiting[name] = node_def, edges
                    continue
                op = self._op(node_def, edges, built)
            built[name] = op
            if schema.outputs:
                first_outputs[name] = make_tensor(op, 0)
        self.connect(waiting, built)
        return {name: built[name] for name in names}

    @staticmethod
    def add(nodes: Nodes, node_def: TFlowMetaNodeDef, edges: list[Edge]) -> None:
        if node_def.name in nodes:
            raise _repeated(node_def.name)
        nodes[node_def.name] = node_def, edges

    def connect(self, nodes: Nodes, built: dict[Any, Op]) -> dict[str, Op]:
        """Build each node after its inputs, whatever their order."""
        names = list(nodes)
        if not traits.NEXT_ITERATIONS.isdisjoint(self._op_defs):
            _cut_cycles(nodes)
        entered: set[Any] = set()
        for first in names:
            pending = [first]
            while pending:
                name = pending[-1]
                if name in built:
                    pending.pop()
                    continue
                node_def, edges = nodes[name]
                missing = [source for source, _ in edges if source not in built]
                if not missing:
                    built[pending.pop()] = self._op(node_def, edges, built)
                    continue
                if name in entered:
                    raise LoadError(f"Node {name!r} depends on itself, outside a loop. Export it again.")
                entered.add(name)
                for source in missing:
                    if source not in nodes:
                        raise LoadError(
                            f"Node {name!r} has the input {source!r}, but no node has that name. "
                            "Restore that node, or remove the nodes that use it."
                        )
                pending += missing
        return {name: built[name] for name in names}

    def _op(self, node_def: TFlowMetaNodeDef, edges: list[Edge], built: dict[Any, Op]) -> Op:
        flat, controls = [], []
        unknown = False
        for name, index in edges:
            source = built[name]
            if index == CONTROL:
                controls.append(source)
                continue
            schema = source.op_def.schema
            unknown = unknown or not schema.known
            if (index or not schema.outputs) and source.dtypes is not None and index >= len(source.dtypes):
                raise LoadError(f"Node {node_def.name!r} uses {name}:{index}, which that node lacks.")
            flat.append(make_tensor(source, index))
        if unknown:
            flat = _with_expected_dtypes(node_def, flat)
        return self._checked(node_def, tuple(flat), tuple(controls))

    def _checked(self, node_def: TFlowMetaNodeDef, flat: tuple[Tensor, ...], controls: tuple[Op, ...]) -> Op:
        op_def = node_def.attr.op_def
        schema = op_def.schema
        if schema.has_list_input:
            schema.group(flat, node_def.attr.get)
        elif schema.known and len(flat) != len(schema.inputs):
            raise LoadError(
                f"Node {node_def.name!r} has {len(flat)} inputs; a {schema.name} takes {len(schema.inputs)}."
            )
        return self.make(op_def, node_def, flat, controls)


def _repeated(name: str) -> LoadError:
    return LoadError(f"Two nodes are named {name!r}. Give one of them another name.")


def _with_expected_dtypes(node_def: TFlowMetaNodeDef, flat: list[Tensor]) -> list[Tensor]:
    """Give the outputs of unknown ops the dtypes that their consumer declares."""
    attr = node_def.attr
    dtypes = [dtype for arg in attr.schema.inputs for dtype in arg.dtypes(attr.get) or ()]
    if len(dtypes) != len(flat):
        return flat
    return [
        make_tensor(t.op, t.value_index, dtype) if t.dtype is None and isinstance(dtype, tf.DType) else t
        for t, dtype in zip(flat, dtypes, strict=True)
    ]


def _cut_cycles(nodes: Nodes) -> None:
    """Cut each version 1 loop at its back edge, by adding the marker nodes of `loops` under tuple keys."""

    def type_of(name: Hashable) -> str | None:
        return nodes[name][0].op if name in nodes else None

    def frame_of(name: Hashable) -> str | None:
        for _ in range(16):
            if type_of(name) in traits.ENTERS:
                return nodes[name][0].attr.get("frame_name")
            name = next((source for source, _ in nodes.get(name, ((), ()))[1] if type(source) is str), None)
        return None

    for name, (node_def, edges) in list(nodes.items()):
        for position, (source, index) in enumerate(edges if node_def.op in traits.MERGES else ()):
            if index != CONTROL and type_of(source) in traits.NEXT_ITERATIONS:
                nodes["back", source] = loops.back_edge(source), []
                edges[position] = ("back", source), 0
                body = nodes.setdefault(("body", frame_of(name)), (loops.loop_body(), []))
                body[1].append((source, CONTROL))
    for name, (node_def, edges) in nodes.items():
        if node_def.op in traits.EXITS and ("body", frame_of(name)) in nodes:
            edges.append((("body", frame_of(name)), CONTROL))


def mark_legacy_placeholders(ops: Iterable[Op], producer: int) -> None:
    """Up to producer version 21, a placeholder's scalar shape stands for an unknown one."""
    for op in ops if producer <= 21 else ():
        if op.type == "Placeholder" and getattr(op.node_def.attr.get("shape"), "rank", None) == 0:
            remember(op, "shapes", (None,))
