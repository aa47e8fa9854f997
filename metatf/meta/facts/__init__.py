"""What is known of a tensor without running it: its dtype, its sizes, open ones too, and its value."""

from metatf.meta.facts.inference import infer
from metatf.meta.facts.queries import (
    covers,
    dims_of,
    element_count,
    elements_of,
    facts_of,
    facts_of_outputs,
    family_of,
    fill_of,
    flops_of,
    mark_fed,
    problem_of,
    same_shape,
    shapes_of,
    sizes_of,
    stand_in,
    value_of,
)
from metatf.ops.facts import Facts, Rejected, merge
from metatf.ops.sizes import Dims, Size, Symbolic, product, quotient

__all__ = [
    "Dims",
    "Facts",
    "Rejected",
    "Size",
    "Symbolic",
    "covers",
    "dims_of",
    "element_count",
    "elements_of",
    "facts_of",
    "facts_of_outputs",
    "family_of",
    "fill_of",
    "flops_of",
    "infer",
    "mark_fed",
    "merge",
    "problem_of",
    "product",
    "quotient",
    "same_shape",
    "shapes_of",
    "sizes_of",
    "stand_in",
    "value_of",
]
