"""The tools of a user's pass, which say what is wrong when they are misused."""

from __future__ import annotations

from collections.abc import Callable

from metatf.errors import TermError
from metatf.graph.program import body as bodies
from metatf.graph.program.body import Body
from metatf.meta.terms.core import Op, Tensor


class Editor(bodies.Editor):
    """Rebuilds a body. Call `rebuild` on each of its ops in order, `replace` where you will, and `finish`."""

    def finish(self, body: Body) -> Body:
        """The edited body, or `body` itself if nothing changed. Its outputs keep their names."""
        for op in body.ops:
            if id(op) not in self.ops and any(id(dep) in self.ops for dep in op.deps):
                raise TermError(
                    f"The {op.type} {op.name!r} would keep its old inputs. "
                    "Call `rebuild` on every op of the body, in order."
                )
        return super().finish(body)


def map_ops(body: Body, change: Callable[[Op], Op | Tensor]) -> Body:
    """The body with each op, rebuilt over its new inputs, passed through `change`.

    `change` returns an op to put in its place, which may be itself, or a tensor for its only output.
    """
    editor = Editor()
    for op in body.ops:
        new = change(editor.rebuild(op))
        if isinstance(new, Tensor) and op.has_one_output:
            editor.replace(op, 0, new)
        elif not isinstance(new, Op):
            raise TermError(f"For the {op.type} {op.name!r}, `change` must return an op, but gave {new!r}.")
        elif new is not op:
            editor.ops[id(op)] = new
    return editor.finish(body)
