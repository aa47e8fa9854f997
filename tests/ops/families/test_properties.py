"""What each family states of its ops, held to TensorFlow's kernels on the family's own test instances."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import TFlowMetaOp, TFlowMetaOpDef, mt, var
from metatf.meta.convert.eager import compute
from metatf.meta.facts import family_of, fill_of, same_shape, value_of
from metatf.ops.examples import Unfit
from metatf.ops.families import Contraction, Factorization, Family, Indexing
from metatf.verification.rule_check.instances import Instantiation

INSTANCES, ATTEMPTS = 4, 60


def has_examples(op_type):
    """Whether the op's family makes instances. Guessed operands may crash a kernel that trusts them."""
    family = Family.of(op_type)
    is_runnable = op_type[0] != "_" and TFlowMetaOpDef(op_type).schema.pure
    return is_runnable and family.example.__func__ is not Family.example.__func__


def operand_value(tensor, rng):
    if value_of(tensor) is not None:
        return np.array(value_of(tensor))
    dims, dtype = tensor.shape.dims, tensor.dtype
    if dtype.is_bool or dtype.is_integer:
        return rng.integers(dtype.is_integer, 2 + dtype.is_integer, dims).astype(dtype.as_numpy_dtype)
    return np.asarray(rng.normal(size=dims)).astype(dtype.as_numpy_dtype)


def instances(op_type, count):
    """Ops of this type that TensorFlow runs, each with the values of its operands and of its results."""
    pattern, found = TFlowMetaOp(TFlowMetaOpDef(op_type), var(), var()), 0
    for seed in range(ATTEMPTS * count // INSTANCES):
        maker = Instantiation(seed, tf.float32, [tf.float32, tf.int32], ["signed"], 4)
        try:
            op = maker.outputs([pattern])[0].op
            values = [operand_value(tensor, maker.rng) for tensor in op.flat]
            if op_type in Factorization.where(needs_square=True):
                values[0] = values[0] @ values[0].swapaxes(-1, -2) + np.eye(values[0].shape[-1], dtype="f")
            results = run(op, values)
        except (Unfit, tf.errors.OpError):
            continue
        yield op, values, results
        found += 1
        if found == count:
            return
    assert found, f"no instance of {op_type} ran"


def run(op, values):
    return compute(op.node_def.attr, values)


def assert_close(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-3)


def check_shapes(op, values, results):
    # TensorFlow's own inference is wrong about the vectors that an `Svd` is told not to compute.
    checked = results[:1] if op.type in Factorization.types else results
    for facts, result in zip(family_of(op).outputs, checked, strict=False):
        assert tf.TensorShape(facts.dims).is_compatible_with(result.shape)


def check_axes(op, values, results):
    for axis, size in enumerate(results[0].shape):
        axes = family_of(op).operand_axes(axis)
        for picks in ([size - 1, 0, size - 1], []) if axes is not None and size else ():
            if picks or not family_of(op).fails_on_empty:
                pairs = zip(values, axes, strict=True)
                picked = [it if at is None else it.take(picks, at) for it, at in pairs]
                assert_close(run(op, picked)[0], results[0].take(picks, axis))


def check_linearity(op, values, results):
    family = family_of(op)
    groups = [[at] for at in family.linear_in]
    if family.signs or family.moves_elements:
        groups.append(family.data_inputs)
    for group in groups:
        are_floats = all(it.dtype.kind == "f" for it in (results[0], *(values[at] for at in group)))
        if are_floats and np.isfinite(results[0]).all():
            others = [
                np.asarray(np.cos(3 * it), it.dtype) if at in group else it for at, it in enumerate(values)
            ]
            pairs = enumerate(zip(values, others, strict=True))
            mixed = [np.asarray(b - 2 * a, a.dtype) if at in group else a for at, (a, b) in pairs]
            assert_close(run(op, mixed)[0], run(op, others)[0] - 2 * results[0])


def check_meaning(op, values, results):
    family, result = family_of(op), results[0]
    if family.moves_elements:
        assert set(result.flat) <= {0, *(each for at in family.data_inputs for each in values[at].flat)}
    if family.keeps_order:
        assert_close(result.ravel(), values[0].ravel())
    if family.never_negative:
        assert not (result < 0).any()
    if family.signs and result.dtype.kind == "f":
        assert_close(result, sum(sign * value for sign, value in zip(family.signs, values, strict=True)))
    if isinstance(family, Contraction):
        numbers = {label: at for at, label in enumerate(set().union(*family.labels.operands))}
        *own, kept = ([numbers[it] for it in labels] for labels in (*family.labels[0], family.labels.result))
        assert_close(result, np.einsum(*(it for pair in zip(values, own, strict=True) for it in pair), kept))
    if op.type == "Einsum":
        assert_close(Contraction.einsum(mt, list(map(mt, values)), *family.labels).evaluate(), result)
    for output, part in enumerate(results if isinstance(family, Indexing) else ()):
        if (index := family.index(output)) is not None:
            assert_close(part, values[family.source][index])
            assert_close(Indexing.build(mt, mt(values[family.source]), index).evaluate(), part)


@pytest.mark.parametrize("op_type", sorted(filter(has_examples, Family.types)))
@pytest.mark.parametrize("count", [INSTANCES, pytest.param(40, marks=pytest.mark.slow)])
def test_what_a_family_states_holds_of_the_kernel(op_type, count):
    for op, values, results in instances(op_type, count):
        for check in (check_shapes, check_axes, check_linearity, check_meaning):
            check(op, values, results)


def test_a_computed_position_is_built_and_decoded():
    table, position = np.arange(6.0).reshape(2, 3), mt.placeholder(tf.int32, [])
    (first, second) = family_of(Indexing.build(mt, mt(table), [..., position]).op).index()
    assert first == slice(None) and (second.operand, second.position) == (1, 1)
    assert Indexing.build(mt, mt(table), [None, ..., mt(np.int32(-1))]).evaluate().tolist() == [[2, 5]]


def test_a_slice_that_may_stick_out_has_no_python_index():
    rows = mt.placeholder(tf.float32, [None, 4])
    assert family_of(mt.Slice(rows, [0, 1], [-1, 2]).op).index() == (slice(None), slice(1, 3))
    assert family_of(mt.Slice(rows, [0, 1], [2, 2]).op).index() is None


def test_an_equality_of_shapes_that_may_clash_has_no_fill():
    a, b = (mt.zeroslike(mt.placeholder(tf.float32, [None])) for _ in "ab")
    assert not tf.raw_ops.Equal(x=tf.zeros([2]), y=tf.zeros([3]), incompatible_shape_error=False)
    assert fill_of(mt.Equal(a, b, incompatible_shape_error=False)) is None
    for other in a, 0.0:
        equal = mt.Equal(a, other, incompatible_shape_error=False)
        assert fill_of(equal) and same_shape(equal, a)


def test_a_product_that_conjugates_is_not_plain():
    a = mt.placeholder(tf.complex64, [2, 3, 3])
    assert family_of(mt.BatchMatMulV2(a, a).op).is_plain
    assert not family_of(mt.BatchMatMulV2(a, a, adj_x=True).op).is_plain
