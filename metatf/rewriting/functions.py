"""What a rule that plans over a whole body may do with the functions that the body calls."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from metatf.graph.program.body import Body
from metatf.graph.program.inlining import opened
from metatf.graph.program.library import Library
from metatf.meta.terms.core import Op, Tensor


@dataclasses.dataclass(frozen=True)
class Functions:
    """A program's functions during a rewrite. Without a `library`, none can be entered."""

    library: Library | None = None
    rewritten: Callable[[Body], Body] = lambda body: body
    entered: tuple[str | None, ...] = ()
    """The functions that are being rewritten. One that calls itself is not entered again."""

    def body(self, name: str, caller: Op) -> Body | None:
        """The ops of a function that `caller` calls, fit to be copied; `None` if it cannot be entered."""
        if self.library is None or name in self.entered or name not in caller.node_def.callees():
            return None
        return self.library.portable(name, caller) if self.library.is_editable(name) else None

    def opened(self, caller: Op, name: str) -> tuple[Sequence[Tensor], Op] | None:
        """What stands for the outputs of `caller`, and for itself, once the ops of `name` take its place."""
        return None if self.library is None or name in self.entered else opened(self.library, caller, name)

    def calling(self, caller: Op, bodies: Mapping[str, Body]) -> Op:
        """`caller`, calling new functions in place of the named ones: these bodies, rewritten."""
        assert self.library is not None, "`body` gave none to edit"
        return self.library.calling(caller, {name: self.rewritten(body) for name, body in bodies.items()})
