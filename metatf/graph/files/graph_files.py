"""Writes a `GraphDef` or a `MetaGraphDef` file, and refuses what such a file would lose."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from google.protobuf import text_format
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from metatf import _tf, limits
from metatf.errors import SaveError
from metatf.graph.files import layout, paths
from metatf.graph.files.atomic import replacing, write_chunks
from metatf.graph.files.checkpoints import write_checkpoint
from metatf.graph.files.exporting import TOO_LARGE
from metatf.graph.targets import references
from metatf.graph.targets.bundle import CHECKPOINT_INDEX, CHECKPOINT_PREFIX, Bundle
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.graph.targets.protos import Chunk
from metatf.meta.convert.building import is_external

ENDINGS = {".pb": GraphDef, ".pbtxt": GraphDef, ".meta": MetaGraphDef, ".metatxt": MetaGraphDef}


def save_file(graph: TFlowMetaGraph, path: str, ending: str) -> None:
    """Write a graph file. A `MetaGraphDef` gets the model's checkpoint beside it, as from a saver."""
    message_type, bundle = ENDINGS[ending], graph.bundle or Bundle()
    check_self_contained(graph)
    _check_nothing_is_lost(graph, holds_values=message_type is MetaGraphDef)
    if message_type is GraphDef:
        chunks = within_limit(_without_frozen_functions(graph).graph_def_chunks())
    else:
        chunks = within_limit(graph.meta_graph_def_chunks())
    if ending.endswith("txt"):
        text = text_format.MessageToString(message_type.FromString(b"".join(chunks)))
        chunks = within_limit([text.encode()])
    if message_type is MetaGraphDef and _needs_a_checkpoint(bundle, path):
        _save_with_checkpoint(chunks, bundle, path)
    else:
        with replacing(path) as new:
            write_chunks(new, chunks)


def check_self_contained(graph: TFlowMetaGraph) -> None:
    """Refuse a graph that captures variables, tables or large tensors, since their values lie outside it."""
    function, captured = graph.source, []
    if isinstance(function, _tf.ConcreteFunction) and function.captured_inputs:
        captured = function.inputs[-len(function.captured_inputs) :]
    if any(tensor.op.type != "Const" for tensor in captured) or any(map(is_external, graph.ops)):
        raise SaveError(
            "a graph file cannot hold the variables, tables or tensors that this captures. "
            "`freeze` it, or save a function as a SavedModel."
        )


def within_limit(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """The `chunks`, until they exceed what TensorFlow can read. Then it raises."""
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if size > limits.FILE_BYTES:
            raise SaveError(TOO_LARGE)
        yield chunk


def _check_nothing_is_lost(graph: TFlowMetaGraph, holds_values: bool) -> None:
    if graph.bundle is None:
        return
    state, instead = graph.state, "write a SavedModel, by a path with no ending."
    if graph.bundle.others and graph.bundle.edits_others:
        tags = list(graph.bundle.others[0].tags)
        raise SaveError(
            f"a graph file holds one graph, and would lose the one tagged {tags}. Choose one with `tags=` or "
            f"--tags, or {instead}"
        )
    consumed = {dep.name for op in graph.ops for dep in op.deps}
    if read := [os.path.basename(file.path) for node, file in state.assets.items() if node in consumed]:
        raise SaveError(f"a graph file cannot hold {read[0]!r}, which the model reads. To keep it, {instead}")
    filled = [name for name, variable in state.variables.items() if variable.value is not None]
    filled += [each.op.flat[0].op.name for each in state.restorers]
    if filled and not holds_values:
        raise SaveError(
            f"a GraphDef cannot hold the value of {filled[0]!r}. `freeze` the model first, or {instead}"
        )


def _without_frozen_functions(graph: TFlowMetaGraph) -> TFlowMetaGraph:
    """The graph without its frozen saved functions, or the nodes that only they read.

    Nothing in a `GraphDef` can call those functions, and the nodes would look like outputs.
    """
    if not graph.shell.object_graph_def.nodes:
        return graph
    consumed = {dep.name for op in graph.ops for dep in op.deps}
    idle = {*references.captured_constants(graph.shell), *graph.state.assets} - consumed
    functions = {
        name: each for name, each in graph.functions.items() if not name.startswith(references.FROZEN)
    }
    return TFlowMetaGraph([op for op in graph.ops if op.name not in idle], functions, graph.shell)


def _needs_a_checkpoint(bundle: Bundle, path: str) -> bool:
    """Whether to write a checkpoint: the model has values, and they do not lie beside `path` already."""
    ours = bundle.checkpoint_files()
    if not (ours or bundle.checkpoint):
        return False
    theirs = layout.checkpoint_beside(path)
    if not theirs or (bundle.checkpoint and paths.exists(path)):
        return True
    own_index, other_index = ours.get(CHECKPOINT_INDEX), theirs[CHECKPOINT_INDEX].path
    # Equal indexes mean equal weights, by their checksums.
    if own_index and not own_index.has_changed() and paths.have_same_content(own_index.path, other_index):
        return False
    raise SaveError(
        f"{other_index} is part of a checkpoint with other weights. Remove it, or choose another path."
    )


def _save_with_checkpoint(chunks: Iterable[Chunk], bundle: Bundle, path: str) -> None:
    name, old = os.path.basename(path), layout.checkpoint_beside(path)
    obsolete = [name] * paths.exists(path) + [os.path.basename(file.path) for file in old.values()]
    with replacing(paths.parent(path), obsolete, last=name) as new:
        new.mkdir()
        write_chunks(new / name, chunks)
        prefix = (new / name).with_suffix("")
        write_checkpoint(bundle.checkpoint or {}, prefix)
        for stored_name, file in bundle.checkpoint_files().items():
            file.check()
            paths.copy_file(file.path, f"{prefix}{stored_name.removeprefix(CHECKPOINT_PREFIX)}")
