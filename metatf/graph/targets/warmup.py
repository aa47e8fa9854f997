"""Keeps warm-up requests in step with the signatures. TensorFlow Serving refuses a model if one fails."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from metatf import _tf
from metatf.graph.program.program import DEFAULT_SIGNATURE, Program
from metatf.graph.targets.protos import remove_where
from metatf.graph.targets.references import renamed

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"

_MESSAGES = {
    "PredictionLog": {2: "Log classify", 3: "Log regress", 4: "MultiLog multi", 6: "PredictLog predict",
                      7: "PredictLog streamed"},
    "Log": {1: "Task requests"},
    "MultiLog": {1: "MultiRequest requests"},
    "MultiRequest": {1: "Task tasks"},
    "Task": {1: "ModelSpec model_spec"},
    "PredictLog": {1: "PredictRequest requests"},
    "PredictRequest": {1: "ModelSpec model_spec", 2: "Input inputs", 3: "string output_filter"},
    "Input": {1: "string key", 2: "bytes tensor"},
    "ModelSpec": {3: "string signature_name"},
}  # fmt: skip
"""The fields of Serving's `prediction_log.proto` that hold keys, by number. All others pass through."""
_SINGLE = ("model_spec", "key", "tensor", "signature_name")


def _log_type() -> type[Message]:
    file, kinds = descriptor_pb2.FileDescriptorProto(name="warmup.proto"), descriptor_pb2.FieldDescriptorProto
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, (kind, name) in zip(fields, map(str.split, fields.values()), strict=True):
            label = kinds.LABEL_OPTIONAL if name in _SINGLE else kinds.LABEL_REPEATED
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=name, number=number, label=label, **typed)
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())["PredictionLog"]


_PredictionLog = _log_type()


def read_logs(path: str) -> list[bytes] | None:
    """The records of a warm-up file; `None` if it is no such file."""
    try:
        with _tf.eager_mode():
            records = list(tf.data.TFRecordDataset(path).as_numpy_iterator())
        logs = [_PredictionLog.FromString(record) for record in records]
        return records if all(map(_requests, logs)) else None
    except (tf.errors.OpError, DecodeError):
        return None


def _requests(log: Message) -> list[Message]:
    parts = [*log.classify, *log.regress, *log.predict, *log.streamed]
    tasks = [task for part in log.multi for request in part.requests for task in request.tasks]
    return [*(request for part in parts for request in part.requests), *tasks]


def _key_of(request: Message) -> str:
    return request.model_spec.signature_name or DEFAULT_SIGNATURE


def updated_record(record: bytes, old: Program, new: Program) -> bytes | None:
    """A record with the keys that an edit gave; `None` if its signature has gone."""
    log = _PredictionLog.FromString(record)
    is_answered = all(_update_request(each, old, new) for each in _requests(log))
    return log.SerializeToString() if is_answered else None


def _update_request(request: Message, old: Program, new: Program) -> bool:
    """Give a request the signature name and the keys of `new`. Returns whether its signature is left."""
    key = _key_of(request)
    if key not in old.signatures:
        return True  # it is for another meta graph
    before = old.signatures[key]
    successors = [
        each for each, signature in new.signatures.items() if signature.definition is before.definition
    ]
    if key in new.signatures and (key in successors or new.merged):
        successors = [key]
    if not successors:
        return False
    if successors[0] != key:
        request.model_spec.signature_name = successors[0]
    after = new.signatures[successors[0]]

    def new_keys(old_names: Mapping[str, str], names: Mapping[str, str]) -> dict[str, str]:
        """For each old key whose tensor is still there, the key that it has now."""
        tensors = {
            k: new.merged.get(n) or renamed(n, new.renamed.get(None, {})) for k, n in old_names.items()
        }
        by_tensor = {name: each for each, name in names.items()}
        return {
            each: each if names.get(each) == name else by_tensor[name]
            for each, name in tensors.items()
            if name in by_tensor
        }

    if hasattr(request, "inputs"):
        inputs, outputs = new_keys(before.inputs, after.inputs), new_keys(before.outputs, after.outputs)
        remove_where(request.inputs, lambda each: each.key not in inputs)
        for each in request.inputs:
            each.key = inputs[each.key]
        request.output_filter[:] = [outputs[each] for each in request.output_filter if each in outputs]
    return True


def fits(record: bytes, signatures: Mapping[str, SignatureDef]) -> bool:
    """Whether a meta graph's signatures take the requests of a record."""
    requests = _requests(_PredictionLog.FromString(record))
    return all(_key_of(each) in signatures and _fits(each, signatures[_key_of(each)]) for each in requests)


def _fits(request: Message, signature: SignatureDef) -> bool:
    if not hasattr(request, "inputs"):
        return signature.method_name.endswith(("/classify", "/regress"))
    for each in request.inputs:
        tensor, info = TensorProto.FromString(each.tensor), signature.inputs.get(each.key)
        if info is None or tensor.dtype != info.dtype:
            return False
        if not tf.TensorShape(info.tensor_shape).is_compatible_with(tensor.tensor_shape):
            return False
    fed = {*(each.key for each in request.inputs), *signature.defaults}
    return fed == set(signature.inputs) and set(request.output_filter) <= set(signature.outputs)
