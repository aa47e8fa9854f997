"""Two casts to 16 bits stay two, so that their gradients are added in the wider dtype."""

import pytest
import tensorflow as tf

from metatf import rewrite
from metatf.rules import SIMPLIFY
from tests.support import op_counts


@pytest.mark.parametrize(("dtype", "casts"), [(tf.float16, 4), (tf.float64, 2)])
def test_large_gradients_stay_finite(dtype, casts):
    @tf.function(input_signature=[tf.TensorSpec([])])
    def twice(x):
        first, second = (tf.cast(tf.sin(tf.cast(x * 1, dtype)), tf.float32) for _ in range(2))
        return first * 40_000 + second * 30_000

    new, x = rewrite(twice, SIMPLIFY), tf.constant(0.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = new(x)
    counts = op_counts(new.get_concrete_function())
    assert (counts["Cast"], counts["Mul"]) == (casts, 2)
    assert tape.gradient(y, x) == 70_000
