"""The library's exceptions and its warning, and how any text is made safe to show."""

import sys
import warnings
from collections.abc import Iterable

__all__ = [
    "LoadError", "MetaReificationError", "MetaTFError", "RewriteError", "RewriteWarning", "RunError",
    "SaveError", "TargetError", "TermError",
]  # fmt: skip

_LIBRARIES = ("metatf.", "tensorflow.", "contextlib")


def printable(text: str, kept: str = "") -> str:
    """`text` with its control characters, but for `kept`, spelt out.

    All that is shown of a model goes through here, so that a name in it cannot steer a terminal.
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in kept else ascii(c)[1:-1] for c in text)


def printable_lines(lines: Iterable[str]) -> str:
    """`lines` as one text. A name cannot add a line of its own to them."""
    return "\n".join(map(printable, lines))


class MetaTFError(Exception):
    """The base of every error that metatf raises of its own."""

    ag_pass_through = True  # AutoGraph would raise a `StagingError` in its place

    def __init__(self, *args: object) -> None:
        super().__init__(*(printable(arg, "\n\t") if isinstance(arg, str) else arg for arg in args))


class TermError(MetaTFError, TypeError, ValueError):
    """A term, pattern or rule is written wrongly: bad arity, an unknown attr, an unbound variable."""


class TargetError(MetaTFError, TypeError, ValueError):
    """A function cannot work on what it was given: no graph, or no node of that name."""


class RunError(TargetError):
    """TensorFlow failed while running a target on some inputs."""


class EffectError(TargetError):
    """A target is not run, because it has an effect that can be neither cut out nor undone."""


class SetupError(RunError):
    """A target cannot be made ready to run, whatever the inputs."""


class RunLimitError(RunError):
    """A run on generated inputs was stopped, because it took too many steps or too much memory."""


class MetaReificationError(MetaTFError):
    """TensorFlow rejects a term."""


class RewriteError(MetaTFError):
    """A rule raised, or the rules never settle."""


class LoadError(MetaTFError):
    """A file or `GraphDef` does not hold a well-formed graph."""


class SaveError(MetaTFError):
    """A graph cannot be written to the given path. What was there is unchanged."""


class RewriteWarning(UserWarning):
    """A rewrite did less than it seems to: a replacement was refused, or a gradient did not follow."""


def warn(message: str) -> None:
    """Issue a `RewriteWarning` at the user's own line, however deep in metatf or TensorFlow it arises."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message, "\n\t"), RewriteWarning, stacklevel=level)
