"""The order in which the tiled kernel visits tiles, and the sizes that it works in.

Each sequence's queries are cut into strips. A group is a few strips with about as many keys to
see, which walk over their keys together, one tile of each at a time.
"""

import math
from typing import NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxseq.attention.tiles import Heads, Strip, Tile
from jaxseq.core.loops import count_blocks, known, power_of_two, repeat
from jaxseq.ragged.segments import Segments, arange, put_rows, take_rows

Read = TypeVar("Read")
Sums = TypeVar("Sums")
Buffers = TypeVar("Buffers")


class Plan(NamedTuple):
    """Static sizes: groups side by side, tiles in a group, and the sides of a tile."""

    groups: int
    tiles: int
    queries: int
    keys: int

    @classmethod
    def of(cls, heads: Heads, *, group_size: int, groups: int) -> "Plan":
        """Plans for at most `groups` groups at a time, each of about `group_size` numbers."""
        batch = known(heads.batch, 64)
        rows = known(heads.query.shape[0], 4096)

        def side(index: int, buffer: Array, scale: float) -> int:
            # Half a tile is wasted at each sequence's end, and each tile has a fixed cost.
            mean_length = heads.pattern.fill[index] * known(buffer.shape[0], 4096) / batch
            size = power_of_two(scale * math.sqrt(mean_length), 1, 128)
            return min(size, known(heads.sizes[index], size))

        queries = side(0, heads.query, 6.6)
        keys = side(1, heads.key, 9)
        # What a tile holds: its scores, and its queries, keys, values and outputs.
        size = heads.query.shape[1] * (queries * keys + 2 * (queries + keys) * heads.query.shape[2])
        tiles = max(1, group_size // size)
        needed = min(rows, rows // queries + batch)
        return cls(1 if needed <= tiles else groups, min(tiles, needed), queries, keys)


class Group(NamedTuple):
    """Strips of queries, and the run of keys that each one sees."""

    ids: Int[Array, " tiles"]
    queries: Strip
    first_keys: Int[Array, " tiles"]
    key_counts: Int[Array, " tiles"]

    @classmethod
    def of(cls, heads: Heads, ids: Array, first: Array, size: int) -> "Group":
        """`size` queries from position `first` of each of the sequences `ids`."""
        pattern = heads.pattern
        at = first if pattern.offsets is None else first + take_rows(pattern.offsets, ids)
        before, after = pattern.window
        end = take_rows(pattern.keys.lengths, ids)
        start = jnp.zeros_like(at) if before is None else jnp.maximum(at - before, 0)
        end = end if after is None else jnp.minimum(end, at + size + after)
        return cls(ids, Strip.of(pattern.queries, ids, first, size), start, end - start)

    def tile(self, heads: Heads, index: Array, size: int) -> Tile:
        """The tiles of this group's keys from number `index * size` on."""
        first, end = self.first_keys + index * size, self.first_keys + self.key_counts
        keys = Strip.of(heads.pattern.keys, self.ids, first, size, end)
        return Tile(heads.pattern, self.ids, self.queries, keys, heads.query.shape[1])

    def write(self, buffer: Array, per_query: Array) -> Array:
        return put_rows(buffer, self.queries.targets, per_query.swapaxes(1, 2))


class Pass(Protocol[Read, Sums, Buffers]):
    """Work on each group, with running sums of its own, and buffers that all of them fill."""

    def begin(self, group: Group, /) -> tuple[Read, Sums]:
        """Returns what it has read for the group's queries, and the initial sums."""

    def visit(
        self, tile: Tile, read: Read, sums: Sums, buffers: Buffers, /
    ) -> tuple[Sums, Buffers]:
        """Adds one tile of each strip."""

    def end(self, group: Group, sums: Sums, buffers: Buffers, /) -> Buffers:
        """Writes the group's results."""


def run_pass(
    work: Pass[Read, Sums, Buffers], heads: Heads, plan: Plan, buffers: Buffers
) -> Buffers:
    """Visits every tile in which a query may see a key."""
    pattern = heads.pattern
    order = jnp.argsort(-pattern.keys.lengths).astype(jnp.int32)
    counts = count_blocks(pattern.queries.lengths, plan.queries)[order]
    strips = Segments.of(counts, heads.query.shape[0] // plan.queries + heads.batch)
    owners = strips.spread(order + 1)  # Counted from 1, so that 0 is a strip past the last.

    def find_group(number: Array) -> Group:
        chosen = number * plan.tiles + arange(plan.tiles)
        first = take_rows(strips.positions, chosen) * plan.queries
        return Group.of(heads, take_rows(owners, chosen) - 1, first, plan.queries)

    def run_groups(index: Array, buffers: Buffers) -> Buffers:
        groups = [find_group(index * plan.groups + offset) for offset in range(plan.groups)]
        reads, start = zip(*map(work.begin, groups), strict=True)

        def run_tiles(
            index: Array, carry: tuple[list[Sums], Buffers]
        ) -> tuple[list[Sums], Buffers]:
            sums, buffers = list(carry[0]), carry[1]
            for i, (group, read) in enumerate(zip(groups, reads, strict=True)):
                tile = group.tile(heads, index, plan.keys)
                sums[i], buffers = work.visit(tile, read, sums[i], buffers)
            return sums, buffers

        most = jnp.stack([group.key_counts for group in groups]).max(initial=0)
        sums, buffers = repeat(count_blocks(most, plan.keys), run_tiles, (list(start), buffers))
        for group, group_sums in zip(groups, sums, strict=True):
            buffers = work.end(group, group_sums, buffers)
        return buffers

    return repeat(count_blocks(strips.total, plan.groups * plan.tiles), run_groups, buffers)
