"""`record`."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

from metatf import (
    Rule,
    TargetError,
    clear_execution_callbacks,
    find,
    find_variables,
    mt,
    profile,
    record,
    rewrite,
    tf_dprint,
    var,
)
from tests.support import op_counts

x, y = var("x"), var("y")
SOFTPLUS = Rule(mt.log(1.0 + mt.exp(x)), mt.softplus(x))


def naive_softplus(t):
    return tf.math.log(tf.exp(t) + 1.0)


def test_a_recorded_term_matches_and_reifies_to_its_tensor():
    a = tf.constant([1.0, 2.0])
    with record() as r:
        b = tf.sin(a)
        c = b * b
    (match,) = find(r[c], x * x)
    assert match[x].reify() is b
    assert r[c].reify() is c
    assert r[a].op.type == "Const"
    assert (r[c].dtype, r[c].shape) == (tf.float32, [2])
    assert r[{"both": (b, c)}] == {"both": (r[b], r[c])}


def test_a_rewritten_recording_runs_again():
    with record() as r:
        loss = tf.reduce_sum(naive_softplus(tf.constant([100.0, 0.0])))
    stable = rewrite(r[loss], SOFTPLUS)
    assert op_counts(stable)["Softplus"] == 1
    assert np.isinf(loss)
    np.testing.assert_allclose(stable.reify(), 100 + np.log(2), rtol=1e-6)


def test_a_rule_reaches_into_the_functions_that_were_called():
    inner = tf.function(naive_softplus)
    outer = tf.function(lambda t: tf.cond(t > 0, lambda: inner(t), lambda: t) * 2)
    with record() as r:
        result = outer(tf.constant(100.0)) + 1
    inner = outer = None
    gc.collect()
    assert op_counts(r[result])["Log"] == 1
    assert float(rewrite(r[result], SOFTPLUS).reify()) == 201


def test_ops_have_the_names_that_a_graph_gives_them():
    def build():
        with tf.name_scope("net"):
            return tf.sin(tf.sin(tf.constant(1.0)), name="out"), tf.sin(2.0)

    with record() as r:
        eager = build()
    with tf.Graph().as_default():
        assert [term.name for term in r[eager]] == [tensor.name for tensor in build()]


def test_attrs_and_outputs_are_kept():
    with record() as r:
        _, right = tf.split(tf.matmul(tf.eye(2), [[1.0, 2.0], [3.0, 4.0]], transpose_b=True), 2)
    assert r[right].value_index == 1
    assert not find(r[right], mt.matmul(x, y))
    assert find(r[right], mt.matmul(x, y, transpose_b=True))


def test_draws_and_reads_stay_apart_and_keep_their_values():
    v = tf.Variable(1.0)
    with record() as r:
        first = v + 0
        v.assign(5.0)
        change = (v + 0) - first
        noise = tf.random.uniform([]) - tf.random.uniform([])
        total = tf.abs(change + noise + 10)
    assert not find(r[total], x - x)
    assert "AssignVariableOp" in [op.type for op in r.ops]
    v.assign(-50.0)
    rewritten = rewrite(r[total], Rule(mt.abs(x), mt.relu(x)))
    assert rewritten.op.type == "Relu"
    assert float(rewritten.reify()) == float(total)


def test_a_recording_knows_its_variables():
    weight, fixed, _ = tf.Variable(2.0), tf.Variable(3.0, trainable=False), tf.Variable(4.0)
    with record() as r:
        new = tf.Variable(5.0, trainable=False)
        result = weight * fixed.assign_add(1) + tf.function(lambda: new * weight)()
    assert sorted(map(id, find_variables(r[result]))) == sorted(map(id, [weight, fixed, new]))


def test_recording_leaves_gradients_alone_and_sees_them():
    v, f = tf.Variable(3.0), tf.function(tf.square)
    with record() as r:
        with tf.GradientTape() as tape:
            loss = tf.sin(v) + f(v)
        gradient = tape.gradient(loss, v)
    np.testing.assert_allclose(gradient, np.cos(3) + 6, rtol=1e-6)
    assert op_counts(r[gradient])["Cos"] == 1


def test_datasets_strings_and_python_functions_can_be_recorded():
    with record() as r:
        items = list(tf.data.Dataset.range(3).map(lambda i: i * 2))
        text = tf.strings.join([tf.as_string(items[2]), "!"])
        doubled = tf.py_function(lambda t: t * 2, [items[1]], tf.int64)
    assert r[text].reify().numpy() == b"4!"
    assert op_counts(r[text])["IteratorGetNext"] == 1
    assert r[doubled].op.type == "EagerPyFunc"


def test_recordings_nest_and_outlast_clearing_the_callbacks():
    with record() as outer:
        a = tf.sin(1.0)
        clear_execution_callbacks()
        with record() as inner:
            b = tf.cos(a)
    assert (outer[a].op.type, inner[a].op.type) == ("Sin", "Const")
    assert outer[b].op.type == inner[b].op.type == "Cos"


def test_a_tensor_that_was_not_recorded_says_so():
    with record() as r:
        tf.sin(1.0)
    later = tf.sin(1.0)
    assert later not in r
    with pytest.raises(KeyError, match="inside the `with record"):
        r[later]
    with pytest.raises(TargetError, match="not a float"):
        r[1.0]
    with tf.Graph().as_default(), pytest.raises(TargetError, match="eager code"), record():
        pass


def test_a_dropped_recording_frees_its_tensors():
    with record() as r:
        alive = weakref.ref(tf.sin(1.0))
    assert alive() is not None
    del r
    gc.collect()
    assert alive() is None


class Mixer(tf.keras.layers.Layer):
    def build(self, shape):
        self.weight = self.add_weight(shape=(shape[-1] + 6, 3), initializer="ones")

    def call(self, inputs):
        with tf.name_scope("features"):
            wave = tf.sin(tf.linspace([0.0, 1.0], [3.0, 4.0], 4, axis=1))
            features = tf.concat([inputs, wave, tf.random.normal([2, 2], seed=7)], 1)
        with tf.name_scope("choice"):
            return tf.argmax(tf.matmul(features, self.weight), 1)


def test_a_custom_keras_layer_is_recorded_printed_and_profiled_by_scope(capsys):
    layer, inputs = Mixer(name="mixer"), tf.ones([2, 5])
    with record() as r:
        choice = layer(inputs)
    tf_dprint(r[choice], depth_upper=30)
    printed = capsys.readouterr().out
    for op_type in ("ArgMax", "MatMul", "ConcatV2", "Sin", "RandomStandardNormal", "ReadVariableOp"):
        assert f"Tensor({op_type})" in printed
    assert '"mixer/choice/ArgMax:0"' in printed
    for result in profile(lambda: layer(inputs), runs=2), profile(r[choice], runs=2):
        assert {"mixer/features", "mixer/choice"} <= {row.name for row in result.by_scope(2)}
    traced = {row.name.rpartition("/")[2] for row in profile(layer, inputs, runs=2).by_scope(2)}
    assert {"features", "choice"} <= traced
