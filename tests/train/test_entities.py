"""Spans, their scores, and the probabilities of a CRF's tags."""

import itertools

import jax
import numpy as np
import pytest

import jaxseq
from jaxseq.train.config import load_config
from jaxseq.train.entities import are_entity_tags, find_spans
from jaxseq.train.plots import confusion_matrix
from jaxseq.train.readers import Example
from jaxseq.train.tasks import TASKS
from jaxseq.train.tasks.tagging import crf_marginals
from tests.helpers import assert_close, normal, ragged

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("tags", "spans"),
    [
        ("B-A I-A O B-A B-A", [("A", 0, 2), ("A", 3, 4), ("A", 4, 5)]),
        ("I-A I-A B-A I-B O I-B", [("A", 0, 2), ("A", 2, 3), ("B", 3, 4), ("B", 5, 6)]),
        ("S-A B-A I-A E-A E-A I-A", [("A", 0, 1), ("A", 1, 4), ("A", 4, 5), ("A", 5, 6)]),
        ("B-x-y I-x-y S-x-y I-x-y", [("x-y", 0, 2), ("x-y", 2, 3), ("x-y", 3, 4)]),
        ("B I O I", [("_", 0, 2), ("_", 3, 4)]),
        ("", []),
    ],
)
def test_spans_in_each_scheme(tags, spans):
    assert find_spans(tags.split()) == spans


def test_other_tags_are_not_entities():
    assert not any(map(are_entity_tags, (["S", "O"], ["O"], ["INTJ", "B-A"], ["U-A", "B-A", "O"])))


def test_spans_are_scored_whole_and_within_their_sentence():
    true, found = ["B-A I-A O B-B", "I-B O", "B-A"], ["B-A O O B-B", "I-B B-C", "O"]
    examples = [Example(0, [["word"] * len(x.split())], x.split()) for x in true]
    task = TASKS["tagging"].fit(load_config("ner_conll", ["data.train=x"]), examples)
    assert task.main_metric == "span_f1"
    assert task.score(examples, [x.split() for x in found]) == pytest.approx(
        {"span_f1": 0.5, "span_precision": 0.5, "span_recall": 0.5, "accuracy": 4 / 7}
        | {"macro_f1": 1 / 3}
    )
    ids = jaxseq.Ragged(task.labels.encode(examples[0].labels), [4])
    (answer,) = task.read(examples[:1], ids, np.full((4, 5), 0.2), None)
    assert answer["spans"] == [
        {"label": "A", "start": 0, "end": 2, "text": "word word"},
        {"label": "B", "start": 3, "end": 4, "text": "word"},
    ]


def test_the_confusion_matrix_has_a_row_for_each_true_label():
    labels, counts = confusion_matrix([("a", "b"), ("b", "b"), ("b", "c")])
    assert (labels, counts.tolist()) == (["b", "a", "c"], [[1, 0, 1], [1, 0, 0], [0, 0, 0]])
    labels, counts = confusion_matrix([(str(n), str(n)) for n in range(150)])
    assert (labels[-1], counts.shape, counts[-1, -1]) == ("(51 others)", (100, 100), 51)


def test_a_crfs_marginals_sum_over_every_path():
    crf, x = jaxseq.CRFParams(normal(0, 3, 3), normal(1, 3), normal(2, 3)), ragged(3, [4, 0, 1], 3)
    expected = []
    for scores in filter(len, x.to_list()):
        totals, places = np.zeros(scores.shape), np.arange(len(scores))
        for path in map(np.array, itertools.product(range(3), repeat=len(scores))):
            moves = crf.start[path[0]] + crf.transitions[path[:-1], path[1:]].sum()
            totals[places, path] += np.exp(moves + crf.end[path[-1]] + scores[places, path].sum())
        expected += list(totals / totals.sum(1, keepdims=True))
    assert_close(jax.jit(crf_marginals)(crf, x), np.array(expected))
