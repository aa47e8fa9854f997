"""Terms to `NodeDef`s, in bulk."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef

from metatf.meta.terms import loops
from metatf.meta.terms.core import Op, Tensor

_OWN_NAME = attrgetter("node_def.name")


class Names:
    """Hands out node names that differ from each other and from those already taken."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self.taken = set(taken)
        self._suffixes: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self._suffixes[wanted] = suffix = self._suffixes.get(wanted, 0) + 1
            name = f"{wanted}_{suffix}"
        self.taken.add(name)
        return name


def assign_names(ops: Sequence[Op], first: Iterable[Op] = ()) -> dict[int, str]:
    """A distinct name for each op, by identity: its own where possible, with `first` served first."""
    names, assigned = Names(), {}
    nodes = loops.without_markers(ops)
    for op in (*first, *nodes):
        name = op.node_def.name
        if name is not None and name not in names.taken:
            assigned[id(op)] = names.claim(name)
    if len(assigned) < len(nodes):
        for op in nodes:
            if id(op) not in assigned:
                assigned[id(op)] = names.claim(op.node_def.name or op.type.lstrip("_"))
    return assigned


class NodeWriter:
    """Writes ops under the given names, or else their own. `port` spells an input for a function's body."""

    def __init__(
        self, names: dict[int, str] | None = None, port: Callable[[Tensor], str] | None = None
    ) -> None:
        self.name_of: Callable[[Op], str] = _OWN_NAME if names is None else lambda op: names[id(op)]
        self.port = port

    def write(self, node: NodeDef, op: Op) -> None:
        """Fill an empty `node` with `op`."""
        op.node_def.attr.write(node)
        self._write_all_but_attrs(node, op)

    def write_without_weights(self, node: NodeDef, op: Op) -> Mapping[str, AttrValue | np.ndarray]:
        """Fill an empty `node` with all of `op` but its large attrs, and return those."""
        self._write_all_but_attrs(node, op)
        return op.node_def.attr.write_small(node)

    def _write_all_but_attrs(self, node: NodeDef, op: Op) -> None:
        name_of, node_def = self.name_of, op.node_def
        inputs = []
        for tensor in op.flat:
            source, index = tensor.op, tensor.value_index
            if self.port is not None:
                inputs.append(self.port(tensor))
            elif source.op_def is loops.BACK_EDGE:
                inputs.append(source.node_def.attr["source"])
            elif index or len(inputs) in node_def.spelling:
                inputs.append(f"{name_of(source)}:{index}")
            else:
                inputs.append(name_of(source))
        if op.control_inputs:
            inputs += [f"^{name_of(source)}" for source in loops.without_markers(op.control_inputs)]
        node.name = name_of(op)
        node.op = op.type
        node.input.extend(inputs)
        if node_def.device:
            node.device = node_def.device
        if node_def.extra:
            node.MergeFromString(node_def.extra)
