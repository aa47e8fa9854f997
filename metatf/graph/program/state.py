"""What a program holds between runs: variables, tables and the files that fill them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np
import tensorflow as tf

from metatf.graph.program.body import Body
from metatf.meta.terms.core import Op
from metatf.ops.library import suggestion

_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
"""The `shared_name` with which a node asks TensorFlow for a resource of its own."""
ANONYMOUS_TABLES = frozenset(
    f"Anonymous{kind}"
    for kind in ("HashTable", "MutableHashTable", "MutableHashTableOfTensors", "MutableDenseHashTable")
)


class Readable(Protocol):
    """An array that is not read until it is needed. The array is read-only, and never changes."""

    def read(self) -> np.ndarray: ...


class File(Protocol):
    @property
    def path(self) -> str: ...


@dataclasses.dataclass(frozen=True)
class Variable:
    dtype: tf.DType
    shape: tf.TensorShape
    trainable: bool | None = None
    """`None` if the target does not record it."""
    value: Readable | None = None
    key: str | None = None
    """Its key in a checkpoint, if it is saved."""
    part: str = ""
    """Which slice of the tensor under that key it is, if it is not the whole."""
    nodes: tuple[str, ...] = ()
    """The names of the nodes that a version 1 graph lists with it, its initializer first."""


@dataclasses.dataclass(frozen=True)
class Restorer:
    """An op that fills something other than a variable, such as a mutable table, from a checkpoint."""

    op: Op
    values: Mapping[int, Readable]
    """The entry of the checkpoint for each of its inputs, by position."""


@dataclasses.dataclass(frozen=True)
class Alias:
    """A saved function that computes just what a signature does."""

    inputs: tuple[str, ...]
    """For each of its arguments, the tensor in the main graph that stands for it."""
    outputs: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class FrozenFunction:
    """A saved function that captures constants where it captured variables."""

    body: Body
    constants: Mapping[int, str]
    """The main graph's node for each such constant, by its position among the captures."""


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """The state of a program, by the names of nodes in its main graph."""

    variables: Mapping[str, Variable] = dataclasses.field(default_factory=dict)
    constants: Mapping[str, Readable] = dataclasses.field(default_factory=dict)
    """The tensors that a traced function captures."""
    restorers: tuple[Restorer, ...] = ()
    initializers: tuple[str, ...] = ()
    """The ops that run once, after the checkpoint is restored."""
    assets: Mapping[str, File] = dataclasses.field(default_factory=dict)
    """The file for each node that is fed a file's path on loading."""
    is_of_a_part: bool = False
    """Whether the program was cut out of a model, and so must carry nothing else of that."""
    frozen_functions: Mapping[str, FrozenFunction] = dataclasses.field(default_factory=dict)
    """What `freeze` has just made of the saved functions, by their names."""

    @property
    def variable_nodes(self) -> list[str]:
        """The variables' own nodes, and those that are listed with them."""
        return [node for name, each in self.variables.items() for node in (name, *each.nodes)]


class Weights(Mapping[str, np.ndarray]):
    """The values of a program's variables, by name, read one at a time."""

    def __init__(self, variables: Mapping[str, Variable]) -> None:
        self._values = {name: each.value for name, each in variables.items() if each.value is not None}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._values:
            raise KeyError(f"The model has no stored variable {name!r}.{suggestion(name, list(self))}")
        return self._values[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Weights({list(self)})"


def makes_a_resource(op: Op) -> bool:
    """Whether `op` stands for something that outlives a run, such as a variable or a table."""
    if op.op_def.schema.gives_reference:
        return not op.flat
    gives_a_handle = op.dtypes is None or op.dtypes == (tf.resource,)
    return op.type in ANONYMOUS_TABLES or (gives_a_handle and "shared_name" in op.node_def.attr)


def resource_of(op: Op) -> tuple[str, str | int]:
    """A key that two nodes share if they stand for one variable or table."""
    attr = op.node_def.attr
    shared = attr.get("shared_name")
    return attr.get("container") or "", (op.name or id(op)) if shared in (None, "", _ANONYMOUS) else shared
