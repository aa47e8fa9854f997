"""Writes an edited program back as a `TFlowMetaGraph`: nodes, functions, and what refers to them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping

from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from metatf.graph.program.body import Body, has_same_ops, map_ops
from metatf.graph.program.calls import relinked
from metatf.graph.program.program import Program, applied
from metatf.graph.program.pruning import pruned
from metatf.graph.targets import references, warmup
from metatf.graph.targets.bundle import KERAS_METADATA, Bundle
from metatf.graph.targets.function_defs import (
    names_by_content,
    needed_functions,
    renamed_function,
    with_callers,
)
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.graph.targets.protos import copy_without, remove_where
from metatf.graph.targets.saved_gradients import SavedGradients
from metatf.graph.targets.saved_model.object_writing import ObjectWriter, with_constants_restored
from metatf.graph.targets.saved_model.objects import function_names
from metatf.graph.targets.saved_model.signatures import write_signatures
from metatf.graph.targets.saved_model.state_writing import with_object_keys, with_state, write_state
from metatf.meta.convert.functions import callees_of
from metatf.meta.terms import Op, reachable
from metatf.meta.terms.attrs import CUSTOM_GRADIENT

_KERAS_NOTE = (
    "The model's Keras metadata is left out, since Keras would rebuild the layers from it as they were "
    "before the edit. Load the result with tf.saved_model.load."
)


def edit_meta_graph(
    graph: TFlowMetaGraph, change: Callable[[Program], Program], edits_others: bool = True
) -> TFlowMetaGraph:
    """A new graph, which shares with `graph` all that the edit leaves alone."""
    old = graph.program()
    new = applied(change, old)
    result = _written(graph, old, new)
    if result.bundle is None:
        return result
    bundle = result.bundle
    if new.state.is_of_a_part:
        bundle = dataclasses.replace(bundle, others=(), position=0)
    elif new.state is not old.state and bundle.others:  # the other meta graphs need the old entries
        bundle = bundle.with_checkpoint({**graph.stored_objects.entries(), **bundle.stored_tensors()})
    elif bundle.others and edits_others and bundle.edits_others:
        programs = [other.program(is_primary=False) for other in bundle.others]
        others = tuple(map(_written, bundle.others, programs, (applied(change, each) for each in programs)))
        bundle = dataclasses.replace(bundle, others=others)
    if result.shell.signature_def != graph.shell.signature_def or new.state.is_of_a_part:
        bundle = _with_warmup_updated(graph, result, bundle, old, new)
    return result if bundle is result.bundle else result.with_bundle(bundle)


def _with_warmup_updated(
    graph: TFlowMetaGraph, result: TFlowMetaGraph, bundle: Bundle, old: Program, new: Program
) -> Bundle:
    """`bundle`, with the warm-up requests that each served meta graph can still answer."""
    assert graph.bundle is not None
    records, file = graph.bundle.warmup, graph.bundle.files.get(warmup.WARMUP_FILE)
    if records is None and file is not None:
        records = warmup.read_logs(file.path)
    served = [each.shell.signature_def for each in bundle.others if "serve" in each.tags]
    if records is None or (served and "serve" not in graph.tags):
        return bundle
    own, kept = graph.shell.signature_def, []
    for record in records:
        answering = [each for each in served if warmup.fits(record, each)]
        if warmup.fits(record, own) or not answering:
            answering.append(result.shell.signature_def)
        edited = warmup.updated_record(record, old, new)
        if edited is not None and all(warmup.fits(edited, each) for each in answering):
            kept.append(edited)
    return dataclasses.replace(bundle.without(warmup.WARMUP_FILE), warmup=kept)


def follow_edit(shell: MetaGraphDef, old: Program, new: Program, is_saved_model: bool = False) -> Body:
    """Bring `shell` up to date with an edited program. Returns the main graph that goes with it."""
    if None in new.renamed:
        references.rename_references(shell, new.renamed[None])
    elif shell.collection_def:
        references.update_contexts(shell, old.main.by_name, new.main.by_name)
    write_signatures(shell, old, new)
    return new.main if new.state is old.state else write_state(shell, old, new, is_saved_model)


def _written(graph: TFlowMetaGraph, old: Program, new: Program) -> TFlowMetaGraph:
    """`graph`, whose program is `old`, with the nodes, functions, objects and checkpoint of `new`."""
    same_ops, changed = has_same_ops(old.main, new.main), list(new.library.defined)
    if same_ops and not changed and (new.signatures, new.state) == (old.signatures, old.state):
        return TFlowMetaGraph(graph.ops, graph.functions, graph.shell, graph.bundle, order=old.main.ops)
    functions = dict(graph.functions) | new.library.defined
    functions |= {} if same_ops else needed_functions(new.main, functions)
    shell = copy_without(graph.shell)
    if shell.object_graph_def.nodes:
        main, bundle = _write_with_objects(graph, shell, functions, old, new)
    else:
        main, bundle = _write_main(graph, shell, old, new)
        _drop_unused_functions(graph, shell, functions, main, is_pruned=new.state is not old.state)
    if (changed or not same_ops) and not new.renamed:
        bundle = _without_keras_metadata(shell, bundle)
    if changed:
        main = _relink(main, functions, [name for name in changed if name in graph.functions], shell)
    ops = graph.ops if has_same_ops(old.main, main) else main.ops
    return TFlowMetaGraph(ops, functions, shell, bundle, order=main.ops)


def _write_main(
    graph: TFlowMetaGraph, shell: MetaGraphDef, old: Program, new: Program
) -> tuple[Body, Bundle | None]:
    """`follow_edit`, which also gives the bundle the checkpoint and the assets of `new`."""
    main = follow_edit(shell, old, new, is_saved_model=graph.bundle is not None)
    if graph.bundle is None or new.state is old.state:
        return main, graph.bundle
    return main, with_state(graph.bundle, shell, new.state)


def _write_with_objects(
    graph: TFlowMetaGraph, shell: MetaGraphDef, functions: dict[str, FunctionDef], old: Program, new: Program
) -> tuple[Body, Bundle | None]:
    """`_write_main` for a model with an object graph. The objects follow the edit, or else are replaced."""
    if new.brought_gradients is not None:
        SavedGradients(shell).adopt(new.brought_gradients, functions)
    new = new.with_main(with_constants_restored(new.main, shell))
    writer = ObjectWriter(shell, functions, graph.objects, old, new)
    if needs_new_objects := writer.needs_new_objects():
        if new.state is old.state:
            new = pruned(new, new.signatures, kept=old.state.assets)
            new = dataclasses.replace(new, state=dataclasses.replace(new.state, is_of_a_part=False))
        new = dataclasses.replace(new, state=with_object_keys(new.state))
    main, bundle = _write_main(graph, shell, old, new)
    if needs_new_objects:
        stored = writer.replace_objects(new)
    else:
        writer.update()
    writer.bind_gradients([*new.library.defined, *functions.keys() - graph.functions.keys()])
    _drop_unused_functions(graph, shell, functions, main, is_pruned=new.state is not old.state)
    writer.drop_unused()
    if bundle is None or new.state is old.state:
        return main, bundle
    if needs_new_objects:
        return main, bundle.with_checkpoint(bundle.stored_tensors() | writer.table.checkpoint_entry(stored))
    before, after = ([asset.filename for asset in each.asset_file_def] for each in (graph.shell, shell))
    writer.table.renumber_assets(before, after)
    entries = graph.stored_objects.drop_frozen_variables(writer.table, old, new)
    return main, bundle.with_checkpoint(entries | bundle.stored_tensors())


def _without_keras_metadata(shell: MetaGraphDef, bundle: Bundle | None) -> Bundle | None:
    """Remove what Keras 2 rebuilds layers from. Old models keep it in their objects, new ones in a file."""
    layers = [node.user_object for node in shell.object_graph_def.nodes if node.user_object.metadata]
    for layer in layers:
        layer.ClearField("metadata")
    if bundle is None or not (layers or KERAS_METADATA in bundle.files):
        return bundle
    return dataclasses.replace(bundle.without(KERAS_METADATA), notes=(*bundle.notes, _KERAS_NOTE))


def _used_functions(
    shell: MetaGraphDef, functions: Mapping[str, FunctionDef], ops: Iterable[Op], names: Iterable[str] = ()
) -> set[str]:
    """The functions that the ops, the objects or the `names` lead to, by calls and by gradients."""
    if not functions:
        return set()
    library = shell.graph_def.library
    gradients = {each.registered_op_type: each.gradient_func for each in library.registered_gradients}
    partners = {each.function_name: each.gradient_func for each in library.gradient}

    def used_by(name: str) -> list[str]:
        nodes = [node for node in functions[name].node_def if gradients and CUSTOM_GRADIENT in node.attr]
        custom = [gradients.get(node.attr[CUSTOM_GRADIENT].s.decode(), "") for node in nodes]
        names = [*callees_of(functions[name]), partners.get(name, ""), *custom]
        return [each for each in names if each in functions]

    roots = [*names, *(name for node in shell.object_graph_def.nodes for name in function_names(node))]
    for op in ops:
        roots += op.node_def.callees()
        if op.node_def.attr.custom_gradient:
            roots.append(gradients.get(op.node_def.attr[CUSTOM_GRADIENT], ""))
    return set(reachable((name for name in roots if name in functions), used_by, str))


def _drop_unused_functions(
    graph: TFlowMetaGraph, shell: MetaGraphDef, functions: dict[str, FunctionDef], main: Body, is_pruned: bool
) -> None:
    """Remove the functions that the edit has left unused; after pruning, also those that never had a use."""
    idle = graph.functions.keys() - _used_functions(graph.shell, graph.functions, graph.body().ops)
    gone = functions.keys() - _used_functions(shell, functions, main.ops, () if is_pruned else idle)
    for name in gone:
        del functions[name]
        shell.meta_info_def.function_aliases.pop(name, None)
    for entries in shell.graph_def.library.gradient, shell.graph_def.library.registered_gradients:
        remove_where(entries, lambda each: each.gradient_func in gone)


def _relink(main: Body, library: dict[str, FunctionDef], edited: list[str], shell: MetaGraphDef) -> Body:
    """Rename the edited functions and their callers, and point the main graph's calls at `library`."""
    renames = {name: name for name in library}
    # The object graph refers to functions by name, and loading gives them all new names anyway.
    if not shell.HasField("object_graph_def"):
        affected = with_callers(library, library.keys() & edited)
        renames |= names_by_content(library, affected)
        for name in list(library):  # all are put in again, so that their order stays
            function, new_name = library.pop(name), renames[name]
            library[new_name] = function if new_name == name else renamed_function(function, renames)
        for pair in shell.graph_def.library.gradient:
            pair.function_name = renames.get(pair.function_name, pair.function_name)
        for entry in (*shell.graph_def.library.gradient, *shell.graph_def.library.registered_gradients):
            entry.gradient_func = renames.get(entry.gradient_func, entry.gradient_func)
    return map_ops(main, lambda op: op if op.node_def.library is None else relinked(op, renames, library))
