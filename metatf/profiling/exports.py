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
from metatf.profiling.attribution import RUNTIME, Attribution
from metatf.profiling.kernels import Kernel, host_of

Kernels = Sequence[tuple[Kernel, Attribution]]
_XPROF_TYPE = re.compile(r"[A-Z_]\w*", re.ASCII)


def relabel(space: XSpace, kernels: Kernels) -> None:
    """Give each kernel's event the node and type that the profile reports."""
    metadata = host_of(space).event_metadata
    fresh = itertools.count(max(metadata, default=0) + 1)
    keys: dict[Attribution, int] = {}
    for kernel, attribution in kernels:
        if attribution.type == RUNTIME:
            continue
        if attribution not in keys:
            key = keys[attribution] = next(fresh)
            metadata[key].id, metadata[key].name = key, _event_name(attribution)
            metadata[key].display_name = attribution.type
        kernel.event.metadata_id = keys[attribution]


def _event_name(attribution: Attribution) -> str:
    """The name `node:Type`, or `node/label:` if the label is not spelt like a type.

    XProf counts an ill-formed type as idle time, but takes a missing type from the end of the node's name.
    """
    if _XPROF_TYPE.fullmatch(attribution.type):
        return f"{attribution.node}:{attribution.type}"
    # XProf drops one numeric suffix from that name, so give it one to drop.
    suffix = "_0" if re.search(r"_\d+$", attribution.type) else ""
    return f"{attribution.node}/{re.sub('[:/]', '_', attribution.type)}{suffix}:"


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
    for kernel, attribution in kernels:
        times = {"ts": (kernel.start - kernels[0][0].start) / 1e6, "dur": (kernel.end - kernel.start) / 1e6}
        details = {"node": attribution.node, "kernel": kernel.type}
        events.append(
            {"ph": "X", "name": attribution.type, "pid": 0, "tid": kernel.line, **times, "args": details}
        )
    return _write(path, json.dumps({"traceEvents": events}).encode())


def _write(path: Path, content: bytes) -> Path:
    try:
        with atomic.replacing(path) as new:
            new.write_bytes(content)
    except OSError as error:
        raise SaveError(f"Cannot write {path}: {error.strerror or error}.") from error
    return path
