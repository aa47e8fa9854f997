"""Turns the ops that read a variable into ops on its value, through branches, loops and calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import tensorflow as tf

from metatf.errors import TargetError
from metatf.graph.program.body import Body, Editor, identity, named_constant, no_op, placeholder, tidied
from metatf.graph.program.calls import CALLERS, arguments_of, functions_of
from metatf.graph.program.control_edges import without_redundant_controls
from metatf.graph.program.library import FunctionLibrary
from metatf.graph.program.places import described_in
from metatf.meta import mt
from metatf.meta.facts import dims_of
from metatf.meta.terms import SHAPE_HINT, Identity, Op, Tensor, identity_of, make_op, with_inputs
from metatf.meta.terms.dtypes import typed_op
from metatf.meta.terms.node_def import TFlowMetaNodeDef
from metatf.meta.terms.symbol import TFlowMetaOpDef
from metatf.ops import traits

VARIABLE_READS = {op for op in traits.READS - traits.VARIABLES if "Table" not in op} | {"DisableCopyOnRead"}
"""The ops that take a variable and leave its value as it is."""
_PASSES_IT_ON = traits.ENTERS | {"Identity", "IdentityN", "RefIdentity", "RefSwitch", "Switch"}


def with_values(
    body: Body, library: FunctionLibrary, values: Mapping[str, Tensor], variables: Mapping[str, str]
) -> Body:
    """`body` with a value in place of each named node. `variables` names what each handle stood for."""
    return _Freezer(library, body).run(values, variables)


class _Freezer:
    """Rebuilds one body over the values of variables, and the functions that it passes them to."""

    def __init__(self, library: FunctionLibrary, body: Body) -> None:
        self.library, self.body = library, body
        self.editor = Editor()
        self.handles: dict[Identity, str] = {}
        """The tensors that stood for a variable, and now are its value; and the variable's name."""

    def run(self, values: Mapping[str, Tensor], variables: Mapping[str, str]) -> Body:
        editor, reads = self.editor, set()
        for op in self.body.ops:
            if op.name in values:
                editor.ops[id(op)] = values[op.name].op
                if op.name in variables:
                    self.handles[identity_of(op.output(0))] = variables[op.name]
            elif not any(self._takes_a_handle(op, position) for position in range(len(op.flat))):
                editor.rebuild(op)
            elif op.type in VARIABLE_READS:
                self._read(op)
                reads.add(id(op))
            elif op.type in _PASSES_IT_ON:
                self._pass_on(op)
            elif op.type in CALLERS:
                self._enter(op)
            else:
                raise self._refusal(op)
        effects = tuple(op for op in self.body.effects if id(op) not in reads)
        return editor.finish(dataclasses.replace(self.body, effects=effects))

    def _takes_a_handle(self, op: Op, position: int) -> bool:
        """Whether an input is a frozen variable's handle. A reference in an ordinary input is only read."""
        tensor, arguments = op.flat[position], op.op_def.schema.inputs
        if identity_of(tensor) not in self.handles:
            return False
        return tensor.dtype == tf.resource or (position < len(arguments) and arguments[position].is_ref)

    def _inputs(self, op: Op) -> tuple[tuple[Tensor, ...], tuple[Op, ...]]:
        return tuple(map(self.editor.tensor, op.flat)), tuple(map(self.editor.op, op.control_inputs))

    def _read(self, op: Op) -> None:
        (value, *others), controls = self._inputs(op)
        attr, options = op.node_def.attr, {"name": op.name, "control_inputs": controls}
        if op.type == "DisableCopyOnRead":
            self.editor.ops[id(op)] = no_op(controls, op.name)
            return
        if op.type == "ReadVariableOp":
            new = identity([value], op.name, controls).output(0) if controls else value
        elif op.type == "ResourceGather":
            axis = attr["batch_dims"]
            axis += len(dims_of(others[0]) or ()) if axis < 0 else 0
            new = mt.GatherV2(value, others[0], axis, axis, **options)
        elif op.type == "ResourceGatherNd":
            new = mt.GatherNd(value, others[0], **options)
        elif op.type == "VariableShape":
            new = mt.Shape(value, attr["out_type"], **options)
        else:
            waits = (*controls, identity([value], None))  # the op asks whether the variable is initialized
            new = with_inputs(named_constant(True, op.name).op, (), waits).output(0)
        self.editor.replace(op, 0, new)

    def _pass_on(self, op: Op) -> None:
        flat, controls = self._inputs(op)
        op_def = TFlowMetaOpDef(op.type.removeprefix("Ref"))
        attr = {key: value for key, value in op.node_def.attr.items() if key not in ("T", SHAPE_HINT)}
        node = TFlowMetaNodeDef(op_def.name, op.name, attr, op.node_def.device)
        self.editor.ops[id(op)] = typed_op(
            op_def, node, (flat,) if op.type == "IdentityN" else flat, controls
        )
        for tensor in op.outputs:
            source = identity_of(op.flat[tensor.value_index if op.type == "IdentityN" else 0])
            if source in self.handles:
                self.handles[identity_of(tensor)] = self.handles[source]

    def _enter(self, op: Op) -> None:
        """Have a call, a conditional or a loop pass values where it passed handles."""
        flat, controls = self._inputs(op)
        passed = list(zip(arguments_of(op), flat[CALLERS[op.type].first_argument :], strict=True))
        bodies: dict[str, Body] = {}
        returned: list[list[str | None]] = []
        if (functions := self.library.bodies_of(op)) is None:
            raise self._refusal(op)
        for name, body in functions.items():
            values, variables = {}, {}
            for parameter, (old, new) in zip(body.inputs, passed, strict=True):
                if identity_of(old) in self.handles and old.dtype == tf.resource:
                    values[parameter.name] = placeholder(new.dtype, dims_of(new), parameter.name).output(0)
                    variables[parameter.name] = self.handles[identity_of(old)]
            inner = _Freezer(self.library, body)
            bodies[name] = tidied(body, without_redundant_controls(inner.run(values, variables)))
            returned.append([inner.handles.get(identity_of(result)) for result in body.results])
        results = bodies[functions_of(op)[-1]].results
        if CALLERS[op.type].is_loop:
            returned[0] = [
                self.handles.get(identity_of(t)) if t.dtype == tf.resource else None for t in op.flat
            ]
        if len({tuple(name is None for name in each) for each in returned}) > 1:
            raise self._refusal(op)
        types = []
        for tensor, result, variable in zip(op.outputs, results, returned[-1], strict=True):
            assert isinstance(result, Tensor)
            if variable is not None:
                self.handles[identity_of(tensor)] = variable
            is_one_variable = len({each[tensor.value_index] for each in returned}) == 1
            dims = dims_of(result) if is_one_variable else None
            types.append((tensor.dtype, dims_of(tensor)) if variable is None else (result.dtype, dims))
        caller = make_op(op.op_def, op.node_def, flat, controls)
        self.editor.ops[id(op)] = self.library.retyped_call(caller, bodies, types)

    def _refusal(self, op: Op) -> TargetError:
        variable = next(self.handles[key] for key in map(identity_of, op.flat) if key in self.handles)
        where = described_in(op, self.body)
        if op.op_def.schema.may_call:
            return TargetError(
                f"Cannot freeze the variable {variable!r}: metatf cannot follow it into {where}."
            )
        return TargetError(
            f"Cannot freeze a model that assigns to a variable: {variable!r} is changed by {where}. "
            "Choose another signature, or `substitute` a constant for the flag that turns training on."
        )
