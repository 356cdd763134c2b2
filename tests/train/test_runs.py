"""Run folders: resuming, refusing, and several processes."""

import json
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from jaxseq.train.config import load_config
from jaxseq.train.errors import UserError
from jaxseq.train.folder import RunFolder
from tests.helpers import assert_close
from tests.train.conftest import prepare

CONFIGS = Path(__file__).parents[2] / "configs"
COMMAND = [sys.executable, "-m", "jaxseq"]


def start(folder, *settings, options=()):
    folder.mkdir(exist_ok=True)
    arguments = prepare(folder, "tagging", "train.epochs=3", "train.evaluate_every=3", *settings)
    return subprocess.Popen([*COMMAND, *arguments, *options], stdout=subprocess.DEVNULL)


def weights(folder):
    return safetensors.numpy.load_file(folder / "run" / "best.safetensors")


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    settings, rng = ("model.dropout_rate=0.2", "train.checkpoint_seconds=0"), random.Random(0)
    assert start(tmp_path / "whole", *settings).wait() == 0
    checkpoints = tmp_path / "broken" / "run" / "checkpoints"
    # Orbax writes a checkpoint under a longer name, and renames it when it is whole.
    for awaited, delay in (
        ("3.*", 0),
        ("8", rng.uniform(0, 0.05)),
        ("1[3-9].*", rng.uniform(0, 0.02)),
    ):
        process = start(tmp_path / "broken", *settings)
        while process.poll() is None and not any(checkpoints.glob(awaited)):
            time.sleep(0.001)
        time.sleep(delay)
        process.kill()
        assert process.wait() == -9
    assert start(tmp_path / "broken", *settings).wait() == 0
    assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), 0)
    assert (
        len({(tmp_path / name / "run" / "log.jsonl").read_text() for name in ("whole", "broken")})
        == 1
    )


def hosts_options(count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", str(count)]


def test_sigterm_stops_a_run_with_a_coordinator(tmp_path):
    arguments = [*prepare(tmp_path, "tagging"), *hosts_options(1), "--process-id", "0"]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE) as process:
        assert b"examples" in process.stdout.readline()
        process.terminate()
        assert process.wait(timeout=240) == -signal.SIGTERM


@pytest.mark.exhaustive
def test_two_processes_train_like_one_device(tmp_path):
    cluster = hosts_options(2)
    settings = ("train.batch_size=500",)  # One batch, however it is dealt.
    arguments = prepare(tmp_path, "tagging", "train.epochs=3", *settings)
    hosts = [subprocess.Popen([*COMMAND, *arguments, *cluster, "--process-id", i]) for i in "01"]
    try:
        assert [host.wait(timeout=240) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert start(tmp_path / "one", *settings).wait() == 0
    logs = [
        (x / "run" / "log.jsonl").read_text().splitlines() for x in (tmp_path, tmp_path / "one")
    ]
    assert_close(*([json.loads(line)["loss"] for line in log] for log in logs), 1e-4)


def test_a_run_that_diverges_keeps_its_last_good_checkpoint(tmp_path, jaxseq_command):
    arguments = prepare(
        tmp_path,
        "tagging",
        "train.learning_rate=1e30",
        "train.weight_decay=1",
        "train.checkpoint_seconds=0",
    )
    status, _, errors = jaxseq_command(*arguments)
    assert (status, "last good checkpoint is kept" in errors) == (1, True)
    assert [x.name for x in (tmp_path / "run" / "checkpoints").iterdir()] == ["1"]


def test_a_folder_holds_one_run(tmp_path):
    folder, config = RunFolder(tmp_path / "run"), load_config("quickstart")

    def claim(config=config, checksum="a", folder=folder):
        with folder.claim(config, {"data.train": checksum}):
            return (folder.path / "run.json").read_text()

    first = claim()
    assert claim(load_config("quickstart", ["data.train=moved"])) == first
    with pytest.raises(UserError, match=r"`train.epochs` was 5 and is now 6"):
        claim(load_config("quickstart", ["train.epochs=6"]))
    with pytest.raises(UserError, match=r"`data.train` has changed"):
        claim(checksum="b")
    with (
        folder.claim(config, {"data.train": "a"}),
        pytest.raises(UserError, match="another process"),
    ):
        claim()
    with pytest.raises(UserError, match="holds other files"):
        claim(folder=RunFolder(tmp_path))
    folder.write_json("run.json", json.loads(first) | {"format_version": 99})
    with pytest.raises(UserError, match="has format 99"):
        claim()


def test_transposed_weights_are_saved_whole(tmp_path):
    matrix = np.arange(6.0).reshape(2, 3).T
    RunFolder(tmp_path).write_weights({"matrix": matrix})
    assert RunFolder(tmp_path).weights()["matrix"].tolist() == matrix.tolist()


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (
            "task = 'tagging'\n[train]\nepoch = 1",
            [],
            "no setting `train.epoch` (did you mean `train.epochs`?)",
        ),
        ("task = 'tagging'", ["data.trian=x"], "did you mean `data.train`?"),
        ("task = 'tagging'", [], "`data.train` is missing"),
        ("task = 'tagging'", ["train.epochs=many"], "valid integer"),
        ("task = 'tagging'", ["data.train=absent.csv"], "absent.csv: No such file"),
        ("task = 'seq2seq'", ["data.train=x", "model.pretrained=y"], "classification and tagging"),
        ("task = 'tagging'", ["data.train=x", "model.truncate=true"], "is for `model.pretrained`"),
        ("task = ", [], "not valid TOML"),
        ('"\\u001b[1m" = 1', [], "no setting `\\x1b[1m`"),
    ],
)
def test_a_bad_config_gets_one_line_and_starts_nothing(
    config, settings, message, tmp_path, jaxseq_command
):
    (path := tmp_path / "config.toml").write_text(config)
    status, _, errors = jaxseq_command(
        "train", path, "--out", tmp_path / "run", *(f"--set={x}" for x in settings)
    )
    assert (status, errors.count("\n"), (tmp_path / "run").exists()) == (1, 1, False)
    assert message in errors


@pytest.mark.parametrize("name", [x.stem for x in sorted(CONFIGS.glob("*.toml"))])
def test_shipped_configs_load_by_name(name):
    assert load_config(name, ["data.train=1"]).data.train == "1"
