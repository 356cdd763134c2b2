"""Decoding that follows one hypothesis for each sequence: greedy or sampled."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxseq.core.checks import Axes, HostOrDevice, Lengths, as_array, check_sizes, require
from jaxseq.core.logits import below_peak
from jaxseq.core.loops import vary_like
from jaxseq.decoding.search import EndTokens, Request, Step, advance, as_ragged, goes_on, run_search
from jaxseq.ragged.array import Ragged
from jaxseq.ragged.segments import arange, peek_rows, put_rows


def greedy_decode[State](
    step: Step[State],
    state: State,
    start_tokens: Lengths,
    *,
    max_length: int,
    eos_id: EndTokens = None,
    mask: HostOrDevice | None = None,
) -> Ragged:
    """Takes the likeliest token at each step, until every sequence has ended.

    Args:
        step: `(state, tokens [batch]) -> (state, logits [batch, vocabulary])`. Outside `jit`, a
            `jax.tree_util.Partial` is compiled once, and a plain function at every call.
        state: Any pytree, such as a recurrent state or a cache.
        start_tokens: The first input of each sequence, `[batch]`.
        max_length: The most steps to take.
        eos_id: The token or tokens that end a sequence. It also ends when all its logits are minus
            infinity.
        mask: Which sequences to decode, `[batch]`. The others, such as a batch's empty slots, take
            no room in a cache and give no tokens.

    Returns:
        The tokens without the start and end tokens, in a capacity of `batch * max_length`. A
        sequence of `max_length` tokens was cut short.

    Example:
        >>> def count_down(state, tokens):
        ...     return state, jax.nn.one_hot(tokens - 1, 5)
        >>> jaxseq.greedy_decode(count_down, None, [4, 1], max_length=8, eos_id=0)
        Ragged([[3, 2, 1], []], dtype=int32, capacity=16)
    """
    request = Request.of("greedy_decode", start_tokens, mask, max_length, eos_id)
    return run_search(_follow, step, state, request, Partial(_best))


def sample_decode[State](
    step: Step[State],
    state: State,
    start_tokens: Lengths,
    *,
    key: Array,
    max_length: int,
    eos_id: EndTokens = None,
    mask: HostOrDevice | None = None,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
) -> Ragged:
    """Like `greedy_decode`, but draws each of the `[batch]` tokens at random.

    The logits are divided by `temperature`, cut to the `top_k` likeliest, and then cut to the
    fewest whose probability reaches `top_p`. Of tokens that tie at a cut, the lowest ids stay.
    `temperature` and `top_p` are scalars, and may be traced.
    """
    caller = "sample_decode"
    valid = _check_scalar("temperature", temperature, "positive and finite", lambda x: x < np.inf)
    if top_k is not None:
        check_sizes(caller, top_k=top_k)
    if top_p is not None:
        valid &= _check_scalar("top_p", top_p, "above 0 and at most 1", lambda x: x <= 1)
    request = Request.of(caller, start_tokens, mask, max_length, eos_id, valid)
    return run_search(_follow, step, state, request, _Draw(key, temperature, top_p, top_k))


def _check_scalar(name: str, given: ArrayLike, rule: str, is_small: Callable[[Any], Any]) -> Any:
    value = as_array(jax.device_get(given))
    Axes("sample_decode").check(name, value, "", None)
    value = value.astype(float)
    message = f"sample_decode: `{name}` must be {rule}, got {{value}}."
    return require((value > 0) & is_small(value), message, value=value)


def _best(logits: Array, time: Array) -> Array:
    """The first of the highest. On a CPU, these two reductions vectorise and `argmax` does not."""
    vocabulary, is_best = logits.shape[1], logits == logits.max(1, keepdims=True)
    return jnp.where(is_best, arange(vocabulary)[None, :], vocabulary - 1).min(1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Draw:
    key: Array
    temperature: ArrayLike
    top_p: ArrayLike | None
    top_k: int | None = dataclasses.field(metadata={"static": True})

    def __call__(self, logits: Float[Array, "batch vocabulary"], time: Array) -> Array:
        key, vocabulary = jax.random.fold_in(self.key, time), logits.shape[1]
        # With the peak at zero, no temperature is so low that it overflows.
        logits = below_peak(logits)
        logits = jnp.where(logits == 0, 0, logits / jnp.asarray(self.temperature, logits.dtype))
        if self.top_k is None and self.top_p is None:
            return jax.random.categorical(key, logits)
        kept, tokens = lax.top_k(logits, min(self.top_k or vocabulary, vocabulary))
        if self.top_p is not None:
            shares = jax.nn.softmax(kept)
            needed = jnp.cumsum(shares, axis=1) - shares < self.top_p
            kept = jnp.where(needed | (arange(kept.shape[1])[None, :] == 0), kept, -jnp.inf)
        return jax.vmap(peek_rows)(tokens, jax.random.categorical(key, kept))


class _Progress(NamedTuple):
    time: Int[Array, ""]
    state: Any
    latest: Int[Array, " batch"]
    live: Bool[Array, " batch"]
    tokens: Int[Array, "time batch"]
    lengths: Int[Array, " batch"]
    valid: Bool[Array, ""]


def _follow[State](
    step: Step[State], state: State, request: Request, choose: Callable[[Array, Array], Array]
) -> tuple[Ragged, Array]:
    def extend(now: _Progress) -> _Progress:
        state, logits, valid = advance(step, now.state, now.latest, now.live, request)
        chosen = choose(logits, now.time).astype(jnp.int32)
        live = now.live & (logits > -jnp.inf).any(1)
        for token in request.end_tokens:
            live &= chosen != token
        # A row that has ended repeats an input that `step` is known to accept.
        latest = jnp.where(live, chosen, now.latest)
        tokens = put_rows(now.tokens, now.time, latest)
        return _Progress(
            now.time + 1, state, latest, live, tokens, now.lengths + live, now.valid & valid
        )

    start, valid = request.start, jnp.asarray(request.valid)
    tokens = jnp.zeros((request.max_length, start.shape[0]), jnp.int32)
    begin = _Progress(jnp.int32(0), state, start, request.mask, tokens, 0 * start, valid)
    end = lax.while_loop(
        lambda now: goes_on(now.time, now.live, request), extend, vary_like(begin, begin)
    )
    return as_ragged(end.tokens.T, end.lengths, end.valid), end.valid
