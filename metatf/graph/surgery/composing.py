"""`compose`: one model that feeds another."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import cast

import tensorflow as tf

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.files.loading import load
from metatf.graph.files.paths import temporary_folder
from metatf.graph.files.saving import save
from metatf.graph.program.body import distinct, with_replaced
from metatf.graph.program.program import DEFAULT_SIGNATURE, Program, Signature, choices, input_specs_of
from metatf.graph.program.pruning import pruned
from metatf.graph.program.state import State
from metatf.graph.program.tensors import shape_of, spec_for
from metatf.graph.surgery.extraction import named_by_keys, with_only_needed_results
from metatf.graph.surgery.freezing import frozen
from metatf.graph.surgery.namespaces import free_namespace, in_a_namespace
from metatf.graph.targets import concrete_functions
from metatf.graph.targets.function_adapters import ConcreteViewAdapter
from metatf.graph.targets.keras_inputs import MASK, at_inference, is_keras_model
from metatf.graph.targets.kinds import (
    SomeTarget,
    adapter_for,
    is_python_function,
    meta_graph_of,
    programs_of,
    with_source,
)
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.graph.targets.result_keys import keys_of
from metatf.graph.targets.saved_model.signatures import with_composites
from metatf.graph.targets.types import Target
from metatf.meta import mt
from metatf.meta.terms.collector import rare_collections

Specs = Mapping[str, tf.TensorSpec]


@rare_collections()
def compose(first: Target, second: SomeTarget, links: Mapping[str, str] | None = None) -> SomeTarget:
    """`second`, fed by `first`. It takes the inputs of `first`, and those of `second` that are not linked.

    Args:
        first: Any target, or a Python function of tensors. Such a function takes what `second` takes; for
            other inputs, wrap it in a `tf.function` with an `input_signature`.
        second: Any target. The result is of its kind, and has its default signature alone. A Python
            function is traced for what `first` gives, and behind a loaded model gives a loaded model.
        links: The input of `second` that each output of `first` feeds, by key. By default equal keys are
            linked, or the only output to the only input.
    """
    in_python = _in_python(second)
    if callable(second) and _is_untraced(second):
        second = cast(SomeTarget, _traced_behind(first, second, links))
    adapter = adapter_for(second)
    if adapter.function is not None:
        return _composed_function(first, adapter.with_one_trace().target, links, in_python)
    if adapter.is_function:
        (trace,) = adapter.traces()
        function = _composed_function(
            _traced(first, input_specs_of(adapter.programs()[0]), links), trace, links
        )
        (result,) = _tf.existing_traces(function)
        result._metatf_keeps = function
        return cast(SomeTarget, meta_graph_of(result) if isinstance(adapter, ConcreteViewAdapter) else result)
    is_saved_model = isinstance(second, TFlowMetaGraph) and second.bundle is not None
    return with_source(adapter.remade(lambda program: _joined(first, program, links, is_saved_model)), first)


def _output_specs(program: Program) -> dict[str, tf.TensorSpec]:
    return {key: spec_for(program.main.tensor(name)) for key, name in program.signature().outputs.items()}


def _linked(outputs: Specs, inputs: Specs, links: Mapping[str, str] | None) -> dict[str, str]:
    """The output that feeds each linked input."""
    if links is None:
        links = _default_links(outputs, inputs)
    elif not _fits(links, outputs, inputs) and _fits(links, inputs, outputs):  # the links are reversed
        return _checked(dict(links), outputs, inputs)
    for keys, known, what in (
        (links, outputs, "first model has no output"),
        (links.values(), inputs, "second model has no input"),
    ):
        for key in (key for key in keys if key not in known):
            raise TargetError(f"The {what} {key!r}.{choices(str(key), known)}")
    if len(set(links.values())) < len(links):
        raise TargetError("Two of the links feed one input.")
    return _checked({fed: output for output, fed in links.items()}, outputs, inputs)


def _fits(links: Mapping[str, str], keys: Collection[str], values: Collection[str]) -> bool:
    return all(key in keys and value in values for key, value in links.items())


def _default_links(outputs: Specs, inputs: Specs) -> dict[str, str]:
    if len(outputs) == len(inputs) == 1:
        return dict(zip(outputs, inputs, strict=True))
    shared = [key for key in outputs if key in inputs]
    if len(shared) < min(len(outputs), len(inputs)) or not shared:
        raise TargetError(
            f"The first model gives {', '.join(map(repr, outputs)) or 'nothing'}, and the second takes "
            f"{', '.join(map(repr, inputs)) or 'nothing'}. Say which feeds which, as links={{output: input}}."
        )
    return dict(zip(shared, shared, strict=True))


def _checked(feeds: dict[str, str], outputs: Specs, inputs: Specs) -> dict[str, str]:
    for fed, output in feeds.items():
        given, taken = outputs[output], inputs[fed]
        if not given.is_compatible_with(taken):
            raise TargetError(
                f"The output {output!r} is {given.dtype.name} {given.shape}, and does not fit the input "
                f"{fed!r}, which is {taken.dtype.name} {taken.shape}."
            )
    return feeds


def _is_untraced(target: Target) -> bool:
    return not _tf.existing_traces(target) if isinstance(target, _tf.Function) else is_python_function(target)


def _traced(target: Target, inputs: Specs, links: Mapping[str, str] | None, which: str = "first") -> Target:
    """`target`, if it has a graph; else its graph for arguments like the linked ones among `inputs`."""
    if not (callable(target) and _is_untraced(target)):
        return target
    function = target if isinstance(target, _tf.Function) else tf.function(target)
    parameters = [
        each for each in inspect.signature(target).parameters.values() if each.default is each.empty
    ]
    linked = [key for key in inputs if links is None or key in links.values() or key in links]
    keys = [each.name if each.name in inputs else None for each in parameters]
    if None in keys and len(parameters) == len(linked) == 1:
        keys = list(linked)
    advice = "Wrap it as `tf.function(f, input_signature=[tf.TensorSpec(...)])`."
    if None in keys and which == "second":
        unknown = parameters[keys.index(None)].name
        raise TargetError(f"The second function takes {unknown!r}, but the first gives {list(inputs)}.")
    if None in keys:
        raise TargetError(f"The {which} function does not say what it takes. {advice}")
    specs = [
        tf.TensorSpec.from_spec(inputs[str(key)], each.name)
        for key, each in zip(keys, parameters, strict=True)
    ]
    try:
        return function.get_concrete_function(*specs)
    except (TypeError, ValueError) as error:
        reason = str(error).strip().splitlines()[-1].strip()
        raise TargetError(f"The {which} function cannot take {specs}: {reason} {advice}") from error


def _traced_behind(first: Target, second: Callable[..., object], links: Mapping[str, str] | None) -> Target:
    """The Python function `second`, traced for what `first` gives."""
    function = second if isinstance(second, _tf.Function) else tf.function(second)
    if function.input_signature is None:
        _traced(function, _output_specs(programs_of(first)[0]), links, "second")
    else:
        function.get_concrete_function()
    return _exported(function) if isinstance(first, TFlowMetaGraph) and function is not second else function


def _exported(target: Target) -> TFlowMetaGraph:
    """A target as a SavedModel, whose files last as long as something refers to them."""
    folder = temporary_folder()
    save(target, f"{folder}/")
    graph = load(folder)
    assert graph.bundle is not None
    files = {name: dataclasses.replace(file, folder=folder) for name, file in graph.bundle.files.items()}
    return graph.with_bundle(dataclasses.replace(graph.bundle, folder=folder, files=files))


def _in_python(target: Target) -> Callable[..., object] | None:
    """A Python callable for `target`, if it has one. Keras's masks pass through Python, not graphs."""
    if is_keras_model(target):
        return at_inference(target)
    if isinstance(target, _tf.Function | _tf.ConcreteFunction):
        return getattr(target, "_metatf_in_python", None)
    return target if callable(target) else None


def _called(
    trace: _tf.ConcreteFunction, in_python: Callable[..., object] | None, tensors: Sequence[tf.Tensor]
) -> object:
    """The results of `trace` for its flat arguments. `in_python`, if given, is called in its place."""
    if in_python is None:
        return _tf.call_flat(trace, tensors, trace.captured_inputs)
    signature, remaining = trace.structured_input_signature, iter(tensors)
    leaves = tf.nest.flatten(signature, expand_composites=True)
    leaves = [next(remaining) if isinstance(leaf, tf.TensorSpec) else leaf for leaf in leaves]
    args, kwargs = tf.nest.pack_sequence_as(signature, leaves, expand_composites=True)

    def call() -> object:
        return in_python(*args, **kwargs)

    return tf.autograph.to_graph(call)()


def _composed_function(
    first: Target,
    second: _tf.ConcreteFunction,
    links: Mapping[str, str] | None,
    in_python: Callable[..., object] | None = None,
) -> _tf.Function:
    """A `tf.function` that calls `first` and then `second`, through `in_python` if that is given."""
    inputs = input_specs_of(concrete_functions.program_of(second))

    def fed(results: object, further: Mapping[str, tf.Tensor]) -> object:
        tensors = [tf.convert_to_tensor(each) for each in tf.nest.flatten(results, True) if each is not None]
        made = dict(zip(keys_of(results), tensors, strict=True))
        feeds = _linked({key: tf.TensorSpec(t.shape, t.dtype) for key, t in made.items()}, inputs, links)
        if missing := [key for key in inputs if key not in feeds and key not in further]:
            raise TargetError(f"Nothing feeds {missing[0]!r}. Give the first function an `input_signature`.")
        arguments = [made[feeds[key]] if key in feeds else further[key] for key in inputs]
        checked = [tf.ensure_shape(t, spec.shape) for t, spec in zip(arguments, inputs.values(), strict=True)]
        for tensor, argument in zip(checked, arguments, strict=True):
            setattr(tensor, MASK, getattr(argument, MASK, None))
        return _called(second, in_python, checked)

    if not (callable(first) and _is_untraced(first)):
        return _with_further_inputs(first, _in_python(first), inputs, links, fed)
    function = tf.function(lambda *args, **kwargs: fed(first(*args, **kwargs), {}))
    function._metatf_in_python = function.python_function
    try:
        guessed = _traced(first, inputs, links)
    except TargetError:
        return function  # without a guess at its inputs, it is traced when it is called
    return _with_further_inputs(guessed, _in_python(first), inputs, links, fed)


def _with_further_inputs(
    first: Target,
    in_python: Callable[..., object] | None,
    inputs: Specs,
    links: Mapping[str, str] | None,
    fed: Callable[[object, Mapping[str, tf.Tensor]], object],
) -> _tf.Function:
    """The function that takes what `first` does and then the unlinked `inputs`, and passes all to `fed`."""
    whole, first = first, first if in_python else _with_only_linked_outputs(first, inputs, links)
    adapter, keeps = adapter_for(first).with_one_trace(), None
    if adapter.is_function:
        (trace,) = adapter.traces()
    else:
        stored = _exported(first)
        assert stored.bundle is not None
        keeps = stored, tf.saved_model.load(stored.bundle.folder)
        trace = keeps[1].signatures[stored.program().signature_key()]
    program = concrete_functions.program_of(trace)
    own = input_specs_of(program)
    feeds = _linked(_output_specs(program), inputs, links)
    specs = _all_inputs(own, {key: spec for key, spec in inputs.items() if key not in feeds})

    def composed(*tensors: tf.Tensor) -> object:
        given = dict(zip(specs, tensors, strict=True))
        return fed(_called(trace, in_python, [given[key] for key in own]), given)

    composed.__signature__ = _tf.signature_of_keys(specs)  # type: ignore[attr-defined]
    function = tf.function(composed, input_signature=list(specs.values()), autograph=False)
    function.get_concrete_function()
    if _output_specs(program).keys() - feeds.values():  # cut away the outputs that feed nothing
        function = adapter_for(function).remade(lambda whole: _cut(whole, whole.signature()))
    function._metatf_in_python = composed
    function._metatf_keeps = whole, first, keeps  # a graph holds its variables weakly
    return function


def _with_only_linked_outputs(first: Target, inputs: Specs, links: Mapping[str, str] | None) -> Target:
    """`first`, less the weights behind the outputs that feed nothing."""
    adapter = adapter_for(first).with_one_trace()
    if not (adapter.stored or adapter.is_function):
        return first
    program = adapter.programs()[0]
    linked = _linked(_output_specs(program), inputs, links).values()
    if not linked or set(linked) == set(program.signature().outputs):
        return first

    def cut(whole: Program) -> Program:
        signature = whole.signature()
        outputs = {key: name for key, name in signature.outputs.items() if key in linked}
        return _cut(whole, dataclasses.replace(signature, outputs=outputs))

    return adapter.remade(cut)


def _cut(whole: Program, part: Signature) -> Program:
    needed = with_only_needed_results(dataclasses.replace(whole, exports={}), part)
    return pruned(needed, {DEFAULT_SIGNATURE: part})


def _all_inputs(first: Specs, unlinked: Specs) -> dict[str, tf.TensorSpec]:
    """The inputs of the composed model. A key that both models have is one input."""
    for key in (key for key in unlinked if key in first and not first[key].is_compatible_with(unlinked[key])):
        raise TargetError(
            f"Both models take an input {key!r}, of different types. Use `rename_signature` on one."
        )
    return {**first, **{key: spec for key, spec in unlinked.items() if key not in first}}


def _joined(
    target: Target, second: Program, links: Mapping[str, str] | None, is_saved_model: bool
) -> Program:
    """The stored program `second`, with the ops of `target` in front of its linked inputs."""
    taken = second.signature()
    second = pruned(dataclasses.replace(second, exports={}), {DEFAULT_SIGNATURE: taken})
    inputs = input_specs_of(second)
    target = _traced(target, inputs, links)
    origin = adapter_for(target).stored or _exported(target)
    first = in_a_namespace(_embeddable(origin, is_saved_model), free_namespace(second, "first"), origin)
    given = first.signature()
    outputs = {key: first.main.tensor(name) for key, name in given.outputs.items()}
    feeds = _linked({key: spec_for(tensor) for key, tensor in outputs.items()}, inputs, links)
    unlinked = {key: spec for key, spec in inputs.items() if key not in feeds}
    _all_inputs(input_specs_of(first), unlinked)
    sources = {key: outputs[output] for key, output in feeds.items()}
    sources |= {key: first.main.tensor(given.inputs[key]) for key in unlinked if key in given.inputs}
    pairs = []
    for key, source in sources.items():
        shape = inputs[key].shape  # the second model may rest on the shape that it declares
        checked = source if shape_of(source).is_subtype_of(shape) else mt.EnsureShape(source, shape)
        pairs.append((second.main.tensor(taken.inputs[key]), checked))
    staying = tuple(op for op in second.main.inputs if all(op is not old.op for old, _ in pairs))
    main = with_replaced(dataclasses.replace(second.main, inputs=staying), pairs)
    main = dataclasses.replace(
        main,
        inputs=distinct([*first.main.inputs, *main.inputs]),
        kept=(*main.kept, *first.main.outputs),
        fed=main.fed | first.main.fed,
    )
    further = {key: name for key, name in taken.inputs.items() if key not in sources}
    signature = Signature({**given.inputs, **further}, taken.outputs)
    state = State(
        variables={**first.state.variables, **second.state.variables},
        initializers=(*first.state.initializers, *second.state.initializers),
        assets={**first.state.assets, **second.state.assets},
    )
    joined = dataclasses.replace(second, main=main, state=state, brought_gradients=first.brought_gradients)
    if outputs.keys() - feeds.values():
        joined = with_only_needed_results(joined, signature)
    joined = pruned(joined, {DEFAULT_SIGNATURE: signature})
    joined = named_by_keys(joined, Signature(given.inputs, {}))
    signature = with_composites(joined.signature(), inputs_of=(taken, given), outputs_of=taken)
    return dataclasses.replace(joined, signatures={DEFAULT_SIGNATURE: signature})


def _embeddable(graph: TFlowMetaGraph, keeps_state: bool) -> Program:
    """The default signature of `graph`, with its state in a form that another stored model can hold."""
    program = graph.program()
    # Only a SavedModel holds values, and one of version 2 cannot hold the variables of version 1.
    if _reference_variables(program) or not keeps_state:
        program = frozen(program, program.signature_key())
    for name in _reference_variables(program):
        raise TargetError(
            f"The first model's init op needs the reference variable {name!r}, which the second cannot hold. "
            "Export the first model with resource variables."
        )
    program = pruned(program, {DEFAULT_SIGNATURE: program.signature()})
    if program.state.assets and not keeps_state:
        raise TargetError(
            "The first model reads files, which a bare graph cannot hold. "
            "Save the second as a SavedModel, and load it."
        )
    return program


def _reference_variables(program: Program) -> list[str]:
    return [name for name in program.state.variables if program.main.by_name[name].type != "VarHandleOp"]
