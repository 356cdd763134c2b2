"""Reads users' files into examples, or says which line is wrong and why."""

from jaxseq.train.readers.examples import (
    Example,
    check_all,
    naming,
    read_examples,
    read_held_out,
    stream_examples,
    to_example,
)

__all__ = [
    "Example",
    "check_all",
    "naming",
    "read_examples",
    "read_held_out",
    "stream_examples",
    "to_example",
]
