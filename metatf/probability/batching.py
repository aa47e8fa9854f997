"""Applies a function of one state to states that have further leading dimensions."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from metatf.probability.analysis.models import StateFunction


def ends_in(tensor: tf.Tensor, shape: tf.TensorShape) -> bool:
    """Whether the tensor's last dimensions may be `shape`."""
    extra = tensor.shape.rank - shape.rank
    return extra >= 0 and tensor.shape[extra:].is_compatible_with(shape)


def over_samples(
    function: StateFunction, state: Sequence[tf.Tensor], shapes: Sequence[tf.TensorShape], vectorize: bool
) -> list[tf.Tensor]:
    """`function` at each index of the dimensions that lead `shapes` in `state`. Those broadcast together.

    The traced graph is mapped, not the user's function traced again, so the functions of a model agree even
    if it was written for one state only.
    """
    ranks = [x.shape.rank - shape.rank for x, shape in zip(state, shapes, strict=True)]
    leads = [x.shape[:rank] for x, rank in zip(state, ranks, strict=True)]
    state = [tf.ensure_shape(x, lead + shape) for x, lead, shape in zip(state, leads, shapes, strict=True)]
    if not any(ranks):
        return function(state)
    static = functools.reduce(tf.broadcast_static_shape, leads)
    if static.is_fully_defined():
        samples, count = tf.constant(static.as_list(), tf.int32), static.num_elements()
    else:
        dynamic = [tf.shape(x)[:rank] for x, rank in zip(state, ranks, strict=True)]
        samples = functools.reduce(tf.broadcast_dynamic_shape, dynamic)
        count = tf.reduce_prod(samples)

    def with_samples(shape: tf.TensorShape) -> tf.Tensor:
        return tf.concat([samples, tf.constant(shape.as_list(), tf.int32)], 0)

    rows = {
        position: tf.reshape(tf.broadcast_to(x, with_samples(shape)), [count, *shape])
        for position, (x, shape) in enumerate(zip(state, shapes, strict=True))
        if ranks[position]
    }

    def at(row: dict[int, tf.Tensor]) -> list[tf.Tensor]:
        return function([row.get(position, x) for position, x in enumerate(state)])

    if vectorize:
        results = tf.vectorized_map(at, rows, warn=False)
    else:
        specs = {position: tf.TensorSpec(shapes[position], x.dtype) for position, x in rows.items()}
        outputs = tf.function(at, autograph=False).get_concrete_function(specs).outputs
        results = tf.map_fn(at, rows, fn_output_signature=[tf.TensorSpec(y.shape, y.dtype) for y in outputs])
    return [tf.ensure_shape(tf.reshape(y, with_samples(y.shape[1:])), static + y.shape[1:]) for y in results]
