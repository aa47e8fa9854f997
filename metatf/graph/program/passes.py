"""The tools of a user's pass, which say what is wrong when they are misused."""

from __future__ import annotations

from metatf.errors import TermError
from metatf.graph.program import body as bodies
from metatf.graph.program.body import Body, map_ops  # noqa: F401


class Editor(bodies.Editor):
    """Rebuilds a body. Call `rebuild` on each of its ops in order, `replace` where you will, and `finish`."""

    def finish(self, body: Body, *, is_partial: bool = False) -> Body:
        """The edited body, or `body` itself if nothing changed. Its outputs keep their names."""
        for op in body.ops:
            if id(op) not in self.ops and any(id(dep) in self.ops for dep in op.deps):
                raise TermError(
                    f"The {op.type} {op.name!r} would keep its old inputs. "
                    "Call `rebuild` on every op of the body, in order."
                )
        return super().finish(body)
