"""`TFlowMetaGraph`: the term for a whole program."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType

import numpy as np
import tensorflow as tf
from google.protobuf.message import Message
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef

from metatf import _tf
from metatf.errors import MetaReificationError, MetaTFError
from metatf.graph.program.body import Body, distinct, lookup, whole_graph
from metatf.graph.program.places import Place, locate
from metatf.graph.program.program import Program
from metatf.graph.program.state import State, Weights
from metatf.graph.targets import references
from metatf.graph.targets.bundle import Bundle, SourceFile
from metatf.graph.targets.function_defs import StoredFunction, StoredLibrary
from metatf.graph.targets.protos import Chunk, copy_without, field, serialized, tensor_attr_chunks
from metatf.graph.targets.saved_gradients import SavedGradients
from metatf.graph.targets.saved_model.objects import Objects
from metatf.graph.targets.saved_model.signatures import read_signatures
from metatf.graph.targets.saved_model.state_reading import read_state
from metatf.graph.targets.saved_model.stored_objects import StoredObjects
from metatf.meta.convert.reading import NodeReader, mark_legacy_placeholders, parse_input
from metatf.meta.convert.writing import NodeWriter
from metatf.meta.facts import mark_fed
from metatf.meta.terms import Op, Value, loops, op_of
from metatf.meta.terms.symbol import TFlowMetaSymbol
from metatf.ops import traits


class TFlowMetaGraph(TFlowMetaSymbol):
    """A whole program: ops, functions, collections and signatures. `mt(graph)` and `load` give one.

    `graph["node"]` is an op's term, and `graph["node:0"]` a tensor's. Any other place serves too: a
    signature's key, a match, or a name inside a function.
    """

    base = tf.Graph
    ground = True
    ops: tuple[Op, ...]
    """The ops of the main graph."""
    functions: Mapping[str, FunctionDef]
    """The function library, by name."""
    shell: MetaGraphDef
    """The `MetaGraphDef`, without its nodes and functions."""
    bundle: Bundle | None
    file: SourceFile | None = None
    """The file with a SavedModel's graph, if `load` gave this very object."""
    source: tf.Graph | _tf.ConcreteFunction | None
    order: Sequence[Op]
    """The ops with inputs first and the markers of loops, if that order is at hand."""

    def __init__(
        self,
        ops: Iterable[Op],
        functions: Mapping[str, FunctionDef],
        shell: MetaGraphDef,
        bundle: Bundle | None = None,
        source: tf.Graph | _tf.ConcreteFunction | None = None,
        order: Sequence[Op] = (),
    ) -> None:
        self.__dict__.update(ops=tuple(loops.without_markers(ops)), functions=MappingProxyType(functions))
        self.__dict__.update(shell=shell, bundle=bundle, source=source, order=order)

    @classmethod
    def from_proto(cls, proto: GraphDef | MetaGraphDef, bundle: Bundle | None = None) -> TFlowMetaGraph:
        """Read a `GraphDef` or `MetaGraphDef`. Weights stay in it; all else is copied."""
        graph_def = proto if isinstance(proto, GraphDef) else proto.graph_def
        shell = MetaGraphDef() if proto is graph_def else copy_without(proto, "graph_def")
        shell.graph_def.CopyFrom(copy_without(graph_def, "node", "library"))
        if graph_def.HasField("library"):
            shell.graph_def.library.CopyFrom(copy_without(graph_def.library, "function"))
        functions = {f.signature.name: copy_without(f) for f in graph_def.library.function}
        built: dict[object, Op] = {}
        ops = NodeReader(functions).graph(graph_def.node, built).values()
        mark_legacy_placeholders(ops, graph_def.versions.producer)
        return cls(ops, functions, shell, bundle, order=list(built.values()))

    def with_bundle(self, bundle: Bundle, file: SourceFile | None = None) -> TFlowMetaGraph:
        graph = TFlowMetaGraph((), {}, self.shell)
        graph.__dict__.update(self.__dict__, bundle=bundle, file=file)
        for read_from_the_bundle in "state", "stored_objects", "second_keys":
            graph.__dict__.pop(read_from_the_bundle, None)
        return graph

    def meta_graphs(self) -> list[TFlowMetaGraph]:
        """This graph and the others of its SavedModel, in the order of the file."""
        others, at = (self.bundle.others, self.bundle.position) if self.bundle else ((), 0)
        return [*others[:at], self, *others[at:]]

    @property
    def signatures(self) -> dict[str, SignatureDef]:
        """A copy of each `SignatureDef`, by key."""
        return {key: copy_without(self.shell.signature_def[key]) for key in sorted(self.shell.signature_def)}

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(self.shell.meta_info_def.tags)

    @property
    def collections(self) -> dict[str, list[Value | Message | str | bytes | float]]:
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

    def _term_for(self, name: str) -> Value | str:
        with contextlib.suppress(MetaTFError):
            return lookup(self.by_name, name)
        return name

    @property
    def inputs(self) -> tuple[Op, ...]:
        """The placeholders."""
        return self.body().inputs

    @property
    def outputs(self) -> tuple[Op, ...]:
        """The nodes that signatures and collections name, and those that nothing consumes."""
        return distinct(map(op_of, self.body().outputs))

    @functools.cached_property
    def by_name(self) -> dict[str, Op]:
        return {op.node_def.name: op for op in self.ops}

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        """The value of each stored variable, by its node's name. A value is read when it is asked for."""
        variables, used = self.state.variables, self.objects.by_node
        taken = {*self.second_keys.values(), *(variables[name].key for name in used if name in variables)}
        return Weights(
            {name: each for name, each in variables.items() if name in used or each.key not in taken}
        )

    def __getitem__(self, place: Place) -> Value:
        if isinstance(place, str) and parse_input(place)[0] in self.by_name:
            return lookup(self.by_name, place)
        return locate(self.program(), place).value

    def __contains__(self, name: str) -> bool:
        node, index = parse_input(name)
        op = self.by_name.get(node)
        return op is not None and (not index or 0 < index < len(op.dtypes or range(2**31)))

    def body(self) -> Body:
        """The main graph."""
        return self._main

    @functools.cached_property
    def _main(self) -> Body:
        names = [name for name in references.pinned_names(self.shell) if name in self]
        nodes = [self.by_name[parse_input(name)[0]] for name in names]
        pinned = [self[name] if op.outputs else op for name, op in zip(names, nodes, strict=True)]
        live = self.ops[0].obj if self.ops and self.ops[0].source is not None else None
        named = [self.by_name[name] for name in references.fed_nodes(self.shell) if name in self.by_name]
        fed = [op for op in named if op.type not in traits.INPUTS]
        for op in fed:
            mark_fed(op)
        return whole_graph(
            self.ops,
            pinned,
            order=self.order,
            graph=None if live is None else live.graph,
            fed=frozenset(op.name for op in fed),
            library=self.functions,
        )

    @functools.cached_property
    def stored_functions(self) -> dict[str, StoredFunction]:
        """The library, less the functions that only repeat the main graph for `tf.saved_model.load`."""
        captured = references.captured_tensors(self.shell)
        return {
            name: StoredFunction(function, self.functions, captured.get(name, ()))
            for name, function in self.functions.items()
            if not name.startswith(references.DERIVED)
        }

    def library(self) -> StoredLibrary:
        """The functions, ready for an edit. A saver's are not editable, since only a Session runs them."""
        saver = self.shell.saver_def
        names = [name for name in (saver.restore_op_name, saver.save_tensor_name) if name and name in self]
        calls = [self.by_name[parse_input(name)[0]] for name in names if self.shell.object_graph_def.nodes]
        fixed = [name for op in calls for name in op.node_def.callees()]
        return StoredLibrary(self.stored_functions, SavedGradients(self.shell), fixed)

    @functools.cached_property
    def objects(self) -> Objects:
        signatures = read_signatures(self.shell, self.body())
        return Objects(self.shell.object_graph_def, self.body(), self.library(), self.functions, signatures)

    @functools.cached_property
    def stored_objects(self) -> StoredObjects:
        return StoredObjects(self.objects, self.bundle)

    @functools.cached_property
    def state(self) -> State:
        state = read_state(self.body(), self.library(), self.shell, self.bundle, self.objects.trainable)
        return self.stored_objects.completed(state)

    @functools.cached_property
    def second_keys(self) -> dict[str, str]:
        """By node, the key in the object graph of each served variable that the checkpoint holds twice."""
        return self.stored_objects.second_keys(self.state)

    def program(self, is_primary: bool = True) -> Program:
        parts = self.body(), self.library(), self.objects.signatures, self.state, self.objects.exports
        return Program(*parts, is_primary=is_primary)

    def _fill(self, graph_def: GraphDef, functions: Iterable[str]) -> None:
        writer, add = NodeWriter(), graph_def.node.add
        for op in self.ops:
            writer.write(add(), op)
        if self.functions:
            graph_def.library.function.extend(self.functions[name] for name in functions)

    def as_graph_def(self) -> GraphDef:
        """A new `GraphDef` of the nodes and functions."""
        graph_def = copy_without(self.shell.graph_def)
        self._fill(graph_def, self.stored_functions)
        return graph_def

    def as_meta_graph_def(self) -> MetaGraphDef:
        """A new `MetaGraphDef`, with the signatures and collections too."""
        meta_graph_def = copy_without(self.shell)
        self._fill(meta_graph_def.graph_def, self.functions)
        return meta_graph_def

    def graph_def_chunks(self) -> Iterator[Chunk]:
        """The serialized `GraphDef` in pieces, so that only one weight at a time is copied."""
        return self._chunks(self.stored_functions)

    def _chunks(self, functions: Iterable[str]) -> Iterator[Chunk]:
        writer = NodeWriter()
        for op in self.ops:
            node = NodeDef()
            large = writer.write_without_weights(node, op)
            chunks: list[Chunk] = [serialized(node)]
            for key, value in large.items():
                chunks += field(5, *field(1, key.encode()), *field(2, *tensor_attr_chunks(value)))
            yield from field(1, *chunks)
        for name in functions:
            yield from field(2, *field(1, serialized(self.functions[name])))
        yield serialized(self.shell.graph_def)

    def meta_graph_def_chunks(self) -> list[Chunk]:
        """The serialized `MetaGraphDef` in pieces."""
        return [serialized(copy_without(self.shell, "graph_def")), *field(2, *self._chunks(self.functions))]

    @property
    def obj(self) -> tf.Graph | _tf.ConcreteFunction | None:
        return self.__dict__.get("became") or self.source

    def reify(self) -> tf.Graph | _tf.ConcreteFunction:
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

    def _content(self) -> tuple[object, ...]:
        return self.shell, dict(self.functions), {node.name: node for node in self.as_graph_def().node}

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, TFlowMetaGraph) and self._content() == other._content())

    def __hash__(self) -> int:
        return hash(frozenset(self.by_name))

    def __reduce__(self) -> tuple[object, ...]:
        return TFlowMetaGraph.from_proto, (self.as_meta_graph_def(), self.bundle)

    def __repr__(self) -> str:
        counts = f"{len(self.ops)} ops, {len(self.functions)} functions"
        return f"TFlowMetaGraph({counts}, {len(self.shell.signature_def)} signatures)"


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
