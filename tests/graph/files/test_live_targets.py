"""A graph, tensors, a function or a Keras model, saved as a SavedModel, serves in both loaders."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from metatf import Rule, SaveError, load, mt, rewrite, save, var
from tests.loaders import served
from tests.support import placeholder, v1

x = var("x")


def table_of(path, words):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(words))
    return tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(path), tf.string, -2, tf.int64, -1), -1
    )


KINDS = {
    "graph": lambda y: y.graph,
    "graph_def": lambda y: y.graph.as_graph_def(),
    "meta_graph_def": lambda y: v1.train.export_meta_graph(graph=y.graph),
    "tensor": lambda y: y,
    "rewritten": lambda y: rewrite(y.graph, Rule(x * 10, 10 * x), once=True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_tables_are_saved_with_their_initializers_and_files(kind, tmp_path):
    files = tmp_path / "a" / "words.txt", tmp_path / "b" / "words.txt"
    with tf.Graph().as_default():
        t = placeholder([None], "t", tf.string)
        listed = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["b"], np.int64([700])), 0)
        first, second = table_of(files[0], "ab"), table_of(files[1], "cdb")
        target = KINDS[kind](tf.identity(first[t] * 10 + second[t] + listed[t], "y"))
    save(target, tmp_path / "model")
    for file in files:
        file.unlink()
    assert served(tmp_path / "model", t=["b"]) == {"y": [712]}
    with pytest.raises(SaveError, match="names a file that is not there.*words.txt"):
        save(target, tmp_path / "other")


def test_a_table_that_nothing_fills_is_refused(graph, tmp_path):
    y = table_of(tmp_path / "words.txt", "ab")[placeholder([], "t", tf.string)]
    part = v1.graph_util.extract_sub_graph(graph.as_graph_def(), [y.op.name])
    with pytest.raises(SaveError, match="nothing in the graph fills its table"):
        save(part, tmp_path / "model")


def test_a_function_is_saved_with_its_tables_assets_and_constants(tmp_path):
    table, large = table_of(tmp_path / "words.txt", "ab"), tf.range(1000, dtype=tf.int64) * 2
    counts = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    counts.insert("b", np.int64(40))
    (tmp_path / "note.txt").write_text("hello")
    note = tf.saved_model.Asset(tmp_path / "note.txt")

    @tf.function(input_signature=[tf.TensorSpec([], tf.string)])
    def f(t):
        return {"y": large[table[t]] + counts.lookup(t), "note": tf.io.read_file(note)}

    save(f, tmp_path / "model")
    loaded = tf.saved_model.load(str(tmp_path / "model"))
    save(loaded.signatures["serving_default"], tmp_path / "again")
    for name in "words.txt", "note.txt":
        (tmp_path / name).unlink()
    assert served(tmp_path / "model", t="b") == {"y": 42, "note": b"hello"}
    (tmp_path / "model").rename(tmp_path / "moved")
    assert served(tmp_path / "again", t="b") == {"y": 42, "note": b"hello"}


Pair = collections.namedtuple("Pair", "low high")


@pytest.mark.parametrize("as_terms", [False, True])
@pytest.mark.parametrize(
    ("nest", "expected"),
    [
        (lambda a, b: {"features": a, "logits": b}, {"features": 2, "logits": -2}),
        (lambda a, b: {"t": a, "same": a, "deep": [b]}, {"t": 2, "same": 2, "deep/0": -2}),
        (lambda a, b: Pair(b, a), {"low": -2, "high": 2}),
        (lambda a, b: [a, b], {"Relu": 2, "Neg": -2}),
    ],
)
def test_tensors_keep_their_keys(nest, expected, as_terms, tmp_path):
    with tf.Graph().as_default():
        hidden = tf.nn.relu(placeholder([], "t"))
        pair = (mt(hidden), -mt(hidden)) if as_terms else (hidden, -hidden)
    save(nest(*pair), tmp_path)
    assert served(tmp_path, t=2.0) == expected


def test_nested_results_and_every_trace_are_saved(tmp_path):
    f = tf.function(lambda t, k: {"heads": [t * k, -t], "nothing": None})
    f(tf.constant(1.0), 2), f(tf.constant(1.0), 3)
    save(f, tmp_path)
    assert served(tmp_path, t=5.0) == {"heads/0": 10, "heads/1": -5}
    assert served(tmp_path, "trace_1", t=5.0) == {"heads/0": 15, "heads/1": -5}


def test_a_meta_graph_without_its_checkpoint_serves_or_is_refused(tmp_path):
    save(tf.function(tf.abs).get_concrete_function(tf.TensorSpec([], name="t")), tmp_path / "model")
    save(load(tmp_path / "model").as_meta_graph_def(), tmp_path / "bare")
    assert served(tmp_path / "bare", t=-2.0) == {"output_0": 2}


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_keras_model_keeps_the_names_of_its_inputs_and_outputs(library, is_rewritten, tmp_path):
    pixels, shift = library.Input([2], name="pixels"), library.Input([1], name="shift")
    hidden = library.layers.Dropout(0.5)(library.layers.Dense(1, "relu", kernel_initializer="ones")(pixels))
    model = library.Model([pixels, shift], {"score": library.layers.Add()([hidden, shift])})
    save(rewrite(model, Rule(mt.relu(x), mt.abs(x))) if is_rewritten else model, tmp_path)
    assert served(tmp_path, pixels=[[1.0, 2.0]], shift=[[4.0]]) == {"score": [[7]]}
