"""A token on each line, its tag in the last column, and blank lines between sentences."""

import re
from collections.abc import Iterator

from jaxseq.train.readers.lines import Malformed, Record, check_length

DOCUMENT_START = "-DOCSTART-"
_COMMENT = re.compile(r"#+ [^=]*\w ?=")  # `#` alone is a token, and so is a hashtag.
_CELL = re.compile(r"[^ \t]+")  # Other white space, such as a no-break space, can be a token.


def read_conll(lines: Iterator[str], labelled: bool, limit: int) -> Iterator[Record]:
    """Yields each sentence's tokens, with their tags if `labelled`."""
    has_checked = False
    for line, rows in _sentences(lines, labelled, limit):
        tokens = [row[0] for row in rows]
        if not has_checked and len(rows) > 1:
            numbers = [str(number) for number in range(len(rows) + 1)]
            if len(rows[0]) > 2 and tokens in (numbers[:-1], numbers[1:]):
                raise Malformed(line, "the first column numbers the tokens; remove it")
            has_checked = True
        yield Record(line, tokens, [row[-1] for row in rows] if labelled else None)


def _sentences(
    lines: Iterator[str], labelled: bool, limit: int
) -> Iterator[tuple[int, list[list[str]]]]:
    rows: list[list[str]] = []
    start, first = 0, None
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith(DOCUMENT_START):
            if rows:
                yield start, rows
            rows = []
        elif rows or not _COMMENT.match(line):
            cells = _cells(number, line)
            if labelled and len(cells) < 2:
                raise Malformed(number, "expected a token and its tag, with a space or tab between")
            first = first or (number, len(cells))
            if len(cells) != first[1]:
                raise Malformed(
                    number, f"there are {len(cells)} columns, but line {first[0]} has {first[1]}"
                )
            start = start if rows else number
            rows.append(cells)
            check_length(start, len(rows), limit)
    if rows:
        yield start, rows


def _cells(number: int, line: str) -> list[str]:
    """The token ends at the first tab or, if there is none, at the first space."""
    token, tab, rest = line.rstrip(" \t\n").partition("\t")
    if not tab:
        return _CELL.findall(token)
    if not (token := token.strip(" ")):
        raise Malformed(number, "there is no token before the tab")
    return [token, *_CELL.findall(rest)]
