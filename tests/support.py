"""Helpers that tests share."""

import csv
from collections import Counter
from pathlib import Path

import pytest
import tensorflow as tf

from metatf.graph.targets.kinds import adapter_for

ROOT = Path(__file__).parent.parent
GRAPHS = ROOT.parent / "shared" / "graphs"
needs_graphs = pytest.mark.skipif(
    not GRAPHS.is_dir(), reason="../shared/graphs, with the real models, is absent"
)

v1 = tf.compat.v1


def real_graphs(keep=lambda row: True):
    """A parameter for each row of the real models' index. Never run one that is marked DO_NOT_RUN."""
    if not GRAPHS.is_dir():
        return [pytest.param(None, marks=needs_graphs)]
    with (GRAPHS / "index.tsv").open() as file:
        return [
            pytest.param(row, id=row["path"]) for row in csv.DictReader(file, delimiter="\t") if keep(row)
        ]


def op_counts(target):
    """How many ops of each type a target has, those in its functions included."""
    return Counter(op.type for body in adapter_for(target).bodies() for op in body.ops)


def placeholder(shape=None, name=None, dtype=tf.float32):
    return v1.placeholder(dtype, shape, name=name)


def imported(program):
    """A `tf.Graph` of a `GraphDef` or `TFlowMetaGraph`."""
    graph_def = v1.GraphDef()
    graph_def.CopyFrom(program if isinstance(program, v1.GraphDef) else program.as_graph_def())
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    return graph


def session(graph):
    """A session that runs the graph as it is written: Grappler would hide a missing rewrite."""
    config = v1.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return v1.Session(graph=graph if isinstance(graph, tf.Graph) else imported(graph), config=config)


def run(fetches, feeds=None, graph=None):
    """The values of tensors, or of names in `graph`."""
    with session(tf.nest.flatten(fetches)[0].graph if graph is None else graph) as sess:
        return sess.run(fetches, feeds)
