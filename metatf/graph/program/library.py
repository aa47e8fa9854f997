"""The functions that a program's ops call, read as bodies and defined from bodies."""

from __future__ import annotations

import abc
import copy
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import tensorflow as tf

from metatf.errors import TargetError, warn
from metatf.graph.program.body import Body, callers_in, is_stateful, map_ops
from metatf.graph.program.calls import functions_of, relinked, with_types
from metatf.graph.program.workarounds.final_pass import with_workarounds
from metatf.meta.facts import Dims
from metatf.meta.terms.core import Op, Tensor

Entry = TypeVar("Entry")


class FunctionLibrary(abc.ABC, Generic[Entry]):
    """The functions of one program. A stored graph has `FunctionDef`s, and a live one has traced graphs.

    A function is asked for by its name and an op that calls it, since a live one is found through that op.
    """

    keeps_names = False
    """Whether an edited function takes the place of the old one under the same name."""

    def __init__(self) -> None:
        self.defined: dict[str, Entry] = {}
        """The functions that edits have made, by name."""
        self._bodies: dict[str, Body | None] = {}

    @abc.abstractmethod
    def _read(self, name: str, caller: Op | None) -> Body | None: ...

    @abc.abstractmethod
    def _write(self, name: str, caller: Op | None, body: Body, is_copy: bool) -> tuple[str, Entry]: ...

    def uncalled(self) -> Iterable[str]:
        """The functions that belong to the program even if no op of its main graph calls them."""
        return ()

    def is_editable(self, name: str) -> bool:
        return True

    def stored_gradients(self) -> Mapping[str, str]:
        """The function that a file stores as the gradient of each custom gradient or function, by name."""
        return {}

    def body(self, name: str, caller: Op | None = None) -> Body | None:
        """A function's ops; `None` for one that cannot be entered, such as a template."""
        _check_the_stack(name)
        if name not in self._bodies:
            self._bodies[name] = self._read(name, caller)
        return self._bodies[name]

    def portable(self, name: str, caller: Op) -> Body | None:
        """`body`, with custom gradients that still work in a copy of the ops."""
        return self.body(name, caller)

    def bodies_of(self, op: Op) -> dict[str, Body] | None:
        """The `portable` functions of a call, conditional or loop; `None` unless all can be entered."""
        bodies = {name: body for name in functions_of(op) if (body := self.portable(name, op)) is not None}
        return bodies if len(bodies) == len(set(functions_of(op))) else None

    def over_portable_ops(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Terms that a user built on the target, rebuilt on its bodies with portable gradients."""
        return list(tensors)

    def calling(self, op: Op, bodies: Mapping[str, Body]) -> Op:
        """`op`, calling new functions with these bodies in place of its own. Other callers see no change."""
        renames = {name: self._define(name, op, body, is_copy=True) for name, body in bodies.items()}
        return self.relinked(op, renames)

    def retyped_call(
        self, op: Op, bodies: Mapping[str, Body], results: Sequence[tuple[tf.DType, Dims]]
    ) -> Op:
        """`calling`, for bodies that take or give other types. The op is stateless if they all are."""
        return with_types(self.calling(op, bodies), results, not any(map(is_stateful, bodies.values())))

    def relinked(self, op: Op, renames: Mapping[str, str]) -> Op:
        if not renames:
            return op
        return relinked(op, renames, ChainMap(self.defined, op.node_def.library))  # type: ignore[arg-type]

    def with_workarounds(self, name: str, body: Body, caller: Op | None = None) -> Body:
        """`body`, an edit of the function `name`, ready to be written."""
        old = self.body(name, caller) or Body()
        return with_workarounds(body, old, self.reached_from(old.callers))

    def _define(self, name: str, caller: Op | None, body: Body, is_copy: bool) -> str:
        new_name, entry = self._write(name, caller, self.with_workarounds(name, body, caller), is_copy)
        self.defined[new_name] = entry
        self._bodies.pop(new_name, None)
        return new_name

    def reached_from(self, ops: Iterable[Op], names: Iterable[str] = ()) -> Iterator[Body]:
        """The body of each function that `ops` call, however indirectly, and then of `names`, once."""
        seen: set[str] = set()
        for pending in _calls_in(ops), [(name, None) for name in names]:
            for name, caller in pending:
                body = None if name in seen else self.body(name, caller)
                seen.add(name)
                if body is not None:
                    pending += _calls_in(body.callers)
                    yield body

    def edited(
        self, main: Body, edit: Callable[[Body, FunctionLibrary[Entry]], Body], further: Iterable[str]
    ) -> tuple[Body, FunctionLibrary[Entry]]:
        """`main` and a new library, with `edit` applied to each function before those that call it."""
        library = copy.copy(self)
        library.defined, library._bodies = dict(self.defined), dict(self._bodies)
        entered: dict[str, None] = {}
        recursive: set[str] = set()
        new_names: dict[str, str | None] = {}

        def with_edited_callees(op: Op) -> Op:
            if op.node_def.library is None:
                return op
            found = {name: new_names.get(name) for name in op.node_def.callees()}
            return library.relinked(op, {old: new for old, new in found.items() if new is not None})

        def edited_body(body: Body) -> Body:
            return edit(map_ops(body, with_edited_callees) if body.callers else body, library)

        def edit_functions(calls: list[tuple[str, Op | None]]) -> None:
            # A stack, since calls may nest deeper than Python recurses. An entry with a body is ready.
            pending: list[tuple[str, Op | None, Body | None]] = [(*call, None) for call in reversed(calls)]
            while pending:
                name, caller, old = pending.pop()
                if old is not None:
                    new = edited_body(old)
                    if name in recursive and new is not old:
                        warn(f"The function {name!r} calls itself, so it is unchanged. Edit its GraphDef.")
                        new = old
                    new_names[name] = None if new is old else library._define(name, caller, new, False)
                elif name not in entered:
                    entered[name] = None
                    old = library.body(name, caller) if library.is_editable(name) else None
                    if old is None:
                        new_names[name] = None
                    else:
                        pending.append((name, caller, old))
                        pending += [(*call, None) for call in reversed(_calls_in(old.callers))]
                elif name not in new_names and not library.keeps_names:
                    # A renamed function's calls of itself would reach the old body, so the cycle stays.
                    since = list(entered)
                    recursive.update(each for each in since[since.index(name) :] if each not in new_names)

        edit_functions(_calls_in(main.callers))
        main = edited_body(main)
        edit_functions([(name, None) for name in further])
        return main, library


def _check_the_stack(name: str) -> None:
    """Raise a clear error before a pass that recurses into functions overflows Python's stack."""
    try:
        sys._getframe(sys.getrecursionlimit() * 4 // 5)
    except ValueError:  # the stack is not that deep
        return
    raise TargetError(
        f"Calls nest too deep for Python's stack, at the function {name!r}. "
        "Allow more with sys.setrecursionlimit, or flatten the saved graph with `inline` first."
    )


def _calls_in(ops: Iterable[Op]) -> list[tuple[str, Op | None]]:
    return [(name, op) for op in callers_in(ops) for name in op.node_def.callees()]
