"""The `profile` command."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from metatf._text import Json
from metatf.cli import options, sources
from metatf.cli.pattern_text import parse_pattern
from metatf.cli.terminal import Terminal
from metatf.graph import TFlowMetaGraph
from metatf.profiling import Profile, profile


def measure(
    terminal: Terminal,
    graph: TFlowMetaGraph,
    labels: Sequence[str],
    inputs: str | None,
    runs: int,
    optimize: bool,
    signature: str | None,
) -> Profile:
    types = sources.op_types(graph)
    chosen = {
        key if key.isidentifier() or key in types else parse_pattern(key, types): label
        for key, label in options.pairs(labels, "TYPE=NAME").items()
    }
    terminal.doing(f"Timing {runs} runs")
    return profile(
        graph, *sources.feeds(inputs), labels=chosen, runs=runs, optimize=optimize, signature=signature
    )


def report(terminal: Terminal, result: Profile, view: str, depth: int, logdir: str | None) -> None:
    rows = result.by_scope(depth) if view == "scope" else getattr(result, f"by_{view}")()
    saved = None if logdir is None else str(result.save(logdir))
    data: dict[str, Json] = {
        "rows": [dataclasses.asdict(row) for row in rows],
        "runs": result.runs,
        "time_us": result.time_us,
        "wall_us": result.wall_us,
        "notes": result.notes,
        "output": saved,
    }
    text = str(result) if view == "type" else "\n".join([str(rows), *result.notes])
    terminal.show(data, text, f"Wrote {saved}" if saved else "")
