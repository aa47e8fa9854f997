"""Fits a replacement into a graph: checks it, and gives its new ops names, devices and control inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence

from metatf.graph.program.body import distinct, identity
from metatf.graph.program.calls import scope_beside
from metatf.meta.convert import Names
from metatf.meta.convert.building import describe, is_external
from metatf.meta.terms import identity_of, is_same, loops, postorder, remember, with_dtype
from metatf.meta.terms.attrs import COLOCATION, CUSTOM_GRADIENT, Attrs
from metatf.meta.terms.core import Op, Tensor, Value, make_op, make_tensor, op_of, original_of
from metatf.ops import traits, values
from metatf.rewriting import safety
from metatf.rewriting.compatibility import changes_nothing, check_compatible
from metatf.rewriting.matching import Match
from metatf.rewriting.rules import Rule
from metatf.rewriting.safety import Refused
from metatf.rewriting.scope import Scope

_PLACEMENT = (COLOCATION, "_Xla", "_xla", "_tpu", "_replication")
"""The prefixes of the private attrs that say where an op runs."""


class Splicer:
    """Splices replacements into one body during one pass. `is_current` knows the ops made in that pass."""

    def __init__(self, scope: Scope, is_current: Callable[[Op], bool] = lambda op: False) -> None:
        self.body = body = scope.body
        self.scope = scope
        self.is_current = is_current
        self.pinned = {id(op_of(value)) for value in body.outputs} if body.named else set()
        """The ops whose names must stay."""
        self.reformulated: list[Op] = []
        """The ops of the body that were replaced by a rule that may change their derivative."""

    @functools.cached_property
    def _members(self) -> set[int]:
        return set(map(id, self.body.ops))

    @functools.cached_property
    def _names(self) -> Names:
        return Names(op.node_def.name for op in self.body.ops)

    @functools.cached_property
    def _in_loops(self) -> set[int]:
        return loops.inside_loops(self.body.ops) if self.body.of_type(traits.ENTERS) else set()

    @functools.cached_property
    def _awaited(self) -> set[int]:
        return {id(control) for op in self.body.ops for control in op.control_inputs}

    @functools.cached_property
    def _results(self) -> set[int]:
        return {id(op_of(value)) for value in self.body.results}

    def is_member(self, op: Op) -> bool:
        """Whether `op` is in the body, or beside it in its live graph."""
        return id(op) in self._members or op.source is not None

    def _exists(self, op: Op) -> bool:
        if self.is_current(op) or id(op) in self._members:
            return True
        if op.source is None or op.type == "Const":
            return False
        if op.obj is None:
            return is_external(op)
        if op.obj.graph is not self.body.graph and (self.body.graph is not None or self.body.named):
            raise Refused(f"the replacement uses {describe(op)}, which is in another graph")
        return True

    def splice(self, match: Match, new: Sequence[Value], site: Op, rule: Rule) -> tuple[Value, ...] | None:
        """What replaces the match's roots, or `None` if that is what they are already.

        `site` is the op of the original body at which this chain of rewrites began.

        Raises:
            Refused: with the reason.
        """
        spliced = self._spliced(match, new, site, rule)
        if spliced is None or rule.same_gradient or is_same_node(op_of(match.roots[0]), op_of(spliced[0])):
            return spliced
        scope, sites = self.scope, [site]
        for root in map(op_of, match.roots[1:]):
            sites.append(scope.origins.get(id(root), root))
        is_unary = len(sites) == len(site.flat) == 1
        for op in sites:
            if scope.gradients.obstacle(op) is not None:  # a gradient may still follow a unary formula
                formula = (spliced[0], scope.editor.tensor(site.flat[0])) if is_unary else ()
                safety.check_old_gradients(scope.gradients, op, *formula)
        self.reformulated += sites
        return spliced

    def _spliced(self, match: Match, new: Sequence[Value], site: Op, rule: Rule) -> tuple[Value, ...] | None:
        old = match.roots
        if len(new) == 1:
            if type(new[0]) is type(old[0]) is Tensor and self.is_current(new[0].op):
                return self._forwarded(match, new[0], site, rule)
            if _only_relabels(old[0], new[0]):
                return self._relabelled(old[0], op_of(new[0]))
        new = [_typed_like(a, b) for a, b in zip(old, new, strict=True)]
        fresh = postorder(new, self._exists)
        made = set(map(id, fresh))
        kept = {id(dep) for op in fresh for dep in op.deps}.union(id(op_of(value)) for value in new) - made
        if all(changes_nothing(a, b, made) for a, b in zip(old, new, strict=True)):
            return None
        for before, after in zip(old, new, strict=True):
            check_compatible(before, after, fresh, kept)
        roots = [op_of(value) for value in old]
        waits = self._checked_waits(match, new, fresh, kept, rule)
        results = []
        for root, value in zip(old, self._placed(roots, new, fresh, waits, site), strict=True):
            if type(value) is Tensor and id(value.op) in kept:
                value = self._existing_tensor_for(root, value, waits, site)
            results.append(value)
        return None if all(map(is_same, old, results)) else tuple(results)

    def _forwarded(self, match: Match, new: Tensor, site: Op, rule: Rule) -> tuple[Value] | None:
        """A shortcut of `_spliced` for a replacement that is an existing tensor."""
        old, kept = match.roots[0], (id(new.op),)
        if new.op is old.op and new.value_index == old.value_index:
            return None
        check_compatible(old, new, (), kept)
        waits: tuple[Op, ...] = ()
        if old.op.guarded or not self.scope.memory.is_constant:
            waits = self._checked_waits(match, [new], (), kept, rule)
        result = self._existing_tensor_for(old, new, waits, site)
        return None if result.op is old.op and result.value_index == old.value_index else (result,)

    def _existing_tensor_for(self, old: Value, value: Tensor, waits: tuple[Op, ...], site: Op) -> Tensor:
        """An existing tensor, or an `Identity` or copy of it where an op must take the place of `old`."""
        root, memory = op_of(old), self.scope.memory
        copies = not memory.is_constant and safety.needs_a_copy(old, value, memory)
        if not (waits or copies or self._needs_an_op(root, value.op, site)):
            return value
        op_type = "Snapshot" if copies else "Identity"
        if root.type == op_type and is_same(root.flat[0], value):
            return make_tensor(root, 0)
        name = self._name_for(root, op_type, is_root=True, site=site)
        return make_tensor(identity([value], name, waits, root.node_def.device, op_type), 0)

    def _needs_an_op(self, root: Op, source: Op, site: Op) -> bool:
        """Whether an `Identity` must take the place of `root`, rather than its users reading `source`."""
        key, schema = id(self.scope.origins.get(id(root), root)), source.op_def.schema
        if key in self.pinned and root.has_one_output:
            return True  # its name must stay
        if schema.gives_reference:
            return True  # they read a value, not a variable
        if _is_awaited_by_output(source) and (key in self._awaited or key not in self._members):
            return True
        is_passed_in = self.body.function is not None and (source.type == "Placeholder" or schema.may_call)
        if is_passed_in and (key if key in self._members else id(site)) in self._awaited:
            return True  # a control input cannot be an argument, though the caller's effects precede it
        return not self.body.named and key in self._results and not _is_fetchable(source)

    def _relabelled(self, old: Value, new: Op) -> tuple[Value] | None:
        """The same node with another label, device or wrapping function, which any op may be given."""
        root, node = op_of(old), new.node_def
        if (new.type, node.device, node.attr) == (root.type, root.node_def.device, root.node_def.attr):
            return None
        if root.source is not None and not (root.deps or root.op_def.schema.pure or self.body.named):
            raise Refused(f"a copy of {describe(root)} in its own graph would be another input or variable")
        op = make_op(new.op_def, node, root.flat, root.control_inputs, None, original_of(root), root.shapes)
        return (make_tensor(op, old.value_index) if isinstance(old, Tensor) else op,)

    def _checked_waits(
        self, match: Match, new: Sequence[Value], fresh: Sequence[Op], kept: Container[int], rule: Rule
    ) -> tuple[Op, ...]:
        """Run the checks of `safety`, and return the control inputs that the replacement needs."""
        roots, memory = [op_of(value) for value in match.roots], self.scope.memory
        has_state = not all(op.op_def.schema.pure for op in fresh)
        if not has_state and memory.is_constant and not any(root.guarded for root in roots):
            return ()
        bypassed = safety.bypassed_ops(roots, kept) if rule.looks_past_pattern else ()
        matched = distinct(op for op in (*roots, *match.ops, *bypassed) if id(op) not in kept)
        written = set(map(id, match.wrappers))
        safety.check_gradients([op for op in matched if id(op) not in written], fresh)
        if not memory.is_constant:
            for before, after in zip(match.roots, new, strict=True):
                # The copy is a `Snapshot`, which has no gradient.
                may_copy = id(op_of(after)) in kept and not rule.same_gradient
                safety.check_memory(before, after, memory, may_copy)
            safety.check_reading_order(roots, matched, fresh, memory, self.scope)
        moved: set[int] = set()
        gone = [root for root in roots if id(root) not in kept]
        if has_state:
            # A function may rebuild an op that the pattern does not spell out. Such a copy has a name.
            copies = rule.looks_past_pattern and any(op.name and not op.op_def.schema.pure for op in fresh)
            is_spelt_out = match.ops and not copies
            dropped = matched if is_spelt_out else safety.dropped_ops(gone, kept, lambda op: True)[0]
            moved = safety.moved_state(roots, dropped, fresh, self.scope)
        waits = safety.inherited_waits(gone, kept, moved)
        return distinct(map(self._to_wait_on, waits))

    def _to_wait_on(self, value: Value) -> Op:
        if type(value) is Tensor and _is_awaited_by_output(value.op):
            name = value.op.node_def.name
            return identity([value], name and self._names.claim(f"{scope_beside(value.op, name)}/Identity"))
        return op_of(value)

    def _name_for(self, root: Op, op_type: str, is_root: bool, site: Op) -> str | None:
        """The root's own name for the op that takes its place; else a new one in the scope of `site`."""
        name = root.node_def.name
        if name is None:
            return None
        is_input = root.type in traits.INPUTS or self._is_argument(root)
        if is_root and not is_input and not _has_several_outputs(root):
            return name
        return self._names.claim(f"{scope_beside(site, site.node_def.name or name)}/{op_type}")

    def _is_argument(self, op: Op) -> bool:
        return self.body.has_arguments and not op.deps and any(op is given for given in self.body.inputs)

    def _placed(
        self, roots: list[Op], new: Sequence[Value], fresh: list[Op], waits: tuple[Op, ...], site: Op
    ) -> list[Value]:
        """Copies of the new ops with names, devices and control inputs. A rule may reuse its own terms."""
        first, in_loop = roots[0], id(site) in self._in_loops
        pairs = zip(roots, map(op_of, new), strict=True)
        replaced_root = {id(op): root for root, op in pairs if not _has_several_outputs(op)}
        given = first.node_def.attr.given
        placement = {key: first.node_def.attr[key] for key in given if key.startswith(_PLACEMENT)}
        placement.pop("_XlaMustCompile", None)  # it says how to run one call's function, not where ops run
        copies: dict[int, Op] = {}

        def copy_of(tensor: Tensor) -> Tensor:
            op = copies.get(id(tensor.op))
            return tensor if op is None else make_tensor(op, tensor.value_index, tensor.given_dtype)

        for op in fresh:
            node, root = op.node_def, replaced_root.get(id(op))
            name = node.name
            if name is None or (name in self._names.taken and self.body.named):
                name = self._name_for(root or first, op.type, root is not None, site) or name
            else:
                self._names.taken.add(name)
            attr = with_settled_dtypes(op, placement)
            controls = [copies.get(id(control), control) for control in op.control_inputs]
            if op.type != "Const" or root is not None or in_loop:
                controls += waits
            if in_loop and not op.flat and not waits:
                # Inside a version 1 loop, an op without inputs needs a control input to be in the loop too.
                controls += map(self._to_wait_on, first.flat[:1])
            node = node.replace(name=name, attr=attr, device=node.device or first.node_def.device)
            flat = tuple(map(copy_of, op.flat))
            copies[id(op)] = make_op(op.op_def, node, flat, distinct(controls), shapes=op.shapes)
            remember(copies[id(op)], "facts", op.facts)
        return [
            copy_of(value) if isinstance(value, Tensor) else copies.get(id(value), value) for value in new
        ]


def with_settled_dtypes(op: Op, extra: dict[str, object]) -> Attrs:
    """A new op's attrs, with `extra` ones, as it enters a graph. A Python number's dtype is then final."""
    attr = op.node_def.attr
    return (
        Attrs(op.op_def, extra | attr.given, attr.free.difference(attr.given)) if extra or attr.free else attr
    )


def is_same_node(old: Op, new: Op) -> bool:
    """Whether `new` is `old` with another label or device, and so replaces all its outputs."""
    return (
        new.flat is old.flat and new.control_inputs is old.control_inputs and _is_same_computation(old, new)
    )


def _is_awaited_by_output(op: Op) -> bool:
    """Whether a control input on the op orders less than reading one of its outputs does.

    A `Switch` runs whichever branch is taken, and an assertion inside a function may guard only a result.
    A call, branch or loop does not even wait for its operands, behind which there may be an effect.
    """
    schema = op.op_def.schema
    return op.type in traits.SWITCHES or (schema.may_call and (op.guarded or not schema.pure))


def _is_fetchable(op: Op) -> bool:
    """A Session refuses to fetch from a conditional or a loop, but for the `Identity` after it."""
    return op.obj is None or op.obj.graph.is_fetchable(op.obj)


def _has_several_outputs(op: Op) -> bool:
    return len(op.dtypes or ()) > 1


def _only_relabels(old: Value, new: Value) -> bool:
    before, after = op_of(old), op_of(new)
    return (
        identity_of(new)[1] in (None, identity_of(old)[1])
        and _is_same_computation(before, after)
        and list(map(identity_of, before.flat)) == list(map(identity_of, after.flat))
        and list(map(id, before.control_inputs)) == list(map(id, after.control_inputs))
    )


def _is_same_computation(old: Op, new: Op) -> bool:
    was, now = old.node_def, new.node_def
    if (was.name, was.token) != (now.name, now.token):
        return False
    if new.op_def is not old.op_def:
        return new.op_def.schema.is_function and new.dtypes == old.dtypes
    keys = [key for key in {*was.attr, *now.attr} if key[0] != "_" or key == CUSTOM_GRADIENT]
    return all(values.same(was.attr.get(key), now.attr.get(key)) for key in keys)


def _typed_like(old: Value, new: Value) -> Value:
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old.dtype is not None:
        return with_dtype(new, old.dtype.base_dtype)
    return new
