"""Compiles a pattern, once, into steps for the machine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from metatf import limits
from metatf.errors import TermError
from metatf.meta.convert.conversion import as_tensor, metatize
from metatf.meta.convert.gradients import wraps_a_gradient, written_inputs
from metatf.meta.facts.shapes import dims_of
from metatf.meta.logic.unifier import is_literal_value
from metatf.meta.terms.core import Op, Tensor, op_of
from metatf.meta.terms.dtypes import constant_value
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.variables import PatternForm, is_form, is_var
from metatf.ops import traits
from metatf.rewriting import machine
from metatf.rewriting.attr_checks import node_checks, unifying_test
from metatf.rewriting.machine import Constant, Item, Registers, Step
from metatf.rewriting.scope import Scope
from metatf.rewriting.steps import (
    argument_step,
    behind_identities,
    binding_step,
    constant_step,
    operands_step,
    repeat_step,
    unifying_step,
)

CHAINS = {"sum_of": traits.SUMS, "product_of": traits.PRODUCTS}
_CONSTANTS = frozenset(["Const", "Identity"])
_REPEATED_SIZE = 32
"""A part that a pattern uses twice is matched twice up to this size; past it, both must be one value."""


def root_types(pattern: Any) -> frozenset[str] | None:
    """The types of op that a pattern can match, or `None` for any."""
    while is_form(pattern) and pattern.kind == "bind":
        pattern = as_tensor(pattern.args[1])
    if is_form(pattern):
        if pattern.kind == "any_of":
            options = [root_types(as_pattern(option)) for option in pattern.args]
            return None if None in options else frozenset().union(*options)  # type: ignore[arg-type]
        return None if pattern.splices else CHAINS.get(pattern.kind, _CONSTANTS)
    op = op_of(pattern)
    if op is None or not isinstance(op.type, str):
        return None
    if op.type == "Const" or _ranged_tensor(op) is not None:
        return _CONSTANTS | {op.type}
    return traits.versions_of(op.type)


def as_pattern(value: Any) -> Any:
    """A term for a tensor, or for an op; an op with one output stands for that."""
    if type(value) is Tensor:
        return value
    value = metatize(value) if isinstance(value, tf.Operation) else value
    if type(value) is Op:
        return value.outputs[0] if len(value.dtypes or ()) == 1 else value
    return as_tensor(value)


class Compiler:
    """Gives each variable and each place in the patterns of one rule a register."""

    def __init__(self) -> None:
        self.size = 0
        self.slots: dict[Any, int] = {}
        """The register of each logic variable."""
        self.matched: list[int] = []
        """The registers that hold the ops, or lists of ops, that the pattern itself spells out."""
        self.wrappers: list[int] = []
        """Those of them for which the pattern spells out a custom gradient too."""
        self.used: dict[int, None] = {}
        """The variables' registers that were asked for since this was last cleared."""
        self._nesting = 0
        self._sizes: dict[int, int] = {}
        self._alive: list[Any] = []  # `_sizes` goes by identity

    def register(self, count: int = 1) -> int:
        self.size += count
        return self.size - count

    def slot_of(self, variable: Any) -> int:
        if variable not in self.slots:
            self.slots[variable] = self.register()
        self.used[self.slots[variable]] = None
        return self.slots[variable]

    def item(self, pattern: Any, register: int | None = None) -> Item:
        """The steps that match `pattern` against what is in a register."""
        self._nesting += 1
        if self._nesting > limits.PATTERN_NESTING:
            raise TermError(f"A pattern's forms may nest {limits.PATTERN_NESTING} deep at most.")
        pattern = as_pattern(pattern)
        self._alive.append(pattern)
        root = self.register() if register is None else register
        for op in postorder([pattern], lambda op: id(op) in self._sizes):
            size = 1 + sum(self._sizes[id(dep)] for dep in op.deps)
            is_pure = not is_var(op.op_def) and op.op_def.schema.pure
            self._sizes[id(op)] = min(size, _REPEATED_SIZE + 1) if is_pure else _REPEATED_SIZE + 1
        steps: list[Step] = []
        seen: dict[int, int] = {}
        pending, late = [(pattern, root)], []
        while pending:
            part, at = pending.pop()
            op = op_of(part)
            if op is None and is_var(part):
                steps.append(
                    self._form(part, at) if is_form(part) else binding_step(at, self.slot_of(part), part)
                )
            elif op is None or not _is_plain(part, op):
                steps.append(unifying_step(at, part, unifying_test(part, self.slot_of)))
            elif id(op) in seen and self._sizes[id(op)] > _REPEATED_SIZE:
                steps.append(repeat_step(at, seen[id(op)], part))
            elif getattr(op.node_def.attr, "number", None) is not None:
                steps.append(self._literal(op, at))
            elif _ranged_tensor(op) is not None and part is not pattern:
                late.append(self._all_axes(part, at))
            else:
                seen[id(op)] = at
                pending += reversed(self._op(part, op, at, steps))
        self._nesting -= 1
        return Item(root, steps + late, root_types(pattern))

    def _op(self, part: Any, op: Op, at: int, steps: list[Step]) -> list[tuple[Any, int]]:
        """Add the steps for one op, and return its inputs with their registers."""
        self.matched.append(at)
        self.wrappers += [at] * wraps_a_gradient(op)
        schema = op.op_def.schema
        checks = {
            name: node_checks(op.node_def, name, self.slot_of) for name in sorted(traits.versions_of(op.type))
        }
        index = None if part is op else part.value_index
        wanted_type = op.type

        def node(registers: Registers, scope: Scope) -> bool:
            value = registers[at]
            found = value.op if type(value) is Tensor else value
            if wanted_type == "Const" and at:
                found = behind_identities(found)
            if found.type not in checks:
                return scope.explaining and scope.miss(registers, value, "op", wanted_type, found.type)
            if index is not None and getattr(value, "value_index", None) != index:
                return scope.explaining and scope.miss(registers, value, "output", index, value.name)
            for field, read, wanted, test in checks[found.type]:
                if not test(read(found.node_def), registers, scope):
                    return scope.explaining and scope.miss(
                        registers, value, field, wanted, read(found.node_def)
                    )
            return True

        steps.append(node)
        if is_var(getattr(part, "given_dtype", None)):
            slot = self.slot_of(part.given_dtype)
            steps.append(lambda registers, scope: machine.bind(registers, slot, registers[at].dtype, scope))
        if op.control_inputs and op.source is None:
            test = unifying_test(op.control_inputs, self.slot_of)
            steps.append(lambda regs, scope: test(op_of(regs[at]).control_inputs, regs, scope))
        if op.type == "Const":
            return []
        if not schema.has_list_input:
            first = self.register(len(op.flat))
            # A part of a graph, used as a pattern, stands for itself: its operands are not tried both ways.
            commutes = schema.commutative and len(op.flat) == 2 and not (op.ground and op.node_def.name)
            steps.append(operands_step(at, first, len(op.flat), commutes))
            return [(tensor, first + position) for position, tensor in enumerate(op.flat)]
        inputs = []
        for position, entry in enumerate(written_inputs(op)):
            register = self.register()
            steps.append(argument_step(at, position, register))
            if type(entry) is not tuple:
                inputs.append((entry, register))
            elif schema.commutative and not (op.ground and op.node_def.name):
                steps.append(self._unordered(entry, at, lambda regs, register=register: regs[register]))  # type: ignore[misc]
            else:
                inputs += self._ordered(entry, at, register, steps)
        return inputs

    def _split(self, patterns: Sequence[Any]) -> tuple[list[Any], int | None, int]:
        """The patterns but for `rest`; its variable's register; and its position."""
        places = [i for i, pattern in enumerate(patterns) if getattr(pattern, "splices", False)]
        if len(places) > 1:
            raise TermError("A list, sum or product may hold one rest() at most.")
        others = [pattern for i, pattern in enumerate(patterns) if i not in places]
        return (
            others,
            self.slot_of(patterns[places[0]].args[0]) if places else None,
            places[0] if places else 0,
        )

    def _ordered(
        self, patterns: Sequence[Any], at: int, source: int, steps: list[Step]
    ) -> list[tuple[Any, int]]:
        others, remainder, start = self._split(patterns)
        count, first = len(others), self.register(len(others))

        def spread(registers: Registers, scope: Scope) -> bool:
            found = registers[source]
            extra = len(found) - count
            if extra < 0 or (extra and remainder is None):
                return scope.explaining and scope.miss(
                    registers, registers[at], "list length", count, len(found)
                )
            registers[first : first + count] = found[:start] + found[start + extra :]
            return remainder is None or machine.bind(
                registers, remainder, found[start : start + extra], scope
            )

        steps.append(spread)
        return [(pattern, first + position) for position, pattern in enumerate(others)]

    def _unordered(self, patterns: Sequence[Any], at: int, terms_of: Callable[[Registers], Any]) -> Step:
        others, remainder, _ = self._split(patterns)
        items = [self.item(pattern) for pattern in others]

        def choose(registers: Registers, scope: Scope) -> bool | Iterator[Registers]:
            terms = terms_of(registers)
            if len(terms) < len(items) or (remainder is None and len(terms) > len(items)):
                found = len(terms) if len(terms) < len(items) else "more"
                return scope.explaining and scope.miss(
                    registers, registers[at], "number of terms", len(items), found
                )
            return machine.in_any_order(items, remainder, terms, registers, scope)

        return choose

    def _form(self, form: PatternForm, at: int) -> Step:
        if form.kind == "any_of":
            options = [self.item(option, at).steps for option in form.args]
            return lambda regs, scope: (
                r for steps in options for r in machine.run(steps, regs.copy(), scope)
            )
        if form.kind == "bind":
            steps = [
                *self.item(form.args[1], at).steps,
                binding_step(at, self.slot_of(form.args[0]), form.args[0]),
            ]
            return lambda registers, scope: machine.run(steps, registers.copy(), scope)
        if form.kind in CHAINS:
            return self._chain(form, at)
        if form.kind == "const":
            slot = self.slot_of(form.args[0])

            def bind(registers: Registers, scope: Scope) -> bool:
                return machine.bind(registers, slot, Constant(registers[at]), scope)

            return constant_step(at, "a constant", None, bind)
        if form.kind == "approx":
            wanted, rtol = np.asarray(form.args[0]), form.args[1]
            return constant_step(at, form, lambda value: _is_close(value, wanted, rtol))
        raise TermError(f"{form} belongs in a list argument, a sum_of or a product_of.")

    def _chain(self, form: PatternForm, at: int) -> Step:
        types, joints = CHAINS[form.kind], self.register()
        self.matched.append(joints)
        is_open = any(getattr(arg, "splices", False) for arg in form.args)

        def terms_of(registers: Registers) -> list[Tensor]:
            terms, registers[joints] = machine.flatten(
                registers[at], types, None if is_open else len(form.args)
            )
            return terms

        choose = self._unordered(form.args, at, terms_of)

        def chain(registers: Registers, scope: Scope) -> Any:
            value = registers[at]
            if type(value) is not Tensor or value.op.type not in types or value.dtype == tf.string:
                wanted = " or ".join(sorted(types))
                return scope.explaining and scope.miss(registers, value, "op", wanted, op_of(value).type)
            return choose(registers, scope)

        return chain

    def _literal(self, op: Op, at: int) -> Step:
        attr = op.node_def.attr
        return constant_step(at, attr.number, lambda value: is_literal_value(attr, value))

    def _all_axes(self, part: Tensor, at: int) -> Step:
        """A reduction over a variable is traced as `range(rank(x))`, which a known rank makes a constant."""
        spelt, ranged = self.item(part, at).steps, _ranged_tensor(part.op)
        slot = self.slot_of(ranged) if is_var(ranged) and not is_form(ranged) else None

        def axes(registers: Registers, scope: Scope) -> Any:
            value = constant_value(registers[at])
            if value is None:
                return machine.run(spelt, registers.copy(), scope)
            user = next(
                op_of(r)
                for r in registers
                if type(r) is Tensor and any(t is registers[at] for t in r.op.flat)
            )
            dims = dims_of(user.flat[0] if slot is None or registers[slot] is None else registers[slot])
            if dims is not None and sorted(value.ravel() % max(len(dims), 1)) == list(range(len(dims))):
                return True
            return scope.explaining and scope.miss(registers, registers[at], "value", "all axes", value)

        return axes


def _is_plain(part: Any, op: Op) -> bool:
    """Whether the variables in an op stand only where patterns give them a meaning."""
    fields = op.op_def, op.node_def, op.inputs, getattr(part, "value_index", 0)
    return not any(map(is_var, fields)) and not is_var(op.node_def.op)


def _ranged_tensor(op: Op) -> Any:
    """`x`, if `op` is `range(0, rank(x), 1)`."""
    if (
        op.type != "Range"
        or op.ground
        or len(op.flat) != 3
        or getattr(op_of(op.flat[1]), "type", None) != "Rank"
    ):
        return None
    start, step = constant_value(op.flat[0]), constant_value(op.flat[2])
    return op.flat[1].op.flat[0] if start == 0 and step == 1 else None


def _is_close(value: np.ndarray, wanted: np.ndarray, rtol: float) -> bool:
    dtype = tf.as_dtype(value.dtype)
    if value.shape != wanted.shape or not (dtype.is_floating or dtype.is_integer or dtype.is_complex):
        return False
    return bool(np.allclose(value.astype(np.complex128), wanted, rtol=rtol, atol=0))
