"""The time and the peak memory of the command on a pretrained model, each run in a process of its own.

`METATF_MODELS` names a folder with the SavedModel `distilbert`. It needs Linux or macOS.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.data import pretrained_model
from benchmarks.report import print_table

SHAPES = ["--input-shape", "input_ids=1,128", "--input-shape", "attention_mask=1,128"]
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def measured(*arguments):
    """What a command prints as JSON, its seconds, and its peak resident bytes."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "metatf.cli", *map(str, arguments), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, printed
    return json.loads(printed), time.perf_counter() - start, usage.ru_maxrss * RSS_UNIT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=30.0)
    budget = parser.parse_args().budget
    model = pretrained_model("distilbert")
    if model is None:
        return
    _, _, imports = measured("ops", "relu")
    weights = measured("summary", model)[0]["bytes"]
    rows = []
    for name, options in ("freeze", []), ("optimize", [*SHAPES, "--budget", budget]):
        with tempfile.TemporaryDirectory() as folder:
            result, seconds, peak = measured(name, model, "-o", Path(folder) / "out", *options)
        speedup = f"{result['speedup']:.2f}" if "speedup" in result else ""
        rows.append([f"`metatf {name}`", f"{seconds:.0f} s", f"{(peak - imports) / weights:.1f}", speedup])
    print_table(["DistilBERT", "time", "peak memory above the imports / weights", "speed-up"], rows)


if __name__ == "__main__":
    main()
