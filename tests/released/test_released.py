"""The files that earlier releases saved still open. Each folder is named for the commit that wrote it."""

from pathlib import Path

import numpy as np
import pytest

from metatf import Rule, find, load, mt, profile, rewrite, save, var
from tests.loaders import in_a_session, in_python, served

HERE = Path(__file__).parent
x, y = var("x"), var("y")


def silu(values):
    return values / (1 + np.exp(-values))


@pytest.mark.parametrize("name", ["labelled", "labelled.pbtxt"])
def test_a_labelled_model_keeps_its_values_and_labels(name, tmp_path):
    """It computes `relu(t @ [[1], [2]])`. The product has a label, and the `Relu` is inside a function."""
    model = load(HERE / "0129eb5" / name)
    assert len(find(model, mt.matmul(x, y))) == len(find(model, mt.relu(x))) == 1
    assert {"matmul_LOVE", "relu_LOVE"} <= {row.name for row in profile(model, runs=1).by_type()}
    save(model, tmp_path / "same")
    save(rewrite(model, Rule(mt.relu(x), mt.abs(x))), tmp_path / "edited")
    feed = [[1.0, 2.0], [-1.0, -1.0]]
    assert list(served(tmp_path / "same", t=feed).values()) == [[[5], [0]]]
    assert list(served(tmp_path / "edited", t=feed).values()) == [[[5], [3]]]


@pytest.mark.parametrize(
    ("name", "feeds", "numbers"),
    [
        ("joined", {"word": ["a", "b", "c"]}, [1, 2, 0]),
        ("frozen.pbtxt", {"serving_default_t": [1.0, 2.0]}, [1, 2]),
    ],
)
def test_a_model_with_a_custom_gradient_keeps_its_values(name, feeds, numbers, tmp_path):
    """Each computes `silu(2 * cos(t))`. `joined` was composed, and first looks `t` up in a table."""
    model = load(HERE / "1a69b1f" / name)
    for function, version in (np.cos, model), (np.sin, rewrite(model, Rule(mt.cos(x), mt.sin(x)))):
        save(version, tmp_path / function.__name__)
        for loader in in_python, in_a_session:  # their results differ in the last bit
            (values,) = loader(tmp_path / function.__name__, **feeds).values()
            np.testing.assert_allclose(values, silu(2 * function(numbers)), rtol=1e-5)
