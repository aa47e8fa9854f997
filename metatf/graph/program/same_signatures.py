"""Lets signatures that compute the same thing share their nodes, as the two of a Keras export can.

Apart, each would be a second user of the other's weights, and no rule would fold anything into those.
"""

from __future__ import annotations

import copy
import dataclasses

from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo

from metatf.graph.program.program import DEFAULT_SIGNATURE, Program, Signature
from metatf.meta.terms.core import Op, Value, op_of
from metatf.meta.terms.keys import identity_of
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits

_MAY_BE_SHARED = (traits.READS - traits.VARIABLES) | {"Assert", "CheckNumerics"}
"""Beside pure ops. Two random draws, for one, must stay two."""


def with_same_signatures_merged(program: Program) -> Program:
    """`program`, in which a signature that repeats another names that one's tensors."""
    signatures, merged = dict(program.signatures), dict(program.merged)
    distinct: list[Signature] = []
    for key in sorted(signatures, key=lambda each: each != DEFAULT_SIGNATURE):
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
    """Its keys, and all that it declares but the names of its tensors."""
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


def _ends(program: Program, signature: Signature) -> list[Value]:
    return [*map(program.main.tensor, signature.inputs.values()), *program.outputs_of(signature)]


def _repeats(program: Program, first: Signature, second: Signature) -> bool:
    if _interface(first) != _interface(second):
        return False
    ends = _ends(program, first), _ends(program, second)
    inputs = [op_of(value) for each in ends for value in each[: len(first.inputs)]]
    ops, others = postorder(ends[0]), postorder(ends[1])
    if len(ops) != len(others) or any(op.type != "Placeholder" for op in inputs):
        return False
    partners = {id(other): id(op) for op, other in zip(ops, others, strict=True)}
    fed = set(map(id, inputs))

    def correspond(values: list[Value], theirs: list[Value]) -> bool:
        translated = [(partners[op], index) for op, index in map(identity_of, theirs)]
        return list(map(identity_of, values)) == translated

    def is_alike(op: Op, other: Op) -> bool:
        if op is other:
            return True
        may_be_shared = op.op_def.schema.pure or op.type in _MAY_BE_SHARED or id(op) in fed
        return may_be_shared and _kind(op) == _kind(other)

    return correspond(*ends) and all(
        is_alike(op, other) and correspond(_operands(op), _operands(other))
        for op, other in zip(ops, others, strict=True)
    )


def _kind(op: Op) -> tuple[object, ...]:
    return op.type, op.node_def.device, op.node_def.attr.essential()


def _operands(op: Op) -> list[Value]:
    return [*op.flat, *op.control_inputs]
