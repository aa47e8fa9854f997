"""Operands and attrs that suit the ops of convolutional networks."""

from __future__ import annotations

from typing import TypeVar

from metatf.verification.rule_check.sites import Plans, Site, ranked

T = TypeVar("T")

plans = Plans()


@plans("SpaceToDepth DepthToSpace")
def _blocks(site: Site) -> None:
    block = site.attr("block_size", 2, 3, 4)
    site.attr("data_format", "NHWC")
    least = (1, block, block, 1) if site.type == "SpaceToDepth" else (1, 1, 1, block**2)
    site.operand(0, [size * site.random.randint(1, 2) for size in least])


@plans("LRN")
def _local_response(site: Site) -> None:
    site.operand(0, ranked(site, 4, 4))
    for key in ("bias", "alpha", "beta"):
        site.attr(key, 1.0, 0.5, 2.0)


def _channels_first(site: Site) -> bool:
    return site.attr("data_format", "NHWC", "NHWC", "NHWC", "NCHW") == "NCHW"


@plans("BiasAdd BiasAddV1")
def _bias_add(site: Site) -> None:
    shape = site.dims(0, ranked(site, 2))
    site.operand(1, [shape[1 if _channels_first(site) else -1]])


@plans("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _batch_norm(site: Site) -> None:
    channels = site.dims(0, ranked(site, 4, 4))[1 if _channels_first(site) else -1]
    site.attr("is_training", False, False, True)
    site.attr("exponential_avg_factor", 1.0, 1.0, 0.25)
    site.attr("epsilon", 1e-4, 1e-3, 0.1, 2.0)
    for position in range(1, 5):
        site.operand(position, [channels], style="positive" if position == 4 else None)


@plans("Conv2D DepthwiseConv2dNative MaxPool AvgPool")
def _windowed(site: Site) -> None:
    random, size, first = site.random, site.instance.size, _channels_first(site)

    def laid_out(batch: T, height: T, width: T, channels: T) -> list[T]:
        return [batch, channels, height, width] if first else [batch, height, width, channels]

    def steps() -> list[int]:
        step = random.choice([1, 1, 2, 2, 3])
        return laid_out(1, step, random.choice([step, step, 1, 2]), 1)

    # Equal sizes let a constant broadcast along the wrong axis unnoticed, so they are tried too.
    keeps_sizes = site.instance.only_size is not None
    side = site.instance.only_size or random.randint(4, 7)
    shape = site.dims(0, laid_out(random.randint(1, 2), side, side + random.randint(0, 1), size()))
    window = [random.randint(1, min(4, side)) for _ in "hw"]
    strides = site.attr("strides", [1, 1, 1, 1] if keeps_sizes else steps())
    site.attr("dilations", [1, 1, 1, 1], steps() if max(strides) == 1 else [1, 1, 1, 1])
    is_pool = len(site.schema.inputs) == 1
    paddings = ["VALID", "SAME"] if is_pool else ["VALID", "SAME", "EXPLICIT"]
    is_explicit = site.attr("padding", *(["SAME"] if keeps_sizes else paddings)) == "EXPLICIT"
    pairs = laid_out((0, 0), (1, 0), (random.randint(0, 2), 1), (0, 0))
    site.attr("explicit_paddings", [amount for pair in pairs for amount in pair] if is_explicit else [])
    site.attr("ksize", laid_out(1, window[0], window[1], 1))
    if not is_pool:
        channels = shape[1 if first else 3]
        filters = size() if site.type == "Conv2D" else min(size(), 2)
        if site.type == "Conv2D" and not first and random.random() < 0.15:  # a group for each channel
            channels, filters = 1, channels * min(filters, 2)
        site.operand(1, (*window, channels, filters))
