"""How long `INFERENCE` itself takes on frozen networks, beside Grappler and onnxslim.

Each takes a model in memory and returns one. onnxslim gets what tf2onnx makes of the network, which has fewer
ops, since the converter has folded some already. Times are the process's CPU time, over all its threads;
the tools take turns, and each figure is the median over rounds.
"""

import argparse
import copy
import gc
import logging
import time

import numpy as np
import onnxslim
import tensorflow as tf
import tf2onnx

from benchmarks.networks import KERAS, TRANSFORMERS, available, network
from benchmarks.report import print_table
from metatf import _tf, rewrite
from metatf.rules import INFERENCE, PORTABLE


def cpu_seconds(call, argument):
    gc.collect()
    start = time.process_time()
    call(argument)
    return time.process_time() - start


def for_grappler(frozen):
    meta_graph = tf.compat.v1.MetaGraphDef(graph_def=frozen.graph_def)
    meta_graph.collection_def["train_op"].node_list.value.append(frozen.logits)
    return meta_graph


def for_onnxslim(frozen):
    portable = rewrite(frozen.graph_def, PORTABLE, outputs=[frozen.logits])
    inputs = list(frozen.sample(np.random.default_rng(0)))
    model, _ = tf2onnx.convert.from_graph_def(portable, input_names=inputs, output_names=[frozen.logits])
    return model


def measured(name, rounds):
    frozen = network(name)
    onnx_model = for_onnxslim(frozen)
    tools = [
        (lambda graph_def: rewrite(graph_def, INFERENCE, outputs=[frozen.logits]), frozen.graph_def),
        (lambda meta: _tf.OptimizeGraph(tf.compat.v1.ConfigProto(), meta), for_grappler(frozen)),
        (onnxslim.slim, onnx_model),
    ]
    times = np.array(
        [[cpu_seconds(call, copy.deepcopy(model)) for call, model in tools] for _ in range(rounds)]
    )
    seconds = [f"{median:.2f}" for median in np.median(times, axis=0)]
    ratios = [f"{ratio:.2f}" for ratio in np.median(times[:, :1] / times[:, 1:], axis=0)]
    return name, f"{len(frozen.graph_def.node):,}", f"{len(onnx_model.graph.node):,}", *seconds, *ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--networks",
        nargs="+",
        choices=KERAS + TRANSFORMERS,
        default=["ResNet50", "MobileNetV2", "distilbert"],
    )
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    names = available(arguments.networks)
    print_table(
        [
            "network",
            "ops",
            "ONNX ops",
            "metatf, s",
            "Grappler, s",
            "onnxslim, s",
            "to Grappler",
            "to onnxslim",
        ],
        (measured(name, arguments.rounds) for name in names),
    )


if __name__ == "__main__":
    main()
