"""Decides which arguments can be non-centred exactly, in what order, and why the others cannot."""

from __future__ import annotations

import dataclasses
import graphlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from metatf.meta.terms.traversal import postorder
from metatf.ops import traits
from metatf.probability.densities import Density, densities_in
from metatf.probability.families import Family
from metatf.probability.formulas import unexpanded
from metatf.probability.layout import Layout, size_of
from metatf.probability.models import Model
from metatf.probability.weights import weights_in


@dataclasses.dataclass(frozen=True)
class Change:
    """An argument to non-centre. `layout` leads from the argument's shape to that of its density."""

    position: int
    family: Family
    density: Density
    layout: Layout


@dataclasses.dataclass(frozen=True)
class Selection:
    levels: list[list[Change]]
    """The changes. The parameters of each depend only on the changes of later levels."""
    skipped: dict[int, str]
    """The reason for each other argument."""
    refused: list[int]
    """Those of the others that are centred, so that the user would expect them to change."""

    @property
    def changed(self) -> list[int]:
        return sorted(change.position for level in self.levels for change in level)


def select(model: Model, wanted: Collection[int]) -> Selection:
    """Sort the arguments of `model` into changes and reasons. Only `wanted` ones may change."""
    sources, weights = _Sources(model), weights_in(model.total)
    found = defaultdict(list)
    for family, density in densities_in([model.total], model.original):
        found[density.argument].append((family, density))
    changes, skipped, refused = {}, {}, []
    for position in range(len(model.original)):
        centred = [(f, d) for f, d in found[position] if f.location_scale and sources.is_centred(d)]
        if position not in wanted:
            skipped[position] = "it was not chosen"
        elif not centred:
            skipped[position] = _why_not_centred([family for family, _ in found[position]])
        elif isinstance(outcome := _change(position, centred, sources, weights), str):
            skipped[position] = outcome
            refused.append(position)
        else:
            changes[position] = outcome
    levels, cyclic = _ordered(changes, sources)
    for position, cycle in cyclic.items():
        path = " -> ".join(model.names[member] for member in cycle)
        skipped[position] = f"its parameters depend on it in turn ({path})"
    return Selection(levels, dict(sorted(skipped.items())), sorted([*refused, *cyclic]))


def _why_not_centred(families: list[Family]) -> str:
    if any(family.location_scale for family in families):
        return "its location and scale depend on no other argument"
    if families:
        return f"{families[0].name} is not a location-scale family"
    return "no known density is taken of the whole argument, outside branches and loops"


def _change(
    position: int, centred: list[tuple[Family, Density]], sources: _Sources, weights: dict[int, float]
) -> Change | str:
    """The change for an argument, or the reason why there is none."""
    if len(centred) > 1:
        return f"it has {len(centred)} densities that depend on arguments, as in a mixture"
    family, density = centred[0]
    dims = density.log_prob.shape.dims
    layout = None if size_of(density.log_prob) is None else Layout.of(density.value, dims)
    if layout is None or any(size_of(tensor) is None for tensor in density.parameters.values()):
        return "the shape of its density is not known until it runs"
    if math.prod(layout.source) != math.prod(dims):
        return f"its shape {list(layout.source)} is broadcast to {list(dims)} by its density's parameters"
    # The Jacobian, `+ log(scale)` for each element, cancels the density's own `- log(scale)` only if the
    # total holds that once.
    weight = weights.get(id(density.log_prob.op), 0.0)
    if math.isnan(weight):
        return "its density is not simply added to the total: it is masked, mixed or scaled by a tensor"
    if not math.isclose(weight, 1.0, rel_tol=1e-12):
        return f"its density is added to the total with weight {weight:g}, not 1"
    if sources.is_random(density):
        return "its location or scale comes from a random or stateful op"
    return Change(position, family, density, layout)


def _ordered(
    changes: dict[int, Change], sources: _Sources
) -> tuple[list[list[Change]], dict[int, list[int]]]:
    """The changes by level, less those on a cycle, for which the Jacobian would not be triangular."""
    needs = {position: sources.needed_by(change.density) for position, change in changes.items()}
    cyclic: dict[int, list[int]] = {}
    while True:
        kept = [position for position in changes if position not in cyclic]
        sorter = graphlib.TopologicalSorter({p: [q for q in kept if needs[p] >> q & 1] for p in kept})
        try:
            sorter.prepare()
            break
        except graphlib.CycleError as error:
            cyclic.update(dict.fromkeys(error.args[1], error.args[1]))
    levels = []
    while ready := sorter.get_ready():
        levels.append([changes[position] for position in sorted(ready)])
        sorter.done(*ready)
    return levels[::-1], cyclic


class _Sources:
    """What each op depends on, as a set of bits: one for each argument, and one for changing state."""

    def __init__(self, model: Model) -> None:
        self._unstable = 1 << len(model.original)
        own = {id(tensor.op): 1 << position for position, tensor in enumerate(model.original)}
        self._values: dict[int, int] = {}
        self._waits: dict[int, int] = {}
        for op in postorder([model.total]):
            values = waits = own.get(id(op), 0)
            if op.op_def.schema.stateful and op.type not in traits.READS and op.type not in traits.INPUTS:
                values |= self._unstable
            for tensor in op.flat:
                values |= self._values[id(tensor.op)]
            for dep in op.deps:
                waits |= self._waits[id(dep)]
            self._values[id(op)], self._waits[id(op)] = values, waits

    def is_centred(self, density: Density) -> bool:
        return bool(_union(self._values, _placement(density)) & ~self._unstable)

    def is_random(self, density: Density) -> bool:
        return bool(_union(self._values, _placement(density)) & self._unstable)

    def needed_by(self, density: Density) -> int:
        """The arguments that the parameters are computed from, or wait for a check on."""
        return _union(self._waits, density.parameters.values())


def _placement(density: Density) -> list[Any]:
    return [tensor for name, tensor in density.parameters.items() if name in ("loc", "scale")]


def _union(bits: dict[int, int], tensors: Iterable[Any]) -> int:
    result = 0
    for tensor in tensors:
        result |= bits[id(unexpanded(tensor).op)]
    return result
