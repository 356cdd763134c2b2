"""Picks a file's reader, and turns its records into tokens for a task."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from jaxseq.train.config import Config, Splitting
from jaxseq.train.errors import UserError
from jaxseq.train.readers import by_line, stdlib, tables, treebanks
from jaxseq.train.readers.lines import Malformed, Record, read_lines

_SUFFIXES = {
    ".conllu": "conllu",
    ".csv": "csv",
    ".tsv": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
_CONLLU_ROW = re.compile(r"\d+(\t[^\t]*){9}")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Example(NamedTuple):
    """Sentences of tokens, and labels: one class, a tag for each token, or a target sequence."""

    line: int
    sentences: list[list[str]]
    labels: list[str]

    @property
    def tokens(self) -> list[str]:
        return [token for sentence in self.sentences for token in sentence]


def read_examples(
    path: str, config: Config, *, labelled: bool = True, file_format: str | None = None
) -> list[Example]:
    """Reads every row of a file, or of standard input if `path` is `-`."""
    try:
        records = _read_records(path, config, labelled, file_format)
        examples = [to_example(record, config, labelled) for record in records]
        if labelled and config.task == "classification":
            _check_spelling(examples)
    except Malformed as error:
        line, cause = error.args
        raise UserError(
            f"{'standard input' if path == '-' else path}, line {line}: {cause}."
        ) from None
    if labelled and not examples:
        raise UserError(f"{path}: there are no examples in it.")
    return examples


def to_example(record: Record, config: Config, labelled: bool) -> Example:
    """Splits a text, unless it is a list of tokens already or, for a document, a list of those."""
    line, text, label = record
    data, is_document = config.data, config.task == "classification"
    nested = is_document and isinstance(text, list) and all(isinstance(x, list) for x in text)
    sentences = [
        _tokens(line, data.text, x, data.text_tokens) for x in (text if nested else [text])
    ]
    length, labels = sum(map(len, sentences)), []
    if labelled and is_document:
        labels = [_string(line, data.label, "" if label is None else label).strip()]
    elif labelled and label is not None:
        labels = _tokens(line, data.label, label, data.label_tokens)
    if labelled and (label is None or "" in labels):
        raise Malformed(line, f"`{data.label}` is missing")
    if (longest := max(length, len(labels), len(sentences))) > data.max_length:
        raise Malformed(line, f"{longest:,} tokens exceed `data.max_length`, {data.max_length:,}")
    if labelled and config.task == "tagging" and len(labels) != length:
        raise Malformed(line, f"there are {length} tokens but {len(labels)} tags")
    return Example(line, sentences, labels)


def _read_records(
    path: str, config: Config, labelled: bool, file_format: str | None
) -> Iterator[Record]:
    if path == stdlib.NAME:
        return stdlib.read_stdlib()
    data, lines = config.data, read_lines(path)
    columns = [data.text, data.label][: 1 + labelled]
    top = list(islice(lines, tables.HEADER_LINES))
    lines = chain(top, lines)
    match file_format := file_format or _format(path, top, config, columns):
        case "csv" | "tsv":
            return tables.read_table(lines, columns, tabs_first=file_format == "tsv")
        case "jsonl":
            return by_line.read_json_lines(lines, columns)
        case "lexicon":
            return by_line.read_lexicon(lines)
        case "conllu":
            read = (
                treebanks.read_documents
                if config.task == "classification"
                else treebanks.read_sentences
            )
            return read(lines, data.label if labelled else None)
    if labelled:
        raise Malformed(
            1, "cannot tell the format; use a suffix such as .csv, or set `data.format`"
        )
    return by_line.read_text(lines)


def _format(path: str, top: list[str], config: Config, columns: list[str]) -> str:
    """Goes by the suffix, then by the config, then by how the file starts."""
    if named := _SUFFIXES.get(Path(path.lower().removesuffix(".gz")).suffix):
        return named
    if config.data.format == "lexicon" or (config.data.format != "auto" and len(columns) > 1):
        return config.data.format
    if any(_CONLLU_ROW.match(line) for line in top):
        return "conllu"
    first = next((line for line in top if line.strip()), "").casefold()
    if first.startswith("{") and f'"{columns[0].casefold()}"' in first:
        return "jsonl"
    # Further down, a line of plain text may well contain the name of one column.
    both = [config.data.text, config.data.label]
    return (
        "csv" if tables.find_header([first], columns) or tables.find_header(top, both) else "text"
    )


class _Spacing(dict[int, str]):
    """Sets apart punctuation, symbols, and the wide characters of scripts that have no spaces."""

    def __missing__(self, code: int) -> str:
        x = chr(code)
        apart = unicodedata.category(x)[0] in "PS" or unicodedata.east_asian_width(x) == "W"
        return self.setdefault(code, f" {x} " if apart else x)


_SPACING = _Spacing()


def _tokens(line: int, name: str, text: Any, splitting: Splitting) -> list[str]:
    if isinstance(text, list):
        return [_string(line, name, token) for token in text]
    text = _string(line, name, text)
    if splitting == "characters":
        return list(text)
    return (text.translate(_SPACING) if splitting == "words" else text).split()


def _string(line: int, name: str, value: Any) -> str:
    if isinstance(value, str) and value.isascii():
        return value
    if not isinstance(value, str | int | float):
        kinds: dict[type, str] = {list: "a list nested too deeply", tuple: "an object"}
        found = kinds.get(type(value), "null")
        raise Malformed(line, f"`{name}` must hold text or numbers, got {found}")
    if _SURROGATE.search(str(value)):
        raise Malformed(line, f"`{name}` has half of a surrogate pair, which is not text")
    return unicodedata.normalize("NFC", str(value))


def _check_spelling(examples: list[Example]) -> None:
    spellings: dict[str, str] = {}
    for line, _, (label,) in examples:
        if (first := spellings.setdefault(label.casefold(), label)) != label:
            raise Malformed(line, f"the labels {first!r} and {label!r} differ only in case")
