"""Cuts a program down to what some signatures need, with the state that they use."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping

from metatf.graph.program.body import Body, distinct, map_ops, no_op, tidied, with_name
from metatf.graph.program.program import Program, Signature
from metatf.graph.program.state import ANONYMOUS_TABLES, State, Variable, makes_a_resource, resource_of
from metatf.graph.program.tables import RESTORE_TABLES, as_named_table, restorer_with_constants, restoring_ops
from metatf.meta.convert.writing import Names
from metatf.meta.terms import Op, Value, postorder, reachable
from metatf.ops import traits


def pruned(
    program: Program,
    signatures: Mapping[str, Signature],
    effects: Iterable[Op] = (),
    kept: Iterable[str] = (),
) -> Program:
    """The program with only these signatures, `effects` and `kept` nodes. It gets a new saver on writing."""
    main, state, effects = program.main, program.state, tuple(effects)
    outputs = program.outputs_of(*signatures.values())
    fed = [main.tensor(name) for signature in signatures.values() for name in signature.inputs.values()]
    initializers = _needed_initializers(program, [*outputs, *fed, *effects])
    named = list(map(main.lookup, kept))
    used = {op.name for op in postorder([*outputs, *fed, *effects, *initializers, *named])}
    resources = {resource_of(op) for op in main.ops if op.name in used and makes_a_resource(op)}
    variables = {
        name: _without_borrowed_values(variable, main, resources)
        for name, variable in state.variables.items()
        if name in used or (name in main.by_name and resource_of(main.by_name[name]) in resources)
    }
    listed = list(map(main.lookup, State(variables).variable_nodes))
    arguments = distinct(tensor.op for tensor in fed if tensor.op.type in traits.INPUTS)
    needed = postorder([*outputs, *effects, *initializers, *listed, *named])
    others = [op for op in needed if op.type in traits.INPUTS]
    assets = {name: path for name, path in state.assets.items() if name in used}
    pinned = [*initializers, *map(main.lookup, assets), *named]
    body = dataclasses.replace(
        main,
        inputs=distinct([*arguments, *others]),
        results=tuple(outputs) if main.has_arguments else (),
        effects=effects,
        kept=() if main.has_arguments else (*outputs, *fed, *listed, *pinned),
        fed=main.fed & {*assets, *(tensor.op.name for tensor in fed)},
    )
    constants = {name: value for name, value in state.constants.items() if name in used}
    state = State(variables, constants, (), tuple(op.name for op in initializers), assets, is_of_a_part=True)
    if initializers and body.types & ANONYMOUS_TABLES:
        body = map_ops(body, as_named_table)
    return dataclasses.replace(program, main=tidied(main, body), signatures=signatures, state=state)


def _without_borrowed_values(variable: Variable, main: Body, resources: Collection[object]) -> Variable:
    """A saved variable, without its initializer if that would bring along another variable or more data."""

    def is_borrowed(op: Op) -> bool:
        if op.type == "Const" and op.dtypes == (variable.dtype,):
            return math.prod(op.node_def.attr.stored_dims() or ()) > (variable.shape.num_elements() or 1)
        return makes_a_resource(op) and resource_of(op) not in resources

    is_saved = variable.key is not None and variable.value is not None
    borrows = is_saved and any(map(is_borrowed, postorder(map(main.lookup, variable.nodes))))
    return dataclasses.replace(variable, nodes=()) if borrows else variable


def _needed_initializers(program: Program, roots: list[Value]) -> list[Op]:
    """The program's initializers, each with only the steps that touch what `roots` use."""
    main, names = program.main, Names(program.main.by_name)
    restored = list(restoring_ops(postorder(program.initializers)))
    known = set(map(id, restored))
    groups = {op.name: [step for step in _steps(op) if id(step) not in known] for op in program.initializers}
    for restorer in program.state.restorers:
        restored.append(with_name(restorer_with_constants(restorer), names.claim(f"{RESTORE_TABLES}/fill")))
    steps = [*restored, *(step for group in groups.values() for step in group)]
    touched = {id(step): _resources_in(program, [step]) for step in steps}
    needed = _resources_in(program, roots)
    kept: set[int] = set()
    while joining := [step for step in steps if id(step) not in kept and touched[id(step)] & needed]:
        kept.update(map(id, joining))
        needed.update(*(touched[id(step)] for step in joining))
    restored = [op for op in restored if id(op) in kept]
    is_ours = RESTORE_TABLES in main.by_name and main.by_name[RESTORE_TABLES].type == "NoOp"
    found = [no_op(restored, RESTORE_TABLES if is_ours else names.claim(RESTORE_TABLES))] if restored else []
    for name, group in groups.items():
        group = [step for step in group if id(step) in kept]
        if len(group) == 1 and group[0].name == name:
            found += group
        elif group:
            found.append(no_op(group, name))
    return found


def _steps(initializer: Op) -> list[Op]:
    """The ops that a tree of `NoOp`s waits on."""
    tree = reachable([initializer], lambda op: op.control_inputs if op.type == "NoOp" else ())
    return [op for op in tree if op.type != "NoOp"]


def _resources_in(program: Program, roots: list[Value]) -> set[tuple[str, str | int]]:
    ops = postorder(roots)
    ops += [op for body in program.library.reached_from(ops) for op in body.ops]
    return {resource_of(op) for op in ops if makes_a_resource(op)}
