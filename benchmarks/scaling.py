"""Time and memory at 100,000 nodes against 10,000, for each public function that walks a graph.

Each large run is timed between ten small ones, so that both sizes meet the same swings in the processor's
speed. Every run has freshly built arguments. Memory is the peak of Python's own allocations during one call.
Name some functions on the command line to measure only those.
"""

import contextlib
import functools
import io
import pickle
import statistics
import sys
import tempfile
import tracemalloc
from pathlib import Path

import tensorflow as tf
from etuples import etuplize
from kanren import eq, run
from unification import unify

import metatf
from benchmarks.report import print_table, seconds
from benchmarks.workloads import chain
from metatf import Rule, mt, var
from metatf.relations import fixpointo, rewriteo, subtermo
from metatf.rules import SIMPLIFY

SMALL, LARGE = 10_000, 100_000
x, q = var("x"), var("q")
RULE = Rule(mt.log(mt.exp(x)), x)


def log_exp(before, after):
    return eq(before, mt.log(mt.exp(after)))


def program(nodes):
    return mt(chain(nodes))


def term(nodes):
    return program(nodes).outputs[0].outputs[0]


def live(nodes):
    return program(nodes).reify()


def function(nodes):
    graph_def = chain(nodes)
    last = [f"{graph_def.node[-1].name}:0"]
    traced = tf.function(lambda t: tf.import_graph_def(graph_def, {"x": t}, last)[0], autograph=False)
    return traced.get_concrete_function(tf.TensorSpec([4]))


def calling(nodes):
    """A stored graph that is one call to the chain."""
    with tf.Graph().as_default() as graph:
        function(nodes)(tf.compat.v1.placeholder(tf.float32, [4]))
    return mt(graph.as_graph_def())


def printed(target):
    with contextlib.redirect_stdout(io.StringIO()):
        metatf.tf_dprint(target, depth_upper=sys.maxsize)


def reified(root):
    with tf.Graph().as_default():
        return root.reify()


def cases(folder):
    """Each function's name, a call, and a maker for each of its arguments."""

    def file(nodes):
        metatf.save(chain(nodes), folder / "in.pb")
        return folder / "in.pb"

    def saved(nodes):
        """A loaded SavedModel of the chain and one variable."""
        path = folder / f"model_{nodes}"
        if not path.exists():
            root, inner = tf.Module(), function(nodes)
            root.scale = tf.Variable(2.0, name="scale")
            serve = tf.function(lambda t: inner(t) * root.scale, input_signature=[tf.TensorSpec([4])])
            options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
            tf.saved_model.save(root, str(path), signatures=serve, options=options)
        return metatf.load(path)

    return {
        "mt(GraphDef)": (mt, chain),
        "mt(tf.Graph)": (mt, live),
        "hash": (hash, term),
        "==": (lambda a, b: a == b, term, term),
        "unify": (unify, term, term),
        "pickle": (lambda t: pickle.loads(pickle.dumps(t)), term),
        "etuplize": (etuplize, term),
        "shape": (lambda t: t.shape, term),
        "reify": (reified, term),
        "rewrite(TFlowMetaGraph)": (lambda g: metatf.rewrite(g, RULE), program),
        "rewrite(GraphDef)": (lambda g: metatf.rewrite(g, RULE), chain),
        "rewrite(ConcreteFunction)": (lambda f: metatf.rewrite(f, RULE), function),
        "rewrite(SIMPLIFY)": (lambda g: metatf.rewrite(g, SIMPLIFY), program),
        "rewrite(SavedModel)": (lambda m: metatf.rewrite(m, RULE), saved),
        "find": (lambda g: metatf.find(g, RULE.pattern), program),
        "explain": (lambda g: metatf.explain(mt.log(mt.sin(x)), g), program),
        "substitute": (lambda g: metatf.substitute(g, {"b0/exp": [1.0] * 4}), program),
        "rename": (lambda g: metatf.rename(g, {"x": "input"}), program),
        "inline": (metatf.inline, calling),
        "extract": (lambda g: metatf.extract(g, {"y": g.outputs[0]}, {"t": "b1/tanh"}), program),
        "add_outputs": (lambda g: metatf.add_outputs(g, {"hidden": "b1/tanh"}), program),
        "compose": (metatf.compose, program, program),
        "set_shapes": (lambda g: metatf.set_shapes(g, {"x": [None]}), program),
        "rename_signature": (lambda m: metatf.rename_signature(m, "serving_default", "run"), saved),
        "with_weights": (lambda m: metatf.with_weights(m, {"scale": 3.0}), saved),
        "summary": (lambda g: str(metatf.summary(g)), program),
        "subtermo": (lambda t: run(0, q, subtermo(q, t)), term),
        "rewriteo": (lambda t: run(1, q, rewriteo(log_exp, t, q)), term),
        "fixpointo": (lambda t: run(1, q, fixpointo(log_exp, t, q)), term),
        "load": (metatf.load, file),
        "save": (lambda g: metatf.save(g, folder / "out.pb"), program),
        "find_variables": (metatf.find_variables, program),
        "tf_dprint": (printed, program),
        "draw": (lambda g: metatf.draw(g).source, program),
        "diff": (lambda a, b: str(metatf.diff(a, b)), program, lambda n: metatf.rewrite(program(n), RULE)),
        "normalize_tf_graph": (metatf.normalize_tf_graph, program),
        "freeze": (metatf.freeze, function),
        "verify": (metatf.verify, program, program),
        "profile": (lambda g: metatf.profile(g, runs=1, optimize=False), program),
    }


def mean_times(call, makers):
    """The seconds at each size, over up to three rounds."""
    times = {SMALL: [], LARGE: []}
    while len(times[LARGE]) < 3 and sum(times[LARGE]) < 10:
        for nodes in [SMALL] * 5 + [LARGE] + [SMALL] * 5:
            times[nodes].append(seconds(call, functools.partial(arguments, makers, nodes))[0])
    return map(statistics.mean, times.values())


def peak_memory(call, given):
    tracemalloc.start()
    call(*given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def arguments(makers, nodes):
    return [make(nodes) for make in makers]


def rows(folder):
    for name, (call, *makers) in cases(folder).items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            call(*arguments(makers, 100))  # imports and caches would count towards the small size
            small, large = mean_times(call, makers)
            peaks = [peak_memory(call, arguments(makers, nodes)) for nodes in (SMALL, LARGE)]
            time, memory = large / small, peaks[1] / peaks[0]
            cost = f"{small / SMALL * 1e6:.1f}"
            yield [f"`{name}`", cost, f"{time:.1f}", f"{memory:.1f}"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        header = ["function", "µs a node at 10,000", "time at 100,000 over that", "memory, the same"]
        print_table(header, rows(Path(scratch)))
