"""A function that is traced anew, to edit it, keeps the keys that its export has."""

import pytest
import tensorflow as tf

from metatf import Rule, inline, load, mt, rewrite, save, set_shapes, var

ONE = tf.ones([2])
x = var("x")


def keys_of(function, path):
    save(function, path)
    return sorted(load(path).signatures["serving_default"].inputs)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda A, v: tf.exp(A) + v, (ONE, ONE)),
        (lambda Pair, scale, v: tf.exp(Pair[0]) * scale + Pair[1] + v, ([ONE, ONE], 2.0, ONE)),
        (lambda Batch: tf.exp(Batch["Left"]) + Batch["right"], ({"Left": ONE, "right": ONE},)),
    ],
)
@pytest.mark.parametrize("edit", [lambda f: rewrite(f, Rule(mt.exp(x), mt.expm1(x) + 1)), inline])
def test_an_edit_keeps_the_keys(function, arguments, edit, tmp_path):
    traced = tf.function(function, autograph=False)
    traced(*arguments)
    assert keys_of(edit(traced), tmp_path / "new") == keys_of(traced, tmp_path / "old")


def test_new_shapes_keep_the_keys(tmp_path):
    traced = tf.function(lambda A, v: A + v, autograph=False)
    traced(ONE, ONE)
    assert keys_of(set_shapes(traced, {"A": [None], "v": [None]}), tmp_path) == ["A", "v"]


def test_a_variable_stays_an_argument_under_new_shapes():
    traced = tf.function(lambda weight, v: weight * v, autograph=False)
    traced(tf.Variable(2.0), ONE)
    new = set_shapes(traced, {"v": [None]})
    assert new(tf.Variable(5.0), tf.ones([3])).numpy().tolist() == [5, 5, 5]
