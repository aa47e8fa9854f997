import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from metatf import SaveError, TargetError, extract, freeze, load, mt, rewrite, save, substitute
from metatf.rules import INFERENCE
from tests.graph.surgery.models import ROWS, assert_serves, checkpoint_shapes
from tests.support import op_counts

SCALAR = tf.TensorSpec([], name="x")


def traced(function):
    return tf.function(function, input_signature=[SCALAR], autograph=False)


def test_a_saved_function_is_frozen_too(classifier, tmp_path):
    tf.saved_model.save(classifier, str(tmp_path / "old"), classifier.serve)
    frozen = freeze(freeze(load(tmp_path / "old")))
    assert "ReadVariableOp" not in op_counts(frozen)
    assert_serves(frozen, tmp_path / "new", {"x": ROWS}, {"logits": classifier.logits(ROWS)})
    encode = tf.saved_model.load(str(tmp_path / "new")).encode
    np.testing.assert_allclose(encode(ROWS), classifier.hidden(ROWS), rtol=1e-5)
    assert checkpoint_shapes(tmp_path / "new") == []


def test_a_function_that_almost_repeats_the_signature_keeps_its_own_results(tmp_path):
    root, specs = tf.Module(), [tf.TensorSpec([], name=name) for name in "ab"]
    root.w, root.v = tf.Variable(2.0), tf.Variable(3.0)
    root.functions = [
        tf.function(each, specs, autograph=False)
        for each in (
            lambda a, b: {"y": a * root.w - b * root.v},
            lambda a, b: b * root.w - a * root.v,
            lambda a, b: a * root.v - b * root.w,
            lambda a, b: a * root.w - a * root.v,
        )
    ]
    tf.saved_model.save(root, str(tmp_path / "old"), root.functions[0])
    save(freeze(load(tmp_path / "old")), tmp_path / "new")
    loaded = tf.saved_model.load(str(tmp_path / "new"))
    assert [float(each(10.0, 1.0)) for each in loaded.functions[1:]] == [-28, 28, -10]


def test_state_that_only_saved_functions_use_stays_with_them(tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    root, offsets = tf.Module(), tf.range(200.0)
    root.w, root.calls, root.version = tf.Variable(2.0), tf.Variable(0.0), tf.Variable(7)
    root.all_variables = [root.w, root.version]
    root.notes = tf.saved_model.Asset(str(tmp_path / "notes.txt"))
    root.table = table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    one = tf.constant(1, tf.int64)
    table.insert(one, 10.0)
    root.tools = {
        "count": traced(lambda x: root.calls.assign_add(x * root.w) + offsets[3]),
        "store": traced(lambda x: (table.insert(one, x), x)[1]),
        "twice": traced(lambda x: tf.cond(x > 0, lambda: x * root.w, lambda: x)),
    }
    tf.saved_model.save(root, str(tmp_path / "old"), traced(lambda x: {"y": x * root.w + table[one]}))
    frozen = freeze(load(tmp_path / "old"))
    assert not frozen.weights
    assert_serves(frozen, tmp_path / "old", {"x": 1.0}, {"y": 12})
    loaded = tf.saved_model.load(str(tmp_path / "old"))
    assert [float(loaded.tools[name](1.0)) for name in ("count", "count", "twice")] == [5, 7, 2]
    loaded.tools["store"](20.0)
    assert loaded.signatures["serving_default"](x=tf.constant(1.0))["y"] == 22
    assert (loaded.version, tf.io.read_file(loaded.notes)) == (7, b"notes")
    assert [int(each) for each in loaded.all_variables] == [7]


def test_a_saved_function_is_not_lost_in_silence(tmp_path):
    root = tf.Module()
    root.w = tf.Variable(2.0, name="w")
    root.tune, root.scale = traced(root.w.assign), traced(lambda x: -tf.sin(x * root.w, "h"))
    tf.saved_model.save(root, str(tmp_path / "old"), traced(lambda x: {"y": tf.sin(x * root.w, "h")}))
    model = load(tmp_path / "old")
    with pytest.raises(TargetError, match="saved function tune.*`signature=`"):
        freeze(model)
    with pytest.raises(TargetError, match="cannot reach the saved function scale"):
        substitute(model, {"h": mt.cos(model["h:0"])})
    with pytest.raises(SaveError, match="has the saved function scale"):
        save(extract(model, {"y": "y"}), tmp_path / "old")
    assert_serves(freeze(model, "serving_default"), tmp_path / "new", {"x": 1.0}, {"y": np.sin(2)})


def test_a_keras_2_model_can_still_be_called_and_its_layers_fold(tmp_path):
    layers = [tf_keras.layers.Dense(4, input_shape=[3], name="x"), tf_keras.layers.BatchNormalization()]
    network = tf_keras.Sequential(layers)
    network.set_weights([np.random.default_rng(0).uniform(1, 2, w.shape) for w in network.weights])
    network.save(str(tmp_path / "old"))
    fast = rewrite(freeze(load(tmp_path / "old")), INFERENCE)
    assert not {"Rsqrt", "Mul"} & set(op_counts(fast))
    with pytest.warns(match="Keras metadata"):
        save(fast, tmp_path / "new")
    assert checkpoint_shapes(tmp_path / "new") == []
    np.testing.assert_allclose(tf.saved_model.load(str(tmp_path / "new"))(ROWS), network(ROWS), atol=1e-5)
    save(fast, tmp_path / "fast.pb")
    assert len(load(tmp_path / "fast.pb").outputs) == 1


@pytest.mark.parametrize("kind", [tf_keras.optimizers.SGD, tf_keras.optimizers.legacy.Adam])
def test_only_the_optimizer_goes_with_the_frozen_variables(kind, tmp_path):
    root = tf.Module()
    root.w, root.biometrics, root.optimizer = tf.Variable(2.0), tf.Variable([7.0]), kind(0.0)
    root.optimizer.apply_gradients([(tf.ones([]), root.w)])
    tf.saved_model.save(root, str(tmp_path), traced(lambda x: {"y": x * root.w}))
    assert_serves(freeze(load(tmp_path)), tmp_path, {"x": 1.0}, {"y": 2})
    assert checkpoint_shapes(tmp_path) == [[1]]
    assert tf.saved_model.load(str(tmp_path)).biometrics == 7


@pytest.mark.parametrize("key", ["x", "y"])
def test_a_function_that_was_traced_apart_follows_a_substitution(key, tmp_path):
    root = tf.Module()
    root.w = tf.Variable(2.0)
    root.same = traced(lambda x: tf.sin(x * root.w))
    root.weight = tf.function(lambda: root.w + 0, [], autograph=False)
    tf.saved_model.save(root, str(tmp_path), traced(lambda x: {"y": tf.sin(x * root.w)}))
    model = load(tmp_path)
    assert_serves(substitute(model, {key: -model[key]}), tmp_path, {"x": 1.0}, {"y": -np.sin(2)})
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose([loaded.same(1.0), loaded.weight()], [-np.sin(2), 2], rtol=1e-6)


@pytest.fixture(scope="module")
def keras_2_model(tmp_path_factory):
    dense = tf_keras.layers.Dense(3, input_shape=[3], kernel_regularizer="l2", name="x")
    layers = [dense, tf_keras.layers.Activation("tanh", name="gate"), tf_keras.layers.Dropout(0.5)]
    network, folder = tf_keras.Sequential(layers, "net"), str(tmp_path_factory.mktemp("keras_2"))
    network.save(folder)
    return network, load(folder)


def substituted_and_loaded(model, replacements, folder):
    with pytest.warns(match="takes no `training=True`"):
        edited = substitute(model, replacements)
    with pytest.warns(match="Keras metadata"):
        save(edited, folder)
    return tf.saved_model.load(str(folder))


def test_no_function_of_a_keras_2_model_keeps_a_substituted_op(keras_2_model, tmp_path):
    network, model = keras_2_model
    gate = model["net/gate/Tanh:0"]
    loaded = substituted_and_loaded(model, {gate: mt.sin(gate.op.inputs[0])}, tmp_path)
    np.testing.assert_allclose(loaded(ROWS), np.sin(network.layers[0](ROWS)), atol=1e-6)
    np.testing.assert_allclose(getattr(loaded, "layer-0")(ROWS), network.layers[0](ROWS), atol=1e-6)
    assert not callable(getattr(loaded, "layer-1"))  # it has no variables, and its own copy of the tanh
    with pytest.raises(ValueError, match="Could not find matching concrete function"):
        loaded(ROWS, training=True)
    with pytest.raises(ValueError, match="lacks the TF-Keras metadata"):
        tf_keras.models.load_model(str(tmp_path))


def test_a_penalty_on_weights_outlasts_a_substitution(keras_2_model, tmp_path):
    network, model = keras_2_model
    kernel = model["net/x/MatMul/ReadVariableOp:0"]
    loaded = substituted_and_loaded(model, {kernel: 2 * kernel}, tmp_path)
    np.testing.assert_allclose(loaded(ROWS), network(2 * np.float32(ROWS)), atol=1e-6)
    np.testing.assert_allclose([loss() for loss in loaded.regularization_losses], network.losses, rtol=1e-6)


def test_no_function_of_a_keras_2_model_misses_a_substituted_input(keras_2_model, tmp_path):
    network, model = keras_2_model
    loaded = substituted_and_loaded(model, {"x_input": -model["x_input"]}, tmp_path)
    np.testing.assert_allclose(loaded(ROWS), network(-np.float32(ROWS)), atol=1e-6)
    assert not hasattr(loaded, "call_and_return_all_conditional_losses")
