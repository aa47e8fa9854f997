"""A call stays closed if its ops would give other values outside it."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import MetaTFError, add_outputs, freeze, inline, rewrite, substitute
from metatf.rules import PORTABLE
from tests.support import op_counts

ZEROS = np.zeros(2, np.float32)


@pytest.fixture(scope="module")
def seeded():
    compiled = tf.function(
        lambda a, b: tf.add(a + b, tf.random.stateless_normal([2], [1, 2]), "h"), jit_compile=True
    )
    plain = tf.function(tf.math.log1p)
    specs = [tf.TensorSpec([2], name=name) for name in "ab"]
    return tf.function(lambda a, b: compiled(plain(a), b), autograph=False).get_concrete_function(*specs)


@pytest.mark.parametrize("edit", [inline, freeze, lambda f: rewrite(f, PORTABLE)])
def test_a_compiled_call_keeps_its_seeded_values(seeded, edit):
    new = edit(seeded)
    assert op_counts(new) != op_counts(seeded)
    np.testing.assert_array_equal(new(ZEROS, ZEROS), seeded(ZEROS, ZEROS))


def test_it_does_so_when_an_argument_becomes_a_constant(seeded):
    np.testing.assert_array_equal(substitute(seeded, {"b": ZEROS})(ZEROS, ZEROS), seeded(ZEROS, ZEROS))


def test_a_tensor_inside_it_is_out_of_reach(seeded):
    with pytest.raises(MetaTFError, match="XLA"):
        add_outputs(seeded, {"h": "h"})


IMAGES = tf.reshape(tf.range(1.0, 33), [1, 2, 4, 4])

ONLY_IN_XLA = {
    "dtype": lambda a: tf.math.lgamma(tf.cast(a, tf.bfloat16)),
    "channels first": lambda a: tf.nn.max_pool2d(a, 2, 2, "SAME", data_format="NCHW"),
    "groups in three dimensions": lambda a: tf.nn.conv3d(a[None], tf.ones([1, 1, 1, 2, 2]), [1] * 5, "SAME"),
    "six axes": lambda a: tf.reshape(a, [2, 1, 4, 1, 4, 1]) + tf.reshape(a, [1, 2, 1, 4, 1, 4]),
}


@pytest.mark.parametrize("name", ONLY_IN_XLA)
def test_a_compiled_call_stays_if_only_xla_can_run_one_of_its_ops(name):
    compiled = tf.function(ONLY_IN_XLA[name], jit_compile=True, autograph=False)
    written = tf.function(lambda a: compiled(tf.math.log1p(a)), autograph=False).get_concrete_function(IMAGES)
    portable = rewrite(written, PORTABLE)
    types = {op.type for op in portable.graph.get_operations()}
    assert "PartitionedCall" in types
    assert "Log1p" not in types
    np.testing.assert_allclose(np.float32(portable(IMAGES)), np.float32(written(IMAGES)), rtol=1e-5)
