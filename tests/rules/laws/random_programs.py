"""Seeded array programs, made of the ops that the laws read, with sizes that are often 1 or open."""

import random

import numpy as np
import tensorflow as tf


class Program:
    """Builds one program in the default graph. `feeds` has a value for each placeholder."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.feeds, self.made = {}, []
        self.open_rate = self.random.choice([0, 0, 0.3])
        self.result = self.tensor(self.shape(), self.random.randint(2, 4))

    def size(self):
        return self.random.choice([1, 2, 2, 3, 3, 4, 6])

    def shape(self, least=0):
        return tuple(self.size() for _ in range(self.random.randint(least, 3)))

    def placeholder(self, value):
        shape = [None if self.random.random() < self.open_rate else size for size in value.shape]
        tensor = tf.compat.v1.placeholder(value.dtype, shape, name=f"x{len(self.feeds)}")
        self.feeds[tensor.op.name] = value
        return tensor

    def tensor(self, shape, depth):
        """A tensor that has this shape when it runs."""
        shape, random = tuple(shape), self.random
        earlier = [tensor for own, tensor in self.made if own == shape]
        if earlier and random.random() < 0.35:
            return random.choice(earlier)
        found = None
        while found is None:
            way = random.choice(WAYS) if depth and len(shape) < 5 else leaf
            found = way(self, shape, lambda inner: self.tensor(inner, depth - 1))
        self.made.append((shape, found))
        return found

    def narrower(self, shape):
        """A shape that broadcasts to this one."""
        return [1 if self.random.random() < 0.3 else n for n in shape[self.random.choice([0, 0, 1, 2]) :]]

    def operand_shapes(self, shape):
        first, second = list(shape), self.narrower(shape)
        for axis in range(1, len(second) + 1):
            if second[-axis] == shape[-axis] and self.random.random() < 0.3:
                first[-axis] = 1
        return self.random.sample([first, second], 2)

    def axis(self, rank):
        return self.random.randrange(rank) - self.random.choice([0, rank])


def leaf(p, shape, _):
    if p.random.random() < 0.1:
        return tf.constant(p.random.choice([0.0, 1.0, -2.0]), tf.float64, shape)
    if len(shape) == 2 and shape[0] == shape[1] and p.random.random() < 0.15:
        return p.random.choice(
            [tf.eye(shape[0], dtype=tf.float64), tf.constant(np.diag(np.arange(shape[0]) + 2.0))]
        )
    return p.placeholder(np.asarray(p.rng.normal(size=shape)))


def binary(p, shape, make):
    op = p.random.choice([tf.add, tf.add, tf.subtract, tf.multiply, tf.multiply, tf.maximum])
    return op(*map(make, p.operand_shapes(shape)))


def division(p, shape, make):
    return make(shape) / p.random.choice([lambda: 4.0, lambda: tf.exp(tf.sin(make(p.narrower(shape))))])()


def unary(p, shape, make):
    return p.random.choice([tf.negative, tf.square, tf.sin, tf.identity, lambda x: 3 * x, lambda x: x**2])(
        make(shape)
    )


def matmul(p, shape, make):
    if len(shape) >= 2:
        inner, flips = p.size(), [p.random.random() < 0.3 for _ in "ab"]
        matrices = [(shape[-2], inner), (inner, shape[-1])]
        sides = zip(p.operand_shapes(shape[:-2]), matrices, flips, strict=True)
        return tf.matmul(*(make([*batch, *own[:: -1 if flip else 1]]) for batch, own, flip in sides), *flips)


def einsum(p, shape, make):
    sizes = dict(zip("abcd", shape, strict=False)) | {"x": p.size(), "y": p.size()}
    output = "abcd"[: len(shape)]
    sides = [p.random.sample(sorted(sizes), p.random.randint(0, 2)) for _ in "ab"]
    for letter in output:
        if letter not in sides[0] + sides[1] or p.random.random() < 0.2:
            p.random.choice(sides).append(letter)
    equation = f"{''.join(sides[0])},{''.join(sides[1])}->{output}"
    if output and all(side[:1] == ["a"] and side.count("a") == 1 for side in sides):
        equation = equation.replace("a", "...")
    return tf.einsum(equation, *(make([sizes[letter] for letter in side]) for side in sides))


def reduction(p, shape, make):
    op = p.random.choice([tf.reduce_sum, tf.reduce_sum, tf.reduce_mean, tf.reduce_max])
    if 1 in shape and p.random.random() < 0.5:
        axis = shape.index(1)
        return op(make([*shape[:axis], p.size(), *shape[axis + 1 :]]), axis, keepdims=True)
    inner, axis = list(shape), p.axis(len(shape) + 1)
    inner.insert(axis % (len(shape) + 1), p.size())
    return op(make(inner), axis) if shape or p.random.random() < 0.5 else op(make(p.shape()))


def along_an_axis(p, shape, make):
    if shape:
        return (
            tf.nn.softmax(make(shape))
            if p.random.random() < 0.5
            else tf.cumsum(make(shape), p.axis(len(shape)))
        )


def transpose(p, shape, make):
    order = p.random.sample(range(len(shape)), len(shape))
    return (
        tf.transpose(make([shape[order.index(axis)] for axis in range(len(shape))]), order) if shape else None
    )


def reshape(p, shape, make):
    count, inner = int(np.prod(shape)), []
    for _ in range(p.random.randint(0, 2)):
        inner.append(p.random.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= inner[-1]
    return tf.reshape(make([*inner, count]), [-1, *shape[1:]] if shape else [])


def diagonal(p, shape, make):
    if len(shape) >= 2 and shape[-1] == shape[-2]:
        return tf.linalg.diag(make(shape[:-1]))
    if shape and p.random.random() < 0.6:
        return tf.linalg.diag_part(make([*shape, shape[-1] + (p.random.random() < 0.2)]))
    size = p.size()
    return tf.linalg.trace(make([*shape, size, size]))


def repetition(p, shape, make):
    if p.random.random() < 0.4:
        return tf.broadcast_to(make(p.narrower(shape)), shape) if shape else None
    times = [p.random.choice([n for n in range(1, size + 1) if size % n == 0]) for size in shape]
    return tf.tile(make([size // n for size, n in zip(shape, times, strict=True)]), times) if shape else None


def concat(p, shape, make):
    axis = p.axis(len(shape)) if shape else None
    if shape and shape[axis] > 1:
        first, second = list(shape), list(shape)
        first[axis] = p.random.randrange(1, shape[axis])
        second[axis] -= first[axis]
        return tf.concat([make(first), make(second)], axis)


def slicing(p, shape, make):
    inner, keys = [], []
    for size in (*shape, None):
        if p.random.random() < 0.25:
            inner.append(p.size())
            keys.append(p.random.randrange(-inner[-1], inner[-1]))
        if size == 1 and p.random.random() < 0.4:
            keys.append(None)
        elif size is not None:
            ways = [(size, slice(None))] * 3 + [(size + 1, slice(1, None)), (size + 2, slice(None, -2))]
            own, key = p.random.choice(
                [*ways, (2 * size, slice(None, None, -2)), (size + 2, slice(-size, 99))]
            )
            inner.append(own)
            keys.append(key)
    if slice(None) in keys and p.random.random() < 0.4:
        keys[keys.index(slice(None))] = ...
    if shape and p.random.random() < 0.15:
        return tf.slice(make([size + 1 for size in shape]), [1] * len(shape), [-1, *shape[1:]])
    return make(inner)[tuple(keys)] if keys else None


def gather(p, shape, make):
    axis, size = p.random.randint(0, len(shape)), p.size()
    end = p.random.randint(axis, min(axis + 2, len(shape)))
    indices = np.asarray(p.rng.integers(0, size, shape[axis:end]), np.int32)
    indices = indices if p.random.random() < 0.3 else p.placeholder(indices)
    return tf.gather(make([*shape[:axis], size, *shape[end:]]), indices, axis=axis)


def gather_per_example(p, shape, make):
    if shape:
        count, size = p.random.randint(1, min(2, len(shape))), p.size()
        indices = p.placeholder(p.rng.integers(0, size, shape[:count]))
        return tf.gather(make([shape[0], size, *shape[count:]]), indices, axis=1, batch_dims=1)


def gather_points(p, shape, make):
    if shape:
        sizes = [p.size() for _ in range(p.random.randint(1, 2))]
        points = np.stack([p.rng.integers(0, size, shape[0]) for size in sizes], 1)
        return tf.gather_nd(make([*sizes, *shape[1:]]), p.placeholder(points))


def computed_index(p, shape, make):
    axis, size = p.random.randint(0, len(shape)), p.size()
    at = p.placeholder(np.asarray(p.rng.integers(-size, size), np.int32))
    return make([*shape[:axis], size, *shape[axis:]])[(*[slice(None)] * axis, at)]


def tile_like(p, shape, make):
    if shape:
        rows = tf.shape(leaf(p, shape[:1], None))[0]
        return tf.tile(make([1, *shape[1:]]), [rows, *[1] * len(shape[1:])])


def segment_sum(p, shape, make):
    if shape:
        rows = p.size()
        segments = p.placeholder(p.rng.integers(-1, shape[0], rows))
        return tf.math.unsorted_segment_sum(make([rows, *shape[1:]]), segments, shape[0])


def convolution(p, shape, make):
    if len(shape) == 3:
        channels, width = p.size(), p.random.choice([1, 1, 2])
        kernel = tf.ensure_shape(make([1, width, channels, shape[2]]), [1, width, channels, shape[2]])
        return tf.nn.conv2d(make([*shape[:2], channels])[:, None], kernel, 1, "SAME")[:, 0]


def bias(p, shape, make):
    return tf.nn.bias_add(make(shape), make(shape[-1:])) if len(shape) > 1 else None


def split(p, shape, make):
    axis = p.random.randint(0, len(shape))
    if axis == len(shape) or p.random.random() < 0.3:
        return tf.unstack(make([*shape[:axis], 2, *shape[axis:]]), 2, axis)[1]
    parts = p.random.choice([2, [shape[axis], -1]])
    return tf.split(make([*shape[:axis], 2 * shape[axis], *shape[axis + 1 :]]), parts, axis)[1]


def stack(p, shape, make):
    axis = p.random.randrange(len(shape)) if shape else None
    if shape and shape[axis] == 2:
        return tf.stack([make(shape[:axis] + shape[axis + 1 :]) for _ in "ab"], axis)
    if shape and shape[axis] > 3:
        amounts = [[1, 2] if other == axis else [0, 0] for other in range(len(shape))]
        return tf.pad(make([*shape[:axis], shape[axis] - 3, *shape[axis + 1 :]]), amounts)


def one_hot(p, shape, _):
    if shape:
        axis = p.random.choice([-1, -1, 0])
        indices = np.asarray(p.rng.integers(-1, shape[axis] + 2, shape[1:] if axis == 0 else shape[:-1]))
        return tf.one_hot(p.placeholder(indices), shape[axis], axis=axis, dtype=tf.float64)


WAYS = [binary] * 4 + [matmul] * 4 + [reduction, slicing] * 2
WAYS += [
    division,
    unary,
    einsum,
    along_an_axis,
    transpose,
    reshape,
    diagonal,
    repetition,
    concat,
    gather,
    gather_per_example,
    gather_points,
    computed_index,
    tile_like,
    segment_sum,
    convolution,
    bias,
    split,
    stack,
    one_hot,
]
