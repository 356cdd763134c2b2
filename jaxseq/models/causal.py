"""What GPT-2 and Llama share: a causal stack between an embedding and its logits."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxseq import Ragged, TransformerCache, nn, sequence_pool, sequence_slice
from jaxseq.models.calls import call_compiled, check_ids
from jaxseq.models.generation import LanguageModel
from jaxseq.models.layers import Table


class CausalModel(LanguageModel):
    """A decoder-only model. A family builds these sub-modules, and may add positions."""

    embed: Table
    embed_dropout: nnx.Dropout
    decoder: nn.TransformerEncoder
    lm_head: Table | None

    def __call__(
        self, ids: Ragged, *, deterministic: bool | None = None, rngs: nnx.Rngs | None = None
    ) -> Ragged:
        """Returns the logits `[vocabulary]` of each token's successor, or with no head, states."""
        fn = CausalModel._encode if self.head == "base" else CausalModel._predict
        return call_compiled(fn, self, self._check(ids), deterministic=deterministic, rngs=rngs)

    def encode(
        self, ids: Ragged, *, deterministic: bool | None = None, rngs: nnx.Rngs | None = None
    ) -> Ragged:
        """Returns each token's last hidden state `[features]`."""
        ids = self._check(ids)
        return call_compiled(CausalModel._encode, self, ids, deterministic=deterministic, rngs=rngs)

    def _check(self, ids: Ragged) -> Ragged:
        return check_ids("ids", ids, self.config["vocab_size"], self.max_length)

    def _embed(self, ids: jax.Array, positions: jax.Array) -> jax.Array:
        return self.embed(ids)

    def _encode(self, ids: Ragged, **noise: Any) -> Ragged:
        x = self.embed_dropout(self._embed(ids.values, ids.positions), **noise)
        return self.decoder(ids.with_flat_values(x), **noise)

    def _predict(self, ids: Ragged, **noise: Any) -> Ragged:
        return self._encode(ids, **noise).map((self.lm_head or self.embed).attend)

    def _cached(self, prompt_length: int) -> int:
        return max(prompt_length - 1, 0)

    def _begin(self, prompts: Ragged, room: int) -> tuple[TransformerCache, jax.Array]:
        earlier = sequence_slice(prompts, 0, jnp.maximum(prompts.lengths - 1, 0))
        x = earlier.with_flat_values(self._embed(earlier.values, earlier.positions))
        cache, _ = self.decoder.step(self.decoder.init_cache(len(prompts), room), x)
        return cache, sequence_pool(prompts, "last")

    def _step(
        self, cache: TransformerCache, tokens: jax.Array
    ) -> tuple[TransformerCache, jax.Array]:
        cache, y = self.decoder.step(cache, self._embed(tokens, cache.lengths)[:, None])
        return cache, (self.lm_head or self.embed).attend(y[:, 0])
