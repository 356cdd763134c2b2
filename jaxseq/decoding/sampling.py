"""Decoding that follows one hypothesis for each sequence: greedy or sampled."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array

from jaxseq.core.checks import check_sizes
from jaxseq.core.loops import vary_like
from jaxseq.decoding.search import Step, advance, as_ragged, run_search
from jaxseq.ragged.array import Ragged
from jaxseq.ragged.segments import put_rows


def greedy_decode(
    step: Step, state: Any, start_tokens: Any, *, max_length: int, eos_id: int | None = None
) -> Ragged:
    """Takes the likeliest token at each step, until every sequence has ended.

    Args:
        step: `(state, tokens [batch]) -> (state, logits [batch, vocabulary])`. Outside `jit`, a
            `jax.tree_util.Partial` is compiled once, and a plain function at every call.
        state: Any pytree, such as a recurrent state or a cache.
        start_tokens: The first input of each sequence, `[batch]`.
        max_length: The most steps to take.
        eos_id: The token that ends a sequence.

    Returns:
        The tokens without the start and end tokens, in a capacity of `batch * max_length`. A
        sequence of `max_length` tokens was cut short.

    Example:
        >>> def count_down(state, tokens):
        ...     return state, jax.nn.one_hot(tokens - 1, 5)
        >>> jaxseq.greedy_decode(count_down, None, [4, 1], max_length=8, eos_id=0)
        Ragged([[3, 2, 1], []], dtype=int32, capacity=16)
    """
    options = {"max_length": max_length, "eos_id": eos_id}
    return run_search(
        "greedy_decode", _follow, step, state, start_tokens, Partial(_best), **options
    )


def sample_decode(
    step: Step,
    state: Any,
    start_tokens: Any,
    *,
    key: Array,
    max_length: int,
    eos_id: int | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
) -> Ragged:
    """Like `greedy_decode`, but draws each of the `[batch]` tokens at random.

    The logits are divided by `temperature`, cut to the `top_k` likeliest, and then cut to the
    fewest whose probability reaches `top_p`. Tokens that tie at a cut are all kept.
    """
    if not temperature > 0:
        raise ValueError(f"sample_decode: `temperature` must be positive, got {temperature}.")
    if top_k is not None:
        check_sizes("sample_decode", top_k=top_k)
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"sample_decode: `top_p` must be above 0 and at most 1, got {top_p}.")
    draw = _Draw(key, temperature, top_p, top_k)
    options = {"max_length": max_length, "eos_id": eos_id}
    return run_search("sample_decode", _follow, step, state, start_tokens, draw, **options)


def _best(logits: Array, time: Array) -> Array:
    return jnp.argmax(logits, axis=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Draw:
    key: Array
    temperature: float
    top_p: float | None
    top_k: int | None = dataclasses.field(metadata={"static": True})

    def __call__(self, logits: Array, time: Array) -> Array:
        logits /= self.temperature
        if self.top_k is not None or self.top_p is not None:
            kept, _ = lax.top_k(logits, min(self.top_k or logits.shape[1], logits.shape[1]))
            if self.top_p is not None:
                shares = jax.nn.softmax(kept)
                kept = jnp.where(jnp.cumsum(shares, axis=1) - shares < self.top_p, kept, jnp.inf)
            logits = jnp.where(logits >= kept.min(1, keepdims=True), logits, -jnp.inf)
        return jax.random.categorical(jax.random.fold_in(self.key, time), logits)


class _Progress(NamedTuple):
    time: Array
    state: Any
    latest: Array
    tokens: Array
    lengths: Array
    sound: Array


def _follow(
    step: Step, state: Any, start: Array, choose: Any, *, max_length: int, eos_id: int | None
) -> tuple[Ragged, Array]:
    def unfinished(now: _Progress) -> Array:
        return (now.time < max_length) & jnp.any(now.lengths == now.time)

    def extend(now: _Progress) -> _Progress:
        state, logits = advance(step, now.state, now.latest, eos_id)
        latest = choose(logits, now.time).astype(jnp.int32)
        live = now.lengths == now.time
        sound = now.sound & ~jnp.any(live & jnp.isnan(logits).any(1))
        lengths = now.lengths + (live if eos_id is None else live & (latest != eos_id))
        return _Progress(
            now.time + 1, state, latest, put_rows(now.tokens, now.time, latest), lengths, sound
        )

    tokens = jnp.zeros((max_length, start.shape[0]), jnp.int32)
    begin = _Progress(jnp.int32(0), state, start, tokens, jnp.zeros_like(start), jnp.bool_(True))
    end = lax.while_loop(unfinished, extend, vary_like(begin, begin))
    return as_ragged(end.tokens.T, end.lengths, end.sound), end.sound
