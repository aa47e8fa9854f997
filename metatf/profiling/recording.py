"""`record`: the terms that eager code computes."""

from __future__ import annotations

import contextlib
import functools
import gc
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from metatf._tf import EagerTensor, eager_function
from metatf.errors import TargetError
from metatf.graph.targets import Target
from metatf.meta import TFlowMetaOpDef
from metatf.meta.convert import Names, callees_of, handle_of, metatize
from metatf.meta.notation import token_for
from metatf.meta.terms import Attrs, Op, Tensor, make_node_def, make_op, make_tensor
from metatf.profiling.callbacks import internal_callback

_TRACED_NAME = re.compile(r"__(?:inference|forward)_(.+)_\d+")
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.\-/]+")


class NotRecordedError(TargetError, KeyError):
    """A recording was asked for a tensor that it has not seen."""

    __str__ = Exception.__str__


def eager_name(op_type: str, op_name: str | None) -> str:
    """What a graph would call an op that is running now: its scope, and its `name=` or its type."""
    traced = _TRACED_NAME.fullmatch(op_type)
    own = tf.compat.as_str(op_name or (traced[1] if traced else op_type))
    scope = "" if own.endswith("/") else tf.get_current_name_scope()  # such a name is a whole scope already
    parts = _NOT_IN_A_NAME.sub("", f"{scope}/{own}").split("/")
    return "/".join(filter(None, parts)).lstrip("_-/") or "op"


class Recording:
    """What `record` gives. `r[tensor]` is the term that computed an eager tensor; a nest gives a nest.

    It keeps every tensor that it has seen alive, as a persistent `tf.GradientTape` does.
    """

    def __init__(self) -> None:
        self.ops: list[Op] = []
        """The term for each op and function that ran, in order, those without outputs included."""
        self._terms: dict[int, tuple[tf.Tensor, Tensor]] = {}
        self._names = Names()
        self._library: dict[str, FunctionDef] = {}

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._terms

    def __getitem__(self, tensors: Target) -> Target:
        return tf.nest.map_structure(self._term, tensors)

    def __repr__(self) -> str:
        return f"<Recording of {len(self.ops)} ops>"

    def _term(self, tensor: tf.Tensor) -> Tensor:
        if tensor in self:
            return self._terms[id(tensor)][1]
        if isinstance(tensor, EagerTensor):
            raise NotRecordedError(
                "No recorded op made or used this tensor. Compute it inside the `with record()` block, "
                "in the same thread."
            )
        raise NotRecordedError(f"A recording holds eager tensors, not a {type(tensor).__name__}.")

    def _add(
        self,
        op_type: str,
        inputs: Sequence[tf.Tensor],
        attrs: Sequence[object],
        outputs: Sequence[tf.Tensor],
        op_name: str | None,
    ) -> None:
        name = self._names.claim(eager_name(op_type, op_name))
        op_def = TFlowMetaOpDef(op_type)
        if op_def.schema.known:
            attr = Attrs(op_def, dict(zip(map(str, attrs[::2]), attrs[1::2], strict=True)))
        else:
            attr = _call_attrs(op_type, inputs, outputs)
        references = tf.nest.flatten([attr.get(key, ()) for key in attr.schema.function_attrs])
        self._keep_functions([reference.name for reference in references])
        library = self._library if references else None
        node_def = make_node_def(attr.op_def.name, name, attr, "", token_for(attr.schema), library)
        op = make_op(attr.op_def, node_def, tuple(map(self._input, inputs)), source=tuple(outputs))
        self.ops.append(op)
        for index, tensor in enumerate(outputs):
            self._terms[id(tensor)] = tensor, make_tensor(op, index)

    def _input(self, tensor: tf.Tensor) -> Tensor:
        if tensor not in self:
            variable = self._variables.get(id(tensor)) if tensor.dtype == tf.resource else None
            self._terms[id(tensor)] = tensor, metatize(tensor) if variable is None else handle_of(variable)
        return self._terms[id(tensor)][1]

    @functools.cached_property
    def _variables(self) -> Mapping[int, tf.Variable]:
        """The variables that exist, by their handles' identities. A handle does not know its variable."""
        objects = gc.get_objects()
        # A private class is a view of another variable, such as what `assign` returns.
        kinds = {k for k in set(map(type, objects)) if issubclass(k, tf.Variable) and k.__name__[0] != "_"}
        found = (item for item in objects if type(item) in kinds)
        return weakref.WeakValueDictionary({id(vars(item).get("_handle")): item for item in found})

    def _create(self, create: Callable[..., tf.Variable], **options: object) -> tf.Variable:
        variable = create(**options)
        handle = vars(variable).get("_handle")
        if isinstance(handle, EagerTensor):
            self._terms[id(handle)] = handle, handle_of(variable)
        return variable

    def _keep_functions(self, names: list[str]) -> None:
        """Copy definitions now: the eager context drops one with its `tf.function`."""
        for name in names:
            function = None if name in self._library else eager_function(name)
            if function is not None:
                self._library[name] = function
                names += callees_of(function)


def _call_attrs(function: str, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]) -> Attrs:
    """The attrs of the op that would call `function` in a graph."""
    is_stateful = eager_function(function).signature.is_stateful
    op_def = TFlowMetaOpDef("StatefulPartitionedCall" if is_stateful else "PartitionedCall")
    dtypes = {"Tin": [tensor.dtype for tensor in inputs], "Tout": [tensor.dtype for tensor in outputs]}
    return Attrs.of(op_def, {"f": function, **dtypes})


@contextlib.contextmanager
def record() -> Iterator[Recording]:
    """A context that turns the eager code in it into terms, which print, match, rewrite and reify.

    `r[tensor]` is the term that computed `tensor`, and `r[tensor].reify()` is `tensor` again. Tensors from
    outside are constants, and a `tf.function` is one call op with its body. Ops are named by their name
    scope, as in a graph.
    """
    if not tf.executing_eagerly():
        raise TargetError(
            "record() is for eager code. In a graph or a tf.function, `mt(tensor)` is the term."
        )
    recording = Recording()
    with tf.variable_creator_scope(recording._create), internal_callback(recording._add):
        yield recording
