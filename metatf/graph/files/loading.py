"""`load`: reads a model file into a `TFlowMetaGraph`, without running anything in it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from metatf import limits
from metatf.errors import LoadError
from metatf.graph.files import keras_files, layout, paths
from metatf.graph.files.parsing import parse
from metatf.graph.files.paths import gfile, join
from metatf.graph.files.validation import check_attrs
from metatf.graph.targets.bundle import Bundle, SourceFile
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.graph.targets.references import assets_of
from metatf.meta.terms.collector import rare_collections


@rare_collections()
def load(path: str | os.PathLike[str], tags: str | Iterable[str] | None = None) -> TFlowMetaGraph:
    """Read a SavedModel, a binary or text `GraphDef` or `MetaGraphDef`, or a `.keras` or `.h5` file.

    Nothing in a graph is run, and Python code in a Keras file is refused. `path` may be on any of
    TensorFlow's file systems.

    A SavedModel may hold several meta graphs. Without `tags`, the result shows the one tagged `serve`
    (else the first) and edits apply to all. With `tags` they apply to that one, and `save` keeps the others
    as they were.

    Raises:
        LoadError: with the path, the cause and what to do.
    """
    wanted = None if tags is None else set(tags.split(",") if isinstance(tags, str) else tags)
    try:
        with paths.os_errors():
            return _load(*_locate(os.fspath(path)), wanted)
    except OSError as error:
        reason = error.strerror or error
        raise LoadError(f"Cannot load {path}: {reason}. Check the path and its permissions.") from error
    except LoadError as error:
        raise LoadError(f"Cannot load {path}: {error}") from error


def folder_as_loaded(graph: TFlowMetaGraph) -> str | None:
    """The SavedModel that `load` gave this very object for, if its files are still as they were."""
    if graph.file is None or graph.bundle is None:
        return None
    files = [graph.file, *graph.bundle.files.values()]
    return None if any(file.has_changed() for file in files) else graph.bundle.folder


def _locate(given: str) -> tuple[str, str]:
    """The file that holds the graph, and the folder that may hold the rest of the model."""
    path = paths.resolved(given)
    if gfile.isdir(path):
        return _graph_file_in(path, given), path
    name = os.path.basename(given)
    if paths.is_local(path) and os.path.exists(path) and not os.path.isfile(path):
        raise LoadError("it is not a regular file. Save the graph to one first.")
    if ending := keras_files.keras_ending(path):
        folder = keras_files.as_saved_model(path, ending)
        return _graph_file_in(folder, given), folder
    if layout.ANY_CHECKPOINT.fullmatch(name):
        raise LoadError("it is part of a checkpoint, which holds weights only. Load its .meta file.")
    # The file may be a link into a cache. Its variables are then beside the link.
    folder = paths.resolved(paths.parent(given) or ".")
    return join(folder, name), folder


def _graph_file_in(folder: str, given: str) -> str:
    if file := layout.graph_file(folder):
        return file
    inner = [name for name in paths.names_in(folder) if layout.graph_file(join(folder, name))]
    if inner:
        raise LoadError(f"this folder has no saved_model.pb. Did you mean {join(given, inner[-1])}?")
    raise LoadError("this folder has no saved_model.pb. Pass a SavedModel's folder, or a graph file.")


def _load(file: str, folder: str, tags: set[str] | None) -> TFlowMetaGraph:
    size = gfile.stat(file).length
    if size > limits.FILE_BYTES:
        raise LoadError(f"it has {size:,} bytes, and no graph file can exceed {limits.FILE_BYTES:,} (2 GiB).")
    message = parse(paths.read(file))
    messages = message.meta_graphs if isinstance(message, SavedModel) else [message]
    graphs = [TFlowMetaGraph.from_proto(each) for each in messages]
    for graph in graphs:
        check_attrs(graph.ops)
        for function in graph.stored_functions.values():
            check_attrs(() if function.body is None else function.body.ops)
    position = _position_of(tags, graphs)
    graph = graphs.pop(position)
    if not isinstance(message, SavedModel):
        restores = graph.shell.HasField("saver_def") or graph.shell.HasField("object_graph_def")
        files = layout.checkpoint_beside(file) if restores else {}
        return graph.with_bundle(Bundle(files=files)) if files else graph
    is_in_its_folder = os.path.basename(file) in layout.GRAPH_FILES
    assets = [asset.filename for each in (graph, *graphs) for asset in assets_of(each.shell)]
    bundle = Bundle(
        folder=folder,
        files=layout.side_files(folder, assets) if is_in_its_folder else {},
        schema_version=message.saved_model_schema_version,
        position=position,
        others=tuple(graphs),
        edits_others=tags is None,
    )
    return graph.with_bundle(bundle, SourceFile.at(file) if is_in_its_folder else None)


def _position_of(tags: set[str] | None, graphs: Sequence[TFlowMetaGraph]) -> int:
    if tags is None:
        return next((position for position, graph in enumerate(graphs) if "serve" in graph.tags), 0)
    for position, graph in enumerate(graphs):
        if tags == set(graph.tags):
            return position
    offered = " or ".join(str(list(graph.tags)) for graph in graphs)
    raise LoadError(f"no meta graph has the tags {sorted(tags)}. Pass {offered}.")
