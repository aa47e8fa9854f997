"""The graphs that the benchmarks share."""

import functools

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef

FLOAT = {"T": AttrValue(type="DT_FLOAT")}


def chain(nodes):
    """A `GraphDef` of `nodes` ops after its input `x`, in blocks of `y = tanh(log(exp(x)) + x)`."""
    return GraphDef.FromString(_serialized_chain(nodes))


@functools.cache
def _serialized_chain(nodes):
    graph_def = GraphDef(versions={"producer": 1000})
    shape = AttrValue(shape={"dim": [{"size": 4}]})
    graph_def.node.add(name="x", op="Placeholder", attr={"dtype": FLOAT["T"], "shape": shape})
    x = "x"
    for block in range(nodes // 4):
        exp, log, add, tanh = (f"b{block}/{name}" for name in ("exp", "log", "add", "tanh"))
        for name, op, inputs in (
            (exp, "Exp", [x]),
            (log, "Log", [exp]),
            (add, "AddV2", [log, x]),
            (tanh, "Tanh", [add]),
        ):
            graph_def.node.add(name=name, op=op, input=inputs, attr=FLOAT)
        x = tanh
    return graph_def.SerializeToString()
