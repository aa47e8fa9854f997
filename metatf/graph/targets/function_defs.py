"""The functions of a stored graph: each `FunctionDef` to a body and back."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.op_def_pb2 import OpDef

from metatf.errors import LoadError, MetaReificationError
from metatf.graph.program.body import Body, is_stateful, sinks
from metatf.graph.program.calls import rename_calls
from metatf.graph.program.library import FunctionLibrary
from metatf.graph.program.tensors import shape_of
from metatf.graph.targets.protos import copy_without, serialized
from metatf.graph.targets.python_gradients import storable
from metatf.graph.targets.saved_gradients import SavedGradients
from metatf.meta.convert.building import is_external
from metatf.meta.convert.function_defs import read_function
from metatf.meta.convert.functions import callees_of, definitions_for
from metatf.meta.convert.writing import Names, NodeWriter, assign_names
from metatf.meta.terms import SHAPE_HINT, Op, Tensor, loops, reachable

_PARTNERS = ("forward_function_name", "backward_function_name")
_INTERCHANGEABLE = ("api_implements", "api_preferred_device", *_PARTNERS)
"""The attrs by which Grappler swaps a function for another. A copy with other inputs must lose them."""


@dataclasses.dataclass(eq=False)
class StoredFunction:
    """One function of a library."""

    proto: FunctionDef
    library: Mapping[str, FunctionDef]
    pinned: Sequence[str] = ()
    """The names of further tensors in it that must stay."""
    unknown_ports: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def body(self) -> Body | None:
        """The function's ops; `None` for a template, whose dtypes and arities its callers choose."""
        name = self.proto.signature.name
        if self.proto.signature.attr:
            return None
        try:
            terms = read_function(self.proto, self.library)
        except LoadError as error:
            raise LoadError(f"In function {name!r}: {error}") from error
        self.unknown_ports = terms.unknown_ports
        nodes = [tensor.partition(":")[0] for tensor in self.pinned]
        pinned = [terms.ops[node] for node in nodes if node in terms.ops]
        return Body(
            terms.results,
            terms.arguments,
            effects=terms.effects,
            kept=(*pinned, *sinks(list(terms.ops.values()), terms.arguments)),
            function=name,
            has_arguments=True,
            library=self.library,
        )


class StoredLibrary(FunctionLibrary[FunctionDef]):
    """The functions of a stored graph."""

    keeps_names = True

    def __init__(
        self, functions: Mapping[str, StoredFunction], gradients: SavedGradients, fixed: Iterable[str] = ()
    ) -> None:
        super().__init__()
        self.functions = functions
        self.gradients = gradients
        self.fixed = frozenset(fixed)
        """The functions that edits leave alone."""

    def uncalled(self) -> Iterable[str]:
        return self.functions

    def is_editable(self, name: str) -> bool:
        return name not in self.fixed

    def stored_gradients(self) -> Mapping[str, str]:
        partners = self.gradients.shell.graph_def.library.gradient
        return self.gradients.functions | {each.function_name: each.gradient_func for each in partners}

    def portable(self, name: str, caller: Op) -> Body | None:
        body = self.body(name, caller)
        return body and self.gradients.made_portable(body)

    def _definitions(self) -> dict[str, FunctionDef]:
        return {name: function.proto for name, function in self.functions.items()} | self.defined

    def _function(self, name: str, caller: Op | None) -> StoredFunction:
        if name in self.functions and name not in self.defined:
            return self.functions[name]
        scope = self._definitions()
        if name not in scope and caller is not None:  # the function came with a replacement term
            scope = definitions_for([caller], scope) | scope
        pinned = self.functions[name].pinned if name in self.functions else ()
        return StoredFunction(scope[name], scope, pinned)

    def _read(self, name: str, caller: Op | None) -> Body | None:
        return self._function(name, caller).body

    def _write(self, name: str, caller: Op | None, body: Body, is_copy: bool) -> tuple[str, FunctionDef]:
        like = self.functions[name] if name in self.functions else self._function(name, caller)
        body = storable(body)
        proto = function_def(body, like.proto, like.unknown_ports if like.body else None)
        self.defined |= needed_functions(body, self._definitions())
        if is_copy:
            proto.signature.is_stateful = is_stateful(body)
            for key in _INTERCHANGEABLE:
                proto.attr.pop(key, None)
            proto.signature.name = names_by_content({name: proto}, [name])[name]
        return proto.signature.name, proto


def needed_functions(body: Body, present: Mapping[str, FunctionDef]) -> dict[str, FunctionDef]:
    """The functions that `body` calls and that are not `present`."""
    unusual = [op for op in body.ops if op.node_def.library is not None or op.source is not None]
    if any(map(is_external, unusual)):
        raise MetaReificationError(
            "A stored graph cannot use an eager variable. Pass its value, `v.numpy()`."
        )
    return definitions_for(unusual, present)


def function_def(
    body: Body, like: FunctionDef, unknown_ports: Mapping[str, Sequence[str]] | None = None
) -> FunctionDef:
    """A function with `body`, and with the name and the attrs of `like`."""
    proto = copy_without(like, "node_def", "ret")
    names = assign_names(body.ops)
    arguments = set(map(id, body.inputs))

    def port(tensor: Tensor) -> str:
        op, attr = tensor.op, tensor.op.node_def.attr
        if op.op_def is loops.BACK_EDGE:
            return f"{attr['source']}:output:0"
        if id(op) in arguments:
            return names[id(op)]
        ports = attr.schema.ports(attr.get) if attr.schema.known else (unknown_ports or {}).get(op.type, [])
        if tensor.value_index >= len(ports):
            raise MetaReificationError(
                f"A function cannot use {op.type}, as TensorFlow does not know it. Import its library first."
            )
        return f"{names[id(op)]}:{ports[tensor.value_index]}"

    writer = NodeWriter(names, port)
    for op in loops.without_markers(body.ops):
        if id(op) not in arguments:
            writer.write(proto.node_def.add(), op)
    _describe_arguments(proto, body.inputs, names)
    taken = Names(names.values())
    for position, tensor in enumerate(result for result in body.results if isinstance(result, Tensor)):
        outputs = proto.signature.output_arg
        output = outputs[position] if position < len(outputs) else outputs.add(name=taken.claim("result"))
        proto.ret[output.name] = port(tensor)
        _set_dtype(output, tensor.dtype)
    effects = sorted({names[id(op)] for op in body.effects})
    if effects != sorted(proto.control_ret.values()):
        proto.control_ret.clear()
        proto.control_ret.update(zip(effects, effects, strict=True))
        proto.signature.control_output[:] = effects
    proto.signature.is_stateful |= is_stateful(body)
    return proto


def _describe_arguments(proto: FunctionDef, inputs: Sequence[Op], names: Mapping[int, str]) -> None:
    arguments = proto.signature.input_arg
    listed = proto.attr["_input_shapes"].list.shape if "_input_shapes" in proto.attr else []
    for position, op in enumerate(inputs):
        argument = arguments[position] if position < len(arguments) else arguments.add()
        argument.name = names[id(op)]
        _set_dtype(argument, op.output(0).dtype)
        shape = shape_of(op.output(0))
        if position < len(listed):
            listed[position].CopyFrom(shape.as_proto())
        # If a handle has the shape of a scalar, the Python loader's `gather_nd` takes its variable for one.
        if op.output(0).dtype != tf.resource and (shape.rank is not None or position in proto.arg_attr):
            hint = tf.compat.v1.AttrValue(list={"shape": [shape.as_proto()]})
            proto.arg_attr[position].attr[SHAPE_HINT].CopyFrom(hint)


def _set_dtype(argument: OpDef.ArgDef, dtype: tf.DType | None) -> None:
    if dtype is not None and argument.type != dtype.base_dtype.as_datatype_enum:
        argument.type = dtype.base_dtype.as_datatype_enum
        argument.ClearField("handle_data")
        argument.ClearField("experimental_full_type")


def with_callers(library: Mapping[str, FunctionDef], changed: Iterable[str]) -> list[str]:
    """The `changed` functions and all that call them, however indirectly."""
    callers: dict[str, list[str]] = {}
    for name, function in library.items():
        for callee in callees_of(function):
            callers.setdefault(callee, []).append(name)
    return list(reachable(sorted(changed), lambda name: callers.get(name, ()), str))


def names_by_content(library: Mapping[str, FunctionDef], affected: Sequence[str]) -> dict[str, str]:
    """New names for edited functions, since a process refuses or ignores a second body under one name."""
    digest = hashlib.sha256(b"".join(serialized(library[name]) for name in affected)).hexdigest()[:10]
    return {name: f"{name}_{digest}" for name in affected}


def renamed_function(function: FunctionDef, renames: Mapping[str, str]) -> FunctionDef:
    copy = copy_without(function)
    copy.signature.name = renames[function.signature.name]
    for node in copy.node_def:
        rename_calls(node, renames)
    for key in _PARTNERS:
        if key in copy.attr:
            partner = copy.attr[key].s.decode()
            copy.attr[key].s = renames.get(partner, partner).encode()
    return copy
