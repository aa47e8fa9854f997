"""The keys of a function's results or of a nest of tensors, and how sparse and ragged ones are split."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from metatf.graph.program.program import Signature
from metatf.graph.targets.saved_model.derived_functions import encoded, spec_of
from metatf.graph.targets.saved_model.signatures import components
from metatf.meta.convert.writing import Names
from metatf.meta.terms.core import Value

_COMPOSITES = tf.SparseTensor, tf.RaggedTensor

Path = Sequence[str | int]


def flatten_with_paths(nest: object, expand_composites: bool = False) -> Iterator[tuple[Path, tf.Tensor]]:
    """Each leaf of a nest, after the keys and positions that lead to it."""
    paths = tf.__internal__.nest.yield_flat_paths(nest, expand_composites)
    return zip(paths, tf.nest.flatten(nest, expand_composites), strict=True)


def key_at(path: Path) -> str:
    """The key that an export gives a result: `logits`, `heads/0` or `output_1`."""
    key = "/".join(map(str, path or [0]))
    return key if path and isinstance(path[0], str) else f"output_{key}"


def _leaves(results: object) -> Iterator[tuple[object, list[str]]]:
    """Each result, with its key; or for a composite, with `key/0`, `key/1` and so on for its parts."""
    names = Names()
    for path, leaf in flatten_with_paths(results):
        key = key_at(path)
        parts = [part for part in tf.nest.flatten(leaf, expand_composites=True) if part is not None]
        is_whole = len(parts) == 1 and not isinstance(leaf, _COMPOSITES)
        yield leaf, [names.claim(key if is_whole else f"{key}/{i}") for i in range(len(parts))]


def keys_of(results: object) -> list[str]:
    """A key for each tensor in a nest."""
    return [key for _, keys in _leaves(results) for key in keys]


def signature_for(inputs: Mapping[str, str], results: object, values: Sequence[Value]) -> Signature:
    """The signature that gives `values`, the flat terms of a nest of `results`. It records the composites."""
    keys = keys_of(results)
    keys = keys if len(keys) == len(values) else [f"output_{at}" for at in range(len(values))]
    outputs = {key: str(each.name) for key, each in zip(keys, values, strict=True)}
    definition = SignatureDef()
    for leaf, keys in _leaves(results):
        if isinstance(leaf, _COMPOSITES) and all(key in outputs for key in keys):
            composite = definition.outputs[keys[0].removesuffix("/0")].composite_tensor
            composite.type_spec.CopyFrom(encoded(tf.type_spec_from_value(leaf)).type_spec_value)
            for key in keys:
                composite.components.add(name=outputs[key])
    return Signature(inputs, outputs, definition)


def by_key(signature: Signature, tensors: Sequence[object]) -> dict[str, object]:
    """The results of an edited program, with the parts of each composite put together again."""
    results = dict(zip(signature.outputs, tensors, strict=True))
    stems = {name: key.removesuffix("/0") for key, name in signature.outputs.items() if key.endswith("/0")}
    for info in getattr(signature.definition, "outputs", {}).values():
        names = components(info)
        keys = [f"{stems.get(names[0])}/{i}" for i in range(len(names))]
        if all(isinstance(results.get(key), tf.Tensor) for key in keys):
            parts = list(map(results.pop, keys))
            whole = tf.nest.pack_sequence_as(spec_of(info, ""), parts, expand_composites=True)
            results[stems[names[0]]] = whole
    return results
