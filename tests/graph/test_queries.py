import numpy as np
import pytest
import tensorflow as tf

from metatf import Rule, TargetError, TFlowMetaTensor, find_variables, get_collection, load, mt, rewrite, var
from tests.support import GRAPHS, imported, needs_graphs, placeholder, session, v1


def names(items):
    return [item.name for item in items]


def same(found, expected):
    return list(map(id, found)) == list(map(id, expected))


@pytest.fixture(params=["version 1 cond", "version 2 cond"])
def control_flow(request):
    if request.param == "version 1 cond":
        v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def test_a_loss_has_its_ref_resource_and_branch_variables_but_no_table(graph, control_flow):
    ref = v1.Variable(2.0, name="ref", use_resource=False)
    resource = v1.Variable(3.0, name="resource", use_resource=True)
    branch = v1.Variable(5.0, name="branch", use_resource=True)
    v1.Variable(7.0, name="unused")
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1.0]), 0.0)
    chosen = tf.cond(resource > 0, lambda: branch * 2.0, lambda: tf.constant(0.0))
    loss = chosen + ref * resource + table.lookup(tf.constant("a"))

    found = find_variables(loss)

    assert same(found, [ref, resource, branch])
    gradients = tf.gradients(loss, found)
    step = v1.train.GradientDescentOptimizer(1.0).minimize(loss, var_list=found)
    with session(graph) as sess:
        sess.run([v1.global_variables_initializer(), v1.tables_initializer()])
        assert sess.run(gradients) == [3.0, 2.0, 2.0]
        sess.run(step)
        assert sess.run(branch) == 3.0


def test_control_edges_operations_and_loops_are_followed(graph, control_flow):
    counter = v1.Variable(0, name="counter", trainable=False)
    weight = v1.Variable(2.0, name="weight")
    with tf.control_dependencies([counter.assign_add(1)]):
        start = tf.identity(placeholder([]))
    (result,) = tf.nest.flatten(tf.while_loop(lambda x: x < 9.0, lambda x: [x * weight], [start]))

    assert same(find_variables(result.op), [counter, weight])
    assert same(find_variables(result, trainable=True), [weight])
    assert same(find_variables(result, trainable=False), [counter])
    assert find_variables(placeholder()) == []


def test_a_variable_in_no_collection_is_found(graph):
    hidden = v1.Variable(1.0, collections=[])
    assert same(find_variables(hidden.assign_add(1.0) * 2.0), [hidden])


def test_a_function_has_the_variables_of_its_nested_calls_and_branches():
    inner, branch, written, unused = (tf.Variable(1.0) for _ in range(4))
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1.0]), 0.0)

    @tf.function(input_signature=[tf.TensorSpec([])], autograph=False)
    def f(x):
        y = tf.function(lambda: x * inner, autograph=False)() + table.lookup(tf.constant("a"))
        y = tf.cond(x > 0, lambda: y * branch, lambda: y)
        written.assign(y, read_value=False)
        return y

    for target in f, f.get_concrete_function(), mt(f.get_concrete_function()):
        assert same(find_variables(target), [inner, branch, written])
    assert same(find_variables(unused), [unused])


def test_a_tensor_being_traced_is_followed_out_of_its_branch():
    outer, inner, other = tf.Variable(1.0), tf.Variable(2.0), tf.Variable(3.0)
    found = []

    @tf.function(autograph=False)
    def f(x):
        scaled, shifted = x * outer, x + other

        def branch():
            result = scaled * inner
            found.extend(find_variables(result))
            return result + shifted

        return tf.cond(x > 0, branch, lambda: x)

    f(tf.constant(1.0))
    assert {id(variable) for variable in found} == {id(outer), id(inner)}


def test_a_rewrite_that_drops_a_use_drops_the_variable():
    kept, dropped, x, y = tf.Variable(1.0), tf.Variable(2.0), var(), var()
    term = mt.maximum(mt(kept), mt(dropped) * 0.0)
    assert same(find_variables(term), [kept, dropped])
    assert same(find_variables(rewrite(term, Rule(mt.maximum(x, y * 0.0), mt.relu(x)))), [kept])


def test_the_variables_of_a_keras_model_train_it():
    layers = tf.keras.layers
    model = tf.keras.Sequential([tf.keras.Input([2]), layers.Dense(2), layers.BatchNormalization()])
    found = find_variables(model, trainable=True)
    assert {id(v) for v in found} == {id(v.value) for v in model.trainable_weights}
    assert len(find_variables(model, trainable=False)) == 2

    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(tf.ones([1, 2])))
    tf.keras.optimizers.SGD(1.0).apply_gradients(zip(tape.gradient(loss, found), found, strict=True))
    np.testing.assert_allclose(model.layers[1].beta.numpy(), [-1, -1])


def test_a_mirrored_variable_is_found_once_and_whole():
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        mirrored = tf.Variable(1.0)
    f = tf.function(lambda: mirrored * 2.0, autograph=False)
    assert same(find_variables(f.get_concrete_function()), [mirrored])


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    """Its variables all have one name, so that only their use tells them apart."""
    module = tf.Module()
    module.weight, module.count = tf.Variable([1.0, 2.0]), tf.Variable(0.0, trainable=False)
    module.spare = tf.Variable([1, 2, 3], trainable=False)
    module.f = tf.function(lambda x: x * module.weight + module.count, [tf.TensorSpec([2])], autograph=False)
    folder = str(tmp_path_factory.mktemp("model"))
    tf.saved_model.save(module, folder, signatures=module.f)
    return folder


def test_a_restored_function_has_the_restored_variables(saved_model):
    restored = tf.saved_model.load(saved_model)
    for target in restored.f, restored.signatures["serving_default"]:
        assert same(find_variables(target), [restored.weight, restored.count])


def test_a_loaded_saved_model_gives_terms_and_knows_which_train(saved_model):
    program = load(saved_model)

    def shapes(found):
        assert all(isinstance(term, TFlowMetaTensor) for term in found)
        return sorted(term.op.node_def.attr["shape"].as_list() for term in found)

    assert shapes(find_variables(program, trainable=True)) == [[2]]
    assert shapes(find_variables(program, trainable=False)) == [[], [3]]
    (output,) = program.signatures["serving_default"].outputs.values()
    assert shapes(find_variables(program[output.name])) == [[], [2]]


def test_a_bare_graph_def_cannot_say_what_trains(graph):
    tf.identity(v1.Variable(1.0, name="w", use_resource=False) * 2.0, name="out")
    graph_def = graph.as_graph_def()
    assert names(find_variables(graph_def)) == ["w:0"]
    with pytest.raises(TargetError, match="whether 'w:0' is trainable"):
        find_variables(graph_def, trainable=True)
    again = imported(graph_def)
    assert same(find_variables(again.get_tensor_by_name("out:0")), [again.get_tensor_by_name("w:0")])


@needs_graphs
def test_a_real_meta_graph_agrees_with_tensorflow():
    program = load(GRAPHS / "tensorflow-net/word_cnn.meta")
    expected = names(program.new_graph().get_collection("trainable_variables"))
    assert sorted(names(find_variables(program, trainable=True))) == sorted(expected)
    assert names(get_collection(program, "trainable_variables")) == expected


@needs_graphs
@pytest.mark.parametrize("path", ["serving/half_plus_two_cpu", "serving/half_plus_two_tf2_cpu"])
def test_the_variable_that_holds_an_assets_path_is_not_trainable(path):
    (found,) = find_variables(load(GRAPHS / path), trainable=False)
    assert found.op.node_def.attr["dtype"] == tf.string


def test_a_deep_and_shared_graph_is_walked_once():
    weight = tf.Variable(1.0)
    term = mt(weight)
    for _ in range(3000):
        term = term + term
    assert same(find_variables(term), [weight])


@pytest.mark.parametrize("stored", [False, True])
def test_an_exact_scope_leaves_out_longer_and_nested_names(graph, stored):
    for name in "net/w", "net_old/w", "outer/net/w":
        v1.get_variable(name, [])
    v1.add_to_collection("notes", "text")
    target = v1.train.export_meta_graph() if stored else graph

    def found(*args, **kwargs):
        return names(get_collection(target, "variables", *args, **kwargs))

    assert found("net", exact=True) == found("net/", exact=True) == found("net/w", exact=True) == ["net/w:0"]
    assert found("n.t", exact=True) == []
    for scope in None, "net", ".*net/":
        assert found(scope) == names(v1.get_collection("variables", scope))
    assert get_collection(target, "absent") == get_collection(target, "notes", "t") == []
    assert len(get_collection(target, "notes")) == 1


def test_a_collection_is_a_copy_and_a_tensor_stands_for_its_graph(graph):
    weight = v1.Variable(1.0)
    get_collection(graph, "variables").clear()
    assert same(get_collection(weight * 2.0, "variables"), [weight])


def test_a_bad_scope_or_a_term_gets_a_clear_error(graph):
    with pytest.raises(TargetError, match="exact=True"):
        get_collection(graph, "variables", "net(")
    with pytest.raises(TargetError, match="no collections"):
        get_collection(mt.exp(1.0), "variables")
