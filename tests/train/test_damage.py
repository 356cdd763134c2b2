"""Damaged files, full disks and closed pipes lose no run, and give no wrong result."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from jaxseq.train import load_run
from jaxseq.train.checkpoints import Position, open_checkpoints
from jaxseq.train.errors import UserError
from tests.helpers import assert_close
from tests.train.conftest import full_disk


def state(step):
    return {"weight": np.random.default_rng(step).random(2000, np.float32)}


def save(folder, *steps):
    with open_checkpoints(folder) as checkpoints:
        for step in steps:
            checkpoints.save(state(step), Position(step=step))


def resume(folder):
    """The step that a run goes on from, whose state must be whole."""
    with open_checkpoints(folder) as checkpoints:
        restored, position = checkpoints.resume(state(0))
    np.testing.assert_array_equal(restored["weight"], state(position.step)["weight"])
    return position.step


def files(folder):
    return [x for x in folder.rglob("*") if x.is_file()]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


CHECKPOINT_DAMAGE = {
    "emptied": lambda step: [os.truncate(x, 0) for x in files(step)],
    "no state": lambda step: shutil.rmtree(step / "state"),
    "one bit": lambda step: flip_a_bit(max(files(step), key=os.path.getsize)),
    "position": lambda step: replace(step / "position/metadata", '"batch": 0', '"batch": 1'),
}


@pytest.mark.parametrize("damage", CHECKPOINT_DAMAGE.values(), ids=CHECKPOINT_DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, tmp_path):
    save(tmp_path, 1, 2)
    damage(tmp_path / "2")
    assert resume(tmp_path) == 1
    save(tmp_path, 2)
    assert resume(tmp_path) == 2
    for step in "12":
        damage(tmp_path / step)
    with pytest.raises(UserError, match="every checkpoint is damaged"):
        resume(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["1", "2"]


@pytest.mark.parametrize("name", ["try[2]", "a**?", "5%20 #1|b", "{é} $x"])
def test_checkpoints_work_under_any_name(name, tmp_path):
    (tmp_path / name).mkdir()
    save(tmp_path / name / "checkpoints", 1, 2, 3)
    assert resume(tmp_path / name / "checkpoints") == 3


def test_a_checkpoint_that_does_not_fit_on_the_disk_leaves_the_last_one(tmp_path, caplog):
    save(tmp_path, 1)
    with full_disk(2000), pytest.raises(UserError, match="checkpoint: File too large"):
        save(tmp_path, 2)
    assert (resume(tmp_path), caplog.text) == (1, "")


def test_an_export_that_does_not_fit_on_the_disk_leaves_the_old_one(run, jaxseq_command):
    (model := run.parent / "model.onnx").write_text("old")
    with full_disk(2000):
        status, _, errors = jaxseq_command("export", run, model)
    assert (status, "model.onnx: cannot write it" in errors) == (1, True)
    assert (model.read_text(), sorted(os.listdir(run.parent))) == ("old", ["model.onnx", "run"])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("best.safetensors", flip_a_bit),
        ("best.safetensors", lambda path: os.truncate(path, 100)),
        ("best.safetensors", os.remove),
        ("vocabularies.json", lambda path: replace(path, '"red"', '"rod"')),
        ("vocabularies.json", lambda path: path.write_text("[]")),
        ("run.json", lambda path: os.truncate(path, 100)),
    ],
)
def test_a_damaged_file_of_a_run_is_named(name, damage, run):
    damage(run / name)
    with pytest.raises(UserError, match=name):
        load_run(run)


def test_weights_with_no_checksum_load_unless_they_were_wiped(run):
    weights = safetensors.numpy.load_file(path := run / "best.safetensors")
    safetensors.numpy.save_file(weights, path)
    assert load_run(run).weights.keys() == weights.keys()
    safetensors.numpy.save_file({name: 0 * x for name, x in weights.items()}, path)
    with pytest.raises(UserError, match="damaged"):
        load_run(run)


def test_training_repairs_a_run_even_if_nobody_reads_its_output(
    training, run, jaxseq_command, monkeypatch
):
    flip_a_bit(run / "best.safetensors")
    for name in "metrics.json", "log.jsonl":
        os.remove(run / name)
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as closed, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", closed)
        assert jaxseq_command(*training, "--out", run)[0] == 0
    original = Path(training[3])
    assert_close(load_run(run).weights, load_run(original).weights, 0)
    assert (run / "log.jsonl").read_text() == (original / "log.jsonl").read_text()
    assert (run / "metrics.json").exists()
