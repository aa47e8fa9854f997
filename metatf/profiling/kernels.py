"""Runs TensorFlow's profiler, and reads the kernels that ran out of its trace."""

from __future__ import annotations

import bisect
import dataclasses
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XEvent, XLine, XPlane, XSpace

from metatf.errors import TargetError
from metatf.meta import TFlowMetaOpDef
from metatf.profiling.recording import eager_name

HOST = "/host:CPU"
RUN = "run"
"""The name of the event around each timed run."""
XLA = "XlaLaunch"

_KERNEL = re.compile(r"([^:\s]+):([^:\s]+)")
_EAGER_OP = "EagerLocalExecute: "
_EAGER_KERNEL = "EagerKernelExecute"
_MARK = "eager op "
_SETTLING_SECONDS = 0.03


@dataclasses.dataclass
class Kernel:
    """One execution of one kernel, under TensorFlow's names for it. Times are in picoseconds."""

    node: str
    type: str
    line: int
    """Which of the host's threads ran it."""
    event: XEvent
    """Its entry in the trace, not a copy."""
    start: int
    end: int
    own_time: int
    """Its duration, less that of the kernels that it ran in its own thread."""
    is_eager: bool


class _IntOption:
    """An option's value. TensorFlow 2.22 reads a plain `int` as a `bool`, and then ignores the option."""

    def __init__(self, level: int) -> None:
        self.level = level

    def __index__(self) -> int:
        return self.level


def traced(step: Callable[[], object], runs: int) -> XSpace:
    """The profiler's trace of `runs` calls of `step`."""
    profiler = tf.profiler.experimental
    # Below level 3, a kernel leaves the trace as soon as the executor has learnt that it is quick.
    options = profiler.ProfilerOptions(_IntOption(3), _IntOption(0), _IntOption(1), _IntOption(0))
    with tempfile.TemporaryDirectory() as folder:
        try:
            profiler.start(folder, options)
        except tf.errors.AlreadyExistsError as error:
            raise TargetError("TensorFlow's profiler is already running. Stop it first.") from error
        try:
            for number in range(runs):
                with profiler.Trace(RUN, step_num=number, _r=1):
                    step()
            # Wait for the last events: an asynchronous kernel returns its result before it closes its own.
            time.sleep(_SETTLING_SECONDS)
        finally:
            profiler.stop()
        space = XSpace()
        for path in Path(folder).rglob("*.xplane.pb"):
            space.MergeFromString(path.read_bytes())
    if not any(plane.name == HOST for plane in space.planes):
        raise TargetError("TensorFlow's profiler recorded nothing. Is TF_DISABLE_PROFILING set?")
    return space


def host_of(space: XSpace) -> XPlane:
    return next(plane for plane in space.planes if plane.name == HOST)


def mark(name: str) -> None:
    """Write the name of the eager op that has just ended into the trace, which has only its type."""
    with tf.profiler.experimental.Trace(_MARK + name):
        pass


def wall_time(space: XSpace) -> int:
    """The picoseconds that all runs took, from start to end."""
    plane = host_of(space)
    runs = {key for key, metadata in plane.event_metadata.items() if metadata.name.split(" ")[0] == RUN}
    return sum(
        event.duration_ps for line in plane.lines for event in line.events if event.metadata_id in runs
    )


def kernels_in(space: XSpace) -> list[Kernel]:
    """Each kernel in a trace, by its start. One in a function `f` that eager code called is `f/node`."""
    plane = host_of(space)
    names = {key: metadata.name for key, metadata in plane.event_metadata.items()}
    found: list[Kernel] = []
    for index, line in enumerate(plane.lines):
        found += _with_own_times(list(_read(line, index, names)))
    found.sort(key=lambda kernel: kernel.start)
    calls = [kernel for kernel in found if kernel.is_eager and _is_call(kernel.type)]
    found = [kernel for kernel in found if not (kernel.is_eager and _is_call(kernel.type))]
    _name_after_callers(found, [call for call in calls if call.node])
    for kernel in found:
        if kernel.node.endswith(kernel.type) and kernel.type.startswith("__"):  # a function, compiled whole
            kernel.node = kernel.node.removesuffix(kernel.type).rstrip("/") or eager_name(kernel.type, None)
            kernel.type = XLA
        kernel.node = kernel.node or kernel.type
    return found


def _read(line: XLine, index: int, names: dict[int, str]) -> Iterator[Kernel]:
    """One thread's kernels. An eager op has no `node:Type` event, so its launch is used instead."""
    op_type, unnamed = "", []
    for event in sorted(line.events, key=lambda event: (event.offset_ps, -event.duration_ps)):
        name = names[event.metadata_id]
        start = line.timestamp_ns * 1000 + event.offset_ps
        fields = index, event, start, start + event.duration_ps, event.duration_ps
        if name.startswith(_EAGER_OP):
            op_type = name.removeprefix(_EAGER_OP)
        elif name == _EAGER_KERNEL and op_type:
            unnamed.append(Kernel("", op_type, *fields, is_eager=True))
            yield unnamed[-1]
        elif name.startswith(_MARK):
            ended = [kernel for kernel in unnamed if kernel.end <= start]
            unnamed = [kernel for kernel in unnamed if kernel.end > start]
            if ended:
                max(ended, key=lambda kernel: kernel.end).node = name.removeprefix(_MARK)
        elif match := _KERNEL.fullmatch(name):
            yield Kernel(match[1], match[2], *fields, is_eager=False)


def _with_own_times(kernels: Sequence[Kernel]) -> list[Kernel]:
    """One thread's kernels, with the time of nested kernels taken out of each one's `own_time`."""
    kept: list[Kernel] = []
    enclosing: list[Kernel] = []
    for kernel in kernels:
        while enclosing and enclosing[-1].end <= kernel.start:
            enclosing.pop()
        if enclosing:
            outer = enclosing[-1]
            if outer.is_eager and not kernel.is_eager and not _is_call(outer.type):
                continue  # the eager op's own kernel, which its launch covers
            outer.own_time -= min(kernel.end, outer.end) - kernel.start
        enclosing.append(kernel)
        kept.append(kernel)
    return kept


def _is_call(op_type: str) -> bool:
    """Whether an eager op calls a function, and so only waits for kernels that have their own events."""
    schema = TFlowMetaOpDef(op_type).schema
    return not schema.known or (schema.may_call and "Dataset" not in op_type)


def _name_after_callers(kernels: Sequence[Kernel], calls: Sequence[Kernel]) -> None:
    starts = [call.start for call in calls]
    for kernel in kernels:
        position = bisect.bisect_right(starts, kernel.start)
        if position and not kernel.is_eager and kernel.start < calls[position - 1].end:
            kernel.node = f"{calls[position - 1].node}/{kernel.node}"
