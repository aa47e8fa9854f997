"""The one pass that applies the workarounds. Every edited body goes through it just before it is written.

So no rule or edit needs to know of TensorFlow's faults, and a user's are as safe as the library's.
"""

from __future__ import annotations

from collections.abc import Iterable

from metatf.graph.program.body import Body
from metatf.graph.program.workarounds.argument_effects import with_effects_of_arguments
from metatf.graph.program.workarounds.barriers import BodyEdit, with_barriers
from metatf.graph.program.workarounds.control_flow import (
    with_distinct_arguments,
    with_loops_waiting_through_inputs,
)
from metatf.graph.program.workarounds.exact_differences import regrouped_differences
from metatf.graph.program.workarounds.fused_kernels import bad_fusions, transposes_passed_in
from metatf.graph.program.workarounds.repeated_terms import repeated_terms

_NEED_A_BARRIER = (regrouped_differences, repeated_terms, bad_fusions, transposes_passed_in)
"""Each gives the operands that Grappler would treat wrongly, as an op and the position of its input."""


def with_workarounds(new: Body, old: Body, old_functions: Iterable[Body]) -> Body:
    """`new`, an edit of `old`, in a form that TensorFlow runs and differentiates as it is written.

    `old_functions` gives the functions that `old` calls. They are read only if a workaround needs them.
    """
    edit = BodyEdit(with_effects_of_arguments(new, old), old, old_functions)
    body = with_barriers(edit.new, [operand for find in _NEED_A_BARRIER for operand in find(edit)])
    return with_loops_waiting_through_inputs(with_distinct_arguments(body), old)
