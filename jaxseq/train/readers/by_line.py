"""The formats with one record on each line."""

import json
from collections.abc import Iterator, Sequence

from jaxseq.train.readers.lines import Malformed, Record, plain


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
            raise Malformed(number, f"not valid JSON: {getattr(error, 'msg', error)}") from None
        if not isinstance(pairs, tuple):
            raise Malformed(number, "each line must be one JSON object")
        fields = [[value for key, value in pairs if plain(key) == plain(name)] for name in columns]
        for name, values in zip(columns, fields, strict=True):
            if len(values) != 1:
                keys = [key for key, _ in pairs][:10]
                raise Malformed(number, f"expected `{name}` once among the keys {keys}")
        yield Record(number, fields[0][0], fields[1][0] if fields[1:] else None)


def read_lexicon(lines: Iterator[str]) -> Iterator[Record]:
    """Yields `WORD  LABEL...` lines, as in CMUdict, whose comments start with `;;;`."""
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.startswith(";;;"):
            word, *rest = line.split(maxsplit=1)
            yield Record(number, word, rest[0] if rest else None)


def read_text(lines: Iterator[str]) -> Iterator[Record]:
    """Yields every line, empty ones too, without a label."""
    return (Record(number, line.rstrip("\n"), None) for number, line in enumerate(lines, 1))
