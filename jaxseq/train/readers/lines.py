"""A file's lines, and the records that each format makes of them."""

import contextlib
import gzip
import io
import re
import select
import sys
import zlib
from collections.abc import Callable, Iterator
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


def read_lines(path: str, before_waiting: Callable[[], None] | None = None) -> Iterator[str]:
    """Yields the lines of a UTF-8 file, gzipped or not, or of standard input if `path` is `-`.

    `before_waiting` is called whenever a pipe or a terminal has nothing more to give yet.
    """
    with contextlib.ExitStack() as stack:
        if path == "-" and sys.stdin is None:
            raise UserError("standard input is closed; name a file.")
        try:
            file: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}.") from None
        raw: Any = io.BufferedReader(_Watched(file, before_waiting)) if before_waiting else file
        if raw.peek(2).startswith(b"\x1f\x8b"):
            raw = stack.enter_context(gzip.open(raw))
        text = io.TextIOWrapper(raw, "utf-8", "surrogateescape")
        stack.callback(text.detach)
        try:
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE + 2), ""), 1):
                if _NOT_UTF8.search(line):
                    raise Malformed(
                        number, "this is not UTF-8 text, or it has a NUL; save it as UTF-8"
                    )
                if len(line) - line.endswith("\n") > MAX_LINE:
                    raise Malformed(number, f"the line is longer than {MAX_LINE:,} characters")
                # Files that were joined with `cat` have a byte-order mark at the start of each.
                if line := line.removeprefix("\ufeff"):
                    yield line
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{file_name(path)}: {error}.") from None


class _Watched(io.RawIOBase):
    """A file that gives notice before a read that may block."""

    def __init__(self, file: io.BufferedReader, before_waiting: Callable[[], None]) -> None:
        self._file, self._before_waiting = file, before_waiting

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._has_input():
            self._before_waiting()
        data = self._file.read1(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _has_input(self) -> bool:
        try:
            return self._file.seekable() or bool(select.select([self._file], [], [], 0)[0])
        except OSError, ValueError:  # Windows cannot poll a pipe.
            return False


def file_name(path: str) -> str:
    """What messages call a file."""
    return "standard input" if path == "-" else path


def plain(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    return " ".join(name.replace("_", " ").split()).casefold()


def check_length(line: int, length: int, limit: int) -> None:
    """Readers call this as an example grows, so that one with no end is refused early."""
    if length > limit:
        raise Malformed(line, f"{length:,} tokens exceed `data.max_length`, {limit:,}")
