"""The families of distributions, each with a pattern traced from the installed TensorFlow Probability."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from typing import Any

import tensorflow as tf

from metatf.meta import mt, var
from metatf.meta.terms.traversal import postorder
from metatf.probability import models
from metatf.probability.formulas import Formulas
from metatf.probability.layout import eagerly


@dataclasses.dataclass(frozen=True)
class Family:
    """A class of `tfp.distributions`, with one way to give its parameters."""

    name: str
    parameters: tuple[str, ...]
    location_scale: bool = False
    """Whether `loc + scale * z` has this density if `z` has it at `loc=0, scale=1`."""

    def log_prob(self, value: Any, *parameters: Any) -> tf.Tensor:
        distributions = importlib.import_module("tensorflow_probability").distributions  # it takes seconds
        given = dict(zip(self.parameters, parameters, strict=True))
        return getattr(distributions, self.name)(**given).log_prob(value)


FAMILIES = (
    Family("Normal", ("loc", "scale"), location_scale=True),
    Family("HalfNormal", ("scale",), location_scale=True),
    Family("LogNormal", ("loc", "scale")),
    Family("Cauchy", ("loc", "scale"), location_scale=True),
    Family("HalfCauchy", ("loc", "scale"), location_scale=True),
    Family("Laplace", ("loc", "scale"), location_scale=True),
    Family("Logistic", ("loc", "scale"), location_scale=True),
    Family("Gumbel", ("loc", "scale"), location_scale=True),
    Family("StudentT", ("df", "loc", "scale"), location_scale=True),
    Family("Exponential", ("rate",)),
    Family("Gamma", ("concentration", "rate")),
    Family("Gamma", ("concentration", "log_rate")),
    Family("Beta", ("concentration1", "concentration0")),
)
"""Where two fit one tensor, the first counts: a special case stands before the general one."""


@functools.cache
def pattern_of(family: Family, dtype: tf.DType) -> tuple[Any, list[Any]]:
    """The family's formula as `Formulas` shows it, and the variables for its value and its parameters.

    There is one for each dtype because some constants, such as thresholds, depend on the precision.
    """
    with eagerly():
        model = models.trace(
            tf.autograph.experimental.do_not_convert(lambda *inputs: family.log_prob(*inputs)),
            [tf.TensorSpec([], dtype)] * (1 + len(family.parameters)),
        )
    formula = Formulas([model.total]).tensors[-1]
    variables = [var() for _ in model.original]
    parts = {id(tensor.op): variable for tensor, variable in zip(model.original, variables, strict=True)}
    for op in postorder([formula], lambda op: id(op) in parts):
        if op.type == "Const":
            parts[id(op)] = op.node_def.attr["value"].item()
        else:
            parts[id(op)] = getattr(mt, op.type)(*(parts[id(tensor.op)] for tensor in op.flat))
    return parts[id(formula.op)], variables


@functools.cache
def takes_a_negative_scale(family: Family) -> bool:
    """Whether the log-probability is a number, rather than NaN, where the scale is below zero."""
    with eagerly():
        result = family.log_prob(2.0, *(-1.0 if name == "scale" else 1.0 for name in family.parameters))
        return not tf.math.is_nan(result)
