"""What a command shows: progress, warnings, and its result as tables or as JSON."""

from __future__ import annotations

import contextlib
import importlib
import json
import logging
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping

import typer
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from metatf._tables import Table
from metatf._text import Json, strict_json
from metatf.errors import MetaTFError, printable

DEBUG = "METATF_DEBUG"
"""The environment variable that lets TensorFlow's messages and tracebacks through."""

_INTERRUPTED = 130


class CommandError(MetaTFError):
    """A command cannot do what its arguments ask."""


class Terminal:
    """What one command reports. The result is held back until the progress line has gone."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.activity: Callable[[], str] = lambda: "Starting TensorFlow"
        self._warnings: list[str] = []
        self._data: dict[str, Json] = {}
        self._parts: list[str | Table] = []
        self._is_finished = False

    def doing(self, activity: str | Callable[[], str]) -> None:
        """Name the present step. A function is asked again each time that the progress line is drawn."""
        self.activity = activity if callable(activity) else lambda: activity

    def warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.append(message)

    def add(self, data: Mapping[str, Json], *parts: str | Table) -> None:
        """Add to the result: `data` for `--json`, and otherwise those `parts` that are not empty."""
        self._data |= data
        self._parts += [part for part in parts if (part.rows if isinstance(part, Table) else part)]

    def finish(self, data: Mapping[str, Json], *parts: str | Table) -> None:
        """Add the last of the result. A command that fails before this prints none of it."""
        self.add(data, *parts)
        self._is_finished = True

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Start TensorFlow quietly, show progress while the block runs, and then print the result."""
        try:
            # What a rules file prints must not get into the JSON.
            with _progress(self), warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
                _start_tensorflow()
                warnings.simplefilter("always", UserWarning)
                warnings.showwarning = lambda message, *_, **__: self.warn(str(message))
                with _interruptible():
                    yield
        except KeyboardInterrupt:
            complain("error", "Interrupted.")
            raise typer.Exit(_INTERRUPTED) from None
        finally:
            if self._is_finished:
                stdout = typer.get_text_stream("stdout", errors="backslashreplace")
                print(self._result(), file=stdout, flush=True)
            for message in self._warnings:
                complain("warning", message)

    def _result(self) -> str:
        if self.as_json:
            return json.dumps(strict_json({**self._data, "warnings": self._warnings}), indent=2)
        return "\n\n".join(printable(str(part), "\n\t") for part in self._parts)


def complain(kind: str, message: str) -> None:
    """Print an error or a warning, on one line."""
    line = Text.assemble((f"{kind}:", "bold red" if kind == "error" else "bold yellow"), " ")
    line.append(printable(" ".join(message.split())))
    Console(stderr=True).print(line, soft_wrap=True)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Makes `kill` act as Ctrl-C does, so that a file that is half written is cleared away."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _start_tensorflow() -> None:
    if "tensorflow" in sys.modules or os.environ.get(DEBUG):
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # Some C++ messages come before that variable is read. Later ones, such as a crash's, must get through.
    with _without_stderr(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tf = importlib.import_module("tensorflow")
        with tf.Graph().as_default(), tf.compat.v1.Session() as first:  # older versions log on the first run
            first.run(tf.constant(0))
    for name in "tensorflow", "absl":
        logging.getLogger(name).setLevel(logging.CRITICAL)


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    kept = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(kept, 2)
        os.close(kept)


@contextlib.contextmanager
def _progress(terminal: Terminal) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    start, spinner = time.monotonic(), Spinner("dots")

    def line() -> Spinner:
        spinner.update(text=Text(f"{printable(terminal.activity())} ({time.monotonic() - start:.0f} s)"))
        return spinner

    # Write to a duplicate of stderr, which keeps working while TensorFlow starts with stderr silenced.
    with (
        open(os.dup(sys.stderr.fileno()), "w", encoding=sys.stderr.encoding, errors="replace") as stream,
        Live(get_renderable=line, console=Console(file=stream), transient=True, redirect_stdout=False),
    ):
        yield
