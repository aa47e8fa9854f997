"""`find_densities`: the densities that a log-probability is made of."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from metatf.graph.targets.kinds import adapter_for
from metatf.meta import TFlowMetaTensor
from metatf.probability import models
from metatf.probability.families import FAMILIES, Family, pattern_of
from metatf.probability.formulas import Formulas
from metatf.probability.layout import source_of
from metatf.rewriting import find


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
    """The log-density of each element, before any sum."""
    argument: int | None
    """The position of the argument that `value` is, perhaps reshaped or transposed; else `None`."""


def find_densities(log_prob: Callable[..., Any], *example_args: Any) -> list[Density]:
    """The densities that `log_prob` computes, inputs first, and then those in its branches and loops.

    Args:
        log_prob: A Python function or `tf.function` of tensors that returns one tensor.
        *example_args: A tensor, array, number or `tf.TensorSpec` for each argument. Only shapes and dtypes
            matter.

    Raises:
        TargetError: if the examples do not fit the function, or it does not return one float tensor.
    """
    model = models.trace(log_prob, models.specs_of(example_args))
    found = densities_in([model.total], model.original)
    for body in adapter_for(model.total).bodies()[1:]:
        found += densities_in(body.outputs, ())
    return [density for _, density in found]


def densities_in(roots: Sequence[Any], arguments: Sequence[Any]) -> list[tuple[Family, Density]]:
    """The densities that `roots` depend on within their own graph."""
    formulas = Formulas(roots)
    used = {tensor.dtype for tensor in formulas.tensors}
    matches: dict[int, tuple[Family, Any, list[Any]]] = {}
    for dtype in (dtype for dtype in (tf.float32, tf.float64) if dtype in used):
        views = [tensor for tensor in formulas.tensors if tensor.dtype == dtype]
        for family in FAMILIES:
            pattern, variables = pattern_of(family, dtype)
            for match in find(views, pattern):
                if match.function is None and formulas.is_whole(match.root):
                    matches.setdefault(id(match.root.op), (family, match, variables))
    # A log-normal's formula holds a normal's.
    inner = {id(op) for key, (_, match, _) in matches.items() for op in match.ops if id(op) != key}
    positions = {id(tensor.op): position for position, tensor in enumerate(arguments)}
    found = []
    for key in dict.fromkeys(id(tensor.op) for tensor in formulas.tensors):
        if key in matches and key not in inner:
            family, match, variables = matches[key]
            value, *parameters = (formulas.original(match[variable]) for variable in variables)
            named = dict(zip(family.parameters, parameters, strict=True))
            position = positions.get(id(source_of(value).op))
            found.append(
                (family, Density(family.name, value, named, formulas.original(match.root), position))
            )
    return found
