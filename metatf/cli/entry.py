"""Runs a command, and turns any error into one line and an exit status."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

import typer

from metatf.cli.commands import app
from metatf.cli.terminal import DEBUG, complain
from metatf.errors import MetaTFError

_ERROR, _WRONG_USAGE = 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. Its exit status is 0, 1 after an error, 2 for wrong usage or 130 if interrupted."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        return app(arguments or ["--help"], prog_name="metatf", standalone_mode=False) or 0
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "metatf"
        complain("error", f"{error.format_message().rstrip('.')}. See `{command} --help`.")
        return _WRONG_USAGE
    except Exception as error:
        if os.environ.get(DEBUG):
            raise
        unexpected = f"unexpected {type(error).__name__}: {error}. Set {DEBUG}=1 to see where."
        complain("error", str(error) if isinstance(error, MetaTFError) else unexpected)
        return _ERROR
