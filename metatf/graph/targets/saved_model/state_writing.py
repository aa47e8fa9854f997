"""Gives a program whose state has changed a new saver, checkpoint, init op and list of assets."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, TensorInfo
from tensorflow.core.protobuf.saver_pb2 import SaverDef

from metatf.errors import TargetError
from metatf.graph.program.body import Body, identity, named_constant, no_op
from metatf.graph.program.program import Program
from metatf.graph.program.state import State, Variable
from metatf.graph.targets import references
from metatf.graph.targets.bundle import Bundle, SourceFile
from metatf.graph.targets.protos import remove_where
from metatf.graph.targets.references import ASSETS_COLLECTION
from metatf.graph.targets.saved_model.signatures import NOT_FOR_CALLERS
from metatf.graph.targets.saved_model.state_reading import INIT_COLLECTIONS, SavedValue, declared_init_op
from metatf.meta import mt
from metatf.meta.convert.reading import parse_input
from metatf.meta.convert.writing import Names
from metatf.meta.terms import Op, Tensor, postorder

_OBJECT_KEY = "/.ATTRIBUTES/VARIABLE_VALUE"


def with_object_keys(state: State) -> State:
    """`state`, with checkpoint keys of the only form that an object graph can restore from."""
    variables = dict(state.variables)
    for name, variable in variables.items():
        if variable.key is not None and not variable.key.endswith(_OBJECT_KEY):
            variables[name] = dataclasses.replace(variable, key=variable.key + _OBJECT_KEY)
    return dataclasses.replace(state, variables=variables)


def write_state(shell: MetaGraphDef, old: Program, new: Program, is_saved_model: bool) -> Body:
    """Describe the state of `new` in `shell`. Returns its main graph, with the nodes that this takes."""
    main, state = new.main, new.state
    gone = old.main.by_name.keys() - main.by_name.keys()
    gone |= old.state.variables.keys() - state.variables.keys()
    had_init_op = declared_init_op(shell) is not None
    has_saver = shell.HasField("saver_def") or shell.HasField("object_graph_def")
    shell.ClearField("saver_def")
    for key in NOT_FOR_CALLERS:
        shell.signature_def.pop(key, None)
    # A loader that finds no saver builds one for the `saveable_objects`, and fails on them.
    for key in (*INIT_COLLECTIONS, "savers", "saveable_objects"):
        shell.collection_def.pop(key, None)
    references.drop_dangling(shell, gone)
    if state.is_of_a_part:
        shell.graph_def.ClearField("debug_info")
    if state.is_of_a_part and is_saved_model:
        _drop_metadata(shell)
    remove_where(shell.asset_file_def, lambda asset: parse_input(asset.tensor_info.name)[0] in gone)
    names = Names(main.by_name)
    added: list[Op] = []
    if state.initializers and (had_init_op or is_saved_model):
        added.append(_init_op(shell, new.initializers, names))
    else:  # whoever runs a bare graph fills its tables with `tables_initializer`
        for name in (name for name in state.initializers if name not in old.state.initializers):
            shell.collection_def[tf.compat.v1.GraphKeys.TABLE_INITIALIZERS].node_list.value.append(name)
    saved = {name: variable for name, variable in state.variables.items() if variable.key is not None}
    if saved and (has_saver or is_saved_model):
        added += _saver(shell, main, saved, names)
    if is_saved_model:
        _check_all_have_values(new)
    return main.keeping(added)


def _drop_metadata(shell: MetaGraphDef) -> None:
    """Remove the source model's metadata: its collections of plain values, and its `any_info`."""
    shell.meta_info_def.ClearField("any_info")
    for key, collection in list(shell.collection_def.items()):
        if not (collection.HasField("node_list") or any(references.collection_protos(key, collection))):
            del shell.collection_def[key]


def _check_all_have_values(program: Program) -> None:
    initialized = {op.name for op in postorder(program.initializers)}
    for name, variable in program.state.variables.items():
        if variable.value is None and name not in initialized:
            raise TargetError(
                f"Neither the checkpoint nor the init op gives the variable {name!r} a value that metatf "
                "can read. Export the model again, with its variables."
            )


def _init_op(shell: MetaGraphDef, ops: Sequence[Op], names: Names) -> Op:
    """Declare one op that runs all of `ops` as the model's init op."""
    # Wait for a group's members, not the group. It then stays an output, which a graph file runs by name.
    steps = [step for op in ops for step in (op.control_inputs if op.type == "NoOp" else [op])]
    op = ops[0] if len(ops) == 1 else no_op(steps, names.claim("init_op"))
    shell.collection_def[INIT_COLLECTIONS[0]].node_list.value.append(op.name)
    return op


def _saver(shell: MetaGraphDef, main: Body, variables: Mapping[str, Variable], names: Names) -> list[Op]:
    """Declare a new saver for `variables` in `shell`. Returns its ops that save and restore."""

    def named(name: str) -> str:
        return names.claim(f"save/{name}")

    def texts(values: list[str | None], name: str) -> Tensor:
        return named_constant(np.array([str(value).encode() for value in values], object), name=named(name))

    default = named_constant(np.array(b"model", object), name=named("filename/default"))
    prefix = mt.PlaceholderWithDefault(default, shape=[], name=named("filename"))
    keys = texts([variable.key for variable in variables.values()], "tensor_names")
    parts = texts([variable.part for variable in variables.values()], "shape_and_slices")
    dtypes = [variable.dtype for variable in variables.values()]
    restored = mt.RestoreV2(prefix, keys, parts, dtypes, name=named("RestoreV2"))
    values, assignments = [], []
    for name, value in zip(variables, restored, strict=True):
        read, assignment = _read_and_assignment(main.tensor(name), value, named("read"), named("assign"))
        values.append(read)
        assignments.append(assignment)
        if not variables[name].nodes and not shell.HasField("object_graph_def"):
            _list_variable(shell, name, variables[name], read, assignment)
    write = mt.SaveV2(prefix, keys, parts, values, name=named("SaveV2"))
    save, restore = identity([prefix], named("saved"), (write,)), no_op(assignments, named("restore_all"))
    shell.saver_def.CopyFrom(
        SaverDef(
            filename_tensor_name=prefix.name,
            save_tensor_name=f"{save.name}:0",
            restore_op_name=restore.name,
            version=SaverDef.V2,
        )
    )
    return [save, restore]


def _read_and_assignment(variable: Tensor, value: Tensor, read: str, assign: str) -> tuple[Tensor, Op]:
    if variable.op.type == "VarHandleOp":
        assignment = mt.AssignVariableOp(variable, value, name=assign)
        return mt.ReadVariableOp(variable, value.dtype, name=read), assignment
    return mt.Identity(variable, name=read), mt.Assign(variable, value, name=assign).op


def _list_variable(shell: MetaGraphDef, name: str, variable: Variable, read: Tensor, assignment: Op) -> None:
    """Add a variable to the collections, where `tf.saved_model.load` looks if there is no object graph."""
    definition = VariableDef(
        variable_name=f"{name}:0",
        initializer_name=assignment.name,
        snapshot_name=read.name,
        is_resource=read.op.type == "ReadVariableOp",
        trainable=bool(variable.trainable),
    )
    for key in ["variables", "trainable_variables"] if variable.trainable else ["variables"]:
        shell.collection_def[key].bytes_list.value.append(definition.SerializeToString())


def with_state(bundle: Bundle, shell: MetaGraphDef, new: State) -> Bundle:
    """`bundle` with the checkpoint and the assets of `new`, which are also declared in `shell`.

    A part takes no other file along. A whole model does: some ops read the files beside the one they name.
    """
    files = dict(bundle.files)
    if new.is_of_a_part:
        files = {name: file for name, file in files.items() if file in new.assets.values()}
    del shell.asset_file_def[:]
    shell.collection_def.pop(ASSETS_COLLECTION, None)
    names = Names(files)
    for node, file in new.assets.items():
        assert isinstance(file, SourceFile)
        name = next((name for name in files if files[name] == file), None)
        name = name or names.claim(f"assets/{os.path.basename(file.path)}")
        files[name] = file
        shell.asset_file_def.add(
            filename=name.removeprefix("assets/"), tensor_info=TensorInfo(name=f"{node}:0")
        )
    values = {each.key: each.value for each in new.variables.values() if each.key and each.value}
    checkpoint = {key: it.stored() if isinstance(it, SavedValue) else it.read() for key, it in values.items()}
    return dataclasses.replace(bundle, files=files).with_checkpoint(checkpoint)
