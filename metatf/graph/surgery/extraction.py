"""`extract` and `add_outputs`: other inputs and outputs for a model, at places inside it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from metatf.errors import TargetError
from metatf.graph.program.body import Body, identity, placeholder, tidied, with_replaced
from metatf.graph.program.calls import CALLERS
from metatf.graph.program.control_edges import with_controls, without_redundant_controls
from metatf.graph.program.dataflow import downstream, producers
from metatf.graph.program.inlining import Inliner, any_call, plain_call, reason_not_to_inline
from metatf.graph.program.places import Location, Place, ambiguous, listed, locate_all
from metatf.graph.program.program import DEFAULT_SIGNATURE, Program, Signature, default_first
from metatf.graph.program.pruning import pruned
from metatf.graph.program.unused_results import CHECKS, effect_types, without_unused_results
from metatf.graph.surgery.renaming import with_new_names
from metatf.graph.targets.kinds import SomeTarget, adapter_for
from metatf.graph.targets.saved_model.signatures import has_fixed_keys, with_composites
from metatf.meta.convert.writing import Names
from metatf.meta.facts import dims_of
from metatf.meta.terms import Op, Tensor, Value, loops, postorder, reachable


def extract(
    target: SomeTarget, outputs: Mapping[str, Place], inputs: Mapping[str, Place] | None = None
) -> SomeTarget:
    """The part of `target` between some places, with the variables, tables and assets that it needs.

    Args:
        target: Any target. Of tensors or a function, the part gives a dict.
        outputs: The place of each output, by its new key.
        inputs: The same for inputs. A further input that the part needs is kept, under its old key.
    """
    _check_keys(outputs, "outputs")
    if inputs:
        _check_keys(inputs, "inputs")
    return adapter_for(target).remade(lambda program: _extracted(program, outputs, inputs or {}))


def add_outputs(target: SomeTarget, outputs: Mapping[str, Place]) -> SomeTarget:
    """A copy of `target` that also gives the tensor at each place, under its key.

    Each signature that computes the tensor gains it. A signature to classify or regress with has fixed keys,
    so if there is no other, the outputs go in a new one, `predict`. Tensors and functions then give a dict,
    with their old results under keys such as `output_0`.
    """
    _check_keys(outputs, "outputs")
    return adapter_for(target).remade(lambda program: _with_more_outputs(program, outputs))


def _check_keys(places: Mapping[str, Place], argument: str) -> None:
    if not isinstance(places, Mapping) or not places or not all(isinstance(k, str) and k for k in places):
        raise TargetError(
            f"`{argument}` is a dict from new keys to places, such as {{'features': 'dense/Relu'}}."
        )


class _InlinedPlaces:
    """A program with the calls inlined that lead to some places, so that those are in its main graph."""

    def __init__(
        self, program: Program, outputs: Iterable[Place], inputs: Iterable[Place], inlines_all: bool
    ) -> None:
        self.original = program
        self.signatures = dict(program.signatures) or {DEFAULT_SIGNATURE: program.signature()}
        self.keys = default_first(self.signatures)
        self.locations = [locate_all(program, place, side="outputs") for place in outputs]
        self.locations += [locate_all(program, place, side="inputs") for place in inputs]
        wanted = {each.body.function for found in self.locations for each in found}

        def chosen(op: Op) -> str | None:
            leads_to_a_place = any(body.function in wanted for body in program.library.reached_from([op]))
            if leads_to_a_place and (reason := reason_not_to_inline(op)):
                raise TargetError(
                    f"Cannot reach into the call {op.name!r}: {reason}. Name a tensor outside it, or return "
                    "the tensor from that function and export the model again."
                )
            return any_call(op) if leads_to_a_place else plain_call(op) if inlines_all else None

        self.inliner = Inliner(program.library, chosen)
        here = [each.tensor for found in self.locations for each in found if each.body.function is None]
        main = self.inliner.inlined(program.main.keeping(here))
        copies = [tensor for found in self.locations for each in found for _, tensor in self._copies(each)]
        main = tidied(program.main, without_redundant_controls(main.keeping(copies)))
        self.program = program.with_main(main)

    def _copies(self, location: Location) -> list[tuple[Op, Tensor]]:
        copies = self.inliner.copies.get((str(location.body.function), location.op.name), ())
        return [(call, tensors[location.tensor.value_index]) for call, tensors in copies]

    def name_for(self, position: int, key: str) -> str | None:
        """The name in the main graph of one place, as the signature `key` runs it; `None` if it does not."""
        first, *_ = found = self.locations[position]
        if first.signature is not None:
            return next((each.tensor.name for each in found if each.signature == key), None)
        if first.body.function is None:
            return first.tensor.name
        served = {op.name for op in postorder(self.original.outputs_of(self.signatures[key]))}
        runs_all = self.original.main.has_arguments or not self.original.signatures
        names = [str(tensor.name) for call, tensor in self._copies(first) if runs_all or call.name in served]
        if len(names) > 1:
            raise TargetError(
                f"{ambiguous(str(first), names)} Its function is called {len(names)} times, and those are "
                "its names after `inline`."
            )
        return names[0] if names else None

    def out_of_reach(self, position: int) -> TargetError:
        location, served = self.locations[position][0], list(self.original.served_functions())
        if location.body.function not in (None, *(body.function for body in served)):
            # Keras saves each layer several times, and `find` reports every copy. Suggest the served ones.
            bodies = self.original.main, *served
            alike = [op.name for body in bodies for op in body.ops if op.type == location.op.type]
            advice = f" They run {listed(alike)}." if alike else ""
            return TargetError(f"{str(location)!r} is in a function that no signature calls.{advice}")
        return TargetError(
            f"{str(location)!r} has no one value for a signature to give or take: it is in a loop or a "
            "branch, or needs another signature's inputs. Name a tensor outside that."
        )

    def tensor(self, position: int, name: str) -> Tensor:
        """The main graph's tensor `name`, for the place at `position`, if a signature can take or give it."""
        tensor = self.program.main.tensor(name)
        if tensor.dtype in (tf.resource, tf.variant):
            raise TargetError(
                f"{name!r} is a {tensor.dtype.name} handle, not data. Name an op that reads it."
            )
        if id(tensor.op) in loops.inside_loops([tensor]):
            raise self.out_of_reach(position)
        # The op that keeps an inlined call's name only gathers its results, and nothing reads it.
        was = self.original.main.by_name.get(tensor.op.name)
        if was is not None and was.type in CALLERS and tensor.op.type in ("Identity", "IdentityN"):
            return tensor.op.flat[tensor.value_index]
        return tensor


def _unfed(tensors: Sequence[Value], signature: Signature) -> list[Op]:
    """The placeholders that `tensors` need, and that the signature does not feed."""
    fed = {name.partition(":")[0] for name in signature.inputs.values()}
    return [op for op in postorder(tensors, lambda op: op.name in fed) if op.type == "Placeholder"]


def _with_more_outputs(program: Program, outputs: Mapping[str, Place]) -> Program:
    inlined = _InlinedPlaces(program, outputs.values(), (), inlines_all=False)
    main, signatures = inlined.program.main, dict(inlined.signatures)
    names, added = Names(main.by_name), []
    copies: dict[str, str] = {}
    for position, new_key in enumerate(outputs):
        found = {key: name for key in inlined.keys if (name := inlined.name_for(position, key))}
        tensors = {key: inlined.tensor(position, name) for key, name in found.items()}
        if program.signatures and not main.has_arguments:
            tensors = {key: t for key, t in tensors.items() if not _unfed([t], signatures[key])}
        if not tensors:
            raise inlined.out_of_reach(position)
        free = {key: tensor for key, tensor in tensors.items() if not has_fixed_keys(signatures[key])}
        if not free:  # TensorFlow Serving would refuse another output, so a copy of the signature gains it
            key = next(iter(tensors))
            if key not in copies:
                copies[key] = Names(signatures).claim("predict")
                signatures[copies[key]] = dataclasses.replace(signatures[key], definition=None)
            free = {copies[key]: tensors[key]}
        for key, tensor in free.items():
            if new_key in signatures[key].outputs:
                raise TargetError(f"The model has an output {new_key!r} already. Choose another key.")
            added.append(identity([tensor], names.claim(_node_name(new_key))))
            more = {**signatures[key].outputs, new_key: f"{added[-1].name}:0"}
            signatures[key] = dataclasses.replace(signatures[key], outputs=more)
    if not program.signatures:  # a bare graph takes whichever placeholders its outputs need
        signature = signatures[DEFAULT_SIGNATURE]
        inputs = {**signature.inputs, **{op.name: f"{op.name}:0" for op in _unfed(added, signature)}}
        signatures[DEFAULT_SIGNATURE] = dataclasses.replace(signature, inputs=inputs)
    return dataclasses.replace(inlined.program, main=main.keeping(added), signatures=signatures)


def _extracted(program: Program, outputs: Mapping[str, Place], inputs: Mapping[str, Place]) -> Program:
    whole_outputs, whole_inputs = outputs, inputs
    outputs, inputs = _in_parts(program, outputs, "outputs"), _in_parts(program, inputs, "inputs")
    inlined = _InlinedPlaces(program, outputs.values(), inputs.values(), inlines_all=True)
    positions = range(len(outputs) + len(inputs))
    for key in inlined.keys:
        found = [inlined.name_for(position, key) for position in positions]
        if None not in found:
            break
    else:
        default = inlined.keys[0]
        raise inlined.out_of_reach(next(at for at in positions if inlined.name_for(at, default) is None))
    tensors = [inlined.tensor(position, str(name)) for position, name in enumerate(found)]
    main, names = inlined.program.main, Names(inlined.program.main.by_name)
    results = [identity([tensor], names.claim("output")).output(0) for tensor in tensors[: len(outputs)]]
    cuts = dict(zip(inputs, tensors[len(outputs) :], strict=True))
    if len({tensor.name for tensor in cuts.values()}) < len(cuts):
        raise TargetError(f"Two of the inputs {', '.join(map(repr, cuts))} name one tensor.")
    arguments = {each: placeholder(t.dtype, dims_of(t), names.claim("input")) for each, t in cuts.items()}
    pairs = [(cuts[each], arguments[each].output(0)) for each in cuts]
    main = with_replaced(main.keeping(results), pairs).keeping(arguments.values())
    main = _without_checks_of_other_inputs(main, [str(result.name) for result in results], inlined.program)
    signature = Signature(
        {each: f"{op.name}:0" for each, op in arguments.items()},
        {each: str(result.name) for each, result in zip(outputs, results, strict=True)},
    )
    part = with_only_needed_results(dataclasses.replace(inlined.program, main=main, exports={}), signature)
    further = _further_inputs(part, signature, [inlined.signatures[key], *inlined.signatures.values()])
    complete = Signature({**signature.inputs, **further}, signature.outputs)
    part = named_by_keys(pruned(part, {DEFAULT_SIGNATURE: complete}), signature)
    source = _under_new_keys(inlined.signatures[key], whole_inputs, whole_outputs)
    complete = with_composites(
        part.signature(), inputs_of=[inlined.signatures[key], source], outputs_of=source
    )
    return dataclasses.replace(part, signatures={DEFAULT_SIGNATURE: complete})


def with_only_needed_results(program: Program, signature: Signature) -> Program:
    """`program`, in which the calls, branches and loops that `signature` runs compute nothing else."""
    main = program.main
    ends = (*program.outputs_of(signature), *map(main.tensor, signature.inputs.values()))
    cut = dataclasses.replace(main, results=(), effects=(), kept=ends)
    trimmed = without_unused_results(without_redundant_controls(cut), program.library)
    if trimmed is cut:
        return program
    state = program.state
    names = [*state.variable_nodes, *state.initializers, *state.assets, *(op.name for op in main.inputs)]
    known = [main.by_name[name] for name in names if name in main.by_name]
    return program.with_main(tidied(main, trimmed.keeping(known)))


def _in_parts(program: Program, places: Mapping[str, Place], side: str) -> dict[str, Place]:
    """`places`, with the key of each sparse or ragged tensor replaced by the keys of its parts."""
    keys = [key for signature in program.signatures.values() for key in getattr(signature, side)]
    found: dict[str, Place] = {}
    for new_key, place in places.items():
        is_composite = isinstance(place, str) and place not in keys and f"{place}/0" in keys
        parts = [i for i in range(len(keys)) if is_composite and f"{place}/{i}" in keys]
        if parts:
            found.update((f"{new_key}/{i}", f"{place}/{i}") for i in parts)
        else:
            found[new_key] = place
    return found


def _under_new_keys(old: Signature, inputs: Mapping[str, Place], outputs: Mapping[str, Place]) -> Signature:
    """A signature that declares those places that are keys of `old`, as `old` does, under their new keys."""
    definition = SignatureDef()
    for side, places in ("inputs", inputs), ("outputs", outputs):
        infos = getattr(old.definition, side, {})
        for new_key, place in places.items():
            if isinstance(place, str) and place in infos:
                getattr(definition, side)[new_key].CopyFrom(infos[place])
    return Signature({}, {}, definition)


def _without_checks_of_other_inputs(body: Body, outputs: Sequence[str], program: Program) -> Body:
    """`body`, without the assertions and prints that need an input or weights which `outputs` do not."""
    data = set(map(id, reachable([body.tensor(name).op for name in outputs], producers)))
    state = program.state

    def is_input_or_weight(op: Op) -> bool:
        if op.name in state.variables:
            return state.variables[op.name].shape.rank != 0
        return op.type == "Placeholder" and op.name not in state.constants

    outside = downstream(body.ops, [op for op in body.ops if id(op) not in data and is_input_or_weight(op)])

    def stays(control: Op) -> bool:
        return id(control) not in outside or not effect_types(control, program.library) <= CHECKS

    return with_controls(body, lambda op: list(filter(stays, op.control_inputs)))


def _further_inputs(program: Program, signature: Signature, old: Sequence[Signature]) -> dict[str, str]:
    """The old inputs that `signature` needs beside its own, by their old keys."""
    old_keys = {
        name if ":" in name else f"{name}:0": key for each in old[::-1] for key, name in each.inputs.items()
    }
    own = {name.partition(":")[0] for name in signature.inputs.values()}
    first = {name if ":" in name else f"{name}:0" for name in old[0].inputs.values()}
    state, found = program.state, {}

    def is_an_input(op: Op) -> bool:
        names = [str(tensor.name) for tensor in op.outputs]
        is_state = program.main.has_arguments and names[:1] and names[0] not in first
        if op.name in own or op.name in state.assets or (op.type == "Placeholder" and is_state):
            return True
        if op.type != "Placeholder" and not (op.has_one_output and names[0] in first):
            return False
        key = old_keys.get(names[0], op.name)
        if key in signature.inputs or key in found:
            raise TargetError(f"The part also needs the model's own input {key!r}. Choose another key.")
        found[key] = names[0]
        return True

    postorder(program.outputs_of(signature), is_an_input)
    composites = {key for key, info in getattr(old[0].definition, "inputs", {}).items() if not info.name}
    needed = {key.rpartition("/")[0] for key in found} & composites  # a composite input needs all its parts
    parts = {key: name for key, name in old[0].inputs.items() if key.rpartition("/")[0] in needed}
    found |= {key: name for key, name in parts.items() if key not in signature.inputs}
    order = [key for each in old for key in each.inputs]
    return dict(
        sorted(found.items(), key=lambda item: order.index(item[0]) if item[0] in order else len(order))
    )


def _node_name(key: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_./-]", "_", key)
    return name if name[0].isalnum() else f"key{name}"


def named_by_keys(program: Program, new: Signature) -> Program:
    """The program, with the nodes of `new` named after their keys. A bare graph is run by those names."""
    main, state = program.main, program.state
    fixed = {*state.variable_nodes, *state.constants, *state.assets, *state.initializers}
    fixed.update(op.name for op in main.inputs)
    moving = [
        (key, name.partition(":")[0]) for side in (new.inputs, new.outputs) for key, name in side.items()
    ]
    wanted, others = Names(fixed - {node for _, node in moving}), Names(main.by_name)
    new_names = {node: wanted.claim(_node_name(key)) for key, node in moving}
    others.taken.update(new_names.values())
    displaced = [name for name in new_names.values() if name in main.by_name and name not in new_names]
    new_names.update((name, others.claim(name)) for name in displaced)
    return dataclasses.replace(with_new_names(program, {None: new_names}), renamed=program.renamed)
