import dataclasses
import pickle

import numpy as np
import pytest
import tensorflow as tf

from metatf import LoadError, RewriteWarning, SaveError, freeze, load, save
from metatf.graph.files import checkpoints
from tests.loaders import served
from tests.support import placeholder, v1


@pytest.fixture
def model(tmp_path):
    with v1.Session(graph=tf.Graph()) as session:
        halves = v1.fixed_size_partitioner(2)
        rows = v1.get_variable("rows", initializer=tf.range(1.0, 5.0), partitioner=halves)
        v1.Variable(tf.constant(1.5, tf.bfloat16), name="small"), v1.Variable("word", name="text")
        t = placeholder([], "t")
        session.run(v1.global_variables_initializer())
        y = tf.reduce_sum(rows) * t
        v1.saved_model.simple_save(session, str(tmp_path / "old"), {"t": t}, {"y": y})
    return load(tmp_path / "old")


def with_checkpoint(model, entries, **changes):
    return model.with_bundle(dataclasses.replace(model.bundle, files={}, checkpoint=entries, **changes))


def test_entries_are_read_when_asked_whole_or_in_part(model, graph):
    entries = pickle.loads(pickle.dumps(model.bundle.stored_tensors()))
    assert {key: entry.read().tolist() for key, entry in entries.items()} == {
        "rows": [1, 2, 3, 4], "small": 1.5, "text": b"word"
    }  # fmt: skip
    assert entries["small"].read().dtype == tf.bfloat16.as_numpy_dtype
    assert dataclasses.replace(entries["rows"], slice="4 1,2").read().tolist() == [2, 3]
    assert not graph.get_operations()


@pytest.mark.parametrize("shard_bytes", [1, 1000])
def test_a_checkpoint_is_written_from_arrays_and_old_entries(model, tmp_path, shard_bytes, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SHARD_BYTES", shard_bytes)
    entries = model.bundle.stored_tensors() | {"rows": np.float32([10, 20, 30, 40])}
    with pytest.warns(RewriteWarning, match="a note"):
        save(with_checkpoint(model, entries, notes=("a note",)), tmp_path / "old")
    assert served(tmp_path / "old", t=2.0) == {"y": 200}
    assert len(list((tmp_path / "old" / "variables").iterdir())) == (4 if shard_bytes == 1 else 2)
    with pytest.raises(LoadError, match="has changed or gone"):
        entries["text"].read()


def test_a_damaged_checkpoint_is_named(model, tmp_path):
    (shard,) = (tmp_path / "old" / "variables").glob("*.data-*")
    shard.write_bytes(bytes(shard.stat().st_size))
    damaged = load(tmp_path / "old")
    with pytest.raises(SaveError, match="Cannot read the variables in .*[Cc]hecksum"):
        save(with_checkpoint(damaged, damaged.bundle.stored_tensors()), tmp_path / "new")


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_meta_file_loads_with_the_checkpoint_beside_it(use_resource, tmp_path):
    with v1.Session(graph=tf.Graph()) as session:
        weight = v1.Variable(2.0, use_resource=use_resource, name="weight")
        tf.multiply(placeholder([], "t"), weight, "y")
        session.run(weight.initializer)
        session.run(weight.assign(3.0, read_value=False))
        prefix = v1.train.Saver().save(session, str(tmp_path / "model.ckpt"), global_step=7)
    model = load(f"{prefix}.meta")
    for name, target in {"served": model, "frozen": freeze(model)}.items():
        save(target, tmp_path / name)
        assert served(tmp_path / name, t=2.0) == {"y": 6}
