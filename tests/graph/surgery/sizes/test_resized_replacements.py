import numpy as np
import pytest
import tensorflow as tf

from metatf import TargetError, mt, substitute
from tests.support import placeholder, run


def graph_of(function):
    with tf.Graph().as_default() as graph:
        tf.identity(function(placeholder([4], "x")), name="y")
    return graph.as_graph_def()


@pytest.mark.parametrize("function", [lambda x: tf.reduce_sum(x) / 4, lambda x: x[3], lambda x: x[:4]])
def test_a_replacement_cannot_change_a_size_that_python_may_have_read(function):
    for new in np.ones(8, "float32"), mt.placeholder(tf.float32, shape=[None], name="longer"):
        with pytest.raises(TargetError, match="replacement of 'x:0' has the shape"):
            substitute(graph_of(function), {"x": new})


def test_it_can_where_nothing_read_it_or_the_reader_goes_too():
    longer = np.arange(8, dtype="float32")
    assert run("y:0", {}, substitute(graph_of(tf.reduce_mean), {"x": longer})) == 3.5
    graph = graph_of(lambda x: tf.divide(x, tf.constant(4.0, name="size")))
    np.testing.assert_array_equal(run("y:0", {}, substitute(graph, {"x": longer, "size": 8.0})), longer / 8)
