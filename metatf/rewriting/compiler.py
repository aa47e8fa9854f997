"""Compiles a pattern, once, into instructions for the machine."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from metatf import limits
from metatf.errors import TermError
from metatf.meta.convert import as_tensor, metatize
from metatf.meta.convert.gradients import wraps_a_gradient, written_inputs
from metatf.meta.logic.folded_sizes import depends_only_on_shapes
from metatf.meta.logic.substitution import variables_in
from metatf.meta.notation.tracing import may_be_matmul
from metatf.meta.terms.core import Op, Tensor, op_of
from metatf.meta.terms.dtypes import constant_value
from metatf.meta.terms.node_def import TFlowMetaNodeDef
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.types import TensorLike, Term, Var
from metatf.meta.terms.variables import is_form, is_var
from metatf.ops import synonyms
from metatf.rewriting import forms, instructions, unordered
from metatf.rewriting.attr_checks import node_checks, unifies_with
from metatf.rewriting.machine import Code, Instruction

Written: TypeAlias = TensorLike | Op | tf.Operation
"""A pattern or a replacement, as a user may write it."""

_CONSTANTS = frozenset(["Const", "Identity"])
_NUMBERS = _CONSTANTS | {"Cast"}
_REPEATED_SIZE = 32
"""A subterm that a pattern uses twice is matched twice up to this size. Larger ones must be one value."""


def as_pattern(value: Written) -> Term:
    """A term for a tensor, or for an op; an op with one output stands for that."""
    if type(value) is Tensor:
        return value
    value = metatize(value) if isinstance(value, tf.Operation) else value
    if type(value) is Op:
        return value.outputs[0] if value.has_one_output else value
    return as_tensor(value)


def alternatives(pattern: Term) -> list[Term]:
    """What may stand at the root of a pattern, without any `any_of` or `bind` around it."""
    found, pending = [], [pattern]
    for part in pending:
        if type(part) is forms.AnyOf:
            pending += map(as_pattern, part.options)
        elif type(part) is forms.Bind:
            pending.append(as_pattern(part.pattern))
        else:
            found.append(part)
    return found


def root_types(pattern: Term) -> frozenset[str] | None:
    """The types of op that a pattern can match, or `None` for any."""
    found: set[str] = set()
    for part in alternatives(pattern):
        op = op_of(part)
        if type(part) in (*forms.CHAINS, forms.Recognized):
            found.update(part.types)  # type: ignore[union-attr]
        elif type(part) is forms.Const:
            found |= _CONSTANTS
        elif type(part) is forms.Approx:
            found |= _NUMBERS
        elif op is None or not isinstance(op.type, str):
            return None
        elif op.type == "Const" or _tensor_with_all_axes(op) is not None:
            found |= _NUMBERS | {op.type}
        else:
            found |= synonyms.versions_of(op.type) | ({"MatMul"} if may_be_matmul(op) else set())
    return frozenset(found)


class _Part(NamedTuple):
    """A part of a pattern, its register, and that of the op whose operand it is."""

    pattern: Term
    at: int
    user: int | None = None


class Compiler:
    """Gives each variable and each part of the patterns of one rule a register."""

    def __init__(self) -> None:
        self.size = 0
        self.slots: dict[Var, int] = {}
        """The register of each logic variable."""
        self.matched: list[int] = []
        """The registers that hold the ops, or lists of ops, that the pattern itself spells out."""
        self.wrappers: list[int] = []
        """The registers among `matched` whose ops the pattern spells out with their custom gradient."""
        self.used: dict[int, None] = {}
        """The variables' registers that were asked for since this was last cleared."""
        self._nesting = 0
        self._sizes: dict[int, int] = {}
        self._alive: list[Term] = []  # `_sizes` is keyed by `id`, so these must not be freed

    def register(self, count: int = 1) -> int:
        """The first of `count` new registers."""
        self.size += count
        return self.size - count

    def slot_of(self, variable: Var) -> int:
        if variable not in self.slots:
            self.slots[variable] = self.register()
        self.used[self.slots[variable]] = None
        return self.slots[variable]

    def compile(self, written: Written, register: int | None = None) -> Code:
        """The code that matches a pattern against what is in `register`, by default a new one."""
        self._nesting += 1
        if self._nesting > limits.PATTERN_NESTING:
            raise TermError(f"A pattern's forms may nest {limits.PATTERN_NESTING} deep at most.")
        pattern = as_pattern(written)
        self._measure(pattern)
        root = self.register() if register is None else register
        code: list[Instruction] = []
        last: list[Instruction] = []
        seen: dict[int, int] = {}
        pending = [_Part(pattern, root)]
        while pending:
            part, at, user = pending.pop()
            op = op_of(part)
            if is_form(part):
                code += self._form(part, at)
            elif is_var(part):
                code.append(self._binding(at, part))
            elif op is None or not _is_plain(part, op):
                field = "op" if part is op else "term"
                code.append(self._field(at, field, part))
            elif id(op) in seen and self._sizes[id(op)] > _REPEATED_SIZE:
                code.append(partial(instructions.match_again, at, seen[id(op)], part.value_index))  # type: ignore[union-attr]
            elif getattr(op.node_def.attr, "number", None) is not None:
                code.append(partial(instructions.match_number, at, op.node_def.attr))
            elif user is not None and (ranged := _tensor_with_all_axes(op)) is not None:
                slot = self.slot_of(ranged) if is_var(ranged) and not is_form(ranged) else None
                last.append(partial(instructions.match_all_axes, self.compile(part, at), slot, user))
            elif user is not None and type(part) is Tensor and depends_only_on_shapes(part):
                slots = {variable: self.slot_of(variable) for variable in variables_in(part)}
                last.append(partial(instructions.match_folded, self.compile(part, at), part, slots))
            else:
                seen[id(op)] = at
                pending += reversed(self._op(part, op, at, code))
        self._nesting -= 1
        return Code(root, (*code, *last), root_types(pattern))

    def _binding(self, at: int, variable: Var) -> Instruction:
        return partial(instructions.bind_variable, at, self.slot_of(variable), variable)

    def _field(self, at: int, field: str, wanted: object) -> Instruction:
        return partial(instructions.match_field, at, field, wanted, unifies_with(wanted, self.slot_of))

    def _measure(self, pattern: Term) -> None:
        """Record each op's size as a tree. An input or stateful op counts as large: it must match one op."""
        self._alive.append(pattern)
        for op in postorder([pattern], lambda op: id(op) in self._sizes):
            size = 1 + sum(self._sizes[id(dep)] for dep in op.deps)
            is_pure = not is_var(op.op_def) and op.op_def.schema.pure
            self._sizes[id(op)] = min(size, _REPEATED_SIZE + 1) if is_pure else _REPEATED_SIZE + 1

    def _op(self, part: Term, op: Op, at: int, code: list[Instruction]) -> list[_Part]:
        """Add the instructions for one op to `code`, and return its inputs, which remain to be matched."""
        self.matched.append(at)
        if wraps_a_gradient(op):
            self.wrappers.append(at)
        schema = op.op_def.schema
        versions = sorted(synonyms.versions_of(op.type))
        checks = {version: node_checks(op.node_def, version, self.slot_of) for version in versions}
        if may_be_matmul(op):
            checks["MatMul"] = node_checks(_as_matmul(op.node_def), "MatMul", self.slot_of)
        output = part.value_index if type(part) is Tensor else None
        first = self.register(0 if schema.has_list_input else len(op.flat))
        operands = None if schema.has_list_input or op.type == "Const" else slice(first, self.size)
        code.append(instructions.MatchOp(at, op.type, checks, output, operands).run)
        if type(part) is Tensor and is_var(part.given_dtype):
            code.append(self._field(at, "dtype", part.given_dtype))
        if op.control_inputs and op.source is None:
            code.append(self._field(at, "control_inputs", op.control_inputs))
        # A part of a graph, used as a pattern, stands for itself: its operands are not tried both ways.
        commutes = schema.commutative and not (op.ground and op.node_def.name)
        if schema.has_list_input:
            return self._arguments(op, at, commutes, code)
        if commutes and len(op.flat) == 2:
            code.append(partial(instructions.commute, at, first))
        return [_Part(tensor, register, at) for register, tensor in enumerate(op.flat, first)]

    def _arguments(self, op: Op, at: int, commutes: bool, code: list[Instruction]) -> list[_Part]:
        """As `_op`, for the inputs of an op that takes lists."""
        arguments = written_inputs(op)
        first = self.register(len(arguments))
        code.append(partial(instructions.load_arguments, at, slice(first, self.size)))
        parts = []
        for source, argument in enumerate(arguments, first):
            if type(argument) is not tuple:
                parts.append(_Part(argument, source, at))
            elif commutes:
                code.append(self._in_any_order(argument, at, source))
            else:
                items, rest, gap = self._split(argument)
                start = self.register(len(items))
                code.append(partial(instructions.spread_list, at, source, slice(start, self.size), rest, gap))
                parts += [_Part(as_pattern(item), register, at) for register, item in enumerate(items, start)]
        return parts

    def _split(self, patterns: Sequence[Written]) -> tuple[list[Written], int | None, int]:
        """The patterns other than `rest(v)`, the register of `v`, and the position of `rest(v)`."""
        rests = [(at, pattern) for at, pattern in enumerate(patterns) if type(pattern) is forms.Rest]
        if len(rests) > 1:
            raise TermError("A list, sum or product may hold one rest() at most.")
        items = [pattern for pattern in patterns if type(pattern) is not forms.Rest]
        if not rests:
            return items, None, 0
        ((gap, rest),) = rests
        return items, self.slot_of(rest.variable), gap

    def _in_any_order(self, patterns: Sequence[Written], at: int, terms: int) -> Instruction:
        items, rest, _ = self._split(patterns)
        return partial(unordered.match_in_any_order, at, terms, tuple(map(self.compile, items)), rest)

    def _form(self, form: Var, at: int) -> list[Instruction]:
        if type(form) is forms.AnyOf:
            options = tuple(self.compile(option, at) for option in form.options)
            return [partial(instructions.choose, at, options)]
        if type(form) is forms.Bind:
            return [*self.compile(form.pattern, at).instructions, self._binding(at, form.variable)]
        if type(form) is forms.Const:
            return [partial(instructions.bind_constant, at, self.slot_of(form.variable))]
        if type(form) is forms.OfType:
            return [partial(instructions.match_type, at, form.types)]
        if type(form) is forms.Approx:
            return [partial(instructions.match_number, at, form)]
        if type(form) in forms.CHAINS:
            terms, joints = self.register(), self.register()
            self.matched.append(joints)
            flatten = partial(unordered.flatten, at, form, terms, joints)
            return [flatten, self._in_any_order(form.terms, at, terms)]
        if type(form) is forms.Recognized:
            return self._recognized(form, at)
        raise TermError(f"{form} belongs in a list argument, a sum_of or a product_of.")

    def _recognized(self, form: forms.Recognized, at: int) -> list[Instruction]:
        first, ops = self.register(len(form.patterns)), self.register()
        self.matched.append(ops)
        self.wrappers.append(ops)
        code: list[Instruction] = [partial(instructions.recognize, at, form, slice(first, ops), ops)]
        for register, pattern in enumerate(form.patterns, first):
            if pattern is not None:
                code += self.compile(pattern, register).instructions
        return code


def _is_plain(part: Term, op: Op) -> bool:
    """Whether an op can be compiled: no variable stands for its type, node, input list or output index."""
    fields = op.op_def, op.node_def, op.inputs, getattr(part, "value_index", 0)
    return not any(map(is_var, fields)) and not is_var(op.node_def.op)


def _tensor_with_all_axes(op: Op) -> Term | None:
    """`x`, if `op` is `range(0, rank(x), 1)`, as a reduction over all axes of a variable is traced."""
    if op.type != "Range" or op.ground or len(op.flat) != 3:
        return None
    start, limit, step = op.flat
    if getattr(op_of(limit), "type", None) != "Rank":
        return None
    return limit.op.flat[0] if constant_value(start) == 0 and constant_value(step) == 1 else None


def _as_matmul(batched: TFlowMetaNodeDef) -> TFlowMetaNodeDef:
    attr = {"transpose_a": batched.attr["adj_x"], "transpose_b": batched.attr["adj_y"]}
    if any(attr.values()):  # an adjoint is a transpose only for real numbers
        attr["T"] = forms.AnyOf((tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.int32, tf.int64))
    return TFlowMetaNodeDef("MatMul", batched.name, attr, batched.device)
