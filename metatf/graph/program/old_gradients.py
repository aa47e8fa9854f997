"""Keeps the gradients that a program already has true to its values, when an edit changes a formula.

The gradient op of an activation is derived anew, and TensorFlow's own custom gradients make way for the true
derivative. No other gradient can follow, so the edit must not be made.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from metatf.graph.program.body import Body, Editor, with_name
from metatf.graph.program.custom_gradients import is_dispensable, with_true_gradient, wrappers_around
from metatf.graph.program.derivatives import derivatives
from metatf.graph.program.gradient_ops import ACTIVATION_GRADIENTS, BACKWARD, GradientOps, read_by
from metatf.graph.program.program import Program
from metatf.graph.program.replacing import Plan, with_plans_applied
from metatf.meta import mt
from metatf.meta.convert.building import describe
from metatf.meta.terms import Op, Tensor, Value, behind_identities, op_of, postorder
from metatf.ops import traits

IS_A_GRADIENT = "it is in a function that computes a gradient"


class OldGradients:
    """The gradients of one body. `from_callers` is its reason in `functions_under_gradients`, if any."""

    def __init__(self, body: Body, from_callers: str | None = None) -> None:
        self._body, self._from_callers = body, from_callers

    @functools.cached_property
    def traced(self) -> GradientOps:
        return GradientOps(self._body)

    @functools.cached_property
    def _wrappers(self) -> dict[int, list[Op]]:
        return wrappers_around(self._body)

    def obstacle(self, op: Op, new: Value | None = None, operand: Tensor | None = None) -> str | None:
        """Why `op` may not get another formula, if so. `new` is that formula, over `operand` as it now is."""
        if self._from_callers is not None:
            return self._from_callers
        if id(op) in self.traced.ops and op.type not in ACTIVATION_GRADIENTS:  # a rule may target these
            return "it is a gradient op, and would no longer give the derivative of the value"
        wrappers, differentiated = self._wrappers.get(id(op), ()), self.traced.differentiated
        if any(id(wrapper) in differentiated for wrapper in wrappers) or (
            id(op) in differentiated and not self._can_derive(op, new, operand)
        ):
            return (
                "the graph's gradient ops may be derived from it, and would keep the old formula. "
                "Edit the loss and differentiate the result, or `extract` the part without gradients"
            )
        for wrapper in wrappers:
            if not is_dispensable(wrapper):
                return (
                    f"it is inside the custom gradient of {describe(wrapper)}, which would keep the old "
                    "formula. Replace the whole function, as the pattern mt.nn.silu(x) does"
                )
        return None

    def obstacle_to_substituting(self, old: Tensor, new: Tensor) -> str | None:
        """`obstacle`, for a tensor that a user names. Gradients and variables' values may be replaced."""
        op = old.op
        is_a_value = all(each.type == "Const" or each.type in traits.INPUTS for each in postorder([new]))
        is_read = behind_identities(old).op.type in (*traits.VARIABLES, "ReadVariableOp")
        if id(op) in self.traced.ops or (is_read and is_a_value):
            return None
        if op.type in traits.INPUTS:
            return self._from_callers
        return self.obstacle(op, new, op.flat[0] if op.flat else None)

    def _can_derive(self, op: Op, new: Value | None, operand: Tensor | None) -> bool:
        """Whether `op` is an activation, and `new` a function of its operand alone."""
        if new is None or operand is None or not self.traced.gradients_of(op):
            return False
        between = postorder([new], lambda each: each is operand.op)
        reads = [tensor for each in between for tensor in each.flat if tensor.op is operand.op]
        if any(tensor.value_index != operand.value_index for tensor in reads):
            return False
        # `new` must not use an earlier op, even a constant: a gradient may be taken with respect to it.
        earlier = set(map(id, postorder(operand.op.flat)))
        return all(each.op_def.schema.pure and id(each) not in earlier for each in between)

    def followed(self, edited: Body, editor: Editor, changed: Iterable[Op]) -> Body:
        """`edited`, which `editor` made of the body, with gradients that follow the `changed` ops."""
        keys = {id(op) for op in changed if id(op) in editor.replaced}
        if not keys:
            return edited
        wrappers = {id(each): editor.op(each) for key in keys for each in self._wrappers.get(key, ())}
        plans: list[Plan] = [
            [(op, with_true_gradient(op))] for key, op in wrappers.items() if key not in editor.replaced
        ]
        keys &= self.traced.differentiated
        activations = [op for op in self._body.ops if id(op) in keys]
        for op in activations:
            gradients = [each for each in self.traced.gradients_of(op) if id(each) not in editor.replaced]
            plans += [_derived_again(editor.op(each), op, editor) for each in gradients]
        if not plans:
            return edited
        # A new gradient reads the new activation, so that must be rebuilt first.
        ops = postorder([*map(editor.op, activations), *edited.inputs, *edited.outputs])
        return with_plans_applied(edited, plans, ops)


def _derived_again(gradient: Op, activation: Op, editor: Editor) -> Plan:
    operand, result = editor.tensor(activation.flat[0]), editor.tensor(activation.output(0))
    name, (upstream, _) = gradient.node_def.name, read_by(gradient)
    (new,) = derivatives([result], [operand], [upstream], name)
    # A new op keeps the gradient's name, since the derivative itself may be an existing tensor.
    holder = mt.ZerosLike(operand) if new is None else mt.Identity(new)
    return [(gradient.output(0), with_name(op_of(holder), name).output(0))]


def functions_under_gradients(program: Program) -> dict[str, str]:
    """The reason for each function in which no formula may change, since a gradient outside rests on it."""
    library, bodies = program.library, program.bodies()
    held: dict[str, str] = {}

    def hold(reason: str, callers: Iterable[Op]) -> None:
        for body in library.reached_from(callers):
            held.setdefault(str(body.function), reason)

    for body in bodies:
        gradients = OldGradients(body)
        for op in body.callers:
            if op.node_def.attr.custom_gradient:
                hold(f"{describe(op)} calls its function, and has a custom gradient", [op])
            elif (reason := gradients.obstacle(op)) is not None:
                hold(f"{describe(op)} calls its function, and {reason}", [op])
    stored = library.stored_gradients()
    for body in bodies[1:]:
        name = str(body.function)
        if name in stored:
            held[name] = "its function has a custom gradient, which would keep the old formula"
        elif name in stored.values() or BACKWARD in name:
            held[name] = IS_A_GRADIENT
        else:
            continue
        hold(held[name], body.callers)
    return held
