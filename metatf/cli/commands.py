"""The commands. Each imports the modules that need TensorFlow only when it runs."""

import dataclasses
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

import metatf
from metatf._tables import Table
from metatf.cli import options
from metatf.cli.app import Job, app, command

__all__ = ["app"]


@command()
def show(
    job: Job,
    model: options.Model,
    node: Annotated[str | None, Option(metavar="NAME", help="Print the tree below this node.")] = None,
    function: Annotated[str | None, Option(metavar="NAME", help="Look in this library function.")] = None,
    depth: Annotated[int, Option(min=1, metavar="N", help="How many levels of a tree to print.")] = 10,
) -> None:
    """Print signatures and op counts, or the tree below a node."""
    from metatf.cli import inspecting

    if node is None and function is None:
        inspecting.overview(job, job.load(model))
    else:
        inspecting.tree(job, job.load(model), node, function, depth)


@command()
def summary(
    job: Job,
    model: options.Model,
    depth: Annotated[
        int | None, Option(min=1, metavar="N", help="A row for each scope this deep, not for each op type.")
    ] = None,
) -> None:
    """Count a model's parameters, bytes and FLOPs."""
    graph = job.load(model)
    job.doing("Counting")
    found = metatf.summary(graph)
    rows = found.by_type() if depth is None else found.by_scope(depth)
    job.add({key: getattr(found, key) for key in ("parameters", "bytes", "flops", "uncounted", "notes")})
    job.finish({"rows": list(map(dataclasses.asdict, rows))}, str(rows), found.totals())


@command()
def find(
    job: Job,
    model: options.Model,
    pattern: Annotated[str, Argument(metavar="PATTERN", help="Such as 'relu(x + const(c))', or MatMul.")],
) -> None:
    """List the places where a pattern matches."""
    from metatf.cli import inspecting

    inspecting.matches(job, job.load(model), pattern)


@command(loads=False)
def ops(
    job: Job,
    query: Annotated[str, Argument(metavar="QUERY", help="An op's name, or a part of it, in any case.")],
) -> None:
    """Look up TensorFlow's ops and their signatures."""
    from metatf.cli import registry

    registry.look_up(job, query)


@command()
def variables(
    job: Job,
    model: options.Model,
    node: Annotated[str | None, Option(metavar="NAME", help="Only those that this node depends on.")] = None,
    trainable: Annotated[
        bool | None, Option("--trainable/--not-trainable", help="Only those that are, or are not.")
    ] = None,
) -> None:
    """List a model's variables."""
    from metatf.cli import inspecting

    inspecting.variables(job, job.load(model), node, trainable)


@command()
def draw(
    job: Job,
    model: options.Model,
    output: options.Picture = None,
    node: Annotated[str | None, Option(metavar="NAME", help="Draw only what this node depends on.")] = None,
    highlight: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="A pattern, or a node's or scope's name, to colour. Repeatable."),
    ] = None,
    max_nodes: options.MaxNodes = 40,
) -> None:
    """Draw a model. Without -o, print the picture as DOT."""
    from metatf.cli import loading

    graph = job.load(model)
    target = graph if node is None else graph[node]
    marked = {text: loading.highlighted(graph, target, text) for text in highlight or []}
    for text in (text for text, found in marked.items() if not found):
        job.warn(f"Nothing matches {text!r}.")
    job.doing("Drawing")
    picture = metatf.draw(target, list(marked.values()), max_nodes=max_nodes)
    if output is None:
        job.finish({"source": picture.source}, picture.source.rstrip())
    else:
        picture.save(output)
        job.finish({"output": output}, f"Wrote {output}")


@command()
def diff(
    job: Job,
    before: Annotated[str, Argument(metavar="BEFORE", help=options.MODEL_HELP)],
    after: Annotated[str, Argument(metavar="AFTER", help="Another, in any of those formats.")],
    output: options.Picture = None,
    max_nodes: options.MaxNodes = 40,
) -> None:
    """List the ops that differ between two models, or draw them."""
    from metatf.printing.tree import shown_type

    graphs = job.load(before), job.load(after)
    job.doing("Comparing")
    found = metatf.diff(*graphs, max_nodes=max_nodes)
    for kind in "added", "removed", "changed":
        changes = [
            {"name": c.op.name, "type": shown_type(c.op), "function": c.function, "details": c.details}
            for c in getattr(found, kind)
        ]
        job.add({kind: changes})
    if output is not None:
        found.save(output)
    job.finish({"output": output}, str(found), f"Wrote {output}" if output else "")


@command()
def profile(
    job: Job,
    model: options.Model,
    label: Annotated[
        list[str] | None,
        Option(metavar="TYPE=NAME", help="Report an op type, or a pattern, under this name. Repeatable."),
    ] = None,
    inputs: options.Inputs = None,
    signature: Annotated[
        str | None, Option(metavar="KEY", help="Which signature to run, in place of serving_default.")
    ] = None,
    by: Annotated[Literal["type", "node", "scope"], Option(help="What a row stands for.")] = "type",
    depth: Annotated[int, Option(min=1, metavar="N", help="With --by scope, how many levels down.")] = 1,
    runs: Annotated[int, Option(min=1, metavar="N", help="How many runs to time.")] = 10,
    optimize: Annotated[bool, Option(help="Let TensorFlow fuse and fold ops, as it does by default.")] = True,
    logdir: Annotated[
        str | None, Option(metavar="FOLDER", help="Also add a run for TensorBoard here.")
    ] = None,
) -> None:
    """Run a model and time its ops."""
    from metatf.cli import loading

    graph, feeds = job.load(model), loading.feeds(inputs)
    labels = loading.profile_labels(graph, label or [])
    job.doing(f"Timing {runs} runs")
    result = metatf.profile(graph, *feeds, labels=labels, runs=runs, optimize=optimize, signature=signature)
    rows = result.by_scope(depth) if by == "scope" else getattr(result, f"by_{by}")()
    saved = None if logdir is None else str(result.save(logdir))
    job.add({"rows": list(map(dataclasses.asdict, rows))})
    job.add({key: getattr(result, key) for key in ("runs", "time_us", "wall_us", "notes")})
    text = str(result) if by == "type" else "\n".join([str(rows), *result.notes])
    job.finish({"output": saved}, text, f"Wrote {saved}" if saved else "")


def _check_rewrite(**given: Any) -> None:
    if not given["rule"] and not given["rules"]:
        raise BadParameter("give --rule 'PATTERN -> NEW', or --rules")
    if not given["verify"] and any(given[key] is not None for key in ("inputs", "rtol", "atol")):
        raise BadParameter("--inputs, --rtol and --atol need --verify")


@command(check=_check_rewrite)
def rewrite(
    job: Job,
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
) -> None:
    """Apply rules until none fires, and report which did."""
    from metatf.cli import editing, loading

    edit = editing.Edit(job, model, output, inputs)
    chosen = loading.rules(edit.graph, rule or [], rules or [])
    if freeze:
        edit.freeze()
    edit.rewrite(chosen, keep or [], once)
    if verify:
        edit.verify(rtol, atol, f"The rewritten model did not pass --verify, so {output} was not written.")
    edit.save()


@command()
def optimize(
    job: Job,
    model: options.Model,
    output: options.Output,
    inputs: options.Inputs = None,
    budget: options.Budget = 30.0,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
) -> None:
    """Freeze a model, search for its fastest form, verify that and time it."""
    from metatf.cli import editing

    edit = editing.Edit(job, model, output, inputs)
    edit.optimize(budget)
    failure = f"The optimized model could not be verified, so {output} was not written."
    advice = "Give real inputs with --inputs, or other tolerances with --rtol and --atol."
    edit.verify(rtol, atol, f"{failure} {advice}")
    edit.time()
    edit.save()


@command()
def freeze(
    job: Job,
    model: options.Model,
    output: options.Output,
    signature: Annotated[str | None, Option(metavar="KEY", help="Keep only this signature.")] = None,
) -> None:
    """Turn a model's variables into constants."""
    from metatf.cli import editing

    edit = editing.Edit(job, model, output)
    edit.freeze(signature)
    edit.save()


@command()
def extract(
    job: Job,
    model: options.Model,
    output: options.ShortOutput,
    outputs: options.OutputPlaces,
    inputs: options.InputPlaces = None,
) -> None:
    """Cut out the part of a model between some places."""
    from metatf.cli import editing, inspecting

    edit = editing.Edit(job, model, output)
    job.doing("Extracting")
    ends, starts = (options.pairs(texts or [], "KEY=PLACE") for texts in (outputs, inputs))
    edit.graph = metatf.extract(edit.graph, ends, starts or None)
    job.add(*inspecting.interface(edit.graph))
    edit.save()


@command()
def normalize(
    job: Job,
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
) -> None:
    """Write Grappler's version of a model. It may round differently."""
    from metatf.cli import editing

    edit = editing.Edit(job, model, output)
    job.doing("Running Grappler")
    passes = None if optimizers is None else options.words(optimizers)
    edit.graph = metatf.normalize_tf_graph(edit.graph, optimizers=passes)
    edit.save()


@command()
def rename(
    job: Job,
    model: options.Model,
    names: Annotated[
        list[str], Argument(metavar="OLD=NEW...", help="Node names, or whole scopes as old/=new/.")
    ],
    output: options.Output,
) -> None:
    """Rename nodes or scopes, and every reference to them."""
    from metatf.cli import editing

    renames = options.pairs(names, "OLD=NEW")
    edit = editing.Edit(job, model, output)
    job.doing("Renaming")
    edit.graph = metatf.rename(edit.graph, renames)
    job.add({"renamed": renames}, Table(["old", "new"], list(renames.items())))
    edit.save()
