"""`save`: writes a target in one of TensorFlow's own formats."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.fingerprint_pb2 import FingerprintDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from metatf import _tf
from metatf.errors import LoadError, SaveError, warn
from metatf.graph.files import layout, overwriting, paths
from metatf.graph.files.atomic import replacing, write_chunks
from metatf.graph.files.checkpoints import write_checkpoint
from metatf.graph.files.exporting import export
from metatf.graph.files.graph_files import ENDINGS, check_self_contained, save_file, within_limit
from metatf.graph.files.paths import gfile, join
from metatf.graph.files.serving import graph_of_tensors, servable
from metatf.graph.program.body import map_ops
from metatf.graph.program.state import ANONYMOUS_TABLES
from metatf.graph.program.tables import as_named_table
from metatf.graph.targets import warmup
from metatf.graph.targets.bundle import CHECKPOINT_FILE, CHECKPOINT_PREFIX, Bundle
from metatf.graph.targets.kinds import adapter_for, meta_graph_of
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.graph.targets.protos import Chunk, field, serialized
from metatf.graph.targets.value_adapter import ValuesAdapter
from metatf.meta.terms.collector import rare_collections

_FINGERPRINT_BYTES = 2**26
"""No loader needs a fingerprint, and TensorFlow makes three copies of a graph to take one."""


@rare_collections()
def save(graph: Any, path: str | os.PathLike[str]) -> None:
    """Write any target to `path`, on any of TensorFlow's file systems. A failure leaves what was there whole.

    The ending chooses the format: `.pb` and `.pbtxt` for a `GraphDef`, `.meta` and `.metatxt` for a
    `MetaGraphDef`, with its checkpoint beside it, and none (or a closing slash) for a SavedModel.
    An older model at `path` is replaced. Its permissions stay, and so do other files in its folder.
    A model does not replace its own source if that holds more, such as Keras metadata or a saved function.

    Raises:
        SaveError: with the path and the cause, such as a format that would lose the model's weights.
    """
    check_destination(path)
    given = os.fspath(path)
    with _saving_to(given):
        destination = paths.resolved(given)
        if ending := _file_ending(given):
            save_file(meta_graph_of(graph), destination, ending)
        else:
            _save_folder(graph, destination)


def check_destination(path: str | os.PathLike[str]) -> None:
    """Raise the `SaveError` that `save` would for this path, whatever the graph. Nothing is written."""
    given = os.fspath(path)
    with _saving_to(given):
        destination, ending = paths.resolved(given), _file_ending(given)
        if os.path.basename(given) in layout.GRAPH_FILES:
            raise SaveError("that name is for the graph inside a SavedModel. Pass the folder.")
        if ending and ending not in ENDINGS:
            known = ", ".join(ENDINGS)
            raise SaveError(f"the ending is not {known}. For a SavedModel, end the path with '/'.")
        if ending or not paths.exists(destination):
            return
        if not gfile.isdir(destination):
            raise SaveError("a file is in the way of the SavedModel folder. Choose another path.")
        if layout.graph_file(destination) is None and paths.names_in(destination):
            raise SaveError("that folder holds something other than a SavedModel. Choose a new or empty one.")


@contextlib.contextmanager
def _saving_to(path: str) -> Iterator[None]:
    try:
        with paths.os_errors():
            yield
    except (OSError, LoadError, SaveError) as error:
        raise SaveError(f"Cannot save to {path}: {getattr(error, 'strerror', None) or error}") from error


def _file_ending(path: str) -> str:
    """The ending that chooses a graph file's format; empty for a SavedModel's folder."""
    return "" if gfile.isdir(paths.resolved(path)) else os.path.splitext(path)[1].lower()


def _save_folder(target: Any, folder: str) -> None:
    obsolete = [] if layout.graph_file(folder) is None else layout.own_files(folder)
    adapter = adapter_for(target)
    with replacing(folder, obsolete, last=layout.GRAPH_FILES[0]) as new:
        new.mkdir()
        if adapter.is_function:
            overwriting.check_function_may_replace(folder)
            export(adapter.traces(), str(new))
            _name_anonymous_tables(new)
        elif isinstance(adapter, ValuesAdapter):
            _write_model(*graph_of_tensors(target), new, folder)
        else:
            _write_model(adapter.meta_graph(), {}, new, folder)
        if warmup.WARMUP_FILE in obsolete and not (new / warmup.WARMUP_FILE).exists():
            _keep_requests(join(folder, warmup.WARMUP_FILE), new)


def _name_anonymous_tables(folder: Path) -> None:
    """Give the anonymous tables of an export names. A Session would make them anew, empty, in every run."""
    content = (folder / layout.GRAPH_FILES[0]).read_bytes()
    if any(kind.encode() in content for kind in ANONYMOUS_TABLES):
        message = SavedModel.FromString(content)
        graph = TFlowMetaGraph.from_proto(message.meta_graphs[0])
        ops = map_ops(graph.body(), as_named_table).ops
        named = TFlowMetaGraph(ops, graph.functions, graph.shell)
        _write_graphs([named], message.saved_model_schema_version, folder)


def _keep_requests(path: str, new: Path) -> None:
    """Give the model in `new` those of an older model's warm-up requests that it can answer."""
    records = warmup.read_logs(path)
    if records is None:
        _carry_over(path, new / warmup.WARMUP_FILE, is_in_place=True)
    else:
        graphs = SavedModel.FromString((new / layout.GRAPH_FILES[0]).read_bytes()).meta_graphs
        served = [graph.signature_def for graph in graphs if "serve" in graph.meta_info_def.tags]
        _write_requests([each for each in records if all(warmup.fits(each, s) for s in served)], new)


def _write_requests(records: Sequence[bytes], folder: Path) -> None:
    if records:
        (folder / warmup.WARMUP_FILE).parent.mkdir(exist_ok=True)
        with tf.io.TFRecordWriter(str(folder / warmup.WARMUP_FILE)) as writer:
            for record in records:
                writer.write(record)


def _write_model(graph: TFlowMetaGraph, outputs: dict[str, str], new: Path, destination: str) -> None:
    """Write a stored graph and its bundle into the staging folder `new`, which will become `destination`."""
    if graph.bundle is None or graph.bundle.folder is None:
        check_self_contained(graph)
        graph = servable(graph, outputs)
    bundle = graph.bundle or Bundle()
    overwriting.check_graph_may_replace(graph, destination)
    for name, file in bundle.files.items():
        if layout.is_needed(name):
            file.check()
        if gfile.exists(file.path):
            _carry_over(file.path, new / name, is_in_place=file.path == join(destination, name))
    if bundle.checkpoint is not None:
        write_checkpoint(bundle.checkpoint, new / CHECKPOINT_PREFIX)
    _write_requests(bundle.warmup or (), new)
    _write_graphs(graph.meta_graphs(), bundle.schema_version, new)
    if bundle.folder is not None:
        _copy_permissions(bundle, new)
    for note in bundle.notes:
        warn(note)


def _copy_permissions(bundle: Bundle[TFlowMetaGraph], new: Path) -> None:
    """Give the folders, and the files that were written anew, the permissions of their sources."""
    assert bundle.folder is not None
    for path in (new, *new.rglob("*")):
        name = path.relative_to(new).as_posix()
        sources = [join(bundle.folder, name)]
        if name == layout.GRAPH_FILES[0]:
            sources = [join(bundle.folder, each) for each in layout.GRAPH_FILES]
        elif CHECKPOINT_FILE.fullmatch(name) and paths.is_local(bundle.folder):
            sources = list(map(str, Path(bundle.folder).glob(f"{CHECKPOINT_PREFIX}*")))  # of any shard
        for source in sources if name not in bundle.files else ():
            paths.copy_permissions(source, str(path))


def _carry_over(source: str, copy: Path, is_in_place: bool) -> None:
    """Copy a file into the staging folder. `is_in_place` says that the copy will replace that very file."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    if is_in_place and paths.is_local(source) and paths.resolved(source) == source:
        with contextlib.suppress(OSError):
            return os.link(source, copy)  # the old file is about to go, so a hard link saves the copy
    paths.copy_file(source, str(copy))


def _write_graphs(graphs: Sequence[TFlowMetaGraph], schema_version: int, folder: Path) -> None:
    chunks: list[Chunk] = [serialized(SavedModel(saved_model_schema_version=schema_version))]
    chunks += [chunk for graph in graphs for chunk in field(2, *graph.meta_graph_def_chunks())]
    write_chunks(folder / layout.GRAPH_FILES[0], within_limit(chunks))
    if sum(map(len, chunks)) <= _FINGERPRINT_BYTES:
        _write_fingerprint(folder)


def _write_fingerprint(folder: Path) -> None:
    fingerprint = FingerprintDef.FromString(_tf.CreateFingerprintDef(str(folder)))
    if getattr(fingerprint, "uuid", ""):
        # Replace TensorFlow's random UUID by a hash, so that one model always gives the same bytes.
        fingerprint.uuid = ""
        fingerprint.uuid = str(int.from_bytes(hashlib.sha256(serialized(fingerprint)).digest()[:16], "big"))
    write_chunks(folder / layout.FINGERPRINT, [serialized(fingerprint)])
