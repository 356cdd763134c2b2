"""Puts neighbouring short sequences in one tile, where a mask keeps them apart.

A tile for each would be mostly padding, or too small to multiply fast. The schedule treats a bin as
one sequence.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxseq.attention.tiles import Heads, Pattern, Spans, Tile
from jaxseq.core.loops import most_of_any_example, vary_like
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.ragged.segments import Segments, arange, select_rows


class Bins(NamedTuple):
    """Runs of whole sequences, each listed in the place of its last one. Other places are empty."""

    queries: Spans
    keys: Spans
    shared: Bool[Array, " batch"]

    @classmethod
    def of(cls, pattern: Pattern, room: tuple[int, int], may_share: Bool[Array, ""]) -> Bins:
        """Fills bins in order. Each has `room` for so many queries and keys."""
        queries, keys = pattern.queries, pattern.keys

        def place(held: Array, sequence: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            lengths, follows = sequence
            joins = follows & (held[0] + lengths[0] <= room[0]) & (held[1] + lengths[1] <= room[1])
            held = jnp.where(joins, held, 0) + lengths
            return held, (held, joins)

        follows = may_share & (keys.starts == jnp.roll(keys.ends, 1))
        sequences = jnp.stack([queries.lengths, keys.lengths], axis=1), follows
        full = vary_like(jnp.array(room, jnp.int32) + 1, sequences)
        held, joins = lax.scan(place, full, sequences)[1]
        sizes = select_rows(~jnp.roll(joins, -1), held).T
        return cls(
            Spans(queries.ends - sizes[0], sizes[0]), Spans(keys.ends - sizes[1], sizes[1]), joins
        )


def safe_to_share(pattern: Pattern, by_query: list[Array], by_key: list[Array]) -> Array:
    """Whether these rows hold no bad number, and none so large that a product could overflow.

    The mask gives a neighbour a weight of zero, but zero times NaN is NaN.
    """
    sizes = [_sum_of_squares(x, pattern.queries.ends.max()) for x in by_query]
    sizes += [_sum_of_squares(x, pattern.keys.ends.max()) for x in by_key]
    return most_of_any_example(jnp.where(sum(sizes) < 1e30, 0, 1)) == 0


def list_owners(heads: Heads) -> Int[Array, "rows 4"]:
    """For each query: its sequence, its position, and the first row and the count of its keys."""
    rows = Segments.of(heads.pattern.queries.lengths, heads.query.shape[0])
    return jnp.stack([rows.ids, rows.positions, *heads.pattern.keys.take(rows.ids)], axis=1)


@dataclasses.dataclass(frozen=True)
class SharedTile(Tile):
    """A tile of a bin. It takes no mask, bias or `score_mod`, and no cache."""

    owners: Int[Array, "tiles queries 4"]
    """Its queries' rows of `list_owners`."""

    def own_keys(self) -> Array:
        key = self.coordinates()[3]
        return super().own_keys() & (key >= 0) & (key < self.owners[:, None, :, 3:])

    def coordinates(self) -> tuple[Array, Array, Array, Array]:
        ids, positions, key_starts, _ = jnp.split(self.owners[:, None], 4, axis=3)
        keys = self.keys.rows[:, None, None, :] - key_starts
        return ids, super().coordinates()[1], positions, keys


@jax.custom_jvp
def _sum_of_squares(x: Array, end: Array) -> Array:
    """Of the rows before `end`. In forward mode it counts the tangents too, which meet likewise."""
    x = x.astype(accumulation_dtype(x.dtype))
    return jnp.where(arange(x.shape[0]) < end, (x * x).sum((1, 2)), 0).sum()


@_sum_of_squares.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    total = _sum_of_squares(*primals) + _sum_of_squares(tangents[0], primals[1])
    return total, jnp.zeros_like(total)
