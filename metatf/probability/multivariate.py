"""Recognises the densities whose formulas change with their shapes: categorical and multivariate normal."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from metatf.meta import TFlowMetaOp, TFlowMetaTensor, mt, var
from metatf.meta.terms.traversal import behind_identities
from metatf.probability.elements import Graph
from metatf.probability.families import NORMAL, Family
from metatf.probability.models import size_of
from metatf.probability.replay import Evaluation
from metatf.probability.sites import Site, source_of
from metatf.rewriting import find

CATEGORICALS = tuple(Family("Categorical", (name,), vectors=(name,)) for name in ("probs", "logits"))
DIAGONAL = Family("MultivariateNormalDiag", ("loc", "scale_diag"), vectors=("value", "loc", "scale_diag"))
TRIANGULAR = Family("MultivariateNormalTriL", ("loc", "scale_tril"), vectors=("value", "loc", "scale_tril"))


def categoricals(graph: Graph) -> Iterator[Site]:
    """A categorical density is minus a cross-entropy, of operands that were broadcast by hand."""
    for op in graph.ops:
        loss = _unreshaped(op.flat[0]) if op.type == "Neg" else None
        if loss is None or loss.op.type != "SparseSoftmaxCrossEntropyWithLogits" or loss.value_index:
            continue
        dims = op.outputs[0].shape.dims
        logits, labels = loss.op.flat if loss.shape.dims == dims else map(_unreshaped, loss.op.flat)
        if logits.shape.dims is None or logits.shape.dims[:-1] != dims or labels.shape.dims != dims:
            continue
        logits, labels = (_unbroadcast(graph, tensor) for tensor in (logits, labels))
        logits = behind_identities(logits)
        if logits.op.type == "Log":
            yield Site(CATEGORICALS[0], labels, {"probs": logits.op.flat[0]}, op.outputs[0])
        else:
            yield Site(CATEGORICALS[1], labels, {"logits": logits}, op.outputs[0])


def _unreshaped(tensor: TFlowMetaTensor) -> TFlowMetaTensor:
    """A tensor as it was before the cross-entropy made it a matrix or a vector."""
    return tensor.op.flat[0] if tensor.op.type == "Reshape" else tensor


def _unbroadcast(graph: Graph, tensor: TFlowMetaTensor) -> TFlowMetaTensor:
    return tensor.op.flat[0] if tensor.op.type == "Mul" and graph.number(tensor.op.flat[1]) == 1 else tensor


def multivariate_normals(graph: Graph, sites: list[Site]) -> Iterator[tuple[Site, Site | None]]:
    """Each multivariate normal density, and the standard normal one among `sites` that it is made of.

    The ops only suggest the operands. A suggestion counts if the result then follows from those operands
    alone, and equals the density at random values of them.
    """
    users: dict[int, list[TFlowMetaOp]] = defaultdict(list)
    for op in graph.ops:
        for tensor in op.flat:
            users[id(tensor.op)].append(op)
    for site in sites:
        if site.family is NORMAL and [graph.number(p) for p in site.parameters.values()] == [0, 1]:
            sums = [op for copy in users[id(site.log_prob.op)] for op in users[id(copy)] if op.type == "Sum"]
            results = [op.outputs[0] for total in sums for op in users[id(total)] if op.type == "Sub"]
            yield from (
                (found, site) for result in results for found in _confirmed(graph, site.value, result)
            )
    if any(op.type == "MatrixTriangularSolve" for op in graph.ops):
        # A Gaussian process spells its density out, with a custom gradient around the quadratic form.
        form = var()
        for match in find(list(graph.model.outputs), -0.5 * form - var()):
            path = [match[form]]
            while len(path) < 5 and path[-1].op.flat:
                path.append(path[-1].op.flat[0])
            if match.function is None and [t.op.type for t in path[:4]] == [
                "AddV2",
                "IdentityN",
                "Sum",
                "Square",
            ]:
                yield from ((found, None) for found in _confirmed(graph, path[4], match.root))


def _confirmed(graph: Graph, white: TFlowMetaTensor, log_prob: TFlowMetaTensor) -> list[Site]:
    """The density `log_prob`, if it is a multivariate normal one whose standardized value is `white`."""
    scaled = source_of(graph, white)
    op = scaled.op
    if op.type == "MatrixTriangularSolve" and op.flat[1].op.type == "ExpandDims":
        scale = op.flat[0].op.flat[0] if op.flat[0].op.type == "MatrixBandPart" else op.flat[0]
        options = [(TRIANGULAR, op.flat[1].op.flat[0], scale)]
    elif op.type == "Mul" and all(t.op.type == "ExpandDims" for t in op.flat):
        centred, inverse = (t.op.flat[0] for t in op.flat)
        options = [(DIAGONAL, centred, inverse.op.flat[1])] if inverse.op.type == "RealDiv" else []
    else:
        options = []
    for family, centred, scale in options:
        zero = mt(np.zeros((), centred.dtype.as_numpy_dtype))
        value, loc = centred.op.flat if centred.op.type == "Sub" else (centred, zero)
        site = Site(family, value, dict(zip(family.parameters, (loc, scale), strict=True)), log_prob)
        if _is_its_density(graph, site, centred):
            return [site]
    return []


def _is_its_density(graph: Graph, site: Site, centred: TFlowMetaTensor) -> bool:
    scale = site.parameters[site.family.parameters[1]]
    if None in map(size_of, (centred, scale, site.log_prob)) or not graph.follows_from(
        site.log_prob, [centred, scale]
    ):
        return False
    random, evaluation = np.random.default_rng(0), Evaluation(graph.model)
    x, s = random.normal(size=centred.shape.dims), random.uniform(0.5, 1.5, scale.shape.dims)
    if site.family is TRIANGULAR:
        s = np.tril(s, -1) / s.shape[-1] + s * np.eye(s.shape[-1])
    evaluation.bind(centred, x)
    evaluation.bind(scale, s)
    if site.family is TRIANGULAR:
        x, s = np.linalg.solve(s, x[..., None])[..., 0], np.diagonal(s, axis1=-2, axis2=-1)
    else:
        x = x / s
    expected = np.sum(-0.5 * x**2 - np.log(s) - 0.5 * math.log(2 * math.pi), -1)
    found = evaluation(site.log_prob)
    return found.shape == expected.shape and np.allclose(found, expected, rtol=1e-6)
