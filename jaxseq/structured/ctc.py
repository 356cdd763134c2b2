"""Connectionist temporal classification: the loss, forced alignment and greedy decoding."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxseq.core.checks import Axes, Lengths, as_lengths, check_sizes, invalidate, require
from jaxseq.core.compiling import compiled
from jaxseq.ragged.array import Ragged, unchecked
from jaxseq.ragged.forms import Form, Sequences, as_form, check_tokens
from jaxseq.ragged.rearrange import keep_tokens
from jaxseq.ragged.reductions import sum_rows
from jaxseq.ragged.segments import Segments, arange, select_rows
from jaxseq.structured.lattice import Lattice
from jaxseq.structured.paths import SumOfPaths, best_path
from jaxseq.structured.softmax import LogSoftmax, has_nan, is_possible

UNKNOWN = -(2**31)
"""The label that stands for NaN. Marked lengths would spoil the other sequences too, and -1 would
pass for the last entry of a vocabulary."""


def ctc_loss(
    logits: Sequences,
    labels: Sequences,
    *,
    lengths: Lengths | None = None,
    label_lengths: Lengths | None = None,
    blank_id: int = 0,
    max_length: int | None = None,
    max_label_length: int | None = None,
    batch_first: bool = True,
) -> Float[Array, " batch"]:
    """Returns each sequence's negative log-likelihood `[batch]`.

    Labels that no alignment can give have a loss of infinity, and a gradient of zero.

    Args:
        logits: A `Ragged`, a `PackedSequence`, or padded `[batch, time, classes]`.
        labels: Likewise, of integers other than `blank_id`.
        lengths: For padded `logits`, `[batch]`.
        label_lengths: For padded `labels`, `[batch]`.
        blank_id: The class that emits nothing.
        max_length: A bound to check the lengths of `logits` against. It does not change the cost.
        max_label_length: Likewise for `labels`.
        batch_first: Whether padded arrays have their batch axis before their time axis.

    Example:
        >>> logits, labels = jnp.zeros((1, 2, 2)), jnp.array([[1]])
        >>> round(float(jnp.exp(-jaxseq.ctc_loss(logits, labels)[0])), 3)  # 3 of 4 paths.
        0.75
    """
    axes, frames = check_logits("ctc_loss", logits, lengths, blank_id, batch_first)
    gold, valid = _check_labels(axes, labels, label_lengths, blank_id, batch_first)
    for name, option, form, bound in (
        ("logits", "max_length", frames, max_length),
        ("labels", "max_label_length", gold, max_label_length),
    ):
        if bound is not None:
            check_sizes(axes.caller, minimum=0, **{option: bound})
            valid &= (as_lengths(axes, f"{name}.lengths", form.lengths, at_most=bound) >= 0).all()
    return _loss(frames, gold, valid, blank_id)


def ctc_align[SameForm: Sequences](
    logits: SameForm,
    labels: Sequences,
    *,
    lengths: Lengths | None = None,
    label_lengths: Lengths | None = None,
    blank_id: int = 0,
    batch_first: bool = True,
) -> tuple[SameForm, Float[Array, " batch"]]:
    """Finds the likeliest path that gives `labels`. The arguments are those of `ctc_loss`.

    Returns:
        Each frame's class on that path, blanks included, in the form of `logits`, and the path's
        log-probability `[batch]`. A sequence with no such path scores minus infinity, and one with
        NaN logits scores NaN. Either has -1 for every frame.

    Example:
        >>> logits = jnp.log(jnp.array([[[0.6, 0.4], [0.9, 0.1]]]))
        >>> alignment, scores = jaxseq.ctc_align(logits, jnp.array([[1]]))
        >>> alignment.tolist(), round(float(jnp.exp(scores[0])), 2)
        ([[1, 0]], 0.36)
    """
    axes, frames = check_logits("ctc_align", logits, lengths, blank_id, batch_first)
    gold, valid = _check_labels(axes, labels, label_lengths, blank_id, batch_first)
    return _align(frames, gold, valid, blank_id)


def ctc_greedy_decode(
    logits: Sequences,
    lengths: Lengths | None = None,
    *,
    blank_id: int = 0,
    batch_first: bool = True,
) -> Ragged:
    """Takes each frame's likeliest of `[..., classes]`, then merges repeats and drops blanks.

    A frame that holds NaN, or only minus infinity, has no likeliest class, and raises. Under `jit`
    its sequence gets the label `-2**31` for every frame, and the others are as usual.

    Example:
        >>> jaxseq.ctc_greedy_decode(jax.nn.one_hot(jnp.array([[1, 1, 0, 1, 2]]), 3))
        Ragged([[1, 1, 2]], dtype=int32, capacity=5)
    """
    _, form = check_logits("ctc_greedy_decode", logits, lengths, blank_id, batch_first)
    labels, sound = _collapse(form, blank_id)
    require(sound, "ctc_greedy_decode: a frame of `logits` holds NaN, or only minus infinity.")
    return labels


def check_logits(
    caller: str, logits: Sequences, lengths: Lengths | None, blank_id: int, batch_first: bool
) -> tuple[Axes, Form]:
    """Checks the arguments that every CTC function has."""
    axes, names = Axes(caller), ("logits", "lengths")
    form = as_form(axes, names, logits, lengths, token="classes", batch_first=batch_first)
    check_sizes(caller, minimum=0, blank_id=blank_id)
    if blank_id >= axes["classes"]:
        raise ValueError(f"{caller}: `blank_id` is {blank_id}, of only {axes['classes']} classes.")
    return axes, form


def is_sound(spoilt: Bool[Array, " rows"], segments: Segments) -> Bool[Array, " batch"]:
    """Which sequences have no row that is `spoilt`."""
    return sum_rows(spoilt, segments) == 0


def keep_labels(
    tokens: Array, keep: Array, segments: Segments, sound: Array, valid: Array
) -> Ragged:
    """Drops the other tokens. A sequence that is not `sound` gets `UNKNOWN` for every frame."""
    spoilt = segments.spread(~sound)
    x = unchecked(jnp.where(spoilt, UNKNOWN, tokens), invalidate(segments.lengths, valid))
    return keep_tokens(x, keep | spoilt)


def _check_labels(
    axes: Axes, labels: Sequences, lengths: Lengths | None, blank_id: int, batch_first: bool
) -> tuple[Form, Array]:
    form = as_form(
        axes,
        ("labels", "label_lengths"),
        labels,
        lengths,
        token="",
        batch_first=batch_first,
        time="label_time",
        kind=jnp.integer,
    )
    return form, check_tokens(axes, "labels", form, axes["classes"], but=blank_id)


def _finish(scores: Array, possible: Array, sound: Array) -> Array:
    """Minus infinity unless `possible`, and NaN unless `sound`: by a product, as gradients are."""
    return jnp.where(possible | ~sound, scores, -jnp.inf) * jnp.where(sound, 1, jnp.nan)


@compiled("blank_id")
def _loss(frames: Form, gold: Form, valid: Array, blank_id: int) -> Array:
    (logits, segments), (labels, spans) = frames.open(), gold.open()
    totals = SumOfPaths()((logits, Lattice.of(segments, labels, spans, blank_id)))
    sound = is_sound(has_nan(logits), segments) & valid & segments.valid & spans.valid
    return 0 - _finish(totals, is_possible(totals), sound)


@compiled("blank_id")
def _align[SameForm: Sequences](
    frames: Form[SameForm], gold: Form, valid: Array, blank_id: int
) -> tuple[SameForm, Array]:
    (logits, segments), (labels, spans) = frames.open(), gold.open()
    log_probs = LogSoftmax.of(select_rows(segments.live, logits))
    classes, possible = best_path(Lattice.of(segments, labels, spans, blank_id), log_probs)
    sound = is_sound(has_nan(logits), segments) & valid & segments.valid & spans.valid
    scores = sum_rows(log_probs.at(arange(logits.shape[0]), classes), segments)
    classes = jnp.where(segments.spread(~(possible & sound)), -1, classes)
    return frames.close(classes, segments), _finish(scores, possible, sound)


@compiled("blank_id")
def _collapse(form: Form, blank_id: int) -> tuple[Ragged, Bool[Array, ""]]:
    logits, segments = form.open()
    best = jnp.argmax(logits, axis=1).astype(jnp.int32)
    sound = is_sound(has_nan(logits) | (logits.max(1) == -jnp.inf), segments)
    repeats = (segments.positions > 0) & (best == jnp.roll(best, 1))
    return keep_labels(
        best, (best != blank_id) & ~repeats, segments, sound, segments.valid
    ), sound.all()
