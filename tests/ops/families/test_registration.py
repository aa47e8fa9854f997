"""A user adds a family in one place, and every layer follows."""

import contextlib
import math
import pickle

import numpy as np
import pytest
import tensorflow as tf

from metatf import Rule, check_rule, mt, optimize, rewrite, summary, var
from metatf.errors import MetaTFError, TermError
from metatf.extend import Elementwise, Family, family_of, sizes_of, value_of
from metatf.ops.examples import Unfit
from metatf.rules import INFERENCE, LAWS
from metatf.verification.rule_check.instances import Instantiation


@pytest.fixture(autouse=True)
def shipped_families_only():
    shipped = set(Family.types)
    yield
    for op_type in set(Family.types) - shipped:
        Family.unregister(op_type)


def add_cross():
    class Cross(Family, ops="Cross"):
        """The cross product of the vectors along the last axis."""

        flops_per_element = 3
        linear_in = (0, 1)

        def shape(self):
            a, b = self.inputs
            return a.sizes if a.sizes and a.sizes == b.sizes and a.sizes[-1] == 3 else None

        def axis_map(self, axis):
            return [axis, axis] if axis < len(self.outputs[0].sizes) - 1 else None

        @classmethod
        def example(cls, draft):
            draft.operand(1, draft.dims(0, (*draft.want.shape[:-1], 3)))

    return Cross


def traced(function, *shapes):
    return tf.function(function, autograph=False).get_concrete_function(*map(tf.TensorSpec, shapes))


def first_row():
    return traced(lambda a, b: tf.linalg.cross(a, b)[:1], (64, 3), (64, 3))


def size_of_cross(function):
    (op,) = (op for op in function.graph.get_operations() if op.type == "Cross")
    return math.prod(op.outputs[0].shape)


def test_shapes_follow():
    def keeps_its_open_size():
        a = mt.placeholder(tf.float32, [None, 3])
        return sizes_of(mt.cross(a, mt.exp(a))) == sizes_of(a)

    assert not keeps_its_open_size()
    add_cross()
    assert keeps_its_open_size()


def test_flops_follow():
    assert summary(first_row()).uncounted == {"Cross": 1}
    add_cross()
    assert summary(first_row()).flops == 3 * 64 * 3 and not summary(first_row()).uncounted


@pytest.mark.parametrize(
    "improved",
    [lambda f: rewrite(f, INFERENCE), lambda f: optimize(f, LAWS, cost="flops", progress=False)],
    ids=["INFERENCE", "LAWS"],
)
def test_a_slice_moves_through_it(improved):
    original = first_row()
    assert size_of_cross(improved(original)) == 64 * 3
    add_cross()
    moved, inputs = improved(original), tf.unstack(tf.random.stateless_normal([2, 64, 3], [0, 0]))
    assert size_of_cross(moved) == 3
    np.testing.assert_allclose(moved(*inputs), original(*inputs), atol=1e-6)


def test_a_slice_of_the_mixed_axis_stays():
    add_cross()
    original = traced(lambda a, b: tf.linalg.cross(a, b)[:, :1], (64, 3), (64, 3))
    assert size_of_cross(rewrite(original, INFERENCE)) == 64 * 3


def test_check_rule_follows():
    a, b = var("a"), var("b")
    true, false = (Rule(mt.cross(a, b), other) for other in (-mt.cross(b, a), mt.cross(b, a)))

    def fitting_instances():
        count = 0
        for seed in range(20):
            with contextlib.suppress(Unfit):
                count += len(
                    Instantiation(seed, tf.float32, [tf.float32], ["signed"], 3).outputs([mt.cross(a, b)])
                )
        return count

    assert fitting_instances() < 10
    add_cross()
    assert fitting_instances() == 20
    assert check_rule(true, dtypes=[tf.float64], values="ordinary").ok
    assert "changes a result" in str(check_rule(false, dtypes=[tf.float64], values="ordinary"))


def test_one_line_adds_an_op_to_a_shipped_family():
    unary = Elementwise.where(arity=1) | {"Other"}
    constant = np.array([0.5, 2.0], np.float32)
    assert "BesselI0e" not in unary and value_of(mt.BesselI0e(constant)) is None
    Elementwise.register("BesselI0e", never_negative=True)
    assert "BesselI0e" in unary and family_of(mt.BesselI0e(constant).op).never_negative
    np.testing.assert_array_equal(value_of(mt.BesselI0e(constant)), tf.math.bessel_i0e(constant))
    Elementwise.unregister("BesselI0e")
    assert "BesselI0e" not in unary


def test_a_shape_that_has_none_for_an_open_size_makes_no_two_sizes_equal():
    Family.register("Cross", shape=lambda self: self.inputs[0].dims)
    a, b = (mt.placeholder(tf.float32, [None, 3]) for _ in "ab")
    assert sizes_of(mt.cross(a, a)) != sizes_of(mt.cross(b, b))


def test_an_axis_may_be_counted_from_the_back():
    Family.register("Cross", axis_map=lambda self, axis: [-2, -2] if axis == 1 else None)
    a = mt.placeholder(tf.float32, [4, 4, 3])
    assert family_of(mt.cross(a, a)).operand_axes(1) == [1, 1]


BUGS = {
    "shape": (lambda self: self.inputs[0].sizes + 3, sizes_of),
    "axis_map": (lambda self, axis: [self.attr["axis"]], lambda term: family_of(term).operand_axes(0)),
    "flops": (lambda self: 3 * self.outputs[0], lambda term: summary(term)),
}


@pytest.mark.parametrize("method", BUGS)
def test_a_bug_in_a_family_is_reported_unless_a_rank_is_unknown(method):
    bug, ask = BUGS[method]
    Family.register("Cross", **{method: bug})
    ranked, unranked = (mt.placeholder(tf.float32, dims) for dims in ([4, 3], None))
    ask(mt.cross(unranked, unranked))
    with pytest.raises(MetaTFError, match=rf"Family.{method} raised .*Error.* Cross of the shapes"):
        ask(mt.cross(ranked, ranked))


def test_a_set_of_op_types_pickles_as_its_members():
    assert pickle.loads(pickle.dumps(Elementwise.types)) == set(Elementwise.types)


MISTAKES = {
    "no op named 'Crosss'. Did you mean 'Cross'": lambda: Family.register("Cross Crosss"),
    r"Tanh is registered in Elementwise. Call Family.unregister\('Tanh'\)": lambda: Family.register("Tanh"),
    "no property 'is_totl'. Did you mean 'is_total'": lambda: Elementwise.register("Cross", is_totl=True),
    "no property 'is_total'": lambda: Family.where(is_total=True),
    "given by their types": lambda: Family.register(tf.linalg.cross),
    "RandomGammaGrad is not registered": lambda: Family.unregister("RandomGammaGrad"),
    "Timestamp is stateful": lambda: Elementwise.register("Timestamp"),
    "Family.shape must be a method": lambda: Family.register("Cross", shape=(8, 3)),
    "linear_in must be a tuple": lambda: Family.register("Cross", linear_in=0),
    "Did you mean 'axis_map'": lambda: type("Cross", (Family,), {"axes_map": lambda self, axis: [axis]}),
    "example must be a classmethod": lambda: type("Cross", (Family,), {"example": lambda self, draft: None}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_registration_says_what_is_wrong_and_registers_nothing(message):
    before = set(Family.types)
    with pytest.raises(TermError, match=message):
        MISTAKES[message]()
    assert set(Family.types) == before
