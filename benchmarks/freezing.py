"""Loading, freezing and saving a pretrained model, against `tf.saved_model.load` of it.

`METATF_MODELS` names a folder with the SavedModel `distilbert`. Each job runs in a new process, timed from
after its imports. The two take turns, and each figure is the median of five. It needs Linux or macOS.
"""

import multiprocessing
import resource
import statistics
import tempfile
import time

from benchmarks.command import RSS_UNIT
from benchmarks.data import pretrained_model
from benchmarks.report import print_table

ROUNDS = 5


def measured(job, model):
    """The seconds that a job takes, and its peak resident bytes above the imports."""
    import tensorflow as tf

    from metatf import freeze, load, save

    tf.constant(0)  # starts the runtime, which both jobs need
    with tempfile.TemporaryDirectory() as folder:
        before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        if job == "tf.saved_model.load":
            tf.saved_model.load(model)
        else:
            save(freeze(load(model)), f"{folder}/frozen")
        seconds = time.perf_counter() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * RSS_UNIT


def main():
    model = pretrained_model("distilbert")
    if model is None:
        return
    weights = sum(file.stat().st_size for file in model.glob("variables/*.data-*"))
    runs = {"tf.saved_model.load": [], "load, freeze, save": []}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for _ in range(ROUNDS):
            for job, results in runs.items():
                results.append(pool.apply(measured, (job, str(model))))
    medians = {job: list(map(statistics.median, zip(*each, strict=True))) for job, each in runs.items()}
    baseline = medians["tf.saved_model.load"][0]
    rows = [
        [f"`{job}`", f"{seconds:.2f} s", f"{seconds / baseline:.1f}", f"{peak / weights:.1f}"]
        for job, (seconds, peak) in medians.items()
    ]
    print_table(["DistilBERT", "time", "ratio", "peak memory above the imports / weights"], rows)


if __name__ == "__main__":
    main()
