"""`Ragged`: a batch of sequences as one flat buffer plus lengths."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxseq.core import checks
from jaxseq.core.checks import (
    Axes,
    HostOrDevice,
    Lengths,
    as_array,
    as_lengths,
    is_traced,
    numpy_for,
)
from jaxseq.core.compiling import compiled
from jaxseq.ragged import layouts, levels, lists
from jaxseq.ragged.levels import Capacity
from jaxseq.ragged.segments import (
    Segments,
    arange,
    fits,
    merge_axes,
    poison,
    select_rows,
    take_rows,
)


class Ragged:
    """A batch of sequences of different lengths, as a pytree of static shape.

    Args:
        values: The tokens of every sequence end to end, `[rows, ...]`, or a `Ragged`, which nests.
        lengths: How many entries of `values` each sequence has, `[batch]`.
        capacity: The number of entries to keep room for. Without it, `lengths` must use them all.

    Example:
        >>> x = jaxseq.Ragged(np.arange(5), [2, 0, 3], capacity=8)
        >>> x
        Ragged([[0, 1], [], [2, 3, 4]], dtype=int64, capacity=8)
        >>> x.to_padded(3).tolist()
        [[0, 1, 0], [0, 0, 0], [2, 3, 4]]
    """

    __slots__ = ("lengths", "values")
    values: Any
    lengths: HostOrDevice

    def __init__(self, values: Any, lengths: Lengths, *, capacity: int | None = None) -> None:
        self.values, self.lengths = _attach("Ragged", "lengths", values, lengths, capacity)

    @classmethod
    def from_nested_lengths(
        cls, values: Any, nested_lengths: Sequence[Lengths], *, capacity: Capacity = None
    ) -> Ragged:
        """Splits `values` `[rows, ...]` by levels of lengths, outermost first.

        Each level counts entries of the next. `capacity` is for rows, or a tuple for every level.
        """
        caller = "Ragged.from_nested_lengths"
        checks.check_sizes(caller, levels=len(nested_lengths))
        room = levels.capacity_per_level(caller, capacity, len(nested_lengths))
        for level, lengths in reversed(list(enumerate(nested_lengths))):
            values = unchecked(*_attach(caller, f"level {level}", values, lengths, room[level]))
        return values

    @classmethod
    def from_list(
        cls,
        sequences: Sequence[Any],
        *,
        capacity: Capacity = None,
        depth: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Ragged:
        """Joins arrays `[length, ...]` or nested lists, on the host.

        Every level of lists is ragged, unless `depth` says that deeper ones are feature axes.
        """
        if depth is None:
            depth = len(capacity) if isinstance(capacity, Sequence) else lists.list_depth(sequences)
        values, nested_lengths = lists.flatten_lists("Ragged.from_list", sequences, depth, dtype)
        return cls.from_nested_lengths(values, nested_lengths, capacity=capacity)

    @classmethod
    def from_padded(cls, padded: Any, lengths: Lengths, *, capacity: int | None = None) -> Ragged:
        """Drops the padding of `[batch, time, ...]`. The capacity defaults to `batch * time`."""
        axes, padded = Axes("Ragged.from_padded"), as_array(padded)
        axes.check("padded", padded, "batch time ...", None)
        lengths = as_lengths(axes, "lengths", lengths, at_most=axes["time"])
        capacity = axes["batch"] * axes["time"] if capacity is None else capacity
        lengths = levels.check_room(axes.caller, lengths, capacity)
        return unchecked(layouts.unpad(padded, lengths, capacity), lengths)

    @classmethod
    def from_nested_padded(
        cls, padded: Any, nested_lengths: Sequence[Lengths], *, capacity: int | None = None
    ) -> Ragged:
        """Undoes `to_padded` on `[batch, *times, ...]`, given `nested_lengths`."""
        lengths, *deeper = nested_lengths
        if not deeper:
            return cls.from_padded(padded, lengths, capacity=capacity)
        outer = cls.from_padded(padded, lengths, capacity=np.shape(deeper[0])[0])
        inner = cls.from_nested_padded(outer.values, deeper, capacity=capacity)
        return cls(inner, outer.lengths, capacity=_count(inner))

    @classmethod
    def from_mask(cls, padded: Any, mask: Any, *, capacity: int | None = None) -> Ragged:
        """Keeps the tokens of `[batch, time, ...]` where the boolean `[batch, time]` is True."""
        axes = Axes("Ragged.from_mask")
        padded = as_array(padded)
        mask = as_array(mask)
        axes.check("padded", padded, "batch time ...", None)
        axes.check("mask", mask, "batch time", jnp.bool_)
        capacity = mask.size if capacity is None else capacity
        lengths = levels.check_room(axes.caller, mask.sum(1, dtype=np.int32), capacity)
        return unchecked(layouts.compact(merge_axes(padded), merge_axes(mask), capacity), lengths)

    @classmethod
    def from_offsets(cls, values: Any, offsets: Lengths, *, capacity: int | None = None) -> Ragged:
        """Splits `values` `[rows, ...]` at `offsets` `[batch + 1]`."""
        return cls(values, levels.offsets_to_lengths(offsets), capacity=capacity)

    @classmethod
    def from_segment_ids(
        cls, values: Any, segment_ids: Any, num_segments: int, *, capacity: int | None = None
    ) -> Ragged:
        """Groups `values` `[rows, ...]` by sorted ids `[rows]` from 0 to `num_segments - 1`.

        With `capacity`, the id `num_segments` marks spare rows.
        """
        axes = Axes("Ragged.from_segment_ids")
        values = values if isinstance(values, Ragged) else as_array(values)
        axes.bind("rows", _count(values), "values")
        lengths = levels.count_segments(axes, segment_ids, num_segments)
        return cls(values, lengths, capacity=capacity)

    @property
    def depth(self) -> int:
        """The number of ragged levels."""
        return len(self.nested_lengths)

    @property
    def capacity(self) -> int:
        """The number of entries in `values`, spare ones included."""
        return _count(self.values)

    @property
    def offsets(self) -> HostOrDevice:
        """Where each sequence starts in `values`, and where the last ends: `[batch + 1]`."""
        return levels.lengths_to_offsets(self.lengths)

    @property
    def nested_lengths(self) -> list[HostOrDevice]:
        """The lengths `[entries]` of every level, outermost first."""
        deeper = self.values.nested_lengths if isinstance(self.values, Ragged) else []
        return [self.lengths, *deeper]

    @property
    def innermost(self) -> Ragged:
        """The sequences of tokens, without the levels above them."""
        return self.values.innermost if isinstance(self.values, Ragged) else self

    @property
    def flat_values(self) -> HostOrDevice:
        """The tokens, `[rows, ...]`, spare rows included."""
        return self.innermost.values

    @property
    def mask(self) -> jax.Array:
        """Which of the `[capacity]` entries of `values` belong to a sequence."""
        return segments_of(self).live

    @property
    def segment_ids(self) -> jax.Array:
        """The sequence of each of the `[capacity]` entries; the batch size for spare ones."""
        return segments_of(self).ids

    @property
    def positions(self) -> jax.Array:
        """The place of each of the `[capacity]` entries in its sequence; 0 for spare ones."""
        return select_rows(self.mask, segments_of(self).positions)

    def is_valid(self) -> jax.Array:
        """A boolean scalar: whether the lengths of every level fit. Works on traced lengths."""
        valid = fits(jnp.asarray(self.lengths), self.capacity)
        return valid & self.values.is_valid() if isinstance(self.values, Ragged) else valid

    def with_flat_values(self, values: Any) -> Ragged:
        """Returns the same structure around other tokens `[rows, ...]`."""
        axes = Axes("Ragged.with_flat_values", rows=self.innermost.capacity)
        axes.check("values", values, "rows ...", None)
        return replace_innermost(self, unchecked(values, self.innermost.lengths))

    def map(self, fn: Callable[[jax.Array], jax.Array]) -> Ragged:
        """Applies a token-wise `fn`, from `[rows, ...]` to `[rows, ...]`. Spare rows get zero."""
        mapped = fn(_fill_spare_rows(self.innermost))
        return self.with_flat_values(_clear_spare_rows(self.with_flat_values(mapped).innermost))

    def to_list(self) -> list[Any]:
        """Returns nested lists, with a NumPy array `[length, ...]` for each innermost sequence."""
        entries = self.values.to_list() if self.depth > 1 else np.asarray(self.values)
        return lists.split_rows(entries, self._host_lengths("to_list"))

    def to_padded(self, max_length: int | Sequence[int], *, fill_value: Any = 0) -> jax.Array:
        """Returns `[batch, max_length, ...]`. A nested batch takes one bound for each level."""
        bounds = list(max_length) if isinstance(max_length, Sequence) else [max_length]
        axes = Axes("Ragged.to_padded", levels=self.depth)
        axes.bind("levels", len(bounds), "max_length")
        checks.check_sizes(axes.caller, minimum=0, max_length=bounds[0])
        lengths = as_lengths(axes, "lengths", self.lengths, at_most=bounds[0])
        values = self.values
        if isinstance(values, Ragged):
            values = values.to_padded(bounds[1:], fill_value=fill_value)
        zero = isinstance(fill_value, int) and fill_value == 0
        return layouts.pad(values, lengths, bounds[0], None if zero else fill_value)

    def take(self, indices: Any, *, capacity: Capacity = None) -> Ragged:
        """Returns the sequences at `indices` `[count]`, in that order.

        The capacity defaults to what they need or, if that is traced, to this batch's.
        """
        rows = checks.as_integers(Axes("Ragged.take"), "indices", indices, "count")
        batch = _count(self)
        outside = ((rows < -batch) | (rows >= batch)).sum()
        message = "Ragged.take: {n} of `indices` lie outside the batch of {batch}."
        valid = checks.require(outside == 0, message, n=outside, batch=batch)
        room = levels.capacity_per_level("Ragged.take", capacity, self.depth)
        return take_sequences(self, rows + (rows < 0) * batch, valid, room)

    def __getitem__(self, index: Any) -> Any:
        """An integer gives one sequence. A slice or an array of integers gives a `Ragged`."""
        if isinstance(index, tuple):
            raise TypeError(f"Index a Ragged one level at a time, as x[i][j]; got {index}.")
        if isinstance(index, slice):
            return self.take(np.arange(len(self))[index])
        if np.ndim(index):
            return self.take(index)
        lengths = self._host_lengths("__getitem__")
        index = range(len(self))[operator.index(index)]
        start = int(lengths[:index].sum())
        return self.values[start : start + int(lengths[index])]

    def __len__(self) -> int:
        return self.lengths.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(lists.split_rows(self.values, self._host_lengths("__iter__")))

    def __repr__(self) -> str:
        on_hand = all(isinstance(leaf, np.ndarray | jax.Array) for leaf in jax.tree.leaves(self))
        try:
            if not on_hand or is_traced(self) or self.flat_values.ndim != 1:
                raise ValueError
            tokens = reprlib.repr(jax.tree.map(np.ndarray.tolist, self.to_list()))
        except (ValueError, AttributeError):  # Also under vmap, or with bad lengths.
            shown = getattr(self.values, "shape", self.values)
            return f"Ragged(values={shown}, lengths={self.lengths})"
        return f"Ragged({tokens}, dtype={self.flat_values.dtype}, capacity={self.capacity})"

    def _host_lengths(self, method: str) -> np.ndarray:
        if is_traced(self.lengths):
            raise TypeError(f"Ragged.{method} needs concrete lengths. Use `take` or `to_padded`.")
        lengths = as_lengths(Axes(f"Ragged.{method}"), "lengths", self.lengths)
        return levels.check_room(f"Ragged.{method}", lengths, self.capacity)


def unchecked(values: Any, lengths: Any) -> Ragged:
    """Builds a `Ragged` from parts that are known to agree."""
    x = object.__new__(Ragged)
    x.values, x.lengths = values, lengths
    return x


_KEYS = jax.tree_util.GetAttrKey("values"), jax.tree_util.GetAttrKey("lengths")
jax.tree_util.register_pytree_with_keys(
    Ragged,
    lambda x: (zip(_KEYS, (x.values, x.lengths), strict=True), None),
    lambda _, children: unchecked(*children),
    lambda x: ((x.values, x.lengths), None),
)


def segments_of(x: Ragged) -> Segments:
    """Where the sequences of the outermost level lie."""
    Axes("Ragged").check("lengths", x.lengths, "batch", jnp.integer)
    segments = Segments.of(x.lengths, x.capacity)
    if is_traced(segments.valid):
        checks.require(segments.valid, "Ragged: `lengths` do not fit in {n} rows.", n=x.capacity)
    return segments


def innermost_of(axes: Axes, name: str, x: Ragged, token: str = "...", kind: Any = None) -> Ragged:
    """Checks that `x` is a `Ragged` of such tokens, binds `batch`, and returns its last level."""
    checks.check_type(axes.caller, name, x, Ragged)
    inner = x.innermost
    axes.check(name, inner.values, f"{name}_rows {token}".strip(), kind)
    axes.check(f"{name}.lengths", inner.lengths, "batch", jnp.integer)
    return inner


def replace_innermost(x: Ragged, inner: Any) -> Any:
    """Puts `inner`, which has an entry for each innermost sequence, under the outer levels."""
    if isinstance(x.values, Ragged):
        return unchecked(replace_innermost(x.values, inner), x.lengths)
    return inner


def take_sequences(x: Ragged, rows: Any, valid: Any, room: list[int | None]) -> Ragged:
    """Gathers the sequences `rows`, with an empty one wherever a row is out of range."""
    lengths = take_rows(x.lengths, rows)
    if not is_traced(x.lengths, rows):
        lengths = levels.extend(np.asarray(x.lengths), len(x) + 1)[np.clip(rows, -1, len(x))]
    capacity = room[0]
    if capacity is None:
        capacity = x.capacity if is_traced(lengths) else int(lengths.sum())
    lengths = checks.invalidate(levels.check_room("Ragged.take", lengths, capacity), valid)
    starts = take_rows(x.offsets, rows)
    if not isinstance(x.values, Ragged):
        return unchecked(layouts.gather_spans(x.values, starts, lengths, capacity), lengths)
    children = layouts.gather_spans(arange(x.capacity) + 1, starts, lengths, capacity) - 1
    return unchecked(take_sequences(x.values, children, (lengths >= 0).all(), room[1:]), lengths)


def _count(values: Any) -> int:
    return (values.lengths if isinstance(values, Ragged) else values).shape[0]


def _attach(
    caller: str, name: str, values: Any, lengths: Lengths, capacity: int | None
) -> tuple[Any, HostOrDevice]:
    """Checks one level of lengths against `values`, and extends those to `capacity`."""
    axes, nested = Axes(caller), isinstance(values, Ragged)
    if not nested:
        values = as_array(values)
        axes.check("values", values, "rows ...", None)
    elif values.depth >= lists.MAX_DEPTH:
        raise ValueError(f"{caller}: sequences may nest at most {lists.MAX_DEPTH} levels deep.")
    unit = "sequences in the next level" if nested else "rows"
    count = _count(values)
    lengths = as_lengths(axes, name, lengths)
    lengths = levels.check_total(caller, name, lengths, count, unit, capacity)
    size = count if capacity is None else capacity
    if not nested:
        return levels.extend(values, size), lengths
    return _empty_spare(
        unchecked(values.values, levels.extend(values.lengths, size)), lengths
    ), lengths


def _empty_spare(x: Any, outer_lengths: HostOrDevice) -> Any:
    """Empties the sequences that the level above does not count, and hands bad lengths down."""
    if not isinstance(x, Ragged):
        return x
    xp = numpy_for(x.lengths, outer_lengths)
    lengths = xp.where(xp.arange(_count(x)) < outer_lengths.sum(), x.lengths, 0)
    lengths = checks.invalidate(lengths, (outer_lengths >= 0).all())
    return unchecked(_empty_spare(x.values, lengths), lengths)


@compiled()
def _fill_spare_rows(x: Ragged) -> jax.Array:
    """Stands a real token in for spare rows: zeros could make a function's gradient NaN."""
    live = segments_of(x).live
    stand_in = jax.lax.stop_gradient(select_rows(live[:1], x.values[:1], 1))
    return select_rows(live, x.values, stand_in)


@compiled()
def _clear_spare_rows(x: Ragged) -> jax.Array:
    segments = segments_of(x)
    return poison(select_rows(segments.live, x.values), segments.valid)
