import numpy as np
import pytest
import tensorflow as tf

from metatf import load
from tests.graph.surgery.models import Classifier, version1_export

v1 = tf.compat.v1


@pytest.fixture(scope="package")
def classifier():
    return Classifier()


@pytest.fixture(scope="package")
def model(classifier, tmp_path_factory):
    """The classifier as a loaded SavedModel."""
    path = tmp_path_factory.mktemp("classifier") / "model"
    root = tf.Module()
    root.weights, root.serve = classifier.variables, classifier.serve
    tf.saved_model.save(root, str(path), classifier.serve)
    return load(path)


@pytest.fixture(scope="package", params=[True, False], ids=["resource", "reference"])
def estimator(request, tmp_path_factory):
    """An export of version 1 that looks words up in a file, and scores their partitioned embeddings.

    "a", "b" and "c" score 1, 5 and 9, and any other word 13.
    """
    folder = tmp_path_factory.mktemp("estimator")
    (folder / "words.txt").write_text("a\nb\nc\n")

    def build():
        words = v1.placeholder(tf.string, [None], name="words")
        table = v1.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1), 3
        )
        with v1.variable_scope("net", use_resource=request.param):
            embeddings = v1.get_variable(
                "embeddings",
                [4, 2],
                initializer=tf.zeros_initializer(),
                partitioner=v1.fixed_size_partitioner(2),
            )
            weights = v1.get_variable("weights", initializer=tf.ones([2]))
        rows = np.arange(8, dtype=np.float32).reshape(2, 2, 2)
        for part, value in zip(embeddings, rows, strict=True):
            part._initializer_op = v1.assign(part, value, name="fill").op
        ids = tf.identity(table.lookup(words), name="ids")
        vectors = tf.gather(tf.convert_to_tensor(embeddings), ids, name="vectors")
        return {"words": words}, {"score": tf.reduce_sum(vectors * weights, axis=1)}

    return version1_export(folder / "model", build)
