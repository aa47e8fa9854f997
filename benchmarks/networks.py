"""Frozen networks at batch size 1: Keras's with random weights, and any pretrained transformers.

`METATF_MODELS` names a folder with the SavedModels `distilbert`, `distilgpt2` and `vit`.
"""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import metatf
from benchmarks.data import MODELS, pretrained_model

KERAS = ("MobileNetV2", "MobileNetV3Large", "EfficientNetB0", "ResNet50", "DenseNet121")
TRANSFORMERS = ("distilbert", "distilgpt2", "vit")
IMAGE = (224, 224, 3)
TOKENS = 128

Feeds = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Network:
    graph_def: tf.compat.v1.GraphDef
    logits: str
    """The name of the output tensor."""
    sample: Callable[[np.random.Generator], Feeds]


def available(names):
    """The networks among `names` that can be built here. It says how to get the others."""
    return [name for name in names if name in KERAS or pretrained_model(name)]


def network(name):
    return _keras_network(name) if name in KERAS else _transformer(name)


def _images(count, rng):
    """Coarse random patterns. White noise would look alike to a network, whatever the seed."""
    coarse = rng.uniform(0, 255, (count, 7, 7, 3)).astype(np.float32)
    return tf.image.resize(coarse, IMAGE[:2]).numpy() + rng.normal(0, 8, (count, *IMAGE)).astype(np.float32)


def _keras_network(name):
    """A network with random weights and fitted statistics, without which its logits are all near 0."""
    rng = np.random.default_rng(0)
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.gamma.assign(rng.uniform(0.5, 1.0, layer.gamma.shape))
            layer.beta.assign(rng.normal(0, 0.2, layer.beta.shape))
        elif isinstance(layer, keras.layers.Normalization):
            layer.mean = tf.constant([[[[0.485, 0.456, 0.406]]]])
            layer.variance = tf.constant([[[[0.229, 0.224, 0.225]]]]) ** 2
        elif getattr(layer, "bias", None) is not None:
            layer.bias.assign(rng.normal(0, 0.2, layer.bias.shape))  # Grappler would drop a bias of zeros
    model(_images(8, rng), training=True)
    predict = tf.function(lambda x: model(x, training=False), autograph=False)
    frozen = metatf.freeze(predict.get_concrete_function(tf.TensorSpec([1, *IMAGE])))
    image = frozen.inputs[0].name
    return Network(frozen.graph.as_graph_def(), frozen.outputs[0].name, lambda rng: {image: _images(1, rng)})


def _transformer_inputs(name, rng):
    if name == "vit":
        return {"pixel_values": _images(1, rng).transpose(0, 3, 1, 2) / 127.5 - 1}
    tokens = rng.integers(1000, 20000, (1, TOKENS), np.int32)
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}


def _transformer(name):
    shapes = {key: value.shape for key, value in _transformer_inputs(name, np.random.default_rng(0)).items()}
    frozen = metatf.freeze(metatf.set_shapes(metatf.load(MODELS / name), shapes))
    signature = frozen.signatures["serving_default"]

    def sample(rng):
        return {signature.inputs[key].name: value for key, value in _transformer_inputs(name, rng).items()}

    return Network(frozen.as_graph_def(), signature.outputs["logits"].name, sample)
