"""`optimize` on each kind of target, and around state, control flow and custom gradients."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from metatf import Trace, load, mt, optimize, save, summary
from metatf.running import runner_for, session_builders
from tests.loaders import in_a_session, in_python
from tests.support import op_counts, placeholder, run, v1

N = 24
RNG = np.random.default_rng(0)
A, B = (RNG.normal(size=(N, N)).astype(np.float32) / 5 for _ in "ab")
X = RNG.normal(size=(N, 1)).astype(np.float32)
WANTED = A @ B @ X
WHOLE_PRODUCT = 2 * N**3


def by_flops(target, **options):
    """The optimized target, which no longer multiplies two matrices."""
    trace = Trace()
    result = optimize(target, cost="flops", budget=20, trace=trace, **options)
    assert trace.counts["regroup"], trace.refused
    return result


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


def chain(a, b, x):
    return a @ b @ x


def chain_in(graph):
    a, b, x = (placeholder(value.shape, name) for name, value in zip("abx", (A, B, X), strict=True))
    return tf.identity(chain(a, b, x), "y"), {"a:0": A, "b:0": B, "x:0": X}


@pytest.mark.parametrize("kind", ["python", "function", "concrete"])
def test_a_function(kind):
    function = tf.function(chain)
    concrete = function.get_concrete_function(A, B, X)
    target = {"python": chain, "function": function, "concrete": concrete}[kind]
    fast = by_flops(target, inputs=tuple(map(tf.constant, (A, B, X))))
    assert isinstance(fast, type(concrete if kind == "concrete" else function))
    assert summary(fast).flops < WHOLE_PRODUCT < summary(concrete).flops
    assert_close(fast(*map(tf.constant, (A, B, X))), WANTED)


def test_a_function_still_takes_other_shapes():
    fast = by_flops(chain, inputs=(A, B, X))
    assert_close(fast(A[:3], B, B), A[:3] @ B @ B)


@pytest.mark.parametrize("kind", ["tensor", "term", "nest"])
def test_tensors_and_terms(graph, kind):
    y, feeds = chain_in(graph)
    fast = by_flops({"tensor": y, "term": mt(y), "nest": {"y": [y]}}[kind])
    assert summary(fast).flops < WHOLE_PRODUCT
    tensor = fast if kind == "tensor" else fast.reify() if kind == "term" else fast["y"][0]
    assert_close(run(tensor, feeds), WANTED)


@pytest.mark.parametrize("kind", ["graph", "graph_def", "meta_graph_def"])
def test_a_graph(graph, kind):
    _, feeds = chain_in(graph)
    target = {
        "graph": graph,
        "graph_def": graph.as_graph_def(),
        "meta_graph_def": v1.train.export_meta_graph(),
    }
    fast = by_flops(target[kind], inputs=feeds)
    assert type(fast) is type(target[kind])
    assert summary(fast).flops < WHOLE_PRODUCT
    assert_close(run("y:0", feeds, getattr(fast, "graph_def", fast)), WANTED)


def test_a_keras_model():
    layers = [keras.layers.Dense(N), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input([N, N]), *layers])
    batch = tf.constant(np.stack([A, B]))
    fast = optimize(model, cost="flops", inputs=(batch,))
    assert summary(fast).flops < WHOLE_PRODUCT
    model.set_weights([B, X[:, 0]])
    assert_close(fast(batch), model(batch))


def test_a_saved_model_keeps_its_variables_and_both_loaders(tmp_path):
    module = tf.Module()
    module.a, module.b = tf.Variable(A), tf.Variable(B)
    module.serve = tf.function(
        lambda x: {"y": chain(module.a, module.b, x)}, input_signature=[tf.TensorSpec([N, None], name="x")]
    )
    tf.saved_model.save(module, str(tmp_path / "old"), signatures=module.serve)
    fast = by_flops(load(tmp_path / "old"), inputs={"x": X})
    assert summary(fast).flops < WHOLE_PRODUCT
    save(fast, tmp_path / "new")
    for loader in in_python, in_a_session:
        assert_close(loader(tmp_path / "new", x=X)["y"], WANTED)
    loaded = tf.saved_model.load(str(tmp_path / "new"))
    loaded.a.assign(B)
    assert_close(loaded.serve(X)["y"], B @ B @ X)


def test_a_large_frozen_graph_is_checked_with_its_weights_in_variables(graph, monkeypatch):
    monkeypatch.setattr(session_builders, "_LARGE_MODEL_BYTES", 1)
    monkeypatch.setattr(session_builders, "_LARGE_CONSTANT_BYTES", A.nbytes)
    tf.identity(chain(tf.constant(A), placeholder(B.shape, "b"), placeholder(X.shape, "x")), "y")
    feeds = {"b:0": B, "x:0": X}
    fast = by_flops(graph.as_graph_def(), inputs=feeds)
    with runner_for(fast, [feeds], lean=True) as runner:
        assert_close(*runner().values(), WANTED)
        assert "VarHandleOp" in {op.type for op in runner.program.get_operations()}


def test_the_example_decides_an_open_size():
    def layer(x, w, a, b):
        return x @ (w + a @ b)

    weights = [A, A[:, :2], B[:2]]
    specs = [tf.TensorSpec([None, N]), *map(tf.TensorSpec, map(np.shape, weights))]
    concrete = tf.function(layer).get_concrete_function(*specs)
    for rows, products in (2, 3), (5000, 2):
        args = tuple(map(tf.constant, [np.ones((rows, N), np.float32), *weights]))
        fast = optimize(concrete, cost="flops", inputs=args)
        assert op_counts(fast)["MatMul"] == products
        assert_close(fast(*args), layer(*args))


def test_calls_branches_and_loops_are_searched():
    inner = tf.function(chain)

    def program(a, b, x):
        y = tf.cond(x[0, 0] > 0, lambda: inner(a, b, x), lambda: chain(b, a, x))
        return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, chain(a, a, y)), (0, y))[1]

    fast = by_flops(program, inputs=(A, B, X))
    assert summary(fast).flops < WHOLE_PRODUCT
    for x in X, -X:
        assert_close(fast(A, B, x), program(*map(tf.constant, (A, B, x))))


def test_reads_and_writes_keep_their_order_and_the_search_leaves_no_mark():
    state = tf.Variable(A)

    def step(b, x):
        before = state @ b @ x
        state.assign_add(b)
        return before - state @ b @ x

    fast = by_flops(step, inputs=(B, X))
    assert summary(fast).flops < WHOLE_PRODUCT
    np.testing.assert_array_equal(state.numpy(), A)
    assert_close(fast(B, X), -B @ B @ X)
    assert_close(state.numpy(), A + B)


def test_two_draws_stay_two():
    def noisy(a, b):
        return a @ b @ (tf.random.normal([N, 1]) - tf.random.normal([N, 1]))

    fast = by_flops(noisy, inputs=(A, B))
    assert op_counts(fast)["RandomStandardNormal"] == 2
    assert np.abs(fast(A, B)).max() > 0.01


def test_an_assertion_still_fires():
    def checked(a, b, x):
        tf.debugging.assert_less(tf.reduce_max(x), 100.0)
        return chain(a, b, x)

    fast = by_flops(checked, inputs=(A, B, X))
    with pytest.raises(tf.errors.InvalidArgumentError):
        fast(A, B, X + 1000)


def test_a_custom_gradient_stays():
    @tf.custom_gradient
    def reversed_gradient(x):
        return x * 1.0, lambda upstream: -upstream

    fast = by_flops(lambda a, b, x: chain(a, b, reversed_gradient(x)), inputs=(A, B, X))
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = fast(A, B, x)
    assert_close(y, WANTED)
    assert_close(tape.gradient(y, x), -(A @ B).sum(0)[:, None])


def test_a_stopped_gradient_stays():
    fast = by_flops(lambda a, b, x: chain(a, b, x + tf.stop_gradient(x)), inputs=(A, B, X))
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = fast(A, B, x)
    assert_close(tape.gradient(y, x), (A @ B).sum(0)[:, None])


def test_a_version_1_loop_and_conditional(graph):
    v1.disable_control_flow_v2()
    try:
        y, feeds = chain_in(graph)
        y = tf.cond(y[0, 0] > 0, lambda: 2 * y + y, lambda: y - 3 * y)
        tf.identity(tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, 2 * y + y), (0, y))[1], "z")
    finally:
        v1.enable_control_flow_v2()
    fast = by_flops(graph.as_graph_def(), inputs=feeds)
    for sign in 1, -1:
        given = feeds | {"x:0": sign * X}
        assert_close(run("z:0", given, fast), run("z:0", given, graph))
