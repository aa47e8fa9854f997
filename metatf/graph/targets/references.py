"""The places outside its nodes where a `MetaGraphDef` names them: signatures, savers, assets, collections."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping

from google.protobuf.message import DecodeError, Message
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef, CollectionDef, MetaGraphDef

from metatf import _tf
from metatf.graph.targets.protos import serialized
from metatf.meta.convert.reading import parse_input
from metatf.meta.terms.core import Op

DERIVED = "__inference_metatf_"
"""The prefix of the name of a function that is derived from the main graph, for `tf.saved_model.load`."""
FROZEN = "__inference_frozen_"
"""The prefix of the name of a saved function's frozen copy."""

ASSETS_COLLECTION = "saved_model_assets"

_NOT_NODES = frozenset(["context_name", "filename", "full_name", "method_name"])
_MEMBERS = "values"
"""The field in which a cond or while context lists all that is inside it. Those nodes are not outputs."""

Visitor = Callable[[str, list[str]], list[str]]
"""Given a field's name and the strings in it, returns the strings to put there."""


def pinned_names(shell: MetaGraphDef) -> list[str]:
    """The nodes and tensors that must stay. A few of these strings may name neither."""
    return list(dict.fromkeys([*_names_in(shell, but_in=_MEMBERS), *captured_constants(shell)]))


def captured_constants(shell: MetaGraphDef) -> list[str]:
    """The nodes whose values `tf.saved_model.load` reads by name, and gives to the exporter's functions."""
    objects = shell.object_graph_def
    functions = objects.concrete_functions
    bound = {at for name in functions if not name.startswith(DERIVED) for at in functions[name].bound_inputs}
    nodes = [objects.nodes[at] for at in sorted(bound) if 0 <= at < len(objects.nodes)]
    return [node.constant.operation for node in nodes if node.HasField("constant")]


def fed_nodes(shell: MetaGraphDef) -> set[str]:
    """The nodes that are given a value from outside when the model is loaded or served."""
    infos = [info for signature in shell.signature_def.values() for info in signature.inputs.values()]
    names = [name for info in (*infos, *assets_of(shell)) for name in _names_in(info)]
    return {parse_input(name)[0] for name in (shell.saver_def.filename_tensor_name, *names) if name}


def assets_of(shell: MetaGraphDef) -> list[AssetFileDef]:
    """The files that the loaders feed to the graph. Older models list them in a collection."""
    items = [item for key, each in shell.collection_def.items() for _, item in collection_protos(key, each)]
    return [*shell.asset_file_def, *(item for item in items if isinstance(item, AssetFileDef))]


def renamed(text: str, new_names: Mapping[str, str]) -> str:
    """The name of a node, a tensor or a control input, after some nodes are renamed."""
    node, _ = parse_input(text)
    return text.replace(node, new_names.get(node, node), 1)


def rename_references(shell: MetaGraphDef, new_names: Mapping[str, str]) -> None:
    """Make `shell` follow the renamed nodes of its main graph."""
    _visit(shell, lambda _, names: [renamed(name, new_names) for name in names])
    for node in shell.object_graph_def.nodes:
        if node.HasField("constant"):
            node.constant.operation = renamed(node.constant.operation, new_names)


def drop_dangling(shell: MetaGraphDef, gone: Collection[str]) -> None:
    """Remove from the collections of `shell` each item that names a node that has gone."""

    def dangles(message: Message) -> bool:
        return any(parse_input(name)[0] in gone for name in _names_in(message))

    for key, collection in list(shell.collection_def.items()):
        kind = collection.WhichOneof("kind")
        items = getattr(collection, kind).value if kind else []
        if kind == "node_list":
            dangling = [at for at, name in enumerate(items) if parse_input(name)[0] in gone]
        else:
            dangling = [at for at, message in collection_protos(key, collection) if dangles(message)]
        for position in reversed(dangling):
            del items[position]
        if dangling and not items:
            del shell.collection_def[key]


def _names_in(message: Message, but_in: str | None = None) -> list[str]:
    """The strings of a shell or a part of one that may name nodes, but for those in one field."""
    found: list[str] = []

    def collect(field: str, names: list[str]) -> list[str]:
        found.extend(() if field == but_in else names)
        return names

    (_visit if isinstance(message, MetaGraphDef) else _visit_message)(message, collect)
    return found


def update_contexts(shell: MetaGraphDef, old: Mapping[str, Op], new: Mapping[str, Op]) -> None:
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


def collection_protos(key: str, collection: CollectionDef) -> Iterator[tuple[int, Message]]:
    """The position and message of each item in a collection that holds messages of a known type."""
    kind = collection.WhichOneof("kind")
    message_type = _tf.get_collection_proto_type(key) if kind == "bytes_list" else AssetFileDef
    items = getattr(collection, kind).value if kind in ("bytes_list", "any_list") else ()
    for position, item in enumerate(items):
        if message_type is not None and (kind == "bytes_list" or item.Is(AssetFileDef.DESCRIPTOR)):
            try:
                yield position, message_type.FromString(getattr(item, "value", item))
            except DecodeError:
                continue  # a user's own bytes, under a key that TensorFlow also uses


def _visit(shell: MetaGraphDef, visitor: Visitor) -> None:
    """Pass each string of `shell` that may name a node through `visitor`, and store what that returns."""
    signatures = [shell.signature_def[key] for key in sorted(shell.signature_def)]
    for message in (*signatures, *shell.asset_file_def, shell.saver_def):
        _visit_message(message, visitor)
    for key in sorted(shell.collection_def):
        collection = shell.collection_def[key]
        if collection.HasField("node_list"):
            _visit_message(collection.node_list, visitor)
        for position, message in collection_protos(key, collection):
            if not _visit_message(message, visitor):
                continue
            if collection.HasField("bytes_list"):
                collection.bytes_list.value[position] = serialized(message)
            else:
                collection.any_list.value[position].value = serialized(message)


def _visit_message(message: Message, visitor: Visitor) -> bool:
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
