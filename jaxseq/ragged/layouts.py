"""Moves rows between the flat layout and the others. Callers have checked the arguments."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxseq.core.compiling import compiled
from jaxseq.ragged.segments import (
    Segments,
    arange,
    fits,
    merge_axes,
    poison,
    prefix_sums,
    put_rows,
    select_rows,
    take_rows,
)


@compiled("capacity")
def gather_spans(
    values: Array, starts: Int[Array, " batch"], lengths: Int[Array, " batch"], capacity: int
) -> Array:
    """Lays each `values[start : start + length]` end to end in `capacity` rows."""
    segments = Segments.of(lengths, capacity)
    rows = segments.spread(starts) + segments.positions
    return poison(take_rows(values, rows, segments.live), segments.valid)


@compiled("capacity")
def unpad(padded: Array, lengths: Int[Array, " batch"], capacity: int) -> Array:
    """`[batch, time, ...]` to `[capacity, ...]`."""
    batch, time = padded.shape[:2]
    return gather_spans(merge_axes(padded), arange(batch) * time, lengths, capacity)


@compiled("time")
def pad(values: Array, lengths: Int[Array, " batch"], time: int, fill_value: Any = None) -> Array:
    """`[rows, ...]` to `[batch, time, ...]`, filled with zeros unless told otherwise."""
    segments = Segments.of(lengths, values.shape[0])
    steps = arange(time)[None, :]
    keep = steps < segments.lengths[:, None]
    padded = take_rows(values, segments.starts[:, None] + steps, keep)
    if fill_value is not None:
        padded = select_rows(keep, padded, fill_value)
    return poison(padded, segments.valid)


@compiled("time")
def pad_or_mark(values: Array, lengths: Int[Array, " batch"], time: int, fill_value: Any) -> Array:
    """`pad`, for lengths that may exceed `time`, which makes floats NaN.

    Integers have no NaN. A sequence of them that does not fit is filled with the value that JAX
    gives a read out of bounds, which no table of embeddings has a row for.
    """
    too_long = lengths > time
    if jnp.issubdtype(values.dtype, jnp.inexact):
        return pad(values, jnp.where(too_long, -1, lengths), time, fill_value)
    marker: Any = True
    if values.dtype != bool:
        limits = jnp.iinfo(values.dtype)
        marker = values.dtype.type(limits.min or limits.max)
    sound = ~too_long & fits(lengths, values.shape[0])
    return select_rows(sound, pad(values, lengths, time, fill_value), marker)


@compiled("capacity")
def unmask(padded: Array, mask: Bool[Array, "batch time"], capacity: int) -> Array:
    """The tokens of `[batch, time, ...]` that `mask` keeps, in `[capacity, ...]`."""
    return compact(merge_axes(padded), merge_axes(mask), capacity)


@compiled("capacity")
def compact(values: Array, keep: Bool[Array, " rows"], capacity: int) -> Array:
    """Moves the rows to keep to the front of `capacity` rows, in order."""
    targets = jnp.where(keep, prefix_sums(keep) - 1, -1)
    sources = put_rows(jnp.full(capacity, -1, jnp.int32), targets, arange(keep.shape[0]))
    return poison(take_rows(values, sources), keep.sum() <= capacity)
