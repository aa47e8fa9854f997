"""`rename_type`: a rule that gives ops a type name of the user's own."""

from __future__ import annotations

import re

from metatf._tf import registered_op_def
from metatf.errors import TermError, warn
from metatf.meta import TFlowMetaOperator, var
from metatf.meta.convert import describe
from metatf.meta.terms import LABEL, Op, Term, Value, op_of, with_node
from metatf.profiling import wrappers
from metatf.rewriting import Match, Rule


def checked_label(label: object) -> str:
    if not (isinstance(label, str) and label.strip() and label.isprintable()):
        raise TermError(f"A label is a line of text, not {label!r}.")
    return label


def rename_type(type_or_pattern: str | Term, new_type: str, *, as_function: bool = False) -> Rule:
    """A rule that gives ops a type name of your own, which stays with the graph.

    The name is a label on the node. It costs nothing at run time, is saved with the graph, and shows in
    `tf_dprint`, `draw` and `profile`. Patterns still see the op's real type. Of several such rules in one
    `rewrite` the first that matches holds; a later `rewrite` may label the op anew.

    Args:
        type_or_pattern: An op type such as `"MatMul"`, or a pattern, which labels the op that it ends in.
        new_type: The name.
        as_function: Really change the type, for tools such as `tf.compat.v1.profiler`: the op becomes a call
            of a library function named `new_type`. Each further set of attrs needs a function of its own,
            named `new_type_1` and so on. TensorFlow no longer fuses the op, and patterns no longer match it.

    Raises:
        TermError: if there is no such op type, or `new_type` cannot be a name.
    """
    checked_label(new_type)
    if as_function and not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", new_type):
        raise TermError(f"A function's name is a letter and then letters, digits or '_', not {new_type!r}.")
    if as_function and registered_op_def(new_type):
        raise TermError(f"TensorFlow has an op named {new_type!r}, so no function can have that name.")
    if isinstance(type_or_pattern, tuple):
        raise TermError("rename_type takes one type or pattern. Join several with `patterns.any_of`.")
    pattern = type_or_pattern
    if isinstance(pattern, str):
        pattern = Op(TFlowMetaOperator.get_metaopdef(pattern), var(), var())

    def renamed(match: Match) -> Value | None:
        op = op_of(match.root)
        if match.function is not None and match.function == op.name:
            return None  # the op inside a function that `as_function` made
        # Remember the labelled ops in the memo that all rules share, or two rules would relabel one forever.
        labelled = match.memo.setdefault(LABEL, {})
        if _key(op) in labelled:
            return None
        new = with_node(op, op.node_def.replace(attr=op.node_def.attr.updated({LABEL: new_type})))
        if as_function and (obstacle := wrappers.obstacle(op)):
            message = f"{describe(op)} gets the label {new_type!r}, but cannot become a function: {obstacle}."
            warn(message)
        elif as_function:
            new = wrappers.wrapped(new, new_type, match)
        elif op.node_def.attr.get(LABEL) == new_type:
            labelled[_key(op)] = op.node_def.attr
        labelled[_key(new)] = new.node_def.attr  # kept alive, since the key holds its `id`
        return new if match.root is op else new.output(match.root.value_index)

    return Rule(pattern, renamed, name=f"rename_type({type_or_pattern!r}, {new_type!r})", same_gradient=True)


def _key(op: Op) -> tuple[int, str | None]:
    """What stays the same while an op is rebuilt over new inputs."""
    return id(op.node_def.attr), op.node_def.name
