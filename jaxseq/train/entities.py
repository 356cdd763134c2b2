"""Entities in sequences of BIO, IOB1 or BIOES tags."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

_TAG = re.compile(r"O|[BIES](-.+)?")


class Span(NamedTuple):
    """An entity of type `label`, in the tokens from `start` up to but not including `end`."""

    label: str
    start: int
    end: int


def is_entity_tag(label: str) -> bool:
    return bool(_TAG.fullmatch(label))


def are_entity_tags(labels: Collection[str]) -> bool:
    """Whether a tagger's labels mark entities. Bare letters, such as `S` and `O`, need a `B`."""
    return all(map(is_entity_tag, labels)) and any(x == "B" or "-" in x for x in labels)


def find_spans(tags: Sequence[str]) -> list[Span]:
    """Reads tags as the CoNLL scorer does: an `I` or an `E` with nothing to continue starts one."""
    spans: list[Span] = []
    is_open = False
    for index, tag in enumerate(tags):
        place, label = tag[0], tag[2:] or "_"
        if is_open and place in "IE" and spans[-1].label == label:
            spans[-1] = spans[-1]._replace(end=index + 1)
        elif tag != "O":
            spans.append(Span(label, index, index + 1))
        is_open = place in "BI"
    return spans
