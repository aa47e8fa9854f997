"""Optimizes generated float32 programs, and holds each result to float64 on inputs that make sums cancel.

    python -m tests.differential.accuracy [COUNT] [--first SEED]

The search sees ordinary inputs only. Both forms run as users run them, with Grappler on. A form is wrong if
it has `MOST_LOST_BITS` fewer right bits than its original, in a typical element or in the root mean square.
"""

import argparse
import collections
import functools
import random
import sys
import time
import warnings
import zlib

import numpy as np
import tensorflow as tf
from rich.progress import track

from metatf import RewriteWarning, optimize
from metatf.rewriting.law import directions
from metatf.rules import LAWS
from metatf.search.costs import cost_named
from metatf.search.example_shapes import ExampleShapes
from metatf.search.scheduling import TargetSearch

MOST_LOST_BITS = 4
DRAWS = 8
EPSILON = np.finfo(np.float32).eps
SIZES = [1, 3, 8, 24]


class Program:
    """A function of matrices, in any dtype. Its differences, products and sums invite the laws."""

    def __init__(self, seed):
        self.random, self.shapes, self.made = random.Random(seed), [], []
        self.result = self.matrix(self.size(), self.size(), self.random.randint(2, 4))

    def __call__(self, *args):
        return self.result(args, {})

    def size(self):
        return self.random.choice(SIZES)

    def matrix(self, rows, columns, depth):
        """A function from the arguments to a matrix of this shape."""
        earlier = [made for shape, made in self.made if shape == (rows, columns)]
        if earlier and self.random.random() < 0.25:
            return self.random.choice(earlier)
        if depth and self.random.random() < 0.9:
            combine, *shapes = self.random.choice(WAYS)(self, rows, columns)
            parts = [self.matrix(*shape, depth - 1) for shape in shapes]
        else:
            combine, parts, position = None, [], len(self.shapes)
            self.shapes.append((rows, columns))

        def made(args, known):
            if made not in known:
                known[made] = combine(*(part(args, known) for part in parts)) if parts else args[position]
            return known[made]

        self.made.append(((rows, columns), made))
        return made


def binary(p, rows, columns):
    op = p.random.choice([tf.subtract, tf.subtract, tf.subtract, tf.add, tf.multiply])
    return op, (rows, columns), p.random.choice([(rows, columns), (1, columns), (rows, 1), (1, 1)])


def product(p, rows, columns):
    inner = p.size()
    if p.random.random() < 0.3:
        return functools.partial(tf.matmul, transpose_a=True), (inner, rows), (inner, columns)
    return tf.matmul, (rows, inner), (inner, columns)


def unary(p, rows, columns):
    ops = [
        tf.square,
        tf.abs,
        lambda a: a / 2,
        lambda a: a * 0.3,
        lambda a: a - 1e4,
        lambda a: 1 - a + 1e-8,
        lambda a: a - tf.reduce_mean(a, 0),
        lambda a: a - tf.reduce_mean(a, 1, keepdims=True),
        lambda a: a - a[:1],
        lambda a: a * tf.cast(tf.range(columns) % 3 < 2, a.dtype),
    ]
    return p.random.choice(ops), (rows, columns)


def reduction(p, rows, columns):
    if rows > 1 and columns > 1:
        return product(p, rows, columns)
    op, axis = p.random.choice([tf.reduce_sum, tf.reduce_mean]), int(columns == 1)
    return lambda a: op(a, axis, keepdims=True), (rows, p.size()) if axis else (p.size(), columns)


def steps(p, rows, columns):
    return lambda a: a[1:] - a[:-1], (rows + 1, columns)


def picked(p, rows, columns):
    if p.random.random() < 0.5:
        return lambda a: a[-rows:], (3 * rows, columns)
    return lambda a: tf.one_hot(tf.range(rows) % 5, 5, dtype=a.dtype) @ a, (5, columns)


def distances(p, rows, columns):
    inner = p.size()
    return lambda a, b: tf.reduce_sum(tf.square(a[:, None] - b), -1), (rows, inner), (columns, inner)


def gram(p, rows, columns):
    if rows != columns:
        return product(p, rows, columns)
    return lambda a: tf.matmul(a, a, transpose_a=True), (p.size(), rows)


def hidden_difference(p, rows, columns):
    """A difference that is not spelt as one, or whose terms are made to be close."""
    signs = np.r_[np.eye(columns), -np.eye(columns)]
    ops = [
        lambda a, b: tf.add_n([a, -b]),
        lambda a, b: tf.reduce_sum(tf.stack([a, -b]), 0),
        lambda a, b: a + -1 * b,
        lambda a, b: tf.nn.bias_add(a, -b[0]),
        lambda a, b: tf.concat([a, b], 1) @ tf.constant(signs, a.dtype),
        lambda a, b: a - tf.tile(b[:1], [rows, 1]),
        lambda a, b: (a + b) / 2 - a,
        tf.math.squared_difference,
    ]
    return p.random.choice(ops), (rows, columns), (rows, columns)


def difference_of_rows(p, rows, columns):
    others = [p.random.randrange(rows) for _ in range(rows)]
    ops = [
        lambda a: tf.constant(np.eye(rows) - np.eye(rows, k=1), a.dtype) @ a,
        lambda a: a - tf.gather(a, others),
        lambda a: a - tf.roll(a, 1, 0),
        lambda a: a - tf.ones([rows, rows], a.dtype) @ a / rows,
        lambda a: a - tf.gather(tf.math.unsorted_segment_mean(a, others, rows), others),
    ]
    return p.random.choice(ops), (rows, columns)


WAYS = [binary] * 5 + [product] * 5 + [unary, reduction] * 3 + [hidden_difference, difference_of_rows] * 2
WAYS += [steps, picked, distances, gram]


def large_offsets(rng, shapes):
    """Most arguments lie around one large number. The others are weights."""
    return [rng.normal(size=shape) + 1e4 * (rng.random() < 0.7) for shape in shapes]


def close_points(rng, shapes):
    """All rows of all arguments nearly coincide."""
    point = rng.normal(size=max(columns for _, columns in shapes))
    return [point[: shape[1]] * (1 + 1e-5 * rng.normal(size=shape)) for shape in shapes]


def mixed_scales(rng, shapes):
    """Each column has its own unit, and the large ones hardly vary."""
    units = 10.0 ** rng.integers(-3, 5, max(columns for _, columns in shapes))
    return [units[: shape[1]] + 1e-3 * rng.normal(size=shape) for shape in shapes]


HARD_INPUTS = [large_offsets, close_points, mixed_scales]


def whimsical_cost(seed):
    """FLOPs times a random price for each type of op, so that other forms win than the usual ones."""
    flops = cost_named("flops", ExampleShapes())
    return lambda op: (1 + flops(op)) * 10 ** (zlib.crc32(f"{seed}{op.type}".encode()) % 100 / 50)


def lost_bits(found, written, exact):
    """How many more bits one form loses than another: in a typical element, and in the root mean square."""
    if not np.isfinite(found[np.isfinite(written)]).all():
        return np.inf
    usable = np.isfinite(written) & (np.abs(exact) < 1e30)
    errors = [np.abs(it - exact)[usable] + EPSILON * np.abs(exact[usable]) + 1e-30 for it in (found, written)]
    if not usable.any():
        return 0.0
    typical = np.mean(np.log2(errors[0] / errors[1]))
    return max(typical, np.log2(np.linalg.norm(errors[0]) / np.linalg.norm(errors[1])))


def judged(seed):
    """`"unchanged"`, `"right"`, or what is wrong with one program or its optimized form."""
    program, rng = Program(seed), np.random.default_rng(seed)
    written = tf.function(program, [tf.TensorSpec(shape) for shape in program.shapes], autograph=False)
    ordinary = [tf.constant(rng.normal(size=shape), tf.float32) for shape in program.shapes]
    try:
        written(*ordinary)
    except tf.errors.InvalidArgumentError:  # Grappler breaks a few valid programs
        return "TensorFlow fails unedited"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RewriteWarning)
        cost = "flops" if seed % 2 else whimsical_cost(seed)
        found = optimize(written, cost=cost, inputs=ordinary, budget=5, progress=False)
    is_dropped = any(it.category is RewriteWarning for it in caught)
    if is_dropped:  # The original may be the inaccurate one, so the form is still held to float64.
        found = TargetSearch(written, list(directions(LAWS)), cost, {}, lambda _: None).run(
            time.monotonic() + 5
        )
    if found is written:
        return "unchanged"
    for draw in HARD_INPUTS:
        runs = []
        for _ in range(DRAWS):
            args = [tf.constant(it, tf.float32) for it in draw(rng, program.shapes)]
            runs.append([found(*args), written(*args), program(*(tf.cast(it, tf.float64) for it in args))])
        bits = np.median([lost_bits(*np.array(run, np.float64)) for run in runs])
        if bits > MOST_LOST_BITS:
            return f"wrong: it loses {bits:.1f} more bits on {draw.__name__}"
    return "right, but dropped" if is_dropped else "right"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=500)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    verdicts = collections.Counter()
    for seed in track(range(options.first, options.first + options.count), "Optimizing"):
        verdict = judged(seed)
        verdicts[verdict.partition(":")[0]] += 1
        if verdict not in ("right", "unchanged"):
            print(f"seed {seed}: {verdict}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return bool(verdicts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
