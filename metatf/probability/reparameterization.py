"""Carries out a selection: the graphs of the new log-probability and of the maps between the two states."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from metatf.graph import substitute
from metatf.meta import mt
from metatf.meta.terms.traversal import postorder
from metatf.probability.batching import Chains, Part
from metatf.probability.families import takes_a_negative_scale
from metatf.probability.formulas import unexpanded
from metatf.probability.layout import reshaped, source_of, static_value
from metatf.probability.models import Model
from metatf.probability.selection import Change, Selection

_STANDARD = {"loc": 0, "scale": 1}


@dataclasses.dataclass(frozen=True)
class Reparameterization:
    """The three functions of a state, at the shapes that `chains` gives."""

    chains: Chains
    log_prob: Part
    to_original: Part
    from_original: Part


def reparameterize(model: Model, selection: Selection, chains: Chains) -> Reparameterization:
    count = len(model.original)
    forward = model.function
    # A replacement is not itself substituted into, so an argument goes before those that it depends on.
    for level in selection.levels:
        pairs = (pair for change in level for pair in _noncentred(model, change, _reader(forward)))
        forward = substitute(forward, dict(pairs))
    pairs = (_standardised(model, c, _reader(model.function)) for level in selection.levels for c in level)
    backward = substitute(model.function, dict(pairs))
    return Reparameterization(
        chains,
        Part(forward, slice(1)),
        Part(_without_total(forward), slice(1, 1 + count)),
        Part(_without_total(backward), slice(1 + count, None)),
    )


def _reader(function: Any) -> Callable[[Any], Any]:
    """Gives for a term of the model the same tensor in `function`, an edited copy of it."""

    def read(tensor: Any) -> Any:
        own = mt(function.graph.get_tensor_by_name(unexpanded(tensor).name))
        return reshaped(own, tensor.shape.dims)

    return read


def _noncentred(model: Model, change: Change, read: Callable[[Any], Any]) -> list[tuple[Any, Any]]:
    """Replacements for an argument `x` and its density `f((x - loc) / scale) - log|scale|`.

    With `x = loc + scale * z`, the density and the log-Jacobian, `log|scale|`, add up to `f(z)`.
    """
    family, density = change.family, change.density
    given = {name: read(tensor) for name, tensor in density.parameters.items()}
    z = change.layout.forward(read(model.standard[change.position]))
    x = given["loc"] + given["scale"] * z if "loc" in given else given["scale"] * z
    dtype = z.dtype.as_numpy_dtype
    standard = [np.array(_STANDARD[n], dtype) if n in _STANDARD else given[n] for n in family.parameters]
    log_prob = mt(family.log_prob)(z, *standard)
    if not (takes_a_negative_scale(family) or _is_positive(unexpanded(density.parameters["scale"]))):
        # `log(scale)` was NaN there, which may be all that kept a sampler from negative scales.
        log_prob = log_prob + mt.selectv2(given["scale"] > 0, np.array(0, dtype), np.array(np.nan, dtype))
    return [
        (model.original[change.position].name, change.layout.backward(x)),
        (density.log_prob.name, log_prob),
    ]


def _standardised(model: Model, change: Change, read: Callable[[Any], Any]) -> tuple[str, Any]:
    given = {name: read(tensor) for name, tensor in change.density.parameters.items()}
    x = change.layout.forward(read(model.original[change.position]))
    z = (x - given["loc"] if "loc" in given else x) / given["scale"]
    return model.standard[change.position].name, change.layout.backward(z)


def _is_positive(scale: Any) -> bool:
    """Whether a tensor is above zero whatever the arguments are, but for underflow."""
    positive: set[int] = set()
    for op in postorder([scale]):
        if op.type == "Const":
            holds = op.outputs[0].dtype.is_floating and np.all(static_value(op.outputs[0]) > 0)  # type: ignore[operator]
        elif op.type in ("Add", "AddV2", "Mul", "RealDiv", "Rsqrt", "Sqrt"):
            holds = all(id(source_of(tensor).op) in positive for tensor in op.flat)
        else:
            holds = op.type in ("Exp", "Sigmoid", "Softplus")
        if holds:
            positive.add(id(op))
    return id(source_of(scale).op) in positive


def _without_total(function: Any) -> Any:
    """`function` with a constant for its total, so that mapping a state does not compute the likelihood."""
    total = function.outputs[0]
    return substitute(function, {total.name: np.zeros((), total.dtype.as_numpy_dtype)})
