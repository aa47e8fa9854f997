"""The interface for a pass or a new op: bodies, traversal, facts, op families and rebuilding.

These names are supported, like those of `metatf` itself.
"""

from metatf.errors import printable
from metatf.graph.program import (
    Body,
    Editor,
    Place,
    Program,
    Signature,
    map_ops,
    reason_not_to_inline,
    tidied,
)
from metatf.graph.targets import Target, bodies_of, edit, map_bodies, programs_of
from metatf.meta.convert import called_function
from metatf.meta.convert.eager import eagerly
from metatf.meta.facts import (
    Size,
    Symbolic,
    covers,
    dims_of,
    elements_of,
    family_of,
    fill_of,
    same_shape,
    sizes_of,
    value_of,
)
from metatf.meta.terms import (
    Op,
    Tensor,
    TensorTerm,
    Term,
    Value,
    behind_identities,
    constant_value,
    identity_of,
    is_same,
    op_of,
    postorder,
    rebuilt,
    retyped,
    value_key,
    with_inputs,
    with_node,
)
from metatf.ops.families import (
    Contraction,
    Convolution,
    DiagonalMatrix,
    DiagonalPart,
    Elementwise,
    Family,
    Gather,
    Indexing,
    Reduction,
    Repeat,
    Reshape,
    Slice,
    TransposedConvolution,
)
from metatf.rewriting.functions import Functions
from metatf.rewriting.safety import is_pure_value

__all__ = [
    "Body", "Contraction", "Convolution", "DiagonalMatrix", "DiagonalPart", "Editor", "Elementwise",
    "Family", "Functions", "Gather", "Indexing", "Op", "Place", "Program", "Reduction", "Repeat", "Reshape",
    "Signature", "Size", "Slice", "Symbolic", "Target", "Tensor", "TensorTerm", "Term",
    "TransposedConvolution", "Value", "behind_identities", "bodies_of", "called_function", "constant_value",
    "covers", "dims_of", "eagerly", "edit", "elements_of", "family_of", "fill_of", "identity_of",
    "is_pure_value", "is_same", "map_bodies", "map_ops", "op_of", "postorder", "printable", "programs_of",
    "reason_not_to_inline", "rebuilt", "retyped", "same_shape", "sizes_of", "tidied", "value_key",
    "value_of", "with_inputs", "with_node",
]  # fmt: skip
