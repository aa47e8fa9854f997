"""Timing and tables for the benchmarks."""

import gc
import itertools
import time


def seconds(call, setup=tuple):
    """How long `call(*setup())` takes after a collection, and its result."""
    arguments = setup()
    gc.collect()
    start = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - start, result


def verdict(holds):
    return "met" if holds else "**missed**"


def print_table(header, rows):
    print()
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
