"""The custom gradients of a stored graph that are Python code of this process.

A `GraphDef` only names such a gradient, which goes on reading the live graph that it was traced in. For an
edit it is made portable, so that it reads whatever graph the result is imported into.
"""

from __future__ import annotations

from collections.abc import Callable, Container

from metatf.errors import warn
from metatf.graph.program import Body, Program, map_ops
from metatf.graph.program.custom_gradients import (
    is_dispensable,
    with_closures,
    with_true_gradient,
    wrappers_in,
)
from metatf.graph.targets.live_gradients import exchanged
from metatf.meta.convert.building import describe
from metatf.meta.convert.gradients import (
    Gradient,
    graphs_read_by,
    is_portable,
    portable,
    refusing,
    traced_operation,
    without_closure,
    wraps_a_gradient,
)
from metatf.meta.terms.attrs import CUSTOM_GRADIENT
from metatf.meta.terms.core import Op, Tensor, original_of
from metatf.meta.terms.traversal import postorder


def with_python_gradients(change: Callable[[Program], Program], program: Program) -> Program:
    """What `change` makes of a stored program, with gradients that read the edited tensors."""
    main, saved = program.main, program.library.stored_gradients()
    wrappers = [op for op in wrappers_in(main) if _name(op) not in saved]
    found = {id(op): each for op in wrappers if not is_portable(op) and (each := _closure(op, main))}
    closures = {key: closure for key, (_, closure) in found.items()}
    editor = with_closures(main, closures, lambda op, new, read: portable(new, read, found[id(op)][0]))
    made = [(editor.ops[id(op)], op) for op in main.ops if id(op) in editor.ops] if closures else []
    edited = change(program.with_main(editor.finish(main)) if made else program)
    if edited.main is main:
        return edited
    own = {_name(editor.op(op)) for op in wrappers}
    body = exchanged(edited.main.ops, made).finish(edited.main) if made else edited.main
    left = [op for op in wrappers if id(op) not in closures and not is_portable(op)]
    return edited.with_main(_without_stale_gradients(storable(body, own), left))


def _without_stale_gradients(body: Body, wrappers: list[Op]) -> Body:
    """`body`, in which a changed copy of one of `wrappers` raises rather than read the old graph."""
    kept = set(map(id, wrappers_in(body)))
    stale = {_name(op) for op in wrappers if id(op) not in kept and graphs_read_by(op) != set()}
    reason = "it cannot be traced, or reads a tensor that this graph lacks. Edit the tf.Graph itself"

    def checked(op: Op) -> Op:
        return refusing(op, reason) if wraps_a_gradient(op) and _name(op) in stale else op

    return map_ops(body, checked) if stale else body


def _name(wrapper: Op) -> str:
    return str(wrapper.node_def.attr[CUSTOM_GRADIENT])


def _closure(op: Op, body: Body) -> tuple[Gradient, list[Tensor]] | None:
    """A wrapper's gradient and the further tensors that it reads; `None` if it needs none, or is unknown."""
    operation = original_of(op) or traced_operation(op)
    gradient = operation and Gradient.of(operation)
    if not gradient or all(at is None for at in gradient.positions):
        return None
    prefix = op.name.removesuffix(operation.name)  # type: ignore[union-attr]
    if not all(prefix + tensor.op.name in body.by_name for tensor in gradient.closure):
        return None
    return gradient, [body.tensor(prefix + tensor.name) for tensor in gradient.closure]


def storable(body: Body, own: Container[str] = ()) -> Body:
    """`body`, with portable gradients that can be stored. Those not named in `own` came with an edit."""

    def stored(op: Op) -> Op:
        if not (wraps_a_gradient(op) and is_portable(op)):
            return op
        if _name(op) in own:
            written = without_closure(op)
            if len(written.flat) == len(op.flat) or _feeds(written) == _feeds(op):
                return op
            return refusing(written, "it reads an input that its value does not. Edit the tf.Graph itself")
        if is_dispensable(op):
            return with_true_gradient(op)
        warn(
            f"{describe(op)} has a custom gradient in Python, which a file cannot hold. The model will "
            "run, but another process cannot differentiate it. For that, spell the function out in plain ops."
        )
        return op

    return map_ops(body, stored) if any(map(is_portable, wrappers_in(body))) else body


def _feeds(op: Op) -> set[int]:
    return {id(each) for each in postorder([op]) if each.type == "Placeholder"}
