"""metatf beside onnxscript's and PyTensor's rewriters, on one chain and the same rules.

Only the rewrite call is timed, on each tool's own freshly built graph. Runs are interleaved, and the mean is
reported: where the processor's speed varies, a median or a minimum favours the tool with the shorter runs.
"""

import itertools
import statistics
import sys
import warnings
from collections import Counter

import onnx
import onnx_ir
import pytensor.tensor as pt
from multipledispatch.conflict import AmbiguityWarning
from onnxscript.rewriter import pattern
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import EquilibriumGraphRewriter, PatternNodeRewriter, node_rewriter

from benchmarks.report import print_table, seconds
from benchmarks.workloads import chain
from metatf import Rule, mt, rewrite, var

NODES = 10_000
RUNS = {1: 20, 101: 4}
"""The runs for each number of rules. Short runs need more repeats to meet the same swings in speed."""

UNARY = [
    "Abs",
    "Neg",
    "Sqrt",
    "Sin",
    "Cos",
    "Tan",
    "Sinh",
    "Cosh",
    "Asin",
    "Acos",
    "Atan",
    "Asinh",
    "Acosh",
    "Atanh",
]
UNARY += ["Ceil", "Floor", "Sign", "Erf", "Sigmoid", "Reciprocal"]
NEVER = [("Log", inner) for inner in UNARY] + list(itertools.product(UNARY[:4], UNARY))
"""100 pairs of an outer and an inner op that the chain does not have, 20 of them rooted at `Log`."""


def metatf_tool(pairs):
    a = var("a")
    rules = [Rule(getattr(mt, outer)(getattr(mt, inner)(a)), a) for outer, inner in pairs]
    return (
        lambda: (mt(chain(NODES)),),
        lambda graph: rewrite(graph, rules),
        lambda graph: [op.type for op in graph.ops if op.flat],
    )


def onnxscript_tool(pairs):
    def rule(outer, inner):
        return pattern.RewriteRule(lambda op, a: getattr(op, outer)(getattr(op, inner)(a)), lambda op, a: a)

    def build():
        written = chain(NODES).node
        nodes = [onnx.helper.make_node(n.op.removesuffix("V2"), n.input, [n.name]) for n in written[1:]]
        ends = [
            [onnx.helper.make_tensor_value_info(written[i].name, onnx.TensorProto.FLOAT, [4])]
            for i in (0, -1)
        ]
        return (onnx_ir.from_proto(onnx.helper.make_model(onnx.helper.make_graph(nodes, "chain", *ends))),)

    def run(model):
        rules.apply_to_model(model)
        return model

    rules = pattern.RewriteRuleSet([rule(*pair) for pair in pairs])
    return build, run, lambda model: [node.op_type for node in model.graph]


def pytensor_op(name):
    return getattr(
        pt, name.lower().replace("asin", "arcsin").replace("acos", "arccos").replace("atan", "arctan")
    )


def pytensor_pattern(outer, inner):
    return PatternNodeRewriter((pytensor_op(outer), (pytensor_op(inner), "a")), "a")


def pytensor_by_hand(outer, inner):
    inner_op = pytensor_op(inner)

    @node_rewriter([pytensor_op(outer)])
    def cancel(fgraph, node):
        owner = node.inputs[0].owner
        return [owner.inputs[0]] if owner is not None and owner.op == inner_op else None

    return cancel


def pytensor_tool(make_rule):
    def tool(pairs):
        rewriter = EquilibriumGraphRewriter([make_rule(*pair) for pair in pairs], max_use_ratio=10)

        def build():
            x = y = pt.fvector("x")
            for _ in range(NODES // 4):
                y = pt.tanh(pt.log(pt.exp(y)) + y)
            return (FunctionGraph([x], [y], clone=False),)

        def run(fgraph):
            rewriter.rewrite(fgraph)
            return fgraph

        return build, run, lambda fgraph: [str(node.op) for node in fgraph.apply_nodes]

    return tool


TOOLS = {
    "metatf": metatf_tool,
    "onnxscript": onnxscript_tool,
    "PyTensor, patterns": pytensor_tool(pytensor_pattern),
    "PyTensor, hand-written": pytensor_tool(pytensor_by_hand),
}


def main():
    # PyTensor's logic variables and metatf's terms are both registered with `unification`, and never meet.
    warnings.simplefilter("ignore", AmbiguityWarning)
    sys.setrecursionlimit(100_000)  # for the other tools
    cases = {
        (name, count): tool([*NEVER[: count - 1], ("Log", "Exp")])
        for name, tool in TOOLS.items()
        for count in RUNS
    }
    times = {case: [] for case in cases}
    turns = [(name, count) for count, runs in RUNS.items() for _ in range(runs) for name in TOOLS]
    for case in turns:
        build, run, op_types = cases[case]
        elapsed, result = seconds(run, build)
        found = Counter(op_type.removesuffix("V2") for op_type in op_types(result))
        assert found == {"Add": NODES // 4, "Tanh": NODES // 4}, (case, found)
        times[case].append(elapsed / NODES * 1e6)
        del result
    cost = {case: statistics.mean(runs) for case, runs in times.items()}
    rows = [[name, f"{cost[name, 1]:.1f}", f"{cost[name, 101]:.1f}"] for name in TOOLS]
    print_table(["µs a node", "1 rule", "101 rules"], rows)
    rows = [
        [name, *(f"{cost[name, count] / cost['metatf', count]:.1f}" for count in (1, 101))]
        for name in TOOLS
        if name != "metatf"
    ]
    print_table(["metatf is this many times as fast as", "1 rule", "101 rules"], rows)


if __name__ == "__main__":
    main()
