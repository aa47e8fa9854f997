"""Prints what `noncenter` and `marginalize` do to each model of the Inference Gym that needs no download."""

import argparse
import functools
import warnings

import tensorflow as tf
from inference_gym.internal import data
from inference_gym.using_tensorflow import targets

from benchmarks.report import print_table
from metatf.probability import marginalize, noncenter

PLAIN = """Banana EightSchools IllConditionedGaussian NealsFunnel NonIdentifiableQuarticMeasurementModel
    SyntheticItemResponseTheory SyntheticLogGaussianCoxProcess SyntheticPlasmaSpectroscopy
    SyntheticPlasmaSpectroscopyWithBump VectorizedStochasticVolatilitySP500Small
    VectorizedStochasticVolatilityLogSP500Small VectorizedStochasticVolatilitySP500
    VectorizedStochasticVolatilityLogSP500"""
WALKS = """BrownianMotionMissingMiddleObservations BrownianMotionUnknownScalesMissingMiddleObservations
    ConvectionLorenzBridge ConvectionLorenzBridgeUnknownScales StochasticVolatilitySP500Small"""
"""These have an argument for each step, or else one `MarkovChain`."""
MODELS = {
    **{name: getattr(targets, name) for name in (*PLAIN.split(), *WALKS.split())},
    **{
        f"{name}(use_markov_chain=True)": functools.partial(getattr(targets, name), use_markov_chain=True)
        for name in (*WALKS.split(), "StochasticVolatilitySP500")
    },
    # The ready-made classes ignore `centered`.
    "VectorizedStochasticVolatility(centered=True)": lambda: targets.VectorizedStochasticVolatility(
        centered=True, **data.sp500_returns(num_points=100)
    ),
}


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
    if not result.changed:
        return f"nothing. The last argument: {result.skipped[max(result.skipped)]}"
    names = repr(result).removesuffix(")").partition("(")[2].split(", ")
    return ", ".join(names) if len(names) < 4 else f"{names[0]} to {names[-1]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="", help="only the models whose names hold this")
    chosen = parser.parse_args().model

    def rows():
        for name, make in MODELS.items():
            if chosen in name:
                model = make()
                yield f"`{name}`", *(outcome(t, model, example(model)) for t in (noncenter, marginalize))

    print_table(["model", "`noncenter`", "`marginalize`"], rows())


if __name__ == "__main__":
    main()
