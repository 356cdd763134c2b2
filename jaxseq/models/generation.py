"""`generate`: the library's searches over a language model's steps."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxseq import (
    LengthError,
    Ragged,
    TransformerCache,
    beam_search,
    greedy_decode,
    sample_decode,
)
from jaxseq.models.base import PretrainedModel
from jaxseq.models.calls import check_ids, is_staged, is_traced, next_power_of_two, round_up, run

_SMALLEST_CACHE = 64


class LanguageModel(PretrainedModel):
    """A model that continues prompts of token ids `[]`, or answers them."""

    def generate(
        self,
        prompts: Ragged,
        max_new_tokens: int,
        *,
        eos_id: int | Sequence[int] | None = None,
        key: jax.Array | None = None,
        temperature: ArrayLike | None = None,
        top_k: int | None = None,
        top_p: ArrayLike | None = None,
        beam_size: int | None = None,
        length_penalty: float = 1.0,
    ) -> Ragged:
        """Returns each prompt's new ids `[]`, without the end token. An empty prompt gets none.

        The search is greedy, unless `key` asks for sampling or `beam_size` for beam search.

        Args:
            prompts: Token ids. Under `jit`, their `max_length` sizes the cache, if they have one.
            max_new_tokens: The most tokens to add to each.
            eos_id: The tokens that end a sequence. It defaults to the checkpoint's; `()` has none.
            key: For sampling.
            temperature: For sampling, as are `top_k` and `top_p`. See `sample_decode`.
            top_k: How many of the likeliest tokens to draw from.
            top_p: The share of the probability to draw from.
            beam_size: How many hypotheses to keep. The best is returned.
            length_penalty: A hypothesis scores its log-probability over `length ** length_penalty`.
        """
        if self.head == "base":
            raise TypeError("generate: this model was loaded without its language-model head.")
        if isinstance(max_new_tokens, bool) or not isinstance(max_new_tokens, int | np.integer):
            raise TypeError(f"generate: `max_new_tokens` must be an int, got {max_new_tokens!r}.")
        if max_new_tokens < 0:
            raise ValueError(f"generate: `max_new_tokens` is negative: {max_new_tokens}.")
        prompts = check_ids("prompts", prompts, self.config["vocab_size"], self.max_length)
        ends = self._generation_setting("eos_token_id") if eos_id is None else eos_id
        search = _Search(
            key,
            temperature,
            top_p,
            length_penalty,
            top_k,
            beam_size,
            int(max_new_tokens),
            ends=tuple(np.ravel(() if ends is None else ends).tolist()),
        )
        search.check()
        room, staged = self._room(prompts, search.steps), is_staged(prompts, search)
        rounded = prompts if staged else round_up(prompts)
        new = run(_generate, self, *self._begin(rounded, room), rounded.lengths, search)
        if staged:
            return new
        new = jax.device_get(new)
        if (new.lengths < 0).any():
            raise ValueError(f"generate: the model's logits are NaN in {self.dtype}.")
        capacity = len(prompts) * search.steps
        return Ragged(new.values[:capacity], new.lengths[: len(prompts)], capacity=capacity)

    def _generation_setting(self, name: str) -> Any:
        return self._companions.config("generation_config.json").get(name, self.config.get(name))

    def _room(self, prompts: Ragged, steps: int) -> int:
        """How many tokens of each sequence the cache needs room for before the first step."""
        if is_traced(prompts.lengths):
            bounds = prompts.capacity, prompts.max_length, self.max_length
            return self._cached(min(x for x in bounds if x is not None))
        longest = int(np.max(np.asarray(prompts.lengths), initial=0))
        # The last new token is never fed back, so it needs no position.
        if self.max_length is not None and self._cached(longest) + steps > self.max_length:
            raise LengthError(
                f"generate: a prompt of {longest} tokens and {steps} new ones need "
                f"{self._cached(longest) + steps} positions, but the model has {self.max_length}."
            )
        return self._cached(next_power_of_two(max(longest, _SMALLEST_CACHE)))

    def _cached(self, prompt_length: int) -> int:
        """How many tokens the cache holds before the first step."""
        raise NotImplementedError

    def _begin(self, prompts: Ragged, room: int) -> tuple[TransformerCache, jax.Array]:
        """Returns the cache and each sequence's first input."""
        raise NotImplementedError

    def _step(
        self, cache: TransformerCache, tokens: jax.Array
    ) -> tuple[TransformerCache, jax.Array]:
        """Feeds one token of each sequence, and returns the logits of the next."""
        raise NotImplementedError


_static = partial(dataclasses.field, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Search:
    """The options of `generate`. The first few are traced, so a new value does not compile."""

    key: jax.Array | None
    temperature: Any
    top_p: Any
    length_penalty: ArrayLike
    top_k: int | None = _static()
    beam_size: int | None = _static()
    steps: int = _static()
    ends: tuple[int, ...] = _static()

    def check(self) -> None:
        if self.key is not None and self.beam_size is not None:
            raise ValueError("generate: pass `key` to sample or `beam_size` to search, not both.")
        for name, highest in [("temperature", np.finfo("f").max), ("top_p", 1), ("top_k", np.inf)]:
            value = getattr(self, name)
            if value is not None and self.key is None:
                raise ValueError(f"generate: `{name}` is for sampling, which needs a `key`.")
            if value is not None and not is_traced(value) and not 0 < value <= highest:
                raise ValueError(f"generate: `{name}` is out of range: {value}.")


def _generate(
    model: LanguageModel,
    cache: TransformerCache,
    start: jax.Array,
    lengths: jax.Array,
    search: _Search,
) -> Ragged:
    def make_room(layer: Any) -> Any:
        keys, values = (
            jnp.pad(x, [(0, 0), (0, search.steps), (0, 0), (0, 0)]) for x in layer.own[:2]
        )
        return layer._replace(own=layer.own._replace(keys=keys, values=values))

    given = model._step, TransformerCache(tuple(map(make_room, cache.layers))), start
    # Bad lengths are negative. They are searched too, so that their NaN marks the result.
    options: Any = {"max_length": search.steps, "eos_id": search.ends, "mask": lengths != 0}
    if search.beam_size is not None:
        beams, _ = beam_search(
            *given, beam_size=search.beam_size, length_penalty=search.length_penalty, **options
        )
        best = jnp.arange(len(start)) * search.beam_size
        return beams.innermost.take(best, capacity=len(start) * search.steps)
    if search.key is None:
        return greedy_decode(*given, **options)
    temperature = 1.0 if search.temperature is None else search.temperature
    options |= {"temperature": temperature, "top_k": search.top_k, "top_p": search.top_p}
    return sample_decode(*given, key=search.key, **options)
