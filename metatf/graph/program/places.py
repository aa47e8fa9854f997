"""Finds what a user means by a place: a tensor or op, in the main graph or inside a function."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, Protocol, TypeAlias, TypeVar, runtime_checkable

import tensorflow as tf

from metatf import _text
from metatf.errors import TargetError
from metatf.graph.program.body import Body
from metatf.graph.program.program import Program, default_first
from metatf.meta.convert import describe, metatize
from metatf.meta.convert.reading import parse_input
from metatf.meta.terms.core import Op, Tensor, Value, op_of
from metatf.ops.library import suggestion

Side: TypeAlias = Literal["inputs", "outputs"]


class _Missing(TargetError):
    """The program has no such place."""


@runtime_checkable
class MatchLike(Protocol):
    """A `Match`, which is defined in a higher layer."""

    @property
    def root(self) -> Value: ...
    @property
    def function(self) -> str | None: ...


@runtime_checkable
class TensorReference(Protocol):
    """What `tensor.ref()` gives, for a tensor that is not hashable."""

    def deref(self) -> tf.Tensor: ...


Place: TypeAlias = str | Value | MatchLike | TensorReference | tf.Tensor | tf.Operation
"""A tensor, a term, a `Match`, a signature's key, or a name: `node`, `node:1` or `node@function`."""
SomePlace = TypeVar("SomePlace", bound=Place)
"""For the keys of a mapping, so that a dict of names alone will do."""


@dataclasses.dataclass(frozen=True, eq=False)
class Location:
    """A place that has been found: its body, and its tensor or op."""

    body: Body
    value: Value
    signature: str | None = None
    """The signature whose key named it."""

    @property
    def op(self) -> Op:
        return op_of(self.value)

    @property
    def tensor(self) -> Tensor:
        if isinstance(self.value, Tensor):
            return self.value
        if len(self.value.outputs) != 1:
            raise TargetError(
                f"{self.op.type} {self.op.name!r} has {len(self.op.outputs)} outputs. "
                f"Name one, as '{self.op.name}:0'."
            )
        return self.value.outputs[0]

    def __str__(self) -> str:
        return f"{self.value.name}@{self.body.function}" if self.body.function else str(self.value.name)


def locate(program: Program, place: Place) -> Location:
    """Where `place` is. A key that several signatures have is the default signature's."""
    return locate_all(program, place)[0]


def locate_all(
    program: Program, place: Place, must_exist: bool = True, side: Side | None = None
) -> list[Location]:
    """Where `place` is: one location, or for a key, one in each signature that has it.

    A name is looked for in the main graph, among the keys, in the functions that the signatures run, and
    last in the other functions. `side` says which is meant by a key of both an input and an output.
    """
    if not must_exist:
        with contextlib.suppress(_Missing):
            return locate_all(program, place)
        return []
    if isinstance(place, str):
        name, _, inside = place.partition("@")
        if not inside and parse_input(name)[0] not in program.main.by_name:
            return _by_key(program, name, side) or [_by_name(program, name)]
        return [_by_name(program, name, inside or None)]
    function = place.function if isinstance(place, MatchLike) else None
    value = _term_for(place)
    for body in _main_first(program):
        if any(op is op_of(value) for op in body.ops):
            return [Location(body, value)]
    if value.name is None:
        raise TargetError(f"The term {value} is not part of the target, and has no name to look for.")
    # The term is from another reading of the target, or from before an edit, so look it up by name.
    known = function is not None and any(body.function == function for body in program.bodies())
    return [_by_name(program, value.name, function if known else None, op_of(value).type)]


def _term_for(place: Place) -> Value:
    if isinstance(place, MatchLike):
        return place.root
    term = metatize(place.deref() if isinstance(place, TensorReference) else place)
    if not isinstance(term, Tensor | Op):
        raise TargetError(f"A place is a name, a tensor, a term or a match, not a {type(place).__name__}.")
    return term


def _main_first(program: Program) -> Iterable[Body]:
    """The program's bodies. No function is read if the caller stops at the main graph."""
    yield program.main
    yield from program.bodies()[1:]


def bodies_with(program: Program, has_it: Callable[[Body], bool]) -> list[Body]:
    """The bodies that pass a test: the main graph alone, else the served functions, else any functions."""
    if has_it(program.main):
        return [program.main]
    return list(filter(has_it, program.served_functions())) or list(filter(has_it, program.bodies()))


def _by_key(program: Program, key: str, side: Side | None) -> list[Location]:
    found = []
    for signature_key in default_first(program.signatures):
        signature = program.signatures[signature_key]
        sides = {"inputs": signature.inputs, "outputs": signature.outputs}
        found_in = {each: tensors[key] for each, tensors in sides.items() if key in tensors}
        names = [found_in[side]] if side in found_in else sorted(set(found_in.values()))
        here = [Location(program.main, program.main.tensor(name), signature_key) for name in names]
        if len(here) > 1:
            raise ambiguous(key, here)
        found += here
    return found


def _by_name(
    program: Program, name: str, function: str | None = None, op_type: str | None = None
) -> Location:
    node = parse_input(name)[0]

    def has_it(body: Body) -> bool:
        return node in body.by_name and op_type in (None, body.by_name[node].type)

    if function is None:
        found = bodies_with(program, has_it)
    else:
        found = list(filter(has_it, [_function(program, function)]))
    if not found and op_type is not None:
        return _by_name(program, name, function)
    if not found:
        where = f"The function {function!r}" if function else "The graph"
        raise _Missing(f"{where} has no node named {node!r}.{_hint(program, node)}")
    locations = [Location(body, body.lookup(name)) for body in found]
    if len(locations) > 1:
        raise ambiguous(name, locations)
    return locations[0]


def _hint(program: Program, node: str) -> str:
    """A sentence with the names nearest to a missing one, or else with the program's keys or inputs."""
    keys = [key for each in program.signatures.values() for key in (*each.inputs, *each.outputs)]
    names = list(dict.fromkeys([*keys, *(name for body in program.bodies() for name in body.by_name)]))
    in_a_scope = [name for name in names if f"/{node.lower()}/" in f"/{name.lower()}/"]
    if in_a_scope:
        return f" Did you mean {listed(in_a_scope)}?"
    inputs = keys or [op.name for op in program.main.inputs]
    known = f" Its {'keys' if keys else 'inputs'} are {listed(inputs)}." if inputs else ""
    return suggestion(node, names[:20_000]) or known


def _function(program: Program, name: str) -> Body:
    functions = {body.function: body for body in program.bodies() if body.function}
    copies = [body for each, body in functions.items() if each.rpartition("_")[0] == name]
    if name not in functions and len(copies) == 1:  # an edit has renamed it by its content
        return copies[0]
    if name not in functions:
        raise _Missing(f"The graph has no function named {name!r}.{suggestion(name, list(functions))}")
    return functions[name]


def ambiguous(name: str, candidates: Sequence[Location | str]) -> TargetError:
    return TargetError(f"The place {name!r} is ambiguous. Name one of {listed(candidates)}.")


def listed(places: Sequence[Location | str]) -> str:
    """The first few places, for a message."""
    return _text.listed((repr(str(place)) for place in places), limit=8)


def described_in(op: Op, body: Body) -> str:
    """An op and its function, for a message."""
    return f"{describe(op)} in the function {body.function!r}" if body.function else describe(op)
