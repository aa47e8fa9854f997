"""Fits a regression with an intercept and a slope for each group, non-centred without re-deriving it."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from metatf.probability import noncenter

tfd = tfp.distributions

random = np.random.default_rng(0)
groups, chains = 8, 4
group = random.integers(groups, size=80)
x = random.normal(size=80).astype(np.float32)
intercepts, slopes = random.normal(1.0, 0.3, groups), random.normal(-2.0, 0.3, groups)
y = (intercepts[group] + slopes[group] * x + random.normal(size=80)).astype(np.float32)


def log_prob(means, log_scales, a, b):
    scales = tf.exp(log_scales)
    prediction = tf.gather(a, group, axis=-1) + tf.gather(b, group, axis=-1) * x
    terms = [
        tfd.Normal(0.0, 5.0).log_prob(means),
        tfd.Normal(-1.0, 1.0).log_prob(log_scales),
        tfd.Normal(means[..., :1], scales[..., :1]).log_prob(a),
        tfd.Normal(means[..., 1:], scales[..., 1:]).log_prob(b),
        tfd.Normal(prediction, 1.0).log_prob(y),
    ]
    return sum(tf.reduce_sum(term, axis=-1) for term in terms)


start = [tf.zeros([chains, size]) for size in (2, 2, groups, groups)]
model = noncenter(log_prob, *start)
assert model.changed == [2, 3]


@tf.function(jit_compile=True, autograph=False)
def sample(state):
    kernel = tfp.mcmc.HamiltonianMonteCarlo(model.log_prob, step_size=0.05, num_leapfrog_steps=16)
    kernel = tfp.mcmc.DualAveragingStepSizeAdaptation(kernel, num_adaptation_steps=400)
    return tfp.mcmc.sample_chain(1000, state, kernel=kernel, num_burnin_steps=500, trace_fn=None, seed=(1, 2))


draws = model.to_original(*sample(model.from_original(*start)))
means, _, a, b = (np.mean(part, axis=(0, 1)) for part in draws)
print(f"{model}: mean intercept {means[0]:.2f}, mean slope {means[1]:.2f}")
assert np.allclose(means, [1.0, -2.0], atol=0.4)
assert np.allclose([a, b], [intercepts, slopes], atol=0.7)
assert all(np.all(tfp.mcmc.potential_scale_reduction(part) < 1.1) for part in draws)
