import math

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from metatf import find, freeze, rewrite
from metatf.patterns import gelu
from metatf.rules import PORTABLE
from tests.support import op_counts

M, R = tf.math, tf.raw_ops
SIZES = np.concatenate(
    [np.logspace(-30, 30, 61), np.linspace(0, 9, 181), [0.2499, 0.9999, 1.0001, 89, np.inf]]
)
NUMBERS = np.concatenate([SIZES, -SIZES, [np.nan]])
FUNCTIONS = "erf erfc log1p expm1 cosh sinh tan atan asin acos asinh acosh atanh".split()  # noqa: SIM905
A = np.random.default_rng(0).uniform(-0.9, 0.9, [2, 5, 6]).astype(np.float32)
A[0, 0, :2] = 0


def traced(function, shape=(None, 5, 6), dtype=tf.float32):
    return tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape, dtype, "a"))


def patches(a, padding, sizes=(2, 3), strides=(2, 1), rates=(1, 2)):
    images = tf.stack([a, -a], -1)
    return tf.image.extract_patches(images, *([1, *each, 1] for each in (sizes, strides, rates)), padding)


@tf.function(jit_compile=True)
def in_groups(images):
    return tf.nn.conv2d(images, A[:, :3, :4].reshape([1, 2, 3, 4]), 1, "SAME")


OTHERS = {
    "Xlogy": lambda a: M.xlogy(a, abs(a)),
    "Xlog1py": lambda a: M.xlog1py(a, abs(a) - 1),
    "Xdivy": lambda a: M.xdivy(a, a * a),
    "MulNoNan": lambda a: M.multiply_no_nan(tf.math.log(abs(a)), a),
    "Inv": lambda a: R.Inv(x=a + 2),
    "ClipByValue": lambda a: R.ClipByValue(t=a, clip_value_min=0.0, clip_value_max=0.5),
    "L2Loss": lambda a: tf.nn.l2_loss(a),
    "EuclideanNorm": lambda a: M.reduce_euclidean_norm(a, 1, keepdims=True),
    "ConjugateTranspose": lambda a: R.ConjugateTranspose(x=a, perm=[0, 2, 1]),
    "Snapshot": lambda a: R.Snapshot(input=a),
    "GuaranteeConst": lambda a: R.GuaranteeConst(input=a),
    "PreventGradient": lambda a: R.PreventGradient(input=a),
    "Roll": lambda a: [
        tf.roll(a, [1, -7, 6], [0, 1, -1]) + tf.roll(a, 2, 0) + tf.roll(a, tf.size(a), 1),
        tf.roll(a, -1, 0) + tf.roll(a, 1 - tf.size(a), 1),
    ],
    "ExtractImagePatches": lambda a: tf.concat(
        [tf.reshape(patches(a, padding), [-1]) for padding in ("SAME", "VALID")], 0
    ),
    "ShapeN": lambda a: tf.cast(tf.concat(tf.shape_n([a, a[:, 1:]]), 0), a.dtype),
    "PartitionedCall": lambda a: tf.nn.bias_add(in_groups(a[:, None]), tf.constant(A[0, 1, :4])),
    "Erfc": lambda a: tf.nn.gelu(tf.sin(a)),
    "StridedSlice": lambda a: a[:, : tf.shape(a)[0]][None, 1:, ..., 2, None],
}


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64, tf.float16])
def test_functions_keep_their_digits_over_the_whole_range(dtype):
    names = FUNCTIONS[2:] if dtype == tf.float64 else FUNCTIONS
    old = traced(lambda a: {name: getattr(M, name)(a) for name in names}, [None], dtype)
    new = rewrite(old, PORTABLE)
    assert not {name.title() for name in names} & set(op_counts(new))
    with np.errstate(over="ignore"):
        values = NUMBERS.astype(dtype.as_numpy_dtype)
        limits = np.finfo(values.dtype)
        for name, found in new(values).items():
            wide = np.clip(values, -9, 9) if name == "erf" else values  # TensorFlow's erf(inf) is nan
            expected = getattr(M, name)(wide.astype(np.float64)).numpy().astype(values.dtype)
            np.testing.assert_allclose(found, expected, rtol=8 * limits.eps, atol=limits.tiny, err_msg=name)


@pytest.mark.slow
def test_functions_keep_their_gradients():
    old = traced(lambda a: [getattr(M, name)(a + 2 * (name == "acosh")) for name in FUNCTIONS])
    new, a = rewrite(old, PORTABLE), tf.constant(A)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(a)
        pairs = list(zip(new(a), old(a), strict=True))
    for name, (found, expected) in zip(FUNCTIONS, pairs, strict=True):
        np.testing.assert_allclose(
            tape.gradient(found, a), tape.gradient(expected, a), 1e-4, 1e-6, err_msg=name
        )


@pytest.mark.parametrize("op_type", OTHERS)
def test_an_op_is_spelt_with_others(op_type):
    old = traced(OTHERS[op_type])
    new = rewrite(old, PORTABLE)
    assert op_counts(new) != op_counts(old)
    assert op_type == "StridedSlice" or op_type not in op_counts(new)
    np.testing.assert_allclose(new(A), old(A), rtol=1e-6, atol=1e-7)


def test_a_gelu_with_erf_becomes_the_one_that_both_converters_know():
    old = traced(lambda a: (a + a * M.erf(a / math.sqrt(2))) / 2)
    new = rewrite(old, PORTABLE)
    assert op_counts(new) != op_counts(old)
    assert (op_counts(new)["Erf"], op_counts(new)["Exp"], len(find(new, gelu()))) == (1, 0, 1)
    assert op_counts(rewrite(new, PORTABLE)) == op_counts(new)
    np.testing.assert_allclose(new(A), old(A), atol=1e-6)


@pytest.fixture(scope="module")
def everything():
    """A frozen transformer block, and each op that has a rule; and the same after `PORTABLE`."""
    causal, plain = keras.layers.MultiHeadAttention(2, 3), tf_keras.layers.MultiHeadAttention(2, 3)
    norm = keras.layers.LayerNormalization()

    def model(a):
        block = tf.nn.gelu(norm(causal(a, a, use_causal_mask=True) + plain(a, a)))
        parts = [getattr(M, name)(a + 2 * (name == "acosh")) for name in FUNCTIONS]
        parts += [function(a) for function in OTHERS.values()]
        return tf.concat([tf.reshape(part, [-1]) for part in (block, *parts)], 0)

    model(A)
    old = freeze(traced(model, [None, 5, 6]))
    return old, rewrite(old, PORTABLE)


def test_tflite_converts_the_result(everything):
    old, new = everything
    lite = tf.lite.TFLiteConverter.from_concrete_functions([new], tf.Module()).convert()
    interpreter = tf.lite.Interpreter(model_content=lite)
    interpreter.resize_tensor_input(0, A.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, A)
    interpreter.invoke()
    found = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.testing.assert_allclose(found, old(A), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_tf2onnx_converts_the_result(everything):
    tf2onnx, onnxruntime = pytest.importorskip("tf2onnx"), pytest.importorskip("onnxruntime")
    old, new = everything
    names = {"input_names": ["a:0"], "output_names": [new.outputs[0].name]}
    model, _ = tf2onnx.convert.from_graph_def(new.graph.as_graph_def(), **names)
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"a:0": A})
    np.testing.assert_allclose(found, old(A), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_its_gradient_in_the_tails(name):
    sizes = np.float32([0.01, 0.9999, 1.0001, 3, 6, 9, 15, 17, 20, 80, 1e4, 1e12])
    function, values = getattr(M, name), np.concatenate([sizes, -sizes])
    new, slopes = rewrite(traced(function, [None]), PORTABLE), []
    assert name.title() not in op_counts(new)
    for each, a in (new, tf.constant(values)), (function, tf.constant(values.astype(np.float64))):
        with tf.GradientTape() as tape:
            tape.watch(a)
            result = each(a)
        slopes.append(tape.gradient(result, a).numpy())
    is_finite = np.abs(result) < np.finfo(np.float32).max
    np.testing.assert_allclose(slopes[0][is_finite], slopes[1][is_finite], rtol=2e-4, atol=1e-37)
