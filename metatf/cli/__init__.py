"""The `metatf` command. Nothing here imports TensorFlow until a command starts its work."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from metatf.cli.commands import app
from metatf.cli.terminal import DEBUG, complain
from metatf.errors import MetaTFError

__all__ = ["main"]

_USAGE = 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status: 0, 1 after an error, or 2 for wrong usage."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        return app(arguments or ["--help"], prog_name="metatf", standalone_mode=False) or 0
    except Exception as error:
        # Typer's usage errors are Click's in some versions and its own in others.
        if hasattr(error, "format_message"):
            command = getattr(getattr(error, "ctx", None), "command_path", "metatf")
            complain("error", f"{error.format_message().rstrip('.')}. See `{command} --help`.")
            return _USAGE
        if os.environ.get(DEBUG):
            raise
        unexpected = f"unexpected {type(error).__name__}: {error}. Set {DEBUG}=1 to see where."
        complain("error", str(error) if isinstance(error, MetaTFError) else unexpected)
        return 1
