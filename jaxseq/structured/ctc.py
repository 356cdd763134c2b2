"""Connectionist temporal classification."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxseq.core.checks import Axes, Lengths, as_lengths, check_sizes, invalidate
from jaxseq.core.compiling import compiled
from jaxseq.core.loops import vary_like
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.ragged import layouts
from jaxseq.ragged.array import Ragged, unchecked
from jaxseq.ragged.forms import Form, Sequences, as_form, check_tokens
from jaxseq.ragged.rearrange import keep_tokens
from jaxseq.ragged.reductions import sum_rows
from jaxseq.ragged.segments import Segments, arange, poison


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
    """Returns each sequence's negative log-likelihood `[batch]`, through `optax.ctc_loss`.

    Labels that no alignment can give have a loss of infinity, and a gradient of zero.

    Args:
        logits: A `Ragged`, a `PackedSequence`, or padded `[batch, time, classes]`.
        labels: Likewise, of integers other than `blank_id`.
        lengths: For padded `logits`, `[batch]`.
        label_lengths: For padded `labels`, `[batch]`.
        blank_id: The class that emits nothing.
        max_length: A bound on the lengths of `Ragged` logits, which are padded to it. It defaults
            to their capacity, which is always enough and usually far more.
        max_label_length: Likewise for `Ragged` labels.
        batch_first: Whether padded arrays have their batch axis before their time axis.
    """
    axes, frames = _door("ctc_loss", logits, lengths, blank_id, batch_first)
    gold = as_form(
        axes,
        ("labels", "label_lengths"),
        labels,
        label_lengths,
        token="",
        batch_first=batch_first,
        time="label_time",
        kind=jnp.integer,
    )
    valid = check_tokens(axes, "labels", gold, axes["classes"], but=blank_id)
    bounds = []
    for name, form, bound in (("logits", frames, max_length), ("labels", gold, max_label_length)):
        if bound is not None:
            check_sizes(axes.caller, minimum=0, max_length=bound)
            valid &= (as_lengths(axes, f"{name}.lengths", form.lengths, at_most=bound) >= 0).all()
        bounds.append(form.max_length if bound is None else bound)
    return _loss(frames, gold, valid, blank_id, tuple(bounds))


def ctc_greedy_decode(
    logits: Sequences,
    lengths: Lengths | None = None,
    *,
    blank_id: int = 0,
    batch_first: bool = True,
) -> Ragged:
    """Takes each frame's likeliest of `[..., classes]`, then merges repeats and drops blanks.

    Example:
        >>> jaxseq.ctc_greedy_decode(jax.nn.one_hot(jnp.array([[1, 1, 0, 1, 2]]), 3))
        Ragged([[1, 1, 2]], dtype=int32, capacity=5)
    """
    return _collapse(
        _door("ctc_greedy_decode", logits, lengths, blank_id, batch_first)[1], blank_id
    )


def _door(
    caller: str, logits: Sequences, lengths: Any, blank_id: int, batch_first: bool
) -> tuple[Axes, Form]:
    axes, names = Axes(caller), ("logits", "lengths")
    form = as_form(axes, names, logits, lengths, token="classes", batch_first=batch_first)
    check_sizes(caller, minimum=0, blank_id=blank_id)
    if blank_id >= axes["classes"]:
        raise ValueError(f"{caller}: `blank_id` is {blank_id}, of only {axes['classes']} classes.")
    return axes, form


def _repeats(tokens: Array, segments: Segments) -> Array:
    return (segments.positions > 0) & (tokens == jnp.roll(tokens, 1))


@compiled("blank_id", "bounds")
def _loss(frames: Form, gold: Form, valid: Array, blank_id: int, bounds: tuple[Any, ...]) -> Array:
    import optax  # It takes longer to import than all of jaxseq.

    def pad(values: Array, segments: Segments, bound: int | None) -> tuple[Array, Array]:
        size = max(values.shape[0] if bound is None else bound, 1)  # Optax needs one of each.
        paddings = arange(size)[None, :] >= segments.lengths[:, None]
        return layouts.pad(values, segments.lengths, size), paddings.astype(logits.dtype)

    (logits, steps), (labels, marks) = frames.open(), gold.open()
    valid &= steps.valid & marks.valid
    logits = logits.astype(accumulation_dtype(logits.dtype))
    padded = *pad(logits, steps, bounds[0]), *pad(labels, marks, bounds[1])
    # Optax's own floor of -1e5 is within a long sequence's reach. Its loop also starts from this
    # value, which must therefore vary across devices as the logits do.
    floor = vary_like(jnp.asarray(-1e30, logits.dtype), padded)
    with jax.default_matmul_precision("highest"):  # It picks entries by products with one-hots.
        floored = jnp.maximum(padded[0], floor), *padded[1:]
        loss = optax.ctc_loss(*floored, blank_id=blank_id, log_epsilon=floor).astype(logits.dtype)
    # A repeated label needs a blank between the two.
    needed = marks.lengths + sum_rows(_repeats(labels, marks), marks)
    impossible = ((steps.lengths < needed) | (loss > 1e29)) & valid
    return poison(jnp.where(impossible, jnp.inf, loss), valid)


@compiled("blank_id")
def _collapse(form: Form, blank_id: int) -> Ragged:
    logits, segments = form.open()
    best = jnp.argmax(logits, axis=1).astype(jnp.int32)
    x = unchecked(best, invalidate(segments.lengths, segments.valid))
    return keep_tokens(x, (best != blank_id) & ~_repeats(best, segments))
