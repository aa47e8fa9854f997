"""Search for a faster form of one step of an iterative solver, and measure the gain."""

import timeit

import numpy as np
import tensorflow as tf

from metatf import Trace, optimize, summary

N = 768


@tf.function
def step(h, x, y):
    return tf.transpose(h) @ y + (tf.eye(N) - tf.transpose(h) @ h) @ x


rng = np.random.default_rng(0)
inputs = [tf.constant(rng.normal(size=shape), tf.float32) for shape in [(N, N), (N, 1), (N, 1)]]

trace = Trace()
fast = optimize(step, inputs=inputs, budget=15, trace=trace)

print("The search began with  h.T @ y + (eye - h.T @ h) @ x")
print("and used:", ", ".join(name for name, count in trace.counts.items() if count))
for label, function in ("before", step), ("after", fast):
    seconds = min(timeit.repeat(lambda function=function: function(*inputs), number=1, repeat=20))
    print(f"{label:>7}: {summary(function).flops:>12,} FLOPs, {seconds * 1e3:6.2f} ms")
print()

wanted = step(*inputs).numpy()
np.testing.assert_allclose(fast(*inputs), wanted, atol=1e-4 * np.abs(wanted).max())
assert summary(fast).flops < summary(step).flops / 50
