import pytest
import tensorflow as tf

from metatf import mt
from metatf.meta.facts import flops_of
from tests.support import placeholder

CASES = {
    "matmul": (tf.matmul, [[3, 4], [4, 5]], 120),
    "transposed": (lambda a, b: tf.matmul(a, b, transpose_a=True), [[4, 3], [4, 5]], 120),
    "broadcast batch": (tf.matmul, [[7, 3, 4], [4, 5]], 840),
    "einsum": (lambda a, b: tf.einsum("...ij,kj->...ik", a, b), [[7, 3, 4], [5, 4]], 840),
    "outer": (lambda a, b: tf.einsum("i,j->ij", a, b), [[3], [5]], 15),
    "sum before product": (lambda a, b: tf.einsum("ij,k->k", a, b), [[3, 4], [5]], 17),
    "trace": (lambda a: tf.einsum("ii->", a), [[6, 6]], 6),
    "groups": (lambda x, w: tf.nn.conv2d(x, w, 2, "SAME"), [[1, 8, 8, 4], [3, 3, 2, 6]], 2 * 16 * 6 * 18),
    "depthwise": (
        lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME"),
        [[1, 8, 8, 4], [3, 3, 4, 2]],
        2 * 64 * 8 * 9,
    ),
    "transposed convolution": (
        lambda x, w: tf.nn.conv2d_transpose(x, w, [1, 8, 8, 2], 2),
        [[1, 4, 4, 6], [3, 3, 2, 6]],
        2 * 16 * 6 * 18,
    ),
    "broadcast": (tf.add, [[3, 1], [5]], 15),
    "reduction": (lambda a: tf.reduce_sum(a, 0), [[3, 5]], 15),
    "open size": (tf.tanh, [[None, 5]], 5),
    "moves data": (tf.transpose, [None], 0),
    "open rank": (tf.tanh, [None], None),
    "no formula": (tf.linalg.sqrtm, [[2, 2]], None),
}


@pytest.mark.parametrize("case", CASES)
def test_flops_of_one_op(case):
    function, shapes, expected = CASES[case]
    with tf.Graph().as_default():
        assert flops_of(mt(function(*map(placeholder, shapes))).op) == expected
