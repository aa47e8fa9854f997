"""`substitute` and `rename`: edits that name their places."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Container, Mapping
from typing import Any

import tensorflow as tf

from metatf.errors import MetaReificationError, TargetError
from metatf.graph.program.body import (
    Body,
    Edit,
    Editor,
    identity,
    map_ops,
    may_be_a_shape,
    recolocated,
    tidied,
)
from metatf.graph.targets.kinds import adapter_for, names_of
from metatf.meta.convert.building import describe
from metatf.meta.convert.conversion import as_tensor, metatize
from metatf.meta.facts.shapes import Rejected, dims_of, shapes_of
from metatf.meta.logic.substitution import variables_in
from metatf.meta.terms import loops
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor, make_op, make_tensor, op_of, with_node
from metatf.meta.terms.dtypes import type_problem, with_dtype
from metatf.meta.terms.traversal import postorder
from metatf.ops.library import suggestion

_NODE_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.>/\-]*")


@rare_collections()
def substitute(target: Any, replacements: Mapping[Any, Any]) -> Any:
    """A copy of `target` in which each key's tensor is replaced by its value.

    A key is a name, a term, or a tensor (as `tensor.ref()` where tensors are not hashable). A value is a
    term, tensor, array or number, and may use the tensor that it replaces. All replacements are made at
    once, in the main graph. Shapes downstream are inferred again, and must still fit.
    """
    pairs = [(_key(old), as_tensor(new)) for old, new in replacements.items()]
    for _, new in pairs:
        if variables_in(new):
            raise TargetError(f"The replacement {new} holds the logic variable {variables_in(new)[0]}.")
    edit = Edit(lambda body: _substituted(body, pairs), enters_functions=False, reshapes=True)
    return adapter_for(target).transform(edit)


def _key(old: Any) -> Any:
    return old if isinstance(old, str) else metatize(old.deref() if hasattr(old, "deref") else old)


def _find(body: Body, key: Any, members: set[int]) -> Tensor:
    if id(op_of(key)) not in members:
        key = body.lookup(key if isinstance(key, str) else names_of(key)[0])
    if type(key) is Op and len(key.outputs) != 1:
        raise TargetError(f"{describe(key)} has {len(key.outputs)} outputs. Name one, as '{key.name}:0'.")
    return key if type(key) is Tensor else key.outputs[0]


def _substituted(body: Body, pairs: list[tuple[Any, Tensor]]) -> Body:
    members = set(map(id, body.ops))
    planned: dict[int, dict[int, Tensor]] = {}
    for key, new in pairs:
        if body.is_primary or names_of(key)[0].partition(":")[0] in body.by_name:
            old = _find(body, key, members)
            new = _adopted(with_dtype(new, old.dtype.base_dtype) if old.dtype else new, body, members)
            planned.setdefault(id(old.op), {})[old.value_index] = _in_place_of(old, new, members)
    editor, visited = Editor(), set()
    for op in body.ops:
        new_op = editor.rebuild(op)
        visited.add(id(op))
        if id(op) in editor.stale and id(op) not in planned:
            _check_fit(op, new_op)
        for index, new in planned.get(id(op), {}).items():
            old, new = make_tensor(op, index), _over_edited(new, op, editor, visited, planned, members)
            editor.replace(op, index, new)
            if may_be_a_shape(old) or (old.dtype, dims_of(old)) != (new.dtype, dims_of(new)):
                editor.stale.add(id(op))
    if not body.has_arguments:
        # An input that was replaced is no input any more, unless its replacement still reads it.
        used = {id(op) for op in postorder(t for new in planned.values() for t in new.values())}
        inputs = tuple(op for op in body.inputs if id(op) not in planned or id(op) in used)
        return tidied(body, editor.finish(dataclasses.replace(body, inputs=inputs))) if planned else body
    return tidied(body, editor.finish(body))


def _over_edited(
    new: Tensor, old: Op, editor: Editor, visited: set[int], planned: Container[int], members: set[int]
) -> Tensor:
    """`new`, with the other replacements made in the tensors that it uses, but not in place of those."""
    local = Editor()
    fresh = postorder([new], lambda op: id(op) in members)
    for used in [t for op in fresh for t in op.flat] + [new]:
        if id(used.op) not in members:
            continue
        if id(used.op) in visited:
            if id(used.op) in editor.ops:
                local.ops[id(used.op)] = editor.ops[id(used.op)]
        elif any(id(op) in planned and op is not old for op in postorder(used.op.deps)):
            raise TargetError(
                f"The replacement of {old.name!r} uses {used.name!r}, which another replacement changes. "
                "Make them in two calls."
            )
    for op in fresh:
        local.rebuild(op)
    return local.tensor(new)


def _adopted(new: Tensor, body: Body, members: set[int]) -> Tensor:
    """`new`, over the body's own ops where it uses those of another reading of the same graph."""

    def own(op: Op) -> Op | None:
        twin = op if id(op) in members else body.by_name.get(op.name)
        return twin if twin is not None and twin.node_def == op.node_def else None

    editor = Editor()
    for op in postorder([new], lambda op: own(op) is not None):
        if (
            op.source is not None
            and op.obj is not None
            and op.obj.graph is not body.graph
            and op.type != "Const"
        ):
            raise TargetError(f"The replacement uses {describe(op)}, which is in another graph.")
        for dep in op.deps:
            if (twin := own(dep)) is not None and twin is not dep:
                editor.ops[id(dep)] = twin
        editor.rebuild(op)
    twin = own(new.op)
    return editor.tensor(new) if twin is None else make_tensor(twin, new.value_index)


def _in_place_of(old: Tensor, new: Tensor, members: set[int]) -> Tensor:
    """`new`, under the name of `old` if it has none, and waiting for what `old` waits for."""
    node, op = old.op.node_def, new.op
    controls = tuple(loops.real(old.op.control_inputs))
    name = node.name if len(old.op.outputs) == 1 else None
    if id(op) in members or op.obj is not None or not op.op_def.schema.pure:
        return make_tensor(identity([new], name, controls), 0) if controls else new
    named = op.node_def.replace(name=op.node_def.name or name, device=op.node_def.device or node.device)
    return make_tensor(make_op(op.op_def, named, op.flat, op.control_inputs + controls), new.value_index)


def _check_fit(old: Op, new: Op) -> None:
    shapes = shapes_of(new)
    problem = type_problem(new) or (shapes.reason if isinstance(shapes, Rejected) else None)
    for before, after in zip(old.flat, new.flat, strict=True) if old.op_def.schema.may_call else ():
        fits = tf.TensorShape(dims_of(before)).is_compatible_with(dims_of(after))
        if before.dtype != after.dtype or not fits:
            problem = (
                f"it was traced for {before.dtype.name} {before.shape}, not {after.dtype.name} {after.shape}"
            )
    if problem:
        raise MetaReificationError(f"The substitution does not fit {describe(old)}: {problem}")


@rare_collections()
def rename(target: Any, names: Mapping[Any, str]) -> Any:
    """A copy of `target` with nodes of its main graph renamed. A key such as `"old/"` renames a scope.

    Inputs, control edges, colocations, signatures, savers and collections follow. Checkpoint keys and
    signature keys do not change, so stored weights still restore.
    """
    mapping = {names_of(old)[0].removesuffix(":0"): new.removesuffix(":0") for old, new in names.items()}
    scopes = sorted((old for old in mapping if old.endswith("/")), key=len, reverse=True)

    def new_name(name: str) -> str:
        scope = next((scope for scope in scopes if name.startswith(scope)), None)
        if name in mapping or scope is None:
            return mapping.get(name, name)
        return f"{mapping[scope].rstrip('/')}/{name[len(scope) :]}".lstrip("/")

    edit = Edit(lambda body: _renamed(body, mapping, new_name), enters_functions=False, renames=new_name)
    return adapter_for(target).transform(edit)


def _renamed(body: Body, mapping: Mapping[str, str], new_name: Callable[[str], str]) -> Body:
    known = body.by_name
    for old in mapping if body.is_primary else ():
        if old not in known and not (old.endswith("/") and any(name.startswith(old) for name in known)):
            is_scope = any(name.startswith(f"{old}/") for name in known)
            hint = f" For the scope, write '{old}/'." if is_scope else suggestion(old, list(known)[:20_000])
            raise TargetError(f"The graph has nothing named {old!r}.{hint}")
    results = {name: new_name(name) for name in known}
    counts = Counter(results.values())
    for name, new in results.items():
        if new != name and not _NODE_NAME.fullmatch(new):
            raise TargetError(f"{new!r} is not a valid node name. Use letters, digits and '_./-'.")
        if new != name and counts[new] > 1:
            raise TargetError(f"Renaming {name!r} would give two nodes named {new!r}.")

    def renamed(op: Op) -> Op:
        if op.op_def is loops.BACK_EDGE:
            source = op.node_def.attr["source"]
            return op if new_name(source) == source else with_node(op, loops.back_edge(new_name(source)))
        name = op.name
        if name is not None and new_name(name) != name:
            op = with_node(op, op.node_def.replace(name=new_name(name)))
        return recolocated(op, new_name)

    return map_ops(body, renamed)
