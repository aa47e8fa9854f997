import numpy as np
import pytest
import tensorflow as tf

from metatf import freeze, inline, rewrite
from metatf.rules import SIMPLIFY


def in_a_loop(read, a):
    return tf.while_loop(lambda i, b: i < 2, lambda i, b: (i + 1, read(b)), (0, a))[1]


PLACES = {
    "body": lambda read, a: read(a),
    "call": lambda read, a: tf.function(read, autograph=False)(a),
    "branch": lambda read, a: tf.cond(a[0] > 0, lambda: read(a), lambda: a),
    "loop": in_a_loop,
    "after a loop": lambda read, a: read(in_a_loop(read, a)),
}


@pytest.mark.parametrize("edit", [inline, freeze, lambda function: rewrite(function, SIMPLIFY)])
@pytest.mark.parametrize("place", PLACES)
def test_a_variable_may_be_read_by_gather_nd(place, edit):
    table = tf.Variable([[1.0, 2], [3, 4]])

    def read(a):
        return a * 1.0 + table.gather_nd([1])

    a = tf.ones([2])
    old = tf.function(lambda a: PLACES[place](read, a), autograph=False).get_concrete_function(a)
    np.testing.assert_array_equal(edit(old)(a), old(a))
