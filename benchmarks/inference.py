"""How much faster `INFERENCE` makes frozen Keras networks: batch 1, CPU, default optimizer."""

import argparse
import sys
import time

import keras
import numpy as np
import tensorflow as tf

from metatf import freeze, rewrite
from metatf.rules import INFERENCE

TARGETS = {"MobileNetV2": 1.15, "EfficientNetB0": 1.05, "ResNet50": 1.0}
IMAGE = (224, 224, 3)
TOLERANCE = 1e-3
"""How far the logits may differ, as a share of how much they differ from one image to another."""


def images(count, rng):
    """Coarse random patterns. White noise would look alike to a network, whatever the seed."""
    coarse = rng.uniform(0, 255, (count, 7, 7, 3)).astype(np.float32)
    return tf.image.resize(coarse, IMAGE[:2]) + rng.normal(0, 8, (count, *IMAGE)).astype(np.float32)


def frozen_network(name, rng):
    """A network with random weights and fitted statistics, without which its logits are all near 0."""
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
    model(images(8, rng), training=True)
    predict = tf.function(lambda x: model(x, training=False))
    return freeze(predict.get_concrete_function(tf.TensorSpec([1, *IMAGE])))


def disagreement(before, after, rng):
    samples = [images(1, rng) for _ in range(4)]
    expected, found = (np.concatenate([function(x) for x in samples]) for function in (before, after))
    return np.abs(found - expected).max() / np.ptp(expected, axis=0).max()


def interleaved_times(functions, image, rounds):
    """Seconds per call, a row for each round. The functions take turns to go first."""
    times = np.zeros((rounds, len(functions)))
    for turn in range(-10, rounds):
        for index in np.roll(range(len(functions)), turn):
            start = time.perf_counter()
            functions[index](image).numpy()
            times[max(turn, 0), index] = time.perf_counter() - start
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--networks", nargs="+", choices=TARGETS, default=list(TARGETS))
    arguments = parser.parse_args()
    print("| network | ops | frozen, ms | rewritten, ms | speed-up (quartiles) | target | logits differ by |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.networks:
        rng = np.random.default_rng(0)
        before = frozen_network(name, rng)
        after = rewrite(before, INFERENCE)
        error = disagreement(before, after, rng)
        if not error <= TOLERANCE:
            sys.exit(f"{name}: the logits differ by {error:.1e} of their range, which is over {TOLERANCE}.")
        times = interleaved_times([before, after], images(1, rng), arguments.rounds)
        low, ratio, high = np.percentile(times[:, 0] / times[:, 1], [25, 50, 75])
        old, new = np.median(times, axis=0) * 1000
        ops = " to ".join(f"{len(function.graph.get_operations()):,}" for function in (before, after))
        verdict = "met" if ratio >= TARGETS[name] else "missed"
        print(
            f"| {name} | {ops} | {old:.1f} | {new:.1f} | {ratio:.2f} ({low:.2f} to {high:.2f}) "
            f"| {TARGETS[name]:.2f}, {verdict} | {error:.0e} |"
        )


if __name__ == "__main__":
    main()
