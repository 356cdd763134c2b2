"""Turns a file's records into tokens and labels for a task."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from jaxseq.train.config import Config
from jaxseq.train.entities import is_entity_tag
from jaxseq.train.errors import UserError
from jaxseq.train.readers.formats import read_records
from jaxseq.train.readers.labels import WAY_OUT, Spellings, is_number
from jaxseq.train.readers.lines import Malformed, Record, check_length, file_name
from jaxseq.train.readers.series import to_frames
from jaxseq.train.readers.tokens import to_string, to_tokens

# What a list of tags becomes when pandas writes it into a cell.
_PRINTED_LIST = re.compile(r"""\[(['"].*['"]|\d+(,? \d+|,\d+)+)\]""", re.DOTALL)
_TOTAL = re.compile(r"((grand ?)?totals?|sum):?", re.IGNORECASE)


class Example(NamedTuple):
    """Sentences of tokens, and labels: one class, a tag for each token, or a target sequence.

    A token is a string or, in a series, a list of floats.
    """

    line: int
    sentences: list[list[Any]]
    labels: list[str]

    @property
    def tokens(self) -> list[Any]:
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
    with naming(path):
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
    if labelled and len(examples) > 1 and not any(example.tokens for example in examples):
        raise UserError(f"{file_name(path)}: `{config.data.text}` is empty in every example.")
    checks = {"classification": _check_numbered_classes, "tagging": _check_entity_tags}
    if labelled and config.task in checks and not config.data.exact_labels:
        with naming(path):
            checks[config.task](examples, trained)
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
    """Splits a record's text into tokens, and reads its labels if it is `labelled`."""
    (line, text, label), data = record, config.data
    sentences = _sentences(line, text, config)
    length = sum(map(len, sentences))
    labels = _labels(line, label, config) if labelled else []
    check_length(line, max(length, len(labels), len(sentences)), data.max_length)
    if labelled and config.task == "tagging" and len(labels) != length:
        raise Malformed(line, f"there are {length} tokens but {len(labels)} tags")
    return Example(line, sentences, labels)


def _sentences(line: int, text: Any, config: Config) -> list[list[Any]]:
    """Splits a text, unless it is a list of tokens already or, for a document, a list of those."""
    data, is_document = config.data, config.task == "classification"
    if data.text_tokens == "numbers":
        return [to_frames(line, data.text, text)]
    nested = is_document and isinstance(text, list) and all(isinstance(x, list) for x in text)
    parts = text if nested else [text]
    if any(isinstance(token, float) for x in parts if isinstance(x, list) for token in x):
        raise Malformed(
            line,
            f"`{data.text}` is a list of floating-point numbers, not of tokens; "
            'for a series, set `data.text_tokens` to "numbers"',
        )
    return [to_tokens(line, data.text, x, data.text_tokens) for x in parts]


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
        if (
            not words
            and example is examples[-1]
            and _TOTAL.fullmatch("".join(map(str, example.tokens)))
        ):
            raise Malformed(example.line, f"this looks like a row of totals; {WAY_OUT}")


def _check_entity_tags(examples: list[Example], trained: Collection[str]) -> None:
    """A header, a title or a typo would otherwise be a tag, and no spans would be scored."""
    counts = Counter(label for example in examples for label in example.labels)
    others = {label for label in counts if not is_entity_tag(label)}
    has_entities = any(label.startswith(("B-", "I-")) for label in counts)
    if has_entities and all(counts[x] == 1 and x not in trained and x[1:2] != "-" for x in others):
        for example in examples:
            for label in others.intersection(example.labels):
                raise Malformed(
                    example.line,
                    f"the tag {label[:80]!r} is not `O`, and has no prefix such as `B-`; {WAY_OUT}",
                )


def check_all(path: str, examples: Iterable[Example], check: Callable[[Example], None]) -> None:
    """Runs a further check, which may raise `Malformed`, on examples from a file."""
    with naming(path):
        for example in examples:
            check(example)


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Turns `Malformed` into an error for users, which names the file."""
    try:
        yield
    except Malformed as error:
        raise UserError("{}, line {}: {}.".format(file_name(path), *error.args)) from None
