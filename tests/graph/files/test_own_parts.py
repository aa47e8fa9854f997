import keras
import numpy as np
import pytest
import tensorflow as tf

from metatf import compose, extract, freeze, inline, load, save
from tests.graph.surgery.models import assert_serves, exported, version1_export
from tests.support import placeholder, v1

SECRET = np.float32([1234.5, 6789.25])
PAIR = tf.TensorSpec([2], name="x")


def holds(folder, content):
    return any(content in path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", ["plain", "compiled", "branch", "loop"])
def test_a_part_has_only_its_own_weights(kind, tmp_path):
    private, public = tf.Variable(SECRET), tf.Variable([1.0, 2.0])

    def heads(x):
        return {"a": x * private + SECRET, "y": x * public}

    function = {
        "plain": heads,
        "compiled": tf.function(heads, jit_compile=True),
        "branch": lambda x: tf.cond(x[0] > 0, lambda: heads(x), lambda: heads(-x)),
        "loop": lambda x: tf.while_loop(
            lambda _: True, lambda _: [heads(x)], [{"a": x, "y": x}], maximum_iterations=2
        )[0],
    }[kind]
    model = exported(tmp_path / "old", lambda x: function(x), PAIR, weights=[private, public])
    assert_serves(extract(model, {"y": "y"}), tmp_path / "new", {"x": [3.0, 4.0]}, {"y": [3, 8]})
    assert not holds(tmp_path / "new", SECRET.tobytes())


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    """A function with a private head and a public one, and its SavedModel."""
    private, public = tf.Variable(SECRET), tf.Variable([1.0, 2.0])
    function = tf.function(lambda x: {"a": x * private, "y": x * public}, [PAIR], autograph=False)
    return function, exported(tmp_path_factory.mktemp("heads"), function, PAIR, weights=[private, public])


def passed_on():
    return tf.function(lambda x: {"y": x}, [PAIR])


def keras_heads():
    x = keras.Input(batch_shape=[2], name="x")
    layers = {key: keras.layers.PReLU(name=key) for key in "ay"}
    negated = -keras.ops.expand_dims(x, 0)  # so that each layer multiplies by its weights
    model = keras.Model(x, {key: -layer(negated)[0] for key, layer in layers.items()})
    model.set_weights([SECRET, np.float32([1, 2])])
    return model


@pytest.mark.parametrize(
    "cut",
    [
        lambda _, model: extract(freeze(model), {"y": "y"}),
        lambda _, model: extract(inline(model), {"y": "y"}),
        lambda _, model: compose(model, lambda y: {"y": y}),
        lambda function, _: compose(function, passed_on(), {"y": "x"}),
        lambda function, _: compose(function.python_function, passed_on(), {"y": "x"}),
        lambda *_: compose(keras_heads(), passed_on(), {"y": "x"}),
    ],
    ids=["frozen", "inlined", "joined", "joined functions", "from Python", "from Keras"],
)
def test_a_head_that_is_left_out_takes_its_weights_along(heads, cut, tmp_path):
    assert_serves(cut(*heads), tmp_path, {"x": [3.0, 4.0]}, {"y": [3, 8]})
    assert not holds(tmp_path, SECRET.tobytes())


def test_a_check_of_another_head_does_not_bring_its_weights(tmp_path):
    w = tf.Variable(SECRET)
    model = exported(
        tmp_path / "old", lambda x: {"a": tf.debugging.check_numerics(x * w, ""), "y": -x}, PAIR, w=w
    )
    assert_serves(extract(model, {"y": "y"}), tmp_path / "new", {"x": [3.0, 4.0]}, {"y": [-3, -4]})
    assert not holds(tmp_path / "new", SECRET.tobytes())


def test_a_part_has_no_values_that_only_initializers_and_notes_held(tmp_path):
    def build():
        x, first = placeholder([], "x"), v1.Variable(tf.constant(SECRET)[0])
        v1.add_to_collection("notes", "a private note")
        return {"x": x}, {"y": x * first}

    part = extract(version1_export(tmp_path / "old", build), {"y": "y"})
    assert_serves(part, tmp_path / "new", {"x": 1.0}, {"y": SECRET[0]})
    assert not holds(tmp_path / "new", SECRET.tobytes()) and not holds(tmp_path / "new", b"private")


def test_a_part_keeps_the_default_of_an_input(tmp_path):
    function = tf.function(lambda x, k=tf.constant(3.0): {"y": x * k}, [PAIR, tf.TensorSpec([], name="k")])  # noqa: B008
    tf.saved_model.save(tf.Module(), str(tmp_path), function)
    assert list(extract(load(tmp_path), {"y": "y"}).signatures["serving_default"].defaults) == ["k"]


def test_no_input_is_fetched_since_serving_refuses_that(tmp_path):
    with tf.Graph().as_default():
        save({"same": placeholder([], "x")}, tmp_path)
    signature = load(tmp_path).signatures["serving_default"]
    assert signature.outputs["same"].name != signature.inputs["x"].name
    assert_serves(load(tmp_path), tmp_path, {"x": 2.0}, {"same": 2})


def test_what_lay_beside_the_source_stays_behind(tmp_path):
    w, old = tf.Variable(2.0), tmp_path / "old"
    exported(old, lambda x: {"y": x * w}, PAIR, w=w)
    for name in (
        ".env",
        "assets/.env",
        "variables/older.index",
        "variables/backup/older.index",
        "assets.extra/card",
        "assets/more",
    ):
        (old / name).parent.mkdir(exist_ok=True, parents=True)
        (old / name).write_text("own" if name.endswith(("card", "more")) else "stray")
    (old / "assets/link").symlink_to(old / ".env")
    for name, model in {"whole": freeze(load(old)), "part": extract(load(old), {"y": "y"})}.items():
        assert_serves(model, tmp_path / name, {"x": [1.0, 2.0]}, {"y": [2, 4]})
        assert not holds(tmp_path / name, b"stray")
        assert {(tmp_path / name / each).exists() for each in ("assets/more", "assets.extra/card")} == {
            name == "whole"
        }


def test_sparse_and_ragged_outputs_are_cut_out_whole(tmp_path):
    def function(x):
        return {
            "rows": tf.RaggedTensor.from_row_lengths(x, [0, 2]),
            "cells": tf.sparse.from_dense(x),
            "z": -x,
        }

    save(extract(exported(tmp_path / "old", function, PAIR), {"a": "rows", "b": "cells"}), tmp_path / "new")
    results = tf.saved_model.load(str(tmp_path / "new")).signatures["serving_default"](
        tf.constant([0.0, 3.0])
    )
    assert (results["a"].to_list(), results["b"].values.numpy().tolist()) == ([[], [0, 3]], [3])


def test_no_nested_result_takes_the_key_of_another(tmp_path):
    function = tf.function(lambda x: {"a": [x], "a/0": -x}, [PAIR], autograph=False)
    assert_serves(function, tmp_path, {"x": [1.0, 2.0]}, {"a/0": [1, 2], "a/0_1": [-1, -2]})


def test_input_keys_keep_their_case_where_results_are_nested(tmp_path):
    function = tf.function(lambda X, b: {"heads": [X, b["Y"]]})
    save(
        function.get_concrete_function(tf.TensorSpec([]), {"Y": tf.TensorSpec([], name="Y")}),
        tmp_path / "new",
    )
    assert sorted(load(tmp_path / "new").signatures["serving_default"].inputs) == ["X", "Y"]
