import contextlib
import io
import json
import shlex
from typing import NamedTuple

import pytest
import tensorflow as tf

from metatf import save
from metatf.cli import main
from tests.support import placeholder


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def rows(self):
        assert self.status == 0, self.err
        return [line.split() for line in self.out.splitlines()]

    @property
    def error(self):
        (line,) = self.err.splitlines()
        assert self.status != 0 and line.startswith("error: ") and "unexpected" not in line, line
        return line


@pytest.fixture
def metatf(tmp_path, monkeypatch, saved_model):
    """Runs the command in this process, in a folder that holds `graph.pb` and the SavedModel `model`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("METATF_DEBUG", raising=False)
    (tmp_path / "model").symlink_to(saved_model)
    with tf.Graph().as_default() as graph:
        value = placeholder([None, 2], "x")
        with tf.name_scope("layer"):
            value = tf.nn.relu(tf.math.log(tf.exp(value)) * 3.0)
        tf.identity(value, name="y")
    save(graph, "graph.pb")

    def run(line):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = main(shlex.split(line))
        return Result(status, out.getvalue(), err.getvalue())

    return run


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """Variables, and `log(exp(x))` in a branch and in a loop, where it overflows on large inputs."""
    module = tf.Module()
    module.scale = tf.Variable([2.0, 3.0], name="scale")
    module.shift = tf.Variable(1.0, name="shift", trainable=False)

    def serve(x):
        y = x * module.scale
        y = tf.cond(x[0] > 0, lambda: tf.math.log(tf.exp(y)), lambda: -y)
        _, y = tf.while_loop(
            lambda i, _: i < 3, lambda i, y: (i + 1, tf.math.log(tf.exp(y)) + module.shift), [0, y]
        )
        return {"y": y}

    module.serve = tf.function(serve, [tf.TensorSpec([2], name="x")], autograph=False)
    folder = tmp_path_factory.mktemp("saved") / "model"
    tf.saved_model.save(module, str(folder), signatures=module.serve)
    return folder
