"""Splits a text into tokens."""

import math
import re
import unicodedata

from jaxseq.train.config import Splitting
from jaxseq.train.readers.lines import Malformed

_SURROGATE = re.compile("[\ud800-\udfff]")


def split(text: str, splitting: Splitting) -> list[str]:
    """Splits at white space, into characters, or into words."""
    if splitting == "characters":
        return list(text)
    return (text.translate(_SPACING) if splitting == "words" else text).split()


def to_tokens(line: int, name: str, value: object, splitting: Splitting) -> list[str]:
    """The tokens of the field `name`, which is a string or a list of tokens already."""
    if not isinstance(value, list):
        return split(to_string(line, name, value), splitting)
    return [to_string(line, name, token) for token in value]


def to_string(line: int, name: str, value: object) -> str:
    """A string or a number of the field `name`, as text in NFC."""
    if isinstance(value, str) and value.isascii():
        return value
    if not isinstance(value, str | int | float):
        kinds = {list: "a list nested too deeply", tuple: "an object", type(None): "null"}
        found = kinds.get(type(value), type(value).__name__)
        raise Malformed(line, f"`{name}` must hold text or numbers, got {found}")
    if isinstance(value, float) and not math.isfinite(value):
        raise Malformed(line, f"`{name}` is {value}, which marks a missing value")
    if _SURROGATE.search(str(value)):
        raise Malformed(line, f"`{name}` has half of a surrogate pair, which is not text")
    return unicodedata.normalize("NFC", str(value))


class _Spacing(dict[int, str]):
    """Sets apart punctuation, symbols, and the wide characters of scripts that have no spaces."""

    def __missing__(self, code: int) -> str:
        x = chr(code)
        apart = unicodedata.category(x)[0] in "PS" or unicodedata.east_asian_width(x) == "W"
        return self.setdefault(code, f" {x} " if apart else x)


_SPACING = _Spacing()
