"""The order in which the tiled kernel visits tiles, and the sizes that it works in.

Each sequence's queries are cut into strips. A group is a few strips with about as many keys to
see, which walk over their keys together, one tile of each at a time.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxseq.attention.backends.bins import Bins, SharedTile, list_owners, safe_to_share
from jaxseq.attention.tiles import Heads, Spans, Strip, Tile
from jaxseq.core.checks import is_traced
from jaxseq.core.loops import count_blocks, known, repeat, vary_like
from jaxseq.ragged.segments import Segments, arange, peek_rows, put_rows, take_rows


class Plan(NamedTuple):
    """A back end's choice of static sizes."""

    queries: int
    keys: int
    """With `queries`, the sides of a tile."""
    tiles: int
    """The tiles in a group."""
    groups: int = 1
    """The groups that a round works on side by side."""
    rounds: int | None = None
    """How many rounds are sure to hold every strip. Without it, the lengths decide."""
    steps: int | None = None
    """How many tiles are sure to hold the keys of any strip. Without it, the lengths decide."""
    shares_bins: bool = False
    """Whether short sequences share tiles."""


def mean_lengths(heads: Heads) -> tuple[float, float]:
    """A guess at the mean query length and the mean key length."""
    queries, keys = (known(x.shape[0], 4096) / known(heads.batch, 64) for x in heads[:2])
    return queries * heads.pattern.fill[0], keys * heads.pattern.fill[1]


def most_strips(heads: Heads, size: int) -> int:
    """How many strips of `size` queries the batch can have."""
    rows, batch, bound = heads.query.shape[0], heads.batch, heads.sizes[0]
    if is_traced(rows, batch, bound):
        return rows // size + batch
    return min(rows // size + batch, rows, batch * count_blocks(bound, size))


def tile_size(heads: Heads, queries: int, keys: int) -> int:
    """The numbers that a tile holds: its scores, and its queries, keys, values and outputs."""
    _, count, dim = heads.query.shape
    return known(count, 8) * (queries * keys + 2 * (queries + keys) * known(dim, 64))


class Group(NamedTuple):
    """Strips of queries, and the run of keys that each one sees."""

    ids: Int[Array, " tiles"]
    queries: Strip
    keys: Spans
    """Each strip's sequence of keys, cut short after the last that the strip sees."""
    first_keys: Int[Array, " tiles"]

    @classmethod
    def of(cls, strips: Int[Array, "tiles 7"], size: int) -> Group:
        """Reads some rows of the table of `_list_strips`."""
        number, start, length, first, key_start, key_end, first_key = strips.T
        queries = Strip.of(Spans(start, length), first, size)
        return cls(number - 1, queries, Spans(key_start, key_end), first_key)

    def write(self, buffer: Array, per_query: Array) -> Array:
        return put_rows(buffer, self.queries.targets, per_query.swapaxes(1, 2))


class Pass[Read, Sums, Buffers](Protocol):
    """Work on each group, with running sums of its own, and buffers that all of them fill."""

    def summed(self) -> tuple[list[Array], list[Array]]:
        """The query rows and the key rows from which a NaN could spread through a tile."""

    def begin(self, group: Group, /) -> tuple[Read, Sums]:
        """Returns what it has read for the group's queries, and the initial sums."""

    def visit(
        self, tile: Tile, read: Read, sums: Sums, buffers: Buffers, /
    ) -> tuple[Sums, Buffers]:
        """Adds one tile of each strip."""

    def end(self, group: Group, sums: Sums, buffers: Buffers, /) -> Buffers:
        """Writes the group's results."""


def run_pass[Read, Sums, Buffers](
    work: Pass[Read, Sums, Buffers], heads: Heads, plan: Plan, buffers: Buffers
) -> Buffers:
    """Visits every tile in which a query may see a key."""
    if plan.shares_bins:
        # Both lists depend on the lengths alone, so XLA makes them once for a whole stack.
        fill = partial(Bins.of, heads.pattern, (plan.queries, plan.keys))
        both = jax.vmap(lambda x: _list_strips(heads, plan, fill(x)))(jnp.array([True, False]))
        safe = safe_to_share(heads.pattern, *work.summed())
        strips, busy = (jnp.where(safe, shared, apart) for shared, apart in both)
        owners = list_owners(heads)
    else:
        (strips, busy), owners = _list_strips(heads, plan, None), None
    per_round = plan.groups * plan.tiles

    def find_tile(group: Group, step: Array) -> Tile:
        keys = Strip.of(group.keys, group.first_keys + step * plan.keys, plan.keys)
        parts = heads.pattern, group.ids, group.queries, keys, heads.query.shape[1]
        if owners is None:
            return Tile(*parts)
        return SharedTile(*parts, peek_rows(owners, group.queries.rows))

    def run_round(index: Array, buffers: Buffers) -> Buffers:
        chosen = take_rows(strips, index * per_round + arange(per_round))
        groups = [Group.of(part, plan.queries) for part in jnp.split(chosen, plan.groups)]
        reads, start = zip(*map(work.begin, groups), strict=True)

        def run_step(step: Array, carry: tuple[list[Sums], Buffers]) -> tuple[list[Sums], Buffers]:
            sums, buffers = list(carry[0]), carry[1]
            for i, (group, read) in enumerate(zip(groups, reads, strict=True)):
                sums[i], buffers = work.visit(find_tile(group, step), read, sums[i], buffers)
            return sums, buffers

        # The first strip has the most keys.
        steps = count_blocks(groups[0].keys.lengths[0] - groups[0].first_keys[0], plan.keys)
        sums, buffers = _loop(plan.steps, steps, run_step, (list(start), buffers))
        for group, group_sums in zip(groups, sums, strict=True):
            buffers = work.end(group, group_sums, buffers)
        return buffers

    return _loop(plan.rounds, count_blocks(busy, per_round), run_round, buffers)


def _list_strips(heads: Heads, plan: Plan, bins: Bins | None) -> tuple[Array, Array]:
    """A row for each strip that sees a key, most keys first, and their count. Zeros are idle."""
    pattern = heads.pattern
    queries, keys = (pattern.queries, pattern.keys) if bins is None else (bins.queries, bins.keys)
    counts = count_blocks(queries.lengths, plan.queries)
    strips = Segments.of(counts, most_strips(heads, plan.queries))
    queries, keys = queries.take(strips.ids), keys.take(strips.ids)
    first = strips.positions * plan.queries
    at = first if pattern.offsets is None else first + strips.spread(pattern.offsets)
    before, after = pattern.window
    start = jnp.zeros_like(at) if before is None else jnp.maximum(at - before, 0)
    end = keys.lengths if after is None else jnp.minimum(keys.lengths, at + plan.queries + after)
    if bins is not None:  # A shared bin is one tile, whose positions are not those of the window.
        end = jnp.where(strips.spread(bins.shared), keys.lengths, end)
    table = jnp.stack([strips.ids + 1, *queries, first, keys.starts, end, start], axis=1)
    order = jnp.argsort(start - end)
    return take_rows(table, order, (start < end)[order]), (start < end).sum(dtype=jnp.int32)


def _loop[Sums](
    static: int | None, needed: Array, body: Callable[[Array, Sums], Sums], carry: Sums
) -> Sums:
    """Makes a `static` number of trips, if the plan has one, or else as many as are `needed`."""
    if static is None:
        return repeat(needed, body, carry)
    if static == 1:
        return body(jnp.int32(0), carry)
    return lax.scan(lambda c, i: (body(i, c), None), vary_like(carry, needed), arange(static))[0]
