"""Keeps two spellings of one label, and marks for a missing one, from becoming classes."""

import re
import unicodedata
from collections.abc import Collection
from decimal import Decimal

from jaxseq.train.config import Config
from jaxseq.train.readers.lines import Malformed, plain
from jaxseq.train.readers.treebanks import OPTIONAL_COLUMNS

# What pandas, R, databases, spreadsheets and CoNLL files write where there is no value.
_MISSING = re.compile(r"_|NA|<NA>|\\N|(?i:nan|null|#?n/a)|#(VALUE!|REF!|DIV/0!|NAME\?|NUM!|NULL!)")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*|,\d\d?)?|\.\d+)(e[+-]?\d{1,3})?", re.ASCII)
WAY_OUT = "if that is meant, train with `data.exact_labels`"


class Spellings:
    """Checks a file's labels as they come, and spells them as the `trained` ones are spelt."""

    def __init__(self, config: Config, trained: Collection[str]) -> None:
        self._name = config.data.label
        # The target of a translation is text, where `Null` and `null` are two ordinary words.
        self._are_text = config.task == "seq2seq" or (
            config.task == "tagging"
            and (config.data.label_tokens == "characters" or plain(self._name) in ("form", "lemma"))
        )
        self._exact = config.data.exact_labels or (self._are_text and _has_both_cases(trained))
        self._settled = {label: label for label in trained}
        if config.task == "tagging" and plain(self._name) in OPTIONAL_COLUMNS:
            self._settled["_"] = "_"
        self._trained = {self._meaning(label): label for label in trained}
        self._first: dict[str | Decimal, tuple[int, str]] = {}

    def settle(self, line: int, labels: list[str]) -> list[str]:
        """Returns the labels of the example on `line`, or refuses them."""
        if self._exact:
            return labels
        for label in labels:
            if label not in self._settled:
                self._settled[label] = self._settle_new(line, label)
        return [self._settled[label] for label in labels]

    def _settle_new(self, line: int, label: str) -> str:
        meaning = self._meaning(label)
        if meaning in self._trained or self._are_text:
            return self._trained.get(meaning, label)
        if _MISSING.fullmatch(label.strip()) or not label.strip():
            raise Malformed(
                line, f"`{self._name}` has {label!r}, which marks a missing value; {WAY_OUT}"
            )
        first_line, first = self._first.setdefault(meaning, (line, label))
        if first != label:
            how = (
                "in how the number is written"
                if isinstance(meaning, Decimal)
                else "in case"
                if first.casefold() == label.casefold()
                else "in case, spacing, width or a full stop"
            )
            raise Malformed(
                line,
                f"the labels {first[:80]!r} and {label[:80]!r} differ only {how} "
                f"(the first is on line {first_line}); {WAY_OUT}",
            )
        return label

    def _meaning(self, label: str) -> str | Decimal:
        """What is the same for all spellings of a label."""
        if self._are_text:
            return label.casefold()
        text = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
        text = re.sub(r"(?<=[^\W\d])\.$", "", text.replace("\N{MINUS SIGN}", "-"))
        return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text


def is_number(label: str) -> bool:
    return bool(_NUMBER.fullmatch(label))


def _has_both_cases(labels: Collection[str]) -> bool:
    text = "".join(labels)
    return text.lower() != text != text.upper()
