"""The formats with one record on each line."""

import json
import re
from collections.abc import Callable, Iterator, Sequence

from jaxseq.train.readers.lines import Malformed, Record, plain

# CMUdict has words that start with `#` or `;`, such as `#SHARP-SIGN`.
_COMMENT = re.compile(r"^\s*(;;;|#+( |$))|\s(#|;;;)")
_VARIANT = re.compile(r"(?<=.)\(\d+\)$")
_WEIGHT = re.compile(r"\d*\.\d+\s")


def read_json_lines(lines: Iterator[str], columns: Sequence[str]) -> Iterator[Record]:
    """Yields the text field and, if `columns` names a second one, the label."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:  # Objects become tuples of pairs, which show a key that is given twice.
            pairs = json.loads(line, object_pairs_hook=tuple)
        except RecursionError:
            raise Malformed(number, "the JSON is nested too deeply") from None
        except ValueError as error:
            cause = getattr(error, "msg", error)
            raise Malformed(
                number, f"not valid JSON: {cause}; each line must be one whole object"
            ) from None
        if not isinstance(pairs, tuple):
            raise Malformed(number, "each line must be one JSON object")
        fields = [[value for key, value in pairs if plain(key) == plain(name)] for name in columns]
        for name, values in zip(columns, fields, strict=True):
            if len(values) != 1:
                keys = [key[:40] for key, _ in pairs[:10]]
                raise Malformed(number, f"expected `{name}` once among the keys {keys}")
        yield Record(number, fields[0][0], fields[1][0] if fields[1:] else None)


def read_lexicon(lines: Iterator[str], is_target: Callable[[str], bool]) -> Iterator[Record]:
    """Yields `WORD  LABEL...` lines, without CMUdict's comments and numbers of variants.

    The word ends at the first tab or, if there is none, at the first space. `is_target` tells
    labels from the rest of a phrase, which only a single space leaves in doubt.
    """
    for number, line in enumerate(lines, 1):
        entry = line.lstrip(" ")
        if comment := _COMMENT.search(entry):
            entry = entry[: comment.start()]
        if not (entry := entry.rstrip()):
            continue
        word, gap, rest = entry.partition("\t")
        if not gap:
            word, gap, rest = (*re.split(r"(\s+)", entry, maxsplit=1), "", "")[:3]
        if gap == " " and ("  " in rest or not is_target(rest)):
            raise Malformed(
                number,
                "it is unclear where the word ends; put a tab before its labels, "
                "or predict whole lines with --format text",
            )
        if not word.strip():
            raise Malformed(number, "there is no word before the tab")
        if _WEIGHT.match(rest := rest.strip()):
            raise Malformed(number, "a number follows the word; remove the column of weights")
        yield Record(number, _VARIANT.sub("", word.strip()), rest or None)


def read_text(lines: Iterator[str]) -> Iterator[Record]:
    """Yields every line, empty ones too, without a label."""
    return (Record(number, line.rstrip("\n"), None) for number, line in enumerate(lines, 1))
