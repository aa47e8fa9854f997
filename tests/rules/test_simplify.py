import numpy as np
import pytest
import tensorflow as tf

from metatf import Rule, mt, rewrite, var
from metatf.rules import SIMPLIFY
from metatf.rules.casts import holds
from metatf.rules.redundancy import FOLDED_ELEMENTS
from tests.rules.trial import EDGES, Loose, normal, settled, trial
from tests.support import op_counts, placeholder, run, session, v1

raw = tf.raw_ops
CUBE, EMPTY = normal(2, 3, 4), normal(0, 3)
INTS = np.array([-(2**31), -300, -1, 0, 1, 300, 2**24 + 1, 2**31 - 1], np.int32)
WHOLE = np.round(normal(2, 3, 3) * 4)
"""Products of these are exact in any order of summation."""


def cast(x, *dtypes):
    for dtype in dtypes:
        x = raw.Cast(x=x, DstT=dtype)
    return x


REMOVED = {
    "x + 0": (lambda x: 0.0 + x - 0.0, [Loose(EDGES)], {}),
    "x * 1": (lambda x: 1.0 * x / 1.0, [Loose(EDGES)], {}),
    "integers": (lambda x: (x + 0) * 1, [INTS], {}),
    "ones that fit": (lambda x: x * tf.ones([1, 3, 1]), [Loose(CUBE, [None, 3, None])], {}),
    "many zeros": (lambda x: x + tf.zeros([300, 300]), [normal(300, 300)], {}),
    "ones like x": (lambda x: x * tf.ones_like(x) + tf.zeros_like(x), [Loose(CUBE)], {}),
    "empty": (lambda x: x + tf.zeros([0, 3]), [EMPTY], {}),
    "masks": (lambda x: (x & True) | False, [INTS > 0], {}),
    "negations": (lambda x: tf.negative(-x), [EDGES], {}),
    "inversions": (lambda x: tf.bitwise.invert(tf.bitwise.invert(x)), [INTS], {}),
    "x + -y": (lambda x, y: x + -y, [EDGES, EDGES[:, None]], {"Sub": 1}),
    "x - -y": (lambda x, y: x - -y, [EDGES, EDGES[:, None]], {"AddV2": 1}),
    "identities": (lambda x: tf.identity(raw.AddN(inputs=[x])), [EDGES], {}),
    "reshapes": (lambda x: tf.reshape(tf.reshape(x, [6, 4])[None], [-1]), [CUBE], None),
    "reshapes of any shape": (
        lambda x: tf.reshape(tf.reshape(x, [6, 4]), [-1]),
        [Loose(CUBE)],
        {"Reshape": 1},
    ),
    "there and back": (
        lambda x: tf.reshape(tf.reshape(x, [-1]), [-1, 3, 4]),
        [Loose(CUBE, [None, 3, 4])],
        {},
    ),
    "squeeze": (lambda x: tf.squeeze(tf.expand_dims(x, 1), 1), [CUBE], {}),
    "transposes": (lambda x: tf.transpose(tf.transpose(x, [1, 2, 0]), [0, 2, 1]), [CUBE], {"Transpose": 1}),
    "inverse transposes": (lambda x: tf.transpose(tf.transpose(x, [1, 2, 0]), [2, 0, 1]), [CUBE], {}),
    "transposed operands": (lambda a, b: tf.transpose(a) @ tf.transpose(b), list(WHOLE), {"MatMul": 1}),
    "flag and transpose": (
        lambda a, b: tf.matmul(a, tf.transpose(b), True, True),
        list(WHOLE),
        {"MatMul": 1},
    ),
    "batched": (lambda a: a @ tf.transpose(a, [0, 2, 1]), [WHOLE], {"BatchMatMulV2": 1}),
    "wider and back": (lambda x: cast(x, tf.float64, tf.float32), [EDGES], {}),
    "wider, then narrower": (lambda x: cast(x, tf.int64, tf.int8), [INTS], {"Cast": 1}),
    "constants": (lambda x: x * (tf.sqrt(tf.range(4.0)) + tf.fill([4], 2.0)), [CUBE], {"Mul": 1}),
    "constant nan": (lambda x: x + tf.constant(0.0) / 0.0, [EDGES], {"AddV2": 1}),
    "twins": (lambda x: tf.exp(x + 2) * tf.exp(2 + x), [EDGES], {"AddV2": 1, "Exp": 1, "Mul": 1}),
    "twin splits": (lambda x: tf.split(x, 2)[0] - tf.split(x, 2)[1] + tf.split(x, 2)[1], [CUBE], None),
}


@pytest.mark.parametrize("case", REMOVED)
def test_idle_ops_go_and_values_stay(case):
    build, inputs, remaining = REMOVED[case]
    result = trial(SIMPLIFY, build, *inputs)
    assert result.fired
    assert remaining is None or result.ops == remaining
    result.assert_equal()


COMPLEX = np.array([complex(np.inf, 1), 2j], np.complex64)

KEPT = {
    "log(x + 1e-9)": (lambda x: tf.math.log(x + 1e-9), [EDGES]),
    "x * 0": (lambda x: x * 0.0, [EDGES]),
    "x - x": (lambda x: x - x, [EDGES]),
    "sqrt(square(x))": (lambda x: tf.sqrt(tf.square(x)), [EDGES]),
    "argmin(relu(x))": (lambda x: tf.argmin(tf.nn.relu(x)), [np.float32([-1, -3, 2])]),
    "0 - x": (lambda x: 0.0 - x, [EDGES]),
    "1 / x": (lambda x: 1.0 / x, [EDGES]),
    "nearly ones": (lambda x: x * [1.0, 1.0, 1.0, 1.0000001], [CUBE]),
    "ones that stretch": (lambda x: x * tf.ones([5, 4]), [normal(1, 4)]),
    "ones that may stretch": (lambda x: x * tf.ones([5, 4]), [Loose(normal(1, 4), [None, 4])]),
    "ones beside any shape": (lambda x: x * tf.ones([1]), [Loose(normal())]),
    "zeros that add an axis": (lambda x: x + tf.zeros([1, 1]), [EDGES]),
    "zeros that empty x": (lambda x: x + tf.zeros([0]), [normal(1)]),
    "zeros like another": (
        lambda x, y: x + tf.zeros_like(y),
        [Loose(normal(1), [None]), Loose(EDGES, [None])],
    ),
    "complex infinity": (lambda x: x * tf.constant(1, tf.complex64), [COMPLEX]),
    "narrower and back": (lambda x: cast(x, tf.float16, tf.float32), [EDGES]),
    "integers through floats": (lambda x: cast(x, tf.float32, tf.int32), [INTS[1:-1]]),
    "floats through integers": (lambda x: cast(x, tf.int32, tf.float32), [CUBE]),
    "out of range through floats": (lambda x: cast(x, tf.float64, tf.int8), [INTS]),
    "signed through unsigned": (lambda x: cast(x, tf.uint32, tf.int64), [INTS]),
    "two unknown sizes": (lambda x, s: tf.reshape(x, s), [Loose(CUBE[0], [None, None]), np.int32([2, 6])]),
    "-1 beside 0": (lambda x: tf.reshape(tf.reshape(x, [0, 6]), [0, -1]), [Loose(EMPTY)]),
    "batch axes swapped": (lambda a: tf.transpose(a, [1, 0, 2]) @ a, [normal(3, 3, 3)]),
    "no conjugate": (lambda a: tf.transpose(a, [0, 2, 1]) @ a, [(WHOLE * (1 + 2j)).astype(np.complex64)]),
    "stop_gradient": (tf.stop_gradient, [EDGES]),
}


@pytest.mark.parametrize("case", KEPT)
def test_what_only_looks_idle_stays(case):
    build, inputs = KEPT[case]
    result = trial(SIMPLIFY, build, *inputs)
    assert not result.fired
    result.assert_equal()


def test_the_sign_of_a_zero_is_not_kept():
    result = trial(SIMPLIFY, lambda x: x + 0.0, np.float32([-0.0]))
    assert not np.signbit(result.before) and np.signbit(result.after)


def test_constants_that_differ_in_the_sign_of_a_zero_are_not_merged():
    result = trial(SIMPLIFY, lambda x: tf.stack([x / 0.0, x / -0.0]), np.float32([1]))
    np.testing.assert_array_equal(result.after, [[np.inf], [-np.inf]])


def test_every_chain_of_two_casts_keeps_its_values(graph):
    dtypes = [tf.bool, tf.uint8, tf.int8, tf.int32, tf.int64, tf.float16, tf.bfloat16, tf.float32, tf.float64]
    numbers = np.array([0, 1, 1.00049, 2.5, 100, 127, 255, 257, 2049, 2**24 + 1, 2**31 - 1, -1, -128, -3e9])
    feeds, outputs = {}, []
    for first in dtypes:
        x = placeholder([None], dtype=first)
        feeds[x] = run(cast(tf.constant(numbers), first))
        outputs += [cast(x, second, third) for second in dtypes if holds(second, first) for third in dtypes]
    new = rewrite(outputs, SIMPLIFY)
    assert op_counts(new)["Cast"] < len(dtypes) * 18 < op_counts(outputs)["Cast"]
    for after, before in zip(run(new, feeds), run(outputs, feeds), strict=True):
        assert after.tobytes() == before.tobytes()


@pytest.mark.parametrize(
    "build",
    [
        lambda: tf.fill([FOLDED_ELEMENTS + 1], 2.0),
        lambda: tf.fill([2**20, 2**20], 2.0),
        lambda: tf.range(1e15),
        lambda: tf.tile([[1.0]], [2**30, 2**30]),
        lambda: tf.range(1000.0)[:, None] * tf.range(1000.0),
        lambda: tf.reduce_sum(tf.constant(normal(FOLDED_ELEMENTS + 1))),
    ],
)
def test_a_large_constant_is_neither_made_nor_read(graph, build):
    old = build()
    assert rewrite(old, SIMPLIFY).op.type == old.op.type


def test_a_constant_at_the_cap_is_folded(graph):
    new = rewrite(tf.fill([FOLDED_ELEMENTS], 2.0), SIMPLIFY)
    assert new.op.type == "Const" and (run(new) == 2).all()


def test_an_error_among_constants_is_left_for_run_time(graph):
    new = rewrite(tf.constant(1) // 0, SIMPLIFY)
    with pytest.raises(tf.errors.InvalidArgumentError, match="division by zero"):
        run(new)


def test_folding_adds_nothing_to_the_default_graph(graph):
    new = rewrite(mt.exp(mt.mul(2.0, 0.0)), SIMPLIFY)
    assert (new.op.type, new.evaluate()) == ("Const", 1.0)
    assert not graph.get_operations()


def test_random_draws_are_neither_merged_nor_folded(graph):
    new = rewrite(tf.random.uniform([8]) - tf.random.uniform([8]), SIMPLIFY)
    assert op_counts(new)["RandomUniform"] == 2 and run(new).any()


@pytest.mark.parametrize(
    "copy", [lambda x: x + 0.0, lambda x: tf.negative(-x), lambda x: tf.reshape(x, [2, 2]) * 1.0]
)
def test_a_copy_of_a_ref_variable_stays_a_copy(graph, copy):
    variable = v1.Variable([[1.0, 2.0], [3.0, 4.0]], use_resource=False)
    old = copy(variable)
    with tf.control_dependencies([old]):
        update = v1.assign_add(variable, tf.ones([2, 2]))
    with tf.control_dependencies([update]):
        tf.square(old, name="out")
    new, _ = settled(graph, SIMPLIFY)
    with session(new) as sess:
        sess.run(variable.initializer.name)
        np.testing.assert_array_equal(sess.run("out:0"), [[1, 4], [9, 16]])


def test_an_identity_that_moves_a_tensor_stays(graph):
    x = placeholder([2])
    with tf.device("/cpu:1"):
        moved = tf.identity(x)
    assert op_counts(rewrite(tf.exp(moved), SIMPLIFY))["Identity"] == 1


def test_a_saver_s_file_name_is_not_merged_with_a_like_constant(graph):
    names = [tf.constant("model"), tf.constant("model")]
    assert op_counts(rewrite(tf.strings.join(names), SIMPLIFY))["Const"] == 2


def test_overridden_gradients_stay_without_a_warning(graph):
    x = placeholder([])
    with graph.gradient_override_map({"Identity": "Neg", "Exp": "Neg"}):
        y = tf.identity(x) * 1.0 + tf.exp(x) + tf.exp(x)
    new = rewrite(y, SIMPLIFY)
    assert "Mul" not in op_counts(new)
    assert run(tf.gradients(new, x), {x: 5.0}) == [-3.0]


def test_a_function_keeps_its_gradients():
    @tf.function
    def loss(x):
        return tf.stop_gradient(x * 1.0) * tf.nn.silu(x + tf.exp(0.0) - 0.0)

    x, simple = tf.constant([0.5, -2.0]), rewrite(loss, SIMPLIFY)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        before, after = loss(x), simple(x)
    assert "Exp" not in op_counts(simple.get_concrete_function(x))
    np.testing.assert_array_equal(after, before)
    np.testing.assert_allclose(tape.gradient(after, x), tape.gradient(before, x), rtol=1e-6)


def test_an_op_is_not_merged_with_a_twin_that_a_rule_has_replaced():
    def both(t):
        return tf.sin(t, name="first"), tf.sin(t, name="second")

    x = var("x")
    only_the_first = Rule(mt.sin(x), mt.cos(x), when=lambda m: m.root.op.name == "first")
    new = rewrite(tf.function(both), [*SIMPLIFY, only_the_first])
    np.testing.assert_allclose(new(CUBE), [np.cos(CUBE), np.sin(CUBE)], atol=1e-6)
