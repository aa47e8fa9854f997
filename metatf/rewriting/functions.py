"""What a rule that plans over a whole body may do with the functions that the body calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from metatf.graph.program import Body, Editor, tidied
from metatf.graph.program.branches import bypasses, taken_output
from metatf.graph.program.calls import CALLERS, arguments_of, functions_of
from metatf.graph.program.inlining import inlined_call, taken_branch
from metatf.graph.program.library import FunctionLibrary
from metatf.graph.program.replacing import Plan
from metatf.meta.facts import fill_of, value_of
from metatf.meta.terms import Op, Tensor, behind_identities, constant, is_same, loops
from metatf.ops import traits


@dataclasses.dataclass(frozen=True)
class Functions:
    """A program's functions during a rewrite. Without a `library`, none can be entered."""

    library: FunctionLibrary | None = None
    rewritten: Callable[[Body], Body] = lambda body: body
    entered: tuple[str | None, ...] = ()
    """The functions that are being rewritten. One that calls itself is not entered again."""

    def body(self, name: str, caller: Op) -> Body | None:
        """The ops of a function that `caller` calls, fit to be copied; `None` if it cannot be entered."""
        if self.library is None or name in self.entered or name not in caller.node_def.callees():
            return None
        return self.library.portable(name, caller) if self.library.is_editable(name) else None

    def opened_branches(self, body: Body) -> Iterator[Plan]:
        """For each conditional on a constant, a plan that puts the ops of the taken branch in its place."""
        decided = [(op, name) for op in body.of_type(traits.CONDITIONALS) if (name := taken_branch(op))]
        # A constant of the branch would be outside a version 1 loop that the conditional is in.
        in_loops = loops.inside_loops(body.ops) if decided else set()
        for op, name in decided:
            if id(op) in in_loops or op.node_def.attr.custom_gradient or name in self.entered:
                continue
            if self.library is not None and (inlined := inlined_call(self.library, op, name)) is not None:
                outputs, done = inlined
                yield [(op, done), *zip(op.outputs, outputs, strict=True)]

    def bypassed_switches(self, body: Body) -> list[Plan]:
        """The plans that remove each version 1 `Switch` and `Merge` that a constant decides."""
        return bypasses(body)[0]

    def specialized(self, caller: Op) -> Op | None:
        """`caller`, calling copies of its functions with its constant arguments in them.

        It is `None` unless those constants decide a conditional, there or in a function further down.
        """
        bodies = self._specialized_bodies(caller, ())
        if self.library is None or not bodies:
            return None
        return self.library.calling(caller, {name: self.rewritten(body) for name, body in bodies.items()})

    def _specialized_bodies(self, caller: Op, entered: tuple[str, ...]) -> dict[str, Body]:
        constants, found = self._constant_arguments(caller), {}
        for name in functions_of(caller) if constants and not caller.node_def.attr.custom_gradient else ():
            body = None if name in entered else self.body(name, caller)
            if body is None:
                continue
            editor = Editor()
            for position, value in constants.items():
                editor.replace(body.inputs[position], 0, constant(value))
            pairs = [(old, editor.rebuild(old)) for old in body.ops]
            if any(new is not old and self._decides_more(old, new, (*entered, name)) for old, new in pairs):
                found[name] = tidied(body, editor.finish(body))
        return found

    def _decides_more(self, old: Op, new: Op, entered: tuple[str, ...]) -> bool:
        """Whether a further constant decides an op, or a conditional in the functions that the op calls."""
        if _is_decided(new) and not _is_decided(old):
            return True
        has_more = len(self._constant_arguments(new)) > len(self._constant_arguments(old))
        return has_more and bool(self._specialized_bodies(new, entered))

    def _constant_arguments(self, op: Op) -> dict[int, np.ndarray]:
        """The scalars that an op passes to its functions on every call, by position."""
        if op.type not in CALLERS:
            return {}
        arguments = dict(enumerate(arguments_of(op)))
        if CALLERS[op.type].is_loop:
            step = self.body(functions_of(op)[1], op)
            arguments = {
                at: it for at, it in arguments.items() if step is not None and _is_invariant(step, at)
            }
        # A float argument may be differentiated, which a constant inside the function could not be.
        values = {at: value_of(it) for at, it in arguments.items() if it.dtype.is_bool or it.dtype.is_integer}
        return {at: value for at, value in values.items() if value is not None and value.shape == ()}


def _is_decided(op: Op) -> bool:
    """Whether `op` is a conditional, a `Switch` or a `Select` on a constant."""
    if op.type in ("Select", "SelectV2"):
        return fill_of(op.flat[0]) is not None
    return taken_branch(op) is not None or taken_output(op) is not None


def _is_invariant(step: Body, position: int) -> bool:
    """Whether the body of a loop leaves one of its variables as it is."""
    result = step.results[position]
    return isinstance(result, Tensor) and is_same(behind_identities(result), step.inputs[position].output(0))
