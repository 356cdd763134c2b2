"""`Ragged`: a batch of sequences as one flat buffer plus lengths."""

import operator
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxseq.core import checks
from jaxseq.core.checks import Axes, Lengths, as_array, as_lengths, is_traced
from jaxseq.ragged import layouts, levels, lists
from jaxseq.ragged.levels import Capacity, MaxLength
from jaxseq.ragged.operators import TokenArray
from jaxseq.ragged.structure import (
    attach,
    bounded_lengths,
    build,
    count_entries,
    is_untyped,
    level_lengths,
    levels_of,
    replace_innermost,
    segments_of,
    take_sequences,
    with_zeros,
)

__all__ = ["Ragged", "innermost_of", "replace_innermost", "segments_of", "unchecked"]


class Ragged(TokenArray):
    """A batch of sequences of different lengths, as a pytree of static shape.

    Operators act on each token, as they would on an array of that token's shape.

    Args:
        values: The tokens of every sequence end to end, `[rows, ...]`, or a `Ragged`, which nests.
        lengths: How many entries of `values` each sequence has, `[batch]`.
        capacity: The number of entries to keep room for. Without it, `lengths` must use them all.
        max_length: A static bound on the lengths. A longer sequence is a bad length.

    Example:
        >>> x = jaxseq.Ragged(np.arange(5), [2, 0, 3], capacity=8)
        >>> x
        Ragged([[0, 1], [], [2, 3, 4]], dtype=int64, capacity=8)
        >>> x.to_padded(3).tolist()
        [[0, 1, 0], [0, 0, 0], [2, 3, 4]]
    """

    __slots__ = ()

    def __init__(
        self,
        values: Any,
        lengths: Lengths,
        *,
        capacity: int | None = None,
        max_length: int | None = None,
    ) -> None:
        parts = attach("Ragged", "lengths", values, lengths, capacity, max_length)
        self.values, self.lengths, self._max_length = parts

    @classmethod
    def from_nested_lengths(
        cls,
        values: Any,
        nested_lengths: Sequence[Lengths],
        *,
        capacity: Capacity = None,
        max_length: MaxLength = None,
    ) -> Ragged:
        """Splits `values` `[rows, ...]` by levels of lengths, outermost first.

        Each level counts entries of the next. `capacity` and `max_length` are for the innermost
        level, or tuples for every level.
        """
        caller, depth = "Ragged.from_nested_lengths", len(nested_lengths)
        checks.check_sizes(caller, levels=depth)
        room = levels.per_level(caller, "capacity", capacity, depth)
        bounds = levels.per_level(caller, "max_length", max_length, depth)
        for level, lengths in reversed(list(enumerate(nested_lengths))):
            parts = attach(caller, f"level {level}", values, lengths, room[level], bounds[level])
            values = unchecked(*parts)
        return values

    @classmethod
    def from_list(
        cls,
        sequences: Sequence[Any],
        *,
        capacity: Capacity = None,
        max_length: MaxLength = None,
        depth: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Ragged:
        """Joins arrays `[length, ...]` or nested lists, on the host.

        Every level of lists is ragged, unless `depth` says that deeper ones are feature axes.
        """
        if depth is None:
            given = [len(sizes) for sizes in (capacity, max_length) if isinstance(sizes, Sequence)]
            depth = given[0] if given else lists.list_depth(sequences)
        values, nested = lists.flatten_lists("Ragged.from_list", sequences, depth, dtype)
        return cls.from_nested_lengths(values, nested, capacity=capacity, max_length=max_length)

    @classmethod
    def from_padded(cls, padded: Any, lengths: Lengths, *, capacity: int | None = None) -> Ragged:
        """Drops the padding of `[batch, time, ...]`.

        Without a `capacity`, it is `batch * time`, and `max_length` is `time`. With one there is
        no bound, so that batches padded to different times share one compiled program.
        """
        axes = Axes("Ragged.from_padded")
        padded = as_array(padded, axes.caller, "padded")
        axes.check("padded", padded, "batch time ...", None)
        lengths = as_lengths(axes, "lengths", lengths, at_most=axes["time"])
        capacity, max_length = _room_for_padded(axes, capacity)
        lengths = levels.check_room(axes.caller, lengths, capacity)
        return unchecked(layouts.unpad(padded, lengths, capacity), lengths, max_length)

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
        max_length = np.shape(padded)[1] if capacity is None else None
        return cls(inner, outer.lengths, capacity=count_entries(inner), max_length=max_length)

    @classmethod
    def from_mask(cls, padded: Any, mask: Any, *, capacity: int | None = None) -> Ragged:
        """Keeps the tokens of `[batch, time, ...]` where the boolean `[batch, time]` is True.

        The capacity and the bound follow `from_padded`'s rule.
        """
        axes = Axes("Ragged.from_mask")
        padded, mask = as_array(padded, axes.caller, "padded"), as_array(mask)
        axes.check("padded", padded, "batch time ...", None)
        axes.check("mask", mask, "batch time", jnp.bool_)
        capacity, max_length = _room_for_padded(axes, capacity)
        lengths = levels.check_room(axes.caller, mask.sum(1, dtype=np.int32), capacity)
        return unchecked(layouts.unmask(padded, mask, capacity), lengths, max_length)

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
        values = values if isinstance(values, Ragged) else as_array(values, axes.caller)
        axes.bind("rows", count_entries(values), "values")
        lengths = levels.count_segments(axes, segment_ids, num_segments)
        return cls(values, lengths, capacity=capacity)

    def to_list(self) -> list[Any]:
        """Returns nested lists, with a NumPy array `[length, ...]` for each innermost sequence."""
        entries = self.values.to_list() if self.depth > 1 else np.asarray(self.values)
        return lists.split_rows(entries, self._host_lengths("to_list"))

    def to_padded(self, max_length: MaxLength = None, *, fill_value: Any = 0) -> jax.Array:
        """Returns `[batch, max_length, ...]`. A nested batch takes one bound for each level.

        A bound that is left out, or `None`, is the batch's own `max_length`.
        """
        axes = Axes("Ragged.to_padded", levels=self.depth)
        bounds = list(max_length) if isinstance(max_length, Sequence) else [max_length]
        bounds = [None] * self.depth if max_length is None else bounds
        axes.bind("levels", len(bounds), "max_length")
        fill = checks.as_scalar(axes.caller, "fill_value", fill_value, self.dtype)
        fill = None if isinstance(fill_value, int) and fill_value == 0 else fill
        padded = self.flat_values
        for level, bound in reversed(list(zip(levels_of(self), bounds, strict=True))):
            if (bound := level.max_length if bound is None else bound) is None:
                raise ValueError(
                    "Ragged.to_padded: this batch has no `max_length`, so pass one. A shape that "
                    "followed the lengths would recompile for every batch."
                )
            checks.check_sizes(axes.caller, minimum=0, max_length=bound)
            as_lengths(Axes(axes.caller), "lengths", level.lengths, at_most=bound)
            padded = layouts.pad_or_mark(padded, bounded_lengths(level), bound, fill)
        return padded

    def take(self, indices: Any, *, capacity: Capacity = None) -> Ragged:
        """Returns the sequences at `indices` `[count]`, in that order.

        The capacity defaults to what they need or, if that is traced, to this batch's.
        """
        rows = checks.as_integers(Axes("Ragged.take"), "indices", indices, "count")
        batch = count_entries(self)
        outside = ((rows < -batch) | (rows >= batch)).sum()
        message = "Ragged.take: {n} of `indices` lie outside the batch of {batch}."
        valid = checks.require(outside == 0, message, n=outside, batch=batch)
        room = levels.per_level("Ragged.take", "capacity", capacity, self.depth)
        rows = checks.numpy_for(rows, batch).where(rows < 0, rows + batch, rows)
        return take_sequences(self, rows, valid, room)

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

    def __iter__(self) -> Iterator[Any]:
        return iter(lists.split_rows(self.values, self._host_lengths("__iter__")))

    def __repr__(self) -> str:
        on_hand = all(isinstance(leaf, np.ndarray | jax.Array) for leaf in jax.tree.leaves(self))
        try:
            if not on_hand or is_traced(self) or self.flat_values.ndim != 1:
                raise ValueError
            tokens = reprlib.repr(jax.tree.map(np.ndarray.tolist, self.to_list()))
        except ValueError, AttributeError:  # Also under vmap, or with bad lengths.
            shown = getattr(self.values, "shape", self.values)
            return f"Ragged(values={shown}, lengths={self.lengths})"
        return f"Ragged({tokens}, dtype={self.dtype}, capacity={self.capacity})"

    def _host_lengths(self, method: str) -> np.ndarray:
        if is_traced(self.lengths):
            raise TypeError(f"Ragged.{method} needs concrete lengths. Use `take` or `to_padded`.")
        return level_lengths(f"Ragged.{method}", self)


def unchecked(values: Any, lengths: Any, max_length: int | None = None) -> Ragged:
    """Builds a `Ragged` from parts that are known to agree."""
    return build(Ragged, values, lengths, max_length)


def _unflatten(max_length: int | None, children: Iterable[Any]) -> Ragged:
    values, lengths = children
    return build(Ragged, values, lengths, max_length)


_KEYS = jax.tree_util.GetAttrKey("values"), jax.tree_util.GetAttrKey("lengths")
jax.tree_util.register_pytree_with_keys(
    Ragged,
    lambda x: (zip(_KEYS, (x.values, x.lengths), strict=True), x.max_length),
    _unflatten,
    lambda x: ((x.values, x.lengths), x.max_length),
)


def innermost_of(axes: Axes, name: str, x: Ragged, token: str = "...", kind: Any = None) -> Ragged:
    """Checks that `x` is a `Ragged` of such tokens, binds `batch`, and returns its last level."""
    checks.check_type(axes.caller, name, x, Ragged)
    inner = x.innermost
    if kind is jnp.integer and is_untyped(inner):
        inner = with_zeros(inner, (), np.int32)
    axes.check(name, inner.values, f"{name}_rows {token}".strip(), kind)
    axes.check(f"{name}.lengths", inner.lengths, "batch", jnp.integer)
    return inner


def _room_for_padded(axes: Axes, capacity: int | None) -> tuple[int, int | None]:
    """The capacity and the bound of a batch that comes from `[batch, time, ...]`."""
    return (axes["batch"] * axes["time"], axes["time"]) if capacity is None else (capacity, None)
