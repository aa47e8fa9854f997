"""What the search gains: on array programs, on published e-graphs, and on large models.

A time is the median of interleaved calls, and a mean of speed-ups is geometric. It fails if a result
disagrees with the original's. `egraphs` needs public data, and `models` DistilBERT: see docs/figures.md.
"""

import argparse
import statistics
import time

import numpy as np
import tensorflow as tf

from benchmarks import array_programs
from benchmarks.data import public_file
from benchmarks.inference import TOLERANCE, WARM_UP_ROUNDS, disagreement, interleaved_times, runner
from benchmarks.networks import available, network
from benchmarks.programs import PROGRAMS
from benchmarks.report import print_table, seconds, verdict
from metatf import Trace, optimize, rewrite
from metatf.rules import INFERENCE
from metatf.search import cheapest

PROGRAM_BUDGET, EGRAPH_BUDGET, MODEL_BUDGET = 15, 10, 30
MODEL_TIMING_SECONDS = 40
LEAST_SHARE = 0.75
"""Of the mean speed-up that the known fast forms give."""
ROUNDS = 31
NOISE = 0.97
"""A speed-up above this counts as no slower."""

BEST_KNOWN = {
    "integ_part2": 4,
    "math_associate_adds": 13,
    "vector_mac_root_21": 2.312,
    "resnet50_acyclic": 4.41599,
    "resnet50": 4.39681,
    "vgg": 4.85238,
}
"""For each e-graph, the better of a bottom-up choice and of a plain integer program in 10 s, to 5 places."""


def median_times(functions, args, rng):
    """Each round has its own order, since a call finds in the cache what the one before it read."""
    times = np.zeros((WARM_UP_ROUNDS + ROUNDS, len(functions)))
    for row in times:
        for column in rng.permutation(len(functions)):
            start = time.perf_counter()
            functions[column](*args).numpy()
            row[column] = time.perf_counter() - start
    return np.median(times[WARM_UP_ROUNDS:], axis=0)


def program_row(name, naive, fast, shapes):
    """The seconds of the search, and the speed-ups by XLA, by the fast form and by the search."""
    rng = np.random.default_rng(0)
    args = [tf.constant(rng.normal(size=shape), tf.float32) for shape in shapes]
    specs = array_programs.specs(name, shapes)
    functions = [
        tf.function(function, specs, autograph=False, jit_compile=jit)
        for function, jit in [(naive, False), (naive, True), (fast, False)]
    ]
    took, found = seconds(lambda: optimize(functions[0], inputs=args, budget=PROGRAM_BUDGET))
    wanted = functions[0](*args).numpy()
    np.testing.assert_allclose(found(*args), wanted, atol=1e-3 * np.abs(wanted).max(), err_msg=name)
    base, *others = median_times([*functions, found], args, rng)
    ratios = [base / other for other in others]
    return took, *ratios[:2], 1.0 if found is functions[0] else ratios[2]


def compare(programs):
    """Print a table of the programs, and return the mean speed-ups by the fast forms and by the search."""
    rows = []

    def lines():
        for name, program in programs.items():
            rows.append(program_row(name, *program))
            yield name, *(f"{number:.1f}" for number in rows[-1])
        yield "**mean**", "", *(f"{statistics.geometric_mean(it):.1f}" for it in np.transpose(rows)[1:])

    print_table(["program", "search, s", "XLA", "fast form", "`optimize`"], lines())
    speed_ups = [row[-1] for row in rows]
    print(f"\nNo program is slower: {verdict(min(speed_ups) >= NOISE)}.")
    return statistics.geometric_mean(row[-2] for row in rows), statistics.geometric_mean(speed_ups)


def programs():
    known, found = compare(PROGRAMS)
    share = found / known
    print(f"That is {share:.2f} of the known mean, at least {LEAST_SHARE}: {verdict(share >= LEAST_SHARE)}.")


def spellings():
    compare(array_programs.PROGRAMS)


def egraphs():
    paths = [public_file(f"data/extraction-gym/{name}.json") for name in BEST_KNOWN]

    def row(path):
        name = path.stem
        took, found = seconds(lambda: cheapest(path.read_text(), budget=EGRAPH_BUDGET))
        holds = round(found.cost, 5) <= BEST_KNOWN[name] and took <= EGRAPH_BUDGET
        return name, BEST_KNOWN[name], f"{found.cost:.5f}", f"{took:.1f}", verdict(holds)

    header = ["e-graph", "best known", "`cheapest`", "s", "no worse, in time"]
    print_table(header, map(row, filter(None, paths)))


def model_row(name):
    frozen, rng, trace = network(name), np.random.default_rng(1), Trace()
    feeds = frozen.sample(rng)
    start = time.perf_counter()
    found = optimize(frozen.graph_def, inputs=feeds, budget=MODEL_BUDGET, trace=trace)
    took = time.perf_counter() - start
    greedy = rewrite(frozen.graph_def, INFERENCE, outputs=[frozen.logits])
    runners = [runner(graph_def, frozen.logits) for graph_def in (frozen.graph_def, greedy, found)]
    error = disagreement(runners[0], runners[2], [frozen.sample(rng) for _ in range(4)])
    assert error <= TOLERANCE, f"{name}: the logits differ by {error:.1e} of their range."
    times = interleaved_times(runners, feeds, MODEL_TIMING_SECONDS)
    by_rules, by_search = (np.median(times[:, 0] / times[:, column]) for column in (1, 2))
    is_no_slower = found == greedy or np.median(times[:, 1] / times[:, 2]) >= NOISE
    in_time = f"{took:.0f} ({verdict(took <= 1.5 * MODEL_BUDGET)})"
    return name, in_time, f"{by_rules:.2f}", f"{by_search:.2f} ({verdict(is_no_slower)})"


def models():
    header = ["model", f"s, with checks, for a budget of {MODEL_BUDGET}", "`INFERENCE`", "`optimize`"]
    print_table(header, map(model_row, available(["ResNet50", "distilbert"])))


def main():
    parts = {part.__name__: part for part in (programs, spellings, egraphs, models)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
