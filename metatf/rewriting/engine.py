"""`rewrite`: applies rules to each body of a target, pass after pass, until none fires."""

from __future__ import annotations

from typing import Any

from metatf import limits
from metatf.graph.program.body import Body, Edit, Editor, may_be_a_shape, tidied
from metatf.graph.program.feeds import behind_feeds
from metatf.graph.targets.kinds import adapter_for, names_of
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Value, op_of
from metatf.meta.terms.keys import identity_of
from metatf.meta.terms.variables import var
from metatf.rewriting.identities import Identities
from metatf.rewriting.matching import Match
from metatf.rewriting.old_gradients import OldGradients
from metatf.rewriting.rule import Rule
from metatf.rewriting.rule_set import Rules, RuleSet
from metatf.rewriting.scope import Scope
from metatf.rewriting.splicing import Splicer, is_same_node
from metatf.rewriting.sweep import Sweep
from metatf.rewriting.trace import Trace

_ANY_RULE = Rule(var(), lambda match: None)


@rare_collections()
def rewrite(
    target: Any,
    rules: Rules,
    *,
    outputs: Any = None,
    trace: Trace | None = None,
    once: bool = False,
    max_steps: int | None = None,
) -> Any:
    """Apply rules until none fires, and return a new target of the same kind. The original never changes.

    Args:
        target: A term, a tensor, a nest of those, a graph, a function or a Keras model.
        rules: The rules. Where several match one tensor, the first fires. A `Law` is used from left to right.
        outputs: Further nodes or tensors of a whole graph that must stay, under their names.
        trace: A `Trace` to fill.
        once: Make a single pass that leaves replacements alone.
        max_steps: The most rewrites to make in any one graph or function body.

    Raises:
        RewriteError: if a rule raises, or the rules do not settle.
    """
    engine = Engine(rules, trace, once, max_steps)
    return adapter_for(target).transform(Edit(engine.apply, names_of(outputs)))


class Engine:
    """One rewrite, which may be applied to any number of bodies."""

    def __init__(
        self, rules: Rules, trace: Trace | None = None, once: bool = False, max_steps: int | None = None
    ) -> None:
        self.rules = RuleSet(rules, trace, once, max_steps)
        self.refuse = self.rules.refuse
        self._old_gradients = None if self.rules.keeps_gradients else OldGradients()

    @rare_collections()
    def apply(self, body: Body) -> Body:
        """The body once no rule fires in it; the very same body if none ever did."""
        if self.rules.trace is not None:
            self.rules.trace.graphs += 1
        return behind_feeds(body, self._settled)

    def _settled(self, body: Body) -> Body:
        steps = 0
        for _ in range(limits.PASSES):
            sweep = Sweep(self.rules, Scope(body, self.rules.memo, self.rules.callees), steps)
            body = sweep.run()
            if self._old_gradients is not None:
                self._old_gradients.check(sweep.body, sweep.gradient_changes)
            if self.rules.once or sweep.steps == steps or sweep.is_settled():
                return body
            steps = sweep.steps
        raise sweep.runaway(f"{limits.PASSES} passes")


@rare_collections()
def replace_at(body: Body, match: Match, new: Value, rule: Rule | None = None) -> Body | None:
    """`body` with one tensor replaced, as a rule would; `None` if that changes nothing.

    Raises:
        Refused: with the reason.
    """
    root, scope = op_of(match.root), Scope(body)
    spliced = Splicer(scope).splice(match, [new], root, rule or _ANY_RULE)
    if spliced is None:
        return None
    (new,) = spliced
    editor, identities = Editor(), Identities(scope, keeps_values=False)
    if any(op is root for op in identities.before_writes):
        return None
    for op in body.ops:
        if id(op) not in identities.ops:
            editor.rebuild(op)
        if op is root and is_same_node(root, op_of(new)):
            editor.ops[id(op)] = op_of(new)
        elif op is root:
            editor.replace(op, identity_of(match.root)[1], new)
            if may_be_a_shape(new):
                editor.suspect.add(id(op))
    edited = tidied(body, editor.finish(body))
    is_unchanged = list(map(identity_of, edited.outputs)) == list(map(identity_of, body.outputs))
    return None if is_unchanged else edited
