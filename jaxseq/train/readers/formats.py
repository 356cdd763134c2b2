"""Decides a file's format, and hands its lines to that format's reader."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

from jaxseq.train.config import Config, Data
from jaxseq.train.readers import by_line, conll, stdlib, tables, treebanks
from jaxseq.train.readers.lines import Malformed, Record, plain, read_lines
from jaxseq.train.readers.tokens import split

_SUFFIXES = {
    ".bio": "conll",
    ".conll": "conll",
    ".conllu": "conllu",
    ".csv": "csv",
    ".dict": "lexicon",
    ".iob": "conll",
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".tsv": "tsv",
}
_CONLLU_LINE = re.compile(
    r"[\d.-]+(\t[^\t]*){9}|# (newdoc$|(newdoc id|newpar id|sent_id|text|generator|global\.\w+) =)"
)
_CONLL_LINE = re.compile(r"(\S+[ \t]+){1,3}(O|[BIES]-\S+)\s*$")
_JSON_START = re.compile(r'\s*(\[\s*$|(\[\s*)?\{\s*"[^"]*"\s*:)')


def read_records(
    path: str,
    config: Config,
    *,
    labelled: bool,
    file_format: str | None,
    trained: Collection[str],
    before_waiting: Callable[[], None] | None,
) -> Iterator[Record]:
    """Yields a file's records as they are read. See `stream_examples` for the arguments."""
    if path == stdlib.NAME:
        return stdlib.read_stdlib()
    data, lines = config.data, read_lines(path, before_waiting)
    columns = [data.text, data.label]
    if not file_format and (file_format := _declared_format(path, data, labelled)) == "conll":
        file_format, lines = _conll_or_conllu(lines)
    elif not file_format:
        file_format, lines = _labelled_format(lines, data) if labelled else _any_format(lines, data)

    def is_target(text: str) -> bool:
        return labelled or not trained or any(x in trained for x in split(text, data.label_tokens))

    match file_format:
        case "csv" | "tsv":
            reread = partial(read_lines, path) if _can_reread(path) else None
            return tables.read_table(
                lines, columns, labelled=labelled, tabs_first=file_format == "tsv", reread=reread
            )
        case "jsonl":
            return by_line.read_json_lines(lines, columns[: 1 + labelled])
        case "lexicon":
            return by_line.read_lexicon(lines, is_target)
        case "conll" if config.task == "classification" and labelled:
            raise Malformed(1, "the format `conll` has a tag for each token, and no classes")
        case "conll":
            return conll.read_conll(lines, labelled, data.max_length)
        case "conllu":
            whole = config.task == "classification"
            read = treebanks.read_documents if whole else treebanks.read_sentences
            return read(lines, data.label if labelled else None, data.max_length)
    if labelled:
        raise Malformed(1, "the format `text` has no labels, so it is for `predict` only")
    return by_line.read_text(lines)


def _can_reread(path: str) -> bool:
    # On some systems, opening /dev/stdin again shares its place in the file.
    return path != "-" and not path.startswith(("/dev/std", "/dev/fd/")) and os.path.isfile(path)


def _declared_format(path: str, data: Data, labelled: bool) -> str | None:
    """Goes by the suffix, then by the config, which describes the files that have labels."""
    if named := _SUFFIXES.get(Path(path.lower().removesuffix(".gz")).suffix):
        return named
    if data.format in ("lexicon", "text") or (labelled and data.format != "auto"):
        return data.format
    return "jsonl" if data.text_tokens == "numbers" else None


def _conll_or_conllu(lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """People give treebanks the suffix `.conll` too. The first word tells them apart."""
    top = []
    for line in islice(lines, tables.HEADER_LINES):
        top.append(line)
        if line.strip() and not line.startswith("#"):
            break
    is_treebank = bool(top) and not top[-1].startswith("#") and _CONLLU_LINE.match(top[-1])
    return "conllu" if is_treebank else "conll", chain(top, lines)


def _labelled_format(lines: Iterator[str], data: Data) -> tuple[str, Iterator[str]]:
    """A file with labels is never plain text, so any line near its top may show its format."""
    top = list(islice(lines, tables.HEADER_LINES))
    if found := next(filter(None, (_format_of(line, data) for line in top)), None):
        return found, chain(top, lines)
    if not any(map(str.strip, top)):
        raise Malformed(1, "the file is empty")
    raise Malformed(
        1,
        f"cannot tell the format, and no header names `{data.text}` and `{data.label}`; "
        "use a suffix such as .csv, --format, or `data.format`",
    )


def _any_format(lines: Iterator[str], data: Data) -> tuple[str, Iterator[str]]:
    """Input to `predict` is plain text, unless its first line leaves no doubt that it is not."""
    first = list(islice(lines, 1))
    found = _format_of(first[0], data) if first else None
    lines = chain(first, lines)
    if found == "csv":  # People write `Label, text` too, but only programs write `label,text`.
        cells = {cell.strip('"') for cell in re.split(f"[{tables.SEPARATORS}\n]", first[0])}
        found = found if {data.text, data.label} <= cells else None
    return (found, lines) if found else ("text", _refuse_doubt(lines, data))


def _refuse_doubt(lines: Iterator[str], data: Data) -> Iterator[str]:
    """Passes on plain text, unless a line near the top looks like the start of another format."""
    is_first = True
    for number, line in enumerate(islice(lines, tables.HEADER_LINES), 1):
        found = _format_of(line, data)
        if is_first and not found:
            is_header = tables.names_columns(line, [data.text])
            found = "jsonl" if _JSON_START.match(line) else "csv" if is_header else None
        if not found and data.format == "conll" and _CONLL_LINE.match(line):
            found = "conll"
        if found:
            raise Malformed(
                number, f"this may be {found} or plain text; pass --format {found} or --format text"
            )
        is_first = is_first and not line.strip()
        yield line
    yield from lines


def _format_of(line: str, data: Data) -> str | None:
    if _CONLLU_LINE.match(line):
        return "conllu"
    if line.startswith(conll.DOCUMENT_START):
        return "conll"
    if _JSON_START.match(line) and f'"{plain(data.text)}"' in plain(line):
        return "jsonl"
    return "csv" if tables.names_columns(line, [data.text, data.label]) else None
