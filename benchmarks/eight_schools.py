"""Samples the eight-schools model with NUTS as it is written, and after `noncenter`."""

import argparse
import dataclasses
import sys
import time

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from benchmarks.hierarchical_models import CHAINS, EFFECTS, ERRORS
from metatf.probability import noncenter

tfd = tfp.distributions


def log_prob(mu, log_tau, theta):
    tau = tf.exp(log_tau)
    return (
        tfd.Normal(0.0, 5.0).log_prob(mu)
        + tfd.HalfCauchy(0.0, 5.0).log_prob(tau)
        + log_tau
        + tfd.Sample(tfd.Normal(mu, tau), 8).log_prob(theta)
        + tfd.Independent(tfd.Normal(theta, ERRORS), 1).log_prob(EFFECTS)
    )


@dataclasses.dataclass(frozen=True)
class Run:
    """The draws of `[mu, log_tau, theta]` in the original variables, and what they cost."""

    draws: list[np.ndarray]
    divergences: int
    seconds: float

    @property
    def effective_samples(self):
        return float(
            tfp.mcmc.effective_sample_size(
                self.draws[1], filter_beyond_positive_pairs=True, cross_chain_dims=1
            )
        )


def sample(target, start, to_original, steps, seed):
    @tf.function(jit_compile=True, autograph=False)
    def chains():
        kernel = tfp.mcmc.DualAveragingStepSizeAdaptation(
            tfp.mcmc.NoUTurnSampler(target, step_size=0.1), num_adaptation_steps=int(0.8 * steps)
        )
        return tfp.mcmc.sample_chain(
            steps,
            start,
            kernel=kernel,
            num_burnin_steps=steps,
            trace_fn=lambda _, results: results.inner_results.has_divergence,
            seed=(seed, 0),
        )

    began = time.perf_counter()
    states, diverged = chains()
    draws = [part.numpy() for part in to_original(*states)]
    return Run(draws, int(np.sum(diverged)), time.perf_counter() - began)


def compare(steps=1000, seed=0):
    """The runs of the centred and the non-centred model, from the same start."""
    start = [tf.zeros(CHAINS), tf.zeros(CHAINS), tf.zeros([CHAINS, 8])]
    model = noncenter(log_prob, *start)
    assert model.changed == [2]
    before = sample(log_prob, start, lambda *state: state, steps, seed)
    return before, sample(model.log_prob, model.from_original(*start), model.to_original, steps, seed)


def exact_log_tau():
    """A grid of `log tau`, and its posterior probabilities, with `mu` and `theta` integrated out by hand."""
    grid = np.linspace(-15, 6, 2101)
    variances = ERRORS**2 + np.exp(2 * grid)[:, None]
    covariances = 25 + variances[:, :, None] * np.eye(8)
    distances = np.linalg.inv(covariances) @ EFFECTS @ EFFECTS
    prior = grid - np.log1p(np.exp(2 * grid) / 25)
    weights = np.exp(prior - 0.5 * (distances + np.linalg.slogdet(covariances)[1]))
    return grid, weights / weights.sum()


def plot(before, after, path):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(8, 3.2), sharex=True, sharey=True, layout="constrained")
    for panel, run, title in zip(panels, (before, after), ("As written", "After noncenter"), strict=True):
        panel.scatter(run.draws[2][..., 0], run.draws[1], s=4, alpha=0.4, linewidths=0)
        panel.set(title=title, xlabel="theta[0]", xlim=(-20, 40))
    panels[0].set_ylabel("log tau")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="warm-up steps, and then as many draws")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", metavar="PATH", help="save a picture of the draws")
    options = parser.parse_args()
    before, after = compare(options.steps, options.seed)
    if options.plot:
        plot(before, after, options.plot)

    grid, probabilities = exact_log_tau()
    mean = grid @ probabilities
    deviation = np.sqrt((grid - mean) ** 2 @ probabilities)
    old, new = before.effective_samples, after.effective_samples
    share = after.divergences / max(before.divergences, 1)
    means, seconds = zip(*((run.draws[1].mean(), run.seconds) for run in (before, after)), strict=True)
    print("| eight schools | as written | after `noncenter` | ratio | target |\n|---|---|---|---|---|")
    print(f"| effective samples of `log tau` | {old:,.0f} | {new:,.0f} | {new / old:.1f} | at least 10 |")
    print(f"| divergences | {before.divergences} | {after.divergences} | {share:.3f} | at most 0.1 |")
    print(f"| mean of `log tau` | {means[0]:.2f} | {means[1]:.2f} | | {mean:.2f}, by quadrature |")
    print(f"| seconds | {seconds[0]:.0f} | {seconds[1]:.0f} | {seconds[1] / seconds[0]:.2f} | |")
    if not abs(means[1] - mean) < 4 * deviation / np.sqrt(new):
        sys.exit("The non-centred draws are more than four standard errors from the exact posterior mean.")
    if new < 10 * old or share > 0.1:
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
