"""Puts a function's ops in place of a call to it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence

from metatf import _tf
from metatf.graph.program.body import Body, Editor, distinct, identity, no_op, recolocated, sinks, tidied
from metatf.graph.program.callees import Callees
from metatf.graph.program.calls import CALLERS, INLINED, arguments_of, entry_of, functions_of, taken_branch
from metatf.graph.program.control_edges import inside_version1_flow, without_redundant_controls
from metatf.graph.program.library import FunctionLibrary
from metatf.meta.convert import Names, called_function
from metatf.meta.facts import family_of
from metatf.meta.terms.core import Op, Tensor, make_op, op_of, original_of
from metatf.ops import traits

_MUST_COMPILE = "_XlaMustCompile"
_NO_INLINE = "_noinline"
_SEEDED_BY_OPERANDS = re.compile("Stateless(?!If|Case|While)|Stateful(?!PartitionedCall)|Rng|Xla")
"""Ops that draw from a given seed or generator, where XLA has its own algorithms; and XLA's own ops."""


def plain_call(op: Op) -> str | None:
    """The function of a call that can be inlined and that XLA need not compile."""
    name = any_call(op)
    return name if name in op.node_def.callees() and not _is_marked(op, _MUST_COMPILE) else None


def any_call(op: Op) -> str | None:
    """The function of a call that gives the same values once it is inlined, be it compiled or not."""
    return functions_of(op)[0] if op.type in traits.CALLS and not reason_not_to_inline(op) else None


def reason_not_to_inline(op: Op) -> str | None:
    """Why inlining `op` would give other values, or fail; `None` if it would not."""
    is_compiled, is_shared = (_is_marked(op, mark) for mark in (_MUST_COMPILE, _NO_INLINE))
    types = Callees().types_inside(op) if is_compiled or is_shared else frozenset()
    if is_compiled and (found := sorted(filter(_SEEDED_BY_OPERANDS.match, types))):
        return f"XLA compiles it, and its {found[0]} gives other values, or none, without XLA"
    if is_compiled and (lacking := _op_without_a_kernel(op)):
        return f"XLA compiles it, and without XLA its {lacking.type} may have no kernel for the CPU"
    if is_shared and (found := sorted(traits.RANDOM & types)):
        return f"its calls share one {found[0]}, where copies with one seed would all draw the same"
    return None


def _op_without_a_kernel(call: Op) -> Op | None:
    """An op in the functions of a call, however deep, that TensorFlow's CPU kernels may not run."""
    pending, entered = [call], set[str]()
    for op in pending:
        if op.flat and not op.op_def.schema.may_call and not family_of(op).has_cpu_kernel:
            return op
        for name in set(op.node_def.callees()) - entered:
            entered.add(name)
            function = called_function(op.node_def, name)
            pending += function.ops.values() if function else ()
    return None


def _is_marked(op: Op, mark: str) -> bool:
    """Whether `op` is a call, and it or its function has this attr set."""
    if op.type not in traits.CALLS:
        return False
    (name,) = functions_of(op)
    attrs = _tf.definition(entry_of(op, name)).attr if name in op.node_def.callees() else {}
    return bool(op.node_def.attr.get(mark) or (mark in attrs and attrs[mark].b))


def call_or_taken_branch(op: Op) -> str | None:
    """The function that freezing puts in the place of `op`."""
    return plain_call(op) or taken_branch(op)


class Inliner:
    """Inlines the ops for which `chosen` gives a function's name, in a body and in all that it inlines.

    An op keeps its name where that is free, and else goes in a scope named after its call.
    """

    def __init__(self, library: FunctionLibrary, chosen: Callable[[Op], str | None] = plain_call) -> None:
        self.library = library
        self.chosen = chosen
        self.copies: dict[tuple[str, str], list[tuple[Op, list[Tensor]]]] = {}
        """By function and node: the outermost call that each copy came from, and the copy's tensors."""
        self.unused: list[Op] = []
        """The copies that nothing needs."""
        self._names = Names()
        self._entered: list[tuple[Op, str]] = []

    def inlined(self, body: Body) -> Body:
        """`body` with the calls inlined; `body` itself if there are none."""
        if body.types.isdisjoint(CALLERS):
            return body
        self._names = Names(body.by_name)
        # A constant of a function that was inlined in version 1 control flow would run outside it.
        editor, in_flow = Editor(), inside_version1_flow(body)
        effects: dict[int, list[Op]] = {}
        for op in body.ops:
            current = editor.rebuild(op)
            stays = id(op) in in_flow or op.name in body.fed
            effects[id(op)] = [current] if stays else self.inline_call(editor, op, current)
        if not editor.ops:
            return body
        edited = editor.finish(dataclasses.replace(body, effects=()))
        running = distinct(each for op in body.effects for each in effects[id(op)])
        return dataclasses.replace(edited, effects=running)

    def inline_call(self, editor: Editor, op: Op, current: Op) -> list[Op]:
        """Inline `op`, rebuilt as `current`, if it is chosen. Returns the ops that now have its effects."""
        name = self.chosen(current) if op.type in CALLERS else None
        if name is None or any(name == entered for _, entered in self._entered):
            return [current]
        body = self.library.portable(name, current) if name in current.node_def.callees() else None
        if body is None or not _can_be_copied(body):
            return [current]
        # Wait for the operands with effects behind them: a branch's predicate, or an unused argument.
        guarded = [tensor for tensor in current.flat if tensor.op.guarded]
        waits = current.control_inputs
        if guarded:
            waits += (identity(guarded, self._claim("arguments", current)),)
        self._entered.append((current, name))
        results, effects = self._copy(body, current, distinct(waits))
        self._entered.pop()
        done = no_op([*waits, *effects], self._claim("done", current)) if waits or effects else None
        for index, result in enumerate(results):
            if done is not None:
                result = identity([result], self._claim(f"output_{index}", current), (done,)).output(0)
            editor.replace(op, index, result)
        editor.replace(op, None, done or (results[0].op if results else no_op((), op.name)))
        return effects

    def _copy(self, body: Body, call: Op, waits: tuple[Op, ...]) -> tuple[list[Tensor], list[Op]]:
        """Copy a function's ops over the arguments of `call`. Returns the copies' results and effects."""
        editor = Editor()
        effects = {id(op): [op] for op in body.effects}
        for parameter, argument in zip(body.inputs, arguments_of(call), strict=True):
            editor.replace(parameter, 0, argument)
        for op in body.ops:
            if id(op) not in editor.replaced:
                new = recolocated(editor.rebuild(op), lambda _: None)
                name = op.name if op.name not in self._names.taken else f"{_scope(call)}/{op.name}"
                node = new.node_def.replace(
                    name=self._names.claim(name), device=new.node_def.device or call.node_def.device
                )
                controls = new.control_inputs + (() if op.op_def.schema.pure else waits)
                editor.ops[id(op)] = new = make_op(
                    op.op_def, node, new.flat, distinct(controls), None, original_of(op), op.shapes
                )
                inner = self.inline_call(editor, op, new)
                if id(op) in effects:
                    effects[id(op)] = inner
            copy = self._entered[0][0], [editor.tensor(tensor) for tensor in op.outputs]
            self.copies.setdefault((str(body.function), op.name), []).append(copy)
        returned = {id(op_of(value)) for value in body.results}
        ends = sinks(body.ops, body.inputs)
        self.unused += [editor.op(op) for op in ends if id(op) not in returned and id(op) not in effects]
        results = [editor.tensor(result) for result in body.results if isinstance(result, Tensor)]
        return results, [op for ops in effects.values() for op in ops]

    def _claim(self, name: str, call: Op) -> str:
        return self._names.claim(f"{_scope(call)}/{name}")


def with_calls_inlined(body: Body, library: FunctionLibrary, chosen: Callable[[Op], str | None]) -> Body:
    """`body` with the `chosen` calls inlined, and without the control edges that then order nothing."""
    return tidied(body, without_redundant_controls(Inliner(library, chosen).inlined(body)))


def _scope(call: Op) -> str:
    """The scope for a call's ops. Its own name could clash with TensorFlow's inlining of a later call."""
    return f"{call.name or call.type}{INLINED}"


def _can_be_copied(body: Body) -> bool:
    """False with a version 1 loop, which names tie together, or an unknown op, whose ports have no order."""
    return all(op.op_def.schema.known and op.type not in traits.ENTERS for op in body.ops)


def inlined_call(library: FunctionLibrary, op: Op, name: str) -> tuple[Sequence[Tensor], Op] | None:
    """What stands for the outputs of `op`, and for `op` itself, if its function `name` takes its place."""
    editor = Editor()
    Inliner(library, lambda each: name if each is op else None).inline_call(editor, op, op)
    if not editor.replaced:
        return None
    return [editor.tensor(tensor) for tensor in op.outputs], editor.op(op)
