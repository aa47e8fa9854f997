"""The interface for writing a pass: programs and their bodies, traversal, facts, and rebuilding.

These names are supported, like those of `metatf` itself.
"""

from metatf.graph.program.body import Body, Editor, map_ops, tidied
from metatf.graph.program.places import Place
from metatf.graph.program.program import Program, Signature
from metatf.graph.targets.kinds import bodies_of, edit, map_bodies, programs_of
from metatf.graph.targets.types import Target
from metatf.meta.facts import dims_of, same_shape, sizes_of, value_of
from metatf.meta.terms.core import Op, Tensor, Value, op_of
from metatf.meta.terms.keys import identity_of, value_key
from metatf.meta.terms.rebuilding import rebuilt
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.types import Term
from metatf.rewriting.safety import is_pure_value

__all__ = [
    "Body", "Editor", "Op", "Place", "Program", "Signature", "Target", "Tensor", "Term", "Value", "bodies_of",
    "dims_of", "edit", "identity_of", "is_pure_value", "map_bodies", "map_ops", "op_of", "postorder",
    "programs_of", "rebuilt", "same_shape", "sizes_of", "tidied", "value_key", "value_of",
]  # fmt: skip
