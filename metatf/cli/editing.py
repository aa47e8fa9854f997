"""The commands that write a model: `rewrite`, `normalize` and `rename`."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from metatf.cli import sources
from metatf.cli.looking import all_ops, counted
from metatf.cli.terminal import CommandError, Session, Table
from metatf.graph import TFlowMetaGraph, find_variables, normalize_tf_graph, rename, save
from metatf.rewriting import Rule, Trace, rewrite
from metatf.verification import verify


@dataclasses.dataclass(frozen=True)
class Check:
    """How `--verify` compares. A tolerance of `None` is the dtype's own."""

    feeds: tuple[Any, ...]
    rtol: float | None
    atol: float | None


def rewritten(
    session: Session,
    graph: TFlowMetaGraph,
    rules: Sequence[Rule],
    keep: Sequence[str],
    once: bool,
    check: Check | None,
    output: str,
) -> None:
    trace = Trace()
    session.doing(lambda: f"Rewriting: {counted(len(trace.steps), 'step')}")
    new = rewrite(graph, rules, outputs=list(keep), trace=trace, once=once)
    fired, refused = +trace.counts, Counter(refusal.rule.name for refusal in trace.refused)
    rows = [(name, fired[name], refused[name]) for name, _ in (fired + refused).most_common()]
    data: dict[str, Any] = {
        "fired": dict(fired.most_common()),
        "refused": [{"rule": r.rule.name, "node": r.at.name, "reason": r.reason} for r in trace.refused],
    }
    parts: list[str | Table] = [Table(["rule", ">fired", ">refused"], rows)]
    if not fired:
        session.warn("No rule fired, so the graph is as it was. `metatf find` tries a pattern out.")
    if check is not None:
        session.doing("Verifying")
        report = verify(graph, new, *check.feeds, rtol=check.rtol, atol=check.atol)
        data["verification"] = report.as_dict()
        parts.append(str(report))
        if not report.ok:
            session.show(data | {"output": None}, *parts)
            raise CommandError(f"The rewritten model did not pass --verify, so {output} was not written.")
    _write(session, graph, new, output, data, parts)


def normalized(session: Session, graph: TFlowMetaGraph, optimizers: str | None, output: str) -> None:
    session.doing("Running Grappler")
    new = normalize_tf_graph(graph, optimizers=None if optimizers is None else sources.words(optimizers))
    _write(session, graph, new, output, {}, [])


def renamed(session: Session, graph: TFlowMetaGraph, names: Mapping[str, str], output: str) -> None:
    session.doing("Renaming")
    new = rename(graph, names)
    _write(
        session, graph, new, output, {"renamed": dict(names)}, [Table(["old", "new"], list(names.items()))]
    )


def _write(
    session: Session,
    old: TFlowMetaGraph,
    new: TFlowMetaGraph,
    output: str,
    data: dict[str, Any],
    parts: list[str | Table],
) -> None:
    session.doing(f"Saving {output}")
    save(new, output)
    if lost := _left_out(new, Path(output)):
        holder = "a SavedModel folder (a path with no ending)" if new.bundle else "a .meta file"
        session.warn(f"{output} leaves out the model's {', '.join(lost)}. To keep them, write {holder}.")
    before, after = len(all_ops(old)), len(all_ops(new))
    data = data | {"ops_before": before, "ops_after": after, "output": output}
    session.show(data, *parts, f"Wrote {output}: {counted(after, 'op')}, from {before:,}")


def _left_out(graph: TFlowMetaGraph, written: Path) -> list[str]:
    """What the graph has that the format it was written in cannot hold."""
    if written.is_dir():
        return []
    files = graph.bundle.files if graph.bundle else {}
    is_bare = written.suffix.lower() in (".pb", ".pbtxt")
    has = {
        "variables' values": any(name.startswith("variables/") for name in files) and find_variables(graph),
        "assets": any(name.startswith("assets") for name in files),
        "other meta graphs": graph.bundle and graph.bundle.others,
        "signatures": is_bare and graph.shell.signature_def,
        "collections": is_bare and graph.shell.collection_def,
    }
    return [part for part, is_there in has.items() if is_there]
