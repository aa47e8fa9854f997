"""A `ConcreteFunction` as a program, and an edited program as a `ConcreteFunction` or as part of a trace."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from metatf import _tf
from metatf.graph.program.body import Body, has_same_ops
from metatf.graph.program.program import DEFAULT_SIGNATURE, Program, applied, input_specs_of
from metatf.graph.program.tensors import spec_for
from metatf.graph.targets.adapter import ProgramEdit
from metatf.graph.targets.live_functions import LiveFunction, LiveLibrary
from metatf.graph.targets.live_state import captured_state, captures_of, handle_of
from metatf.graph.targets.result_keys import by_key, signature_for
from metatf.meta.convert.building import Builder
from metatf.meta.convert.writing import Names
from metatf.meta.terms.attrs import HISTORY
from metatf.meta.terms.core import Op, Tensor, Value, op_of


def program_of(concrete: _tf.ConcreteFunction, for_editing: bool = False) -> Program:
    library = LiveLibrary(for_editing)
    main = library.prepared(LiveFunction.of(concrete).read())
    keys = Names()
    inputs = {
        keys.claim(key): f"{op.name}:0"
        for key, op in zip(_tf.argument_names(concrete), main.inputs, strict=False)
    }
    signature = signature_for(inputs, concrete.structured_outputs, main.results)
    state = captured_state(captures_of(concrete), _tf.variables_of(concrete.graph))
    return Program(main, library, {DEFAULT_SIGNATURE: signature}, state)


def edit_concrete(concrete: _tf.ConcreteFunction, change: ProgramEdit) -> _tf.ConcreteFunction:
    """The function with `change` made; `concrete` itself if that changes nothing."""
    old = program_of(concrete, for_editing=True)
    new = applied(change, old)
    library = new.library
    assert isinstance(library, LiveLibrary)
    before, after = old.signature(), new.signature()
    same_inputs = list(before.inputs) == list(after.inputs)
    same_outputs = list(before.outputs) == list(after.outputs)
    same_specs = _specs(old.main.inputs) == _specs(new.main.inputs)
    if same_inputs and same_outputs and same_specs and new.state is old.state:
        if has_same_ops(old.main, new.main):
            return concrete
        return _tf.concrete_like(concrete, *library.function_graph(concrete.graph, new.main))
    graph = _graph_of(concrete, new, library)
    specs = list(input_specs_of(new).values())
    graph.structured_input_signature = (tuple(specs), {})
    if same_inputs:
        graph.structured_input_signature = _tf.map_specs(
            lambda own, spec: tf.TensorSpec(spec.shape, spec.dtype, own.name), concrete, specs
        )
    graph.structured_outputs = by_key(after, graph.outputs)
    if same_outputs:
        graph.structured_outputs = concrete.function_type.pack_output(graph.outputs)
    flat = tf.nest.flatten(graph.structured_outputs, expand_composites=True)
    graph.outputs = [tensor for tensor in flat if tensor is not None]
    return _tf.concrete_function(graph, concrete, None if same_inputs else list(after.inputs))


def _specs(inputs: Sequence[Op]) -> list[tf.TensorSpec]:
    return [spec_for(op.output(0)) for op in inputs]


def _graph_of(concrete: _tf.ConcreteFunction, program: Program, library: LiveLibrary) -> _tf.FuncGraph:
    """A graph for the program's signature, which captures only what it still uses."""
    main, signature, captures = program.main, program.signature(), captures_of(concrete)
    arguments = tuple(main.tensor(name).op for name in signature.inputs.values())
    graph = _tf.FuncGraph(concrete.graph.name)
    builder = Builder(graph, concrete.graph.graph_def_versions)
    for op in main.inputs:
        if op.name in captures and not any(op is argument for argument in arguments):
            builder.made[id(op)] = [captures[op.name]]
    body = dataclasses.replace(main, inputs=arguments, results=tuple(program.outputs_of(signature)))
    built = library.built(body, builder)
    graph.inputs = [*built.inputs, *graph.internal_captures]
    graph.outputs, graph.control_outputs = built.results, built.effects
    captured = set(map(id, graph.external_captures))
    variables = [each for each in _tf.variables_of(concrete.graph) if id(handle_of(each)) in captured]
    graph.variables = [*variables, *_tf.watched_variables(graph)]
    graph.seed = concrete.graph.seed
    return graph


def traced(
    concrete: _tf.ConcreteFunction, program: Program, arguments: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Add `program`, an edit of `concrete`, to the function being traced, and return its flat results."""
    graph, library = tf.compat.v1.get_default_graph(), program.library
    assert isinstance(library, LiveLibrary)
    builder = Builder(graph, concrete.graph.graph_def_versions)
    for op, tensor in zip(program.main.inputs, [*arguments, *concrete.captured_inputs], strict=True):
        builder.made[id(op)] = [tensor]
        if op.node_def.attr.has(HISTORY) and isinstance(tensor, _tf.SymbolicTensor) and tensor.graph is graph:
            _tf.set_attr(tensor.op, HISTORY, tf.compat.v1.AttrValue(s=op.node_def.attr[HISTORY].encode()))
    for variable in _tf.variables_of(concrete.graph):
        _tf.watch_variable(variable)
    if not concrete.graph.saveable:
        graph.mark_as_unsaveable(concrete.graph.saving_errors)
    built = library.built(_without_return_identities(program.main), builder)
    if built.effects:
        with graph.control_dependencies(built.effects):
            graph.control_outputs.append(tf.no_op("effects"))
    return built.results


def _without_return_identities(body: Body) -> Body:
    """`body` without the `Identity` that tracing puts on each result, since it will put on another."""
    consumed = {id(dep) for op in body.ops for dep in op.deps}

    def is_added(value: Value) -> bool:
        op = op_of(value)
        is_plain = not (op.control_inputs or op.node_def.attr.custom_gradient or id(op) in consumed)
        return op.type == "Identity" and op.node_def.name.startswith("Identity") and is_plain

    added = {id(op_of(value)) for value in body.results if isinstance(value, Tensor) and is_added(value)}
    return body.with_outputs(
        lambda value: op_of(value).flat[0] if id(op_of(value)) in added else value, body.inputs
    )
