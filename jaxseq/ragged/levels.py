"""The rules that tie one level of lengths to the entries below it."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxseq.core.checks import (
    Axes,
    HostOrDevice,
    Lengths,
    as_integers,
    check_sizes,
    invalidate,
    is_traced,
    numpy_for,
    require,
)

Capacity: TypeAlias = int | Sequence[int | None] | None
"""Room for rows, or for the entries under each level, outermost first and ending with rows."""


def capacity_per_level(caller: str, capacity: Capacity, depth: int) -> list[int | None]:
    """Spells a `Capacity` out, with one entry for each of `depth` levels."""
    if not isinstance(capacity, Sequence):
        return [*[None] * (depth - 1), capacity]
    if len(capacity) != depth:
        raise ValueError(
            f"{caller}: `capacity` must have one entry for each of {depth} levels, got {capacity}."
        )
    return list(capacity)


def check_total(
    caller: str, name: str, lengths: HostOrDevice, count: int, unit: str, capacity: int | None
) -> HostOrDevice:
    """Returns `lengths`, checked to cover `count` entries: exactly, unless there is a capacity."""
    total = lengths.sum()
    message = f"{caller}: `{name}` sum to {{total}}, but there are {{count}} {unit}."
    if capacity is None:
        hint = " Pass `capacity=` to allow spare ones."
        return invalidate(
            lengths, require(total == count, message + hint, total=total, count=count)
        )
    check_sizes(caller, minimum=0, capacity=capacity)
    if count != capacity and count > capacity:
        raise ValueError(f"{caller}: {count} {unit} do not fit in a capacity of {capacity}.")
    return invalidate(lengths, require(total <= count, message, total=total, count=count))


def check_room(caller: str, lengths: HostOrDevice, capacity: int) -> HostOrDevice:
    """Returns `lengths`, checked to fit in `capacity` entries."""
    check_sizes(caller, minimum=0, capacity=capacity)
    total = lengths.sum()
    message = f"{caller}: the lengths sum to {{total}}, beyond the capacity of {{capacity}}."
    return invalidate(lengths, require(total <= capacity, message, total=total, capacity=capacity))


def extend(array: HostOrDevice, size: int) -> HostOrDevice:
    """Appends zeros to the first axis, up to `size`."""
    if array.shape[0] == size:
        return array
    xp = numpy_for(array, size)
    return xp.concatenate([array, xp.zeros((size - array.shape[0], *array.shape[1:]), array.dtype)])


def lengths_to_offsets(lengths: Lengths) -> HostOrDevice:
    """Turns lengths `[batch]` into offsets `[batch + 1]`: each start, and the last end.

    Example:
        >>> jaxseq.lod.lengths_to_offsets([2, 0, 3]).tolist()
        [0, 2, 2, 5]
    """
    lengths = as_integers(Axes("lengths_to_offsets"), "lengths", lengths, "batch")
    xp = numpy_for(lengths)
    return xp.concatenate([xp.zeros(1, np.int32), xp.cumsum(lengths, dtype=np.int32)])


def offsets_to_lengths(offsets: Lengths) -> HostOrDevice:
    """Turns offsets `[batch + 1]`, which start at 0 and never fall, into lengths `[batch]`."""
    given = as_integers(Axes("offsets_to_lengths"), "offsets", offsets, "boundaries")
    if given.shape[0] == 0:
        raise ValueError("`offsets` must start with 0, even for no sequences; got none.")
    valid = require(given[0] == 0, "`offsets` must start with 0, got {n}.", n=given[0])
    falls = (given[1:] < given[:-1]).sum()
    valid &= require(falls == 0, "`offsets` must never fall, but do {n} times.", n=falls)
    return invalidate((given[1:] - given[:-1]).astype(np.int32), valid)


def count_segments(axes: Axes, segment_ids: Any, num_segments: int) -> HostOrDevice:
    """The length of each run of sorted ids. Ids of `num_segments` mark spare rows."""
    check_sizes(axes.caller, minimum=0, num_segments=num_segments)
    ids = as_integers(axes, "segment_ids", segment_ids, "rows")
    where = f"{axes.caller}: `segment_ids`"
    outside = ((ids < 0) | (ids > num_segments)).sum()
    falls = (ids[1:] < ids[:-1]).sum()
    message = where + " must lie between 0 and {limit}, but {n} do not."
    valid = require(outside == 0, message, limit=num_segments, n=outside)
    valid &= require(falls == 0, where + " must be sorted, but fall {n} times.", n=falls)
    if is_traced(ids):
        counts = numpy_for(ids).zeros(num_segments, np.int32).at[ids].add(1, mode="drop")
    else:
        counts = np.bincount(ids, minlength=num_segments)[:num_segments].astype(np.int32)
    return invalidate(counts, valid)
