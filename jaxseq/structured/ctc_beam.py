"""Prefix beam search over CTC's logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxseq.core.checks import Lengths, check_sizes, require
from jaxseq.core.compiling import compiled
from jaxseq.ragged.array import Ragged, unchecked
from jaxseq.ragged.forms import Form, Sequences
from jaxseq.ragged.reductions import sum_rows
from jaxseq.ragged.segments import Segments, arange, merge_axes, peek_rows, poison, select_rows
from jaxseq.recurrent.scan import scan_sequences
from jaxseq.structured.ctc import check_logits, is_sound, keep_labels
from jaxseq.structured.softmax import IMPOSSIBLE, LogSoftmax, has_nan, is_possible


def ctc_beam_search(
    logits: Sequences,
    lengths: Lengths | None = None,
    *,
    beam_size: int,
    blank_id: int = 0,
    batch_first: bool = True,
) -> tuple[Ragged, Float[Array, "batch beam_size"]]:
    """Keeps the `beam_size` likeliest label sequences after each frame, summing over their paths.

    NaN logits raise. Under `jit`, their sequence's hypotheses score NaN, and have the label
    `-2**31` for every frame.

    Args:
        logits: A `Ragged`, a `PackedSequence`, or padded `[batch, time, classes]`.
        lengths: For padded `logits`, `[batch]`.
        beam_size: How many hypotheses to keep.
        blank_id: The class that emits nothing.
        batch_first: Whether a padded array has its batch axis before its time axis.

    Returns:
        A `Ragged` of depth 2 with each sequence's hypotheses, best first, and their scores
        `[batch, beam_size]`. A score is the log-probability of the paths that stayed in the beam,
        so it is at most `-ctc_loss`. Where there are too few hypotheses, the rest are empty and
        score minus infinity.

    Example:
        >>> logits = jnp.log(jnp.array([[[0.6, 0.4], [0.6, 0.4]]]))
        >>> hypotheses, scores = jaxseq.ctc_beam_search(logits, beam_size=2)
        >>> [x.tolist() for x in hypotheses.to_list()[0]], round(float(scores[0, 0]), 2)
        ([[1], []], -0.45)
    """
    _, form = check_logits("ctc_beam_search", logits, lengths, blank_id, batch_first)
    check_sizes("ctc_beam_search", beam_size=beam_size)
    result, sound = _search(form, beam_size, blank_id)
    require(sound, "ctc_beam_search: `logits` hold NaN.")
    return result


class _Beam(NamedTuple):
    """One sequence's prefixes, best first. Their labels are traced back after the last frame."""

    in_blank: Float[Array, " beam"]
    """The log-probability of the paths that give the prefix and end in a blank."""
    in_label: Float[Array, " beam"]
    last: Int[Array, " beam"]
    """The last label; the blank for the empty prefix."""
    name: Int[Array, "beam 2"]
    """A hash of the labels in 64 bits, by which equal prefixes find each other."""
    parent: Int[Array, "beam 2"]
    """The hash of all but the last label."""

    @property
    def scores(self) -> Float[Array, " beam"]:
        return jnp.logaddexp(self.in_blank, self.in_label)

    def extended(self, prefixes: Array, labels: Array, log_probs: Array) -> Array:
        """The score of adding a label to a prefix. A repeated label needs a blank before it."""
        repeated = peek_rows(self.last, prefixes) == labels
        after_blank, after_any = (peek_rows(x, prefixes) for x in (self.in_blank, self.scores))
        return jnp.where(repeated, after_blank, after_any) + peek_rows(log_probs, labels)


def _hash(name: Int[Array, "beam 2"], label: Int[Array, " beam"]) -> Int[Array, "beam 2"]:
    """Stirs in a label by Feistel rounds. For one label, different names stay different."""
    left, right = name[:, 0], name[:, 1]
    for odd in (0x2C1B3C6D, 0x297A2D39, 0x5BD1E995, 0x45D9F3B3):
        mixed = (right + label + 1) * np.int32(odd)
        left, right = right, left ^ mixed ^ ((mixed & 0x7FFF0000) // 0x10000)
    return jnp.stack([left, right], axis=1)


def _extend(blank_id: Array, beam: _Beam, log_probs: Array) -> tuple[_Beam, tuple[Array, ...]]:
    """Reads a frame. Also returns each prefix's source, its new label or -1, and the best score."""
    size, classes = beam.last.shape[0], log_probs.shape[0]
    alive = is_possible(beam.scores)
    is_parent = (beam.name[:, None] == beam.parent[None, :]).all(2)
    is_parent &= alive[:, None] & (alive & (beam.last != blank_id))[None, :]

    # A prefix stays by a blank or by its last label, and gains the paths that extend its parent.
    in_blank = beam.scores + peek_rows(log_probs, blank_id)
    parents = jnp.argmax(is_parent.astype(jnp.int32), axis=0)
    gained = jnp.where(is_parent.any(0), beam.extended(parents, beam.last, log_probs), IMPOSSIBLE)
    in_label = jnp.logaddexp(beam.in_label + peek_rows(log_probs, beam.last), gained)

    # Apart from the blank and a repeat, only a frame's `size` best classes can enter the beam.
    _, labels = lax.top_k(lax.stop_gradient(log_probs), min(size + 2, classes))
    grown = beam.extended(arange(size)[:, None], labels[None, :], log_probs)
    merged = (is_parent[:, :, None] & (beam.last[:, None] == labels[None, :])[None]).any(1)
    grown = merge_axes(jnp.where(merged | (labels == blank_id)[None, :], IMPOSSIBLE, grown))

    rivals = jnp.concatenate([jnp.logaddexp(in_blank, in_label), grown])
    best, chosen = lax.top_k(lax.stop_gradient(rivals), size)
    stays = chosen < size
    source, rank = jnp.divmod(jnp.maximum(chosen - size, 0), labels.shape[0])
    source, label = jnp.where(stays, chosen, source), peek_rows(labels, rank)
    old = _Beam(*(peek_rows(x, source) for x in (in_blank, in_label, *beam[2:])))
    in_blank = jnp.where(stays, old.in_blank, IMPOSSIBLE)
    in_label = jnp.where(stays, old.in_label, peek_rows(rivals, chosen))
    # Scores are kept relative to the best, so that they stay small and precise.
    peak = jnp.where(is_possible(best[0]), best[0], 0)
    beam = _Beam(
        jnp.maximum(in_blank - peak, IMPOSSIBLE),
        jnp.maximum(in_label - peak, IMPOSSIBLE),
        jnp.where(stays, old.last, label),
        select_rows(stays, old.name, _hash(old.name, label)),
        select_rows(stays, old.parent, old.name),
    )
    return beam, (jnp.stack([source, jnp.where(stays, -1, label)]), peak)


def _extend_each(blank_id: Array, beams: _Beam, log_probs: Array) -> tuple[_Beam, tuple]:
    return jax.vmap(_extend, (None, 0, 0))(blank_id, beams, log_probs)


def _trace_back(_: None, prefixes: Array, links: Int[Array, "batch 2 beam"]) -> tuple[Array, Array]:
    sources, labels = (jax.vmap(peek_rows)(links[:, part], prefixes) for part in range(2))
    return sources, labels


@compiled("beam_size", "blank_id")
def _search(form: Form, beam_size: int, blank_id: int) -> tuple[tuple[Ragged, Array], Array]:
    logits, segments = form.open()
    log_probs = LogSoftmax.of(select_rows(segments.live, logits)).whole()
    sound = is_sound(has_nan(logits), segments)
    shape = batch, _ = segments.lengths.shape[0], beam_size
    ranks = jnp.broadcast_to(arange(beam_size), shape)
    never, names = jnp.full(shape, IMPOSSIBLE, log_probs.dtype), jnp.zeros((*shape, 2), jnp.int32)
    start = _Beam(jnp.where(ranks == 0, 0, never), never, 0 * ranks + blank_id, names, names)
    frames = unchecked(log_probs, segments.lengths)
    (links, peaks), end = scan_sequences(_extend_each, jnp.int32(blank_id), frames, start)
    labels, _ = scan_sequences(_trace_back, None, links, ranks, reverse=True)

    found = is_possible(end.scores)
    scores = end.scores + sum_rows(peaks.values, segments)[:, None]
    scores = jnp.where(found, scores, -jnp.inf) * jnp.where(sound, 1, jnp.nan)[:, None]
    # Each hypothesis gets a row for every frame of its sequence, and drops those with no label.
    spans = Segments.of(jnp.repeat(segments.lengths, beam_size), log_probs.shape[0] * beam_size)
    owners, columns = jnp.divmod(spans.ids, beam_size)
    rows = peek_rows(segments.starts, owners) + spans.positions
    tokens = peek_rows(merge_axes(labels.values), rows * beam_size + columns)
    keep = (tokens >= 0) & spans.spread(merge_axes(found))
    hypotheses = keep_labels(tokens, keep, spans, jnp.repeat(sound, beam_size), segments.valid)
    nested = unchecked(hypotheses, jnp.full(batch, beam_size, jnp.int32))
    return (nested, poison(scores, segments.valid)), sound.all()
