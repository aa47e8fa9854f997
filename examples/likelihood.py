"""Remove a catastrophic cancellation from a normal log-likelihood with one rule."""

import numpy as np
import tensorflow as tf

from metatf import Rule, find, mt, rewrite, tf_dprint, var


@tf.function(input_signature=[tf.TensorSpec([])] * 3)
def log_likelihood(mu, tau, e):
    """The density of Normal(mu, tau) at mu + tau * e, as TensorFlow Probability spells it."""
    quadratic = -0.5 * tf.math.squared_difference((mu + tau * e) / tau, mu / tau)
    return quadratic - tf.math.log(tau) - 0.5 * np.log(2 * np.pi), quadratic


mu, tau, e = var("mu"), var("tau"), var("e")
cancel = Rule(mt.squared_difference((mu + tau * e) / tau, mu / tau), mt.square(e))
stable = rewrite(log_likelihood, [cancel])

print("The likelihood's quadratic term, before and after:\n")
tf_dprint(find(log_likelihood, cancel.pattern)[0].root)
print()
tf_dprint(find(stable, mt.square(e))[0].root)

exact = -0.5 * 1000.1**2
before, after = (float(f(1.0, 1e-9, 1000.1)[1]) for f in (log_likelihood, stable))
print(f"\nAt mu 1, tau 1e-9 and e 1000.1, it should be {exact:,.1f}.")
print(f"before: {before:,.1f}, off by {abs(before - exact):,.1f}")
print(f"after:  {after:,.1f}, off by {abs(after - exact):,.1f}\n")

assert 39_000 < abs(before - exact) < 39_600
assert abs(after - exact) < 0.1
