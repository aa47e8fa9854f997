"""The integral of a model over one block, which every method of elimination gives, and its check."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from metatf.extend import eagerly
from metatf.probability.analysis.blocks import Focus, PartialEvaluation
from metatf.probability.analysis.models import Ineligible, Model, Shape, static_shape
from metatf.probability.analysis.probes import agree, finite_total, probes
from metatf.probability.analysis.replay import Evaluation
from metatf.probability.runtime import tfb, tfd
from metatf.probability.vectors import Vector, as_tensor, sum_by

_MOST_ROUNDING = 0.25
"""Past this much rounding in a log-density, the dtype cannot resolve the posterior, and a check fails."""


@dataclasses.dataclass(frozen=True, eq=False)
class Conditional:
    """The distribution of a block given the rest of the state."""

    parameters: Sequence[tf.Tensor]
    distribution: Callable[[Sequence[tf.Tensor]], tfd.Distribution]
    """From the parameters, with any leading dimensions, to the distribution of one chain's block."""
    limits: tuple[float, float] = (-math.inf, math.inf)
    """The values of the block between which the model's own density neither overflows nor underflows."""
    is_gaussian: bool = False


Method = Callable[[PartialEvaluation], tuple[tf.Tensor, Conditional]]
"""It binds new values for a block's densities, and gives what to add to the total, and the conditional."""


class Integral:
    """`model` gives the marginal density, and then the parameters of the block's conditional distribution.

    It takes the same state as the model before it, and ignores the block. `method` builds it from that model,
    with the block held at `reference`, which is inside its support.
    """

    def __init__(self, focus: Focus, reference: float, method: Method) -> None:
        def outputs(state: list[tf.Tensor]) -> list[tf.Tensor]:
            read = PartialEvaluation(focus, reference, state, effects=True)
            added, self.conditional = method(read)
            rest = read.replay(focus.model.total)
            return [rest + tf.cast(added, rest.dtype), *self.conditional.parameters]

        self.block, self.reference = focus.block, reference
        self.model = focus.model.derived(outputs)

    def check(self, before: Model) -> None:
        """Raise unless `p(x, rest) = marginal(rest) * conditional(x | rest)` at up to three states."""
        if not before.can_run_now:
            raise Ineligible("the model closes over a symbolic tensor, so the result cannot be checked")
        checked = (state for seed, state in enumerate(probes(before)) if self._check_at(before, state, seed))
        if not list(itertools.islice(checked, 3)):
            raise Ineligible("the model is not finite at any state tried: pass examples at which it is")

    def _check_at(self, before: Model, state: list[np.ndarray], seed: int) -> bool:
        """Whether the equation could be tested at a state, with a draw for the block. Raises if it failed."""
        part = state[self.block.position] = np.array(state[self.block.position])
        part.flat[self.block.elements] = self.reference
        if finite_total(before, state) is None:
            return False
        marginal, *parameters = map(Evaluation(self.model, state), self.model.outputs)
        with eagerly():
            conditional = self.conditional.distribution([tf.constant(p) for p in parameters])
            # The equation holds anywhere, and under a vague prior a draw may round to an end of the support.
            x = np.clip(conditional.sample(seed=tf.constant([0, seed])).numpy(), *self.conditional.limits)
            expected = marginal + conditional.log_prob(x).numpy()
        if not np.any(np.isfinite(x)):
            raise Ineligible("its conditional distribution is improper")
        part.flat[self.block.elements] = x.ravel()
        if (found := finite_total(before, state)) is None:
            return False
        dtype = before.specs[self.block.position].dtype
        slack = _rounding(conditional, x, dtype) if self.conditional.is_gaussian else 0
        if not agree(expected, found, before, slack):
            raise Ineligible("the marginal and conditional densities did not add up to the model's")
        return True


def _rounding(conditional: tfd.Distribution, x: np.ndarray, dtype: tf.DType) -> float:
    """How far rounding can move a log-density at `x`. It is large where the data are far from zero."""
    errors = np.random.default_rng(0).uniform(-2, 2, (8, *x.shape)) * np.finfo(dtype.as_numpy_dtype).eps
    with eagerly():
        moves = conditional.log_prob(x * (1 + errors)) - conditional.log_prob(x)
    return min(_MOST_ROUNDING, float(np.max(np.abs(moves), initial=0, where=np.isfinite(moves))))


class ChainLayout:
    """How the elements of a block divide into `count` chains, each with `width` elements of shape `event`."""

    def __init__(self, focus: Focus) -> None:
        chains, dims = focus.model.chains, static_shape(focus.argument)
        if not chains.is_fully_defined() or focus.model.chain_rank(focus.block.position) != chains.rank:
            raise Ineligible(f"the total has the shape {chains}, which is not that of its chains")
        dims = (*dims[:-1], len(focus.block.columns)) if dims else ()
        if dims[: chains.rank] != tuple(chains):
            raise Ineligible("it is only some of the chains")
        self.chains: Shape = tuple(chains)
        self.event, self.dtype = dims[chains.rank :], focus.argument.dtype
        self.count, self.width = math.prod(self.chains), math.prod(self.event)

    def total(self, values: Vector, dtype: tf.DType, columns: np.ndarray | None = None) -> tf.Tensor:
        """The sum in each chain, of values that go with `columns` of the block, or evenly with the chains."""
        size = values.shape[0]
        chains = np.arange(size) * self.count // size if columns is None else columns // self.width
        return as_tensor(sum_by(values, chains, self.count), dtype, self.chains)

    def as_event(self, distribution: tfd.Distribution, rank: int) -> tfd.Distribution:
        """The distribution of one chain's block, from that of its draws, which fill `rank` batch axes."""
        whole = tfd.Independent(distribution, rank) if rank else distribution
        if whole.event_shape == self.event:
            return whole
        return tfd.TransformedDistribution(whole, tfb.Reshape(self.event, whole.event_shape))
