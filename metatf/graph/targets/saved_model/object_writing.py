"""Brings a SavedModel's object graph into line with its edited main graph.

A Session runs the main graph, and `tf.saved_model.load` the functions of the objects. Where an edit changes
what the main graph computes, the signatures get new functions made from it. A part that is cut out of a model
gets new objects altogether.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, TensorInfo
from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObject, SavedObjectGraph

from metatf.errors import TargetError, warn
from metatf.graph.program.body import Body, map_ops, named_constant
from metatf.graph.program.dataflow import outline
from metatf.graph.program.program import Program, Signature
from metatf.graph.program.state import ANONYMOUS_TABLES, Alias, FrozenFunction, makes_a_resource
from metatf.graph.targets import references
from metatf.graph.targets.function_defs import function_def, needed_functions
from metatf.graph.targets.protos import copy_without
from metatf.graph.targets.references import DERIVED, FROZEN
from metatf.graph.targets.saved_gradients import SavedGradients
from metatf.graph.targets.saved_model.derived_functions import (
    argument_name,
    describe_tensors,
    encoded,
    forwarding,
    function_of,
    in_calling_order,
    serves,
    spec_of,
)
from metatf.graph.targets.saved_model.object_table import (
    VARIABLE_VALUE,
    ObjectTable,
    StoredObject,
    user_object,
)
from metatf.graph.targets.saved_model.objects import OUR_ROOT, SIGNATURES, Objects, function_names
from metatf.graph.targets.saved_model.signatures import components
from metatf.meta import mt
from metatf.meta.convert.writing import Names
from metatf.meta.facts import value_of
from metatf.meta.terms import Op, Tensor, postorder

_LARGEST_COPIED_CONSTANT = 128
"""A function reads a constant with more elements from the main graph, so that the file holds it once."""


def with_constants_restored(main: Body, shell: MetaGraphDef) -> Body:
    """`main`, with each captured constant that an edit has turned into an expression folded again."""
    names = {name for name in references.captured_constants(shell) if name in main.by_name}
    if all(main.by_name[name].type == "Const" for name in names):
        return main

    def restored(op: Op) -> Op:
        value = value_of(op.output(0), 2**31) if op.name in names and op.type != "Const" else None
        return op if value is None else named_constant(value, name=op.name).op

    return map_ops(main, restored)


class ObjectWriter:
    """Writes the object graph of the program `new`, an edit of `old`, into `shell` and `functions`."""

    def __init__(
        self,
        shell: MetaGraphDef,
        functions: dict[str, FunctionDef],
        objects: Objects,
        old: Program,
        new: Program,
    ) -> None:
        self.shell, self.functions, self.objects, self.old, self.new = shell, functions, objects, old, new
        self.new_names = new.renamed.get(None, {})
        ops = new.main.by_name
        followed = {name: references.renamed(name, self.new_names) for name in objects.by_node}
        self.by_node = {
            followed[name]: at
            for name, at in objects.by_node.items()
            if followed[name] in ops
            if old.main.by_name[name].type in (ops[followed[name]].type, *ANONYMOUS_TABLES)
        }
        """The number of the object for each node of the new main graph that has one."""
        self.table = ObjectTable(shell.object_graph_def)
        self._function_names = Names(functions)
        self._signature_functions: dict[str, str] = {}

    def needs_new_objects(self) -> bool:
        """Whether the objects cannot serve: a part is cut out, or they lack state that a signature uses."""
        is_ours = self.table.nodes[0].user_object.identifier == OUR_ROOT
        if self.new.state.is_of_a_part or (is_ours and self.new.state is not self.old.state):
            return True
        served = postorder(self.new.results, lambda op: op.name in self.by_node)
        return any(map(makes_a_resource, served))

    def update(self) -> None:
        """Keep the objects, with new functions for the signatures if the old ones no longer hold."""
        gone = sorted(self.old.exports.keys() - self.new.exports.keys())
        is_frozen = self.new.state is not self.old.state
        if not is_frozen:
            self._check_may_go(gone)
        self.table.replace_traces(dict.fromkeys(gone))
        frozen = self.new.state.frozen_functions
        self.table.replace_traces({name: self._frozen(name, frozen[name]) for name in frozen})
        is_derived = any(name.startswith(DERIVED) for name in self.objects.signature_functions)
        outlines = _outline(self.old, self.objects.by_node), _outline(self.new, self.by_node)
        has_new_aliases = any(each != self.old.exports[name] for name, each in self.new.exports.items())
        if is_derived or is_frozen or has_new_aliases or outlines[0] != outlines[1]:
            self._write_signatures()
            self.table.replace_traces({name: self._alias(name) for name in self._aliases()})
        self._rename_captures()

    def _check_may_go(self, names: Sequence[str]) -> None:
        """Refuse to leave out a saved function, unless Keras added it for its layers or for training."""
        for name in (name for name in names if not self.objects.is_keras_internal(name)):
            path, advice = self.old.exports[name].path, f"its own tensors too, as 'name@{name}'"
            if not (self.objects.is_made_by_keras(name) and self.objects.is_for_training(name)):
                raise TargetError(
                    f"The edit cannot reach the saved function {path}, which would go on computing the old "
                    f"model. Edit {advice}; or first keep a signature alone, with `extract` or "
                    "`freeze(model, signature=...)`."
                )
            warn(
                f"The edited model's {path} takes no `training=True`: the edit cannot reach that trace. "
                f"To keep it, use `rewrite`, or edit {advice}."
            )

    def _frozen(self, name: str, function: FrozenFunction) -> str:
        """Define the frozen copy of a saved function. Other functions may still call the original."""
        new_name = self._function_names.claim(f"{FROZEN}{argument_name(self.new.exports[name].path)}_0")
        body = self.old.library.with_workarounds(name, function.body)
        self.functions |= needed_functions(body, self.functions)
        proto = self.functions[new_name] = function_def(body, self.functions[name])
        proto.signature.name = new_name
        entries = self.shell.object_graph_def.concrete_functions
        entry = entries[new_name]
        entry.CopyFrom(self.objects.graph.concrete_functions[name])
        for position, node in function.constants.items():
            entry.bound_inputs[position] = self._object_for(self.new.main.by_name[node])
        return new_name

    def replace_objects(self, new: Program) -> dict[int, StoredObject]:
        """Replace all the objects by ones for `new`. Returns what the checkpoint holds of each variable."""
        graph = self.shell.object_graph_def
        before = copy_without(graph)
        graph.Clear()
        self.new, self.table, self.by_node = new, ObjectTable(graph), {}
        self.table.add(user_object(OUR_ROOT))
        stored = self._write_state()
        self._write_signatures()
        self._carry_gradients(before)
        self._carry_aliases(before)
        self._check_may_go([name for name, export in self.new.exports.items() if not export.alias])
        return stored

    def bind_gradients(self, changed: Sequence[str]) -> None:
        """Make the saved gradients in the `changed` and derived functions read their tensors by name."""
        gradients = SavedGradients(self.shell)
        for name in [name for name in self.functions if name in changed or name.startswith(DERIVED)]:
            self.functions[name] = gradients.bound(self.functions[name], self.functions, self.table.add)

    def _write_state(self) -> dict[int, StoredObject]:
        """Add objects for the variables, assets and resources. Returns the checkpoint's for each variable."""
        main, state, table = self.new.main, self.new.state, self.table
        stored, resources = {}, []
        for name, variable in state.variables.items():
            if variable.key is not None:
                saved = {"dtype": variable.dtype.as_datatype_enum, "shape": variable.shape.as_proto()}
                saved |= {"name": name, "trainable": bool(variable.trainable)}
                at = self.by_node[name] = table.add(SavedObject(variable=saved))
                value = {"name": VARIABLE_VALUE, "full_name": name, "checkpoint_key": variable.key}
                stored[at] = StoredObject(attributes=[value])
        assets = []
        for position, asset in enumerate(self.shell.asset_file_def):
            assets.append(table.add(SavedObject(asset={"asset_file_def_index": position})))
            self.by_node[asset.tensor_info.name.partition(":")[0]] = assets[-1]
        makers = [op for op in main.ops if makes_a_resource(op) and op.name not in self.by_node]
        if state.initializers and not makers:  # the loader runs initializers only for resources
            makers = [mt.VarHandleOp(tf.bool, [], name="initialized").op]
        for op in makers:
            creator = self._function_object("create", [op.output(0)], tf.TensorSpec([], tf.resource))
            resources.append(table.add(SavedObject(resource={}), {"_create_resource": creator}))
            self.by_node[op.name] = resources[-1]
        if state.initializers:
            effects = self.new.initializers
            done = named_constant(True, name="initialized/done")
            initialize = self._function_object("initialize", [done], tf.TensorSpec([], tf.bool), effects)
            table.link(resources[0], "_initialize", initialize)
        lists = {
            "variables": list(stored),
            "trainable_variables": [at for at in stored if table.nodes[at].variable.trainable],
            "resources": resources,
            "assets": assets,
        }
        for name, items in lists.items():
            table.link(0, name, table.add_list(items))
        return stored

    def _write_signatures(self) -> None:
        """Replace each signature's function by one that is made from the main graph."""
        table, holder = self.table, self.table.child(0, SIGNATURES)
        if holder is None:
            table.link(0, SIGNATURES, holder := table.add(user_object("signature_map")))
        old = {child.node_id for child in table.nodes[holder].children}
        del table.nodes[holder].children[:]
        table.remove(old - {child.node_id for node in table.nodes for child in node.children})
        for key in self.new.signatures:
            definition = self.shell.signature_def[key]
            inputs, arguments = self._specs_and_tensors(
                definition.inputs, in_calling_order(definition.inputs)
            )
            outputs, results = self._specs_and_tensors(definition.outputs, sorted(definition.outputs))
            at = self._function_object(key, [t for _, t in results], outputs, (), dict(arguments), inputs)
            table.link(holder, key, at)
            (self._signature_functions[key],) = function_names(table.nodes[at])

    def _specs_and_tensors(
        self, infos: Mapping[str, TensorInfo], keys: Sequence[str]
    ) -> tuple[dict[str, tf.TypeSpec], list[tuple[str, Tensor]]]:
        """The type of each of a signature's inputs or outputs; and their flat tensors, each with a name."""
        parts = [(key, at, name) for key in keys for at, name in enumerate(components(infos[key]))]
        tensors = [(f"{key}_{at}" if at else key, self.new.main.tensor(name)) for key, at, name in parts]
        return {key: spec_of(infos[key], key) for key in keys}, tensors

    def _function_object(
        self,
        label: str,
        results: Sequence[Tensor],
        result_specs: object,
        effects: Sequence[Op] = (),
        arguments: Mapping[str, Tensor] | None = None,
        specs: Mapping[str, tf.TypeSpec] | None = None,
    ) -> int:
        """A new concrete function that computes `results` as the main graph does."""
        name, arguments = self._name(label), arguments or {}
        self.functions[name], bound = function_of(name, arguments, results, effects, self._is_bound)
        entry = self.shell.object_graph_def.concrete_functions[name]
        entry.bound_inputs[:] = map(self._object_for, bound)
        entry.canonicalized_input_signature.CopyFrom(encoded(((), dict(specs or {}))))
        entry.output_signature.CopyFrom(encoded(result_specs))
        function = {
            "concrete_function_name": name,
            "argument_keywords": list(arguments),
            "allowed_positional_arguments": int(len(arguments) == 1),
        }
        return self.table.add(SavedObject(bare_concrete_function=function))

    def _name(self, label: str) -> str:
        return self._function_names.claim(f"{DERIVED}{argument_name(label)}_0")

    def _is_bound(self, op: Op) -> bool:
        """Whether a derived function captures `op` as an object, and so holds no copy of it."""
        if op.type == "Const" and not op.deps and op.name in self.new.main.by_name:
            is_large = math.prod(op.node_def.attr.stored_dims() or ()) > _LARGEST_COPIED_CONSTANT
            return is_large or op.name in self.new.state.assets
        return op.name in self.by_node

    def _object_for(self, op: Op) -> int:
        if op.name not in self.by_node:
            self.by_node[op.name] = self.table.add(SavedObject(constant={"operation": op.name}))
        return self.by_node[op.name]

    def _aliases(self) -> list[str]:
        return [name for name, export in self.new.exports.items() if export.alias]

    def _alias(self, name: str) -> str | None:
        """A function that is called as the alias `name` is, and that calls its signature's function."""
        old = self.new.exports[name].alias
        assert old is not None
        alias = Alias(tuple(map(self._followed, old.inputs)), tuple(map(self._followed, old.outputs)))
        key = next((key for key, each in self.new.signatures.items() if serves(each, alias)), None)
        if key is None:
            if not self.new.state.is_of_a_part:
                self._check_may_go([name])
            return None
        new_name, callee = self._name(self.new.exports[name].path), self._signature_functions[key]
        definition, entries = self.shell.signature_def[key], self.shell.object_graph_def.concrete_functions
        self.functions[new_name] = forwarding(new_name, alias, self.functions[name], self.functions[callee])
        infos = {info.name: info for info in (*definition.inputs.values(), *definition.outputs.values())}
        fed = {info.name: info for info in definition.inputs.values()}
        entry = entries[new_name]
        entry.CopyFrom(self.objects.graph.concrete_functions[name])
        entry.bound_inputs[:] = entries[callee].bound_inputs
        describe_tensors(entry.canonicalized_input_signature, map(fed.get, alias.inputs))
        describe_tensors(entry.output_signature, map(infos.get, alias.outputs))
        for node in (node for node in self.table.nodes if name in function_names(node)):
            function = node.function if node.HasField("function") else node.bare_concrete_function
            describe_tensors(function.function_spec.input_signature, map(fed.get, alias.inputs))
        return new_name

    def _followed(self, tensor: str) -> str:
        return self.new.merged.get(tensor) or references.renamed(tensor, self.new_names)

    def _carry_aliases(self, before: SavedObjectGraph) -> None:
        """Keep the aliases that are attributes of the loaded object itself."""
        for child in before.nodes[0].children:
            node = copy_without(before.nodes[child.node_id], "children", "dependencies")
            names = [name for name in function_names(node) if name in self._aliases()]
            if names and self.table.child(0, child.local_name) is None:
                self.table.link(0, child.local_name, self.table.add(node))
                traces = function_names(node)
                self.table.replace_traces(
                    {name: self._alias(name) if name in names else None for name in traces}
                )

    def _carry_gradients(self, before: SavedObjectGraph) -> None:
        """Keep the saved gradients. One that reads more than a function's tensors raises if it is used."""
        for name in SavedGradients(self.shell).functions.values():
            if name in before.concrete_functions:
                entry = self.shell.object_graph_def.concrete_functions[name]
                entry.CopyFrom(before.concrete_functions[name])
                captures = [before.nodes[at] for at in entry.bound_inputs]
                can_run = all(node.HasField("captured_tensor") for node in captures)
                entry.bound_inputs[:] = map(self.table.add, captures if can_run else ())

    def _rename_captures(self) -> None:
        """Make the objects follow the nodes that were renamed inside functions."""
        for node in self.table.nodes if self.new.renamed else ():
            if node.HasField("captured_tensor"):
                new_names = self.new.renamed.get(node.captured_tensor.concrete_function, {})
                node.captured_tensor.name = references.renamed(node.captured_tensor.name, new_names)

    def drop_unused(self) -> None:
        """Remove what refers to a function that has gone, and the captures that no function has."""
        graph = self.shell.object_graph_def
        gradients = set(SavedGradients(self.shell).functions.values())
        used = {name for node in graph.nodes for name in function_names(node)} | gradients
        for name in [name for name in graph.concrete_functions if name not in used]:
            is_replaced = name in self.old.exports or name in self.objects.signature_functions
            if is_replaced or name not in self.functions:
                del graph.concrete_functions[name]
        bound = {at for entry in graph.concrete_functions.values() for at in entry.bound_inputs}
        unused = set()
        for at, node in enumerate(graph.nodes):
            op = self.new.main.by_name.get(node.constant.operation)
            is_lost = node.HasField("constant") and (op is None or op.type != "Const")
            if is_lost and at in bound:
                raise TargetError(
                    f"The model's saved functions read {node.constant.operation!r} as a constant, so it must "
                    "stay one. Edit the tensor that it is inside a function, or `freeze` the model first."
                )
            function = node.captured_tensor.concrete_function
            if is_lost or (function and (at not in bound or function not in self.functions)):
                unused.add(at)
        self.table.remove(unused)


def _outline(program: Program, objects: Mapping[str, int]) -> list[object]:
    """What the main graph computes for the signatures, whatever its nodes are called."""

    def of_signature(signature: Signature) -> object:
        inputs = {id(program.main.tensor(name).op): key for key, name in signature.inputs.items()}

        def label(op: Op) -> object:
            return objects.get(op.name), inputs.get(id(op))

        ops = outline(program.outputs_of(signature), label, is_leaf=lambda op: op.name in objects)
        return sorted(signature.inputs), list(signature.outputs), ops

    return [(key, of_signature(program.signatures[key])) for key in sorted(program.signatures)]
