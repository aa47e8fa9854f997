"""`rewrite`: applies rules to each body of a target, pass after pass, until none fires."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable

import tensorflow as tf

from metatf import limits
from metatf.graph.program import Program
from metatf.graph.program.body import Body, may_be_a_shape
from metatf.graph.program.feeds import behind_feeds, is_fed
from metatf.graph.program.library import FunctionLibrary
from metatf.graph.program.old_gradients import functions_under_gradients
from metatf.graph.program.replacing import Plan, with_plans_applied
from metatf.graph.program.size_history import with_history
from metatf.graph.targets.keras_calls import FunctionEdit
from metatf.graph.targets.keras_models import as_keras_model
from metatf.graph.targets.kinds import SomeTarget, edit, names_of
from metatf.meta.terms import Tensor, Value, identity_of, op_of, postorder, rare_collections
from metatf.rewriting.functions import Functions
from metatf.rewriting.law import Rules
from metatf.rewriting.matching import Match
from metatf.rewriting.memory import Memory
from metatf.rewriting.rule_set import RuleSet, StepCounter
from metatf.rewriting.rules import Rule
from metatf.rewriting.safety import Refused, check_gradients, check_old_gradients
from metatf.rewriting.scope import Scope
from metatf.rewriting.splicing import Splicer, is_same_node
from metatf.rewriting.sweep import Sweep
from metatf.rewriting.trace import Trace
from metatf.rewriting.uncopied import UncopiedOps, has_identity, not_copied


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
        self.steps = 0
        """The rewrites made so far, in all bodies."""
        self._obstacles: dict[str, str] = {}
        """For each function whose formulas a caller's gradient rests on, the reason to give."""

    def rewritten(self, program: Program) -> Program:
        """The program once no rule fires in any of its bodies."""
        self._obstacles |= {} if self.rules.keeps_gradients else functions_under_gradients(program)

        @functools.cache
        def shares_memory() -> bool:
            memories = (Memory(body.ops, callees=self.rules.callees) for body in program.bodies())
            return any(memory.reaches_a_call() for memory in memories)

        def apply(body: Body, library: FunctionLibrary, entered: tuple[str | None, ...] = ()) -> Body:
            # A main graph whose callees were rewritten arrives as a copy, with every caller rebuilt.
            if not body.named and body is not program.main:
                body = self._uncopied(program.main).restored_in(body)
            entered = (*entered, body.function)
            functions = Functions(library, lambda inner: apply(inner, library, entered), entered)
            return self.apply(body, functions, body.function is not None and shares_memory())

        new = with_history(program, program.map_with_library(apply))
        if new.main.named or new.main is program.main:
            return new
        return new.with_main(self._uncopied(new.main).with_own_scratch())

    def _uncopied(self, body: Body) -> UncopiedOps:
        return UncopiedOps(Scope(body, callees=self.rules.callees), self.rules.keeps_gradients)

    @rare_collections()
    def apply(self, body: Body, functions: Functions, shares_memory: bool = False) -> Body:
        """The body once no rule fires in it; the same object if none ever did.

        If it `shares_memory` with its caller, its arguments and results may be overwritten.
        """
        if self.rules.trace is not None:
            self.rules.trace.graphs += 1
        steps = StepCounter(self.rules, len(body.ops))

        def scope_of(body: Body) -> Scope:
            exposed = _arguments_and_results(body) if shares_memory else []
            obstacle = self._obstacles.get(str(body.function))
            return Scope(body, self.rules.memo, self.rules.callees, exposed, obstacle, functions)

        new = behind_feeds(body, lambda inner: _to_fixpoint(inner, self.rules, scope_of, steps))
        self.steps += steps.count
        return new


def _to_fixpoint(body: Body, rules: RuleSet, scope_of: Callable[[Body], Scope], steps: StepCounter) -> Body:
    """The body after as many passes as it takes for no rule to fire."""
    if rules.first is not None:
        body = Sweep(rules.first, scope_of(body), steps).run()
    is_settled = False
    for _ in range(limits.PASSES):
        start = steps.count
        for rule in rules.planning:
            body = _planned(rule, rules, scope_of(body), steps)
        is_settled = is_settled and steps.count == start
        if is_settled and not rules.joint:
            return body
        sweep = Sweep(rules, scope_of(body), steps)
        body = sweep.run(is_settled)
        if rules.once or steps.count == start:
            return body
        is_settled = sweep.is_settled()
    raise steps.endless_error(f"{limits.PASSES} passes")


def _planned(rule: Rule, rules: RuleSet, scope: Scope, steps: StepCounter) -> Body:
    """The body with those of the rule's plans carried out that are safe; the same body if there are none."""
    body, start = scope.body, time.perf_counter()
    matches = [match for _, found in rule.searcher.search(scope) for match in found if rule.applies(match)]
    plans = [(match.roots, new) for match in matches for new in rule.replacements(match)]
    if rules.trace is not None:
        rules.trace.times[rule.name] += time.perf_counter() - start
    if not plans:
        return body
    uncopied = UncopiedOps(scope, rules.keeps_gradients)
    free = set(map(id, uncopied.free_ops()))
    accepted: list[Plan] = []
    for old, new in plans:
        ops = list(map(op_of, old))
        if any(id(op) not in free or is_fed(op, body) for op in ops):
            continue
        uncopied_op = next((op for op in ops if id(op) in uncopied.ops), None)
        if uncopied_op is not None and any(
            has_identity(op, rules.callees) for op in postorder(new, lambda op: op.source is not None)
        ):
            rules.refuse(rule, old[0], not_copied(uncopied_op), body.function)
            continue
        try:
            check_gradients(ops, list(map(op_of, new)))
            for op in () if rule.same_gradient else ops:
                check_old_gradients(scope.gradients, op)
        except Refused as reason:
            rules.refuse(rule, old[0], reason, body.function)
            continue
        steps.site = ops[0]
        steps.add(rule, old, new)
        accepted.append(list(zip(old, new, strict=True)))
    if not accepted:
        return body
    changed = [] if rule.same_gradient else [pair for plan in accepted for pair in plan]
    scope.editor.suspect.update(id(op_of(old)) for old, new in changed if may_be_a_shape(new))
    edited = with_plans_applied(body, accepted, uncopied.free_ops(), uncopied.ops, scope.editor)
    return scope.finished(edited, [op_of(old) for old, _ in changed])


def _arguments_and_results(body: Body) -> list[Tensor]:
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
    uncopied = UncopiedOps(scope, keeps_values=False)
    if any(op is root for op in uncopied.before_writes):
        return None
    if may_be_a_shape(new):
        scope.editor.suspect.add(id(root))
    plan = [(root, op_of(new)) if is_same_node(root, op_of(new)) else (match.root, new)]
    edited = with_plans_applied(body, [plan], body.ops, uncopied.ops, scope.editor)
    edited = scope.finished(edited, splicer.reformulated)
    is_unchanged = list(map(identity_of, edited.outputs)) == list(map(identity_of, body.outputs))
    return None if is_unchanged else edited
