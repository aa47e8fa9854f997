"""The ways from an unconstrained argument to a constrained value, and how models spell them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf
from kanren import Relation, fact, run

from metatf.extend import Tensor, eagerly, value_of
from metatf.meta import mt, var
from metatf.patterns import any_of
from metatf.probability.runtime import tfb, tfd
from metatf.relations import fixpointo
from metatf.rewriting import Match, Rule

x, cutoff = var("x"), var("cutoff")


def _is_far_in_the_tail(m: Match) -> bool:
    return (value := value_of(m[cutoff])) is not None and bool(np.all(value <= -9))


_spelling = functools.partial(Rule, same_gradient=True)
_SPELLINGS = [
    _spelling(any_of(1 / (1 + mt.exp(-x)), mt.exp(x) / (1 + mt.exp(x))), mt.sigmoid(x)),
    _spelling(any_of(mt.log(1 + mt.exp(x)), mt.log1p(mt.exp(x))), mt.softplus(x)),
    # TFP's bijectors have a second branch for the lower tail.
    _spelling(mt.selectv2(mt.less(x, cutoff), mt.exp(x), mt.sigmoid(x)), mt.sigmoid(x), _is_far_in_the_tail),
    _spelling(mt.selectv2(mt.less(x, cutoff), mt.softplus(x), mt.softplus(x)), mt.softplus(x)),
]

unconstrainedo = Relation("unconstrainedo")
"""`unconstrainedo(family, op, other)`: `op(x)` is of `family` if `x` is of the family `other`.

From right to left it reads a prior. From left to right it draws `x` where `op(x)` would underflow.
"""
fact(unconstrainedo, "Beta", "Sigmoid", "SigmoidBeta")
fact(unconstrainedo, "Gamma", "Exp", "ExpGamma")
fact(unconstrainedo, "InverseGamma", "Exp", "ExpInverseGamma")


def with_plain_constraints(term: Tensor) -> Tensor:
    """A term with one op for each sigmoid and softplus, however it is spelt. It is for analysis only."""
    plain = var()
    return run(1, plain, fixpointo(_SPELLINGS, term, plain))[0]


@dataclasses.dataclass(frozen=True)
class Constraint:
    """How a value `u` in some support follows from an argument. Its prior is that of `u ** power`."""

    support: str
    op: str
    """The op that gives `u`. A softmax is taken of the argument and a zero."""
    zero_first: bool = False
    power: float = 1.0
    width: int = 1
    """How many elements of the argument go into one draw of the prior."""

    @property
    def is_plain(self) -> bool:
        """Whether the prior is that of the argument itself."""
        return self.op == "Identity" and self.power == 1

    @property
    def reference(self) -> float:
        """A value of the argument at which a positive `u` is 1, and any other is well inside its support."""
        if self.op == "Identity":
            return {"unit": 0.5, "simplex": 1 / self.width}.get(self.support, 1.0)
        return math.log(math.e - 1) if self.op == "Softplus" else 0.0

    @property
    def limits(self) -> tuple[float, float]:
        """The arguments between which double precision tells `u ** power` from the ends of its support."""
        far = 60 / max(abs(self.power), 1)
        if self.op == "Identity":
            ends = {"real": (-math.inf, math.inf), "positive": (math.exp(-far), math.exp(far))}
            return ends.get(self.support, (math.exp(-far), 1 - 1e-12))
        # Further out, TFP's sigmoid is an approximation, and the largest share of a softmax rounds to 1.
        return {"Exp": (-far, far), "Softplus": (-far, math.exp(far))}.get(self.op, (-8, 8))

    def log_jacobian(self, values: np.ndarray) -> np.ndarray:
        """The log-Jacobian of `u ** power` for each draw. On a simplex, that of all shares but one."""
        with eagerly():
            vectors = tf.constant(values.reshape(-1, self.width))
            if self.op == "Softmax":
                return np.sum(_log_shares(vectors, self.zero_first), -1)
            found = self._bijector(tf.float64).forward_log_det_jacobian(vectors, 1)
        return np.broadcast_to(found, vectors.shape[0])

    def unconstrained(self, kind: type, parameters: Mapping[str, tf.Tensor]) -> tfd.Distribution:
        """The distribution of the argument, given the class and the parameters of that of `u ** power`."""
        other = var()
        others = run(1, other, unconstrainedo(kind.__name__, self.op, other))
        if others and kind is getattr(tfd, kind.__name__):
            result, rest = getattr(tfd, others[0])(**parameters), dataclasses.replace(self, op="Identity")
            bijector = tfb.Scale(tf.constant(self.power, result.dtype))
        elif self.op == "Softmax":
            return _logits_class()(kind(**parameters), self.zero_first)
        else:
            result, rest = kind(**parameters), self
            bijector = self._bijector(result.dtype)
        return result if rest.is_plain else tfd.TransformedDistribution(result, tfb.Invert(bijector))

    def _bijector(self, dtype: tf.DType) -> tfb.Bijector:
        """The map from the argument to `u ** power`, one element at a time."""
        steps = [getattr(tfb, self.op)()]
        if self.power != 1:
            to_log = [] if self.op == "Exp" else [tfb.Log(), *steps]
            steps = [tfb.Exp(), tfb.Scale(tf.constant(self.power, dtype)), *to_log]
        return tfb.Chain(steps) if len(steps) > 1 else steps[0]


CONSTRAINTS = [
    Constraint("real", "Identity"),
    *(Constraint("positive", op) for op in ("Identity", "Exp", "Softplus")),
    *(Constraint("unit", op) for op in ("Identity", "Sigmoid")),
    *(Constraint("simplex", op) for op in ("Identity", "Softmax")),
    Constraint("simplex", "Softmax", zero_first=True),
]


def _log_shares(logits: tf.Tensor, zero_first: bool) -> tf.Tensor:
    zero = tf.zeros_like(logits[..., :1])
    return tf.nn.log_softmax(tf.concat([zero, logits] if zero_first else [logits, zero], -1))


@functools.cache
def _logits_class() -> type[tfd.Distribution]:
    class Logits(tfd.AutoCompositeTensorDistribution):
        """The logits of random shares. A transformed distribution of a simplex would not integrate to 1.

        For a Dirichlet it works with the logs of the shares, since those of a small concentration underflow.
        """

        def __init__(self, shares: tfd.Distribution, zero_first: bool) -> None:
            self.shares, self.zero_first = shares, zero_first
            parameters = {"shares": shares, "zero_first": zero_first}
            super().__init__(shares.dtype, shares.reparameterization_type, False, True, parameters)

        @classmethod
        def _parameter_properties(cls, dtype: tf.DType, num_classes: None = None) -> dict[str, object]:
            return {"shares": tfd.TransformedDistribution.parameter_properties()["distribution"]}

        def _event_shape(self) -> tf.TensorShape:
            return tf.TensorShape([self.shares.event_shape[0] - 1])

        def _default_event_space_bijector(self) -> tfb.Bijector:
            return tfb.Identity()

        def _sample_n(self, n: tf.Tensor, seed: tf.Tensor | None = None) -> tf.Tensor:
            if type(self.shares) is tfd.Dirichlet:
                logs = tfd.ExpGamma(self.shares.concentration, 1).sample(n, seed)
            else:
                logs = tf.math.log(self.shares.sample(n, seed))
            return logs[..., 1:] - logs[..., :1] if self.zero_first else logs[..., :-1] - logs[..., -1:]

        def _log_prob(self, logits: tf.Tensor) -> tf.Tensor:
            shares, logs = self.shares, _log_shares(logits, self.zero_first)
            if type(shares) is tfd.Dirichlet:
                return tf.reduce_sum(shares.concentration * logs, -1) - tf.math.lbeta(shares.concentration)
            return shares.log_prob(tf.exp(logs)) + tf.reduce_sum(logs, -1)

    return Logits
