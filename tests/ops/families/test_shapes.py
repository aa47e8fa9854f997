"""The direct rules against TensorFlow: against its inference, op by op, and against what programs give."""

import contextlib
import random

import numpy as np
import pytest
import tensorflow as tf

from metatf import mt
from metatf.meta.facts import Rejected, Symbolic, facts_of, facts_of_outputs
from metatf.meta.facts.fallback import inferred_by_tensorflow
from metatf.meta.terms.core import op_of


class Draw(random.Random):
    """Arguments that are right often enough, and wrong in many ways otherwise."""

    def dims(self, rank=None):
        rank = self.randrange(4) if rank is None or self.random() < 0.05 else rank
        return [self.choice([None, None, 1, 2, 2, 2, 2, 4, 0]) for _ in range(rank)]

    def tensor(self, rank=None, dtype=tf.float32):
        return mt.placeholder(dtype, None if self.random() < 0.04 else self.dims(rank))

    def number(self, low=-3, high=4):
        return self.randrange(low, high)

    def vector(self, length, low=-3, high=4):
        listed = [self.number(low, high) for _ in range(length)]
        if listed and self.random() < 0.15:
            listed[self.randrange(length)] = mt.placeholder(tf.int32, [])
            return mt.pack(listed)
        return np.array(listed, np.int32)

    def flag(self):
        return self.random() < 0.5

    def window(self, make, *operands, **attrs):
        layout = self.choice(["NHWC", "NCHW"])
        sizes = {
            "N": None,
            "H": self.choice([None, 3, 8]),
            "W": self.number(1, 9),
            "C": self.choice([None, 2]),
        }
        x = mt.placeholder(tf.float32, [sizes[axis] for axis in layout])
        for key in ["strides", *attrs]:
            attrs[key] = [1 if axis in "NC" else self.number(1, 4) for axis in layout]
        return make(x, *operands, padding=self.choice(["SAME", "VALID"]), data_format=layout, **attrs)


def strided_slice(d):
    length = d.number(1, 4)
    names = ["begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"]
    masks = {name: d.randrange(2**length) for name in names if d.random() < 0.4}
    strides = [d.choice([1, 1, 1, 2, -1, -2]) for _ in range(length)]
    return mt.stridedslice(d.tensor(3), d.vector(length), d.vector(length), strides, **masks)


def einsum(d):
    equation = d.choice(EQUATIONS)
    return mt.einsum([d.tensor() for _ in equation.split(",")], equation=equation)


EQUATIONS = [
    "ij,jk->ik",
    "...ij,...jk->...ik",
    "ii->i",
    "i...,i->...",
    "ij,k->",
    "ij->k",
    "...i->i",
    "ij->ii",
]
CASES = {
    "Mul": lambda d: mt.mul(d.tensor(), d.tensor()),
    "SelectV2": lambda d: mt.selectv2(d.tensor(dtype=tf.bool), d.tensor(), d.tensor()),
    "Select": lambda d: mt.select(d.tensor(dtype=tf.bool), d.tensor(2), d.tensor(2)),
    "AddN": lambda d: mt.addn([d.tensor(2), d.tensor(2)]),
    "BiasAdd": lambda d: mt.biasadd(d.tensor(), d.tensor(1), data_format=d.choice(["NHWC", "NCHW"])),
    "Softmax": lambda d: mt.softmax(d.tensor()),
    "Sum": lambda d: mt.sum(d.tensor(), d.vector(d.number(0, 3)), keep_dims=d.flag()),
    "ArgMax": lambda d: mt.argmax(d.tensor(), d.number()),
    "TopKV2": lambda d: mt.topkv2(d.tensor(), d.number()),
    "MatMul": lambda d: mt.matmul(d.tensor(2), d.tensor(2), transpose_a=d.flag(), transpose_b=d.flag()),
    "BatchMatMulV2": lambda d: mt.batchmatmulv2(d.tensor(3), d.tensor(), adj_x=d.flag(), adj_y=d.flag()),
    "Einsum": einsum,
    "Conv2D": lambda d: d.window(mt.conv2d, d.tensor(4), dilations=None),
    "Depthwise": lambda d: d.window(mt.depthwiseconv2dnative, d.tensor(4), dilations=None),
    "MaxPool": lambda d: d.window(mt.maxpool, ksize=None),
    "FusedBatchNormV3": lambda d: mt.fusedbatchnormv3(
        d.tensor(4), *[d.tensor(1) for _ in range(4)], is_training=d.flag()
    ),
    "ResizeBilinear": lambda d: mt.resizebilinear(d.tensor(4), d.vector(2, -1, 5)),
    "Fill": lambda d: mt.fill(d.vector(2, -2), d.tensor(0)),
    "BroadcastTo": lambda d: mt.broadcastto(d.tensor(), d.vector(d.number(1, 4), 1)),
    "Range": lambda d: mt.range(d.number(), d.number(), d.number()),
    "Reshape": lambda d: mt.reshape(d.tensor(), d.vector(d.number(0, 3), -2, 5)),
    "ExpandDims": lambda d: mt.expanddims(d.tensor(), d.number()),
    "Squeeze": lambda d: mt.squeeze(d.tensor(), axis=[d.number() for _ in range(d.number(0, 3))]),
    "Transpose": lambda d: mt.transpose(d.tensor(2), d.vector(2, 0, 2)),
    "ReverseV2": lambda d: mt.reversev2(d.tensor(), d.vector(d.number(0, 3))),
    "Pack": lambda d: mt.pack([d.tensor(1), d.tensor(1)], axis=d.number()),
    "Unpack": lambda d: mt.unpack(d.tensor(), num=2, axis=d.number()),
    "ConcatV2": lambda d: mt.concatv2([d.tensor(2), d.tensor(2)], d.number()),
    "Split": lambda d: mt.split(d.number(), d.tensor(), num_split=2),
    "SplitV": lambda d: mt.splitv(d.tensor(2), d.vector(2, -1, 3), d.number(), num_split=2),
    "Tile": lambda d: mt.tile(d.tensor(2), d.vector(2, -1)),
    "Pad": lambda d: mt.pad(d.tensor(1), [[d.number(-1), d.number(0)]]),
    "GatherV2": lambda d: mt.gatherv2(
        d.tensor(), d.tensor(dtype=tf.int32), d.number(), batch_dims=d.number(0, 2)
    ),
    "GatherNd": lambda d: mt.gathernd(d.tensor(), d.tensor(dtype=tf.int32)),
    "OneHot": lambda d: mt.onehot(d.tensor(dtype=tf.int32), d.number(), 1.0, 0.0, axis=d.number(-1, 1)),
    "Slice": lambda d: mt.slice(d.tensor(2), d.vector(2, 0, 3), d.vector(2, -1, 3)),
    "StridedSlice": strided_slice,
}
SAMPLES = 25


@pytest.mark.parametrize("name", CASES)
def test_a_rule_agrees_with_tensorflows_inference(name):
    draw, accepted = Draw(name), 0
    for _ in range(SAMPLES):
        term = CASES[name](draw)
        op = op_of(term[0] if isinstance(term, tuple) else term)
        inputs = list(map(facts_of, op.flat))
        ours, theirs = facts_of_outputs(op), inferred_by_tensorflow(op.node_def.attr, inputs)
        case = (
            op.node_def.attr,
            [(facts.dims, facts.elements) for facts in inputs],
            getattr(theirs, "reason", theirs),
            ours,
        )
        assert isinstance(ours, Rejected) == isinstance(theirs, Rejected), case
        for facts, dims in zip(ours, theirs, strict=True):
            assert tf.TensorShape(facts.dims).is_subtype_of(tf.TensorShape(dims)), case
            accepted += 1
    assert accepted


def size(draw, tensor):
    return tf.shape(tensor)[draw.randrange(len(tensor.shape or [1]))]


def called(a, b):
    return tf.function(lambda s, t: tf.reshape(s, [tf.shape(t)[0], -1]), autograph=False)(a, b)


STEPS = [
    lambda d, a, b: a + b,
    lambda d, a, b: a * tf.zeros_like(b),
    lambda d, a, b: tf.ones(tf.shape(a)) * 3.0,
    lambda d, a, b: tf.reshape(a, [size(d, b), -1]),
    lambda d, a, b: tf.reshape(a, [tf.reduce_prod(tf.shape(a)[:-1]), tf.shape(a)[-1]]),
    lambda d, a, b: tf.reshape(a, tf.concat([tf.shape(a)[::-1], [1]], 0)),
    lambda d, a, b: tf.fill([size(d, a) * 2 // size(d, b), size(d, a) + size(d, b)], 2.0),
    lambda d, a, b: tf.fill([tf.maximum(size(d, a), size(d, b)) - d.number(0, 2), tf.rank(a)], 2.0),
    lambda d, a, b: tf.cast(tf.range(d.number(0, 2), tf.cast(tf.size(a), tf.int64)), tf.float32),
    lambda d, a, b: tf.broadcast_to(a, tf.shape(b)),
    lambda d, a, b: tf.concat([a, b], d.number(-1, 1)),
    lambda d, a, b: tf.stack([a, b], d.number(-1, 1)),
    lambda d, a, b: tf.transpose(a),
    lambda d, a, b: tf.tensordot(a, b, 1),
    lambda d, a, b: tf.matmul(a, b, transpose_b=True),
    lambda d, a, b: tf.reduce_sum(a, -1, keepdims=d.flag()),
    lambda d, a, b: a[d.number() : size(d, b)],
    lambda d, a, b: a[..., None, :: d.choice([-1, 2])],
    lambda d, a, b: tf.gather(a, tf.range(size(d, b)), axis=-1),
    lambda d, a, b: tf.tile(a, tf.shape(b)),
    lambda d, a, b: tf.pad(a, [[1, 2]] * len(a.shape)),
    lambda d, a, b: tf.identity(tf.cond(size(d, a) > 1, lambda: a, lambda: b)),
    lambda d, a, b: called(a, b),
]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep(quick=[0, 1, 2, 3])
def test_what_is_claimed_holds_on_every_run(seed):
    draw = Draw(seed)
    with tf.Graph().as_default() as graph:
        inputs = [
            tf.compat.v1.placeholder(tf.float32, dims) for dims in ([None, None], [None, 2], [None], None)
        ]
        tensors = [*inputs, tf.constant([[1.0, 2.0], [3.0, 4.0]])]
        for _ in range(14):
            with contextlib.suppress(ValueError, IndexError, TypeError):
                tensors.append(draw.choice(STEPS)(draw, draw.choice(tensors), draw.choice(tensors)))
    terms = {op.name: op for op in mt(graph.as_graph_def()).ops}
    checked = 0
    with tf.compat.v1.Session(graph=graph) as session:
        for _ in range(4):
            feeds = {t: np.ones([n or draw.number(1, 4) for n in t.shape or [None, None]]) for t in inputs}
            meanings = {}
            for tensor in [*tensors, *(t.op.inputs[-1] for t in tensors if len(t.op.inputs) > 1)]:
                with contextlib.suppress(tf.errors.InvalidArgumentError):
                    value = session.run(tensor, feeds)
                    check(facts_of(terms[tensor.op.name].output(tensor.value_index)), value, meanings)
                    checked += 1
    assert checked > 20


def check(facts, value, meanings):
    """Each claim is true, and each symbol has one meaning."""
    assert facts.problem is None
    claims = (
        [(facts.shape, value.shape)] if facts.sizes is None else zip(facts.sizes, value.shape, strict=True)
    )
    for claim, actual in [*claims, *zip(facts.elements or (), value.flat, strict=False)]:
        if claim is not None:
            assert (claim if isinstance(claim, int) else meanings.setdefault(claim, actual)) == actual
        if isinstance(claim, Symbolic):
            factors = [meanings.get(Symbolic(1, (symbol,))) for symbol in claim.symbols]
            assert None in factors or claim.coefficient * np.prod(factors) == actual
    if facts.value() is not None:
        np.testing.assert_array_equal(facts.value(), value)
    if facts.fill is not None:
        assert (value == facts.fill).all()
