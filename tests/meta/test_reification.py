import pickle

import numpy as np
import pytest
import tensorflow as tf

from metatf import MetaReificationError, mt, var
from tests.support import placeholder, run, session, v1

RANDOM = np.random.default_rng(0)
IMAGE, FILTER, MATRIX = (
    RANDOM.normal(size=s).astype(np.float32) for s in [(1, 5, 5, 2), (3, 3, 2, 4), (4, 4)]
)
PROGRAMS = {
    "conv": lambda: tf.nn.conv2d(IMAGE, FILTER, 2, "SAME"),
    "split": lambda: tf.split(MATRIX, 2, axis=1),
    "top_k": lambda: list(tf.math.top_k(MATRIX, 2)),
    "svd": lambda: list(tf.linalg.svd(MATRIX)),
    "comparison": lambda: tf.equal(tf.constant(MATRIX) > 0, True),
    "lists": lambda: tf.identity_n([tf.concat([MATRIX, MATRIX], 0), tf.strings.join(["a", "b"])]),
    "cond": lambda: tf.cond(tf.constant(1.0) > 0, lambda: tf.constant(2.0), lambda: tf.constant(3.0)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_ops_go_to_terms_and_back_with_equal_values(name):
    with tf.Graph().as_default():
        tensors = tf.nest.flatten(PROGRAMS[name]())
    expected = run(tensors)
    stored = pickle.dumps(mt(tensors))  # so that they have no objs, and are really built again
    with tf.Graph().as_default():
        rebuilt = [term.reify() for term in pickle.loads(stored)]
    assert [t.name for t in rebuilt] == [t.name for t in tensors]
    eager = [term.reify() for term in pickle.loads(stored)]
    for want, in_graph, in_eager in zip(expected, run(rebuilt), eager, strict=True):
        np.testing.assert_array_equal(in_graph, want)
        if want is not None and np.asarray(want).dtype.kind == "f":
            np.testing.assert_allclose(in_eager, want, rtol=1e-5, atol=1e-6)
        else:
            np.testing.assert_array_equal(in_eager.numpy(), want)


def test_operators_take_their_raw_ops_arguments():
    conv = mt.conv2d(IMAGE, FILTER, strides=[1, 2, 2, 1], padding="SAME")
    assert conv.op.node_def.attr["strides"] == [1, 2, 2, 1]
    assert conv.shape == [1, 3, 3, 4]
    np.testing.assert_allclose(conv.reify(), PROGRAMS["conv"](), rtol=1e-5)
    left, right = mt.split(1, MATRIX, num_split=2)
    np.testing.assert_array_equal(mt.concatv2([right, left], axis=1).reify(), np.roll(MATRIX, 2, 1))
    np.testing.assert_allclose(mt.linalg.svd(MATRIX)[0].reify(), tf.linalg.svd(MATRIX)[0])


@pytest.mark.parametrize("use_resource", [False, True])
def test_graph_variables_go_to_terms_and_back(graph, use_resource):
    v = v1.Variable([1.0, 2.0], use_resource=use_resource)
    doubled = (mt(v) * 2).reify()
    with session(graph) as sess:
        sess.run(v.initializer)
        assert sess.run(doubled).tolist() == [2, 4]
        sess.run(v.assign([5.0, 6.0]))
        assert sess.run(doubled).tolist() == [10, 12]


def test_an_eager_variable_stays_live_and_differentiable_in_a_function():
    v = tf.Variable(3.0)
    assert mt(v).reify() is v

    @tf.function
    def gradient():
        with tf.GradientTape() as tape:
            squared = mt.square(v).reify()
        return tape.gradient(squared, v)

    assert gradient() == 6
    v.assign(4.0)
    assert gradient() == 8
    with tf.GradientTape() as tape:
        eager = (mt(v) * v).reify()
    assert tape.gradient(eager, v) == 8


def test_an_eager_tensor_comes_back_as_itself():
    tensor = tf.constant([1.0, 2.0])
    assert mt(tensor).reify() is tensor
    assert (mt(tensor) + 1).reify().numpy().tolist() == [2, 3]


def test_new_ops_join_the_graph_of_existing_tensors_and_reuse_them():
    with tf.Graph().as_default() as graph:
        shared = tf.exp(placeholder([], "a"))
    result = mt.neg(shared).reify()
    assert result.graph is graph
    assert result.op.inputs[0] is shared
    assert len(graph.get_operations()) == 3


def test_a_division_reified_twice_reports_the_names_that_its_ops_got(graph):
    a = placeholder([], "a")
    original = tf.realdiv(a, 2.0, name="quotient")
    terms = [mt(original).base_operator(a, 4.0) for _ in range(2)]
    tensors = [term.reify() for term in terms]
    assert [term.name for term in terms] == [t.name for t in tensors] == ["quotient_1:0", "quotient_2:0"]
    assert run([original, *tensors], {a: 8.0}) == [4, 2, 2]
    assert terms[0].reify() is tensors[0]
    terms[0].validate_objs()
    terms[0].reset()
    assert terms[0].obj is None
    assert terms[0].reify() is not tensors[0]


def test_a_constant_that_was_built_once_can_join_another_graph():
    two = mt(2.0)
    for value in (3.0, 4.0):
        with tf.Graph().as_default():
            assert run((two * tf.constant(value)).reify()) == 2 * value


def test_a_term_with_variables_comes_back_as_a_term():
    term = mt.exp(var())
    assert term.reify() is term


def test_what_tensorflow_rejects_names_the_op_and_adds_nothing(graph):
    a, b = placeholder([2, 3]), placeholder([2, 3], dtype=tf.int32)
    with pytest.raises(MetaReificationError, match="AddV2 needs float32 for 'y', but it is int32"):
        (mt(a) + b).reify()
    with pytest.raises(MetaReificationError, match="MatMul 'product'.*Dimensions must be equal"):
        mt.exp(mt.matmul(mt.neg(a), a, name="product")).reify()
    with pytest.raises(MetaReificationError, match="no value for its attr 'padding'"):
        mt.conv2d(IMAGE, FILTER, strides=[1] * 4).reify()
    assert len(graph.get_operations()) == 2


def test_an_eager_failure_names_the_op():
    with pytest.raises(MetaReificationError, match="MatMul"):
        mt.matmul(np.ones((2, 3)), np.ones((2, 3))).reify()


def test_tensors_from_two_graphs_are_an_error():
    tensors = []
    for name in "ab":
        with tf.Graph().as_default():
            tensors.append(placeholder([], name))
    with pytest.raises(MetaReificationError, match="two graphs.*'a'.*'b'"):
        mt.add(*tensors).reify()
