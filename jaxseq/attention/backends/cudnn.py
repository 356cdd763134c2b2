"""NVIDIA's fused attention, through `jax.nn.dot_product_attention`. It runs only when named.

cuDNN takes padded arrays and skips the padding, so only the attention itself is padded.
"""

import dataclasses
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxseq.attention.tiles import Heads, Spans, Strip, finite_part
from jaxseq.core.backends import Backend
from jaxseq.ragged import layouts
from jaxseq.ragged.segments import arange, take_rows


@dataclasses.dataclass(frozen=True)
class CudnnAttention(Backend[Heads, Array]):
    kernel: Literal["cudnn", "xla"] = "cudnn"
    """JAX's `"xla"` stands in for cuDNN, so that the code around it can be tested on a CPU."""

    def refusal(self, inputs: Heads) -> str | None:
        query, _, value, pattern = inputs
        dim = query.shape[2]
        reasons = {
            f"it needs bfloat16 or float16, got {query.dtype}": query.dtype.itemsize != 2,
            f"a head's width must be a multiple of 8, got {dim}": dim % 8 != 0,
            "values must be as wide as keys": value.shape[2] != dim,
            "a Ragged needs a `max_length`": None in pattern.bounds,
            "it takes no `mask`, `bias` or `score_mod`": pattern.has_gaps,
            "it takes no `window`": pattern.window not in ((None, None), (None, 0)),
            "it takes no attention dropout": pattern.noise.seed is not None,
            "it takes no cache": pattern.offsets is not None,
            "it needs an NVIDIA GPU": self.kernel == "cudnn" and jax.default_backend() != "gpu",
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def __call__(self, heads: Heads) -> Array:
        queries, keys = heads.pattern.queries, heads.pattern.keys
        keys = keys._replace(lengths=jnp.where(queries.lengths > 0, keys.lengths, 0))
        query = _pad(heads.query, queries, heads.sizes[0])
        key, value = (_pad(x, keys, heads.sizes[1]) for x in (heads.key, heads.value))
        is_causal = heads.pattern.hides_keys
        y = jax.nn.dot_product_attention(
            query,
            # Zero times NaN is NaN, so a bad number would reach the queries that it is hidden from.
            *(finite_part(x) if is_causal else x for x in (key, value)),
            scale=1.0,
            is_causal=is_causal,
            # cuDNN is given no empty sequence. One key of zeros stands for none, and gives zero.
            query_seq_lengths=jnp.clip(queries.lengths, 1, query.shape[1]),
            key_value_seq_lengths=jnp.clip(keys.lengths, 1, key.shape[1]),
            implementation=self.kernel,
        )
        unpad = partial(layouts.unpad, lengths=queries.lengths, capacity=heads.query.shape[0])
        if not is_causal:
            return unpad(y)
        spoilt = unpad(_sees_bad_key(query, key, value))
        return unpad(y) * jnp.where(spoilt, jnp.nan, 1).astype(y.dtype)


def _pad(rows: Array, spans: Spans, size: int) -> Array:
    """`[batch, time, heads, dim]`, with zeros past each sequence's end."""
    size += size % 2  # JAX refuses to differentiate at an odd length.
    return take_rows(rows, Strip.of(spans, jnp.zeros_like(spans.starts), size).targets)


def _sees_bad_key(query: Array, key: Array, value: Array) -> Array:
    """Whether a key or value up to each query's position is not finite."""
    bad = ~(jnp.isfinite(key) & jnp.isfinite(value)).all(3, keepdims=True)
    first = jnp.where(bad.any(1), bad.argmax(1), query.shape[1])
    first = jnp.repeat(first, query.shape[2] // key.shape[2], axis=1)
    return arange(query.shape[1])[None, :, None, None] >= first[:, None]
