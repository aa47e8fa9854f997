"""Every import from `tensorflow.python`, and the private calls that have no public equal."""

# Other modules use some of these imports as they are.
# ruff: noqa: F401

from __future__ import annotations

import inspect
import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.function import trace_type
from tensorflow.core.function.polymorphism import function_type as function_types
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    function_context,
    function_type_utils,
)
from tensorflow.python.eager.polymorphic_function.attributes import MONOMORPHIC_FUNCTION_ALLOWLIST
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.framework import c_api_util, function, kernels, op_def_library, op_def_registry, ops
from tensorflow.python.framework.auto_control_deps import AutomaticControlDependencies
from tensorflow.python.framework.func_graph import FuncGraph, UnknownArgument
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.framework.meta_graph import add_collection_def, import_scoped_meta_graph
from tensorflow.python.framework.ops import EagerTensor, get_collection_proto_type
from tensorflow.python.grappler.tf_optimizer import OptimizeGraph
from tensorflow.python.ops import resource_variable_ops, script_ops, while_v2
from tensorflow.python.ops.handle_data_util import copy_handle_data
from tensorflow.python.saved_model.pywrap_saved_model.fingerprinting import CreateFingerprintDef

from metatf.errors import TargetError

AtomicFunction = atomic_function.AtomicFunction
SymbolicTensor = ops.SymbolicTensor
VariableSpec = resource_variable_ops.VariableSpec
registered_op_def = op_def_registry.get
watch_variable = resource_variable_ops.variable_accessed
apply_op = op_def_library.apply_op
eager_mode = context.eager_mode
unique_id = ops.uid
gradient_function = ops.get_gradient_function
registered_gradient = ops.gradient_registry.lookup
record_operation = record.record_operation
_VARIABLE_OPERATOR = tf.Variable.__mul__.__code__

# Called inside a tf.function, metatf's own code would be rewritten by AutoGraph, slowly and with warnings.
autograph_config.CONVERSION_RULES += (autograph_config.DoNotConvert("metatf"),)


# Ops and graphs


def graph_functions(graph: tf.Graph) -> Mapping[str, Any]:
    """The graph's function library, live."""
    return graph._functions


def add_control_inputs(op: tf.Operation, others: Sequence[tf.Operation]) -> None:
    op._add_control_inputs(others)


def set_attr(op: tf.Operation, key: str, value: Any) -> None:
    op._set_attr(key, value)


def default_graph() -> tf.Graph | None:
    """The graph that new ops go into, or `None` in eager mode."""
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


def cpu_kernels(op_type: str) -> list[dict[str, list[tf.DType]]]:
    """For each CPU kernel of an op type, the dtypes that it allows for its attrs."""
    return [
        {each.name: list(map(tf.as_dtype, each.allowed_values.list.type)) for each in kernel.constraint}
        for kernel in kernels.get_registered_kernels_for_op(op_type).kernel
        if kernel.device_type in ("CPU", "DEFAULT") and not kernel.label
    ]


def current_device() -> str:
    return context.context().device_name


def record_on_tapes(new_ops: Iterable[tf.Operation]) -> None:
    """Tell open gradient tapes about imported ops, as TensorFlow's own op wrappers would."""
    if not record.could_possibly_record():
        return
    for op in new_ops:
        if op.inputs and op.outputs:
            record.record_operation(op.type, op.outputs, list(op.inputs), _backward(op))


def _backward(op: tf.Operation) -> Callable[..., list[Any]]:
    def backward(*gradients: Any) -> list[Any]:
        differentiate = gradient_function(op)
        if differentiate is None:
            return [None] * len(op.inputs)
        result = differentiate(op, *gradients)
        return list(result) if isinstance(result, list | tuple) else [result]

    return backward


def run_eagerly(op_type: str, outputs: int, inputs: list[Any], attrs: tuple[Any, ...]) -> list[Any]:
    """Run one op now. `attrs` alternates names and values."""
    context.ensure_initialized()
    results = execute.execute(op_type.encode(), outputs, inputs, attrs, context.context())
    if results and execute.must_record_gradient():
        execute.record_gradient(op_type, inputs, attrs, results)
    return list(results or ())


def as_written(left: Any) -> Any:
    """The left operand of the running operator. For `variable * term`, TensorFlow passes only a value."""
    frame = inspect.currentframe() if isinstance(left, EagerTensor) else None
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("metatf.", "tensorflow.")):
        if frame.f_code is _VARIABLE_OPERATOR:
            return frame.f_locals[frame.f_code.co_varnames[0]]
        frame = frame.f_back
    return left


def add_op_callback(callback: Callable[..., Any]) -> None:
    """Have this thread's ops call `callback`. TensorFlow's own `remove` also stops other threads'."""
    context.context().add_op_callback(callback)
    execute.execute = execute.execute_with_callbacks


def remove_op_callback(callback: Callable[..., Any]) -> None:
    if callback in context.context().op_callbacks:
        context.context().remove_op_callback(callback)


# Functions


def eager_function(name: str) -> Any:
    """The `FunctionDef` that the eager context holds under `name`, or `None`."""
    return context.context().get_function_def(name) if context.context().has_function(name) else None


def definition(library_entry: Any) -> Any:
    """The `FunctionDef` of anything that a function library holds."""
    if not isinstance(library_entry, function._DefinedFunction):
        return getattr(library_entry, "cached_definition", library_entry)
    # Its own `definition` would also register it with the eager context, where its name may be taken.
    if not hasattr(library_entry, "_metatf_definition"):
        with library_entry._c_func.get() as handle, c_api_util.tf_buffer() as buffer:
            pywrap_tf_session.TF_FunctionToFunctionDef(handle, buffer)
            library_entry._metatf_definition = FunctionDef.FromString(pywrap_tf_session.TF_GetBuffer(buffer))
    return library_entry._metatf_definition


def add_functions(graph: tf.Graph | None, entries: Iterable[Any], library: Any, runs: bool = True) -> None:
    """Add live functions, and those of a `FunctionDefLibrary`, to a graph or to the eager context."""
    is_eager = graph is None or (graph.building_function and ops.executing_eagerly_outside_functions())
    for entry in [*entries, *(() if library is None else function.from_library(library))]:
        if graph is not None:
            graph._add_function_recursive(entry)
        if runs and is_eager and not context.context().has_function(entry.name):
            context.context().add_function_def(definition(entry))


def watched_variables(graph: FuncGraph) -> list[tf.Variable]:
    """The variables that were used while `graph` was traced."""
    return list(graph._watched_variables)


def variables_of(graph: FuncGraph) -> list[tf.Variable]:
    """The variables that a function uses, less those that were deleted. Its handles keep their values."""
    variables = [reference() for reference in graph._weak_variables]
    return [variable for variable in variables if variable is not None]


def variable_type(handle: tf.Tensor) -> tuple[tf.DType, tf.TensorShape] | None:
    """The dtype and shape of the variable behind an eager handle; `None` for a table or another resource."""
    data = getattr(handle, "_handle_data", None)
    owner = getattr(handle, "_parent_trackable", lambda: None)()
    if not isinstance(owner, tf.Variable | None) or data is None or len(data.shape_and_type) != 1:
        return None
    return tf.as_dtype(data.shape_and_type[0].dtype), tf.TensorShape(data.shape_and_type[0].shape)


def python_function(token: str) -> object:
    """What a `PyFunc` op with this token calls, without TensorFlow's wrappers; `None` if it is gone."""
    found = script_ops._py_funcs.get(token)
    found = found._func if isinstance(found, script_ops.EagerFunc) else found
    while inspect.isfunction(found) and found.__globals__.get("__name__", "").startswith("tensorflow."):
        if "func" not in found.__code__.co_freevars:
            break
        found = inspect.getclosurevars(found).nonlocals["func"]
    return found


def make_differentiable(call: tf.Operation, callee: Any) -> None:
    """Give a call op the gradient that a traced call has. An imported one has none of its own."""
    if isinstance(callee, AtomicFunction):
        call._gradient_function = lambda *args: ConcreteFunction(callee)._get_gradient_function()(*args)


def keep_loop_body(loop: tf.Operation) -> None:
    """Have a loop hold its body's graph, as a traced one does.

    Otherwise it forgets the shapes of its variables once it is differentiated, and a second time fails.
    """
    try:
        loop._body_graph = while_v2._get_graph(loop, "body", "_body_graph")
    except ValueError:
        # The importer mistakes a handle's scalar shape for its variable's in `gather_nd`, so it gets none.
        pairs = zip(loop.outputs, loop.get_attr("output_shapes"), strict=True)
        shapes = [None if tensor.dtype == tf.resource else tf.TensorShape(shape) for tensor, shape in pairs]
        loop._body_graph = while_v2.util.get_func_graph(loop, shapes, loop.get_attr("body").name)
        loop._body_graph._while = loop


def make_function(graph: FuncGraph, attrs: Mapping[str, Any], function_type: Any = None) -> Any:
    """Register a function graph under a name that is new to the process."""
    name = f"{graph.name}_rewritten_{unique_id()}"
    attrs = {key: value for key, value in attrs.items() if key != "_input_shapes"}  # they may have changed
    made = atomic_function.from_func_graph(name, graph, attrs, function_type)
    # To differentiate a loop, TensorFlow reads its body from this, and needs the shapes of the variables.
    for tensor, argument in zip(graph.inputs, made.cached_definition.signature.input_arg, strict=True):
        if tensor.dtype == tf.resource:
            ops._copy_handle_data_to_arg_def(tensor, argument)
    return made


def copy_interface(old: FuncGraph, new: FuncGraph, tensors: Mapping[int, tf.Tensor]) -> None:
    """Give `new` the captures, variables and structure of `old`. `tensors` maps by identity."""

    def moved(value: Any) -> Any:
        return tensors.get(id(value), value)

    source, copy = old.function_captures, new.function_captures
    for key, external in source.by_val_external.items():
        copy.add_or_replace(key, external, moved(source.by_val_internal[key]), source.by_val_tracetype[key])
    for key, external in source.by_ref_external.items():
        internal = tf.nest.map_structure(moved, source.by_ref_internal.get(key), expand_composites=True)
        copy.add_or_replace(key, external, internal, source.by_ref_tracetype[key], is_by_ref=True)
    copy.control.update(source.control)
    new.variables = {id(v): v for v in (*variables_of(old), *watched_variables(new))}.values()
    new.structured_outputs = tf.nest.map_structure(moved, old.structured_outputs, expand_composites=True)
    new.structured_input_signature = old.structured_input_signature
    new.collective_manager_ids_used = getattr(old, "collective_manager_ids_used", [])
    new.seed = old.seed
    if not old.saveable:
        new.mark_as_unsaveable(old.saving_errors)


def forget_outer_tensors(graph: FuncGraph) -> None:
    """Turn a copy's symbolic captures into plain arguments, or an export would reach the old graph."""
    for key, external in list(graph.function_captures.by_val_external.items()):
        if isinstance(external, SymbolicTensor):
            graph.function_captures.pop(key)


def concrete_like(old: ConcreteFunction, graph: FuncGraph, extra_captures: list[Any]) -> ConcreteFunction:
    """A function of `graph` that is called as `old` is. `extra_captures` feed its last inputs."""
    signature = old.function_type
    pairs = zip(signature.flat_outputs, graph.outputs, strict=True)
    if not all(t.dtype == spec.dtype and t.shape.is_subtype_of(spec.shape) for spec, t in pairs):
        returns = trace_type.from_value(graph.structured_outputs)
        parameters = list(signature.parameters.values())
        signature = type(signature)(parameters, signature.captures, return_annotation=returns)
    new = ConcreteFunction(make_function(graph, old._attrs, signature))
    new.set_external_captures([*old._captured_inputs, *extra_captures])
    new._arg_keywords, new._num_positional_args = old._arg_keywords, old._num_positional_args
    return new


def flat_arguments(concrete: ConcreteFunction, args: Any, kwargs: Any) -> list[Any]:
    """The tensors that a call passes, in the order of the function graph's inputs, less its captures."""
    bound = function_type_utils.canonicalize_function_inputs(args, kwargs, concrete.function_type)
    return list(concrete.function_type.unpack_inputs(bound))


def call_flat(concrete: ConcreteFunction, arguments: Sequence[Any], captures: Sequence[Any]) -> Any:
    return concrete._call_flat(list(arguments), list(captures))


def function_options(traced: Function) -> dict[str, Any]:
    """The arguments of `tf.function` that decide how `traced` is traced and compiled."""
    return {
        "input_signature": traced.input_signature,
        "jit_compile": traced._jit_compile,
        "reduce_retracing": traced._reduce_retracing,
        "experimental_attributes": traced._attributes or None,
    }


def python_signature(traced: Function) -> inspect.Signature:
    """How `traced` is called. A function from a SavedModel has no Python function to ask."""
    parameters, defaults = [], traced._default_values
    for name, each in traced._function_type.parameters.items():
        parameters.append(inspect.Parameter(name, each.kind, default=defaults.get(name, each.empty)))
    return inspect.Signature(parameters)


def existing_traces(traced: Function) -> list[ConcreteFunction]:
    """The graphs that `traced` has so far, with that of its input signature."""
    return list(getattr(traced, "concrete_functions", None) or traced._list_all_concrete_functions())


def traced_signatures(traced: Function) -> list[tuple[Any, Any]]:
    """The arguments and keywords that give each graph that `traced` already has for a call from here."""
    here = function_context.make_function_context().context
    cached = [f for (key, _), f in traced._function_cache._primary.items() if key.context == here]
    signatures = map(input_specs, getattr(traced, "concrete_functions", None) or cached)
    # A signature does not say which variable or other object was passed.
    objects = UnknownArgument | VariableSpec | tf.Variable
    return [s for s in signatures if not any(isinstance(leaf, objects) for leaf in tf.nest.flatten(s))]


def input_specs(concrete: ConcreteFunction) -> tuple[Any, Any]:
    """`structured_input_signature`, with the names under which a new trace gets the same input keys."""
    inputs = zip(concrete.function_type.flat_inputs, argument_names(concrete), strict=False)
    names = (key if spec.name == key.lower() else spec.name for spec, key in inputs)
    return map_specs(lambda spec, name: tf.TensorSpec(spec.shape, spec.dtype, name), concrete, names)


def map_specs(change: Callable[..., tf.TensorSpec], concrete: ConcreteFunction, items: Iterable[Any]) -> Any:
    """`structured_input_signature`, with `change(spec, item)` for each spec of a plain tensor.

    `items` has one item for each tensor that a call passes, the parts of composites included.
    """
    remaining = iter(items)

    def changed(leaf: Any) -> Any:
        parts = tf.nest.flatten(leaf, expand_composites=True) if isinstance(leaf, tf.TypeSpec) else ()
        own = [next(remaining, None) for _ in parts]
        return change(leaf, own[0]) if type(leaf) is tf.TensorSpec else leaf

    return tf.nest.map_structure(changed, concrete.structured_input_signature)


def attributes(library_entry: Any) -> dict[str, Any]:
    """The attrs that a copy of a library function should have, such as `_noinline`."""
    attrs = definition(library_entry).attr
    return {key: attrs[key] for key in sorted(attrs) if key in MONOMORPHIC_FUNCTION_ALLOWLIST}


def parameter_name(key: str) -> str:
    """What TensorFlow calls the Python parameter for an input's key. It sorts keywords by these names."""
    name = function_types.sanitize_arg_name(key) if key else key
    if not name.isidentifier() or keyword.iskeyword(name) or name == "self":
        raise TargetError(f"TensorFlow cannot call a function that has an input {key!r}. Choose another key.")
    return name


def signature_of_keys(keys: Iterable[str]) -> inspect.Signature:
    """A Python signature with one parameter for each key, which need not be an identifier."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(parameter_name(key), kind) for key in keys])


def argument_names(concrete: ConcreteFunction) -> list[str]:
    """The keyword for each tensor that a call passes."""
    arguments = concrete.inputs[: len(concrete.inputs) - len(concrete.captured_inputs)]
    keywords = list(concrete._arg_keywords or ())
    return keywords if len(keywords) == len(arguments) else [tensor.op.name for tensor in arguments]


def concrete_function(
    graph: FuncGraph, like: ConcreteFunction, keywords: Sequence[str] | None
) -> ConcreteFunction:
    """A function of a graph that has its structured inputs and outputs, with the attrs of `like`.

    It is called as `like` is; or, with `keywords`, with one tensor for each, by position or by keyword.
    """
    args, kwargs = graph.structured_input_signature or ((), {})
    captures = graph.function_captures.capture_types
    signature = function_types.from_structured_signature((args, kwargs), graph.structured_outputs, captures)
    parameters = list(signature.parameters.values())
    if keywords is not None:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        names = map(parameter_name, keywords)
        forms = [function_types.Parameter(name, kind, False, None) for name in names]
        types = [parameter.type_constraint for parameter in parameters]
    else:
        forms = list(like.function_type.parameters.values())
        by_keyword = {parameter.name: parameter.type_constraint for parameter in parameters[len(args) :]}
        types = [parameter.type_constraint for parameter in parameters[: len(args)]]
        types += [by_keyword.get(form.name, form.type_constraint) for form in forms[len(args) :]]
    if len({form.name for form in forms}) == len(types):
        pairs = zip(forms, types, strict=True)
        parameters = [function_types.Parameter(p.name, p.kind, p.optional, new) for p, new in pairs]
    signature = function_types.FunctionType(parameters, captures, return_annotation=signature.output)
    new = ConcreteFunction(make_function(graph, like._attrs, signature))
    new._arg_keywords = like._arg_keywords if keywords is None else list(keywords)
    new._num_positional_args = like._num_positional_args if keywords is None else len(keywords)
    return new
