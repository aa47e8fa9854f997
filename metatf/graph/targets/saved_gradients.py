"""Keeps a SavedModel's custom gradients working when the ops that they belong to are copied.

A saved gradient is a function that reads tensors of the forward function by their names. For a copy, those
tensors become inputs of the gradient's `IdentityN`; once the copy has its place, they are named again.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tensorflow.core.framework.function_pb2 import FunctionDef, RegisteredGradient
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObject

from metatf.graph.program.body import Body
from metatf.graph.program.custom_gradients import CAPTURES, with_closures, wrappers_in
from metatf.graph.targets.protos import copy_without
from metatf.meta.convert import Names, definitions
from metatf.meta.convert.function_defs import read_function
from metatf.meta.terms import Op, Tensor, identity_of
from metatf.meta.terms.attrs import CLOSURE, CUSTOM_GRADIENT, SHAPE_HINT
from metatf.meta.terms.dtypes import typed_op
from metatf.ops.values import AttrList

_NO_FUNCTION = "(left behind)"


class SavedGradients:
    """The custom gradients that a meta graph registers."""

    def __init__(self, shell: MetaGraphDef) -> None:
        self.shell = shell
        registered = shell.graph_def.library.registered_gradients
        self.functions = {each.registered_op_type: each.gradient_func for each in registered}
        """The name of each gradient's function, by the gradient's name."""

    def made_portable(self, body: Body) -> Body:
        """`body`, with the tensors that its saved gradients read as inputs of their ops."""
        wrappers = wrappers_in(body) if self.functions else []
        captures = {id(op): found for op in wrappers if (found := self._captures(op, body))}
        return with_closures(body, captures, lambda _, new, read: _with_captures(new, read)).finish(body)

    def _captures(self, op: Op, body: Body) -> list[Tensor]:
        """What the gradient of `op` reads, if that is all in `body` and before `op`."""
        objects = self.shell.object_graph_def
        name = self.functions.get(op.node_def.attr[CUSTOM_GRADIENT], "")
        if op.node_def.attr.has(CAPTURES) or name not in objects.concrete_functions:
            return []
        captured = [objects.nodes[at].captured_tensor for at in objects.concrete_functions[name].bound_inputs]
        if any(each.concrete_function != body.function for each in captured):
            return []
        return [body.tensor(each.name) for each in captured]

    def bound(
        self, function: FunctionDef, library: dict[str, FunctionDef], add: Callable[[SavedObject], int]
    ) -> FunctionDef:
        """`function`, in which each portable gradient has a copy that reads its tensors by name.

        The copies go into `library` and the shell. `add` gives a new object its number.
        """
        if not any(CAPTURES in node.attr for node in function.node_def):
            return function
        ops, function = read_function(function, library).ops, copy_without(function)
        entries = self.shell.object_graph_def.concrete_functions
        gradient_names, function_names = Names(self.functions), Names(library)
        for node in (node for node in function.node_def if CAPTURES in node.attr):
            op = ops[node.name]
            attr, count = op.node_def.attr, len(op.flat) - op.node_def.attr.get(CLOSURE, 0)
            del node.input[count : len(op.flat)], node.attr["T"].list.type[count:]
            for key in (CAPTURES, CLOSURE, SHAPE_HINT):
                node.attr.pop(key, None)
            original = self.functions.get(attr[CUSTOM_GRADIENT])
            if original not in library:
                continue  # The gradient is another model's. TensorFlow raises if it is asked for.
            gradient, name = gradient_names.claim(attr[CUSTOM_GRADIENT]), function_names.claim(original)
            node.attr[CUSTOM_GRADIENT].s = gradient.encode()
            library[name] = copy_without(library[original])
            library[name].signature.name = self.functions[gradient] = name
            registered = RegisteredGradient(gradient_func=name, registered_op_type=gradient)
            self.shell.graph_def.library.registered_gradients.append(registered)
            entries[name].CopyFrom(copy_without(entries[original], "bound_inputs"))
            for position in attr[CAPTURES]:
                captured = {"name": op.flat[position].name, "concrete_function": function.signature.name}
                entries[name].bound_inputs.append(add(SavedObject(captured_tensor=captured)))
        return function

    def packed(
        self,
        gradient_names: Mapping[str, str],
        function_names: Mapping[str, str],
        library: Mapping[str, FunctionDef],
    ) -> MetaGraphDef:
        """The gradients alone, under new names, for another model. `library` has the renamed functions."""
        pack, objects = MetaGraphDef(), self.shell.object_graph_def
        for gradient, function in self.functions.items():
            if function not in objects.concrete_functions:
                continue
            entry, name = objects.concrete_functions[function], function_names[function]
            captures = [objects.nodes[at] for at in entry.bound_inputs]
            if not all(node.HasField("captured_tensor") for node in captures):
                continue  # The gradient reads a variable, so it goes. TensorFlow raises if it is asked for.
            pack.graph_def.library.registered_gradients.add(
                gradient_func=name, registered_op_type=gradient_names[gradient]
            )
            new_entry = pack.object_graph_def.concrete_functions[name]
            new_entry.CopyFrom(copy_without(entry, "bound_inputs"))
            for tensor in (node.captured_tensor for node in captures):
                owner = function_names.get(tensor.concrete_function, _NO_FUNCTION)
                new_entry.bound_inputs.append(len(pack.object_graph_def.nodes))
                pack.object_graph_def.nodes.add(
                    captured_tensor={"name": tensor.name, "concrete_function": owner}
                )
        names = list(pack.object_graph_def.concrete_functions)
        pack.graph_def.library.function.extend(definitions(library, sorted(names)).values())
        return pack

    def adopt(self, pack: MetaGraphDef, library: dict[str, FunctionDef]) -> None:
        """Add gradients that were `packed` to the shell, and their functions to `library`."""
        objects, first = self.shell.object_graph_def, len(self.shell.object_graph_def.nodes)
        objects.nodes.extend(pack.object_graph_def.nodes)
        library |= {function.signature.name: function for function in pack.graph_def.library.function}
        for registered in pack.graph_def.library.registered_gradients:
            if registered.registered_op_type not in self.functions:
                self.shell.graph_def.library.registered_gradients.append(registered)
                entry = objects.concrete_functions[registered.gradient_func]
                entry.CopyFrom(pack.object_graph_def.concrete_functions[registered.gradient_func])
                entry.bound_inputs[:] = [first + at for at in entry.bound_inputs]


def _with_captures(op: Op, captures: list[Tensor]) -> Op:
    inputs = list(op.flat)
    positions = {identity_of(tensor): at for at, tensor in enumerate(inputs)}
    for tensor in captures:
        if positions.setdefault(identity_of(tensor), len(inputs)) == len(inputs):
            inputs.append(tensor)
    changes = {
        CAPTURES: AttrList(positions[identity_of(tensor)] for tensor in captures),
        CLOSURE: len(inputs) - len(op.flat) or None,
    }
    node = op.node_def.replace(attr=op.node_def.attr.updated(changes))
    return typed_op(op.op_def, node, (tuple(inputs),), op.control_inputs)
