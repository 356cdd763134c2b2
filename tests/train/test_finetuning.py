"""Fine-tuning a tiny random checkpoint, with Transformers as the oracle."""

import json
import shutil

import jax
import numpy as np
import pytest
import tokenizers

from jaxseq import Ragged
from jaxseq.train import load_run
from jaxseq.train.config import load_config
from jaxseq.train.inputs.pieces import Pieces
from jaxseq.train.network import PRETRAINED, published_weights
from jaxseq.train.readers import Example
from jaxseq.train.tasks import TASKS
from tests.helpers import assert_close
from tests.models.tiny import save_tiny
from tests.oracle import torch
from tests.train.conftest import chosen, rows

PIECES = "[PAD] [UNK] [CLS] [SEP] [MASK] red blue t ##wo ##en na ##i ##ve 猫 ' s"
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


@pytest.fixture
def checkpoint(tmp_path):
    """A folder, and its model in Transformers. It has 14 positions."""
    model = save_tiny("BertModel", tmp_path / "bert", num_hidden_layers=1, **NO_DROPOUT)
    (tmp_path / "bert" / "vocab.txt").write_text(PIECES.replace(" ", "\n"))
    return tmp_path / "bert", model


def fit(name, folder, *settings):
    config = load_config(name, ["data.train=x", f"model.pretrained={folder}", *settings])
    return TASKS[config.task].fit(config, [Example(1, [["red"]], ["a"])])


def test_each_word_gets_the_state_of_its_first_piece(checkpoint):
    inputs = fit("finetune_tagger", checkpoint[0], "model.truncate=true").inputs
    short, long = ["Two's", "\N{SOFT HYPHEN}", "naïve", "red"], ["red", *["ten"] * 6, "blue"]
    fields = [inputs.encode(Example(1, [words], [])) for words in (long, [], short)]
    batch = {
        name: Ragged.from_list([x[name] for x in fields], depth=depth)
        for name, depth in inputs.depths.items()
    }

    def theirs(pieces):
        ids = [PIECES.split().index(x) for x in f"[CLS] {pieces} [SEP]".split()]
        return checkpoint[1](torch.tensor([ids]))[0][0].detach().numpy()

    first, second = theirs("red" + " t ##en" * 5 + " t"), theirs("##en blue")
    expected = [
        np.concatenate([first[[1, 2, 4, 6, 8, 10, 12]], second[[2]]]),
        np.zeros((0, 16)),
        theirs("t ##wo ' s na ##i ##ve red")[[1, 5, 5, 8]],
    ]
    assert_close(jax.jit(lambda x: inputs.start(x, None))(batch).to_list(), expected)


def test_a_classifier_reads_the_start_of_a_text_that_is_cut(checkpoint):
    inputs = fit("finetune_classifier", checkpoint[0], "model.truncate=true").inputs
    inputs.check(example := Example(1, [["red"] * 12, ["blue"]], []))
    assert [x.tolist() for x in inputs.encode(example)["tokens"]] == [[2, *[5] * 12, 3]]


def test_byte_pairs_see_the_spaces_between_words():
    model = tokenizers.implementations.ByteLevelBPETokenizer(
        {"<s>": 0, "</s>": 1, "a": 2, "b": 3, "Ġ": 4, "Ġa": 5}, [("Ġ", "a")]
    )
    model.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
    assets = {"tokenizer": json.loads(model.to_str()), "pretrained": {"max_length": 9}}
    inputs = Pieces(load_config("finetune_tagger", ["data.train=x"]), 1, assets=assets)
    fields = inputs.encode(Example(1, [["ab", "a", "b"]], []))
    assert fields["tokens"][0].tolist() == [0, 2, 3, 5, 4, 3, 1]
    assert fields["starts"].tolist() == [1, 3, 5]


@pytest.mark.parametrize("task", ["classification", "tagging"])
def test_a_run_predicts_and_exports_without_its_checkpoint(
    task, checkpoint, tmp_path, jaxseq_command, documented
):
    name = "finetune_tagger" if task == "tagging" else "finetune_classifier"
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows(task))))
    rates = "train.learning_rate=0.1", "train.pretrained_learning_rate=0.01", "train.batch_size=16"
    run, settings = tmp_path / "run", [f"data.train={data}", f"model.pretrained={checkpoint[0]}"]
    status, _, errors = jaxseq_command("train", name, "--out", run, "--set", *settings, *rates)
    assert (status, errors) == (0, "")
    start = published_weights(fit(name, checkpoint[0]))
    shutil.rmtree(checkpoint[0])

    predictor, texts = load_run(run), ["blue Red", "", "never two's 猫"]
    assert predictor.evaluate(data)["accuracy"] > 0.9
    # Adam moves a weight by about its rate at each step, and the mean rate is half the peak.
    steps = json.loads((run / "metrics.json").read_text())["train"]["steps"]
    moved = [np.abs(predictor.weights[x] - start[x]).max() for x in start]
    assert 0 < max(moved) < 0.01 * steps
    assert start.keys() == {x for x in predictor.weights if x.startswith(PRETRAINED)}

    answers = predictor.predict_with_scores(texts)
    model = tmp_path / "model.onnx"
    assert jaxseq_command("export", run, model)[0] == 0
    labels, probabilities = documented["predict"](model, texts, documented["encode_pieces"])
    assert labels == [x["prediction"] for x in answers]
    assert_close(chosen(probabilities, labels, predictor), [x["probability"] for x in answers])

    (path := tmp_path / "long.txt").write_text("red\n" + "two " * 7)
    status, output, errors = jaxseq_command("predict", run, path)
    assert (status, output.count("\n")) == (1, 1)
    assert "long.txt, line 2: the text is too long: it has 16 pieces" in errors


def test_training_refuses_a_long_text_or_a_missing_checkpoint(checkpoint, tmp_path, jaxseq_command):
    (data := tmp_path / "a.csv").write_text(f"text,label\nred,a\n{'two ' * 7},b\n")
    command = (
        "train",
        "finetune_classifier",
        "--out",
        tmp_path / "run",
        "--set",
        f"data.train={data}",
    )
    for folder, message in (checkpoint[0], "a.csv, line 3"), (tmp_path / "absent", "no folder"):
        status, _, errors = jaxseq_command(*command, f"model.pretrained={folder}")
        assert (status, message in errors, (tmp_path / "run").exists()) == (1, True, False)
