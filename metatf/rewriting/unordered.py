"""The instructions for sums, products and lists whose terms match in any order."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import tensorflow as tf

from metatf.meta.terms.core import Op, Tensor, op_of
from metatf.rewriting.machine import Code, Machine, Outcome, Registers


@dataclasses.dataclass(frozen=True, slots=True)
class Flatten:
    """Puts the terms of a sum or product in the register `terms`, and the ops that join them in `joints`.

    It stops past `most` terms. A part that occurs twice is opened once, since 1,000 levels of `x + x` have
    2**1000 terms.
    """

    at: int
    types: frozenset[str]
    most: int | None
    terms: int
    joints: int

    def run(self, registers: Registers, machine: Machine) -> Iterator[Registers]:
        for root in machine.forms(registers, self.at):
            if type(root) is not Tensor or root.op.type not in self.types or root.dtype == tf.string:
                machine.miss(registers, root, "op", " or ".join(sorted(self.types)), op_of(root).type)
                continue
            for terms, joints in self._readings(root.op, machine):
                copy = registers.copy()
                copy[self.at], copy[self.terms], copy[self.joints] = root, terms, joints
                yield copy

    def _readings(self, root: Op, machine: Machine) -> Iterator[tuple[list[Tensor], list[Op]]]:
        """A graph has one reading. In an e-graph, each form of a part opens it, or else leaves it whole."""
        readings: list[tuple[list[Tensor], list[Tensor], dict[int, Op]]]
        readings = [([], list(reversed(root.flat)), {id(root): root})]
        while readings:
            terms, pending, joints = readings.pop()
            while pending and (self.most is None or len(terms) + len(pending) <= self.most):
                part = pending.pop()
                forms = machine.subject.forms(part)
                sums = [form.op for form in forms if form.op.type in self.types and id(form.op) not in joints]
                op = sums.pop(0) if sums and len(sums) == len(forms) else None
                readings += [
                    (terms.copy(), [*pending, *reversed(other.flat)], joints | {id(other): other})
                    for other in sums
                ]
                if op is None:
                    terms.append(part)
                else:
                    joints[id(op)] = op
                    pending += reversed(op.flat)
            yield terms + pending, list(joints.values())


@dataclasses.dataclass(frozen=True, slots=True)
class InAnyOrder:
    """Gives each item its own term from the register `terms`. The variable `remainder` takes the others."""

    at: int
    terms: int
    items: tuple[Code, ...]
    remainder: int | None

    def run(self, registers: Registers, machine: Machine) -> Outcome:
        terms, count = registers[self.terms], len(self.items)
        if len(terms) < count or (self.remainder is None and len(terms) > count):
            found = len(terms) if len(terms) < count else "more"
            return machine.miss(registers, registers[self.at], "number of terms", count, found)
        # The item that fits the fewest terms chooses first.
        options = [(item, _fitting(item, terms, registers, machine)) for item in self.items]
        options.sort(key=lambda option: len(option[1]))
        reachable: set[int] = set()
        for needed, (_, fitting) in enumerate(options, 1):
            reachable.update(fitting)
            if len(reachable) < needed:
                return False
        return self._assignments(options, terms, registers, machine)

    def _assignments(
        self,
        options: list[tuple[Code, list[int]]],
        terms: Sequence[Tensor],
        start: Registers,
        machine: Machine,
    ) -> Iterator[Registers]:
        def with_next_item(
            registers: Registers, taken: frozenset[int]
        ) -> Iterator[tuple[Registers, frozenset[int]]]:
            item, fitting = options[len(taken)]
            for position in fitting:
                if position not in taken:
                    for found in machine.attempt(item, terms[position], registers):
                        yield found, taken | {position}

        pending = [iter([(start.copy(), frozenset[int]())])]
        while pending:
            registers, taken = next(pending[-1], (None, frozenset()))
            if registers is None:
                pending.pop()
            elif len(taken) < len(options):
                pending.append(with_next_item(registers, taken))
            elif self.remainder is None:
                yield registers
            else:
                others = tuple(term for position, term in enumerate(terms) if position not in taken)
                if machine.bind(registers, self.remainder, others):
                    yield registers


def _fitting(item: Code, terms: Sequence[Tensor], registers: Registers, machine: Machine) -> list[int]:
    """The positions of the terms that `item` matches by itself."""
    nearest = machine.nearest
    fitting = [
        position
        for position, term in enumerate(terms)
        if machine.may_match(item, machine.subject.forms(term))
        and next(machine.attempt(item, term, registers), None)
    ]
    if fitting:
        machine.nearest = nearest  # an item that has a place is not what stands in the way
    return fitting
