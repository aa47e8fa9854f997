"""Where a graph's variables and tables get their first values. No op of a saver is run for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef

from metatf.errors import TargetError
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.meta.terms.core import Op, Tensor, op_of
from metatf.meta.terms.dtypes import constant_value
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits
from metatf.running.base import as_array, listed
from metatf.running.outputs import INIT_SIGNATURE, Search, reaches_outside

_ASSIGNS = ("Assign", "AssignVariableOp")
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")


@dataclasses.dataclass
class Start:
    """How to bring a graph into the state in which it is meant to run. Ops are keyed by identity."""

    saved: dict[int, list[np.ndarray]] = dataclasses.field(default_factory=dict)
    """From the checkpoint: a variable's value, or a table's keys and values."""
    initializers: dict[int, Op] = dataclasses.field(default_factory=dict)
    """The assignment that initializes a variable."""
    setup: list[Op] = dataclasses.field(default_factory=list)
    """What to run once the variables are set, such as the ops that fill tables."""
    assets: list[tuple[Tensor, str]] = dataclasses.field(default_factory=list)
    """The paths to feed while doing so."""


def start_of(graph: TFlowMetaGraph, notes: list[str]) -> Start:
    """The checkpoint's values, the initializers and the setup of a whole graph."""
    outside, collections = Search(reaches_outside), graph.collections
    start = Start(saved=_checkpoint(graph))
    items = [item for items in collections.values() for item in items]
    declared = {getattr(item, "initializer_name", "").removesuffix(":0") for item in items}
    for op in graph.ops:
        variable = op.flat[0].op if op.type in _ASSIGNS else None
        if variable is not None and (op.name in declared or op.name == f"{variable.name}/Assign"):
            start.initializers |= {} if outside(op) else {id(variable): op}
    setup = [item for key in _INIT_COLLECTIONS for item in collections.get(key, ())]
    if INIT_SIGNATURE in graph.signatures:
        setup += [
            graph[info.name.split(":")[0]] for info in graph.signatures[INIT_SIGNATURE].outputs.values()
        ]
    setup = list(filter(None, map(op_of, setup)))
    start.setup = [op for op in setup if not outside(op)]
    if len(start.setup) < len(setup):
        notes.append(
            f"Left out, as it writes or restores: the setup {listed(op.name for op in setup if outside(op))}."
        )
    for asset in (*graph.shell.asset_file_def, *(item for item in items if isinstance(item, AssetFileDef))):
        if graph.bundle is not None and asset.tensor_info.name in graph:
            tensor: Any = graph[asset.tensor_info.name]
            start.assets.append((tensor, str(graph.bundle.folder / "assets" / asset.filename)))
    return start


def _checkpoint(graph: TFlowMetaGraph) -> dict[int, list[np.ndarray]]:
    restore = graph.shell.saver_def.restore_op_name.split(":")[0]
    if graph.bundle is None or "variables/variables.index" not in graph.bundle.files or restore not in graph:
        return {}
    prefix = graph.bundle.folder / "variables" / "variables"
    try:
        reader = tf.train.load_checkpoint(str(prefix))
        return {
            id(target): [_sliced(as_array(reader.get_tensor(key)), part) for key, part in keys]
            for target, keys in _restored(graph, postorder([graph[restore]]), {})
        }
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        reason = str(getattr(error, "message", error)).splitlines()[0]
        raise TargetError(f"Cannot read the variables in {prefix.parent}: {reason}") from error


def _restored(
    graph: TFlowMetaGraph, ops: Sequence[Op], arguments: dict[int, Op], depth: int = 0
) -> Iterator[tuple[Op, list[tuple[str, str]]]]:
    """Each variable or table that a saver's `ops` would set, with the keys and slices that they read."""

    def outer(tensor: Tensor) -> Op:
        return arguments.get(id(tensor.op), tensor.op)

    for op in ops:
        if op.type in _ASSIGNS or op.type.startswith("LookupTableImport"):
            keys = [key for tensor in op.flat[1:] if (key := _key_of(tensor))]
            if len(keys) == len(op.flat) - 1:
                yield outer(op.flat[0]), keys
        elif op.type in traits.CALLS and depth < 8:
            body = graph.stored_functions[op.node_def.attr["f"].name].body
            if body is not None:
                passed = dict(zip(map(id, body.inputs), map(outer, op.flat), strict=False))
                yield from _restored(graph, body.ops, passed, depth + 1)


def _key_of(tensor: Tensor) -> tuple[str, str] | None:
    while tensor.op.type == "Identity":
        tensor = tensor.op.flat[0]
    op = tensor.op
    names = [value for value in map(constant_value, op.flat[1:]) if value is not None]
    if not op.type.startswith("Restore") or len(names) < len(op.flat) - 1:
        return None
    key, *part = (value.flat[tensor.value_index].decode() for value in names)
    return key, "".join(part)


def _sliced(value: np.ndarray, part: str) -> np.ndarray:
    """The part of a partitioned variable that a saver writes as `10 2 0,5:-`."""
    if not part:
        return value
    extents = [
        None if text == "-" else list(map(int, text.split(","))) for text in part.split()[-1].split(":")
    ]
    return value[tuple(slice(None) if e is None else slice(e[0], e[0] + e[1]) for e in extents)]
