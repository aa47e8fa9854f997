"""The families of distributions, each with a pattern traced from its own `log_prob`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf
from unification import Var

from metatf.errors import TargetError, TermError
from metatf.extend import Tensor, Term, eagerly, postorder
from metatf.meta import mt, var
from metatf.patterns import any_of, bind
from metatf.probability.analysis.elements import ModelGraph
from metatf.probability.analysis.models import trace
from metatf.probability.normal_form import NormalForm
from metatf.probability.runtime import tfd

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
SUPPORTS = ("real", "positive", "unit", "simplex")


@dataclasses.dataclass(frozen=True)
class DensityFamily:
    """A class of distributions, with one way to give its parameters."""

    name: str
    parameters: tuple[str, ...]
    support: str = "real"
    location_scale: bool = False
    """Whether `loc + scale * z` has this density if `z` has it at `loc=0, scale=1`."""
    vectors: tuple[str, ...] = ()
    """Which of the parameters, and of "value", have a last axis that belongs to one draw."""
    given_class: type[tfd.Distribution] | None = None
    """The class, if it is not the one of that name in `tfp.distributions`."""

    def __call__(self, **parameters: tf.Tensor) -> tfd.Distribution:
        return (self.given_class or getattr(tfd, self.name))(**parameters)

    def log_prob(self, value: tf.Tensor, *parameters: tf.Tensor) -> tf.Tensor:
        return self(**dict(zip(self.parameters, parameters, strict=True))).log_prob(value)


_LOC_SCALE = ("loc", "scale")
NORMAL = DensityFamily("Normal", _LOC_SCALE, location_scale=True)
LOG_NORMAL = DensityFamily("LogNormal", _LOC_SCALE, "positive")

FAMILIES = [
    NORMAL,
    DensityFamily("HalfNormal", ("scale",), "positive", location_scale=True),
    LOG_NORMAL,
    DensityFamily("Cauchy", _LOC_SCALE, location_scale=True),
    DensityFamily("HalfCauchy", _LOC_SCALE, "positive", location_scale=True),
    DensityFamily("Laplace", _LOC_SCALE, location_scale=True),
    DensityFamily("Logistic", _LOC_SCALE, location_scale=True),
    DensityFamily("Gumbel", _LOC_SCALE, location_scale=True),
    DensityFamily("StudentT", ("df", *_LOC_SCALE), location_scale=True),
    DensityFamily("Uniform", ("low", "high")),
    DensityFamily("Exponential", ("rate",), "positive"),
    DensityFamily("Gamma", ("concentration", "rate"), "positive"),
    DensityFamily("Gamma", ("concentration", "log_rate"), "positive"),
    DensityFamily("InverseGamma", ("concentration", "scale"), "positive"),
    DensityFamily("ExpGamma", ("concentration", "rate")),
    DensityFamily("ExpGamma", ("concentration", "log_rate")),
    DensityFamily("Beta", ("concentration1", "concentration0"), "unit"),
    DensityFamily("SigmoidBeta", ("concentration1", "concentration0")),
    DensityFamily("Dirichlet", ("concentration",), "simplex", vectors=("value", "concentration")),
    DensityFamily("Poisson", ("rate",)),
    DensityFamily("Poisson", ("log_rate",)),
    *(
        family
        for chance in ("probs", "logits")
        for family in (
            DensityFamily("Bernoulli", (chance,)),
            DensityFamily("Binomial", ("total_count", chance)),
            DensityFamily("NegativeBinomial", ("total_count", chance)),
            DensityFamily("Multinomial", ("total_count", chance), vectors=("value", chance)),
        )
    ),
]
"""Where two fit one tensor, the first counts: a special case stands before the general one."""

_DIAG, _TRIL = ("loc", "scale_diag"), ("loc", "scale_tril")
DIAGONAL = DensityFamily("MultivariateNormalDiag", _DIAG, location_scale=True, vectors=("value", *_DIAG))
TRIANGULAR = DensityFamily("MultivariateNormalTriL", _TRIL, location_scale=True, vectors=("value", *_TRIL))
_CATEGORICALS = [DensityFamily("Categorical", (name,), vectors=(name,)) for name in ("probs", "logits")]
"""These, and the two above, have no one formula. `recognition.py` recognises them."""


def family_named(name: str, parameters: Iterable[str]) -> DensityFamily:
    """The family of that name which takes those parameters."""
    for family in (*FAMILIES, *_CATEGORICALS, DIAGONAL, TRIANGULAR):
        if family.name == name and set(family.parameters) == set(parameters):
            return family
    raise TermError(f"No family {name!r} with the parameters {', '.join(parameters)} is registered.")


def register_family(
    distribution_class: type[tfd.Distribution],
    parameters: Iterable[str] | None = None,
    *,
    location_scale: bool = False,
    support: str | None = None,
    vectors: Iterable[str] = (),
) -> type[tfd.Distribution]:
    """Teach `find_densities`, `densityo`, `noncenter` and `marginalize` a further distribution.

    Its formula is traced from its `log_prob`, and the family is named after the class, which is returned.

    Args:
        distribution_class: A subclass of `tfp.distributions.Distribution`.
        parameters: The names of its tensor parameters. By default, those that its constructor requires.
            Register the class once for each way of giving them, as with `probs` and `logits`.
        location_scale: Whether `loc + scale * z` has this density if `z` has it at `loc=0, scale=1`.
        support: "real", "positive", "unit" or "simplex". It says how an argument with this prior may be
            written unconstrained. By default it is read from the class's default bijector.
        vectors: Which of the parameters, and of "value", have a last axis that belongs to one draw.

    Raises:
        TargetError: if the formula cannot be traced or matched, or is not what the options claim.
    """
    if not (inspect.isclass(distribution_class) and hasattr(distribution_class, "log_prob")):
        raise TargetError(f"register_family takes a class of distributions, not {distribution_class!r}.")
    if support not in (None, *SUPPORTS):
        raise TargetError(f"The support is one of {', '.join(SUPPORTS)}, not {support!r}.")
    if parameters is None:
        declared = inspect.signature(distribution_class).parameters.values()
        parameters = [p.name for p in declared if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]
    names = (parameters,) if isinstance(parameters, str) else tuple(parameters)
    name = distribution_class.__name__
    family = DensityFamily(name, names, "real", location_scale, tuple(vectors), distribution_class)
    try:
        _pattern_of(family, tf.float32)
    except (TypeError, ValueError) as error:
        raise TargetError(f"Cannot read the formula of {name} with parameters {names}: {error}") from error
    if location_scale and not _is_location_scale(family):
        raise TargetError(f"{name} is not a location-scale family in parameters named `loc` and `scale`.")
    # It goes first, since it may be a special case of a known family, and replaces an earlier registration.
    others = [known for known in FAMILIES if (known.name, known.parameters) != (name, names)]
    FAMILIES[:] = [dataclasses.replace(family, support=support or _support_of(family)), *others]
    return distribution_class


def _example(family: DensityFamily, **given: float) -> tfd.Distribution:
    dims = {name: [3] if name in family.vectors else [] for name in family.parameters}
    return family(**{name: tf.fill(dims[name], given.get(name, 0.75)) for name in family.parameters})


def _is_location_scale(family: DensityFamily) -> bool:
    if "scale" not in family.parameters or family.vectors:
        return False
    with eagerly():
        z, loc = np.array([0.3, 1.1, 2.6], np.float32), 0.5 * ("loc" in family.parameters)
        moved = _example(family, loc=loc, scale=2.0).log_prob(loc + 2 * z) + np.log(2)
        return np.allclose(moved, _example(family, loc=0.0, scale=1.0).log_prob(z), atol=1e-4)


def _support_of(family: DensityFamily) -> str:
    if "value" in family.vectors:
        return "real"
    with eagerly():
        try:
            bijector = _example(family).experimental_default_event_space_bijector()
        except NotImplementedError:
            return "real"
        low, high = (-1, 1) if bijector is None else bijector([-40.0, 40.0]).numpy()
    if not 0 <= low < 1e-6:
        return "real"
    return "unit" if high == 1 else "positive"


@functools.cache
def any_pattern(families: Sequence[DensityFamily], dtype: tf.DType) -> tuple[Term, dict[DensityFamily, list]]:
    """One pattern for all the families, and each one's variables: for its density, value and parameters."""
    variables = {family: [var(), *_pattern_of(family, dtype)[1]] for family in families}
    formulas = (bind(variables[family][0], _pattern_of(family, dtype)[0]) for family in families)
    return any_of(*formulas), variables


@functools.cache
def _pattern_of(family: DensityFamily, dtype: tf.DType) -> tuple[Tensor, list[Var]]:
    """The family's formula in normal form, and the variables for its value and its parameters.

    There is one for each dtype because some constants, such as thresholds, depend on the precision.
    """
    names = ("value", *family.parameters)
    with eagerly(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = trace(family.log_prob, [tf.TensorSpec([3] * (n in family.vectors), dtype) for n in names])
    formula = NormalForm(ModelGraph(model))(model.total)
    variables = [var() for _ in names]
    parts = {id(tensor.op): variable for tensor, variable in zip(model.arguments, variables, strict=True)}
    unused = dict(zip(parts, names, strict=True))
    for op in postorder([formula], lambda op: id(op) in parts):
        if op.type == "Const" and op.outputs[0].shape.dims == ():
            parts[id(op)] = op.node_def.attr["value"].item()
        elif op.flat and len(op.outputs) == 1 and not op.node_def.callees():
            parts[id(op)] = getattr(mt, op.type)(*(parts[id(tensor.op)] for tensor in op.flat))
            unused = {key: name for key, name in unused.items() if all(id(t.op) != key for t in op.flat)}
        else:
            raise TargetError(f"it holds a {op.type}, but only elementwise ops and vector sums can match.")
    if unused:
        raise TargetError(f"it does not use {', '.join(unused.values())}.")
    return parts[id(formula.op)], variables


@functools.cache
def takes_a_negative_scale(family: DensityFamily) -> bool:
    """Whether the log-probability is a number, rather than NaN, where the scale is below zero."""
    with eagerly():
        return not tf.math.is_nan(_example(family, scale=-1.0).log_prob(2.0))
