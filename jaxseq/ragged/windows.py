"""Operations on windows of tokens, which never cross from one sequence into the next."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxseq.core.checks import Axes, Lengths, as_integers, as_lengths, as_scalar, check_sizes
from jaxseq.core.compiling import compiled
from jaxseq.core.numerics import add_bias, cast, compute_dtype, product
from jaxseq.ragged.array import Ragged, innermost_of, segments_of
from jaxseq.ragged.segments import Segments, arange, peek_rows, poison, select_rows


def sequence_mask(lengths: Lengths, max_length: int) -> jax.Array:
    """Returns the boolean `[batch, max_length]` that is True on the tokens of a padded batch.

    Example:
        >>> jaxseq.sequence_mask([2, 0], 3).tolist()
        [[True, True, False], [False, False, False]]
    """
    check_sizes("sequence_mask", minimum=0, max_length=max_length)
    axes = Axes("sequence_mask")
    lengths = as_integers(axes, "lengths", lengths, "batch")
    as_lengths(axes, "lengths", lengths, at_most=max_length)
    return _mask(lengths, max_length)


def sequence_enumerate(x: Ragged, window: int, *, pad_value: int = 0) -> Ragged:
    """Replaces each integer token by the `[window]` that starts at it, filled with `pad_value`.

    Example:
        >>> jaxseq.sequence_enumerate(jaxseq.Ragged.from_list([[1, 2], [3]]), 2).values.tolist()
        [[1, 2], [2, 0], [3, 0]]
    """
    check_sizes("sequence_enumerate", window=window)
    inner = innermost_of(Axes("sequence_enumerate"), "x", x, "", jnp.integer)
    fill = as_scalar("sequence_enumerate", "pad_value", pad_value, inner.dtype)
    return x.with_flat_values(_enumerate(inner, window, fill))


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


def _windows(values: Array, segments: Segments, start: int, size: int, fill: Any) -> Array:
    """Each row's window `[rows, size, ...]`, with `fill` for what lies outside its sequence."""

    def shifted(x: Array, by: int, fill: Any) -> Array:
        wider = jnp.pad(x, [(abs(by),) * 2] + [(0, 0)] * (x.ndim - 1), constant_values=fill)
        return lax.slice_in_dim(wider, abs(by) + by, abs(by) + by + x.shape[0])

    def column(by: int) -> Array:
        inside = segments.live & (shifted(segments.ids, by, -1) == segments.ids)
        return select_rows(inside, shifted(values, by, 0), fill)

    return jnp.stack([column(start + step) for step in range(size)], axis=1)


@compiled("max_length")
def _mask(lengths: Array, max_length: int) -> Array:
    return arange(max_length)[None, :] < lengths[:, None]


@compiled("window")
def _enumerate(x: Ragged, window: int, pad_value: Any) -> Array:
    segments = segments_of(x)
    steps = arange(window)[None, :]
    windows = peek_rows(x.values, arange(x.capacity)[:, None] + steps)
    inside = steps <= segments.remaining[:, None]
    return select_rows(segments.live, select_rows(inside, windows, pad_value))


@compiled("start")
def _convolve(x: Ragged, kernel: Array, bias: Array | None, start: int) -> Array:
    segments = segments_of(x)
    window, features, out_features = kernel.shape
    kernel = cast(kernel, compute_dtype(None, kernel, x.values))
    windows = _windows(x.values, segments, start, window, 0)
    flat = windows.reshape(x.capacity, window * features)
    y = add_bias(product(flat, kernel.reshape(window * features, out_features)), bias)
    return poison(select_rows(segments.live, y).astype(kernel.dtype), segments.valid)
