import pytest
import tensorflow as tf

from metatf import Rule, TargetError, load, mt, normalize_tf_graph, rewrite, save, var
from tests.support import op_counts, placeholder, run


def test_a_small_graph_is_normalized_and_the_original_untouched(graph):
    a = placeholder([], "a")
    out = tf.exp(a) * (tf.constant(2.0) + 1.0) + tf.exp(a)
    before = graph.as_graph_def()
    after = normalize_tf_graph(out)
    assert (op_counts(after)["Exp"], op_counts(after)["Const"]) == (1, 1)
    assert after.graph is not graph
    assert (graph.as_graph_def(), graph.get_all_collection_keys()) == (before, [])
    assert run(after, {"a:0": 0.0}) == 4
    assert op_counts(normalize_tf_graph(out, optimizers=["constfold"]))["Exp"] == 2


def test_in_its_own_graph_it_shares_inputs_and_random_draws(graph):
    a, draw = placeholder([]), tf.random.uniform([])
    out = draw * a * (tf.constant(2.0) + 1.0)
    after = normalize_tf_graph(out, new_graph=False)
    assert after.graph is graph
    assert "AddV2" not in op_counts(after)
    old, new = run([out, after], {a: 1.0})
    assert new == pytest.approx(old)


@pytest.mark.parametrize(
    "edit", [normalize_tf_graph, lambda g: rewrite(g, Rule(mt.identity(var("x")), var("x")))]
)
def test_a_named_result_can_still_be_fetched_from_the_file(graph, edit, tmp_path):
    tf.identity(tf.identity(placeholder([], "a") * 2), "result")
    save(edit(graph.as_graph_def()), tmp_path / "g.pb")
    after = load(tmp_path / "g.pb")
    assert op_counts(after)["Identity"] == 1
    assert run("result:0", {"a:0": 4.0}, after) == 8


def test_an_unknown_optimizer_is_an_error():
    with pytest.raises(TargetError, match="Did you mean 'constfold'"):
        normalize_tf_graph(mt(1.0), optimizers=["constfolding"])
