"""Lets signatures that compute the same thing share their nodes, as the two of a Keras export can.

Otherwise each would be a second user of the other's weights, and no rule would fold anything into those.
"""

from __future__ import annotations

import copy
import dataclasses

from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo

from metatf.graph.program.dataflow import outline
from metatf.graph.program.program import Program, Signature, default_first
from metatf.meta.terms.core import Op
from metatf.ops import traits

_MAY_BE_SHARED = (traits.READS - traits.VARIABLES) | {"Assert", "CheckNumerics"}
"""The impure ops of which one can stand for two. Two random draws, for example, must stay two."""


def with_duplicate_signatures_merged(program: Program) -> Program:
    """`program`, in which a signature that repeats another names that one's tensors."""
    signatures, merged = dict(program.signatures), dict(program.merged)
    distinct: list[Signature] = []
    for key in default_first(signatures):
        own = signatures[key]
        first = next((other for other in distinct if other != own and _repeats(program, other, own)), None)
        if first is None:
            distinct.append(own)
        else:
            signatures[key] = first
            merged.update(zip(_names(own), _names(first), strict=True))
    return dataclasses.replace(program, signatures=signatures, merged=merged)


def _names(signature: Signature) -> list[str]:
    return [*signature.inputs.values(), *signature.outputs.values()]


def _interface(signature: Signature) -> list[object]:
    """A signature's keys, and all that it declares but the names of its tensors."""
    declared = copy.deepcopy(signature.definition) or SignatureDef()
    for info in (*declared.inputs.values(), *declared.outputs.values()):
        _clear_names(info)
    return [list(signature.inputs), list(signature.outputs), declared]


def _clear_names(info: TensorInfo) -> None:
    info.ClearField("name")
    if info.HasField("coo_sparse"):
        info.coo_sparse.Clear()
    for part in info.composite_tensor.components:
        _clear_names(part)


def _repeats(program: Program, first: Signature, second: Signature) -> bool:
    return _interface(first) == _interface(second) and _outline(program, first) == _outline(program, second)


def _outline(program: Program, signature: Signature) -> list[object]:
    inputs = list(map(program.main.tensor, signature.inputs.values()))
    if any(tensor.op.type != "Placeholder" for tensor in inputs):
        return [object()]  # a signature that feeds a computed tensor equals no other
    fed = {id(tensor.op) for tensor in inputs}

    def label(op: Op) -> object:
        may_be_shared = op.op_def.schema.pure or op.type in _MAY_BE_SHARED or id(op) in fed
        return op.node_def.device if may_be_shared else id(op)

    return outline([*inputs, *program.outputs_of(signature)], label)
