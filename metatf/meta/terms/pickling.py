"""Pickles a term as a flat table, so that its depth does not matter."""

from __future__ import annotations

import pickle
from typing import Any

from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor, assemble_op
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.types import Input


class _Restored:
    """Unpickles as one empty dict for a whole pickle, so that terms pickled together go on sharing ops."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


_RESTORED = _Restored()


@rare_collections()
def reduce_op(root: Op) -> tuple[Any, ...]:
    def link(value: Input | Op) -> object:
        if type(value) is tuple:
            return tuple(map(link, value))
        if type(value) is Tensor and type(value.op) is Op:
            return [id(value.op), value.value_index, value.given_dtype]
        return id(value) if type(value) is Op else value

    table = [
        (id(op), op.op_def, op.node_def, link(op.inputs), link(op.control_inputs)) for op in postorder([root])
    ]
    return _restore, (_RESTORED, pickle.dumps(table))


@rare_collections()
def _restore(ops: dict[int, Op], table: bytes) -> Op:
    def follow(value: object) -> Any:
        if type(value) is tuple:
            return tuple(map(follow, value))
        if type(value) is list:
            return Tensor(ops[value[0]], *value[1:])
        return ops[value] if type(value) is int else value

    for key, op_def, node_def, inputs, controls in pickle.loads(table):
        if key not in ops:
            ops[key] = assemble_op(op_def, node_def, follow(inputs), follow(controls))
    return ops[key]
