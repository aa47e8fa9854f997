"""Integrates a block out by the table of conjugate pairs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from kanren import run

from metatf.extend import Tensor
from metatf.meta import mt, var
from metatf.probability.analysis.blocks import Focus, PartialEvaluation
from metatf.probability.analysis.models import Ineligible
from metatf.probability.analysis.replay import in_precision
from metatf.probability.conjugacy import Observations, conjugateo
from metatf.probability.elimination.constraints import CONSTRAINTS, unconstrainedo
from metatf.probability.elimination.integrals import ChainLayout, Conditional, Integral
from metatf.probability.elimination.jacobians import check_other_uses
from metatf.probability.elimination.powers import Monomial, Powers, vector_groups
from metatf.probability.families import family_named
from metatf.probability.runtime import tfd
from metatf.probability.sites import SampleSite
from metatf.probability.vectors import as_tensor, flat

_TABLE_NAMES = {"logits": "probs", "log_rate": "rate"}


class _Prior:
    """The density of a block's constrained values, in the table's terms."""

    def __init__(self, focus: Focus, written: SampleSite) -> None:
        self.site, own_op = _as_table_prior(focus, written)
        self.has_jacobian = own_op is not None
        family, dims = self.site.family, self.site.dims_for("value")
        if not run(1, var(), conjugateo(family.name, var(), var(), var())):
            raise Ineligible(f"its {written.family.name} prior is in no conjugate pair")
        if any(parameter in focus.inside for parameter in self.site.parameters.values()):
            raise Ineligible("the parameters of its prior depend on it")
        for constraint in (c for c in CONSTRAINTS if c.support == family.support and own_op in (None, c.op)):
            self.powers = Powers(focus, constraint)
            value = self.powers.of(self.site.value, dims)
            if value is None or value.has_factor or (own_op and abs(value.power) != 1):
                continue
            if value.power == 1 or family.support == "positive":
                break
        else:
            raise Ineligible(f"its {family.name} prior is of a function of it that is no known constraint")
        rows = _groups(value, self.site, "value")
        width = (dims[-1] if family.vectors else 1) - (constraint.op == "Softmax")
        if rows is None or not np.array_equal(np.sort(rows), np.arange(focus.size // width)):
            raise Ineligible("its prior does not hold each of its elements exactly once")
        self.constraint = dataclasses.replace(constraint, power=value.power, width=width)
        self.order = np.argsort(rows)
        """For each draw of the block, its row in the site."""
        self.is_in_order = bool(np.all(np.diff(self.order) > 0))
        self.shape = self.site.dims if self.is_in_order else self.order.shape
        """The batch shape of the distribution that the table's functions get."""

    def distribution(self, read: PartialEvaluation) -> tfd.Distribution:
        if self.is_in_order:  # what the groups share is then computed once
            given = {name: as_tensor(read(term), tf.float64) for name, term in self.site.parameters.items()}
        else:
            given = {name: tf.gather(rows, self.order) for name, rows in _rows(self.site, read)[1].items()}
        return self.site.family(**given)


def integrate_conjugate(focus: Focus, sites: Sequence[SampleSite]) -> Integral:
    """The integral over a block whose densities are `sites`: one prior, and likelihoods conjugate to it."""
    priors = [site for site in sites if site.value in focus.inside]
    if len(priors) > 1:
        raise Ineligible(f"it is the value of {len(priors)} densities")
    prior = _Prior(focus, priors[0])
    likelihoods = [_likelihood(focus, prior, site) for site in sites if site is not priors[0]]
    family, constraint = prior.site.family, prior.constraint
    # A prior of `abs(x)` or `sqrt(x * x)` has as much mass again below zero.
    is_bounded = constraint.is_plain and constraint.support != "real"
    if is_bounded and not np.all(focus.evaluation(-0.5)(prior.site.value) < 0):
        raise Ineligible("its prior is taken of its absolute value, which leaves its sign open")
    check_other_uses(focus, sites, None if prior.has_jacobian or constraint.is_plain else constraint)
    jacobian = constraint.log_jacobian(np.full(focus.size, constraint.reference)) * (not prior.has_jacobian)
    layout = ChainLayout(focus)
    if len(prior.order) % layout.count:
        raise Ineligible("its prior's vectors run across the chains")
    draws = layout.event
    if constraint.width > 1 or family.vectors:
        draws = draws[:-1] if draws[-1:] == (constraint.width,) else (layout.width // constraint.width,)

    def method(read: PartialEvaluation) -> tuple[tf.Tensor, Conditional]:
        current, added = prior.distribution(read), -jacobian.reshape(prior.shape)
        for site, groups, marginal, posterior in likelihoods:
            data = Observations(*_rows(site, read), groups, prior.shape)
            added, current = added + marginal(current, data), posterior(current, data)
        for site in sites:
            read.replay.bind(site.log_prob, tf.zeros(site.log_prob.shape.dims, site.log_prob.dtype))
        shaped = {}
        for name, parameter in current.parameters.items():
            if tf.is_tensor(parameter):
                vector = parameter.shape[-1:] if name in family.vectors else []
                rows = flat(parameter, (*prior.shape, *vector))
                shaped[name] = as_tensor(rows, layout.dtype, [*layout.chains, *draws, *vector])

        def distribution(parameters: Sequence[tf.Tensor]) -> tfd.Distribution:
            named = dict(zip(shaped, parameters, strict=True))
            return layout.as_event(constraint.unconstrained(type(current), named), len(draws))

        conditional = Conditional(list(shaped.values()), distribution, constraint.limits)
        return layout.total(flat(added), focus.model.total.dtype), conditional

    return Integral(focus, constraint.reference, method)


def _in_float64(op_type: str, term: Tensor) -> Tensor:
    """An op of one operand, computed in double precision."""
    return getattr(mt, op_type)(in_precision(term, tf.float64))


def _with_table_parameters(site: SampleSite) -> SampleSite:
    """The site with `probs` for its `logits`, and a `rate` for its `log_rate`."""
    ops = {"logits": "Softmax" if site.family.vectors else "Sigmoid", "log_rate": "Exp"}
    parameters = {
        _TABLE_NAMES.get(name, name): _in_float64(ops[name], term) if name in ops else term
        for name, term in site.parameters.items()
    }
    vectors = tuple(_TABLE_NAMES.get(name, name) for name in site.family.vectors)
    family = dataclasses.replace(site.family, parameters=tuple(parameters), vectors=vectors)
    return dataclasses.replace(site, family=family, parameters=parameters)


def _as_table_prior(focus: Focus, site: SampleSite) -> tuple[SampleSite, str | None]:
    """The site as a prior of the table, and the op of the constraint if the site's family brings its own."""
    site, one = _with_table_parameters(site), mt(np.float64(1))
    name, value, parameters = site.family.name, site.value, site.parameters
    general = var(), var()
    name, op_type = next(iter(run(1, general, unconstrainedo(*general, name))), (name, None))
    if op_type is not None:
        value = _in_float64(op_type, value)
    elif name == "Exponential":
        name, parameters = "Gamma", {"concentration": one, **parameters}
    elif name == "Uniform" and list(map(focus.graph.number, parameters.values())) == [0, 1]:
        name, parameters = "Beta", {"concentration1": one, "concentration0": one}
    else:
        return site, None
    return SampleSite(family_named(name, parameters), value, parameters, site.log_prob), op_type


def _likelihood(focus: Focus, prior: _Prior, site: SampleSite) -> tuple:
    """The site in the table's terms, the prior's draw for each of its rows, and the pair's two functions."""
    family, label = prior.site.family, site.label(focus.graph)
    name, *others = (name for name, term in site.parameters.items() if term in focus.inside)
    if others:
        raise Ineligible(f"it is in both `{name}` and `{others[0]}` of {label}")
    not_conjugate = Ineligible(f"its use in `{name}` of {label} is not conjugate to its {family.name} prior")
    site, name = _with_table_parameters(site), _TABLE_NAMES.get(name, name)
    use = prior.powers.of(site.parameters[name], site.dims_for(name))
    if use is None or (use.has_factor and family.support != "positive"):
        raise not_conjugate
    if site.family.vectors and site.dims_for(name)[-1:] != prior.site.dims_for("value")[-1:]:
        raise not_conjugate
    functions, likelihood = (var(), var()), (site.family.name, name, use.power / prior.constraint.power)
    pairs = run(1, functions, conjugateo(family.name, likelihood, *functions))
    if not pairs or (groups := _groups(use, site, name)) is None:
        raise not_conjugate
    return site, groups, *pairs[0]


def _groups(operand: Monomial, site: SampleSite, name: str) -> np.ndarray | None:
    """For each row of a site, the draw of the block that an operand holds."""
    groups = vector_groups(operand.indices) if name in site.family.vectors else operand.indices
    return None if groups is None else groups.ravel()


def _rows(site: SampleSite, read: PartialEvaluation) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """The value and the parameters of a site in double precision, with one row for each draw."""
    rows = {}
    for name, term in site.operands.items():
        dims = site.dims_for(name)
        shape = math.prod(site.dims), *dims[len(site.dims) :]
        rows[name] = as_tensor(flat(read(term), dims), tf.float64, shape)
    return rows.pop("value"), rows
