"""Each task from a file to an exported model, through the command line."""

import io
import json
import logging

import jax
import pytest

import jaxseq
from jaxseq.train.config import load_config
from jaxseq.train.readers import Example, read_examples
from jaxseq.train.tasks import TASKS
from tests.helpers import assert_close
from tests.train.conftest import chosen, prepare


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("tagging", "model.character_features=4 model.crf=true"),
        (
            "classification",
            "model.encoder=transformer model.document_layers=1 model.dropout_rate=0.05",
        ),
        ("seq2seq", "model.encoder=gru model.beam_size=2 model.max_output_length=4"),
    ],
)
def test_train_evaluate_predict_and_export(
    task, settings, tmp_path, jaxseq_command, caplog, monkeypatch, documented
):
    run, data = tmp_path / "run", tmp_path / "data.jsonl"
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        assert (
            jaxseq_command(*prepare(tmp_path, task, "train.evaluate_every=5", *settings.split()))[0]
            == 0
        )
    assert sum(line.startswith("Compiling jit(update)") for line in caplog.messages) == 1
    files = (
        "best.safetensors checkpoints curves.png log.jsonl metrics.json run.json vocabularies.json"
    )
    assert sorted(x.name for x in run.glob("[a-z]*")) == files.split()

    metrics = json.loads(jaxseq_command("evaluate", run, data)[1])
    assert metrics.keys() == json.loads((run / "metrics.json").read_text())["dev"].keys()
    assert metrics["word_error_rate"] < 0.1 if task == "seq2seq" else metrics["accuracy"] > 0.9

    texts = ["blue red", "", "never seen 犬", "two"] * 30
    monkeypatch.setattr(
        "sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO("\n".join(texts).encode())))
    )
    printed = [json.loads(line) for line in jaxseq_command("predict", run)[1].splitlines()]
    assert [" ".join(row["tokens"]) for row in printed] == texts
    predictions, predictor = [row["prediction"] for row in printed], jaxseq.train.load_run(run)
    assert (
        predictions[0]
        == {"tagging": ["long", "short"], "classification": "True", "seq2seq": ["long", "short"]}[
            task
        ]
    )

    assert jaxseq_command("export", run, tmp_path / "model.onnx")[0] == 0
    labels, probabilities = documented["predict"](tmp_path / "model.onnx", texts[:4])
    assert labels == predictions[:4]
    assert_close(chosen(probabilities, labels, predictor), [x["probability"] for x in printed[:4]])


def test_error_rates_count_a_word_once_against_its_closest_target():
    examples = [
        Example(0, [list(word)], list(x))
        for word, x in [("a", "XY"), ("a", "XZ"), ("b", "PQR"), ("c", "M")]
    ]
    task = TASKS["seq2seq"].fit(load_config("cmudict_g2p", ["data.train=x"]), examples)
    scores = task.score(examples, list(map(list, ["XZ", "XZ", "QRS", "M"])))
    assert scores == {"word_error_rate": 1 / 3, "token_error_rate": 2 / 6}


def test_the_quickstart_labels_python():
    config = load_config("quickstart")
    found = {
        "".join(x.tokens): "".join(tag[0] for tag in x.labels)
        for x in read_examples(config.data.train, config)
    }
    assert len(found) > 5000
    assert found["return None"] == "kkkkkkskkkk"
    assert found["i += 1"] == "nsoosn"
