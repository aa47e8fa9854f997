"""`prove`: a derivation of one term from another, one use of one law at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import NamedTuple, cast

from metatf.errors import TargetError, printable
from metatf.graph.program import Body
from metatf.meta.convert import as_tensor
from metatf.meta.facts import Size
from metatf.meta.logic import StandIns
from metatf.meta.terms import InfixPrinter, Tensor, TensorLike, TensorTerm, postorder
from metatf.rewriting import Decline, Rule
from metatf.rewriting.egraph import Classes, Explanation, Saturation, Stop, Writer, rewritable
from metatf.rewriting.law import Law, Rules, directions
from metatf.rules import LAWS
from metatf.rules.laws.building import sizes
from metatf.rules.laws.reading import ARITHMETIC, read_once
from metatf.search.serialized import check_budget

_MOST_NODES = 100_000
_WHY_NOT = {
    "saturated": "the rules give no further form",
    "budget": "the time ran out",
    "max_nodes": f"the search grew to {_MOST_NODES:,} nodes",
}


class ProofStep(NamedTuple):
    """One use of a law or a rule, in either direction, at one place. The terms are whole."""

    rule: Law | Rule
    before: TensorTerm
    after: TensorTerm


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Proof:
    """What `prove` found. It is true if the terms are equal, and prints as a derivation.

    Attributes:
        steps: Each `(rule, before, after)`, from the first term to the second.
        stopped: Why the search stopped: `"proved"`, `"saturated"`, `"budget"` or `"max_nodes"`.
    """

    steps: list[ProofStep]
    stopped: Stop
    _text: str

    def __bool__(self) -> bool:
        return self.stopped == "proved"

    def __repr__(self) -> str:
        return printable(self._text, "\n")


def _tied_sizes(term: Tensor) -> set[frozenset[Size]]:
    """The groups of open sizes that a term's products require to be equal, as `einsum("i,i->", a, b)` does.

    `sum(a * b)` ties none, since it broadcasts. So the two terms are not equal at every size.
    """
    groups: dict[Size, frozenset[Size]] = {}
    for op in postorder([term]):
        with contextlib.suppress(Decline):
            for pair in _sizes_that_meet(op.outputs[0]) if op.type in ARITHMETIC else ():
                group = frozenset(size for it in pair for size in groups.get(it, [it]))
                groups |= dict.fromkeys(group, group)
    return set(groups.values())


def _sizes_that_meet(result: Tensor) -> Iterator[tuple[Size, Size]]:
    """The pairs of distinct sizes that share a label in one product."""
    product = read_once(result)
    if product is not None:
        for tensor, axes in product.factors:
            for size, axis in zip(sizes(tensor), axes, strict=True):
                if size != product.size(axis) and product.broadcast_labels().isdisjoint(axis):
                    yield size, product.size(axis)


def prove(a: TensorLike, b: TensorLike, rules: Rules | None = None, *, budget: float = 10.0) -> Proof:
    """Search for a chain of rules that makes two tensors or terms equal.

    Args:
        a: A tensor or a term. A logic variable in it stands for any tensor, of which no guard knows anything.
        b: Another, over the same inputs.
        rules: Laws, rules and relations; by default `LAWS`.
        budget: The most seconds to search for.

    Returns:
        A `Proof`. A false one means that none was found, not that the terms differ.
    """
    check_budget(budget)
    deadline = time.monotonic() + budget
    owners = directions(LAWS if rules is None else rules)
    written, stand_ins = [as_tensor(a), as_tensor(b)], StandIns()
    terms = cast(tuple[Tensor, ...], stand_ins.hide(written))
    body = Body(terms, named=False)
    if len({op.obj.graph for op in body.ops if op.obj is not None and op.type != "Const"}) > 1:
        raise TargetError(
            "The two tensors are in different graphs, so they share no input. Build both in one."
        )
    classes = Classes(body, rewritable(body), terms)
    start, end = classes.roots
    stopped = Saturation(classes, list(owners)).run(deadline, _MOST_NODES, (start, end))
    why_not = _WHY_NOT.get(stopped)
    if why_not is None and _tied_sizes(terms[0]) != _tied_sizes(terms[1]):
        stopped, why_not = "saturated", "one side needs open sizes to be equal that the other lets differ"
    if why_not is not None:
        left, right = InfixPrinter(terms).lines()
        return Proof([], stopped, f"not proved, as {why_not}:\n  {left}\n? {right}")
    derivation, writer = Explanation(classes).derivation(start, end), Writer(classes)
    chain = [terms[0], *(writer.spelt(number) for _, _, number in derivation[:-1]), terms[1]]
    shown = [written[0], *stand_ins.restore(chain[1:-1]), written[1]]
    first, *texts = InfixPrinter(chain).lines()
    steps, lines, width = [], [f"  {first}"], min(max(map(len, texts)), 80)
    for position, (rule, is_reversed, _) in enumerate(derivation):
        owner = owners.get(rule, rule)
        steps.append(ProofStep(owner, shown[position], shown[position + 1]))
        is_backwards = is_reversed != (isinstance(owner, Law) and rule is not owner.forwards)
        has_directions = not isinstance(owner, Law) or owner.forwards is not owner.backwards
        note = ", backwards" if is_backwards and has_directions else ""
        lines.append(f"= {texts[position]:{width}}   by {owner.name}{note}")
    return Proof(steps, stopped, "\n".join(lines if steps else [f"  {first}", f"= {texts[0]}   as written"]))
