"""CoNLL-U, by sentence or by document."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxseq.train.readers.lines import Malformed, Record, plain

COLUMNS = "id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # Multiword tokens and empty nodes.


class _Sentence(NamedTuple):
    line: int
    comments: dict[str, str]
    words: list[list[str]]


def read_sentences(lines: Iterator[str], label: str | None) -> Iterator[Record]:
    """Yields each sentence's words, with the column `label`."""
    if label is not None and plain(label) not in COLUMNS:
        raise Malformed(1, f"`data.label` is `{label}`, but the columns are {', '.join(COLUMNS)}")
    column = None if label is None else COLUMNS.index(plain(label))
    for line, _, words in _sentences(lines):
        tags = None if column is None else [word[column] for word in words]
        if tags and label and plain(label) == "upos" and "_" in tags:
            raise Malformed(line, f"word {tags.index('_') + 1} of this sentence has no `{label}`")
        yield Record(line, [word[1] for word in words], tags)


def read_documents(lines: Iterator[str], label: str | None) -> Iterator[Record]:
    """Yields each document's sentences, with its comment `label`.

    `genre` defaults to the first part of `# newdoc id`, which is where EWT keeps it.
    """
    documents: list[list[_Sentence]] = []
    for sentence in _sentences(lines):
        if sentence.comments.keys() & {"newdoc", "newdoc id"}:
            documents.append([])
        elif not documents:
            raise Malformed(sentence.line, "a document must start with a `# newdoc` comment")
        documents[-1].append(sentence)
    for document in documents:
        line, comments, _ = document[0]
        comments.setdefault("genre", comments.get("newdoc id", "").partition("-")[0])
        text = [[word[1] for word in sentence.words] for sentence in document]
        yield Record(line, text, None if label is None else comments.get(plain(label)))


def _sentences(lines: Iterator[str]) -> Iterator[_Sentence]:
    sentence = _Sentence(0, {}, [])
    for number, line in enumerate(lines, 1):
        line = line.strip()
        cells = line.split("\t")
        if sentence.words and (not line or line.startswith("#") or cells[0] == "1"):
            yield sentence
            sentence = _Sentence(0, {}, [])
        if line.startswith("#"):
            key, _, value = line[1:].partition("=")
            sentence.comments[plain(key)] = value.strip()
        elif line and len(cells) != len(COLUMNS):
            raise Malformed(number, f"a word needs 10 columns between tabs, got {len(cells)}")
        elif cells[0] == str(len(sentence.words) + 1):
            sentence.words.append(cells)
            sentence = sentence if sentence.line else sentence._replace(line=number)
        elif line and not _NOT_A_WORD.fullmatch(cells[0]):
            raise Malformed(
                number, f"expected word {len(sentence.words) + 1}, got {cells[0][:20]!r}"
            )
    if sentence.words:
        yield sentence
