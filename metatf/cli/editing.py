"""The work of the commands that write a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import cast

import numpy as np

import metatf
from metatf._tables import Table
from metatf._text import counted
from metatf.cli import loading
from metatf.cli.app import Job
from metatf.cli.inspecting import all_ops
from metatf.cli.terminal import CommandError
from metatf.errors import TargetError
from metatf.graph import TFlowMetaGraph
from metatf.graph.files import check_destination
from metatf.rewriting import Rule, Trace
from metatf.running import seconds_by_round

_TIMING_SECONDS = 3.0


class Edit:
    """A model on its way from one file to another. Each step replaces `graph`, and adds to the report."""

    def __init__(self, job: Job, model: str, output: str, inputs: str | None = None) -> None:
        check_destination(output)
        self.job, self.output = job, output
        self.feeds = loading.feeds(inputs)
        self.original = self.graph = job.load(model)

    def freeze(self, signature: str | None = None) -> None:
        self.job.doing("Freezing")
        self.graph = cast(TFlowMetaGraph, metatf.freeze(self.graph, signature=signature))

    def rewrite(self, rules: Sequence[Rule], keep: Sequence[str], once: bool) -> None:
        trace, outcome = Trace(), "as it was" if self.graph is self.original else "only frozen"
        self.job.doing(lambda: f"Rewriting: {counted(len(trace.steps), 'step')}")
        self.graph = metatf.rewrite(self.graph, rules, outputs=list(keep), trace=trace, once=once)
        self._report_rules(trace)
        if not trace.counts.total():
            declined = [rule for rule in rules if isinstance(rule, Rule) and trace.declined[rule.name]]
            hint = "`metatf find` tries a pattern out."
            why = metatf.explain(declined[0], self.graph).splitlines()[0] if declined else hint
            self.job.warn(f"No rule fired, so the graph is {outcome}. {why}")

    def optimize(self, budget: float) -> None:
        trace = Trace()
        try:
            self.freeze()
        except TargetError as error:
            trace.notes.append(f"Kept the variables. {error}")
        self.job.doing(lambda: f"Searching for up to {budget:g} s: {counted(len(trace.steps), 'step')}")
        new = metatf.optimize(
            self.graph, inputs=self.feeds or None, budget=budget, trace=trace, progress=False
        )
        self.graph = cast(TFlowMetaGraph, new)
        self._report_rules(trace)
        reasons = {refusal.rule.name: refusal.reason.splitlines()[0] for refusal in trace.refused}
        notes = "\n".join(trace.notes)
        refusals = [f"Refused {name}: {reason}" for name, reason in reasons.items() if reason not in notes]
        self.job.add({"notes": trace.notes}, *refusals, *trace.notes)

    def verify(self, rtol: float | None, atol: float | None, failure: str) -> None:
        """Compare `graph` with the original. If they disagree, show the report and fail with `failure`."""
        self.job.doing("Verifying")
        report = metatf.verify(self.original, self.graph, *self.feeds, rtol=rtol, atol=atol)
        self.job.add({"verification": report.as_dict()}, str(report))
        if not report.ok:
            self.job.finish({"output": None})
            raise CommandError(failure)

    def time(self) -> None:
        self.job.doing("Timing")
        # Lean, because Grappler makes a dozen copies of a frozen model's weights.
        times = seconds_by_round([self.original, self.graph], self.feeds, budget=_TIMING_SECONDS, lean=True)
        before, after = np.median(times, axis=0).tolist()
        speedup = float(np.median(times[:, 0] / times[:, 1]))  # by round, as `optimize` compares its forms
        line = f"Speed-up: {speedup:.2f}x, from {before * 1e3:,.3f} ms to {after * 1e3:,.3f} ms"
        self.job.add({"seconds_before": before, "seconds_after": after, "speedup": speedup}, line)

    def save(self) -> None:
        before, after = len(all_ops(self.original)), len(all_ops(self.graph))
        self.job.doing(f"Saving {self.output}")
        metatf.save(self.graph, self.output)
        line = f"Wrote {self.output}: {counted(after, 'op')}, from {before:,}"
        self.job.finish({"ops_before": before, "ops_after": after, "output": self.output}, line)

    def _report_rules(self, trace: Trace) -> None:
        fired = +trace.counts
        refused = Counter(refusal.rule.name for refusal in trace.refused)
        rows = [(name, fired[name], refused[name]) for name, _ in (fired + refused).most_common()]
        refusals = [{"rule": it.rule.name, "node": it.at.name, "reason": it.reason} for it in trace.refused]
        table = Table(["rule", ">fired", ">refused"], rows)
        self.job.add({"fired": dict(fired.most_common()), "refused": refusals}, table)
