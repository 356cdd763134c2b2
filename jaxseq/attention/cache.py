"""Keys and values that are kept from one decoding step to the next."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxseq.attention.projections import AttentionParams
from jaxseq.attention.tiles import Spans
from jaxseq.core.checks import Axes, check_sizes, check_type, invalidate, require
from jaxseq.core.parts import parts_dtype
from jaxseq.ragged.segments import Segments, arange, merge_axes, put_rows


class KVCache(NamedTuple):
    """The keys and values that one self-attention has seen.

    Attributes:
        keys: `[batch, max_length, key_heads, dim]`.
        values: `[batch, max_length, key_heads, dim]`.
        lengths: How many tokens each sequence has had, `[batch]`; -1 after an overflow.
    """

    keys: Float[Array, "batch max_length key_heads dim"]
    values: Float[Array, "batch max_length key_heads dim"]
    lengths: Int[Array, " batch"]

    @property
    def max_length(self) -> int:
        return self.keys.shape[1]

    @property
    def valid(self) -> Array:
        return jnp.all(self.lengths >= 0)

    @property
    def spans(self) -> Spans:
        starts = arange(self.keys.shape[0]) * self.max_length
        return Spans(starts, jnp.where(self.valid, self.lengths, self.max_length))

    def flat(self) -> tuple[Array, Array]:
        """The keys and values as rows."""
        return merge_axes(self.keys), merge_axes(self.values)

    def append(self, keys: Array, values: Array, segments: Segments) -> KVCache:
        """Adds the flat rows of some more tokens of each sequence."""
        lengths = self.lengths + segments.lengths
        valid = self.valid & segments.valid & jnp.all(lengths <= self.max_length)
        rows = segments.spread(self.spans.starts + self.lengths) + segments.positions
        rows = jnp.where(segments.live, rows, -1)

        def extend(old: Array, new: Array) -> Array:
            return put_rows(merge_axes(old), rows, new.astype(old.dtype)).reshape(old.shape)

        return KVCache(
            extend(self.keys, keys), extend(self.values, values), invalidate(lengths, valid)
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MemoryCache:
    """The keys and values of one cross-attention, which a beam's hypotheses share."""

    keys: Float[Array, "rows key_heads dim"]
    values: Float[Array, "rows key_heads dim"]
    spans: Spans
    valid: Array


def init_attention_cache(
    params: AttentionParams, batch: int, max_length: int, *, dtype: DTypeLike | None = None
) -> KVCache:
    """Returns an empty cache for `step_attention`: `[batch, max_length, key_heads, dim]`."""
    check_type("init_attention_cache", "params", params, AttentionParams)
    check_sizes("init_attention_cache", minimum=0, batch=batch, max_length=max_length)
    shape = batch, max_length, params.num_key_heads, params.head_features
    dtype = parts_dtype(dtype, params)
    if jax.default_backend() == "cpu" and dtype == jnp.bfloat16:
        # To write one token in bfloat16, XLA would convert the whole cache to float32 and back.
        dtype = jnp.float32
    keys, values = (jnp.zeros(shape, dtype) for _ in range(2))
    return KVCache(keys, values, jnp.zeros(batch, jnp.int32))


def check_cache(axes: Axes, name: str, cache: KVCache) -> None:
    """Checks the shapes of `cache`."""
    check_type(axes.caller, name, cache, KVCache)
    axes.check(f"{name}.keys", cache.keys, "batch max_length key_heads dim")
    axes.check(f"{name}.values", cache.values, "batch max_length key_heads dim")
    axes.check(f"{name}.lengths", cache.lengths, "batch", jnp.integer)


def check_room(caller: str, cache: KVCache, added: Array) -> None:
    """Raises, if it can be known now, unless `cache` has room for `added` more tokens."""
    held, added = jax.device_get((cache.lengths, added))
    needed = (held + added).max(initial=0)
    message = f"{caller}: the cache overflows: a sequence needs {{n}} places, and it has {{room}}."
    require(needed <= cache.max_length, message, n=needed, room=cache.max_length)
    require((held >= 0).all(), f"{caller}: the cache has overflowed, or was given bad lengths.")
