"""Builds a small graph, rewrites it, and runs it before and after."""

import dataclasses
from collections import Counter

import numpy as np
import tensorflow as tf

from metatf import Trace, rewrite
from tests.support import imported, placeholder, run, session, v1

EDGES = np.array([np.nan, np.inf, -np.inf, 0.0, -1.5, 3e38, 1e-30, 2.0], np.float32)


@dataclasses.dataclass(frozen=True)
class Loose:
    """An input whose placeholder knows less than its value's shape."""

    value: np.ndarray
    shape: list | None = None


@dataclasses.dataclass(frozen=True)
class Trial:
    before: np.ndarray
    after: np.ndarray
    fired: Counter
    ops: Counter
    """The rewritten graph's op types, but for its inputs, its constants and its output."""
    program: v1.GraphDef
    feeds: dict

    def values_of(self, op_type):
        """What each op of a type gives in the rewritten graph."""
        return run(
            [f"{node.name}:0" for node in self.program.node if node.op == op_type], self.feeds, self.program
        )

    def assert_equal(self):
        np.testing.assert_array_equal(self.after, self.before, strict=True)

    def assert_close(self, tolerance=1e-5):
        assert (self.after.shape, self.after.dtype) == (self.before.shape, self.before.dtype)
        before, after = self.before.astype(np.float64), self.after.astype(np.float64)
        assert np.isfinite(before).all()
        np.testing.assert_allclose(after, before, rtol=0, atol=tolerance * np.abs(before).max(initial=0))


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape)).astype(dtype)


def positive(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(0.5, 2, shape)).astype(dtype)


def erfc_gelu(x):
    """`tf.nn.gelu` as TensorFlow 2.22 spells it. In 2.18 it uses `erf` and a division."""
    return 0.5 * x * tf.math.erfc(-x * 0.7071067811865476)


def settled(program, rules, **options):
    """The rewritten program and the rules that fired, after checking that a second run changes nothing."""
    first, second = Trace(), Trace()
    new = rewrite(program, rules, trace=first, **options)
    rewrite(new, rules, trace=second, **options)
    assert not second.steps, second.steps
    return new, +Counter(first.counts)


def trial(rules, build, *inputs, optimize=False):
    feeds = {}
    with tf.Graph().as_default() as graph:
        tensors = []
        for given in inputs:
            value, shape = (given.value, given.shape) if isinstance(given, Loose) else (given, given.shape)
            tensors.append(placeholder(shape, dtype=value.dtype))
            feeds[tensors[-1].name] = value
        tf.raw_ops.Snapshot(input=build(*tensors), name="out")
    old = graph.as_graph_def()
    new, fired = settled(v1.graph_util.extract_sub_graph(old, ["out", *(t.op.name for t in tensors)]), rules)
    values = []
    for program in (old, new):
        with v1.Session(graph=imported(program)) if optimize else session(program) as sess:
            values.append(np.asarray(sess.run("out:0", feeds)))
    ops = Counter(node.op for node in new.node if node.op not in ("Placeholder", "Const", "Snapshot"))
    return Trial(*values, fired, ops, new, feeds)
