"""`rename_type`."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from metatf import (
    RewriteWarning,
    TermError,
    Trace,
    find,
    load,
    mt,
    profile,
    rename_type,
    rewrite,
    save,
    tf_dprint,
    var,
)
from metatf.graph.targets.kinds import adapter_for
from metatf.printing.tree import shown_type
from tests.support import imported, op_counts, placeholder, run, session, v1

x, y = var("x"), var("y")
IMAGE = np.random.default_rng(0).normal(size=(1, 8, 8, 2)).astype("float32")
FILTER = np.random.default_rng(1).normal(size=(3, 3, 2, 2)).astype("float32")
_numbers = itertools.count()


@pytest.fixture
def name():
    """A name that no function of this process has."""
    return f"conv{next(_numbers)}_LOVE"


def shown(target):
    return {op.name: shown_type(op) for body in adapter_for(target).bodies() for op in body.ops}


def convolutions(image, weights=FILTER):
    for number, stride in enumerate([1, 1, 2]):
        image = tf.tanh(tf.nn.conv2d(image, weights, stride, "SAME", name=f"conv{number}"))
    return tf.identity(image, "out")


def test_a_label_changes_nothing_but_what_is_shown(graph, capsys):
    convolutions(placeholder(IMAGE.shape, "image"))
    labelled = rewrite(graph, rename_type("Conv2D", "conv2D_LOVE"))
    assert shown(labelled) == shown(graph) | dict.fromkeys(["conv0", "conv1", "conv2"], "conv2D_LOVE")
    assert op_counts(labelled) == op_counts(graph)
    assert len(find(labelled, mt.conv2d(x, y, attrs=var()))) == 3
    np.testing.assert_array_equal(*(run("out:0", {"image:0": IMAGE}, g) for g in (graph, labelled)))
    tf_dprint(labelled)
    printed = capsys.readouterr().out
    assert "Tensor(conv2D_LOVE)" in printed and "Conv2D" not in printed


@pytest.mark.parametrize("file", ["model.pb", "model.pbtxt"])
@pytest.mark.parametrize("as_function", [False, True])
def test_a_label_survives_a_file_and_shows_in_a_profile(graph, tmp_path, file, as_function):
    convolutions(placeholder(IMAGE.shape, "image"))
    rule = rename_type("Conv2D", "conv2D_LOVE", as_function=as_function)
    save(rewrite(graph.as_graph_def(), rule), tmp_path / file)
    loaded = load(tmp_path / file)
    np.testing.assert_allclose(*(run("out:0", {"image:0": IMAGE}, g) for g in (graph, loaded)), atol=1e-5)
    calls = {row.name: row.calls for row in profile(loaded, runs=2, optimize=False).by_type()}
    assert calls["conv2D_LOVE"] == 3 and "Conv2D" not in calls


def test_a_pattern_labels_the_op_that_it_ends_in(graph):
    a = placeholder([2], "a")
    tf.nn.relu(tf.sin(tf.nn.relu(a, "first"), "sin"), "second")
    labelled = rewrite(graph, rename_type(mt.relu(mt.sin(x)), "mine"))
    assert shown(labelled) == {"a": "Placeholder", "first": "Relu", "sin": "Sin", "second": "mine"}


@pytest.mark.parametrize("op_type", ["Split", "RandomUniform", "Placeholder", "Assert", "VarHandleOp"])
def test_any_op_can_be_labelled_and_stays_one_node(graph, op_type):
    a, draw = placeholder([4], "a"), tf.random.uniform([2], seed=1)
    with tf.control_dependencies([tf.raw_ops.Assert(condition=a[0] > 0, data=[a])]):
        left, right = tf.split(a, 2)
    tf.identity(left * draw + right * draw, "out")
    tf.raw_ops.VarIsInitializedOp(resource=tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[]))
    labelled = rewrite(graph, rename_type(op_type, "mine"))
    assert shown(labelled) == {k: "mine" if v == op_type else v for k, v in shown(graph).items()}
    assert "mine" in shown(labelled).values()
    np.testing.assert_array_equal(*(run("out:0", {"a:0": [1, 2, 3, 4]}, g) for g in (graph, labelled)))


def test_the_first_rule_holds_and_a_later_rewrite_labels_anew(graph):
    tf.nn.relu(tf.sin(tf.nn.relu(placeholder([2]), "first")), "second")
    rules = [rename_type(mt.relu(mt.sin(x)), "special"), rename_type("Relu", "plain")]
    once = rewrite(graph.as_graph_def(), rules)
    assert (shown(once)["first"], shown(once)["second"]) == ("plain", "special")
    assert rewrite(once, rules, trace=(trace := Trace())) == once and not trace.steps
    assert shown(rewrite(once, rename_type("Relu", "new")))["second"] == "new"


def test_as_function_gives_a_suffix_only_to_other_attrs(graph):
    convolutions(placeholder(IMAGE.shape, "image"))
    renamed = rewrite(graph, rename_type("Conv2D", "conv2D_LOVE", as_function=True))
    types = [renamed.get_operation_by_name(f"conv{number}").type for number in range(3)]
    assert types == ["conv2D_LOVE", "conv2D_LOVE", "conv2D_LOVE_1"]
    assert renamed.get_tensor_by_name("out:0").shape == (1, 4, 4, 2)


def test_as_function_leaves_its_own_functions_alone(graph):
    convolutions(placeholder(IMAGE.shape, "image"))
    rule = rename_type("Conv2D", "conv2D_LOVE", as_function=True)
    once = rewrite(graph.as_graph_def(), rule)
    assert len(once.library.function) == 2
    assert rewrite(once, rule) == once


@pytest.mark.parametrize("as_function", [False, True])
def test_a_label_survives_tensorflows_own_saving(name, tmp_path, as_function):
    f = tf.function(convolutions, input_signature=[tf.TensorSpec(IMAGE.shape)])
    module = tf.Module()
    module.f = rewrite(f, rename_type("Conv2D", name, as_function=as_function))
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.f(IMAGE), f(IMAGE), atol=1e-5)
    for target in load(tmp_path), loaded.f:
        calls = {row.name: row.calls for row in profile(target, runs=1, optimize=False).by_type()}
        assert calls[name] == 3 and "Conv2D" not in calls


def test_the_version_1_profiler_prints_the_new_type(graph, tmp_path):
    convolutions(placeholder(IMAGE.shape, "image"))
    renamed = rewrite(graph, rename_type("Conv2D", "conv2D_LOVE", as_function=True))
    metadata, options = v1.RunMetadata(), v1.profiler.ProfileOptionBuilder
    with v1.Session(graph=renamed) as sess:
        sess.run("out:0", {"image:0": IMAGE}, v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE), metadata)
    wanted = options(options.time_and_memory(0, 0)).with_file_output(str(tmp_path / "ops")).build()
    v1.profiler.profile(renamed, metadata, cmd="op", options=wanted)
    listed = [line.split()[0] for line in (tmp_path / "ops").read_text().splitlines() if "%" in line]
    assert "conv2D_LOVE" in listed and "Conv2D" not in listed


@pytest.mark.parametrize("stored", [False, True])
def test_as_function_keeps_a_graphs_values_and_gradients(graph, stored):
    pooled = tf.nn.max_pool(convolutions(placeholder(IMAGE.shape, "image")), 2, 1, "SAME")
    left, right = tf.split(tf.nn.lrn(pooled), 2, axis=3)
    tf.multiply(tf.floor(left) + left, right, "result")
    wrapped = ["Conv2D", "MaxPool", "LRN", "Split", "Tanh", "Floor"]
    rules = [rename_type(op_type, f"my_{op_type}", as_function=True) for op_type in wrapped]
    renamed = imported(rewrite(graph.as_graph_def(), rules)) if stored else rewrite(graph, rules)
    assert not {op.type for op in renamed.get_operations()}.intersection(wrapped)

    def values(g):
        image, result = map(g.get_tensor_by_name, ["image:0", "result:0"])
        with g.as_default():
            fetches = [result, *tf.gradients(result, image)]
        with session(g) as sess:
            return sess.run(fetches, {image: IMAGE})

    for new, old in zip(values(renamed), values(graph), strict=True):
        np.testing.assert_allclose(new, old, atol=1e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_as_function_keeps_a_functions_values_and_gradients(name, jit_compile):
    weights, image = tf.Variable(FILTER), tf.constant(IMAGE)
    inner = tf.function(lambda t: convolutions(t, weights))
    f = tf.function(lambda t: inner(t) * tf.nn.conv2d(t, weights, 2, "SAME"), jit_compile=jit_compile)
    renamed = rewrite(f, rename_type("Conv2D", name, as_function=True))

    def values(function):
        with tf.GradientTape() as tape:
            result = function(image)
        return result, tape.gradient(result, weights)

    counts = op_counts(renamed.get_concrete_function(image))
    assert (counts[name], counts[f"{name}_1"], counts["Conv2D"]) == (2, 2, 0)
    for new, old in zip(values(renamed), values(f), strict=True):
        np.testing.assert_allclose(new, old, rtol=1e-4, atol=1e-4)


def test_one_name_never_runs_another_definition(name):
    t = tf.constant(1.0)
    sine = rewrite(tf.function(tf.sin), rename_type("Sin", name, as_function=True))
    cosine = rewrite(tf.function(tf.cos), rename_type("Cos", name, as_function=True))
    assert (float(sine(t)), float(cosine(t))) == (float(tf.sin(t)), float(tf.cos(t)))
    with tf.Graph().as_default() as graph:
        tf.tan(tf.cos(tf.sin(placeholder([], "a"))), "out")
    first = rewrite(graph.as_graph_def(), rename_type("Tan", name, as_function=True))
    second = rewrite(first, [rename_type(op_type, name, as_function=True) for op_type in ("Sin", "Cos")])
    assert len(second.library.function) == 3
    assert run("out:0", {"a:0": 1}, second) == run("out:0", {"a:0": 1}, graph)


def test_a_saved_model_with_functions_for_types_loads_and_runs(name, tmp_path):
    module = tf.Module()
    module.f = tf.function(convolutions, input_signature=[tf.TensorSpec(IMAGE.shape)])
    tf.saved_model.save(module, str(tmp_path / "before"))
    renamed = rewrite(load(tmp_path / "before"), rename_type("Conv2D", name, as_function=True))
    assert op_counts(renamed)[name] == 2
    save(renamed, tmp_path / "after")
    loaded = tf.saved_model.load(str(tmp_path / "after"))
    np.testing.assert_allclose(loaded.f(IMAGE), module.f(IMAGE), atol=1e-5)


def test_an_op_that_a_function_would_change_only_gets_the_label(graph):
    tf.identity(tf.random.uniform([3], seed=1) - tf.random.uniform([3], seed=1), "out")
    with pytest.warns(RewriteWarning, match="cannot become a function: .*stateful"):
        renamed = rewrite(graph, rename_type("RandomUniform", "draw", as_function=True))
    assert op_counts(renamed) == op_counts(graph)
    assert list(shown(renamed).values()).count("draw") == 2


@pytest.mark.parametrize(
    ("arguments", "as_function", "message"),
    [
        (("Conv2DD", "mine"), False, "Did you mean 'Conv2D'"),
        (("Conv2D", ""), False, "line of text"),
        (("Conv2D", None), False, "line of text"),
        (("Conv2D", "my conv"), True, "letters, digits"),
        (("Conv2D", "Relu"), True, "has an op named 'Relu'"),
        (((mt.sin(x), mt.cos(x)), "mine"), False, "any_of"),
    ],
)
def test_bad_arguments_are_named(arguments, as_function, message):
    with pytest.raises(TermError, match=message):
        rename_type(*arguments, as_function=as_function)
