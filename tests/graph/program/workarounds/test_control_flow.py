"""An edited conditional or loop can still be differentiated."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import inline, load, rewrite, save
from metatf.rules import SIMPLIFY
from tests.rules.trial import settled
from tests.support import op_counts

SPECS = [tf.TensorSpec([2], tf.float64, "t"), tf.TensorSpec([], tf.bool, "flag")]
T = np.array([0.5, 2.0])


def slope(function):
    t = tf.constant(T)
    with tf.GradientTape() as tape:
        tape.watch(t)
        y = tf.nest.flatten(function(t=t, flag=tf.constant(True)))[0]
    return tape.gradient(y, t)


def cubed(a, b, c, flag):
    return tf.cond(flag, lambda: a * b * c, lambda: a)


@pytest.mark.parametrize("is_saved", [False, True])
def test_merged_arguments_stay_distinct(is_saved, tmp_path):
    function = tf.function(lambda t, flag: cubed(tf.sin(t), tf.sin(t), tf.sin(t), flag), SPECS)
    save(function, tmp_path / "old")
    new, _ = settled(load(tmp_path / "old") if is_saved else function.get_concrete_function(), SIMPLIFY)
    assert op_counts(new)["Sin"] == 1
    if is_saved:
        save(new, tmp_path / "new")
        new = tf.saved_model.load(str(tmp_path / "new")).signatures["serving_default"]
    np.testing.assert_allclose(slope(new), 3 * np.sin(T) ** 2 * np.cos(T))


def test_inlining_a_call_that_takes_one_tensor_twice():
    inner = tf.function(cubed)
    function = tf.function(lambda t, flag: inner(t, t, t, flag), SPECS)
    np.testing.assert_allclose(slope(inline(function.get_concrete_function())), 3 * T**2)


def test_a_custom_gradient_in_a_branch_may_read_a_tensor_from_outside():
    @tf.function(input_signature=SPECS)
    def function(t, flag):
        outside = tf.exp(t) * 1

        @tf.custom_gradient
        def steep(u):
            return 2 * u, lambda upstream: upstream * outside

        return tf.cond(flag, lambda: steep(outside) * 1, lambda: t)

    new = rewrite(function.get_concrete_function(), SIMPLIFY)
    assert op_counts(new)["Mul"] == 1
    np.testing.assert_allclose(slope(new), np.exp(T) ** 2)


def test_an_inlined_loop_that_waits_for_an_assignment():
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        t, scale = v1.placeholder(tf.float64, [2], "t"), tf.Variable(np.float64(1))

        @tf.function
        def squared_and_scaled(t):
            scale.assign(3)
            return tf.while_loop(lambda i, y: i < 1, lambda i, y: (i + 1, y * y * scale), [0, t])[1]

        tf.identity(squared_and_scaled(t), "y")
    new = inline(graph)
    assert "While" in [op.type for op in new.get_operations()]
    with new.as_default(), v1.Session() as session:
        sources = [new.get_tensor_by_name("t:0"), *v1.trainable_variables()]
        gradients = tf.gradients(new.get_tensor_by_name("y:0"), sources)
        session.run(v1.global_variables_initializer())
        y, (by_t, by_scale) = session.run(["y:0", gradients], {"t:0": T})
    np.testing.assert_allclose([y, by_t], [3 * T**2, 6 * T])
    np.testing.assert_allclose(by_scale, np.sum(T**2))
