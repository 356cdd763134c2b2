"""PyTorch's `PackedSequence` and the functions that go with it."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxseq.core.checks import (
    Axes,
    Lengths,
    as_array,
    as_integers,
    as_lengths,
    check_choice,
    check_integer_range,
    invalidate,
    is_traced,
    numpy_for,
    require,
)
from jaxseq.core.compiling import compiled
from jaxseq.ragged.array import Ragged, segments_of, unchecked
from jaxseq.ragged.rearrange import sequence_reverse
from jaxseq.ragged.segments import Segments, arange, offsets_of, poison, put_rows, take_rows


class _Parts(NamedTuple):
    data: Array
    batch_sizes: Array
    sorted_indices: Array
    unsorted_indices: Array


class PackedSequence(_Parts):
    """Sequences in PyTorch's time-major order: all first tokens, then all second ones, and so on.

    Attributes:
        data: The tokens, `[rows, ...]`, longest sequence first within each time step.
        batch_sizes: How many sequences reach each time step, `[time]`.
        sorted_indices: The sequences from longest to shortest, `[batch]`. As in PyTorch, `None`
            says that they are in that order already.
        unsorted_indices: The rank of each sequence in that order, `[batch]`, or `None`.
    """

    __slots__ = ()

    def __new__(
        cls, data: Any, batch_sizes: Any, sorted_indices: Any = None, unsorted_indices: Any = None
    ) -> Self:
        # The indices are filled in here, because under jit only their shape tells the batch size.
        # JAX also rebuilds this tuple around leaves that are not arrays.
        if sorted_indices is None and _is_concrete_vector(batch_sizes):
            sorted_indices = np.arange(np.asarray(batch_sizes)[:1].sum(), dtype=np.int32)
        if unsorted_indices is None and _is_concrete_vector(sorted_indices):
            unsorted_indices = np.argsort(np.asarray(sorted_indices)).astype(np.int32)
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)


def _is_concrete_vector(x: Any) -> bool:
    listed = isinstance(x, list | tuple) or hasattr(x, "__array__")
    return listed and not is_traced(x) and np.ndim(x) == 1 and np.asarray(x).dtype.kind in "iu"


def pack_padded_sequence(padded: Any, lengths: Lengths, *, batch_first: bool) -> PackedSequence:
    """Packs `[batch, time, ...]` or `[time, batch, ...]`. Lengths may be unsorted, or zero.

    With concrete lengths the result equals PyTorch's. With traced ones `data` has `batch * time`
    rows and `batch_sizes` has `time` entries, and the spare ones are zero.

    Example:
        >>> packed = jaxseq.pack_padded_sequence([[1, 0], [2, 3]], [1, 2], batch_first=True)
        >>> packed.data.tolist(), packed.batch_sizes.tolist()
        ([2, 1, 3], [2, 1])
    """
    axes, padded = Axes("pack_padded_sequence"), as_array(padded, "pack_padded_sequence", "padded")
    axes.check("padded", padded, "batch time ..." if batch_first else "time batch ...", None)
    lengths = as_lengths(axes, "lengths", lengths, at_most=axes["time"])
    padded = padded if batch_first else padded.swapaxes(0, 1)
    if is_traced(lengths):
        return _pack(Ragged.from_padded(padded, lengths), axes["time"])
    x = Ragged.from_padded(padded, lengths, capacity=int(lengths.sum()))
    return _pack(x, int(lengths.max(initial=0)))


def pad_packed_sequence(
    packed: PackedSequence,
    *,
    batch_first: bool,
    padding_value: Any = 0,
    total_length: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns `[batch, time, ...]` or `[time, batch, ...]`, and the lengths `[batch]`.

    `time` defaults to the longest length or, if that is traced, to the size of `batch_sizes`.
    """
    packed = check_packed(Axes("pad_packed_sequence"), "packed", packed)
    x, sizes = unpack(packed), packed.batch_sizes
    longest = sizes.shape[0] if is_traced(sizes) else int(np.count_nonzero(sizes))
    padded = x.to_padded(
        longest if total_length is None else total_length, fill_value=padding_value
    )
    return (padded if batch_first else padded.swapaxes(0, 1)), x.lengths


def pack_sequence(sequences: Sequence[Any]) -> PackedSequence:
    """Packs a list of arrays `[length, ...]`."""
    x = Ragged.from_list(sequences, depth=1)
    return _pack(x, int(x.lengths.max(initial=0)))


def unpack_sequence(packed: PackedSequence) -> list[jax.Array]:
    """Returns the arrays `[length, ...]` in their original order. Needs concrete lengths."""
    packed = check_packed(Axes("unpack_sequence"), "packed", packed)
    with jax.ensure_compile_time_eval():
        lengths = packed_lengths(packed)
    return list(unchecked(unpack(packed).values, lengths))


def pad_sequence(
    sequences: Sequence[Any],
    *,
    batch_first: bool,
    padding_value: Any = 0,
    padding_side: Literal["right", "left"] = "right",
) -> jax.Array:
    """Stacks arrays `[length, ...]` into `[batch, longest, ...]` or `[longest, batch, ...]`."""
    check_choice("pad_sequence", "padding_side", padding_side, ("right", "left"))
    step = -1 if padding_side == "left" else 1
    x = Ragged.from_list(sequences, depth=1)
    x = sequence_reverse(x) if step < 0 else x
    padded = x.to_padded(int(x.lengths.max(initial=0)), fill_value=padding_value)[:, ::step]
    return padded if batch_first else padded.swapaxes(0, 1)


def check_packed(axes: Axes, name: str, packed: PackedSequence) -> PackedSequence:
    """Checks that the parts agree. Traced ones that do not get ranks of -1."""
    if not isinstance(packed, PackedSequence):
        raise TypeError(
            f"{axes.caller}: `{name}` must be a PackedSequence, got {type(packed).__name__}."
        )
    own, where = Axes(axes.caller), f"{axes.caller}: `{name}"
    own.check(f"{name}.data", packed.data, "rows ...", None)
    check_integer_range(axes.caller, f"{name}.data", packed.data)
    sizes = as_integers(own, f"{name}.batch_sizes", packed.batch_sizes, "time")
    order = as_integers(own, f"{name}.sorted_indices", packed.sorted_indices, "batch")
    ranks = as_integers(own, f"{name}.unsorted_indices", packed.unsorted_indices, "batch")
    xp = numpy_for(sizes, order, ranks)
    falling = (xp.diff(sizes, prepend=own["batch"], append=0) <= 0).all()
    valid = require(falling, where + ".batch_sizes` must fall from at most {n}.", n=own["batch"])
    message = where + ".batch_sizes` sum to {total}, but there are {rows} rows."
    valid &= require(sizes.sum() <= own["rows"], message, total=sizes.sum(), rows=own["rows"])
    inverse = (xp.take(ranks, order, mode="clip") == xp.arange(own["batch"])).all()
    inverse &= (ranks >= 0).all()
    valid &= require(inverse, where + ".unsorted_indices` must undo `sorted_indices`.")
    return PackedSequence(packed.data, sizes, order, invalidate(ranks, valid))


def packed_lengths(packed: PackedSequence) -> Int[Array, " batch"]:
    """The length of each sequence, in the original order."""
    ranks = packed.unsorted_indices
    by_rank = _count_above(packed.batch_sizes, ranks.shape[0])
    return jnp.where(ranks >= 0, take_rows(by_rank, ranks), -1)


def packed_rows(packed: PackedSequence, segments: Segments) -> Int[Array, " rows"]:
    """Where each row of the ragged layout lies in `packed.data`; -1 for spare rows."""
    step_starts = take_rows(offsets_of(packed.batch_sizes), segments.positions)
    rows = step_starts + segments.spread(packed.unsorted_indices).astype(jnp.int32)
    return jnp.where(segments.valid, jnp.where(segments.live, rows, -1), arange(rows.shape[0]))


@compiled()
def unpack(packed: PackedSequence) -> Ragged:
    """Returns a checked `packed` as a `Ragged` of the same capacity."""
    lengths = packed_lengths(packed)
    segments = Segments.of(lengths, packed.data.shape[0])
    return unchecked(take_rows(packed.data, packed_rows(packed, segments)), lengths)


def repack(packed: PackedSequence, segments: Segments, values: Array) -> Array:
    """Puts rows of the ragged layout in the order of `packed.data`."""
    rows = values.shape[0]
    sources = put_rows(jnp.full(rows, -1, jnp.int32), packed_rows(packed, segments), arange(rows))
    return take_rows(values, sources)


@compiled("time")
def _pack(x: Ragged, time: int) -> PackedSequence:
    segments = segments_of(x)
    order = jnp.argsort(-segments.lengths).astype(jnp.int32)
    ranks = invalidate(put_rows(order, order, arange(order.shape[0])), segments.valid)
    packed = PackedSequence(x.values, _count_above(segments.lengths, time), order, ranks)
    return packed._replace(data=poison(repack(packed, segments, x.values), segments.valid))


def _count_above(sizes: Array, count: int) -> Int[Array, " count"]:
    """How many of `sizes` exceed 0, 1, 2, ... It turns lengths into batch sizes, and back."""
    histogram = jnp.zeros(count, np.int32).at[sizes].add(1, mode="drop")
    return sizes.shape[0] - jnp.cumsum(histogram)
