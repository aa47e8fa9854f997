"""Makes functions from the main graph, so that `tf.saved_model.load` runs what a Session does.

A signature gets a copy of its ops. An alias, such as the `serve` of a Keras export, calls that copy.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.protobuf.meta_graph_pb2 import TensorInfo
from tensorflow.core.protobuf.struct_pb2 import StructuredValue, TensorSpecProto

from metatf import _tf
from metatf.errors import TargetError
from metatf.graph.program.body import Body, identity, placeholder, recolocated
from metatf.graph.program.program import Signature
from metatf.graph.program.state import Alias
from metatf.graph.targets.function_defs import function_def
from metatf.meta import mt
from metatf.meta.convert.writing import Names
from metatf.meta.facts import dims_of
from metatf.meta.terms import Op, Tensor, op_of, postorder, rebuilt
from metatf.ops.sizes import static_dims

_coder = tf.__internal__.saved_model
encoded = _coder.encode_structure


def function_of(
    name: str,
    inputs: Mapping[str, Tensor],
    results: Sequence[Tensor],
    effects: Sequence[Op],
    is_bound: Callable[[Op], bool],
) -> tuple[FunctionDef, list[Op]]:
    """The function from `inputs` to `results`, and the ops whose objects fill its further arguments."""
    fed = {id(tensor.op) for tensor in inputs.values() if tensor.op.has_one_output}
    bound: list[Op] = []

    def is_outside(op: Op) -> bool:
        if id(op) not in fed and is_bound(op):
            bound.append(op)
            return True
        return id(op) in fed

    ops = postorder([*results, *effects], is_outside)
    for op in (op for op in ops if op.type == "Placeholder"):
        raise TargetError(f"A signature needs the placeholder {op.name!r}, which is not among its inputs.")
    names, pairs = Names(op.name for op in ops), []
    for key, tensor in (*inputs.items(), *((op.name, op.output(0)) for op in bound)):
        argument = placeholder(tensor.dtype or tf.resource, dims_of(tensor), names.claim(argument_name(key)))
        pairs.append((tensor, argument.output(0)))
    copies = rebuilt([*results, *effects], pairs, lambda op: recolocated(op, lambda _: None))
    returned = [identity([t], names.claim("Identity")).output(0) for t in copies if isinstance(t, Tensor)]
    arguments = tuple(argument.op for _, argument in pairs)
    body = Body(tuple(returned), arguments, effects=tuple(map(op_of, copies[len(results) :])))
    sources = [*(str(tensor.name) for tensor in inputs.values()), *(op.name for op in bound)]
    proto = _described(name, body, [*sources, *(tensor.name or "" for tensor in results)])
    for position, key in enumerate(inputs):
        proto.arg_attr[position].attr["_user_specified_name"].s = key.encode()
    for argument, op in zip(proto.signature.input_arg[len(inputs) :], bound, strict=True):
        if op.type == "VarHandleOp":
            attr = op.node_def.attr
            argument.handle_data.add(dtype=attr["dtype"].as_datatype_enum, shape=attr["shape"].as_proto())
    return proto, bound


def argument_name(key: str) -> str:
    """`key`, in the only characters that a function's argument may have."""
    name = re.sub(r"[^a-z0-9_]", "_", key.lower())
    return name if name[:1].isalpha() else f"input_{name}"


def in_calling_order(keys: Iterable[str]) -> list[str]:
    """A signature's input keys, in the order in which a loaded signature passes them to its function."""
    by_name: dict[str, str] = {}
    for key in sorted(keys):
        other = by_name.setdefault(_tf.parameter_name(key), key)
        if other != key:
            raise TargetError(f"tf.saved_model.load cannot tell the input keys {other!r} and {key!r} apart.")
    return [by_name[name] for name in sorted(by_name)]


def spec_of(info: TensorInfo, name: str) -> tf.TypeSpec:
    """The type of a signature's input or output."""
    if info.HasField("composite_tensor"):
        return _coder.decode_proto(StructuredValue(type_spec_value=info.composite_tensor.type_spec))
    if info.HasField("coo_sparse"):
        return tf.SparseTensorSpec(info.tensor_shape, info.dtype)
    return tf.TensorSpec(info.tensor_shape, tf.as_dtype(info.dtype).base_dtype, name)


def describe_tensors(structure: StructuredValue, infos: Iterable[TensorInfo | None]) -> None:
    """Give the tensor specs in `structure` the dtypes and shapes of `infos`, if there are as many."""
    specs, infos = list(_tensor_specs(structure)), list(infos)
    for spec, info in zip(specs, infos, strict=True) if len(specs) == len(infos) else ():
        if info is not None:
            spec.dtype = info.dtype
            spec.shape.CopyFrom(info.tensor_shape)


def _tensor_specs(structure: StructuredValue) -> Iterator[TensorSpecProto]:
    """The tensor specs in a structure, in the order of `tf.nest.flatten`."""
    if structure.HasField("tensor_spec_value"):
        yield structure.tensor_spec_value
    parts = [*structure.list_value.values, *structure.tuple_value.values]
    parts += [structure.dict_value.fields[key] for key in sorted(structure.dict_value.fields)]
    for part in (*parts, *(pair.value for pair in structure.named_tuple_value.values)):
        yield from _tensor_specs(part)


def serves(signature: Signature, alias: Alias) -> bool:
    """Whether an alias can get its results from a signature."""
    has_the_inputs = set(alias.inputs).issuperset(signature.inputs.values())
    return has_the_inputs and set(alias.outputs).issubset(signature.outputs.values())


def forwarding(name: str, alias: Alias, old: FunctionDef, callee: FunctionDef) -> FunctionDef:
    """A function with the arguments and results of `alias`, which `old` had, and which calls `callee`."""
    parameters = {arg.description: position for position, arg in enumerate(callee.signature.input_arg)}
    sources = [*alias.inputs, *(source for source in parameters if source not in alias.inputs)]
    names, arguments = Names(["call", "Identity"]), {}
    for position, source in enumerate(sources):
        function, at = (callee, parameters[source]) if source in parameters else (old, position)
        argument = function.signature.input_arg[at]
        hints = function.arg_attr[at].attr["_output_shapes"].list.shape if at in function.arg_attr else ()
        dims = static_dims(tf.TensorShape(hints[0] if hints else None))
        arguments[source] = placeholder(tf.as_dtype(argument.type), dims, names.claim(argument.name))
    outputs = list(callee.signature.output_arg)
    called = mt.StatefulPartitionedCall(
        [arguments[source].output(0) for source in parameters],
        [tf.as_dtype(output.type) for output in outputs],
        callee.signature.name,
        name="call",
    )
    results = {output.description: tensor for output, tensor in zip(outputs, called, strict=True)}
    returned = tuple(mt.Identity(results[source]) for source in alias.outputs)
    body = Body(returned, tuple(arguments.values()), effects=(called[0].op,))
    proto = _described(name, body, [*sources, *alias.outputs])
    for argument in (each for each in proto.signature.input_arg if each.description in parameters):
        argument.handle_data.extend(callee.signature.input_arg[parameters[argument.description]].handle_data)
    return proto


def _described(name: str, body: Body, sources: Sequence[str]) -> FunctionDef:
    """A function whose arguments and then results name, as their descriptions, what they stand for."""
    proto = function_def(body, FunctionDef(signature={"name": name}))
    for each, source in zip((*proto.signature.input_arg, *proto.signature.output_arg), sources, strict=True):
        each.description = source
    return proto
