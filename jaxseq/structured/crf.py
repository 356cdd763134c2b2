"""A linear-chain conditional random field, as three cells on the recurrent engine."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Axes, Lengths, check_sizes, check_type
from jaxseq.core.compiling import compiled
from jaxseq.core.numerics import accumulation_dtype, cast, compute_dtype
from jaxseq.ragged.array import unchecked
from jaxseq.ragged.forms import Form, Sequences, as_form, check_alike, check_tokens
from jaxseq.ragged.reductions import sum_rows
from jaxseq.ragged.segments import Segments, arange, peek_rows, poison, select_rows, take_rows
from jaxseq.recurrent.scan import scan_sequences

_FORBIDDEN = -1e30
"""Stands in for minus infinity, whose differences and gradients would be NaN."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CRFParams:
    """Scores `[from, to]` of each transition, and `[tags]` of a first and a last tag.

    Minus infinity forbids one.
    """

    transitions: Float[Array, "tags tags"]
    start: Float[Array, " tags"]
    end: Float[Array, " tags"]


def init_crf(num_tags: int, *, param_dtype: DTypeLike = jnp.float32) -> CRFParams:
    """Returns a CRF over emissions `[..., num_tags]` that has no preferences yet."""
    check_sizes("init_crf", num_tags=num_tags)
    shapes = (num_tags, num_tags), (num_tags,), (num_tags,)
    return CRFParams(*(jnp.zeros(shape, param_dtype) for shape in shapes))


def crf_log_likelihood(
    params: CRFParams,
    emissions: Sequences,
    tags: Sequences,
    lengths: Lengths | None = None,
    *,
    batch_first: bool = True,
    implementation: Implementation = "auto",
) -> Float[Array, " batch"]:
    """Returns the log-probability `[batch]` of each sequence's `tags`; 0 for an empty one.

    `emissions` has tokens `[num_tags]`, and `tags` has integers, in the same form: a `Ragged`, a
    `PackedSequence`, or padded `[batch, time, ...]` with perhaps `lengths`.

    Example:
        >>> emissions, tags = jnp.zeros((1, 3, 2)), jnp.array([[0, 1, 1]])
        >>> jnp.exp(jaxseq.crf_log_likelihood(jaxseq.init_crf(2), emissions, tags)).round(3)
        Array([0.125], dtype=float32)
    """
    axes, form = _door("crf_log_likelihood", params, emissions, lengths, batch_first)
    names = "tags", "lengths"
    gold = as_form(axes, names, tags, lengths, token="", batch_first=batch_first, kind=jnp.integer)
    valid = check_alike(axes, ("emissions", "tags"), form, gold)
    valid &= check_tokens(axes, "tags", gold, axes["tags"])
    return _log_likelihood(params, form, gold, valid, implementation)


def crf_decode(
    params: CRFParams,
    emissions: Sequences,
    lengths: Lengths | None = None,
    *,
    batch_first: bool = True,
    implementation: Implementation = "auto",
) -> tuple[Sequences, Float[Array, " batch"]]:
    """Finds the best tags by Viterbi's algorithm, in the form of `emissions` `[..., num_tags]`.

    Also returns each best path's score `[batch]`, which is not normalised.
    """
    _, form = _door("crf_decode", params, emissions, lengths, batch_first)
    return _decode(params, form, implementation)


def _door(
    caller: str, params: CRFParams, emissions: Sequences, lengths: Any, batch_first: bool
) -> tuple[Axes, Form]:
    check_type(caller, "params", params, CRFParams)
    axes, names = Axes(caller), ("emissions", "lengths")
    axes.check("params.start", params.start, "tags")
    axes.check("params.end", params.end, "tags")
    axes.check("params.transitions", params.transitions, "tags tags")
    return axes, as_form(axes, names, emissions, lengths, token="tags", batch_first=batch_first)


def _open(params: CRFParams, form: Form) -> tuple[Array, Array, Segments]:
    """Returns the transitions, and emissions that include the scores of starting and ending."""
    scores, segments = form.open()
    params, scores = cast((params, scores), accumulation_dtype(compute_dtype(None, params, scores)))
    for at_edge, edge in (
        (segments.positions == 0, params.start),
        (segments.remaining == 0, params.end),
    ):
        scores += jnp.where(at_edge[:, None], edge[None, :], 0)
    return params.transitions, select_rows(segments.live, scores), segments


def _sweep(cell: Any, transitions: Array, scores: Array, segments: Segments, **options: Any) -> Any:
    transitions, scores = (jnp.maximum(x, _FORBIDDEN) for x in (transitions, scores))
    zeros = jnp.zeros((segments.lengths.shape[0], scores.shape[1]), scores.dtype)
    x = unchecked(scores, segments.lengths)
    return scan_sequences(cell, transitions, x, zeros, **options)[0].values


def _sum_paths(transitions: Array, arriving: Array, emitted: Array) -> tuple[Array, Array]:
    """The forward algorithm. It gives off each step's normaliser, to keep its state small."""
    scores = arriving + emitted
    total = jax.nn.logsumexp(scores, axis=1)
    leaving = (scores - total[:, None])[:, :, None] + transitions[None]
    return jax.nn.logsumexp(leaving, axis=1), total


def _best_paths(transitions: Array, arriving: Array, emitted: Array) -> tuple[Array, Array]:
    scores = arriving + emitted
    scores -= scores.max(1, keepdims=True)
    return (scores[:, :, None] + transitions[None]).max(1), scores


def _trace_back(transitions: Array, to_next: Array, scores: Array) -> tuple[Array, Array]:
    tags = jnp.argmax(scores + to_next, axis=1).astype(jnp.int32)
    return peek_rows(transitions.T, tags), tags


def _path_scores(transitions: Array, scores: Array, tags: Array, segments: Segments) -> Array:
    tags = jnp.clip(tags, 0, scores.shape[1] - 1)
    moves = select_rows(segments.positions > 0, transitions[jnp.roll(tags, 1), tags])
    return sum_rows(jax.vmap(peek_rows)(scores, tags) + moves, segments)


@compiled("implementation")
def _log_likelihood(
    params: CRFParams, form: Form, gold: Form, valid: Array, implementation: Implementation
) -> Array:
    transitions, scores, segments = _open(params, form)
    totals = _sweep(_sum_paths, transitions, scores, segments, implementation=implementation)
    tags = take_rows(gold.open()[0], arange(scores.shape[0]), segments.live)
    path = _path_scores(transitions, scores, tags, segments)
    return poison(path - sum_rows(totals, segments), segments.valid & valid)


@compiled("implementation")
def _decode(params: CRFParams, form: Form, implementation: Implementation) -> tuple[Any, Array]:
    transitions, scores, segments = _open(params, form)
    sweep = partial(_sweep, segments=segments, implementation=implementation)
    fixed = jax.lax.stop_gradient((transitions, scores))
    tags = sweep(_trace_back, fixed[0], sweep(_best_paths, *fixed), reverse=True)
    best = _path_scores(transitions, scores, tags, segments)
    return form.close(tags, segments), poison(best, segments.valid)
