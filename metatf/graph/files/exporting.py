"""Writes a traced function or a Keras model as a SavedModel, with all the state that it uses."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf
from google.protobuf.message import Error as ProtobufError

from metatf import _tf, limits
from metatf.errors import SaveError
from metatf.graph.program.body import distinct
from metatf.graph.targets.result_keys import flatten_with_paths, key_at
from metatf.meta.convert import Names

TOO_LARGE = (
    f"its graph is over 2 GiB ({limits.FILE_BYTES:,} bytes), the most that TensorFlow can read. "
    "Keep the weights in variables, by saving a SavedModel that is not frozen, or `extract` a smaller part."
)


def export(traces: Sequence[_tf.ConcreteFunction], folder: str) -> None:
    """Write a SavedModel. The first trace is its default signature, and the others `trace_1` and so on."""
    keys = [tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY, *(f"trace_{n}" for n in range(1, len(traces)))]
    root = tf.Module()
    root.weights = list(distinct(variable for trace in traces for variable in trace.variables))
    root.resources = list(distinct(owner for trace in traces for owner in _owners(trace.captured_inputs)))
    try:
        with tf.init_scope():
            signatures = dict(zip(keys, map(_with_flat_results, traces), strict=True))
            tf.saved_model.save(root, folder, signatures=signatures)
    except (ValueError, TypeError, AssertionError, ProtobufError) as error:
        if isinstance(error, ProtobufError) or "2GB" in str(error):
            raise SaveError(TOO_LARGE) from error
        raise SaveError(f"TensorFlow cannot export this function: {error}") from error


def _owners(captures: Sequence[tf.Tensor]) -> Iterator[tf.Module]:
    """The tables, variables and assets that captured tensors stand for. A function holds only the tensors."""
    for capture in captures:
        owner: Callable[[], tf.Module | None] | None = getattr(capture, "_parent_trackable", None)
        if owner is not None and (resource := owner()) is not None:
            yield resource
    file_names = {id(capture) for capture in captures if capture.dtype == tf.string}
    if file_names:
        # An asset's path does not refer to the asset, so search the heap for it.
        assets = [each for each in gc.get_objects() if issubclass(type(each), tf.saved_model.Asset)]
        yield from (asset for asset in assets if id(asset.asset_path) in file_names)


def _with_flat_results(trace: _tf.ConcreteFunction) -> _tf.ConcreteFunction:
    """`trace`, with nested results flattened under keys such as `heads/0`. Signatures cannot nest."""
    results = trace.structured_outputs
    if not tf.nest.is_nested(results):
        parts = [results]
    else:
        parts = list(results.values() if isinstance(results, Mapping) else results)
    if not any(part is None or tf.nest.is_nested(part) for part in parts):
        return trace

    def flat(*args: tf.Tensor, **kwargs: tf.Tensor) -> dict[str, tf.Tensor]:
        keys, pairs = Names(), flatten_with_paths(trace(*args, **kwargs))
        return {keys.claim(key_at(path)): result for path, result in pairs if result is not None}

    # Name the specs by the input keys. The trace's own specs have lower-case node names.
    args, kwargs = _tf.map_specs(tf.TensorSpec.from_spec, trace, _tf.argument_names(trace))
    return tf.function(flat, autograph=False).get_concrete_function(*args, **kwargs)
