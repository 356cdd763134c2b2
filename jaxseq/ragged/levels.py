"""The rules that tie one level of lengths to the entries below it."""

import functools
from collections.abc import Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxseq.core.checks import (
    Axes,
    HostOrDevice,
    LengthError,
    Lengths,
    as_integers,
    as_lengths,
    check_sizes,
    invalidate,
    is_traced,
    numpy_for,
    require,
)
from jaxseq.core.compiling import compiled
from jaxseq.ragged.segments import add_rows, arange, take_rows

type Capacity = int | Sequence[int | None] | None
"""Room for rows, or for the entries under each level, outermost first and ending with rows."""

type MaxLength = int | Sequence[int | None] | None
"""A bound on the innermost lengths, or one for each level, outermost first."""


def per_level(
    caller: str,
    name: str,
    sizes: Capacity | MaxLength,
    depth: int,
    defaults: Sequence[int | None] | None = None,
) -> list[int | None]:
    """Spells `sizes` out for each of `depth` levels. A single one is for the innermost."""
    if not isinstance(sizes, Sequence):
        return [*(defaults or [None] * depth)[:-1], sizes]
    if len(sizes) != depth:
        raise ValueError(
            f"{caller}: `{name}` must have one entry for each of {depth} levels, got {sizes}."
        )
    return list(sizes)


@overload
def as_bound(caller: str, max_length: int) -> int: ...
@overload
def as_bound(caller: str, max_length: None) -> None: ...
def as_bound(caller: str, max_length: int | None) -> int | None:
    """Checks a static bound on lengths, which are int32."""
    if max_length is None or bool(jax.export.is_symbolic_dim(max_length)):
        return max_length
    check_sizes(caller, minimum=0, max_length=max_length)
    return min(int(max_length), np.iinfo(np.int32).max)


def tightest(bounds: Sequence[int | None]) -> int | None:
    """The least of the bounds that are set."""
    given = [bound for bound in bounds if bound is not None]
    return as_bound("jaxseq", functools.reduce(jax.core.min_dim, given)) if given else None


def check_same(both: str, ours: list[HostOrDevice], theirs: list[HostOrDevice]) -> HostOrDevice:
    """Requires that two batches, which `both` names, have the same lengths at every level."""
    valid, message = True, f"{both} must have the same lengths"
    if ours[0].shape != theirs[0].shape:
        counts = f"{ours[0].shape[0]} and {theirs[0].shape[0]} sequences"
        raise LengthError(f"{message}, but have {counts}.")
    for first, second in zip(ours, theirs, strict=True):
        if first is second:
            continue
        equal: HostOrDevice
        if is_traced(first, second):
            equal = _equal_lengths(first, second)
        else:
            equal = np.array_equal(first, resize(np.asarray(second), len(first)))
        valid &= require(equal, f"{message}.")
    return valid


@compiled()
def _equal_lengths(first: jax.Array, second: jax.Array) -> jax.Array:
    # Inner levels may differ in their number of spare entries, which are all empty.
    return (first == resize(second, first.shape[0])).all()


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


def resize(array: HostOrDevice, size: int) -> HostOrDevice:
    """Cuts the first axis to `size`, or extends it with zeros."""
    if array.shape[0] == size:
        return array
    return extend(array[:size], size) if numpy_for(array, size) is np else _resize(array, size)


@compiled("size")
def _resize(array: jax.Array, size: int) -> jax.Array:
    if is_traced(array.shape[0], size):  # Which of two symbolic sizes is larger may be unknown.
        return take_rows(array, arange(size))
    return extend(array[:size], size)


def lengths_to_offsets(lengths: Lengths) -> HostOrDevice:
    """Turns lengths `[batch]` into offsets `[batch + 1]`: each start, and the last end.

    Example:
        >>> jaxseq.lod.lengths_to_offsets([2, 0, 3]).tolist()
        [0, 2, 2, 5]
    """
    lengths = as_integers(Axes("lengths_to_offsets"), "lengths", lengths, "batch")
    xp = numpy_for(lengths)
    offsets = xp.concatenate([xp.zeros(1, np.int32), xp.cumsum(lengths)])
    return offsets if xp is np and offsets.max() >= 2**31 else offsets.astype(np.int32)


def offsets_to_lengths(offsets: Lengths) -> HostOrDevice:
    """Turns offsets `[batch + 1]`, which start at 0 and never fall, into lengths `[batch]`."""
    given = as_integers(Axes("offsets_to_lengths"), "offsets", offsets, "boundaries")
    if given.shape[0] == 0:
        raise ValueError("`offsets` must start with 0, even for no sequences; got none.")
    valid = require(given[0] == 0, "`offsets` must start with 0, got {n}.", n=given[0])
    falls = (given[1:] < given[:-1]).sum()
    valid &= require(falls == 0, "`offsets` must never fall, but do {n} times.", n=falls)
    return invalidate(
        as_lengths(Axes("offsets_to_lengths"), "lengths", given[1:] - given[:-1]), valid
    )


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
    counts: HostOrDevice
    if is_traced(ids):
        counts = add_rows(jnp.zeros(num_segments, jnp.int32), ids, jnp.int32(1))
    else:
        counts = np.bincount(ids, minlength=num_segments)[:num_segments].astype(np.int32)
    return invalidate(counts, valid)
