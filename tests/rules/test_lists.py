import runpy

import numpy as np
import pytest
import tensorflow as tf

from metatf import Rule, check_rule, mt, rewrite, var
from metatf.rules import ALGEBRA, INFERENCE, PORTABLE, SIMPLIFY, STABILIZE, STRIP
from metatf.rules.laws.regrouping import LONGEST_CHAIN
from metatf.rules.redundancy import FOLDED_ELEMENTS
from metatf.verification.rule_check import checking
from tests.rules.trial import EDGES, normal
from tests.support import ROOT, op_counts

RULES = list(dict.fromkeys(SIMPLIFY + STABILIZE + ALGEBRA + INFERENCE))


def halved_twice(x, y):
    block = tf.nn.relu(x + y)
    return [tf.nn.conv2d(block, normal(1, 1, 3, channels), 2, "SAME") for channels in (2, 4)]


EXAMPLES = {
    "fold_constants": [(lambda x: x + tf.math.log(tf.constant(EDGES)), tf.TensorSpec([8]))],
    "common_subexpression": [(lambda x, y: (x * y) - (y * x), tf.TensorSpec([3]), tf.TensorSpec([2, 1]))],
    "share_stride": [(halved_twice, tf.TensorSpec([2, 5, 4, 3]), tf.TensorSpec([3]))],
}
"""For the rules whose patterns do not suggest an instance that they would change."""


def promise(rule):
    if rule.name == "transposed_product":
        # A kernel may sum in another order, which shows in rounding and in overflow. Integers must be equal.
        return {"values": "ordinary"}
    if rule.name == "power_quotient":
        # In float16, rounding `a - b` tips a result of 65,470 over the largest number.
        return {"values": "ordinary", "dtypes": [tf.float32, tf.float64]}
    if rule in SIMPLIFY:
        return {"rtol": 0, "atol": 0}
    return {"reference": "float64"} if rule in STABILIZE else {"values": "ordinary"}


@pytest.fixture(params=["first instances", pytest.param("all instances", marks=pytest.mark.slow)])
def instances(request, monkeypatch):
    if request.param == "first instances":
        monkeypatch.setattr(checking, "_BATCHES", checking._BATCHES[:1])


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
@pytest.mark.sweep(quick=[f"first instances-{rule.name}" for rule in RULES[::12]])
def test_a_rule_keeps_the_promise_of_its_list_and_is_never_refused(rule, instances):
    # The other lists mend gradients too, so there the original's is no standard.
    gradients = rule in INFERENCE
    report = check_rule(rule, examples=EXAMPLES.get(rule.name, ()), gradients=gradients, **promise(rule))
    assert report.ok and not report.refused, report


def test_the_lists_are_plain_and_each_rule_has_its_own_name():
    for rules in (SIMPLIFY, ALGEBRA, STABILIZE, INFERENCE):
        assert type(rules) is list and all(type(rule) is Rule for rule in rules)
    assert len({rule.name for rule in RULES}) == len(RULES)


def test_the_page_shows_the_rules_as_they_are():
    generator = runpy.run_path(str(ROOT / "docs" / "rule_table.py"))
    page = generator["PAGE"].read_text("utf-8")
    assert generator["with_tables"](page) == page, "Run `python docs/rule_table.py`."
    assert set(generator["descriptions"]()) == {rule.name for rule in RULES + STRIP + PORTABLE}
    assert f"{FOLDED_ELEMENTS:,} elements" in page and f"{LONGEST_CHAIN} matrices" in page


def test_a_thousand_levels_of_sharing_are_visited_once_each():
    x = mt.placeholder(tf.float32, [2])
    for _ in range(1000):
        x = (x + x) * 1.0
    ops = op_counts(rewrite(x, RULES))
    assert (ops["AddV2"], ops["Mul"]) == (1000, 0)


def test_what_depends_on_a_logic_variable_is_left_alone_without_an_error():
    x = var("x")
    open_term = mt.log(mt.exp(mt.reshape(x * np.ones(3, np.float32), [1, -1]) @ x))
    assert op_counts(rewrite(open_term, RULES))["Mul"] == 1
