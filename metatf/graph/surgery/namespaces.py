"""Gives all that a stored program names a prefix, so that it can share a graph with another program."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from tensorflow.core.framework.function_pb2 import FunctionDef

from metatf.graph.program.body import map_ops, with_attrs
from metatf.graph.program.calls import relinked
from metatf.graph.program.program import Program
from metatf.graph.program.state import State, makes_a_resource, resource_of
from metatf.graph.surgery.renaming import with_new_names
from metatf.graph.targets.function_defs import names_by_content, renamed_function
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.graph.targets.saved_gradients import SavedGradients
from metatf.meta.convert.functions import definitions, definitions_for
from metatf.meta.convert.writing import Names
from metatf.meta.terms.attrs import CUSTOM_GRADIENT
from metatf.meta.terms.core import Op

_SAVED_GRADIENT = "CustomGradient"


def free_namespace(program: Program, wanted: str) -> str:
    """A prefix that no node, resource, loop frame or checkpoint key of `program` has."""
    ops = program.main.ops
    used = [
        *program.main.by_name,
        *(resource_of(op)[1] for op in ops if makes_a_resource(op)),
        *(op.node_def.attr.get("frame_name") for op in ops),
        *(variable.key for variable in program.state.variables.values()),
    ]
    return Names(str(name).partition("/")[0] for name in used).claim(wanted)


def in_a_namespace(program: Program, prefix: str, origin: TFlowMetaGraph) -> Program:
    """`program`, with new names for its nodes, resources, checkpoint keys, frames, functions and gradients.

    The program takes its saved gradients along from `origin`, the graph that it was read from.
    """
    gradients = SavedGradients(origin.shell).functions
    old = definitions(origin.functions, gradients.values()) | definitions_for(program.main.ops, {})
    function_names = names_by_content(old, list(old))
    # TensorFlow's fingerprint wants a number at the end of the name of each function that has an object.
    function_names |= {name: f"{function_names[name]}_0" for name in set(gradients.values())}
    gradient_names = {name: f"{name}_{function_names[gradients[name]]}" for name in gradients}

    def gradient_name(name: str) -> str:
        return gradient_names.get(name, f"{prefix}_{name}" if name.startswith(_SAVED_GRADIENT) else name)

    functions = {function_names[name]: _function(old[name], function_names, gradient_name) for name in old}

    def prefixed(op: Op) -> Op:
        attr, changes = op.node_def.attr, {}
        if makes_a_resource(op) and attr.get("shared_name"):
            changes["shared_name"] = f"{prefix}/{attr['shared_name']}"
        if "frame_name" in attr:
            changes["frame_name"] = f"{prefix}/{attr['frame_name']}"
        if attr.custom_gradient:
            changes[CUSTOM_GRADIENT] = gradient_name(attr[CUSTOM_GRADIENT])
        return relinked(with_attrs(op, changes) if changes else op, function_names, functions)

    def node(name: str) -> str:
        return f"{prefix}/{name}"

    state = program.state
    variables = {
        node(name): dataclasses.replace(
            each, key=each.key and node(each.key), nodes=tuple(map(node, each.nodes))
        )
        for name, each in state.variables.items()
    }
    assets = {node(name): file for name, file in state.assets.items()}
    state = State(variables, initializers=tuple(map(node, state.initializers)), assets=assets)
    brought = SavedGradients(origin.shell).packed(gradient_names, function_names, functions)
    program = dataclasses.replace(
        program, main=map_ops(program.main, prefixed), state=state, brought_gradients=brought
    )
    return with_new_names(program, {None: {name: node(name) for name in program.main.by_name}})


def _function(
    function: FunctionDef, names: Mapping[str, str], gradient_name: Callable[[str], str]
) -> FunctionDef:
    copy = renamed_function(function, names)
    for gradient in (node.attr[CUSTOM_GRADIENT] for node in copy.node_def if CUSTOM_GRADIENT in node.attr):
        gradient.s = gradient_name(gradient.s.decode()).encode()
    return copy
