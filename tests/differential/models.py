"""Models as their users export them. Each builder writes a SavedModel, and gives the calls to make of it."""

import dataclasses
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

v1, Spec = tf.compat.v1, tf.TensorSpec
MODELS = {}


@dataclasses.dataclass(frozen=True)
class Call:
    feeds: dict
    signature: str = "serving_default"
    tags: tuple[str, ...] = ("serve",)


def model(builder):
    MODELS[builder.__name__] = builder
    return builder


def numbers(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def vocabulary(path, name="words.txt"):
    file = Path(path).with_name(name)
    file.write_text("a\nb\nc\n")
    return str(file)


def exported(network, path, *batches):
    """Gives the network's variables values that no rule could take for neutral, and exports it."""
    for position, weight in enumerate(network.weights):
        if "float" in str(weight.dtype):
            weight.assign(np.random.default_rng(position).uniform(0.1, 0.6, weight.shape) * (-1) ** position)
            if "variance" in weight.name:
                weight.assign(np.abs(weight))
    if isinstance(network, tf_keras.Model):
        network.save(path)
    else:
        network.export(path, verbose=False)
    return [Call({"x": batch}) for batch in batches]


def convolutional(library, path):
    layers = library.layers
    x = library.Input([8, 8, 3], name="x")
    hidden = layers.Conv2D(4, 3, strides=2)(layers.ZeroPadding2D()(layers.Rescaling(0.5, -1)(x)))
    hidden = layers.ReLU()(layers.BatchNormalization()(hidden))
    hidden = hidden + layers.BatchNormalization()(layers.DepthwiseConv2D(3, padding="same")(hidden))
    hidden = layers.Dropout(0.5)(layers.GlobalAveragePooling2D()(hidden))
    network = library.Model(x, {"features": hidden, "scores": layers.Dense(2, "softmax")(hidden)})
    return exported(network, path, numbers(1, 8, 8, 3), numbers(3, 8, 8, 3))


def recurrent(library, path):
    layers = library.layers
    parts = [layers.Embedding(5, 3, mask_zero=True), layers.GRU(2, dropout=0.1), layers.Dense(1)]
    network = library.Sequential([library.Input([None], dtype="int32", name="x"), *parts])
    return exported(network, path, np.int32([[1, 2, 0]]), np.int32([[4], [3]]))


def attentive(library, path):
    layers = library.layers
    x = library.Input([None, 4], name="x")
    hidden = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2, dropout=0.1)(x, x))
    network = library.Model(x, layers.Dense(2)(layers.Dense(4, "gelu")(hidden)[:, 0]))
    return exported(network, path, numbers(1, 1, 4), numbers(2, 3, 4))


for builder in convolutional, recurrent, attentive:
    MODELS[f"keras_3_{builder.__name__}"] = lambda path, builder=builder: builder(keras, path)
    MODELS[f"keras_2_{builder.__name__}"] = lambda path, builder=builder: builder(tf_keras, path)


@model
def keras_2_text(path):
    layers = tf_keras.layers
    parts = [layers.TextVectorization(vocabulary=vocabulary(path)), layers.Embedding(5, 2)]
    network = tf_keras.Sequential([tf_keras.Input([1], dtype=tf.string, name="x"), *parts])
    return exported(network, path, np.array([["a c"], ["b z a"]], object))


@model
def training_signatures(path):
    root = tf.Module()
    root.w, root.steps = tf.Variable(numbers(2, 1)), tf.Variable(0)
    root.optimizer = tf_keras.optimizers.legacy.Adam(0.1)
    root.seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1.0)
    root.seen.insert(np.int64(9), 4.0)
    root.generator = tf.random.Generator.from_seed(1)

    @tf.function(input_signature=[Spec([None, 2])])
    def predict(x):
        return {"y": x @ root.w * 1.0, "seen": root.seen.lookup(np.int64([1, 9])), "steps": root.steps + 0}

    @tf.function(input_signature=[Spec([None, 2])])
    def train(x):
        with tf.GradientTape() as tape:
            noise = root.generator.normal([]) - root.generator.normal([])
            loss = tf.reduce_sum(tf.square(predict(x)["y"] - noise))
        root.optimizer.apply_gradients([(tape.gradient(loss, root.w), root.w)])
        root.seen.insert(tf.cast(root.steps.assign_add(1), tf.int64), loss)
        return {"loss": loss}

    tf.saved_model.save(root, path, {"serving_default": predict, "train": train})
    feeds = {"x": numbers(3, 2)}
    return [Call(feeds), Call(feeds, "train"), Call(feeds, "train"), Call(feeds)]


@model
def shared_functions(path):
    """One function is called with different constants, variables and shapes, and one output twice."""
    root, large = tf.Module(), tf.constant(numbers(200))
    root.a, root.b = tf.Variable(2.0), tf.Variable(3.0)
    root.note = tf.saved_model.Asset(vocabulary(path))
    scaled = tf.function(
        lambda t, k: tf.reshape(t, tf.shape(t)) * k + 0.0, input_signature=[Spec(None), Spec([])]
    )
    compiled = tf.function(lambda t: tf.tanh(t) * root.a * 1.0, jit_compile=True)

    def choose(x):
        return tf.switch_case(tf.size(x) % 3, [lambda: x * root.a, lambda: x * root.b, lambda: compiled(x)])

    @tf.function(input_signature=[Spec([None]), Spec([])])
    def first(x, unused):
        y = scaled(scaled(x, 1.0), root.a) + scaled(scaled(large, 2.0)[0], root.b) + choose(x)
        return {
            "y": y,
            "again": y,
            "x": x,
            "constant": tf.constant(2) * 3,
            "text": tf.io.read_file(root.note),
        }

    @tf.function(input_signature=[Spec([None, 2])])
    def second(x):
        rows = tf.map_fn(lambda row: scaled(row, root.b), x)
        return {"y": tf.scan(lambda total, row: total * root.a + row, rows) + large[1]}

    tf.saved_model.save(root, path, {"serving_default": first, "second": second, "alias": second})
    calls = [Call({"x": numbers(size), "unused": np.float32(0)}) for size in (1, 2, 3)]
    return [*calls, Call({"x": numbers(3, 2)}, "second"), Call({"x": numbers(1, 2)}, "alias")]


@model
def unusual_variables(path):
    """Variables that are tied, open in shape, empty or not numbers, and each op that reads a part of one."""
    root = tf.Module()
    root.a, root.b = tf.Variable(numbers(3, 4)), tf.Variable(numbers(3, 4) * 2)
    root.tied, root.flag, root.words = root.a, tf.Variable(True), tf.Variable(["a", "bc"])
    root.open, root.empty = tf.Variable([1.0], shape=[None]), tf.Variable(tf.zeros([0, 4]))
    root.open.assign([1.0, 2.0, 3.0])

    @tf.function(input_signature=[Spec([None, 3]), Spec([None], tf.int32)])
    def serve(x, ids):
        return {
            "y": tf.cond(root.flag, lambda: x @ root.tied, lambda: x @ root.b) * 1.0,
            "columns": tf.gather(root.a, ids, axis=1),
            "rows": tf.gather_nd(root.b, ids[:, None]) - tf.gather(root.a, ids),
            "words": tf.strings.join([root.words, "x"]),
            "open": x * root.open,
            "joined": tf.concat([root.empty, root.a], 0),
        }

    tf.saved_model.save(root, path, serve)
    return [Call({"x": numbers(2, 3), "ids": np.int32([2, 0, 1])})]


def signature(inputs, outputs):
    infos = ({key: v1.saved_model.build_tensor_info(each[key]) for key in each} for each in (inputs, outputs))
    return v1.saved_model.build_signature_def(*infos, "tensorflow/serving/predict")


def estimator_graph(words, is_training, use_resource):
    """Parses examples, looks words up in a file, and embeds them in a partitioned variable."""
    examples = v1.placeholder(tf.string, [None], "input_example_tensor")
    features = {"word": tf.io.VarLenFeature(tf.string), "age": tf.io.FixedLenFeature([1], tf.float32, [7.0])}
    parsed = tf.io.parse_example(examples, features)
    lines = tf.lookup.TextFileInitializer(words, tf.string, -2, tf.int64, -1)
    ids = tf.lookup.StaticVocabularyTable(lines, 1).lookup(parsed["word"])
    names = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(words, tf.int64, -1, tf.string, -2), "?")
    with v1.variable_scope("linear", use_resource=use_resource):
        halves = v1.fixed_size_partitioner(2)
        rows = v1.get_variable("rows", initializer=tf.constant(numbers(4, 3)), partitioner=halves)
        bias = v1.get_variable("bias", initializer=numbers(3))
        step = v1.train.get_or_create_global_step()
    logits = v1.nn.safe_embedding_lookup_sparse(rows, ids) * parsed["age"] * 1.0 + bias
    outputs = {"logits": logits, "classes": names[tf.argmax(logits, 1)], "step": tf.identity(step)}
    signatures = {
        "serving_default": signature({"inputs": examples}, outputs),
        "from_logits": signature({"logits": logits}, {"scores": tf.nn.softmax(logits + 0.0)}),
    }
    if is_training:
        loss = tf.reduce_sum(tf.square(logits))
        with tf.control_dependencies([v1.train.GradientDescentOptimizer(0.001).minimize(loss, step)]):
            signatures["train"] = signature({"inputs": examples}, {"loss": tf.identity(loss)})
    return signatures


def estimator(path, use_resource):
    builder, words = v1.saved_model.Builder(path), vocabulary(path)
    for tag in "train", "serve":
        with v1.Session(graph=tf.Graph()) as session:
            signatures = estimator_graph(words, tag == "train", use_resource)
            options = {
                "assets_collection": v1.get_collection("asset_filepaths"),
                "main_op": v1.tables_initializer(),
            }
            if tag == "train":
                session.run(v1.global_variables_initializer())
                builder.add_meta_graph_and_variables(session, [tag], signatures, **options)
            else:
                builder.add_meta_graph([tag], signatures, strip_default_attrs=True, **options)
    builder.save()
    Path(words).unlink()
    examples = [tf.train.Example() for _ in range(3)]
    for example, row in zip(examples, ([b"b", b"z"], [], [b"a"]), strict=True):
        example.features.feature["word"].bytes_list.value.extend(row)
    feeds = {"inputs": np.array([example.SerializeToString() for example in examples], object)}
    training = [Call(feeds, key, ("train",)) for key in ("train", "train", "serving_default")]
    return [Call(feeds), Call({"logits": numbers(2, 3)}, "from_logits"), *training]


MODELS["estimator_with_ref_variables"] = lambda path: estimator(path, use_resource=False)
MODELS["estimator_with_resource_variables"] = lambda path: estimator(path, use_resource=True)


@model
def version_1_loops(path):
    """A loop over a `TensorArray` with a conditional in it, an input with a default, and a legacy init op."""
    v1.disable_control_flow_v2()
    try:
        with v1.Session(graph=tf.Graph()) as session:
            x = v1.placeholder(tf.float32, [None, 2], "x")
            halve, scale = (
                v1.placeholder_with_default(False, [], "halve"),
                v1.placeholder_with_default(1.0, []),
            )
            old = v1.Variable(numbers(2), use_resource=False, name="old")
            new = v1.Variable(numbers(2) * 2, use_resource=True, name="new")
            local = v1.Variable(old * 3, collections=["local_variables"], trainable=False, name="local")

            def step(total, row):
                total = tf.cond(halve, lambda: total * 0.5 * old, lambda: total * 1.0 + new)
                return tf.tanh(total + row * scale + tf.zeros_like(row))

            y = tf.scan(step, x) + tf.cond(tf.constant(True), lambda: local + 0.0, lambda: -old)
            session.run(v1.global_variables_initializer())
            session.run(old.assign_add([1.0, 1.0]))
            signatures = {
                "serving_default": signature({"x": x}, {"y": y}),
                "options": signature({"x": x, "halve": halve, "scale": scale}, {"y": y}),
                "gradient": signature({"x": x}, {"slope": tf.gradients(y, x)[0]}),
            }
            v1.add_to_collection("legacy_init_op", v1.local_variables_initializer())
            builder = v1.saved_model.Builder(path)
            builder.add_meta_graph_and_variables(session, ["serve"], signatures)
            builder.save()
    finally:
        v1.enable_control_flow_v2()
    feeds = {"x": numbers(3, 2)}
    options = feeds | {"halve": np.bool_(True), "scale": np.float32(3)}
    return [Call(feeds), Call(options, "options"), Call(feeds, "gradient")]
