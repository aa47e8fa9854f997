"""The places outside its nodes where a `MetaGraphDef` names them: signatures, savers, assets, collections."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef, MetaGraphDef

from metatf import _tf
from metatf.meta.convert.reading import parse_input

_NOT_NODES = frozenset(["context_name", "filename", "full_name", "method_name"])
_MEMBERS = "values"
"""The field in which a cond or while context lists all that is inside it. Those nodes are not outputs."""

Visitor = Callable[[str, list[str]], list[str]]
"""Given a field's name and the strings in it, returns the strings to put there."""


def pinned_names(shell: MetaGraphDef) -> list[str]:
    """The nodes and tensors that must stay. A few of these strings may name neither."""
    found: list[str] = []

    def collect(field: str, names: list[str]) -> list[str]:
        found.extend(() if field == _MEMBERS else names)
        return names

    _visit(shell, collect)
    return list(dict.fromkeys(found))


def fed_nodes(shell: MetaGraphDef) -> set[str]:
    """The nodes that are given a value from outside when the model is loaded or served."""
    infos = [info for signature in shell.signature_def.values() for info in signature.inputs.values()]
    infos += shell.asset_file_def
    for key, collection in shell.collection_def.items():
        infos += [asset for _, asset in collection_protos(key, collection) if isinstance(asset, AssetFileDef)]
    names = [shell.saver_def.filename_tensor_name]
    for info in infos:
        _visit_message(info, lambda _, found: names.extend(found) or found)  # type: ignore[func-returns-value]
    return {parse_input(name)[0] for name in names if name}


def rename_references(shell: MetaGraphDef, rename: Callable[[str], str]) -> None:
    """Pass every node name in `shell` through `rename`."""

    def renamed(text: str) -> str:
        node, _ = parse_input(text)
        return text.replace(node, rename(node), 1)

    _visit(shell, lambda _, names: list(map(renamed, names)))


def update_contexts(shell: MetaGraphDef, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Make cond and while contexts list the nodes that were added in them, and not those that have gone."""
    added: dict[str, list[str]] = {}
    for name in new:
        if name not in old and new[name].outputs:
            added.setdefault(name.rpartition("/")[0], []).append(f"{name}:0")

    def members(field: str, names: list[str]) -> list[str]:
        if field != _MEMBERS:
            return names
        nodes = [parse_input(name)[0] for name in names]
        kept = [name for name, node in zip(names, nodes, strict=True) if node in new or node not in old]
        return kept + [name for node in dict.fromkeys(nodes) for name in added.get(node, ())]

    _visit(shell, members)


def captured_tensors(shell: MetaGraphDef) -> dict[str, list[str]]:
    """By function, the tensors in it that a saved custom gradient reads."""
    found: dict[str, list[str]] = {}
    for node in shell.object_graph_def.nodes:
        if node.WhichOneof("kind") == "captured_tensor":
            found.setdefault(node.captured_tensor.concrete_function, []).append(node.captured_tensor.name)
    return found


def collection_protos(key: str, collection: Any) -> Iterator[tuple[int, Any]]:
    """The position and message of each item in a collection that holds messages of a known type."""
    kind = collection.WhichOneof("kind")
    message_type = _tf.get_collection_proto_type(key) if kind == "bytes_list" else AssetFileDef
    for position, item in enumerate(
        getattr(collection, kind).value if kind in ("bytes_list", "any_list") else ()
    ):
        if message_type is not None and (kind == "bytes_list" or item.Is(AssetFileDef.DESCRIPTOR)):
            try:
                yield position, message_type.FromString(getattr(item, "value", item))
            except DecodeError:
                continue  # a user's own bytes, under a key that TensorFlow also uses


def _visit(shell: MetaGraphDef, visitor: Visitor) -> None:
    for message in (
        *(shell.signature_def[key] for key in sorted(shell.signature_def)),
        *shell.asset_file_def,
    ):
        _visit_message(message, visitor)
    _visit_message(shell.saver_def, visitor)
    for key in sorted(shell.collection_def):
        collection = shell.collection_def[key]
        if collection.HasField("node_list"):
            _visit_message(collection.node_list, visitor)
        for position, message in collection_protos(key, collection):
            if not _visit_message(message, visitor):
                continue
            if collection.HasField("bytes_list"):
                collection.bytes_list.value[position] = message.SerializeToString(deterministic=True)
            else:
                collection.any_list.value[position].value = message.SerializeToString(deterministic=True)


def _visit_message(message: Any, visitor: Visitor) -> bool:
    """Visit every string in a message, and tell whether any changed."""
    changed = False
    for field, value in message.ListFields():
        if field.name in _NOT_NODES or field.name in ("tensor_shape", "type_spec", "defaults"):
            continue
        if field.name == "external_values":
            old = [text for key in sorted(value) for text in (key, value[key])]
            new = visitor(field.name, old)
            if new != old:
                changed = True
                value.clear()
                value.update(zip(new[::2], new[1::2], strict=True))
        elif field.message_type is not None:
            inner = [value] if hasattr(value, "ListFields") else value
            inner = [value[key] for key in sorted(value)] if isinstance(value, Mapping) else inner
            changed |= any([_visit_message(item, visitor) for item in inner])  # noqa: C419 (visit them all)
        elif field.type == field.TYPE_STRING:
            old = [value] if isinstance(value, str) else list(value)
            new = visitor(field.name, old)
            changed |= new != old
            if isinstance(value, str):
                setattr(message, field.name, new[0])
            else:
                value[:] = new
    return changed
