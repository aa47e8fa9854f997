"""What is known of a tensor: open sizes, constants and errors, also through calls."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import mt, var
from metatf.meta import facts
from metatf.meta.facts import covers, elements_of, fill_of, problem_of, same_shape, sizes_of, value_of
from metatf.meta.terms.rebuilding import rebuilt


def placeholder(dims, dtype=tf.float32):
    return mt.placeholder(dtype, shape=dims)


def stored(function, *specs):
    """The inputs and the result of a function, read from a `GraphDef`."""
    with tf.Graph().as_default() as graph:
        inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
        result = function(*inputs)
    model = mt(graph.as_graph_def())
    return [model[tensor.name] for tensor in (*inputs, result)]


def test_sizes_are_followed_through_shape_arithmetic():
    x = placeholder([None, None, 6])
    batch, length, _ = sizes_of(x)
    rows = mt(lambda t: tf.reshape(t, [tf.reduce_prod(tf.shape(t)[:2]), 6]))(x)
    heads = mt(lambda t: tf.reshape(t, [tf.shape(t)[0], -1, 2, 3]))(x)
    assert batch != length
    assert sizes_of(rows) == (length * batch, 6)
    assert sizes_of(heads) == (batch, length, 2, 3)
    assert elements_of(mt.cast(mt.shape(heads), DstT=tf.int64)) == (batch, length, 2, 3)
    assert facts.element_count(rows) == facts.element_count(heads)


@pytest.mark.parametrize("dims", [[None, 3], None])
def test_a_broadcast_of_open_sizes_equals_neither(dims):
    x, y = placeholder(dims), placeholder(dims)
    assert not same_shape(x + y, x) and not same_shape(x + y, y) and not covers(x, y)
    assert same_shape(x + y, y * x) and covers(x + y, x) and covers(x, mt.zeroslike(x))
    assert same_shape(mt.reshape(x, mt.shape(x)), x)


def test_an_unknown_entry_of_a_shape_may_be_minus_one():
    x, n = placeholder([None, 4]), placeholder([], tf.int32)
    assert not same_shape(mt.reshape(x, [n, 2]), mt.reshape(x, [n, 4]))
    assert elements_of(mt.shape(x)[0] - 1) == (None,)


def test_minus_one_is_followed_only_where_an_empty_batch_gives_the_same():
    x, rows = placeholder([None, None, 6]), lambda t: tf.shape(t)[0] * tf.shape(t)[1]
    assert tf.reshape(tf.zeros([0, 5, 6]), [0, -1]).shape == [0, 30]
    assert sizes_of(mt(lambda t: tf.reshape(t, [tf.shape(t)[0], -1]))(x))[1] == 6 * sizes_of(x)[1]
    assert mt(lambda t: tf.reshape(t, [rows(t), -1]))(x).shape == [None, None]


def test_two_reads_of_a_variable_may_differ_in_an_open_size():
    reference = mt.variablev2(shape=[None, 2], dtype=tf.float32)
    handle = mt.varhandleop(dtype=tf.float32, shape=[None, 2])
    for read in lambda: mt.identity(reference), lambda: mt.readvariableop(handle, dtype=tf.float32):
        assert read().shape == [None, 2] and not same_shape(read(), read())


def test_facts_pass_through_calls_and_conditionals():
    inner = tf.function(lambda t: tf.reshape(t, [-1]), input_signature=[tf.TensorSpec([None, None])])
    outer = tf.function(lambda t: tf.cond(t[0, 0] > 0, lambda: inner(t), lambda: -inner(t)))
    x, result = stored(outer, tf.TensorSpec([None, 3]))
    assert sizes_of(result) == (3 * sizes_of(x)[0],)
    (result,) = stored(lambda: tf.function(lambda t: t + 1)(tf.constant([1, 2])))
    assert value_of(result).tolist() == [2, 3]


def test_a_loop_may_change_a_size():
    def doubled(t):
        grow = lambda s: [tf.concat([s, s], 0)]  # noqa: E731
        return tf.while_loop(lambda s: tf.size(s) < 9, grow, [t], [tf.TensorShape([None])])[0]

    x, result = stored(doubled, tf.TensorSpec([None]))
    assert result.shape == [None] and not same_shape(x, result)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32, tf.float64])
@pytest.mark.parametrize("numbers", [3.0, [1e-30, 0.3, 0.0]])
def test_a_computed_value_is_tensorflows(dtype, numbers):
    def compute(t):
        return tf.reshape(tf.math.rsqrt(t + 1.0) * t * t / 7.0 - t * t, [-1, 1])

    tensor = tf.constant(np.array(numbers, dtype.as_numpy_dtype))
    (term,) = stored(lambda: compute(tf.constant(tensor.numpy(), dtype)))
    assert value_of(term).tobytes() == compute(tensor).numpy().tobytes()


def test_what_has_no_value():
    one = mt(np.float32(1))
    assert value_of(mt.placeholderwithdefault(one, shape=[])) is None
    assert value_of(mt.randomuniform([2], dtype=tf.float32)) is None
    assert value_of(mt.gatherv2(np.ones(2), [5], 0)) is None
    assert value_of(var() + one) is None


def test_a_large_step_waits_to_be_allowed():
    total = mt.sum(mt.fill([1000, 1000], 1.0), [0, 1])
    assert value_of(total) is None and value_of(total, limit=10**6) == 1e6


def test_integers_wrap_as_the_kernels_do():
    assert elements_of(mt(np.int32(2**30)) * 4) == (0,)


def test_a_repeated_scalar_is_known_at_open_sizes():
    x = placeholder([None, 3])
    assert fill_of(mt.transpose(mt.oneslike(x) * 2.0, [1, 0])) == 2
    assert fill_of(mt(np.zeros((2, 2)))) == 0
    assert fill_of(mt([0.0, -0.0, 0.0])) is None and fill_of(x) is None


def test_nothing_follows_from_a_fed_constant():
    fed = mt(np.array([2, 3], np.int32))
    facts.mark_fed(fed.op)
    assert value_of(fed + 1) is None and mt.fill(fed, 0.0).shape == [None, None]


def test_a_problem_reaches_all_that_depends_on_it():
    x = placeholder([2, 3])
    assert problem_of(mt.exp(x)) is None
    assert "Dimensions must be equal" in problem_of(mt.exp(x @ x))
    assert "does not take int32" in problem_of(mt.sin(placeholder([], tf.int32)))


def test_a_stand_in_has_the_facts_that_it_was_given():
    x = placeholder([None, 3])
    shape = facts.stand_in(facts.facts_of(mt.shape(x)))
    assert same_shape(mt.fill(shape, 1.0), x)
    vague, exact = facts.facts_of(placeholder([None, None])), facts.facts_of(x)
    assert facts.merge(vague, exact).dims == (None, 3) and facts.merge(exact, vague) is exact


def test_a_rebuilt_graph_has_facts_of_its_own():
    x, y = placeholder([None, 3]), placeholder([5, 3])
    result = mt.exp(x) * 2.0
    assert same_shape(result, x)
    (new,) = rebuilt([result], [(x, y)], keep_shapes=False)
    assert sizes_of(new) == (5, 3) and same_shape(result, x)


def test_depth_does_not_matter():
    size, value = placeholder([None]), mt(np.float32(0))
    for _ in range(3000):
        size, value = mt.pad(size, [[1, 0]]), value + 1.0
    assert size.shape == [None] and value_of(value) == 3000


def test_a_table_of_scalars_gives_the_shape_of_its_keys():
    keys = mt.placeholder(tf.string, shape=[None, 3])
    table = mt.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64)
    assert same_shape(mt.LookupTableFindV2(table, keys, np.int64(-1)), keys)
    of_vectors = mt.MutableHashTableOfTensorsV2(key_dtype=tf.string, value_dtype=tf.int64, value_shape=[2])
    assert not same_shape(mt.LookupTableFindV2(of_vectors, keys, np.int64([0, 0])), keys)
