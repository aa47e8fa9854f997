"""Relates a SavedModel's object graph, which is what `tf.saved_model.load` runs, to its main graph."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Collection, Container, Iterator, Mapping

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObject, SavedObjectGraph

from metatf.graph.program.body import Body
from metatf.graph.program.calls import functions_of
from metatf.graph.program.library import FunctionLibrary
from metatf.graph.program.program import Export, Signature, default_first
from metatf.graph.program.state import Alias
from metatf.graph.targets.references import DERIVED
from metatf.meta.terms import Op, Tensor, behind_identities, reachable
from metatf.ops import traits

SIGNATURES = "signatures"
OUR_ROOT = "metatf_model"
"""The kind of the root object in an object graph that metatf has written anew."""

KERAS_CALL_WITH_LOSSES = "call_and_return_all_conditional_losses"
_OPTIMIZERS = ("optimizer", "_optimizer")
_WRAPPING = traits.CALLS | {"Identity", "NoOp", "Placeholder"}
_KERAS_INTERNALS = re.compile(
    r"(^|\.)(keras_api|layers?|layer-\d+|layer_with_weights-\d+|optimizer|\w*regularization_losses)\."
    r"|(^|\.)(call_and_return_\w+|activity_regularizer_fn|_adapt_function)$"
)


def function_names(node: SavedObject) -> list[str]:
    """The traces of a function, or the one that a concrete function is."""
    if node.HasField("bare_concrete_function"):
        return [node.bare_concrete_function.concrete_function_name]
    return list(node.function.concrete_functions)


def of_optimizers(graph: SavedObjectGraph) -> set[int]:
    """The objects that only the attribute `optimizer` of a model leads to."""

    def inside(at: int, but_for: Container[str] = ()) -> list[int]:
        children = [child.node_id for child in graph.nodes[at].children if child.local_name not in but_for]
        return [*children, *(slot.slot_variable_node_id for slot in graph.nodes[at].slot_variables)]

    return set(reachable([0], inside, int)) - set(reachable([0], lambda at: inside(at, _OPTIMIZERS), int))


@dataclasses.dataclass(eq=False)
class Objects:
    """Tells what the objects of `graph` stand for in `main`."""

    graph: SavedObjectGraph
    main: Body
    library: FunctionLibrary
    functions: Mapping[str, FunctionDef]
    signatures: Mapping[str, Signature]

    def bound_inputs(self, name: str) -> list[int]:
        """The objects that fill the last arguments of a function."""
        entries = self.graph.concrete_functions
        return list(entries[name].bound_inputs) if name in entries else []

    @functools.cached_property
    def by_node(self) -> dict[str, int]:
        """The number of the variable, table, asset or constant object for each node of the main graph."""
        found: dict[str, int] = {}
        for call in self.main.of_type(traits.CALLS) if self.graph.nodes else ():
            bound = self.bound_inputs(functions_of(call)[0])
            found.update((t.op.name, at) for t, at in zip(call.flat[::-1], bound[::-1], strict=False))
        for name in (name for name in self.functions if name.startswith(DERIVED)):
            arguments = self.functions[name].signature.input_arg[::-1]
            found.update(
                (a.description, at) for a, at in zip(arguments, self.bound_inputs(name)[::-1], strict=False)
            )
        for at, node in enumerate(self.graph.nodes):
            if node.HasField("constant"):
                found[node.constant.operation] = at
        return {
            name: at for name, at in found.items() if name in self.main.by_name and at < len(self.graph.nodes)
        }

    @functools.cached_property
    def trainable(self) -> dict[str, bool]:
        """Whether each variable is trainable. One that no signature uses is known only by its name."""
        unpaired = {
            at: node.variable for at, node in enumerate(self.graph.nodes) if node.HasField("variable")
        }
        flags = {name: unpaired.pop(at).trainable for name, at in self.by_node.items() if at in unpaired}
        by_stem: dict[str, set[bool]] = {}
        for variable in unpaired.values():
            by_stem.setdefault(stem(variable.name), set()).add(variable.trainable)
        for_others = {False}.union(*by_stem.values())  # a variable for an asset's path has no object
        for op in self.main.of_type(traits.VARIABLES) if self.graph.nodes else ():
            if op.name not in flags:
                candidates = by_stem.get(stem(op.node_def.attr.get("shared_name") or op.name), for_others)
                if len(candidates) == 1:
                    (flags[op.name],) = candidates
        return flags

    @functools.cached_property
    def exports(self) -> dict[str, Export]:
        """The saved functions beside the signatures, by the name of each trace."""
        nodes = self.graph.nodes
        bound = {at for name in self.signature_functions for at in self.bound_inputs(name)}
        served = {at for at in bound if nodes[at].HasField("variable")}
        return {
            name: Export(
                ".".join(path), self.aliases.get(name), not served.isdisjoint(self.bound_inputs(name))
            )
            for path, node in reversed(list(self.offered()))  # so that the shortest path stays
            for name in function_names(node)
        }

    def is_made_by_keras(self, name: str) -> bool:
        """Whether a saved function is one that Keras adds to every model."""
        path = self.exports[name].path
        return self.is_keras_internal(name) or (path.endswith("__call__") and self._owners(path)[-1] != "")

    def is_keras_internal(self, name: str) -> bool:
        """Whether a saved function only serves Keras to rebuild the layers, which it cannot after an edit."""
        path = self.exports[name].path
        owners = self._owners(path)
        if path.endswith("_default_save_signature") or not any(owners):
            return path.endswith("_default_save_signature")
        inside = ".".join(path.split(".")[next(at for at, each in enumerate(owners) if each) :])
        is_of_a_layer = inside.endswith(".__call__") and owners[-1].endswith("layer")
        return is_of_a_layer or bool(_KERAS_INTERNALS.search(inside))

    def _owners(self, path: str) -> list[str]:
        """For each object on the way to a function, its kind in Keras 2, if it has one."""
        nodes = [self.graph.nodes[0]]
        for step in path.split(".")[:-1]:
            nodes += [self.graph.nodes[c.node_id] for c in nodes[-1].children if c.local_name == step]
        kinds = [node.user_object.identifier for node in nodes]
        return [kind if kind.startswith("_tf_keras") else "" for kind in kinds]

    def is_for_training(self, name: str) -> bool:
        """Whether a trace is for `training=True`, in a function that has other traces."""
        node = next(node for _, node in self.offered() if name in function_names(node))
        if len(function_names(node)) < 2 or "train" not in str(node.function.function_spec.fullargspec):
            return False
        args, kwargs = self.graph.concrete_functions[name].canonicalized_input_signature.tuple_value.values
        return any(each.bool_value for each in (*args.tuple_value.values, *kwargs.dict_value.fields.values()))

    def constants_read(self, but_by: Collection[str]) -> list[str]:
        """The constants of the main graph that saved functions capture, other than those in `but_by`."""
        names = [name for name in self.graph.concrete_functions if name not in but_by]
        nodes = [self.graph.nodes[at] for at in sorted({at for n in names for at in self.bound_inputs(n)})]
        return [node.constant.operation for node in nodes if node.constant.operation in self.main.by_name]

    @functools.cached_property
    def signature_functions(self) -> list[str]:
        nodes = self.graph.nodes
        maps = [nodes[c.node_id] for root in nodes[:1] for c in root.children if c.local_name == SIGNATURES]
        return [name for each in maps for c in each.children for name in function_names(nodes[c.node_id])]

    def offered(
        self, signatures: Container[str] | None = None
    ) -> Iterator[tuple[tuple[str, ...], SavedObject]]:
        """Each function that a user can reach, after the attributes that lead to it, shortest first.

        It leaves out the functions of resources, and the `signatures`: by default, all of them.
        """
        nodes, seen = self.graph.nodes, {0}
        pending: list[tuple[tuple[str, ...], int]] = [((), 0)] if nodes else []
        for path, at in pending:
            if function_names(nodes[at]):
                yield path, nodes[at]
            elif not nodes[at].HasField("resource"):
                children = [c for c in nodes[at].children if c.node_id not in seen and c.node_id < len(nodes)]
                if path == (SIGNATURES,):
                    known = {c.local_name for c in children} if signatures is None else signatures
                    children = [c for c in children if c.local_name not in known]
                seen.update(child.node_id for child in children)
                pending += [((*path, child.local_name), child.node_id) for child in children]

    @functools.cached_property
    def aliases(self) -> dict[str, Alias]:
        """The saved functions that only wrap what a signature calls, or that were derived from one."""
        found: dict[str, Alias] = {}
        offered = {name for _, node in self.offered() for name in function_names(node)}
        for name in (name for name in offered if name.startswith(DERIVED) and name in self.functions):
            signature = self.functions[name].signature
            arguments = signature.input_arg[: len(signature.input_arg) - len(self.bound_inputs(name))]
            found[name] = Alias(
                *(tuple(arg.description for arg in args) for args in (arguments, signature.output_arg))
            )
        for key in default_first(self.signatures):
            outputs = [self.main.tensor(name) for name in self.signatures[key].outputs.values()]
            for name, alias in self._wrapped_by(outputs):
                if name in offered:
                    found.setdefault(name, alias)
        return found

    def _wrapped_by(self, outputs: list[Tensor]) -> Iterator[tuple[str, Alias]]:
        """The function whose call gives `outputs`, the one that this only wraps, and so on."""
        names = {id(op): f"{op.name}:0" for op in self.main.inputs}
        results = {str(tensor.name): tensor for tensor in outputs}
        while call := _only_call(list(results.values())):
            (name,) = functions_of(call)
            body = self.library.body(name, call) if name in self.functions else None
            by_position = {behind_identities(tensor).value_index: key for key, tensor in results.items()}
            if body is None or len(by_position) != len(body.results) or len(by_position) != len(results):
                return
            inputs = [names.get(id(tensor.op)) for tensor in call.flat]
            arguments = inputs[: len(inputs) - len(self.bound_inputs(name))]
            if None not in arguments:
                ordered = tuple(by_position[at] for at in sorted(by_position))
                yield name, Alias(tuple(map(str, arguments)), ordered)
            names = {id(op): given for op, given in zip(body.inputs, inputs, strict=True) if given}
            results = {by_position[i]: t for i, t in enumerate(body.results) if isinstance(t, Tensor)}
            if not body.types <= _WRAPPING:
                return


def _only_call(tensors: list[Tensor]) -> Op | None:
    """The call that all of `tensors` come from, if there is one."""
    ops = {id(op): op for op in (behind_identities(tensor).op for tensor in tensors)}
    call = ops.popitem()[1] if len(ops) == 1 else None
    return call if call is not None and call.type in traits.CALLS else None


def stem(name: str) -> str:
    """A name without the numbers that make it unique."""
    return re.sub(r"(_\d+)+$", "", name)
