"""Applies a function of one state to states that have further leading dimensions."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from metatf.graph.targets.kinds import adapter_for


@dataclasses.dataclass(frozen=True)
class Part:
    """Some outputs of a `Model`'s function, as a function of one state of the traced shapes."""

    function: Any
    outputs: slice

    def __call__(self, state: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return list(self.function(*state, *state)[self.outputs])


@dataclasses.dataclass(frozen=True)
class Chains:
    """The chains of a traced state. As in `tfp.mcmc`, they are the shape of the log-probability."""

    shape: tf.TensorShape
    specs: tuple[tf.TensorSpec, ...]
    ranks: tuple[int, ...]
    """How many dimensions of each argument are chains: none, if all chains share it."""

    @classmethod
    def of(cls, specs: Sequence[tf.TensorSpec], total: tf.TensorShape) -> Chains:
        rank = total.rank or 0
        return cls(total, tuple(specs), tuple(rank if s.shape[:rank] == total else 0 for s in specs))

    @property
    def events(self) -> list[tf.TensorShape]:
        """The shape of each argument within one chain."""
        return [spec.shape[rank:] for spec, rank in zip(self.specs, self.ranks, strict=True)]

    def are_in(self, state: Sequence[tf.Tensor]) -> bool:
        """Whether each part of `state` is known to have these very chains, just before its event."""
        for x, spec, rank in zip(state, self.specs, self.ranks, strict=True):
            start = x.shape.rank - spec.shape.rank
            if start < 0 or x.shape[start : start + rank] != spec.shape[:rank]:
                return False
        return True

    def single(self) -> Chains:
        """The same, with a size of one for each dimension of the chains."""
        ones = tf.TensorShape([1] * self.shape.rank)
        parts = zip(self.specs, self.ranks, strict=True)
        specs = [tf.TensorSpec(ones[:rank] + spec.shape[rank:], spec.dtype) for spec, rank in parts]
        return Chains(ones, tuple(specs), self.ranks)

    def added(self, state: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """`state` with the dimensions of a single chain before each event."""
        parts = zip(state, self.ranks, self.events, strict=True)
        return [x[(..., *[None] * rank, *[slice(None)] * event.rank)] for x, rank, event in parts]

    def removed(self, results: Sequence[tf.Tensor], is_state: bool) -> list[tf.Tensor]:
        """A state, or a list of just a total, without the dimensions of a single chain."""
        ends = [event.rank for event in self.events] if is_state else [0]
        parts = zip(results, self.ranks if is_state else [self.shape.rank], ends, strict=True)
        return [tf.squeeze(y, list(range(-end - rank, -end))) if rank else y for y, rank, end in parts]


def ends_in(tensor: tf.Tensor, shape: tf.TensorShape) -> bool:
    """Whether the tensor's last dimensions may be `shape`."""
    extra = tensor.shape.rank - shape.rank
    return extra >= 0 and tensor.shape[extra:].is_compatible_with(shape)


def over_samples(part: Part, state: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
    """`part` at each index of the dimensions that lead `specs` in `state`. Those broadcast together.

    The traced graph is mapped, not the user's function traced again, so the three functions of a model agree
    even if it was written for one state only.
    """
    ranks = [x.shape.rank - spec.shape.rank for x, spec in zip(state, specs, strict=True)]
    if not any(ranks):
        return part([tf.ensure_shape(x, spec.shape) for x, spec in zip(state, specs, strict=True)])
    leads = [x.shape[:rank] for x, rank in zip(state, ranks, strict=True)]
    static = functools.reduce(tf.broadcast_static_shape, leads)
    if static.is_fully_defined():
        samples, count = tf.constant(static.as_list(), tf.int32), static.num_elements()
    else:
        dynamic = [tf.shape(x)[:rank] for x, rank in zip(state, ranks, strict=True)]
        samples = functools.reduce(tf.broadcast_dynamic_shape, dynamic)
        count = tf.reduce_prod(samples)

    def with_samples(shape: tf.TensorShape) -> tf.Tensor:
        return tf.concat([samples, tf.constant(shape.as_list(), tf.int32)], 0)

    rows = {}
    for position, (x, spec) in enumerate(zip(state, specs, strict=True)):
        if ranks[position]:
            x = tf.ensure_shape(x, leads[position] + spec.shape)
            rows[position] = tf.reshape(tf.broadcast_to(x, with_samples(spec.shape)), [count, *spec.shape])

    def at(row: dict[int, tf.Tensor]) -> list[tf.Tensor]:
        return part([row.get(position, x) for position, x in enumerate(state)])

    if _has_custom_gradient(part):  # `vectorized_map` drops those without a word
        signature = [tf.TensorSpec(y.shape, y.dtype) for y in part.function.outputs[: 1 + 2 * len(specs)]]
        results = tf.map_fn(at, rows, fn_output_signature=signature[part.outputs])
    else:
        results = tf.vectorized_map(at, rows, warn=False)
    return [tf.ensure_shape(tf.reshape(y, with_samples(y.shape[1:])), static + y.shape[1:]) for y in results]


def _has_custom_gradient(part: Part) -> bool:
    return any(op.node_def.attr.custom_gradient for b in adapter_for(part.function).bodies() for op in b.ops)
