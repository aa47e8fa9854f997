"""Writes a checkpoint from arrays and from the entries of other checkpoints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from metatf import _tf
from metatf.graph.targets.bundle import StoredTensor

_SHARD_BYTES = 2**27


def write_checkpoint(entries: Mapping[str, np.ndarray | StoredTensor], prefix: Path) -> None:
    """Write the entries, with one shard in memory at a time. Without entries, nothing is written."""
    parts: list[str] = []
    with _tf.eager_mode(), tf.device("CPU:0"):
        for shard in _shards(entries):
            (prefix.parent / "parts").mkdir(parents=True, exist_ok=True)
            parts.append(str(prefix.parent / "parts" / str(len(parts))))
            tf.raw_ops.SaveV2(
                prefix=parts[-1],
                tensor_names=list(shard),
                shape_and_slices=[""] * len(shard),
                tensors=list(shard.values()),
            )
            shard.clear()
        if parts:
            tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=str(prefix))


def _shards(entries: Mapping[str, np.ndarray | StoredTensor]) -> Iterator[dict[str, tf.Tensor]]:
    shard: dict[str, tf.Tensor] = {}
    size = 0
    for key in sorted(entries):
        entry = entries[key]
        shard[key] = entry.tensor() if isinstance(entry, StoredTensor) else tf.constant(entry)
        size += shard[key].shape.num_elements() * shard[key].dtype.size
        if size >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard
