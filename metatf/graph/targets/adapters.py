"""One adapter for each kind of target. It opens the target into bodies, and closes them into that kind."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.program.body import Body, Edit, tidied, whole_graph
from metatf.graph.targets import references
from metatf.graph.targets.live_functions import LiveEditor, LiveFunction, called_bodies
from metatf.graph.targets.meta_graph import TFlowMetaGraph, import_meta_graph
from metatf.graph.targets.protos import copy_without
from metatf.graph.targets.stored_edits import edit_meta_graph, follow_edit
from metatf.meta.convert import live
from metatf.meta.convert.building import Builder
from metatf.meta.convert.conversion import metatize
from metatf.meta.convert.functions import definitions_for
from metatf.meta.convert.reification import reify_all
from metatf.meta.logic.stand_ins import StandIns
from metatf.meta.terms.core import Op, Tensor, Value
from metatf.meta.terms.variables import is_var

_LIVE = (_tf.SymbolicTensor, tf.Operation)


class Adapter(abc.ABC):
    """A target, seen as bodies of terms."""

    def __init__(self, target: Any) -> None:
        self.target = target

    @abc.abstractmethod
    def mains(self) -> list[Body]:
        """The main graph, and then the further meta graphs of a SavedModel or traces of a function."""

    @abc.abstractmethod
    def transform(self, edit: Edit) -> Any:
        """An edited copy, of the target's kind."""

    def bodies(self) -> list[Body]:
        """The main graphs, and then the functions' bodies."""
        mains = self.mains()
        return [*mains, *called_bodies(mains)]

    def results(self) -> Sequence[Value]:
        """What the target computes, for showing it."""
        return self.mains()[0].outputs

    def meta_graph(self) -> TFlowMetaGraph:
        """The target as a program of its own."""
        main = self.mains()[0]
        body = tidied(main, dataclasses.replace(main, named=True))
        versions = main.graph.graph_def_versions if main.graph else {"producer": tf.version.GRAPH_DEF_VERSION}
        return TFlowMetaGraph(
            body.ops, definitions_for(body.ops, {}), MetaGraphDef(graph_def={"versions": versions})
        )


class ValuesAdapter(Adapter):
    """A term, a tensor or an operation, or a nest of those."""

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.leaves = [part for leaf in tf.nest.flatten(target) for part in _components(leaf)]
        if any(isinstance(leaf, _tf.EagerTensor) for leaf in self.leaves):
            raise TargetError(
                "An eager tensor has no graph. Get one from `tf.function(f).get_concrete_function(...)`, "
                "or compute the tensor inside `with metatf.record() as r:` and use `r[tensor]`."
            )
        operations = [getattr(leaf, "op", leaf) for leaf in self.leaves if isinstance(leaf, _LIVE)]
        for graph in dict.fromkeys(operation.graph for operation in operations):
            live.read([operation for operation in operations if operation.graph is graph], refresh=True)
        self.terms = [metatize(leaf) for leaf in self.leaves if _is_value(leaf)]
        if not self.terms:
            hint = " Read the file with `metatf.load` first." if hasattr(target, "endswith") else ""
            hint = " Wrap it in `tf.function` first." if callable(target) else hint
            if hasattr(target, "signatures"):
                hint = " Pass one of its functions or signatures, or read its folder with `metatf.load`."
            raise TargetError(f"A {type(target).__name__} holds no graph, tensor or term.{hint}")
        self.stand_ins = StandIns()
        outputs = self.stand_ins.hide(self.terms)
        self.body = Body(outputs, named=False, graph=operations[0].graph if operations else None)

    def mains(self) -> list[Body]:
        return [self.body]

    def results(self) -> Sequence[Value]:
        return self.terms

    def transform(self, edit: Edit) -> Any:
        editor = LiveEditor(edit)
        edited = editor.portable(self.body)[0] if edit.detaches else editor.body(self.body)
        if edited is not self.body and not edit.detaches and self.body.graph is not None:
            edited = editor.with_own_branches(edited, reuses=True)
        terms = list(self.stand_ins.restore(edited.outputs))
        is_term = [type(leaf) in (Tensor, Op) or is_var(leaf) for leaf in self.leaves if _is_value(leaf)]
        wanted = [term for term, stays in zip(terms, is_term, strict=True) if not stays]
        if wanted and edit.detaches:
            builder = Builder(tf.Graph(), getattr(self.body.graph, "graph_def_versions", None))
            builder.build(Body(tuple(wanted)).ops)
            built = iter([builder.get(term) for term in wanted])
        else:
            built = iter(reify_all(wanted, self.body.graph))
        results = iter([term if stays else next(built) for term, stays in zip(terms, is_term, strict=True)])

        def rebuilt(leaf: Any) -> Any:
            parts = [next(results) if _is_value(part) else part for part in _components(leaf)]
            return (
                tf.nest.pack_sequence_as(leaf, parts, expand_composites=True)
                if _is_composite(leaf)
                else parts[0]
            )

        return tf.nest.map_structure(rebuilt, self.target)


def _is_value(leaf: Any) -> bool:
    return isinstance(leaf, (Tensor, Op, tf.Variable, *_LIVE)) or is_var(leaf)


def _is_composite(leaf: Any) -> bool:
    return isinstance(leaf, tf.SparseTensor | tf.RaggedTensor | tf.IndexedSlices)


def _components(leaf: Any) -> list[Any]:
    return tf.nest.flatten(leaf, expand_composites=True) if _is_composite(leaf) else [leaf]


class StoredAdapter(Adapter):
    """A `TFlowMetaGraph`, `GraphDef` or `MetaGraphDef`."""

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.graph = target if isinstance(target, TFlowMetaGraph) else TFlowMetaGraph.from_proto(target)

    def _graphs(self) -> list[TFlowMetaGraph]:
        bundle = self.graph.bundle
        return [self.graph, *(bundle.others if bundle and bundle.edits_others else ())]

    def mains(self) -> list[Body]:
        return [graph.body() for graph in self._graphs()]

    def bodies(self) -> list[Body]:
        functions = [function for graph in self._graphs() for function in graph.stored_functions.values()]
        return [*self.mains(), *(function.body for function in functions if function.body is not None)]

    def results(self) -> Sequence[Value]:
        infos = [info for s in self.graph.signatures.values() for _, info in sorted(s.outputs.items())]
        return [
            self.graph[i.name] for i in infos if i.name in self.graph and ":" in i.name
        ] or super().results()

    def meta_graph(self) -> TFlowMetaGraph:
        return self.graph

    def transform(self, edit: Edit) -> Any:
        edited = edit_meta_graph(self.graph, edit)
        if self.graph is self.target:
            return edited
        return edited.as_meta_graph_def() if isinstance(self.target, MetaGraphDef) else edited.as_graph_def()


class GraphAdapter(Adapter):
    """A `tf.Graph`, with its collections."""

    def __init__(self, target: tf.Graph) -> None:
        super().__init__(target)
        self.ops = live.read(target.get_operations(), refresh=True)
        self.shell = MetaGraphDef(graph_def={"versions": target.graph_def_versions})
        for key in target.get_all_collection_keys():
            if _tf.get_collection_proto_type(key) or _all_in_graph(target.get_collection(key)):
                _tf.add_collection_def(self.shell, key, graph=target)

    def _body(self, outputs: Sequence[str] = ()) -> Body:
        known = TFlowMetaGraph(self.ops, {}, self.shell)
        pinned = [known[name] for name in references.pinned_names(self.shell) if name in known]
        return whole_graph(self.ops, [*pinned, *map(known.__getitem__, outputs)], graph=self.target)

    def mains(self) -> list[Body]:
        return [self._body()]

    def meta_graph(self) -> TFlowMetaGraph:
        functions = {name: _tf.definition(f) for name, f in _tf.graph_functions(self.target).items()}
        return TFlowMetaGraph(self.ops, functions, self.shell, source=self.target)

    def transform(self, edit: Edit) -> tf.Graph:
        editor, body = LiveEditor(edit), self._body(edit.outputs)
        edited, _ = editor.portable(body)
        graph = tf.Graph()
        graph.seed = self.target.seed
        Builder(graph, self.target.graph_def_versions).build(edited.ops)
        shell = copy_without(self.shell)
        follow_edit(shell, edit, body, edited)
        import_meta_graph(shell, graph)
        self._copy_plain_collections(graph, shell)
        return graph

    def _copy_plain_collections(self, graph: tf.Graph, shell: MetaGraphDef) -> None:
        variables = {
            v.name: v
            for key in graph.collections
            for v in graph.get_collection(key)
            if isinstance(v, tf.Variable)
        }
        for key in self.target.get_all_collection_keys():
            items = self.target.get_collection(key)
            if key not in shell.collection_def:
                graph.get_collection_ref(key)[:] = items
            elif any(isinstance(item, tf.Variable) for item in items):
                # Outside TensorFlow's own keys, a variable is stored as its tensor.
                restored = graph.get_collection_ref(key)
                restored[:] = [variables.get(item.name, item) for item in restored]


def _all_in_graph(items: Iterable[Any]) -> bool:
    return all(isinstance(item, (tf.Variable, *_LIVE)) for item in items)


class ConcreteAdapter(Adapter):
    """A `ConcreteFunction`."""

    def traces(self) -> list[_tf.ConcreteFunction]:
        return [self.target]

    def mains(self) -> list[Body]:
        return [LiveFunction.of(concrete).read() for concrete in self.traces()]

    def results(self) -> Sequence[Value]:
        function = LiveFunction.of(self.traces()[0])
        results, effects = function.split_outputs(function.read())
        return results or effects

    def meta_graph(self) -> TFlowMetaGraph:
        graph = super().meta_graph()
        return TFlowMetaGraph(graph.ops, graph.functions, graph.shell, source=self.traces()[0])

    def transform(self, edit: Edit) -> Any:
        return LiveEditor(edit).concrete(self.target)


class ConcreteViewAdapter(ConcreteAdapter):
    """The `TFlowMetaGraph` of a `ConcreteFunction`, whose variables only that function can carry."""

    def __init__(self, target: TFlowMetaGraph) -> None:
        super().__init__(target.source)

    def transform(self, edit: Edit) -> TFlowMetaGraph:
        return ConcreteAdapter(super().transform(edit)).meta_graph()


class FunctionAdapter(ConcreteAdapter):
    """A `tf.function`. The graphs that it has are edited at once, and each later one as it is traced."""

    def __init__(self, target: _tf.Function, specs: Any = None) -> None:
        super().__init__(target)
        self.specs = specs

    def traces(self) -> list[_tf.ConcreteFunction]:
        traces = _tf.existing_traces(self.target)
        if not traces and self.specs is not None:
            traces = [self.target.get_concrete_function(self.specs)]
        if not traces:
            raise TargetError(
                "This function has no graph yet. Call it first, or pass `f.get_concrete_function(*inputs)`."
            )
        return traces

    def transform(self, edit: Edit) -> _tf.Function:
        original = self.target

        def edited(*args: Any, **kwargs: Any) -> Any:
            concrete = original.get_concrete_function(*args, **kwargs)
            if tf.executing_eagerly():  # under tf.config.run_functions_eagerly
                return LiveEditor(edit).concrete(concrete)(*args, **kwargs)
            results = LiveEditor(edit).inline(concrete, _tf.flat_arguments(concrete, args, kwargs))
            return concrete.function_type.pack_output(results)

        edited.__name__ = edited.__qualname__ = getattr(original, "__name__", "edited")
        edited.__doc__ = original.__doc__
        edited.__signature__ = _tf.python_signature(original)  # type: ignore[attr-defined]
        result = tf.function(edited, autograph=False, **_tf.function_options(original))
        if result.input_signature is not None:
            result.get_concrete_function()
            return result
        if self.specs is not None:
            with contextlib.suppress(TypeError, ValueError):  # the model needs more than its inputs
                self.traces()
        for args, kwargs in _tf.traced_signatures(original):
            result.get_concrete_function(*args, **kwargs)
        return result
