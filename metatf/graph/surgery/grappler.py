"""`normalize_tf_graph`: what TensorFlow's own optimizer makes of a graph."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Sequence

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from metatf import _tf
from metatf.errors import MetaReificationError, TargetError
from metatf.graph.program import Body, behind_feeds, tidied
from metatf.graph.program.program import Program, choices
from metatf.graph.program.size_history import with_history
from metatf.graph.targets.kinds import SomeTarget, adapter_for
from metatf.meta.convert.functions import definitions_for
from metatf.meta.convert.reading import NodeReader
from metatf.meta.convert.writing import NodeWriter, assign_names
from metatf.meta.terms import LABEL, identity_of, loops, rare_collections
from metatf.meta.terms.core import Op, Tensor, Value, make_op, make_tensor, op_of, original_of
from metatf.meta.terms.node_def import TFlowMetaNodeDef
from metatf.meta.terms.symbol import TFlowMetaOpDef
from metatf.ops import traits

DEFAULT_OPTIMIZERS = (
    "pruning",
    "constfold",
    "shape",
    "common_subgraph_elimination",
    "arithmetic",
    "dependency",
)
_OPTIMIZERS = (
    *DEFAULT_OPTIMIZERS,
    "debug_stripper",
    "function",
    "loop",
    "remap",
)
_SHAPES_GRADIENTS = frozenset(["StopGradient", "PreventGradient"])


@rare_collections()
def normalize_tf_graph(
    graph_output: SomeTarget,
    new_graph: bool = True,
    verbose: bool = False,
    *,
    optimizers: Sequence[str] | None = None,
) -> SomeTarget:
    """Grappler's version of a tensor, or of any target. Grappler may change rounding, `nan` and `inf`.

    Args:
        graph_output: The target. It and its collections are untouched.
        new_graph: Whether tensors come back in a graph of their own, rather than in theirs.
        verbose: Whether Grappler prints what each optimizer did.
        optimizers: Grappler's passes, by default `pruning`, `constfold`, `shape`,
            `common_subgraph_elimination`, `arithmetic` and `dependency`. The others are `debug_stripper`,
            `function`, `loop` and `remap`.
    """
    config = ConfigProto()
    options = config.graph_options.rewrite_options
    options.min_graph_nodes = -1
    options.fail_on_optimizer_errors = True
    for name in DEFAULT_OPTIMIZERS if optimizers is None else tf.nest.flatten(optimizers):
        if name not in _OPTIMIZERS:
            raise TargetError(f"Grappler has no optimizer {name!r}.{choices(name, _OPTIMIZERS)}")
        options.optimizers.append(name)
    optimized = functools.partial(_optimized, config=config, verbose=verbose)

    def change(program: Program) -> Program:
        if not options.optimizers:
            return program
        return with_history(program, program.map(lambda body: behind_feeds(body, optimized)))

    adapter = adapter_for(graph_output)
    return adapter.detached(change) if new_graph else adapter.edited(change)


def _optimized(body: Body, config: ConfigProto, verbose: bool) -> Body:
    nodes = loops.without_markers(body.ops)
    names = assign_names(body.ops, [*body.inputs, *map(op_of, body.outputs)])
    meta_graph = MetaGraphDef(graph_def={"versions": {"producer": tf.version.GRAPH_DEF_VERSION}})
    writer = NodeWriter(names)
    for op in nodes:
        node = meta_graph.graph_def.node.add()
        writer.write(node, op)
        if op.type == "Placeholder" and op.shapes == (None,):
            node.attr["shape"].shape.unknown_rank = True  # an old file writes an unknown shape as `[]`
    library = definitions_for(nodes, {})
    meta_graph.graph_def.library.function.extend(library.values())
    kept = [*body.inputs, *map(op_of, body.outputs), *filter(_must_stay, nodes)]
    meta_graph.collection_def["train_op"].node_list.value.extend(names[id(op)] for op in kept)
    if not kept:
        return body
    try:
        result = _tf.OptimizeGraph(config, meta_graph, verbose=verbose)
    except (ValueError, tf.errors.OpError) as error:
        raise MetaReificationError(f"Grappler cannot optimize this graph: {error}") from error
    originals = {names[id(op)]: op for op in nodes}

    def make(
        op_def: TFlowMetaOpDef, node_def: TFlowMetaNodeDef, flat: tuple[Tensor, ...], controls: tuple[Op, ...]
    ) -> Op:
        old = originals.get(node_def.name)
        if old is None or old.op_def is not op_def:
            return make_op(op_def, node_def, flat, controls)
        if _is_unchanged(old, node_def, flat, controls):
            return old
        return make_op(
            op_def, node_def, flat, controls, origin=None if old.op_def.schema.pure else original_of(old)
        )

    added = {f.signature.name: f for f in result.library.function if f.signature.name not in library}
    libraries = {
        id(op.node_def.library): op.node_def.library for op in nodes if op.node_def.library is not None
    }
    functions = ChainMap(added, *libraries.values(), library)  # type: ignore[arg-type]
    ops = NodeReader(functions, make).graph(result.node)

    def after(value: Value) -> Value:
        op = ops[names[id(op_of(value))]]
        return make_tensor(op, value.value_index) if isinstance(value, Tensor) else op

    if all(op_of(after(value)) is op_of(value) for value in body.outputs):
        return body
    return tidied(body, body.with_outputs(after, (op_of(after(op)) for op in body.inputs)))


def _must_stay(op: Op) -> bool:
    """Whether Grappler must keep `op`: an input, a labelled op, or one that only changes a gradient."""
    attr = op.node_def.attr
    return op.type in _SHAPES_GRADIENTS or op.type in traits.INPUTS or attr.custom_gradient or attr.has(LABEL)


def _is_unchanged(
    old: Op, node_def: TFlowMetaNodeDef, flat: tuple[Tensor, ...], controls: tuple[Op, ...]
) -> bool:
    if not (old.deps or old.op_def.schema.pure or controls):
        return True  # an input or a variable, which must keep its identity
    return (
        list(map(identity_of, old.flat)) == list(map(identity_of, flat))
        and set(map(id, old.control_inputs)) == set(map(id, controls))
        and old.node_def.attr == node_def.attr
    )
