"""Run folders that version 0.1.0 wrote, against what that version gave."""

import json
from pathlib import Path

import pytest

from jaxseq.train import load_run
from tests.released import unpack


def read(name):
    """A JSON file, or the last line of a log."""
    text = Path(name).read_text()
    return json.loads(text.splitlines()[-1] if name.endswith(".jsonl") else text)


@pytest.mark.parametrize("task", ["tagging", "classification", "seq2seq"])
def test_a_run_predicts_evaluates_and_exports(task, tmp_path, monkeypatch, documented):
    monkeypatch.chdir(unpack(tmp_path) / task)
    gave, predictor = read("gave.json"), load_run("run")
    texts, expected = list(gave["predictions"]), list(gave["predictions"].values())
    assert gave["metrics"].items() <= predictor.evaluate("data.jsonl").items()
    assert predictor.predict(texts) == expected
    assert documented["predict"](predictor.export().SerializeToString(), texts)[0] == expected
    assert read("run/run.json")["format_version"] == 1


def test_a_run_resumes(tmp_path, monkeypatch, jaxseq_command):
    monkeypatch.chdir(unpack(tmp_path) / "seq2seq")  # It has a GRU and a Transformer.
    last_epoch = read("run/log.jsonl")
    status, output, errors = jaxseq_command("train", "config.toml", "--out", "run")
    assert (status, errors, "epoch 3" in output, "epoch 4" in output) == (0, "", False, True)
    # An epoch's loss depends on the weights and on Adam's moments.
    assert read("run/log.jsonl")["loss"] == pytest.approx(last_epoch["loss"], rel=1e-3)
    assert read("run/run.json")["format_version"] == 2
    assert read("run/metrics.json")["dev"] == last_epoch["dev"]
