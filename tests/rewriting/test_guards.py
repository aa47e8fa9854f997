import numpy as np
import pytest
import tensorflow as tf

from metatf import Rule, TermError, explain, find, mt, rewrite, var
from metatf.patterns import any_of
from metatf.rewriting.guards import (
    No,
    broadcasts_into,
    guard,
    has_dtype,
    has_rank,
    has_shape,
    is_float,
    is_real,
    is_unshared,
    same_shape,
)
from tests.support import op_counts, placeholder, run

x, y = var("x"), var("y")


def holds(condition, first, second=()):
    tensors = [value if tf.is_tensor(value) else placeholder(value) for value in (first, second)]
    (match,) = find(tf.raw_ops.Print(input=tensors[0], data=tensors[1:]), mt.Print(x, [y]))
    return condition(match)


def test_guards_join_with_each_other_and_with_plain_functions(graph):
    vector, matrix = has_rank(x, 1), has_rank(x, 2)
    assert holds(is_float & vector, [3])
    assert not holds(is_float & matrix, [3])
    assert holds(matrix | vector, [3])
    assert holds(~matrix & is_real, [3])
    assert holds((lambda m: True) & vector, [3])
    assert not holds((lambda m: False) | matrix, [3])
    assert holds(has_dtype(x, "int32", tf.float32), [3])
    assert repr((vector | matrix) & ~is_float) == "(has_rank(~x, 1) | has_rank(~x, 2)) & ~is_float"


@pytest.mark.parametrize(
    ("left", "right", "first", "second", "answer"),
    [
        (["M", "K"], ["K", "N"], [2, 3], [3, 4], True),
        (["M", "K"], ["K", "N"], [2, 3], [4, 3], False),
        (["N", "N"], [], [3, 3], [], True),
        (["B", 3], ["B", 3], [None, 3], [None, 3], False),
        ([None, 3], [...], [None, 3], [1, 2, 3], True),
        ([..., 3], [], None, [], False),
        ([..., 3], [], [], [], False),
        (["*B", "M", "K"], ["*B", "K", "N"], [5, 6, 2, 3], [5, 6, 3, 4], True),
        (["*B", "M", "K"], ["*B", "K", "N"], [2, 3], [3, 4], True),
        (["*B", "M", "K"], ["*B", "K", "N"], [5, 2, 3], [3, 4], False),
        ([2, "*B", 4], ["*B"], [2, 7, 8, 4], [7, 8], True),
    ],
)
def test_a_name_is_one_size_in_all_the_shapes_of_a_guard(graph, left, right, first, second, answer):
    assert holds(has_shape(x, left) & has_shape(y, right), first, second) == answer


def test_an_option_that_fails_leaves_no_size_named(graph):
    assert holds((has_shape(x, ["N", 9]) | has_shape(x, [None, "N"])) & has_shape(y, ["N"]), [2, 3], [3])


def test_open_sizes_of_two_inputs_are_not_known_to_be_equal(graph):
    a = placeholder([None, 3])
    assert holds(same_shape(x, y) & broadcasts_into(y, x), a, a)
    assert not holds(same_shape(x, y) | broadcasts_into(y, x), a, [None, 3])
    assert holds(broadcasts_into(y, x), a, [1, 3])


def test_explain_names_the_part_that_said_no_and_its_reason(graph):
    out = placeholder([2, 3]) @ placeholder([3, 4])

    def said(when):
        return explain(Rule(any_of(x @ y, -var("z")), x, when=when), out).partition(", but its guard ")[2]

    square = has_shape(x, ["M", "K"]) & has_shape(y, ["K", "M"])
    assert said(is_float & square) == "'has_shape(~y, [K, M])' said no: ~y has shape [3, 4], but 'M' is 2."
    assert said(~is_float) == "'~is_float' said no: is_float holds."
    assert said(has_rank(x, 1) | has_dtype(y, tf.half)).endswith("~x has shape [2, 3], and ~y is float32.")
    assert said(guard(lambda m: No("it is Monday"), "is_holiday")) == "'is_holiday' said no: it is Monday."
    assert said(has_rank(var("z"), 1)).endswith("~z stands for no tensor in this match.")


def test_a_valid_rule_waits_until_it_pays(graph):
    a = placeholder([2])
    rule = Rule(mt.log(mt.exp(x)), x, when=is_float, pays=is_unshared)
    shared = tf.exp(a, name="shared")
    before = tf.math.log(shared) + shared + tf.math.log(tf.exp(-a))
    after = rewrite(before, rule)
    assert (op_counts(before)["Log"], op_counts(after)["Log"]) == (2, 1)
    np.testing.assert_allclose(*run([before, after], {a: [1, 2]}), rtol=1e-6)
    assert "it would not pay: its guard 'is_unshared' said no" in explain(rule, after)
    assert all(rule.is_valid(match) for match in find(before, rule.pattern))


def test_a_badly_written_guard_is_an_error_at_once():
    with pytest.raises(TermError, match="Join guards by &"):
        Rule(-x, x, when=is_float and is_real)
    with pytest.raises(TermError, match="one run of axes"):
        has_shape(x, [..., 3, "*rest"])
    with pytest.raises(TermError, match="A shape is a list"):
        has_shape(x, "BSD")
    with pytest.raises(TermError, match="pays= takes a function"):
        Rule(-x, x, pays=True)
