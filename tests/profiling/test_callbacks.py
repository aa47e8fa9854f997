"""Execution callbacks."""

import threading

import numpy as np
import pytest
import tensorflow as tf

from metatf import (
    TargetError,
    add_execution_callback,
    clear_execution_callbacks,
    execution_callback,
    remove_execution_callback,
)


@pytest.fixture(autouse=True)
def no_callback_is_left():
    yield
    clear_execution_callbacks()


class Log(list):
    def __call__(self, op_type, inputs, attrs, outputs, op_name):
        self.append((op_type, inputs, attrs, outputs, op_name))

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def types(self):
        return [event[0] for event in self]


def test_a_callback_sees_each_intermediate_value():
    with execution_callback(log := Log()):
        tf.multiply(tf.pow(2.0, 3.0) - 3.0, tf.add(1.0, 5.0))
    assert log.types == ["Pow", "Sub", "AddV2", "Mul"]
    assert [float(outputs[0]) for *_, outputs, _ in log] == [8, 5, 6, 30]
    assert [float(tensor) for tensor in log[-1][1]] == [5, 6]


@pytest.mark.parametrize("operand", [tf.constant, list], ids=["fast path", "slow path"])
def test_attrs_are_a_flat_tuple_with_each_name_once(operand):
    a, b = tf.constant([1.0]), operand([2.0])
    with execution_callback(log := Log()):
        tf.concat([a, b], 0, name="joined")
    ((op_type, inputs, attrs, _, op_name),) = log
    assert (op_type, len(inputs), op_name, type(attrs), len(attrs)) == ("ConcatV2", 3, "joined", tuple, 6)
    assert dict(zip(attrs[::2], attrs[1::2], strict=True)) == {"N": 2, "T": tf.float32, "Tidx": tf.int32}


def test_attr_values_are_those_of_a_term():
    x, w = tf.ones([1, 4, 4, 1]), tf.ones([2, 2, 1, 1])
    with execution_callback(log := Log()):
        tf.nn.conv2d(x, w, 2, "SAME")
    attrs = dict(zip(log[0][2][::2], log[0][2][1::2], strict=True))
    assert (attrs["padding"], attrs["strides"]) == ("SAME", [1, 2, 2, 1])
    assert attrs["T"] is tf.float32


def test_callbacks_fire_in_the_order_added_until_removed():
    calls = []
    first, second = (lambda *_: calls.append(1)), (lambda *_: calls.append(2))
    for callback in (first, second, first):
        add_execution_callback(callback)
    tf.sin(1.0)
    remove_execution_callback(first)
    tf.sin(1.0)
    clear_execution_callbacks()
    tf.sin(1.0)
    assert calls == [1, 2, 2]


def test_a_callback_may_remove_itself():
    def once(*_):
        remove_execution_callback(once)

    with execution_callback(once), execution_callback(log := Log()):
        tf.cos(tf.sin(1.0))
    assert log.types == ["Sin", "Cos"]


def test_what_a_callback_returns_is_ignored():
    with execution_callback(lambda *_: [tf.constant(-1.0)] * 3):
        assert float(tf.add(1.0, 2.0)) == float(tf.function(tf.add)(1.0, 2.0)) == 3


def test_a_function_is_one_event_and_tracing_is_none():
    f, x = tf.function(lambda x: tf.sin(x) + 1), tf.constant(0.0)
    with execution_callback(log := Log()):
        concrete = f.get_concrete_function(x)
        with tf.Graph().as_default():
            tf.sin(1.0)
        assert not log
        f(x)
    assert log.types == [concrete.name.decode()]
    assert float(log[0][3][0]) == 1


def test_a_callback_does_not_trigger_itself():
    log, x = Log(), tf.constant(1.0)
    add_execution_callback(lambda *event: tf.concat([[tf.exp(event[3][0])], [1.0]], 0))
    add_execution_callback(log)
    tf.sin(x)
    assert log.types == ["Sin"]


def test_a_callback_that_raises_is_removed_by_its_context():
    def fail(*_):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError), execution_callback(fail):
        tf.sin(1.0)
    with execution_callback(log := Log()):
        tf.sin(1.0)
    assert log.types == ["Sin"]


def test_an_inner_context_leaves_the_outer_one_its_callback():
    with execution_callback(log := Log()):
        with execution_callback(log):
            tf.sin(1.0)
        tf.cos(1.0)
    assert log.types == ["Sin", "Cos"]


def test_a_compiled_function_keeps_its_result_and_its_graph():
    def body(x):
        return tf.tanh(x) * 2 + x

    x = tf.constant([0.5, 1.0])
    plain, watched = (tf.function(body, jit_compile=True) for _ in range(2))
    with execution_callback(lambda *event: tf.reduce_sum(event[3][0])), execution_callback(log := Log()):
        result = watched(x)
    np.testing.assert_array_equal(result, plain(x))
    ops = [[op.type for op in f.get_concrete_function(x).graph.get_operations()] for f in (plain, watched)]
    assert ops[0] == ops[1]
    assert len(log) == 1


@pytest.mark.parametrize("ours_first", [True, False])
def test_another_library_keeps_its_callback_and_the_ops_that_it_adds(ours_first):
    steps = [lambda: add_execution_callback(Log()), tf.debugging.enable_check_numerics]
    try:
        for step in steps if ours_first else reversed(steps):
            step()
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf.function(lambda x: tf.nn.relu(tf.math.log(x)))(tf.constant(0.0))
        clear_execution_callbacks()
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf.math.log(0.0)
    finally:
        tf.debugging.disable_check_numerics()


def test_each_thread_has_its_own_callbacks():
    def work():
        with execution_callback(theirs):
            tf.cos(1.0)

    theirs, f, x = Log(), tf.function(tf.sin), tf.constant(1.0)
    with execution_callback(ours := Log()):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        f(x)
    assert theirs.types == ["Cos"]
    assert ours.types == [f.get_concrete_function(x).name.decode()]


def test_bad_arguments_are_named():
    with pytest.raises(TargetError, match="not a str"):
        add_execution_callback("print")
    with pytest.raises(TargetError, match="not one of this thread's"):
        remove_execution_callback(print)
