"""One pass over a body, inputs first, which rewrites each replacement in turn before it goes on."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Sequence

from metatf.errors import RewriteError
from metatf.graph.program.body import Body, may_be_a_shape
from metatf.graph.program.feeds import is_fed
from metatf.meta.terms import Identity, Op, Tensor, Value, identity_of, make_tensor, op_of, postorder
from metatf.rewriting.machine import TooManyWays
from metatf.rewriting.matching import Match
from metatf.rewriting.rule_set import RuleSet, StepCounter
from metatf.rewriting.rules import Rule, raised_by
from metatf.rewriting.safety import Refused, SharedMemory
from metatf.rewriting.scope import Scope
from metatf.rewriting.splicing import Splicer, is_same_node
from metatf.rewriting.uncopied import UncopiedOps, not_copied

_Accepted = tuple[Sequence[Value], Sequence[Value]]
"""The values that a rule replaces, and what it replaces them by."""


class Sweep:
    """One pass of the rules that have patterns."""

    def __init__(self, rules: RuleSet, scope: Scope, steps: StepCounter) -> None:
        self.rules, self.scope, self.body, self.steps = rules, scope, scope.body, steps
        self._editor = scope.editor
        self._visited: set[int] = set()
        visited, origins = self._visited, scope.origins
        # Not a method, which would make a reference cycle with the splicer and delay freeing old ops.
        self._is_current: Callable[[Op], bool] = lambda op: id(op) in origins or id(op) in visited
        self._splicer = Splicer(scope, self._is_current)
        self._uncopied = UncopiedOps(scope, rules.keeps_gradients)
        self._input_ids = set(map(id, self.body.inputs))
        self._stack: list[Op | Callable[[], None]] = []
        """The ops to visit, and what to do once those above it have been visited."""
        self._planned: dict[int, dict[int | None, Value]] = {}
        self._new_ops: dict[int, Op] = {}
        self._retired: list[Op] = []  # kept alive: `origins` holds their ids
        self._may_fire_again = False

    def run(self, is_settled: bool = False) -> Body:
        """The rewritten body. If it `is_settled`, only a rule with several patterns can start a visit."""
        rules, visited, origins, rebuild = self.rules, self._visited, self.scope.origins, self._editor.rebuild
        by_type, planned, stack, fixed = rules.by_type, self._planned, self._stack, self._uncopied.ops
        self._match_joint_rules()
        if is_settled and not planned:
            return self.body
        stack += reversed(self._ops_to_visit())
        while stack:
            op = stack.pop()
            if not isinstance(op, Op):
                op()
                continue
            key = id(op)
            if key in visited:
                continue
            visited.add(key)
            current = op if key in fixed else rebuild(op)
            if current is not op:
                origins[id(current)] = op
            if key in planned:
                for output, value in planned[key].items():
                    self._schedule(op, output, value)
                continue
            candidates = by_type.get(op.type)
            if candidates or (candidates is None and rules.for_type(op.type)):
                if key not in self._new_ops:
                    self.steps.site = op
                elif rules.once:
                    continue
                self._visit(op, current)
        edited = self._editor.finish(self.body, is_partial=True)
        return self.scope.finished(edited, self._splicer.reformulated)

    def is_settled(self) -> bool:
        """Whether no rule with one pattern would fire again. Only the uses of a visited op can change."""
        return not (self._may_fire_again or self.scope.uses.has_watched_changes())

    def _ops_to_visit(self) -> list[Op]:
        for op, uncopied in () if self.steps.count else self._uncopied.upstream():
            for rule in self.rules.for_op(op):
                if not rule.same_gradient:
                    self._report_if_it_would_fire(rule, op, uncopied)
        self._visited.update(map(id, self._uncopied.before_writes))
        return self._uncopied.free_ops()

    def _report_if_it_would_fire(self, rule: Rule, op: Op, uncopied: Op) -> None:
        """Report a refusal if the rule would fire at `op`, which `uncopied` goes on reading as it is."""
        self.steps.site = op
        matches = (match for value in op.outputs for match in rule.searcher.matches(value, self.scope))
        if accepted := self._first_accepted(rule, op, matches):
            reason = not_copied(uncopied)
            if self.scope.memory.is_read_by(op_of(accepted[1][0])):
                reason = SharedMemory(*reason.args)
            self.rules.refuse(rule, op, reason, self.body.function)

    def _visit(self, op: Op, current: Op) -> None:
        """Try the rules on `current`, which is `op` over its new inputs, and schedule their replacements."""
        rules, scope = self.rules.for_op(current), self.scope
        if not rules or (self.body.fed and is_fed(current, self.body)):
            return
        for value in self._values(op, current):
            for rule in rules:
                if rule.searcher.absorbed_by and rule.searcher.is_part_of_larger_match(current, scope):
                    scope.uses.watch_asked()
                    continue
                accepted = self._attempt(rule, value)
                if accepted is None:
                    continue
                (new,) = accepted[1]
                new_op = new.op if isinstance(new, Tensor) else new
                if new_op.flat is current.flat and is_same_node(current, new_op):
                    self._relabel(op, current, new_op)
                    return
                self._schedule(op, value.value_index if type(value) is Tensor else None, new)
                break

    def _relabel(self, op: Op, current: Op, new: Op) -> None:
        """Put a node with another label or device in the place of all of `op`, and try the rules on that."""
        self._retired.append(current)
        self._editor.ops[id(op)] = new
        self.scope.origins[id(new)] = op
        if not self.rules.once:
            self._stack.append(functools.partial(self._visit, op, new))

    def _values(self, op: Op, current: Op) -> Sequence[Value]:
        """The outputs to try rules on. Unused ones are left out, as they would match in every pass."""
        dtypes = current.node_def.attr.output_dtypes()
        if dtypes is not None and len(dtypes) == 1 and id(op) not in self._input_ids:
            return (make_tensor(current, 0),)
        if dtypes == ():
            return (current,)
        used = {use.output for use in self.scope.users(current)}
        self.scope.uses.asked.clear()
        if None in used and id(op) in self._splicer.pinned and id(op) not in self._input_ids:
            used.update(range(len(current.outputs)))
        return [make_tensor(current, output) for output in sorted(used - {None})]  # type: ignore[arg-type, type-var]

    def _attempt(self, rule: Rule, at: Value, matches: Iterable[Match] | None = None) -> _Accepted | None:
        """Try a rule at one place, on the given matches or else on all that it has there, and record that."""
        trace, uses = self.rules.trace, self.scope.uses
        start = 0.0 if trace is None else time.perf_counter()
        accepted = self._first_accepted(rule, at, matches)
        if trace is not None:
            trace.times[rule.name] += time.perf_counter() - start
        if uses.asked and accepted is None:
            uses.watch_asked()
        elif uses.asked:
            uses.asked.clear()
        if accepted is not None:
            self.steps.add(rule, accepted[0], accepted[1])
        return accepted

    def _first_accepted(self, rule: Rule, at: Value, matches: Iterable[Match] | None) -> _Accepted | None:
        """The first replacement that the rule offers and that is safe."""
        refusal, declined = None, False
        try:
            for match in rule.searcher.matches(at, self.scope) if matches is None else matches:
                if self.rules.once and any(map(self._is_new, match.ops)):
                    continue
                declined = True
                for new in rule.replacements(match) if rule.applies(match) else ():
                    declined = False
                    try:
                        spliced = self._splicer.splice(match, new, self.steps.site, rule)
                        if spliced is not None and len(spliced) > 1:
                            self._check_independent(match.roots, spliced)
                    except Refused as error:
                        refusal = refusal or (match.root, error.with_traceback(None))
                        continue
                    if spliced is not None:
                        return match.roots, spliced
        except TooManyWays as error:
            raise RewriteError(f"rule {rule.name!r} gave up. {error}") from error
        except Exception as error:
            raise raised_by(rule, at, error) from error
        if refusal is not None:
            self.rules.refuse(rule, *refusal, self.body.function)
        elif declined and self.rules.trace is not None:
            self.rules.trace.declined[rule.name] += 1
        return None

    def _is_new(self, op: Op) -> bool:
        return id(self.scope.origins.get(id(op), op)) in self._new_ops

    def _schedule(self, op: Op, output: int | None, value: Value) -> None:
        """Have `value` replace an output of `op`, after the ops behind it have been visited."""
        origins = self.scope.origins
        if type(value) is Tensor and self._is_current(value.op):
            self.scope.uses.replacements.append((op, output, value, ()))
            self._record(op, output, value)
            return
        unvisited = postorder([value], lambda op: self._is_current(op) or id(op) in self._uncopied.ops)
        fresh = [new for new in unvisited if not self._splicer.is_member(new)]
        self._new_ops.update((id(new), new) for new in fresh)
        self.scope.uses.replacements.append((op, output, value, unvisited))
        if id(op) in self._splicer.pinned:
            self._splicer.pinned.add(id(op_of(value)))
        if any(origins.get(id(dep), dep) is op for new in fresh for dep in new.deps):
            self._may_fire_again = True  # the replacement wraps its root, which a further pass matches again
        self._stack.append(functools.partial(self._record, op, output, value))
        self._stack += reversed(unvisited)

    def _record(self, op: Op, output: int | None, value: Value) -> None:
        editor = self._editor
        new = editor.value(value)
        if may_be_a_shape(new):
            editor.suspect.add(id(op))
        editor.replace(op, output, new)

    # Rules that replace several values at once are matched before any of those is rebuilt.

    def _match_joint_rules(self) -> None:
        taken: set[Identity] = set()
        for rule in self.rules.joint:
            for at, matches in rule.searcher.search(self.scope):
                available = (match for match in matches if self._are_available(match.roots, taken))
                if accepted := self._attempt(rule, at, available):
                    self._plan(*accepted, taken)

    def _are_available(self, roots: Sequence[Value], taken: set[Identity]) -> bool:
        self.steps.site = op_of(roots[0])
        if any(is_fed(op_of(root), self.body) for root in roots):
            return False
        return taken.isdisjoint(map(identity_of, roots))

    def _plan(self, old: Sequence[Value], new: Sequence[Value], taken: set[Identity]) -> None:
        self._may_fire_again = True
        self.scope.uses.add(postorder(new, lambda op: id(op) in self._positions))
        for root, value in zip(old, new, strict=True):
            key, output = identity_of(root)
            taken.add((key, output))
            self._planned.setdefault(key, {})[output] = value

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {id(op): position for position, op in enumerate(self.body.ops)}

    def _check_independent(self, roots: Sequence[Value], new: Sequence[Value]) -> None:
        positions, root_ids = self._positions, {id(op_of(root)) for root in roots}
        earliest = min(positions[key] for key in root_ids)
        later = postorder(new, lambda op: positions.get(id(op), earliest) < earliest)
        if any(id(op) in root_ids for op in later):
            raise Refused("one of the matched tensors depends on another")
