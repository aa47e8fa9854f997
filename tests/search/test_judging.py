"""`optimize` checks all that it changes, and leaves no mark in doing so."""

import pytest
import tensorflow as tf

from metatf import Rule, Trace, find, mt, optimize, profile, rewrite, var, verify
from metatf.errors import RewriteWarning
from metatf.running.fixed_draws import with_fixed_draws
from metatf.verification.verifying import quick_verify
from tests.support import op_counts

a = var("a")
WRONG, RIGHT = Rule(mt.sin(mt.sin(a)), a), Rule(mt.negative(mt.negative(a)), a)
ONES = tf.ones([3])


def negated_twice(t):
    return tf.negative(tf.negative(t))


def traced(function):
    return tf.function(function, autograph=False)


def two_traces(second):
    function = traced(lambda t: second(t) if t.shape.rank == 2 else negated_twice(t))
    function(ONES), function(tf.ones([2, 2]))
    return function


@pytest.mark.parametrize("inputs", [None, (ONES,)])
def test_a_wrong_form_of_a_second_trace_is_dropped(inputs):
    function = two_traces(lambda t: tf.sin(tf.sin(t)))
    with pytest.warns(RewriteWarning, match="does not agree"):
        found = optimize(function, [WRONG, RIGHT], cost="ops", inputs=inputs)
    assert quick_verify(function, found)
    assert "Neg" not in op_counts(found.get_concrete_function(ONES))
    assert not quick_verify(function, rewrite(function, WRONG))


def right_and_wrong(t):
    return tf.exp(negated_twice(t)), tf.sin(tf.sin(t)), traced(lambda u: tf.cos(negated_twice(u)))(t)


def as_tensors(function):
    with tf.Graph().as_default():
        return list(right_and_wrong(tf.compat.v1.placeholder(tf.float32, [3], "t")))


@pytest.mark.parametrize("kind", [lambda f: f, lambda f: f.graph.as_graph_def(), as_tensors])
def test_a_change_that_disagrees_costs_no_other(kind):
    target, trace = kind(traced(right_and_wrong).get_concrete_function(ONES)), Trace()
    with pytest.warns(RewriteWarning, match="does not agree"):
        found = optimize(target, [WRONG, RIGHT], cost="ops", trace=trace)
    assert not find(found, RIGHT.pattern) and find(found, WRONG.pattern)
    assert quick_verify(target, found)
    assert [step.rule for step in trace.steps] == [RIGHT, RIGHT]
    assert [refusal.rule for refusal in trace.refused] == [WRONG]
    assert "but for 2 of the search's 3 changes" in trace.notes[0]


def test_a_rule_that_is_wrong_in_one_place_goes_everywhere():
    function = traced(lambda s, t, u: (tf.abs(s) * 2, tf.abs(t) * 3, tf.exp(negated_twice(u))))
    with pytest.warns(RewriteWarning, match="does not agree"):
        found = optimize(function, [Rule(mt.abs(a), a), RIGHT], cost="ops", inputs=(-ONES, ONES, ONES))
    assert not find(found, RIGHT.pattern)
    assert found(ONES, -ONES, ONES)[1].numpy().tolist() == [3, 3, 3]


def test_checking_adds_no_trace_to_either_function():
    function = two_traces(negated_twice)
    found = optimize(function, [RIGHT], cost="ops", inputs=(ONES,))
    assert found is not function and verify(function, found)
    assert function.experimental_get_tracing_count() == found.experimental_get_tracing_count() == 2


def test_a_trace_that_cannot_be_checked_is_not_passed_off_as_right():
    function = two_traces(lambda t: (tf.debugging.assert_equal(t, 1.0), tf.sin(tf.sin(t)))[1])
    with pytest.warns(RewriteWarning, match="does not run on generated inputs"):
        assert optimize(function, [WRONG], cost="ops", inputs=(ONES,)) is function
    assert optimize(function, [RIGHT], cost="ops", inputs=(tf.ones([2, 2]),)) is not function


@pytest.mark.parametrize("inputs", [None, (ONES,)])
def test_functions_with_a_signature_or_from_a_file_are_checked(tmp_path, inputs):
    root = tf.Module()
    root.typed = tf.function(lambda t: tf.sin(tf.sin(negated_twice(t))), input_signature=[tf.TensorSpec([3])])
    root.untyped = two_traces(lambda t: tf.sin(tf.sin(t)))
    tf.saved_model.save(root, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    for function in root.typed, loaded.typed, loaded.untyped:
        assert optimize(function, [RIGHT], cost="ops", inputs=inputs) is not function
        with pytest.warns(RewriteWarning, match="does not agree"):
            assert optimize(function, [WRONG], cost="ops", inputs=inputs) is function


def until_high(draw):
    return tf.while_loop(lambda r: r < 0.999, lambda r: [draw()], [0.0], maximum_iterations=10**5)[0]


def thrice(draw):
    return tf.while_loop(lambda i, _: i < 3, lambda i, r: (i + 1, r + draw()), (0, 0.0))[1]


def uniform():
    return tf.random.uniform([])


@pytest.mark.parametrize("draw", [uniform, traced(uniform), lambda: thrice(uniform) / 2.5])
def test_a_loop_that_waits_for_a_draw_still_ends(draw):
    assert with_fixed_draws(traced(lambda: until_high(draw)).get_concrete_function())() >= 0.999


@pytest.mark.parametrize("loop", [lambda: until_high(uniform), lambda: thrice(traced(uniform))])
def test_a_function_that_draws_in_a_loop_is_optimized(loop):
    fast = optimize(traced(lambda t: negated_twice(t) + loop()), [RIGHT], cost="ops", inputs=(ONES,))
    assert not op_counts(fast)["Neg"]


def contents(table):
    keys, values = (part.numpy().tolist() for part in table.export())
    return dict(zip(tf.nest.flatten(keys), tf.nest.flatten(values), strict=True))


KEY = tf.constant([1], tf.int64)
WRITES = {
    "insert": lambda table, t: table.insert(KEY + 5, t[:1]),
    "remove": lambda table, t: table.remove(KEY),
    "in a branch": lambda table, t: tf.cond(t[0] > -99, lambda: (table.insert(KEY, t[:1]), t)[1], lambda: t),
    "in a loop": lambda table, t: thrice(traced(lambda: (table.insert(KEY, t[:1]), 1.0)[1])),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.sweep(quick=range(0, 8, 3))
def test_a_live_table_is_put_back(write, is_dense):
    lookup = tf.lookup.experimental
    kind, more = (lookup.DenseHashTable, (-1, -2, 8)) if is_dense else (lookup.MutableHashTable, ())
    table = kind(tf.int64, tf.float32, 0.0, *more)
    table.insert(KEY, [7.0])
    first = contents(table)
    function = traced(lambda t: (WRITES[write](table, t), negated_twice(t))[1])
    assert not op_counts(optimize(function, [RIGHT], cost="ops", inputs=(ONES,)))["Neg"]
    assert verify(function, function)
    profile(function, ONES)
    assert contents(table) == first
    function(ONES)
    assert contents(table) != first


def test_a_live_iterator_is_not_consumed():
    numbers = iter(tf.data.Dataset.range(100))
    function = traced(lambda t: negated_twice(t) + tf.cast(next(numbers), tf.float32))
    assert not op_counts(optimize(function, [RIGHT], cost="ops", inputs=(ONES,)))["Neg"]
    assert next(numbers) == 0


def test_a_function_with_an_effect_that_cannot_be_cut_out_is_not_run():
    numbers = iter(tf.data.Dataset.range(100))
    function = traced(
        lambda t: negated_twice(t) + tf.cast(numbers.get_next_as_optional().get_value(), tf.float32)
    )
    with pytest.warns(RewriteWarning, match="IteratorGetNext"):
        assert optimize(function, [RIGHT], cost="ops", inputs=(ONES,)) is function
    assert next(numbers) == 0


def test_an_iterator_of_its_own_is_no_obstacle():
    function = traced(lambda t: negated_twice(next(iter(tf.data.Dataset.from_tensors(t)))))
    assert not op_counts(optimize(function, [RIGHT], cost="ops", inputs=(ONES,)))["Neg"]
