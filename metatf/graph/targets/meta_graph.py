"""`TFlowMetaGraph`: the term for a whole program."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef

from metatf import _tf
from metatf.errors import MetaReificationError, MetaTFError
from metatf.graph.program.body import Body, lookup, whole_graph
from metatf.graph.targets import references
from metatf.graph.targets.bundle import Bundle
from metatf.graph.targets.function_defs import StoredFunction
from metatf.graph.targets.protos import copy_without, field, serialized
from metatf.meta.convert.reading import NodeReader, mark_legacy_placeholders, parse_input
from metatf.meta.convert.writing import NodeWriter
from metatf.meta.terms import loops
from metatf.meta.terms.core import Op, Value, op_of
from metatf.meta.terms.symbol import TFlowMetaSymbol
from metatf.ops import traits


class TFlowMetaGraph(TFlowMetaSymbol):
    """A whole program: ops, functions, collections and signatures. `mt(graph)` and `load` give one.

    `graph["node"]` is an op's term, and `graph["node:0"]` a tensor's.
    """

    base = tf.Graph
    ground = True
    ops: tuple[Op, ...]
    """The ops of the main graph."""
    functions: Mapping[str, FunctionDef]
    """The function library, by name."""
    shell: MetaGraphDef
    """All but the nodes and the functions."""
    bundle: Bundle | None
    source: Any
    order: Sequence[Op]

    def __init__(
        self,
        ops: Iterable[Op],
        functions: Mapping[str, FunctionDef],
        shell: MetaGraphDef,
        bundle: Bundle | None = None,
        source: Any = None,
        order: Sequence[Op] = (),
    ) -> None:
        fields = {
            "functions": MappingProxyType(functions),
            "shell": shell,
            "bundle": bundle,
            "source": source,
        }
        self.__dict__.update(fields, ops=tuple(loops.real(ops)), order=order)

    @classmethod
    def from_proto(cls, proto: GraphDef | MetaGraphDef, bundle: Bundle | None = None) -> TFlowMetaGraph:
        """Read a `GraphDef` or `MetaGraphDef`. Weights stay in it; all else is copied."""
        graph_def = proto if isinstance(proto, GraphDef) else proto.graph_def
        shell = MetaGraphDef() if proto is graph_def else copy_without(proto, "graph_def")
        shell.graph_def.CopyFrom(copy_without(graph_def, "node", "library"))
        if graph_def.HasField("library"):
            shell.graph_def.library.CopyFrom(copy_without(graph_def.library, "function"))
        functions = {f.signature.name: copy_without(f) for f in graph_def.library.function}
        built: dict[Any, Op] = {}
        ops = NodeReader(functions).graph(graph_def.node, built).values()
        mark_legacy_placeholders(ops, graph_def.versions.producer)
        return cls(ops, functions, shell, bundle, order=list(built.values()))

    def with_bundle(self, bundle: Bundle) -> TFlowMetaGraph:
        graph = TFlowMetaGraph((), {}, self.shell)
        graph.__dict__.update(self.__dict__, bundle=bundle)
        return graph

    @property
    def signatures(self) -> dict[str, SignatureDef]:
        """A copy of each `SignatureDef`, by key."""
        return {key: copy_without(self.shell.signature_def[key]) for key in sorted(self.shell.signature_def)}

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(self.shell.meta_info_def.tags)

    @property
    def collections(self) -> dict[str, list[Any]]:
        """Each collection's items: terms for nodes, messages such as `VariableDef`, and plain values."""
        found = {}
        for key in sorted(self.shell.collection_def):
            collection = self.shell.collection_def[key]
            kind = collection.WhichOneof("kind")
            items = list(getattr(collection, kind).value) if kind else []
            for position, message in references.collection_protos(key, collection):
                items[position] = message
            found[key] = [self._term_for(name) for name in items] if kind == "node_list" else items
        return found

    def _term_for(self, name: str) -> Any:
        with contextlib.suppress(MetaTFError):
            return self[name]
        return name

    @property
    def inputs(self) -> tuple[Op, ...]:
        """The placeholders."""
        return self.body().inputs

    @property
    def outputs(self) -> tuple[Op, ...]:
        """The nodes that signatures and collections name, and those that nothing consumes."""
        return tuple({id(op): op for op in map(op_of, self.body().outputs)}.values())

    @functools.cached_property
    def by_name(self) -> dict[str, Op]:
        return {op.node_def.name: op for op in self.ops}

    def __getitem__(self, name: str) -> Value:
        return lookup(self.by_name, name)

    def __contains__(self, name: str) -> bool:
        node, index = parse_input(name)
        return node in self.by_name and (
            not index or 0 < index < len(self.by_name[node].dtypes or range(2**31))
        )

    def body(self, outputs: Sequence[str] = ()) -> Body:
        """The main graph, with `outputs` among its outputs."""
        names = [name for name in references.pinned_names(self.shell) if name in self]
        pinned = [
            self[name if self.by_name[parse_input(name)[0]].outputs else parse_input(name)[0]]
            for name in names
        ]
        graph = (
            self.ops[0].obj.graph if self.ops and self.ops[0].source is not None and self.ops[0].obj else None
        )
        fed_ops = [self.by_name[name] for name in references.fed_nodes(self.shell) if name in self.by_name]
        fed = frozenset(op.node_def.name for op in fed_ops if op.type not in traits.INPUTS)
        return whole_graph(
            self.ops,
            [*pinned, *map(self.__getitem__, outputs)],
            order=self.order,
            graph=graph,
            fed=fed,
            library=self.functions,
        )

    @functools.cached_property
    def stored_functions(self) -> dict[str, StoredFunction]:
        captured = references.captured_tensors(self.shell)
        return {
            name: StoredFunction(f, self.functions, captured.get(name, ()))
            for name, f in self.functions.items()
        }

    def _fill(self, graph_def: GraphDef) -> None:
        writer, add = NodeWriter(), graph_def.node.add
        for op in self.ops:
            writer.write(add(), op)
        if self.functions:
            graph_def.library.function.extend(self.functions.values())

    def as_graph_def(self) -> GraphDef:
        """A new `GraphDef` of the nodes and functions."""
        graph_def = copy_without(self.shell.graph_def)
        self._fill(graph_def)
        return graph_def

    def as_meta_graph_def(self) -> MetaGraphDef:
        """A new `MetaGraphDef`, with the signatures and collections too."""
        meta_graph_def = copy_without(self.shell)
        self._fill(meta_graph_def.graph_def)
        return meta_graph_def

    def graph_def_chunks(self) -> Iterator[bytes]:
        """The serialized `GraphDef` in pieces, so that only one weight at a time is copied."""
        writer = NodeWriter()
        for op in self.ops:
            node = NodeDef()
            large = writer.write_without_weights(node, op)
            chunks = [serialized(node)]
            for key, value in large.items():
                chunks += field(5, *field(1, key.encode()), *field(2, *_weight_chunks(value)))
            yield from field(1, *chunks)
        for function in self.functions.values():
            yield from field(2, *field(1, serialized(function)))
        yield serialized(self.shell.graph_def)

    def meta_graph_def_chunks(self) -> list[bytes]:
        """The serialized `MetaGraphDef` in pieces."""
        return [serialized(copy_without(self.shell, "graph_def")), *field(2, *self.graph_def_chunks())]

    @property
    def obj(self) -> Any:
        return self.__dict__.get("became") or self.source

    def reify(self) -> Any:
        """What it was read from; else a new `tf.Graph`, with the collections."""
        if self.obj is None:
            self.__dict__["became"] = self.new_graph()
        return self.obj

    def new_graph(self) -> tf.Graph:
        """A `tf.Graph` of its own, with the collections."""
        return import_meta_graph(self.as_meta_graph_def(), tf.Graph())

    def reset(self) -> None:
        self.__dict__.update(source=None, became=None)

    def validate_objs(self) -> None:
        for op in self.outputs:
            op.validate_objs()

    def _content(self) -> tuple[Any, ...]:
        return self.shell, dict(self.functions), {node.name: node for node in self.as_graph_def().node}

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, TFlowMetaGraph) and self._content() == other._content())

    def __hash__(self) -> int:
        return hash(frozenset(self.by_name))

    def __reduce__(self) -> tuple[Any, ...]:
        return TFlowMetaGraph.from_proto, (self.as_meta_graph_def(), self.bundle)

    def __repr__(self) -> str:
        counts = f"{len(self.ops)} ops, {len(self.functions)} functions"
        return f"TFlowMetaGraph({counts}, {len(self.shell.signature_def)} signatures)"


def _weight_chunks(value: Any) -> list[bytes]:
    """A serialized tensor attr. Serializing it whole would copy its content twice, not once."""
    rest = serialized(copy_without(value.tensor, "tensor_content"))
    content = value.tensor.tensor_content
    return field(8, rest, *(field(4, content) if content else ()))


def import_meta_graph(proto: MetaGraphDef, graph: tf.Graph) -> tf.Graph:
    """Add the nodes and collections of `proto`, which this uses up, to `graph`."""
    try:
        # The importer parses the version, and fails on ones such as "0.12.head".
        if not proto.meta_info_def.tensorflow_version.split(".")[-1][:1].isdigit():
            proto.meta_info_def.ClearField("tensorflow_version")
        with graph.as_default():
            _tf.import_scoped_meta_graph(proto)
    except (ValueError, TypeError, KeyError, tf.errors.OpError) as error:
        raise MetaReificationError(f"TensorFlow cannot import this graph: {error}") from error
    return graph
