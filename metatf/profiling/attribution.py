"""Attributes each kernel to the user's graph: to a node, a scope, and the labels of the ops in it."""

from __future__ import annotations

import graphlib
import re
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from metatf.meta.terms import LABEL, reachable
from metatf.ops import traits, versions_of
from metatf.ops.families import UNARY
from metatf.profiling.call_tree import CallTree, OpInstance
from metatf.profiling.kernels import XLA, Kernel

RUNTIME = "(runtime)"
"""The one row for the kernels that TensorFlow adds to pass arguments and to run branches and loops."""

_RUNTIME_TYPES = traits.FLOW | {"Identity", "IdentityN", "NoOp", "Const"}
_TRANSFER = re.compile(r"_(Device|Host)?(Arg|Retval|Send|Recv)")
_ONEDNN = re.compile(r"^_Mkl(Native|Eager)?")
_POSSIBLE_PARTS = {
    "_UnaryOpsComposition": UNARY,
    "_MklSwish": {"Mul", "Sigmoid"},
    "_MklFusedMish": {"Mul", "Softplus", "Tanh"},
}
"""The op types that can be fused into these kernels, whose own types do not tell."""
_RENAMED_FUNCTION = re.compile(r"^__inference_(.+)_\d+$|^(.+?)_specialized_for_.*")
"""Finds a function's own name in the one that Grappler, or loading a SavedModel, gives it."""
_MAX_PARTS = 64
"""More ops than any kernel fuses."""


class Attribution(NamedTuple):
    """The rows that a kernel's time goes to. `path` is the node's name in its scopes."""

    node: str
    type: str
    path: str
    is_call: bool = True
    """False for a further kernel of a call that is already counted."""


class TypeLabels(NamedTuple):
    """The types to report: by op type, and by the function and name of an op."""

    types: Mapping[str, str]
    nodes: Mapping[tuple[str | None, str], str]

    def of(self, instance: OpInstance) -> str | None:
        attr = instance.op.node_def.attr
        written = attr[LABEL] if attr.has(LABEL) else None
        label = self.nodes.get((instance.frame.body.function, instance.op.name))
        return label or self.types.get(written or "") or self.types.get(instance.op.type) or written

    def of_kernel(self, kernel_type: str) -> str:
        plain = _ONEDNN.sub("", kernel_type)
        return self.types.get(plain, plain)


def attribute(kernels: Sequence[Kernel], tree: CallTree, labels: TypeLabels) -> list[Attribution]:
    """The attribution of each kernel. `kernels` must be sorted by their starts."""
    located = _locate({(kernel.node, kernel.type): None for kernel in kernels}, tree)
    ran = {instance.name for instances in located.values() for instance in instances}
    attributor = _Attributor(tree, labels, ran)
    attributions = {key: attributor.of(*key, instances) for key, instances in located.items()}
    # What `rename_type` wraps in a function runs as two kernels: the call, and one named as the function.
    calls: defaultdict[str, deque[Attribution]] = defaultdict(deque)
    result = []
    for kernel in kernels:
        key = kernel.node, kernel.type
        waiting = None if located[key] else calls.get(kernel.node.rpartition("/")[2])
        result.append(waiting.popleft()._replace(is_call=False) if waiting else attributions[key])
        if any(instance.op.op_def.schema.is_function for instance in located[key]):
            calls[_RENAMED_FUNCTION.sub(r"\1\2", kernel.type)].append(attributions[key])
    return result


def _locate(kernels: Iterable[tuple[str, str]], tree: CallTree) -> dict[tuple[str, str], list[OpInstance]]:
    """The candidate ops for each node name and type. Functions that are not inlined may share names."""
    located: dict[tuple[str, str], list[OpInstance]] = {key: [] for key in kernels}
    by_own_name = defaultdict(list)
    for node, kernel_type in located:
        by_own_name[node.partition("/")[0]].append((node, kernel_type))
    frames, entered = [tree.main], set()
    for frame in frames:
        starts = {name.partition("/")[0] for name in frame.body.by_name} | {"ArithmeticOptimizer"}
        for node, kernel_type in (key for start in sorted(starts) for key in by_own_name.get(start, ())):
            instance = None if _TRANSFER.fullmatch(kernel_type) else tree.locate(frame, node)
            if instance is None:
                continue
            located[node, kernel_type].append(instance)
            runs_functions = kernel_type == instance.op.type and not _is_compiled(kernel_type, instance)
            for callee in tree.frames_of(instance) if runs_functions else ():
                if callee.body not in entered:
                    entered.add(callee.body)
                    frames.append(callee)
    for (_, kernel_type), instances in located.items():
        instances[:] = [instance for instance in instances if _is_plain(kernel_type, instance)] or instances
    return located


def _is_plain(kernel_type: str, instance: OpInstance) -> bool:
    """Whether a kernel runs just the op as it is written, neither fused nor replaced."""
    plain = _ONEDNN.sub("", kernel_type).partition("_specialized_for_")[0]
    return plain.lstrip("_") in versions_of(instance.op.type.lstrip("_"))


def _is_compiled(kernel_type: str, instance: OpInstance) -> bool:
    is_marked = instance.op.type in traits.CALLS and instance.op.node_def.attr.get("_XlaMustCompile")
    return kernel_type in (XLA, "_XlaCompile", "_XlaRun") or bool(is_marked)


class _Attributor(NamedTuple):
    """Names the kernels of one trace. `ran` holds the names of the ops that have a kernel of their own."""

    tree: CallTree
    labels: TypeLabels
    ran: Container[str]

    def of(self, node: str, kernel_type: str, candidates: list[OpInstance]) -> Attribution:
        if not candidates:
            if _TRANSFER.fullmatch(kernel_type) or (kernel_type in _RUNTIME_TYPES and node != kernel_type):
                return Attribution(RUNTIME, RUNTIME, f"{RUNTIME}/")
            return Attribution(node, self.labels.of_kernel(kernel_type), node)
        types = dict.fromkeys(self._type(kernel_type, instance) for instance in candidates)
        name, path = (candidates[0].name, candidates[0].path) if len(candidates) == 1 else (node, node)
        return Attribution(name, "|".join(types), path)

    def _type(self, kernel_type: str, instance: OpInstance) -> str:
        label = self.labels.of(instance)
        if _is_compiled(kernel_type, instance):
            return label or XLA
        if _is_plain(kernel_type, instance):
            return label or instance.op.type
        parts = self._parts(kernel_type, instance, _POSSIBLE_PARTS.get(kernel_type))
        # Grappler may have made the fused ops out of others, such as a `Log1p` out of a sum and a `Log`.
        if len(parts) < 2 and kernel_type in _POSSIBLE_PARTS:
            parts = self._parts(kernel_type, instance, None)
        if len(parts) > 1:
            return "+".join(self.labels.of(part) or part.op.type for part in parts)
        return label or self.labels.of_kernel(kernel_type)  # Grappler replaced the op by another

    def _parts(self, kernel_type: str, last: OpInstance, allowed: Container[str] | None) -> list[OpInstance]:
        """The ops that are fused into a kernel, inputs first. The trace names only the `last` of them.

        The candidates are the ops before it that ran no kernel of their own. Folded constants and merged
        duplicates ran none either, so a part must also follow a *head*: an op that the kernel's type
        mentions. Without a head, it must follow a value that some other kernel computed.
        """
        heads: dict[str, str] = {}
        sources: set[str] = set()
        inputs: dict[str, list[str]] = {}
        found = {last.name: last}
        pending = [(last, False)]
        for part, is_past_head in pending:
            op_type = part.op.type
            is_head = _mentions(kernel_type, op_type) and heads.setdefault(op_type, part.name) == part.name
            if is_past_head and not is_head:
                continue
            producers = [self.tree.producer(part.frame, tensor) for tensor in part.op.flat]
            inputs[part.name] = [producer.name for producer in producers]
            for producer in producers:
                may_join = allowed is None or producer.op.type in allowed
                if producer.name in self.ran or not (may_join and producer.op.op_def.schema.pure):
                    sources.add(part.name)
                elif producer.name not in found and len(found) < _MAX_PARTS:
                    found[producer.name] = producer
                    pending.append((producer, is_head))
        starts = heads.values() or (sources if kernel_type.startswith("_") else ())
        parts = set(reachable(starts, lambda name: [it for it in inputs if name in inputs[it]], key=str))
        graph = {name: [other for other in inputs[name] if other in parts] for name in found if name in parts}
        return [found[name] for name in graphlib.TopologicalSorter(graph).static_order()]


def _mentions(kernel_type: str, op_type: str) -> bool:
    """Whether a kernel's type holds an op's as a word. `_FusedMatMul` mentions `MatMul`, but not `Mul`."""
    words = _ONEDNN.sub("", kernel_type).lstrip("_").split("With")
    stems = {re.sub(r"^Fused|(V\d|Ex)$", "", word) for word in words}
    return re.sub(r"^Fused|V\d$", "", op_type) in stems
