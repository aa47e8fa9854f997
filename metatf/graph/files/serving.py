"""Gives a bare graph what a SavedModel needs: a tag, a signature, an op that fills its tables, and assets."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, TensorInfo

from metatf import _tf
from metatf.errors import SaveError
from metatf.graph.files.paths import gfile
from metatf.graph.program.body import identity, no_op
from metatf.graph.program.program import DEFAULT_SIGNATURE, key_for, keyed_by_node
from metatf.graph.program.tables import STATIC_TABLES, TABLE_FILLS, is_mutable_table, restoring_ops
from metatf.graph.program.tensors import shape_of
from metatf.graph.targets.bundle import Bundle, SourceFile
from metatf.graph.targets.kinds import meta_graph_of
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.graph.targets.protos import copy_without
from metatf.graph.targets.references import ASSETS_COLLECTION, assets_of
from metatf.graph.targets.result_keys import flatten_with_paths
from metatf.graph.targets.saved_model.signatures import PREDICT
from metatf.graph.targets.saved_model.state_reading import INIT_COLLECTIONS, declared_init_op
from metatf.meta import mt
from metatf.meta.convert.writing import Names
from metatf.meta.terms import constant_value, postorder
from metatf.meta.terms.core import Op, Tensor, op_of, original_of
from metatf.ops import traits


def servable(graph: TFlowMetaGraph, outputs: Mapping[str, str]) -> TFlowMetaGraph:
    """The graph as a SavedModel holds it, with its assets in its bundle.

    `outputs` gives the tensor for each key of the signature. Without any, they are the graph's outputs.
    """
    bundle = graph.bundle or Bundle()
    if bundle.stored_tensors():
        shell = copy_without(graph.shell)
    else:
        _check_holds_no_state(graph)
        shell = copy_without(graph.shell, "saver_def", "object_graph_def")  # both would look for a checkpoint
    shell.meta_info_def.tags[:] = graph.tags or ["serve"]
    bundle = dataclasses.replace(bundle, files={**bundle.files, **_declare_assets(graph, shell, bundle)})
    ops = list(graph.ops)
    if not shell.signature_def:
        ops += _declare_signature(graph, shell, outputs, has_variables=bool(bundle.stored_tensors()))
    ops += _declare_init_op(graph, shell)
    return TFlowMetaGraph(ops, graph.functions, shell, bundle)


def _declare_signature(
    graph: TFlowMetaGraph, shell: MetaGraphDef, outputs: Mapping[str, str], has_variables: bool
) -> list[Op]:
    """Give `shell` a default signature. Returns the ops that it needs beside those of `graph`."""
    main = graph.body()
    added: list[Op] = []
    # The saver, the initializers and the variables are no results.
    results = graph.program().signature().outputs if has_variables else keyed_by_node(graph.outputs)
    paths = {asset.tensor_info.name for asset in shell.asset_file_def}
    results = {key: name for key, name in results.items() if name not in paths and main.tensor(name).dtype}
    inputs = keyed_by_node(op for op in graph.inputs if not op.flat)
    signature, names = shell.signature_def[DEFAULT_SIGNATURE], Names(graph.by_name)
    signature.method_name = PREDICT
    for infos, keyed in (signature.inputs, inputs), (signature.outputs, outputs or results):
        for key, name in keyed.items():
            tensor = main.tensor(name)
            if keyed is not inputs and name in inputs.values():  # Serving cannot fetch a tensor that it feeds
                added.append(identity([tensor], names.claim(f"outputs/{len(graph.ops) + len(added)}")))
                tensor = added[-1].output(0)
            dtype, shape = tensor.dtype.as_datatype_enum, shape_of(tensor).as_proto()
            infos[key].CopyFrom(TensorInfo(name=tensor.name, dtype=dtype, tensor_shape=shape))
    return added


def graph_of_tensors(tensors: tf.types.experimental.TensorLike) -> tuple[TFlowMetaGraph, dict[str, str]]:
    """The graph of a nest of tensors or terms, with its tables' initializers; and their names, by key."""
    roots, keys = [], Names()
    outputs: dict[str, str] = {}
    for path, leaf in flatten_with_paths(tensors, expand_composites=True):
        if isinstance(leaf, Tensor | _tf.SymbolicTensor):
            has_key = any(isinstance(step, str) for step in path)
            node = leaf.op.name or leaf.op.type
            key = "/".join(map(str, path)) if has_key else key_for(node, leaf.value_index)
            if isinstance(leaf, Tensor):  # A term's own name may be missing, or be another's too.
                leaf = mt.identity(leaf, name=f"outputs/{len(outputs)}")
            outputs[keys.claim(key)] = leaf.name
        roots.append(leaf)
    graph = meta_graph_of(roots)
    tables = {op.name for op in graph.ops if op.type in STATIC_TABLES}
    live_graphs = {leaf.graph for leaf in roots if isinstance(leaf, _tf.SymbolicTensor)} if tables else set()
    operations = [op for live in live_graphs for op in live.get_operations()]
    fills = [op for op in operations if op.type in TABLE_FILLS and op.inputs[0].op.name in tables]
    return meta_graph_of([*roots, *fills]) if fills else graph, outputs


def _check_holds_no_state(graph: TFlowMetaGraph) -> None:
    """Refuse a graph without a checkpoint if it has variables, or tables whose contents would be lost."""
    for op in graph.ops:
        is_saved_table = op.type.startswith("Mutable") and graph.shell.HasField("saver_def")
        if op.type in traits.VARIABLES or is_saved_table:
            kind = "table" if is_saved_table else "variable"
            raise SaveError(f"the graph does not hold the value of its {kind} {op.name!r}. Save it as .meta.")
    # A live table may have contents in a Session. It may start empty only if the saved model fills it.
    ends = [op for op in graph.outputs if op.outputs or op.name in graph.state.initializers]
    written = {id(t.op) for op in postorder(ends) if _may_write(op) for t in op.flat}
    for op in graph.ops:
        if is_mutable_table(op) and original_of(op) is not None and id(op) not in written:
            raise SaveError(
                f"the graph does not hold the contents of its table {op.name!r}. Inside its Session, "
                "`freeze` the whole `tf.Graph` or `extract` from it, and save the result."
            )


def _may_write(op: Op) -> bool:
    return op.op_def.schema.has_effect and not op.type.startswith("LookupTableExport")


def _declare_init_op(graph: TFlowMetaGraph, shell: MetaGraphDef) -> list[Op]:
    """Name an op in `shell` for the loaders to run, which fills the tables. Returns it, if one is needed."""
    if declared_init_op(shell) is not None:
        return []
    tables = [op for op in graph.ops if op.type in STATIC_TABLES]
    declared = graph.collections.get(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS, [])
    fills = [op_of(value) for value in declared if not isinstance(value, str)]
    filled = {id(tensor.op) for op in postorder(fills) for tensor in op.flat}
    for table in (table for table in tables if id(table) not in filled):
        found = [op for op in graph.ops if op.type in TABLE_FILLS and op.flat[0].op is table]
        if not found:
            raise SaveError(f"nothing in the graph fills its table {table.name!r}. Save the whole graph.")
        fills.append(found[0])
    fills += restoring_ops(graph.ops)
    if not fills:
        return []
    init_op = no_op(fills, Names(graph.by_name).claim("init_all_tables"))
    shell.collection_def[INIT_COLLECTIONS[0]].node_list.value.append(init_op.name)
    return [init_op]


def _declare_assets(graph: TFlowMetaGraph, shell: MetaGraphDef, bundle: Bundle) -> dict[str, SourceFile]:
    """List in `shell` the files that the graph reads, so that the loaders feed it the paths of the copies."""
    collections = graph.collections
    declared = assets_of(shell)
    held = {a.tensor_info.name: a.filename for a in declared if f"assets/{a.filename}" in bundle.files}
    tensors: list[object] = [graph[asset.tensor_info.name] for asset in declared]
    tensors += collections.get(tf.compat.v1.GraphKeys.ASSET_FILEPATHS, [])
    tensors += [op.flat[1] for op in graph.ops if op.type.startswith("InitializeTableFromTextFile")]
    del shell.asset_file_def[:]
    shell.collection_def.pop(ASSETS_COLLECTION, None)
    files = {}
    for name, tensor in {tensor.name: tensor for tensor in tensors if isinstance(tensor, Tensor)}.items():
        if name not in held:
            file = _file_named_by(tensor)
            held[name] = Names(held.values()).claim(os.path.basename(file.path))
            files[f"assets/{held[name]}"] = file
        shell.asset_file_def.add(filename=held[name], tensor_info=TensorInfo(name=name))
    return files


def _file_named_by(tensor: Tensor) -> SourceFile:
    value = constant_value(tensor)
    path = "" if value is None else os.fsdecode(value.item())
    if not path or not gfile.exists(path):
        raise SaveError(
            f"{tensor.name} names a file that is not there: {path!r}. Restore it, or change the path."
        )
    return SourceFile.at(path)
