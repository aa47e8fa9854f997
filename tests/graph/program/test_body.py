"""A pass that misuses its tools gets an error, and never a graph that lacks its edit."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import mt
from metatf.errors import TargetError, TermError
from metatf.extend import Editor, map_bodies, map_ops
from tests.support import op_counts

ARGUMENT = np.float32([-1, 2])


@pytest.fixture
def function():
    return tf.function(lambda t: 2 * tf.tanh(tf.tanh(t))).get_concrete_function(tf.TensorSpec([2]))


@pytest.mark.parametrize("as_result", [lambda tensor: tensor, lambda tensor: tensor.op])
def test_a_change_may_give_a_tensor_or_an_op(function, as_result):
    def change(op):
        return as_result(mt.sin(op.inputs[0])) if op.type == "Tanh" else op

    new = map_bodies(function, lambda body: map_ops(body, change))
    assert not op_counts(new)["Tanh"]
    np.testing.assert_allclose(new(ARGUMENT), 2 * np.sin(np.sin(ARGUMENT)), rtol=1e-6)


def test_a_replacement_is_not_lost_when_its_consumers_are_not_rebuilt(function):
    def forgetful(body):
        editor = Editor()
        for op in body.ops:
            if op.type == "Tanh":
                editor.replace(op, 0, mt.sin(op.inputs[0]))
        return editor.finish(body)

    with pytest.raises(TermError, match="Call `rebuild` on every op"):
        map_bodies(function, forgetful)


def test_a_missing_return_is_named(function):
    with pytest.raises(TargetError, match="must return a body"):
        map_bodies(function, lambda body: None)
    with pytest.raises(TermError, match="must return an op"):
        map_bodies(function, lambda body: map_ops(body, lambda op: None))
