"""What a command shows: progress, warnings, and its result as tables or as JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import rich.table
from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from metatf.errors import MetaTFError

DEBUG = "METATF_DEBUG"
"""The environment variable that lets TensorFlow's messages and tracebacks through."""

_NOT_WRAPPED = 100_000


class CommandError(MetaTFError):
    """A command cannot do what its arguments ask."""


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows under headings. A heading that starts with `>` is that of a column of figures."""

    headings: Sequence[str]
    rows: Sequence[Sequence[Any]]


class Session:
    """One command's run. What it shows is held back until the progress line has gone."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.data: dict[str, Any] | None = None
        self.parts: list[str | Table] = []
        self.activity: Callable[[], str] = lambda: "Starting TensorFlow"

    def doing(self, activity: str | Callable[[], str]) -> None:
        """Name the present step. A function is asked again each time that the progress line is drawn."""
        self.activity = activity if callable(activity) else lambda: activity

    def warn(self, message: Any, *_: Any) -> None:
        if str(message) not in self.warnings:
            self.warnings.append(str(message))

    def show(self, data: dict[str, Any], *parts: str | Table) -> None:
        """Set the result: `data` for `--json`, and otherwise `parts`."""
        self.data = data
        self.parts = [part for part in parts if (part.rows if isinstance(part, Table) else part)]


@contextlib.contextmanager
def working(as_json: bool) -> Iterator[Session]:
    """Start TensorFlow quietly, show progress while the block runs, and then print what it found."""
    session = Session()
    try:
        # What a rules file prints must not get into the JSON.
        with _progress(session), warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
            _start_tensorflow()
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = session.warn  # type: ignore[assignment]
            yield session
    finally:
        if session.data is not None:
            _print(session, as_json)
        for message in session.warnings:
            complain("warning", message)


def complain(kind: str, message: str) -> None:
    """Print an error or a warning, on one line."""
    line = Text.assemble((f"{kind}:", "bold red" if kind == "error" else "bold yellow"), " ")
    line.append(_plain(" ".join(message.split())))
    Console(stderr=True).print(line, soft_wrap=True)


def _start_tensorflow() -> None:
    if "tensorflow" in sys.modules or os.environ.get(DEBUG):
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # Some C++ lines come before that variable is read. The stream is back in time for the words of a crash.
    with _without_stderr(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tf = importlib.import_module("tensorflow")
        with tf.Graph().as_default(), tf.compat.v1.Session() as first:  # older versions greet the first run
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
def _progress(session: Session) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    start, spinner = time.monotonic(), Spinner("dots")

    def line() -> Spinner:
        spinner.update(text=Text(f"{_plain(session.activity())} ({time.monotonic() - start:.0f} s)"))
        return spinner

    # A stream of its own, which stays open while TensorFlow's is shut.
    with (
        open(os.dup(sys.stderr.fileno()), "w", encoding=sys.stderr.encoding, errors="replace") as stream,
        Live(get_renderable=line, console=Console(file=stream), transient=True, redirect_stdout=False),
    ):
        yield


def _print(session: Session, as_json: bool) -> None:
    if as_json:
        text = json.dumps(_for_json({**(session.data or {}), "warnings": session.warnings}), indent=2)
    else:
        text = "\n\n".join(
            _rendered(part) if isinstance(part, Table) else _plain(part) for part in session.parts
        )
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _for_json(value: Any) -> Any:
    """`value` as strict JSON, which has no `nan` or `inf`."""
    if isinstance(value, dict):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _rendered(table: Table) -> str:
    console = Console() if sys.stdout.isatty() else Console(width=_NOT_WRAPPED)
    shown = rich.table.Table(box=None, pad_edge=False)
    for heading in table.headings:
        shown.add_column(
            heading.lstrip(">"), justify="right" if heading[:1] == ">" else "left", overflow="fold"
        )
    for row in table.rows:
        shown.add_row(*(Text(_plain(f"{cell:,}" if type(cell) is int else str(cell), "")) for cell in row))
    with console.capture() as captured:
        console.print(shown)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _plain(text: str, kept: str = "\n\t") -> str:
    """`text` with its control characters spelt out, so that a name in a file cannot steer the terminal."""
    return "".join(c if c.isprintable() or c in kept else ascii(c)[1:-1] for c in text)
