"""The adapters for traced functions."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable

import tensorflow as tf

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.program.program import Program, applied
from metatf.graph.targets import concrete_functions
from metatf.graph.targets.adapter import Adapter, ProgramEdit
from metatf.graph.targets.keras_inputs import input_specs
from metatf.graph.targets.meta_graph import TFlowMetaGraph


class ConcreteAdapter(Adapter[_tf.ConcreteFunction]):
    """A `ConcreteFunction`."""

    is_function = True

    def traces(self) -> list[_tf.ConcreteFunction]:
        return [self.target]

    def programs(self) -> list[Program]:
        return list(map(concrete_functions.program_of, self.traces()))

    def meta_graph(self) -> TFlowMetaGraph:
        graph = super().meta_graph()
        return TFlowMetaGraph(graph.ops, graph.functions, graph.shell, source=self.traces()[0])

    def edited(self, change: ProgramEdit) -> _tf.ConcreteFunction:
        return concrete_functions.edit_concrete(self.target, change)


class ConcreteViewAdapter(ConcreteAdapter):
    """The `TFlowMetaGraph` of a `ConcreteFunction`, whose variables only that function can carry."""

    is_whole_graph = True

    def __init__(self, target: TFlowMetaGraph) -> None:
        super().__init__(target.source)

    def edited(self, change: ProgramEdit) -> TFlowMetaGraph:
        return ConcreteAdapter(super().edited(change)).meta_graph()


class FunctionAdapter(ConcreteAdapter):
    """A `tf.function`. The graphs that it has are edited at once, and each later one as it is traced."""

    def __init__(self, target: _tf.Function, keras_model: tf.Module | None = None) -> None:
        super().__init__(target)
        self.function, self.keras_model = target, keras_model
        self.specs = None if keras_model is None else input_specs(keras_model)
        """The inputs that the Keras model declares."""

    def traces(self) -> list[_tf.ConcreteFunction]:
        traces = _tf.existing_traces(self.target)
        if not traces and self.specs is not None:
            traces = [self.target.get_concrete_function(self.specs)]
        if not traces:
            raise TargetError(
                "This function has no graph yet. Call it first, or pass `f.get_concrete_function(*inputs)`."
            )
        return traces

    def with_one_trace(self) -> Adapter:
        traces = self.traces()
        # Exporting a function traces it again for the same arguments.
        if any(each.structured_input_signature != traces[0].structured_input_signature for each in traces):
            raise TargetError(
                f"This takes one ConcreteFunction, and the function has {len(traces)}. "
                "Pass `f.get_concrete_function(*inputs)`."
            )
        return ConcreteAdapter(traces[0])

    def edited(self, change: ProgramEdit) -> _tf.Function:
        original = self.target
        signature, options = _tf.python_signature(original), _tf.function_options(original)
        result = _function(original, original.get_concrete_function, change, signature, options)
        if result.input_signature is not None:
            result.get_concrete_function()
            return result
        if self.specs is not None:
            with contextlib.suppress(TypeError, ValueError):  # the model needs more than its inputs
                self.traces()
        for args, kwargs in _tf.traced_signatures(original):
            result.get_concrete_function(*args, **kwargs)
        return result

    def remade(self, change: ProgramEdit) -> _tf.Function:
        concrete = self.with_one_trace().edited(change)
        args, kwargs = _tf.input_specs(concrete)
        only_tensors = not kwargs and all(map(_fits_input_signature, tf.nest.flatten(args)))
        options = _tf.function_options(self.target) | {"input_signature": args if only_tensors else None}
        parameters = [inspect.Parameter(p.name, p.kind) for p in concrete.function_type.parameters.values()]
        signature = inspect.Signature(parameters)
        result = _function(self.target, lambda *_, **__: concrete, lambda same: same, signature, options)
        result.get_concrete_function(*args, **kwargs)
        return result


def _fits_input_signature(leaf: object) -> bool:
    return isinstance(leaf, tf.TypeSpec) and not isinstance(leaf, _tf.VariableSpec)


def _function(
    original: _tf.Function,
    trace_for: Callable[..., _tf.ConcreteFunction],
    change: ProgramEdit,
    signature: inspect.Signature,
    options: dict[str, object],
) -> _tf.Function:
    """A `tf.function` whose graph for some arguments is what `trace_for` gives, with `change` made."""

    def edited(*args: object, **kwargs: object) -> object:
        concrete = trace_for(*args, **kwargs)
        if tf.executing_eagerly():  # under tf.config.run_functions_eagerly
            return concrete_functions.edit_concrete(concrete, change)(*args, **kwargs)
        program = applied(change, concrete_functions.program_of(concrete, for_editing=True))
        results = concrete_functions.traced(concrete, program, _tf.flat_arguments(concrete, args, kwargs))
        return concrete.function_type.pack_output(results)

    edited.__name__ = edited.__qualname__ = getattr(original, "__name__", "edited")
    edited.__doc__ = original.__doc__
    edited.__signature__ = signature  # type: ignore[attr-defined]
    return tf.function(edited, autograph=False, **options)
