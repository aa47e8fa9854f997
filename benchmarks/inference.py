"""How much faster `INFERENCE` makes frozen networks: batch 1, CPU, both sides under TensorFlow's optimizer.

The gains depend on oneDNN, so it runs with oneDNN on and then off, unless `TF_ENABLE_ONEDNN_OPTS` is set.
The speed-up is the median over rounds of the ratio of two calls that are made one after the other.
"""

import argparse
import os
import subprocess
import sys
import time

import numpy as np
import tensorflow as tf

from benchmarks.networks import KERAS, TRANSFORMERS, available, network
from benchmarks.report import print_table
from metatf import rewrite
from metatf.rules import INFERENCE

TOLERANCE = 1e-3
"""How far the logits may differ, as a share of how much they differ from one input to another."""

WARM_UP_ROUNDS = 3
ONEDNN = "TF_ENABLE_ONEDNN_OPTS"


def runner(graph_def, logits):
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    session = tf.compat.v1.Session(graph=graph)
    return lambda feeds: session.run(logits, feeds)


def disagreement(before, after, samples):
    expected, found = (np.concatenate([run(feeds) for feeds in samples]) for run in (before, after))
    return np.abs(found - expected).max() / np.ptp(expected, axis=0).max()


def interleaved_times(runners, feeds, seconds):
    """Seconds per call, a row for each round. The runners take turns to go first."""
    rounds, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end or len(rounds) < WARM_UP_ROUNDS + 5:
        times = np.zeros(len(runners))
        for index in np.roll(range(len(runners)), len(rounds)):
            start = time.perf_counter()
            runners[index](feeds)
            times[index] = time.perf_counter() - start
        rounds.append(times)
    return np.array(rounds[WARM_UP_ROUNDS:])


def measured(name, seconds):
    frozen, rng = network(name), np.random.default_rng(1)
    graph_defs = frozen.graph_def, rewrite(frozen.graph_def, INFERENCE, outputs=[frozen.logits])
    runners = [runner(graph_def, frozen.logits) for graph_def in graph_defs]
    error = disagreement(*runners, [frozen.sample(rng) for _ in range(4)])
    if not error <= TOLERANCE:
        sys.exit(f"{name}: the logits differ by {error:.1e} of their range, which is over {TOLERANCE}.")
    times = interleaved_times(runners, frozen.sample(rng), seconds)
    low, ratio, high = np.percentile(times[:, 0] / times[:, 1], [25, 50, 75])
    old, new = np.median(times, axis=0) * 1000
    ops = " to ".join(f"{len(graph_def.node):,}" for graph_def in graph_defs)
    return name, ops, f"{old:.1f}", f"{new:.1f}", f"{ratio:.2f} ({low:.2f} to {high:.2f})", f"{error:.0e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="how long to time each network")
    parser.add_argument("--networks", nargs="+", choices=KERAS + TRANSFORMERS, default=KERAS + TRANSFORMERS)
    arguments = parser.parse_args()
    if ONEDNN not in os.environ:
        for setting in ("1", "0"):  # TensorFlow reads it once, as it is imported
            command = [sys.executable, "-m", "benchmarks.inference", *sys.argv[1:]]
            subprocess.run(command, env=os.environ | {ONEDNN: setting}, check=True)
        return
    print(f"\n{ONEDNN}={os.environ[ONEDNN]}")
    names = available(arguments.networks)
    print_table(
        ["network", "ops", "frozen, ms", "rewritten, ms", "speed-up (quartiles)", "logits differ by"],
        (measured(name, arguments.seconds) for name in names),
    )


if __name__ == "__main__":
    main()
