"""An adapter for each kind of target. It reads the target as programs, and writes them back."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.program.body import Body, tidied, whole_graph
from metatf.graph.program.gradients import with_portable_gradients
from metatf.graph.program.program import DEFAULT_SIGNATURE, Program, Signature
from metatf.graph.targets import concrete_functions, references
from metatf.graph.targets.live_functions import LiveLibrary
from metatf.graph.targets.live_state import with_live_values
from metatf.graph.targets.meta_graph import TFlowMetaGraph, import_meta_graph
from metatf.graph.targets.protos import copy_without
from metatf.graph.targets.saved_model.state_reading import read_state
from metatf.graph.targets.stored_edits import edit_meta_graph, follow_edit
from metatf.graph.targets.types import Target
from metatf.meta.convert import live
from metatf.meta.convert.building import Builder
from metatf.meta.convert.conversion import metatize
from metatf.meta.convert.functions import definitions_for
from metatf.meta.convert.reification import reify_all
from metatf.meta.logic.stand_ins import StandIns
from metatf.meta.terms.core import Op, Tensor, Value
from metatf.meta.terms.variables import is_var

Change = Callable[[Program], Program]
Kind = TypeVar("Kind")

_LIVE = (_tf.SymbolicTensor, tf.Operation)


class Adapter(abc.ABC, Generic[Kind]):
    """A target, seen as programs."""

    def __init__(self, target: Kind) -> None:
        self.target = target

    @abc.abstractmethod
    def programs(self) -> list[Program]:
        """One program; or one for each meta graph of a SavedModel, or each trace of a function."""

    @abc.abstractmethod
    def edited(self, change: Change) -> Kind:
        """A target of the same kind, with `change` made to each program. It keeps their signatures' keys."""

    def remade(self, change: Change) -> Kind:
        """The same for the one program that the target stands for. `change` may give it other signatures."""
        return self.edited(change)

    def detached(self, change: Change) -> Kind:
        """`edited`, with tensors in a graph of their own. Every other kind has one anyway."""
        return self.edited(change)

    def bodies(self) -> list[Body]:
        """The main graphs, and then the functions' bodies."""
        lists = [program.bodies() for program in self.programs()]
        functions = {body.function: body for bodies in lists for body in bodies[1:]}
        return [*(bodies[0] for bodies in lists), *functions.values()]

    def results(self) -> Sequence[Value]:
        """What the target computes, for showing it."""
        program = self.programs()[0]
        main = program.main
        if main.has_arguments:
            return main.results or main.effects
        tensors = [
            value for value in program.outputs_of(*program.signatures.values()) if isinstance(value, Tensor)
        ]
        return tensors or main.outputs

    def meta_graph(self) -> TFlowMetaGraph:
        """The target as a graph of its own."""
        main = self.programs()[0].main
        body = _named(main)
        versions = main.graph.graph_def_versions if main.graph else {"producer": tf.version.GRAPH_DEF_VERSION}
        shell = MetaGraphDef(graph_def={"versions": versions})
        return TFlowMetaGraph(body.ops, definitions_for(body.ops, {}), shell)


def _named(body: Body) -> Body:
    return tidied(body, dataclasses.replace(body, named=True))


class ValuesAdapter(Adapter[Target]):
    """A term, a tensor or an operation, or a nest of those."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        leaves = [part for leaf in tf.nest.flatten(target) for part in _components(leaf)]
        if any(isinstance(leaf, _tf.EagerTensor) for leaf in leaves):
            raise TargetError(
                "An eager tensor has no graph. Get one from `tf.function(f).get_concrete_function(...)`, "
                "or compute the tensor inside `with metatf.record() as r:` and use `r[tensor]`."
            )
        operations = [getattr(leaf, "op", leaf) for leaf in leaves if isinstance(leaf, _LIVE)]
        for graph in dict.fromkeys(operation.graph for operation in operations):
            live.read([operation for operation in operations if operation.graph is graph], refresh=True)
        self.values = list(filter(_is_value, leaves))
        self.terms = list(map(metatize, self.values))
        if not self.terms:
            raise TargetError(f"A {type(target).__name__} holds no graph, tensor or term.{_advice(target)}")
        self.stand_ins = StandIns()
        results = self.stand_ins.hide(self.terms)
        self.body = Body(results, named=False, graph=operations[0].graph if operations else None)

    def programs(self) -> list[Program]:
        return [Program(self.body, LiveLibrary())]

    def results(self) -> Sequence[Value]:
        return self.terms

    def edited(self, change: Change) -> Target:
        new = change(Program(self.body, LiveLibrary(for_editing=True)))
        return self._packed(self._in_their_graph(new, new.main.results, self._stay_terms()))

    def remade(self, change: Change) -> Target:
        main, library = _named(self.body), LiveLibrary(for_editing=True)
        inputs = tuple(op for op in main.ops if op.type == "Placeholder")
        main = dataclasses.replace(main, inputs=inputs)
        keys = concrete_functions.keys_of(self.target)
        keys = keys if len(keys) == len(main.results) else [f"output_{i}" for i in range(len(main.results))]
        outputs = {key: str(value.name) for key, value in zip(keys, main.results, strict=True)}
        signature = Signature({op.name: f"{op.name}:0" for op in inputs}, outputs)
        state = with_live_values(read_state(main, library, MetaGraphDef(), None, {}), main)
        new = change(Program(main, library, {DEFAULT_SIGNATURE: signature}, state))
        results = new.outputs_of(new.signature())
        if list(new.signature().outputs) == keys:
            return self._packed(self._in_their_graph(new, results, self._stay_terms()))
        values = self._in_their_graph(new, results, [all(self._stay_terms())] * len(results))
        return dict(zip(new.signature().outputs, values, strict=True))

    def detached(self, change: Change) -> Target:
        new = change(Program(with_portable_gradients(self.body), LiveLibrary(for_editing=True)))
        terms, stay = list(self.stand_ins.restore(new.main.results)), self._stay_terms()
        builder = Builder(tf.Graph(), getattr(self.body.graph, "graph_def_versions", None))
        builder.build(Body(tuple(term for term, stays in zip(terms, stay, strict=True) if not stays)).ops)
        return self._packed(
            [term if stays else builder.get(term) for term, stays in zip(terms, stay, strict=True)]
        )

    def _stay_terms(self) -> list[bool]:
        return [type(value) in (Tensor, Op) or is_var(value) for value in self.values]

    def _in_their_graph(self, new: Program, results: Sequence[Value], stay: Sequence[bool]) -> list[Target]:
        """Each result as a term, or built in the graph that the target is in."""
        if new.main is not self.body and self.body.graph is not None:
            assert isinstance(new.library, LiveLibrary)
            results = new.library.with_own_branches(Body(tuple(results), named=False), reuses=True).results
        terms = list(self.stand_ins.restore(results))
        wanted = [term for term, stays in zip(terms, stay, strict=True) if not stays]
        built = iter(reify_all(wanted, self.body.graph))
        return [term if stays else next(built) for term, stays in zip(terms, stay, strict=True)]

    def _packed(self, values: Iterable[Target]) -> Target:
        remaining = iter(values)

        def rebuilt(leaf: object) -> object:
            parts = [next(remaining) if _is_value(part) else part for part in _components(leaf)]
            return (
                tf.nest.pack_sequence_as(leaf, parts, expand_composites=True)
                if _is_composite(leaf)
                else parts[0]
            )

        return tf.nest.map_structure(rebuilt, self.target)


def _advice(target: object) -> str:
    if hasattr(target, "signatures"):
        return " Pass one of its functions or signatures, or read its folder with `metatf.load`."
    if callable(target):
        return " Wrap it in `tf.function` first."
    return " Read the file with `metatf.load` first." if hasattr(target, "endswith") else ""


def _is_value(leaf: object) -> bool:
    return isinstance(leaf, (Tensor, Op, tf.Variable, *_LIVE)) or is_var(leaf)


def _is_composite(leaf: object) -> bool:
    return isinstance(leaf, tf.SparseTensor | tf.RaggedTensor | tf.IndexedSlices)


def _components(leaf: object) -> list[object]:
    return tf.nest.flatten(leaf, expand_composites=True) if _is_composite(leaf) else [leaf]


class StoredAdapter(Adapter[TFlowMetaGraph | GraphDef | MetaGraphDef]):
    """A `TFlowMetaGraph`, `GraphDef` or `MetaGraphDef`."""

    def __init__(self, target: TFlowMetaGraph | GraphDef | MetaGraphDef) -> None:
        super().__init__(target)
        self.graph = target if isinstance(target, TFlowMetaGraph) else TFlowMetaGraph.from_proto(target)

    def programs(self) -> list[Program]:
        bundle = self.graph.bundle
        others = bundle.others if bundle and bundle.edits_others else ()
        return [
            self.graph.program(),
            *(dataclasses.replace(each.program(), is_primary=False) for each in others),
        ]

    def bodies(self) -> list[Body]:
        lists = [program.bodies() for program in self.programs()]
        return [*(bodies[0] for bodies in lists), *(body for bodies in lists for body in bodies[1:])]

    def meta_graph(self) -> TFlowMetaGraph:
        return self.graph

    def edited(self, change: Change) -> TFlowMetaGraph | GraphDef | MetaGraphDef:
        return self._as_its_kind(edit_meta_graph(self.graph, change))

    def remade(self, change: Change) -> TFlowMetaGraph | GraphDef | MetaGraphDef:
        return self._as_its_kind(edit_meta_graph(self.graph, change, edits_others=False))

    def _as_its_kind(self, edited: TFlowMetaGraph) -> TFlowMetaGraph | GraphDef | MetaGraphDef:
        if self.graph is self.target:
            return edited
        return edited.as_meta_graph_def() if isinstance(self.target, MetaGraphDef) else edited.as_graph_def()


class GraphAdapter(Adapter[tf.Graph]):
    """A `tf.Graph`, with its collections."""

    def __init__(self, target: tf.Graph) -> None:
        super().__init__(target)
        self.ops = live.read(target.get_operations(), refresh=True)
        self.shell = MetaGraphDef(graph_def={"versions": target.graph_def_versions})
        with target.as_default():  # a variable cannot describe itself in eager mode
            for key in target.get_all_collection_keys():
                if _tf.get_collection_proto_type(key) or _all_in_graph(target.get_collection(key)):
                    _tf.add_collection_def(self.shell, key, graph=target)

    def _program(self, for_editing: bool = False) -> Program:
        known = TFlowMetaGraph(self.ops, {}, self.shell)
        pinned = [known[name] for name in references.pinned_names(self.shell) if name in known]
        main, library = whole_graph(self.ops, pinned, graph=self.target), LiveLibrary(for_editing)
        state = with_live_values(read_state(main, library, self.shell, None, {}), main)
        return Program(with_portable_gradients(main) if for_editing else main, library, state=state)

    def programs(self) -> list[Program]:
        return [self._program()]

    def meta_graph(self) -> TFlowMetaGraph:
        functions = {name: _tf.definition(f) for name, f in _tf.graph_functions(self.target).items()}
        return TFlowMetaGraph(self.ops, functions, self.shell, source=self.target)

    def edited(self, change: Change) -> tf.Graph:
        old = self._program(for_editing=True)
        new, shell = change(old), copy_without(self.shell)
        assert isinstance(new.library, LiveLibrary)
        graph = tf.Graph()
        graph.seed = self.target.seed
        new.library.built(follow_edit(shell, old, new), Builder(graph, self.target.graph_def_versions))
        shell.ClearField("signature_def")
        import_meta_graph(shell, graph)
        self._copy_plain_collections(graph)
        return graph

    def _copy_plain_collections(self, graph: tf.Graph) -> None:
        restored = [item for key in graph.collections for item in graph.get_collection(key)]
        variables = {item.name: item for item in restored if isinstance(item, tf.Variable)}
        for key in self.target.get_all_collection_keys():
            items = self.target.get_collection(key)
            if key not in self.shell.collection_def:
                graph.get_collection_ref(key)[:] = items
            elif any(isinstance(item, tf.Variable) for item in items):
                # Outside TensorFlow's own keys, a variable is stored as its tensor.
                graph.get_collection_ref(key)[:] = [
                    variables.get(t.name, t) for t in graph.get_collection(key)
                ]


def _all_in_graph(items: Iterable[object]) -> bool:
    return all(isinstance(item, (tf.Variable, *_LIVE)) for item in items)


class ConcreteAdapter(Adapter[_tf.ConcreteFunction]):
    """A `ConcreteFunction`."""

    def traces(self) -> list[_tf.ConcreteFunction]:
        return [self.target]

    def programs(self) -> list[Program]:
        return list(map(concrete_functions.program_of, self.traces()))

    def meta_graph(self) -> TFlowMetaGraph:
        graph = super().meta_graph()
        return TFlowMetaGraph(graph.ops, graph.functions, graph.shell, source=self.traces()[0])

    def edited(self, change: Change) -> _tf.ConcreteFunction:
        return _edited_concrete(self.target, change)


def _edited_concrete(concrete: _tf.ConcreteFunction, change: Change) -> _tf.ConcreteFunction:
    old = concrete_functions.program_of(concrete, for_editing=True)
    return concrete_functions.written(concrete, old, change(old))


class ConcreteViewAdapter(ConcreteAdapter):
    """The `TFlowMetaGraph` of a `ConcreteFunction`, whose variables only that function can carry."""

    def __init__(self, target: TFlowMetaGraph) -> None:
        super().__init__(target.source)

    def edited(self, change: Change) -> TFlowMetaGraph:
        return ConcreteAdapter(super().edited(change)).meta_graph()


class FunctionAdapter(ConcreteAdapter):
    """A `tf.function`. The graphs that it has are edited at once, and each later one as it is traced."""

    def __init__(self, target: _tf.Function, specs: object = None) -> None:
        super().__init__(target)
        self.specs = specs
        """What a Keras model takes."""

    def traces(self) -> list[_tf.ConcreteFunction]:
        traces = _tf.existing_traces(self.target)
        if not traces and self.specs is not None:
            traces = [self.target.get_concrete_function(self.specs)]
        if not traces:
            raise TargetError(
                "This function has no graph yet. Call it first, or pass `f.get_concrete_function(*inputs)`."
            )
        return traces

    def only_trace(self) -> _tf.ConcreteFunction:
        traces = self.traces()
        # Exporting a function traces it again for the same arguments.
        if any(each.structured_input_signature != traces[0].structured_input_signature for each in traces):
            raise TargetError(
                f"This takes one ConcreteFunction, and the function has {len(traces)}. "
                "Pass `f.get_concrete_function(*inputs)`."
            )
        return traces[0]

    def edited(self, change: Change) -> _tf.Function:
        original = self.target
        options = _tf.function_options(original)
        result = _function(
            original, original.get_concrete_function, change, _tf.python_signature(original), options
        )
        if result.input_signature is not None:
            result.get_concrete_function()
            return result
        if self.specs is not None:
            with contextlib.suppress(TypeError, ValueError):  # the model needs more than its inputs
                self.traces()
        for args, kwargs in _tf.traced_signatures(original):
            result.get_concrete_function(*args, **kwargs)
        return result

    def remade(self, change: Change) -> _tf.Function:
        concrete = _edited_concrete(self.only_trace(), change)
        args, kwargs = concrete.structured_input_signature
        only_tensors = not kwargs and all(isinstance(leaf, tf.TypeSpec) for leaf in tf.nest.flatten(args))
        options = _tf.function_options(self.target) | {"input_signature": args if only_tensors else None}
        parameters = [inspect.Parameter(p.name, p.kind) for p in concrete.function_type.parameters.values()]
        result = _function(
            self.target,
            lambda *_, **__: concrete,
            lambda program: program,
            inspect.Signature(parameters),
            options,
        )
        result.get_concrete_function(*args, **kwargs)
        return result


def _function(
    original: _tf.Function,
    trace_for: Callable[..., _tf.ConcreteFunction],
    change: Change,
    signature: inspect.Signature,
    options: dict[str, object],
) -> _tf.Function:
    """A `tf.function` whose graph for some arguments is `trace_for` those, changed."""

    def edited(*args: object, **kwargs: object) -> object:
        concrete = trace_for(*args, **kwargs)
        if tf.executing_eagerly():  # under tf.config.run_functions_eagerly
            return _edited_concrete(concrete, change)(*args, **kwargs)
        program = change(concrete_functions.program_of(concrete, for_editing=True))
        results = concrete_functions.traced(concrete, program, _tf.flat_arguments(concrete, args, kwargs))
        return concrete.function_type.pack_output(results)

    edited.__name__ = edited.__qualname__ = getattr(original, "__name__", "edited")
    edited.__doc__ = original.__doc__
    edited.__signature__ = signature  # type: ignore[attr-defined]
    return tf.function(edited, autograph=False, **options)
