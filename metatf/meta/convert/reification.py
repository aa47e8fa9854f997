"""`term.reify()`: chooses where a term is built, and builds or runs what does not exist yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from metatf import _tf
from metatf.errors import MetaReificationError
from metatf.meta.convert import eager, functions, gradients
from metatf.meta.convert.building import Builder, describe, is_external
from metatf.meta.convert.reassembled_gradients import reconnect
from metatf.meta.terms import loops
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor, Value, op_of
from metatf.meta.terms.dtypes import type_problem
from metatf.meta.terms.symbol import remember
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits


@rare_collections()
def reify_all(terms: Sequence[Value], graph: tf.Graph | None = None) -> list[Any]:
    """The TensorFlow object of each term. One that holds a logic variable comes back as it is.

    `graph` is for new ops that depend on no existing tensor.
    """
    is_eager = tf.executing_eagerly()

    def exists(op: Op) -> bool:
        return op.source is not None or (op.became is not None and (is_eager or op.obj is not None))

    roots = [term for term in terms if term.ground and not exists(op_of(term))]
    if roots:
        _make(roots, graph)
    return [term.obj if term.ground else term for term in terms]


def _make(roots: list[Value], fallback: tf.Graph | None) -> None:
    todo, existing = _split(roots, lambda op: op.obj is not None)
    graphs = list(dict.fromkeys(op.obj.graph for op in existing))  # type: ignore[union-attr]
    graph = graphs[0] if graphs else fallback or _tf.default_graph()
    if len(graphs) > 1:
        # A pure op that was once built elsewhere does not tie the term to that graph.
        _, anchors = _split(roots, lambda op: op.obj is not None and not _can_move(op))
        graph = _innermost(anchors) if anchors else graph
        todo, existing = _split(
            roots, lambda op: op.obj is not None and (op.obj.graph is graph or not _can_move(op))
        )
    if graph is None and not any(map(_needs_graph, todo)):
        _run(roots)
        return
    copies_loop = any(op.type in loops.MARKERS or op.type in traits.ENTERS for op in todo)
    if copies_loop:
        # The executor runs a loop as one frame, so a changed loop is copied whole, into a new frame.
        inside, reusable = loops.inside_loops(roots), {id(op) for op in postorder(existing)}
        todo, existing = _split(
            roots, lambda op: op.obj is not None and id(op) in reusable and id(op) not in inside
        )
    builder = Builder(graph or tf.compat.v1.get_default_graph())
    builder.made.update((id(op), op.obj) for op in existing)
    builder.build(todo, new_frames=copies_loop)
    for op in loops.without_markers(todo):
        if op.source is None:
            remember(op, "became", builder.made[id(op)])
            reconnect(op, builder.made[id(op)])


def _split(roots: list[Value], exists: Callable[[Op], bool]) -> tuple[list[Op], list[Op]]:
    """The ops to build, and the existing ones that they use."""
    existing: list[Op] = []

    def stop(op: Op) -> bool:
        if exists(op):
            existing.append(op)
            return True
        return False

    return postorder(roots, stop), existing


def _can_move(op: Op) -> bool:
    return op.source is None and op.op_def.schema.pure


def _innermost(ops: list[Op]) -> tf.Graph:
    """The graph that can use all of `ops`: theirs, or a function's that is nested in the others'."""
    by_graph = {op.obj.graph: op for op in ops}  # type: ignore[union-attr]
    for graph in by_graph:
        visible, outer = {graph}, graph
        while outer.building_function and (outer := outer.outer_graph) is not None:
            visible.add(outer)
        if visible.issuperset(by_graph):
            return graph
    first, second = list(by_graph.values())[:2]
    raise MetaReificationError(
        f"The term mixes tensors from two graphs: {describe(first)} and {describe(second)} "
        "are in different graphs. Build its parts in one."
    )


def _needs_graph(op: Op) -> bool:
    schema = op.op_def.schema
    is_symbolic = schema.is_input or schema.is_flow or schema.is_function or schema.gives_reference
    return is_symbolic and not is_external(op)


def evaluate(tensor: Tensor) -> np.ndarray:
    """The value of a term over constants, computed now, on the CPU, whatever graph is the default."""
    ops = postorder([tensor])
    for op in ops:
        if not op.ground or not op.op_def.schema.pure:
            raise MetaReificationError(
                f"Only a term over constants has a value, and this one has {describe(op)}."
            )
    with _tf.eager_mode():
        return eager.array_of(_execute(ops, {}, "/device:CPU:0")[id(tensor.op)][tensor.value_index])


def _run(roots: list[Value]) -> None:
    todo, existing = _split(roots, lambda op: (op.source or op.became) is not None)
    results = _execute(todo, {id(op): op.source or op.became for op in existing})
    for op in todo:
        remember(op, "became", results[id(op)])


def _execute(ops: list[Op], results: dict[int, Any], device: str = "") -> dict[int, Any]:
    functions.install(ops, None)
    for op in ops:
        problem = type_problem(op)
        if problem:
            raise MetaReificationError(f"Cannot run {describe(op)}: {problem}.")
        try:
            with tf.device(device or op.node_def.device or _tf.current_device()):
                inputs = [tf.convert_to_tensor(results[id(t.op)][t.value_index]) for t in op.flat]
                results[id(op)] = tuple(_run_op(op, inputs))
        except (tf.errors.OpError, ValueError, TypeError) as error:
            text = getattr(error, "message", error)
            raise MetaReificationError(f"Cannot run {describe(op)}: {text}") from error
    return results


def _run_op(op: Op, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    attr = op.node_def.attr
    if op.type == "Const":
        return [tf.constant(attr["value"], attr["dtype"])]
    if gradients.wraps_a_gradient(op):
        return gradients.run_eagerly(op, inputs)
    return eager.execute(attr, inputs)
