"""The commands that write a model."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

import metatf
from metatf._tables import Table
from metatf._text import Json, counted
from metatf.cli import options
from metatf.cli.looking import all_ops, interface
from metatf.cli.sources import Feeds
from metatf.cli.terminal import CommandError, Terminal
from metatf.errors import TargetError
from metatf.graph import TFlowMetaGraph, freeze, normalize_tf_graph, rename, save
from metatf.rewriting import Rule, Trace, explain, rewrite
from metatf.running import seconds_by_round
from metatf.verification import verify

_TIMING_SECONDS = 3.0


@dataclasses.dataclass(frozen=True)
class Check:
    """How to verify a model. A tolerance of `None` is the dtype's own."""

    feeds: Feeds
    rtol: float | None
    atol: float | None


@dataclasses.dataclass
class _Findings:
    """What a command has found so far: as data for `--json`, and as text and tables."""

    data: dict[str, Json] = dataclasses.field(default_factory=dict)
    parts: list[str | Table] = dataclasses.field(default_factory=list)


def rewritten(
    terminal: Terminal,
    graph: TFlowMetaGraph,
    rules: Sequence[Rule],
    check: Check | None,
    output: str,
    *,
    keep: Sequence[str],
    once: bool,
    freezes: bool,
) -> None:
    new, trace = graph, Trace()
    if freezes:
        terminal.doing("Freezing")
        new = _frozen(graph)
    terminal.doing(lambda: f"Rewriting: {counted(len(trace.steps), 'step')}")
    new = rewrite(new, rules, outputs=list(keep), trace=trace, once=once)
    findings = _rules_used(trace)
    if not findings.data["fired"]:
        outcome = "only frozen" if freezes else "as it was"
        terminal.warn(f"No rule fired, so the graph is {outcome}. {_why_none_fired(trace, rules, new)}")
    if check is not None:
        failure = f"The rewritten model did not pass --verify, so {output} was not written."
        _verify(terminal, graph, new, check, findings, failure)
    _write(terminal, graph, new, output, findings)


def optimized(terminal: Terminal, graph: TFlowMetaGraph, budget: float, check: Check, output: str) -> None:
    terminal.doing("Freezing")
    new, trace = graph, Trace()
    try:
        new = _frozen(graph)
    except TargetError as error:
        trace.notes.append(f"Kept the variables. {error}")
    terminal.doing(lambda: f"Searching for up to {budget:g} s: {counted(len(trace.steps), 'step')}")
    found = metatf.optimize(new, inputs=check.feeds or None, budget=budget, trace=trace, progress=False)
    new = cast(TFlowMetaGraph, found)
    findings = _rules_used(trace)
    reasons = {refusal.rule.name: refusal.reason.splitlines()[0] for refusal in trace.refused}
    findings.data["notes"] = [*trace.notes]
    notes = "\n".join(trace.notes)
    findings.parts += [f"Refused {name}: {reason}" for name, reason in reasons.items() if reason not in notes]
    findings.parts += trace.notes
    failure = (
        f"The optimized model could not be verified, so {output} was not written. "
        "Give real inputs with --inputs, or other tolerances with --rtol and --atol."
    )
    _verify(terminal, graph, new, check, findings, failure)
    terminal.doing("Timing")
    # Lean, because Grappler makes a dozen copies of a frozen model's weights.
    times = seconds_by_round([graph, new], check.feeds, budget=_TIMING_SECONDS, lean=True)
    before, after = np.median(times, axis=0).tolist()
    speedup = float(np.median(times[:, 0] / times[:, 1]))  # by round, as `optimize` judges its forms
    findings.data |= {"seconds_before": before, "seconds_after": after, "speedup": speedup}
    findings.parts.append(f"Speed-up: {speedup:.2f}x, from {before * 1e3:,.3f} ms to {after * 1e3:,.3f} ms")
    _write(terminal, graph, new, output, findings)


def frozen(terminal: Terminal, graph: TFlowMetaGraph, signature: str | None, output: str) -> None:
    terminal.doing("Freezing")
    _write(terminal, graph, _frozen(graph, signature), output, _Findings())


def extracted(
    terminal: Terminal,
    graph: TFlowMetaGraph,
    outputs: Mapping[str, str],
    inputs: Mapping[str, str],
    path: str,
) -> None:
    terminal.doing("Extracting")
    part = metatf.extract(graph, outputs, inputs or None)
    data, table = interface(part)
    _write(terminal, graph, part, path, _Findings(data, [table]))


def normalized(terminal: Terminal, graph: TFlowMetaGraph, optimizers: str | None, output: str) -> None:
    terminal.doing("Running Grappler")
    new = normalize_tf_graph(graph, optimizers=None if optimizers is None else options.words(optimizers))
    _write(terminal, graph, new, output, _Findings())


def renamed(terminal: Terminal, graph: TFlowMetaGraph, names: Mapping[str, str], output: str) -> None:
    terminal.doing("Renaming")
    findings = _Findings({"renamed": dict(names)}, [Table(["old", "new"], list(names.items()))])
    _write(terminal, graph, rename(graph, names), output, findings)


def _frozen(graph: TFlowMetaGraph, signature: str | None = None) -> TFlowMetaGraph:
    return cast(TFlowMetaGraph, freeze(graph, signature=signature))


def _why_none_fired(trace: Trace, rules: Sequence[Rule], graph: TFlowMetaGraph) -> str:
    for rule in rules:
        if isinstance(rule, Rule) and trace.declined[rule.name]:
            return explain(rule, graph).splitlines()[0]
    return "`metatf find` tries a pattern out."


def _rules_used(trace: Trace) -> _Findings:
    fired = Counter({name: count for name, count in trace.counts.items() if count})
    refused = Counter(refusal.rule.name for refusal in trace.refused)
    rows = [(name, fired[name], refused[name]) for name, _ in (fired + refused).most_common()]
    data: dict[str, Json] = {
        "fired": dict(fired.most_common()),
        "refused": [{"rule": r.rule.name, "node": r.at.name, "reason": r.reason} for r in trace.refused],
    }
    return _Findings(data, [Table(["rule", ">fired", ">refused"], rows)])


def _verify(
    terminal: Terminal,
    old: TFlowMetaGraph,
    new: TFlowMetaGraph,
    check: Check,
    findings: _Findings,
    failure: str,
) -> None:
    terminal.doing("Verifying")
    report = verify(old, new, *check.feeds, rtol=check.rtol, atol=check.atol)
    findings.data["verification"] = report.as_dict()
    findings.parts.append(str(report))
    if not report.ok:
        terminal.show(findings.data | {"output": None}, *findings.parts)
        raise CommandError(failure)


def _write(
    terminal: Terminal, old: TFlowMetaGraph, new: TFlowMetaGraph, output: str, findings: _Findings
) -> None:
    before, after = len(all_ops(old)), len(all_ops(new))
    terminal.doing(f"Saving {output}")
    save(new, output)
    findings.data |= {"ops_before": before, "ops_after": after, "output": output}
    terminal.show(findings.data, *findings.parts, f"Wrote {output}: {counted(after, 'op')}, from {before:,}")
