"""A copy stays a copy, whatever hands it on to an op that writes to it."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import rewrite
from metatf.rules import SIMPLIFY
from tests.rules.trial import settled
from tests.support import op_counts, session, v1

R = tf.raw_ops


def after(effect, read):
    with tf.control_dependencies([effect]):
        return read()


def through_stack(t, push=lambda stack, t: R.StackPushV2(handle=stack, elem=t * 1.0)):
    stack = R.StackV2(max_size=-1, elem_type=tf.float32)
    return after(push(stack, t), lambda: R.StackPopV2(handle=stack, elem_type=tf.float32))


def through_queue(t):
    queue = R.FIFOQueueV2(component_types=[tf.float32])
    enqueue = R.QueueEnqueueV2(handle=queue, components=[t * 1.0])
    return after(enqueue, lambda: R.QueueDequeueV2(handle=queue, component_types=[tf.float32])[0])


def through_array(t):
    handle, flow = R.TensorArrayV3(size=1, dtype=tf.float32)
    flow = R.TensorArrayWriteV3(handle=handle, index=0, value=t * 1.0, flow_in=flow)
    return R.TensorArrayReadV3(handle=handle, index=0, flow_in=flow, dtype=tf.float32)


def through_variable(t):
    handle = R.VarHandleOp(dtype=tf.float32, shape=[1, 1], shared_name="kept")
    assign = R.AssignVariableOp(resource=handle, value=t * 1.0)
    return after(assign, lambda: R.ReadVariableOp(resource=handle, dtype=tf.float32))


def through_list(t):
    empty = R.TensorListReserve(element_shape=[1, 1], num_elements=1, element_dtype=tf.float32)
    full = R.TensorListSetItem(input_handle=empty, index=0, item=t * 1.0)
    return R.TensorListGetItem(input_handle=full, index=0, element_shape=[1, 1], element_dtype=tf.float32)


CONTAINERS = {
    "list": through_list,
    "optional": lambda t: tf.experimental.Optional.from_value(t * 1.0).get_value(),
    "stack": through_stack,
    "queue": through_queue,
    "array": through_array,
    "stage": lambda t: after(
        R.Stage(values=[t * 1.0], shared_name="area"),
        lambda: R.Unstage(dtypes=[tf.float32], shared_name="area")[0],
    ),
    "band": lambda t: tf.linalg.band_part(t * 1.0, -1, -1),
}
COPIES = CONTAINERS | {
    "variable": through_variable,
    "dataset": lambda t: tf.data.Dataset.from_tensors(t * 1.0).get_single_element(),
    "einsum": lambda t: R.Einsum(inputs=[t * 1.0], equation="ab->ab"),
    "sparse": lambda t: tf.reshape(
        R.SparseReorder(input_indices=[[0]], input_values=tf.reshape(t, [1]) * 1.0, input_shape=[1])[1],
        [1, 1],
    ),
    "a callee's push": lambda t: through_stack(
        t, tf.function(lambda stack, t: tf.size(R.StackPushV2(handle=stack, elem=t * 1.0)))
    ),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_write_in_place_does_not_reach_the_input(graph, name):
    mine = tf.exp(v1.placeholder_with_default([[0.0]], [1, 1]))
    total = tf.sin(R.InplaceAdd(x=COPIES[name](mine), i=[0], v=[[10.0]])) * 1.0
    tf.stack([tf.cos(total), after(total, lambda: tf.square(mine))], name="out")
    new, fired = settled(graph, SIMPLIFY)
    with session(new) as sess:
        np.testing.assert_allclose(sess.run("out:0").ravel(), [np.cos(np.sin(11)), 1], rtol=1e-5)
    assert fired["times_one"]


def test_a_function_leaves_its_argument_alone():
    def add(t):
        return R.InplaceAdd(x=tf.TensorArray(tf.float32, 1).write(0, t * 1.0).read(0), i=[0], v=[[10.0]])

    old = tf.function(lambda t: tf.abs(add(t)) * 1.0).get_concrete_function(tf.TensorSpec([1, 1]))
    new, mine = rewrite(old, SIMPLIFY), tf.constant([[1.0]]) + 0
    assert op_counts(new)["Mul"] == 1
    assert [new(mine).numpy(), mine.numpy()] == [11, 1]


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_copy_of_a_ref_variable_from_a_container_stays_a_copy(graph, name):
    variable = v1.Variable([[2.0]], use_resource=False)

    class Itself:
        """Puts the variable's own memory into the container, in place of a copy."""

        def __mul__(self, _):
            return tf.identity(variable)

    copy = CONTAINERS[name](Itself()) * 1.0
    update = after(copy, lambda: v1.assign_add(variable, [[1.0]]))
    after(update, lambda: tf.square(tf.abs(copy) * 1.0, name="out"))
    new, fired = settled(graph, SIMPLIFY)
    with session(new) as sess:
        sess.run(variable.initializer.name)
        assert sess.run("out:0") == 4 and fired["times_one"]
