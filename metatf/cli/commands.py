"""The commands' arguments and help. Each imports the module that does its work only when it runs."""

import os
from enum import Enum
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from metatf.cli.terminal import CommandError, working

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_MODEL_HELP = "A SavedModel folder, or a binary or text GraphDef or MetaGraphDef."

# Paths stay strings, since a closing slash tells `save` to write a SavedModel.
Model = Annotated[str, Argument(metavar="MODEL", help=_MODEL_HELP)]
Output = Annotated[
    str,
    Option(
        "--output", "-o", metavar="OUT", help="A .pb, .pbtxt, .meta or .metatxt file, or a SavedModel folder."
    ),
]
Picture = Annotated[
    str | None, Option("--output", "-o", metavar="PICTURE", help="A .svg, .png, .pdf or .dot file.")
]
Inputs = Annotated[
    str | None,
    Option(metavar="FILE.npz", help="Arrays to feed, by input name. Inputs that it lacks are generated."),
]
Tags = Annotated[str | None, Option(metavar="TAG,...", help="Which meta graph of a SavedModel to take.")]
Force = Annotated[bool, Option("--force", "-f", help="Replace an existing output.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
MaxNodes = Annotated[int, Option(min=1, metavar="N", help="Fold the picture to at most this many boxes.")]


class View(str, Enum):
    TYPE = "type"
    NODE = "node"
    SCOPE = "scope"


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"metatf {metadata.version('symbolic-metatf')}")
        raise typer.Exit


def _check_free(output: str | None, force: bool) -> None:
    """Refuse before the work starts, not after it."""
    if output == "":
        raise CommandError("The output's path is empty.")
    if output is None or force or not os.path.exists(output):
        return
    if not Path(output).is_dir() or any(Path(output).iterdir()):
        raise CommandError(f"{output} exists. Pass --force to replace it.")


@app.callback()
def metatf(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Inspect, search and rewrite TensorFlow model files."""


@app.command()
def show(
    model: Model,
    node: Annotated[str | None, Option(metavar="NAME", help="Print the tree below this node.")] = None,
    function: Annotated[str | None, Option(metavar="NAME", help="Look in this library function.")] = None,
    depth: Annotated[int, Option(min=1, metavar="N", help="How many levels of a tree to print.")] = 10,
    tags: Tags = None,
    as_json: Json = False,
) -> None:
    """Print signatures and op counts, or the tree below a node."""
    with working(as_json) as session:
        from metatf.cli import looking, sources

        graph = sources.model(session, model, tags)
        if node is None and function is None:
            looking.summary(session, graph)
        else:
            looking.tree(session, graph, node, function, depth)


@app.command()
def find(
    model: Model,
    pattern: Annotated[str, Argument(metavar="PATTERN", help="Such as 'relu(x + const(c))', or Conv2D.")],
    tags: Tags = None,
    as_json: Json = False,
) -> None:
    """List the places where a pattern matches."""
    with working(as_json) as session:
        from metatf.cli import looking, sources

        looking.matches(session, sources.model(session, model, tags), pattern)


@app.command()
def ops(
    query: Annotated[str, Argument(metavar="QUERY", help="An op's name, or a part of it, in any case.")],
    as_json: Json = False,
) -> None:
    """Look up TensorFlow's ops and their signatures."""
    with working(as_json) as session:
        from metatf.cli import registry

        registry.look_up(session, query)


@app.command()
def variables(
    model: Model,
    node: Annotated[str | None, Option(metavar="NAME", help="Only those that this node depends on.")] = None,
    trainable: Annotated[
        bool | None, Option("--trainable/--not-trainable", help="Only those that are, or are not.")
    ] = None,
    tags: Tags = None,
    as_json: Json = False,
) -> None:
    """List a model's variables."""
    with working(as_json) as session:
        from metatf.cli import looking, sources

        looking.variables(session, sources.model(session, model, tags), node, trainable)


@app.command()
def draw(
    model: Model,
    output: Picture = None,
    node: Annotated[str | None, Option(metavar="NAME", help="Draw only what this node depends on.")] = None,
    highlight: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="A pattern, or a node's or scope's name, to colour. Repeatable."),
    ] = None,
    max_nodes: MaxNodes = 40,
    tags: Tags = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Draw a model. Without -o, print the picture as DOT."""
    _check_free(output, force)
    with working(as_json) as session:
        from metatf.cli import looking, sources

        looking.picture(
            session, sources.model(session, model, tags), node, highlight or [], max_nodes, output
        )


@app.command()
def diff(
    before: Annotated[str, Argument(metavar="BEFORE", help=_MODEL_HELP)],
    after: Annotated[str, Argument(metavar="AFTER", help="Another, in any of those formats.")],
    output: Picture = None,
    max_nodes: MaxNodes = 40,
    tags: Tags = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """List the ops that differ between two models, or draw them."""
    _check_free(output, force)
    with working(as_json) as session:
        from metatf.cli import looking, sources

        old, new = (sources.model(session, path, tags) for path in (before, after))
        looking.differences(session, old, new, max_nodes, output)


@app.command()
def profile(
    model: Model,
    label: Annotated[
        list[str] | None,
        Option(metavar="TYPE=NAME", help="Report an op type, or a pattern, under this name. Repeatable."),
    ] = None,
    inputs: Inputs = None,
    signature: Annotated[
        str | None, Option(metavar="KEY", help="Which signature to run, in place of serving_default.")
    ] = None,
    by: Annotated[View, Option(help="What a row stands for.")] = View.TYPE,
    depth: Annotated[int, Option(min=1, metavar="N", help="With --by scope, how many levels down.")] = 1,
    runs: Annotated[int, Option(min=1, metavar="N", help="How many runs to time.")] = 10,
    optimize: Annotated[bool, Option(help="Let TensorFlow fuse and fold ops, as it does by default.")] = True,
    logdir: Annotated[
        str | None, Option(metavar="FOLDER", help="Also add a run for TensorBoard here.")
    ] = None,
    tags: Tags = None,
    as_json: Json = False,
) -> None:
    """Run a model and time its ops."""
    with working(as_json) as session:
        from metatf.cli import sources, timing

        graph = sources.model(session, model, tags)
        result = timing.measure(
            session,
            graph,
            label or [],
            sources.feeds(inputs),
            runs=runs,
            optimize=optimize,
            signature=signature,
        )
        timing.report(session, result, by.value, depth, logdir)


@app.command()
def rewrite(
    model: Model,
    output: Output,
    rule: Annotated[
        list[str] | None,
        Option(metavar="'PATTERN -> NEW'", help="A rule, such as 'log(exp(x)) -> x'. Repeatable."),
    ] = None,
    rules: Annotated[
        list[str] | None,
        Option(
            metavar="LIST,...|FILE.py",
            help="Any of simplify, algebra, stabilize and inference; or a Python file, which is run.",
        ),
    ] = None,
    verify: Annotated[
        bool, Option("--verify", help="Run both models, and write nothing if their outputs differ.")
    ] = False,
    inputs: Inputs = None,
    rtol: Annotated[
        float | None, Option(min=0, metavar="X", help="The relative tolerance of --verify.")
    ] = None,
    atol: Annotated[
        float | None, Option(min=0, metavar="X", help="The absolute tolerance of --verify.")
    ] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="NAME", help="An inner node that must stay. Repeatable.")
    ] = None,
    once: Annotated[bool, Option("--once", help="Make one pass, and leave replacements alone.")] = False,
    tags: Tags = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Apply rules until none fires, and report which did."""
    if not rule and not rules:
        raise typer.BadParameter("give --rule 'PATTERN -> NEW', or --rules")
    if not verify and (inputs, rtol, atol) != (None, None, None):
        raise typer.BadParameter("--inputs, --rtol and --atol need --verify")
    _check_free(output, force)
    with working(as_json) as session:
        from metatf.cli import editing, sources

        graph = sources.model(session, model, tags)
        check = editing.Check(sources.feeds(inputs), rtol, atol) if verify else None
        chosen = sources.rules(graph, rule or [], rules or [])
        editing.rewritten(session, graph, chosen, keep or [], once, check, output)


@app.command()
def normalize(
    model: Model,
    output: Output,
    optimizers: Annotated[
        str | None,
        Option(
            metavar="NAME,...",
            help="Grappler's passes, in place of pruning, constfold, shape, "
            "common_subgraph_elimination, arithmetic and dependency.",
        ),
    ] = None,
    tags: Tags = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write Grappler's version of a model. It may round differently."""
    _check_free(output, force)
    with working(as_json) as session:
        from metatf.cli import editing, sources

        editing.normalized(session, sources.model(session, model, tags), optimizers, output)


@app.command()
def rename(
    model: Model,
    names: Annotated[
        list[str], Argument(metavar="OLD=NEW...", help="Node names, or whole scopes as old/=new/.")
    ],
    output: Output,
    tags: Tags = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Rename nodes or scopes, and every reference to them."""
    _check_free(output, force)
    with working(as_json) as session:
        from metatf.cli import editing, sources

        renames = sources.pairs(names, "OLD=NEW")
        editing.renamed(session, sources.model(session, model, tags), renames, output)
