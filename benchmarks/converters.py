"""The layers that are found in the pretrained transformers, and whether the converters take them.

`METATF_MODELS` names a folder with the SavedModels `distilbert`, `distilgpt2` and `vit`, and an `.npz` file
of inputs for each. A figure is the largest difference from the original's logits.
"""

import argparse
import logging
import os
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import tensorflow as tf
from tf2onnx import convert, tf_loader

from benchmarks.report import print_table
from metatf import find, freeze, load, rewrite, save
from metatf.patterns import attention, gelu, layer_norm
from metatf.rules import INFERENCE, PORTABLE, SIMPLIFY, STRIP

MODELS = ("distilbert", "distilgpt2", "vit")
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
        return f"fails: {str(error).strip().splitlines()[0][:60]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="*", choices=MODELS, default=["distilbert"], help="which to convert"
    )
    parser.add_argument("--edits", nargs="+", choices=EDITS, default=["PORTABLE", "all"])
    parser.add_argument("--converters", nargs="+", choices=CONVERTERS, default=list(CONVERTERS))
    chosen = parser.parse_args()
    logging.disable(logging.WARNING)
    root = Path(os.environ.get("METATF_MODELS", ""))
    models = {name: load(root / name) for name in MODELS if (root / name).is_dir()}
    if not models:
        print("Skipped: set METATF_MODELS to a folder with the pretrained SavedModels.")
        return
    layers = gelu(), layer_norm(), attention()
    counts = ([name, *(len(find(model, layer)) for layer in layers)] for name, model in models.items())
    print_table(["model", "GELUs", "layer norms", "attentions"], counts)

    def rows():
        for name in chosen.models:
            feeds = dict(np.load(root / f"{name}.npz"))
            serve = tf.saved_model.load(str(root / name)).signatures["serving_default"]
            expected = serve(**feeds)["logits"].numpy()
            for edit in chosen.edits:
                with tempfile.TemporaryDirectory() as folder:
                    save(EDITS[edit](models[name]), folder)
                    cells = [
                        difference(CONVERTERS[each], folder, feeds, expected) for each in chosen.converters
                    ]
                yield name, edit, *cells

    print_table(["model", "after", *chosen.converters], rows())


if __name__ == "__main__":
    main()
