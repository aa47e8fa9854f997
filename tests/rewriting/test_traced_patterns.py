"""A pattern that was traced with unknown shapes matches the traces that known ones give."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import Rule, TermError, find, mt, rewrite, var

x, y = var("x"), var("y")

FUNCTIONS = {
    "norm": tf.norm,
    "transpose": tf.transpose,
    "matrix_transpose": tf.linalg.matrix_transpose,
    "product": lambda t: tf.matmul(t, t, transpose_b=True),
    "zeros": lambda t: tf.maximum(t, tf.zeros_like(t)),
    "mean": lambda t: tf.reduce_sum(t) / tf.cast(tf.size(t), t.dtype),
    "flatten": lambda t: tf.reshape(t, [tf.shape(t)[0], -1]),
    "dropout": lambda t: tf.nn.dropout(t, 0.1),
    "sort": tf.sort,
    "cross_entropy": lambda t: tf.nn.sigmoid_cross_entropy_with_logits(t, t),
}


def traced(function, *shapes, dtype=tf.float32):
    specs = [tf.TensorSpec(shape, dtype) for shape in shapes]
    return tf.function(function, autograph=False).get_concrete_function(*specs)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_pattern_matches_every_shape_and_precision(name):
    pattern = mt(FUNCTIONS[name])(x)
    for shape, dtype in [([40, 40], tf.float32), ([None, 4], tf.float32), ([2, 3, 4], tf.float64)]:
        (match,) = find(traced(FUNCTIONS[name], shape, dtype=dtype), pattern)
        assert match[x].op.type == "Placeholder"


@pytest.mark.parametrize(
    ("pattern", "other"),
    [
        (mt(tf.transpose)(x), lambda t: tf.transpose(t, [0, 2, 1])),
        (mt.maximum(x, mt.zeros_like(x)), lambda t: tf.maximum(t, tf.ones_like(t))),
        (mt.maximum(x, mt.zeros_like(x)), lambda t: tf.maximum(t, tf.zeros([5, 2, 2, 2]))),
        (mt.maximum(x, mt.zeros_like(y)), lambda t: tf.maximum(t, tf.zeros_like(t))),  # no tensor for y
        (mt.reshape(x, mt.shape(x)), lambda t: tf.reshape(t, [1, 4, 2])),
    ],
)
def test_another_constant_does_not_match(pattern, other):
    assert not find(traced(other, [2, 2, 2]), pattern)


def test_a_complex_transpose_is_no_adjoint():
    pattern = mt(lambda t: tf.matmul(t, t, adjoint_b=True))(x)
    assert find(traced(FUNCTIONS["product"], [2, 2]), pattern)
    assert not find(traced(FUNCTIONS["product"], [2, 2], dtype=tf.complex64), pattern)
    assert not find(traced(lambda t: t @ t, [2, 2]), pattern)


def test_a_written_batched_product_is_only_that():
    assert not find(traced(lambda t: t @ t, [2, 2]), mt.BatchMatMulV2(x, y))


def test_a_called_function_matches_with_its_sizes_folded():
    def calling(inner):
        return lambda t: tf.sin(tf.function(inner, autograph=False)(t))

    pattern = mt(calling(lambda t: tf.reduce_sum(t)))(x)
    assert len(find(traced(calling(lambda t: tf.reduce_sum(t)), [2, 3]), pattern)) == 1
    assert not find(traced(calling(lambda t: tf.reduce_sum(t, [0])), [2, 3]), pattern)


def test_a_rule_rewrites_the_static_form():
    before = traced(lambda a, b: tf.maximum(a @ b, tf.zeros_like(a @ b)), [2, 3], [3, 2])
    product = mt(tf.matmul)(x, y)
    after = rewrite(before, Rule(mt.maximum(product, mt.zeros_like(product)), mt.relu(x @ y)))
    a, b = tf.random.normal([2, 3], seed=1), tf.random.normal([3, 2], seed=2)
    assert find(after, mt.relu(x)) and not find(after, mt.maximum(x, y))
    np.testing.assert_allclose(after(a, b), before(a, b), rtol=1e-5)


def test_a_function_that_needs_a_rank_says_what_to_do():
    with pytest.raises(TermError, match="call it on the matched tensor"):
        mt(lambda t: t * (t.shape.rank - 1))(x)
