"""Attention with each sequence's whole score matrix at once: plain, and quadratic in memory."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxseq.attention.tiles import Pattern, Strip, Tile, against_keys, over_keys
from jaxseq.ragged.segments import select_rows


def dense_weights(
    query: Array, key: Array, pattern: Pattern, ids: Array, sizes: tuple[Any, Any]
) -> tuple[Float[Array, "ids heads queries keys"], Tile]:
    """The attention weights of the sequences `ids`, padded to `sizes`, and their tile."""
    first = jnp.zeros_like(ids)
    queries = Strip.of(pattern.queries, ids, first, sizes[0])
    tile = Tile(pattern, ids, queries, Strip.of(pattern.keys, ids, first, sizes[1]), query.shape[1])
    scores = against_keys(_read(queries, query), _read(tile.keys, key))
    if 0 in scores.shape:
        return scores, tile
    seen = None if pattern.score_mod is None else tile.seen(tile.logits(scores))
    logits = tile.logits(scores, seen)
    return jaxseq_softmax(jnp.where(queries.live[:, None, :, None], logits, -jnp.inf)), tile


def dense_attention(
    query: Array, key: Array, value: Array, pattern: Pattern, ids: Array, sizes: tuple[Any, Any]
) -> Float[Array, "ids queries heads dim"]:
    """The outputs of the sequences `ids`, padded to `sizes`."""
    weights, tile = dense_weights(query, key, pattern, ids, sizes)
    attended = over_keys(tile.drop(weights), _read(tile.keys, value))
    return attended.swapaxes(1, 2).astype(value.dtype)


@jax.jit
def jaxseq_softmax(scores: Array) -> Array:
    """Softmax over the last axis. A row of minus infinity gives zeros, and so does its gradient.

    The ONNX export knows it by its name.
    """
    peak = scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
    weights = jnp.exp(scores - jax.lax.stop_gradient(peak))
    total = weights.sum(-1, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)


def _read(strip: Strip, values: Array) -> Array:
    """An empty sequence has no last row to repeat, so it reads zeros."""
    return select_rows(strip.live.any(1), strip.read(values))
