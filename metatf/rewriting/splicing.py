"""Fits a replacement into a graph: checks it, and gives its new ops names, devices and control inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

from metatf.graph.program.body import Body, identity
from metatf.meta.convert.building import describe, is_external
from metatf.meta.convert.writing import Names
from metatf.meta.terms import loops
from metatf.meta.terms.attrs import COLOCATION, CUSTOM_GRADIENT, Attrs
from metatf.meta.terms.core import Op, Tensor, Value, make_op, make_tensor, op_of, original_of
from metatf.meta.terms.dtypes import with_dtype
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits, values
from metatf.rewriting import safety
from metatf.rewriting.matching import Match, spelt_out_gradients
from metatf.rewriting.safety import Refused
from metatf.rewriting.scope import Scope

_PLACEMENT = (COLOCATION, "_Xla", "_xla", "_tpu", "_replication")
"""The prefixes of the private attrs that say where an op runs."""


class Splicer:
    """Splices replacements into one body during one pass. `is_current` knows the ops made in that pass."""

    def __init__(self, body: Body, scope: Scope, is_current: Callable[[Op], bool]) -> None:
        self.body = body
        self.scope = scope
        self.is_current = is_current
        self.pinned = {id(op_of(value)) for value in body.outputs} if body.named else set()
        """The ops whose names must stay."""

    @functools.cached_property
    def _members(self) -> set[int]:
        return set(map(id, self.body.ops))

    @functools.cached_property
    def _names(self) -> Names:
        return Names(op.node_def.name for op in self.body.ops)

    @functools.cached_property
    def _in_loops(self) -> set[int]:
        has_loops = any(op.type in traits.ENTERS for op in self.body.ops)
        return loops.inside_loops(self.body.ops) if has_loops else set()

    @functools.cached_property
    def _awaited(self) -> set[int]:
        return {id(control) for op in self.body.ops for control in op.control_inputs}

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

    def splice(
        self, match: Match, new: Sequence[Value], site: Op, is_opaque: bool
    ) -> tuple[Value, ...] | None:
        """What replaces the match's roots, or `None` if that is what they are already.

        `site` is the op of the body that set this rewrite off. `is_opaque` says that the rule's pattern
        does not show which ops it looked at.

        Raises:
            Refused: with the reason.
        """
        old = match.roots
        if len(new) == 1:
            if type(new[0]) is type(old[0]) is Tensor and self.is_current(new[0].op):
                return self._forwarded(match, new[0], site, is_opaque)
            if _restyles(old[0], new[0]):
                return self._in_place(old[0], op_of(new[0]))
        new = [_typed_like(a, b) for a, b in zip(old, new, strict=True)]
        fresh = postorder(new, self._exists)
        made = set(map(id, fresh))
        kept = {id(dep) for op in fresh for dep in op.deps}.union(id(op_of(value)) for value in new) - made
        if all(safety.changes_nothing(a, b, made) for a, b in zip(old, new, strict=True)):
            return None
        for before, after in zip(old, new, strict=True):
            safety.check_fit(before, after, fresh, kept)
        roots = [op_of(value) for value in old]
        waits = self._waits(match, roots, fresh, kept, is_opaque)
        results = []
        for root, value in zip(roots, self._dressed(roots, new, fresh, waits, site), strict=True):
            if type(value) is Tensor and id(value.op) in kept:
                value = self._standing_in(root, value, waits, site)
            results.append(value)
        return None if all(map(safety.is_same_value, old, results)) else tuple(results)

    def _forwarded(self, match: Match, new: Tensor, site: Op, is_opaque: bool) -> tuple[Value] | None:
        """`splice` for a replacement that builds nothing."""
        old, kept = match.roots[0], (id(new.op),)
        if new.op is old.op and new.value_index == old.value_index:
            return None
        safety.check_fit(old, new, (), kept)
        waits = self._waits(match, [old.op], (), kept, is_opaque) if old.op.guarded else ()
        result = self._standing_in(old.op, new, waits, site)
        return None if result.op is old.op and result.value_index == old.value_index else (result,)

    def _standing_in(self, root: Op, value: Tensor, waits: tuple[Op, ...], site: Op) -> Tensor:
        """An existing tensor, or an `Identity` of it where something must be left in the place of `root`."""
        key = id(self.scope.origins.get(id(root), root))
        # `v * 1` is how version 1 code copies a ref variable before an assignment overwrites it in place.
        copies = safety.may_alias_a_variable(value.op) and root.type not in traits.ALWAYS_ALIASING
        if not (
            waits
            or copies
            or (key in self.pinned and len(root.dtypes or ()) == 1)
            or (value.op.type in traits.SWITCHES and (key in self._awaited or key not in self._members))
            or value.op.op_def.schema.gives_reference
        ):
            return value
        op_type = "Snapshot" if copies else "Identity"
        if root.type == op_type and safety.is_same_value(root.flat[0], value):
            return make_tensor(root, 0)
        name = self._name_for(root, op_type, is_root=True, site=site)
        return make_tensor(identity([value], name, waits, root.node_def.device, op_type), 0)

    def _in_place(self, old: Value, new: Op) -> tuple[Value] | None:
        """The same node with another label, device or wrapping function, which any op may be given."""
        root = op_of(old)
        if new is root or (new.type, new.node_def.device, new.node_def.attr) == (
            root.type, root.node_def.device, root.node_def.attr
        ):  # fmt: skip
            return None
        if root.source is not None and not (root.deps or root.op_def.schema.pure or self.body.named):
            raise Refused(f"a copy of {describe(root)} in its own graph would be another input or variable")
        op = make_op(
            new.op_def, new.node_def, root.flat, root.control_inputs, None, original_of(root), root.shapes
        )
        return (op if old is root else make_tensor(op, old.value_index),)  # type: ignore[union-attr]

    def _waits(
        self, match: Match, roots: list[Op], fresh: Sequence[Op], kept: Container[int], is_opaque: bool
    ) -> tuple[Op, ...]:
        is_guarded = any(root.guarded for root in roots)
        has_state = fresh and any(op.op_def.schema.stateful for op in fresh)
        if not (is_guarded or has_state):
            return ()
        matched = safety.dropped_ops(roots, kept, lambda op: True)[0] if is_opaque else [*roots, *match.ops]
        matched = list({id(op): op for op in matched if id(op) not in kept}.values())
        asked = spelt_out_gradients(match)
        safety.check_gradients([op for op in matched if id(op) not in asked], fresh, kept)
        moved = safety.moved_state(roots, matched, fresh, self.scope) if has_state else set()
        waits = safety.obligations([root for root in roots if id(root) not in kept], kept, moved)
        return tuple({id(op): op for op in map(self._to_wait_on, waits)}.values())

    def _to_wait_on(self, value: Value) -> Op:
        # A `Switch` always runs. Only a consumer of one of its outputs tells whether that branch was taken.
        if type(value) is Tensor and value.op.type in traits.SWITCHES:
            name = value.op.node_def.name and self._names.claim(f"{value.op.node_def.name}/Identity")
            return identity([value], name)
        return op_of(value)

    def _name_for(self, root: Op, op_type: str, is_root: bool, site: Op) -> str | None:
        name = root.node_def.name
        if name is None:
            return None
        if (
            is_root
            and len(root.dtypes or "?") <= 1
            and not (root.type in traits.INPUTS or self._is_argument(root))
        ):
            return name
        return self._names.claim(f"{site.node_def.name or name}/{op_type}")

    def _is_argument(self, op: Op) -> bool:
        return self.body.has_arguments and not op.deps and any(op is given for given in self.body.inputs)

    def _dressed(
        self, roots: list[Op], new: Sequence[Value], fresh: list[Op], waits: tuple[Op, ...], site: Op
    ) -> list[Value]:
        """Copies of the new ops, fit for where the old ones were. A rule's own terms enter no graph."""
        first = roots[0]
        heirs = {
            id(op_of(v)): root for root, v in zip(roots, new, strict=True) if len(op_of(v).dtypes or "") <= 1
        }
        attr = first.node_def.attr
        placement = {key: attr[key] for key in attr.given if key.startswith(_PLACEMENT)}
        in_loop = id(site) in self._in_loops
        copies: dict[int, Op] = {}

        def copy_of(value: Any) -> Any:
            op = copies.get(id(op_of(value)))
            if op is None:
                return value
            return op if type(value) is Op else make_tensor(op, value.value_index, value.given_dtype)

        for op in fresh:
            node, heir = op.node_def, heirs.get(id(op))
            name = node.name
            if name is None or (name in self._names.taken and self.body.named):
                name = self._name_for(heir or first, op.type, heir is not None, site) or name
            else:
                self._names.taken.add(name)
            attr = node.attr
            if placement or attr.free:
                # A weak dtype is settled once it is in a graph.
                attr = Attrs(op.op_def, placement | attr.given, attr.free.difference(attr.given))
            controls = tuple(map(copy_of, op.control_inputs))
            if op.type != "Const" or heir is not None or in_loop:
                # Inside a version 1 loop, an op without inputs needs a control input to be in the loop too.
                anchors = waits or (
                    tuple(map(self._to_wait_on, first.flat[:1])) if in_loop and not op.flat else ()
                )
                controls = tuple({id(control): control for control in (*controls, *anchors)}.values())
            node = node.replace(name=name, attr=attr, device=node.device or first.node_def.device)
            copies[id(op)] = make_op(
                op.op_def, node, tuple(map(copy_of, op.flat)), controls, shapes=op.shapes
            )
        return list(map(copy_of, new))


def is_same_node(old: Op, new: Op) -> bool:
    """Whether `splice` made `new` to take the place of all of `old`, rather than of one output."""
    return (
        new.flat is old.flat and new.control_inputs is old.control_inputs and _is_same_computation(old, new)
    )


def _restyles(old: Value, new: Value) -> bool:
    before, after = op_of(old), op_of(new)
    return (
        (type(new) is Op or new.value_index == getattr(old, "value_index", None))  # type: ignore[union-attr]
        and _is_same_computation(before, after)
        and [(id(t.op), t.value_index) for t in before.flat]
        == [(id(t.op), t.value_index) for t in after.flat]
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
    dtype = getattr(old, "dtype", None)
    return with_dtype(new, dtype.base_dtype) if dtype is not None and type(new) is Tensor else new
