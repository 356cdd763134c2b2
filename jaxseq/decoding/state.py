"""What a search does to a step function's state, at a cost that follows its cached tokens."""

import dataclasses
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxseq.attention.cache import KVCache, MemoryCache
from jaxseq.core.checks import Axes
from jaxseq.core.loops import count_blocks, repeat, vary_like
from jaxseq.ragged.array import Ragged
from jaxseq.ragged.segments import arange, merge_axes, peek_rows, put_rows

_TOKENS_PER_COPY = 128
"""How many cached tokens one trip of the copying loop moves."""


def release_caches[State](state: State, live: Bool[Array, " rows"]) -> State:
    """Empties each cache's rows that are not `live`: they then cost little and cannot overflow."""

    def release(node: Any) -> Any:
        if not _is_cache(node) or node.lengths.shape[-1:] != live.shape:
            return node
        # The minimum keeps the negative length that records an overflow.
        keep = jnp.broadcast_to(live, node.lengths.shape)
        return node._replace(lengths=jnp.where(keep, node.lengths, jnp.minimum(node.lengths, 0)))

    return jax.tree.map(release, state, is_leaf=_is_cache)


def take_state[State](state: State, rows: Array, batch: int, *, in_place: bool = False) -> State:
    """Takes these `rows` of every array `[batch, ...]`. A memory's keys and values are shared.

    With `in_place`, a row that others take must also keep its own place. A cache then copies only
    the tokens of the rows that change.
    """

    def take(path: Any, node: Any) -> Any:
        if isinstance(node, MemoryCache):
            return dataclasses.replace(node, spans=take_state(node.spans, rows, batch))
        if _is_cache(node):
            return node._replace(lengths=peek_rows(node.lengths, rows))
        name = f"state{jax.tree_util.keystr(path)}"
        Axes("beam_search", batch=batch).check(name, node, "batch ...", None)
        return peek_rows(node, rows)

    def is_whole(node: Any) -> bool:
        return isinstance(node, MemoryCache | Ragged) or (in_place and _is_cache(node))

    state = jax.tree.map_with_path(take, state, is_leaf=is_whole)
    if not in_place:
        return state
    nodes, tree = jax.tree.flatten(state, is_leaf=_is_cache)
    copied = iter(_copy_tokens(list(filter(_is_cache, nodes)), rows))
    return jax.tree.unflatten(tree, [next(copied) if _is_cache(x) else x for x in nodes])


def _is_cache(node: object) -> bool:
    return isinstance(node, KVCache)


def _copy_tokens(caches: list[KVCache], sources: Int[Array, " rows"]) -> list[KVCache]:
    """Fills each row, up to the length that it already has, from its row of `sources`."""
    if not caches:
        return caches
    longest = reduce(jnp.maximum, [cache.lengths for cache in caches], jnp.int32(0))
    counts = jnp.where(sources == arange(sources.shape[0]), 0, longest)
    ends, total = jnp.cumsum(counts, dtype=jnp.int32), counts.sum(dtype=jnp.int32)

    def copy_some(trip: Array, buffers: Any) -> Any:
        numbers = trip * _TOKENS_PER_COPY + arange(_TOKENS_PER_COPY)
        rows = (numbers[:, None] >= ends[None, :]).sum(1, dtype=jnp.int32)
        positions = numbers - peek_rows(ends - counts, rows)

        def copy(buffer: Array) -> Array:
            room, flat = buffer.shape[1], merge_axes(buffer)
            tokens = peek_rows(flat, peek_rows(sources, rows) * room + positions)
            targets = jnp.where((numbers < total) & (positions < room), rows * room + positions, -1)
            return put_rows(flat, targets, tokens).reshape(buffer.shape)

        return jax.tree.map(copy, buffers)

    buffers = vary_like([(cache.keys, cache.values) for cache in caches], sources)
    buffers = repeat(count_blocks(total, _TOKENS_PER_COPY), copy_some, buffers)
    return [x._replace(keys=k, values=v) for x, (k, v) in zip(caches, buffers, strict=True)]
