"""Applies an edit to a `TFlowMetaGraph`: its main graph, its functions and all that refers to them."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from metatf.errors import MetaReificationError, warn
from metatf.graph.program.body import Body, Edit
from metatf.graph.targets import function_defs, references
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.graph.targets.protos import copy_without
from metatf.meta.convert.building import describe, is_external
from metatf.meta.convert.functions import definitions_for
from metatf.meta.convert.gradients import is_portable
from metatf.meta.facts.shapes import dims_of


def edit_meta_graph(graph: TFlowMetaGraph, edit: Edit, is_primary: bool = True) -> TFlowMetaGraph:
    """A new graph, which shares with `graph` all that the edit leaves alone."""
    outputs = [name for name in edit.outputs if is_primary or name in graph]
    main = graph.body(outputs)
    main = main if is_primary else dataclasses.replace(main, is_primary=False)
    edited = edit.apply(main)
    bodies = [] if edited is main else [edited]
    library = dict(graph.functions)
    changed = set()
    for name, function in graph.stored_functions.items() if edit.enters_functions else ():
        if function.body is not None and (body := edit.apply(function.body)) is not function.body:
            library[name] = function.written(body)
            bodies.append(body)
            changed.add(name)
    for body in bodies:
        library |= _needed_by(body, library | dict(graph.functions))
    if wrapper := next((op for body in bodies for op in body.ops if op.guarded and is_portable(op)), None):
        warn(
            f"{describe(wrapper)} has a custom gradient in Python, which a file cannot hold. The model will "
            "run, but another process cannot differentiate it. For that, spell the function out in plain ops."
        )
    shell = copy_without(graph.shell) if bodies else graph.shell
    if changed:
        edited = _relink(edited, library, changed, shell)
    bundle = graph.bundle
    if bundle is not None and bundle.edits_others and bundle.others:
        others = tuple(edit_meta_graph(other, edit, is_primary=False) for other in bundle.others)
        bundle = dataclasses.replace(bundle, others=others)
    result = TFlowMetaGraph(
        graph.ops if edited is main else edited.ops, library, shell, bundle, order=edited.ops
    )
    if edited is not main:
        follow_edit(shell, edit, main, edited)
    return result


def follow_edit(shell: MetaGraphDef, edit: Edit, old: Body, new: Body) -> None:
    """Bring the signatures and collections in `shell` up to date with an edited main graph."""
    if edit.renames is not None:
        references.rename_references(shell, edit.renames)
    elif shell.collection_def:
        references.update_contexts(shell, old.by_name, new.by_name)
    for signature in shell.signature_def.values() if edit.reshapes else ():
        for info in signature.outputs.values():
            if ":" in info.name and info.name.partition(":")[0] in new.by_name:
                tensor: Any = new.lookup(info.name)
                shape = tf.TensorShape(dims_of(tensor))
                if not shape.is_compatible_with(info.tensor_shape):
                    info.tensor_shape.CopyFrom(shape.as_proto())
                if tensor.dtype is not None and not tensor.dtype.is_compatible_with(info.dtype):
                    info.dtype = tensor.dtype.as_datatype_enum


def _needed_by(body: Body, library: dict[str, Any]) -> dict[str, Any]:
    unusual = [op for op in body.ops if op.node_def.library is not None or op.source is not None]
    if any(map(is_external, unusual)):
        raise MetaReificationError(
            "A stored graph cannot use an eager variable. Pass its value, `v.numpy()`."
        )
    return definitions_for(unusual, library)


def _relink(main: Body, library: dict[str, Any], changed: set[str], shell: MetaGraphDef) -> Body:
    affected = function_defs.with_callers(library, changed)
    if shell.HasField("object_graph_def"):
        # The object graph refers to functions by name, and loading gives them all new names anyway.
        return function_defs.relinked_body(main, {name: name for name in affected}, library)
    renames = function_defs.names_by_content(library, affected)
    entries = list(library.items())
    library.clear()
    for name, function in entries:
        function = function_defs.renamed_function(function, renames) if name in renames else function
        library[function.signature.name] = function
    for gradient in (*shell.graph_def.library.gradient, *shell.graph_def.library.registered_gradients):
        for key in ("function_name", "gradient_func"):
            if getattr(gradient, key, None) in renames:
                setattr(gradient, key, renames[getattr(gradient, key)])
    return function_defs.relinked_body(main, renames, library)
