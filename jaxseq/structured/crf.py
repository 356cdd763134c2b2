"""A linear-chain conditional random field, as three cells on the recurrent engine."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Axes, Lengths, check_sizes, check_type
from jaxseq.core.compiling import compiled
from jaxseq.core.loops import known
from jaxseq.core.numerics import accumulation_dtype, cast, compute_dtype
from jaxseq.ragged.array import unchecked
from jaxseq.ragged.forms import Form, Sequences, as_form, check_alike, check_tokens
from jaxseq.ragged.reductions import sum_rows
from jaxseq.ragged.segments import Segments, arange, peek_rows, poison, select_rows, take_rows
from jaxseq.recurrent.scan import Cell, scan_sequences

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
    axes, form = _check_emissions("crf_log_likelihood", params, emissions, lengths, batch_first)
    names = "tags", "lengths"
    gold = as_form(axes, names, tags, lengths, token="", batch_first=batch_first, kind=jnp.integer)
    valid = check_alike(axes, ("emissions", "tags"), form, gold)
    valid &= check_tokens(axes, "tags", gold, axes["tags"])
    return _log_likelihood(params, form, gold, valid, implementation)


def crf_decode[SameForm: Sequences](
    params: CRFParams,
    emissions: SameForm,
    lengths: Lengths | None = None,
    *,
    batch_first: bool = True,
    implementation: Implementation = "auto",
) -> tuple[SameForm, Float[Array, " batch"]]:
    """Finds the best tags by Viterbi's algorithm, in the form of `emissions` `[..., num_tags]`.

    Also returns each best path's score `[batch]`, which is not normalised. A sequence whose paths
    are all forbidden scores minus infinity, and one that meets NaN scores NaN. Either has -1 for
    every tag.
    """
    _, form = _check_emissions("crf_decode", params, emissions, lengths, batch_first)
    return _decode(params, form, implementation)


def _check_emissions(
    caller: str, params: CRFParams, emissions: Sequences, lengths: Lengths | None, batch_first: bool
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


def _sweep(
    cell: Cell,
    transitions: Array,
    scores: Array,
    segments: Segments,
    implementation: Implementation,
    reverse: bool = False,
) -> Array:
    transitions, scores = (jnp.clip(x, _FORBIDDEN, -_FORBIDDEN) for x in (transitions, scores))
    zeros = jnp.zeros((segments.lengths.shape[0], scores.shape[1]), scores.dtype)
    x = unchecked(scores, segments.lengths)
    y, _ = scan_sequences(
        cell, transitions, x, zeros, reverse=reverse, implementation=implementation
    )
    return y.values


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
    """What each token adds to the score of the path `tags`."""
    rows, size = scores.shape
    tags = jnp.clip(tags.astype(jnp.int32), 0, size - 1)
    # The gradient of a gather adds term by term, and drifts over many. Copies each get a few.
    count = known(rows, 0) // max(256, transitions.size // 4) + 1
    copies = jnp.broadcast_to(transitions, (count, size, size))
    moves = copies[arange(rows) % count, jnp.roll(tags, 1), tags]
    return jax.vmap(peek_rows)(scores, tags) + select_rows(segments.positions > 0, moves)


@compiled("implementation")
def _log_likelihood(
    params: CRFParams, form: Form, gold: Form, valid: Array, implementation: Implementation
) -> Array:
    transitions, scores, segments = _open(params, form)
    # A constant for each token changes no probability, and a large one would swallow digits.
    peaks = jax.lax.stop_gradient(scores).max(1, keepdims=True)
    scores -= jnp.where(peaks > _FORBIDDEN, peaks, 0)
    totals = _sweep(_sum_paths, transitions, scores, segments, implementation)
    tags = take_rows(gold.open()[0], arange(scores.shape[0]), segments.live)
    path = _path_scores(transitions, scores, tags, segments)
    # Subtracting token by token avoids the difference of two long, nearly equal sums.
    return poison(sum_rows(path - totals, segments), segments.valid & valid)


@compiled("implementation")
def _decode[SameForm: Sequences](
    params: CRFParams, form: Form[SameForm], implementation: Implementation
) -> tuple[SameForm, Array]:
    transitions, scores, segments = _open(params, form)
    moves, emitted = jax.lax.stop_gradient((transitions, scores))
    reached = _sweep(_best_paths, moves, emitted, segments, implementation)
    tags = _sweep(_trace_back, moves, reached, segments, implementation, reverse=True)
    best = sum_rows(_path_scores(transitions, scores, tags, segments), segments)
    # A NaN leaves the best path unknown, even where the path that was found avoids it.
    unknown = sum_rows(jnp.isnan(emitted).any(1), segments) > 0
    best *= jnp.where(unknown | (jnp.isnan(moves).any() & (segments.lengths > 1)), jnp.nan, 1)
    tags = jnp.where(segments.spread(~(best > -jnp.inf)), -1, tags)
    return form.close(tags, segments), poison(best, segments.valid)
