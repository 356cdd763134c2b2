"""The levels of a `Ragged`: which rows of its buffer belong to which sequence."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxseq.core import checks
from jaxseq.core.checks import Axes, HostOrDevice, Lengths, as_array, as_lengths, is_traced
from jaxseq.core.compiling import compiled
from jaxseq.ragged import layouts, levels, lists, sums
from jaxseq.ragged.levels import Capacity, MaxLength
from jaxseq.ragged.segments import Segments, arange, fits, poison, select_rows, take_rows


class Structure:
    """The part of `Ragged` that does not look at what the tokens hold."""

    __slots__ = ("_max_length", "lengths", "values")
    values: Any
    lengths: HostOrDevice
    _max_length: int | None

    @property
    def depth(self) -> int:
        """The number of ragged levels."""
        return len(self.nested_lengths)

    @property
    def capacity(self) -> int:
        """The number of entries in `values`, spare ones included."""
        return count_entries(self.values)

    @property
    def max_length(self) -> int | None:
        """A static bound on `lengths`, or `None`. It is part of the tree structure."""
        return self._max_length

    @property
    def offsets(self) -> HostOrDevice:
        """Where each sequence starts in `values`, and where the last ends: `[batch + 1]`."""
        return levels.lengths_to_offsets(self.lengths)

    @property
    def nested_lengths(self) -> list[HostOrDevice]:
        """The lengths `[entries]` of every level, outermost first."""
        return [level.lengths for level in levels_of(self)]

    @property
    def innermost(self) -> Self:
        """The sequences of tokens, without the levels above them."""
        return levels_of(self)[-1]

    @property
    def flat_values(self) -> HostOrDevice:
        """The tokens, `[rows, ...]`, spare rows included."""
        return self.innermost.values

    @property
    def mask(self) -> jax.Array:
        """Which of the `[capacity]` entries of `values` belong to a sequence."""
        return _mask(_outline(self))

    @property
    def segment_ids(self) -> jax.Array:
        """The sequence of each of the `[capacity]` entries; the batch size for spare ones."""
        return _segment_ids(_outline(self))

    @property
    def positions(self) -> jax.Array:
        """The place of each token `[rows]` in its innermost sequence; 0 for spare rows."""
        return _positions(_outline(self.innermost))

    def is_valid(self) -> jax.Array:
        """A boolean scalar: whether the lengths of every level fit. Works on traced lengths."""
        return _is_valid([_outline(level) for level in levels_of(self)])

    def with_flat_values(self, values: Any) -> Self:
        """Returns the same structure around other tokens `[rows, ...]`."""
        axes = Axes("Ragged.with_flat_values", rows=self.innermost.capacity)
        axes.check("values", values, "rows ...", None)
        checks.check_integer_range(axes.caller, "values", values)
        return with_tokens(self, values)

    def with_capacity(self, capacity: Capacity) -> Self:
        """Returns the same sequences in `[capacity, ...]` rows, which must hold them all.

        For a nested batch, a tuple gives the room under every level.
        """
        caller = "Ragged.with_capacity"
        sizes = levels.per_level(caller, "capacity", capacity, self.depth)
        values = self.flat_values
        for level, size in reversed(list(zip(levels_of(self), sizes, strict=True))):
            lengths = level.lengths
            if size is not None:
                lengths = levels.check_room(caller, level_lengths(caller, level), size)
                values = _resize_entries(values, size)
            values = with_level(level, _empty_spare(values, lengths), lengths)
        return values

    def with_max_length(self, max_length: MaxLength) -> Self:
        """Returns the same sequences with this bound on their lengths `[batch]`, or with none.

        For a nested batch, a number bounds the innermost level, and a tuple every level.
        """
        axes = Axes("Ragged.with_max_length")
        kept = None if max_length is None else [level.max_length for level in levels_of(self)]
        bounds = levels.per_level(axes.caller, "max_length", max_length, self.depth, kept)
        values = self.flat_values
        for level, bound in reversed(list(zip(levels_of(self), bounds, strict=True))):
            bound = levels.as_bound(axes.caller, bound)
            lengths = level_lengths(axes.caller, level)
            lengths = as_lengths(Axes(axes.caller), "lengths", lengths, at_most=bound)
            values = build(type(self), _empty_spare(values, lengths), lengths, bound)
        return values

    def __len__(self) -> int:
        return self.lengths.shape[0]


def build[R: Structure](kind: type[R], values: Any, lengths: Any, max_length: int | None) -> R:
    """Builds a batch from parts that are known to agree."""
    x = object.__new__(kind)
    x.values, x.lengths, x._max_length = values, lengths, max_length
    return x


def with_level[R: Structure](x: R, values: Any, lengths: Any) -> R:
    """Replaces the values and the lengths of the outermost level, and keeps its bound."""
    return build(type(x), values, lengths, x.max_length)


def with_tokens[R: Structure](x: R, values: Any, lengths: Any = None) -> R:
    """Replaces the tokens and, if given, the innermost lengths. Every level keeps its bound."""
    inner = x.innermost
    lengths = inner.lengths if lengths is None else lengths
    return replace_innermost(x, with_level(inner, values, lengths))


def replace_innermost(x: Structure, inner: Any) -> Any:
    """Puts `inner`, which has an entry for each innermost sequence, under the outer levels."""
    for level in reversed(levels_of(x)[:-1]):
        inner = with_level(level, inner, level.lengths)
    return inner


def levels_of[R: Structure](x: R) -> list[R]:
    """`x` and each batch that is nested in it, outermost first."""
    return [x, *levels_of(x.values)] if isinstance(x.values, Structure) else [x]  # type: ignore[list-item]


def is_untyped(x: Structure) -> bool:
    """Whether `x` looks like lists without a token, whose dtype and shape were only a guess."""
    if x.values.dtype != np.float32 or x.values.ndim != 1:
        return False
    return x.capacity == 0 or not (is_traced(x.lengths) or np.any(np.asarray(x.lengths)))


def with_zeros[R: Structure](x: R, token: tuple[int, ...], dtype: DTypeLike) -> R:
    """The same lengths around tokens of zeros."""
    zeros = checks.numpy_for(x.capacity).zeros((x.capacity, *token), dtype)
    return with_level(x, zeros, x.lengths)


def count_entries(values: Any) -> int:
    """The rows of an array, or the sequences of a batch."""
    return (values.lengths if isinstance(values, Structure) else values).shape[0]


def level_lengths(caller: str, x: Structure) -> HostOrDevice:
    """The outermost lengths, checked against the bound and the capacity."""
    lengths = as_lengths(Axes(caller), "lengths", x.lengths, at_most=x.max_length)
    return levels.check_room(caller, lengths, x.capacity)


def known_lengths(caller: str, x: Structure) -> HostOrDevice:
    """The outermost lengths, for deriving others: in NumPy if concrete, and all -1 if bad."""
    if is_traced(x.lengths, x.capacity, x.max_length):
        return checks.invalidate(x.lengths, segments_of(x).valid).astype(jnp.int32)
    return level_lengths(caller, x)


def segments_of(x: Structure) -> Segments:
    """Where the sequences of the outermost level lie."""
    Axes("Ragged").check("lengths", x.lengths, "batch", jnp.integer)
    segments = Segments.of(bounded_lengths(x), x.capacity)
    if is_traced(segments.valid):
        message = "Ragged: `lengths` do not fit in {n} rows"
        message += "." if x.max_length is None else f", or exceed `max_length`, {x.max_length}."
        checks.require(segments.valid, message, n=x.capacity)
    return segments


def bounded_lengths(x: Structure) -> HostOrDevice:
    """The outermost lengths, with -1 for those beyond the bound.

    Constructors check the bound, but a pytree can be rebuilt around other lengths.
    """
    if x.max_length is None:
        return x.lengths
    xp = checks.numpy_for(x.lengths, x.max_length)
    return xp.where(x.lengths > x.max_length, -1, x.lengths)


def attach(
    caller: str,
    name: str,
    values: Any,
    lengths: Lengths,
    capacity: int | None,
    max_length: int | None,
) -> tuple[Any, HostOrDevice, int | None]:
    """Checks one level of lengths against `values`, and extends those to `capacity`."""
    axes, nested = Axes(caller), isinstance(values, Structure)
    if not nested:
        values = as_array(values, caller, "values")
        axes.check("values", values, "rows ...", None)
    elif values.depth >= lists.MAX_DEPTH:
        raise ValueError(f"{caller}: sequences may nest at most {lists.MAX_DEPTH} levels deep.")
    unit = "sequences in the next level" if nested else "rows"
    max_length = levels.as_bound(caller, max_length)
    lengths = as_lengths(axes, name, lengths, at_most=max_length)
    lengths = levels.check_total(caller, name, lengths, count_entries(values), unit, capacity)
    values = values if capacity is None else _resize_entries(values, capacity)
    return _empty_spare(values, lengths), lengths, max_length


def take_sequences[R: Structure](x: R, rows: Any, valid: Any, room: list[int | None]) -> R:
    """Gathers the sequences `rows`, with an empty one wherever a row is out of range."""
    if is_traced(x.lengths, rows):
        lengths = _take_lengths(_outline(x), rows)
    else:
        known = level_lengths("Ragged.take", x)
        lengths = levels.extend(known, len(x) + 1)[np.clip(rows, -1, len(x))]
    capacity = room[0]
    if capacity is None:
        capacity = x.capacity if is_traced(lengths) else int(lengths.sum())
    lengths = checks.invalidate(levels.check_room("Ragged.take", lengths, capacity), valid)
    sources = _sources(_outline(x), rows, lengths, capacity)
    values: Structure | jax.Array
    if isinstance(x.values, Structure):
        values = take_sequences(x.values, sources, (lengths >= 0).all(), room[1:])
    else:
        values = _take_tokens(x.values, sources, lengths)
    return with_level(x, values, lengths)


def _outline[R: Structure](x: R) -> R:
    """The outermost level over empty tokens, so that a call neither moves nor reads real ones."""
    return with_zeros(x, (0,), np.int32)


def _resize_entries(values: Any, size: int) -> Any:
    if isinstance(values, Structure):
        return with_level(values, values.values, levels.resize(values.lengths, size))
    return levels.resize(values, size)


def _empty_spare(x: Any, outer_lengths: HostOrDevice) -> Any:
    """Empties the sequences that the level above does not count, and hands bad lengths down."""
    if not isinstance(x, Structure):
        return x
    xp = checks.numpy_for(x.lengths, outer_lengths)
    lengths = xp.where(xp.arange(len(x), dtype=np.int32) < outer_lengths.sum(), x.lengths, 0)
    lengths = checks.invalidate(lengths, (outer_lengths >= 0).all())
    return with_level(x, _empty_spare(x.values, lengths), lengths)


@compiled()
def _mask(x: Structure) -> jax.Array:
    return segments_of(x).live


@compiled()
def _segment_ids(x: Structure) -> jax.Array:
    return segments_of(x).ids


@compiled()
def _positions(x: Structure) -> jax.Array:
    segments = segments_of(x)
    return select_rows(segments.live, segments.positions)


@compiled()
def _is_valid(outlines: list[Structure]) -> jax.Array:
    return jnp.stack([fits(bounded_lengths(x), x.capacity) for x in outlines]).all()


@compiled()
def _take_lengths(x: Structure, rows: jax.Array) -> jax.Array:
    return checks.invalidate(take_rows(x.lengths, rows), _is_valid([x]))


@compiled("capacity")
def _sources(x: Structure, rows: jax.Array, lengths: jax.Array, capacity: int) -> jax.Array:
    """The entry of `x` that each of `capacity` entries is copied from; -1 for spare ones."""
    starts = take_rows(x.offsets, rows)
    return layouts.gather_spans(arange(x.capacity) + 1, starts, lengths, capacity) - 1


@compiled()
def _take_tokens(values: jax.Array, sources: jax.Array, lengths: jax.Array) -> jax.Array:
    return poison(sums.take_repeatedly(values, sources), fits(lengths, sources.shape[0]))
