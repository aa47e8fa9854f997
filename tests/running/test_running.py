"""`runner_for` runs every kind of target, and changes nothing by it."""

import numpy as np
import pytest
import tensorflow as tf

from metatf import TargetError, load, mt, rename, save, var
from metatf.errors import RunError
from metatf.running import runner_for
from tests.support import GRAPHS, needs_graphs, placeholder, real_graphs, v1

X = np.array([1.0, 2.0], np.float32)


def outputs(target, *args, **options):
    with runner_for(target, args, **options) as runner:
        return {name: value.tolist() for name, value in runner().items()}


def doubling_graph():
    with tf.Graph().as_default() as graph:
        tf.multiply(placeholder([None], "x"), tf.constant(2.0), name="y")
    return graph


class Scale(tf.Module):
    def __init__(self):
        self.w = tf.Variable(3.0, name="w")

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def times(self, x):
        return {"y": self.w * x}

    @tf.function(input_signature=[tf.TensorSpec([])])
    def grow(self, by):
        return {"w": self.w.assign_add(by)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("model"), Scale()
    tf.saved_model.save(module, str(folder), {"grow": module.grow, "times": module.times})
    return folder


@pytest.mark.parametrize("kind", [lambda g: g, tf.Graph.as_graph_def, mt])
def test_a_whole_graph_runs_its_outputs(kind):
    assert outputs(kind(doubling_graph()), {"x": X}) == {"y:0": [2, 4]}


def test_a_nest_of_tensors_and_terms_is_named_by_place():
    graph = doubling_graph()
    x, y = graph.get_tensor_by_name("x:0"), graph.get_tensor_by_name("y:0")
    assert outputs({"a": [y, mt(y) + 1]}, {x: X}) == {"output['a'][0]": [2, 4], "output['a'][1]": [3, 5]}
    assert len(graph.get_operations()) == 3


@pytest.mark.parametrize("key", [lambda t: "x", lambda t: "x:0", lambda t: t, mt])
def test_a_feed_is_keyed_by_name_tensor_or_term(key):
    graph = doubling_graph()
    assert outputs(graph, {key(graph.get_tensor_by_name("x:0")): [1, 2]}) == {"y:0": [2, 4]}


def test_feeding_an_inner_tensor_spares_its_inputs(graph):
    z = tf.exp(placeholder([2], "x"), "y") + 1
    with runner_for(z, [{"y": X}]) as runner:
        assert list(runner.inputs) == ["y"]
        assert runner()["output"].tolist() == [2, 3]


def test_functions_and_models_take_their_arguments():
    function = tf.function(lambda x, scale: (x * scale, None))
    assert outputs(function, X, 2.0) == {"output[0]": [2, 4]}
    assert outputs(function.get_concrete_function(X, 3.0), X, 3.0) == {"output[0]": [3, 6]}
    model = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(1, kernel_initializer="ones")])
    assert outputs(model, X[None]) == {"output": [[3]]}
    assert np.shape(outputs(model)["output"]) == (2, 1)


def test_ragged_arguments_and_results_go_by_their_parts():
    assert outputs(tf.function(lambda r: r + 1), tf.ragged.constant([[1], [2, 3]])) == {
        "output[0]": [2, 3, 4],
        "output[1]": [0, 1, 3],
    }


def test_generated_inputs_are_seeded_and_fit_the_graph(graph):
    x, rate = placeholder(None, "x"), placeholder(None, "rate")
    y = tf.ensure_shape(rate, []) * tf.matmul(x, tf.ones([7, 3]))
    with runner_for(y) as first, runner_for(y) as second:
        assert {name: value.shape for name, value in first.feeds.items()} == {"x": (2, 7), "rate": ()}
        np.testing.assert_array_equal(first.feeds["x"], second.feeds["x"])


def test_only_an_unoptimized_run_computes_what_is_written():
    def risky(x):
        return tf.math.log((1 - x) + 1e-9)

    ones = np.ones(2, np.float32)
    function = tf.function(risky)
    assert outputs(function, ones)["output"] == [-np.inf] * 2
    assert outputs(function, ones, optimize=False)["output"] == pytest.approx([-20.723267] * 2)
    assert function(ones).numpy().tolist() == [-np.inf] * 2
    with tf.Graph().as_default():
        y = risky(placeholder([2], "x"))
    assert outputs(y, {"x": ones})["output"] == [-np.inf] * 2
    assert outputs(y, {"x": ones}, optimize=False)["output"] == pytest.approx([-20.723267] * 2)


def test_variables_are_put_back_after_a_call_and_after_steps():
    module = Scale()
    with runner_for(module.grow, [1.0]) as runner:
        assert [runner()["output['w']"] for _ in range(2)] == [4, 4]
        assert runner.run().updates == {"w": 4}
        runner.step()
        runner.step()
        assert module.w.numpy() == 5
    assert module.w.numpy() == 3


def test_variables_are_put_back_when_the_function_fails():
    count = tf.Variable(0)

    @tf.function
    def failing(x):
        tf.debugging.Assert(count.assign_add(1) < 0, ["too late"])
        return x

    with pytest.raises(RunError, match="too late"):
        outputs(failing, X)
    assert count.numpy() == 0


def test_a_term_reads_an_eager_variable():
    assert outputs(mt(tf.Variable(X)) * 2) == {"output": [2, 4]}


def test_variables_of_a_graph_start_from_their_initializers(graph):
    first = v1.Variable(2.0, name="z", use_resource=False)
    second = v1.Variable(first * 3, name="a")
    assert outputs(second + first) == {"output": 8}


def test_a_table_is_filled_before_it_is_read(graph):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7]), -1)
    assert outputs(table.lookup(placeholder([2], "key", tf.string)), {"key": [b"a", b"b"]}) == {
        "output": [7, -1]
    }


def test_a_saved_model_runs_each_signature_from_its_saved_values(saved):
    with runner_for(load(saved)) as runner:
        run = runner.run({"by": 1.0, "x": X})
        values = run.outputs
        assert {name: value.tolist() for name, value in values.items()} == {"grow/w": 4, "times/y": [3, 6]}
        assert run.updates == {"grow/w": 4}
        assert not list(runner.notes)


def test_feeds_choose_the_signature(saved):
    with runner_for(load(saved), [{"x": X}]) as runner:
        assert list(runner()) == ["times/y"]
        assert "grow" in next(iter(runner.notes))


def test_renamed_and_partitioned_variables_are_restored(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        parts = v1.get_variable("w", [4], partitioner=v1.fixed_size_partitioner(2))
        x = placeholder([], "x")
        session.run([part.assign(X + 2 * index) for index, part in enumerate(parts)])
        v1.saved_model.simple_save(session, str(tmp_path / "old"), {"x": x}, {"y": x * parts})
    save(rename(load(tmp_path / "old"), {"w/part_1": "other"}), tmp_path / "new")
    assert outputs(load(tmp_path / "new"), {"x": 1.0}) == {"y": [1, 2, 3, 4]}


def test_a_damaged_checkpoint_is_an_error(tmp_path):
    module = Scale()
    tf.saved_model.save(module, str(tmp_path), module.times)
    (tmp_path / "variables" / "variables.index").write_bytes(b"damaged")
    with pytest.raises(TargetError, match="Cannot read the variables"):
        outputs(load(tmp_path))


def test_nothing_is_written_just_because_nothing_consumes_it(graph, tmp_path):
    weight = v1.Variable(2.0, name="w")
    tf.multiply(placeholder([], "x"), weight, name="y")
    v1.train.Saver(filename=str(tmp_path / "checkpoint"))
    with tf.control_dependencies([tf.io.write_file(str(tmp_path / "direct"), "text")]):
        tf.identity(1.0, "after_writing")

    @tf.function
    def hidden():
        tf.io.write_file(str(tmp_path / "hidden"), "text")
        return tf.constant(1.0)

    tf.identity(hidden(), "after_call")
    with runner_for(graph, [{"x": 2.0}]) as runner:
        runner.step()
        assert runner()["y:0"] == 4
        assert "save/" in " ".join(runner.notes)
        assert runner.run().effects[f"WriteFile '{tmp_path / 'hidden'}': contents"] == b"text"
    assert not list(tmp_path.iterdir())


def test_a_made_up_path_is_not_written_to(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function = tf.function(lambda path: (tf.io.write_file(path, "text"), None)[1], autograph=False)
    assert outputs(function.get_concrete_function(tf.TensorSpec([], tf.string))) == {}
    assert not list(tmp_path.iterdir())


def test_two_random_ops_draw_apart_and_alike_in_each_call():
    draws = [mt.random_uniform([4], dtype=tf.float32) for _ in range(2)]
    with runner_for(draws) as runner:
        first, second = runner().values()
        assert not np.array_equal(first, second)
        np.testing.assert_array_equal(runner()["output[0]"], first)


def test_functions_and_graphs_give_the_same_gradients(saved):
    module = Scale()
    for target, args in (module.times, [X]), (load(saved), [{"x": X}]):
        with runner_for(target, args) as runner:
            found = {source: value for (_, source), value in runner.gradients().items()}
        weights = found["x"] / 3
        assert weights[0] != weights[1]
        assert found["w"] == pytest.approx(weights @ X)


def test_a_custom_gradient_of_a_tensor_holds(graph):
    @tf.custom_gradient
    def odd(x):
        scale = x * 10
        return x + 1, lambda upstream: upstream * scale

    x = placeholder([2], "x")
    with runner_for([odd(x), x + 1], [{"x": X}]) as runner:
        custom, plain = runner.gradients().values()
    np.testing.assert_allclose(custom, plain * X * 10)


def test_an_unknown_op_is_named():
    graph_def = doubling_graph().as_graph_def()
    graph_def.node.add(name="z", op="NotRegistered", input=["y"])
    with pytest.raises(TargetError, match=r"no op 'NotRegistered'.*load_op_library"):
        runner_for(graph_def)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([X], "one dict of feeds"),
        ([{"z": X}], "no input 'z'.*x"),
        ([{"x": [X]}], r"'x' has the shape \(None,\), not \(1, 2\)"),
        ([{"x": ["a"]}], "'x' takes float32"),
    ],
)
def test_a_bad_feed_is_explained(args, message):
    with pytest.raises(TargetError, match=message):
        runner_for(doubling_graph(), args)


def test_a_fraction_is_not_fed_as_an_integer():
    with pytest.raises(TargetError, match="values would change"):
        runner_for(-mt.placeholder(tf.int32, name="n"), [{"n": 0.5}])


def test_what_cannot_run_says_why():
    with pytest.raises(TargetError, match="logic variables"):
        runner_for(var("x") + 1)
    with pytest.raises(TargetError, match="Pass its arguments"):
        runner_for(tf.function(lambda x: x))


@needs_graphs
@pytest.mark.parametrize("name", ["half_plus_two_cpu", "half_plus_two_tf2_cpu"])
def test_real_saved_models_are_restored_and_parse_generated_examples(name):
    model = load(GRAPHS / "serving" / name)
    assert outputs(model, {"x": [[4.0]] if "tf2" not in name else [4.0]})["serving_default/y"] in ([[4]], [4])
    assert 2 < np.min(outputs(model)["regress_x_to_y/outputs"]) < 2.5


@pytest.mark.parametrize(
    "row", real_graphs(lambda row: row["kind"] == "savedmodel" and "DO_NOT_RUN" not in str(row))
)
def test_each_real_saved_model_runs_on_generated_inputs(row):
    assert outputs(load(GRAPHS / row["path"]))


def test_one_of_several_inputs_of_unknown_rank_may_be_a_vector():
    def dense(x, weights, bias):
        return tf.nn.bias_add(tf.raw_ops.MatMul(a=x, b=weights), tf.ensure_shape(bias, [None]))

    function = tf.function(dense).get_concrete_function(*[tf.TensorSpec(None)] * 3)
    with runner_for(function) as runner:
        assert [value.ndim for value in runner.feeds.values()] == [2, 2, 1]


@pytest.mark.parametrize(
    ("function", "shape", "timed"),
    [
        (tf.exp, [None, 5], (32, 5)),
        (tf.exp, [None, None], (4, 128)),
        (lambda t: t + tf.ones([40])[: tf.shape(t)[1]], [None, None], (4, 32)),
        (lambda t: t @ t, [None, None], (128, 128)),
        (lambda t: tf.nn.max_pool2d(t, 2, 2, "VALID"), [None, None, None, 3], (4, 224, 224, 3)),
    ],
)
def test_open_sizes_are_timed_as_large_as_in_use_if_the_model_accepts_that(function, shape, timed):
    concrete = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape))
    with runner_for(concrete, realistic=True) as runner:
        assert list(runner.shapes.values()) == [timed]
