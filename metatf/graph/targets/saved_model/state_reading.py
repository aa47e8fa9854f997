"""Reads a stored model's state off its saver: which entry of the checkpoint fills which variable."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from tensorflow.core.framework.variable_pb2 import VariableDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from metatf.errors import LoadError
from metatf.graph.program.body import Body, sinks
from metatf.graph.program.inlining import Inliner, any_call
from metatf.graph.program.library import FunctionLibrary
from metatf.graph.program.state import Restorer, State, Variable, resource_of
from metatf.graph.program.tables import STATIC_TABLES, TABLE_FILLS, restoring_ops
from metatf.graph.targets import references
from metatf.graph.targets.bundle import Bundle, StoredTensor
from metatf.graph.targets.saved_model.signatures import INIT_OP
from metatf.meta.convert.reading import parse_input
from metatf.meta.facts import value_of
from metatf.meta.terms import Op, behind_identities
from metatf.ops import traits

INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_COPIES = ("Identity", "IdentityN")
_RESTORES = ("Restore", "RestoreSlice", "RestoreV2")


@dataclasses.dataclass(frozen=True)
class SavedValue:
    """An entry of a checkpoint, or a part of one. The checkpoint is not opened until it is needed."""

    entries: Callable[[], Mapping[str, np.ndarray | StoredTensor]]
    key: str
    part: str = ""

    def stored(self) -> np.ndarray | StoredTensor:
        if self.key not in self.entries():
            raise LoadError(f"The model's checkpoint has no entry {self.key!r}. Export the model again.")
        entry = self.entries()[self.key]
        if not self.part:
            return entry
        if isinstance(entry, np.ndarray):
            return entry[self.slices()]
        shape = np.broadcast_to(0, entry.shape or ())[self.slices()].shape
        return dataclasses.replace(entry, slice=self.part, shape=shape)

    def slices(self) -> tuple[slice, ...]:
        """Where the part lies in the whole. `10 2 0,5:-` is the first five rows of ten."""
        axes = [axis.split(",") for axis in self.part.rpartition(" ")[2].split(":")]
        return tuple(slice(None) if a == ["-"] else slice(int(a[0]), int(a[0]) + int(a[1])) for a in axes)

    def read(self) -> np.ndarray:
        stored = self.stored()
        return stored if isinstance(stored, np.ndarray) else stored.read()


def read_state(
    main: Body,
    library: FunctionLibrary,
    shell: MetaGraphDef,
    bundle: Bundle | None,
    trainable: Mapping[str, bool],
) -> State:
    """The state of a main graph. `trainable` has the flags that its object graph records, by node."""
    bundle = bundle or Bundle()
    has_values = bool(bundle.checkpoint) or bool(bundle.checkpoint_files())
    entries = functools.cache(bundle.stored_tensors)
    saved, restorers = {}, []
    for op, values in _restoring_ops(main, library, shell, entries):
        target = behind_identities(op.flat[0], _COPIES).op
        if op.type in ("Assign", "AssignVariableOp") and target.type in traits.VARIABLES:
            saved[resource_of(target)] = values[1]
        elif has_values:
            restorers.append(Restorer(op, values))
    listed = _listed_variables(shell)
    variables = {}
    for op in main.of_type(traits.VARIABLES):
        attr, value = op.node_def.attr, saved.get(resource_of(op))
        # If a file lists its variables, one that it leaves out is not trainable.
        is_trainable, nodes = listed.get(op.name, (trainable.get(op.name, False if listed else None), ()))
        nodes = tuple(node for node in nodes if node in main.by_name)
        variable = Variable(attr.get("dtype"), attr.get("shape"), is_trainable, nodes=nodes)
        if value is not None and has_values:  # a slice of a variable is saved again under its own key
            variable = dataclasses.replace(variable, value=value, key=op.name if value.part else value.key)
        elif value is not None:
            variable = dataclasses.replace(variable, key=value.key, part=value.part)
        variables[op.name] = variable
    assets = {}
    for asset in references.assets_of(shell):
        node, file = _node(asset.tensor_info.name), bundle.files.get(f"assets/{asset.filename}")
        if file is not None and node in main.by_name:
            assets[node] = file
    return State(variables, {}, tuple(restorers), _initializers(main, shell), assets)


def _node(name: str) -> str:
    return parse_input(name)[0]


def _restoring_ops(
    main: Body,
    library: FunctionLibrary,
    shell: MetaGraphDef,
    entries: Callable[[], Mapping[str, np.ndarray | StoredTensor]],
) -> Iterator[tuple[Op, dict[int, SavedValue]]]:
    """Each op that the saver gives entries of the checkpoint, with those entries by the input's position."""
    name = shell.saver_def.restore_op_name
    if not name or (restore := main.by_name.get(_node(name))) is None:
        return
    for op in Inliner(library, any_call).inlined(Body(kept=(restore,))).ops:
        values = {}
        for position, given in enumerate(op.flat if op.op_def.schema.has_effect else ()):
            tensor = behind_identities(given, _COPIES)
            if tensor.op.type in _RESTORES:
                lists = [each for each in map(value_of, tensor.op.flat[1:]) if each is not None]
                if len(lists) == len(tensor.op.flat) - 1:
                    texts = [each.reshape(-1)[tensor.value_index].decode() for each in lists]
                    values[position] = SavedValue(entries, *texts)
        if values:
            yield op, values


def _listed_variables(shell: MetaGraphDef) -> dict[str, tuple[bool, tuple[str, ...]]]:
    """By node: whether the collections call a variable trainable, and the nodes that they list with it."""
    found: dict[str, tuple[bool, tuple[str, ...]]] = {}
    for key, collection in shell.collection_def.items():
        for _, item in references.collection_protos(key, collection):
            if isinstance(item, VariableDef):
                node = _node(item.variable_name)
                was_trainable = node in found and found[node][0]
                trainable = was_trainable or item.trainable or key == "trainable_variables"
                names = (item.initializer_name, item.snapshot_name, item.initial_value_name)
                found[node] = trainable, tuple(_node(name) for name in names if name)
    return found


def declared_init_op(shell: MetaGraphDef) -> str | None:
    """The op that the loaders run after the checkpoint is restored. They look in these three places only."""
    infos = shell.signature_def[INIT_OP].outputs.values() if INIT_OP in shell.signature_def else ()
    names = [info.name for info in infos]
    for key in INIT_COLLECTIONS:
        names += shell.collection_def[key].node_list.value if key in shell.collection_def else ()
    return _node(names[0]) if names else None


def _initializers(main: Body, shell: MetaGraphDef) -> tuple[str, ...]:
    """The declared init op; or else, in a bare graph, the ops that fill the tables."""
    declared = declared_init_op(shell)
    if declared and declared in main.by_name:
        return (declared,)
    static = [op for op in main.of_type(TABLE_FILLS) if op.flat[0].op.type in STATIC_TABLES]
    fills = {id(op): op for op in (*static, *restoring_ops(main.ops))}
    for op in main.of_type(["NoOp"]) if fills else ():
        if op.deps and all(id(dep) in fills for dep in op.deps):
            fills[id(op)] = op
    return tuple(op.name for op in sinks(list(fills.values()), ()))
