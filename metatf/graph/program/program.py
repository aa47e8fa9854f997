"""`Program`: a whole model, whatever it was read from. An edit is a function from one to another."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef

from metatf.errors import TargetError
from metatf.graph.program.body import Body, distinct
from metatf.graph.program.library import FunctionLibrary
from metatf.graph.program.state import Alias, State
from metatf.graph.program.tensors import spec_for
from metatf.graph.program.workarounds.final_pass import with_workarounds
from metatf.meta.terms import Op, Value, op_of, postorder
from metatf.ops.library import suggestion

DEFAULT_SIGNATURE = "serving_default"


@dataclasses.dataclass(frozen=True)
class Signature:
    """One way to run a program: the name of the tensor in the main graph for each key."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    definition: SignatureDef | None = dataclasses.field(default=None, compare=False, repr=False)
    """The message that it was read from, which has its method's name and its defaults."""


@dataclasses.dataclass(frozen=True)
class Export:
    """A function that `tf.saved_model.load` offers beside the signatures."""

    path: str
    """The attributes that lead to it from the loaded object."""
    alias: Alias | None
    """Its tensors, if it computes just what a signature does, so that it can follow any edit of that."""
    shares_variables: bool
    """Whether it uses a variable that a signature uses."""


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A main graph with keyed inputs and outputs, its state, and the functions that it calls."""

    main: Body
    library: FunctionLibrary
    signatures: Mapping[str, Signature] = dataclasses.field(default_factory=dict)
    state: State = dataclasses.field(default_factory=State)
    exports: Mapping[str, Export] = dataclasses.field(default_factory=dict)
    """The saved functions beside the signatures, by name."""
    renamed: Mapping[str | None, Mapping[str, str]] = dataclasses.field(default_factory=dict)
    """The new names of the nodes that an edit renamed, by function. `None` is the main graph."""
    merged: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For each tensor of a signature that was merged into another, the tensor that now stands for it."""
    is_primary: bool = True
    """False for a SavedModel's further meta graphs, which may lack the places that an edit names."""
    brought_gradients: MetaGraphDef | None = None
    """The saved custom gradients of the ops that came from another model."""

    def bodies(self) -> list[Body]:
        """The main graph, the functions that the signatures run, and then the others."""
        served = list(self.served_functions())
        others = self.library.reached_from(self.main.callers, self.library.uncalled())
        return [self.main, *{body.function: body for body in (*served, *others)}.values()]

    def served_functions(self) -> Iterable[Body]:
        """The functions that the signatures run; without signatures, all that the main graph calls."""
        if self.main.has_arguments or not self.signatures or not self.main.callers:
            return self.library.reached_from(self.main.callers)
        return self.library.reached_from(postorder(self.results))

    def map(self, edit: Callable[[Body], Body], only_called: bool = False) -> Program:
        """The program with `edit` applied to every body, each function before those that call it.

        `edit` returns the very body that it was given if it changes nothing. `only_called` leaves out
        the functions that the main graph does not lead to.
        """
        return self.map_with_library(lambda body, _: edit(body), only_called)

    def map_with_library(
        self, edit: Callable[[Body, FunctionLibrary], Body], only_called: bool = False
    ) -> Program:
        """`map`, for an edit that reads or defines functions."""
        main, library = self.library.edited(self.main, edit, () if only_called else self.library.uncalled())
        return dataclasses.replace(self, main=main, library=library)

    def with_main(self, main: Body) -> Program:
        return dataclasses.replace(self, main=main)

    def keeping(self, names: Iterable[str]) -> Program:
        """The program, in which edits must also keep these nodes or tensors of the main graph."""
        if not self.main.named:
            return self
        known = [name for name in names if self.is_primary or name.partition(":")[0] in self.main.by_name]
        return self.with_main(self.main.keeping(map(self.main.lookup, known))) if known else self

    @property
    def results(self) -> list[Value]:
        """What all the signatures give."""
        return self.outputs_of(*self.signatures.values())

    @property
    def initializers(self) -> list[Op]:
        """The ops that run once, after the checkpoint is restored."""
        return [self.main.by_name[name] for name in self.state.initializers]

    def outputs_of(self, *signatures: Signature) -> list[Value]:
        """What the signatures give: tensors, and ops such as a training step."""
        names = [name for signature in signatures for name in signature.outputs.values()]
        ops = [op_of(self.main.lookup(name.partition(":")[0])) for name in names]
        return [
            op if op.dtypes == () else self.main.tensor(name) for op, name in zip(ops, names, strict=True)
        ]

    def signature_key(self, key: str | None = None) -> str:
        """`key`, checked; or the key of the default signature, or of the only one."""
        keys = list(self.signatures) or [DEFAULT_SIGNATURE]
        if key is None and (DEFAULT_SIGNATURE in keys or len(keys) == 1):
            return DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in keys else keys[0]
        if key is None:
            raise TargetError(f"The model has no default signature. Choose one of {', '.join(keys)}.")
        if key not in keys:
            raise TargetError(f"The model has no signature {key!r}.{choices(key, keys)}")
        return key

    def signature(self, key: str | None = None) -> Signature:
        """A signature. That of a graph with none takes the placeholders, and gives what nothing consumes."""
        key = self.signature_key(key)
        if self.signatures:
            return self.signatures[key]
        ignored = {*self.state.variable_nodes, *self.state.assets}
        consumed = {id(dep) for op in self.main.ops for dep in op.deps}
        ends = [op for op in distinct(map(op_of, self.main.outputs)) if id(op) not in consumed]
        outputs = [op for op in ends if op.name not in ignored and _gives_data(op)]
        needed = set(map(id, postorder(outputs)))
        inputs = [op for op in self.main.inputs if not op.flat and (id(op) in needed or not outputs)]
        return Signature(keyed_by_node(inputs), keyed_by_node(outputs))


def input_specs_of(program: Program) -> dict[str, tf.TensorSpec]:
    """What the default signature takes, by key."""
    return {key: spec_for(program.main.tensor(name), key) for key, name in program.signature().inputs.items()}


def applied(change: Callable[[Program], Program], program: Program) -> Program:
    """`change(program)`, with the workarounds in its main graph. The library adds them to functions."""
    new, old = change(program), program.main
    if new.main is old:
        return new
    return new.with_main(with_workarounds(new.main, old, program.library.reached_from(old.callers)))


def _gives_data(op: Op) -> bool:
    """Whether `op` is something to fetch, rather than an assignment or a part of a saver."""
    is_saver = op.type == "Identity" and any(
        dep.type in ("SaveV2", "SaveSlices", "MergeV2Checkpoints") for dep in op.control_inputs
    )
    is_plumbing = is_saver or op.op_def.schema.gives_reference or op.type.endswith("InitializedOp")
    return not is_plumbing and any(tensor.dtype != tf.resource for tensor in op.outputs)


def keyed_by_node(ops: Iterable[Op]) -> dict[str, str]:
    """The name of each output of `ops` that is no handle, by a key made from its node's name."""
    tensors = [tensor for op in ops for tensor in op.outputs if tensor.dtype != tf.resource]
    return {key_for(tensor.op.name, tensor.value_index): str(tensor.name) for tensor in tensors}


def key_for(node: str, index: int) -> str:
    return f"{node}_{index}" if index else node


def default_first(keys: Iterable[str]) -> list[str]:
    return sorted(keys, key=lambda key: key != DEFAULT_SIGNATURE)


def choices(wrong: str, known: Collection[str]) -> str:
    """A sentence for an error: the nearest of the `known` keys, or else all of them."""
    return suggestion(wrong, known) or f" It has {', '.join(known) or 'none'}."
