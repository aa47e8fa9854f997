"""Runs a SavedModel through each of TensorFlow's two loaders, which read different parts of it."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import gc
import inspect
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1
from tensorflow.core.protobuf.saved_object_graph_pb2 import SavedObjectGraph

from metatf import _tf
from metatf.errors import RewriteWarning, SaveError, SetupError, TargetError
from metatf.graph import TFlowMetaGraph, save
from metatf.graph.files.loading import folder_as_loaded
from metatf.graph.targets.saved_model.objects import function_names
from metatf.meta.terms import Op, identity_of
from metatf.running.arrays import Argument, has_value
from metatf.running.choosing import needed_ops, plan_for_graph, runner_for
from metatf.running.containment import contained
from metatf.running.effects import leaves_a_trace
from metatf.running.feeds import FeedPlan, called_ops, feeds_in
from metatf.running.fixed_draws import with_fixed_draws
from metatf.running.functions import EagerRunner, call_flat, without_grappler
from metatf.running.initialization import initialization_of, loader_ops
from metatf.running.notes import Notes
from metatf.running.outputs import OpFinder, own_signatures
from metatf.running.runner import Feeds, Runner, loading, reported
from metatf.running.sandbox import Sandbox
from metatf.running.session_builders import CopyBuilder, SessionBuilder, large_constants, variables_among
from metatf.running.sessions import SessionRunner
from metatf.running.sizes import Specs

_LARGE_BYTES = 2**24


class SavedModelFolder(contextlib.ExitStack):
    """A SavedModel on disk. An edited model is saved to a temporary folder when it is first loaded.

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

    def loaders(
        self, graph: TFlowMetaGraph, optimize: bool, compared: Sequence[TFlowMetaGraph]
    ) -> list[Loader]:
        """The ways to load one of the model's meta graphs. Each of the `compared` graphs gets as many."""
        kinds: list[type[Loader]] = [_SessionLoader, _PythonLoader]
        if optimize and any(large_constants(each.ops) for each in compared):
            kinds = [_PythonLoader if compared[0].shell.object_graph_def.nodes else _SessionLoader]
            kinds = [_LeanLoader] if large_constants(graph.ops) else kinds
        return [kind(self, graph, optimize) for kind in kinds]

    def path_for(self, graph: TFlowMetaGraph) -> str:
        """The folder's path, if loading this meta graph from it leaves no trace."""
        if culprit := next(filter(None, map(OpFinder(leaves_a_trace), loader_ops(graph))), None):
            raise SetupError(f"Loading it would run {culprit}.")
        if self._path is None:
            path = os.path.join(self.enter_context(tempfile.TemporaryDirectory(prefix="metatf-")), "model")
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", RewriteWarning)  # The user's own save will issue them.
                    save(self.model, path)
            except SaveError as error:
                raise SetupError(f"It cannot be saved: {error.__cause__ or error}") from error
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


class Loader(abc.ABC):
    """One way to load a meta graph of a SavedModel. The runners that it gives share what it loads."""

    name: str
    """How a report names it."""

    def __init__(self, folder: SavedModelFolder, graph: TFlowMetaGraph, optimize: bool) -> None:
        self.folder, self.stored, self.optimize = folder, graph, optimize

    def runners(self, args: Sequence[Argument], is_strict: bool) -> dict[str, Runner]:
        """A runner for each signature: on the feeds if they cover its inputs, else on generated ones."""
        fed = [e.name for e in plan_for_graph(self.stored, args, Notes(), None, is_strict=is_strict).entries]
        return {key: self.runner(args if key in fed else (), key) for key in own_signatures(self.stored)}

    def runner(
        self, args: Sequence[Argument], signature: str, is_strict: bool = False, like: Runner | None = None
    ) -> Runner:
        """A runner for one signature, which may be `ANY_ONE`."""
        plan = plan_for_graph(self.stored, args, notes := Notes(), signature, is_strict=is_strict, like=like)
        runner = self._runner(plan)
        runner.notes.include(notes)
        runner.copy_with = functools.partial(runner_for, self.stored, signature=plan.entries[0].name)
        return runner

    def functions(self) -> dict[str, SavedFunction]:
        """The graphs that it offers beside the signatures, by their names in a report."""
        return {}

    @abc.abstractmethod
    def _runner(self, plan: FeedPlan) -> Runner: ...

    @abc.abstractmethod
    def load(self) -> object: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class _SessionLoader(SessionBuilder, Loader):
    """The main graph in a session, as TensorFlow Serving and the C API run it."""

    name = "in a Session"

    def __init__(self, folder: SavedModelFolder, graph: TFlowMetaGraph, optimize: bool) -> None:
        SessionBuilder.__init__(self, optimize)
        Loader.__init__(self, folder, graph, optimize)

    def _runner(self, plan: FeedPlan) -> Runner:
        runner = SessionRunner(plan, self, self.folder.sandbox)
        runner.spare_variables = variables_among(self.stored.ops).keys()
        return runner

    def load(self) -> v1.Session:
        return self.session

    def _new_graph(self) -> tf.Graph:
        return tf.Graph()

    def _start(self, session: v1.Session) -> None:
        path = self.folder.path_for(self.stored)
        with loading("load the model in a Session"):
            # The wrapper only logs that the loader is deprecated, which is nothing that the user can mend.
            inspect.unwrap(v1.saved_model.load)(session, list(self.stored.tags), path)

    def close(self) -> None:
        was_open = self._session is not None
        super().close()
        if was_open:
            self.folder.free_memory()


class _LeanLoader(_SessionLoader):
    """For Grappler's run of a large frozen model: a copy with its weights in variables.

    Through TensorFlow's own loaders, Grappler would hold a dozen copies of them.
    """

    def _runner(self, plan: FeedPlan) -> Runner:
        start, versions = initialization_of(self.stored, Notes()), self.stored.shell.graph_def.versions
        builder = CopyBuilder(needed_ops(plan, start, Notes()), start, versions, optimize=True, lean=True)
        return SessionRunner(plan, builder, self.folder.sandbox)


@dataclasses.dataclass(frozen=True)
class SavedFunction:
    """One graph of a function that the loaded object offers."""

    loader: _PythonLoader
    path: tuple[str, ...]
    """The attributes, keys and indices that lead to the function."""
    trace: int
    name: str
    """The name of its definition."""
    signature: bytes
    """What tells it from the function's other graphs."""

    def runner(self, args: Sequence[Argument], draws_by_name: bool) -> Runner:
        """A runner on those feeds that fit its arguments. Its random ops are as `with_fixed_draws` gives."""
        return _SavedFunctionRunner(self, feeds_in(args), draws_by_name)


class _PythonLoader(Loader):
    """The object that `tf.saved_model.load` gives."""

    name = "in tf.saved_model.load"

    def _runner(self, plan: FeedPlan) -> Runner:
        return _SignatureRunner(self, plan)

    def load(self) -> tf.__internal__.tracking.Trackable:
        loaded = self.folder.loaded
        if self.stored.tags not in loaded:
            path = self.folder.path_for(self.stored)
            is_plain = self.folder.is_large and not self.optimize  # Grappler would copy the weights.
            options = without_grappler() if is_plain else contextlib.nullcontext()
            with loading("load the model with tf.saved_model.load"), options:
                loaded[self.stored.tags] = tf.saved_model.load(path, tags=list(self.stored.tags))
        return loaded[self.stored.tags]

    def close(self) -> None:
        if self.stored.tags in self.folder.loaded and self.folder.is_large:
            del self.folder.loaded[self.stored.tags]
            self.folder.free_memory()

    def functions(self) -> dict[str, SavedFunction]:
        """Keras 2's functions for rebuilding its layers are left out: the model's own have the same ops."""
        objects, found, seen = self.stored.shell.object_graph_def, {}, set()
        own = self.stored.objects
        for path, node in own.offered(own_signatures(self.stored)):
            for trace, name in enumerate(names := function_names(node)):
                if name not in seen and not (name in own.exports and own.is_keras_internal(name)):
                    seen.add(name)
                    label = ".".join(path) + (f" (trace {trace + 1})" if len(names) > 1 else "")
                    signature = objects.concrete_functions[name].canonicalized_input_signature
                    serialized = signature.SerializeToString(deterministic=True)
                    found[label] = SavedFunction(self, path, trace, name, serialized)
        return found


def _argument_specs(objects: SavedObjectGraph, name: str) -> dict[str, tf.TypeSpec]:
    signature = objects.concrete_functions[name].canonicalized_input_signature
    with loading("read its signature"):
        leaves = tf.nest.flatten(tf.__internal__.saved_model.decode_proto(signature))
    specs = [leaf for leaf in leaves if isinstance(leaf, tf.TypeSpec)]
    kinds = tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec
    if not all(type(spec) in kinds and has_value(spec.dtype) for spec in specs):
        raise TargetError("it takes more than tensors")
    names = [getattr(spec, "name", None) or f"argument_{position}" for position, spec in enumerate(specs)]
    if len(set(names)) < len(names):
        names = [f"argument_{position}" for position in range(len(specs))]
    return dict(zip(names, specs, strict=True))


class _LoadedRunner(EagerRunner):
    def __init__(self, loader: _PythonLoader, inputs: Specs, given: Feeds, ops: list[Op]) -> None:
        super().__init__(inputs, given, ops, loader.optimize, loader.folder.sandbox)
        self._loader = loader

    def _live_variables(self) -> dict[str, tf.Variable]:
        return self._named(self.program)

    def close(self) -> None:
        super().close()
        self._loader.close()


class _SignatureRunner(_LoadedRunner):
    """Calls one signature by its keys. Inputs and outputs have the names that they have in a session."""

    def __init__(self, loader: _PythonLoader, plan: FeedPlan) -> None:
        super().__init__(loader, plan.specs, plan.given, plan.ops_with_functions())
        (entry,) = plan.entries
        self._key, self._prefix, self._input_names = entry.name, entry.prefix, entry.keys
        self.input_keys, self.output_keys = plan.input_keys, plan.output_keys
        self.origins = {name: identity_of(tensor) for name, tensor in entry.inputs.items()}
        has_only_dense_inputs = entry.keys.keys() == loader.stored.signatures[entry.name].inputs.keys()
        self._is_plain = has_only_dense_inputs and {*entry.keys.values()} == entry.inputs.keys()

    @property
    def program(self) -> _tf.ConcreteFunction:
        if not self._is_plain:
            raise SetupError("It is fed a sparse or ragged tensor, or one that is not in its signature.")
        signatures = self._loader.load().signatures
        if self._key not in signatures:
            raise SetupError(f"tf.saved_model.load finds no signature {self._key!r}.")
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
                    outputs[self._prefix + (key if len(parts) == 1 else f"{key}/{index}")] = part
        return outputs


class _SavedFunctionRunner(_LoadedRunner):
    """Calls one graph of a saved function."""

    def __init__(
        self,
        function: SavedFunction,
        feeds: Mapping,
        draws_by_name: bool,
        edit: Callable = lambda f: f,
        optimize: bool = True,
    ) -> None:
        stored = function.loader.stored
        self._specs = _argument_specs(stored.shell.object_graph_def, function.name)
        dense = {name: tf.TensorSpec(spec.shape, spec.dtype) for name, spec in self._specs.items()}
        given = {
            name: feeds[name]
            for name, spec in self._specs.items()
            if name in feeds
            and type(spec) is tf.TensorSpec
            and spec.shape.is_compatible_with(np.shape(feeds[name]))
        }
        super().__init__(function.loader, dense, given, called_ops(stored.functions, [function.name]))
        self._function = function
        self._prepare = functools.cache(lambda loaded: edit(with_fixed_draws(loaded, draws_by_name)))
        self._optimize &= optimize
        self.copy_with = functools.partial(_SavedFunctionRunner, function, feeds, draws_by_name)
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
