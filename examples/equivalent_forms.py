"""Enumerate the equivalent forms of a small graph with a relation, and pick the fastest by measuring."""

import timeit

import numpy as np
import tensorflow as tf
from kanren import conde, eq, lall, run

from metatf import mt, var
from metatf.relations import rewriteo


def distributes(left, right):
    a, b, c = var(), var(), var()
    return lall(eq(left, a @ (b + c)), eq(right, a @ b + a @ c))


def associates(left, right):
    a, b, c = var(), var(), var()
    return lall(eq(left, (a @ b) @ c), eq(right, a @ (b @ c)))


def equivalent(before, after):
    """Either law, in either direction."""
    return conde(
        *([law(*sides)] for law in (distributes, associates) for sides in ((before, after), (after, before)))
    )


def spelt(term):
    sign = {"MatMul": " @ ", "AddV2": " + "}.get(term.op.type)
    return f"({sign.join(map(spelt, term.op.inputs))})" if sign else term.op.name


shapes = {"A": [400, 400], "B": [400, 400], "u": [400, 1], "v": [400, 1]}
A, B, u, v = (mt.placeholder(tf.float32, shape=shape, name=name) for name, shape in shapes.items())

forms, q = [(A @ B) @ u + (A @ B) @ v], var()
for form in forms:  # the list grows until no rewrite gives anything new
    forms += [new for new in dict.fromkeys(run(0, q, rewriteo(equivalent, form, q))) if new not in forms]

values = {f"{name}:0": np.random.default_rng(0).random(shape) for name, shape in shapes.items()}
expected = values["A:0"] @ values["B:0"] @ (values["u:0"] + values["v:0"])
times = {}
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    for form in forms:
        compute = session.make_callable(form.reify(), [t.reify() for t in (A, B, u, v)])
        arguments = [value.astype(np.float32) for value in values.values()]
        np.testing.assert_allclose(compute(*arguments), expected, rtol=1e-4)
        times[spelt(form)] = min(timeit.repeat(lambda f=compute, a=arguments: f(*a), number=1, repeat=20))

for text in sorted(times, key=times.get):
    print(f"{times[text] * 1e6:7.0f} µs  {text}")
print(f"The fastest of {len(forms)} forms is {min(times, key=times.get)}.")
assert "(A @ (B @ (u + v)))" in times
