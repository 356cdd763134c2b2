"""`predict` and `evaluate`, on one trained classifier."""

import json
import os
import queue
import threading

import pytest

from jaxseq.train import load_run
from jaxseq.train.readers import Example
from jaxseq.train.streaming import answer_in_chunks

PIPED = {
    "text": ["red\n", "blue\n"],
    "csv": ["id,text\n1,red\n", '2,"blue\n"\n'],
    "tsv": ['id\ttext\n1\t"red"\n', "2\tblue\n"],
    "jsonl": ['{"text": "red"}\n', '{"text": "blue"}\n'],
    "lexicon": ["red\n", "blue  X\n"],
}


@pytest.fixture(scope="module")
def task(training):
    return load_run(training[3]).task


@pytest.mark.parametrize("file_format", [None, *PIPED])
@pytest.mark.quick
def test_each_line_of_a_pipe_is_answered_before_the_next_comes(file_format, task, monkeypatch):
    reading, writing = os.pipe()
    chunks = queue.Queue()
    with open(reading) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        reader = threading.Thread(
            target=answer_in_chunks, args=("-", task, file_format, chunks.put)
        )
        reader.start()
        try:
            for lines, word in zip(PIPED[file_format or "text"], ["red", "blue"], strict=True):
                os.write(writing, lines.encode())
                assert [x.tokens for x in chunks.get(timeout=60)] == [[word]]
        finally:
            os.close(writing)
            reader.join()


@pytest.mark.parametrize(
    ("line", "count"), [("a b", 5000), ("a" * 100_000, 30)], ids=["short", "long"]
)
def test_a_file_is_answered_in_chunks(line, count, task, tmp_path):
    (path := tmp_path / "texts.txt").write_text(f"{line}\n" * count)
    chunks: list[list[Example]] = []
    answer_in_chunks(str(path), task, None, chunks.append)
    assert [x.line for chunk in chunks for x in chunk] == list(range(1, count + 1))
    assert max(map(len, chunks)) < count / 2


def test_predict_answers_up_to_a_bad_line_and_prints_no_control_codes(run, jaxseq_command):
    word = "\x9b2J\x1b[2J\u2028"
    (path := run / "texts.jsonl").write_text(json.dumps({"text": [word]}) + "\n{")
    status, output, errors = jaxseq_command("predict", run, path)
    assert (status, "line 2: not valid JSON" in errors) == (1, True)
    assert output.rstrip("\n").isprintable()
    assert json.loads(output)["tokens"] == [word]


def test_evaluate_scores_labels_by_what_they_mean(run):
    predictor, path = load_run(run), run / "test.csv"
    path.write_text("text,label\nred,TRUE\nblue,false\nred,true\nten,unseen\n")
    assert predictor.evaluate(path)["accuracy"] == 0.75
    path.write_text("text,label\nred,1\nblue,0\n")
    with pytest.raises(ValueError, match=r"none of its labels \('0', '1'\) occurs in training"):
        predictor.evaluate(path)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_result_that_cannot_be_printed_is_a_failure(run, jaxseq_command, monkeypatch):
    (path := run / "texts.txt").write_text("red\n")
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", full)
        status, _, errors = jaxseq_command("predict", run, path)
    assert (status, "No space left" in errors) == (1, True)


def test_a_classifier_ranks_its_labels(run, jaxseq_command):
    (path := run / "texts.txt").write_text("red\nten\n")
    rows = map(json.loads, jaxseq_command("predict", run, path, "--top-k", "5")[1].splitlines())
    answers = load_run(run).predict_with_scores(["red", "ten"], top_k=5)
    assert list(rows) == [{"line": line} | answer for line, answer in enumerate(answers, 1)]
    assert [[x["label"] for x in answer["top"]] for answer in answers] == [
        ["True", "False"],
        ["False", "True"],
    ]
    for answer in answers:
        best, other = (x["probability"] for x in answer["top"])
        assert (answer["probability"], other) == (best, pytest.approx(1 - best, abs=1e-6))
    assert "at least 1" in jaxseq_command("predict", run, path, "--top-k", "0")[2]


def test_evaluate_shows_each_label(run, jaxseq_command):
    (path := run / "test.csv").write_text("text,label\nred,True\nred,False\nten,False\nten,猫$^$\n")
    picture = run / "confusion.png"
    _, output, errors = jaxseq_command("evaluate", run, path, "--by-label", "--confusion", picture)
    metrics, *table = output.splitlines()
    assert (json.loads(metrics)["macro_f1"], errors) == (pytest.approx((1 / 2 + 2 / 3) / 3), "")
    assert list(map(str.split, table)) == [
        ["label", "precision", "recall", "f1", "support"],
        ["False", "0.5000", "0.5000", "0.5000", "2"],
        ["True", "0.5000", "1.0000", "0.6667", "1"],
        ["猫$^$", "0.0000", "0.0000", "0.0000", "1"],
    ]
    assert picture.read_bytes().startswith(b"\x89PNG")
