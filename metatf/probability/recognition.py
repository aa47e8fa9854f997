"""Finds the sample sites of a graph.

Most families have one formula, which is a pattern. Those of the categorical and the multivariate normal
change with their shapes, and are recognised by their parts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf
from kanren import conde, eq, run
from unification import Var

from metatf.extend import Tensor, behind_identities, dims_of, identity_of
from metatf.meta import mt, var
from metatf.patterns import any_of, rest
from metatf.probability.analysis.elements import ModelGraph, inferred
from metatf.probability.analysis.models import Model, static_size
from metatf.probability.analysis.replay import Evaluation, sources_of
from metatf.probability.families import DIAGONAL, FAMILIES, NORMAL, TRIANGULAR, any_pattern, family_named
from metatf.probability.normal_form import NormalForm
from metatf.probability.sites import SampleSite, before_rearranging
from metatf.relations import matcho
from metatf.rewriting import find


def read_model(model: Model) -> tuple[ModelGraph, list[SampleSite]]:
    """A model's graph and densities, as the transforms want them: a diagonal normal is a sum of normals."""

    def as_normals(site: SampleSite) -> SampleSite:
        parameters = {"loc": site.parameters["loc"], "scale": mt.Abs(site.parameters["scale_diag"])}
        return SampleSite(NORMAL, site.value, parameters, site.log_prob, is_summed=True)

    graph = ModelGraph(model)
    return graph, [as_normals(site) if site.family is DIAGONAL else site for site in sites_in(graph)]


def sites_in(graph: ModelGraph) -> list[SampleSite]:
    """The densities of a graph, inputs first, but for those that are only a part of another's formula."""
    normal_form = NormalForm(graph)
    forms, found, inner = list(map(normal_form, graph.tensors)), {}, set[int]()
    for dtype in {tf.float32, tf.float64}.intersection(form.dtype for form in forms):
        any_family, variables = any_pattern(tuple(FAMILIES), dtype)
        for match in find([form for form in forms if form.dtype == dtype], any_family):
            if match.function is None and not normal_form.has_new_axes(match.root):
                family = next(family for family, (root, *_) in variables.items() if root in match)
                log_prob, value, *parameters = (normal_form.original(match[v]) for v in variables[family])
                named = dict(zip(family.parameters, parameters, strict=True))
                found[id(match.root.op)] = SampleSite(family, value, named, log_prob)
                inner.update(id(op) for op in match.ops if op is not match.root.op)
    sites = [site for root, site in found.items() if root not in inner]
    for site, standard in list(_multivariate_normals(graph, sites)):
        sites = [site, *(other for other in sites if other is not standard)]
    order = {id(op): place for place, op in enumerate(graph.ops)}
    return sorted([*sites, *_categoricals(graph)], key=lambda site: order[id(site.log_prob.op)])


def _categoricals(graph: ModelGraph) -> Iterator[SampleSite]:
    """A categorical density is minus a cross-entropy, whose operands TFP broadcasts and flattens."""

    def unreshaped(tensor: Tensor) -> Tensor:
        return tensor.op.flat[0] if tensor.op.type == "Reshape" else tensor

    def unbroadcast(tensor: Tensor) -> Tensor:
        is_times_one = tensor.op.type == "Mul" and graph.number(tensor.op.flat[1]) == 1
        return tensor.op.flat[0] if is_times_one else tensor

    for log_prob in (tensor for tensor in graph.tensors if tensor.op.type == "Neg"):
        loss, dims = unreshaped(log_prob.op.flat[0]), dims_of(log_prob)
        if loss.op.type != "SparseSoftmaxCrossEntropyWithLogits" or loss.value_index:
            continue
        logits, labels = loss.op.flat if dims_of(loss) == dims else map(unreshaped, loss.op.flat)
        if logits.shape.dims is not None and logits.shape.dims[:-1] == dims == dims_of(labels):
            logits = behind_identities(unbroadcast(logits))
            parameters = {"probs": logits.op.flat[0]} if logits.op.type == "Log" else {"logits": logits}
            family = family_named("Categorical", parameters)
            yield SampleSite(family, unbroadcast(labels), parameters, log_prob)


def _multivariate_normals(
    graph: ModelGraph, sites: list[SampleSite]
) -> Iterator[tuple[SampleSite, SampleSite | None]]:
    """Each multivariate normal density, and the standard normal one among `sites` that it is made of.

    Patterns only suggest the operands. A suggestion counts if the result then follows from those operands
    alone, and equals the density at random values of them.
    """
    normals = {id(site.log_prob.op): site for site in sites if site.family is NORMAL}
    standard = {key: s for key, s in normals.items() if [*map(graph.number, s.parameters.values())] == [0, 1]}
    summed, white = var(), var()
    # A transformed distribution sums its base's densities, and takes off a log-determinant.
    transformed = mt.Sum(summed, var(), attrs=var()) - var()
    # A Gaussian process spells its density out, with a custom gradient around the quadratic form.
    form = mt.IdentityN([mt.Sum(mt.square(white), var()), rest()], attrs=var()).outputs[0]
    for match in find(list(graph.model.outputs), any_of(transformed, -0.5 * (form + var()) - var())):
        bases = [standard.get(id(t.op)) for t in match[summed].op.flat] if summed in match else []
        base = next(filter(None, bases), None)
        if match.function is None and (base or white in match):
            site = _multivariate_normal(graph, base.value if base else match[white], match.root)
            if site is not None:
                yield site, base


def _whiteningo(white: Tensor, family: Var, centred: Var, scale: Var) -> Callable:
    """A goal: `white` is `centred` over a `scale` of that family, spelt as TFP's linear operators do."""
    column, tril = mt.ExpandDims(centred, var()), any_of(mt.MatrixBandPart(scale, var(), var()), scale)
    return conde(
        [matcho(mt.MatrixTriangularSolve(tril, column, attrs=var()), white), eq(family, TRIANGULAR)],
        [matcho(column * mt.ExpandDims(mt.RealDiv(var(), scale), var()), white), eq(family, DIAGONAL)],
    )


def _multivariate_normal(graph: ModelGraph, white: Tensor, log_prob: Tensor) -> SampleSite | None:
    """The density `log_prob`, if it is a multivariate normal one whose standardized value is `white`."""
    unknowns = var(), var(), var()
    for family, centred, scale in run(0, unknowns, _whiteningo(before_rearranging(graph, white), *unknowns)):
        if _is_density(graph, log_prob, centred, scale, family is TRIANGULAR):
            zero = mt(np.zeros((), centred.dtype.as_numpy_dtype))
            value, loc = centred.op.flat if centred.op.type == "Sub" else (centred, zero)
            return SampleSite(family, value, {"loc": loc, family.parameters[1]: scale}, log_prob)
    return None


def _is_density(graph: ModelGraph, log_prob: Tensor, centred: Tensor, scale: Tensor, is_tril: bool) -> bool:
    @inferred
    def needs_more(term: Tensor) -> bool:
        is_given = identity_of(term) in (identity_of(centred), identity_of(scale))
        return not is_given and (graph.is_unknown(term.op) or any(map(needs_more, sources_of(term))))

    if None in map(static_size, (centred, scale, log_prob)) or needs_more(log_prob):
        return False
    random, evaluation = np.random.default_rng(0), Evaluation(graph.model, ())
    x, s = random.normal(size=centred.shape.dims), random.uniform(0.5, 1.5, scale.shape.dims)
    s = np.tril(s, -1) / s.shape[-1] + s * np.eye(s.shape[-1]) if is_tril else s
    evaluation.bind(centred, x)
    evaluation.bind(scale, s)
    white = np.linalg.solve(s, x[..., None])[..., 0] if is_tril else x / s
    diagonal = np.diagonal(s, axis1=-2, axis2=-1) if is_tril else s
    expected = np.sum(-0.5 * white**2 - np.log(diagonal * np.sqrt(2 * np.pi)), -1)
    found = evaluation(log_prob)
    return found.shape == expected.shape and np.allclose(found, expected, rtol=1e-6)
