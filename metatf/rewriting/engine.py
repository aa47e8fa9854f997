"""Applies rules to a body, inputs first, rewriting each replacement in turn until nothing fires."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from metatf import limits
from metatf.errors import RewriteError, TermError, warn
from metatf.graph.program.body import Body, Edit, Editor, may_be_a_shape, tidied
from metatf.graph.program.feeds import behind_feeds, is_fed
from metatf.graph.targets.kinds import adapter_for, names_of
from metatf.meta.terms import loops
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor, Value, make_tensor, op_of
from metatf.meta.terms.traversal import postorder
from metatf.rewriting.machine import TooManyWays
from metatf.rewriting.matching import Match, identity_of
from metatf.rewriting.old_gradients import OldGradients
from metatf.rewriting.rule import Rule
from metatf.rewriting.safety import Refused
from metatf.rewriting.scope import Scope
from metatf.rewriting.splicing import Splicer, is_same_node
from metatf.rewriting.trace import Refusal, Step, Trace


@rare_collections()
def rewrite(
    target: Any,
    rules: Rule | Iterable[Rule],
    *,
    outputs: Any = None,
    trace: Trace | None = None,
    once: bool = False,
    max_steps: int | None = None,
) -> Any:
    """Apply rules until none fires, and return a new target of the same kind. The original never changes.

    Args:
        target: A term, a tensor, a nest of those, a graph, a function or a Keras model.
        rules: The rules. Where several match one tensor, the first fires.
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
    """The rules of one `rewrite`, indexed by the types of the op and the operands that they match."""

    def __init__(
        self, rules: Any, trace: Trace | None = None, once: bool = False, max_steps: int | None = None
    ) -> None:
        listed = tf.nest.flatten(list(rules) if isinstance(rules, Iterable) else rules)
        for rule in listed:
            if not isinstance(rule, Rule):
                hint = " Wrap a relation in Rule.from_relation." if callable(rule) else ""
                raise TermError(f"rewrite takes rules, not {rule!r}.{hint}")
            if trace is not None:
                trace.times[rule.name] += 0.0
        self.single = [rule for rule in listed if len(rule.compiled.terms) == 1]
        self.multiple = [rule for rule in listed if len(rule.compiled.terms) > 1]
        self.trace, self.once, self.max_steps = trace, once, max_steps
        self.by_type: dict[str, list[Rule]] = {}
        self._by_operands: dict[tuple[str, ...], list[Rule]] = {}
        self.memo: dict[Any, Any] = {}
        self._old_gradients = None if all(rule.same_gradient for rule in listed) else OldGradients()
        self._warned: set[Rule] = set()
        self._refused: set[Any] = set()

    def rules_for_type(self, op_type: str) -> list[Rule]:
        found = [r for r in self.single if r.compiled.types is None or op_type in r.compiled.types]
        return self.by_type.setdefault(op_type, [] if op_type in loops.MARKERS else found)

    def rules_for(self, op: Op) -> list[Rule]:
        key = (op.type, *[tensor.op.type for tensor in op.flat])
        found = self._by_operands.get(key)
        if found is None:
            found = self._by_operands[key] = [
                rule
                for rule in self.rules_for_type(op.type)
                if not any(types.isdisjoint(key[1:]) for types in rule.compiled.operand_types)
            ]
        return found

    @rare_collections()
    def apply(self, body: Body) -> Body:
        if self.trace is not None:
            self.trace.graphs += 1
        return behind_feeds(body, self._settled)

    def _settled(self, body: Body) -> Body:
        steps = 0
        for _ in range(limits.PASSES):
            sweep = Sweep(self, body, steps)
            body = sweep.run()
            if self._old_gradients is not None:
                self._old_gradients.check(sweep.body, sweep.changes)
            # One pass settles all, unless a decision rested on who uses what, which later rewrites change.
            if self.once or sweep.steps == steps or not (sweep.scope.consulted or self.multiple):
                return body
            steps = sweep.steps
        raise sweep.runaway(f"{limits.PASSES} passes")

    def refuse(self, rule: Rule, at: Value, reason: str, function: str | None = None) -> None:
        key = rule, function, at.name or identity_of(at)
        if self.trace is not None and key not in self._refused:  # a further pass meets the same place again
            self._refused.add(key)
            self.trace.refused.append(Refusal(rule, at, reason))
        if rule not in self._warned:
            self._warned.add(rule)
            warn(f"rule {rule.name!r} was refused at {place(at)}, which is unchanged: {reason}")


def place(value: Value) -> str:
    op = op_of(value)
    return repr(op.name) if op.name is not None else repr(value)


def raised_by(rule: Rule, match: Match, error: Exception) -> RewriteError:
    """A rule's own exception, with the rule's and the node's names."""
    return RewriteError(f"rule {rule.name!r} raised at {place(match.root)}: {type(error).__name__}: {error}")


class Sweep:
    """One pass over a body."""

    def __init__(self, engine: Engine, body: Body, steps: int = 0) -> None:
        self.engine, self.body, self.steps = engine, body, steps
        self.scope = Scope(body, memo=engine.memo)
        self.editor = Editor()
        self.done: set[int] = set()
        done, origins = self.done, self.scope.origins
        # A method would tie the splicer back to this pass, and leave its garbage to the collector.
        self.is_current: Callable[[Op], bool] = lambda op: id(op) in done or id(op) in origins
        """Whether an op has been visited, or is what a visited one became."""
        self.splicer = Splicer(body, self.scope, self.is_current)
        self.stack: list[Any] = []
        """Ops to visit, and `(op, index, replacement)` to record once the replacement has been visited."""
        self.planned: dict[int, dict[int | None, Value]] = {}
        self.new_ops: dict[int, Op] = {}
        self.site: Op = body.ops[0] if body.ops else None  # type: ignore[assignment]
        self.retired: list[Op] = []
        """Ops that are gone, kept so that no new op takes an identity that `origins` knows."""
        self.site_steps = 0
        self.changes: list[tuple[Rule, Op]] = []
        """Each site at which a rule may have changed the derivative."""
        self.recent: deque[str] = deque(maxlen=64)
        self.input_ids = set(map(id, body.inputs))

    def run(self) -> Body:
        engine, done, origins, rebuild = self.engine, self.done, self.scope.origins, self.editor.rebuild
        by_type, planned, stack = engine.by_type, self.planned, self.stack
        if engine.multiple:
            self._plan()
        stack += reversed(self.body.ops)
        while stack:
            op = stack.pop()
            if type(op) is tuple:
                self._record(*op)
                continue
            key = id(op)
            if key in done:
                continue
            done.add(key)
            current = rebuild(op)
            if current is not op:
                origins[id(current)] = op
            if key in planned:
                for index, value in planned[key].items():
                    self._schedule(op, index, value)
                continue
            rules = by_type.get(op.type)
            if rules or (rules is None and engine.rules_for_type(op.type)):
                if key not in self.new_ops:
                    self.site, self.site_steps = op, 0
                elif engine.once:
                    continue
                while current is not None:
                    current = self._visit(op, current)
        return tidied(self.body, self.editor.finish(self.body))

    def _visit(self, op: Op, current: Op) -> Any:
        """Try the rules on an op. If one changed the node in place, return it, to be tried again."""
        rules = self.engine.rules_for(current)
        if not rules or (self.body.fed and is_fed(current, self.body)):
            return None
        for value in self._values(op, current):
            for rule in rules:
                pattern = rule.compiled
                if pattern.absorbed_by and pattern.is_part_of_larger_match(current, self.scope):
                    continue
                result = self.attempt(rule, pattern.matches(value, self.scope))
                if result is None:
                    continue
                (new,) = result[1]
                if not is_same_node(current, op_of(new)):
                    self._schedule(op, getattr(value, "value_index", None), new)
                    break
                self.retired.append(current)
                self.editor.ops[id(op)] = op_of(new)
                self.scope.origins[id(op_of(new))] = op
                return None if self.engine.once else op_of(new)
        return None

    def _values(self, op: Op, current: Op) -> Sequence[Value]:
        """What to try rules on. An output that nothing uses would match again in every pass."""
        dtypes = current.node_def.attr.output_dtypes()
        if dtypes is not None and len(dtypes) == 1 and id(op) not in self.input_ids:
            return (make_tensor(current, 0),)
        if dtypes == ():
            return (current,)
        used = {index for index, _ in self.scope.users(current)}
        if None in used and id(op) in self.splicer.pinned and id(op) not in self.input_ids:
            used.update(range(len(current.outputs)))
        return [make_tensor(current, index) for index in sorted(used - {None})]  # type: ignore[arg-type, type-var]

    def attempt(self, rule: Rule, matches: Iterable[Match]) -> tuple[Match, tuple[Value, ...]] | None:
        """The first of the matches that the rule accepts and that is safe, and its replacements."""
        trace = self.engine.trace
        start = 0.0 if trace is None else time.perf_counter()
        try:
            result = self._first_accepted(rule, matches)
        except TooManyWays as error:
            raise RewriteError(f"rule {rule.name!r} gave up. {error}") from error
        if trace is not None:
            trace.times[rule.name] += time.perf_counter() - start
            if result is not None:
                before, after = result[0].roots, result[1]
                trace.steps.append(
                    Step(rule, *((before, after) if len(after) > 1 else (before[0], after[0])))
                )
                trace.counts[rule.name] += 1
        if result is not None:
            self._count(rule)
        return result

    def _first_accepted(self, rule: Rule, matches: Iterable[Match]) -> tuple[Match, tuple[Value, ...]] | None:
        refusal, declined = None, False
        for match in matches:
            if self.engine.once and any(
                id(self.scope.origins.get(id(op), op)) in self.new_ops for op in match.ops
            ):
                continue
            declined = rule.relation is None
            try:
                for new in rule.replacements(match) if rule.applies(match) else ():
                    declined = False
                    try:
                        spliced = self.splicer.splice(match, new, self.site, rule.relation is not None)
                        if spliced is not None and len(spliced) > 1:
                            self._check_independent(match.roots, spliced)
                    except Refused as error:
                        refusal = refusal or (match.root, str(error))
                        continue
                    if spliced is not None:
                        return match, spliced
            except Exception as error:
                raise raised_by(rule, match, error) from error
        if refusal is not None:
            self.engine.refuse(rule, *refusal, self.body.function)
        elif declined and self.engine.trace is not None:
            self.engine.trace.declined[rule.name] += 1
        return None

    def _schedule(self, op: Op, index: int | None, value: Value) -> None:
        if type(value) is Tensor and self.is_current(value.op):
            self.scope.changes.append(((), op, value))
            self._record(op, index, value)
            return
        unvisited = postorder([value], self.is_current)
        fresh = [new for new in unvisited if id(new) not in self.new_ops and not self.splicer.is_member(new)]
        self.new_ops.update((id(new), new) for new in fresh)
        self.scope.changes.append((fresh, op, value))
        if id(op) in self.splicer.pinned:
            self.splicer.pinned.add(id(op_of(value)))
        if any(self.scope.origins.get(id(dep), dep) is op for new in fresh for dep in new.deps):
            self.scope.consulted = True  # the replacement wraps its root, which a further pass matches again
        self.stack.append((op, index, value))
        self.stack += reversed(unvisited)

    def _record(self, op: Op, index: int | None, value: Value) -> None:
        editor = self.editor
        new = editor.value(value)
        if may_be_a_shape(new):
            editor.suspect.add(id(op))
        editor.replace(op, index, new)

    def _plan(self) -> None:
        """Find the matches of rules with several outputs, before any of their roots is rebuilt."""
        taken: set[Any] = set()
        for rule in self.engine.multiple:
            for matches in rule.compiled.search(self.scope):
                free = (m for m in matches if self._claims(m, taken))
                result = self.attempt(rule, free)
                for root, value in zip(result[0].roots, result[1], strict=True) if result else ():
                    taken.add(identity_of(root))
                    self.planned.setdefault(id(op_of(root)), {})[getattr(root, "value_index", None)] = value

    def _claims(self, match: Match, taken: set[Any]) -> bool:
        self.site, self.site_steps = op_of(match.root), 0
        if any(is_fed(op_of(root), self.body) for root in match.roots):
            return False
        return taken.isdisjoint(map(identity_of, match.roots))

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {id(op): position for position, op in enumerate(self.body.ops)}

    def _check_independent(self, roots: Sequence[Value], new: Sequence[Value]) -> None:
        positions, root_ids = self._positions, {id(op_of(root)) for root in roots}
        earliest = min(positions[key] for key in root_ids)
        if any(
            id(op) in root_ids for op in postorder(new, lambda op: positions.get(id(op), earliest) < earliest)
        ):
            raise Refused("one of the matched tensors depends on another")

    def _count(self, rule: Rule) -> None:
        self.steps += 1
        self.site_steps += 1
        self.recent.append(rule.name)
        if not rule.same_gradient:
            self.changes.append((rule, self.site))
        most = self.engine.max_steps
        if most is not None and self.steps > most:
            raise self.runaway(f"max_steps={most:,}", settles_later=True)
        if most is None and self.site_steps > limits.STEPS_PER_NODE + len(self.body.ops):
            raise self.runaway(f"{self.site_steps - 1:,} steps")

    def runaway(self, count: str, settles_later: bool = False) -> RewriteError:
        names = [repr(name) for name in dict.fromkeys(self.recent)]
        where = f"at {place(self.site)} ({count})"
        more = "raise max_steps, " * settles_later
        if len(names) == 1:
            return RewriteError(
                f"rule {names[0]} keeps firing {where}.\nAdd a `when=` guard, {more}or pass once=True."
            )
        verb = "keep firing" if settles_later else "undo each other"
        return RewriteError(
            f"rules {', '.join(names[:-1])} and {names[-1]} {verb} {where}.\n"
            f"Drop one of them, add a `when=` guard, {more}or pass once=True."
        )


@rare_collections()
def replace_at(body: Body, match: Match, new: Value) -> Body | None:
    """`body` with one tensor replaced, as a rule would; `None` if that changes nothing.

    Raises:
        Refused: with the reason.
    """
    root = op_of(match.root)
    spliced = Splicer(body, Scope(body), lambda op: False).splice(match, [new], root, is_opaque=True)
    if spliced is None:
        return None
    editor = Editor()
    for op in body.ops:
        editor.rebuild(op)
        if op is root and is_same_node(root, op_of(spliced[0])):
            editor.ops[id(op)] = op_of(spliced[0])
        elif op is root:
            editor.replace(op, match.root.value_index if type(match.root) is Tensor else None, spliced[0])
            editor.suspect.update([id(op)] if may_be_a_shape(spliced[0]) else [])
    return tidied(body, editor.finish(body))
