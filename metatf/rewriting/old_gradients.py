"""Warns of gradients that a rewrite leaves behind: those that were traced before it, and custom ones."""

from __future__ import annotations

import re
from collections.abc import Sequence

from metatf.errors import warn
from metatf.graph.program.body import Body
from metatf.meta.convert.building import describe
from metatf.meta.convert.gradients import wraps_a_gradient
from metatf.meta.terms.core import Op
from metatf.meta.terms.traversal import postorder
from metatf.rewriting.rule import Rule

_GRADIENT_SCOPE = re.compile(r"(?:^|/)gradient(?:_tape|s(?:_\d+)?)/", re.MULTILINE)
"""Where `tf.GradientTape` and `tf.gradients` put their ops, which nothing else marks."""
_IF_HARMLESS = "If the rule keeps the derivative, give it same_gradient=True."


class OldGradients:
    """Follows one `rewrite` through its bodies, and warns once of each kind."""

    def __init__(self) -> None:
        self._has_gradient_ops = False
        self._forward_change: str | None = None
        self._warned: set[str] = set()

    def check(self, body: Body, changes: Sequence[tuple[Rule, Op]]) -> None:
        """`changes` are the ops of `body` that were replaced by a rule that may change their derivative."""
        self._has_gradient_ops = self._has_gradient_ops or _has_gradient_ops(body)
        forward = (
            (rule, op)
            for rule, op in changes
            if _is_inexact(op) and not _GRADIENT_SCOPE.search(op.name or "")
        )
        if self._forward_change is None and (first := next(forward, None)):
            self._forward_change = _changed(*first)
        if self._has_gradient_ops and self._forward_change:
            self._warn(
                "traced",
                f"{self._forward_change}, but the graph's gradient ops were traced before, and still follow "
                f"the old formula. Rewrite the loss, and differentiate the result. {_IF_HARMLESS}",
            )
        covered = _under_custom_gradients(body) if changes else {}
        for rule, op in changes if covered else ():
            if id(op) in covered:
                self._warn(
                    "custom",
                    f"{_changed(rule, op)}, but the custom gradient of {describe(covered[id(op)])} around it "
                    "stays. To replace both, match the whole function, as mt.nn.silu(x) does. "
                    f"{_IF_HARMLESS}",
                )

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(message)


def _changed(rule: Rule, op: Op) -> str:
    return f"rule {rule.name!r} changed {describe(op)}"


def _has_gradient_ops(body: Body) -> bool:
    names = "\n".join([op.node_def.name or "" for op in body.ops])
    return "gradient" in names and bool(_GRADIENT_SCOPE.search(names))


def _is_inexact(op: Op) -> bool:
    return any(dtype is not None and (dtype.is_floating or dtype.is_complex) for dtype in op.dtypes or ())


def _under_custom_gradients(body: Body) -> dict[int, Op]:
    """The wrapper around each op, by identity. A wrapper's inputs are a function's results and arguments."""
    wrappers = [op for op in body.ops if op.type == "IdentityN" and wraps_a_gradient(op)]
    position = {id(op): at for at, op in enumerate(body.ops)} if wrappers else {}
    covered: dict[int, Op] = {}
    for wrapper in wrappers:
        covered |= dict.fromkeys(map(id, _between_its_inputs(wrapper, position)), wrapper)
    return covered


def _between_its_inputs(wrapper: Op, position: dict[int, int]) -> list[Op]:
    """The ops that lead from one of a wrapper's inputs to another."""
    reached = {id(tensor.op) for tensor in wrapper.flat if tensor.op.type != "Const"}
    earliest = min((position[key] for key in reached), default=0)
    inside = []
    for op in postorder(wrapper.flat, lambda op: position[id(op)] <= earliest):
        if any(id(tensor.op) in reached for tensor in op.flat):
            reached.add(id(op))
            inside.append(op)
    return inside
