"""What metatf costs beside TensorFlow itself: conversion, memory, calls, start-up and hard matches."""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from kanren import eq, lall, run

import metatf
from benchmarks.data import public_file
from benchmarks.report import print_table, seconds
from benchmarks.workloads import chain
from metatf import Rule, find, mt, rewrite, var
from metatf.patterns import rest, sum_of
from metatf.relations import fixpointo
from metatf.rules import SIMPLIFY

NODES = 10_000
x = var("x")
RULE = Rule(mt.log(mt.exp(x)), x)


def interleaved(calls, runs, setup=tuple):
    """The median time of each call."""
    times = [[seconds(call, setup)[0] for call in calls] for _ in range(runs)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def row(name, value, unit=""):
    return [name, f"{value:.2f}{unit}"]


def conversions():
    def imported(graph_def):
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(graph_def, name="")
        return graph

    assert len(rewrite(chain(NODES), RULE).node) == NODES // 2 + 1
    baseline, reading, rewriting = interleaved(
        [imported, mt, lambda g: rewrite(g, RULE)], 7, lambda: [chain(NODES)]
    )
    yield row("`mt(graph_def)`, against `import_graph_def`", reading / baseline)
    yield row("`GraphDef` in, rewritten `GraphDef` out, against the same", rewriting / baseline)


MEMORY = """
import sys
import tensorflow

def peak():
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if "VmHWM" in line)

before = peak()
from metatf import Rule, load, mt, rewrite, save, var
x = var()
after = rewrite(load(sys.argv[1]), Rule(mt.relu(x), mt.maximum(x, 0)))
save(after, sys.argv[2])
assert not any(op.type == "Relu" for op in after.ops)
print(peak() - before)
"""


def memory(layers, width):
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "in.pb"), Path(folder, "out.pb")
        out = mt.placeholder(tf.float32, shape=[1, width])
        for _ in range(layers):
            out = mt.relu(out @ np.random.default_rng(0).random((width, width), np.float32))
        metatf.save(out, source)
        done = subprocess.run([sys.executable, "-c", MEMORY, source, result], capture_output=True, check=True)
        size = source.stat().st_size
        assert result.stat().st_size > size
    name = f"load, rewrite and save {size / 1e6:.0f} MB in {layers} weights: peak memory against the file"
    yield row(name.replace("1 weights", "1 weight"), int(done.stdout) / size)


def calls():
    weights = [tf.Variable(tf.random.normal([32, 32])) for _ in range(4)]

    @tf.function
    def original(t):
        for weight in weights:
            t = tf.tanh(t @ weight)
        return t

    functions, data = [original, rewrite(original, RULE)], tf.ones([8, 32])
    assert np.array_equal(functions[0](data), functions[1](data))
    times = [[], []]
    for _ in range(10_000):
        for function, record in zip(functions, times, strict=True):
            start = time.perf_counter()
            function(data)
            record.append(time.perf_counter() - start)
    ratio = statistics.median(times[1]) / statistics.median(times[0])
    yield row("a call of a `tf.function` in which no rule fired, against the original", ratio)


def start_up():
    command = [sys.executable, "-m", "metatf.cli", "--help"]
    (elapsed,) = interleaved([lambda: subprocess.run(command, capture_output=True, check=True)], 5)
    yield row("`metatf --help`", elapsed, " s")


def relations():
    def log_exp(before, after):
        a = var()
        return lall(eq(before, mt.log(mt.exp(a))), eq(after, a))

    (elapsed,) = interleaved(
        [lambda out: run(1, x, fixpointo(log_exp, out, x))], 3, lambda: mt(chain(NODES)).outputs
    )
    assert not find(run(1, x, fixpointo(log_exp, mt(chain(NODES)).outputs[0], x)), mt.log(x))
    yield row("`fixpointo`, a node", elapsed / NODES * 1e6, " µs")


def sums():
    leaves = [mt.placeholder(tf.float32) for _ in range(40)]
    terms = [*map(mt.sin, leaves[:20]), *map(mt.cos, leaves[19:39])]
    rng = random.Random(0)
    rng.shuffle(terms)
    while len(terms) > 1:
        at = rng.randrange(len(terms) - 1)
        terms[at : at + 2] = [terms[at] + terms[at + 1]]
    product = leaves[0]
    for leaf in leaves[1:12]:
        product *= leaf
    for name, target, pattern, count in [
        (
            "`sum_of(sin(x), cos(x), rest())` in a 40-term sum",
            terms[0],
            sum_of(mt.sin(x), mt.cos(x), rest()),
            1,
        ),
        ("a 12-term sum against a 12-term product", product, sum_of(*(var() for _ in range(12))), 0),
    ]:
        elapsed, found = seconds(find, lambda target=target, pattern=pattern: (target, pattern))
        assert len(found) == count
        yield [name, f"{elapsed * 1e3:.1f} ms"]


def inception():
    if path := public_file("graphs/tensorflow-net/InceptionV3.meta"):
        before = metatf.load(path)
        elapsed, after = seconds(lambda: rewrite(before, SIMPLIFY))
        yield [
            "`SIMPLIFY` on InceptionV3.meta",
            f"{elapsed:.2f} s, {len(before.ops):,} to {len(after.ops):,} nodes",
        ]


if __name__ == "__main__":
    parts = (
        conversions(),
        memory(30, 2048),
        memory(1, 11_200),
        calls(),
        start_up(),
        relations(),
        sums(),
        inception(),
    )
    print_table(["measure", "result"], (line for part in parts for line in part))
