"""Attention with each sequence's whole score matrix at once: plain, and quadratic in memory."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxseq.attention.tiles import Heads, Strip, Tile, against_keys, finite_part, over_keys
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.ragged.segments import select_rows


def dense_weights(
    heads: Heads, ids: Int[Array, " ids"], sizes: tuple[int, int]
) -> Float[Array, "ids heads queries keys"]:
    """The attention weights of the sequences `ids`, padded to `sizes`. The values go unused."""
    tile = _whole_tile(heads, ids, sizes)
    return _weights(tile, _read(tile.queries, heads.query), _read(tile.keys, heads.key))


def dense_attention(
    heads: Heads, ids: Int[Array, " ids"], sizes: tuple[int, int]
) -> Float[Array, "ids queries heads value_dim"]:
    """The outputs of the sequences `ids`, padded to `sizes`."""
    tile = _whole_tile(heads, ids, sizes)
    key, value = _read(tile.keys, heads.key), _read(tile.keys, heads.value)
    weights = _weights(tile, _read(tile.queries, heads.query), key, value)
    value = finite_part(value) if tile.pattern.hides_keys else value
    return over_keys(tile.drop(weights), value).swapaxes(1, 2).astype(value.dtype)


def with_wide_bias(heads: Heads) -> Heads:
    """Makes the bias at least float32, so that its gradient is summed in that."""
    if (bias := heads.pattern.bias) is None:
        return heads
    bias = bias.astype(accumulation_dtype(bias.dtype))
    return heads._replace(pattern=dataclasses.replace(heads.pattern, bias=bias))


@jax.jit
def jaxseq_softmax(logits: Array) -> Array:
    """Softmax over the last axis. A row of minus infinity gives zeros, and so does its gradient.

    The ONNX export knows it by its name.
    """
    peak = logits.max(-1, keepdims=True, initial=jnp.finfo(logits.dtype).min)
    weights = jnp.exp(logits - jax.lax.stop_gradient(peak))
    total = weights.sum(-1, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)


def _whole_tile(heads: Heads, ids: Array, sizes: tuple[int, int]) -> Tile:
    pattern, first = with_wide_bias(heads).pattern, jnp.zeros_like(ids)
    queries = Strip.of(pattern.queries.take(ids), first, sizes[0])
    keys = Strip.of(pattern.keys.take(ids), first, sizes[1])
    return Tile(pattern, ids, queries, keys, heads.query.shape[1])


def _weights(tile: Tile, query: Array, key: Array, *values: Array) -> Array:
    if tile.pattern.hides_keys:
        # Zero times NaN is NaN, so bad numbers stay out of the products, and mark their scores.
        good_keys = jnp.stack([jnp.isfinite(x).all(3) for x in (key, *values)]).all(0)
        good_keys = jnp.repeat(good_keys, query.shape[1] // key.shape[1], axis=1)
        good = jnp.isfinite(query).all(3)[..., None] & good_keys[:, :, None]
        scores = against_keys(finite_part(query), finite_part(key)) + jnp.where(good, 0, jnp.nan)
    else:
        scores = against_keys(query, key)
    if 0 in scores.shape:
        return scores
    seen = None if tile.pattern.score_mod is None else tile.seen(tile.logits(scores))
    live = tile.queries.live[:, None, :, None]
    return jaxseq_softmax(jnp.where(live, tile.logits(scores, seen), -jnp.inf))


def _read(strip: Strip, values: Array) -> Array:
    """An empty sequence has no last row to repeat, so it reads zeros."""
    return select_rows(strip.live.any(1), strip.read(values))
