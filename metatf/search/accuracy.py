"""Keeps out of an e-graph each form that could be less accurate than the one written, on any input.

The oldest member of a class is its reference: the form as written, or the first that a law made. A new form
joins only if its bound on rounding errors is within the reference's. So any choice of members is as accurate
as the original, and a form that is refused costs no other.

The tensors that both forms use count as inputs, since their errors reach both results alike. But in
`s * a - s * b`, the error of `s` cancels only while both terms use the very same `s`. There `s` is pinned:
the classes of those terms take it as exact, so no later law can take it apart in one of them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

from metatf.meta.terms import Identity, Tensor, identity_of
from metatf.rewriting import Rule
from metatf.rewriting.egraph import Classes
from metatf.rules.definitions import laws_in
from metatf.rules.laws import factoring, regrouping
from metatf.rules.laws.distances import distances
from metatf.rules.lists import DIRECTIONS
from metatf.search.arithmetic import Quantity, quantity_of
from metatf.search.error_bounds import AtLeast, AtMost, Unbounded, error_source, excess
from metatf.search.ranges import behind_layout, needed_scalings

Pins = list[tuple[Tensor, Tensor]]
"""Pairs `(outer, inner)`: every form of `outer` must use `inner` as it is."""

_JUDGED = DIRECTIONS.difference(distances.rules)
"""The rules whose forms are checked. A user's laws apply as stated, and `distances` is accurate by design."""
_REGROUPING = frozenset(rule for law in laws_in(regrouping, factoring) for rule in law.rules)
"""The laws that can move a scale from one side of a product to the other."""
_MOST_QUANTITIES = 96
"""How many quantities of a form are read. Those further down count as inputs."""
_LOSES_DIGITS = "the replacement could lose digits that the form as written keeps"


class Accuracy:
    """Accepts or refuses each new form of one e-graph. `pins` carry over from an earlier e-graph."""

    def __init__(self, classes: Classes, pins: Pins | None = None) -> None:
        self.classes = classes
        self._quantities: dict[int, Quantity] = {}
        self._unread = 0
        self._pinned: dict[int, set[int]] = {}
        for outer, inner in pins or ():
            holder, pinned = classes.number_of(outer), classes.number_of(inner)
            if holder is not None and pinned is not None:
                self._pinned.setdefault(holder, set()).add(pinned)

    def __call__(self, rule: Rule, root: int, new: Tensor) -> str | None:
        """The reason to refuse `new` as a form of the node `root`; or `None`, after adding its nodes."""
        if rule not in _JUDGED:
            return None
        if rule in _REGROUPING and new.shape.rank is None:
            return "without a rank, no bound on the replacement's error is known"
        self._read_nodes()
        written, found = self._of_node(root), self._of_term(new)
        if found is written:
            return None
        # A merge gives each class the other's members, so it is checked in both directions.
        is_merge = found.node is not None
        if rule in _REGROUPING and (
            self._drops_a_scaling(written, found) or (is_merge and self._drops_a_scaling(found, written))
        ):
            return "the replacement could overflow or underflow where the form as written does not"
        if rule in _REGROUPING and self._drops_a_correction(written, found):
            return _LOSES_DIGITS
        pinned = self._pins_needed(written, found)
        if pinned is None or (is_merge and self._pins_needed(found, written) is None):
            return _LOSES_DIGITS
        first = len(self.classes.nodes)
        number = self.classes.add(new)
        if pinned:
            self._pinned |= dict.fromkeys(range(first, len(self.classes.nodes)), pinned)
        if written.kind == "leaf" and found.kind != "leaf" and written not in self._below(found):
            # A law has spelt the op out, as `square(a - b)` or `tile(f(a))`, and later laws will see that.
            self._read_nodes()
            self._quantities[self._oldest(root)] = self._of_node(number)
        return None

    def pins(self, terms: Mapping[int, Tensor]) -> Pins:
        """The pins between the terms that were extracted for some classes."""
        find = self.classes.find
        return [
            (terms[find(holder)], terms[find(node)])
            for holder, nodes in self._pinned.items()
            for node in nodes
            if find(holder) in terms and find(node) in terms
        ]

    def _drops_a_scaling(self, old: Quantity, new: Quantity) -> bool:
        """Whether `new` lacks a scaling that keeps `old` in range."""
        needed = set(needed_scalings(self._below(old), self._same))
        return bool(needed) and not needed <= self._below(new)

    def _drops_a_correction(self, old: Quantity, new: Quantity) -> bool:
        """Whether `old` measures a rounding error, as `mean(x - mean(x))` does, and `new` does not.

        A second pass of centring or of Gram-Schmidt takes that error off. It needs the residual as written.
        """
        before, after = self._below(old), self._below(new)
        if _is_zero(new):
            return not any(map(_is_zero, before)) and any(it.is_summed for it in before)
        kept = {self._factors(it) for it in after if it.kind == "contraction"}
        totals = [
            (it, self._below(it)) for it in before if it.kind == "contraction" and self._factors(it) in kept
        ]
        for residual in before - {old} if totals else ():
            terms = list(map(self._same, residual.operands)) if residual.kind == "sum" else []
            for own, other in itertools.permutations(terms, 2) if residual.can_cancel else ():
                if any(own in below and own is not it and it in self._below(other) for it, below in totals):
                    uses = [own in self._below(form, apart_from=residual) for form in (old, new)]
                    if residual not in after or uses == [False, True]:
                        return True
        return False

    def _factors(self, product: Quantity) -> frozenset[Quantity]:
        """The factors of a product, without the layout ops in which two spellings of it may differ."""
        return frozenset(behind_layout(self._same(it), self._same) for it in product.operands)

    def _pins_needed(self, old: Quantity, new: Quantity) -> set[int] | None:
        """The nodes to pin in `new`, for it to be as accurate as `old`; `None` if it is not."""
        before, after = self._below(old), self._below(new)
        constants = {it.scale for it in before if it.is_constant}
        shared = {it for it in after if it in before or (it.is_constant and it.scale in constants)}
        # Transposes and elementwise products are always read, since the laws move them freely.
        inputs = {it for it in shared if it.kind != "product"}
        exact = self._pinned_in(before)
        given = inputs | exact
        try:
            has = AtLeast(self._same, lambda it: it in given or it not in before, exact)(old).error
            adds = AtMost(self._same, lambda it: it in inputs or it not in after, shared)(new).error
        except Unbounded:
            return None
        causes = {error_source(variables) for variables in excess(adds, has)}
        if None in causes or (old.sign and old.sign != new.sign):
            return None
        pinned = {it for it in inputs if it.serial in causes}
        for other in after - shared:
            # An older class may have members that already take the pinned quantity apart.
            if other.node is not None and any(
                it.is_rounded for it in (pinned & self._below(other)) - self._pinned_in([other])
            ):
                return None
        return {it.node for it in pinned if it.node is not None}

    def _below(self, top: Quantity, apart_from: Quantity | None = None) -> set[Quantity]:
        """A quantity and those that it is computed from, nearest first, up to `_MOST_QUANTITIES`."""
        found, seen = [top], {top}
        for quantity in found:
            for operand in map(self._same, quantity.operands if quantity.kind != "reciprocal" else ()):
                if operand not in seen and operand is not apart_from and len(found) < _MOST_QUANTITIES:
                    seen.add(operand)
                    found.append(operand)
        return seen

    def _pinned_in(self, quantities: Iterable[Quantity]) -> set[Quantity]:
        nodes = (node for it in quantities if it.node is not None for node in self._pinned.get(it.node, ()))
        return set(map(self._of_node, nodes))

    def _same(self, quantity: Quantity) -> Quantity:
        return quantity if quantity.node is None else self._of_node(quantity.node)

    def _of_node(self, number: int) -> Quantity:
        """The reference of a node's class."""
        return self._quantities[self._oldest(number)]

    def _oldest(self, number: int) -> int:
        return self.classes.members[self.classes.find(number)][0]

    def _read_nodes(self) -> None:
        classes = self.classes
        for number in range(self._unread, len(classes.nodes)):
            if number == self._oldest(number):
                self._quantities[number] = self._quantity(classes.nodes[number].term, {})
                self._quantities[number].node = number
                if number < classes.given:
                    self._pin_what_is_centred(self._quantities[number])
        self._unread = len(classes.nodes)

    def _pin_what_is_centred(self, residual: Quantity) -> None:
        """Pin a rounded sum `p` in the mean of `p - mean(p)`.

        The subtraction also removes the mean of the rounding errors of `p`, which a later sum may rely on.
        """
        terms = residual.operands if residual.kind == "sum" and residual.can_cancel else ()
        for own, other in itertools.permutations(map(self._same, terms), 2):
            if not own.is_summed or own.node is None:
                continue
            for total in self._below(other):
                if total.is_summed and total.node is not None and own in map(self._same, total.operands):
                    self._pinned[total.node] = self._pinned.get(total.node, set()) | {own.node}

    def _of_term(self, term: Tensor) -> Quantity:
        """The quantity of a term, whose parts may or may not have nodes."""
        read: dict[Identity, Quantity] = {}
        for part, number in self.classes.parts_of(term):
            read[identity_of(part)] = self._quantity(part, read) if number is None else self._of_node(number)
        return read[identity_of(term)]

    def _quantity(self, term: Tensor, read: Mapping[Identity, Quantity]) -> Quantity:
        def of_operand(operand: Tensor) -> Quantity:
            number = self.classes.number_of(operand)
            if number is None:
                return read.get(identity_of(operand)) or Quantity("leaf")
            return self._of_node(number)

        return quantity_of(term, of_operand)


def _is_zero(quantity: Quantity) -> bool:
    return quantity.is_constant and not quantity.scale
