"""`find_densities` and `densityo`: the densities that a log-probability is made of."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf
from kanren import eq, lall
from unification import Var, isvar, reify

from metatf.errors import TermError
from metatf.extend import bodies_of
from metatf.meta import TFlowMetaTensor, mt
from metatf.probability.elements import Graph
from metatf.probability.families import FAMILIES, NORMAL, pattern_of
from metatf.probability.formulas import Formulas
from metatf.probability.models import Model, count_of, dims_of, key_of, size_of
from metatf.probability.multivariate import (
    CATEGORICALS,
    DIAGONAL,
    TRIANGULAR,
    categoricals,
    multivariate_normals,
)
from metatf.probability.sites import Site, source_of
from metatf.probability.states import LogProb, Signature, State
from metatf.probability.vectors import numbered, spread
from metatf.rewriting import find

Bindings = Mapping[Var, object]


@dataclasses.dataclass(frozen=True, eq=False)
class Density:
    """One call of a distribution's `log_prob`. The value and the parameters broadcast against each other."""

    family: str
    """The name of the class in `tfp.distributions`."""
    value: TFlowMetaTensor
    """What it is the density of."""
    parameters: Mapping[str, TFlowMetaTensor]
    """The distribution's parameters, under the names that its class gives them."""
    log_prob: TFlowMetaTensor
    """The log-density of each draw, before any sum over them."""
    argument: int | None
    """The position of the argument that `value` is, perhaps reshaped or transposed; else `None`."""


def find_densities(log_prob: LogProb, *example_args: State) -> list[Density]:
    """The densities that `log_prob` computes, inputs first, and then those in its branches and loops.

    Args:
        log_prob: A Python function or `tf.function` that returns one tensor, or a joint distribution.
        *example_args: A tensor, array, number or `tf.TensorSpec` for each argument, or a structure of them.
            Only shapes and dtypes matter. A joint distribution needs none.

    Raises:
        TargetError: if the examples do not fit the function, or it does not return one float tensor.
    """
    signature = Signature.of(log_prob, example_args)
    model = signature.trace(signature.specs)
    positions = {key_of(argument): position for position, argument in enumerate(model.arguments)}
    found = []
    inner = [
        [t for t in body.outputs if isinstance(t, TFlowMetaTensor)] for body in bodies_of(model.total)[1:]
    ]
    for part in [model, *(Model(tuple(outputs)) for outputs in inner)]:
        graph = Graph(part)
        for site in sites_in(graph):
            position = positions.get(key_of(source_of(graph, site.value)))
            found.append(Density(site.family.name, site.value, site.parameters, site.log_prob, position))
    return found


def sites_in(graph: Graph) -> list[Site]:
    """The densities of a graph, inputs first, but for those that are only a part of another's formula."""
    formulas = Formulas(graph)
    found: dict[int, Site] = {}
    inner: set[int] = set()
    for dtype in (tf.float32, tf.float64):
        views = [tensor for tensor in formulas.tensors if tensor.dtype == dtype]
        for family in FAMILIES if views else ():
            pattern, variables = pattern_of(family, dtype)
            for match in find(views, pattern):
                root = id(match.root.op)
                if match.function is None and formulas.is_whole(match.root) and root not in found:
                    value, *parameters = (formulas.original(match[variable]) for variable in variables)
                    named = dict(zip(family.parameters, parameters, strict=True))
                    found[root] = Site(family, value, named, formulas.original(match.root))
                    inner.update(id(op) for op in match.ops if id(op) != root)
    sites = [site for root, site in found.items() if root not in inner]
    for site, standard in list(multivariate_normals(graph, sites)):
        sites = [site, *(other for other in sites if other is not standard)]
    order = {id(op): place for place, op in enumerate(graph.ops)}
    return sorted([*sites, *categoricals(graph)], key=lambda site: order[id(site.log_prob.op)])


def read_model(model: Model) -> tuple[Graph, list[Site]]:
    """A model's graph and densities, as the transforms want them: a diagonal normal is a sum of normals."""
    graph = Graph(model)
    sites = []
    for site in sites_in(graph):
        if site.family is DIAGONAL:
            parameters = {"loc": site.parameters["loc"], "scale": mt.Abs(site.parameters["scale_diag"])}
            site = Site(NORMAL, site.value, parameters, site.log_prob, is_summed=True)
        sites.append(site)
    graph.include(term for site in sites for term in site.operands.values())
    return graph, sites


def densityo(
    term: TFlowMetaTensor | tf.Tensor | Var,
    family: str | type | Var,
    value: TFlowMetaTensor | tf.Tensor | Var,
    parameters: Mapping[str, TFlowMetaTensor | tf.Tensor | float | Var] | Var,
) -> Callable[[Bindings], Iterator[Bindings]]:
    """A goal: `term` is the log-density of `value` under a family, by name, with a dict of parameters.

    `term` may be summed, as by `Sample` and `Independent`. The transposes that those add are undone, so that
    `value` is the tensor that `log_prob` was given, and the parameters broadcast against it.

    Either `term` is known, or else all the others are, and it becomes their density.
    """

    def goal(state: Bindings) -> Iterator[Bindings]:
        known, name = reify((term, family), state)
        name = name.__name__ if isinstance(name, type) else name
        if isvar(known):
            yield from eq(known, _built(name, reify(value, state), reify(parameters, state)))(state)
        elif (site := _site_at(mt(known))) is not None:
            found = eq(name, site.family.name), eq(value, site.value), eq(parameters, dict(site.parameters))
            yield from lall(*found)(state)

    return goal


def _built(
    name: str | Var, value: TFlowMetaTensor | Var, parameters: Mapping[str, TFlowMetaTensor] | Var
) -> TFlowMetaTensor:
    if isvar(name) or isvar(parameters):
        raise TermError("densityo needs its term to be known, or else its family and parameters.")
    for family in (*FAMILIES, *CATEGORICALS, DIAGONAL, TRIANGULAR):
        if family.name == name and set(family.parameters) == set(parameters):
            return mt(family.log_prob)(value, *(parameters[key] for key in family.parameters))
    raise TermError(f"No family {name!r} with the parameters {', '.join(parameters)} is registered.")


def _site_at(term: TFlowMetaTensor) -> Site | None:
    graph = Graph(Model((term,)))
    sites = {key_of(site.log_prob): site for site in sites_in(graph)}
    term = source_of(graph, term)
    while key_of(term) not in sites and term.op.type == "Sum":
        term = source_of(graph, term.op.flat[0])
    return _in_own_layout(graph, sites[key_of(term)]) if key_of(term) in sites else None


def _in_own_layout(graph: Graph, site: Site) -> Site:
    source = source_of(graph, site.value)
    if site.family.vectors or size_of(source) is None or size_of(source) != size_of(site.log_prob):
        return site
    tensor, origins = site.value, np.arange(count_of(source))
    while key_of(tensor) != key_of(source):
        moves = graph.moves(tensor)
        if moves is None:
            return site
        tensor, origins = moves[0].source, moves[0].origins[origins]
    if dims_of(source) == site.dims and np.all(np.diff(origins) > 0):
        return dataclasses.replace(site, value=source)

    def laid_out(parameter: TFlowMetaTensor) -> TFlowMetaTensor:
        if dims_of(parameter) == ():
            return parameter
        indices = spread(dims_of(parameter), site.dims)[np.argsort(origins)].reshape(dims_of(source))
        for axis in range(indices.ndim):
            if np.all(indices == indices.take([0], axis)):
                indices = indices.take([0], axis)
        if np.array_equal(indices, numbered(indices.shape)):
            return mt.reshape(parameter, np.array(indices.shape, np.int32))
        return mt.GatherV2(mt.reshape(parameter, np.array([-1], np.int32)), indices, np.int32(0))

    return Site(site.family, source, {k: laid_out(p) for k, p in site.parameters.items()}, site.log_prob)
