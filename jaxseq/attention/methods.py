"""The methods of the attention modules, written once for NNX and Linen."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
from jax.typing import DTypeLike

from jaxseq.attention.cache import KVCache, init_attention_cache
from jaxseq.attention.masks import ScoreMod, Window
from jaxseq.attention.multi_head import apply_attention, attention_weights, step_attention
from jaxseq.attention.projections import AttentionParams
from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Lengths
from jaxseq.core.options import options_for
from jaxseq.ragged.forms import Sequences


class RandomStreams(Protocol):
    """An `nnx.Rngs`. Linen modules get their keys from `apply` instead."""

    def __getattr__(self, name: str) -> Callable[[], jax.Array]: ...


class Methods[Parts]:
    """What a Flax module must supply for its methods to call the pure functions."""

    batch_first: bool
    dtype: DTypeLike | None
    implementation: Implementation

    def _parts_for(
        self,
        inputs: Sequence[Sequences | None],
        deterministic: bool | None = True,
        rngs: RandomStreams | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Parts:
        """The parts for one call. Linen infers its widths from `inputs`.

        `options` are for a layer or attention that a user swapped in. They are `None` in a call
        that could not use one, such as a step with a cache.
        """
        raise NotImplementedError

    def _run[T](self, fn: Callable[..., T], given: Mapping[str, Any], *args: Any) -> T:
        """Calls `fn` with the options in `given`, and the module's own."""
        own = {name: getattr(self, name) for name in ("batch_first", "dtype", "implementation")}
        return fn(*args, **options_for(fn, {**given, **own}))


class AttentionMethods(Methods[AttentionParams]):
    def __call__[SameForm: Sequences](
        self,
        query: SameForm,
        key: Sequences | None = None,
        value: Sequences | None = None,
        *,
        lengths: Lengths | None = None,
        key_lengths: Lengths | None = None,
        is_causal: bool = False,
        window: Window = None,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
        score_mod: ScoreMod | None = None,
        deterministic: bool | None = None,
        rngs: RandomStreams | None = None,
    ) -> SameForm:
        """Returns outputs in the form of `query`. See `apply_attention`."""
        parts = self._parts_for([query, key, value], deterministic, rngs)
        return self._run(apply_attention, locals(), parts, query, key, value)

    def attention_weights(
        self,
        query: Sequences,
        key: Sequences | None = None,
        *,
        lengths: Lengths | None = None,
        key_lengths: Lengths | None = None,
        is_causal: bool = False,
        window: Window = None,
        mask: jax.Array | None = None,
        bias: jax.Array | None = None,
        score_mod: ScoreMod | None = None,
    ) -> jax.Array:
        """Returns `[batch, heads, time, key_time]`. See `jaxseq.attention_weights`."""
        return self._run(attention_weights, locals(), self._parts_for([query, key]), query, key)

    def init_cache(self, batch: int, max_length: int) -> KVCache:
        """Returns room for `[batch, max_length]` tokens."""
        return init_attention_cache(self._parts_for([]), batch, max_length, dtype=self.dtype)

    def step[SameForm: Sequences](
        self,
        cache: KVCache,
        x: SameForm,
        lengths: Lengths | None = None,
        *,
        window: Window = None,
        score_mod: ScoreMod | None = None,
    ) -> tuple[KVCache, SameForm]:
        """Continues causal self-attention, without dropout. See `step_attention`."""
        return self._run(step_attention, locals(), self._parts_for([x]), cache, x, lengths)
