"""`rewrite`: applies rules to each body of a target, pass after pass, until none fires."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import tensorflow as tf

from metatf import limits
from metatf.graph.program.body import Body, Editor, may_be_a_shape, tidied
from metatf.graph.program.feeds import behind_feeds
from metatf.graph.program.library import Library
from metatf.graph.program.old_gradients import held_functions
from metatf.graph.program.program import Program
from metatf.graph.program.size_history import with_history
from metatf.graph.targets.keras_calls import FunctionEdit
from metatf.graph.targets.keras_models import as_keras_model
from metatf.graph.targets.kinds import SomeTarget, edit, names_of
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Tensor, Value, op_of
from metatf.meta.terms.keys import identity_of
from metatf.rewriting.functions import Functions
from metatf.rewriting.identities import Identities
from metatf.rewriting.matching import Match
from metatf.rewriting.memory import Memory
from metatf.rewriting.planning import planned
from metatf.rewriting.rule_set import Rules, RuleSet
from metatf.rewriting.rules import Rule
from metatf.rewriting.scope import Scope
from metatf.rewriting.splicing import Splicer, is_same_node
from metatf.rewriting.steps import Steps
from metatf.rewriting.sweep import Sweep
from metatf.rewriting.trace import Trace


@rare_collections()
def rewrite(
    target: SomeTarget,
    rules: Rules,
    *,
    outputs: Iterable[str | Value | tf.Tensor] | str | None = None,
    trace: Trace | None = None,
    once: bool = False,
    max_steps: int | None = None,
    as_model: bool = False,
) -> SomeTarget:
    """Apply rules until none fires, and return a new target of the same kind. The original never changes.

    Args:
        target: A term, a tensor, a nest of those, a graph, a function or a Keras model.
        rules: The rules. Where several match one tensor, the first fires. A `Law` is used from left to right.
        outputs: Further nodes or tensors of a whole graph that must stay, under their names.
        trace: A `Trace` to fill.
        once: Make a single pass that leaves replacements alone.
        max_steps: The most rewrites to make in any one graph or function body.
        as_model: For a Keras model, give a `keras.Model` over the same weights rather than a `tf.function`.

    Raises:
        RewriteError: if a rule raises, or the rules do not settle.
    """
    engine, kept = Engine(rules, trace, once, max_steps), names_of(outputs)
    rewritten = functools.partial(edit, change=lambda program: engine.rewritten(program.keeping(kept)))
    if as_model:
        return as_keras_model(target, FunctionEdit(rewritten, lambda: engine.steps))
    return rewritten(target)


class Engine:
    """One rewrite, which may be applied to any number of programs or bodies."""

    def __init__(
        self, rules: Rules, trace: Trace | None = None, once: bool = False, max_steps: int | None = None
    ) -> None:
        self.rules = RuleSet(rules, trace, once, max_steps)
        self.refuse = self.rules.refuse
        self.steps = 0
        """The rewrites made so far, in all bodies."""
        self._held: dict[str, str] = {}

    def rewritten(self, program: Program) -> Program:
        """The program once no rule fires in any of its bodies."""
        self._held |= {} if self.rules.keeps_gradients else held_functions(program)

        @functools.cache
        def shares_memory() -> bool:
            memories = (Memory(body.ops, callees=self.rules.callees) for body in program.bodies())
            return any(memory.reaches_a_call() for memory in memories)

        def apply(body: Body, library: Library, entered: tuple[str | None, ...] = ()) -> Body:
            if not body.named and body is not program.main:
                body = self._identities(program.main).restored_in(body)
            entered = (*entered, body.function)
            functions = Functions(library, lambda inner: apply(inner, library, entered), entered)
            return self.apply(body, functions, body.function is not None and shares_memory())

        new = with_history(program, program.map_with_library(apply))
        if new.main.named or new.main is program.main:
            return new
        return new.with_main(self._identities(new.main).with_own_scratch())

    def _identities(self, body: Body) -> Identities:
        return Identities(Scope(body, callees=self.rules.callees), self.rules.keeps_gradients)

    @rare_collections()
    def apply(self, body: Body, functions: Functions | None = None, shares_memory: bool = False) -> Body:
        """The body once no rule fires in it; the very same body if none ever did.

        If it `shares_memory` with its caller, its arguments and results may be overwritten.
        """
        if self.rules.trace is not None:
            self.rules.trace.graphs += 1
        steps = Steps(self.rules, len(body.ops))
        new = behind_feeds(
            body, lambda hidden: self._settled(hidden, functions or Functions(), steps, shares_memory)
        )
        self.steps += steps.count
        return new

    def _settled(self, body: Body, functions: Functions, steps: Steps, shares_memory: bool) -> Body:
        rules, is_settled = self.rules, False
        if rules.first is not None:
            body, _ = self._swept(body, rules.first, steps, shares_memory)
        for _ in range(limits.PASSES):
            start = steps.count
            for rule in rules.planning:
                held = self._held.get(str(body.function))
                body = planned(
                    rule, rules, Scope(body, rules.memo, rules.callees, (), held, functions), steps
                )
            is_settled = is_settled and steps.count == start
            if is_settled and not rules.multiple:
                return body
            body, is_settled = self._swept(body, rules, steps, shares_memory, is_settled)
            if rules.once or steps.count == start:
                return body
        raise steps.runaway(f"{limits.PASSES} passes")

    def _swept(
        self, body: Body, rules: RuleSet, steps: Steps, shares_memory: bool, is_settled: bool = False
    ) -> tuple[Body, bool]:
        """The body after one pass, and whether a further one would find nothing."""
        exposed = _ends(body) if shares_memory else []
        scope = Scope(body, rules.memo, rules.callees, exposed, self._held.get(str(body.function)))
        sweep = Sweep(rules, scope, steps)
        return sweep.run(is_settled), sweep.is_settled()


def _ends(body: Body) -> list[Tensor]:
    """A function's arguments and results."""
    arguments = [tensor for op in body.inputs for tensor in op.outputs]
    return arguments + [value for value in body.results if isinstance(value, Tensor)]


@rare_collections()
def replace_at(body: Body, match: Match, new: Value, rule: Rule) -> Body | None:
    """`body` with one tensor replaced, as `rule` would; `None` if that changes nothing.

    Raises:
        Refused: with the reason.
    """
    root, scope = op_of(match.root), Scope(body)
    splicer = Splicer(scope)
    spliced = splicer.splice(match, [new], root, rule)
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
    edited = tidied(body, scope.gradients.followed(editor.finish(body), editor, splicer.reformulated))
    is_unchanged = list(map(identity_of, edited.outputs)) == list(map(identity_of, body.outputs))
    return None if is_unchanged else edited
