"""Decides which elements of a model can be non-centred exactly, in what order, and why the others cannot."""

from __future__ import annotations

import dataclasses
import graphlib
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from metatf.extend import Tensor
from metatf.probability.analysis.affine import AffineAnalysis, NotAffine, SparseMatrix
from metatf.probability.analysis.blocks import Block, Dependence, Focus
from metatf.probability.analysis.elements import LinearMap, ModelGraph, inferred
from metatf.probability.analysis.models import Ineligible, static_shape, static_size
from metatf.probability.analysis.weights import check_added_once
from metatf.probability.families import TRIANGULAR
from metatf.probability.sites import SampleSite
from metatf.probability.vectors import Vector, numbered

_PLACEMENT = ("loc", "scale", "scale_tril")


@dataclasses.dataclass(frozen=True, eq=False)
class CentredBlock:
    """A block to non-centre. Its elements are the values of `site` at the flat indices `rows`."""

    site: SampleSite
    focus: Focus
    rows: np.ndarray

    @property
    def position(self) -> int:
        return self.focus.block.position

    def matrix(self, read: Callable[[Tensor], Vector]) -> SparseMatrix:
        """The slopes of `value - loc`, with a row for each element of the block."""
        site, dims = self.site, self.site.dims_for("value")
        whole = AffineAnalysis(self.focus, read).difference(site.value, site.parameters.get("loc"), dims)
        return SparseMatrix.sum([whole.then(LinearMap(site.value, np.arange(len(self.rows)), self.rows))])


@dataclasses.dataclass(frozen=True)
class NonCenteringPlan:
    """What `noncenter` is to do."""

    changes: list[CentredBlock]
    """The blocks to non-centre. The parameters of each depend only on the blocks before it."""
    skipped: dict[int, str]
    """The reason for each wanted argument that does not change, or that stays centred in part."""
    refused: list[int]
    """The skipped arguments that are centred, so that the user would expect them to change."""

    @property
    def changed(self) -> list[int]:
        return sorted({change.position for change in self.changes})


@dataclasses.dataclass(frozen=True, eq=False)
class _ElementPrior:
    """A site each of whose rows is the density of one element of an argument, which is in `elements`."""

    site: SampleSite
    position: int
    elements: np.ndarray
    is_direct: bool
    """Whether the value is those elements themselves, rather than a function of them."""
    centred: np.ndarray
    """The rows that depend on something besides their element."""


def plan_for(graph: ModelGraph, sites: Sequence[SampleSite], wanted: Collection[int]) -> NonCenteringPlan:
    """The plan for a model, in which only the `wanted` arguments may change."""
    changes, skipped, refused, names = [], {}, [], graph.model.names
    for position in wanted:
        priors = _priors(graph, sites, position)
        centred = [prior for prior in priors if prior.site.family.location_scale and prior.centred.any()]
        skipped[position] = _why_not_centred([prior.site for prior in priors if prior.is_direct])
        for prior in centred:
            try:
                changes.append(_change(graph, prior, centred))
            except Ineligible as reason:
                skipped[position] = str(reason)
                refused += [position] * prior.is_direct
    changes, cycles = _ordered(changes)
    for cycle in cycles:
        path = " -> ".join(names[change.position] for change in cycle)
        skipped |= {change.position: f"its parameters depend on it in turn ({path})" for change in cycle}
        refused += [change.position for change in cycle]
    whole = {change.position for change in changes}.difference(refused)
    skipped = {position: reason for position, reason in skipped.items() if position not in whole}
    return NonCenteringPlan(changes, skipped, sorted(skipped.keys() & refused))


def _why_not_centred(sites: list[SampleSite]) -> str:
    if any(site.family.location_scale for site in sites):
        return "its location and scale depend on no other argument"
    if sites:
        return f"{sites[0].family.name} is not a location-scale family"
    return "no known density is taken of it or of a slice of it, outside branches and loops"


def _priors(graph: ModelGraph, sites: Sequence[SampleSite], position: int) -> list[_ElementPrior]:
    """The priors of an argument's elements. A density of a function of them counts if they have no other."""
    argument = graph.model.arguments[position]
    if not argument.dtype.is_floating:
        return []
    whole, arguments = Block.whole(graph.model, position), {id(each.op) for each in graph.model.arguments}
    own = Dependence(graph, whole)
    others = Dependence(graph, whole.without(whole), lambda op: id(op) in arguments)

    @inferred
    def is_copy(term: Tensor) -> bool:
        """Whether a tensor holds nothing but elements of the argument."""
        if term not in own or not term.op.flat:
            return term in own
        copies = graph.copies(term)
        return copies is not None and all(is_copy(copy.source) for copy in copies if len(copy.targets))

    priors = []
    for site in sites:
        if site.value not in own or static_size(site.value) is None:
            continue
        dims = static_shape(site.value)
        span = own[site.value].flat(dims)
        # In `x[1:] - x[:-1]`, or in a flow, a row depends on earlier elements too. The newest is its own.
        ends = [end for end in (span.last, span.first) if len(np.unique(end)) == len(end)]
        if not ends or not span.reached.all():
            continue
        centred = (span.first != span.last) | others[site.value].flat(dims).reached
        for term in (term for name, term in site.parameters.items() if name in _PLACEMENT):
            reached = (own[term] | others[term]).reached
            fits = site.family is not TRIANGULAR and np.broadcast_shapes(reached.shape, dims) == dims
            centred = centred | (np.broadcast_to(reached, dims).ravel() if fits else reached.any())
        priors.append(_ElementPrior(site, position, ends[0].astype(int), is_copy(site.value), centred))
    direct = np.concatenate([np.arange(0), *(prior.elements for prior in priors if prior.is_direct)])
    return [prior for prior in priors if prior.is_direct or not np.isin(prior.elements, direct).any()]


def _change(graph: ModelGraph, prior: _ElementPrior, centred: list[_ElementPrior]) -> CentredBlock:
    site, position = prior.site, prior.position
    rivals = [other for other in centred if np.isin(other.elements, prior.elements).any()]
    if len(rivals) > 1:
        raise Ineligible(f"it has {len(rivals)} densities that depend on arguments, as in a mixture")
    dims = site.dims_for("value")
    for term in site.parameters.values():
        static_shape(term)  # raises unless it is static
    if math.prod(dims) != len(prior.elements):
        shape = list(graph.model.arguments[position].shape.dims)
        raise Ineligible(f"its shape {shape} is broadcast to {list(dims)} by its density's parameters")
    # The Jacobian, `+ log(scale)` for each element, cancels the density's own `- log(scale)` only if the
    # total holds that once.
    check_added_once(graph, site.log_prob, "its density")
    if graph.is_random(site.operands.values()):
        raise Ineligible("its location or scale comes from a random or stateful op")
    everything = numbered(dims).ravel()
    for rows in [everything] if prior.centred.all() else [everything, everything[prior.centred]]:
        rows = rows[np.argsort(prior.elements[rows])]
        block = dataclasses.replace(Block.whole(graph.model, position), elements=prior.elements[rows])
        change = CentredBlock(site, Focus(graph, block), rows)
        if _is_triangular(change):
            return change
    if prior.is_direct:
        name = graph.model.names[position]
        raise Ineligible(f"its parameters depend on it in turn ({name} -> {name})")
    raise Ineligible("its density is taken of a function of it that is not affine")


def _is_triangular(change: CentredBlock) -> bool:
    """Whether each element is its location, affine in earlier elements, plus a scale that is free of all."""
    site, focus = change.site, change.focus
    allowed = () if site.family is TRIANGULAR else ("loc",)
    if any(term in focus.inside for name, term in site.parameters.items() if name not in allowed):
        return False
    try:
        diagonal, parents = change.matrix(focus.graph.constant_or_nan).split()
    except NotAffine:
        return False
    if len(diagonal.rows) != focus.size:
        return False
    if site.family is TRIANGULAR:
        return not len(parents.rows) and bool(np.all(diagonal.slopes == 1))
    sorter = graphlib.TopologicalSorter[int]()
    for row, column in zip(parents.rows.tolist(), parents.columns.tolist(), strict=True):
        sorter.add(row, column)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return False
    return True


def _ordered(changes: list[CentredBlock]) -> tuple[list[CentredBlock], list[list[CentredBlock]]]:
    """The changes in order, less those on cycles, for which the Jacobian would not be triangular."""

    def needs(change: CentredBlock, other: CentredBlock) -> bool:
        return other is not change and any(t in other.focus.inside for t in change.site.operands.values())

    cycles: list[list[CentredBlock]] = []
    while True:
        sorter = graphlib.TopologicalSorter({c: [o for o in changes if needs(c, o)] for c in changes})
        try:
            return list(sorter.static_order()), cycles
        except graphlib.CycleError as error:
            cycles.append(error.args[1])
            changes = [change for change in changes if change not in error.args[1]]
