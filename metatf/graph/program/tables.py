"""Lookup tables: which ops fill them, and how a program that loses its saver keeps their contents."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from metatf.errors import TargetError
from metatf.graph.program.body import distinct, placeholder
from metatf.graph.program.state import ANONYMOUS_TABLES, Readable, Restorer
from metatf.meta import mt
from metatf.meta.facts import value_of
from metatf.meta.terms import Attrs, Op, behind_identities, constant, make_node_def, make_op, with_inputs
from metatf.meta.terms.symbol import TFlowMetaOpDef

RESTORE_TABLES = "restore_tables"
"""The name of the op that fills mutable tables from constants. A graph file declares no init op."""
_IN_RESTORE_TABLES = re.compile(rf"(^|/){RESTORE_TABLES}((_\d+)*|/fill(_\d+)*)$")

STATIC_TABLES = ("HashTable", "HashTableV2")
TABLE_FILLS = frozenset(
    op for op in dir(tf.raw_ops) if op.startswith(("InitializeTable", "LookupTableImport"))
)


def is_mutable_table(op: Op) -> bool:
    return "Mutable" in op.type and "HashTable" in op.type


def restoring_ops(ops: Iterable[Op]) -> tuple[Op, ...]:
    """The ops that fill mutable tables from constants. They are known by their names, which edits keep."""
    named = [op for op in ops if op.guarded and _IN_RESTORE_TABLES.search(str(op.name))]
    steps = [step for op in named for step in (op.control_inputs if op.type == "NoOp" else [op])]
    return distinct(op for op in steps if op.op_def.schema.has_effect)


def restorer_of(table: Op, keys: Readable, values: Readable) -> Restorer:
    """The op by which a saver would fill `table` with these keys and values."""
    attr = table.node_def.attr
    given = [placeholder(attr[key], None, None).output(0) for key in ("key_dtype", "value_dtype")]
    return Restorer(mt.LookupTableImportV2(table.output(0), *given), {1: keys, 2: values})


def restorer_with_constants(restorer: Restorer) -> Op:
    """The restorer's op, with constants for what it would take from the checkpoint."""
    op, values = restorer.op, {at: each.read() for at, each in restorer.values.items()}
    table = behind_identities(op.flat[0]).op
    if op.type.startswith("LookupTableImport") and is_mutable_table(table):
        # Insert rather than import, which would erase what the init op inserts at the same time.
        insert = mt.LookupTableInsertV2 if op.flat[0].dtype == tf.resource else mt.LookupTableInsert
        entries = _entries(table, values[1], values[2]) if "Dense" in table.type else (values[1], values[2])
        return insert(op.flat[0], *map(constant, entries))
    flat = [constant(values[at]) if at in values else tensor for at, tensor in enumerate(op.flat)]
    return with_inputs(op, tuple(flat), ())


def _entries(table: Op, keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The keys and values in a dense table's buckets, since TensorFlow cannot import constant buckets."""
    in_use = np.ones(len(keys), bool)
    for marker in map(value_of, table.flat):  # the keys of an empty bucket, and of a deleted one
        if marker is None:
            raise TargetError(
                f"The empty or deleted key of the table {table.name!r} is not a constant, so its contents "
                "cannot be carried over. Export the model with constants for them."
            )
        in_use &= (keys != marker.reshape(-1)).any(axis=1)
        key_shape = marker.shape
    value_shape = table.node_def.attr["value_shape"].as_list()
    return keys[in_use].reshape(-1, *key_shape), values[in_use].reshape(-1, *value_shape)


def as_named_table(op: Op) -> Op:
    """`op`, or a named table in place of an anonymous one, which a Session would make anew in every run."""
    if op.type not in ANONYMOUS_TABLES:
        return op
    node, op_def = op.node_def, TFlowMetaOpDef(f"{op.type.removeprefix('Anonymous')}V2")
    attr = Attrs(op_def, {**node.attr.given, "shared_name": f"anonymous/{op.name}"})
    return make_op(
        op_def, make_node_def(op_def.name, node.name, attr, node.device), op.flat, op.control_inputs
    )
