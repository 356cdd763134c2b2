"""Attention tile by tile, with an online softmax and a backward pass that recomputes scores."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxseq.attention.dense import dense_attention
from jaxseq.attention.tiles import Pattern, Strip, Tile, against_keys, over_keys, over_queries
from jaxseq.autodiff import floats
from jaxseq.kernels import Implementation, run_kernel
from jaxseq.loops import count_blocks, known, power_of_two, repeat
from jaxseq.numerics import cast_like, wide_dtype, zeros_like
from jaxseq.ragged import layouts
from jaxseq.ragged.segments import Segments, add_rows, arange, put_rows, select_rows, take_rows


class Heads(NamedTuple):
    """The kernel's inputs, all of one dtype. The queries lie end to end and are already scaled."""

    query: Float[Array, "rows heads dim"]
    key: Float[Array, "key_rows key_heads dim"]
    value: Float[Array, "key_rows key_heads value_dim"]
    pattern: Pattern

    @property
    def batch(self) -> int:
        return self.pattern.queries.lengths.shape[0]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:2], self.value.shape[2])

    @property
    def sizes(self) -> tuple[Any, Any]:
        """Bounds on the query and key lengths, if only the sizes of their buffers."""
        queries, keys = self.pattern.bounds
        return (
            self.query.shape[0] if queries is None else queries,
            self.key.shape[0] if keys is None else keys,
        )


def attend(heads: Heads, implementation: Implementation) -> Float[Array, "rows heads value_dim"]:
    """Returns each query's weighted mean of the values it sees, or zero if it sees none."""
    if 0 in (heads.batch, *heads.sizes, heads.query.shape[0], heads.key.shape[0]):
        return jnp.zeros(heads.output_shape, heads.value.dtype)
    return run_kernel(Attention(), heads, implementation)


class Attention:
    """A kernel from `Heads` to outputs."""

    def reference(self, heads: Heads) -> Array:
        @jax.checkpoint
        def one_sequence(index: Array) -> Array:
            return dense_attention(*heads, index[None], heads.sizes)[0]

        padded = lax.map(one_sequence, arange(heads.batch))
        return layouts.unpad(padded, heads.pattern.queries.lengths, heads.query.shape[0])

    def forward(self, heads: Heads, *, save: bool, wide: bool) -> tuple[Array, Array | None]:
        dtype = wide_dtype(heads.value.dtype)

        def run_group(group: _Group, carry: Any) -> Any:
            query = group.queries.read(heads.query)

            def run_tile(tile: Tile, carry: Any) -> Any:
                peak, total, attended = carry
                scores = tile.scores(query, tile.keys.read(heads.key))
                new_peak = jnp.maximum(peak, scores.max(3))
                weights, decay = jnp.exp(scores - new_peak[..., None]), jnp.exp(peak - new_peak)
                update = over_keys(tile.drop(weights), tile.keys.read(heads.value))
                return (
                    new_peak,
                    decay * total + weights.sum(3),
                    decay[..., None] * attended + update,
                )

            zeros = jnp.zeros((*query.shape[:3], heads.value.shape[2]), dtype)
            start = zeros[..., 0] + jnp.finfo(dtype).min, zeros[..., 0], zeros
            peak, total, attended = group.for_tiles(run_tile, start)
            blind = total == 0
            attended = select_rows(~blind, attended * (1 / total)[..., None])
            results = attended.astype(heads.value.dtype), jnp.where(blind, 0, peak + jnp.log(total))
            return tuple(map(group.write, carry, results))

        outputs = jnp.zeros(heads.output_shape, heads.value.dtype)
        log_totals = jnp.zeros(heads.output_shape[:2], dtype)
        outputs, log_totals = _for_groups(heads, wide, run_group, (outputs, log_totals))
        return outputs, log_totals if save else None

    def backward(
        self, heads: Heads, outputs: Array, log_totals: Array, d_outputs: Array, *, wide: bool
    ) -> Heads:
        key_heads, dtype = heads.key.shape[1], log_totals.dtype

        def run_group(group: _Group, carry: Any) -> Any:
            query, output, d_output, log_total = map(
                group.queries.read, (heads.query, outputs, d_outputs, log_totals)
            )
            expected = (output.astype(dtype) * d_output).sum(3, keepdims=True)

            def run_tile(tile: Tile, carry: Any) -> Any:
                d_query, d_key, d_value, d_bias = carry
                key, value = tile.keys.read(heads.key), tile.keys.read(heads.value)
                weights = jnp.exp(tile.scores(query, key) - log_total[..., None])
                d_scores = weights * (tile.drop(against_keys(d_output, value)) - expected)

                def collect(buffer: Array, weights: Array, per_query: Array) -> Array:
                    per_key = over_queries(weights, per_query, key_heads).swapaxes(1, 2)
                    return add_rows(buffer, tile.keys.targets, per_key)

                return (
                    d_query + over_keys(d_scores, key),
                    collect(d_key, d_scores, query),
                    collect(d_value, tile.drop(weights), d_output),
                    None if d_bias is None else _add_to_bias(d_bias, tile, d_scores),
                )

            d_query, *rest = group.for_tiles(run_tile, (jnp.zeros(query.shape, dtype), *carry[1:]))
            return group.write(carry[0], select_rows(group.key_counts > 0, d_query)), *rest

        inputs = heads.query, heads.key, heads.value, heads.pattern.bias
        sums = _for_groups(heads, wide, run_group, zeros_like(inputs, wide_dtype))
        *d_heads, d_bias = cast_like(sums, inputs)
        return Heads(*d_heads, floats(heads.pattern).replace(bias=d_bias))


class _Plan(NamedTuple):
    """The static sizes of a group of tiles."""

    tiles: int
    queries: int
    keys: int

    @classmethod
    def of(cls, heads: Heads, wide: bool) -> "_Plan":
        batch, (rows, num_heads, _) = known(heads.batch, 64), heads.query.shape

        def side(rows: int, bound: int, most: int) -> int:
            # Half a tile is wasted at each sequence's end, and each tile has a fixed cost.
            mean_length = known(rows, 4096) / batch
            size = power_of_two((8 if wide else 4) * math.sqrt(mean_length), 8, most)
            return min(size, known(bound, size), math.ceil(mean_length))

        queries = side(rows, heads.sizes[0], 128)
        keys = side(heads.key.shape[0], heads.sizes[1], 512)
        scores = 2**24 if wide else 2**16
        tiles = max(1, scores // (num_heads * max(queries, 8) * max(keys, 32)))
        needed = min(known(rows, 4096), known(rows, 4096) // queries + batch)
        return cls(min(tiles, needed), queries, keys)


class _Group(NamedTuple):
    """Strips of queries that are worked on together, and the run of keys that each one sees."""

    heads: Heads
    plan: _Plan
    ids: Int[Array, " tiles"]
    queries: Strip
    first_keys: Int[Array, " tiles"]
    key_counts: Int[Array, " tiles"]

    @classmethod
    def of(cls, heads: Heads, plan: _Plan, ids: Array, first: Array) -> "_Group":
        pattern = heads.pattern
        at = first if pattern.offsets is None else first + take_rows(pattern.offsets, ids)
        (before, after), end = pattern.window, take_rows(pattern.keys.lengths, ids)
        start = jnp.zeros_like(at) if before is None else jnp.maximum(at - before, 0)
        end = end if after is None else jnp.minimum(end, at + plan.queries + after)
        queries = Strip.of(pattern.queries, ids, first, plan.queries)
        return cls(heads, plan, ids, queries, start, end - start)

    def for_tiles(self, body: Callable[[Tile, Any], Any], carry: Any) -> Any:
        pattern, size, num_heads = self.heads.pattern, self.plan.keys, self.heads.query.shape[1]

        def trip(index: Array, carry: Any) -> Any:
            keys = Strip.of(pattern.keys, self.ids, self.first_keys + index * size, size)
            return body(Tile(pattern, self.ids, self.queries, keys, num_heads), carry)

        return repeat(count_blocks(self.key_counts.max(initial=0), size), trip, carry)

    def write(self, buffer: Array, per_query: Array) -> Array:
        return put_rows(buffer, self.queries.targets, per_query.swapaxes(1, 2))


def _for_groups(heads: Heads, wide: bool, body: Callable[[_Group, Any], Any], carry: Any) -> Any:
    """Cuts the queries into strips, and groups those that have about as many keys to visit."""
    plan, pattern = _Plan.of(heads, wide), heads.pattern
    order = jnp.argsort(-pattern.keys.lengths).astype(jnp.int32)
    counts = count_blocks(pattern.queries.lengths, plan.queries)[order]
    strips = Segments.of(counts, heads.query.shape[0] // plan.queries + heads.batch)

    def trip(index: Array, carry: Any) -> Any:
        chosen = index * plan.tiles + arange(plan.tiles)
        ids = jnp.where(chosen < strips.total, take_rows(strips.spread(order), chosen), -1)
        first = take_rows(strips.positions, chosen) * plan.queries
        return body(_Group.of(heads, plan, ids, first), carry)

    return repeat(count_blocks(strips.total, plan.tiles), trip, carry)


def _add_to_bias(d_bias: Array, tile: Tile, d_scores: Array) -> Array:
    index = (jnp.broadcast_to(at, d_scores.shape) for at in tile.index(d_bias))
    update = jnp.where(tile.visible(), d_scores, 0)
    return d_bias.at[tuple(index)].add(update, mode="drop", wrap_negative_indices=False)
