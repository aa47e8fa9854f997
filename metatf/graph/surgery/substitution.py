"""`substitute`: replaces the tensors at some places."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Mapping, Sequence

import tensorflow as tf

from metatf.errors import MetaReificationError, TargetError
from metatf.graph.program.body import Body, Editor, distinct, identity, may_be_a_shape, tidied
from metatf.graph.program.callees import Callees
from metatf.graph.program.inlining import any_call, with_calls_inlined
from metatf.graph.program.old_gradients import OldGradients, functions_under_gradients
from metatf.graph.program.places import Location, Place, SomePlace, locate_all
from metatf.graph.program.program import Export, Program, Signature
from metatf.graph.program.tensors import may_have_one_shape
from metatf.graph.surgery.saved_functions import found_aliases
from metatf.graph.surgery.sizes.traced_sizes import check_resized_replacements
from metatf.graph.targets.kinds import SomeTarget, edit
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.graph.targets.saved_model.objects import KERAS_CALL_WITH_LOSSES, Objects
from metatf.meta.convert import Names, as_tensor, describe
from metatf.meta.convert.gradients import wraps_a_gradient
from metatf.meta.facts import Rejected, dims_of, shapes_of
from metatf.meta.logic.substitution import variables_in
from metatf.meta.terms import loops
from metatf.meta.terms.core import Op, Tensor, make_op, make_tensor, op_of
from metatf.meta.terms.dtypes import type_problem, with_dtype
from metatf.meta.terms.rebuilding import rebuilt
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.types import TensorLike
from metatf.ops import traits

Pairs = Sequence[tuple[Tensor, Tensor]]


def substitute(target: SomeTarget, replacements: Mapping[SomePlace, TensorLike]) -> SomeTarget:
    """A copy of `target` in which the tensor at each place is replaced by its value.

    A value is a term, tensor, array or number, and may use the tensor that it replaces. All replacements
    are made at once. Shapes downstream are inferred again, and must still fit. Signatures follow: an input
    that is replaced by a constant is an input no more.
    """
    pairs = [(place, as_tensor(new)) for place, new in replacements.items()]
    for _, new in pairs:
        if variables_in(new):
            raise TargetError(f"The replacement {new} holds the logic variable {variables_in(new)[0]}.")
    objects = target.objects if isinstance(target, TFlowMetaGraph) and target.source is None else None
    return edit(target, lambda program: _substituted_program(program, pairs, objects))


def _substituted_program(
    program: Program, replacements: Sequence[tuple[Place, Tensor]], objects: Objects | None
) -> Program:
    planned: dict[str | None, list[tuple[Tensor, Tensor]]] = {}
    places: list[Location] = []
    values = program.library.over_portable_ops([new for _, new in replacements])
    for (place, _), new in zip(replacements, values, strict=True):
        for location in locate_all(program, place, must_exist=program.is_primary):
            pair = location.tensor, _for_signature(new, program, location.signature)
            planned.setdefault(location.body.function, []).append(pair)
            places.append(location)

    held = functions_under_gradients(program) if planned.keys() - {None} else {}

    def replaced(body: Body, pairs: Pairs) -> Body:
        return _substituted(body, pairs, OldGradients(body, held.get(str(body.function))))

    def changed(body: Body) -> Body:
        if body.function is None or body.function not in planned:
            return body
        # The body is a copy if a function that it calls was changed.
        return replaced(body, [(body.tensor(str(old.name)), new) for old, new in planned[body.function]])

    if not planned:
        return program
    edited = program.with_main(replaced(program.main, planned[None])) if None in planned else program
    if planned.keys() != {None}:
        edited = edited.map(changed)
    if not program.main.has_arguments and None in planned:
        signatures = {
            key: _with_inputs_updated(each, program, edited) for key, each in program.signatures.items()
        }
        edited = dataclasses.replace(edited, signatures=signatures)
    constants = {old.op.name for old, new in planned.get(None, ()) if _fixes_an_input(old, new)}
    edited = _with_constants_passed_in(edited, constants) if constants and program.main.named else edited
    return _without_stale_exports(edited, program, places, objects if program.is_primary else None)


def _for_signature(new: Tensor, program: Program, key: str | None) -> Tensor:
    """`new`, for the signature `key`: over its own inputs and outputs, where it uses another signature's."""
    if key is None:
        return new
    own, tensor, pairs = program.signatures[key], program.main.tensor, []
    for other in program.signatures.values():
        for mine, theirs in (own.inputs, other.inputs), (own.outputs, other.outputs):
            shared = [each for each in mine if theirs.get(each, mine[each]) != mine[each]]
            pairs += [(tensor(theirs[each]), tensor(mine[each])) for each in shared]
    (result,) = rebuilt([new], pairs) if pairs else [new]
    assert isinstance(result, Tensor)
    return result


def _with_inputs_updated(signature: Signature, old: Program, new: Program) -> Signature:
    """The signature, less the inputs that were replaced, and with the placeholders that came instead."""
    needed = [op for op in postorder(new.outputs_of(signature)) if op.type == "Placeholder"]
    needed_before = {op.name for op in postorder(old.outputs_of(signature))}
    fed = {new.main.tensor(name).op.name for name in signature.inputs.values()}
    added = [op for op in needed if op.name not in fed and op.name not in needed_before]
    before, after = ({op.name for op in each.main.of_type(traits.INPUTS)} for each in (old, new))
    gone = [key for key, name in signature.inputs.items() if name.partition(":")[0] in before - after]
    inputs = {key: name for key, name in signature.inputs.items() if key not in gone}
    keys = Names(inputs)
    for op in added:
        inputs[gone[0] if len(gone) == len(added) == 1 else keys.claim(op.name)] = f"{op.name}:0"
    return dataclasses.replace(signature, inputs=inputs)


def _fixes_an_input(old: Tensor, new: Tensor) -> bool:
    return old.op.type in traits.INPUTS and new.op.type == "Const"


def _with_constants_passed_in(program: Program, constants: Container[str]) -> Program:
    """Inline the calls that take one of the `constants`, so that rules see it where it is used."""

    def chosen(op: Op) -> str | None:
        return any_call(op) if any(t.op.type == "Const" and t.op.name in constants for t in op.flat) else None

    if not any(map(chosen, program.main.callers)):
        return program
    return program.with_main(with_calls_inlined(program.main, program.library, chosen))


def _without_stale_exports(
    new: Program, old: Program, places: Sequence[Location], objects: Objects | None
) -> Program:
    """`new`, without the saved functions that would compute the old model. Writing it may then be refused."""
    apart = [name for name, each in old.exports.items() if not each.alias]
    by_keras = set(filter(objects.is_made_by_keras, apart)) if objects else set()
    stale = {name for name in apart if _has_a_stale_copy(old, name, places, name in by_keras)}
    aliases: dict[str, Export] = {}
    if objects is not None:
        # A function that repeats a signature follows the edit. Its other traces cannot.
        at_an_input = any(place.op.type == "Placeholder" for place in places)
        aliases = found_aliases(old, objects, [name for name in apart if at_an_input or name in stale])
        paths = {each.path for each in aliases.values()}
        paths |= {path.replace("__call__", KERAS_CALL_WITH_LOSSES) for path in paths}
        stale.update(name for name in apart if old.exports[name].path in paths)
    exports = {name: each for name, each in old.exports.items() if name not in stale}
    return dataclasses.replace(new, exports=exports | aliases)


def _has_a_stale_copy(program: Program, export: str, places: Sequence[Location], is_by_keras: bool) -> bool:
    """Whether a saved function has its own copy of an op at `places`, which is not replaced too."""
    results = {id(op_of(value)) for value in program.results}
    bodies = {body.function: body for body in program.library.reached_from((), [export])}
    takes_data = export not in bodies or any(op.dtypes != (tf.resource,) for op in bodies[export].inputs)
    if is_by_keras and not takes_data:
        return False  # a penalty on the weights, which holds whatever the model computes with them
    # Any function may give the same result as a signature, if it takes the data for that.
    may_give_a_result = takes_data or not all(each.inputs for each in program.signatures.values())
    if may_give_a_result and any(id(place.op) in results for place in places):
        return True
    is_of_the_model = is_by_keras or program.exports[export].shares_variables
    kinds = [_kind(place.op) for place in places if is_of_the_model or place.body.function is None]
    replaced = [_kind(place.op) for place in places if place.body.function in bodies]
    stale = [kind for kind in kinds if kind not in replaced and kind[0] != "Placeholder"]
    return any(_kind(op) in stale for body in bodies.values() for op in body.ops)


def _kind(op: Op) -> tuple[object, ...]:
    """What two traces of one line of Python have in common: type, unscoped name and constant value."""
    value = op.node_def.attr.essential() if op.type == "Const" else None
    return op.type, str(op.name).rpartition("/")[2], value


def _substituted(body: Body, pairs: Pairs, gradients: OldGradients) -> Body:
    """`body` with each of its tensors in `pairs` replaced. Its `gradients` follow."""
    members = set(map(id, body.ops))
    planned: dict[int, dict[int, Tensor]] = {}
    for old, new in pairs:
        if old.dtype == tf.resource != new.dtype:
            raise TargetError(
                f"{old.name!r} is the handle of a variable or a table, not its value. Use `with_weights`, "
                "or `freeze` the target first."
            )
        new = _over_own_ops(with_dtype(new, old.dtype.base_dtype) if old.dtype else new, body, members)
        if reason := gradients.obstacle_to_substituting(old, new):
            raise TargetError(f"Cannot substitute {old.name!r}: {reason}.")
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
    check_resized_replacements(body, editor, [old for old, _ in pairs])

    def finished(body: Body) -> Body:
        return gradients.followed(editor.finish(body), editor, (old.op for old, _ in pairs))

    if body.has_arguments:
        edited = tidied(body, finished(body))
        _check_is_a_function(body, edited)
        return edited
    # An input that was replaced is no input any more, unless its replacement still reads it.
    used = postorder(tensor for new in planned.values() for tensor in new.values())
    inputs = [op for op in body.inputs if id(op) not in planned or any(op is each for each in used)]
    edited = finished(dataclasses.replace(body, inputs=tuple(inputs)))
    brought = [op for op in edited.ops if op.type in traits.INPUTS and id(op) not in members]
    if body.named:
        edited = dataclasses.replace(edited, inputs=distinct([*edited.inputs, *brought]))
    return tidied(body, edited)


def _check_is_a_function(old: Body, new: Body) -> None:
    """Refuse an edit of a function that changes what it takes from its callers, or gives them."""
    arguments = set(map(id, new.inputs))
    for op in new.ops:
        is_new = id(op) not in arguments and op.source is None and op.name not in old.by_name
        if op.type == "Placeholder" and is_new:
            raise TargetError(
                f"The replacement uses {describe(op)}, which the function does not take. "
                "Use `extract` to give a function other inputs, or `inline` to reach the main graph's."
            )
    for before, after in zip(old.results, new.results, strict=True) if old.function else ():
        assert isinstance(before, Tensor) and isinstance(after, Tensor)
        if before.dtype != after.dtype or not may_have_one_shape(before, after):
            raise MetaReificationError(
                f"The substitution does not fit the function {old.function!r}: its callers expect "
                f"{before.dtype.name} {before.shape}, not {after.dtype.name} {after.shape}. "
                "`inline` it first."
            )


def _over_edited(
    new: Tensor, old: Op, editor: Editor, visited: set[int], planned: Container[int], members: set[int]
) -> Tensor:
    """`new`, over the edited copies of the ops that it uses. A replaced tensor keeps its old meaning."""
    local = Editor()
    fresh = postorder([new], lambda op: id(op) in members)
    for used in [dep for op in fresh for dep in op.deps] + [new.op]:
        if id(used) not in members:
            continue
        if id(used) in visited:
            if id(used) in editor.ops:
                local.ops[id(used)] = editor.ops[id(used)]
        elif any(id(op) in planned and op is not old for op in postorder(used.deps)):
            raise TargetError(
                f"The replacement of {old.name!r} uses {used.name!r}, which another replacement changes. "
                "Make them in two calls."
            )
    for op in fresh:
        local.rebuild(op)
    return local.tensor(new)


def _over_own_ops(new: Tensor, body: Body, members: set[int]) -> Tensor:
    """`new`, over the body's own ops where it uses those of another reading of the same graph."""
    editor = Editor()
    editor.ops |= _counterparts(new, body, members)
    known = members.union(editor.ops)
    for op in postorder([new], lambda op: id(op) in known):
        if isinstance(op.source, tf.Operation) and op.source.graph is not body.graph and op.type != "Const":
            raise TargetError(f"The replacement uses {describe(op)}, which is in another graph.")
        editor.rebuild(op)
    return editor.tensor(new)


def _counterparts(new: Tensor, body: Body, members: set[int]) -> dict[int, Op]:
    """The body's op for each op behind `new` that has its name and attrs, and computes from the same."""
    counterparts: dict[int, Op] = {}
    for op in loops.without_markers(postorder([new], lambda op: id(op) in members)):
        counterpart = body.by_name.get(op.name)
        if counterpart is None or not _is_the_same_node(op, counterpart):
            continue
        operands = [
            [
                (id(counterparts.get(id(t.op), t.op)), t.value_index)
                for t in flat
                if loops.without_markers([t.op])
            ]
            for flat in (op.flat, counterpart.flat[: len(op.flat)])
        ]
        if operands[0] == operands[1]:
            counterparts[id(op)] = counterpart
        elif not op.op_def.schema.pure:
            raise TargetError(
                f"The replacement uses {describe(op)}, which has other inputs in the target. "
                "Take the term from the target itself."
            )
    return counterparts


def _is_the_same_node(op: Op, counterpart: Op) -> bool:
    """Whether two ops are readings of one node. A portable gradient has another name, and more inputs."""
    return op.node_def == counterpart.node_def or (wraps_a_gradient(op) and wraps_a_gradient(counterpart))


def _in_place_of(old: Tensor, new: Tensor, members: set[int]) -> Tensor:
    """`new`, under the name of `old` if it has none, and waiting for what `old` waits for.

    The result of a call waits for the effects inside its function.
    """
    node, op = old.op.node_def, new.op
    controls = tuple(loops.without_markers(old.op.control_inputs))
    if Callees().hides_an_effect(old.op):
        controls += (identity([old], None),)
    name = node.name if len(old.op.outputs) == 1 else None
    if id(op) in members or op.obj is not None or not op.op_def.schema.pure:
        return make_tensor(identity([new], name, controls), 0) if controls else new
    named = op.node_def.replace(name=op.node_def.name or name, device=op.node_def.device or node.device)
    return make_tensor(make_op(op.op_def, named, op.flat, op.control_inputs + controls), new.value_index)


def _check_fit(old: Op, new: Op) -> None:
    shapes = shapes_of(new)
    problem = type_problem(new) or (shapes.reason if isinstance(shapes, Rejected) else None)
    for before, after in zip(old.flat, new.flat, strict=True) if old.op_def.schema.may_call else ():
        if before.dtype != after.dtype or not may_have_one_shape(before, after):
            problem = (
                f"it was traced for {before.dtype.name} {before.shape}, not {after.dtype.name} {after.shape}"
            )
    if problem:
        raise MetaReificationError(f"The substitution does not fit {describe(old)}: {problem}")
