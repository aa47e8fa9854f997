"""Says what each kernel is in the user's terms: its node, its scope, and the labels of the ops in it."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from metatf.meta.terms.attrs import LABEL
from metatf.ops import traits
from metatf.profiling.places import CallTree, Place
from metatf.profiling.timing import XLA, Kernel

RUNTIME = "(runtime)"
"""The one row for the kernels that TensorFlow adds to pass arguments and to run branches and loops."""

_PLUMBING = traits.FLOW | {"Identity", "IdentityN", "NoOp", "Const"}
_TRANSFER = re.compile(r"_(Device|Host)?(Arg|Retval|Send|Recv)")
_ONEDNN = re.compile(r"^_Mkl(Native|Eager)?")
_MADE_OF = {
    "_UnaryOpsComposition": traits.SHAPE_PRESERVING,
    "_MklSwish": {"Mul", "Sigmoid"},
    "_MklFusedMish": {"Mul", "Softplus", "Tanh"},
}
"""The ops that can be in these kernels, whose types name no op."""
_RENAMED_FUNCTION = re.compile(r"^__inference_(.+)_\d+$|^(.+?)_specialized_for_.*")
"""What loading a SavedModel, or Grappler, makes of a function's name."""
_REACH = 64
"""More ops than any kernel fuses."""


class Credit(NamedTuple):
    """The rows that a kernel's time goes to. `path` is the node's name in its scopes."""

    node: str
    type: str
    path: str
    is_call: bool = True
    """False for the rest of a call that is already counted."""


class Labels(NamedTuple):
    """The types to report: by op type, and by the function and name of an op."""

    types: Mapping[str, str]
    nodes: Mapping[tuple[str | None, str], str]

    def of(self, place: Place) -> str | None:
        attr = place.op.node_def.attr
        written = attr[LABEL] if attr.has(LABEL) else None
        label = self.nodes.get((place.frame.body.function, place.op.name))
        return label or self.types.get(written or "") or self.types.get(place.op.type) or written


def attribute(kernels: Sequence[Kernel], tree: CallTree, labels: Labels) -> list[Credit]:
    """The credit for each kernel. They come in the order of their starts."""
    located = _locate({(kernel.node, kernel.type): None for kernel in kernels}, tree)
    ran = {place.name for places in located.values() for place in places}
    credits = {key: _credit(*key, places, tree, labels, ran) for key, places in located.items()}
    # What `rename_type` wraps in a function runs as two kernels: the call, and one named as the function.
    calls: defaultdict[str, deque[Credit]] = defaultdict(deque)
    result = []
    for kernel in kernels:
        key = kernel.node, kernel.type
        waiting = None if located[key] else calls.get(kernel.node.rpartition("/")[2])
        result.append(waiting.popleft()._replace(is_call=False) if waiting else credits[key])
        if any(place.op.op_def.schema.is_function for place in located[key]):
            calls[_RENAMED_FUNCTION.sub(r"\1\2", kernel.type)].append(credits[key])
    return result


def _locate(kernels: Iterable[tuple[str, str]], tree: CallTree) -> dict[tuple[str, str], list[Place]]:
    """The ops that each node name and type may be. A function that is not inlined reports bare names."""
    located: dict[tuple[str, str], list[Place]] = {key: [] for key in kernels}
    by_own_name = defaultdict(list)
    for node, kernel_type in located:
        by_own_name[node.partition("/")[0]].append((node, kernel_type))
    frames, entered = [tree.main], set()
    for frame in frames:
        starts = {name.partition("/")[0] for name in frame.body.by_name} | {"ArithmeticOptimizer"}
        for node, kernel_type in (key for start in sorted(starts) for key in by_own_name.get(start, ())):
            place = None if _TRANSFER.fullmatch(kernel_type) else tree.locate(frame, node)
            if place is None:
                continue
            located[node, kernel_type].append(place)
            runs_functions = kernel_type == place.op.type and not _is_compiled(kernel_type, place)
            for callee in tree.frames_of(place) if runs_functions else ():
                if callee.body not in entered:
                    entered.add(callee.body)
                    frames.append(callee)
    for (_, kernel_type), places in located.items():
        places[:] = [place for place in places if _is_plain(kernel_type, place)] or places
    return located


def _is_plain(kernel_type: str, place: Place) -> bool:
    """Whether a kernel is that of the op as it is written."""
    plain = _ONEDNN.sub("", kernel_type).partition("_specialized_for_")[0]
    return plain.lstrip("_") in traits.versions_of(place.op.type.lstrip("_"))


def _is_compiled(kernel_type: str, place: Place) -> bool:
    is_marked = place.op.type in traits.CALLS and place.op.node_def.attr.get("_XlaMustCompile")
    return kernel_type in (XLA, "_XlaCompile", "_XlaRun") or bool(is_marked)


def _credit(
    node: str, kernel_type: str, places: list[Place], tree: CallTree, labels: Labels, ran: Container[str]
) -> Credit:
    if not places:
        if _TRANSFER.fullmatch(kernel_type) or (kernel_type in _PLUMBING and node != kernel_type):
            return Credit(RUNTIME, RUNTIME, f"{RUNTIME}/")
        plain = _ONEDNN.sub("", kernel_type)
        return Credit(node, labels.types.get(plain, plain), node)
    types = dict.fromkeys(_type_of(kernel_type, place, tree, labels, ran) for place in places)
    name, path = (places[0].name, places[0].path) if len(places) == 1 else (node, node)
    return Credit(name, "|".join(types), path)


def _type_of(kernel_type: str, place: Place, tree: CallTree, labels: Labels, ran: Container[str]) -> str:
    if _is_compiled(kernel_type, place):
        return labels.of(place) or XLA
    if _is_plain(kernel_type, place):
        return labels.of(place) or place.op.type
    parts = _parts(kernel_type, place, tree, ran, _MADE_OF.get(kernel_type))
    if (
        len(parts) < 2 and kernel_type in _MADE_OF
    ):  # Grappler made the others, as `Log1p` of a sum and a `Log`
        parts = _parts(kernel_type, place, tree, ran, None)
    if len(parts) > 1:
        return "+".join(labels.of(part) or part.op.type for part in parts)
    plain = _ONEDNN.sub("", kernel_type)  # Grappler put another op in its place
    return labels.of(place) or labels.types.get(plain, plain)


def _parts(
    kernel_type: str, last: Place, tree: CallTree, ran: Container[str], allowed: Container[str] | None
) -> list[Place]:
    """The ops that a kernel does the work of, inputs first. It has the name of the last of them.

    The others are ops before it that had no kernel of their own. So are folded constants and merged
    duplicates, which is why a part has to lie on the way to an op that the kernel's type names, such as the
    `Conv2D` of `_FusedConv2D`, or failing that to a value that is computed.
    """
    heads: dict[str, str] = {}
    sources: set[str] = set()
    inputs: dict[str, list[str]] = {}
    found = {last.name: last}
    pending = [(last, False)]
    for place, is_past_head in pending:
        op_type = place.op.type
        is_head = _names(kernel_type, op_type) and heads.setdefault(op_type, place.name) == place.name
        if is_past_head and not is_head:
            continue
        producers = [tree.producer(place.frame, tensor) for tensor in place.op.flat]
        inputs[place.name] = [producer.name for producer in producers]
        for producer in producers:
            may_join = allowed is None or producer.op.type in allowed
            if producer.name in ran or not (may_join and producer.op.op_def.schema.pure):
                sources.add(place.name)
            elif producer.name not in found and len(found) < _REACH:
                found[producer.name] = producer
                pending.append((producer, is_head))
    parts = dict.fromkeys(heads.values() or (sources if kernel_type.startswith("_") else ()))
    while more := [
        name for name in inputs if name not in parts and not parts.keys().isdisjoint(inputs[name])
    ]:
        parts |= dict.fromkeys(more)
    ordered: dict[str, Place] = {}
    while ready := [
        name
        for name in found
        if name in parts and name not in ordered and all(n in ordered or n not in parts for n in inputs[name])
    ]:
        ordered |= {name: found[name] for name in ready}
    return list(ordered.values())


def _names(kernel_type: str, op_type: str) -> bool:
    """Whether a kernel's type names an op's: `_PadWithConv2D` names `Pad`, but `_FusedMatMul` not `Mul`."""
    words = _ONEDNN.sub("", kernel_type).lstrip("_").split("With")
    stems = {re.sub(r"^Fused|(V\d|Ex)$", "", word) for word in words}
    return re.sub(r"^Fused|V\d$", "", op_type) in stems
