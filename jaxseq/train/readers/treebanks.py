"""CoNLL-U, by sentence or by document."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxseq.train.readers.lines import Malformed, Record, check_length, plain

COLUMNS = "id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"
OPTIONAL_COLUMNS = "form", "lemma", "feats", "misc"
"""Those in which `_` is a value, such as no features, and not a gap in the annotation."""
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # Multiword tokens and empty nodes.
_NEW_DOCUMENT = {"newdoc", "newdoc id"}


class _Sentence(NamedTuple):
    line: int
    comments: dict[str, str]
    words: list[list[str]]


def read_sentences(lines: Iterator[str], label: str | None, limit: int) -> Iterator[Record]:
    """Yields each sentence's words, with the column `label`."""
    if label is not None and plain(label) not in COLUMNS:
        raise Malformed(1, f"`data.label` is `{label}`, but the columns are {', '.join(COLUMNS)}")
    column = None if label is None else COLUMNS.index(plain(label))
    for line, _, words in _sentences(lines, set(), limit):
        tags = None if column is None else [word[column].strip() for word in words]
        yield Record(line, [word[1] for word in words], tags)


def read_documents(lines: Iterator[str], label: str | None, limit: int) -> Iterator[Record]:
    """Yields each document's sentences, with its comment `label`.

    `genre` defaults to what precedes the first dash of `# newdoc id`, where EWT keeps it.
    """
    document, length = None, 0
    for line, comments, words in _sentences(lines, _NEW_DOCUMENT | {plain(label or "")}, limit):
        if comments.keys() & _NEW_DOCUMENT:
            if document:
                yield document
            genre, dash, _ = comments.get("newdoc id", "").partition("-")
            comments.setdefault("genre", genre if dash else "")
            document = Record(line, [], None if label is None else comments.get(plain(label)))
            length = 0
        elif document is None:
            raise Malformed(line, "a document must start with a `# newdoc` comment")
        document.text.append([word[1] for word in words])
        check_length(document.line, length := length + len(words), limit)
    if document:
        yield document


def _sentences(lines: Iterator[str], keys: set[str], limit: int) -> Iterator[_Sentence]:
    """Yields each sentence, with those of its comments that `keys` names."""
    sentence = _Sentence(0, {}, [])
    for number, line in enumerate(lines, 1):
        line = line.strip()
        cells = line.split("\t")
        if sentence.words and (not line or line.startswith("#") or cells[0] == "1"):
            yield sentence
            sentence = _Sentence(0, {}, [])
        if line.startswith("#"):
            key, _, value = line[1:].partition("=")
            if plain(key) in keys:
                sentence.comments[plain(key)] = value.strip()
        elif line and len(cells) != len(COLUMNS):
            raise Malformed(number, f"a word needs 10 columns between tabs, got {len(cells)}")
        elif cells[0] == str(len(sentence.words) + 1):
            sentence.words.append(cells)
            sentence = sentence if sentence.line else sentence._replace(line=number)
            check_length(sentence.line, len(sentence.words), limit)
        elif line and not _NOT_A_WORD.fullmatch(cells[0]):
            raise Malformed(
                number, f"expected word {len(sentence.words) + 1}, got {cells[0][:20]!r}"
            )
    if sentence.words:
        yield sentence
