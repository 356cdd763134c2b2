"""Writes to files and to the terminal, without losing the old file or obeying users' text."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path

from jaxseq.core.files import write_whole
from jaxseq.train.errors import UserError

# JSON lets these through, but terminals obey them, or programs take them for the end of a line.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")


def replace_file(path: Path, content: bytes) -> None:
    """Like `write_whole`, with an error that the command line reports in one line."""
    try:
        write_whole(path, content)
    except OSError as error:
        raise UserError(f"{path}: cannot write it: {error.strerror}.") from None


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey or hide."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def json_line(value: object) -> str:
    """One line of JSON, which is safe to print."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return _UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"


def discard_output() -> None:
    """Sends standard output nowhere once it has failed, or Python would try it again at exit."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
