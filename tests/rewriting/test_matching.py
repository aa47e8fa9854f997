import itertools
import random

import numpy as np
import pytest
import tensorflow as tf
from kanren import run as solve
from unification import unify

from metatf import TermError, TFlowMetaOperator, find, mt, var
from metatf.patterns import any_of, approx, bind, const, product_of, rest, sum_of
from metatf.relations import matcho
from tests.support import placeholder, v1

x, y, r, v = var("x"), var("y"), var("r"), var("v")


def matches(target, pattern):
    return [match.root.obj for match in find(target, pattern)]


def test_commutative_operands_and_versions_match(graph):
    a, b = placeholder(), placeholder()
    for tensor in tf.exp(a) + b, b + tf.exp(a), tf.raw_ops.Add(x=b, y=tf.exp(a)), tf.add_n([b, tf.exp(a)]):
        pattern = mt.addn([mt.exp(x), y]) if tensor.op.type == "AddN" else mt.add(mt.exp(x), y)
        (match,) = find(tensor, pattern)
        assert (match.root.obj, match[x].obj, match[y].obj) == (tensor, a, b)
    assert find(tf.maximum(b, tf.exp(a)), mt.maximum(mt.exp(x), y))
    assert not find(b - tf.exp(a), mt.exp(x) - y)


def test_joined_strings_do_not_commute(graph):
    text = placeholder(dtype=tf.string)
    joined = tf.raw_ops.Add(x=text, y=tf.constant("!"))
    assert find(joined, mt.add(x, "!"))
    assert not find(joined, mt.add("!", x))


def test_an_unwritten_attr_must_have_its_default_however_it_is_spelt(graph):
    a = placeholder([2, 2])
    (
        tf.matmul(a, a, name="explicit"),
        tf.matmul(a, a, name="stripped"),
        tf.matmul(a, a, True, name="transposed"),
    )
    graph_def = graph.as_graph_def()
    del graph_def.node[2].attr["transpose_a"], graph_def.node[2].attr["transpose_b"]

    def names(pattern):
        return [match.root.op.name for match in find(graph_def, pattern)]

    assert names(mt.matmul(x, y)) == names(mt.matmul(x, y, transpose_a=False)) == ["explicit", "stripped"]
    assert names(mt.matmul(x, y, transpose_a=True)) == ["transposed"]
    assert [match[v] for match in find(graph_def, mt.matmul(x, y, transpose_a=v))] == [False, False, True]
    assert [m[v]["transpose_a"] for m in find(graph_def, mt.matmul(x, y, attrs=v))] == [False, False, True]


def test_attrs_and_names_bind(graph):
    conv = tf.raw_ops.Conv2D(
        input=placeholder(),
        filter=placeholder(),
        strides=[1, 2, 2, 1],
        padding="SAME",
        use_cudnn_on_gpu=False,
    )
    (match,) = find(conv, mt.conv2d(x, y, strides=v, name=r))
    assert (match[v], match[r]) == ([1, 2, 2, 1], "Conv2D")
    assert find(conv, mt.conv2d(x, y, strides=[1, v, v, 1], padding=any_of("VALID", "SAME")))[0][v] == 2
    assert not find(conv, mt.conv2d(x, y, strides=[v, v, 2, 1]))
    assert not find(conv, mt.conv2d(x, y, padding="VALID"))


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float64, tf.int64, tf.uint8, tf.complex64])
def test_a_number_matches_a_scalar_of_exactly_that_value_in_any_dtype(graph, dtype):
    a = placeholder(dtype=dtype)
    products = [a * tf.constant(np.array(value).astype(dtype.as_numpy_dtype)) for value in (2, 3, [2])]
    assert matches(products, x * 2) == matches(products, x * 2.0) == products[:1]
    assert not find(products, x * 2.5)


def test_a_tiny_number_is_not_zero(graph):
    tensor = tf.math.log(placeholder() + 1e-9)
    assert not find(tensor, x + 0)
    assert find(tensor, x + 1e-9)
    assert not find(placeholder() + 0.0, x + 1e-60)


def test_a_variable_used_twice_needs_one_value(graph):
    a, variable = placeholder(), tf.Variable(1.0)
    assert find(tf.exp(a + 1) - tf.exp(a + 1), x - x)
    assert not find(tf.exp(a + 1) - tf.exp(a + 2), x - x)
    assert not find(tf.random.uniform([2]) - tf.random.uniform([2]), x - x)
    assert not find(a - placeholder(), x - x)
    first = variable.read_value()
    with tf.control_dependencies([first]), tf.control_dependencies([variable.assign(2.0)]):
        assert not find(first - variable.read_value(), x - x)
    reference = v1.Variable(1.0, use_resource=False)._ref()
    assert not find(tf.exp(reference) - tf.exp(reference), x - x)


def test_a_graph_tensor_in_a_pattern_stands_for_itself(graph):
    a, b = placeholder(), placeholder()
    sums = [tf.exp(a) + 1, tf.exp(a) + 1, tf.exp(b) + 1]
    assert matches(sums, mt(sums[0].op.inputs[0]) + x) == sums[:1]


def test_ops_without_outputs_and_second_outputs_are_found(graph):
    check = tf.raw_ops.Assert(condition=placeholder([], dtype=tf.bool), data=[1])
    assert matches(graph, mt.Assert(x, [rest(r)])) == [check]
    indices = tf.math.top_k(placeholder([3])).indices
    assert matches(-indices, mt.topkv2(x, 1)[1]) == [indices]
    assert not find(-indices, mt.topkv2(x, 1)[0])


def test_any_of_bind_const_and_approx(graph):
    a = placeholder()
    tensors = [tf.sin(a) * 3.14159, tf.cos(a) * [1.0, 2.0], tf.tan(a) * 2.0, tf.sin(a) * a]
    found = find(tensors, bind(y, any_of(mt.sin(x), mt.cos(x))) * const(v))
    assert [(m[y].op.type, m[v].size, m[x].obj) for m in found] == [("Sin", 1, a), ("Cos", 2, a)]
    assert isinstance(found[1][v], np.ndarray)
    assert matches(tensors, x * approx(np.pi, rtol=1e-5)) == tensors[:1]
    assert not find(tensors, x * approx(np.pi, rtol=1e-8))


def test_a_constant_is_seen_behind_the_identity_that_freezing_leaves(graph):
    product = placeholder() * tf.identity(tf.constant(2.0))
    assert matches(product, x * 2) == matches(product, x * const(v)) == [product]
    assert len(find(product, const(v))) == 1


def test_rest_takes_the_remainder_of_a_list(graph):
    a, b = placeholder([1]), placeholder([1])
    joined = tf.concat([tf.exp(a), a, b, tf.sin(b)], 0)
    (match,) = find(joined, mt.concatv2([mt.exp(x), rest(r), mt.sin(y)], 0))
    assert match[r] == (mt(a), mt(b))
    assert not find(joined, mt.concatv2([mt.exp(x), y], 0))
    with pytest.raises(TermError, match="belongs in a list"):
        find(joined, mt.exp(rest(r)))


def bracketed(terms, join, rng):
    terms = list(terms)
    while len(terms) > 1:
        at = rng.randrange(len(terms) - 1)
        terms[at : at + 2] = [join(terms[at], terms[at + 1])]
    return terms[0]


LEAVES = [mt.placeholder(tf.float32, name=f"p{i}") for i in range(40)]


@pytest.mark.parametrize("seed", range(5))
def test_two_terms_are_found_in_a_long_sum_of_any_bracketing(seed):
    rng = random.Random(seed)
    terms = [mt.sin(leaf) for leaf in LEAVES[:20]] + [mt.cos(leaf) for leaf in LEAVES[19:39]]
    rng.shuffle(terms)
    total = bracketed(terms, lambda a, b: rng.choice([a + b, mt.add(a, b), mt.addn([a, b])]), rng)
    (match,) = find(total, sum_of(mt.sin(x), mt.cos(x), rest(r)))
    assert (match.root, match[x], len(match[r])) == (total, LEAVES[19], 38)


def test_hopeless_sums_fail_without_trying_permutations():
    rng, twelve = random.Random(0), [var() for _ in range(12)]
    product = bracketed(LEAVES[:12], lambda a, b: a * b, rng)
    assert not find(product, sum_of(*twelve))
    assert not find(product, bracketed(twelve, lambda a, b: a + b, rng))
    assert len(find(product, product_of(*twelve))) == 1
    sines = bracketed(map(mt.sin, LEAVES[:12]), lambda a, b: a + b, rng)
    assert not find(sines, sum_of(*map(mt.sin, twelve[1:]), mt.sin(mt.exp(x))))


def test_forms_may_nest_only_so_deep():
    pattern = x
    for _ in range(101):
        pattern = mt.exp(any_of(pattern))
    with pytest.raises(TermError, match="100 deep"):
        find(LEAVES[0], pattern)


ARITY = {"AddV2": 2, "Mul": 2, "Maximum": 2, "Sub": 2, "Exp": 1, "Neg": 1}


def random_tree(rng, leaves, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(leaves)
    name = rng.choice(list(ARITY)[: rng.choice([2, 6])])
    return TFlowMetaOperator(name)(*(random_tree(rng, leaves, depth - 1) for _ in range(ARITY[name])))


def operand_orders(pattern):
    if not hasattr(pattern, "op") or not pattern.op.flat:
        return [pattern]
    choices = list(itertools.product(*map(operand_orders, pattern.op.flat)))
    choices += [c[::-1] for c in choices] if pattern.op.type in ("AddV2", "Mul", "Maximum") else []
    return [TFlowMetaOperator(pattern.op.type)(*operands) for operands in choices]


def generalized(rng, term, variables):
    """A pattern that has a good chance of matching `term`."""
    if not term.op.flat or rng.random() < 0.25:
        return rng.choice(variables) if term.op.type != "Const" else 2
    operands = [generalized(rng, operand, variables) for operand in term.op.flat]
    return TFlowMetaOperator(term.op.type)(*operands[:: rng.choice([1, -1])])


def test_the_compiled_matcher_gives_the_answers_of_unify_over_all_operand_orders():
    rng, variables, matched = random.Random(7), [var(name) for name in "abcd"], 0
    for _ in range(400):
        shared = random_tree(rng, LEAVES[:2], 1)
        term = random_tree(rng, [*LEAVES[:2], shared, mt(np.float32(2))], 3)
        pattern = generalized(rng, term, variables) if rng.random() < 0.8 else random_tree(rng, variables, 2)
        pattern = mt(pattern)
        found = (unify(order, term) for order in operand_orders(pattern))
        expected = {tuple(s.get(v, v) for v in variables) for s in found if s is not False}
        answers = solve(0, tuple(variables), matcho(pattern, term))
        assert set(answers) == expected, (pattern, term)
        matched += bool(expected)
    assert 100 < matched < 350
