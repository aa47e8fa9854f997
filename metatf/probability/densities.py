"""`find_densities` and `densityo`: the densities that a log-probability is made of."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf
from kanren import eq, lall
from unification import Var, isvar, reify

from metatf.errors import TermError
from metatf.extend import Tensor, bodies_of, identity_of
from metatf.meta import mt
from metatf.probability.analysis.elements import ModelGraph
from metatf.probability.analysis.models import Model, static_shape, static_size
from metatf.probability.arguments import LogProb, ModelArguments, State
from metatf.probability.families import family_named
from metatf.probability.recognition import sites_in
from metatf.probability.sites import SampleSite, before_rearranging
from metatf.probability.vectors import numbered, spread

Bindings = Mapping[Var, object]


@dataclasses.dataclass(frozen=True, eq=False)
class Density:
    """One call of a distribution's `log_prob`. The value and the parameters broadcast against each other."""

    family: str
    """The name of the class in `tfp.distributions`."""
    value: Tensor
    """What it is the density of."""
    parameters: Mapping[str, Tensor]
    """The distribution's parameters, under the names that its class gives them."""
    log_prob: Tensor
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
    arguments = ModelArguments(log_prob, example_args)
    model = arguments.trace(arguments.specs)
    positions = {identity_of(argument): position for position, argument in enumerate(model.arguments)}
    inner = [tuple(t for t in body.outputs if isinstance(t, Tensor)) for body in bodies_of(model.total)[1:]]
    found = []
    for graph in map(ModelGraph, [model, *map(Model, inner)]):
        for site in sites_in(graph):
            position = positions.get(identity_of(before_rearranging(graph, site.value)))
            found.append(Density(site.family.name, site.value, site.parameters, site.log_prob, position))
    return found


def densityo(
    term: Tensor | tf.Tensor | Var,
    family: str | type | Var,
    value: Tensor | tf.Tensor | Var,
    parameters: Mapping[str, Tensor | tf.Tensor | float | Var] | Var,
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
            operand, given = reify((value, parameters), state)
            if isvar(name) or isvar(given):
                raise TermError("densityo needs its term to be known, or else its family and parameters.")
            kind = family_named(name, given)
            yield from eq(known, mt(kind.log_prob)(operand, *map(given.get, kind.parameters)))(state)
        elif (site := _site_at(mt(known))) is not None:
            found = eq(name, site.family.name), eq(value, site.value), eq(parameters, dict(site.parameters))
            yield from lall(*found)(state)

    return goal


def _site_at(term: Tensor) -> SampleSite | None:
    """The density that `term` is, or is a sum of."""
    graph = ModelGraph(Model((term,)))
    sites = {identity_of(site.log_prob): site for site in sites_in(graph)}
    term = before_rearranging(graph, term)
    while identity_of(term) not in sites and term.op.type == "Sum":
        term = before_rearranging(graph, term.op.flat[0])
    return _in_own_layout(graph, sites[identity_of(term)]) if identity_of(term) in sites else None


def _in_own_layout(graph: ModelGraph, site: SampleSite) -> SampleSite:
    """The site with the reshapes and transposes of its value undone, and its parameters laid out to match."""
    source = before_rearranging(graph, site.value)
    size = static_size(source)
    if site.family.vectors or size is None or size != static_size(site.log_prob):
        return site
    tensor, dims, origins = site.value, static_shape(source), np.arange(size)
    while identity_of(tensor) != identity_of(source):
        if (copies := graph.copies(tensor)) is None:
            return site
        tensor, origins = copies[0].source, copies[0].origins[origins]
    if dims == site.dims and np.all(np.diff(origins) > 0):
        return dataclasses.replace(site, value=source)

    def laid_out(parameter: Tensor) -> Tensor:
        if static_shape(parameter) == ():
            return parameter
        indices = spread(static_shape(parameter), site.dims)[np.argsort(origins)].reshape(dims)
        for axis in range(indices.ndim):
            if np.all(indices == indices.take([0], axis)):
                indices = indices.take([0], axis)
        if np.array_equal(indices, numbered(indices.shape)):
            return mt.reshape(parameter, np.array(indices.shape, np.int32))
        return mt.GatherV2(mt.reshape(parameter, np.array([-1], np.int32)), indices, np.int32(0))

    parameters = {name: laid_out(parameter) for name, parameter in site.parameters.items()}
    return SampleSite(site.family, source, parameters, site.log_prob)
