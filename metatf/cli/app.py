"""The Typer application, and the decorator that gives a command the options that commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any

import typer

import metatf
from metatf.cli import options
from metatf.cli.terminal import Terminal

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"metatf {metadata.version('symbolic-metatf')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Inspect, search and rewrite TensorFlow model files."""


@dataclasses.dataclass
class Job(Terminal):
    """One run of a command. Its fields are the shared options."""

    shapes: options.InputShapes = None
    tags: options.Tags = None
    force: options.Force = False
    as_json: options.AsJson = False

    def __post_init__(self) -> None:
        super().__init__(self.as_json)

    def load(self, path: str) -> "metatf.TFlowMetaGraph":
        """The model at `path`, as `--tags` and `--input-shape` ask for it."""
        self.doing(f"Loading {path}")
        graph = metatf.load(path, None if self.tags is None else options.words(self.tags))
        return metatf.set_shapes(graph, options.shapes(self.shapes)) if self.shapes else graph


def command(*, loads: bool = True, check: Callable[..., None] | None = None) -> Callable[..., None]:
    """Register a function of a `Job` and of its own arguments, to be called once TensorFlow has started.

    Every command gets `--json`. One that `loads` a model gets `--input-shape` and `--tags`, and one with an
    `output` gets `--force`. `check` sees the command's arguments first, so that wrong usage fails quickly.
    """

    def register(function: Callable[..., None]) -> None:
        _job, *own = inspect.signature(function).parameters.values()
        writes = any(parameter.name == "output" for parameter in own)
        is_offered = {"shapes": loads, "tags": loads, "force": writes, "as_json": True}
        shared = [option for option in inspect.signature(Job).parameters.values() if is_offered[option.name]]

        @functools.wraps(function)
        def run(**arguments: Any) -> None:
            job = Job(**{option.name: arguments.pop(option.name) for option in shared})
            if check is not None:
                check(**arguments)
            options.check_free(arguments.get("output"), job.force)
            with job.running():
                function(job, **arguments)

        run.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        app.command()(run)

    return register
