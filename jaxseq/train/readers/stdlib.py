"""Data that every Python has: lines of its standard library, each character labelled."""

import importlib.util
import io
import keyword
import tokenize
from collections.abc import Iterator
from typing import Any

from jaxseq.train.readers.lines import Record

NAME = "builtin:stdlib"
_MODULES = "argparse calendar csv difflib fractions gzip pprint shutil tarfile textwrap tokenize"
_KINDS = {
    "NAME": "name",
    "NUMBER": "number",
    "STRING": "string",
    "COMMENT": "comment",
    "OP": "operator",
}


def read_stdlib() -> Iterator[Record]:
    """Yields each distinct line that can be labelled without seeing the others."""
    lines: dict[str, list[str]] = {}
    for module in _MODULES.split():
        spec: Any = importlib.util.find_spec(module)
        lines.update(_label(spec.loader.get_source(module)))
    return (
        Record(number, list(text), tags) for number, (text, tags) in enumerate(lines.items(), 1)
    )


def _label(source: str) -> Iterator[tuple[str, list[str]]]:
    lines = source.split("\n")
    tags = {row: ["space"] * len(line) for row, line in enumerate(lines, 1)}
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        (row, start), (last_row, end), name = token.start, token.end, tokenize.tok_name[token.type]
        # Python versions disagree about the inside of an f-string.
        if row != last_row or "STRING_" in name or token.string.startswith(('f"', "f'")):
            for skipped in range(row, last_row + 1):
                tags.pop(skipped, None)
        elif row in tags and name in _KINDS:
            kind = "keyword" if keyword.iskeyword(token.string) else _KINDS[name]
            tags[row][start:end] = [kind] * (end - start)
    for row, labels in tags.items():
        if text := lines[row - 1].lstrip():
            yield text, labels[-len(text) :]
