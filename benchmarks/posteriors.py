"""Samples the models of `hierarchical_models.py` with NUTS, before and after `marginalize` and `noncenter`.

The measure is the effective samples of the worse hyperparameter for each gradient that NUTS takes. The whole
takes long, so `--model` and `--part` choose a piece.
"""

import argparse
import dataclasses
import functools
import sys

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from benchmarks.hierarchical_models import POSTERIORS
from benchmarks.report import print_table, seconds, verdict
from metatf.probability import marginalize, noncenter

SEEDS = 5
GROUP_EFFECTS = 2


def effective_size(draws):
    return tfp.mcmc.effective_sample_size(
        draws, cross_chain_dims=1, filter_beyond_positive_pairs=True
    ).numpy()


@dataclasses.dataclass(frozen=True)
class Run:
    draws: list[tf.Tensor]
    gradients: int
    seconds: float

    @property
    def effective_samples(self):
        """Those of the worse hyperparameter."""
        return min(map(effective_size, self.draws[:GROUP_EFFECTS]))


def sample(log_prob, start, steps=1000, seeds=range(SEEDS)):
    """A run for each seed. The time of the first includes the compilation."""

    @tf.function(jit_compile=True, autograph=False)
    def chains(seed):
        kernel = tfp.experimental.mcmc.PreconditionedNoUTurnSampler(log_prob, 0.1, max_tree_depth=8)
        variances = [tfp.experimental.stats.RunningVariance.from_stats(10.0, x, x + 1) for x in start]
        kernel = tfp.experimental.mcmc.DiagonalMassMatrixAdaptation(kernel, variances, 600)
        kernel = tfp.mcmc.DualAveragingStepSizeAdaptation(kernel, 900, target_accept_prob=0.8)
        return tfp.mcmc.sample_chain(
            steps,
            start,
            kernel=kernel,
            num_burnin_steps=1000,
            trace_fn=lambda _, results: results.inner_results.inner_results.leapfrogs_taken,
            seed=seed,
        )

    timed = [seconds(functools.partial(chains, tf.constant([0, seed]))) for seed in seeds]
    return [Run(draws, np.sum(gradients), took) for took, (draws, gradients) in timed]


def per_gradient(runs):
    return np.median([run.effective_samples / run.gradients for run in runs])


def per_second(runs):
    return np.median([run.effective_samples / run.seconds for run in runs[1:]])


def gradient_cost(log_prob, expert, start):
    """The time of a compiled gradient over the expert's: the best of 15 interleaved loops of 2,000 each."""

    def loop_of(function):
        def step(total, state):
            value, slopes = tfp.math.value_and_gradient(function, state)
            return total + value, [x + 1e-6 * slope for x, slope in zip(state, slopes, strict=True)]

        @tf.function(jit_compile=True, autograph=False)
        def loop(state):
            return tf.while_loop(lambda *_: True, step, (0 * state[0], state), maximum_iterations=2000)

        return functools.partial(loop, start)

    loops = loop_of(log_prob), loop_of(expert)
    ours, experts = np.min([[seconds(loop)[0] for loop in loops] for _ in range(15)], axis=0)
    return ours / experts


def marginal(name, as_written, expert, start):
    new, rest = marginalize(as_written, *start, arguments=[GROUP_EFFECTS]), start[:GROUP_EFFECTS]
    runs = sample(as_written, start), sample(expert, rest), sample(new.log_prob, rest)
    old, best, ours = map(per_gradient, runs)
    worst = [min(per_gradient([run]) for run in seeds) for seeds in runs]
    cost = gradient_cost(new.log_prob, expert, rest)
    return [
        ("effective samples per gradient", f"{old:.4f}", f"{best:.4f}", f"{ours:.4f}",
         f"{ours / best:.2f}", "at least 0.75", verdict(ours >= 0.75 * best)),
        ("the same in the worst seed", *(f"{figure:.4f}" for figure in worst),
         f"{worst[2] / worst[1]:.2f}", "", ""),
        ("effective samples per second", *(f"{per_second(r):,.0f}" for r in runs),
         f"{per_second(runs[2]) / per_second(runs[1]):.2f}", "", ""),
        ("time of a gradient", "", "", "", f"{cost:.2f}", "at most 2", verdict(cost <= 2)),
    ]  # fmt: skip


def reference(name, as_written, start):
    """Twenty times the draws of a run, of the whole model, made without metatf."""
    if name != "eight_schools":
        return sample(as_written, start, 20_000, [SEEDS])[0].draws

    # As written, the sampler misses the funnel's neck however long it runs.
    def original(mu, log_tau, z):
        return mu, log_tau, mu[..., None] + tf.exp(log_tau)[..., None] * z

    (run,) = sample(lambda *state: as_written(*original(*state)) + 8 * state[1], start, 20_000, [SEEDS])
    return original(*run.draws)


def means(name, as_written, expert, start):
    new = marginalize(as_written, *start, arguments=[GROUP_EFFECTS])
    (run,) = sample(new.log_prob, start[:GROUP_EFFECTS], 4000, [0])
    errors = []
    for pair in zip(new.recover(*run.draws, seed=0), reference(name, as_written, start), strict=True):
        ours, theirs = (np.mean(draws, (0, 1), np.float64) for draws in pair)
        variance = sum(np.var(draws, (0, 1), np.float64) / effective_size(draws) for draws in pair)
        errors += np.ravel(abs(ours - theirs) / np.sqrt(variance)).tolist()
    typical, largest = np.sqrt(np.mean(np.square(errors))), np.max(errors)
    return [(len(errors), f"{typical:.2f}", f"{largest:.2f}", "at most 4", verdict(largest <= 4))]


def centering(name, as_written, expert, start):
    if name == "rat_tumours":  # a Beta has no location and scale
        return []
    models = noncenter(as_written, *start), noncenter(as_written, *start, centering="auto")
    centred, standard, learned = (
        per_gradient(sample(log_prob, start)) for log_prob in (as_written, *(m.log_prob for m in models))
    )
    ratio = learned / max(centred, standard)
    figures = (f"{figure:.4f}" for figure in (centred, standard, learned))
    return [(*figures, f"{ratio:.2f}", "at least 0.8", verdict(ratio >= 0.8))]


PARTS = {
    "marginal": (marginal, ["measure", "as written", "expert", "`marginalize`", "over the expert"]),
    "means": (means, ["posterior means", "typical error, in standard errors", "largest"]),
    "centering": (centering, ["centred", "non-centred", '`"auto"`', "over the better"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=POSTERIORS, action="append")
    parser.add_argument("--part", choices=PARTS, action="append")
    options = parser.parse_args()
    models = {name: model for name in options.model or POSTERIORS if (model := POSTERIORS[name]())}
    verdicts = []
    for part in options.part or PARTS:
        measure, header = PARTS[part]
        rows = []
        for name, model in models.items():
            found = measure(name, model.as_written, model.marginal, model.start())
            rows += [(name.replace("_", " "), *row) for row in found]
        print_table(["model", *header, "target", ""], rows)
        verdicts += [row[-1] for row in rows]
    if verdict(False) in verdicts:
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
