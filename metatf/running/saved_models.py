"""Runs a SavedModel through each of TensorFlow's two loaders, which read different parts of it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import gc
import inspect
import os
import tempfile
import warnings
from collections.abc import Callable, Container, Iterator, Mapping

import tensorflow as tf
import tensorflow.compat.v1 as v1
from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObjectGraph

from metatf import _tf
from metatf.errors import RewriteWarning, SaveError, TargetError
from metatf.graph.files.loading import folder_as_loaded
from metatf.graph.files.saving import save
from metatf.graph.targets.meta_graph import TFlowMetaGraph
from metatf.meta.terms.core import Op
from metatf.meta.terms.keys import identity_of
from metatf.running.arrays import has_value
from metatf.running.base import Feeds, LoadingError, loading, reported
from metatf.running.containment import contained
from metatf.running.effects import leaves_a_trace
from metatf.running.feeds import Feeding, called_ops
from metatf.running.functions import EagerRunner, call_flat, without_grappler
from metatf.running.hosts import Copy, Host, large_constants, variables_among
from metatf.running.notes import Notes
from metatf.running.outputs import Search, own_signatures, signature_tensors
from metatf.running.runners import needed_ops
from metatf.running.sandbox import Sandbox
from metatf.running.sessions import SessionRunner
from metatf.running.state import loader_ops, start_of

_LARGE_BYTES = 2**24


class Folder(contextlib.ExitStack):
    """Where a model is on disk. An edited one is saved to a temporary folder when that is first asked.

    Attributes:
        model: The model that is there, which calls `sandbox` where the given one reaches outside.
        loaded: By their tags, the objects that `tf.saved_model.load` gave. A small model's stay, since
            loading takes longer than all its runs.
    """

    def __init__(self, model: TFlowMetaGraph) -> None:
        super().__init__()
        self.sandbox = Sandbox()
        self.model = contained(model, self.sandbox)
        self.loaded: dict[tuple[str, ...], tf.__internal__.tracking.Trackable] = {}
        self._path = folder_as_loaded(self.model)

    def path_for(self, graph: TFlowMetaGraph) -> str:
        """The folder, from which to load one of the model's meta graphs."""
        if culprit := next(filter(None, map(Search(leaves_a_trace), loader_ops(graph))), None):
            raise LoadingError(f"Loading it would run {culprit}.")
        if self._path is None:
            path = os.path.join(self.enter_context(tempfile.TemporaryDirectory(prefix="metatf-")), "model")
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", RewriteWarning)  # They are for the save that lasts.
                    save(self.model, path)
            except SaveError as error:
                raise LoadingError(f"It cannot be saved: {error.__cause__ or error}") from error
            self._path = path
        return self._path

    @property
    def is_large(self) -> bool:
        folders = tf.io.gfile.walk(self._path) if self._path else ()
        files = [os.path.join(folder, name) for folder, _, names in folders for name in names]
        return sum(tf.io.gfile.stat(file).length for file in files) > _LARGE_BYTES

    def free_memory(self) -> None:
        """Free a large model that was loaded. A graph is full of cycles, and may hold all the weights."""
        if self.is_large:
            gc.collect()


class SessionLoader(Host):
    """The main graph in a session, as TensorFlow Serving and the C API run it."""

    name = "in a Session"

    def __init__(self, folder: Folder, graph: TFlowMetaGraph, optimize: bool) -> None:
        super().__init__(optimize)
        self._folder, self.stored = folder, graph

    def runner(self, feeding: Feeding) -> SessionRunner:
        runner = SessionRunner(feeding, self, self._folder.sandbox)
        runner.spare_variables = variables_among(self.stored.ops).keys()
        return runner

    def load(self) -> v1.Session:
        return self.session

    def _new_graph(self) -> tf.Graph:
        return tf.Graph()

    def _start(self, session: v1.Session) -> None:
        path = self._folder.path_for(self.stored)
        with loading("load the model in a Session"):
            # The wrapper only logs that the loader is deprecated, which is nothing that the user can mend.
            inspect.unwrap(v1.saved_model.load)(session, list(self.stored.tags), path)

    def close(self) -> None:
        was_open = self._session is not None
        super().close()
        if was_open:
            self._folder.free_memory()


class LeanLoader(SessionLoader):
    """For Grappler's run of a large frozen model: a copy with its weights in variables.

    Through TensorFlow's own loaders, Grappler would hold a dozen copies of them.
    """

    @staticmethod
    def suits(graph: TFlowMetaGraph) -> bool:
        return bool(large_constants(graph.ops))

    def runner(self, feeding: Feeding) -> SessionRunner:
        start, versions = start_of(self.stored, Notes()), self.stored.shell.graph_def.versions
        host = Copy(needed_ops(feeding, start, Notes()), start, versions, optimize=True, lean=True)
        return SessionRunner(feeding, host, self._folder.sandbox)


@dataclasses.dataclass(frozen=True)
class SavedFunction:
    """One graph of a function that the loaded object offers."""

    path: tuple[str, ...]
    """The attributes, keys and indices that lead to the function."""
    trace: int
    name: str
    """The name of its definition."""
    specs: dict[str, tf.TypeSpec] | None
    """Its arguments; `None` if it takes something that cannot be generated, such as a variable."""
    signature: bytes
    """What tells it from the function's other graphs."""


class PythonLoader:
    """The object that `tf.saved_model.load` gives."""

    name = "in tf.saved_model.load"

    def __init__(self, folder: Folder, graph: TFlowMetaGraph, optimize: bool) -> None:
        self._folder, self.stored, self.optimize = folder, graph, optimize
        self.sandbox = folder.sandbox
        self._tags = tuple(graph.tags)

    def runner(self, feeding: Feeding) -> SignatureRunner:
        return SignatureRunner(self, feeding)

    def load(self) -> tf.__internal__.tracking.Trackable:
        loaded = self._folder.loaded
        if self._tags not in loaded:
            path = self._folder.path_for(self.stored)
            is_plain = self._folder.is_large and not self.optimize  # Grappler would copy the weights.
            options = without_grappler() if is_plain else contextlib.nullcontext()
            with loading("load the model with tf.saved_model.load"), options:
                loaded[self._tags] = tf.saved_model.load(path, tags=list(self._tags))
        return loaded[self._tags]

    def close(self) -> None:
        if self._tags in self._folder.loaded and self._folder.is_large:
            del self._folder.loaded[self._tags]
            self._folder.free_memory()

    def functions(self) -> dict[str, SavedFunction]:
        """Each graph of each function but the signatures that have outputs, by a name for reports.

        Those by which Keras rebuilds its layers do not count: they are parts of the model's own.
        """
        objects, found, seen = self.stored.shell.object_graph_def, {}, set()
        own = self.stored.objects
        for path, names in _functions_in(objects, own_signatures(self.stored)):
            for trace, name in enumerate(names):
                if name not in seen and not (name in own.exports and own.is_keras_internal(name)):
                    seen.add(name)
                    label = ".".join(path) + (f" (trace {trace + 1})" if len(names) > 1 else "")
                    signature = objects.concrete_functions[name].canonicalized_input_signature
                    found[label] = SavedFunction(
                        path,
                        trace,
                        name,
                        _specs(objects, name),
                        signature.SerializeToString(deterministic=True),
                    )
        return found


def _functions_in(
    objects: SavedObjectGraph, signatures: Container[str]
) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """The shortest path to each function but the `signatures`, with the names of its graphs."""
    pending: collections.deque[tuple[int, tuple[str, ...]]] = collections.deque([(0, ())])
    seen = {0}
    while pending and objects.nodes:
        index, path = pending.popleft()
        node = objects.nodes[index]
        kind = node.WhichOneof("kind")
        if kind == "function":
            yield path, list(node.function.concrete_functions)
        elif kind == "bare_concrete_function":
            yield path, [node.bare_concrete_function.concrete_function_name]
        # A resource's functions make, fill and destroy it, which is the loader's business.
        elif kind == "user_object":
            left_out = signatures if node.user_object.identifier == "signature_map" else ()
            for child in node.children:
                if child.node_id not in seen and child.local_name not in left_out:
                    seen.add(child.node_id)
                    pending.append((child.node_id, (*path, child.local_name)))


def _specs(objects: SavedObjectGraph, name: str) -> dict[str, tf.TypeSpec] | None:
    signature = objects.concrete_functions[name].canonicalized_input_signature
    try:
        leaves = tf.nest.flatten(tf.__internal__.saved_model.decode_proto(signature))
    except Exception:  # A damaged signature, or a type that is not registered here. The loader will say.
        return None
    specs = [leaf for leaf in leaves if isinstance(leaf, tf.TypeSpec)]
    kinds = tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec
    if not all(type(spec) in kinds and has_value(spec.dtype) for spec in specs):
        return None
    names = [getattr(spec, "name", None) or f"argument_{position}" for position, spec in enumerate(specs)]
    if len(set(names)) < len(names):
        names = [f"argument_{position}" for position in range(len(specs))]
    return dict(zip(names, specs, strict=True))


class _LoadedRunner(EagerRunner):
    def __init__(
        self, loader: PythonLoader, inputs: Mapping[str, tf.TensorSpec], given: Feeds, ops: list[Op]
    ) -> None:
        super().__init__(inputs, given, ops, loader.optimize, loader.sandbox)
        self._loader = loader

    def _live_variables(self) -> dict[str, tf.Variable]:
        return self._named(self.program)

    def close(self) -> None:
        super().close()
        self._loader.close()


class SignatureRunner(_LoadedRunner):
    """Calls one signature by its keys. Inputs and outputs have the names that they have in a session."""

    def __init__(self, loader: PythonLoader, feeding: Feeding) -> None:
        super().__init__(loader, feeding.specs, feeding.given, feeding.ops_with_functions())
        (entry,) = feeding.entries
        self._key = entry.name
        self.input_keys, self.output_keys = feeding.input_keys, feeding.output_keys
        signature = loader.stored.signatures[entry.name]
        names = {identity_of(tensor): name for name, tensor in entry.inputs.items()}
        self.origins = {name: identity for identity, name in names.items()}
        inputs = signature_tensors(loader.stored, signature.inputs)
        self._input_names = {key: names[identity_of(tensor)] for key, tensor in inputs.items()}
        self._prefix = entry.prefix
        self._is_plain = inputs.keys() == signature.inputs.keys() and len(
            set(self._input_names.values())
        ) == len(names)

    @property
    def program(self) -> _tf.ConcreteFunction:
        if not self._is_plain:
            raise LoadingError("It is fed a sparse or ragged tensor, or one that is not in its signature.")
        signatures = self._loader.load().signatures
        if self._key not in signatures:
            raise LoadingError(f"tf.saved_model.load finds no signature {self._key!r}.")
        return signatures[self._key]

    def _call(self, tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        concrete = self.program
        with reported(f"call the signature {self._key!r}", TypeError, ValueError):
            results = concrete(**{key: tensors[name] for key, name in self._input_names.items()})
        outputs = {}
        for key, result in sorted(results.items()):
            parts = tf.nest.flatten(result, expand_composites=True)
            for index, part in enumerate(parts):
                if tf.is_tensor(part) and has_value(part.dtype):
                    outputs[self._prefix + (key if len(parts) == 1 else f"{key}[{index}]")] = part
        return outputs


class SavedFunctionRunner(_LoadedRunner):
    """Calls one graph of a saved function."""

    def __init__(
        self,
        loader: PythonLoader,
        function: SavedFunction,
        given: Feeds,
        prepare: Callable[[_tf.ConcreteFunction], _tf.ConcreteFunction],
    ) -> None:
        """`prepare` makes what runs of what was loaded."""
        if function.specs is None:
            raise TargetError("it takes more than tensors")
        self._specs = function.specs
        dense = {name: tf.TensorSpec(spec.shape, spec.dtype) for name, spec in self._specs.items()}
        super().__init__(loader, dense, given, called_ops(loader.stored.functions, [function.name]))
        self._function, self._prepare = function, functools.cache(prepare)
        self.origins = {name: ("argument", position) for position, name in enumerate(dense)}

    @property
    def program(self) -> _tf.ConcreteFunction:
        found = self._loader.load()
        with loading(f"find the function {'.'.join(self._function.path)}"):
            for name in self._function.path:
                if isinstance(found, Mapping):
                    found = found[name]
                else:
                    found = found[int(name)] if isinstance(found, list | tuple) else getattr(found, name)
            return getattr(found, "concrete_functions", [found])[self._function.trace]

    def _call(self, tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        concrete = self._prepare(self.program)
        with reported("call the function", TypeError, ValueError):
            arguments = [_as_argument(tensors[name], spec) for name, spec in self._specs.items()]
            return call_flat(concrete, tf.nest.flatten(arguments, expand_composites=True))

    def close(self) -> None:
        super().close()
        self._prepare.cache_clear()


def _as_argument(dense: tf.Tensor, spec: tf.TypeSpec) -> tf.Tensor | tf.RaggedTensor | tf.SparseTensor:
    """A generated tensor as a ragged or sparse one, less some of its elements, if `spec` wants that."""
    if isinstance(spec, tf.RaggedTensorSpec):
        rows, width = dense.shape[:2]
        is_uneven = spec.ragged_rank == 1 and spec.shape[1] is None
        lengths = [max(width - row % 2, 0) for row in range(rows)] if is_uneven else None
        return tf.RaggedTensor.from_tensor(
            dense, lengths, ragged_rank=spec.ragged_rank, row_splits_dtype=spec.row_splits_dtype
        )
    if isinstance(spec, tf.SparseTensorSpec):
        places = tf.where(tf.ones(dense.shape, tf.bool))[::2]
        return tf.SparseTensor(places, tf.gather_nd(dense, places), dense.shape)
    return dense
