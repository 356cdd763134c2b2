"""A file's lines, and the records that each format makes of them."""

import contextlib
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from jaxseq.train.errors import UserError

MAX_LINE = 1_000_000
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")


class Record(NamedTuple):
    """A text and its label as a file holds them: strings, lists, or `None` for no label."""

    line: int
    text: Any
    label: Any


class Malformed(Exception):
    """Raised with a line number and a cause, by code that does not know the file's name."""


def read_lines(path: str) -> Iterator[str]:
    """Yields the lines of a UTF-8 file, gzipped or not, or of standard input if `path` is `-`."""
    try:
        with contextlib.ExitStack() as stack:
            raw: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = stack.enter_context(gzip.open(raw))
            text = io.TextIOWrapper(raw, "utf-8-sig", "surrogateescape")
            stack.callback(text.detach)
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE + 1), ""), 1):
                if _NOT_UTF8.search(line):
                    raise Malformed(
                        number, "this is not UTF-8 text, or it has a NUL; save it as UTF-8"
                    )
                if len(line) > MAX_LINE:
                    raise Malformed(number, f"the line is longer than {MAX_LINE:,} characters")
                yield line
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path}: {getattr(error, 'strerror', None) or error}.") from None


def plain(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    return " ".join(name.replace("_", " ").split()).casefold()
