"""Generates a small TensorFlow program from a seed. It can be run eagerly, traced, or built in a graph.

The steps lean towards what rules look for, and towards near misses. Numbers are small multiples of a quarter,
so that ties and zeros occur, and so that a comparison does not hang on how a rewrite rounds.
"""

import dataclasses
import random

import numpy as np
import tensorflow as tf

OPEN_ONE = "U"
"""A size that the program leaves open, and that is always fed as 1: it broadcasts, unknown to any rule."""

INPUT_SHAPES = {"a": ("B", 3), "b": ("B", "S", 3), "c": (OPEN_ONE, 3), "d": (3,)}
INEXACT = 99
STEPS = []


@dataclasses.dataclass(frozen=True)
class Value:
    tensor: tf.Tensor
    shape: tuple
    degree: int = 1
    """How many of the given numbers were multiplied to make it. Up to 3, nothing has been rounded."""

    def like(self, tensor, degree=None):
        return Value(tensor, self.shape, self.degree if degree is None else degree)


def quarters(rng, shape, dtype):
    numbers = [rng.randint(-6, 6) / 4 for _ in range(int(np.prod(shape)))]
    return np.reshape(numbers, shape).astype(dtype.as_numpy_dtype)


def broadcast(first, second):
    """The shape of an elementwise result, or `None` if the shapes do not fit."""
    rank, shape = max(len(first), len(second)), []
    for one, other in zip(
        (1,) * (rank - len(first)) + first, (1,) * (rank - len(second)) + second, strict=True
    ):
        if one != other and not {one, other} & {1, OPEN_ONE}:
            return None
        shape.append(other if one == 1 or (one == OPEN_ONE and other != 1) else one)
    return tuple(shape)


class State(tf.Module):
    """What a program captures. It is made anew for each form of the program."""

    def __init__(self, program):
        rng, dtype = random.Random(program.seed), program.dtype
        self.weight = tf.Variable(quarters(rng, (3, 3), dtype), name="weight")
        self.total = tf.Variable(quarters(rng, (3,), dtype), name="total", trainable=False)
        twin = quarters(rng, (3,), dtype)
        self.constants = [tf.constant(twin), tf.constant(twin), tf.constant(quarters(rng, (50, 3), dtype))]
        if program.has_table:
            entries = tf.lookup.KeyValueTensorInitializer(np.int64([0, 2]), np.float32([0.5, -1.25]))
            self.table = tf.lookup.StaticHashTable(entries, 1.0)


class Program:
    def __init__(self, seed):
        rng = random.Random(seed)
        self.seed = seed
        self.dtype = rng.choice([tf.float32] * 5 + [tf.float64] * 2 + [tf.float16])
        self.has_table, self.assigns = rng.random() < 0.3, rng.random() < 0.35
        self.length = rng.randint(3, 9)
        self.specs = {
            name: tf.TensorSpec([size if isinstance(size, int) else None for size in shape], self.dtype, name)
            for name, shape in INPUT_SHAPES.items()
        }
        self.specs |= {
            "ids": tf.TensorSpec([None], tf.int64, "ids"),
            "flag": tf.TensorSpec([], tf.bool, "flag"),
        }

    def feeds(self, run):
        rng = random.Random(f"{self.seed} {run}")
        batch, length = rng.choice([(3, 2), (2, 4), (3, 3)] if run == 0 else [(1, 1), (1, 3), (2, 1)])
        sizes = {"B": batch, "S": length, OPEN_ONE: 1}
        feeds = {
            name: quarters(rng, [sizes.get(size, size) for size in shape], self.dtype)
            for name, shape in INPUT_SHAPES.items()
        }
        return feeds | {"ids": np.int64([rng.randrange(3) for _ in range(batch)]), "flag": np.bool_(run == 0)}

    def __call__(self, state, inputs, at_probe=lambda tensor: tensor):
        """The outputs by key, and the inner tensor named `probe`, which passes through `at_probe`."""
        values = [Value(inputs[name], shape) for name, shape in INPUT_SHAPES.items()]
        block = Block(self, state, inputs, values, self.seed, depth=0)
        block.grow(self.length // 2)
        probe = tf.identity(block.values[-1].tensor, name="probe")
        block.values[-1] = block.values[-1].like(at_probe(probe))
        probed = block.values[-1]
        block.grow(self.length - self.length // 2)
        results = {"y": block.values[-1], "z": block.combine(probed, tf.add)}
        return {key: block.after_effects(value.tensor, key) for key, value in results.items()}, probe


class Block:
    """The body of the program, or of a branch, loop or function in it."""

    def __init__(self, program, state, inputs, values, seed, depth):
        self.program, self.state, self.inputs, self.dtype = program, state, inputs, program.dtype
        self.values, self.rng, self.depth = list(values), random.Random(seed), depth
        self.effects = []
        """What the next use of the assigned variable must wait for. A version 1 graph orders nothing."""

    def grow(self, length):
        for _ in range(length):
            value = self.rng.choice(STEPS)(self, self.pick())
            if value.degree > 3 and value.degree % INEXACT:  # keeps products of products small
                value = value.like(tf.tanh(value.tensor), INEXACT)
            self.values.append(value)

    def pick(self):
        return self.values[-1] if self.rng.random() < 0.65 else self.rng.choice(self.values)

    def partner(self, x):
        """A value or a constant that broadcasts with `x`."""
        if self.rng.random() < 0.6:
            return self.rng.choice([y for y in (*self.values, x) if broadcast(x.shape, y.shape) is not None])
        last = tuple(size if isinstance(size, int) else 1 for size in x.shape[-1:])
        shape = self.rng.choice([(), last, (1, *last), (1, 1, 1)])
        return Value(self.constant(shape), shape)

    def constant(self, shape):
        return tf.constant(quarters(self.rng, shape, self.dtype))

    def combine(self, x, operation, y=None):
        y = y or self.partner(x)
        x, y = self.rng.sample([x, y], 2)
        degree = x.degree + y.degree if operation is tf.multiply else max(x.degree, y.degree)
        return Value(operation(x.tensor, y.tensor), broadcast(x.shape, y.shape), degree)

    def is_exact(self, x):
        return x.degree <= (1 if self.dtype == tf.float16 else 3)

    def after_effects(self, tensor, name=None):
        with tf.control_dependencies(self.effects):
            return tf.identity(tensor, name)

    def inner(self, x):
        """A function of a tensor like `x`, which gives another. It does the same each time it is traced."""
        seed, values = self.rng.random(), list(self.values)

        def body(tensor):
            start = x.like(tensor, INEXACT)
            block = Block(self.program, self.state, self.inputs, [*values, start], seed, self.depth + 1)
            # TensorFlow loses a control edge from a tensor of an outer graph, so the body waits on its own.
            block.effects = [tf.identity(tensor)] if self.program.assigns else []
            block.grow(block.rng.randint(1, 2))
            result = block.values[-1]
            fits = broadcast(x.shape, result.shape) == x.shape and result.shape != x.shape
            if result.shape != x.shape:
                result = x.like(tensor + (result.tensor if fits else tf.reduce_mean(result.tensor)))
            return tf.ensure_shape(block.after_effects(tf.tanh(result.tensor)), tensor.shape)

        return body

    def nested(self, x, run):
        """The result of `run`, a call, branch or loop over `x`, in its place among the effects."""
        if self.depth == 2:
            return elementwise(self, x)
        result = run(self.after_effects(x.tensor) if self.effects else x.tensor)
        # TensorFlow drops a control edge from a call that has no effects, but keeps one from its result.
        self.effects = [tf.identity(result)] if self.program.assigns else []
        return x.like(result, INEXACT)


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


@step(5)
def neutral(block, x):
    t, other = x.tensor, block.partner(x)
    widened = Value(t, broadcast(x.shape, other.shape), x.degree)
    return block.rng.choice(
        [
            lambda: x.like(t * 1),
            lambda: x.like(0 + t),
            lambda: x.like(t / 1 - 0),
            lambda: x.like(tf.negative(-t)),
            lambda: x.like(tf.identity(t)),
            lambda: x.like(tf.stop_gradient(t) + t),
            lambda: x.like(tf.add_n([t])),
            lambda: x.like(t * (tf.constant(2, t.dtype) * 3 - 5)),
            lambda: x.like(tf.reshape(t, tf.shape(t))),
            lambda: x.like(tf.reshape(tf.reshape(t, [-1]), tf.shape(t))),
            lambda: widened.like(t + tf.zeros_like(other.tensor)),
            lambda: widened.like(tf.ones(tf.shape(other.tensor), t.dtype) * t),
            lambda: widened.like(tf.broadcast_to(t, tf.shape(t + other.tensor))),
            lambda: widened.like((t + other.tensor) - other.tensor, max(x.degree, other.degree)),
        ]
    )()


@step(3)
def elementwise(block, x):
    small = tf.tanh(x.tensor)
    function = block.rng.choice(
        [
            tf.sigmoid,
            tf.square,
            lambda t: tf.math.log(1 + tf.exp(t)),
            lambda t: 1 / (1 + tf.exp(-t)),
            lambda t: tf.exp(t) - 1,
            lambda t: tf.sqrt(t * t + 1),
            lambda t: tf.math.log(tf.exp(t) + tf.exp(-t)),
            lambda t: tf.exp(t) / tf.reduce_sum(tf.exp(t), -1 if x.shape else None, keepdims=True),
            tf.custom_gradient(lambda t: (t * 1, lambda upstream: upstream * 2)),
        ]
    )
    return x.like(function(small), INEXACT)


@step(5)
def arithmetic(block, x):
    operations = [tf.add, tf.subtract, tf.multiply, tf.multiply, lambda s, t: s - (-t), lambda s, t: s + (-t)]
    operation, y = block.rng.choice(operations), block.partner(x)
    result = block.combine(x, operation, y)
    if block.rng.random() < 0.3:  # the same again, perhaps with its operands swapped
        result = block.combine(result, tf.add, block.combine(x, operation, y))
    return result


@step(3)
def piecewise(block, x):
    y = block.partner(x)
    if not (block.is_exact(x) and block.is_exact(y)):
        return arithmetic(block, x)
    operations = [
        tf.maximum,
        tf.minimum,
        lambda s, t: tf.maximum(s, t) + 2 * tf.maximum(t, s),
        lambda s, t: tf.nn.relu(s) - tf.abs(t),
        lambda s, t: tf.where((s > t) & True, s, -t),
        lambda s, t: tf.cast(tf.cast(s, tf.int32) * 1 // 2 + 0, s.dtype) + t,
        lambda s, t: tf.cast(tf.cast(s, tf.bool), s.dtype) * t,
    ]
    return block.combine(x, block.rng.choice(operations), y)


@step(1)
def casts(block, x):
    t = x.tensor
    choices = [tf.float64, tf.float32] if x.degree > 1 else [tf.float64, tf.float32, tf.float16, tf.bfloat16]
    for dtype in block.rng.choices(choices, k=2):
        t = tf.cast(t, dtype)
    return x.like(tf.cast(t, block.dtype))


@step(3)
def transposes(block, x):
    for _ in range(block.rng.randint(1, 2)):
        order = block.rng.sample(range(len(x.shape)), len(x.shape))
        x = Value(tf.transpose(x.tensor, np.int32(order)), tuple(x.shape[axis] for axis in order), x.degree)
    return x


@step(4)
def along_an_axis(block, x):
    if not x.shape:
        return Value(x.tensor[None], (1,), x.degree)
    t, axis = x.tensor, block.rng.randrange(len(x.shape))
    size, leading = x.shape[axis], (slice(None),) * axis

    def resized(tensor, *sizes, degree=x.degree):
        return Value(tensor, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]), degree)

    return block.rng.choice(
        [
            lambda: resized(tf.reduce_sum(t, axis)),
            lambda: resized(tf.reduce_sum(t, axis, keepdims=True), 1),
            lambda: resized(tf.reduce_mean(t, axis), degree=INEXACT),
            lambda: resized(t[(*leading, 0)]),
            lambda: resized(t[(*leading, slice(-1, None))], 1),
            lambda: resized(t[(*leading, slice(None, None, -1))], size),
            lambda: resized(tf.gather(t, [0, 0, 0], axis=axis), 3),
            lambda: resized(tf.squeeze(tf.expand_dims(t, axis), axis), size),
            lambda: resized(tf.concat([t, -t], axis)[(*leading, slice(1, None, 2))], size),
            lambda: resized(t * tf.cast(tf.shape(t)[axis], t.dtype), size, degree=x.degree + 1),
        ]
    )()


@step(4)
def layer(block, x):
    if len(x.shape) < 2 or x.shape[-1] != 3:
        x = block.values[block.rng.randrange(3)]
    matrix = block.rng.choice([lambda: block.constant((3, 3)), lambda: block.state.weight])
    product = block.rng.choice(
        [
            lambda t: t @ matrix(),
            lambda t: (t * 0.5) @ tf.transpose(matrix()),
            lambda t: t @ (matrix() + block.constant((3, 3))),
            lambda t: t @ matrix() + t @ matrix(),
            lambda t: tf.einsum("...i,ji->...j", t, matrix()),
            lambda t: tf.nn.bias_add(t @ matrix(), block.constant((3,))),
        ]
    )
    result = x.like(product(x.tensor), x.degree + 1)
    for operation in block.rng.choices([tf.add, tf.multiply], k=block.rng.randint(0, 2)):
        shape = block.rng.choice([(), (3,), (1, 3), (1, 1, 3)])
        result = block.combine(result, operation, Value(block.constant(shape), shape))
    return result


@step(3)
def captured(block, x):
    state, ids = block.state, block.inputs["ids"]
    choices = [
        lambda: Value(state.constants[0] * 2 + state.constants[1], (3,)),
        lambda: Value(tf.gather(state.constants[2], ids), ("B", 3)),
        lambda: Value(tf.gather(state.weight, ids) * 1, ("B", 3)),
    ]
    if block.program.has_table:
        choices += [lambda: Value(tf.cast(state.table[ids], block.dtype)[:, None], ("B", 1))] * 3
    y = block.rng.choice(choices)()
    fits = broadcast(x.shape, y.shape) is not None
    return block.combine(x if fits else block.values[0], block.rng.choice([tf.add, tf.multiply]), y)


@step(3)
def stateful(block, x):
    total = block.state.total
    with tf.control_dependencies(block.effects):
        before = total.read_value() * 1
    change = before
    if block.program.assigns:
        with tf.control_dependencies([before]):
            update = block.rng.choice([total.assign_add, total.assign_sub, total.assign])
            assignment = update(tf.tanh(tf.reduce_mean(x.tensor)) + block.constant((3,)), read_value=False)
        with tf.control_dependencies([assignment] if assignment is not None else []):
            block.effects = [total.read_value() * 1]
        change = before - 2 * block.effects[0]
    y = Value(tf.stop_gradient(change), (3,), INEXACT)
    return block.combine(x if broadcast(x.shape, (3,)) else block.values[0], tf.add, y)


@step(2)
def branch(block, x):
    first, second = block.inner(x), block.inner(x)
    choices = [block.inputs["flag"], block.inputs["flag"], tf.constant(True), tf.constant(2) < 1]
    condition = block.rng.choice([*choices, block.inputs["d"][0] > 0])
    return block.nested(x, lambda t: tf.cond(condition, lambda: first(t), lambda: second(t)))


@step(1)
def loop(block, x):
    body, count = block.inner(x), block.rng.choice([0, 2, tf.shape(block.inputs["a"])[0]])
    return block.nested(
        x,
        lambda t: tf.while_loop(lambda i, _: i < count, lambda i, s: (i + 1, body(s)), (tf.constant(0), t))[
            1
        ],
    )


@step(2)
def call(block, x):
    body = block.inner(x)
    function = body if tf.executing_eagerly() else tf.function(body, autograph=False)
    is_twice = block.rng.random() < 0.3
    return block.nested(x, lambda t: function(function(t)) if is_twice else function(t))
