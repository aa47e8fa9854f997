"""Laws whose two sides are found by functions, because no one pattern spells all their cases."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from metatf.extend import Tensor, sizes_of
from metatf.meta import var
from metatf.rewriting import Match, Rule
from metatf.rewriting.law import Law
from metatf.rules.laws.building import Unbuildable, is_broadcast, sizes

Example = tuple[Callable[..., tf.Tensor] | tf.TensorSpec, ...]


class Direction(NamedTuple):
    """One direction of a law.

    Attributes:
        forms: Gives the other forms of a match's root.
        types: The types of op that the root may have.
        operand_types: The types of op that it looks into, among the root's operands.
        examples: Functions that it rewrites, each with the specs of its arguments, for `check_rule`.
    """

    forms: Callable[[Match], Iterable[Tensor]]
    types: Collection[str]
    operand_types: Collection[str]
    examples: Sequence[Example]


class _DirectedRule(Rule):
    """A rule that reads its root itself, and may offer several replacements."""

    def __init__(self, direction: Direction, name: str) -> None:
        super().__init__(var(), direction.forms, name=name, same_gradient=True, examples=direction.examples)
        self.compiled.types = frozenset(direction.types)
        self.looks_into = frozenset(direction.operand_types)
        self._forms = direction.forms

    def replacements(self, match: Match) -> Iterator[tuple[Tensor]]:
        with contextlib.suppress(Unbuildable):
            for form in self._forms(match):
                if _broadcasts_alike(match.root, form):
                    yield (form,)


def _broadcasts_alike(old: Tensor, new: Tensor) -> bool:
    """Whether a form has kept each operand whose open size may decide the size of an axis."""
    return all(
        sizes(new)[axis] == size for axis, size in enumerate(sizes_of(old) or ()) if is_broadcast(size)
    )


def law(name: str, forwards: Direction, backwards: Direction | None = None) -> Law:
    """A law of two directions. With one, it leads to a normal form, in which any two of its sides meet."""
    rule = _DirectedRule(forwards, name)
    return Law.from_rules(rule, rule if backwards is None else _DirectedRule(backwards, name))


def example(function: Callable[..., tf.Tensor], *shapes: Sequence[int | None]) -> Example:
    """A function, with the specs of float32 arguments of these shapes."""
    return (function, *map(tf.TensorSpec, shapes))
