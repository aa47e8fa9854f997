import io

import numpy as np
import pytest
import tensorflow as tf

from metatf import DepthExceededException, TFlowPrinter, mt, tf_dprint, var
from tests.support import placeholder

FULL = """\
Tensor(Mul):0,	dtype=float32,	shape=[None],	"out:0"
|  Tensor(AddV2):0,	dtype=float32,	shape=[None],	"sum:0"
|  |  Tensor(Placeholder):0,	dtype=float32,	shape=[None],	"a:0"
|  |  Tensor(Const):0,	dtype=float32,	shape=[],	"sum/y:0"
|  |  |  2.
|  Tensor(AddV2):0,	dtype=float32,	shape=[None],	"sum:0"
|  |  ...
"""


@pytest.fixture
def out(graph):
    total = tf.add(placeholder([None], "a"), 2.0, name="sum")
    return tf.multiply(total, total, name="out")


@pytest.fixture
def printed(capsys):
    def capture(*args, **kwargs):
        tf_dprint(*args, **kwargs)
        return capsys.readouterr().out

    return capture


def test_every_kind_of_target_prints_in_the_documented_format(out, printed):
    for target in out, out.op, mt(out), [out], out.graph, out.graph.as_graph_def(), mt(out.graph):
        assert printed(target) == FULL


def test_depths_cut_the_tree_above_and_below(out, printed):
    lines = FULL.splitlines()
    assert printed(out, depth_upper=2).splitlines() == [*lines[:2], "|  |  ...", *lines[5:]]
    assert printed(out, depth_lower=1).splitlines() == [f"... {line[3:]}" for line in lines[1:]]


def test_variables_unknown_ranks_and_long_constants(printed):
    assert printed(mt.exp(var("x"))).splitlines()[1] == "|  ~x"
    assert "shape=Unknown" in printed(mt.placeholder(tf.float32))
    assert printed(mt(np.arange(100))).splitlines()[1] == "|  [ 0  1  2 ... 97 98 99]"


def test_called_functions_follow_the_main_graph(printed):
    f = tf.function(
        lambda t: tf.cond(t > 0, lambda: tf.sin(t), lambda: t), input_signature=[tf.TensorSpec([])]
    )
    text = printed(f)
    assert text.count("\nFunction ") == 2
    assert text.index("Tensor(StatelessIf)") < text.index("Tensor(Sin)")


def test_an_eager_tensor_says_how_to_get_its_graph():
    with pytest.raises(ValueError, match="get_concrete_function"):
        tf_dprint(tf.constant(1.0))


def test_a_printer_of_ones_own(out):
    buffer = io.StringIO()
    tf_dprint(out, printer=TFlowPrinter(str.upper, buffer))
    assert buffer.getvalue() == FULL.upper()
    printer = TFlowPrinter(str, io.StringIO(), depth_upper_idx=2)
    with printer.indented("> "):
        printer.println("a\nb")
        with pytest.raises(DepthExceededException), printer.indented():
            pass
    assert printer.buffer.getvalue() == "> a\n> b\n"
    assert [printer.subgraph_add(mt(out)), printer.subgraph_add(mt(out))] == [True, False]
