"""Turns a file's records into tokens and labels for a task."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from jaxseq.train.config import Config
from jaxseq.train.errors import UserError
from jaxseq.train.readers.formats import read_records
from jaxseq.train.readers.labels import WAY_OUT, Spellings, is_number
from jaxseq.train.readers.lines import Malformed, Record, check_length, file_name
from jaxseq.train.readers.tokens import to_string, to_tokens

# What a list of tags becomes when pandas writes it into a cell.
_PRINTED_LIST = re.compile(r"""\[(['"].*['"]|\d+(,? \d+|,\d+)+)\]""", re.DOTALL)
_TOTAL = re.compile(r"((grand ?)?totals?|sum):?", re.IGNORECASE)


class Example(NamedTuple):
    """Sentences of tokens, and labels: one class, a tag for each token, or a target sequence."""

    line: int
    sentences: list[list[str]]
    labels: list[str]

    @property
    def tokens(self) -> list[str]:
        return [token for sentence in self.sentences for token in sentence]


def stream_examples(
    path: str,
    config: Config,
    *,
    labelled: bool = True,
    file_format: str | None = None,
    trained: Collection[str] = (),
    before_waiting: Callable[[], None] | None = None,
) -> Iterator[Example]:
    """Yields the examples of a file, or of standard input if `path` is `-`, as they are read.

    Args:
        path: The file.
        config: Names the columns, and says how texts split.
        labelled: Whether to read labels, which every example must then have.
        file_format: Overrides the suffix and the config.
        trained: The labels of the training set, whose spelling this file's labels take.
        before_waiting: Called whenever a pipe has nothing more to give yet.
    """
    spellings = Spellings(config, trained)
    with _naming(path):
        for record in read_records(
            path,
            config,
            labelled=labelled,
            file_format=file_format,
            trained=trained,
            before_waiting=before_waiting,
        ):
            line, sentences, labels = to_example(record, config, labelled)
            yield Example(line, sentences, spellings.settle(line, labels))


def read_examples(
    path: str,
    config: Config,
    *,
    labelled: bool = True,
    file_format: str | None = None,
    trained: Collection[str] = (),
) -> list[Example]:
    """Reads every example of a file. The arguments are those of `stream_examples`."""
    examples = list(
        stream_examples(path, config, labelled=labelled, file_format=file_format, trained=trained)
    )
    if labelled and not examples:
        raise UserError(f"{file_name(path)}: there are no examples in it.")
    if labelled and config.task == "classification" and not config.data.exact_labels:
        with _naming(path):
            _check_numbered_classes(examples, trained)
    return examples


def read_held_out(
    path: str, config: Config, trained: Collection[str], *, file_format: str | None = None
) -> list[Example]:
    """Reads a file to score a model on, unless no model of the `trained` labels could score."""
    examples = read_examples(path, config, file_format=file_format, trained=trained)
    labels = {label for example in examples for label in example.labels}
    if labels and labels.isdisjoint(trained):
        found, known = (", ".join(repr(x[:30]) for x in sorted(y)[:5]) for y in (labels, trained))
        raise UserError(
            f"{file_name(path)}: none of its labels ({found}) occurs in training ({known})."
        )
    return examples


def to_example(record: Record, config: Config, labelled: bool) -> Example:
    """Splits a text, unless it is a list of tokens already or, for a document, a list of those."""
    line, text, label = record
    data, is_document = config.data, config.task == "classification"
    nested = is_document and isinstance(text, list) and all(isinstance(x, list) for x in text)
    parts = text if nested else [text]
    if any(isinstance(token, float) for x in parts if isinstance(x, list) for token in x):
        raise Malformed(line, f"`{data.text}` is a list of floating-point numbers, not of tokens")
    sentences = [to_tokens(line, data.text, x, data.text_tokens) for x in parts]
    length = sum(map(len, sentences))
    labels = _labels(line, label, config) if labelled else []
    check_length(line, max(length, len(labels), len(sentences)), data.max_length)
    if labelled and config.task == "tagging" and len(labels) != length:
        raise Malformed(line, f"there are {length} tokens but {len(labels)} tags")
    return Example(line, sentences, labels)


def _labels(line: int, label: object, config: Config) -> list[str]:
    name = config.data.label
    if label is None:
        labels = [""]
    elif config.task == "classification":
        labels = [to_string(line, name, label).strip()]
    elif isinstance(label, str) and _PRINTED_LIST.fullmatch(label) and config.task == "tagging":
        raise Malformed(line, f"`{name}` is a list printed as text; save lists as JSON Lines")
    else:
        labels = to_tokens(line, name, label, config.data.label_tokens)
    if "" in labels:
        raise Malformed(line, f"`{name}` is missing")
    return labels


def _check_numbered_classes(examples: list[Example], trained: Collection[str]) -> None:
    """A spreadsheet's row of units or totals would otherwise be a class with one example."""
    counts = Counter(example.labels[0] for example in examples)
    words = [label for label in counts if not is_number(label)]
    for example in examples:
        (label,) = example.labels
        if counts[label] > 1 or label in trained:
            continue
        if words == [label] and len(counts) > 2:
            raise Malformed(example.line, f"only the label {label[:80]!r} is no number; {WAY_OUT}")
        if not words and example is examples[-1] and _TOTAL.fullmatch("".join(example.tokens)):
            raise Malformed(example.line, f"this looks like a row of totals; {WAY_OUT}")


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise UserError("{}, line {}: {}.".format(file_name(path), *error.args)) from None
