"""Makes a saved function, such as the `serve` of a Keras export, call the signature that it repeats."""

from __future__ import annotations

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from metatf.graph.program.body import Body, placeholder
from metatf.graph.program.program import Signature
from metatf.graph.program.state import Alias
from metatf.graph.program.tensors import as_dims
from metatf.graph.targets.function_defs import function_def
from metatf.meta import mt
from metatf.meta.convert.writing import Names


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
        dims = as_dims(tf.TensorShape(hints[0] if hints else None))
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
    proto = function_def(body, FunctionDef(signature={"name": name}))
    for argument, source in zip(proto.signature.input_arg, sources, strict=True):
        argument.description = source
        if source in parameters:
            argument.handle_data.extend(callee.signature.input_arg[parameters[source]].handle_data)
    for output, source in zip(proto.signature.output_arg, alias.outputs, strict=True):
        output.description = source
    return proto
