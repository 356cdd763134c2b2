"""Writes to files and to the terminal, without losing the old file or obeying users' text."""

import contextlib
import json
import os
import re
import shutil
import sys
from pathlib import Path

from jaxseq.train.errors import UserError

PARTIAL = ".partial"
# JSON lets these through, but terminals obey them, or programs take them for the end of a line.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")


def replace_file(path: Path, content: bytes) -> None:
    """Writes a file whole. If that fails, the file that was there stays as it was."""
    target = path.resolve()  # A link keeps pointing to the file.
    partial = target.with_name(target.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise UserError(f"{path}: cannot write it: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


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
