"""The forms of conditionals and loops that TensorFlow fails to differentiate."""

from __future__ import annotations

from metatf.graph.program.body import Body, identity, map_ops, tidied
from metatf.meta.terms import Identity, Op, Tensor, identity_of, with_inputs
from metatf.ops import traits


def with_distinct_arguments(body: Body) -> Body:
    """`body`, with an `IdentityN` before each argument that a conditional takes again.

    TensorFlow cannot differentiate one that takes a tensor twice. `SIMPLIFY` would remove an `Identity`.
    """
    is_needed = any(map(_repeats_an_argument, body.of_type(traits.CONDITIONALS)))
    return tidied(body, map_ops(body, _separated)) if is_needed else body


def _repeats_an_argument(op: Op) -> bool:
    return op.type in traits.CONDITIONALS and len(set(map(identity_of, op.flat[1:]))) < len(op.flat) - 1


def _separated(op: Op) -> Op:
    if not _repeats_an_argument(op):
        return op
    choice, *arguments = op.flat
    latest: dict[Identity, Tensor] = {}
    for position, tensor in enumerate(arguments):
        key = identity_of(tensor)
        if key in latest:
            arguments[position] = identity([latest[key]], None, op_type="IdentityN").output(0)
        latest[key] = arguments[position]
    return with_inputs(op, (choice, *arguments), op.control_inputs)


def with_loops_waiting_through_inputs(body: Body, old: Body) -> Body:
    """`body`, in which a loop of a live graph has its new control edges on its inputs instead.

    Differentiating a loop appends inputs to its node. A Session rejects those if they follow a control edge.
    """
    is_a_live_graph = body.graph is not None and body.named and not body.has_arguments
    if not is_a_live_graph or not any(map(_is_waiting_loop, body.of_type(traits.LOOPS))):
        return body
    waited = {op.name for op in old.ops if _is_waiting_loop(op)}

    def moved(op: Op) -> Op:
        if not _is_waiting_loop(op) or op.name in waited:
            return op
        inputs = [identity([tensor], None, op.control_inputs).output(0) for tensor in op.flat]
        return with_inputs(op, tuple(inputs), ())

    return tidied(body, map_ops(body, moved))


def _is_waiting_loop(op: Op) -> bool:
    return bool(op.control_inputs and op.flat) and op.type in traits.LOOPS
