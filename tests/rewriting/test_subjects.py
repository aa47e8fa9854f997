"""The matcher against a subject whose operands have several forms, and the count of uses during a pass."""

import pickle

import tensorflow as tf

from metatf import Rule, Trace, mt, rewrite, var
from metatf.patterns import any_of, approx, bind, const, product_of, rest, sum_of
from metatf.rewriting.matching import Searcher
from tests.support import op_counts, placeholder, run

x, y, v = var("x"), var("y"), var("v")
a, b, c = (mt.placeholder(tf.float32, [], name=name) for name in "abc")


class Equalities:
    """Terms, of which those in one group are equal."""

    def __init__(self, *groups):
        self.groups = groups

    def forms(self, operand):
        return next((group for group in self.groups if operand in group), [operand])

    def same(self, first, second):
        return second in self.forms(first)


def bindings(pattern, root, *groups):
    return [dict(match) for match in Searcher(pattern).matches(root, Equalities(*groups))]


def test_each_form_of_an_operand_is_tried_but_the_root_is_itself():
    group = [c, mt.exp(a), mt.sin(b), mt.exp(b)]
    assert bindings(mt.log(mt.exp(x)), mt.log(c), group) == [{x: a}, {x: b}]
    assert bindings(mt.log(bind(y, any_of(mt.cos(x), mt.sin(x)))), mt.log(c), group) == [{x: b, y: mt.sin(b)}]
    assert not bindings(mt.exp(x), c, group)


def test_a_repeated_variable_and_a_number_go_by_the_class():
    assert bindings(x - x, a - b, [a, b]) == [{x: a}]
    assert bindings(x * 2, a * b, [b, mt(2.0)]) == [{x: a}]
    assert bindings(x / const(v), a / b, [b, mt(2.0)]) == [{x: a, v: 2}]


def test_a_sum_is_read_through_each_form_of_its_parts():
    group = [c, mt.sin(a) + b]
    assert bindings(sum_of(mt.sin(x), a, y), a + c, group) == [{x: a, y: b}]
    assert bindings(sum_of(a, y), a + c, group) == [{y: c}]


def test_forms_are_values():
    def written():
        return bind(y, any_of(sum_of(x, 1, rest(v)), product_of(const(v), approx([1.0, 2.0]))))

    assert written() == written() == pickle.loads(pickle.dumps(written()))
    assert len({written(), written(), sum_of(x, y), product_of(x, y)}) == 3
    assert repr(any_of(x, const(v))) == "any_of(~x, const(~v))"


def test_a_number_behind_a_cast_sets_off_a_rule(graph):
    t = placeholder([], dtype=tf.float64)
    after = rewrite(t * tf.cast(0.5, tf.float64), Rule(x * 0.5, x / 2))
    assert (after.op.type, run(after, {t: 3})) == ("RealDiv", 1.5)


def test_a_use_that_has_gone_no_longer_counts(graph):
    t, seen = placeholder([]), []
    shared = tf.exp(t)

    def note_users(m):
        seen.append([None if op is None else op.type for op in m.users(x)])

    before = [tf.math.log(shared) + tf.sin(shared), shared]
    rewrite(before, [Rule(mt.log(mt.exp(x)), x), Rule(mt.sin(x), note_users)])
    assert seen == [["Sin", None]]


def test_a_rule_is_tried_again_once_a_later_rewrite_removes_a_use(graph):
    t, trace = placeholder([]), Trace()
    shared = tf.exp(t)
    before = tf.math.log(shared) + tf.sin(shared) * 0
    rules = [Rule(mt.log(bind(y, mt.exp(x))), x, pays=lambda m: not m.is_shared(y)), Rule(x * 0, 0)]
    after = rewrite(before, rules, trace=trace)
    assert ("Exp" not in op_counts(after), sum(trace.declined.values())) == (True, 1)
    assert run(after, {t: 2.0}) == 2
