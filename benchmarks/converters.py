"""The layers that are found in the pretrained transformers, and whether the converters take each network.

`METATF_MODELS` names a folder with the SavedModels `distilbert`, `distilgpt2` and `vit`, and an `.npz` file
of inputs for each. A figure is the largest difference from the original's logits.
"""

import argparse
import logging
import tempfile

import numpy as np
import onnxruntime
import tensorflow as tf
from tf2onnx import convert, tf_loader

from benchmarks.data import MODELS
from benchmarks.networks import KERAS, TRANSFORMERS, available, network
from benchmarks.report import print_table
from metatf import extract, find, freeze, load, mt, rewrite, save
from metatf.patterns import attention, gelu, layer_norm
from metatf.rules import INFERENCE, PORTABLE, SIMPLIFY, STRIP

EDITS = {
    "PORTABLE": lambda model: rewrite(model, PORTABLE),
    "SIMPLIFY": lambda model: rewrite(model, SIMPLIFY),
    "STRIP": lambda model: rewrite(model, STRIP),
    "freeze": freeze,
    "INFERENCE": lambda model: rewrite(freeze(model), INFERENCE),
    "all": lambda model: rewrite(rewrite(freeze(model), STRIP + INFERENCE), PORTABLE),
}


def in_tflite(folder, feeds):
    converted = tf.lite.TFLiteConverter.from_saved_model(folder).convert()
    return tf.lite.Interpreter(model_content=converted).get_signature_runner()(**feeds)["logits"]


def in_onnx(folder, feeds):
    graph_def, inputs, outputs, keys = tf_loader.from_saved_model(
        folder, None, None, return_tensors_to_rename=True
    )
    converted, _ = convert.from_graph_def(
        graph_def, input_names=inputs, output_names=outputs, tensors_to_rename=keys
    )
    return onnxruntime.InferenceSession(converted.SerializeToString()).run(["logits"], feeds)[0]


CONVERTERS = {"tflite": in_tflite, "onnx": in_onnx}


def difference(converter, folder, feeds, expected):
    try:
        return f"{np.abs(converter(folder, feeds) - expected).max():.1e}"
    except Exception as error:
        return f"fails: {error!r:.70}"


def saved(name, scratch):
    """A network's SavedModel folder, and inputs for it."""
    if name in TRANSFORMERS:
        return str(MODELS / name), dict(np.load(MODELS / f"{name}.npz"))
    frozen = network(name)
    ((place, image),) = frozen.sample(np.random.default_rng(0)).items()
    save(extract(mt(frozen.graph_def), {"logits": frozen.logits}, {"image": place}), scratch)
    return scratch, {"image": image}


def rows_for(name, edits, converters):
    with tempfile.TemporaryDirectory() as scratch:
        original, feeds = saved(name, scratch)
        expected = tf.saved_model.load(original).signatures["serving_default"](**feeds)["logits"].numpy()
        for edit in edits:
            with tempfile.TemporaryDirectory() as folder:
                save(EDITS[edit](load(original)), folder)
                cells = [difference(CONVERTERS[each], folder, feeds, expected) for each in converters]
            yield name, edit, *cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=KERAS + TRANSFORMERS, default=["distilbert"])
    parser.add_argument("--edits", nargs="+", choices=EDITS, default=["PORTABLE", "all"])
    parser.add_argument("--converters", nargs="+", choices=CONVERTERS, default=list(CONVERTERS))
    chosen = parser.parse_args()
    logging.disable(logging.WARNING)
    layers = gelu(), layer_norm(), attention()
    models = ((name, load(MODELS / name)) for name in available(TRANSFORMERS))
    counts = ([name, *(len(find(model, layer)) for layer in layers)] for name, model in models)
    print_table(["model", "GELUs", "layer norms", "attentions"], counts)
    rows = (
        row for name in available(chosen.models) for row in rows_for(name, chosen.edits, chosen.converters)
    )
    print_table(["model", "after", *chosen.converters], rows)


if __name__ == "__main__":
    main()
