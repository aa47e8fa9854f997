"""Saving destroys nothing, and writes where it says."""

import os
import shutil
import stat
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from metatf import (
    LoadError,
    Rule,
    SaveError,
    find,
    freeze,
    limits,
    load,
    mt,
    rewrite,
    save,
    var,
    with_weights,
)
from metatf.graph.files import paths
from metatf.graph.files.loading import folder_as_loaded
from tests.graph.surgery.models import exported
from tests.loaders import served

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="these use POSIX links and permissions")

x = var("x")
SINE = tf.function(tf.sin, input_signature=[tf.TensorSpec([], name="t")])
NEGATED = Rule(mt.abs(x), -x)


def export(path, weight=2.0, asset="words.txt"):
    """A model with a variable and an asset, which gives `|t| * weight`."""
    Path(asset).write_text("hello")
    root = tf.Module()
    root.w, root.asset = tf.Variable(weight), tf.saved_model.Asset(asset)
    root.f = tf.function(lambda t: {"y": tf.abs(t) * root.w}, input_signature=[tf.TensorSpec([], name="t")])
    tf.saved_model.save(root, path, signatures=root.f)
    os.remove(asset)


def contents(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    export(str(folder / "source"), 2.0, str(folder / "words.txt"))
    export(str(folder / "old"), 5.0, str(folder / "stale.txt"))
    return folder


@pytest.fixture
def edited(originals, tmp_path, monkeypatch):
    """The model in ./source, edited to give `-2 t`. Another is in ./old."""
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return rewrite(load("source"), NEGATED)


@pytest.fixture
def bucket():
    return f"ram://{uuid.uuid4().hex}"


@pytest.mark.parametrize("destination", ["old", "source"])
@pytest.mark.parametrize(
    "name", ["train.csv", "logs/1/a", "assets/mine", "variables/notes", "assets.extra/a"]
)
def test_other_files_in_the_destination_survive(edited, destination, name):
    mine = Path(destination, name)
    mine.parent.mkdir(parents=True, exist_ok=True)
    mine.write_text("mine")
    Path(destination, "empty").mkdir()
    save(edited, destination)
    assert mine.read_text() == "mine" and Path(destination, "empty").is_dir()
    assert served(destination, t=3.0) == {"y": -6}
    assert not Path(destination, "assets/stale.txt").exists()
    assert sorted(os.listdir()) == ["old", "source"]


def test_a_file_that_is_not_the_old_models_is_not_overwritten(edited):
    Path("old/assets/words.txt").write_text("mine")
    before = contents(".")
    with pytest.raises(SaveError, match="words.txt would be overwritten"):
        save(edited, "old")
    assert contents(".") == before


def test_what_lies_beside_a_model_stays_where_it_is(edited):
    for name in "LICENSE", "train.log", "assets.extra/warmup", ".git/HEAD":
        Path("source", name).parent.mkdir(exist_ok=True)
        Path("source", name).write_text("text")
    os.symlink("..", "source/assets.extra/circle")
    save(edited, "source/earlier")
    model = load("source")
    os.remove("source/train.log")
    save(model, "source/inner")
    assert sorted(os.listdir("source/inner")) == [
        "assets", "assets.extra", "fingerprint.pb", "saved_model.pb", "variables"
    ]  # fmt: skip
    assert os.listdir("source/inner/assets.extra") == ["warmup"]
    save(model, "source")
    assert served("source", t=3.0) == served("source/inner", t=3.0) == {"y": 6}
    assert Path("source/LICENSE").exists() and served("source/earlier", t=3.0) == {"y": -6}


def test_no_part_of_the_old_model_stays(edited):
    Path("old/keras_metadata.pb").write_text("old layers")
    save(SINE.get_concrete_function().graph.as_graph_def(), "old")
    assert sorted(contents("old")) == ["old/fingerprint.pb", "old/saved_model.pb"]


@pytest.mark.parametrize("has_other_files", [False, True])
def test_permissions_stay(edited, has_other_files):
    modes = {"": 0o700, "saved_model.pb": 0o640, "variables": 0o750, "variables/variables.index": 0o600}
    for name, wanted in modes.items():
        os.chmod(f"old/{name}", wanted)
    if has_other_files:
        Path("old/README").touch()
    save(edited, "old")
    assert {name: mode(f"old/{name}") for name in modes} == modes
    save(SINE, "g.pb")
    os.chmod("g.pb", 0o600)
    save(SINE, "g.pb")
    assert mode("g.pb") == 0o600


def test_new_files_follow_the_umask(edited):
    previous = os.umask(0o027)
    try:
        save(edited, "new")
    finally:
        os.umask(previous)
    assert (mode("new"), mode("new/variables"), mode("new/saved_model.pb")) == (0o750, 0o750, 0o640)


def test_the_owner_stays_and_write_protection_holds(edited):
    save(SINE, "g.pb")
    if os.geteuid() == 0:
        os.chown("g.pb", 1234, 5678)
        save(SINE, "g.pb")
        assert (os.stat("g.pb").st_uid, os.stat("g.pb").st_gid) == (1234, 5678)
    else:
        os.chmod("g.pb", 0o444)
        with pytest.raises(SaveError, match="write-protected"):
            save(SINE, "g.pb")


def test_a_link_is_written_through(edited):
    os.symlink("old", "latest")
    os.symlink("elsewhere/g.bin", "g.pb")
    save(edited, "latest")
    save(SINE, "g.pb")
    assert (os.readlink("latest"), os.readlink("g.pb")) == ("old", "elsewhere/g.bin")
    assert served("old", t=3.0) == {"y": -6} and find(load("elsewhere/g.bin"), mt.sin(x))


@pytest.mark.parametrize("has_other_files", [False, True])
@pytest.mark.parametrize("name", ["variables", "variables/variables.index", "saved_model.pb"])
def test_what_a_link_inside_the_old_model_leads_to_is_left_alone(edited, name, has_other_files):
    os.renames(f"old/{name}", "cache/blob")
    os.symlink(os.path.abspath("cache/blob"), f"old/{name}")
    if has_other_files:
        Path("old/README").touch()
    before = contents("cache")
    save(load("old/saved_model.pb"), "copy")
    save(edited, "old")
    assert contents("cache") == before
    assert (served("copy", t=3.0), served("old", t=3.0)) == ({"y": 15}, {"y": -6})


def test_the_current_folder_can_be_saved_over(edited):
    os.chdir("source")
    save(edited, ".")
    assert served(".", t=3.0) == {"y": -6}


def test_saving_over_the_source_copies_no_weights_and_a_copy_shares_none(edited):
    shard = "variables/variables.data-00000-of-00001"
    before = os.stat(f"source/{shard}").st_ino
    save(edited, "source")
    save(edited, "new")
    assert os.stat(f"source/{shard}").st_ino == before != os.stat(f"new/{shard}").st_ino


def test_a_model_is_its_folder_until_either_changes(edited):
    model = load("source")
    assert (folder_as_loaded(model), folder_as_loaded(edited)) == (os.path.realpath("source"), None)
    save(edited, "source")
    assert folder_as_loaded(model) is None


def test_a_pipe_is_not_replaced(edited):
    os.mkfifo("g.pb")
    with pytest.raises(SaveError, match="not a regular file"):
        save(SINE, "g.pb")
    assert stat.S_ISFIFO(os.stat("g.pb").st_mode)


def interrupted(action, at):
    """Run `action`, with Ctrl-C at the `at`-th return from a move. Tells whether it got that far."""
    returns = []

    def interrupt(frame, event, _):
        if event == "return" and frame.f_code is paths.move.__code__:
            returns.append(frame)
            if len(returns) == at:
                raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_an_interrupt_at_any_step_restores_the_old_model(edited):
    Path("old/README").write_text("so that the folder changes file by file")
    before, step = contents("."), 1
    while interrupted(lambda: save(edited, "old"), step):
        assert contents(".") == before and sorted(os.listdir()) == ["old", "source"]
        step += 1
    assert step > 8 and served("old", t=3.0) == {"y": -6}


@pytest.mark.parametrize("name", ["g.pb", "g.pbtxt", "g.meta", "model"])
def test_a_graph_that_is_too_large_is_refused_and_leaves_nothing(edited, graph, name, monkeypatch):
    tf.constant(np.arange(1000.0)) * 2
    monkeypatch.setattr(limits, "FILE_BYTES", 5000)
    with pytest.raises(SaveError, match="over 2 GiB.*Keep the weights in variables"):
        save(graph, f"deep/down/{name}")
    assert sorted(os.listdir()) == ["old", "source"]


@pytest.mark.parametrize("name", ["g.pb", "g.pbtxt", "g.meta", "g.metatxt", "model"])
def test_every_format_is_written_to_and_read_from_tensorflows_file_systems(edited, bucket, name):
    for _ in range(2):
        save(SINE, f"{bucket}/a/{name}")
    assert find(load(f"{bucket}/a/{name}"), mt.sin(x))
    assert tf.io.gfile.listdir(f"{bucket}/a") == [name]
    assert sorted(os.listdir()) == ["old", "source"]


def test_variables_and_assets_travel_between_file_systems(edited, bucket):
    save(load("old"), f"{bucket}/model")
    tf.io.gfile.copy("old/assets/stale.txt", f"{bucket}/model/README")
    stale = load(f"{bucket}/model")
    save(edited, f"{bucket}/model")
    assert served(f"{bucket}/model", t=3.0) == {"y": -6}
    remote = load(f"{bucket}/model/")
    save(remote, f"{bucket}/model")
    save(remote, f"file://{os.getcwd()}/back")
    assert served("back", t=3.0) == {"y": -6} and os.listdir("back/assets") == ["words.txt"]
    assert tf.io.gfile.exists(f"{bucket}/model/README")
    with pytest.raises(SaveError, match="has changed or gone"):
        save(stale, "stale")


@pytest.mark.parametrize("ending", ["", ".meta", "/in_a_bucket.meta"])
def test_a_model_is_saved_at_the_top_of_a_file_system(edited, bucket, ending):
    w = tf.Variable(2.0, name="w")
    model = with_weights(exported("plain", lambda t: t * w, tf.TensorSpec([]), w=w), {"w": 3.0})
    for _ in range(2):
        save(model, bucket + ending)
    assert dict(load(bucket + ending).weights) == {"w": 3}
    save(SINE, f"{bucket}.pb")
    assert find(load(f"{bucket}.pb"), mt.sin(x))
    assert sorted(os.listdir()) == ["old", "plain", "source"]


def test_a_url_never_becomes_a_local_folder(edited, bucket):
    for path, cause in [(Path(bucket, "g.pb"), "pass a string"), ("nosuch://a/g.pb", "not implemented")]:
        with pytest.raises(SaveError, match=cause):
            save(SINE, path)
        with pytest.raises(LoadError, match=cause):
            load(path)
    with pytest.raises(LoadError, match="No such file"):
        load(f"{bucket}/absent.pb")
    with pytest.raises(SaveError, match="path is empty"):
        save(SINE, "")
    assert sorted(os.listdir()) == ["old", "source"]


def test_the_weights_of_a_model_in_memory_can_be_read(edited):
    path = f"ram://{uuid.uuid4().hex}/model"
    save(edited, path)
    assert [value.item() for value in load(path).weights.values()] == [2.0]
    save(freeze(load(path)), "frozen")
    assert not load("frozen").weights
    assert tf.saved_model.load("frozen").signatures["serving_default"](t=tf.constant(3.0))["y"] == -6


@pytest.fixture
def umask():
    old = os.umask(0o022)
    yield
    os.umask(old)


def test_a_new_folder_has_the_permissions_of_its_source(edited, umask):
    os.makedirs("source/assets/notes")
    for name in "secret.txt", "run.sh", "open.txt", "notes/diary.txt":
        Path("source/assets", name).write_text("text")
    wanted = {"assets/secret.txt": 0o600, "assets/run.sh": 0o750, "assets/notes": 0o700}
    wanted |= {"saved_model.pb": 0o640, ".": 0o750}
    for name, permissions in (wanted | {"assets/open.txt": 0o4666}).items():
        os.chmod(f"source/{name}", permissions)
    save(rewrite(load("source"), NEGATED), "new")
    assert {name: mode(f"new/{name}") for name in wanted} == wanted
    assert mode("new/assets/open.txt") == 0o644


def test_a_checkpoint_that_is_written_anew_stays_private(edited, umask):
    for path in Path("source/variables").iterdir():
        path.chmod(0o600)
    model = load("source")
    save(with_weights(model, dict.fromkeys(model.weights, np.float32(3))), "new")
    assert {mode(path) for path in Path("new/variables").iterdir()} == {0o600}


def test_a_copy_of_a_read_only_model_can_be_saved_over(edited, umask):
    for path in [*Path("source").rglob("*"), Path("source")]:
        path.chmod(0o555 if path.is_dir() else 0o444)
    save(load("source"), "new")
    assert {mode(path) for path in [*Path("new").rglob("*"), Path("new")]} == {0o755, 0o644}
    save(edited, "new")
    assert tf.saved_model.load("new").signatures["serving_default"](t=tf.constant(3.0))["y"] == -6
