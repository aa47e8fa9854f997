"""Terms for the ops of a live `tf.Graph`. Each op has one term, kept on its graph and freed with it."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from metatf import _tf
from metatf.errors import MetaReificationError
from metatf.meta.convert.reading import NodeReader
from metatf.meta.terms import loops
from metatf.meta.terms.attrs import COLOCATION, CUSTOM_GRADIENT
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor, make_op
from metatf.meta.terms.node_def import TFlowMetaNodeDef
from metatf.meta.terms.symbol import TFlowMetaOpDef
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits, values

_LOCK = threading.RLock()


@rare_collections()
def read(operations: Sequence[tf.Operation], refresh: bool = False) -> list[Op]:
    """The terms for some ops of one graph.

    TensorFlow changes an op in place now and then, as when it differentiates a call. `refresh` looks at
    every op again, and keeps the terms of those that are as they were.
    """
    if not operations:
        return []
    graph = operations[0].graph
    with _LOCK:
        if not hasattr(graph, "_metatf_terms"):
            graph._metatf_terms = {}
        cache: dict[Any, Op] = graph._metatf_terms
        unread, built = _gather(operations, {} if refresh else cache)
        if not refresh and built and any(op.type in traits.FLOW for op in unread.values()):
            unread, built = _gather(operations, {})

        def make(
            op_def: TFlowMetaOpDef,
            node_def: TFlowMetaNodeDef,
            flat: tuple[Tensor, ...],
            controls: tuple[Op, ...],
        ) -> Op:
            key = node_def.name or (node_def, *(op.name for op in controls))
            new = make_op(op_def, node_def, flat, controls, unread.get(key))
            if key not in cache or not _unchanged(cache[key], new):
                cache[key] = new
            return cache[key]

        if unread:
            protos = (unread[name].node_def for name in reversed(unread))
            NodeReader(_tf.graph_functions(graph), make).graph(protos, built)
        return [cache[op.name] for op in operations]


def _gather(
    operations: Iterable[tf.Operation], cache: dict[Any, Op]
) -> tuple[dict[Any, tf.Operation], dict[Any, Op]]:
    """The ancestors that have no term yet, and the cached terms that those read, each by name."""
    unread: dict[Any, tf.Operation] = {}
    built: dict[Any, Op] = {}
    pending = list(operations)
    while pending:
        op = pending.pop()
        name = op.name
        if name in cache and cache[name].source is op:
            built[name] = cache[name]
        elif name not in unread:
            unread[name] = op
            pending += [tensor.op for tensor in op.inputs]
            pending += op.control_inputs
    return unread, built


def _unchanged(old: Op, new: Op) -> bool:
    return (
        old.source is new.source
        and len(old.deps) == len(new.deps)
        and all(a is b for a, b in zip(old.deps, new.deps, strict=True))
        and [t.value_index for t in old.flat] == [t.value_index for t in new.flat]
        and old.node_def.device == new.node_def.device
        and (old.type == "Const" or old.node_def.attr == new.node_def.attr)
    )


def check_node(term: TFlowMetaNodeDef, proto: NodeDef) -> None:
    """Raise if a node's type, device or attrs are not those of `proto`."""
    theirs = NodeReader({}).node_def(proto)
    differing = [key for key in term.attr.compared() if not values.same(term.attr[key], theirs.attr.get(key))]
    differing = [key for key in differing if key not in (COLOCATION, CUSTOM_GRADIENT, "frame_name")]
    if term.op != theirs.op:
        differing.append("op")
    if term.device not in ("", theirs.device):
        differing.append("device")
    if differing:
        raise MetaReificationError(f"The term for {proto.name!r} and its obj differ in {differing[0]!r}.")


def validate(root: Op) -> None:
    """Raise if any op that `root` depends on disagrees with its `tf.Operation`."""
    for op in postorder([root]):
        if op.obj is None:
            continue
        check_node(op.node_def, op.obj.node_def)
        inputs_agree = len(op.flat) == len(op.obj.inputs) and all(
            not isinstance(mine, Tensor) or mine.op.obj is None or mine.op.obj.graph is not theirs.graph
            or mine.obj is theirs
            for mine, theirs in zip(op.flat, op.obj.inputs, strict=True)
        )  # fmt: skip
        waits = len(loops.without_markers(op.control_inputs))
        if not inputs_agree or (op.source is not None and waits != len(op.obj.control_inputs)):
            raise MetaReificationError(f"The term for {op.name!r} and its obj differ in their inputs.")
