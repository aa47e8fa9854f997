"""Terms that differ print differently."""

import functools

import numpy as np
import tensorflow as tf

from metatf import mt, tf_dprint, var
from metatf.meta.terms.printer import InfixPrinter, Printer

x, y = var("x"), var("y")


def test_no_two_terms_print_alike():
    p, q = mt.placeholder(tf.float32), mt.placeholder(tf.float32)
    long = [functools.reduce(lambda term, _: mt.neg(term), range(2000), start) for start in (x, y)]
    terms = [
        *(mt.matmul(x, y, transpose_a=flag) for flag in (True, False)),
        *(mt.matmul(p, q, transpose_a=flag).base_operator for flag in (True, False)),
        *(mt.cast(x, dtype) for dtype in (tf.int32, tf.int64)),
        *(mt(value) for value in (np.float32(2), np.float64(2), np.int32(2), np.int64(2), "a b", "a  b")),
        *(mt.StringLength("a" * 300 + last) for last in "bc"),
        *(mt(np.array([1 + step])) for step in (1e-10, 2e-10)),
        *(mt(np.full(dims, value)) for dims in ([20], [4, 5], [5000]) for value in (1.0, 2.0)),
        *(mt.addn([x] * 9 + [last]) for last in (x, y)),
        *(mt.placeholder(tf.float32, shape=[size], name="a") for size in (2, 3)),
        *mt.split(0, x, 2),
        *long,
        p - p,
        p - q,
        mt.neg(x),
        mt.neg(x, T=tf.float64),
        mt.neg(x, attrs=y),
        mt.neg(x, device="/cpu:0"),
        mt.neg(x, control_inputs=[p]),
        mt.neg(p),
        mt.neg(p).op,
    ]
    texts = list(map(repr, terms))
    assert len(set(texts)) == len(terms)
    assert max(map(len, texts)) < 200


def test_a_tree_shows_the_attrs_that_are_not_at_their_defaults(capsys):
    tf_dprint(mt.matmul(x, y, transpose_a=True))
    assert capsys.readouterr().out.splitlines()[0].endswith("transpose_a=True")


def test_two_operands_of_one_name_print_differently():
    p, q = (mt.placeholder(tf.float32, shape=[2], name="a") for _ in "pq")
    assert [repr(p - p), repr(p - q)] == ["Sub('a:0', 'a:0')", "Sub('a:0', 'a:0'#2)"]
    assert Printer([p - p, q - p]).lines() == ["Sub(a, a)", "Sub(a#2, a)"]
    assert InfixPrinter([(p - q) * q]).lines() == ["(a - a#2) * a#2"]


def test_two_draws_and_two_close_constants_print_differently():
    first, second = (mt.RandomUniform([2], tf.float32) for _ in "12")
    assert len(set(InfixPrinter([first, second, first * 1.0, first * 1.0000001]).lines())) == 4


def test_infix_shows_the_grouping_and_the_transposes():
    a, b = (mt.placeholder(tf.complex64, shape=[None, 2, 2], name=name) for name in "ab")
    product = mt.BatchMatMulV2(a, b, adj_y=True)
    assert InfixPrinter([mt.exp(product) + product]).lines() == ["Exp(a @ b.H) + (a @ b.H)"]
    assert Printer([mt.exp(a)]).lines() == ["Exp(a<None, 2, 2>)"]
