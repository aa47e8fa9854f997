"""A Session computes only those arguments of a call, conditional or loop that the fetched result uses.

So when an edit of a function removes the last use of an argument, an effect behind that argument would stop
running. The result then has to wait for the argument instead.
"""

from __future__ import annotations

from collections.abc import Container

from metatf.graph.program.body import Body, Editor, identity, tidied
from metatf.graph.program.calls import CALLERS, functions_of
from metatf.meta.convert.function_defs import FunctionTerms, called_function
from metatf.meta.terms import Op, Tensor, Value, identity_of, op_of, postorder, reachable
from metatf.ops import traits


def with_effects_of_arguments(new: Body, old: Body) -> Body:
    """`new`, in which each result of a function still waits for the effects that it was passed in `old`."""
    callers = [op for op in new.of_type(CALLERS) if op.guarded]
    pairs = [(op, old.by_name[op.name]) for op in callers if op.name in old.by_name]
    edited = {id(op): was for op, was in pairs if was.type in CALLERS and was.node_def is not op.node_def}
    if not edited:
        return new
    # A `tf.function` runs all its effects. A wrapped function, or a branch of a version 1 graph, does not.
    awaited = set(map(id, postorder(new.effects)))
    editor = Editor()
    for op in new.ops:
        current = editor.rebuild(op)
        if (was := edited.get(id(op))) is None:
            continue
        with_effects = {at for at, tensor in enumerate(op.flat) if _follows_an_effect(tensor, awaited)}
        for at in range(min(len(op.outputs), len(was.outputs))) if with_effects else ():
            lost = _operands_for(was, at) - _operands_for(op, at)
            if passed := [current.flat[each] for each in sorted(lost & with_effects)]:
                waiting = identity([current.output(at)], None, (identity(passed, None),))
                editor.replace(op, at, waiting.output(0))
    return tidied(new, editor.finish(new))


def _follows_an_effect(tensor: Tensor, awaited: Container[int]) -> bool:
    ops = postorder([tensor], lambda op: not op.guarded or id(op) in awaited)
    return any(op.op_def.schema.has_effect and op.type not in traits.FLOW for op in ops)


def _operands_for(op: Op, output: int | None, entered: tuple[str, ...] = ()) -> set[int]:
    """The positions of the inputs that `op` needs for one output, or with `None` for its effects alone."""
    names = functions_of(op) if op.type in CALLERS else []
    functions = [
        found for name in names if name not in entered and (found := called_function(op.node_def, name))
    ]
    if not names or len(functions) < len(names):
        return set(range(len(op.flat)))

    def needed_by(value: Value) -> list[Value]:
        inner, (_, index) = op_of(value), identity_of(value)
        positions = _operands_for(inner, index, (*entered, *names))
        return [*inner.control_inputs, *(inner.flat[at] for at in positions)]

    def arguments_for(function: FunctionTerms, results: set[int]) -> set[int]:
        roots: list[Value] = [*function.effects, *(function.results[at] for at in results)]
        reached = {id(op_of(value)) for value in reachable(roots, needed_by, identity_of)}
        return {at for at, argument in enumerate(function.arguments) if id(argument) in reached}

    caller, wanted = CALLERS[op.type], set() if output is None else {output}
    if not caller.is_loop:
        needed = {caller.first_argument + at for each in functions for at in arguments_for(each, wanted)}
        return needed | set(range(caller.first_argument))
    condition, step = functions
    wanted |= arguments_for(condition, {0})
    while not (more := arguments_for(step, wanted)) <= wanted:
        wanted |= more
    return wanted
