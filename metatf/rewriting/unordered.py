"""The instructions for sums, products and lists whose terms match in any order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import tensorflow as tf

from metatf.meta.terms import Op, Tensor, op_of
from metatf.rewriting.forms import Chain
from metatf.rewriting.machine import Code, Machine, Outcome, Registers


def flatten(
    at: int, chain: Chain, terms: int, joints: int, registers: Registers, machine: Machine
) -> Iterator[Registers]:
    """Puts the terms of a sum or product in the register `terms`, and the ops that join them in `joints`."""
    for root in machine.forms(registers, at):
        if type(root) is not Tensor or root.op.type not in chain.types or root.dtype == tf.string:
            machine.miss(registers, root, "op", " or ".join(sorted(chain.types)), op_of(root).type)
            continue
        for found in _flattenings(root.op, chain, machine):
            copy = registers.copy()
            copy[at], copy[terms], copy[joints] = root, *found
            yield copy


def _flattenings(root: Op, chain: Chain, machine: Machine) -> Iterator[tuple[list[Tensor], list[Op]]]:
    """Each way to read a sum as its terms and its ops. A graph has one; in an e-graph each form gives one.

    It stops once there are more terms than the pattern allows. A partial sum that occurs twice is opened only
    once, since 1,000 levels of `x + x` have 2**1000 terms.
    """
    most = None if chain.is_open else len(chain.terms)
    states: list[tuple[list[Tensor], list[Tensor], dict[int, Op]]]
    states = [([], list(reversed(root.flat)), {id(root): root})]
    while states:
        terms, pending, joints = states.pop()
        while pending and (most is None or len(terms) + len(pending) <= most):
            part = pending.pop()
            forms = machine.subject.forms(part)
            sums = [form.op for form in forms if form.op.type in chain.types and id(form.op) not in joints]
            op = sums.pop(0) if sums and len(sums) == len(forms) else None
            states += [
                (terms.copy(), [*pending, *reversed(other.flat)], joints | {id(other): other})
                for other in sums
            ]
            if op is None:
                terms.append(part)
            else:
                joints[id(op)] = op
                pending += reversed(op.flat)
        yield terms + pending, list(joints.values())


def match_in_any_order(
    at: int, source: int, items: tuple[Code, ...], rest: int | None, registers: Registers, machine: Machine
) -> Outcome:
    """Gives each item its own term from the register `source`. The variable in `rest` takes the others."""
    terms, count = registers[source], len(items)
    if len(terms) < count or (rest is None and len(terms) > count):
        found = len(terms) if len(terms) < count else "more"
        return machine.miss(registers, registers[at], "number of terms", count, found)
    # The item that fits the fewest terms chooses first.
    options = [(item, _fitting(item, terms, registers, machine)) for item in items]
    options.sort(key=lambda option: len(option[1]))
    available: set[int] = set()
    for needed, (_, fitting) in enumerate(options, 1):
        available.update(fitting)
        if len(available) < needed:
            return False

    # From here on, the register `source` holds the positions of the terms that are taken.
    def take(item: Code, fitting: list[int], registers: Registers, machine: Machine) -> Iterator[Registers]:
        for position in fitting:
            if position not in registers[source]:
                for found in machine.attempt(item, terms[position], registers):
                    found[source] = registers[source] | {position}
                    yield found

    def take_rest(registers: Registers, machine: Machine) -> bool:
        others = (term for position, term in enumerate(terms) if position not in registers[source])
        return rest is None or machine.bind(registers, rest, tuple(others))

    start = registers.copy()
    start[source] = set()
    return machine.run([*(partial(take, *option) for option in options), take_rest], start)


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
        machine.nearest = nearest  # an item that matches some term is not the reason for a miss
    return fitting
