"""Runs a compiled pattern: a list of steps over registers, with backtracking and without recursion."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from metatf import limits
from metatf.errors import RewriteError
from metatf.meta.terms.core import Op, Tensor
from metatf.ops import values
from metatf.rewriting.scope import Scope

Registers = list[Any]
"""What each part of a pattern has been matched to so far, or `None`."""

Step = Callable[[Registers, Scope], "bool | Iterable[Registers]"]
"""Checks one thing. It fails, succeeds in place, or gives a copy of the registers for each way forward."""


class Constant(NamedTuple):
    """What `const(v)` binds: `m[v]` is the value, and a replacement gets the tensor."""

    tensor: Tensor


class Open:
    """What a variable binds where the graph has `None`, such as an open name."""


@dataclasses.dataclass(frozen=True)
class Item:
    """One pattern among several that match in any order: its register, and its steps."""

    register: int
    steps: list[Step]
    types: frozenset[str] | None


class TooManyWays(RewriteError):
    """A pattern's alternatives multiply past `limits.MATCH_ATTEMPTS`."""


def _count_attempt(registers: Registers, scope: Scope) -> None:
    scope.attempts += 1
    if scope.attempts > limits.MATCH_ATTEMPTS:
        raise TooManyWays(
            f"The pattern has over {limits.MATCH_ATTEMPTS:,} ways to try at {registers[0]!r}. "
            "Spell out more of its operands, or put rest() in place of those that may be anything."
        )


def run(steps: Sequence[Step], registers: Registers, scope: Scope) -> Iterator[Registers]:
    """The registers of each way in which all the steps succeed."""
    choices: list[tuple[int, Iterator[Registers]]] = []
    position, end = 0, len(steps)
    while True:
        while position < end:
            outcome = steps[position](registers, scope)
            position += 1
            if outcome is not True:
                if outcome is not False:
                    choices.append((position, iter(outcome)))
                break
        else:
            yield registers
        while choices:
            position, options = choices[-1]
            registers = next(options, None)  # type: ignore[arg-type]
            if registers is not None:
                _count_attempt(registers, scope)
                break
            choices.pop()
        else:
            return


def bind(registers: Registers, slot: int, value: Any, scope: Scope) -> bool:
    """Bind a variable, or check `value` against what it is bound to."""
    known = registers[slot]
    if known is None:
        registers[slot] = Open if value is None else value
        return True
    if type(value) is Constant and type(known) is Tensor:
        registers[slot] = value
    return _same(None if known is Open else known, value, scope)


def _same(a: Any, b: Any, scope: Scope) -> bool:
    a, b = (value.tensor if type(value) is Constant else value for value in (a, b))
    if type(a) is type(b) is Tensor:
        return scope.same(a, b)
    if type(a) is type(b) is Op:
        return scope.same_op(a, b)
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(_same(x, y, scope) for x, y in zip(a, b, strict=True))
    return values.same(a, b)


def in_any_order(
    items: Sequence[Item], remainder: int | None, terms: Sequence[Tensor], registers: Registers, scope: Scope
) -> Iterator[Registers]:
    """Each way to give every item a term of its own. The other terms go to the variable `remainder`.

    Each item first keeps only the terms that it matches alone, and the one with the fewest chooses first.
    """
    options = []
    for item in items:
        nearest = scope.nearest
        fitting = [
            position
            for position, term in enumerate(terms)
            if (item.types is None or term.op.type in item.types or scope.explaining)
            and next(attempt(item, term, registers, scope), None)
        ]
        if fitting:
            scope.nearest = nearest  # an item that has a place is not what stands in the way
        options.append((item, fitting))
    options.sort(key=lambda option: len(option[1]))
    reachable: set[int] = set()
    for count, (_, fitting) in enumerate(options, 1):
        reachable.update(fitting)
        if len(reachable) < count:
            return

    def choose(
        level: int, state: Registers, taken: frozenset[int]
    ) -> Iterator[tuple[Registers, frozenset[int]]]:
        item, fitting = options[level]
        for position in fitting:
            if position not in taken:
                yield from (
                    (found, taken | {position}) for found in attempt(item, terms[position], state, scope)
                )

    pending = [iter([(registers.copy(), frozenset[int]())])]
    while pending:
        state, taken = next(pending[-1], (None, frozenset()))
        if state is None:
            pending.pop()
        elif len(taken) < len(options):
            pending.append(choose(len(taken), state, taken))
        elif remainder is None or bind(
            state, remainder, tuple(term for at, term in enumerate(terms) if at not in taken), scope
        ):
            yield state


def attempt(item: Item, term: Any, registers: Registers, scope: Scope) -> Iterator[Registers]:
    """Each way in which `item` matches `term`. It leaves `registers` as they are."""
    copy = registers.copy()
    copy[item.register] = term
    _count_attempt(copy, scope)
    return run(item.steps, copy, scope)


def flatten(root: Tensor, types: frozenset[str], most: int | None) -> tuple[list[Tensor], list[Op]]:
    """The terms of a sum or product, and the ops that join them. It stops past `most` terms.

    A part that occurs twice is opened once, since 1,000 levels of `x + x` have 2**1000 terms.
    """
    terms: list[Tensor] = []
    joints: dict[int, Op] = {}
    pending = [root]
    while pending and (most is None or len(terms) + len(pending) <= most):
        tensor = pending.pop()
        op = tensor.op
        if op.type in types and id(op) not in joints:
            joints[id(op)] = op
            pending += reversed(op.flat)
        else:
            terms.append(tensor)
    return terms + pending, list(joints.values())
