"""`SignatureDef`s to a program's signatures and back."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, MutableMapping

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef, TensorInfo

from metatf.errors import TargetError
from metatf.graph.program import Body, Program, Signature
from metatf.graph.program.tensors import shape_of
from metatf.graph.targets.protos import copy_without
from metatf.graph.targets.references import renamed
from metatf.meta.convert.reading import parse_input
from metatf.meta.facts import dims_of
from metatf.meta.terms import Tensor, is_same

INIT_OP = "__saved_model_init_op"
NOT_FOR_CALLERS = (INIT_OP, "__saved_model_train_op")
PREDICT = "tensorflow/serving/predict"
_FIXED_KEYS = {
    "tensorflow/serving/classify": {"classes", "scores"},
    "tensorflow/serving/regress": {"outputs"},
}
"""The methods for which TensorFlow Serving knows the keys: the input `inputs`, and these outputs."""


def has_fixed_keys(signature: Signature) -> bool:
    return signature.definition is not None and signature.definition.method_name in _FIXED_KEYS


def components(info: TensorInfo) -> list[str]:
    """The names of the tensors that make up an input or output: several, if it is sparse or ragged."""
    if info.HasField("coo_sparse"):
        sparse = info.coo_sparse
        return [sparse.indices_tensor_name, sparse.values_tensor_name, sparse.dense_shape_tensor_name]
    return [part.name for part in info.composite_tensor.components] or [info.name]


def read_signatures(shell: MetaGraphDef, main: Body) -> dict[str, Signature]:
    """Each signature that a caller may run. The parts of a composite get the keys `key/0`, `key/1`…"""

    def flattened(infos: Mapping[str, TensorInfo]) -> dict[str, str]:
        found: dict[str, str] = {}
        for key in sorted(infos):
            names = components(infos[key])
            if all(parse_input(name)[0] in main.by_name for name in names):
                keys = [key] if infos[key].name else [f"{key}/{i}" for i in range(len(names))]
                found.update(zip(keys, names, strict=True))
        return found

    definitions = {key: shell.signature_def[key] for key in sorted(shell.signature_def)}
    return {
        key: Signature(flattened(definition.inputs), flattened(definition.outputs), definition)
        for key, definition in definitions.items()
        if key not in NOT_FOR_CALLERS
    }


def with_composites(signature: Signature, inputs_of: Iterable[Signature], outputs_of: Signature) -> Signature:
    """`signature`, with the defaults and the sparse and ragged tensors that the other signatures declare."""
    definition = SignatureDef(method_name=PREDICT)
    for side, source in (*(("inputs", each) for each in inputs_of), ("outputs", outputs_of)):
        defaults = getattr(source.definition, "defaults", {})
        for key, info in getattr(source.definition, side, {}).items():
            names = [getattr(signature, side).get(f"{key}/{i}") for i in range(len(components(info)))]
            if not info.name and None not in names:
                getattr(definition, side)[key].CopyFrom(_made_of(info, names))
            elif side == "inputs" and key in defaults and signature.inputs.get(key) == info.name:
                definition.inputs[key].CopyFrom(info)
                definition.defaults[key].CopyFrom(defaults[key])
    return dataclasses.replace(signature, definition=definition)


def _made_of(composite: TensorInfo, names: list[str]) -> TensorInfo:
    info = copy_without(composite)
    if info.HasField("coo_sparse"):
        sparse = info.coo_sparse
        sparse.indices_tensor_name, sparse.values_tensor_name, sparse.dense_shape_tensor_name = names
    for part, name in zip(info.composite_tensor.components, names, strict=False):
        part.name = name
    return info


def write_signatures(shell: MetaGraphDef, old: Program, new: Program) -> None:
    """Make the signatures in `shell` those of `new`, with the dtypes and shapes that its tensors have."""
    for key in old.signatures.keys() - new.signatures.keys():
        del shell.signature_def[key]
    for key, signature in new.signatures.items():
        template = signature.definition or SignatureDef(method_name=PREDICT)
        definition = copy_without(template, "inputs", "outputs", "defaults")
        writer = _InfoWriter(old, new)
        writer.write(definition.inputs, signature.inputs, template.inputs)
        writer.write(definition.outputs, signature.outputs, template.outputs)
        for old_key, default in template.defaults.items():
            name = writer.followed(template.inputs[old_key].name)
            for new_key in (each for each, tensor in signature.inputs.items() if tensor == name):
                definition.defaults[new_key].CopyFrom(default)
        if _is_served(template) and not _is_served(definition):
            outputs = " and ".join(map(repr, sorted(_FIXED_KEYS[template.method_name])))
            raise TargetError(
                f"TensorFlow Serving would refuse the signature {key!r}: its method {template.method_name} "
                f"takes 'inputs' and gives {outputs}, in their dtypes. `extract` makes one with any keys."
            )
        shell.signature_def[key].CopyFrom(definition)


def _is_served(definition: SignatureDef) -> bool:
    """Whether TensorFlow Serving accepts `definition` as a signature to classify or regress with."""
    keys = _FIXED_KEYS.get(definition.method_name)
    is_valid = tf.compat.v1.saved_model.is_valid_signature(definition)
    return is_valid and keys is not None and set(definition.outputs) <= keys


class _InfoWriter:
    """Describes the tensors of one signature, inputs first."""

    def __init__(self, old: Program, new: Program) -> None:
        self.old, self.new = old.main, new.main
        self.new_names = new.renamed.get(None, {})
        self.shapes_changed = False

    def followed(self, name: str) -> str:
        return renamed(name, self.new_names)

    def write(
        self,
        infos: MutableMapping[str, TensorInfo],
        names: Mapping[str, str],
        before: Mapping[str, TensorInfo],
    ) -> None:
        """Fill `infos` for the tensors `names`, by key. What `before` declared stays where it holds."""
        templates = {self.followed(components(info)[0]): info for info in before.values()}
        written: set[str] = set()
        for key, name in names.items():
            template = templates.get(name)
            if key in written:
                continue
            if template is None or template.name:
                infos[key].CopyFrom(self._dense(name, template))
                continue
            stem, parts = key.removesuffix("/0"), list(map(self.followed, components(template)))
            if [names.get(f"{stem}/{i}") for i in range(len(parts))] == parts:
                infos[stem].CopyFrom(self._composite(template, parts))
                written.update(f"{stem}/{i}" for i in range(len(parts)))
            else:
                infos[key].CopyFrom(self._dense(name, None))

    def _dense(self, name: str, template: TensorInfo | None) -> TensorInfo:
        info = TensorInfo() if template is None else copy_without(template)
        info.name = name
        if self.new.by_name[parse_input(name)[0]].dtypes == ():
            return info
        tensor = self.new.tensor(name)
        before = self._before(template)
        if before is not None and is_same(before, tensor):
            return info
        shape, declared = shape_of(tensor), tf.TensorShape(info.tensor_shape)
        if tensor.op.type == "Placeholder" and (before is None or dims_of(before) != dims_of(tensor)):
            self.shapes_changed = True
        if template is None or self.shapes_changed or not shape.is_compatible_with(declared):
            info.tensor_shape.CopyFrom(shape.as_proto())
        if tensor.dtype is not None and (before is None or before.dtype != tensor.dtype):
            info.dtype = tensor.dtype.base_dtype.as_datatype_enum
        return info

    def _before(self, template: TensorInfo | None) -> Tensor | None:
        if template is None or parse_input(template.name)[0] not in self.old.by_name:
            return None
        return self.old.tensor(template.name)

    def _composite(self, template: TensorInfo, names: list[str]) -> TensorInfo:
        info = _made_of(template, names)
        parts, before = info.composite_tensor.components, template.composite_tensor.components
        for part, old in zip(parts, before, strict=True):
            part.CopyFrom(self._dense(part.name, old))
        return info
