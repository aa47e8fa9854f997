import numpy as np
import tensorflow as tf

from metatf import freeze, mt, substitute
from tests.graph.surgery.models import assert_serves, exported

SPEC = tf.TensorSpec([], name="x")


def scaled(folder, value):
    weight = tf.Variable(value, name="weight")
    return freeze(exported(folder, lambda x: {"y": tf.multiply(x, weight, name="h") + 1}, SPEC, w=weight))


def test_an_op_is_not_taken_for_its_namesake(tmp_path):
    model, other = scaled(tmp_path / "a", 2.0), scaled(tmp_path / "b", 3.0)
    for new in other["h:0"], mt.Mul(model["x"], 3.0, name="h"):
        assert_serves(substitute(model, {"h": new}), tmp_path / "new", {"x": 1.0}, {"y": 4.0})


def test_a_function_and_its_caller_change_at_once(tmp_path):
    count = tf.Variable(0.0)
    inner = tf.function(lambda x: tf.multiply(x, count.assign_add(1.0), name="inner"))
    model = exported(tmp_path / "old", lambda x: {"y": tf.add(inner(x), 1.0, name="outer")}, SPEC, c=count)
    new = substitute(model, {name: model[f"{name}:0"] * 10.0 for name in ("inner", "outer")})
    assert_serves(new, tmp_path / "new", {"x": 1.0}, {"y": 110.0})


def test_a_replacement_may_use_a_tensor_behind_a_custom_gradient():
    function = tf.function(lambda t: tf.identity(tf.nn.silu(t * 2), "gate") + 1)
    trace = function.get_concrete_function(tf.TensorSpec([2]))
    new, t = substitute(trace, {"gate": mt(trace)["gate:0"] * 3}), tf.constant([0.5, -1.0])
    np.testing.assert_allclose(new(t), 3 * tf.nn.silu(t * 2) + 1, rtol=1e-6)
