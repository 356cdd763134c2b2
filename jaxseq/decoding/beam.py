"""Beam search."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxseq.attention.cache import MemoryCache
from jaxseq.core.checks import Axes, check_sizes
from jaxseq.core.loops import vary_like
from jaxseq.decoding.search import Step, advance, as_ragged, run_search
from jaxseq.ragged.array import Ragged, unchecked
from jaxseq.ragged.segments import arange, merge_axes, peek_rows


def beam_search(
    step: Step,
    state: Any,
    start_tokens: Any,
    *,
    beam_size: int,
    max_length: int,
    eos_id: int | None = None,
    length_penalty: float = 0.0,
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
        eos_id: The token that ends a hypothesis.
        length_penalty: A score is the log-probability over `steps ** length_penalty`.
        early_stop: Whether to stop once `beam_size` hypotheses have ended. By default the search
            stops only when no other can beat them.

    Returns:
        A `Ragged` of depth 2 with each sequence's hypotheses, best first, and their scores
        `[batch, beam_size]`. Where there are too few, the rest are empty and score minus infinity.
    """
    check_sizes("beam_search", beam_size=beam_size)
    return run_search(
        "beam_search",
        _search,
        step,
        state,
        start_tokens,
        length_penalty,
        beam_size=beam_size,
        max_length=max_length,
        eos_id=eos_id,
        early_stop=early_stop,
    )


class _Beam(NamedTuple):
    """Each sequence's hypotheses."""

    scores: Float[Array, "batch beam"]
    tokens: Int[Array, "batch beam time"]
    lengths: Int[Array, "batch beam"]

    def take(self, chosen: Int[Array, "batch beam"]) -> "_Beam":
        return _Beam(*(jax.vmap(peek_rows)(part, chosen) for part in self))

    def merge(self, other: "_Beam", admit: Array) -> "_Beam":
        """The best of these and of the others that are admitted."""
        other = other._replace(scores=jnp.where(admit, other.scores, -jnp.inf))
        both = _Beam(*(jnp.concatenate(pair, axis=1) for pair in zip(self, other, strict=True)))
        return both.take(lax.top_k(both.scores, self.scores.shape[1])[1])


class _Progress(NamedTuple):
    time: Array
    state: Any
    latest: Int[Array, " batch*beam"]
    alive: _Beam
    """Scored by log-probability."""
    ended: _Beam
    """Scored with the length penalty, best first."""
    sound: Array


def _search(
    step: Step,
    state: Any,
    start: Array,
    length_penalty: float,
    *,
    beam_size: int,
    max_length: int,
    eos_id: int | None,
    early_stop: bool,
) -> tuple[Any, Array]:
    batch = start.shape[0]
    origins = jnp.repeat(arange(start.shape[0]), beam_size)
    state = _reorder(state, origins, batch)

    def penalised(scores: Array, steps: Any) -> Array:
        return scores / jnp.maximum(steps, 1).astype(scores.dtype) ** length_penalty

    def searching(now: _Progress) -> Array:
        best, worst = now.alive.scores[:, :1], now.ended.scores[:, -1:]
        hope = jnp.maximum(penalised(best, now.time), penalised(best, max_length))
        return (hope > worst) & (jnp.isneginf(worst) | (not early_stop))

    def extend(now: _Progress) -> _Progress:
        state, logits = advance(step, now.state, now.latest, eos_id)
        vocabulary = logits.shape[1]
        live = searching(now) & (now.alive.scores > -jnp.inf)
        logits = logits.reshape(batch, beam_size, vocabulary)
        sound = now.sound & ~jnp.any(live & jnp.isnan(logits).any(2))
        scores = now.alive.scores[..., None] + jax.nn.log_softmax(logits)
        scores = jnp.where(live[..., None] & ~jnp.isnan(scores), scores, -jnp.inf)
        going_on = scores if eos_id is None else scores.at[:, :, eos_id].set(-jnp.inf)
        best, chosen = lax.top_k(going_on.reshape(batch, beam_size * vocabulary), beam_size)
        parents, latest = jnp.divmod(chosen, vocabulary)
        ended = now.ended
        if eos_id is not None:  # An ending counts only if it is among this step's best.
            ending = scores[:, :, eos_id]
            cut = lax.top_k(jnp.concatenate([best, ending], axis=1), beam_size)[0][:, -1:]
            ended = ended.merge(
                now.alive._replace(scores=penalised(ending, now.time + 1)), ending >= cut
            )
        _, tokens, lengths = now.alive.take(parents)
        tokens = jnp.where(arange(max_length)[None, None, :] == now.time, latest[..., None], tokens)
        state = _reorder(state, origins * beam_size + merge_axes(parents), batch * beam_size)
        alive = _Beam(best, tokens, lengths + 1)
        return _Progress(now.time + 1, state, merge_axes(latest), alive, ended, sound)

    dtype = jax.eval_shape(lambda: advance(step, state, start[origins], eos_id)[1]).dtype
    empty = _Beam(
        jnp.full((batch, beam_size), -jnp.inf, dtype),
        jnp.zeros((batch, beam_size, max_length), jnp.int32),
        jnp.zeros((batch, beam_size), jnp.int32),
    )
    root = empty._replace(scores=empty.scores.at[:, 0].set(0))
    begin = _Progress(jnp.int32(0), state, start[origins], root, empty, jnp.bool_(True))
    end = lax.while_loop(
        lambda now: (now.time < max_length) & searching(now).any(), extend, vary_like(begin, begin)
    )
    cut_short = end.alive._replace(scores=penalised(end.alive.scores, end.time))
    scores, tokens, lengths = end.ended.merge(cut_short, searching(end))
    lengths = jnp.where(scores > -jnp.inf, lengths, 0)
    hypotheses = as_ragged(merge_axes(tokens), merge_axes(lengths), end.sound)
    nested = unchecked(hypotheses, jnp.full(batch, beam_size, jnp.int32))
    return (nested, jnp.where(end.sound, scores, jnp.nan)), end.sound


def _reorder(state: Any, rows: Array, batch: int) -> Any:
    """Takes these rows of every array. A memory's keys and values stay where they are."""

    def take(path: Any, node: Any) -> Any:
        if isinstance(node, MemoryCache):
            return dataclasses.replace(node, spans=_reorder(node.spans, rows, batch))
        name = f"state{jax.tree_util.keystr(path)}"
        Axes("beam_search", batch=batch).check(name, node, "batch ...", None)
        return peek_rows(node, rows)

    return jax.tree.map_with_path(
        take, state, is_leaf=lambda x: isinstance(x, MemoryCache | Ragged)
    )
