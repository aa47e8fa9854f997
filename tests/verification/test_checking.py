"""`check_rule` passes right rules, and finds a small counter-example for wrong ones."""

import numpy as np
import pytest
import tensorflow as tf
from kanren import eq, lall

from metatf import MetaTFError, Rule, TFlowMetaOp, TFlowMetaOpDef, check_rule, mt, var, verify
from metatf.patterns import any_of, approx, bind, const, gelu, product_of, rest, sum_of
from metatf.rewriting.law import Law
from metatf.verification.rule_check import checking
from tests.verification.subtle_rules import NEARLY_THE_SAME, SUBTLE

x, y, a, b, c, p, q, r, s, w = map(var, "xyabcpqrsw")
EXACT = {"rtol": 0, "atol": 0}
ORDINARY = {"values": "ordinary"}
FLOAT64 = {"reference": "float64"}


def is_real(m):
    return m.root.dtype in (tf.float32, tf.float64)


def scales_channels(m):
    return m[a]["data_format"] == "NHWC" and m[s].shape in ((), m[w].shape[3:])


def fold_scale(when):
    return Rule(
        mt.conv2d(x, const(w), attrs=a) * const(s), lambda m: mt.conv2d(x, m[w] * m[s], attrs=a), when
    )


def two_transposes(compose):
    pattern = mt.transpose(mt.transpose(x, const(p)), const(q))
    return Rule(pattern, lambda m: mt.transpose(x, compose(m[p], m[q])))


RIGHT = {
    "double negation": (Rule(mt.neg(-x), x), EXACT),
    "any_of and approx": (Rule(any_of(x * approx(2.0), x + x), 2 * x), {}),
    "bind": (Rule(mt.abs(bind(y, mt.abs(x))), y), EXACT),
    "sum_of": (Rule(sum_of(x, -x, y, rest(r)), sum_of(y, mt.zeros_like(x), rest(r))), ORDINARY),
    "product_of": (
        Rule(product_of(mt.exp(a), mt.exp(b), rest(r)), product_of(mt.exp(a + b), rest(r))),
        ORDINARY,
    ),
    "lists": (
        Rule(mt.concatv2([mt.concatv2([x, y], a), rest(r)], a), mt.concatv2([x, y, rest(r)], a)),
        EXACT,
    ),
    "perms": (two_transposes(lambda first, second: first[second]), EXACT),
    "shapes": (Rule(mt.reshape(mt.reshape(x, a), b), mt.reshape(x, b)), EXACT),
    "axes": (Rule(mt.sum(-x, a, keep_dims=b), -mt.sum(x, a, keep_dims=b)), ORDINARY),
    "matrix chain": (Rule(mt.matmul(mt.matmul(a, b), c), mt.matmul(a, mt.matmul(b, c))), ORDINARY),
    "convolution": (fold_scale(scales_channels), ORDINARY),
    "two outputs": (Rule((mt.sin(x), mt.cos(x)), (-mt.sin(-x), mt.cos(-x))), ORDINARY),
    "positive": (Rule(mt.log(a * b), mt.log(a) + mt.log(b)), {"values": "positive"}),
    "softplus": (Rule(mt.log(1 + mt.exp(x)), mt.softplus(x)), FLOAT64 | {"gradients": True}),
    "log sigmoid": (Rule(mt.log(1 - mt.sigmoid(x)), -mt.softplus(x)), FLOAT64),
    "log softmax": (Rule(mt.log(mt.softmax(x)), mt.log_softmax(x)), FLOAT64),
    "logsumexp": (Rule(mt.log(mt.reduce_sum(mt.exp(x))), mt.reduce_logsumexp(x), is_real), FLOAT64),
    "a difference at a tie": (
        Rule(mt.log(mt.exp(x) - mt.exp(y)), x + mt.log(-mt.expm1(y - x)), is_real),
        FLOAT64 | ORDINARY,
    ),
    "solve": (Rule(mt.matmul(mt.matrix_inverse(a), b), mt.matrix_solve(a, b), is_real), FLOAT64),
}
WRONG = {
    "sign": (Rule(mt.sqrt(mt.square(x)), x), ORDINARY),
    "inf": (Rule(x * 0, mt.zeros_like(x)), {}),
    "tiny": (Rule(x + 1e-9, x), EXACT),
    "ties": (Rule(mt.argmin(mt.relu(x), a), mt.argmin(x, a)), {}),
    "whole numbers": (Rule(mt.ceil(x), mt.floor(x) + 1), {}),
    "rounding": (Rule((a + b) + c, a + (b + c)), EXACT),
    "integers": (Rule(mt.div(a, b) * b, a), ORDINARY),
    "complex": (Rule(mt.log(mt.exp(x)), x), ORDINARY),
    "narrowing": (Rule(mt.cast(mt.cast(x, DstT=a), DstT=b), mt.cast(x, DstT=b)), {}),
    "perms": (two_transposes(lambda first, second: second[first]), EXACT),
    "an attr": (Rule(mt.matmul(a, b, transpose_b=c), mt.matmul(a, b)), ORDINARY),
    "an axis": (Rule(mt.cumsum(x, a), mt.cumsum(x, 0)), ORDINARY),
    "broadcasting": (Rule(mt.reduce_sum(a + b), mt.reduce_sum(a) + mt.reduce_sum(b)), ORDINARY),
    "the rest": (Rule(sum_of(x, -x, y, rest(r)), y + mt.zeros_like(x)), ORDINARY),
    "one option": (Rule(any_of(mt.abs(mt.abs(x)), mt.abs(mt.exp(x))), mt.abs(x)), ORDINARY),
    "a scale along the width": (
        fold_scale(lambda m: m[a]["data_format"] == "NHWC" and m[s].shape == (m[w].shape[2], 1)),
        ORDINARY,
    ),
    "the second output": (Rule((mt.sin(x), mt.cos(x)), (-mt.sin(-x), -mt.cos(-x))), ORDINARY),
    "the domain": (Rule(mt.log(a * b), mt.log(a) + mt.log(b)), ORDINARY),
    "no reference": (Rule(mt.log(1 + mt.exp(x)), mt.softplus(x)), {}),
    "still overflows": (Rule(mt.log(1 + mt.exp(x)), mt.log1p(mt.exp(x))), FLOAT64),
    "less accurate": (Rule(mt.log1p(x), mt.log(1 + x)), FLOAT64),
    "stable but wrong": (Rule(mt.log(1 + mt.exp(x)), mt.relu(x)), FLOAT64),
    "a wider domain": (
        Rule(mt.log(mt.matrix_determinant(a)), mt.log_matrix_determinant(a)[1], is_real),
        FLOAT64,
    ),
    "the gradient": (Rule(mt.stop_gradient(x), x), {"gradients": True}),
}


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.sweep(quick=["convolution"])
def test_a_right_rule_fires_and_passes(name):
    rule, options = RIGHT[name]
    report = check_rule(rule, **options)
    assert report.ok and report.compared >= 20, report
    assert str(report).startswith("ok: ")


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.sweep(quick=range(0, len(WRONG), 2))
def test_a_wrong_rule_gets_a_counter_example(name):
    rule, options = WRONG[name]
    report = check_rule(rule, **options)
    assert not report.ok and "changes a result" in str(report), report
    assert all(value.size <= 200 for value in report.counter_example.inputs.values())


@pytest.mark.parametrize("name", SUBTLE)
@pytest.mark.sweep(quick=range(0, len(SUBTLE), 6))
def test_a_subtly_wrong_rule_is_caught(name):
    rule, options = SUBTLE[name]
    report = check_rule(rule, **options)
    assert not report.ok and "changes a result" in str(report), report


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_no_verdict_hangs_on_the_seed(seed):
    def passing(rules):
        return [name for name, (rule, options) in rules.items() if check_rule(rule, seed=seed, **options)]

    assert passing(SUBTLE | WRONG) == []
    assert passing(RIGHT | NEARLY_THE_SAME) == list(RIGHT | NEARLY_THE_SAME)


@pytest.mark.slow
@pytest.mark.parametrize("name", NEARLY_THE_SAME)
def test_the_right_rule_beside_a_subtly_wrong_one_passes(name):
    rule, options = NEARLY_THE_SAME[name]
    report = check_rule(rule, **options)
    assert report.ok, report


def test_a_law_is_checked_in_both_directions(monkeypatch):
    monkeypatch.setattr(checking, "_BATCHES", checking._BATCHES[:1])
    options = {"dtypes": [tf.float32], **ORDINARY}
    law = Law(-(a + b), -a - b)
    report = check_rule(law, **options)
    assert (
        str(report).startswith("ok: law") and report.compared > check_rule(law.forwards, **options).compared
    )
    one_way = Law(mt.log(a) + mt.log(b), mt.log(a * b))
    assert check_rule(one_way.forwards, **options)
    assert "the law used backwards" in str(check_rule(one_way, **options))
    assert check_rule(Law(a + b - b, a), **options).rule.backwards is None


def test_a_layer_pattern_asks_for_examples():
    rule = Rule(gelu(x, approximate=False), mt.nn.gelu(x, approximate=True), name="rough")
    report = check_rule(rule)
    assert str(report).startswith("not ok: rule 'rough' was not checked. Pass examples=")
    assert "gelu suggests none" in str(report)
    examples = [(tf.nn.gelu, tf.TensorSpec([2, 4]))]
    assert check_rule(rule, examples=examples, atol=1e-2, **ORDINARY)
    assert check_rule(rule, examples=examples, **ORDINARY).counter_example


def test_the_counter_example_is_one_round_number():
    report = check_rule(Rule(mt.sqrt(mt.square(x)), x, name="root"))
    (value,) = report.counter_example.inputs.values()
    assert value.shape == () and value < 0 and value == round(float(value))
    assert str(report).splitlines() == [
        "not ok: rule 'root' changes a result",
        "  before: Sqrt(Square(x))",
        "  after:  x",
        f"  with x = float32 {value}",
        f"  output: {-value} before, {value} after",
    ]


@pytest.mark.parametrize("seed", range(3))
def test_swapped_matrices_are_caught_and_the_example_reproduces(seed):
    found = check_rule(Rule(mt.matmul(a, b), mt.matmul(b, a)), seed=seed).counter_example
    assert not verify(found.before, found.after, found.inputs)


def test_a_check_is_repeatable():
    rule = WRONG["perms"][0]
    assert str(check_rule(rule)) == str(check_rule(rule))


def test_a_rule_that_never_fires_is_not_ok():
    report = check_rule(Rule(x + y, x, when=lambda m: False))
    assert (report.ok, report.fired, report.counter_example) == (False, 0, None)
    assert "never fired" in str(report) and "examples=" in str(report)


def test_a_rule_that_is_always_refused_is_not_ok_and_says_why():
    report = check_rule(Rule(mt.exp(x), mt.is_nan(x)))
    assert not report.ok and report.refused and "dtype bool" in str(report)


def test_a_reference_vouches_for_nothing_if_float32_is_refused():
    overflowing = Rule(mt.log(mt.cosh(x)), mt.log(mt.exp(x) + mt.exp(-x)) - np.log(2))
    report = check_rule(overflowing, **FLOAT64)
    assert not report.ok and "judges float32" in str(report)


def test_a_rule_that_only_gives_nan_is_not_ok():
    report = check_rule(Rule(mt.log(-mt.exp(x)), x), dtypes=[tf.float32], **ORDINARY)
    assert report.fired and not report.ok and "none gave a value" in str(report)


def test_a_guard_that_raises_on_an_unknown_rank_is_reported():
    report = check_rule(Rule(mt.neg(-x), x, when=lambda m: len(m[x].shape.dims) < 9))
    assert not report.ok and "raises" in str(report) and "x<unknown rank>" in str(report)


def test_dtypes_narrow_the_check():
    assert check_rule(WRONG["complex"][0], dtypes=["float32"], **ORDINARY)


def test_an_open_node_is_instantiated():
    pattern = TFlowMetaOp(TFlowMetaOpDef("LeakyRelu"), var(), [x]).outputs[0]
    assert "alpha=" in str(
        check_rule(Rule(pattern, mt.leaky_relu(x), when=lambda m: m.root.op.node_def.attr["alpha"] > 0.3))
    )


def test_a_pattern_that_writes_a_file_is_never_run(tmp_path):
    report = check_rule(Rule(mt.write_file(str(tmp_path / "file"), x), lambda m: None))
    assert not report.ok and "No instance could be built" in str(report)
    assert not list(tmp_path.iterdir())


def twice(v):
    return tf.exp(v) * tf.exp(v)


@pytest.mark.parametrize(
    "example",
    [
        (twice, tf.TensorSpec([None, 2])),
        (twice, np.ones(3, np.float32)),
        tf.function(twice, input_signature=[tf.TensorSpec([2])]),
        mt(twice)(mt.placeholder(tf.float32, [2])),
    ],
)
@pytest.mark.sweep(quick=[0])
def test_examples_serve_a_pattern_that_suggests_none(example):
    merge = Rule(x, lambda m: m.twin())
    assert not check_rule(merge, **EXACT)
    assert check_rule(merge, examples=[example], **EXACT).fired == 1
    assert check_rule(merge, examples=[example], **EXACT)
    assert not check_rule(Rule(x, lambda m: m.twin() and -m.twin()), examples=[example])


def test_an_example_is_judged_against_float64_too():
    def rule(replacement):
        return Rule(mt.log(1 + mt.exp(x)), replacement, when=lambda m: m[x].shape.dims == (50,))

    examples = [(lambda v: tf.math.log(1 + tf.exp(v)), tf.TensorSpec([50]))]
    assert check_rule(rule(mt.softplus(x)), examples=examples, **FLOAT64)
    assert not check_rule(rule(mt.log1p(mt.exp(x))), examples=examples, **FLOAT64)


@pytest.mark.parametrize(
    "options",
    [{"values": "all"}, {"reference": "float128"}, {"atol": "0"}, {"dtypes": []}, {"dtypes": ["real"]}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(MetaTFError, match=next(iter(options))):
        check_rule(Rule(mt.neg(-x), x), **options)


def test_a_list_of_rules_is_refused():
    with pytest.raises(MetaTFError, match="one Rule"):
        check_rule([Rule(mt.neg(-x), x)])


@pytest.mark.parametrize(("right", "ok"), [(lambda u, v: -(v - u), True), (lambda u, v: v - u, False)])
def test_a_relation_is_checked_on_instances_of_its_left_side(right, ok):
    def relation(before, after):
        u, v = var(), var()
        return lall(eq(before, u + mt.neg(v)), eq(after, right(u, v)))

    report = check_rule(Rule.from_relation(relation), dtypes=[tf.float32], **ORDINARY)
    assert (report.ok, report.fired > 0) == (ok, True)


def test_a_difference_that_float64_shows_too_is_no_rounding():
    """An empty segment's maximum is the least number of its dtype, so the two dtypes are far apart there."""

    def largest(t):
        return tf.math.unsorted_segment_max(tf.tanh(t), [0, 0], 2)

    ids, count = var("ids"), var("count")
    rule = Rule(mt.UnsortedSegmentMax(mt.tanh(x), ids, count), mt.tanh(mt.UnsortedSegmentMax(x, ids, count)))
    assert not check_rule(
        rule, values="ordinary", dtypes=[tf.bool], examples=[(largest, tf.TensorSpec([2]))]
    ).ok


def test_each_replacement_that_a_rule_yields_is_checked():
    def forms(m):
        yield from (m[x] * m[x], mt.square(-m[x]), m[x] + m[x])

    found = check_rule(Rule(mt.square(x), forms), dtypes=[tf.float32]).counter_example
    assert found.after.op.type == "AddV2"
