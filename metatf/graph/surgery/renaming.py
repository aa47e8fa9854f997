"""`rename` and `rename_signature`: new names for nodes, and new keys for what callers see."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping

from metatf.errors import TargetError
from metatf.graph.program.body import Body, map_ops, recolocated, with_name
from metatf.graph.program.places import SomePlace, ambiguous, bodies_with, locate_all
from metatf.graph.program.program import Program, Signature, choices
from metatf.graph.targets.kinds import SomeTarget, adapter_for, edit
from metatf.graph.targets.references import renamed
from metatf.meta.terms import Op, loops, with_node
from metatf.ops.library import suggestion

NODE_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.>/\-]*")


def rename(target: SomeTarget, names: Mapping[SomePlace, str]) -> SomeTarget:
    """A copy of `target` with the nodes at some places renamed. A key such as `"old/"` renames a scope.

    Inputs, control edges, colocations, signatures, savers and collections follow. Checkpoint keys and
    signature keys do not change, so stored weights still restore.
    """
    return edit(target, lambda program: with_new_names(program, _planned(program, names)))


def _planned(program: Program, names: Mapping[SomePlace, str]) -> dict[str | None, dict[str, str]]:
    """The new name of each node, by function. A node's own entry wins, and then its longest scope's."""
    planned: dict[str | None, dict[str, str]] = {}
    scopes = {
        old: new for old, new in names.items() if isinstance(old, str) and old.partition("@")[0].endswith("/")
    }
    for written in sorted(scopes, key=lambda scope: len(scope.partition("@")[0])):
        scope, new = written.partition("@")[0], scopes[written].rstrip("/")
        for body in _having_scope(program, written):
            inside = [name for name in body.by_name if name.startswith(scope)]
            planned.setdefault(body.function, {}).update(
                (name, f"{new}/{name[len(scope) :]}".lstrip("/")) for name in inside
            )
    for place, new in names.items():
        if isinstance(place, str) and place in scopes:
            continue
        try:
            locations = locate_all(program, place, must_exist=program.is_primary)[:1]
        except TargetError as error:
            if isinstance(place, str) and any(_has_scope(body, f"{place}/") for body in program.bodies()):
                raise TargetError(
                    f"The graph has nothing named {place!r}. For the scope, write '{place}/'."
                ) from error
            raise
        for location in locations:
            planned.setdefault(location.body.function, {})[location.op.name] = new.removesuffix(":0")
    return planned


def _has_scope(body: Body, scope: str) -> bool:
    return any(name.startswith(scope) for name in body.by_name)


def _having_scope(program: Program, place: str) -> list[Body]:
    """The main graph if it has the scope, and else the one function that does."""
    scope, _, function = place.partition("@")
    found = bodies_with(program, lambda body: _has_scope(body, scope) and function in ("", body.function))
    if len(found) > 1:
        raise ambiguous(place, [f"{scope}@{body.function}" for body in found])
    if not found and program.is_primary:
        scopes = {name.rpartition("/")[0] + "/" for body in program.bodies() for name in body.by_name}
        raise TargetError(f"The graph has nothing named {place!r}.{suggestion(scope, sorted(scopes))}")
    return found


def with_new_names(program: Program, planned: Mapping[str | None, Mapping[str, str]]) -> Program:
    """The program with the nodes of each function, and under `None` of its main graph, renamed."""
    in_main = planned.get(None, {})
    edited = program.with_main(_renamed_body(program.main, in_main))
    if planned.keys() - {None}:
        edited = edited.map(
            lambda body: _renamed_body(body, planned.get(body.function, {})) if body.function else body
        )

    def followed(names: Mapping[str, str]) -> dict[str, str]:
        return {key: renamed(name, in_main) for key, name in names.items()}

    signatures = {
        key: Signature(followed(each.inputs), followed(each.outputs), each.definition)
        for key, each in program.signatures.items()
    }
    return dataclasses.replace(edited, signatures=signatures, renamed=planned)


def _renamed_body(body: Body, new_names: Mapping[str, str]) -> Body:
    if not new_names:
        return body
    counts = Counter(new_names.get(name, name) for name in body.by_name)
    for name, new in new_names.items():
        if new != name and not NODE_NAME.fullmatch(new):
            raise TargetError(f"{new!r} is not a valid node name. Use letters, digits and '_./-'.")
        if new != name and counts[new] > 1:
            raise TargetError(f"Renaming {name!r} would give two nodes named {new!r}.")

    def under_its_new_name(op: Op) -> Op:
        if op.op_def is loops.BACK_EDGE:
            source = op.node_def.attr["source"]
            return with_node(op, loops.back_edge(new_names[source])) if source in new_names else op
        op = with_name(op, new_names[op.name]) if op.name in new_names else op
        return recolocated(op, lambda name: new_names.get(name, name))

    fed = frozenset(new_names.get(name, name) for name in body.fed)
    return dataclasses.replace(map_ops(body, under_its_new_name), fed=fed)


def rename_signature(
    model: SomeTarget,
    key: str,
    to: str | None = None,
    *,
    inputs: Mapping[str, str] | None = None,
    outputs: Mapping[str, str] | None = None,
) -> SomeTarget:
    """A copy of `model` in which the signature `key` is called `to`, or has other keys.

    Args:
        model: A loaded model. A function has one signature, `serving_default`, whose keys may change.
        key: The signature.
        to: Its new key.
        inputs: New keys for its inputs, by their old ones.
        outputs: The same for its outputs.
    """

    def change(program: Program) -> Program:
        old = program.signature(key)
        if to is not None and (not to or (to != key and to in program.signatures)):
            raise TargetError(
                f"The model has a signature {to!r} already." if to else "A key cannot be empty."
            )
        new = Signature(
            _with_new_keys(old.inputs, inputs or {}, "input"),
            _with_new_keys(old.outputs, outputs or {}, "output"),
            old.definition,
        )
        others = {each: signature for each, signature in program.signatures.items() if each != key}
        return dataclasses.replace(program, signatures=others | {to or key: new})

    return adapter_for(model).remade(change)


def _with_new_keys(names: Mapping[str, str], new_keys: Mapping[str, str], side: str) -> dict[str, str]:
    def new_key(key: str) -> str:
        stem, slash, part = key.rpartition("/")  # a part of a sparse or ragged tensor
        return (
            new_keys[stem] + slash + part if stem in new_keys and part.isdecimal() else new_keys.get(key, key)
        )

    for old, new in new_keys.items():
        if old not in names and f"{old}/0" not in names:
            raise TargetError(f"The signature has no {side} {old!r}.{choices(old, names)}")
        if not new:
            raise TargetError("A key cannot be empty.")
    result = {new_key(key): name for key, name in names.items()}
    if len(result) < len(names):
        twice = Counter(map(new_key, names)).most_common(1)[0][0]
        raise TargetError(f"The signature would have two {side}s with the key {twice!r}.")
    return result
