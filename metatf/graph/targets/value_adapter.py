"""The adapter for terms, tensors and nests of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.program.body import Body
from metatf.graph.program.program import DEFAULT_SIGNATURE, Program, applied
from metatf.graph.targets.adapter import LIVE_VALUES, Adapter, ProgramEdit, with_names
from metatf.graph.targets.live_functions import LiveLibrary
from metatf.graph.targets.live_state import with_live_values
from metatf.graph.targets.result_keys import by_key, signature_for
from metatf.graph.targets.saved_model.state_reading import read_state
from metatf.graph.targets.types import Target
from metatf.meta.convert import live, metatize
from metatf.meta.convert.building import Builder
from metatf.meta.convert.reification import reify_all
from metatf.meta.logic.stand_ins import StandIns
from metatf.meta.terms import Op, Tensor, Value, is_var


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
        operations = [getattr(leaf, "op", leaf) for leaf in leaves if isinstance(leaf, LIVE_VALUES)]
        for graph in dict.fromkeys(operation.graph for operation in operations):
            live.read([operation for operation in operations if operation.graph is graph], refresh=True)
        values = list(filter(_is_value, leaves))
        self.terms = list(map(metatize, values))
        self.stay = [type(value) in (Tensor, Op) or is_var(value) for value in values]
        """For each value, whether it was given as a term, and so comes back as one."""
        if not self.terms:
            raise TargetError(f"A {type(target).__name__} holds no graph, tensor or term.{_advice(target)}")
        self.stand_ins = StandIns()
        results = self.stand_ins.hide(self.terms)
        self.body = Body(results, named=False, graph=operations[0].graph if operations else None)

    def programs(self) -> list[Program]:
        return [Program(self.body, LiveLibrary())]

    def results(self) -> Sequence[Value]:
        return self.terms

    def edited(self, change: ProgramEdit) -> Target:
        library = LiveLibrary(for_editing=True)
        new = applied(change, Program(library.prepared_in_place(self.body), library))
        new = new.with_main(library.gradients.restored(new.main))
        return self._packed(self._in_their_graph(new, new.main.results, self.stay))

    def remade(self, change: ProgramEdit) -> Target:
        library = LiveLibrary(for_editing=True)
        main = with_names(library.prepared_in_place(self.body))
        inputs = tuple(op for op in main.ops if op.type == "Placeholder")
        main = dataclasses.replace(main, inputs=inputs)
        signature = signature_for({op.name: f"{op.name}:0" for op in inputs}, self.target, main.results)
        state = with_live_values(read_state(main, library, MetaGraphDef(), None, {}), main)
        new = applied(change, Program(main, library, {DEFAULT_SIGNATURE: signature}, state))
        new = new.with_main(library.gradients.restored(new.main))
        results = new.outputs_of(new.signature())
        if list(new.signature().outputs) == list(signature.outputs):
            return self._packed(self._in_their_graph(new, results, self.stay))
        values = self._in_their_graph(new, results, [all(self.stay)] * len(results))
        return by_key(new.signature(), values)

    def detached(self, change: ProgramEdit) -> Target:
        library = LiveLibrary(for_editing=True)
        new = applied(change, Program(library.prepared(self.body), library))
        builder = Builder(tf.Graph(), getattr(self.body.graph, "graph_def_versions", None))
        pairs = list(zip(self.stand_ins.restore(new.main.results), self.stay, strict=True))
        builder.build(Body(tuple(term for term, stays in pairs if not stays)).ops)
        return self._packed(term if stays else builder.get(term) for term, stays in pairs)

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
            if not _is_composite(leaf):
                return parts[0]
            return tf.nest.pack_sequence_as(leaf, parts, expand_composites=True)

        return tf.nest.map_structure(rebuilt, self.target)


def _advice(target: object) -> str:
    if hasattr(target, "signatures"):
        return " Pass one of its functions or signatures, or read its folder with `metatf.load`."
    if callable(target):
        return " Wrap it in `tf.function` first."
    return " Read the file with `metatf.load` first." if hasattr(target, "endswith") else ""


def _is_value(leaf: object) -> bool:
    return isinstance(leaf, (Tensor, Op, tf.Variable, *LIVE_VALUES)) or is_var(leaf)


def _is_composite(leaf: object) -> bool:
    return isinstance(leaf, tf.SparseTensor | tf.RaggedTensor | tf.IndexedSlices)


def _components(leaf: object) -> list[object]:
    return tf.nest.flatten(leaf, expand_composites=True) if _is_composite(leaf) else [leaf]
