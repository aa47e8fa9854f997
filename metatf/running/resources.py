"""Finds the live resources that a function uses. Beside variables, only tables can be put back."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from metatf.graph.program import Body
from metatf.graph.program.calls import CALLERS
from metatf.meta.terms import Op, identity_of
from metatf.ops import traits
from metatf.running.arrays import Contents, as_array, sorted_by_key
from metatf.running.effects import changes_state, reaches_outside, string_attrs, unwatched_effects

OWN_RESOURCES = ("Anonymous", "Dummy", "OneShotIterator")
"""The prefixes of the op types that make a resource which nothing outside the run can see."""

_WRITES_A_TABLE = ("LookupTableInsertV2", "LookupTableRemoveV2", "LookupTableImportV2")
_VALUE_DTYPES = (tf.float32, tf.int64, tf.int32, tf.float64, tf.string, tf.bool)


class ResourceUse(NamedTuple):
    """An op that takes a resource that may outlive the call."""

    op: Op
    handle: tf.Tensor | None
    """The eager handle, or `None` if it cannot be traced to one."""
    function: str | None


@dataclasses.dataclass(frozen=True, eq=False)
class LiveTable:
    """A live lookup table. TensorFlow aborts on an export with other dtypes than these."""

    handle: tf.Tensor
    key_dtype: tf.DType
    value_dtype: tf.DType

    def __hash__(self) -> int:
        return id(self.handle)

    def read(self) -> Contents:
        keys, values = tf.raw_ops.LookupTableExportV2(
            table_handle=self.handle, Tkeys=self.key_dtype, Tvalues=self.value_dtype
        )
        return sorted_by_key(as_array(keys), as_array(values))

    def write(self, contents: Contents) -> None:
        # A dense table takes over the buffers that it is given, and then writes to them.
        keys, values = (part.copy() for part in contents)
        tf.raw_ops.LookupTableImportV2(
            table_handle=self.handle,
            keys=tf.constant(keys, self.key_dtype),
            values=tf.constant(values, self.value_dtype),
        )


@dataclasses.dataclass(frozen=True, eq=False)
class UnlistedVariable:
    """A variable of which a function has only the handle."""

    handle: tf.Tensor
    dtype: tf.DType
    name: str = "Variable"
    trainable: bool = False

    def numpy(self) -> np.ndarray:
        return as_array(tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype))

    def assign(self, value: np.ndarray) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=tf.constant(value, self.dtype))


def traces_of_reading(dataset: tf.Tensor) -> list[str]:
    """The op types by which a pass over a live dataset would write, or change what the next one gets."""
    try:
        graph = tf.compat.v1.GraphDef.FromString(
            tf.raw_ops.DatasetToGraphV2(input_dataset=dataset, external_state_policy=1).numpy()
        )
    except tf.errors.OpError:
        return ["a dataset that cannot be inspected"]
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]

    def leaves_one(node: tf.compat.v1.NodeDef) -> bool:
        if node.op.startswith("Shuffle"):
            return node.attr["reshuffle_each_iteration"].b
        attr = string_attrs(node)
        return reaches_outside(node.op, attr) or ("Dataset" not in node.op and changes_state(node.op, attr))

    return [node.op for node in nodes if leaves_one(node)]


def uses_of_resources(bodies: Sequence[Body], handles: Mapping[str, tf.Tensor]) -> Iterator[ResourceUse]:
    """The uses in a function and its callees. `handles` has what the first body's inputs are, by name."""
    functions = {body.function: body for body in bodies[1:]}
    pending: list[tuple[Body, Mapping[str, tf.Tensor | None]]] = [(bodies[0], handles)]
    seen = set()
    for body, outer in pending:
        # A resource that the call makes for itself is in neither `outer` nor `found`.
        found = {identity_of(op.outputs[0]): outer[op.name] for op in body.inputs if op.name in outer}
        inputs = set(map(id, body.inputs))
        for op in body.ops:
            taken = {at: found[key] for at, t in enumerate(op.flat) if (key := identity_of(t)) in found}
            for at, output in enumerate(op.outputs if id(op) not in inputs else ()):
                if output.dtype == tf.resource and not op.type.startswith(OWN_RESOURCES):
                    forwards = op.type in ("Identity", "IdentityN") or op.type in traits.LOOPS
                    if at in taken or not forwards:
                        found[identity_of(output)] = taken[at] if forwards else None
            callees = [functions[name] for name in op.node_def.callees() if name in functions]
            for callee in callees:
                passed = _passed(op, callee, taken)
                if (visit := (callee.function, *((name, id(h)) for name, h in passed.items()))) not in seen:
                    seen.add(visit)
                    pending.append((callee, passed))
            if not (callees and _passes_its_operands(op)):
                yield from (ResourceUse(op, handle, body.function) for handle in taken.values())


def _passes_its_operands(op: Op) -> bool:
    return op.type in CALLERS or op.op_def.schema.is_function


def _passed(op: Op, callee: Body, taken: Mapping[int, tf.Tensor | None]) -> dict[str, tf.Tensor | None]:
    """The resources among a callee's inputs, by name."""
    if not _passes_its_operands(op):
        # A dataset's function takes its captures in an unknown order.
        return {own.name: None for own in callee.inputs if own.outputs[0].dtype == tf.resource}
    # A conditional's first operand chooses the branch.
    positions = enumerate(callee.inputs, len(op.flat) - len(callee.inputs))
    return {own.name: taken[at] for at, own in positions if at in taken}


def written(uses: Sequence[ResourceUse]) -> tuple[list[LiveTable], list[str]]:
    """The tables that some uses write to, and the types of the ops whose effects cannot be undone."""
    tables: dict[int, LiveTable | None] = {}
    lasting = set()
    for use in (use for use in uses if unwatched_effects([use.op])):
        is_table = use.handle is not None and use.op.type in _WRITES_A_TABLE
        if is_table and id(use.handle) not in tables:
            tables[id(use.handle)] = _table([other for other in uses if other.handle is use.handle])
        if not is_table or tables[id(use.handle)] is None:
            lasting.add(use.op.type)
    return [table for table in tables.values() if table is not None], sorted(lasting)


def _table(uses: Sequence[ResourceUse]) -> LiveTable | None:
    """The table that these are the uses of, if its contents can be read."""
    handle, attrs = uses[0].handle, [use.op.node_def.attr for use in uses]
    key_dtype = next(attr["Tin"] for attr in attrs if "Tin" in attr)
    # A removal does not name the values' dtype. Find it with look-ups, which fail cleanly on a wrong one.
    for dtype in [attr["Tout"] for attr in attrs if "Tout" in attr][:1] or _VALUE_DTYPES:
        with contextlib.suppress(tf.errors.OpError):
            if not any("Tout" in attr for attr in attrs):
                keys, default = tf.zeros([0], key_dtype), tf.zeros([], dtype)
                tf.raw_ops.LookupTableFindV2(table_handle=handle, keys=keys, default_value=default)
            table = LiveTable(handle, key_dtype, dtype)
            table.read()
            return table
    return None
