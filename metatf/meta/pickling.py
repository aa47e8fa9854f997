"""Pickles a term as a flat table, so that its depth does not matter."""

from __future__ import annotations

from typing import Any

from metatf.meta.collector import rare_collections
from metatf.meta.symbol import remember
from metatf.meta.terms import Op, Tensor, assemble_op, postorder


@rare_collections()
def reduce_op(root: Op) -> tuple[Any, ...]:
    rows: dict[int, int] = {}
    table = []

    def link(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(link, value))
        if type(value) is Tensor and type(value.op) is Op:
            return [rows[id(value.op)], value.value_index, value.given_dtype]
        return rows[id(value)] if type(value) is Op else value

    for op in postorder([root]):
        # Pickle writes one list once, so terms that are pickled together go on sharing this op.
        if not hasattr(op, "_ticket"):
            remember(op, "_ticket", [])
        ticket = op._ticket  # type: ignore[attr-defined]
        table.append((ticket, op.op_def, op.node_def, link(op.inputs), link(op.control_inputs)))
        rows[id(op)] = len(rows)
    return _restore, (table,)


@rare_collections()
def _restore(table: list[tuple[Any, ...]]) -> Op:
    ops: list[Op] = []

    def follow(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(follow, value))
        if type(value) is list:
            return Tensor(ops[value[0]], *value[1:])
        return ops[value] if type(value) is int else value

    for ticket, op_def, node_def, inputs, controls in table:
        if not ticket:
            ticket.append(assemble_op(op_def, node_def, follow(inputs), follow(controls)))
        ops.append(ticket[0])
    return ops[-1]
