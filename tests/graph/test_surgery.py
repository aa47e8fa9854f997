import numpy as np
import pytest
import tensorflow as tf

from metatf import MetaReificationError, TargetError, find, load, mt, rename, save, substitute, var
from tests.support import GRAPHS, imported, needs_graphs, placeholder, run, session, v1


def network():
    with tf.Graph().as_default() as graph:
        hidden = tf.nn.relu(
            placeholder([None, 4], "x") @ tf.constant(np.ones((4, 6), "f"), name="net/w1"), "net/h"
        )
        tf.matmul(hidden, tf.constant(np.ones((6, 2), "f"), name="net/w2"), name="y")
    return graph


ONES = {"x:0": np.ones((1, 4))}


def test_substituting_both_weights_gives_the_new_shapes():
    before = network().as_graph_def(add_shapes=True)
    after = substitute(before, {"net/w1": np.ones((4, 5), "f"), "net/w2:0": np.ones((5, 3), "f")})
    shapes = [imported(after).get_tensor_by_name(name).shape.as_list() for name in ("net/h:0", "y:0")]
    assert shapes == [[None, 5], [None, 3]]
    assert run("y:0", ONES, after).tolist() == [[20] * 3]
    assert before == network().as_graph_def(add_shapes=True)


def test_a_substitution_that_does_not_fit_names_the_node():
    with pytest.raises(MetaReificationError, match="does not fit MatMul 'y'.*Dimensions must be equal"):
        substitute(network().as_graph_def(), {"net/w1": np.ones((4, 5), "f")})
    with pytest.raises(MetaReificationError, match="needs float32"):
        substitute(network().as_graph_def(), {"net/w1": np.ones((4, 6), "int32")})
    with pytest.raises(TargetError, match="Did you mean 'net/w"):
        substitute(network(), {"net/w3": 1.0})


def test_keys_are_tensors_terms_or_names_and_swap_at_once(graph):
    a, b = placeholder([], "a"), placeholder([], "b")
    for mapping in {a.ref(): b, b.ref(): a}, {mt(a): mt(b), "b": a}:
        assert run(substitute(a - b, mapping), {a: 5.0, b: 3.0}) == -2
    assert run(substitute(a - b, {"a": 1}), {b: 3.0}) == -2


def test_a_replacement_may_use_what_it_replaces():
    graph_def = network().as_graph_def()
    (hidden,) = find(graph_def, mt.relu(var()))
    after = substitute(graph_def, {hidden.root: hidden.root * 2, "x": mt(graph_def)["x:0"] + 1})
    assert len({node.name for node in after.node}) == len(after.node)
    assert [node.name for node in after.node if node.op == "Placeholder"] == ["x"]
    assert run("y:0", ONES, after).tolist() == [[96, 96]]


def test_a_replaced_input_is_no_input_any_more():
    after = substitute(network().as_graph_def(), {"x": np.ones((1, 4), "f")})
    assert run("y:0", None, after).tolist() == [[24, 24]]
    wider = substitute(network(), {"x": mt.placeholder(tf.float32, shape=[7, 4], name="x")})
    assert wider.get_tensor_by_name("y:0").shape == [7, 2]


def test_a_function_gets_its_new_output_shape():
    f = tf.function(lambda t: t * tf.constant([1.0, 2.0], name="c")).get_concrete_function(tf.TensorSpec([]))
    g = substitute(f, {"c": [1.0, 2.0, 3.0]})
    assert g(tf.constant(2.0)).numpy().tolist() == [2, 4, 6]
    assert tf.function(g).get_concrete_function(tf.TensorSpec([])).outputs[0].shape == [3]


def test_nodes_and_scopes_are_renamed():
    for target in network(), network().as_graph_def():
        after = rename(target, {"x": "image", "y:0": "logits", "net/": "model/body/", "net/w2": "head"})
        names = {node.name for node in mt(after).as_graph_def().node}
        assert names == {"image", "logits", "model/body/w1", "model/body/h", "head", "matmul"}
        assert run("logits:0", {"image:0": np.ones((1, 4))}, after).tolist() == [[24, 24]]


@pytest.mark.parametrize(
    ("names", "message"),
    [({"net": "a"}, "write 'net/'"), ({"x": "y"}, "two nodes named 'y'"), ({"x": "a b"}, "not a valid")],
)
def test_a_bad_rename_names_its_cause(names, message):
    with pytest.raises(TargetError, match=message):
        rename(network(), names)


@needs_graphs
def test_renaming_in_a_real_saved_model_leaves_its_signature_and_weights_working(tmp_path):
    def serve(path):
        with tf.Graph().as_default() as graph, session(graph) as sess:
            (signature,) = v1.saved_model.load(sess, ["serve"], str(path)).signature_def.values()
            (given,), (wanted,) = signature.inputs.values(), signature.outputs.values()
            names = given.name, wanted.name, v1.trainable_variables()[0].name
            return names, sess.run(wanted.name, {given.name: [1.5]})

    source = GRAPHS / "tf2onnx/regression/saved_model"
    old_names, expected = serve(source)
    save(rename(load(source), dict(zip(old_names, ["in", "out", "slope"], strict=True))), tmp_path / "model")
    assert serve(tmp_path / "model") == (("in:0", "out:0", "slope:0"), expected)
    (signature,) = tf.saved_model.load(str(tmp_path / "model")).signatures.values()
    assert [t.numpy() for t in signature(tf.constant([1.5])).values()] == [expected]
