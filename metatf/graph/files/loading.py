"""`load`: recognises a model file by its content, and reads it without running anything."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from metatf import limits
from metatf.errors import LoadError
from metatf.graph.files.validation import check_attrs
from metatf.graph.targets.meta_graph import Bundle, TFlowMetaGraph
from metatf.meta.terms.collector import rare_collections

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
FINGERPRINT = "fingerprint.pb"

_IDENTIFIER = re.compile(r"[A-Za-z_][\w>./-]*")
_KERAS = "Load it with `keras.models.load_model`, and pass that model, or `model.export` it as a SavedModel."
_FOREIGN = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the file itself. Run `git lfs pull`."),
    (rb"PK\x03\x04", f"a zip archive, such as a .keras file. {_KERAS}"),
    (rb"\x89HDF", f"an HDF5 file. {_KERAS}"),
    (rb"(?s).{4}TFL3", "a TensorFlow Lite model. Load the SavedModel that it was converted from."),
    (rb"\x1f\x8b", "compressed with gzip. Unpack it first."),
    (rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x3a]", "probably an ONNX model. Convert it to a SavedModel first."),
    (rb"\s*[{<]", "JSON or HTML, not a TensorFlow graph. Check that the download or export worked."),
)
_CHECKPOINT = re.compile(r".*\.(data-\d+-of-\d+|index)|checkpoint")


@rare_collections()
def load(path: str | os.PathLike[str], tags: str | Iterable[str] | None = None) -> TFlowMetaGraph:
    """Read a binary or text `GraphDef` or `MetaGraphDef`, or a SavedModel folder. Nothing in it is run.

    A SavedModel may hold several meta graphs. Without `tags`, the result shows the one tagged `serve`
    (else the first) and edits apply to all. With `tags` they apply to that one, and `save` keeps the others
    as they were.

    Raises:
        LoadError: with the path, the cause and what to do.
    """
    path = Path(path)
    try:
        return _load(path, None if tags is None else set(tags.split(",") if isinstance(tags, str) else tags))
    except OSError as error:
        raise LoadError(
            f"Cannot load {path}: {error.strerror}. Check the path and its permissions."
        ) from error
    except LoadError as error:
        raise LoadError(f"Cannot load {path}: {error}") from error


def _load(path: Path, tags: set[str] | None) -> TFlowMetaGraph:
    if path.is_dir():
        found = [path / name for name in SAVED_MODEL_FILES if (path / name).exists()]
        if not found:
            inner = sorted(file.parent for file in path.glob("*/saved_model.pb*"))
            hint = f"Did you mean {inner[-1]}?" if inner else "Pass a SavedModel's folder, or a graph file."
            raise LoadError(f"this folder has no saved_model.pb. {hint}")
        path = found[0]
    proto = _parse(path)
    protos = list(proto.meta_graphs) if isinstance(proto, SavedModel) else [proto]
    graphs = [TFlowMetaGraph.from_proto(each) for each in protos]
    for graph in graphs:
        check_attrs(graph.ops)
        for function in graph.stored_functions.values():
            check_attrs(() if function.body is None else function.body.ops)
    chosen = [
        i
        for i, graph in enumerate(graphs)
        if tags == set(graph.tags) or (tags is None and "serve" in graph.tags)
    ]
    if tags is not None and not chosen:
        offered = " or ".join(str(list(graph.tags)) for graph in graphs)
        raise LoadError(f"no meta graph has the tags {sorted(tags)}. Pass {offered}.")
    position = chosen[0] if chosen else 0
    graph = graphs.pop(position)
    if not isinstance(proto, SavedModel):
        return graph
    folder = path.parent.resolve()
    files = side_files(folder) if path.name in SAVED_MODEL_FILES else {}
    bundle = Bundle(folder, files, proto.saved_model_schema_version, position, tuple(graphs), tags is None)
    return graph.with_bundle(bundle)


def side_files(folder: Path) -> dict[str, tuple[int, int]]:
    """The size and modification time of what a SavedModel holds beside its graph and its fingerprint."""
    found = {}
    for root, _, names in os.walk(folder, followlinks=True):
        for file in (Path(root, name) for name in sorted(names)):
            name = file.relative_to(folder).as_posix()
            if name not in (*SAVED_MODEL_FILES, FINGERPRINT) and file.is_file():
                found[name] = file.stat().st_size, file.stat().st_mtime_ns
    return found


def _parse(path: Path) -> Any:
    size = path.stat().st_size
    if not path.is_file():
        raise LoadError("it is not a regular file. Save the graph to one first.")
    if size > limits.FILE_BYTES:
        raise LoadError(f"it has {size:,} bytes, and no graph file can exceed {limits.FILE_BYTES:,}.")
    if _CHECKPOINT.fullmatch(path.name):
        raise LoadError("it is part of a checkpoint, which holds weights only. Load its .meta file.")
    data = path.read_bytes()
    if not data.strip():
        raise LoadError("the file is empty. Export or download it again.")
    for message_type in (GraphDef, MetaGraphDef, SavedModel):
        try:
            proto = message_type.FromString(data)
        except DecodeError:
            continue
        if _holds_a_graph(proto):
            return proto
    text = _as_text(data)
    is_cut_saved_model = data.startswith(b"\x08\x01\x12")
    for signature, explanation in _FOREIGN:
        if re.match(signature, data) and not is_cut_saved_model:
            raise LoadError(f"it is {explanation}")
    if text is None:
        raise LoadError(
            "it is cut off, damaged, or no GraphDef, MetaGraphDef or SavedModel. Export or fetch it again."
        )
    return _parse_text(text)


def _holds_a_graph(proto: Any) -> bool:
    """Almost any bytes parse as some message, so this asks whether the result makes sense."""
    if isinstance(proto, SavedModel):
        return bool(proto.meta_graphs) and all(map(_holds_a_graph, proto.meta_graphs))
    graph_def = proto if isinstance(proto, GraphDef) else proto.graph_def
    if not graph_def.node:
        functions = graph_def.library.function
        return bool(functions) and all(_IDENTIFIER.fullmatch(f.signature.name) for f in functions)
    return all(node.name and _IDENTIFIER.fullmatch(node.op) for node in graph_def.node[:100])


def _as_text(data: bytes) -> str | None:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not is_wide and re.search(rb"[\x00-\x08\x0e-\x19]", data[:4096]):
        return None
    if len(data) > limits.TEXT_FILE_BYTES:
        raise LoadError(f"text graphs may have {limits.TEXT_FILE_BYTES:,} bytes at most. Save it in binary.")
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        # Strings in a text graph are escaped, so other encodings can only show in comments.
        text = re.sub(r"(?m)^\s*#.*$", "", data.decode("latin-1"))
        if not text.isascii():
            return None
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _parse_text(text: str) -> Any:
    lines = (line.strip() for line in text.splitlines())
    first = re.match(r"\w*", next((line for line in lines if line and line[0] != "#"), ""))[0]  # type: ignore[index]
    for message_type in (GraphDef, MetaGraphDef, SavedModel):
        if first in message_type.DESCRIPTOR.fields_by_name:
            try:
                proto = text_format.Parse(text, message_type())
            except (text_format.ParseError, RecursionError, ValueError) as error:
                reason = " ".join(str(error).split())[:200]
                raise LoadError(f"its text is cut off or damaged, at {reason}. Mend that line.") from error
            if _holds_a_graph(proto):
                return proto
    raise LoadError("it is text, but holds no TensorFlow graph. Pass a GraphDef, MetaGraphDef or SavedModel.")
