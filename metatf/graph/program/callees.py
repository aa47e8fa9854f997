"""Which types of op run inside the functions that an op calls."""

from __future__ import annotations

from collections.abc import Mapping

from metatf.meta.convert.functions import definitions
from metatf.meta.terms.core import Op
from metatf.meta.terms.symbol import TFlowMetaOpDef


class Callees:
    """Tells what the functions of an op contain. It reads each function once."""

    def __init__(self) -> None:
        self._types: dict[int, tuple[frozenset[str], object]] = {}

    def types_inside(self, op: Op) -> frozenset[str]:
        """The types of op in the functions that `op` calls, however indirectly."""
        if not op.op_def.schema.may_call:
            return frozenset()
        library = op.node_def.library or {}
        return frozenset().union(*(self._of_function(name, library) for name in op.node_def.callees()))

    def hides_state(self, op: Op) -> bool:
        """Whether a function that `op` calls draws or has state, which the type of a call need not show."""
        return any(TFlowMetaOpDef(name).schema.stateful for name in self.types_inside(op))

    def hides_an_effect(self, op: Op) -> bool:
        """Whether a function that `op` calls assigns, asserts or prints, rather than only reads or draws."""
        schemas = (TFlowMetaOpDef(name).schema for name in self.types_inside(op))
        return any(schema.has_effect and not schema.function_attrs for schema in schemas)

    def _of_function(self, name: str, library: Mapping[str, object]) -> frozenset[str]:
        entry = library[name]
        if id(entry) not in self._types:
            functions = definitions(library, [name])
            types = {node.op for function in functions.values() for node in function.node_def}
            self._types[id(entry)] = frozenset(types - functions.keys()), entry
        return self._types[id(entry)][0]
