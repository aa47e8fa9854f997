import numpy as np
import pytest
import tensorflow as tf

from metatf import RewriteError, RewriteWarning, Rule, TargetError, TermError, Trace, limits, mt, rewrite, var
from metatf.patterns import any_of, const, rest, sum_of
from tests.support import op_counts, placeholder, run, session, v1

x, y, w, v, r = (var(name) for name in "xywvr")
LOG_EXP = Rule(mt.log(mt.exp(x)), x, name="log_exp")
TANH = Rule(mt.tanh(x), 2 * mt.sigmoid(2 * x) - 1, name="tanh")


def log_exp(t, name=None):
    return tf.math.log(tf.exp(t), name=name)


def assert_same(before, after, feeds):
    for old, new in zip(*(tf.nest.flatten(run(t, feeds)) for t in (before, after)), strict=True):
        np.testing.assert_allclose(new, old, rtol=1e-5, atol=1e-6)


def refused(target, rule):
    """The reason, after checking that nothing changed."""
    trace = Trace()
    with pytest.warns(RewriteWarning, match="refused") as warned:
        assert rewrite(target, rule, trace=trace) is target
    assert (len(warned), trace.steps) == (1, [])
    return trace.refused[0].reason


def test_all_four_tanh_in_a_row_change_and_the_original_does_not(graph):
    a = placeholder([2])
    before = tf.tanh(tf.tanh(tf.tanh(tf.tanh(a))))
    after = rewrite(before, [TANH])
    assert (op_counts(before)["Tanh"], op_counts(after)["Tanh"], op_counts(after)["Sigmoid"]) == (4, 0, 4)
    assert_same(before, after, {a: [0.3, -1]})


def test_a_target_comes_back_as_the_kind_that_it_was(graph):
    a = placeholder([2])
    sparse = tf.SparseTensor([[0], [1]], log_exp(a), [2])
    after = rewrite({"t": log_exp(a), "term": [mt(log_exp(a))], "none": None, "sparse": sparse}, LOG_EXP)
    assert after["t"] is a is after["sparse"].values
    assert (after["term"], after["none"]) == ([mt(a)], None)
    assert rewrite(mt.sin(mt.log(mt.exp(y))) + w, LOG_EXP) == mt.sin(y) + w


def test_what_is_no_target_says_what_to_pass():
    for target, message in [
        (tf.constant(1.0), "get_concrete_function"),
        ("a.pb", "metatf.load"),
        (abs, "Wrap"),
    ]:
        with pytest.raises(TargetError, match=message):
            rewrite(target, LOG_EXP)
    with pytest.raises(TermError, match="from_relation"):
        rewrite(mt(1.0), [lambda a, b: None])


def test_replacements_are_rewritten_too_unless_once(graph):
    a = placeholder([])
    rules = [Rule(mt.sin(x), mt.sin(mt.log(mt.exp(x))), when=lambda m: m[x].op.type != "Log"), LOG_EXP]
    once = rewrite(tf.sin(tf.sin(a)), rules, once=True)
    assert op_counts(once)["Log"] == 2
    assert run(once, {a: 1.0}) == pytest.approx(np.sin(np.sin(1.0)))
    assert rewrite(tf.abs(a), [Rule(mt.abs(x), mt.log(mt.exp(x))), LOG_EXP]) is a


def test_a_rule_can_wrap_its_match_once(graph):
    a = placeholder([])
    tf.negative(tf.sqrt(a, name="root"), name="out")
    check = Rule(mt.sqrt(x), lambda m: mt.checknumerics(m.root, message="here"))
    after = rewrite(graph, check, once=True)
    assert run("out:0", {"Placeholder:0": 4.0}, after) == -2
    with pytest.raises(tf.errors.InvalidArgumentError, match="here"):
        run("out:0", {"Placeholder:0": -4.0}, after)
    with pytest.raises(RewriteError, match="keeps firing"):
        rewrite(graph, check)


def test_functions_guards_and_constants(graph):
    a = placeholder([])
    before = [a / 4.0, a / 3.0, a / 0.5]
    is_exact = Rule(
        x / const(v),
        lambda m: x * np.reciprocal(m[v]) if m[v] > 1 else None,
        when=lambda m: np.log2(m[v]) % 1 == 0,
    )
    after = rewrite(before, is_exact)
    assert [t.op.type for t in after] == ["Mul", "RealDiv", "RealDiv"]
    assert_same(before, after, {a: 5.0})


def test_attr_and_name_variables_reach_the_replacement(graph):
    a = placeholder([2, 3])
    before = tf.matmul(-a, a, transpose_a=True, name="product")
    moved = Rule(mt.matmul(-x, y, attrs=v, name=r), -mt.matmul(x, y, attrs=v, name=r))
    after = rewrite(mt(before), moved)
    assert after.op.inputs[0].op.node_def.attr["transpose_a"] is True
    assert_same(before, after.reify(), {a: np.arange(6).reshape(2, 3)})


def test_attrs_that_another_op_lacks_are_not_dropped_silently(graph):
    a = placeholder([2, 2])
    with pytest.raises(RewriteError, match="no attr 'transpose_a'"):
        rewrite(tf.matmul(a, a, True), Rule(mt.matmul(x, y, attrs=v), mt.batchmatmulv2(x, y, attrs=v)))


def test_a_shared_interior_node_keeps_its_value(graph):
    a, b = placeholder([2]), placeholder([2])
    product = a * b
    before = [product, product + b]
    after = rewrite(before, Rule(x * y + y, (x + 1) * y))
    assert after[0] is product
    assert after[1].op.type == "Mul"
    assert_same(before, after, {a: [1, 2], b: [3, 4]})


def test_a_guard_can_ask_whether_a_node_is_shared(graph):
    a = placeholder()
    shared = tf.exp(a)
    rule = Rule(mt.log(mt.exp(x)), x, when=lambda m: not m.is_shared(m.root.op.inputs[0]))
    after = rewrite([tf.math.log(shared) + shared, log_exp(a)], rule)
    assert (op_counts(after[0])["Log"], after[1]) == (1, a)


def test_a_sum_is_rebuilt_from_its_remainder(graph):
    a, b = placeholder([]), placeholder([])
    before = (tf.sin(a) ** 2 + b) + (a + tf.cos(a) ** 2)
    after = rewrite(before, Rule(sum_of(mt.sin(x) ** 2, mt.cos(x) ** 2, rest(r)), sum_of(1, rest(r))))
    assert op_counts(after).keys() == {"Placeholder", "AddV2", "Const"}
    assert_same(before, after, {a: 0.4, b: 2.0})


def fused_products(m):
    sizes = [m[w].shape[1], m[v].shape[1]]
    return mt.splitv(x @ mt.concatv2([w, v], 1), sizes, 1, num_split=2)


FUSE = Rule((x @ w, x @ v), fused_products)


def test_two_products_that_share_an_operand_become_one(graph):
    a = placeholder([1, 2], "a")
    products = [tf.matmul(a, tf.ones([2, n]) * n, name=f"p{n}") for n in (1, 2, 3)]
    tf.reduce_sum(products[0], name="total")
    after = rewrite(graph, FUSE, outputs=["p1"])
    assert op_counts(after)["MatMul"] == 1
    names = ["total:0", "p1:0", "p2:0", "p3:0"]
    for old, new in zip(*(run(names, {"a:0": [[1, 2]]}, g) for g in (graph, after)), strict=True):
        np.testing.assert_array_equal(old, new)


def test_products_that_depend_on_each_other_are_not_fused(graph):
    a = placeholder([2, 2])
    assert "depends on another" in refused(a @ (a @ tf.eye(2)), FUSE)


def test_a_wrong_dtype_or_shape_is_refused_with_one_warning(graph):
    n = placeholder([3], dtype=tf.int32)
    assert "cannot hold 0.5" in refused(n // 2 + n // 2, Rule(x // 2, x * 0.5))
    assert "dtype bool, not int32" in refused(-n, Rule(-x, x > 0))
    assert "shape [], not [3]" in refused(n - n, Rule(x - x, 0))
    a = placeholder([2, 3])
    assert "Dimensions must be equal" in refused(a * a, Rule(x * x, x @ x))
    assert "does not take int32" in refused(-n, Rule(-x, mt.exp(x)))


@pytest.mark.parametrize("shape", [[1, 4], [None, 4], None])
def test_a_product_with_ones_keeps_its_broadcast(graph, shape):
    a = placeholder(shape)
    product = a * tf.constant(np.ones((5, 4), np.float32))
    assert "shape" in refused(product, Rule(x * const(v), x, when=lambda m: (m[v] == 1).all()))
    assert run(product, {a: np.ones((1, 4))}).shape == (5, 4)


def test_an_assertion_still_fires_and_devices_are_kept(graph):
    a = placeholder([], "a")
    check = tf.debugging.assert_positive(a)
    with tf.device("/cpu:1"):
        with tf.control_dependencies([check]):
            inner = tf.exp(a)
            squashed = tf.tanh(a)
        before = [tf.math.log(inner), squashed, tf.tanh(a) * tf.identity(inner) * 0]
    after = rewrite(before, [LOG_EXP, TANH, Rule(x * 0, 0)])
    assert [t.op.type for t in after] == ["Identity", "Sub", "Const"]
    assert {t.device for t in after} == {after[1].op.inputs[0].device} == {"/device:CPU:1"}
    assert_same(before, after, {a: 0.5})
    for tensor in after:
        with pytest.raises(tf.errors.InvalidArgumentError, match="x > 0"):
            run(tensor, {a: -1.0})


def test_what_waited_on_a_replaced_op_waits_on_its_replacement(graph):
    counter = tf.Variable(0.0)
    with tf.control_dependencies([tf.tanh(counter.assign_add(1.0))]):
        read = tf.raw_ops.ReadVariableOp(resource=counter.handle, dtype=tf.float32)
    after = rewrite(read, TANH)
    assert [op.type for op in after.op.control_inputs] == ["Sub"]
    with session(graph) as sess:
        sess.run(counter.initializer)
        assert [sess.run(after), sess.run(after)] == [1, 2]


def test_an_effect_in_a_dropped_operand_still_happens(graph):
    counter = v1.Variable(0.0, use_resource=False)
    after = rewrite(v1.assign_add(counter, 1.0) * 0, Rule(x * 0, 0))
    with session(graph) as sess:
        sess.run(counter.initializer)
        assert (after.op.type, sess.run(after), sess.run(counter)) == ("Const", 0, 1)


def test_a_stateful_op_is_never_duplicated(graph):
    draw = tf.raw_ops.RandomUniform(shape=[50], dtype=tf.float32)
    uniform = mt.randomuniform(x, dtype=tf.float32)
    rule = Rule(-uniform, uniform * -1)
    assert "would run twice" in refused(-draw + draw, rule)
    alone = rewrite(-draw, rule)
    assert (alone.op.type, op_counts(alone)["RandomUniform"]) == ("Mul", 1)
    doubled = rewrite(draw * 2, Rule(x * 2, x + x))
    np.testing.assert_array_equal(*run([doubled, draw * 2]))


def test_an_overridden_gradient_is_not_rewritten_away(graph):
    a = placeholder([])
    with graph.gradient_override_map({"Round": "Identity"}):
        rounded = tf.round(a)
    assert "custom gradient" in refused(rounded, Rule(mt.round(x), mt.rint(x)))


def test_a_tensor_from_another_graph_is_refused(graph):
    with tf.Graph().as_default():
        foreign = placeholder([])
    assert "another graph" in refused(-placeholder([]), Rule(-x, x * foreign))


def test_inputs_and_outputs_keep_their_names(graph):
    a = placeholder([], "a")
    log_exp(a, "out")
    tf.identity(tf.identity(a * a, "inner"), "result")
    after = rewrite(graph.as_graph_def(), [LOG_EXP, Rule(mt.identity(x), x)])
    assert [node.name for node in after.node] == ["a", "out", "mul", "result"]
    assert run(["out:0", "result:0"], {"a:0": 3.0}, after) == [3, 9]
    trace = Trace()
    assert rewrite(after, [LOG_EXP, Rule(mt.identity(x), x)], trace=trace) == after
    assert not trace.steps
    assert "inner" in [
        n.name for n in rewrite(graph.as_graph_def(), Rule(mt.identity(x), x), outputs="inner").node
    ]
    with pytest.raises(TargetError, match="no node named 'iner'. Did you mean 'inner'"):
        rewrite(graph, LOG_EXP, outputs=["iner"])


def test_static_shapes_stay_unless_a_new_integer_contradicts_them(graph):
    out = tf.reshape(placeholder([None]), tf.constant([-1, 2]), name="reshaped")
    out.set_shape([3, 2])
    tf.negative(out, name="out")
    for sizes, shape in ([-1, 2], [3, 2]), ([-1, 3], [None, 3]):
        rule = Rule(const(v), mt.snapshot(sizes) if sizes == [-1, 2] else sizes)
        for target in graph, graph.as_graph_def(add_shapes=True):
            after = mt(rewrite(target, rule, once=True)).reify()
            assert after.get_tensor_by_name("out:0").shape.as_list() == shape


def test_a_node_that_a_signature_feeds_is_not_looked_into(graph):
    scale = tf.constant(1.0, name="scale")
    out = tf.multiply(placeholder([], "a") * 1.0, scale, name="out")
    model = v1.train.export_meta_graph()
    model.signature_def["s"].inputs["scale"].name = scale.name
    after = rewrite(model, Rule(x * 1, x)).graph_def
    assert op_counts(after) == {"Placeholder": 1, "Const": 1, "Mul": 1}
    assert run(out.name, {"a:0": 2.0, "scale:0": 3.0}, after) == 6


def test_a_term_over_constants_is_evaluated_without_touching_the_graph(graph):
    before = tf.constant(2.0) + 3.0
    after = rewrite(before, Rule(const(v) + const(w), lambda m: m.root.evaluate()))
    assert (after.op.type, run(after), len(graph.get_operations())) == ("Const", 5, 4)


def test_a_new_node_does_not_take_the_name_of_an_old_one(graph):
    a = placeholder([], "a")
    tf.negative(tf.negative(tf.tanh(a, name="t"), name="t/Sigmoid"), name="t/Mul")
    after = rewrite(graph.as_graph_def(), TANH)
    assert run(["t:0", "t/Sigmoid:0"], {"a:0": 1.0}, after) == pytest.approx([np.tanh(1), -np.tanh(1)])


def test_a_new_node_takes_no_name_that_tensorflow_gives_when_it_inlines_a_call(graph):
    count = tf.Variable(0.0)
    called = tf.function(lambda: count.assign_add(1.0), autograph=False)()
    tf.multiply(tf.tanh(called), tf.constant(2.0), name="y")
    new = rewrite(graph, Rule(mt.tanh(var()) * x, -x))
    assert not [op.name for op in new.get_operations() if op.name.startswith(f"{called.op.name}/")]
    with tf.compat.v1.Session(graph=new) as session:
        session.run(count.initializer.name)
        assert session.run("y:0") == -2
        assert session.run(called.name) == 2


def test_one_output_of_several_is_replaced_and_all_keep_their_names(graph):
    tf.math.top_k(placeholder([3], "a"), name="top")
    after = rewrite(graph, Rule(mt.topkv2(x, 1)[0], mt.max(x, 0, keep_dims=True)), once=True)
    assert op_counts(after)["Max"] == 1
    assert [t.tolist() for t in run(["top:0", "top:1"], {"a:0": [1, 5, 2]}, after)] == [[5], [1]]


def test_an_op_without_outputs_can_be_replaced(graph):
    a = placeholder([], "a")
    with tf.control_dependencies([tf.raw_ops.Assert(condition=a > 0, data=[a])]):
        out = a * 2
    assert run(rewrite(out, Rule(mt.Assert(x, [rest()]), mt.noop())), {a: -1.0}) == -2


def test_rules_that_never_settle_are_named():
    a, b = (mt.placeholder(tf.float32, name=name) for name in "ab")
    with pytest.raises(RewriteError, match="rule 'swap' keeps firing at 'total'"):
        rewrite(mt.add(a, b, name="total"), Rule(x + y, y + x, name="swap"), max_steps=50)
    with pytest.raises(RewriteError, match=r"rules '\w+' and '\w+' undo each other at 'n' \(10,00\d steps\)"):
        rewrite(mt.neg(a, name="n"), [Rule(-x, x * -1, name="expand"), Rule(x * -1, -x, name="fold")])
    assert rewrite(a + a, Rule(x + y, y + x)) == a + a


@pytest.mark.parametrize("join", [lambda terms: sum_of(*terms), lambda terms: balanced_sum(terms)])
def test_a_pattern_with_endless_alternatives_gives_up(graph, monkeypatch, join):
    monkeypatch.setattr(limits, "MATCH_ATTEMPTS", 10_000)
    rule = Rule(join([var() for _ in range(32)]), lambda m: None, name="picky")
    with pytest.raises(RewriteError, match="rule 'picky' gave up.*over 10,000 ways"):
        rewrite(balanced_sum([placeholder() for _ in range(32)]), rule)


def balanced_sum(terms):
    half = len(terms) // 2
    return balanced_sum(terms[:half]) + balanced_sum(terms[half:]) if half else terms[0]


def test_a_warning_points_at_the_callers_line():
    halve = tf.function(lambda n: n // 2, input_signature=[tf.TensorSpec([], tf.int32)])
    with pytest.warns(RewriteWarning) as caught:
        rewrite(halve, Rule(x // 2, x * 0.5))
    assert [warning.filename for warning in caught] == [__file__]


def test_matches_of_one_rewrite_share_a_memo(graph):
    def only_the_first(m):
        return m.memo.setdefault("first", m.root.name) == m.root.name

    a, rule = placeholder(), Rule(mt.relu(x), mt.maximum(x, 0), when=only_the_first)
    for outputs in [tf.nn.relu(a), tf.nn.relu(-a)], [tf.nn.relu(a), tf.nn.relu(-a)]:
        new = rewrite(outputs, rule)
        assert [t.op.type for t in new] == ["Maximum", "Relu"]
        assert run(new, {a: 2.0}) == [2, 0]


def test_a_rules_own_exception_names_the_rule_and_the_node(graph):
    with pytest.raises(RewriteError, match="rule 'broken' raised at 'here': ZeroDivisionError") as caught:
        rewrite(tf.exp(1.0, name="here"), Rule(mt.exp(x), lambda m: 1 / 0, name="broken"))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_badly_written_rule_is_an_error_at_once():
    with pytest.raises(TermError, match="~y, which the pattern does not bind"):
        Rule(mt.exp(x), x + y)
    with pytest.raises(TermError, match="cannot build it"):
        Rule(mt.exp(x), any_of(x, -x))
    with pytest.raises(TermError, match="tuple of 2"):
        Rule((mt.exp(x), mt.sin(x)), x)


def test_a_trace_records_steps_counts_times_and_refusals(graph):
    a = placeholder([2])
    never = Rule(mt.tanh(x), x, when=lambda m: False, name="never")
    trace = Trace()
    with pytest.warns(RewriteWarning):
        rewrite(-tf.tanh(log_exp(log_exp(a))), [LOG_EXP, never, Rule(-x, 0, name="zero")], trace=trace)
    assert trace.counts == {"log_exp": 2}
    assert [(rule, before.op.type, after) for rule, before, after in trace.steps] == [
        (LOG_EXP, "Log", mt(a))
    ] * 2
    assert trace.times["log_exp"] > 0
    table = [line.split() for line in str(trace).splitlines()]
    assert [row[:4] for row in table[1:4]] == [
        ["log_exp", "2", "0", "0"],
        ["never", "0", "1", "0"],
        ["zero", *"001"],
    ]
    assert "shape [], not [2]" in str(trace)
