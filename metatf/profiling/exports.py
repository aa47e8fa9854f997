"""A profile as other tools read it: TensorBoard's XProf, and viewers of Chrome traces."""

from __future__ import annotations

import itertools
import json
import re
import time
from collections.abc import Sequence
from pathlib import Path

from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

from metatf.errors import SaveError
from metatf.graph.files import atomic
from metatf.profiling.attribution import RUNTIME, Credit
from metatf.profiling.timing import Kernel, host_of

Kernels = Sequence[tuple[Kernel, Credit]]
_XPROF_TYPE = re.compile(r"[A-Z_]\w*", re.ASCII)


def relabel(space: XSpace, kernels: Kernels) -> None:
    """Give each kernel's event the node and type that the profile reports."""
    metadata = host_of(space).event_metadata
    fresh = itertools.count(max(metadata, default=0) + 1)
    keys: dict[Credit, int] = {}
    for kernel, credit in kernels:
        if credit.type == RUNTIME:
            continue
        if credit not in keys:
            key = keys[credit] = next(fresh)
            metadata[key].id, metadata[key].name = key, _event_name(credit)
            metadata[key].display_name = credit.type
        kernel.event.metadata_id = keys[credit]


def _event_name(credit: Credit) -> str:
    """`node:Type`. XProf takes any other type for idle time, but derives a missing one from the name."""
    if _XPROF_TYPE.fullmatch(credit.type):
        return f"{credit.node}:{credit.type}"
    # It drops one numeric suffix, as that of `Relu_1`.
    suffix = "_0" if re.search(r"_\d+$", credit.type) else ""
    return f"{credit.node}/{re.sub('[:/]', '_', credit.type)}{suffix}:"


def save_run(space: XSpace, logdir: Path) -> Path:
    stamp = time.strftime("%Y_%m_%d_%H_%M_%S")
    names = itertools.chain([stamp], (f"{stamp}_{number}" for number in itertools.count(1)))
    run = next(run for name in names if not (run := logdir / "plugins" / "profile" / name).exists())
    host = re.sub(r"[^\w.-]", "_", next(iter(space.hostnames), "localhost"))
    return _write(run / f"{host}.xplane.pb", space.SerializeToString())


def save_chrome_trace(space: XSpace, kernels: Kernels, path: Path) -> Path:
    lines = host_of(space).lines
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": line, "args": {"name": lines[line].name}}
        for line in sorted({kernel.line for kernel, _ in kernels})
    ]
    for kernel, credit in kernels:
        times = {"ts": (kernel.start - kernels[0][0].start) / 1e6, "dur": (kernel.end - kernel.start) / 1e6}
        details = {"node": credit.node, "kernel": kernel.type}
        events.append(
            {"ph": "X", "name": credit.type, "pid": 0, "tid": kernel.line, **times, "args": details}
        )
    return _write(path, json.dumps({"traceEvents": events}).encode())


def _write(path: Path, content: bytes) -> Path:
    try:
        with atomic.replacing(path) as new:
            atomic.write_chunks(new, [content])
    except OSError as error:
        raise SaveError(f"Cannot write {path}: {error.strerror or error}.") from error
    return path
