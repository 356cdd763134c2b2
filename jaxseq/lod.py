"""Paddle's LoDTensor functions, on `Ragged`. Lengths run outermost first."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxseq.core.checks import LengthError, Lengths, as_scalar, invalidate, is_traced, require
from jaxseq.ragged.array import Ragged, unchecked
from jaxseq.ragged.levels import lengths_to_offsets, offsets_to_lengths

__all__ = [
    "create_lod_tensor",
    "create_random_int_lodtensor",
    "has_valid_recursive_sequence_lengths",
    "lengths_to_offsets",
    "offsets_to_lengths",
    "recursive_sequence_lengths",
    "set_recursive_sequence_lengths",
]


def create_lod_tensor(data: Any, recursive_seq_lens: Sequence[Lengths]) -> Ragged:
    """Splits an array `[rows, ...]` or a `Ragged`'s tokens, or joins lists of those lengths.

    As in Paddle, lists of numbers give tokens of shape `[1]`.

    Example:
        >>> x = jaxseq.lod.create_lod_tensor([[1, 2], [3]], [[2, 1]])
        >>> x.values.shape, jaxseq.lod.recursive_sequence_lengths(x)
        ((3, 1), [[2, 1]])
    """
    if isinstance(data, list | tuple):
        data = Ragged.from_list(data, depth=len(recursive_seq_lens))
        found = recursive_sequence_lengths(data)
        given = _as_lists(recursive_seq_lens)
        message = "create_lod_tensor: the lists have lengths {found}, not {given}."
        require(found == given, message, found=found, given=given)
        data = data.flat_values[:, None] if data.flat_values.ndim == 1 else data.flat_values
    if isinstance(data, Ragged):
        return set_recursive_sequence_lengths(data, recursive_seq_lens)
    return Ragged.from_nested_lengths(data, recursive_seq_lens)


def create_random_int_lodtensor(
    key: jax.Array,
    recursive_seq_lens: Sequence[Lengths],
    base_shape: Sequence[int],
    low: int,
    high: int,
) -> Ragged:
    """Draws integers `[rows, *base_shape]`, from `low` to `high` inclusive."""
    if low > high:
        raise ValueError(f"create_random_int_lodtensor: `low` {low} exceeds `high` {high}.")
    shape = max(int(np.sum(recursive_seq_lens[-1])), 0), *base_shape
    caller = "create_random_int_lodtensor"
    low, high = as_scalar(caller, "low", low, int), as_scalar(caller, "high", high, int)
    # One past the largest signed integer fits only in an unsigned one.
    end = high + 1 if high < 0 else high.astype(f"uint{8 * high.itemsize}") + 1
    return create_lod_tensor(jax.random.randint(key, shape, low, end), recursive_seq_lens)


def recursive_sequence_lengths(x: Ragged) -> list[list[int]]:
    """The concrete lengths `[entries]` of every level as lists, without spare entries."""
    lists = _as_lists(x.nested_lengths)
    for level in range(1, len(lists)):
        del lists[level][sum(lists[level - 1]) :]
    return lists


def set_recursive_sequence_lengths(x: Ragged, recursive_seq_lens: Sequence[Lengths]) -> Ragged:
    """Returns the tokens `[rows, ...]` of `x` split by other lengths, which must cover them all."""
    *outer, lengths = recursive_seq_lens
    inner = Ragged(x.flat_values, lengths, capacity=x.innermost.capacity)
    new, old = inner.lengths.sum(), x.innermost.lengths.sum()
    message = (
        "set_recursive_sequence_lengths: level {level} sums to {new}, but there are {old} rows."
    )
    valid = require(new == old, message, level=len(outer), new=new, old=old)
    inner = unchecked(inner.values, invalidate(inner.lengths, valid))
    return Ragged.from_nested_lengths(inner, outer) if outer else inner


def has_valid_recursive_sequence_lengths(values: Any, lengths: Sequence[Lengths]) -> Any:
    """Whether each level of `lengths` sums to the entries of the next, and the last to the rows.

    `values` is `[rows, ...]`, or a `Ragged`, whose tokens count. The result is a `bool`, or a
    traced scalar for traced lengths.
    """
    is_ragged = isinstance(values, Ragged)
    split = set_recursive_sequence_lengths if is_ragged else Ragged.from_nested_lengths
    try:
        x = split(values, lengths)
    except LengthError:
        return False
    return x.is_valid() if is_traced(x.nested_lengths) else True


def _as_lists(nested_lengths: Sequence[Lengths]) -> list[list[int]]:
    return [np.asarray(lengths).tolist() for lengths in nested_lengths]
