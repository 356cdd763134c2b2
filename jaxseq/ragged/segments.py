"""The index arithmetic that every operation on flat rows shares."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxseq.core.backends import exporter
from jaxseq.core.compiling import compiled
from jaxseq.core.loops import count_blocks, known, most_of_any_example, vary_like
from jaxseq.core.numerics import accumulation_dtype

TERMS = 128
"""The most terms to add one after another. The error of a float sum grows with their number."""


class Segments(NamedTuple):
    """Where each sequence lies in a buffer of rows.

    Bad lengths are replaced by an even split of the whole buffer. An operation can therefore
    index without fear, and `poison` on its result sends NaN back through every row and weight.
    """

    valid: Bool[Array, ""]
    lengths: Int[Array, " batch"]
    starts: Int[Array, " batch"]
    ids: Int[Array, " rows"]
    """The sequence that each row belongs to; `batch` for spare rows."""
    positions: Int[Array, " rows"]
    """Each row's place within its sequence."""

    # `jax.jit` reads the annotations before the class exists, so its name is quoted.
    @staticmethod
    @compiled("rows")
    def of(lengths: Int[Array, " batch"], rows: int) -> "Segments":  # noqa: UP037
        """Lays sequences of these lengths end to end in a buffer of `rows` rows."""
        batch = lengths.shape[0]
        valid = fits(lengths, rows)
        share, extra = jnp.divmod(jnp.int32(rows), jnp.maximum(jnp.int32(batch), 1))
        even = arange(batch + 1) * share + jnp.minimum(arange(batch + 1), extra)
        offsets = jnp.where(valid, offsets_of(lengths), even)
        starts, ends = offsets[:-1], offsets[1:]
        ids = prefix_sums(jnp.zeros(rows, jnp.int32).at[ends].add(1, mode="drop"))
        return Segments(valid, ends - starts, starts, ids, arange(rows) - offsets[ids])

    @property
    def live(self) -> Bool[Array, " rows"]:
        """Which rows hold a token."""
        return self.ids < self.lengths.shape[0]

    @property
    def total(self) -> Int[Array, ""]:
        """The number of tokens."""
        return self.lengths.sum(dtype=jnp.int32)

    @property
    def remaining(self) -> Int[Array, " rows"]:
        """How many tokens of its sequence follow each row. Negative for spare rows."""
        return self.spread(self.lengths) - 1 - self.positions

    @property
    def mirrored(self) -> Int[Array, " rows"]:
        """For each row, the one as far from the other end of its sequence. Spare rows stay."""
        shift = self.remaining - self.positions
        return arange(self.ids.shape[0]) + jnp.where(self.live, shift, 0)

    def spread(self, per_sequence: Array) -> Array:
        """Repeats one value per sequence over its rows. Spare rows get zero."""
        if jnp.issubdtype(per_sequence.dtype, jnp.inexact):
            return _spread(per_sequence, self)
        return take_rows(per_sequence, self.ids)

    def spread_tangent(self, per_sequence: Array) -> Array:
        """`spread` for a derivative rule. Run backwards, it is the tree of sums in `sum`."""
        spread = per_sequence.astype(accumulation_dtype(per_sequence.dtype))
        for sources, _ in reversed(self._pieces()):
            spread = take_rows(spread, sources)
        return spread.astype(per_sequence.dtype)

    def sum(self, values: Array) -> Array:
        """Sums each sequence's rows in their own dtype, and those of a long one piece by piece."""

        def add(longest: int | None, values: Array) -> Array:
            for targets, count in self._pieces(longest):
                zeros = jnp.zeros((count, *values.shape[1:]), values.dtype)
                values = add_rows(zeros, targets, values)
            return values

        return self.add_with_care(partial(add, 1), partial(add, None), values)

    def add_with_care(
        self, plain: Callable[[Array], Array], careful: Callable[[Array], Array], values: Array
    ) -> Array:
        """Sums `values` in the slower, `careful` way if the `plain` way could drift."""
        rows = known(self.ids.shape[0], TERMS**3)
        if rows <= 2 * TERMS or not jnp.issubdtype(values.dtype, jnp.inexact):
            return plain(values)
        long = most_of_any_example(self.lengths.max(initial=0)) > 2 * TERMS
        # An accelerator would wait for the host to choose a branch.
        return jax.lax.platform_dependent(
            values, cpu=partial(jax.lax.cond, long, careful, plain), default=careful
        )

    def _pieces(self, longest: int | None = None) -> list[tuple[Array, int]]:
        """The levels of a tree of sums: the piece that each row joins, and the number of pieces."""
        batch, rows = self.lengths.shape[0], self.ids.shape[0]
        longest = known(rows, TERMS**3) if longest is None else longest
        if longest <= 2 * TERMS:
            return [(self.ids, batch)]
        count = rows // TERMS + batch
        pieces = Segments.of(count_blocks(self.lengths, TERMS), count)
        targets = jnp.where(self.live, self.spread(pieces.starts) + self.positions // TERMS, -1)
        return [(targets, count), *pieces._pieces(count_blocks(longest, TERMS))]


@jax.custom_jvp
def _spread(per_sequence: Array, segments: Segments) -> Array:
    return take_rows(per_sequence, segments.ids)


@_spread.defjvp
def _(primals: tuple[Array, Segments], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    return _spread(*primals), primals[1].spread_tangent(tangents[0])


def arange(size: int) -> Int[Array, " size"]:
    """Indices are int32, with or without 64-bit mode."""
    return jnp.arange(size, dtype=jnp.int32)


@compiled()
def prefix_sums(counts: Int[Array, " size"] | Bool[Array, " size"]) -> Int[Array, " size"]:
    """`jnp.cumsum`, in int32.

    On a CPU, XLA compiles a loop over scalars to one kernel. Its own `cumsum` is a tree of
    overlapping windows, which takes several kernels and five times as long.
    """

    def in_turn(counts: Array) -> Array:
        zero = vary_like(jnp.int32(0), counts)
        return jax.lax.scan(lambda total, count: (total + count,) * 2, zero, counts)[1]

    counts, at_once = counts.astype(jnp.int32), partial(jnp.cumsum, dtype=jnp.int32)
    # For a few counts, the loop saves less than it costs to compile.
    if exporter.value is not None or known(counts.shape[0], 64) < 64:
        return at_once(counts)
    return jax.lax.platform_dependent(counts, cpu=in_turn, default=at_once)


def offsets_of(lengths: Int[Array, " batch"]) -> Int[Array, " batch+1"]:
    """Where each sequence starts, and where the last one ends."""
    return jnp.pad(prefix_sums(lengths), (1, 0))


def fits(lengths: Int[Array, " batch"], rows: int) -> Bool[Array, ""]:
    """Whether no length is negative and together they fit in `rows`."""
    ends = prefix_sums(lengths)  # The first to overflow is negative.
    return jnp.all((lengths >= 0) & (ends >= 0) & (ends <= rows))


def take_rows(values: Array, rows: Array, keep: Array | None = None) -> Array:
    """Gathers `values[rows]`, with zeros where `rows` is out of range or `keep` is false."""
    if values.shape[0] == 0:
        return jnp.zeros((*rows.shape, *values.shape[1:]), values.dtype)
    if keep is not None:
        rows = jnp.where(keep, rows, -1)
    zero = np.zeros((), values.dtype).item()
    return (
        jnp.asarray(values).at[rows].get(mode="fill", fill_value=zero, wrap_negative_indices=False)
    )


def peek_rows(values: Array, rows: Array) -> Array:
    """Gathers `values[rows]` where the caller ignores what rows out of range give."""
    if values.shape[0] == 0:
        return take_rows(values, rows)
    return jnp.asarray(values).at[rows].get(mode="clip", wrap_negative_indices=False)


def put_rows(buffer: Array, rows: Array, values: Array) -> Array:
    """Sets `buffer[rows]`, skipping rows that are out of range."""
    if buffer.shape[0] == 0:
        return buffer
    return buffer.at[rows].set(values, mode="drop", wrap_negative_indices=False)


def add_rows(buffer: Array, rows: Array, values: Array) -> Array:
    """Adds to `buffer[rows]`, skipping rows that are out of range."""
    if buffer.shape[0] == 0:
        return buffer
    return buffer.at[rows].add(values, mode="drop", wrap_negative_indices=False)


def select_rows(keep: Array, values: Array, otherwise: Any = 0) -> Array:
    """`jnp.where` with a mask over the leading axes. The result keeps the dtype of `values`."""
    mask = jnp.expand_dims(keep, tuple(range(keep.ndim, values.ndim)))
    return jnp.where(mask, values, jnp.asarray(otherwise, values.dtype))


def merge_axes(values: Array) -> Array:
    """Joins the first two axes into one."""
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def poison[T](tree: T, valid: Bool[Array, ""]) -> T:
    """Turns float leaves to NaN unless `valid`: by a product, so that gradients turn too."""

    def scale(leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        return leaf * jnp.where(valid, 1, jnp.nan).astype(leaf.dtype)

    return jax.tree.map(scale, tree)
