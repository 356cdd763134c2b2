"""Multi-head attention."""

from typing import Any

import jax
from flax import nnx

from jaxseq.attention import multi_head
from jaxseq.attention.cache import KVCache, init_attention_cache
from jaxseq.attention.projections import init_attention
from jaxseq.core.checks import Lengths
from jaxseq.nn.base import Layer
from jaxseq.ragged.forms import Sequences


class MultiHeadAttention(Layer):
    """Self- or cross-attention over tokens `[in_features]`. It takes `init_attention`'s options."""

    _init = init_attention

    def __init__(self, in_features: int, num_heads: int, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(in_features, num_heads, rngs=rngs, **options)

    def __call__(
        self,
        query: Sequences,
        key: Sequences | None = None,
        value: Sequences | None = None,
        **options: Any,
    ) -> Sequences:
        """Returns outputs in the form of `query`. See `apply_attention`."""
        return self._run(multi_head.apply_attention, query, key, value, **options)

    def attention_weights(
        self, query: Sequences, key: Sequences | None = None, **options: Any
    ) -> jax.Array:
        """Returns `[batch, heads, time, key_time]`. See `jaxseq.attention_weights`."""
        options["batch_first"] = self.batch_first
        return multi_head.attention_weights(self.params, query, key, **options)

    def init_cache(self, batch: int, max_length: int) -> KVCache:
        """Returns room for `[batch, max_length]` tokens."""
        return init_attention_cache(self.params, batch, max_length, dtype=self.dtype)

    def step(
        self, cache: KVCache, x: Sequences, lengths: Lengths | None = None, **options: Any
    ) -> tuple[KVCache, Sequences]:
        """Continues causal self-attention, without dropout. See `step_attention`."""
        return multi_head.step_attention(
            self.params, cache, x, lengths, **self._settings, **options
        )
