"""The instructions that patterns compile to. Each looks at the term in the register `at`.

One that wants an op or a constant tries each form of that term, and leaves the one that fits in the register.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from metatf.meta.convert.gradients import written_inputs
from metatf.meta.facts import dims_of
from metatf.meta.logic.folded_sizes import FOLDED, are_one_constant
from metatf.meta.logic.substitution import Substitution
from metatf.meta.logic.unifier import is_literal_value
from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.core import Op, Tensor, Value, make_tensor, op_of
from metatf.meta.terms.dtypes import cast_number, constant_value
from metatf.meta.terms.types import Var
from metatf.rewriting.attr_checks import Check, Test
from metatf.rewriting.forms import Approx, Recognized
from metatf.rewriting.machine import Code, Constant, Machine, Outcome, Registers, bound_term


@dataclasses.dataclass(frozen=True, slots=True)
class MatchOp:
    """The term is an output of an op of one of the types in `checks`, whose checks its node passes.

    It puts the op's inputs in the registers `operands`, unless that is `None`.
    """

    at: int
    wanted: str
    checks: Mapping[str, tuple[Check, ...]]
    output: int | None
    """`None` where the pattern is an op, not a tensor."""
    operands: slice | None

    def run(self, registers: Registers, machine: Machine) -> Outcome:
        if not self.at:
            return self._fits(registers[0], registers, machine)
        forms = machine.subject.forms(registers[self.at])
        if len(forms) == 1:
            return self._fits(forms[0], registers, machine)
        tried = ((form, registers.copy()) for form in forms if op_of(form).type in self.checks)
        return (copy for form, copy in tried if self._fits(form, copy, machine))

    def _fits(self, form: Value, registers: Registers, machine: Machine) -> bool:
        registers[self.at] = form
        op, output = (form.op, form.value_index) if isinstance(form, Tensor) else (form, None)
        if self.wanted == "Const" and self.at:
            op = _behind_identities(op)
        checks = self.checks.get(op.type)
        if checks is None:
            return machine.miss(registers, form, "op", self.wanted, op.type)
        if output != self.output and self.output is not None:
            return machine.miss(registers, form, "output", self.output, form.name)
        for check in checks:
            found = check.read(op.node_def)
            if not check.test.passes(found, registers, machine):
                return machine.miss(registers, form, check.label, check.wanted, found)
        operands = self.operands
        if operands is not None:
            count = operands.stop - operands.start
            if len(op.flat) != count:
                return machine.miss(registers, form, "number of inputs", count, len(op.flat))
            registers[operands] = op.flat
        return True


@dataclasses.dataclass(frozen=True, slots=True)
class TestType:
    """The term comes from an op of one of these types."""

    at: int
    types: Container[str]

    def run(self, registers: Registers, machine: Machine) -> Outcome:
        value = registers[self.at]
        found = op_of(value).type
        return found in self.types or machine.miss(registers, value, "op", f"one of {self.types}", found)


@dataclasses.dataclass(frozen=True, slots=True)
class Commute:
    """Tries the op's two operands, in the registers from `first` on, both ways round."""

    at: int
    first: int

    def run(self, registers: Registers, machine: Machine) -> Outcome:
        first = self.first
        left, right = registers[first], registers[first + 1]
        if left.op is right.op and left.value_index == right.value_index:
            return True
        if op_of(registers[self.at]).type == "Add" and left.dtype is tf.string:
            return True
        swapped = registers.copy()
        swapped[first], swapped[first + 1] = right, left
        return registers, swapped


@dataclasses.dataclass(frozen=True, slots=True)
class Arguments:
    """Puts each argument of an op that takes lists in a register: a tensor, or a tuple of them."""

    at: int
    first: int
    count: int

    def run(self, registers: Registers, machine: Machine) -> Outcome:
        registers[self.first : self.first + self.count] = written_inputs(op_of(registers[self.at]))
        return True


@dataclasses.dataclass(frozen=True, slots=True)
class Spread:
    """Spreads the list in `source` over registers. The variable `remainder` takes the extra ones at `gap`."""

    at: int
    source: int
    first: int
    count: int
    remainder: int | None
    gap: int

    def run(self, registers: Registers, machine: Machine) -> Outcome:
        found, gap = registers[self.source], self.gap
        extra = len(found) - self.count
        if extra < 0 or (extra and self.remainder is None):
            return machine.miss(registers, registers[self.at], "list length", self.count, len(found))
        registers[self.first : self.first + self.count] = found[:gap] + found[gap + extra :]
        return self.remainder is None or machine.bind(registers, self.remainder, found[gap : gap + extra])


@dataclasses.dataclass(frozen=True, slots=True)
class BindVariable:
    """Binds the variable in the register `slot` to the term, or checks the term against it."""

    at: int
    slot: int
    variable: Var

    def run(self, registers: Registers, machine: Machine) -> Outcome:
        value, known = registers[self.at], registers[self.slot]
        if known is None:
            registers[self.slot] = value
            return True
        return machine.bind(registers, self.slot, value) or (
            machine.explaining and machine.miss(registers, value, f"value for {self.variable}", known, value)
        )


@dataclasses.dataclass(frozen=True, slots=True)
class TestField:
    """Tests the term's `"dtype"`, its `"op"`, that op's `"control_inputs"`, or the whole `"term"`."""

    at: int
    field: str
    wanted: object
    test: Test

    def run(self, registers: Registers, machine: Machine) -> Outcome:
        value = found = registers[self.at]
        if self.field == "dtype":
            found = value.dtype
        elif self.field == "op":
            found = op_of(value)
        elif self.field == "control_inputs":
            found = op_of(value).control_inputs
        return self.test.passes(found, registers, machine) or machine.miss(
            registers, value, self.field, self.wanted, found
        )


@dataclasses.dataclass(frozen=True, slots=True)
class Repeat:
    """The term is an output of the op in the register `first`, which the pattern has matched before."""

    at: int
    first: int
    output: int

    def run(self, registers: Registers, machine: Machine) -> Outcome:
        value, wanted = registers[self.at], make_tensor(op_of(registers[self.first]), self.output)
        return machine.same(value, wanted) or machine.miss(registers, value, "value", wanted, value)


@dataclasses.dataclass(frozen=True, slots=True)
class Choose:
    """Tries each of the options in turn."""

    at: int
    options: tuple[Code, ...]

    def run(self, registers: Registers, machine: Machine) -> Iterator[Registers]:
        forms = machine.forms(registers, self.at)
        for option in self.options:
            if machine.may_match(option, forms):
                yield from machine.run(option.instructions, registers.copy())


class _ConstantInstruction:
    __slots__ = ()
    at: int

    def constant(self, registers: Registers, machine: Machine, wanted: object, casts: bool) -> Tensor | None:
        """The form that is a constant, which it also puts in the register.

        Behind an `Identity` or a `Cast`, a constant counts only as an operand, or it would match twice.
        """
        for form in machine.forms(registers, self.at):
            op = op_of(form)
            if op.type == "Const" or (
                self.at
                and (_behind_identities(op).type == "Const" or (casts and cast_number(op) is not None))
            ):
                registers[self.at] = form
                return form  # type: ignore[return-value]
        if machine.explaining:
            value = registers[self.at]
            machine.miss(registers, value, "op", f"Const ({wanted})", op_of(value).type)
        return None


@dataclasses.dataclass(frozen=True, slots=True)
class BindConstant(_ConstantInstruction):
    """The term is a constant, and the variable in the register `slot` stands for it."""

    at: int
    slot: int

    def run(self, registers: Registers, machine: Machine) -> Outcome:
        tensor = self.constant(registers, machine, "a constant", casts=False)
        return tensor is not None and machine.bind(registers, self.slot, Constant(tensor))


@dataclasses.dataclass(frozen=True, slots=True)
class MatchNumber(_ConstantInstruction):
    """The term is a constant of the value of a Python number's attrs, or close to that of an `Approx`."""

    at: int
    number: Attrs | Approx

    def run(self, registers: Registers, machine: Machine) -> Outcome:
        number = self.number
        wanted = number.number if type(number) is Attrs else number
        tensor = self.constant(registers, machine, wanted, casts=True)
        if tensor is None:
            return False
        value = cast_number(tensor.op) if tensor.op.type == "Cast" else constant_value(tensor)
        fits = is_literal_value(number, value) if type(number) is Attrs else _is_close(value, number)  # type: ignore[arg-type]
        return fits or machine.miss(registers, tensor, "value", wanted, value)


@dataclasses.dataclass(frozen=True, slots=True)
class AllAxes:
    """The term is `range(rank(x))`, as `spelt` has it, or the constant that a known rank makes of that.

    `x` is in the register `ranged` if that is bound; else it is the first input of the op in `user`.
    """

    at: int
    spelt: Code
    ranged: int | None
    user: int

    def run(self, registers: Registers, machine: Machine) -> Outcome:
        constants = map(constant_value, machine.forms(registers, self.at))
        axes = next((value for value in constants if value is not None), None)
        if axes is None:
            return machine.run(self.spelt.instructions, registers.copy())
        bound = None if self.ranged is None else registers[self.ranged]
        dims = dims_of(op_of(registers[self.user]).flat[0] if bound is None else bound)
        if dims is not None and sorted(axes.ravel() % max(len(dims), 1)) == list(range(len(dims))):
            return True
        return machine.miss(registers, registers[self.at], "value", "all axes", axes)


@dataclasses.dataclass(frozen=True, slots=True)
class Folded:
    """The term is `part`, as `spelt` has it, or the constant that static shapes make of that.

    `slots` has the register of each variable in `part`. The rest of the pattern must have bound them.
    """

    at: int
    spelt: Code
    part: Tensor
    slots: Mapping[Var, int]

    def run(self, registers: Registers, machine: Machine) -> Iterator[Registers]:
        is_spelt_out = False
        for found in machine.run(self.spelt.instructions, registers.copy()):
            is_spelt_out = True
            yield found
        if not is_spelt_out and self._is_folded(registers, machine):
            yield registers

    def _is_folded(self, registers: Registers, machine: Machine) -> bool:
        constants = [form for form in machine.forms(registers, self.at) if op_of(form).type in FOLDED]
        if not constants or any(registers[slot] is None for slot in self.slots.values()):
            return False
        wanted = Substitution(lambda variable: bound_term(registers[self.slots[variable]]))(self.part)
        return any(are_one_constant(wanted, make_tensor(op_of(form), 0)) for form in constants)


@dataclasses.dataclass(frozen=True, slots=True)
class Recognize:
    """Puts the operands of each reading in the registers from `first` on, and its ops in `ops`."""

    at: int
    form: Recognized
    first: int
    ops: int

    def run(self, registers: Registers, machine: Machine) -> Iterator[Registers]:
        for tensor in machine.forms(registers, self.at):
            readings: Sequence[tuple[Sequence[Tensor | bool], Sequence[Op]]] = ()
            if type(tensor) is Tensor and tensor.op.type in self.form.types:
                readings = list(self.form.recognize(tensor, machine.subject))
            if not readings:
                machine.miss(registers, tensor, "op", self.form.name, op_of(tensor).type)
            for operands, ops in readings:
                copy = registers.copy()
                copy[self.at], copy[self.ops] = tensor, list(ops)
                for position, operand in enumerate(operands[: len(self.form.patterns)]):
                    copy[self.first + position] = operand
                yield copy


def _behind_identities(op: Op) -> Op:
    """The constant that `op` only hands on, if there is one; else `op`."""
    if op.type == "Identity" and constant_value(make_tensor(op, 0)) is not None:
        while op.type == "Identity":
            op = op.flat[0].op
    return op


def _is_close(value: np.ndarray, approx: Approx) -> bool:
    dtype, wanted = tf.as_dtype(value.dtype), np.asarray(approx.value)
    if value.shape != wanted.shape or not (dtype.is_floating or dtype.is_integer or dtype.is_complex):
        return False
    return bool(np.allclose(value.astype(np.complex128), wanted, rtol=approx.rtol, atol=0))
