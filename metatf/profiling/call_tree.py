"""Finds the op behind a kernel's node name, which TensorFlow builds up as it inlines functions."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from typing import cast

from metatf._tf import registered_op_def
from metatf.graph.program import Body
from metatf.meta.terms import Op, Tensor
from metatf.ops import traits

_INLINED = re.compile(r"(then|else|cond|body|branch(\d+))/_\d+/")
_FUNCTION_ATTRS = {"then": "then_branch", "else": "else_branch", "cond": "cond", "body": "body"}
_OPTIMIZER = re.compile(r"ArithmeticOptimizer/[A-Za-z0-9]+_((Leaf|Internal)_\d+_)?|/unary_ops_composition")
"""What Grappler adds to the name of a node that it replaces."""
_UNNAMED_CALL = re.compile(r"(?:^|/)(?:Stateful)?PartitionedCall(?:_\d+)?$")


@dataclasses.dataclass(frozen=True)
class Frame:
    """One use of a body: the main graph, or a function as one op calls it."""

    body: Body
    prefix: str = ""
    caller: OpInstance | None = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass(frozen=True, eq=False)
class OpInstance:
    """An op in one frame. A function that is called twice has two instances of each op."""

    frame: Frame
    op: Op

    @property
    def name(self) -> str:
        """The path to the op, which no other instance has."""
        return self.frame.prefix + self.op.name

    @property
    def path(self) -> str:
        """The op's name in its name scopes. A call that has no name of its own is not a scope."""
        path, caller = self.op.name, self.frame.caller
        if self.op.type == "ReadVariableOp" and self._is_an_op(reader := path.rpartition("/")[0]):
            path = reader  # TensorFlow names a read after its reader, as if that op were a scope
        while caller is not None:
            outer = _UNNAMED_CALL.sub("", caller.op.name)
            # The ops in a branch or a loop are already named after it.
            is_repeated = caller.op.type not in traits.CALLS and path.startswith(f"{outer}/")
            path, caller = path if is_repeated or not outer else f"{outer}/{path}", caller.frame.caller
        return path

    def _is_an_op(self, name: str) -> bool:
        op_type = re.sub(r"^.*/|_\d+$", "", name)
        return name in self.frame.body.by_name or registered_op_def(op_type) is not None


def _scopes(name: str) -> list[str]:
    return [name[: slash.start()] for slash in re.finditer("/", name)]


class CallTree:
    """A main graph and its functions, with a frame for each call."""

    def __init__(self, bodies: Iterable[Body]) -> None:
        main, *others = bodies
        self.main = Frame(main)
        self._functions = {body.function: body for body in others}

    def locate(self, frame: Frame | None, name: str) -> OpInstance | None:
        """The op in the user's graph that became the node `name` when `frame` ran."""
        while frame is not None:
            ops = frame.body.by_name
            op = ops.get(name) or ops.get(_OPTIMIZER.sub("", name))
            if op is not None:
                return OpInstance(frame, op)
            callers = [ops[scope] for scope in _scopes(name) if scope in ops]
            call = next((op for op in reversed(callers) if op.node_def.library is not None), None)
            if call is None:
                return None
            frame, name = self._enter(OpInstance(frame, call), name[len(call.name) + 1 :])
        return None

    def _enter(self, call: OpInstance, name: str) -> tuple[Frame | None, str]:
        attr, role = call.op.node_def.attr, _INLINED.match(name)
        if role and call.op.type not in traits.CALLS:
            function = attr["branches"][int(role[2])] if role[2] else attr[_FUNCTION_ATTRS[role[1]]]
            return self._frame(call, function.name, f"{role[1]}/"), name[role.end() :]
        frames = self.frames_of(call)
        return next((frame for frame in frames if self._holds(frame, name)), None), name

    @staticmethod
    def _holds(frame: Frame, name: str) -> bool:
        ops = frame.body.by_name
        return _OPTIMIZER.sub("", name) in ops or any(scope in ops for scope in _scopes(name))

    def frames_of(self, call: OpInstance) -> list[Frame]:
        """The functions that an op calls."""
        frames = [self._frame(call, function) for function in call.op.node_def.callees()]
        return [frame for frame in frames if frame is not None]

    def _frame(self, call: OpInstance, function: str, role: str = "") -> Frame | None:
        body = self._functions.get(function)
        return None if body is None else Frame(body, f"{call.name}/{role}", call)

    def producer(self, frame: Frame, tensor: Tensor) -> OpInstance:
        """The op that computes `tensor`, behind the `Identity` ops and calls that TensorFlow removes."""
        while True:
            op, caller = tensor.op, frame.caller
            if op.type == "Identity":
                tensor = op.flat[0]
            elif op.type in traits.CALLS and (frames := self.frames_of(OpInstance(frame, op))):
                frame, tensor = frames[0], cast(Tensor, frames[0].body.results[tensor.value_index])
            elif op.type in traits.INPUTS and caller is not None and caller.op.type in traits.CALLS:
                position = next((i for i, given in enumerate(frame.body.inputs) if given is op), None)
                if position is None:
                    return OpInstance(frame, op)
                frame, tensor = caller.frame, caller.op.flat[position]
            else:
                return OpInstance(frame, op)
