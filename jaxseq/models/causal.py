"""What GPT-2 and Llama share: a causal stack between an embedding and its logits."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxseq import Ragged, TransformerCache, nn, sequence_pool, sequence_slice
from jaxseq.models.calls import call_rounded, check_ids, goes_by_layer, run, run_stack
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
        fn = self._encode if self.head == "base" else self._predict
        return call_rounded(fn, self._check(ids), deterministic=deterministic, rngs=rngs)

    def encode(
        self, ids: Ragged, *, deterministic: bool | None = None, rngs: nnx.Rngs | None = None
    ) -> Ragged:
        """Returns each token's last hidden state `[features]`."""
        return call_rounded(self._encode, self._check(ids), deterministic=deterministic, rngs=rngs)

    def _check(self, ids: Ragged) -> Ragged:
        return check_ids("ids", ids, self.config["vocab_size"], self.max_length)

    def _embed(self, ids: jax.Array, positions: jax.Array) -> jax.Array:
        return self.embed(ids)

    def _inputs(self, ids: Ragged, **noise: Any) -> Ragged:
        x = self.embed_dropout(self._embed(ids.values, ids.positions), **noise)
        return ids.with_flat_values(x)

    def _encode(self, ids: Ragged, **noise: Any) -> Ragged:
        return run_stack(self.decoder, run(CausalModel._inputs, self, ids, **noise), **noise)

    def _predict(self, ids: Ragged, **noise: Any) -> Ragged:
        return run(_logits, self.lm_head or self.embed, self._encode(ids, **noise))

    def _cached(self, prompt_length: int) -> int:
        return max(prompt_length - 1, 0)

    def _begin(self, prompts: Ragged, room: int) -> tuple[TransformerCache, jax.Array]:
        x, last = run(CausalModel._split_prompts, self, prompts)
        caches: list[Any] = []
        for part in self.decoder.layers if goes_by_layer(self.decoder) else [self.decoder]:
            cache, x = run(_fill_cache, part, x, static=(("room", room),))
            caches += cache.layers
        return TransformerCache(tuple(caches)), last

    def _split_prompts(self, prompts: Ragged) -> tuple[Ragged, jax.Array]:
        """The inputs that go into the cache, and the last ids, from which the search starts."""
        earlier = sequence_slice(prompts, 0, jnp.maximum(prompts.lengths - 1, 0))
        return self._inputs(earlier, deterministic=True), sequence_pool(prompts, "last")

    def _step(
        self, cache: TransformerCache, tokens: jax.Array
    ) -> tuple[TransformerCache, jax.Array]:
        cache, y = self.decoder.step(cache, self._embed(tokens, cache.lengths)[:, None])
        return cache, (self.lm_head or self.embed).attend(y[:, 0])


def _logits(table: Table, hidden: Ragged) -> Ragged:
    return hidden.map(table.attend)


def _fill_cache(part: Any, x: Ragged, room: int) -> tuple[TransformerCache, Ragged]:
    return part.step(part.init_cache(len(x), room), x)
