"""Operations on windows of tokens, which never cross from one sequence into the next."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxseq.checks import Axes, Lengths, as_lengths, check_sizes
from jaxseq.numerics import add_bias, cast, compute_dtype, product
from jaxseq.ragged.core import Ragged, innermost_of, segments_of
from jaxseq.ragged.segments import Segments, arange, poison, select_rows, take_rows


def sequence_mask(lengths: Lengths, max_length: int) -> jax.Array:
    """Returns the boolean `[batch, max_length]` that is True on the tokens of a padded batch.

    Example:
        >>> jaxseq.sequence_mask([2, 0], 3).tolist()
        [[True, True, False], [False, False, False]]
    """
    check_sizes("sequence_mask", minimum=0, max_length=max_length)
    return _mask(
        as_lengths(Axes("sequence_mask"), "lengths", lengths, at_most=max_length), max_length
    )


def sequence_enumerate(x: Ragged, window: int, *, pad_value: int = 0) -> Ragged:
    """Replaces each integer token by the `[window]` that starts at it, filled with `pad_value`.

    Example:
        >>> jaxseq.sequence_enumerate(jaxseq.Ragged.from_list([[1, 2], [3]]), 2).values.tolist()
        [[1, 2], [2, 0], [3, 0]]
    """
    check_sizes("sequence_enumerate", window=window)
    inner = innermost_of(Axes("sequence_enumerate"), "x", x, "", jnp.integer)
    return x.with_flat_values(_enumerate(inner, window, pad_value))


def sequence_conv(
    x: Ragged, kernel: Array, bias: Array | None = None, *, padding_start: int | None = None
) -> Ragged:
    """Convolves each sequence of tokens `[features]`, with zeros beyond its ends.

    Args:
        x: The sequences.
        kernel: `[window, features, out_features]`.
        bias: `[out_features]`.
        padding_start: Where a token's window starts, relative to it. It defaults to
            `-(window // 2)`, and `1 - window` makes the convolution causal.

    Returns:
        Sequences of the same lengths, with tokens `[out_features]`.
    """
    axes = Axes("sequence_conv")
    axes.check("kernel", kernel, "window features out_features")
    if bias is not None:
        axes.check("bias", bias, "out_features")
    inner = innermost_of(axes, "x", x, "features", jnp.floating)
    start = -(axes["window"] // 2) if padding_start is None else padding_start
    return x.with_flat_values(_convolve(inner, kernel, bias, start))


def _windows(segments: Segments, start: int, size: int) -> tuple[Array, Array]:
    """The rows of each row's window, and which of them belong to its sequence."""
    shifts = (start + arange(size))[None, :]
    inside = (shifts >= -segments.positions[:, None]) & (shifts <= segments.remaining[:, None])
    return arange(segments.ids.shape[0])[:, None] + shifts, inside & segments.live[:, None]


@partial(jax.jit, static_argnums=1)
def _mask(lengths: Array, max_length: int) -> Array:
    return arange(max_length)[None, :] < lengths[:, None]


@partial(jax.jit, static_argnums=1)
def _enumerate(x: Ragged, window: int, pad_value: Any) -> Array:
    segments = segments_of(x)
    rows, inside = _windows(segments, 0, window)
    return select_rows(segments.live, select_rows(inside, take_rows(x.values, rows), pad_value))


@partial(jax.jit, static_argnums=3)
def _convolve(x: Ragged, kernel: Array, bias: Array | None, start: int) -> Array:
    segments, (window, features, out_features) = segments_of(x), kernel.shape
    kernel = cast(kernel, compute_dtype(None, kernel, x.values))
    windows = take_rows(x.values, *_windows(segments, start, window))
    flat = windows.reshape(x.capacity, window * features)
    y = add_bias(product(flat, kernel.reshape(window * features, out_features)), bias)
    return poison(select_rows(segments.live, y).astype(kernel.dtype), segments.valid)
