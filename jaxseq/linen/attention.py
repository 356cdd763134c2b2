"""Multi-head attention."""

from typing import Any

import jax
from flax import linen

from jaxseq.attention import multi_head
from jaxseq.attention.cache import KVCache, init_attention_cache
from jaxseq.attention.projections import init_attention
from jaxseq.core.checks import Lengths
from jaxseq.linen.base import Layer, layout, width
from jaxseq.ragged.forms import Sequences


class Headed(Layer):
    """A module with `HeadOptions`."""

    num_heads: int
    num_key_heads: int | None = None
    head_features: int | None = None
    rotary_base: float | None = None

    @linen.nowrap
    def _stored(self) -> Any:
        """The weights that exist already, for a method with no input to infer widths from."""
        # Any width that splits into heads gives the same tree.
        return self._read(*layout(type(self)._init, in_features=self.num_heads, **self._options()))


class MultiHeadAttention(Headed):
    """Self- or cross-attention, from queries `[features]` to outputs of that width."""

    _init = init_attention

    @linen.compact
    def __call__(
        self,
        query: Sequences,
        key: Sequences | None = None,
        value: Sequences | None = None,
        **options: Any,
    ) -> Sequences:
        """Returns outputs in the form of `query`. See `apply_attention`."""
        keys = width(query if key is None else key)
        values = keys if value is None else width(value)
        params = self._params(in_features=width(query), key_features=keys, value_features=values)
        return multi_head.apply_attention(params, query, key, value, **self._mode(**options))

    def attention_weights(
        self, query: Sequences, key: Sequences | None = None, **options: Any
    ) -> jax.Array:
        """Returns `[batch, heads, time, key_time]`. See `jaxseq.attention_weights`."""
        options["batch_first"] = self.batch_first
        return multi_head.attention_weights(self._stored(), query, key, **options)

    def init_cache(self, batch: int, max_length: int) -> KVCache:
        """Returns room for `[batch, max_length]` tokens."""
        return init_attention_cache(self._stored(), batch, max_length, dtype=self.dtype)

    def step(
        self, cache: KVCache, x: Sequences, lengths: Lengths | None = None, **options: Any
    ) -> tuple[KVCache, Sequences]:
        """Continues causal self-attention, without dropout. See `step_attention`."""
        options |= self._settings()
        return multi_head.step_attention(self._stored(), cache, x, lengths, **options)
