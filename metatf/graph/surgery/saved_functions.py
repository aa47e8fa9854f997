"""Freezes the functions that `tf.saved_model.load` offers beside the signatures."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection

import tensorflow as tf

from metatf.errors import TargetError
from metatf.graph.program.body import Body, placeholder, tidied
from metatf.graph.program.control_edges import without_redundant_controls
from metatf.graph.program.inlining import Inliner, call_or_taken_branch, with_calls_inlined
from metatf.graph.program.program import Export, Program
from metatf.graph.program.state import Alias, FrozenFunction
from metatf.graph.surgery.variable_reads import with_values
from metatf.graph.targets.function_defs import StoredLibrary
from metatf.graph.targets.saved_model.objects import Objects
from metatf.meta.facts import dims_of
from metatf.meta.terms import Tensor, Value, identity_of, postorder
from metatf.meta.terms.attrs import CUSTOM_GRADIENT
from metatf.ops import traits


def with_frozen_functions(program: Program, objects: Objects, variables: Collection[str]) -> Program:
    """`program`, whose saved functions read the constants that `variables` have become in its main graph."""
    nodes = {objects.by_node[name]: name for name in variables if name in objects.by_node}
    exports, functions = dict(program.exports), {}
    for name, export in program.exports.items():
        if export.alias or nodes.keys().isdisjoint(objects.bound_inputs(name)):
            continue
        try:
            functions[name] = _frozen(program, name, [nodes.get(at) for at in objects.bound_inputs(name)])
        except TargetError as error:
            if not objects.is_for_training(name):
                raise TargetError(
                    f"Cannot freeze the saved function {export.path}, which changes a variable of the "
                    "signatures or hands it on. To keep one signature alone, name it with `signature=`, or "
                    f"with --signature. ({str(error).partition('. ')[0].rstrip('.')}.)"
                ) from error
            del exports[name]  # A frozen model cannot train, and a call with `training=True` raises.
            continue
        if alias := _as_an_alias(program, functions[name].body, _captures(objects, name)):
            exports[name] = dataclasses.replace(export, alias=alias)
            del functions[name]
    constants = [
        program.main.by_name[node] for each in functions.values() for node in each.constants.values()
    ]
    state = dataclasses.replace(program.state, frozen_functions=functions)
    return dataclasses.replace(program, main=program.main.keeping(constants), exports=exports, state=state)


def found_aliases(program: Program, objects: Objects, names: Collection[str]) -> dict[str, Export]:
    """Those saved functions among `names` that were traced apart from a signature, but compute the same."""
    inlined = functools.partial(with_calls_inlined, library=program.library, chosen=call_or_taken_branch)
    bodies = {name: program.library.body(name) for name in names if not objects.is_keras_internal(name)}
    flat = program.with_main(inlined(program.main)) if bodies else program
    return {
        name: dataclasses.replace(program.exports[name], alias=alias)
        for name, body in bodies.items()
        if body is not None and (alias := _as_an_alias(flat, inlined(body), _captures(objects, name)))
    }


def _captures(objects: Objects, name: str) -> list[str | None]:
    """The node of the main graph for each argument that a saved function captures."""
    nodes = {at: node for node, at in objects.by_node.items()}
    return [nodes.get(at) for at in objects.bound_inputs(name)]


def _frozen(program: Program, name: str, bound: list[str | None]) -> FrozenFunction:
    """A saved function, frozen. `bound` has the node for each captured argument that becomes a constant."""
    old = program.library.body(name)
    if old is None:
        raise TargetError("It is a template.")
    assert isinstance(program.library, StoredLibrary)
    body = Inliner(program.library, call_or_taken_branch).inlined(
        program.library.gradients.made_portable(old)
    )
    body = tidied(old, without_redundant_controls(dataclasses.replace(body, kept=())))
    values, variables = {}, {}
    for parameter, node in zip(body.inputs[-len(bound) :], bound, strict=True):
        if node is not None:
            value = program.main.tensor(node)
            values[parameter.name] = placeholder(value.dtype, dims_of(value), parameter.name).output(0)
            variables[parameter.name] = node
    frozen = without_redundant_controls(with_values(body, program.library, values, variables))
    constants = {position: node for position, node in enumerate(bound) if node is not None}
    return FrozenFunction(tidied(body, frozen), constants)


def _as_an_alias(program: Program, body: Body, captures: list[str | None]) -> Alias | None:
    """The tensors by which `body` repeats a signature, as Keras 2's `__call__` does, or `None`."""
    arguments = body.inputs[: len(body.inputs) - len(captures)]
    bound = {id(op): f"{node}:0" for op, node in zip(body.inputs[len(arguments) :], captures, strict=True)}
    for signature in program.signatures.values():
        ends = program.outputs_of(signature)
        ops = (*body.ops, *postorder(ends))
        if any(op.op_def.schema.has_effect or op.type in traits.RANDOM for op in ops):
            continue
        sources, outputs = dict(bound), []
        for result in body.results:
            for end in ends:
                if (found := _sources_if_alike(result, end, body, sources)) is not None:
                    sources = found
                    outputs.append(str(end.name))
                    break
        inputs = [sources.get(id(op), "") for op in arguments]
        if len(outputs) == len(body.results) and sorted(inputs) == sorted(signature.inputs.values()):
            return Alias(tuple(inputs), tuple(outputs))
    return None


def _sources_if_alike(result: Value, end: Value, body: Body, known: dict[int, str]) -> dict[int, str] | None:
    """If `result` of a function is computed as `end` of the main graph is, the tensor for each argument."""
    sources, parameters = dict(known), set(map(id, body.inputs))
    pending, seen = [(result, end)], set()
    for pair in pending:
        if not (isinstance(pair[0], Tensor) and isinstance(pair[1], Tensor)):
            return None
        ours, theirs = _behind_copies(pair[0]), _behind_copies(pair[1])
        if (key := (identity_of(ours), identity_of(theirs))) in seen:
            continue
        seen.add(key)
        if id(ours.op) in parameters:
            fits = ours.dtype == tf.resource or (ours.dtype, dims_of(ours)) == (theirs.dtype, dims_of(theirs))
            if not fits or sources.setdefault(id(ours.op), str(theirs.name)) != theirs.name:
                return None
        elif _kind(ours) == _kind(theirs):
            pending += zip(ours.op.flat, theirs.op.flat, strict=True)
        else:
            return None
    return sources


def _behind_copies(tensor: Tensor) -> Tensor:
    while tensor.op.type in ("Identity", "IdentityN") and not tensor.op.node_def.attr.custom_gradient:
        tensor = tensor.op.flat[tensor.value_index]
    return tensor


def _kind(tensor: Tensor) -> tuple[object, ...]:
    op = tensor.op
    gradient = op.node_def.attr.get(CUSTOM_GRADIENT)
    return op.type, tensor.value_index, len(op.flat), op.node_def.attr.essential(), gradient
