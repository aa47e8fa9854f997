"""The state of a live target: the variables that it captures, or that a Session holds for it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from metatf import _tf
from metatf.graph.program.body import Body
from metatf.graph.program.state import State, Variable
from metatf.graph.program.tables import is_mutable_table, restorer_of
from metatf.meta.terms.core import Op, original_of
from metatf.ops import traits


@dataclasses.dataclass(frozen=True, eq=False)
class _LiveValue:
    """The present value of a tensor or a variable."""

    fetch: Callable[[], ArrayLike]
    dtype: tf.DType

    def read(self) -> np.ndarray:
        array = np.asarray(self.fetch(), object if self.dtype == tf.string else None)
        array.flags.writeable = False
        return array


def _eager(value: tf.Tensor | tf.Variable, held: tf.DType | None = None) -> _LiveValue:
    """The value of an eager tensor or variable; with `held`, that of a handle's variable of that dtype."""

    def fetch() -> ArrayLike:
        with _tf.eager_mode():
            return (value if held is None else tf.raw_ops.ReadVariableOp(resource=value, dtype=held)).numpy()

    return _LiveValue(fetch, held or value.dtype)


def _eager_variable(variable: tf.Variable) -> Variable:
    return Variable(variable.dtype.base_dtype, variable.shape, variable.trainable, _eager(variable))


def captures_of(concrete: _tf.ConcreteFunction) -> dict[str, tf.Tensor]:
    """The tensors that a function captures, by the names of its last inputs, which stand for them."""
    pairs = zip(reversed(concrete.inputs), reversed(concrete.captured_inputs), strict=False)
    return {inner.op.name: outer for inner, outer in pairs}


def captured_state(captures: Mapping[str, tf.Tensor], variables: Iterable[tf.Variable]) -> State:
    """The state of a traced function, from the tensor that each of its last inputs stands for."""
    eager = {name: tensor for name, tensor in captures.items() if isinstance(tensor, _tf.EagerTensor)}
    owners = {id(handle_of(variable)): variable for variable in variables}
    found = {}
    for name, tensor in eager.items():
        if id(tensor) in owners:
            found[name] = _eager_variable(owners[id(tensor)])
        elif tensor.dtype == tf.resource and (held := _tf.variable_type(tensor)) is not None:
            # A function does not list a variable that it only assigns to.
            found[name] = Variable(*held, value=_eager(tensor, held[0]))
    # A captured string may be the path of an asset, which an export must find as a capture.
    plain = [name for name, t in eager.items() if t.dtype not in (tf.resource, tf.variant, tf.string)]
    return State(found, {name: _eager(eager[name]) for name in plain})


def with_live_values(state: State, main: Body) -> State:
    """`state`, with the value of each eager variable, and of the state that the default Session holds."""
    variables = dict(state.variables)
    for op in main.of_type(traits.VARIABLES):
        if type(op.source) is tuple:
            variables[op.name] = _eager_variable(op.source[-1])
        elif op.name in variables and (values := _in_default_session(op, "ReadVariableOp")):
            variables[op.name] = dataclasses.replace(variables[op.name], value=values[0])
    tables = [(op, _in_default_session(op, "LookupTableExportV2")) for op in main.ops if is_mutable_table(op)]
    restorers = [restorer_of(op, *values) for op, values in tables if len(values) == 2]
    return dataclasses.replace(state, variables=variables, restorers=(*state.restorers, *restorers))


def _in_default_session(op: Op, reader: str) -> list[_LiveValue]:
    """The contents of a variable or table in the default Session, through an op of type `reader`."""
    session, operation = tf.compat.v1.get_default_session(), original_of(op)
    if session is None or operation is None or session.graph is not operation.graph:
        return []
    if operation.outputs[0].dtype == tf.resource:
        readers = [each for each in operation.outputs[0].consumers() if each.type == reader]
        operation = next((each for each in readers if not each.control_inputs), None)
    tensors = [] if operation is None else operation.outputs
    return [_LiveValue(functools.partial(session.run, tensor), tensor.dtype) for tensor in tensors]


def handle_of(variable: tf.Variable) -> tf.Tensor | tf.Operation | None:
    """A variable's eager handle, or else its op; `None` if it is not built yet, or only wraps others."""
    try:
        handle = variable.handle if hasattr(type(variable), "handle") else variable
        return handle if isinstance(handle, _tf.EagerTensor) else handle.op
    except (AttributeError, NotImplementedError, ValueError):
        return None
