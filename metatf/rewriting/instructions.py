"""The instructions that patterns compile to.

Each is a function whose last two arguments are the registers and the machine. The compiler binds the others,
of which `at` is the register that holds the term to test. In an e-graph that term has several forms: an
instruction that wants an op or a constant tries each, and leaves the one that fits in the register.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import numpy as np
import tensorflow as tf

from metatf.meta.convert.gradients import written_inputs
from metatf.meta.facts import dims_of
from metatf.meta.logic.folded_sizes import FOLDED, are_one_constant
from metatf.meta.logic.substitution import Substitution
from metatf.meta.logic.unifier import is_literal_value
from metatf.meta.terms import Attrs, Tensor, Value, Var, behind_identities, is_same, make_tensor, op_of
from metatf.meta.terms.dtypes import cast_number, constant_value
from metatf.rewriting.attr_checks import AttrCheck, Test
from metatf.rewriting.forms import Approx, Recognized
from metatf.rewriting.machine import BoundConstant, Code, Machine, Outcome, Registers, bound_term


@dataclasses.dataclass(frozen=True, slots=True)
class MatchOp:
    """Tests that the term comes from an op of one of the types in `checks`, and passes that type's checks.

    `output` is the index that the term must have, or `None` where the pattern is an op and not a tensor. The
    op's inputs go in the registers `operands`, unless that is `None`.
    """

    at: int
    wanted: str
    checks: Mapping[str, tuple[AttrCheck, ...]]
    output: int | None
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
        if self.wanted == "Const" and self.at and constant_value(form) is not None:
            op = behind_identities(op.output(0)).op
        checks = self.checks.get(op.type)
        if checks is None:
            return machine.miss(registers, form, "op", self.wanted, op.type)
        if output != self.output and self.output is not None:
            return machine.miss(registers, form, "output", self.output, form.name)
        for label, wanted, read, test in checks:
            found = read(op.node_def)
            if not test(found, registers, machine):
                return machine.miss(registers, form, label, wanted, found)
        operands = self.operands
        if operands is not None:
            count = operands.stop - operands.start
            if len(op.flat) != count:
                return machine.miss(registers, form, "number of inputs", count, len(op.flat))
            registers[operands] = op.flat
        return True


def match_type(at: int, types: Set[str], registers: Registers, machine: Machine) -> Outcome:
    """Tests that the term comes from an op of one of these types."""
    found = op_of(registers[at]).type
    return found in types or machine.miss(registers, registers[at], "op", " or ".join(sorted(types)), found)


def commute(at: int, first: int, registers: Registers, machine: Machine) -> Outcome:
    """Tries the op's two operands, in the registers from `first` on, both ways round."""
    left, right = registers[first], registers[first + 1]
    if is_same(left, right) or (op_of(registers[at]).type == "Add" and left.dtype is tf.string):
        return True
    swapped = registers.copy()
    swapped[first], swapped[first + 1] = right, left
    return registers, swapped


def load_arguments(at: int, into: slice, registers: Registers, machine: Machine) -> Outcome:
    """Puts each argument of an op that takes lists in a register: a tensor, or a tuple of them."""
    registers[into] = written_inputs(op_of(registers[at]))
    return True


def spread_list(
    at: int, source: int, into: slice, rest: int | None, gap: int, registers: Registers, machine: Machine
) -> Outcome:
    """Spreads the list in `source` over registers. The variable in `rest` takes the extra items at `gap`."""
    found, count = registers[source], into.stop - into.start
    extra = len(found) - count
    if extra < 0 or (extra and rest is None):
        return machine.miss(registers, registers[at], "list length", count, len(found))
    registers[into] = found[:gap] + found[gap + extra :]
    return rest is None or machine.bind(registers, rest, found[gap : gap + extra])


def bind_variable(at: int, slot: int, variable: Var, registers: Registers, machine: Machine) -> Outcome:
    """Binds the variable in the register `slot` to the term, or tests the term against its value."""
    value, known = registers[at], registers[slot]
    if known is None:
        registers[slot] = value
        return True
    return machine.bind(registers, slot, value) or (
        machine.explaining and machine.miss(registers, value, f"value for {variable}", known, value)
    )


_FIELDS: dict[str, Callable[[Any], object]] = {
    "term": lambda value: value,
    "dtype": lambda value: value.dtype,
    "op": op_of,
    "control_inputs": lambda value: op_of(value).control_inputs,
}


def match_field(
    at: int, field: str, wanted: object, test: Test, registers: Registers, machine: Machine
) -> Outcome:
    """Tests one of the term's `_FIELDS`."""
    found = _FIELDS[field](registers[at])
    return test(found, registers, machine) or machine.miss(registers, registers[at], field, wanted, found)


def match_again(at: int, first: int, output: int, registers: Registers, machine: Machine) -> Outcome:
    """Tests that the term is an output of the op in the register `first`, which was matched earlier."""
    value, wanted = registers[at], make_tensor(op_of(registers[first]), output)
    return machine.same(value, wanted) or machine.miss(registers, value, "value", wanted, value)


def choose(at: int, options: tuple[Code, ...], registers: Registers, machine: Machine) -> Iterator[Registers]:
    """Tries each of the options in turn."""
    forms = machine.forms(registers, at)
    for option in options:
        if machine.may_match(option, forms):
            yield from machine.run(option.instructions, registers.copy())


def bind_constant(at: int, slot: int, registers: Registers, machine: Machine) -> Outcome:
    """Tests that the term is a constant, and binds the variable in the register `slot` to it."""
    tensor = _constant_form(at, "a constant", registers, machine, may_be_cast=False)
    return tensor is not None and machine.bind(registers, slot, BoundConstant(tensor))


def match_number(at: int, number: Attrs | Approx, registers: Registers, machine: Machine) -> Outcome:
    """Tests that the term is a constant equal to a Python number, or close to an `Approx`."""
    wanted = number.number if type(number) is Attrs else number
    tensor = _constant_form(at, wanted, registers, machine, may_be_cast=True)
    if tensor is None:
        return False
    value = cast_number(tensor.op) if tensor.op.type == "Cast" else constant_value(tensor)
    fits = is_literal_value(number, value) if type(number) is Attrs else _is_close(value, number)  # type: ignore[arg-type]
    return fits or machine.miss(registers, tensor, "value", wanted, value)


def _constant_form(
    at: int, wanted: object, registers: Registers, machine: Machine, may_be_cast: bool
) -> Tensor | None:
    """The form of the term that is a constant, which it also puts in the register.

    An `Identity` or `Cast` of a constant counts only below the root, or one constant would match twice.
    """
    for form in machine.forms(registers, at):
        op = op_of(form)
        is_passed_on = op.type == "Identity" and constant_value(form) is not None
        if op.type == "Const" or (at and (is_passed_on or (may_be_cast and cast_number(op) is not None))):
            registers[at] = form
            return form  # type: ignore[return-value]
    if machine.explaining:
        machine.miss(registers, registers[at], "op", f"Const ({wanted})", op_of(registers[at]).type)
    return None


def _is_close(value: np.ndarray, approx: Approx) -> bool:
    dtype, wanted = tf.as_dtype(value.dtype), np.asarray(approx.value)
    if value.shape != wanted.shape or not (dtype.is_floating or dtype.is_integer or dtype.is_complex):
        return False
    return bool(np.allclose(value.astype(np.complex128), wanted, rtol=approx.rtol, atol=0))


def match_all_axes(
    code: Code, ranged: int | None, user: int, registers: Registers, machine: Machine
) -> Outcome:
    """Matches `range(rank(x))`: as ops, by `code`, or as the constant that it becomes if the rank is known.

    `x` is in the register `ranged` if that is bound. Otherwise it is the first input of the op in `user`.
    """
    constants = map(constant_value, machine.forms(registers, code.register))
    axes = next((value for value in constants if value is not None), None)
    if axes is None:
        return machine.run(code.instructions, registers.copy())
    bound = None if ranged is None else registers[ranged]
    dims = dims_of(op_of(registers[user]).flat[0] if bound is None else bound)
    if dims is not None and sorted(axes.ravel() % max(len(dims), 1)) == list(range(len(dims))):
        return True
    return machine.miss(registers, registers[code.register], "value", "all axes", axes)


def match_folded(
    code: Code, part: Tensor, slots: Mapping[Var, int], registers: Registers, machine: Machine
) -> Iterator[Registers]:
    """Matches `part`: as ops, by `code`, or else as the constant that it becomes if shapes are static.

    `slots` has the register of each variable in `part`. The rest of the pattern must have bound them.
    """
    found = None
    for found in machine.run(code.instructions, registers.copy()):
        yield found
    constants = [form for form in machine.forms(registers, code.register) if op_of(form).type in FOLDED]
    if found is None and constants and all(registers[slot] is not None for slot in slots.values()):
        wanted = Substitution(lambda variable: bound_term(registers[slots[variable]]))(part)
        if any(are_one_constant(wanted, make_tensor(op_of(form), 0)) for form in constants):
            yield registers


def recognize(
    at: int, form: Recognized, into: slice, ops: int, registers: Registers, machine: Machine
) -> Iterator[Registers]:
    """Runs the form's recognizer. It puts the operands that it finds in `into`, and their ops in `ops`."""
    for tensor in machine.forms(registers, at):
        is_candidate = type(tensor) is Tensor and tensor.op.type in form.types
        found = form.recognize(tensor, machine.subject) if is_candidate else None  # type: ignore[arg-type]
        if found is None:
            machine.miss(registers, tensor, "op", form.name, op_of(tensor).type)
        else:
            copy = registers.copy()
            copy[at], copy[into], copy[ops] = tensor, *found
            yield copy
