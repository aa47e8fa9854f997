"""The steps that need nothing of the compiler. Each looks at the term in the register `at`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from metatf.meta.convert.gradients import written_inputs
from metatf.meta.terms.core import Op, Tensor, op_of
from metatf.meta.terms.dtypes import cast_number, constant_value
from metatf.rewriting import machine
from metatf.rewriting.machine import Registers, Step
from metatf.rewriting.scope import Scope


def constant_step(
    at: int, wanted: Any, accepts: Callable[[Any], bool] | None, then: Step | None = None
) -> Step:
    def constant(registers: Registers, scope: Scope) -> Any:
        tensor = registers[at]
        op = op_of(tensor)
        # Behind an `Identity` or a `Cast`, a constant is an operand. As a match it would be found twice.
        cast = cast_number(op) if at and accepts is not None else None
        if cast is None and (behind_identities(op) if at else op).type != "Const":
            return scope.explaining and scope.miss(registers, tensor, "op", f"Const ({wanted})", op.type)
        if accepts is not None and not accepts(value := constant_value(tensor) if cast is None else cast):
            return scope.explaining and scope.miss(registers, tensor, "value", wanted, value)
        return then is None or then(registers, scope)

    return constant


def binding_step(at: int, slot: int, variable: Any) -> Step:
    def binding(registers: Registers, scope: Scope) -> bool:
        value = registers[at]
        if registers[slot] is None:
            registers[slot] = value
            return True
        return machine.bind(registers, slot, value, scope) or (
            scope.explaining and scope.miss(registers, value, f"value for {variable}", registers[slot], value)
        )

    return binding


def unifying_step(at: int, part: Any, test: Callable[..., bool]) -> Step:
    return lambda registers, scope: (
        test(op_of(registers[at]) if type(part) is Op else registers[at], registers, scope)
        or (scope.explaining and scope.miss(registers, registers[at], "term", part, registers[at]))
    )


def repeat_step(at: int, first: int, part: Any) -> Step:
    def again(registers: Registers, scope: Scope) -> bool:
        value = registers[at]
        if value.value_index == part.value_index and scope.same_op(value.op, op_of(registers[first])):
            return True
        return scope.explaining and scope.miss(registers, value, "value", registers[first], value)

    return again


def argument_step(at: int, position: int, register: int) -> Step:
    def argument(registers: Registers, scope: Scope) -> bool:
        registers[register] = written_inputs(op_of(registers[at]))[position]
        return True

    return argument


def operands_step(at: int, first: int, count: int, commutes: bool) -> Step:
    def operands(registers: Registers, scope: Scope) -> Any:
        value = registers[at]
        flat = (value.op if type(value) is Tensor else value).flat
        if len(flat) != count:
            return scope.explaining and scope.miss(registers, value, "number of inputs", count, len(flat))
        registers[first : first + count] = flat
        if not commutes or (flat[0].op is flat[1].op and flat[0].value_index == flat[1].value_index):
            return True
        if flat[0].dtype is tf.string and op_of(value).type == "Add":
            return True
        swapped = registers.copy()
        swapped[first], swapped[first + 1] = flat[1], flat[0]
        return registers, swapped

    return operands


def behind_identities(op: Op) -> Op:
    return (
        op
        if op.type != "Identity" or constant_value(op.flat[0]) is None
        else behind_identities(op.flat[0].op)
    )
