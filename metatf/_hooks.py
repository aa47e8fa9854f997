"""The calls that run from a lower layer to a higher one, as `term.reify()` does. No import does.

The higher layers fill them in: `meta/registration.py` all but those that need whole programs,
which are the package's own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:  # this module is imported before TensorFlow is
    import numpy as np
    import tensorflow as tf
    from tensorflow.core.framework.function_pb2 import FunctionDef
    from tensorflow.core.framework.node_def_pb2 import NodeDef

Op = TypeVar("Op")
Tensor = TypeVar("Tensor")


class Hooks(Generic[Op, Tensor]):
    """Each field is the function that does the work of a term's method."""

    # Traversing and printing.
    equal: Callable[[Op | Tensor, Op | Tensor], bool]
    hash_of: Callable[[Op], int]
    term_repr: Callable[[Op | Tensor], str]
    reduce_op: Callable[[Op], tuple[object, ...]]

    # Converting.
    read_operation: Callable[[tf.Operation], Op]
    read_program: Callable[[tf.Graph | tf.compat.v1.GraphDef], object]
    reify_all: Callable[[Sequence[Op | Tensor]], list[tf.Operation | tf.Tensor]]
    evaluate: Callable[[Tensor], np.ndarray]
    validate: Callable[[Op], None]
    check_node: Callable[[Any, NodeDef], None]
    definitions: Callable[[Mapping[str, FunctionDef], Iterable[str]], dict[str, FunctionDef]]

    # Facts and notation.
    dims_of: Callable[[Tensor], tuple[int | None, ...] | None]
    build_op: Callable[..., Op]
    operator_of: Callable[[Tensor], Callable[..., Tensor]]
    apply_python_operator: Callable[..., Tensor]
    gradients: Callable[..., list[Tensor | None]]


hooks: Hooks[Any, Any] = Hooks()
