"""Series of numbers, from a file to an exported model."""

import json

import numpy as np
import pytest

from jaxseq.train import load_run
from jaxseq.train.config import load_config
from jaxseq.train.errors import UserError
from jaxseq.train.inputs.signals import Signals
from jaxseq.train.readers import Example
from tests.helpers import assert_close
from tests.train.conftest import chosen


def write(path, series, task="classification"):
    """The label is in the last feature, which is tiny beside the others."""
    with path.open("w") as file:
        for x in series:
            label = ["up" if frame[-1] > 5 else "down" for frame in x]
            label = label if task == "tagging" else label[0]
            print(json.dumps({"text": x, "label": label}), file=file)
    return path


def draw(count, rng):
    signs = rng.choice([-1, 1], count)
    frames = (
        rng.normal([0, 7, 5 + 0.01 * x], [1e4, 0, 1e-3], (rng.integers(1, 6), 3)) for x in signs
    )
    return [x.tolist() for x in frames]


@pytest.mark.parametrize("task", ["classification", "tagging"])
def test_raw_numbers_give_the_same_labels_in_the_run_and_its_export(
    task, tmp_path, jaxseq_command, documented
):
    series, run = draw(64, np.random.default_rng(0)), tmp_path / "run"
    settings = f"task={task}", "model.features=8", "train.epochs=4", "train.learning_rate=0.05"
    files = (
        f"data.train={write(tmp_path / 'a.jsonl', series, task)}",
        f"data.dev={tmp_path}/a.jsonl",
    )
    assert (
        jaxseq_command("train", "classify_series", "--out", run, "--set", *settings, *files)[0] == 0
    )
    assert json.loads((run / "metrics.json").read_text())["dev"]["accuracy"] > 0.95
    frames, scaling = np.concatenate(series), json.loads((run / "scaling.json").read_text())
    assert scaling["mean"] == pytest.approx(frames.mean(0))
    assert scaling["scale"] == pytest.approx([frames[:, 0].std(), 1, frames[:, 2].std()])

    predictor, texts = load_run(run), [series[0], [], np.array(series[1])]
    answers = predictor.predict_with_scores(texts)
    model = tmp_path / "model.onnx"
    assert jaxseq_command("export", run, model)[0] == 0
    labels, probabilities = documented["predict"](model, texts, lambda x, _: {"tokens": x})
    assert labels == [x["prediction"] for x in answers]
    assert_close(
        chosen(probabilities, labels, predictor), [x["probability"] for x in answers], 1e-4
    )

    for frame, message in (
        ([1, 2], "width 2, but the training set has"),
        ([0, 0, 1e30], "far beyond"),
    ):
        errors = jaxseq_command("predict", run, write(tmp_path / "b.jsonl", [[frame]]))[2]
        assert "b.jsonl, line 1" in errors
        assert message in errors
    (run / "scaling.json").write_text(json.dumps(scaling | {"mean": [0, 0, 0]}))
    with pytest.raises(UserError, match=r"scaling\.json: it has changed"):
        load_run(run)


def test_series_of_two_widths_are_refused(tmp_path, jaxseq_command):
    path = write(tmp_path / "a.jsonl", [[[1, 2]], [[3, 4]], [[5, 6, 7]]])
    files = f"data.train={path}", f"data.dev={path}"
    errors = jaxseq_command("train", "classify_series", "--out", tmp_path / "run", "--set", *files)[
        2
    ]
    assert "a.jsonl, line 3: the frames have width 3, but line 1 has width 2" in errors


def test_small_changes_around_a_large_mean_are_kept_but_not_exported():
    example = Example(1, [[[1e9], [1e9 + 2]]], ["a"])
    inputs = Signals.fit(load_config("classify_series", ["data.train=x"]), 1, [example])
    assert inputs.encode(example)["tokens"].tolist() == [[-1], [1]]
    with pytest.raises(UserError, match="float32"):
        inputs.from_exported({})
