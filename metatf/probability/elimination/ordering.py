"""Decides which blocks of a model can be integrated out, in what order, and why the others cannot."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from metatf.probability.analysis.blocks import Block, Dependence, Focus
from metatf.probability.analysis.elements import ModelGraph
from metatf.probability.analysis.models import Ineligible, Model
from metatf.probability.analysis.weights import check_added_once
from metatf.probability.elimination.conjugate_elimination import integrate_conjugate
from metatf.probability.elimination.gaussian_elimination import integrate_gaussian, is_gaussian
from metatf.probability.elimination.integrals import Integral
from metatf.probability.recognition import read_model
from metatf.probability.sites import SampleSite


def eliminate(model: Model, wanted: Collection[int]) -> tuple[list[Integral], dict[int, str]]:
    """The integrals that remove all that they can of some arguments, and why any is left, even in part."""
    integrals: list[Integral] = []
    reasons: dict[Block, str] = {}
    graph, sites = read_model(model)
    blocks = [block for position in wanted for block in _candidates(graph, sites, position)]
    # A lower level has no fewer elements than the one above it, and taking it first keeps the groups apart.
    blocks.sort(key=lambda block: (-len(block.elements), -block.position, -block.elements[0]))
    pending = list(blocks)
    while pending:
        block = pending.pop(0)
        try:
            integrals.append(_integrate(graph, sites, block))
        except Ineligible as reason:
            reasons.setdefault(block, str(reason))  # the first is about the model as the user wrote it
            continue
        blocks = [other for other in blocks if not _overlap(other, block)]
        if pending := list(blocks):
            graph, sites = read_model(marginal_of(model, integrals))
    removed = [integral.block for integral in integrals]
    left = {position: _why_left(Block.whole(model, position), removed, reasons) for position in wanted}
    return integrals, {position: reason for position, reason in left.items() if reason is not None}


def eliminate_blocks(model: Model, blocks: Sequence[Block]) -> list[Integral]:
    """The integrals over some blocks, one after another."""
    integrals: list[Integral] = []
    for block in blocks:
        integrals.append(_integrate(*read_model(marginal_of(model, integrals)), block))
    return integrals


def marginal_of(model: Model, integrals: Sequence[Integral]) -> Model:
    """The log-probability that is left of a model after some integrals."""
    last = integrals[-1].model if integrals else model
    return last.giving([last.total])


def levels_above(integrals: Sequence[Integral], indices: Collection[int]) -> set[int]:
    """The later integrals on whose blocks the conditional distributions of those at `indices` depend."""
    above: set[int] = set()
    for index, integral in enumerate(integrals):
        if index in indices or index in above:
            graph, parameters = ModelGraph(integral.model), integral.model.outputs[1:]
            for later in range(index + 1, len(integrals)):
                if any(map(Dependence(graph, integrals[later].block).__contains__, parameters)):
                    above.add(later)
    return above


def _integrate(graph: ModelGraph, sites: Sequence[SampleSite], block: Block) -> Integral:
    """The checked integral over one block, by the method that fits its densities. Raises `Ineligible`."""
    focus = Focus(graph, block)
    sites = [site for site in sites if any(term in focus.inside for term in site.operands.values())]
    if not any(site.value in focus.inside for site in sites):
        raise Ineligible("no known density is taken of it, outside branches and loops")
    for site in sites:
        subject = f"its {site.family.name} prior" if site.value in focus.inside else site.label(graph)
        check_added_once(graph, site.log_prob, subject)
    if graph.is_random([graph.model.total]):
        raise Ineligible("the model holds a random or stateful op")
    method = integrate_gaussian if all(is_gaussian(site, focus) for site in sites) else integrate_conjugate
    integral = method(focus, sites)
    if len(sites) == 1:
        raise Ineligible("no other density depends on it")
    integral.check(graph.model)
    return integral


def _candidates(graph: ModelGraph, sites: Sequence[SampleSite], position: int) -> list[Block]:
    """A whole argument, and each slice of its last axis that has a density of its own."""
    whole = Block.whole(graph.model, position)
    if not graph.model.arguments[position].dtype.is_floating or not len(whole.elements):
        return []
    dependence, slices = Dependence(graph, whole), set()
    for span in (dependence[site.value] for site in sites):
        if span.reached.all():
            ends = np.stack(np.broadcast_arrays(span.first, span.last)).reshape(2, -1).astype(int)
            pairs = np.unique(ends % whole.width, axis=1).T
            slices.add(frozenset(column for first, last in pairs for column in range(first, last + 1)))
    return [whole, *(whole.in_columns(np.array([*each])) for each in slices if 0 < len(each) < whole.width)]


def _why_left(whole: Block, removed: Sequence[Block], reasons: dict[Block, str]) -> str | None:
    """Why some elements of an argument were not integrated out; `None` if all were."""
    gone = [block for block in removed if block.position == whole.position]
    if gone and sum(len(block.elements) for block in gone) == len(whole.elements):
        return None
    refused = [block for block in reasons if block.position == whole.position]
    if not refused:
        return "it is not a float with elements"
    # The reason for a slice is more specific than that for the whole.
    slices = [b for b in refused if len(b.columns) < b.width and not any(_overlap(b, g) for g in gone)]
    if slices:
        return f"{_label(slices[-1])}: {reasons[slices[-1]]}"
    return (f"all but {' and '.join(map(_label, gone))}: " if gone else "") + reasons[refused[0]]


def _overlap(a: Block, b: Block) -> bool:
    return a.position == b.position and bool(np.intersect1d(a.elements, b.elements).size)


def _label(block: Block) -> str:
    first, last = block.columns[[0, -1]]
    return f"element {first}" if first == last else f"elements {first} to {last}"
