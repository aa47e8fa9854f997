"""Runs a compiled pattern: instructions over registers, with backtracking and without recursion."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from metatf import limits
from metatf.errors import RewriteError
from metatf.meta.terms import Op, Tensor, Value, make_tensor
from metatf.ops import values
from metatf.rewriting.subject import Subject

Registers = list[Any]
"""What each part and each variable of a pattern has been matched to so far, or `None`."""

Outcome = bool | Iterable[Registers]
"""An instruction fails, succeeds in place, or gives separate registers for each way forward."""

Instruction = Callable[[Registers, "Machine"], Outcome]


class Code(NamedTuple):
    """A compiled pattern, or a part of one that is run by itself."""

    register: int
    """Where it expects the term to match."""
    instructions: tuple[Instruction, ...]
    types: frozenset[str] | None
    """The types of op that it can match, or `None` for any."""


class BoundConstant(NamedTuple):
    """What `const(v)` binds: `m[v]` is the value, and a replacement gets the tensor."""

    tensor: Tensor


class BoundToNone:
    """What a variable binds where the graph has `None`, such as no name. An empty register holds `None`."""


def bound_term(content: object) -> object:
    """What a variable stands for in a term, given what its register holds."""
    if type(content) is BoundConstant:
        return content.tensor
    return None if content is BoundToNone else content


class Miss(NamedTuple):
    """Where a pattern stopped matching. `progress` counts the parts of it that had matched."""

    progress: float
    at: Value
    field: str
    wanted: str
    found: str


class TooManyWays(RewriteError):
    """A pattern's alternatives multiply past `limits.MATCH_ATTEMPTS`."""


class Machine:
    """Matches at one place. If it is `explaining`, it keeps the nearest miss."""

    __slots__ = ("subject", "explaining", "nearest", "_attempts")

    def __init__(self, subject: Subject, explaining: bool = False) -> None:
        self.subject = subject
        self.explaining = explaining
        self.nearest: Miss | None = None
        self._attempts = 0

    def run(self, instructions: Sequence[Instruction], registers: Registers) -> Iterable[Registers]:
        """The registers of each way in which all the instructions succeed. Alternatives are tried lazily."""
        for position, instruction in enumerate(instructions, 1):
            outcome = instruction(registers, self)
            if outcome is not True:
                return () if outcome is False else self._backtrack(instructions, position, iter(outcome))
        return (registers,)

    def _backtrack(
        self, instructions: Sequence[Instruction], position: int, options: Iterator[Registers]
    ) -> Iterator[Registers]:
        """Run the instructions from `position` on, once for each of the options."""
        choices = [(position, options)]
        while choices:
            start, options = choices[-1]
            registers = next(options, None)
            if registers is None:
                choices.pop()
                continue
            self._count_attempt(registers)
            for position in range(start, len(instructions)):
                outcome = instructions[position](registers, self)
                if outcome is not True:
                    if outcome is not False:
                        choices.append((position + 1, iter(outcome)))
                    break
            else:
                yield registers

    def attempt(self, code: Code, term: Value, registers: Registers) -> Iterator[Registers]:
        """Each way in which `code` matches `term`. It leaves `registers` as they are."""
        copy = registers.copy()
        copy[code.register] = term
        self._count_attempt(copy)
        return iter(self.run(code.instructions, copy))

    def forms(self, registers: Registers, at: int) -> Sequence[Value]:
        """The forms to try for the term in a register. The root, in register 0, has only itself."""
        return self.subject.forms(registers[at]) if at else (registers[0],)

    def may_match(self, code: Code, forms: Sequence[Value]) -> bool:
        """Whether op types allow `code` to match a form. Always true while explaining, to record misses."""
        if code.types is None or self.explaining:
            return True
        for form in forms:  # noqa: SIM110 (`any` takes three times as long)
            if (form.op if isinstance(form, Tensor) else form).type in code.types:
                return True
        return False

    def bind(self, registers: Registers, slot: int, value: object) -> bool:
        """Bind a variable, or check `value` against what it is bound to."""
        known = registers[slot]
        if known is None:
            registers[slot] = BoundToNone if value is None else value
            return True
        if type(value) is BoundConstant and type(known) is Tensor:
            registers[slot] = value
        return self.same(None if known is BoundToNone else known, value)

    def same(self, a: object, b: object) -> bool:
        """Whether one variable may stand for both: tensors, ops, attrs, or tuples of them."""
        a, b = (value.tensor if type(value) is BoundConstant else value for value in (a, b))
        if type(a) is Tensor and type(b) is Tensor:
            return self.subject.same(a, b)
        if type(a) is Op and type(b) is Op:
            return a is b or (
                bool(a.outputs and b.outputs) and self.same(make_tensor(a, 0), make_tensor(b, 0))
            )
        if type(a) is tuple and type(b) is tuple:
            return len(a) == len(b) and all(map(self.same, a, b))
        return values.same(a, b)

    def miss(self, registers: Registers, at: Value, field: str, wanted: object, found: object) -> bool:
        """Note a failure, for `explain`. It returns `False`, so that an instruction can return it."""
        if self.explaining:
            progress = sum(register is not None for register in registers) + (0 if field == "op" else 0.5)
            if self.nearest is None or progress > self.nearest.progress:
                self.nearest = Miss(progress, at, field, str(wanted), str(found))
        return False

    def _count_attempt(self, registers: Registers) -> None:
        self._attempts += 1
        if self._attempts > limits.MATCH_ATTEMPTS:
            raise TooManyWays(
                f"The pattern has over {limits.MATCH_ATTEMPTS:,} ways to try at {registers[0]!r}. "
                "Spell out more of its operands, or put rest() in place of those that may be anything."
            )
