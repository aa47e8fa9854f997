"""Prints what `noncenter` and `marginalize` do to each model of the Inference Gym that needs no download."""

import argparse
import warnings

import tensorflow as tf
from inference_gym.using_tensorflow import targets

from benchmarks.report import print_table
from metatf.probability import marginalize, noncenter

WALKS = [
    "BrownianMotionMissingMiddleObservations",
    "BrownianMotionUnknownScalesMissingMiddleObservations",
    "ConvectionLorenzBridge",
    "ConvectionLorenzBridgeUnknownScales",
    "StochasticVolatilitySP500Small",
]
"""These have an argument for each step, or else one `MarkovChain`."""
MODELS = [
    *(
        (name, {})
        for name in (
            "Banana",
            "EightSchools",
            "IllConditionedGaussian",
            "NealsFunnel",
            "NonIdentifiableQuarticMeasurementModel",
            "SyntheticItemResponseTheory",
            "SyntheticLogGaussianCoxProcess",
            "SyntheticPlasmaSpectroscopy",
            "SyntheticPlasmaSpectroscopyWithBump",
        )
    ),
    *((name, {"use_markov_chain": as_chain}) for name in WALKS for as_chain in (False, True)),
    *(("VectorizedStochasticVolatilitySP500Small", {"centered": centered}) for centered in (False, True)),
]


def example(model):
    bijectors = model.default_event_space_bijector

    def part(bijector, shape, dtype):
        free = bijector.inverse_event_shape(shape)
        return bijector(tf.random.stateless_normal(free, [0, 1], stddev=0.1, dtype=dtype))

    return tf.nest.map_structure(part, bijectors, model.event_shape, model.dtype)


def outcome(transform, model, state):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = transform(model.unnormalized_log_prob, state)
    return repr(result) if result.changed else "none: " + "; ".join(dict.fromkeys(result.skipped.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="", help="only the models whose names hold this")
    chosen = parser.parse_args().model

    def rows():
        for name, options in MODELS:
            if chosen in name:
                model = getattr(targets, name)(**options)
                label = f"`{name}({', '.join(f'{key}={value}' for key, value in options.items())})`"
                yield label, *(outcome(t, model, example(model)) for t in (noncenter, marginalize))

    print_table(["model", "`noncenter`", "`marginalize`"], rows())


if __name__ == "__main__":
    main()
