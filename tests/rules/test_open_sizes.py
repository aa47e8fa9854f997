"""`SIMPLIFY` follows sizes that are open, and takes two for equal only if they come from one axis."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import rewrite
from metatf.rules import SIMPLIFY
from tests.rules.trial import Loose, normal, trial
from tests.support import op_counts

shape = tf.shape
SEQUENCES = Loose(normal(2, 3, 4), [None, None, 4])

IDLE = {
    "its input's shape": lambda x, y: tf.reshape(y, shape(x)),
    "in int64": lambda x, y: tf.reshape(y, shape(x, tf.int64)),
    "packed sizes": lambda x, y: tf.reshape(y, [shape(x)[0], shape(x)[1], 4]),
    "joined sizes": lambda x, y: tf.reshape(y, tf.concat([shape(x)[:-1], [4]], 0)),
    "flattened and back": lambda x, y: tf.reshape(tf.reshape(y, [tf.reduce_prod(shape(x)[:2]), 4]), shape(x)),
    "broadcast": lambda x, y: tf.broadcast_to(y, shape(x)),
    "tiled once": lambda x, y: tf.tile(y, [1, 1, 1]),
    "zeros_like": lambda x, y: y + tf.zeros_like(x),
    "zeros of its shape": lambda x, y: y + tf.zeros(shape(x)),
    "cast zeros": lambda x, y: y + tf.cast(tf.zeros_like(x > 0), tf.float32),
    "zeros in add_n": lambda x, y: tf.add_n([tf.zeros_like(x), y]),
    "ones for each example": lambda x, y: y * tf.ones([shape(x)[0], 1, 4]),
}


@pytest.mark.parametrize("case", IDLE)
def test_what_keeps_an_open_shape_goes(case):
    result = trial(SIMPLIFY, lambda x: IDLE[case](x, tf.tanh(x)), SEQUENCES)
    assert result.ops == {"Tanh": 1}
    result.assert_equal()


@pytest.mark.parametrize(
    ("build", "op_type"),
    [
        (lambda x, other: tf.reshape(x, [shape(x)[1], shape(x)[0], 4]), "Reshape"),
        (lambda x, other: tf.broadcast_to(x, shape(other)), "BroadcastTo"),
        (lambda x, other: tf.tile(x, [2, 1, 1]), "Tile"),
        (lambda x, other: x + tf.zeros_like(other), "AddV2"),
    ],
)
def test_sizes_from_two_axes_may_differ(build, op_type):
    result = trial(SIMPLIFY, build, Loose(normal(1, 3, 4), SEQUENCES.shape), SEQUENCES)
    assert result.ops[op_type] == 1
    result.assert_equal()


def test_sizes_are_followed_through_calls():
    squashed, sizes = tf.function(tf.tanh, autograph=False), tf.function(shape, autograph=False)
    function = tf.function(lambda x: tf.reshape(squashed(x), sizes(x)) + tf.zeros_like(x), autograph=False)
    old = function.get_concrete_function(tf.TensorSpec(SEQUENCES.shape))
    new = rewrite(old, SIMPLIFY)
    assert not {"Reshape", "AddV2"} & set(op_counts(new))
    np.testing.assert_array_equal(new(SEQUENCES.value), old(SEQUENCES.value))
