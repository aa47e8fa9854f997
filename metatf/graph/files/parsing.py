"""Tells a graph file's format by its content, and parses it. For any other file, says what it is."""

from __future__ import annotations

import io
import json
import re
from typing import TypeAlias

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from metatf import limits
from metatf.errors import LoadError

GraphMessage: TypeAlias = GraphDef | MetaGraphDef | SavedModel

_MESSAGE_TYPES = (GraphDef, MetaGraphDef, SavedModel)
_SAVED_MODEL_START = b"\x08\x01\x12"
_IDENTIFIER = re.compile(r"[A-Za-z_][\w>./-]*")
_FIRST_FIELD = re.compile(r"(?m)^[ \t]*(\w+)\s*[:{<]")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19]")
_OTHER_FORMATS = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the file itself. Run `git lfs pull`."),
    (rb"(?s).{4}TFL3", "a TensorFlow Lite model. Load the SavedModel that it was converted from."),
    (rb"\x1f\x8b", "compressed with gzip. Unpack it first."),
    (rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x3a]", "probably an ONNX model. Convert it to a SavedModel first."),
    (rb"\s*[{<]", "JSON or HTML, not a TensorFlow graph. Check that the download or export worked."),
)
_DAMAGED = "it is cut off, damaged, or no GraphDef, MetaGraphDef or SavedModel. Export or fetch it again."


def parse(data: bytes) -> GraphMessage:
    """The message that `data` holds, in binary or as text."""
    if not data or data.isspace():
        raise LoadError("the file is empty. Export or download it again.")
    is_saved_model = data.startswith(_SAVED_MODEL_START)
    for message_type in [SavedModel] if is_saved_model else _MESSAGE_TYPES:
        try:
            message = message_type.FromString(data)
        except DecodeError:
            continue
        if _holds_a_graph(message):
            return message
    for start, explanation in _OTHER_FORMATS:
        if re.match(start, data) and not is_saved_model:
            raise LoadError(f"it is {explanation}")
    return _parse_text(data)


def _holds_a_graph(message: GraphMessage) -> bool:
    """Whether a parsed message looks like a graph. Almost any bytes parse as some message."""
    if isinstance(message, SavedModel):
        return bool(message.meta_graphs) and all(map(_holds_a_graph, message.meta_graphs))
    graph_def = message if isinstance(message, GraphDef) else message.graph_def
    if not graph_def.node:
        functions = graph_def.library.function
        return bool(functions) and all(_IDENTIFIER.fullmatch(f.signature.name) for f in functions)
    return all(node.name and _IDENTIFIER.fullmatch(node.op) for node in graph_def.node[:100])


def _parse_text(data: bytes) -> GraphMessage:
    # Bytes that are not UTF-8 are harmless in a comment. Anywhere else the parser reports them.
    reader = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "surrogateescape")
    try:
        text = reader.read(limits.TEXT_FILE_BYTES).rstrip("\x1a")  # Windows's `copy` appends a Ctrl-Z
    except UnicodeError as error:
        raise LoadError(_DAMAGED) from error
    fields = (found[1] for found in _FIRST_FIELD.finditer(text))
    message_type = next(filter(None, map(_type_with_field, fields)), None)
    if message_type is None and _CONTROL_CHARACTER.search(text):
        raise LoadError(_DAMAGED)
    if len(data) > limits.TEXT_FILE_BYTES:
        raise LoadError(f"text graphs may have {limits.TEXT_FILE_BYTES:,} bytes at most. Save it in binary.")
    message = None if message_type is None else _parse_as(message_type, text)
    if message is None or not _holds_a_graph(message):
        raise LoadError(
            "it is text, but holds no TensorFlow graph. Pass a GraphDef, MetaGraphDef or SavedModel."
        )
    return message


def _type_with_field(name: str) -> type[GraphMessage] | None:
    return next((each for each in _MESSAGE_TYPES if name in each.DESCRIPTOR.fields_by_name), None)


def _parse_as(message_type: type[GraphMessage], text: str) -> GraphMessage:
    try:
        return text_format.Parse(text, message_type())
    except (text_format.ParseError, RecursionError, SystemError, ValueError) as error:
        reason = " ".join(str(error).split())[:200].encode(errors="replace").decode().rstrip(".")
        if "utf-8" in str(error).lower():
            raise LoadError(f"its text is not UTF-8, at {reason}. Save it as UTF-8.") from error
        raise LoadError(f"its text is cut off or damaged, at {reason}. Mend that line.") from error
