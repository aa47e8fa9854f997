"""Rules made by `@rule`, narrowed by `where`, and joined into laws."""

import pickle

import numpy as np
import pytest
import tensorflow as tf
from kanren import run as solve

from metatf import Decline, Law, Rule, TermError, Trace, explain, find, mt, prove, rewrite, rule, var
from metatf.extend import Family
from metatf.guards import guard, has_shape, is_unshared
from tests.support import op_counts, placeholder, run

x, y = var("x"), var("y")
VALUES = np.float32([1, -2])


@rule("Square", same_gradient=True)
def as_product(m):
    """`square(x)` → `x * x`, or `x ** 2`."""
    (operand,) = m.root.op.flat
    yield mt.cast(operand, tf.int32)  # has the wrong dtype
    yield operand * operand
    yield operand**2


def test_a_decorated_function_is_a_rule_with_its_name_and_docstring():
    assert type(as_product) is Rule and as_product.name == "as_product"
    assert as_product.__doc__.startswith("`square(x)`")


def test_the_first_safe_replacement_that_is_kept_is_made(graph):
    a = placeholder([2], "a")
    before = tf.square(a)
    powers = as_product.where(keep=lambda m, new: new.op.type == "Pow", name="as_power")
    for chosen, op_type in (as_product, "Mul"), (powers, "Pow"):
        after = rewrite(before, chosen)
        assert after.op.type == op_type
        np.testing.assert_allclose(run(after, {a: VALUES}), VALUES**2)
    assert "keep= accepts none" in explain(as_product.where(keep=lambda m, new: False), before)
    assert [match.root.op.type for match in find(before, as_product.pattern)] == ["Square"]


def test_a_rule_can_be_pickled(graph):
    before = tf.exp(a := placeholder([2], "a"))
    assert rewrite(before, pickle.loads(pickle.dumps(Rule(mt.exp(x), x)))) is a
    assert rewrite(tf.square(a), pickle.loads(pickle.dumps(as_product))).op.type == "Mul"


def test_a_family_may_grow_after_the_rule_is_made(graph):
    class Passing(Family):
        pass

    a = placeholder([2], "a")
    bypass = rule([Passing, "Snapshot"])(lambda m: m.root.op.flat[0])
    before = tf.exp(tf.raw_ops.DebugGradientIdentity(input=a))
    assert rewrite(before, bypass) is before
    assert "wants Snapshot" in explain(bypass, before)
    Passing.register("DebugGradientIdentity")
    try:
        after = rewrite(before, bypass)
    finally:
        Passing.unregister("DebugGradientIdentity")
    assert not op_counts(after)["DebugGradientIdentity"]
    np.testing.assert_array_equal(*run([before, after], {a: VALUES}))


def test_a_function_or_guard_may_decline_from_any_depth(graph):
    def give_up(m):
        raise Decline("no size is known")

    before, trace = tf.exp(placeholder([2], "a")), Trace()
    rules = [rule(mt.exp(x))(give_up), Rule(mt.exp(x), x, when=~guard(give_up), name="guarded")]
    assert rewrite(before, rules, trace=trace) is before
    assert trace.declined == {"give_up": 1, "guarded": 1}
    assert all(explain(each, before).endswith("no size is known.") for each in rules)


def test_a_direction_of_a_law_applies_only_where_it_pays(graph):
    law = Law(mt.exp(x + y), mt.exp(x) * mt.exp(y))
    greedy = law.backwards.where(pays=is_unshared)
    a = placeholder([2], "a")
    part = tf.exp(a)
    before = part * tf.exp(-a / 2)
    after = rewrite(before, greedy)
    assert op_counts(after)["Exp"] == 1 and law.backwards.pays is None
    np.testing.assert_allclose(*run([before, after], {a: VALUES}), rtol=1e-6)
    assert rewrite([before, part], greedy)[0] is before


def test_is_unshared_asks_about_the_operands_of_a_rule_made_from_op_types(graph):
    cancel = rule("Log", pays=is_unshared)(lambda m: m.root.op.flat[0].op.flat[0])
    part = tf.exp(a := placeholder([2], "a"))
    before = tf.math.log(part)
    assert rewrite(before, cancel) is a
    assert rewrite([before, part], cancel)[0] is before


def test_a_further_guard_has_its_own_names_for_sizes(graph):
    swap = Rule(x - y, -y + x, when=has_shape(x, ["N"]))
    before = placeholder([2], "a") - placeholder([1], "b")
    assert rewrite(before, swap.where(has_shape(y, ["N"]))).op.type == "AddV2"
    assert rewrite(before, swap.where(~has_shape(y, ["N"]))) is before


def test_a_law_of_functions_serves_a_search_and_is_a_goal():
    @rule("Neg", looks_into="Mul")
    def inwards(m):
        product = m.root.op.flat[0].op
        if product.type == "Mul":
            yield -product.flat[0] * product.flat[1]

    a = mt.placeholder(tf.float32, [2], name="a")
    laws = [Law.from_rules(as_product, name="square"), Law.from_rules(inwards)]
    assert laws[0].forwards.name == "square" and len(laws[0].rules) == 1
    assert prove(-mt.square(a), -a * a, laws)
    assert a * a in solve(0, y, laws[0](mt.square(a), y))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: rule("Matmul"), "no op type 'Matmul'"),
        (lambda: rule(lambda m: None), "takes op types or a pattern"),
        (lambda: rule([]), "at least one"),
        (lambda: rule([mt.exp(x), mt.log(x)]), "any_of"),
        (lambda: rule(["Exp", mt.log(x)]), "Op types are names"),
        (lambda: rule("Exp")(x), "decorates a function"),
        (lambda: Rule(x, x, examples=(tf.exp, tf.TensorSpec([]))), "list of tuples"),
        (lambda: as_product.where(keep=True), "keep= takes a function"),
        (lambda: Law.from_rules(lambda m: None), "is a Rule that replaces one tensor"),
        (lambda: Law.from_rules(Rule((x, y), (y, x))), "is a Rule that replaces one tensor"),
    ],
)
def test_a_mistake_in_a_rule_is_named(mistake, message):
    with pytest.raises(TermError, match=message):
        mistake()
