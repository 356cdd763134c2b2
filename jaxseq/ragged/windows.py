"""Operations on windows of tokens, which never cross from one sequence into the next."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxseq.core.checks import Axes, Lengths, as_integers, as_lengths, as_scalar, check_sizes
from jaxseq.core.compiling import compiled
from jaxseq.ragged.array import Ragged, innermost_of, segments_of
from jaxseq.ragged.segments import arange, peek_rows, select_rows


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
