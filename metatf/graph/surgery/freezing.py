"""`freeze`: a model whose variables are constants."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from metatf import limits
from metatf.errors import TargetError
from metatf.graph.program.body import Body, map_ops, no_op, tidied
from metatf.graph.program.branches import without_dead_switches
from metatf.graph.program.control_edges import without_redundant_controls
from metatf.graph.program.duplicate_signatures import with_duplicate_signatures_merged
from metatf.graph.program.inlining import Inliner, call_or_taken_branch
from metatf.graph.program.program import Export, Program
from metatf.graph.program.pruning import pruned
from metatf.graph.program.state import Readable, State, Variable, resource_of
from metatf.graph.surgery.inlining import without_calls
from metatf.graph.surgery.saved_functions import with_frozen_functions
from metatf.graph.surgery.variable_reads import VARIABLE_READS, with_values
from metatf.graph.targets import Target, adapter_for
from metatf.graph.targets.saved_model.objects import Objects
from metatf.meta.terms import Attrs, Op, Tensor, op_of, postorder, rare_collections
from metatf.meta.terms.core import make_leaf
from metatf.meta.terms.dtypes import CONST
from metatf.ops import traits


@rare_collections()
def freeze(concrete_function: Target, signature: str | None = None) -> Target:
    """A copy of any target with its calls inlined, and the variables' present values as constants.

    A loaded model keeps its signatures, saved functions, tables, assets and other meta graphs. A
    `tf.function` or a Keras model must have one trace, and gives a `ConcreteFunction`. A live graph takes its
    values from the default Session.

    Args:
        concrete_function: The target.
        signature: The one signature to keep. All else is then cut away.

    Raises:
        TargetError: if the program assigns to a variable, unless only a dead branch or an unused result
            needs that; if a variable has no value; or if the values are too large for one graph.
    """
    adapter = adapter_for(concrete_function).with_one_trace()
    objects = adapter.stored.objects if adapter.stored and signature is None else None
    return adapter.remade(lambda program: frozen(program, signature, objects))


def frozen(program: Program, key: str | None = None, objects: Objects | None = None) -> Program:
    """`program` with constants for its variables. With its SavedModel's `objects`, saved functions stay."""
    chosen = list(program.signatures) if key is None else [program.signature_key(key)]
    signatures = {each: program.signature(each) for each in chosen or [program.signature_key()]}
    variables = {
        resource_of(program.main.by_name[name]): each for name, each in program.state.variables.items()
    }
    exports = {
        name: export
        for name, export in program.exports.items()
        if export.alias or (objects is not None and not objects.is_keras_internal(name))
    }
    kept = [] if objects is None else _read_by_objects(program, objects, exports)
    if objects is not None and objects.graph.nodes and not program.signatures:
        signatures = {}
    # Inline and prune first, so that only the variables which are really read become constants.
    cut = dataclasses.replace(program, signatures=signatures, exports=exports)
    cut = cut if cut.main.has_arguments else pruned(cut, signatures, kept=kept)
    inliner = Inliner(cut.library, call_or_taken_branch)
    main = inliner.inlined(cut.main).keeping(inliner.unused)
    main = _without_unused_assignments(without_dead_switches(without_redundant_controls(main)), cut)
    cut = pruned(cut.with_main(tidied(cut.main, main)), signatures, main.effects, kept)
    cut = without_calls(cut, call_or_taken_branch, only_called=True)

    values = _values(cut, variables)
    staying = {name: each for name, each in cut.state.variables.items() if name not in values}
    main = _with_constants(cut, values)
    cut = dataclasses.replace(cut, main=main, state=dataclasses.replace(cut.state, variables=staying))
    cut = with_duplicate_signatures_merged(cut)
    cut = pruned(cut, cut.signatures, main.effects, kept)
    cut = dataclasses.replace(cut, state=dataclasses.replace(cut.state, is_of_a_part=key is not None))
    if objects is not None:
        cut = with_frozen_functions(cut, objects, values.keys() & cut.main.by_name.keys())
    return cut if program.signatures else dataclasses.replace(cut, signatures={})


def _read_by_objects(program: Program, objects: Objects, exports: Mapping[str, Export]) -> list[str]:
    """The nodes that must stay for `tf.saved_model.load`, whether or not a signature needs them."""
    if not objects.graph.nodes:
        return []
    going = [name for name, export in program.exports.items() if export.alias or name not in exports]
    return [*program.state.assets, *objects.constants_read(but_by={*going, *objects.signature_functions})]


def _without_unused_assignments(body: Body, program: Program) -> Body:
    """Drop the assignments to a variable that is read only for a result that nothing uses.

    A generator's seed is such a variable when its draw goes unused. A counter that is never read is not.
    """
    variables = {id(body.by_name[name]) for name in program.state.variables if name in body.by_name}
    uses: dict[int, frozenset[int]] = {}
    """The variables that each op's value depends on."""
    assignments: dict[int, list[Op]] = {}
    for op in body.ops:
        own = [id(op)] if id(op) in variables else []
        uses[id(op)] = frozenset(own).union(*(uses[id(tensor.op)] for tensor in op.flat))
        if op.type.startswith("Assign") and op.dtypes == () and id(op.flat[0].op) in variables:
            assignments.setdefault(id(op.flat[0].op), []).append(op)
    writes = {id(op) for ops in assignments.values() for op in ops}
    program = program.with_main(body)
    needed = [*map(op_of, program.results), *program.initializers]
    needed += [op for op in postorder([*needed, *body.effects]) if op.op_def.schema.has_effect]
    in_use = frozenset().union(*(uses[id(op)] for op in needed if id(op) not in writes))
    alive = set(map(id, postorder([*needed, *body.effects])))
    unused = [op for op in body.ops if id(op) not in alive and op.op_def.schema.pure]
    idle = frozenset().union(*(uses[id(op)] for op in unused)) - in_use
    while True:  # an assignment that stays may read a variable that seemed unused
        staying = [op for variable, ops in assignments.items() if variable not in idle for op in ops]
        if idle.isdisjoint(read := frozenset().union(*(uses[id(op)] for op in staying))):
            break
        idle -= read
    dropped = {op.name for variable in idle for op in assignments.get(variable, ())}
    if not dropped:
        return body
    body = map_ops(body, lambda op: no_op(op.control_inputs, op.name) if op.name in dropped else op)
    return without_redundant_controls(body)


def assigned_on_loading(program: Program) -> set[tuple[str, str | int]]:
    """The resources that the init op may change."""
    ops = Inliner(program.library).inlined(Body(kept=tuple(program.initializers))).ops
    effects = [op for op in ops if op.op_def.schema.has_effect and op.type not in VARIABLE_READS]
    return {resource_of(tensor.op) for op in effects for tensor in op.flat}


def _values(program: Program, known: Mapping[tuple[str, str | int], Variable]) -> dict[str, Readable]:
    """What to freeze each node to. A variable that the init op assigns stays a variable."""
    main, state = program.main, program.state
    initializing = [op for op in postorder(program.initializers) if op.type not in VARIABLE_READS]
    assigned = assigned_on_loading(program)
    used = postorder([*program.results, *main.effects, *initializing])
    values, size = dict(state.constants), 0
    for op in used:
        if (op.type in traits.VARIABLES or op.name in state.variables) and resource_of(op) not in assigned:
            variable = known.get(resource_of(op))
            if variable is None or variable.value is None:
                raise TargetError(
                    f"Cannot freeze the variable {op.name!r}, as the target does not hold its value. "
                    "Load the whole SavedModel, or freeze a live graph inside `with session.as_default():`."
                )
            values[op.name] = variable.value
            size += (variable.shape.num_elements() or 0) * variable.dtype.size
    if size > limits.FILE_BYTES:
        raise TargetError(
            f"Cannot freeze {size:,} bytes of variables: a graph is one message, of at most 2 GiB. Keep them "
            "as variables, or `extract` a smaller part and freeze that."
        )
    return values


def _with_constants(program: Program, values: Mapping[str, Readable]) -> Body:
    """The main graph, with a constant for each variable or captured tensor in `values`."""
    main, variables = program.main, values.keys() - program.state.constants.keys()
    # The nodes that a graph lists with its variables, such as their initializers, have no use any more.
    gone = {name: each for name, each in program.state.variables.items() if name in variables}
    listed = set(State(gone).variable_nodes)
    kept = [*(value for value in main.kept if op_of(value).name not in listed), *program.results]
    kept += program.initializers
    inputs = tuple(op for op in main.inputs if op.name not in values)
    body = dataclasses.replace(main, inputs=inputs, kept=tuple(kept))
    handles = {name: name for name in variables}
    constants = {name: _constant(value.read(), name) for name, value in values.items()}
    return tidied(main, without_redundant_controls(with_values(body, program.library, constants, handles)))


def _constant(value: np.ndarray, name: str) -> Tensor:
    """A constant that holds `value` itself. The usual constructors would copy it."""
    return make_leaf(Attrs(CONST, {"dtype": tf.as_dtype(value.dtype), "value": value}), name)
