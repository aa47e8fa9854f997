"""The commands' arguments and help. Each imports the module that does its work only when it runs."""

import contextlib
from collections.abc import Iterator
from enum import Enum
from importlib import metadata
from typing import Annotated

import typer
from typer import Argument, Option

from metatf.cli import options
from metatf.cli.terminal import Terminal, working

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class View(str, Enum):
    TYPE = "type"
    NODE = "node"
    SCOPE = "scope"


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"metatf {metadata.version('symbolic-metatf')}")
        raise typer.Exit


@contextlib.contextmanager
def _writing(output: str, force: bool, as_json: bool) -> Iterator[Terminal]:
    """`working`, for a command that writes a model. A bad destination is refused before the work starts."""
    options.check_free(output, force)
    with working(as_json) as terminal:
        from metatf.graph.files.saving import check_destination

        check_destination(output)
        yield terminal


@app.callback()
def metatf(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Inspect, search and rewrite TensorFlow model files."""


@app.command()
def show(
    model: options.Model,
    node: Annotated[str | None, Option(metavar="NAME", help="Print the tree below this node.")] = None,
    function: Annotated[str | None, Option(metavar="NAME", help="Look in this library function.")] = None,
    depth: Annotated[int, Option(min=1, metavar="N", help="How many levels of a tree to print.")] = 10,
    shapes: options.InputShapes = None,
    tags: options.Tags = None,
    as_json: options.AsJson = False,
) -> None:
    """Print signatures and op counts, or the tree below a node."""
    with working(as_json) as terminal:
        from metatf.cli import looking, sources

        graph = sources.model(terminal, model, tags, shapes)
        if node is None and function is None:
            looking.overview(terminal, graph)
        else:
            looking.tree(terminal, graph, node, function, depth)


@app.command()
def summary(
    model: options.Model,
    depth: Annotated[
        int | None, Option(min=1, metavar="N", help="A row for each scope this deep, not for each op type.")
    ] = None,
    shapes: options.InputShapes = None,
    tags: options.Tags = None,
    as_json: options.AsJson = False,
) -> None:
    """Count a model's parameters, bytes and FLOPs."""
    with working(as_json) as terminal:
        from metatf.cli import looking, sources

        looking.costs(terminal, sources.model(terminal, model, tags, shapes), depth)


@app.command()
def find(
    model: options.Model,
    pattern: Annotated[str, Argument(metavar="PATTERN", help="Such as 'relu(x + const(c))', or Conv2D.")],
    shapes: options.InputShapes = None,
    tags: options.Tags = None,
    as_json: options.AsJson = False,
) -> None:
    """List the places where a pattern matches."""
    with working(as_json) as terminal:
        from metatf.cli import looking, sources

        looking.matches(terminal, sources.model(terminal, model, tags, shapes), pattern)


@app.command()
def ops(
    query: Annotated[str, Argument(metavar="QUERY", help="An op's name, or a part of it, in any case.")],
    as_json: options.AsJson = False,
) -> None:
    """Look up TensorFlow's ops and their signatures."""
    with working(as_json) as terminal:
        from metatf.cli import registry

        registry.look_up(terminal, query)


@app.command()
def variables(
    model: options.Model,
    node: Annotated[str | None, Option(metavar="NAME", help="Only those that this node depends on.")] = None,
    trainable: Annotated[
        bool | None, Option("--trainable/--not-trainable", help="Only those that are, or are not.")
    ] = None,
    shapes: options.InputShapes = None,
    tags: options.Tags = None,
    as_json: options.AsJson = False,
) -> None:
    """List a model's variables."""
    with working(as_json) as terminal:
        from metatf.cli import looking, sources

        looking.variables(terminal, sources.model(terminal, model, tags, shapes), node, trainable)


@app.command()
def draw(
    model: options.Model,
    output: options.Picture = None,
    node: Annotated[str | None, Option(metavar="NAME", help="Draw only what this node depends on.")] = None,
    highlight: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="A pattern, or a node's or scope's name, to colour. Repeatable."),
    ] = None,
    max_nodes: options.MaxNodes = 40,
    shapes: options.InputShapes = None,
    tags: options.Tags = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Draw a model. Without -o, print the picture as DOT."""
    options.check_free(output, force)
    with working(as_json) as terminal:
        from metatf.cli import looking, sources

        graph = sources.model(terminal, model, tags, shapes)
        looking.picture(terminal, graph, node, highlight or [], max_nodes, output)


@app.command()
def diff(
    before: Annotated[str, Argument(metavar="BEFORE", help=options.MODEL_HELP)],
    after: Annotated[str, Argument(metavar="AFTER", help="Another, in any of those formats.")],
    output: options.Picture = None,
    max_nodes: options.MaxNodes = 40,
    shapes: options.InputShapes = None,
    tags: options.Tags = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """List the ops that differ between two models, or draw them."""
    options.check_free(output, force)
    with working(as_json) as terminal:
        from metatf.cli import looking, sources

        old, new = (sources.model(terminal, path, tags, shapes) for path in (before, after))
        looking.differences(terminal, old, new, max_nodes, output)


@app.command()
def profile(
    model: options.Model,
    label: Annotated[
        list[str] | None,
        Option(metavar="TYPE=NAME", help="Report an op type, or a pattern, under this name. Repeatable."),
    ] = None,
    inputs: options.Inputs = None,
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
    shapes: options.InputShapes = None,
    tags: options.Tags = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a model and time its ops."""
    with working(as_json) as terminal:
        from metatf.cli import sources, timing

        graph = sources.model(terminal, model, tags, shapes)
        result = timing.measure(terminal, graph, label or [], inputs, runs, optimize, signature)
        timing.report(terminal, result, by.value, depth, logdir)


@app.command()
def rewrite(
    model: options.Model,
    output: options.Output,
    rule: Annotated[
        list[str] | None,
        Option(metavar="'PATTERN -> NEW'", help="A rule, such as 'log(exp(x)) -> x'. Repeatable."),
    ] = None,
    rules: Annotated[
        list[str] | None,
        Option(
            metavar="LIST,...|FILE.py",
            help="Any of simplify, algebra, stabilize, inference, strip and portable; "
            "or a Python file, which is run.",
        ),
    ] = None,
    freeze: Annotated[bool, Option("--freeze", help="First turn the variables into constants.")] = False,
    verify: Annotated[
        bool, Option("--verify", help="Run both models, and write nothing if their outputs differ.")
    ] = False,
    inputs: options.Inputs = None,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    keep: Annotated[
        list[str] | None, Option(metavar="NAME", help="An inner node that must stay. Repeatable.")
    ] = None,
    once: Annotated[bool, Option("--once", help="Make one pass, and leave replacements alone.")] = False,
    shapes: options.InputShapes = None,
    tags: options.Tags = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Apply rules until none fires, and report which did."""
    if not rule and not rules:
        raise typer.BadParameter("give --rule 'PATTERN -> NEW', or --rules")
    if not verify and (inputs, rtol, atol) != (None, None, None):
        raise typer.BadParameter("--inputs, --rtol and --atol need --verify")
    with _writing(output, force, as_json) as terminal:
        from metatf.cli import editing, sources

        graph = sources.model(terminal, model, tags, shapes)
        check = editing.Check(sources.feeds(inputs), rtol, atol) if verify else None
        chosen = sources.rules(graph, rule or [], rules or [])
        editing.rewritten(terminal, graph, chosen, check, output, keep=keep or [], once=once, freezes=freeze)


@app.command()
def optimize(
    model: options.Model,
    output: options.Output,
    inputs: options.Inputs = None,
    budget: options.Budget = 30.0,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    shapes: options.InputShapes = None,
    tags: options.Tags = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Freeze a model, search for its fastest form, verify that and time it."""
    with _writing(output, force, as_json) as terminal:
        from metatf.cli import editing, sources

        check = editing.Check(sources.feeds(inputs), rtol, atol)
        editing.optimized(terminal, sources.model(terminal, model, tags, shapes), budget, check, output)


@app.command()
def freeze(
    model: options.Model,
    output: options.Output,
    signature: Annotated[str | None, Option(metavar="KEY", help="Keep only this signature.")] = None,
    shapes: options.InputShapes = None,
    tags: options.Tags = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Turn a model's variables into constants."""
    with _writing(output, force, as_json) as terminal:
        from metatf.cli import editing, sources

        editing.frozen(terminal, sources.model(terminal, model, tags, shapes), signature, output)


@app.command()
def extract(
    model: options.Model,
    path: options.ShortOutput,
    outputs: options.OutputPlaces,
    inputs: options.InputPlaces = None,
    shapes: options.InputShapes = None,
    tags: options.Tags = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Cut out the part of a model between some places."""
    with _writing(path, force, as_json) as terminal:
        from metatf.cli import editing, sources

        ends = [options.pairs(texts or [], "KEY=PLACE") for texts in (outputs, inputs)]
        editing.extracted(terminal, sources.model(terminal, model, tags, shapes), ends[0], ends[1], path)


@app.command()
def normalize(
    model: options.Model,
    output: options.Output,
    optimizers: Annotated[
        str | None,
        Option(
            metavar="NAME,...",
            help="Grappler's passes, in place of pruning, constfold, shape, "
            "common_subgraph_elimination, arithmetic and dependency.",
        ),
    ] = None,
    shapes: options.InputShapes = None,
    tags: options.Tags = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Write Grappler's version of a model. It may round differently."""
    with _writing(output, force, as_json) as terminal:
        from metatf.cli import editing, sources

        editing.normalized(terminal, sources.model(terminal, model, tags, shapes), optimizers, output)


@app.command()
def rename(
    model: options.Model,
    names: Annotated[
        list[str], Argument(metavar="OLD=NEW...", help="Node names, or whole scopes as old/=new/.")
    ],
    output: options.Output,
    shapes: options.InputShapes = None,
    tags: options.Tags = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Rename nodes or scopes, and every reference to them."""
    with _writing(output, force, as_json) as terminal:
        from metatf.cli import editing, sources

        renames = options.pairs(names, "OLD=NEW")
        editing.renamed(terminal, sources.model(terminal, model, tags, shapes), renames, output)
