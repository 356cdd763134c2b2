"""Ragged batches from the forms that data libraries and tokenizers hand out."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxseq.core.checks import (
    Axes,
    as_array,
    as_integers,
    check_integer_range,
    check_sizes,
    invalidate,
    numpy_for,
    require,
)
from jaxseq.ragged import layouts
from jaxseq.ragged.array import Ragged, unchecked
from jaxseq.ragged.levels import Capacity
from jaxseq.ragged.segments import arange, merge_axes


def from_arrow(array: Any, *, capacity: Capacity = None) -> Ragged:
    """Converts an Arrow list array `[batch]`, chunked or sliced, as Parquet stores sequences.

    Each level of lists is ragged, but innermost fixed-size lists are feature axes. Nulls raise.
    """
    array = _plain(array.combine_chunks() if hasattr(array, "combine_chunks") else array)
    nested_lengths: list[Any] = []
    features: list[int] = []
    while array.null_count == 0 and hasattr(array, "value_lengths"):
        nested_lengths.append(array.value_lengths().to_numpy())
        features = [*features, array.type.list_size] if hasattr(array.type, "list_size") else []
        array = _plain(array.flatten())
    if array.null_count:
        raise ValueError(f"from_arrow: level {len(nested_lengths)} has {array.null_count} nulls.")
    untyped = str(array.type) == "null"  # What Arrow infers where there is no token to go by.
    if untyped and not nested_lengths:
        nested_lengths.append(np.zeros(0, np.int32))
    if not nested_lengths:
        raise TypeError(f"from_arrow: `array` must be a list array, got one of {array.type}.")
    features = features[len(features) == len(nested_lengths) :]
    depth = len(nested_lengths) - len(features)
    values = np.zeros(0, np.float32) if untyped else array.to_numpy(zero_copy_only=False)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"from_arrow: the tokens must be numbers, got {array.type}.")
    check_integer_range("from_arrow", "array", values)
    values = values.reshape(nested_lengths[depth - 1].sum(), *features)
    return Ragged.from_nested_lengths(values, nested_lengths[:depth], capacity=capacity)


def _plain(array: Any) -> Any:
    """Undoes Arrow's extension types and dictionary encoding."""
    array = getattr(array, "storage", array)
    return array.dictionary_decode() if hasattr(array, "dictionary_decode") else array


def from_packed_rows(values: Any, segment_ids: Any, max_segments: int) -> Ragged:
    """Converts rows that each hold several sequences, as Grain packs them.

    Args:
        values: `[batch, time, ...]`.
        segment_ids: `[batch, time]`, rising from 1 along each row, with 0 for padding.
        max_segments: A bound on the sequences of one row.

    Returns:
        `batch * max_segments` sequences, row by row. Those that a row does not use are empty.

    Example:
        >>> jaxseq.from_packed_rows([[5, 6, 7], [8, 0, 0]], [[1, 1, 2], [1, 0, 0]], 2)
        Ragged([[5, 6], [7], [8], []], dtype=int32, capacity=6)
    """
    axes = Axes("from_packed_rows")
    values = as_array(values, axes.caller)
    check_sizes(axes.caller, max_segments=max_segments)
    axes.check("values", values, "batch time ...", None)
    ids = as_integers(axes, "segment_ids", segment_ids, "batch time")
    outside = ((ids < 0) | (ids > max_segments)).sum()
    message = "from_packed_rows: `segment_ids` must lie from 0 to {limit}, but {n} do not."
    valid = require(outside == 0, message, limit=max_segments, n=outside)
    falls = ((ids > 0) & (ids < numpy_for(ids).maximum.accumulate(ids, axis=1))).sum()
    message = "from_packed_rows: `segment_ids` must rise along a row, but fall {n} times."
    valid &= require(falls == 0, message, n=falls)
    ids = ids.astype(np.int32)
    slots = jnp.where(ids > 0, arange(axes["batch"])[:, None] * max_segments + ids, 0)
    counts = jnp.bincount(merge_axes(slots), length=axes["batch"] * max_segments + 1)[1:]
    rows = layouts.unmask(values, ids > 0, ids.size)
    return unchecked(rows, invalidate(counts.astype(jnp.int32), valid), axes["time"])


def from_attention_mask(padded: Any, attention_mask: Any, *, capacity: int | None = None) -> Ragged:
    """Keeps the tokens of `[batch, time, ...]` where a tokenizer's `[batch, time]` of 0 and 1 is 1.

    The padding may be on either side.

    Example:
        >>> jaxseq.from_attention_mask([[0, 0, 4], [5, 6, 7]], [[0, 0, 1], [1, 1, 1]])
        Ragged([[4], [5, 6, 7]], dtype=int32, capacity=6)
    """
    mask = as_array(attention_mask, "from_attention_mask", "attention_mask")
    mask = mask.astype(np.int32) if mask.dtype == bool else mask
    Axes("from_attention_mask").check("attention_mask", mask, "batch time", jnp.integer)
    others = ((mask != 0) & (mask != 1)).sum()
    message = "from_attention_mask: {n} entries of `attention_mask` are neither 0 nor 1."
    valid = require(others == 0, message, n=others)
    x = Ragged.from_mask(padded, mask == 1, capacity=capacity)
    return unchecked(x.values, invalidate(x.lengths, valid), x.max_length)
