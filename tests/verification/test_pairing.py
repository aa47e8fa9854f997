"""`verify` pairs inputs, outputs and signatures as the callers of two targets would."""

import pytest
import tensorflow as tf

from metatf import load, rename_signature, verify
from tests.support import placeholder, v1
from tests.verification.test_coverage import Spec, exported, traced

SWAP = {"a": "b", "b": "a"}


def stored(folder, kind, signatures):
    """The default graph as a version 1 SavedModel or a `.meta` file."""
    build = v1.saved_model.predict_signature_def
    definitions = {key: build(inputs, outputs) for key, (inputs, outputs) in signatures.items()}
    if kind == "meta graph":
        meta_graph = v1.train.export_meta_graph()
        for key, definition in definitions.items():
            meta_graph.signature_def[key].CopyFrom(definition)
        (folder / "model.meta").write_bytes(meta_graph.SerializeToString())
        return folder / "model.meta"
    builder = v1.saved_model.Builder(str(folder / "model"))
    with v1.Session() as session:
        builder.add_meta_graph_and_variables(session, ["serve"], definitions)
    builder.save()
    return folder / "model"


@pytest.mark.parametrize("feeds", [(), ({"a": 3.0, "b": 1.0},)])
def test_swapped_keys_are_a_mismatch_and_new_ones_are_not(tmp_path, feeds):
    function = traced(lambda a, b: {"a": a - b, "b": a * b}, Spec([], name="a"), Spec([], name="b"))
    model = exported(tmp_path, function)
    for keys in {"inputs": SWAP}, {"outputs": SWAP}, {"to": "other", "inputs": SWAP}:
        assert not verify(model, rename_signature(model, "serving_default", **keys), *feeds)
    assert verify(model, rename_signature(model, "serving_default", inputs={"a": "z", "b": "y"}), *feeds)


@pytest.mark.parametrize("kind", ["SavedModel", "meta graph"])
def test_keys_count_in_each_signature_that_shares_a_tensor(tmp_path, kind):
    with tf.Graph().as_default():
        inputs = {"a": placeholder([], "x"), "b": placeholder([], "y")}
        outputs = {"p": inputs["a"] - inputs["b"]}
        path = stored(tmp_path, kind, {"one": (inputs, outputs), "two": (inputs, outputs)})
    model = load(path)
    assert verify(model, model)
    for key in "one", "two":
        assert not verify(model, rename_signature(model, key, inputs=SWAP))


@pytest.mark.parametrize("kind", ["SavedModel", "meta graph"])
def test_swapped_signatures_are_a_mismatch_whichever_the_feeds_fit(tmp_path, kind):
    with tf.Graph().as_default():
        a, b = placeholder([], "x"), placeholder([], "y")
        path = stored(tmp_path, kind, {"one": ({"a": a}, {"p": -a}), "two": ({"b": b}, {"p": b * 2})})
    model = swapped = load(path)
    for old, new in ("one", "spare"), ("two", "one"), ("spare", "two"):
        swapped = rename_signature(swapped, old, new)
    assert verify(model, model, {"a": 1.0})
    assert not verify(model, swapped, {"a": 1.0})
    assert not verify(model, swapped)


def test_swapped_names_of_arguments_are_a_mismatch_by_keyword():
    function = traced(lambda a, b: a - b, Spec([]), Spec([]))
    report = verify(function, rename_signature(function, "serving_default", inputs=SWAP))
    assert not report.ok and report.worst.name == "by keyword: output"
