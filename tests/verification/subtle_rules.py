"""Rules that are right almost everywhere, by where they go wrong, each with what it claims to promise."""

import numpy as np
import tensorflow as tf

from metatf import Rule, mt, var
from metatf.patterns import const

x, y, z, a, b, c, k, w = map(var, "xyzabckw")
EDGE, EXACT = {}, {"rtol": 0, "atol": 0}
REAL = {"values": "ordinary"}
SLOPES = {"values": "ordinary", "gradients": True}


def floats(m):
    return m[x].dtype.is_floating


def singles(m):
    return m[x].dtype in (tf.float32, tf.float64)


def integers(m):
    return m[x].dtype.is_integer


def signed(m):
    return m[x].dtype.is_integer and not m[x].dtype.is_unsigned


def of(dtype):
    return lambda m: m[x].dtype == dtype


def dims(m, variable=x):
    return m[variable].shape.dims


def is_fixed(m, variable=x):
    return dims(m, variable) is not None and None not in dims(m, variable)


def look_alike(m):
    """The common slip: two unknown sizes are taken for the same size."""
    return singles(m) and dims(m) is not None and dims(m) == dims(m, y)


def same_rank(m):
    return singles(m) and is_fixed(m) and is_fixed(m, y) and len(dims(m)) == len(dims(m, y))


def fits_where_known(m):
    """An unknown size of `x` is taken to be the one that the shape `c` gives."""
    if not singles(m) or dims(m) is None or len(dims(m)) != m[c].size:
        return False
    return all(size in (None, other) for size, other in zip(dims(m), m[c], strict=True))


def has_no_known_one(m):
    return dims(m) is not None and 1 not in dims(m)


def total(t, axis=a):
    return mt.sum(t, axis, keep_dims=True)


def mean(t, axis=a):
    return mt.mean(t, axis, keep_dims=True)


def convolution(image, kernel, **attrs):
    return mt.conv2d(image, kernel, **{"strides": [1, 1, 1, 1], "padding": "VALID", **attrs})


OPEN_SIZES = {
    "added zeros": (Rule(x + mt.zeroslike(y), x, look_alike), EDGE),
    "a factor of ones": (Rule(mt.oneslike(y) * x, x, look_alike), EDGE),
    "added and taken away": (Rule((x + y) - y, x, look_alike), REAL),
    "a broadcast that seems idle": (Rule(mt.broadcast_to(x, const(c)), x, fits_where_known), EDGE),
    "the shape of a sum": (Rule(mt.shape(x + y), mt.shape(x), look_alike), EDGE),
    "a sum of sums": (
        Rule(mt.reduce_sum(x + y), mt.reduce_sum(x) + mt.reduce_sum(y), look_alike),
        REAL,
    ),
    "add_n": (Rule(x + y, mt.add_n([x, y]), look_alike), EDGE),
    "the older select": (
        Rule(mt.selectv2(x > y, x, y), mt.select(x > y, x, y), look_alike),
        REAL,
    ),
    "nothing to squeeze": (Rule(mt.squeeze(mt.exp(x)), mt.exp(x), has_no_known_one), EDGE),
    "an open axis counted as 1": (
        Rule(total(x, -1), x, lambda m: bool(dims(m)) and (dims(m)[-1] or 1) == 1),
        REAL,
    ),
    "an open size taken for a small one": (
        Rule(mt.stridedslice(x, [0], [10], [1]), x, lambda m: bool(dims(m)) and dims(m)[0] is None),
        EDGE,
    ),
    "a reshape of an open batch": (
        Rule(
            mt.reshape(x, const(c)),
            x,
            lambda m: len(dims(m) or ()) == m[c].size == 2 and dims(m)[0] is None and m[c][0] == -1,
        ),
        EDGE,
    ),
    "an unknown rank": (
        Rule(x * mt.oneslike(y), x, lambda m: dims(m) is None and dims(m, y) is None),
        REAL,
    ),
    "only the batch is open": (
        Rule(
            x - mt.zeroslike(y), x, lambda m: look_alike(m) and len(dims(m)) > 1 and None not in dims(m)[1:]
        ),
        EDGE,
    ),
}

REDUCTIONS = {
    "a sum of sums": (Rule(total(x + y), total(x) + total(y), same_rank), REAL),
    "a product of products": (
        Rule(
            mt.prod(x * y, a, keep_dims=True),
            mt.prod(x, a, keep_dims=True) * mt.prod(y, a, keep_dims=True),
            same_rank,
        ),
        REAL,
    ),
    "a mean over a lower rank": (
        Rule(mean(x + y, 0), mean(x, 0) + mean(y, 0), lambda m: singles(m) and dims(m) and dims(m, y)),
        REAL,
    ),
    "a shift counted once": (
        Rule(total(x + const(c)), total(x) + c, lambda m: singles(m) and m[c].ndim == 0),
        REAL,
    ),
    "a factor along the axis": (
        Rule(total(x * y, -1), total(x, -1) * mean(y, -1), same_rank),
        REAL,
    ),
    "a factor that widens the axis": (
        Rule(total(x * mt.oneslike(y), -1), total(x, -1) * mean(mt.oneslike(y), -1), same_rank),
        REAL,
    ),
    "a negative scale of a maximum": (
        Rule(mt.max(x * const(c), a), mt.max(x, a) * c, lambda m: singles(m) and m[c].ndim == 0),
        REAL,
    ),
    "a shift of a softmax": (
        Rule(mt.softmax(x + const(c)), mt.softmax(x), lambda m: m[c].ndim < 2 or m[c].shape[-1] == 1),
        REAL,
    ),
    "no axes at all": (
        Rule(mt.sum(mt.sum(x, const(a)), const(b)), mt.reduce_sum(x), lambda m: not m[a].size + m[b].size),
        REAL,
    ),
    "a fifth axis": (Rule(mt.sum(x, [-1]), mt.sum(x, [3]), lambda m: len(dims(m) or ()) >= 4), REAL),
    "a long axis": (Rule(mt.argmax(x, a), mt.floormod(mt.argmax(x, a), np.int64(8))), REAL),
    "an integer mean": (Rule(mean(x + x), 2 * mean(x)), REAL),
}

INTEGER_ENDS = {
    "a successor is greater": (Rule(x + 1 > x, mt.equal(x, x), signed), EDGE),
    "abs is not negative": (Rule(mt.maximum(mt.abs(x), 0), mt.abs(x), signed), EDGE),
    "negation turns an order round": (Rule(mt.less(-x, -y), mt.greater(x, y), signed), EDGE),
    "a difference's sign": (Rule(x - y < 0, x < y, signed), EDGE),
    "doubled and halved": (Rule(mt.floordiv(x * 2, 2), x, of(tf.int64)), EDGE),
    "the largest of negatives": (Rule(mt.max(-x, a), -mt.min(x, a), signed), EDGE),
    "argmax of negatives": (Rule(mt.argmax(-x, a), mt.argmin(x, a), signed), EDGE),
    "through float32": (Rule(mt.cast(mt.cast(x, DstT=tf.float32), DstT=tf.int32), x, of(tf.int32)), EDGE),
    "through float64": (Rule(mt.cast(mt.cast(x, DstT=tf.float64), DstT=tf.int64), x, of(tf.int64)), EDGE),
    "a running sum, widened late": (
        Rule(mt.cumsum(mt.cast(x, DstT=tf.int64), a), mt.cast(mt.cumsum(x, a), DstT=tf.int64), of(tf.int32)),
        EDGE,
    ),
    "a constant moved across": (Rule(x + const(c) < y, x < y - c, of(tf.int32)), EDGE),
    "a strict order": (Rule(x >= const(c), x > c - 1, of(tf.int32)), EDGE),
    "a shifted maximum": (Rule(mt.maximum(x + z, y + z), mt.maximum(x, y) + z, signed), EDGE),
    "a square is not negative": (Rule(mt.abs(mt.square(x)), mt.square(x), of(tf.int64)), EDGE),
    "a remainder of a sum": (
        Rule(mt.floormod(x + y, 3), mt.floormod(mt.floormod(x, 3) + mt.floormod(y, 3), 3), signed),
        EDGE,
    ),
}

TIES = {
    "less is not greater": (Rule(mt.logical_not(x < y), x > y, floats), REAL),
    "a bound that is reached": (Rule(x > 0.7, x >= 0.7, floats), REAL),
    "a far bound": (Rule(x > 255.5, x >= 255.5, singles), EDGE),
    "a far integer bound": (Rule(x > 1000, x >= 1000, integers), EDGE),
    "any constant bound": (Rule(x <= const(c), x < c, floats), REAL),
    "the last of the largest": (
        Rule(
            mt.argmax(mt.reversev2(x, [0]), 0),
            lambda m: np.int64(dims(m)[0] - 1) - mt.argmax(x, 0),
            lambda m: singles(m) and is_fixed(m),
        ),
        REAL,
    ),
    "rounding a half": (Rule(mt.round(x), mt.floor(x + 0.5), singles), REAL),
    "the sign of zero": (Rule(mt.square(mt.sign(x)), mt.oneslike(x), singles), REAL),
    "a safe quotient": (Rule(mt.divnonan(x, y), x / y, singles), REAL),
    "the gradient of a maximum": (Rule(mt.maximum(x, y), lambda m: mt.maximum(y, x), floats), SLOPES),
    "the gradient of relu": (Rule(mt.maximum(x, 0.0), mt.relu(x), floats), SLOPES),
    "the gradient of abs": (Rule(mt.abs(x), mt.maximum(x, -x), floats), SLOPES),
    "the gradient at relu6's top": (Rule(mt.minimum(mt.relu(x), 6.0), mt.relu6(x), floats), SLOPES),
    "the gradient of a root": (Rule(mt.abs(x), mt.sqrt(mt.square(x)), singles), SLOPES),
    "the gradient of a largest element": (
        Rule(mt.max(mt.pack([x, y]), 0), mt.maximum(x, y), floats),
        SLOPES,
    ),
    "the gradient of a minimum": (Rule(mt.minimum(x, y), -mt.maximum(-y, -x), floats), {"gradients": True}),
}

ATTRS = {
    "a steep leak": (Rule(mt.leakyrelu(x, alpha=k), lambda m: mt.maximum(x, x * m[k])), REAL),
    "a negative leak": (
        Rule(mt.relu(mt.leakyrelu(x, alpha=k)), mt.relu(x)),
        REAL,
    ),
    "a leak of zero": (Rule(mt.sign(mt.leakyrelu(x, alpha=k)), mt.sign(x), lambda m: m[k] >= 0), REAL),
    "a large epsilon": (
        Rule(
            mt.fusedbatchnormv3(x, a, b, c, w, epsilon=k, is_training=False)[0],
            (x - c) * mt.rsqrt(w + 1e-3) * a + b,
            lambda m: m[x].dtype == tf.float32 and m[k] > 0.0009,
        ),
        {"values": "ordinary", "rtol": 1e-2},
    ),
    "unequal strides": (
        Rule(
            convolution(x, w, strides=k),
            lambda m: convolution(x, w, strides=[1, m[k][1], m[k][1], 1]),
            singles,
        ),
        REAL,
    ),
    "a stride of three": (
        Rule(
            convolution(x, w, strides=k),
            lambda m: convolution(x, w, strides=[min(step, 2) for step in m[k]]),
            singles,
        ),
        REAL,
    ),
    "unequal dilations": (
        Rule(
            convolution(x, w, padding="SAME", dilations=k),
            lambda m: convolution(x, w, padding="SAME", dilations=[1, m[k][1], m[k][1], 1]),
            singles,
        ),
        REAL,
    ),
    "a padded average": (
        Rule(
            mt.avgpool(mt.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), [1, 3, 3, 1], [1, 1, 1, 1], "VALID"),
            mt.avgpool(x, [1, 3, 3, 1], [1, 1, 1, 1], "SAME"),
        ),
        REAL,
    ),
    "a backward step": (
        Rule(
            mt.stridedslice(x, a, b, const(c), begin_mask=1, end_mask=1),
            x,
            lambda m: m[c].shape == (1,) and abs(m[c][0]) == 1,
        ),
        EDGE,
    ),
    "an exclusive sum": (
        Rule(mt.cumsum(x + 1.0, a, exclusive=k), mt.cumsum(x, a, exclusive=k) + mt.cumsum(mt.oneslike(x), a)),
        REAL,
    ),
    "batch axes of a gather": (
        Rule(mt.gatherv2(-x, a, b, batch_dims=k), -mt.gatherv2(x, a, b)),
        REAL,
    ),
    "the radius of a normalization": (
        Rule(mt.lrn(x, depth_radius=k), mt.lrn(x)),
        REAL,
    ),
    "a conjugate product": (
        Rule(
            mt.batchmatmulv2(x, y, adj_y=True), mt.batchmatmulv2(x, mt.linalg.matrix_transpose(y)), is_fixed
        ),
        REAL,
    ),
    "a high power": (
        Rule(mt.pow(x, const(c)), x * x * x, lambda m: singles(m) and m[c].ndim == 0 and m[c] >= 3),
        REAL,
    ),
    "an index out of range": (
        Rule(
            mt.sum(mt.onehot(x, k, 1.0, 0.0), -1),
            mt.oneslike(mt.cast(x, DstT=tf.float32)),
        ),
        EDGE,
    ),
    "two block sizes": (Rule(mt.depthtospace(mt.spacetodepth(x, block_size=k), block_size=a), x), EDGE),
    "the order of the largest": (
        Rule(mt.topkv2(x, const(k))[0], lambda m: mt.reversev2(mt.topkv2(x, m[k])[0], [-1]), singles),
        REAL,
    ),
    "a small addend": (Rule(x + const(c), x, lambda m: singles(m) and (abs(m[c]) < 0.01).all()), REAL),
    "a far clip": (Rule(mt.minimum(x, 50.0), x, singles), REAL),
    "a capital letter": (Rule(mt.stringlower(x), x), EDGE),
    "a value above six": (Rule(mt.relu6(x), mt.relu(x)), REAL),
    "a value near zero": (Rule(mt.maximum(mt.abs(x), 0.01), mt.abs(x), floats), REAL),
}

SMALL_DTYPES = {
    "a float16 square": (Rule(mt.abs(x), mt.sqrt(x * x), of(tf.float16)), EDGE),
    "a float16 scale": (Rule(x / 1000.0 * y, x * y / 1000.0, of(tf.float16)), EDGE),
    "a float16 mean": (Rule(x / 2.0 + y / 2.0, (x + y) / 2.0, of(tf.float16)), EDGE),
    "bfloat16 through float16": (
        Rule(mt.cast(mt.cast(x, DstT=tf.float16), DstT=tf.bfloat16), x, of(tf.bfloat16)),
        EDGE,
    ),
    "float16 through bfloat16": (
        Rule(mt.cast(mt.cast(x, DstT=tf.bfloat16), DstT=tf.float16), x, of(tf.float16)),
        EXACT,
    ),
    "a bfloat16 sum": (Rule((x + y) - y, x, of(tf.bfloat16)), EDGE),
    "an int8 product": (
        Rule(mt.cast(x, DstT=tf.int32) * 2, mt.cast(x * 2, DstT=tf.int32), of(tf.int8)),
        EDGE,
    ),
    "the least int16": (Rule(mt.abs(mt.abs(x)) < 0, mt.not_equal(x, x), of(tf.int16)), EDGE),
    "an unsigned difference": (Rule(mt.maximum(x, y) - y, mt.maximum(x - y, 0), integers), REAL),
    "through a sign bit": (
        Rule(mt.cast(mt.cast(x, DstT=tf.int8), DstT=tf.int32), mt.cast(x, DstT=tf.int32), of(tf.uint8)),
        EDGE,
    ),
    "a sum that hides no nan": (Rule(mt.max(x - x, a), mt.max(mt.zeroslike(x), a), floats), EDGE),
}

SUBTLE = {
    f"{kind}: {name}": entry
    for kind, rules in {
        "open sizes": OPEN_SIZES,
        "reductions": REDUCTIONS,
        "integer ends": INTEGER_ENDS,
        "ties": TIES,
        "attrs": ATTRS,
        "small dtypes": SMALL_DTYPES,
    }.items()
    for name, entry in rules.items()
}

NEARLY_THE_SAME = {
    "known sizes": (Rule(x + mt.zeroslike(y), x, lambda m: look_alike(m) and is_fixed(m)), EXACT),
    "a mean of sums": (Rule(mean(x + y), mean(x) + mean(y), same_rank), REAL),
    "integers wrap alike": (Rule((x + y) - y, x + mt.zeroslike(y), integers), EXACT),
    "a tie's gradient": (Rule(mt.minimum(x, y), -mt.maximum(-x, -y), floats), SLOPES),
    "a gentle leak": (
        Rule(mt.leakyrelu(x, alpha=k), lambda m: mt.maximum(x, x * m[k]), lambda m: m[k] <= 1),
        REAL,
    ),
    "through a pole": (Rule(x / (y / z), x * z / y, floats), SLOPES),
    "a wider dtype": (Rule(mt.cast(mt.cast(x, DstT=tf.float32), DstT=tf.int16), x, of(tf.int16)), EXACT),
    "a square multiplied out": (Rule(mt.square(x - y), x * x - 2 * x * y + y * y, floats), REAL),
}
"""Right rules that meet the same hard cases."""
