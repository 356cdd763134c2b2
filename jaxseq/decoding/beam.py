"""Beam search."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxseq.core.checks import HostOrDevice, Lengths, check_sizes
from jaxseq.core.logits import log_probabilities
from jaxseq.core.loops import vary_like
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.decoding.search import EndTokens, Request, Step, advance, as_ragged, goes_on, run_search
from jaxseq.decoding.state import take_state
from jaxseq.ragged.array import Ragged, unchecked
from jaxseq.ragged.segments import arange, merge_axes, peek_rows


def beam_search[State](
    step: Step[State],
    state: State,
    start_tokens: Lengths,
    *,
    beam_size: int,
    max_length: int,
    eos_id: EndTokens = None,
    mask: HostOrDevice | None = None,
    length_penalty: ArrayLike = 0.0,
    early_stop: bool = False,
) -> tuple[Ragged, Float[Array, "batch beam_size"]]:
    """Keeps the `beam_size` likeliest hypotheses of each sequence.

    Args:
        step: As for `greedy_decode`. It is called with `batch * beam_size` tokens, each sequence's
            hypotheses side by side.
        state: A pytree of arrays `[batch, ...]` and caches, which the search repeats and reorders.
        start_tokens: The first input of each sequence, `[batch]`.
        beam_size: How many hypotheses to keep.
        max_length: The most steps to take.
        eos_id: The token or tokens that end a hypothesis. Its score counts the likeliest of them.
        mask: Which sequences to decode, `[batch]`. The others get no hypotheses.
        length_penalty: A score is the log-probability over `steps ** length_penalty`.
        early_stop: Whether to stop once `beam_size` hypotheses have ended. By default the search
            stops only when no other can beat them.

    Returns:
        A `Ragged` of depth 2 with each sequence's hypotheses, best first, and their scores
        `[batch, beam_size]`. Where there are too few, the rest are empty and score minus infinity.
    """
    check_sizes("beam_search", beam_size=beam_size)
    request = Request.of("beam_search", start_tokens, mask, max_length, eos_id)
    options = _Options(length_penalty, beam_size, early_stop)
    return run_search(_search, step, state, request, options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Options:
    length_penalty: ArrayLike
    beam_size: int = dataclasses.field(metadata={"static": True})
    early_stop: bool = dataclasses.field(metadata={"static": True})


class _Beam(NamedTuple):
    """Each sequence's hypotheses."""

    scores: Float[Array, "batch beam"]
    tokens: Int[Array, "batch beam time"]
    lengths: Int[Array, "batch beam"]

    def take(self, chosen: Int[Array, "batch beam"]) -> _Beam:
        return _Beam(*(jax.vmap(peek_rows)(part, chosen) for part in self))

    def merge(self, other: _Beam, admit: Array) -> _Beam:
        """The best of these and of the others that are admitted."""
        other = other._replace(scores=jnp.where(admit, other.scores, -jnp.inf))
        both = _Beam(*(jnp.concatenate(pair, axis=1) for pair in zip(self, other, strict=True)))
        return both.take(lax.top_k(both.scores, self.scores.shape[1])[1])


class _Progress(NamedTuple):
    time: Int[Array, ""]
    state: Any
    latest: Int[Array, " batch*beam"]
    alive: _Beam
    """Scored by log-probability, in the order of the state's rows."""
    ended: _Beam
    """Scored with the length penalty, best first."""
    valid: Bool[Array, ""]


def _search[State](
    step: Step[State], state: State, request: Request, options: _Options
) -> tuple[tuple[Ragged, Array], Array]:
    batch, beam_size, max_length = request.start.shape[0], options.beam_size, request.max_length
    end_tokens = np.array(request.end_tokens, np.int32)
    origins = jnp.repeat(arange(batch), beam_size)
    state, start = take_state(state, origins, batch), peek_rows(request.start, origins)

    def penalised(scores: Array, steps: Array | int) -> Array:
        divisor = jnp.maximum(steps, 1).astype(scores.dtype) ** options.length_penalty
        return scores / divisor.astype(scores.dtype)

    def searching(now: _Progress) -> Bool[Array, "batch 1"]:
        best, worst = now.alive.scores.max(1, keepdims=True), now.ended.scores[:, -1:]
        hope = jnp.maximum(penalised(best, now.time), penalised(best, max_length))
        return (hope > worst) & (jnp.isneginf(worst) | (not options.early_stop))

    def extend(now: _Progress) -> _Progress:
        live = searching(now) & (now.alive.scores > -jnp.inf)
        state, logits, valid = advance(step, now.state, now.latest, merge_axes(live), request)
        vocabulary = logits.shape[1]
        logits = logits.reshape(batch, beam_size, vocabulary)
        scores = now.alive.scores[..., None] + log_probabilities(logits)
        scores = jnp.where(live[..., None] & ~jnp.isnan(scores), scores, -jnp.inf)
        going_on = scores.at[:, :, end_tokens].set(-jnp.inf) if end_tokens.size else scores
        best, chosen = lax.top_k(going_on.reshape(batch, beam_size * vocabulary), beam_size)
        ended = now.ended
        if end_tokens.size:  # An ending counts only if it is among this step's best.
            endings = scores[:, :, end_tokens]
            rivals = jnp.concatenate([best, *jnp.unstack(endings, axis=2)], axis=1)
            ending, cut = endings.max(2), lax.top_k(rivals, beam_size)[0][:, -1:]
            ended = ended.merge(
                now.alive._replace(scores=penalised(ending, now.time + 1)), ending >= cut
            )
        order = jax.vmap(_stay_in_place)(chosen // vocabulary, best > -jnp.inf)
        best, chosen = (jax.vmap(peek_rows)(x, order) for x in (best, chosen))
        parents, latest = jnp.divmod(chosen, vocabulary)
        parents = jnp.where(best > -jnp.inf, parents, arange(beam_size)[None, :])
        _, tokens, lengths = now.alive.take(parents)
        tokens = jnp.where(arange(max_length)[None, None, :] == now.time, latest[..., None], tokens)
        rows = origins * beam_size + merge_axes(parents)
        state = take_state(state, rows, batch * beam_size, in_place=True)
        alive = _Beam(best, tokens, lengths + 1)
        return _Progress(now.time + 1, state, merge_axes(latest), alive, ended, now.valid & valid)

    first = jax.eval_shape(lambda: advance(step, state, start, origins >= 0, request))
    empty = _Beam(
        jnp.full((batch, beam_size), -jnp.inf, accumulation_dtype(first.logits.dtype)),
        jnp.zeros((batch, beam_size, max_length), jnp.int32),
        jnp.zeros((batch, beam_size), jnp.int32),
    )
    is_root = request.mask[:, None] & (arange(beam_size)[None, :] == 0)
    root = empty._replace(scores=jnp.where(is_root, 0, empty.scores))
    begin = _Progress(jnp.int32(0), state, start, root, empty, jnp.asarray(request.valid))
    end = lax.while_loop(
        lambda now: goes_on(now.time, searching(now), request), extend, vary_like(begin, begin)
    )
    cut_short = end.alive._replace(scores=penalised(end.alive.scores, end.time))
    scores, tokens, lengths = end.ended.merge(cut_short, searching(end))
    lengths = jnp.where(scores > -jnp.inf, lengths, 0)
    hypotheses = as_ragged(merge_axes(tokens), merge_axes(lengths), end.valid)
    nested = unchecked(hypotheses, jnp.full(batch, beam_size, jnp.int32))
    return (nested, jnp.where(end.valid, scores, jnp.nan)), end.valid


def _stay_in_place(parents: Int[Array, " beam"], live: Bool[Array, " beam"]) -> Int[Array, " beam"]:
    """Returns the new hypothesis for each row, such that a parent's first child keeps its row.

    Only further children then need a copy of a cache, and they overwrite rows that no one reads.
    """
    descends = live[:, None] & (parents[:, None] == arange(parents.shape[0])[None, :])
    stays = descends & (jnp.cumsum(descends, axis=0, dtype=jnp.int32) == 1)
    movers, free = ~stays.any(1), ~stays.any(0)
    nth_mover, nth_free = (jnp.cumsum(x, dtype=jnp.int32) for x in (movers, free))
    moves = movers[:, None] & free[None, :] & (nth_mover[:, None] == nth_free[None, :])
    return jnp.argmax((stays | moves).astype(jnp.int32), axis=0).astype(jnp.int32)
