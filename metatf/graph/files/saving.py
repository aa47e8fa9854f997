"""`save`: writes a target in one of TensorFlow's own formats, atomically."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.fingerprint_pb2 import FingerprintDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from metatf import _tf, limits
from metatf.errors import SaveError
from metatf.graph.files.atomic import replacing, write_chunks
from metatf.graph.files.loading import FINGERPRINT, SAVED_MODEL_FILES
from metatf.graph.targets.kinds import meta_graph_of
from metatf.graph.targets.meta_graph import Bundle, TFlowMetaGraph
from metatf.graph.targets.protos import copy_without, field, serialized
from metatf.meta.convert.building import is_external
from metatf.meta.facts.shapes import dims_of
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op
from metatf.ops import traits

_ENDINGS = {
    ".pb": TFlowMetaGraph.graph_def_chunks,
    ".pbtxt": lambda graph: [text_format.MessageToString(graph.as_graph_def()).encode()],
    ".meta": TFlowMetaGraph.meta_graph_def_chunks,
    ".metatxt": lambda graph: [text_format.MessageToString(graph.as_meta_graph_def()).encode()],
}


@rare_collections()
def save(graph: Any, path: str | os.PathLike[str]) -> None:
    """Write any target to `path`. A failure, or a kill, leaves what was there whole.

    The ending chooses the format: `.pb` and `.pbtxt` for a `GraphDef`, `.meta` and `.metatxt` for a
    `MetaGraphDef`, and none (or a closing slash) for a SavedModel, the only one that holds variables.

    Raises:
        SaveError: with the path and the cause.
    """
    is_folder = os.fspath(path).endswith(("/", os.sep)) or Path(path).is_dir() or not Path(path).suffix
    path, program = Path(path), meta_graph_of(graph)
    try:
        _check_destination(path, is_folder)
        with replacing(path) as new:
            if is_folder:
                _write_saved_model(program, new)
            else:
                _check_self_contained(program)
                write_chunks(new, _within_limit(_ENDINGS[path.suffix.lower()](program)))
    except (OSError, SaveError) as error:
        raise SaveError(f"Cannot save to {path}: {getattr(error, 'strerror', None) or error}") from error


def _check_destination(path: Path, is_folder: bool) -> None:
    if not is_folder and path.suffix.lower() not in _ENDINGS:
        raise SaveError(f"the ending is not {', '.join(_ENDINGS)}. For a SavedModel, end the path with '/'.")
    if path.name in SAVED_MODEL_FILES:
        raise SaveError("that name is for the graph inside a SavedModel. Pass the folder.")
    if is_folder and path.is_file():
        raise SaveError("a file is in the way of the SavedModel folder.")
    if (
        path.is_dir()
        and any(path.iterdir())
        and not any((path / name).exists() for name in SAVED_MODEL_FILES)
    ):
        raise SaveError("that folder holds something other than a SavedModel. Choose a new or empty one.")


def _check_self_contained(graph: TFlowMetaGraph) -> None:
    captures = getattr(graph.source, "captured_inputs", ())
    is_constant = len(captures) == sum(t.op.type == "Const" for t in getattr(graph.source, "inputs", ()))
    if not is_constant or any(op.source is not None and is_external(op) for op in graph.ops):
        raise SaveError("a graph file cannot hold its variables. `freeze` it, or save it as a SavedModel.")


def _within_limit(chunks: Any) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if size > limits.FILE_BYTES:
            raise SaveError(f"TensorFlow cannot read a graph file of over {limits.FILE_BYTES:,} bytes.")
        yield chunk


def _write_saved_model(graph: TFlowMetaGraph, folder: Path) -> None:
    if isinstance(graph.source, _tf.ConcreteFunction):
        _export(graph.source, folder)
        return
    folder.mkdir()
    bundle = graph.bundle
    if bundle is None:
        graphs, version = [_servable(graph)], 1
    else:
        graphs = [*bundle.others[: bundle.position], graph, *bundle.others[bundle.position :]]
        version = bundle.schema_version
        _copy_side_files(bundle, folder)
    chunks = [serialized(SavedModel(saved_model_schema_version=version))]
    chunks += [chunk for each in graphs for chunk in field(2, *each.meta_graph_def_chunks())]
    write_chunks(folder / SAVED_MODEL_FILES[0], _within_limit(chunks))
    del chunks
    _write_fingerprint(folder)


def _export(concrete: _tf.ConcreteFunction, folder: Path) -> None:
    module = tf.Module()
    module.weights = list(concrete.variables)
    try:
        tf.saved_model.save(module, str(folder), signatures=concrete)
    except (ValueError, TypeError, AssertionError) as error:
        raise SaveError(f"TensorFlow cannot export this function: {error}") from error


def _copy_side_files(bundle: Bundle, folder: Path) -> None:
    for name, (size, modified) in bundle.files.items():
        source, copy = bundle.folder / name, folder / name
        if not source.is_file() or (source.stat().st_size, source.stat().st_mtime_ns) != (size, modified):
            raise SaveError(f"{source} has changed or gone since the model was loaded. Load it again.")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
        os.utime(copy, ns=(modified, modified))


def _write_fingerprint(folder: Path) -> None:
    fingerprint = FingerprintDef.FromString(_tf.CreateFingerprintDef(str(folder)))
    if getattr(fingerprint, "uuid", ""):
        # TensorFlow draws this at random, and one model should always give the same bytes.
        fingerprint.uuid = ""
        fingerprint.uuid = str(int.from_bytes(hashlib.sha256(serialized(fingerprint)).digest()[:16], "big"))
    write_chunks(folder / FINGERPRINT, [serialized(fingerprint)])


def _servable(graph: TFlowMetaGraph) -> TFlowMetaGraph:
    """A graph without variables, with the tag and the signature that a server needs."""
    _check_self_contained(graph)
    for op in graph.ops:
        if op.type in traits.VARIABLES:
            raise SaveError(
                f"the graph does not hold the value of its variable {op.name!r}. Save it as .meta."
            )
    shell = copy_without(graph.shell)
    shell.meta_info_def.tags[:] = graph.tags or ["serve"]
    if not shell.signature_def:
        signature = shell.signature_def["serving_default"]
        signature.method_name = "tensorflow/serving/predict"
        _describe(signature.inputs, [op for op in graph.inputs if not op.flat])
        _describe(signature.outputs, graph.outputs)
    return TFlowMetaGraph(graph.ops, graph.functions, shell)


def _describe(infos: Any, ops: Any) -> None:
    op: Op
    for op in ops:
        for tensor in (tensor for tensor in op.outputs if tensor.dtype is not None):
            info = infos[op.node_def.name + (f"_{tensor.value_index}" if tensor.value_index else "")]
            info.name = f"{op.node_def.name}:{tensor.value_index}"
            info.dtype = tensor.dtype.as_datatype_enum
            info.tensor_shape.CopyFrom(tf.TensorShape(dims_of(tensor)).as_proto())
