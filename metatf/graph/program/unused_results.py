"""Empties the results of a call, branch or loop that nothing uses, so that the weights behind them can go.

An unused result or argument keeps its position, and becomes `False`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable

import tensorflow as tf

from metatf.graph.program.body import Body, Editor, distinct, named_constant, placeholder, tidied
from metatf.graph.program.calls import CALLERS, functions_of
from metatf.graph.program.control_edges import with_controls, without_redundant_controls
from metatf.graph.program.library import FunctionLibrary
from metatf.meta.facts import Dims, dims_of
from metatf.meta.terms import Op, Tensor, Value, identity_of, make_op, op_of, postorder
from metatf.ops import traits

CHECKS = frozenset(["Assert", "CheckNumerics", "CheckNumericsV2", "PrintV2"])
"""The ops that have an effect but change no state."""
_LOOP_COUNTERS = (0, 1)
"""TensorFlow differentiates a loop by its first two variables: the count of steps, and its bound."""


@dataclasses.dataclass(frozen=True)
class _Trimmed:
    """The functions of one op, and the positions of the results and arguments that are still in use."""

    bodies: dict[str, Body]
    results: Collection[int]
    arguments: Collection[int]


def without_unused_results(body: Body, library: FunctionLibrary) -> Body:
    """`body`, whose calls, branches and loops compute and take only what its outputs need."""
    body = _without_result_groups(_without_waits_for_reads(body, library))
    whole = [t for value in body.kept if isinstance(value, Op) for t in value.outputs]
    needed = set(map(identity_of, (*body.outputs, *whole)))
    alive = {id(op_of(value)) for value in body.outputs}
    plans: dict[int, _Trimmed] = {}
    for op in (op for op in reversed(body.ops) if id(op) in alive):
        flat = list(op.flat)
        if op.type in CALLERS:
            used = {tensor.value_index for tensor in op.outputs if identity_of(tensor) in needed}
            if (plan := _trimmed(op, used, library)) is not None:
                plans[id(op)], first = plan, CALLERS[op.type].first_argument
                flat = [t for at, t in enumerate(flat, -first) if at < 0 or at in plan.arguments]
        needed.update(map(identity_of, flat))
        alive.update(map(id, (*(tensor.op for tensor in flat), *op.control_inputs)))
    editor = Editor()
    for op in body.ops if plans else ():
        new = editor.rebuild(op)
        if id(op) in plans:
            editor.ops[id(op)] = _calling(new, plans[id(op)], library)
    return tidied(body, without_redundant_controls(editor.finish(body))) if plans else body


def effect_types(op: Op, library: FunctionLibrary) -> set[str]:
    """The types of the ops with effects among `op` and the functions that it calls."""
    ops = op, *(each for inner in library.reached_from([op]) for each in inner.ops)
    return {each.type for each in ops if each.op_def.schema.has_effect and each.type not in CALLERS}


def _without_waits_for_reads(body: Body, library: FunctionLibrary) -> Body:
    """`body`, in which ops wait only for checks, if it writes nothing. Tracing makes them wait for reads."""
    effects = {id(op): effect_types(op, library) for op in body.ops if op.op_def.schema.has_effect}
    if body.types & traits.FLOW or not all(map(CHECKS.issuperset, effects.values())):
        return body
    nearest: dict[int, tuple[Op, ...]] = {}

    def checks_before(ops: Iterable[Op]) -> tuple[Op, ...]:
        return distinct(check for op in ops for check in nearest[id(op)])

    for op in body.ops:
        nearest[id(op)] = (op,) if effects.get(id(op)) else checks_before(op.deps)
    if body.effects:
        body = dataclasses.replace(body, effects=checks_before(body.effects))
    return with_controls(body, lambda op: checks_before(op.control_inputs))


def _without_result_groups(body: Body) -> Body:
    """`body`, reading past the `IdentityN` with which an inlined call ties its results together."""

    def effects_before(value: Value) -> set[int]:
        ops = postorder([value], lambda op: not op.guarded)
        return {id(op) for op in ops if op.op_def.schema.has_effect}

    editor = Editor()
    for op in body.ops:
        new = editor.rebuild(op)
        if op.type == "IdentityN" and not op.node_def.attr.custom_gradient and op.name not in body.fed:
            effects = effects_before(op)
            for at in (at for at, tensor in enumerate(op.flat) if effects_before(tensor) == effects):
                editor.replace(op, at, new.flat[at])
    return editor.finish(body)


def _trimmed(op: Op, results: set[int], library: FunctionLibrary) -> _Trimmed | None:
    """What the functions of `op` need for `results`; `None` if they would lose no argument or constant."""
    names, is_loop = functions_of(op), CALLERS[op.type].is_loop
    old = library.bodies_of(op)
    if old is None or any(name in each.node_def.callees() for name in old for each in old[name].callers):
        return None
    results = results.union(_LOOP_COUNTERS if is_loop else ())
    while True:
        bodies = {
            name: _giving(body, [0] if is_loop and name == names[0] else results, library)
            for name, body in old.items()
        }
        arguments = {at for body in bodies.values() for at in _used_arguments(body)}
        if not is_loop or arguments <= results:
            break
        results |= arguments
    arguments = results if is_loop else arguments
    takes_all = arguments >= set(range(len(old[names[0]].inputs)))
    if takes_all and all(_constants(library, old[name]) <= _constants(library, bodies[name]) for name in old):
        return None
    return _Trimmed(bodies, results, arguments)


def _giving(body: Body, positions: Collection[int], library: FunctionLibrary) -> Body:
    """`body`, computing only the results at `positions`."""
    results = tuple(value if at in positions else _nothing() for at, value in enumerate(body.results))
    effects = tuple(op for op in body.effects if op.type not in traits.READS)
    cut = without_redundant_controls(dataclasses.replace(body, results=results, effects=effects, kept=()))
    return without_unused_results(tidied(body, cut), library)


def _used_arguments(body: Body) -> list[int]:
    used = set(map(id, postorder(body.outputs)))
    return [at for at, op in enumerate(body.inputs) if id(op) in used]


def _constants(library: FunctionLibrary, body: Body) -> set[tuple[str | None, str]]:
    bodies = body, *library.reached_from(body.ops)
    return {(each.function, op.name) for each in bodies for op in each.ops if op.type == "Const"}


def _nothing() -> Tensor:
    """What stands for an unused result or argument."""
    return named_constant(False, None)


def _calling(op: Op, plan: _Trimmed, library: FunctionLibrary) -> Op:
    def taking_less(body: Body) -> Body:
        inputs = [
            each if at in plan.arguments else placeholder(tf.bool, (), each.name)
            for at, each in enumerate(body.inputs)
        ]
        return dataclasses.replace(body, inputs=tuple(inputs))

    def type_of(value: Tensor) -> tuple[tf.DType, Dims]:
        return (value.dtype, dims_of(value)) if value.value_index in plan.results else (tf.bool, ())

    first = CALLERS[op.type].first_argument
    flat = tuple(t if at < 0 or at in plan.arguments else _nothing() for at, t in enumerate(op.flat, -first))
    bodies = {name: taking_less(body) for name, body in plan.bodies.items()}
    caller = make_op(op.op_def, op.node_def, flat, op.control_inputs)
    return library.retyped_call(caller, bodies, list(map(type_of, op.outputs)))
