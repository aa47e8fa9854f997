import copy
import operator
import pickle

import numpy as np
import pytest
import tensorflow as tf
from unification import var as plain_var

import metatf
from metatf import (
    MetaReificationError,
    TermError,
    TFlowMetaNodeDef,
    TFlowMetaOp,
    TFlowMetaOpDef,
    TFlowMetaTensor,
    TFlowMetaTensorShape,
    enable_lvar_defaults,
    mt,
    var,
)
from metatf.meta.terms.variables import is_var
from tests.support import placeholder, run

x, y = var("x"), var("y")


def test_every_public_name_can_be_imported():
    assert all(getattr(metatf, name) is not None for name in metatf.__all__)
    assert (mt.Tensor, mt.Operation, mt.TensorShape) == (TFlowMetaTensor, TFlowMetaOp, TFlowMetaTensorShape)
    assert [namespace.__name__.split(".")[-1] for namespace in mt.namespaces][::3] == [
        "raw_ops",
        "distributions",
    ]


def test_a_term_mirrors_its_tensor(graph):
    a, axis = placeholder([None, 3], "a"), tf.constant(1)
    with tf.device("/cpu:0"), tf.control_dependencies([tf.no_op("first")]):
        joined = tf.concat([a, a], axis, name="joined")
    term = mt(joined)
    assert (term.name, term.dtype, term.shape.as_list(), term.shape.rank) == (
        "joined:0",
        tf.float32,
        [None, 6],
        2,
    )
    assert term.op.inputs[0] == (mt(a), mt(a))
    assert term.op.node_def.attr == {"N": 2, "T": tf.float32, "Tidx": tf.int32}
    assert term.op.node_def.device == "/device:CPU:0"
    assert [op.name for op in term.op.control_inputs] == ["first"]
    assert term.base_operator(*term.base_arguments) == term
    assert term.reify() is joined is term.obj
    assert mt(joined.op).reify() is joined.op
    assert mt(joined.op).default_output == term
    assert mt(joined.shape).reify() == joined.shape
    assert mt(joined.op.node_def) == term.op.node_def
    assert mt(joined.op.op_def) is term.op.op_def


def test_terms_can_be_built_from_their_fields(graph):
    a = placeholder([2], "a")
    op = TFlowMetaOp(TFlowMetaOpDef("LeakyRelu"), TFlowMetaNodeDef("LeakyRelu", "out", {"alpha": 0.5}), [a])
    tensor = TFlowMetaTensor(op, 0, tf.float32)
    assert tensor == mt.leakyrelu(a, alpha=0.5, name="out")
    assert run(tensor.reify(), {a: [-2, 2]}).tolist() == [-1, 2]
    assert op.node_def.reify().attr["alpha"].f == 0.5
    with pytest.raises(TermError, match="gives float32, not int32"):
        TFlowMetaTensor(op, 0, tf.int32)


def test_terms_are_immutable_hashable_and_picklable(graph):
    weights = np.ones((2, 2), np.float32)
    term = mt.matmul(placeholder([1, 2]), weights) + x
    weights[:] = 7
    parts = [term, term.op, term.op.node_def, term.op.op_def, term.op.inputs[0].shape, term.base_operator, x]
    for part in parts:
        again = pickle.loads(pickle.dumps(part))
        assert again == part == copy.deepcopy(part)
        assert hash(again) == hash(part)
    for part in parts[:-1]:
        with pytest.raises(AttributeError, match="immutable"):
            part.name = "other"
    stored = term.op.inputs[0].op.inputs[1].op.node_def.attr["value"]
    assert stored.max() == 1
    assert not stored.flags.writeable


def test_terms_pickled_together_still_share_a_random_op():
    draw = mt.random.uniform([100])
    a, b = pickle.loads(pickle.dumps((draw + 1, draw + 2)))
    np.testing.assert_allclose((b - a).reify(), np.ones(100), rtol=1e-5)


def test_a_pickled_term_brings_its_functions(graph):
    a = placeholder([])
    term = pickle.loads(pickle.dumps(mt(tf.cond(a > 0, lambda: a * 2, lambda: -a))))
    with tf.Graph().as_default():
        assert run(term.reify(), {a.name: -3.0}) == 3.0


def test_writing_a_term_adds_nothing_to_a_graph(graph):
    a, v = placeholder([2, 2]), tf.Variable(1.0)
    before = len(graph.get_operations())
    terms = [mt(a) @ a, mt(a)[0] * v, mt.reduce_sum(a, axis=1), mt.Normal(a, 1.0).log_prob(x)]
    assert terms[2].shape == [2]
    assert len(graph.get_operations()) == before


def test_equality_compares_structure_and_names():
    assert mt.exp(x) == mt.exp(x) != mt.exp(y)
    assert mt.exp(x, name="a") == mt.exp(x, name="a") != mt.exp(x)
    assert mt.matmul(x, y, transpose_a=False) == mt.matmul(x, y) != mt.matmul(x, y, transpose_a=True)
    assert mt(1) != mt(1.0) != mt(True)
    assert mt.placeholder(tf.float32) != mt.placeholder(tf.float32)
    assert mt.random.normal([2]) != mt.random.normal([2])


def test_variables_are_fresh_unless_named():
    assert var() != var()
    assert var("x") == plain_var("x") == x
    assert mt.exp(plain_var("x")) == mt.exp(x)


BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge", "matmul"]


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize(
    ("dtype", "shape"), [(np.float32, (2, 2)), (np.int32, (2, 2)), (np.float64, (1, 2, 2))]
)
def test_python_operators_give_the_ops_that_tensors_give(graph, name, dtype, shape):
    a, b = (tf.constant(np.array(numbers, dtype).reshape(shape)) for numbers in ([5, 2, 7, 4], [1, 2, 3, 4]))
    apply = getattr(operator, name)
    pairs = [(apply(mt(a), b), apply(a, b))]
    pairs += [] if name in ("lt", "le", "gt", "ge") else [(apply(a, mt(b)), apply(a, b))]
    pairs += [] if name == "matmul" else [(apply(3, mt(b)), apply(3, b))]
    for term, tensor in pairs:
        assert (term.op.type, term.dtype) == (tensor.op.type, tensor.dtype)
        np.testing.assert_array_equal(*run([term.reify(), tensor]))


def test_indexing_and_unary_operators_agree_with_tensors(graph):
    a = tf.constant(np.arange(-3.0, 9.0).reshape(3, 4))
    for apply in (
        lambda t: t[1],
        lambda t: t[..., None, ::-2],
        abs,
        operator.neg,
        lambda t: ~(t > 0) | (t < 5),
    ):
        assert apply(mt(a)).op.type == apply(a).op.type
        np.testing.assert_array_equal(*run([apply(mt(a)).reify(), apply(a)]))


def test_a_number_takes_the_dtype_beside_it_and_is_never_truncated():
    tenth = mt(np.float64(1)) * 0.1
    assert tenth.reify().numpy() == 0.1
    assert (mt(np.float64(1)) * mt.log(2.0)).reify().numpy() == np.log(2.0)
    assert (mt.add(1, 2).dtype, mt.add(1, 2.5).dtype, mt.exp(1).dtype) == (tf.int32, tf.float32, tf.float32)
    for tensor, number in [
        (np.int32(3), 0.5),
        (np.uint8(3), -1),
        (np.float16(1), 1e-9),
        (np.float32(1), 1e300),
    ]:
        with pytest.raises(MetaReificationError, match="cannot hold"):
            (mt(tensor) * number).reify()


def test_lvar_defaults_affect_only_terms_made_inside():
    before = mt.exp(x)
    with enable_lvar_defaults("names", "node_attrs"):
        inside = mt.exp(x)
    assert is_var(inside.op.node_def.name)
    assert is_var(inside.op.node_def.attr)
    assert before == mt.exp(x) != inside
    with pytest.raises(TermError, match="'names'"), enable_lvar_defaults("name"):
        pass


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: mt.add(x), "takes 2 inputs.*lacks 'y'"),
        (lambda: mt.add(x, y, x), "takes 2 inputs, but got 3"),
        (lambda: mt.matmul(x, y, transposed_a=True), "no attr 'transposed_a'. Did you mean 'transpose_a'"),
        (lambda: mt.matmul(x, y, transpose_a="yes"), "'transpose_a' must be bool"),
        (lambda: mt.concat([x, y], 0), r"list of tensors in the raw op Concat\(concat_dim, values\)"),
        (lambda: mt.exp(object()), "no term for a object"),
        (lambda: mt.reduce_sum(np.ones(2), axis=3), "TensorFlow rejects"),
    ],
)
def test_a_wrong_call_names_its_cause(write, message):
    with pytest.raises(TermError, match=message):
        write()


def test_a_call_that_was_meant_for_a_python_function_says_how_to_reach_it():
    a, b = var(), var()
    with pytest.raises(TermError, match=r"raw op Concat.*write mt\(tf.concat\)"):
        mt.concat([a, b], 0)
    with pytest.raises(TermError, match=r"no attr 'axis'.*write mt\(tf.nn.softmax\)"):
        mt.softmax(a, axis=0)
    with pytest.raises(TermError, match=r"got 3: Add\(x, y\).$"):
        mt.add(a, b, a)


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(AttributeError, match="'matmul'"):
        _ = mt.matmull
    with pytest.raises(AttributeError, match="'softplus'"):
        _ = mt.nn.softpluss


def test_validate_objs_notices_a_changed_op(graph):
    tensor = tf.nn.leaky_relu(placeholder(), 0.5)
    term = mt(tensor)
    term.validate_objs()
    tensor.op._set_attr("alpha", tf.compat.v1.AttrValue(f=0.25))
    with pytest.raises(MetaReificationError, match="alpha"):
        term.validate_objs()


@pytest.mark.parametrize(
    ("mistake", "error", "hint"),
    [
        (lambda: tf.nn.gelu(x), TermError, "put mt in place of tf"),
        (lambda: tf.exp(mt.neg(x)), TermError, "put mt in place of tf"),
        (lambda: mt.gelu, AttributeError, "Did you mean mt.nn.gelu"),
        (lambda: mt.exp(mt.relu), TermError, "Call it on its inputs"),
        (lambda: metatf.Rule("relu(x)", x), TermError, "and not text"),
    ],
)
def test_a_common_slip_is_answered_with_what_to_write(mistake, error, hint):
    with pytest.raises(error, match=hint):
        mistake()


def test_the_name_of_a_tensor_stands_for_its_op(graph):
    out = tf.exp(tf.exp(placeholder(), name="inner"))
    assert [m.root.name for m in metatf.find(out, mt.exp(x, name="inner:0"))] == ["inner:0"]
