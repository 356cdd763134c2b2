"""`predict` and `evaluate`, on one trained classifier."""

import json
import os
import queue
import random
import threading

import pytest

from jaxseq.train import load_run
from jaxseq.train.readers import Example
from jaxseq.train.shapes import Shapes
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


def test_a_long_stream_compiles_few_shapes():
    shapes, rng, chosen = Shapes(least=32), random.Random(0), set()
    for _ in range(300):
        rows = [{"ids": [0] * rng.randrange(60)} for _ in range(rng.randrange(1, 129))]
        slots, capacity = shapes.choose(rows, {"ids": 1}, len(rows))
        assert capacity["ids"][0] >= max(len(row["ids"]) for row in rows)
        chosen.add((slots, *capacity["ids"]))
    assert len(chosen) < 10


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
